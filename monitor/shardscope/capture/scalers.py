"""Find the ``GradScaler`` that scales the model's loss, and follow what it does."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.optimizer import TorchOptimizer
from shardscope.capture.graph_updates import UpdateRouter
from shardscope_hooks import private
from shardscope_hooks.attachments import FunctionWrapper, MethodWrapper, Removable
from shardscope_hooks.outputs import all_tensors


class ScalerSearch:
    """A scaler is the model's if the backward pass of a loss that it scaled reaches the model."""

    def __init__(self) -> None:
        self.in_backward: Any = None
        """The scaler of the backward pass that is under way, if it has one."""
        self.is_searching = True

    def attach(self) -> Iterator[Removable]:
        classes: list[type] = [torch.amp.GradScaler]
        for cls in classes:
            classes += cls.__subclasses__()
            if "scale" in vars(cls):
                yield FunctionWrapper(cls, "scale", self._scale)

    def _scale(self, method: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
        scaled = method(scaler, *args, **kwargs)
        if self.is_searching and scaler.is_enabled():

            def begin(gradient: torch.Tensor) -> None:
                self.in_backward = scaler
                private.after_backward(self._end)

            for loss in all_tensors(scaled):
                if loss.requires_grad:
                    loss.register_hook(begin)  # type: ignore[no-untyped-call]
        return scaled

    def _end(self) -> None:
        self.in_backward = None


def follow_skipped_steps(
    scaler: Any, updates: UpdateRouter, optimizers: Sequence[OptimizerAdapter]
) -> Removable:
    """A step that the scaler skips fires no optimizer hook, and is the one to be seen."""
    # A scaler may outlive the model, so it gets only weak references.
    hooked = [own for own in optimizers if isinstance(own, TorchOptimizer)]
    adapter_of = weakref.WeakValueDictionary({id(own.optimizer): own for own in hooked})
    reference = weakref.ref(updates)

    def step(method: Callable[..., Any], optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        router = reference()
        inner = getattr(optimizer, "optimizer", optimizer)  # That of a trainer's wrapper.
        adapter = adapter_of.get(id(optimizer)) or adapter_of.get(id(inner))
        if router is None or adapter is None:
            return method(optimizer, *args, **kwargs)
        updates_before = router.updates_begun
        result = method(optimizer, *args, **kwargs)
        if router.updates_begun == updates_before:
            router.update_now(adapter)
        return result

    return MethodWrapper(scaler, "step", step)
