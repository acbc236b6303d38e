"""Catch the gradient of a tensor that a module took or returned.

``register_full_backward_hook`` would do it by inserting nodes into the graph, which changes
results and breaks in-place operations. Tensor hooks change nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import unserializable_hook

from shardscope_hooks import private
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import Identity
from shardscope_hooks.tensors import PLAIN_TYPES


class GradientHook:
    """Calls :meth:`on_gradient` each time that a backward pass reaches one tensor."""

    __torch_unserializable__ = True  # Saving a hooked tensor drops the hook without a warning.

    needs_values = True
    """Whether the gradient's values matter. If not, no tensor work is done, and the hook may be
    called more than once, and with the gradient of more than its tensor.
    """
    is_on_leaf = False
    _view: _View | None = None
    _followers: tuple[GradientHook, ...] = ()
    """Later hooks on the same tensor, which this one calls, so that all share one reading."""

    def on_gradient(self, gradient: torch.Tensor, identity: Identity = None) -> None:
        raise NotImplementedError

    def on_error(self, error: Exception) -> None:
        """Receive an error that would otherwise be raised into the backward pass."""
        raise NotImplementedError

    def attach(self, tensor: torch.Tensor, leaf_hooks: list[Removable]) -> None:
        """Hook a tensor. A leaf's hook outlives the graph, so its handle joins ``leaf_hooks``."""
        # Reading grad_fn rebuilds the node of a view that was edited in place. Hooking the stale
        # node can crash the process.
        node = tensor.grad_fn
        if node is None:
            self.is_on_leaf = True
            leaf_hooks.append(tensor.register_hook(self))  # type: ignore[no-untyped-call]
            return
        if type(tensor) is torch.Tensor:
            first = private.hook_node_of(tensor, node, self, self.needs_values)
            if first is not self:
                first._followers += (self,)
                return
        else:
            tensor.register_hook(self)  # type: ignore[no-untyped-call]
        # Editing a view in place takes its node out of the graph. Its base's node then has it all.
        # The views that a custom Function returns may not be edited.
        base = private.view_base(tensor)
        if base is None or base.grad_fn is None or isinstance(node, BackwardCFunction):
            return
        if not self.needs_values:
            _hook_base(base, self)
        elif _View.can_follow(tensor, base):
            self._view = _View.of(tensor, base)
            _hook_base(base, self._from_base)

    def __call__(self, gradient: torch.Tensor | None, is_of_base: bool = False) -> None:
        try:
            view = self._view
            if gradient is None or (view is not None and view.is_edited() != is_of_base):
                return
            if torch.is_grad_enabled() and not private.in_full_backward():
                return  # A gradient penalty's inner pass, which does not differentiate the loss.
            if view is not None and is_of_base:
                gradient = view.part_of(gradient)
            if not self._followers:
                self.on_gradient(gradient)
                return
            identity = object()
            for hook in (self, *self._followers):
                hook.on_gradient(gradient, identity)
        except Exception as error:
            self.on_error(error)

    @unserializable_hook  # type: ignore[untyped-decorator]
    def _from_base(self, gradient: torch.Tensor | None) -> None:
        self(gradient, is_of_base=True)


def _hook_base(base: torch.Tensor, hook: Callable[..., None]) -> None:
    if type(base) is torch.Tensor:
        private.hook_node_of(base, base.grad_fn, hook, may_share=False)
    else:
        base.register_hook(hook)  # type: ignore[no-untyped-call]


class _View(NamedTuple):
    """Enough of a view to find its part of its base's gradient, without keeping it alive."""

    counter: torch.Tensor
    version: int | None
    geometry: tuple[torch.Size, tuple[int, ...], int] | None
    """The view's shape, strides and offset in its base, or None for a DTensor, which has all."""
    base_strides: tuple[int, ...]

    @staticmethod
    def can_follow(view: torch.Tensor, base: torch.Tensor) -> bool:
        """Whether the view can be cut from its base's gradient. A DTensor needs a collective."""
        is_whole_dtensor = hasattr(view, "placements") and view.numel() == base.numel()
        return view.dtype is base.dtype and (type(view) in PLAIN_TYPES or is_whole_dtensor)

    @classmethod
    def of(cls, view: torch.Tensor, base: torch.Tensor) -> _View:
        geometry = None
        if type(view) in PLAIN_TYPES:
            offset = int(view.storage_offset() - base.storage_offset())
            geometry = (view.shape, view.stride(), offset)
        return cls(private.version_counter(view), private.version(view), geometry, base.stride())

    def is_edited(self) -> bool:
        return private.version(self.counter) != self.version

    def part_of(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.geometry is None:
            return gradient
        with private.outside_dispatch_modes():
            gradient = gradient.detach()
            if gradient.stride() != self.base_strides:
                laid_out = gradient.new_empty_strided(gradient.shape, self.base_strides)
                gradient = laid_out.copy_(gradient)
            shape, strides, offset = self.geometry
            return gradient.as_strided(shape, strides, gradient.storage_offset() + offset)
