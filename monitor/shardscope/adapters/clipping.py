"""torch's functions that clip gradients. They have no hook, and may have been imported by name.

So the helpers that they look up in their own module at each call are wrapped.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from shardscope.adapters import private
from shardscope.adapters.dtensor_placements import is_partial, local_part
from shardscope_hooks.attachments import FunctionWrapper, Removable


class ClippingListener(Protocol):
    def gradients_may_be_clipped(self, gradients: Sequence[torch.Tensor]) -> None:
        """They are about to be, in a way that cannot be undone by arithmetic."""

    def gradients_were_scaled(
        self, gradients: Sequence[torch.Tensor], get_factor: Callable[[], torch.Tensor]
    ) -> None: ...


class ClippingWatcher(threading.local):
    _is_accounted_for = False
    """Whether this thread is inside a call that the listener need not hear more of."""

    def __init__(self, listener: ClippingListener) -> None:
        self._listener = listener

    def attach(self) -> Iterator[Removable]:
        wrappers: dict[str, Callable[..., Any]] = {
            "norm": self._take_norm,
            "scale": self._scale,
            "group": self._group,
        }
        for job, owner, name in private.clipping_functions():
            yield FunctionWrapper(owner, name, wrappers[job])

    def _take_norm(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._accounted_for():
            return function(*args, **kwargs)

    def _scale(
        self,
        function: Callable[..., Any],
        parameters: Any,
        max_norm: float,
        total_norm: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # A partial norm has no value on one rank, and reading it would start a collective.
        if self._is_accounted_for or is_partial(total_norm):
            return function(parameters, max_norm, total_norm, *args, **kwargs)
        parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
        with self._accounted_for():
            result = function(parameters, max_norm, total_norm, *args, **kwargs)

        def get_factor() -> torch.Tensor:
            norm = torch.as_tensor(local_part(total_norm)).detach()
            return (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)

        gradients = [own.grad for own in parameters if own.grad is not None]
        self._listener.gradients_were_scaled(gradients, get_factor)
        return result

    def _group(self, function: Callable[..., Any], lists: Any, *args: Any, **kwargs: Any) -> Any:
        """Every clipping function sorts its gradients by device first."""
        if not self._is_accounted_for:
            self._listener.gradients_may_be_clipped(lists[0])
        return function(lists, *args, **kwargs)

    @contextlib.contextmanager
    def _accounted_for(self) -> Iterator[None]:
        before, self._is_accounted_for = self._is_accounted_for, True
        try:
            yield
        finally:
            self._is_accounted_for = before
