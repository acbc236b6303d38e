"""Notice training passes that end in no step of the monitor's."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.utils.hooks import unserializable_hook

from shardscope.adapters.base import Removable
from shardscope.adapters.optimizers import Driver
from shardscope.adapters.stack import Stack
from shardscope.capture.model import Chunk
from shardscope.core.messages import Messages
from shardscope_hooks import private

_TOO_MANY_UPDATES = 3
_TOO_MANY_PASSES = 5000

_State = tuple[int, int | None] | None


def _state_of(tensor: torch.Tensor | None) -> _State:
    """Changes when the tensor is replaced or edited."""
    if tensor is None or torch.nn.parameter.is_lazy(tensor):
        return None
    return id(tensor), private.version(tensor)


class Cadence:
    """Ranks count steps on their own, so one that skips a step would pair its next with the
    others' last. The numbers of microbatches may differ between ranks and prove nothing. What
    gives a skip away is a step that goes on after its gradients were cleared, its weights were
    updated, or DDP reduced its gradients. Ranks compare how often that has happened, as seen on
    one weight.
    """

    def __init__(self, chunks: Sequence[Chunk], stack: Stack, messages: Messages) -> None:
        self._stack = stack
        self._messages = messages
        parameters = (stack.parameter(weight) for weight in reversed(chunks[-1].weights))
        self._sentinel = next((p for p in parameters if p is not None and p.requires_grad), None)
        self._manual = True
        self._has_stepped = False
        self._weight: _State = None
        """At the previous pass of this step."""
        self._gradient: _State = None
        """As the previous backward pass of this step left it."""
        self.skips = 0
        self._restart()

    def attach(self, drivers: Sequence[Driver]) -> list[Removable]:
        self._manual = not drivers
        sentinel = self._sentinel
        # Megatron moves each gradient away at once, and its ranks cannot step alone.
        if (
            sentinel is None
            or torch.nn.parameter.is_lazy(sentinel)
            or hasattr(sentinel, "main_grad")
        ):
            return []

        def before_accumulating(gradient: torch.Tensor) -> None:
            if self._gradient is not None and self._gradient != _state_of(sentinel.grad):
                self._skip()

        def after_accumulating(parameter: torch.Tensor) -> None:
            self._gradient = _state_of(parameter.grad)
            self._reduced = bool(self._stack.first(lambda adapter: adapter.reduces_gradients()))

        return [
            sentinel.register_hook(unserializable_hook(before_accumulating)),  # type: ignore[no-untyped-call]
            sentinel.register_post_accumulate_grad_hook(after_accumulating),  # type: ignore[no-untyped-call]
        ]

    def on_pass(self) -> None:
        sentinel = self._sentinel
        before, self._weight = self._weight, _state_of(sentinel)
        updated = before not in (None, self._weight)
        cleared = sentinel is not None and self._gradient not in (None, _state_of(sentinel.grad))
        if updated or cleared or self._reduced:
            self._skip()
        self._updates += updated
        self._passes += 1
        if self._updates == _TOO_MANY_UPDATES or self._passes == _TOO_MANY_PASSES:
            self._warn(f"the model has run {self._passes} training passes")

    def on_step(self) -> None:
        self._has_stepped = True
        self._restart()

    def on_close(self) -> None:
        if not self._has_stepped:
            self._warn("the monitor is closing")

    def _skip(self) -> None:
        self.skips += 1
        self._gradient, self._reduced = None, False

    def _restart(self) -> None:
        self._passes = self._updates = 0
        self._reduced = False
        self._weight = self._gradient = None

    def _warn(self, situation: str) -> None:
        advice = (
            "monitor.step() was never called; call it just before updating the weights, or pass"
            " the optimizer to watch()"
            if self._manual
            else "the optimizer given to watch() never stepped; pass the one that trains the model"
        )
        self._messages.warn_for_run(f"{situation} with no step logged: {advice}", key="no step")
