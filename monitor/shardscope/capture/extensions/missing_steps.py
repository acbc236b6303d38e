"""Warn when the model is being trained, but no step of the monitor's ever ends."""

from __future__ import annotations

import torch

from shardscope.adapters.base import all_weights
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Step
from shardscope_hooks import private

_TOO_MANY_UPDATES = 3
_TOO_MANY_PASSES = 5000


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
