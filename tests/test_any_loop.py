"""Whatever a loop does, in whatever order, each logged value is that of a simple model of it."""

import contextlib
import dataclasses
import shutil
import tempfile

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from torch import nn

import shardscope
from support.loops import forward, unit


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
