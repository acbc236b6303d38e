"""From an alert to its head, its expert, its position and its tokens."""

import math

from playwright.sync_api import expect

import shardscope
from support.attention import ATTENTION
from test_heads_and_experts import Attend, Stacked, alerts_with_factors, by_head, heads
from test_kept_inputs import BAD_STEP, BAD_TOKEN, train


def test_an_alert_opens_its_layer_into_heads(open_tab, tmp_path):
    model = Attend()
    with shardscope.watch(model, logdir=tmp_path, kinds=ATTENTION) as monitor:
        for seed in range(3):
            model(*heads(seed))
            monitor.step()
    tab = open_tab()
    tab.follow("in head 2 of 4")
    lines = [f"(root) head {number}" for number in range(4)]
    expect(tab.labels).to_have_text(["(root)", *lines])
    tab.click(lines[2], 1)
    [largest], _ = by_head(heads(1))
    expect(tab.tip).to_contain_text(f"step 2: max {math.floor(largest[2])}")
    expect(tab.details).to_contain_text("max by head, at step 2")


def test_an_alert_opens_its_layer_into_the_outputs_of_experts(open_tab, tmp_path):
    alerts_with_factors(tmp_path, [1, 1, 0, 1, 1, 1])
    tab = open_tab()
    tab.follow("has faded")
    lines = [f"experts expert {number}" for number in range(4)]
    expect(tab.labels).to_have_text(["experts", *lines])
    assert [line for line in lines if tab.key("zero") in tab.colours(line)] == [lines[1]]


def test_a_stacked_weight_opens_into_its_experts(open_tab, tmp_path):
    model = Stacked()
    model.w.data[3] = 7
    with shardscope.watch(model, logdir=tmp_path, kinds="weight") as monitor:
        monitor.step()
    tab = open_tab(kind="weight")
    tab.toggle("w")
    tab.click("w expert 3", 0)
    expect(tab.tip).to_contain_text("step 1: rms 7")


def test_an_alert_shows_its_position_and_its_kept_tokens(open_tab, tmp_path):
    for name in ("a", "b"):
        train(tmp_path / name, BAD_STEP)
    tab, ids = open_tab(run="a"), BAD_STEP[1]["input_ids"]
    tab.follow("nonfinite")
    expect(tab.alerts.first).to_contain_text("[2, 12, 0]")
    expect(tab.alerts.first).to_contain_text("one token")
    expect(tab.find(".kept p").last).to_be_in_viewport()
    expect(tab.find(".kept")).to_contain_text(f"{ids[2, 11]} >{BAD_TOKEN}< {ids[2, 13]}")
    tab.choose(run="b")
    expect(tab.find(".kept")).to_be_empty()
