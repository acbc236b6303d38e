"""Follows the training loop from pass to pass, and tells each tensor which one it belongs to."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.descriptions import ModelDescription
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.counter import StepCounter
from shardscope.capture.divisors import Divisor, Factor, GradientScaling, on_device
from shardscope.capture.ledger import GradientLedger
from shardscope.capture.passes import BackwardPass, ForwardPass
from shardscope.capture.samples import GradientSamples
from shardscope.capture.step import Interval
from shardscope.capture.tape import Tape
from shardscope.capture.tracker import StepTracker
from shardscope.capture.waiting import WaitingPasses
from shardscope.core.messages import Messages
from shardscope_hooks import private


class Mode(NamedTuple):
    """How a module is being called."""

    is_training: bool
    is_grad_enabled: bool

    @classmethod
    def now(cls, is_training: bool) -> Mode:
        """A reentrant checkpoint turns gradients off only until its replay."""
        return cls(is_training, torch.is_grad_enabled() or private.in_function_forward())

    @property
    def is_evaluation(self) -> bool:
        """A pass in eval mode that has gradients may still be trained on."""
        return not (self.is_training or self.is_grad_enabled)


class RootCalls(threading.local):
    """The calls of roots that are under way on one thread."""

    def __init__(self) -> None:
        self.root_pass: ForwardPass | None = None
        """None outside all roots, and within an evaluation."""
        self.stack: list[tuple[ForwardPass | None, bool]] = []
        """For each, the pass around it, and whether it runs another method than ``forward``."""


class LoopTracker:
    """Implements :class:`shardscope.adapters.base.LoopListener`."""

    def __init__(
        self,
        steps: StepTracker,
        counter: StepCounter,
        ledger: GradientLedger,
        scaling: GradientScaling,
        model: ModelDescription,
        optimizers: Sequence[OptimizerAdapter],
        messages: Messages,
        new_origin: Callable[[], int],
        on_backward: Callable[[], None],
    ) -> None:
        """``on_backward`` is called as each backward pass first reaches the model."""
        self._on_backward = on_backward
        self._steps = steps
        self._counter = counter
        self._ledger = ledger
        self._scaling = scaling
        self._model = model
        self._optimizers = optimizers
        self._messages = messages
        self._new_origin = new_origin
        self.is_paused = False
        self.splits_backward = model.splits_backward
        self.replayed: ForwardPass | None = None
        """The pass that a framework is running again, outside autograd's backward pass."""
        self.waiting = WaitingPasses()
        self.calls = RootCalls()
        self._backward_origin: int | None = None
        """Of the backward pass that is under way."""
        self._latest_multiplier: Factor | None = None

    # Forward passes.

    @property
    def is_evaluating(self) -> bool:
        """Whether a root is being called in eval mode and without gradients."""
        return bool(self.calls.stack) and self.calls.root_pass is None

    @property
    def is_redirected(self) -> bool:
        return bool(self.calls.stack) and self.calls.stack[-1][1]

    def enter_root(self, chunk: int, mode: Mode, is_redirected: bool) -> bool:
        """Returns whether that begins a pass."""
        outer = self.calls.root_pass
        self.calls.stack.append((outer, is_redirected))
        if outer is not None or mode.is_evaluation:
            return False
        forward = self.calls.root_pass = self._begin_forward(chunk, chunk, mode, is_root=True)
        clock = self._steps.interval().clocks[chunk]
        clock.enter_root()
        forward.microbatch = clock.microbatch
        return True

    def leave_root(self) -> ForwardPass | None:
        """Returns the pass that has ended, if one has."""
        ended = self.calls.root_pass
        self.calls.root_pass = self.calls.stack.pop()[0] if self.calls.stack else None
        if ended is None or self.calls.root_pass is not None:
            return None
        self._steps.pass_ended()
        return ended

    def begin_call(self, site: Hashable, chunk: int, mode: Mode) -> ForwardPass | None:
        """The pass of a module that is called outside any root."""
        if mode.is_evaluation:
            return None
        forward = self._begin_forward(site, chunk, mode, is_root=False)
        self._steps.interval().clocks[chunk].enter_module()
        return forward

    def forget_before(self, origin: int) -> None:
        self.waiting.forget_before(origin)
        self.calls.stack.clear()  # An interrupt leaves a root without calling its hooks.
        self.calls.root_pass = None

    def _begin_forward(self, site: Hashable, chunk: int, mode: Mode, is_root: bool) -> ForwardPass:
        self._backward_origin = None  # If one is still noted, it has raised.
        interval = self._steps.begin_pass()
        forward = ForwardPass(self._new_origin(), site, chunk, is_root, *mode)
        interval.has_training_pass |= mode.is_training and mode.is_grad_enabled
        if interval.is_recorded:
            interval.forwards.append(forward)
        return forward

    # Backward passes.

    def backward_pass(self, forward: ForwardPass | None) -> tuple[Interval, BackwardPass]:
        """The backward pass that is under way, which has just reached the ``forward`` pass."""
        if self._backward_origin is None:
            self._begin_backward(private.in_full_backward())
        assert self._backward_origin is not None
        interval = self._steps.interval()
        backward = interval.backwards.get(self._backward_origin)
        if backward is None:
            backward = BackwardPass(self._backward_origin)
            interval.backwards[backward.origin] = backward
        if forward is not None and forward.origin not in backward.reached:
            backward.reach(forward)
        return interval, backward

    def histogram_divisor(self, interval: Interval) -> Factor:
        """Bins cannot be rescaled afterwards, so they need the divisor before it is certain."""
        if interval.histogram_divisor is None:
            interval.histogram_divisor = self.expected_divisor()
            self.note_binned(*interval.histogram_divisor)
        with private.outside_dispatch_modes():
            return on_device(*interval.histogram_divisor)

    def expected_divisor(self) -> tuple[list[Factor], Factor]:
        multiplier = self._latest_multiplier
        if multiplier is None and self._model.expected_multiplier is not None:
            multiplier = self._model.expected_multiplier()
        return self._scaling.activation_factors(), 1.0 if multiplier is None else multiplier

    def note_binned(self, factors: list[Factor], over: Factor) -> None:
        if not self._steps.is_idle:
            with private.outside_dispatch_modes():
                self._steps.interval().binned_with.append(Divisor(factors, over))

    def capture_backward(self, tape: Tape) -> None:
        """A backward pass that is being captured has reached the model."""
        if tape.is_in_backward:
            return
        tape.is_in_backward = tape.has_backward = True
        tape.with_gradients.clear()
        is_full = private.in_full_backward()
        # A replay overwrites the gradients that were None now, and repeats any clearing in place.
        cleared = []
        if is_full and not self._model.hides_gradients:
            for optimizer, samples in tape.samples.items():
                if not GradientSamples(optimizer) or samples.have_been_written():
                    cleared.append(optimizer)
        tape.actions.append(functools.partial(self._begin_replayed_backward, is_full, cleared))
        private.after_backward(functools.partial(self._end_captured_backward, tape))

    def before_replay(self, tape: Tape) -> None:
        if tape.has_backward and not private.in_backward():
            self._ledger.look_now()

    def _end_captured_backward(self, tape: Tape) -> None:
        if self._steps.tape is tape:  # Otherwise the graph is only a part of that pass.
            tape.is_in_backward = False
            tape.actions.append(self._end_replayed_backward)
            with self._messages.guard("a hook failed"):
                tape.samples = {own: GradientSamples(own) for own in tape.samples}

    def _begin_replayed_backward(self, is_full: bool, cleared: list[OptimizerAdapter]) -> None:
        if not private.in_backward():  # Otherwise the replay is a part of an eager one.
            self._ledger.note_cleared(cleared)
            self._begin_backward(is_full)
            self._steps.rule_evidence.graph_is_replayed()

    def _end_replayed_backward(self) -> None:
        if not private.in_backward():
            self._end_backward()

    def _begin_backward(self, is_full: bool) -> None:
        interval = self._steps.begin_pass()
        interval.backward_count += 1
        interval.has_training_pass = True
        is_full = is_full or self.splits_backward
        origin = self._new_origin()
        self._backward_origin = origin  # Even if what follows raises.
        if private.in_backward():
            private.after_backward(self._end_backward)
        self._on_backward()
        self._backward_origin = self._ledger.begin_backward(origin, is_full=is_full)
        if is_full and self._backward_origin == origin:
            self._steps.forget_captured()

    def _end_backward(self) -> None:
        self._backward_origin = None
        try:
            self._ledger.end_backward()
            self._steps.backward_ended()
            self._steps.pass_ended()
        except Exception as error:
            self._messages.fault("a hook failed", error)

    # What adapters tell of.

    def gradients_cleared(self, optimizer: OptimizerAdapter | None = None) -> None:
        if self._steps.tape is None:
            self._ledger.note_cleared(self._optimizers if optimizer is None else [optimizer])
        else:
            self._steps.tape.actions.append(functools.partial(self.gradients_cleared, optimizer))

    def gradients_multiplied(self, factor: float | torch.Tensor) -> None:
        if self._steps.tape is None:
            self._latest_multiplier = self._steps.interval().multiplier = factor
        else:
            self._steps.tape.actions.append(functools.partial(self.gradients_multiplied, factor))

    def iteration_shadowed(self) -> None:
        self._counter.note_shadowed()

    def backward_is_split(self) -> None:
        self.splits_backward = True

    def withhold_step(self, message: str) -> None:
        self._messages.warn(message)
        self._steps.drop_measurements()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self.is_paused = self.is_paused, True
        try:
            yield
        finally:
            self.is_paused = was_paused

    def current_pass(self) -> ForwardPass | None:
        return self.calls.root_pass

    @contextlib.contextmanager
    def replaying(self, forward_pass: object) -> Iterator[None]:
        self.replayed = forward_pass if isinstance(forward_pass, ForwardPass) else None
        try:
            yield
        finally:
            self.replayed = None

    def guard(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self._messages.guard(what)
