"""Whatever a loop does, in whatever order, each logged value is that of a simple model of it."""

import contextlib
import dataclasses
import shutil
import tempfile

import pytest
import torch
import torch.distributed as dist
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

import shardscope
from support.loops import RandomStep, divide_gradients, forward, mlp, unit
from support.reference import read_scalars


@dataclasses.dataclass(eq=False)
class Pass:
    x: int
    is_training: bool
    is_backpropagated: bool = False
    is_used: bool = False


@dataclasses.dataclass
class Step:
    every: int
    passes: list = dataclasses.field(default_factory=list)
    gradients: dict = dataclasses.field(default_factory=dict)
    """By the number of each optimizer that has stepped."""


class Expected:
    """What the docs promise, with no tensors. It is told of everything, and keeps everything."""

    def __init__(self, optimizers, every):
        self.every = every
        self.steps = []
        self.step = None
        self.recent = None
        """What has happened since the last update. It is the next step's if that is repeated."""
        self.gradients = [None] * optimizers
        self.sources = [[] for _ in range(optimizers)]

    def forward(self, own):
        self.recent = self.recent or Step(self.every)
        self.recent.passes.append(own)

    def backward(self, own):
        own.is_backpropagated = True
        for number, sources in enumerate(self.sources):
            sources.append(own)
            self.gradients[number] = (self.gradients[number] or 0) + own.x

    def zero_grad(self, number, set_to_none):
        self.sources[number].clear()
        if self.gradients[number] is not None:
            self.gradients[number] = None if set_to_none else 0

    def begin_update(self, number):
        if self.step is not None and number in self.step.gradients:
            self.step = None
        if self.step is None:
            self.recent = self.recent or Step(self.every)

    def end_update(self, number):
        if self.step is None:
            self.step = Step(self.recent.every)
            self.steps.append(self.step)
        self.step.passes += self.recent.passes if self.recent else []
        self.recent = None
        for own in self.sources[number]:
            own.is_used |= own in self.step.passes
        self.step.gradients[number] = self.gradients[number]
        if len(self.step.gradients) == len(self.gradients):
            self.step = None

    def logged(self):
        logged = {}
        for number, step in enumerate(self.steps, 1):
            if number > 1 and number % step.every:
                continue
            counted = [own.x for own in step.passes if own.is_used]
            gradient_count = len(counted)
            if not any(own.is_backpropagated for own in step.passes):
                counted = [own.x for own in step.passes if own.is_training]
            values = logged[number] = {}
            for layer in range(len(self.gradients)):
                values[f"activation.count/{layer}"] = len(counted) or None
                values[f"activation.mean/{layer}"] = (
                    sum(counted) / len(counted) if counted else None
                )
                values[f"activation_grad.count/{layer}"] = gradient_count or None
                values[f"weight_grad.mean/{layer}.weight"] = step.gradients.get(layer)
        return logged


class Failing(torch.optim.SGD):
    fails = False

    def step(self):
        if self.fails:
            raise ArithmeticError
        return super().step()


OPTIMIZER = st.integers(0, 2)


class Loop(RuleBasedStateMachine):
    monitor = None

    @initialize(optimizers=st.integers(1, 3), every=st.integers(1, 3), calls_root=st.booleans())
    def watch(self, optimizers, every, calls_root):
        self.model = nn.Sequential(*(unit()[0] for _ in range(optimizers)))
        self.run = self.model if calls_root else self.model.forward
        self.optimizers = [Failing(layer.parameters(), 0.0) for layer in self.model]
        self.expected, self.reports, self.logdir = (
            Expected(optimizers, every),
            [],
            tempfile.mkdtemp(),
        )
        self.losses, self.zeroed = [], set()
        self.monitor = shardscope.watch(
            self.model,
            self.optimizers,
            logdir=self.logdir,
            every=every,
            stats=["mean", "count"],
            on_report=self.reports.append,
            strict=True,
        )

    @rule(x=st.integers(1, 99), is_training=st.booleans(), has_graph=st.booleans())
    def forward(self, x, is_training, has_graph):
        """Unless a backward pass picks it, it is dropped."""
        self.model.train(is_training)
        with torch.set_grad_enabled(has_graph):
            loss = forward(self.run, x)
        own = Pass(x, is_training)
        if is_training or has_graph:
            self.expected.forward(own)
        if has_graph:
            self.losses.append((own, loss))

    @precondition(lambda self: self.losses)
    @rule(which=st.integers(0, 9))
    def backward(self, which):
        own, loss = self.losses.pop(which % len(self.losses))
        loss.backward()
        self.expected.backward(own)
        self.zeroed.clear()

    @rule(x=st.integers(1, 99))
    def forward_and_backward(self, x):
        self.forward(x, is_training=True, has_graph=True)
        self.backward(-1)

    @rule(number=OPTIMIZER, set_to_none=st.booleans())
    def zero_grad(self, number, set_to_none):
        number %= len(self.optimizers)
        self.optimizers[number].zero_grad(set_to_none)
        self.expected.zero_grad(number, set_to_none)
        if not set_to_none:
            self.zeroed.add(number)

    @rule(number=OPTIMIZER)
    def zero_through_data(self, number):
        """It leaves no trace but the values."""
        number %= len(self.optimizers)
        gradient = self.model[number].weight.grad
        if gradient is not None:
            gradient.data.zero_()
            self.expected.zero_grad(number, set_to_none=False)
            self.zeroed.add(number)

    @rule(number=OPTIMIZER, fails=st.sampled_from([False, False, False, True]))
    def step(self, number, fails):
        number %= len(self.optimizers)
        if number in self.zeroed:  # An update from zeros cannot be told from one that was clipped.
            self.zero_grad(number, set_to_none=True)
        self.optimizers[number].fails = fails
        with pytest.raises(ArithmeticError) if fails else contextlib.nullcontext():
            self.optimizers[number].step()
        self.expected.begin_update(number)
        if not fails:
            self.expected.end_update(number)
            self.losses.clear()  # The weights that their graphs need have changed.

    @rule(every=st.integers(1, 3))
    def change_every(self, every):
        self.monitor.every = self.expected.every = every

    def teardown(self):
        if self.monitor is None:
            return
        self.monitor.close()
        shutil.rmtree(self.logdir)
        expected = self.expected.logged()
        assert [report.step for report in self.reports] == list(expected)
        for report in self.reports:
            scalars, wanted = report.scalars(), expected[report.step]
            assert {tag: scalars.get(tag) for tag in wanted} == pytest.approx(wanted), report.step


