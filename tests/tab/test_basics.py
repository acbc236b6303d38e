"""The tab on both of TensorBoard's loaders, and on runs that are damaged or have stopped."""

import contextlib
import math
import re
import sys

import pytest
import torch
from playwright.sync_api import expect
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import shardscope
from shardscope import plugin
from shardscope.storage import format as stored
from support.browser import Tab
from support.tensorboard import tensorboard

LAYERS, STEPS, SPIKE = 4, 1500, 1111
MARKUP = "<img src=x onerror=alert(1)>"


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.factor = nn.Parameter(torch.ones(1)), 1.0

    def forward(self, x):
        return x * self.weight * self.factor


@contextlib.contextmanager
def training(logdir):
    """Yields a function that takes a step, in which layer 2 multiplies by its argument."""
    layers = [nn.Sequential(*(Gain() for _ in range(2))) for _ in range(LAYERS)]
    layers[0].add_module(MARKUP, nn.Identity())
    model = nn.ModuleDict({"layers": nn.Sequential(*layers)})
    with shardscope.watch(
        model, logdir=logdir, charts="layers.0", kinds=["activation", "weight"]
    ) as monitor:

        def step(factor=1.0, error=None):
            layers[2][1].factor = factor
            model["layers"](torch.full([4], 2.0))
            if error is not None:
                raise error
            monitor.step()
            monitor.flush()

        yield step


@pytest.fixture(scope="module")
def logdir(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    with SummaryWriter(root / "foreign") as writer:
        writer.add_scalar("loss", 1)
    with pytest.MonkeyPatch.context() as patch, training(root / "newer") as step:
        patch.setattr(stored, "VERSION", stored.VERSION + 1)
        step()
    with training(root / "damaged") as step:
        step()
    [file] = (root / "damaged").iterdir()
    file.write_bytes(file.read_bytes()[:40] + b"?" * 400)
    with training(root / "other") as step:
        for number in range(1, 21):
            step(math.nan if number == 20 else 1.5 if number >= 7 else 1)
    with training(root / "spiky") as step:
        for number in range(1, STEPS + 1):
            step(617.25 if number == SPIKE else 1)
    return root


@pytest.fixture(scope="module", params=["fast", "python"])
def url(request, logdir):
    flags = {
        "fast": ["--load_fast=true"],
        "python": ["--load_fast=false", "--path_prefix=/some/where"],
    }
    with tensorboard(logdir, *flags[request.param]) as address:
        yield address


def test_opening_hovering_zooming_and_following_an_alert(page, url):
    tab = Tab(page, url)
    assert tab.lines == [*(f"layers.{n}" for n in range(LAYERS)), "layers"]
    [usual] = set(tab.colours("layers.1"))
    [spike] = [column for column, colour in enumerate(tab.colours("layers.2")) if colour != usual]
    tab.hover("layers.2", spike)
    expect(tab.tip).to_contain_text(f"layers.2step {SPIKE}: rms 1234.5the extreme of steps")

    tab.drag("layers.2", spike - 2, spike + 2)
    tab.hover("layers.2", 0)
    expect(tab.tip).to_have_text(re.compile(r"layers.2step 1[01]\d\d: rms 2$"))
    tab.find("#reset").click()

    tab.follow("spike")
    expect(tab.details.locator("h2")).to_contain_text("activation layers.2.1")
    expect(tab.details).to_contain_text("merged over: rank 0")
    expect(tab.find("#details tr", has_text="norm")).to_contain_text("2469")
    expect(tab.find(".label.current")).to_have_text("layers.2.1")
    tab.press("Home", "Enter")
    expect(tab.details).to_contain_text(f"At step {SPIKE - 60}")


def test_views_and_comparing_two_runs(page, url):
    tab = Tab(page, url)
    tab.toggle("layers.0")
    assert f"layers.0.{MARKUP}" in tab.lines
    expect(tab.find("img")).to_have_count(0)
    tab.choose(pattern="*.1.1")
    assert tab.lines == ["layers.1.1"]
    tab.choose(pattern="", kind="weight", stat="norm")
    tab.point("layers.0", 0.5)
    expect(tab.tip).to_contain_text("norm 1.414214")  # A layer's two weights, merged.

    tab.choose(kind="activation", run="other")
    assert tab.colours("layers.3")[-1] == tab.key("NaN")
    tab.choose(other="spiky")
    expect(tab.alerts.first).to_contain_text("step 7 · first divergenceactivation layers.2.1")
    assert tab.colours("layers.2")[5] == tab.colours("layers.1")[6] != tab.colours("layers.2")[6]


def test_runs_that_cannot_be_read_give_a_message(page, url):
    tab = Tab(page, url)
    for run, words in {
        "foreign": "no shardscope tables",
        "newer": "upgrade",
        "damaged": "is damaged",
    }.items():
        tab.find("#run").select_option(run)
        expect(tab.find(".message")).to_contain_text(words)
    answer = page.request.get(url + "data/plugin/shardscope/run?run=../..").json()
    assert "no run" in answer["error"]


def test_it_starts_empty_and_follows_a_live_run_and_dark_mode(page, tmp_path):
    with tensorboard(tmp_path) as url, training(tmp_path / "live") as step:
        tab = Tab(page, url)
        expect(tab.find(".message")).to_contain_text("shardscope.watch(")
        for last in (1, 2):
            step()
            expect(tab.find(".summary")).to_contain_text(f"steps 1 to {last}.")
        page.get_by_label("Menu for changing light or dark theme").click()
        page.get_by_role("menuitem", name="Dark").click()
        expect(tab.find("body")).to_have_class("dark")


def test_the_step_that_a_job_stopped_in(page, tmp_path):
    def stop(name, steps, factor):
        with pytest.raises(KeyError), training(tmp_path / name) as step:
            for _ in range(steps):
                step()
            step(factor, error=KeyError(MARKUP))

    stop("early", 0, math.nan)
    stop("healthy", 3, 1)
    stop("late", 3, math.nan)
    with tensorboard(tmp_path) as url:
        tab = Tab(page, url)
        expect(tab.find(".summary")).to_contain_text("steps 1 to 3. Stopped: in step 4.")
        tab.find(".alerts button", has_text="activation layers.2.1 is the first").click()
        expect(tab.find(".label.current")).to_have_text("layers.2.1")
        tab.find("#run").select_option("healthy")
        expect(tab.find(".summary")).to_contain_text("step 4 was not finished. No NaN")
        expect(tab.find(".summary")).to_contain_text(MARKUP)
        tab.find("#run").select_option("early")
        expect(tab.find(".message")).to_contain_text("step 1 was not finished: rank 0")
        expect(tab.find(".alerts button")).to_have_count(1)
        expect(tab.find("img")).to_have_count(0)


def test_a_failure_to_load_does_not_stop_tensorboard(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "shardscope.plugin.server", None)
    assert plugin.Loader().load(None) is None and "could not be loaded" in caplog.text
