"""Hook the optimizers and the frameworks' loops, and emit what they report as events."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.context import Extension
from shardscope.capture.step.passes import ForwardPass
from shardscope_hooks.attachments import Removable


class LoopHooks(Extension):
    """The ``OptimizerListener`` and the ``LoopListener`` of the adapters, which describe both."""

    updates_begun = 0

    def attach(self) -> Iterator[Removable]:
        context = self.context
        yield from context.frameworks.attach(self, context.view)
        for optimizer in context.optimizers:
            yield from optimizer.attach(self)
            if context.model.omits_empty_gradients:
                cleared = functools.partial(self._zero_grad_called, optimizer)
                yield from optimizer.attach_to_zero_grad(cleared)

    # What optimizers report.

    def update_begins(self, optimizer: OptimizerAdapter) -> None:
        self.updates_begun += 1
        self.context.mode.update_begins(optimizer)

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        self.context.mode.gradients_ready(optimizer)

    def update_ends(self, optimizer: OptimizerAdapter) -> None:
        self.context.mode.update_ends(optimizer)

    def _zero_grad_called(self, optimizer: OptimizerAdapter) -> None:
        self.context.mode.emit(functools.partial(self.context.ledger.note_zero_grad, optimizer))

    def emit_whole_update(self, optimizer: OptimizerAdapter) -> None:
        """Emit an update that no hook shows: a manual one, or one that a GradScaler has skipped."""
        self.update_begins(optimizer)
        self.gradients_ready(optimizer)
        self.update_ends(optimizer)

    def manual_step(self) -> None:
        if self.context.frameworks.optimizers:
            self.context.messages.warn_for_run(
                "monitor.step() is ignored: the optimizer given to watch() ends each step"
            )
        else:
            self.emit_whole_update(self.context.optimizers[0])

    # What frameworks report.

    def gradients_cleared(self) -> None:
        context = self.context
        context.mode.emit(functools.partial(context.ledger.note_cleared, context.optimizers))

    def gradients_multiplied(self, factor: float | torch.Tensor) -> None:
        context = self.context
        context.mode.emit(lambda: context.scaling.note_multiplier(context.steps.interval(), factor))

    def iteration_shadowed(self) -> None:
        self.context.steps.counter.note_shadowed()

    def backward_is_split(self) -> None:
        self.context.loop.splits_backward = True

    def withhold_step(self, message: str) -> None:
        self.context.messages.warn(message)
        self.context.steps.drop_measurements()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        return self.context.loop.paused()

    def current_pass(self) -> ForwardPass | None:
        return self.context.loop.calls.root_pass

    @contextlib.contextmanager
    def replaying(self, forward_pass: object) -> Iterator[None]:
        loop = self.context.loop
        loop.recomputed = forward_pass if isinstance(forward_pass, ForwardPass) else None
        loop.calls.usual = None
        try:
            yield
        finally:
            loop.recomputed = None

    def guard(self, what: str) -> contextlib.AbstractContextManager[None]:
        return self.context.messages.guard(what)
