"""A comparison says what ``shardscope compare`` says."""

import json
import math
import re

import pytest
from playwright.sync_api import expect
from torch import nn

from shardscope.cli import main
from support.architectures import train
from support.browser import Tab, usually_on
from support.stored import write_run


def command(capsys, *words):
    capsys.readouterr()
    main(["compare", *map(str, words)])
    return capsys.readouterr().out


def with_extra_module(model):
    def build():
        net = model.build()
        net.extra = nn.Identity()
        net.get_submodule(model.head).register_forward_hook(lambda _, __, out: net.extra(out))
        return net

    return build


@usually_on("moe")
def test_it_says_what_was_compared_and_what_only_one_run_has(open_tab, tmp_path, model, capsys):
    train(model.build, tmp_path / "long", 60)
    train(with_extra_module(model), tmp_path / "short", 5)
    tab = open_tab(run="long", other="short")
    printed = command(capsys, tmp_path / "long", tmp_path / "short").splitlines()
    expected = [line for line in printed if line.startswith(("SAME", "Only in"))]
    assert len(expected) == 3 and "over 5 steps" in expected[0] and "extra" in expected[2]
    expect(tab.find(".comparison p")).to_have_text(["A is long, and B is short.", *expected])


@usually_on("deep")
def test_equal_runs_make_a_framed_picture(page, incidents_url, name, model):
    tab = Tab(page, incidents_url, run=name, other=f"{name}-healthy")
    paper = tab.find("body").evaluate("body => getComputedStyle(body).backgroundColor")
    assert set(tab.colours(model.head)) == {tab.key("equal")} != {paper}
    expect(tab.find(".plot")).to_have_css("outline-style", "solid")


@usually_on("encoder-decoder")
def test_a_cell_has_the_commands_error_and_a_nan_its_colour(open_tab, tmp_path, model, capsys):
    module = model.path[-1]
    train(model.build, tmp_path / "a", 5, {4: {module: 1.0}, 5: {module: 1.0}})
    train(model.build, tmp_path / "b", 5, {4: {module: 1.5}, 5: {model.head: math.nan}})
    tab = open_tab(run="a", other="b", all="yes")
    result = json.loads(command(capsys, tmp_path / "a", tmp_path / "b", "--json"))
    assert (result["first"]["step"], result["first"]["name"]) == (4, module)
    for difference in [result["first"], *result["next"]]:
        tab.choose(kind=difference["kind"], pattern=difference["name"])
        tab.hover(difference["name"], difference["step"] - 1)
        text = f"error {difference['error']:.1e} (tolerance {difference['tolerance']:.1e})"
        expect(tab.tip).to_contain_text(text)

    tab.follow("first divergence")
    expect(tab.find(".comparison")).to_contain_text(f"first at step 4, in activation {module}")
    assert tab.colours(model.head)[4] == tab.key("NaN")
    assert tab.colours(module)[:3] == [tab.key("equal")] * 3 != tab.colours(module)[1:4]


def test_only_an_error_beyond_its_tolerance_is_orange(open_tab, tmp_path):
    for run, factor in (("a", 1), ("within", 1 + 9e-5), ("beyond", 1 + 1.1e-4)):
        write_run(tmp_path / run, [1000 * factor], kinds=["activation"])
    tab, is_orange = open_tab(run="a"), {}
    for other in ("within", "beyond"):
        tab.choose(other=other)
        red, _, blue = map(int, re.findall(r"\d+", tab.colours("0")[0]))
        is_orange[other] = red > blue
        expect(tab.find(".comparison")).to_contain_text("DIFFERENT" if red > blue else "SAME")
    assert is_orange == {"within": False, "beyond": True}


@usually_on("resnet")
def test_attempts_are_chosen_and_compared(open_tab, tmp_path, model, capsys):
    """The second replays the steps from 13 on without their spike. No step changes a weight."""
    module, logdir = model.path[-1], tmp_path / "run"
    frozen = {step: {module: 1.0} for step in range(1, 21)}
    train(model.build, logdir, 20, frozen | {18: {module: 1e4}})
    train(model.build, logdir, 19, frozen, start_step=12)
    tab = open_tab()
    expect(tab.find("#attempt option")).to_have_text(
        ["2 (latest)", "1: steps 1 to 20, 1 alert", "2: steps 13 to 19, resumes 1"]
    )
    expect(tab.alerts).to_have_count(0)
    tab.choose(attempt=1)
    tab.page.reload()
    expect(tab.summary).to_contain_text("steps 1 to 20.")
    expect(tab.alerts).to_contain_text(["step 18 · spike"])

    tab.choose(other="run")
    expect(tab.find("#otherAttempt")).to_have_value("2")
    printed = command(capsys, logdir, "--attempt", 1)
    [verdict] = [line for line in printed.splitlines() if line.startswith("DIFFERENT")]
    expect(tab.find(".comparison")).to_contain_text(verdict)
    expect(tab.find(".comparison")).to_contain_text("over 7 steps after step 12")
    assert tab.columns == 7


@pytest.mark.parametrize(
    ("other", "words"), [("gone", "There is no run gone"), ("unlike", "no row in common")]
)
def test_what_cannot_be_compared_is_said_and_can_be_undone(open_tab, tmp_path, other, words):
    write_run(tmp_path / "run", [1, 2], ["own"])
    write_run(tmp_path / "unlike", [1, 2], ["other"])
    tab = open_tab(run="run", other=other)
    expect(tab.message).to_contain_text(words)
    tab.choose(other="")
    assert tab.lines == ["own"]


def test_an_alert_beyond_the_compared_steps_says_so(page, incidents_url):
    tab = Tab(page, incidents_url, run="resnet", other="resnet-healthy")
    tab.follow("nonfinite")
    expect(tab.notice).to_contain_text("is not among those that are compared")
