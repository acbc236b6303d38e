"""Follow the training loop from pass to pass, and tell each tensor which pass it belongs to."""

from __future__ import annotations

import bisect
import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardscope.capture.step.ledger import GradientLedger
from shardscope.capture.step.moments import Moments
from shardscope.capture.step.passes import BackwardPass, ForwardPass
from shardscope.capture.step.state import Interval, Step
from shardscope.capture.step.tracker import StepTracker
from shardscope.core.messages import Messages
from shardscope_hooks import private
from shardscope_hooks.buffers import Label
from shardscope_hooks.clock import Clock


class CallState(NamedTuple):
    """The training mode and the grad mode in which a module is called."""

    is_training: bool
    is_grad_enabled: bool

    @classmethod
    def now(cls, is_training: bool) -> CallState:
        # A reentrant checkpoint turns gradients off only until its recomputation.
        return cls(is_training, torch.is_grad_enabled() or private.in_function_forward())

    @property
    def is_evaluation(self) -> bool:
        """Whether both are off. A pass in eval mode that has gradients may still be trained on."""
        return not (self.is_training or self.is_grad_enabled)


@dataclass(slots=True)
class UsualPass:
    """A root's eager pass in which each output and its gradient only have to be measured."""

    interval: Interval
    forward: ForwardPass
    clock: Clock
    try_launch: Callable[[Label, torch.Tensor], bool]
    reached_by: int = -1
    """The origin of the latest backward pass that has been noted to reach this one."""


class RootCalls(threading.local):
    """The calls of chunks' roots that are under way on one thread."""

    def __init__(self) -> None:
        self.root_pass: ForwardPass | None = None
        """The outermost call's pass. There is none outside the roots, or in an evaluation."""
        self.usual: UsualPass | None = None
        """The same pass, from when a probe finds it usual until anything else happens."""
        self.stack: list[tuple[ForwardPass | None, bool]] = []
        """Each call's enclosing pass, and whether it runs another method than ``forward``."""


class WaitingPasses:
    """Forward passes whose gradients will arrive at hooks that were not placed during the pass.

    That is so in compiled code, and in the recomputation of a reentrant checkpoint.
    """

    def __init__(self) -> None:
        self._compiled: dict[Hashable, list[tuple[int, ForwardPass]]] = {}
        """Each output's passes in order, with the ticket that its graph drew for each."""
        self._checkpointed: dict[Hashable, list[tuple[int, ForwardPass]]] = {}
        """Each output's passes in order, with autograd's count of nodes at each."""

    def add_compiled(self, forward: ForwardPass, output: Hashable, ticket: int) -> None:
        self._compiled.setdefault(output, []).append((ticket, forward))

    def take_compiled(self, output: Hashable, ticket: int) -> ForwardPass | None:
        """Take the pass with this ticket, or the latest one if the ticket is -1."""
        waiting = self._compiled.get(output, [])
        for place in reversed(range(len(waiting))):
            if ticket in (waiting[place][0], -1):
                return waiting.pop(place)[1]
        return None

    def add_checkpointed(self, forward: ForwardPass, suffix: str) -> None:
        waiting = self._checkpointed.setdefault((forward.site, suffix), [])
        waiting.append((private.nodes_created(), forward))

    def take_checkpointed(self, site: Hashable, suffix: str) -> ForwardPass | None:
        """Take the pass that is being recomputed: the first since the checkpoint's own node."""
        waiting = self._checkpointed.get((site, suffix))
        checkpoint = private.running_node_number() if waiting else None
        if not waiting or checkpoint is None:
            return None
        place = bisect.bisect_right(waiting, checkpoint, key=lambda entry: entry[0])
        return waiting.pop(place)[1] if place < len(waiting) else None

    def forget_before(self, origin: int) -> None:
        for waiting in (*self._compiled.values(), *self._checkpointed.values()):
            waiting[:] = [entry for entry in waiting if entry[1].origin >= origin]


