"""The first tensor is the first in that step's order of calls: in alerts, in ``compare``, in
``check`` and in the list of rows. Microbatches are numbered among those that count.
"""

import json
import math
import random

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import shardscope
from shardscope.cli import main
from support.stored import checked, tab_lines

WIDTH = 16


class Scripted(nn.Module):
    """Calls the modules that ``script`` names, in that order. ``faults`` scales some calls."""

    def __init__(self, names):
        super().__init__()
        torch.manual_seed(0)
        for name in names:
            self.add_module(name, nn.LeakyReLU(0.5) if name == "act" else nn.Linear(WIDTH, WIDTH))
            self.get_submodule(name).register_forward_hook(self.scale)
        self.script, self.faults, self.place = names, {}, 0

    def scale(self, module, inputs, output):
        return output * self.faults.get(self.place, 1)

    def forward(self, x):
        for place, name in enumerate(self.script):
            self.place = place
            x = x + self.get_submodule(name)(x)
        return x


def train(logdir, names, script_of, faults_of=lambda step: {}, steps=14, **options):
    model = Scripted(names)
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options):
        for step in range(1, steps + 1):
            model.script, model.faults = script_of(step), faults_of(step)
            model(torch.randn(64, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return shardscope.load(logdir)


def first_difference(capsys, a, b):
    capsys.readouterr()
    assert main(["compare", str(a), str(b), "--json"]) == 1
    first = json.loads(capsys.readouterr().out)["first"]
    return first["step"], first["name"]


SHARED = ["a", "act", "b", "c", "act", "d"]
SCRIPTS = {
    "shared": lambda step: SHARED,
    "late": lambda step: ["a", "d"] if step == 1 else ["a", "b", "c", "d"],
    "turning": lambda step: ["a", "b", "c", "d"][:: 1 if step % 2 else -1],
}


@pytest.mark.parametrize("factor", [1e3, math.nan])
@pytest.mark.parametrize(
    ("script", "place"),
    [*(("shared", place) for place in range(6)), ("late", 1), ("late", 2), ("turning", 1)],
)
def test_the_module_where_it_began_is_named_everywhere(tmp_path, capsys, script, place, factor):
    names, script_of = ["d", "c", "b", "a", "act"], SCRIPTS[script]
    train(tmp_path / "good", names, script_of, steps=13)
    faults = {12: {place: factor}}
    run = train(tmp_path / "bad", names, script_of, lambda step: faults.get(step, {}), steps=13)
    expected = (12, script_of(12)[place])
    assert (run.alerts[0].step, run.alerts[0].name) == expected
    again = checked(tmp_path / "bad")[0]
    assert (again.step, again.name, again.rule) == (*expected, run.alerts[0].rule)
    assert first_difference(capsys, tmp_path / "good", tmp_path / "bad") == expected


@pytest.mark.parametrize(("place", "expected"), [(2, "b"), (4, "act"), (1, "act")])
def test_a_gradient_is_blamed_in_the_order_of_the_backward_pass(tmp_path, place, expected):
    model, step = Scripted(["a", "b", "c", "d", "act"]), 0
    model.script = SHARED

    def blow_up(module, inputs, output):
        if (step, model.place) == (40, place):
            output.register_hook(lambda gradient: 1e4 * gradient)

    for module in model.children():
        module.register_forward_hook(blow_up)
    with shardscope.watch(model, logdir=tmp_path, grad_scale=1, strict=True) as monitor:
        for step in range(1, 41):  # noqa: B007
            model.zero_grad()
            model(torch.randn(64, WIDTH)).square().mean().backward()
            monitor.step()
    [alert] = [alert for alert in shardscope.load(tmp_path).alerts if alert.rule == "spike"]
    assert (alert.kind, alert.name) == ("activation_grad", expected)


@settings(max_examples=10)
@given(st.integers(0, 10**6), st.sampled_from(["activation", "activation_grad"]))
def test_dropped_layers_are_listed_in_their_place(tmp_path_factory, seed, kind):
    logdir, chance = tmp_path_factory.mktemp("run"), random.Random(seed)
    names = ["stem", *"fedcba", "head"]

    def script_of(step):
        return [name for name in names if len(name) > 1 or chance.random() < 0.6]

    train(logdir, sorted(names), script_of, steps=25, kinds=[kind], alerts=False)
    assert tab_lines(logdir, kind=kind) == [*names, "(root)"]


def tower_on_one_rank(logdir):
    model = Scripted(["head", "stem", "x", "y", "z"])
    model.script = ["stem", "z", "y", "x", "head"] if dist.get_rank() else ["stem", "head"]
    wrapped = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with shardscope.watch(wrapped, optimizer, logdir=logdir, strict=True):
        wrapped(torch.randn(8, WIDTH) + dist.get_rank()).square().mean().backward()
        optimizer.step()


def test_a_tower_that_only_some_replicas_call_is_listed_in_its_place(ranks, tmp_path):
    ranks(2, tower_on_one_rank, tmp_path)
    assert tab_lines(tmp_path) == ["stem", "z", "y", "x", "head", "(root)"]


def step_with_rollouts(model, optimizer, size, calls_root=True, is_fatal=False):
    """Its second microbatch has inputs of this size. Rollouts come before each, and after."""
    for microbatch in range(3):
        with torch.no_grad():
            for _ in range(4):
                model(torch.randn(64, 8))
        x = torch.randn(64, 8) * (size if microbatch == 1 else 1)
        loss = (model(x) if calls_root else model[1](model[0](x))).square().mean()
        if is_fatal and loss.isnan():
            raise FloatingPointError
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.parametrize("calls_root", [True, False])
@pytest.mark.parametrize(("size", "is_fatal"), [(1e3, False), (math.nan, False), (math.nan, True)])
def test_rollouts_are_no_microbatches(watch, tmp_path, size, is_fatal, calls_root):
    model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 4))
    optimizer = torch.optim.Adam(model.parameters())
    try:
        with watch(model, optimizer):
            for step in range(12):
                step_with_rollouts(
                    model, optimizer, size if step == 11 else 1, calls_root, is_fatal
                )
    except FloatingPointError:
        pass
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.step, alert.name, alert.microbatch) == (12, "0", 1)


@pytest.mark.parametrize("is_fatal", [False, True])
@pytest.mark.parametrize("source", ["weight", "data"])
@pytest.mark.parametrize(
    "options",
    [{}, {"kinds": ["activation"]}, {"every": {"weight": 100}}],
    ids=["default", "no weights", "weights not due"],
)
def test_a_nan_is_blamed_on_a_weight_only_if_it_came_through_one(
    watch, tmp_path, options, source, is_fatal
):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))
    optimizer = torch.optim.Adam(model.parameters())
    try:
        with watch(model, optimizer, **options):
            for step in range(1, 8):
                x = torch.randn(4, 8)
                if step == 4:
                    (x if source == "data" else model[2].weight.data)[0, 0] = math.nan
                loss = model(x).sum()
                if is_fatal and loss.isnan():
                    raise FloatingPointError
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
    except FloatingPointError:
        pass
    [alert] = shardscope.load(tmp_path).alerts
    expected = ("weight", "2.weight") if source == "weight" else ("activation", "0")
    assert (alert.step, alert.kind, alert.name) == (4, *expected)
    assert ("the update of step 3" in alert.message) == (source == "weight")
