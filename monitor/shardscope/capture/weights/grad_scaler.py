"""Find the ``GradScaler`` that scales the model's loss, and follow what it does."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardscope import patches
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.optimizer import TorchOptimizer
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.loop_hooks import LoopHooks
from shardscope_hooks import private
from shardscope_hooks.attachments import MethodWrapper, Removable
from shardscope_hooks.outputs import all_tensors


class GradScalerHooks(Extension):
    """Wraps three methods of one scaler object: the user's, or any that scales a loss while the
    model's is not known. The wrappers pass on the calls of a scaler that proves to be another's.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wrapped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._wrappers: list[Removable] = []

    def attach(self) -> Iterator[Removable]:
        if self.context.scaling.scaler is not None:
            self._wrap(self.context.scaling.scaler)
        if self.context.options.grad_scale is None:
            yield from patches.grad_scaler_scale(self._scale)

    def close(self, closing: Closing) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def _wrap(self, scaler: Any) -> None:
        for name, handler in (
            ("unscale_", self._unscale),
            ("step", self._step),
            ("update", self._update),
        ):
            # A scaler may outlive the model, so its wrappers refer to the monitor only weakly.
            around = functools.partial(_if_models, weakref.WeakMethod(handler), id(scaler))
            self._wrappers.append(MethodWrapper(scaler, name, around))

    def _scale(self, scale: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        """Have the backward pass of a scaled loss say whose it is."""
        scaled = scale(scaler, *args, **kwargs)
        scaling = self.context.scaling
        if scaling.scaler is not None or not scaler.is_enabled():
            return scaled
        if scaler not in self._wrapped:
            self._wrapped.add(scaler)
            self._wrap(scaler)

        def begin(gradient: torch.Tensor) -> None:
            scaling.scaler_in_backward = scaler
            private.after_backward(end)

        def end() -> None:
            scaling.scaler_in_backward = None

        for loss in all_tensors(scaled):
            if loss.requires_grad:
                loss.register_hook(begin)  # type: ignore[no-untyped-call]
        return scaled

    def _unscale(self, unscale: Callable[..., Any], optimizer: Any) -> Any:
        result = unscale(optimizer)
        for group in optimizer.param_groups:
            self.context.scaling.unscaled.update(map(id, group["params"]))
        return result

    def _update(self, update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.context.scaling.unscaled.clear()
        return update(*args, **kwargs)

    def _step(self, step: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Emit a step that the scaler skips. It fires no optimizer hook, and is the one to see."""
        hooks = self.context.extension(LoopHooks)
        updates_before = hooks.updates_begun
        result = step(optimizer, *args, **kwargs)
        if hooks.updates_begun == updates_before:
            adapter = self._adapter_of(optimizer)
            if adapter is not None:
                hooks.update_now(adapter)
        return result

    def _adapter_of(self, optimizer: Any) -> OptimizerAdapter | None:
        inner = getattr(optimizer, "optimizer", optimizer)  # A trainer may have wrapped it.
        for candidate in (optimizer, inner):
            for adapter in self.context.optimizers:
                if isinstance(adapter, TorchOptimizer) and adapter.optimizer is candidate:
                    return adapter
        return None


def _if_models(
    reference: weakref.WeakMethod[Any],
    scaler_id: int,
    method: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Route a call through its handler if the monitor is alive and the scaler is the model's."""
    handler = reference()
    if handler is None or id(handler.__self__.context.scaling.scaler) != scaler_id:
        return method(*args, **kwargs)
    return handler(method, *args, **kwargs)