TestLoop = Loop.TestCase
TestLoop.settings = settings(max_examples=150, stateful_step_count=40, phases=[Phase.generate])


# Loops that keep, drop, scale and reduce gradients by hand.

STEPS = range(1, 41)


def first_layer(inputs):
    return float(mlp()[0](torch.cat(inputs)).detach().double().norm())


def output_gradient(inputs, replicas=1):
    """The norm of the output's gradient, without the passes that were masked."""
    return float((2 * mlp()(torch.cat(inputs)).detach() / 24 / replicas).double().norm())


@pytest.mark.parametrize("scale", [None, 1024.0])
def test_whatever_a_loop_does_with_gradients_the_right_passes_count(watch, reports, scale):
    model, expected = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, grad_scale=scale, alerts=False):
        for seed in STEPS:
            step = RandomStep(seed, scale=scale or 1.0)
            step.run(model)
            how = step.draw.choice(["in place", "replaced", "through data"])
            divide_gradients(model, (scale or 1) * step.draw.choice([1, 3]), how)
            if step.draw.random() < 0.5:
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            total = torch.cat([p.grad.flatten() for p in model.parameters()]).norm()
            expected.append((step, float(total)))
            optimizer.step()
            optimizer.zero_grad()
    for report, (step, total) in zip(reports, expected, strict=True):
        scalars = report.scalars()
        assert scalars["activation.norm/0"] == pytest.approx(first_layer(step.counted)), step.plan
        assert scalars["model/weight_grad.norm"] == pytest.approx(total), step.plan
        if "masked" not in step.plan:
            norm = scalars["activation_grad.norm/2"]
            assert norm == pytest.approx(output_gradient(step.counted)), step.plan


def habits_of(style):
    return {"habits": ["plain", "dropped", "masked"]} if style.startswith("fsdp") else {}


def on_replicas(logdir, style):
    model = mlp()
    if style == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif style == "fsdp1":
        model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    elif style == "fsdp2":
        fully_shard(model)
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.0), []
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, alerts=False):
        for seed in STEPS:
            step = RandomStep(seed, dist.get_rank(), **habits_of(style))
            step.run(model)
            for parameter in model.parameters() if style in ("mean", "sum") else ():
                dist.all_reduce(parameter.grad)
                parameter.grad /= 2 if style == "mean" else 1
            if style != "fsdp1":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()
            steps.append((step.plan, step.counted))
    return steps


@pytest.mark.parametrize("style", ["ddp", "fsdp1", "fsdp2", "mean", "sum"])
def test_the_same_on_replicas_or_the_step_is_withheld(ranks, tmp_path, style):
    first, second = ranks(2, on_replicas, tmp_path, style)
    logged, withheld = read_scalars(tmp_path), []
    for number, (plan, ours), (_, theirs) in zip(STEPS, first.value, second.value, strict=True):
        scalars = logged[number]
        if "activation.norm/0" not in scalars:
            withheld.append(plan)
            continue
        assert scalars["activation.norm/0"] == pytest.approx(first_layer(ours + theirs)), plan
        if "masked" not in plan:
            norm = output_gradient(ours + theirs, replicas=1 if style == "sum" else 2)
            assert scalars["activation_grad.norm/2"] == pytest.approx(norm), plan
    # Only a reduction by hand can hide whether what was set aside has come back.
    assert not withheld or style in ("mean", "sum")
    assert all("set aside" in plan or "rolled back" in plan for plan in withheld)
    assert any("set aside some gradients" in text for text in first.warnings) == bool(withheld)