class LoopTracker(Moments):
    """Knows which forward or backward pass is running, and enters each in the open step."""

    def __init__(
        self, steps: StepTracker, ledger: GradientLedger, messages: Messages, splits_backward: bool
    ) -> None:
        self._steps = steps
        self._ledger = ledger
        self._messages = messages
        self.running_backward: int | None = None
        """The origin of the backward pass that is under way."""
        self.splits_backward = splits_backward
        """Whether a microbatch's backward pass comes in parts, which may visit a tensor twice."""
        self.is_paused = False
        self.recomputed: ForwardPass | None = None
        """The pass that a framework is running again, outside autograd's backward pass."""
        self.waiting = WaitingPasses()
        self.calls = RootCalls()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the passes of this block, which are for some purpose other than training."""
        was_paused, self.is_paused = self.is_paused, True
        self.calls.usual = None
        try:
            yield
        finally:
            self.is_paused = was_paused

    def post_step(self, step: Step) -> None:
        self.waiting.forget_before(self._steps.first_open_origin())
        self.calls.stack.clear()  # An interrupt leaves a root without calling its hooks.
        self.calls.root_pass = None

    def post_update(self, step: Step) -> None:
        self.calls.usual = None

    # Forward passes.

    @property
    def is_evaluating(self) -> bool:
        """Whether a root is being called in eval mode and without gradients."""
        return bool(self.calls.stack) and self.calls.root_pass is None

    @property
    def is_redirected(self) -> bool:
        """Whether the innermost root's call runs another method than ``forward``."""
        return bool(self.calls.stack) and self.calls.stack[-1][1]

    def enter_root(
        self, chunk: int, state: CallState, is_redirected: bool, arguments: object
    ) -> None:
        """Begin a pass, unless the call is an evaluation or lies within another root's."""
        outer = self.calls.root_pass
        self.calls.stack.append((outer, is_redirected))
        if outer is not None or state.is_evaluation:
            return
        forward = self.calls.root_pass = self._begin_forward(chunk, chunk, state, is_root=True)
        clock = self._steps.interval().clocks[chunk]
        clock.enter_root()
        forward.microbatch = clock.microbatch
        self._steps.listeners.announce(Moments.pre_forward, self._steps.step(), forward, arguments)

    def leave_root(self) -> ForwardPass | None:
        """Leave a root's call. Returns the pass that has ended, if one has."""
        ended, self.calls.usual = self.calls.root_pass, None
        self.calls.root_pass = self.calls.stack.pop()[0] if self.calls.stack else None
        if ended is None or self.calls.root_pass is not None:
            return None
        self._steps.end_pass()
        if self._steps.open_step is not None:
            self._steps.listeners.announce(Moments.post_forward, self._steps.open_step)
        return ended

    def begin_call(self, site: Hashable, chunk: int, state: CallState) -> ForwardPass | None:
        """Begin the pass of a module that is called outside any root. An evaluation has none."""
        if state.is_evaluation:
            return None
        forward = self._begin_forward(site, chunk, state, is_root=False)
        clock = self._steps.interval().clocks[chunk]
        clock.enter_module()
        forward.microbatch = clock.microbatch
        return forward

    def _begin_forward(
        self, site: Hashable, chunk: int, state: CallState, is_root: bool
    ) -> ForwardPass:
        self.running_backward = None  # If a backward pass is still noted, it has raised.
        interval = self._steps.begin_pass()
        forward = ForwardPass(self._steps.new_origin(), site, chunk, is_root, *state)
        interval.has_training_pass |= state.is_training and state.is_grad_enabled
        if interval.is_recorded:
            interval.forwards.append(forward)
        return forward

    # Backward passes.

    def backward_pass(self, forward: ForwardPass | None) -> tuple[Interval, BackwardPass]:
        """The backward pass that is under way, which has just reached the ``forward`` pass."""
        if self.running_backward is None:
            self.begin_backward(private.in_full_backward())
        assert self.running_backward is not None
        interval = self._steps.interval()
        backward = interval.backwards.get(self.running_backward)
        if backward is None:
            backward = BackwardPass(self.running_backward)
            interval.backwards[backward.origin] = backward
        if forward is not None and forward.origin not in backward.reached:
            backward.reach(forward)
        return interval, backward

    def begin_backward(self, is_full: bool) -> None:
        """Begin a backward pass. It ``is_full`` unless it is only for some chosen inputs."""
        interval = self._steps.begin_pass()
        interval.backward_count += 1
        interval.has_training_pass = True
        is_full = is_full or self.splits_backward
        self.running_backward = self._steps.new_origin()  # Set first, in case what follows raises.
        if private.in_backward():
            private.after_backward(self.end_backward)
        self._ledger.begin_backward(self.running_backward, is_full=is_full)
        self._steps.listeners.announce(Moments.pre_backward, self._steps.step(), is_full)

    def end_backward(self) -> None:
        self.running_backward = None
        try:
            self._ledger.end_backward()
            if self._steps.open_step is not None:
                self._steps.listeners.announce(Moments.post_backward, self._steps.open_step)
            self._steps.end_pass()
        except Exception as error:
            self._messages.fault("a hook failed", error)
