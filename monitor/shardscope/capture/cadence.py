"""Notice training passes that end in no step of the monitor's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from shardscope.adapters.base import Removable
from shardscope.adapters.optimizers import Driver
from shardscope.adapters.stack import Stack
from shardscope.capture.model import Chunk
from shardscope.messages import Messages
from shardscope_hooks import private
from shardscope_hooks.attachments import MethodWrapper

_TOO_MANY_UPDATES = 3
_TOO_MANY_PASSES = 5000


class Cadence:
    """Ranks count steps on their own, so one that skips a step would pair its next with the
    others' last. The numbers of microbatches may differ between ranks and prove nothing. What
    gives a skip away is a pass after the gradients were cleared, the weights were updated, or
    DDP reduced the gradients. Ranks compare how often that has happened.
    """

    def __init__(self, chunks: Sequence[Chunk], stack: Stack, messages: Messages) -> None:
        self._stack = stack
        self._messages = messages
        trained = [w for w in chunks[-1].weights if getattr(w.parameter, "requires_grad", False)]
        self._sentinel = trained[-1] if trained else None
        self._manual = True
        self._has_stepped = False
        self._seen: tuple[int, int | None] | None = None
        """The sentinel's identity and version at the previous pass."""
        self.skips = 0
        self._restart()

    def attach(self, drivers: Sequence[Driver]) -> list[Removable]:
        self._manual = not drivers

        def zero_grad(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._over = self._passes > 0
            return method(*args, **kwargs)

        # With several optimizers, clearing one's gradients in mid-step is ordinary.
        only = drivers[0].optimizer if len(drivers) == 1 else None
        return [MethodWrapper(only, "zero_grad", zero_grad)] if hasattr(only, "zero_grad") else []

    def on_pass(self) -> None:
        parameter = None if self._sentinel is None else self._sentinel.parameter
        before, self._seen = self._seen, None
        if parameter is not None:
            self._seen = id(parameter), private.version(parameter)
        updated = bool(
            before and self._seen and before[0] == self._seen[0] and before != self._seen
        )
        self.skips += self._over or updated
        self._updates += updated
        self._passes += 1
        self._over = bool(self._stack.first(lambda adapter: adapter.reduces_gradients()))
        if self._updates == _TOO_MANY_UPDATES or self._passes == _TOO_MANY_PASSES:
            self._warn(f"the model has run {self._passes} training passes")

    def on_step(self) -> None:
        self._has_stepped = True
        self._restart()

    def on_close(self) -> None:
        if not self._has_stepped:
            self._warn("the monitor is closing")

    def _restart(self) -> None:
        self._passes = self._updates = 0
        self._over = False
        self._seen = None

    def _warn(self, situation: str) -> None:
        advice = (
            "monitor.step() was never called; call it just before updating the weights, or pass"
            " the optimizer to watch()"
            if self._manual
            else "the optimizer given to watch() never stepped; pass the one that trains the model"
        )
        self._messages.warn_for_run(f"{situation} with no step logged: {advice}", key="no step")
