"""Warn when the model is being trained, but no step of the monitor's ever ends."""

from __future__ import annotations

import torch

from shardscope.adapters.base import all_weights
from shardscope.adapters.frameworks import Frameworks
from shardscope.capture.counter import StepCounter
from shardscope.core.messages import Messages
from shardscope_hooks import private

_TOO_MANY_UPDATES = 3
_TOO_MANY_PASSES = 5000


class MissingStepWarning:
    """It watches one weight. A change within a pass, such as a clamp, is no update."""

    def __init__(self, frameworks: Frameworks, counter: StepCounter, messages: Messages) -> None:
        self._frameworks = frameworks
        self._counter = counter
        self._messages = messages
        self._weight = None
        for weight in all_weights(frameworks.chunks):
            if getattr(frameworks.parameter_of(weight), "requires_grad", False):
                self._weight = weight
        self._state_after_pass: tuple[int, int | None] | None = None
        self._passes = 0
        self._updates = 0

    def on_pass_start(self) -> None:
        if self._counter.has_stepped:
            return
        self._passes += 1
        self._updates += self._state_after_pass not in (None, self._state())
        if self._updates == _TOO_MANY_UPDATES or self._passes == _TOO_MANY_PASSES:
            self._warn(f"the model has run {self._passes} training passes")

    def on_pass_end(self) -> None:
        if not self._counter.has_stepped:
            self._state_after_pass = self._state()

    def on_close(self) -> None:
        if not self._counter.has_stepped:
            self._warn("the monitor is closing")

    def _state(self) -> tuple[int, int | None] | None:
        """Changes when the weight is replaced or edited."""
        parameter = None if self._weight is None else self._frameworks.parameter_of(self._weight)
        if parameter is None or torch.nn.parameter.is_lazy(parameter):
            return None
        return id(parameter), private.version(parameter)

    def _warn(self, situation: str) -> None:
        advice = "the optimizer given to watch() never stepped; pass the one that trains the model"
        if not self._frameworks.optimizers:
            advice = (
                "monitor.step() was never called; call it just before updating the weights, or pass"
                " the optimizer to watch()"
            )
        self._messages.warn_for_run(f"{situation} with no step logged: {advice}", key="no step")
