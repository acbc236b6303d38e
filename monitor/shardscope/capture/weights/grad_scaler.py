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

_HANDLERS = {"unscale_": "_unscale", "step": "_step", "update": "_update"}


class GradScalerHooks(Extension):
    """Wraps three methods of one scaler object.

    That is the user's scaler, or else one that scales a loss. If that loss proves to be another
    model's, the wrappers come off again at their first call.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._wrappers: list[MethodWrapper] = []

    def attach(self) -> Iterator[Removable]:
        if self.context.scaling.scaler is not None:
            self._wrap(self.context.scaling.scaler)
        if self.context.options.grad_scale is None:
            yield from patches.grad_scaler_scale(self._scale)

    def close(self, closing: Closing) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def handler_for(self, scaler: Any, name: str) -> Callable[..., Any] | None:
        """The handler of a wrapped method, unless the scaler is another model's."""
        if scaler is self.context.scaling.scaler:
            handler: Callable[..., Any] = getattr(self, _HANDLERS[name])
            return handler
        for wrapper in self._wrappers:
            if wrapper.owner is scaler:
                wrapper.remove()
        self._wrappers = [wrapper for wrapper in self._wrappers if wrapper.owner is not scaler]
        return None

    def _wrap(self, scaler: Any) -> None:
        if any(wrapper.owner is scaler for wrapper in self._wrappers):
            return
        for name in _HANDLERS:
            # A scaler may outlive the model, so its wrappers refer to the monitor only weakly.
            around = functools.partial(_route_call, weakref.ref(self), weakref.ref(scaler), name)
            self._wrappers.append(MethodWrapper(scaler, name, around))

    def _scale(self, scale: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Have the backward pass of a scaled loss say whose it is."""
        scaled = scale(scaler, *args, **kwargs)
        scaling = self.context.scaling
        if scaling.scaler is not None or not scaler.is_enabled():
            return scaled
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

    def _update(self, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.context.scaling.unscaled.clear()
        return update(*args, **kwargs)

    def _step(self, step: Callable[..., Any], /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        """Emit a step that the scaler skips. It fires no optimizer hook, and is the one to see."""
        hooks = self.context.extension(LoopHooks)
        updates_before = hooks.updates_begun
        result = step(optimizer, *args, **kwargs)
        if hooks.updates_begun == updates_before:
            adapter = self._adapter_of(optimizer)
            if adapter is not None:
                hooks.emit_whole_update(adapter)
        return result

    def _adapter_of(self, optimizer: Any) -> OptimizerAdapter | None:
        inner = getattr(optimizer, "optimizer", optimizer)  # A trainer may have wrapped it.
        for candidate in (optimizer, inner):
            for adapter in self.context.optimizers:
                if isinstance(adapter, TorchOptimizer) and adapter.optimizer is candidate:
                    return adapter
        return None


def _route_call(
    hooks_reference: weakref.ref[GradScalerHooks],
    scaler_reference: weakref.ref[Any],
    name: str,
    method: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    hooks = hooks_reference()
    handler = None if hooks is None else hooks.handler_for(scaler_reference(), name)
    if handler is None:
        return method(*args, **kwargs)
    return handler(method, *args, **kwargs)
