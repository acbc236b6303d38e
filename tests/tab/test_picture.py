"""The tree, the colours, the context, the keyboard and the saved files, on each architecture."""

import csv
import math

import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import shardscope
from support.architectures import COLLAPSE, EXPERTS, NAN, SPIKE, STEPS
from support.browser import usually_on
from support.stored import Job


def value_of(logdir, tag, step):
    stat = tag.partition("/")[0].partition(".")[2] or "mean"
    steps, values = shardscope.load(logdir, stats=stat).series(tag)
    return values[steps == step].item()


def number_in(locator, after):
    return float(locator.inner_text().partition(after)[2].split()[0])


def test_every_part_is_in_the_picture_and_a_nan_in_the_head_shows(incident, model):
    tab = incident
    assert tab.lines == model.top
    assert tab.colours(model.head)[NAN - 1] == tab.key("NaN") != tab.colours(model.head)[NAN - 2]
    heights = tab.labels.evaluate_all("labels => labels.map((label) => label.offsetHeight)")
    is_cut = "labels => labels.some((label) => label.scrollWidth > label.clientWidth)"
    assert min(heights) >= 15 and not tab.labels.evaluate_all(is_cut)

    tab.choose(kind="activation_grad")
    assert tab.lines == model.top
    with_weights = [line for line in model.top if line not in ("encoder", "decoder", "(root)")]
    for kind in ("weight", "weight_grad"):
        tab.choose(kind=kind)
        assert [line.removesuffix(".weight") for line in tab.lines] == with_weights


def test_levels_open_one_at_a_time(incident, model):
    tab = incident
    for depth, line in enumerate(model.path[:-1], start=1):
        assert not set(model.path[depth:]) & set(tab.lines)
        tab.toggle(line)
        assert model.path[depth] in tab.lines
    module = model.path[-2]
    at = tab.lines.index(module)
    assert tab.lines[at : at + 4] == [module, f"{module}.fc1", f"{module}.fc2", module]
    tab.toggle(model.path[0])
    assert tab.lines == model.top


def test_a_closed_line_shows_the_worst_inside_on_request(incident, incidents, name, model):
    tab, top, module = incident, model.path[0], model.path[-1]
    assert tab.colours(top)[COLLAPSE - 1] != tab.key("zero")
    tab.choose(worst="yes")
    assert tab.colours(top)[COLLAPSE - 1] == tab.key("zero")
    tab.choose(relative="yes")
    tab.click(top, SPIKE - 1)
    expect(tab.tip.locator("strong")).to_have_text(module)
    expected = value_of(incidents / name, f"activation.rms/{module}", SPIKE)
    assert number_in(tab.tip, "rms") == pytest.approx(expected, rel=1e-6)
    expect(tab.details.locator("h2")).to_contain_text(f"activation {module}")


@pytest.mark.parametrize("name", ["moe"])
def test_experts_are_in_number_order_and_a_layer_opens_into_their_loads(incident):
    tab, experts = incident, [f"layers.1.experts.{number}" for number in range(EXPERTS)]
    tab.toggle("layers.1", "layers.1.experts")
    for kind in ("weight_grad", "activation_grad", "activation"):
        tab.choose(kind=kind)
        assert [line for line in tab.lines if ".experts." in line] == experts

    tab.click("layers.1.experts.2", 5)
    tab.details.get_by_text("Show the load").click()
    loads = [f"layers.1 expert {number}" for number in range(EXPERTS)]
    expect(tab.labels).to_have_text(["layers.0", "layers.1", *loads])
    assert [line for line in loads if tab.key("zero") in tab.colours(line)] == [loads[1], loads[10]]
    tab.click(loads[0], 0)
    expect(tab.tip).to_contain_text("step 1: tokens 6")
    expect(tab.details.locator("tr")).to_have_text(["tokens6", "an even share2"])


def test_a_filter_finds_the_weights_of_modules_and_costs_no_resolution(incident, model):
    tab, module = incident, model.path[-1]
    tab.choose(kind="weight_grad")
    for pattern in ("*.fc2", f"{model.path[-2].rpartition('.')[2]}.fc*", " fc2", "  *.fc2 "):
        tab.choose(pattern=pattern)
        assert {f"{module}.weight", f"{module}.bias"} <= set(tab.lines)
        assert all(".fc" in line for line in tab.lines)
    tab.choose(pattern="fc7")
    expect(tab.message).to_contain_text("No weight_grad row is named like 'fc7'; names look like")
    tab.choose(pattern="")
    assert tab.columns == STEPS


def test_zero_has_a_colour_of_its_own(incident, model):
    tab = incident
    tab.choose(stat="nan_count")
    zero, colours = tab.key("zero"), tab.colours(model.head)
    assert [step for step, colour in enumerate(colours, 1) if colour != zero] == [NAN]
    assert len({tab.key(label) for label in ("zero", "NaN", "infinite", "no value")}) == 4

    weight = f"{model.path[-2]}.fc1.weight"
    tab.choose(kind="weight_grad", stat="norm", pattern=weight)
    for relative in ("", "yes"):
        tab.choose(relative=relative)
        zero, colours = tab.key("zero"), tab.colours(weight)
        assert [step for step, colour in enumerate(colours, 1) if colour == zero] == [COLLAPSE]


