"""Warn when the model is being trained, but the monitor's steps never end, or no longer do."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import Any

import torch

from shardscope import patches
from shardscope.adapters.base import all_weights
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Step
from shardscope_hooks import private
from shardscope_hooks.attachments import Removable

_TOO_MANY_UPDATES = 3
_TOO_MANY_PASSES = 5000
_TOO_MANY_OTHER_UPDATES = 12
"""An optimizer of other weights may step several times in between, as a GAN's critic does."""


class MissingStepWarning(Extension):
    """Watches one weight between passes. A change within a pass, such as a clamp, is no update."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._weight = None
        for weight in all_weights(context.frameworks.chunks):
            if getattr(context.frameworks.parameter_of(weight), "requires_grad", False):
                self._weight = weight
        self._state_after_pass: tuple[int, int | None] | None = None
        self._passes = 0
        self._updates = 0

    def pre_forward(self, step: Step, forward: ForwardPass, arguments: object) -> None:
        if step.updated or not (forward.is_training and forward.is_grad_enabled):
            return
        self._passes += 1
        self._updates += self._state_after_pass not in (None, self._weight_state())
        if self._updates == _TOO_MANY_UPDATES or self._passes == _TOO_MANY_PASSES:
            self._warn(f"the model has run {self._passes} training passes")

    def post_forward(self, step: Step) -> None:
        self._state_after_pass = self._weight_state()

    def post_step(self, step: Step) -> None:
        self.context.steps.listeners.remove(self)

    def pre_close(self, closing: Closing) -> None:
        is_orderly = not (closing.is_failing or closing.is_collected)
        if is_orderly and not self.context.steps.counter.has_stepped:
            self._warn("the monitor is closing")

    def _weight_state(self) -> tuple[int, int | None] | None:
        """A value that changes when the weight is replaced or edited."""
        if self._weight is None:
            return None
        parameter = self.context.frameworks.parameter_of(self._weight)
        if parameter is None or torch.nn.parameter.is_lazy(parameter):
            return None
        return id(parameter), private.version(parameter)

    def _warn(self, situation: str) -> None:
        advice = "the optimizer given to watch() never stepped; pass the one that trains the model"
        if not self.context.frameworks.optimizers:
            advice = (
                "monitor.step() was never called; call it just before updating the weights, or pass"
                " the optimizer to watch()"
            )
        text = f"{situation} with no step logged: {advice}"
        self.context.messages.warn_for_run(text, key="no step")


class OtherOptimizerWarning(Extension):
    """Notices a new optimizer that has taken over, as when a loop unfreezes the model's body."""

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return bool(context.frameworks.optimizers)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._given = weakref.WeakSet(adapter.optimizer for adapter in context.optimizers)
        self._other_updates = 0
        """The steps that other optimizers have taken since the monitor's latest."""
        self._usual = 0
        """How many of those the latest step had. They are part of the loop."""

    def attach(self) -> Iterator[Removable]:
        yield patches.after_any_optimizer_step(self._after_step)

    def post_step(self, step: Step) -> None:
        self._usual, self._other_updates = self._other_updates, 0

    def _after_step(self, optimizer: Any) -> None:
        context, step = self.context, self.context.steps.open_step
        if optimizer in self._given or (step is not None and step.updating):
            return  # It is one of the monitor's, or is inside one.
        self._other_updates += 1
        extra = self._other_updates - self._usual
        is_due = extra in (_TOO_MANY_UPDATES, _TOO_MANY_OTHER_UPDATES)
        if is_due and context.steps.counter.has_stepped:
            with context.messages.guard("a hook failed"):
                self._warn_if_it_has_taken_over(optimizer, extra)

    def _warn_if_it_has_taken_over(self, optimizer: Any, extra_updates: int) -> None:
        context = self.context
        trained = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        if trained.isdisjoint(map(id, context.frameworks.parameters())):
            return
        has_replaced_one = any(
            adapter.optimizer is None or not trained.isdisjoint(map(id, adapter.parameters()))
            for adapter in context.optimizers
        )
        if has_replaced_one or extra_updates == _TOO_MANY_OTHER_UPDATES:
            number = context.steps.next_number() - 1
            context.messages.warn_for_run(
                f"no step has been logged since step {number}: an optimizer that watch() was not"
                f" given ({type(optimizer).__name__}) trains the model now. When you replace the"
                " optimizer, close() the monitor, and watch again with the new one and"
                f" start_step={number}",
                key="another optimizer",
            )
