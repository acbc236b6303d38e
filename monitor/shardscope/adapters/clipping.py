"""torch's functions that clip gradients. They have no hook, and may have been imported by name.

So the helpers that they look up in their own module at each call are wrapped.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import torch

from shardscope.adapters import private
from shardscope.adapters.torch.dtensor_placements import is_partial, local_part
from shardscope_hooks.attachments import FunctionWrapper, Removable


class ClippingListener(Protocol):
    def gradients_may_be_clipped(self, gradients: Sequence[torch.Tensor]) -> None:
        """They are about to be, in a way that cannot be undone by arithmetic."""

    def gradients_were_scaled(
        self,
        gradients: Sequence[torch.Tensor],
        get_factor: Callable[[], torch.Tensor],
        norm: torch.Tensor | None,
    ) -> None:
        """``norm`` is what the factor follows from, if that is a Euclidean norm with a limit."""


class ClippingWatcher(threading.local):
    _is_accounted_for = False
    """Whether this thread is inside a call that the listener need not hear more of."""
    _norm_type = 2.0
    """Of the latest norm that this thread has taken."""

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
        self._norm_type = args[1] if len(args) > 1 else kwargs.get("norm_type", 2.0)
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

        norm = torch.as_tensor(local_part(total_norm)).detach()

        def get_factor() -> torch.Tensor:
            return (float(max_norm) / (norm + 1e-6)).clamp(max=1.0)

        gradients = [own.grad for own in parameters if own.grad is not None]
        is_limited = isinstance(max_norm, torch.Tensor) or math.isfinite(float(max_norm))
        is_checked = is_limited and self._norm_type == 2
        self._listener.gradients_were_scaled(gradients, get_factor, norm if is_checked else None)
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
