"""Catch the gradient of a tensor that a module took or returned.

``register_full_backward_hook`` would do it by inserting nodes into the graph, which changes
results and breaks in-place operations. Tensor hooks change nothing.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.autograd.function import BackwardCFunction
from torch.utils.hooks import RemovableHandle, unserializable_hook

from shardscope_hooks import private
from shardscope_hooks.clock import Clock
from shardscope_hooks.recorder import Recorder
from shardscope_hooks.tensors import PLAIN_TYPES


class Gradients:
    """Places gradient hooks, and takes those on leaves away again when the step ends."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.repeats_are_replays = False
        """Whether a hook that fires again sees the same gradient, as in zero-bubble schedules."""
        self._on_leaves: list[RemovableHandle] = []

    def watch(self, row: int, tensor: torch.Tensor, clock: Clock, microbatch: int | None) -> None:
        # Reading grad_fn rebuilds the node of a view that was edited in place. Hooking the stale
        # node can crash the process.
        node = tensor.grad_fn
        catcher = _Catcher(self, row, clock, microbatch, leaf=node is None)
        handle = tensor.register_hook(catcher)  # type: ignore[no-untyped-call]
        if node is None:
            self._on_leaves.append(handle)
            return
        base = private.view_base(tensor)
        if base is None or base.grad_fn is None or type(tensor) not in PLAIN_TYPES:
            return
        if not isinstance(node, BackwardCFunction):  # Whose views may not be edited at all.
            catcher.view = _View.of(tensor, base)
            base.register_hook(catcher.from_base)  # type: ignore[no-untyped-call]

    def end_step(self) -> None:
        for handle in self._on_leaves:
            handle.remove()
        self._on_leaves.clear()


class _View(NamedTuple):
    """Editing a view in place takes its node out of the graph; its base's node then has it all."""

    counter: torch.Tensor
    """Shares the view's version counter, but not its memory."""
    version: int | None
    geometry: tuple[torch.Size, tuple[int, ...], int] | None
    """Where the view lies in its base; None if it is all of it."""
    base_strides: tuple[int, ...]

    @classmethod
    def of(cls, view: torch.Tensor, base: torch.Tensor) -> _View:
        with private.outside_dispatch_modes():
            counter = view.detach()
            counter.data = counter.new_empty(0)
        geometry = None
        if view.numel() != base.numel():
            offset = int(view.storage_offset() - base.storage_offset())
            geometry = (view.shape, view.stride(), offset)
        return cls(counter, private.version(view), geometry, base.stride())

    @property
    def edited(self) -> bool:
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


class _Catcher:
    """Records the gradient of one tensor, once."""

    __slots__ = ("_clock", "_done", "_leaf", "_microbatch", "_owner", "_row", "view")
    __torch_unserializable__ = True  # Saving a hooked tensor drops the hook without a warning.

    def __init__(
        self, owner: Gradients, row: int, clock: Clock, microbatch: int | None, *, leaf: bool
    ) -> None:
        self._owner = owner
        self._row = row
        self._clock = clock
        self._microbatch = microbatch
        self._leaf = leaf
        self._done = False
        self.view: _View | None = None

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and (self.view is None or not self.view.edited):
            self._catch(gradient, None)

    @unserializable_hook  # type: ignore[untyped-decorator]
    def from_base(self, gradient: torch.Tensor | None) -> None:
        if gradient is not None and self.view is not None and self.view.edited:
            self._catch(gradient, self.view)

    def _catch(self, gradient: torch.Tensor, within: _View | None) -> None:
        recorder = self._owner.recorder
        if not recorder.active:
            return
        if torch.is_grad_enabled() and not private.in_full_backward():
            return  # A gradient penalty's inner pass, which does not differentiate the loss.
        try:
            if not self._done:
                self._done = True
                gradient = gradient if within is None else within.part_of(gradient)
                recorder.record(self._row, gradient, self._clock.backward_time(self._microbatch))
            elif not (self._leaf or self._owner.repeats_are_replays):
                reason = "several backward passes reached it, and their sum is never formed"
                recorder.rows.miss(self._row, reason)
        except Exception as error:
            recorder.rows.miss(self._row, f"measuring it raised {type(error).__name__}")
            recorder.rows.fault(error)