def test_the_context_is_on_the_pictures_axis(incident, incidents, name, model):
    tab = incident
    tab.drag(model.head, 9, 19)
    tab.hover(model.head, 3)
    run = shardscope.load(incidents / name, kinds="weight_grad", stats="norm", steps=[13])
    expected = {
        "loss": value_of(incidents / name, "model/loss", 13),
        "learning rate": 1e-3,
        "gradient norm": math.sqrt(np.nansum(run.values["norm"] ** 2)),
    }
    for title, value in expected.items():
        caption = tab.find(".captions div", has_text=title)
        expect(caption).to_contain_text(" at 13")
        assert number_in(caption, title) == pytest.approx(value, rel=1e-3)
    cell, rule = tab.find(".cursor").bounding_box(), tab.find(".rule").bounding_box()
    assert rule["x"] == pytest.approx(cell["x"] + cell["width"] / 2, abs=1)


def test_an_alerts_cell_comes_into_view_and_the_keyboard_goes_on_from_it(incident, model):
    tab, module = incident, model.path[-1]
    tab.follow("spike")
    expect(tab.find(".label.current")).to_have_text(module)
    assert tab.is_in_view(".selected") and tab.is_in_view(".label.current")
    tab.press("ArrowRight")
    expect(tab.tip).to_contain_text(f"{module}step {SPIKE + 1}:")
    tab.press("+", "+")
    assert tab.columns < 10
    expect(tab.tip).to_contain_text(f"{module}step {SPIKE + 1}:")
    tab.press("ArrowLeft", "-", "ArrowUp")
    expect(tab.tip).to_contain_text(f"{model.path[-2]}.fc1step {SPIKE}:")
    tab.press(" ")
    assert module not in tab.lines
    tab.press(" ", "ArrowDown", "ArrowDown", "Enter")
    expect(tab.details.locator("h2")).to_contain_text(module)
    tab.press(*["Shift+ArrowUp"] * 7)
    expect(tab.tip).to_contain_text(f"{model.top[0]}step {SPIKE}:")
    assert tab.is_in_view(".cursor")


def test_of_thousands_of_lines_each_can_be_scrolled_to(open_tab, tmp_path):
    job = Job(tmp_path, [str(number) for number in range(2500)], kinds=["activation"], charts=[])
    with job.monitor:
        for name, module in job.model.items():
            module(torch.tensor([math.nan if name == "1700" else 1.0]))
        job.monitor.step()
    tab = open_tab()
    assert tab.lines[0] == "0" and len(tab.lines) < 500
    tab.follow("nonfinite")
    assert tab.is_in_view(".selected") and tab.is_in_view(".label.current")
    assert tab.colours("1700") == [tab.key("NaN")] != tab.colours("1699")
    tab.hover("1701", 0)
    expect(tab.tip).to_have_text("1701step 1: rms 1")
    tab.find(".scroller").evaluate("node => node.scrollTo(0, node.scrollHeight)")
    expect(tab.labels.last).to_have_text("2499")
    assert tab.is_in_view(".label >> nth=-1")
    assert Image.open(tab.download("#savePicture").path()).height > 2 * 15 * 1000


def test_the_view_is_saved_as_a_picture_and_as_numbers(incident, incidents, name, model):
    tab = incident
    saved = tab.download("#savePicture")
    assert saved.suggested_filename == f"{name}-activation-rms.png"
    pixels = np.array(Image.open(saved.path()).convert("RGB"))
    is_nan = (pixels == (255, 61, 213)).all(axis=2)
    head_and_root = is_nan[:, is_nan.sum(axis=0).argmax()].nonzero()[0]
    assert head_and_root.max() > 2 * 15 * len(model.top)  # Also where the page has to scroll.

    tab.drag(model.head, NAN - 5, NAN)
    with open(tab.download("#saveNumbers").path(), encoding="utf-8") as file:
        records = list(csv.DictReader(file))
    cells = {(own["name"], int(own["step"])): own for own in records if own["kind"] == "activation"}
    steps = range(NAN - 4, NAN + 2)
    assert list(cells) == [(line, step) for line in model.top for step in steps]
    run = shardscope.load(incidents / name, kinds="activation", stats="rms", steps=steps)
    for line in model.top:
        values = [float(cells[line, step]["value"]) for step in steps]
        np.testing.assert_allclose(values, run.series(f"activation.rms/{line}")[1], rtol=1e-8)
    assert {own["name"] for own in records if own["kind"] == "context"} == {
        "loss",
        "learning rate",
        "gradient norm",
    }


@usually_on("resnet")
def test_a_picture_that_is_saved_while_a_view_loads_is_of_that_view(incident):
    tab, held = incident, []
    tab.page.route("**/heatmap?*", lambda route: held.append(route))
    with tab.page.expect_download() as started:
        tab.find("#kind").select_option("weight")
        tab.find("#savePicture").click()
        while not held:
            tab.page.wait_for_timeout(20)
        tab.page.unroute("**/heatmap?*")
    tab.settle()
    early, late = Image.open(started.value.path()), Image.open(tab.download("#savePicture").path())
    assert "-weight-" in started.value.suggested_filename and early.tobytes() == late.tobytes()


@usually_on("resnet")
def test_the_keyboard_is_never_lost(incident, model):
    tab = incident
    tab.find("#savePicture").focus()
    while not tab.find(".scroller").evaluate("node => node === document.activeElement"):
        tab.press("Shift+Tab")
    expect(tab.find(".cursor")).to_be_visible()

    tab.press("ArrowDown", "ArrowRight", "Enter")
    tab.details.get_by_label("Close").focus()
    tab.press("Enter")
    expect(tab.details).not_to_contain_text("At step")
    expect(tab.find(".scroller")).to_be_focused()
    expect(tab.tip).to_contain_text(f"{model.top[1]}step 2:")
