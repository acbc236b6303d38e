"""Cut a tensor into the pieces that a kernel reads, and keep track of where each one lies.

An *index* counts a tensor's elements in the order of ``tensor.flatten()``. An *offset* counts them
in memory. The two differ for a transposed tensor, which a kernel still reads from front to back.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

_CPU_COPY = 1 << 18
_DEVICE_COPY = 1 << 24
_MEMORY_DIMS = 4
_MOST_PERMUTED = 1 << 31
"""A GPU turns offsets into indices in 32 bits."""


class Frame(NamedTuple):
    """Where the elements of one slot lie in the tensor that was measured."""

    shape: tuple[int, ...] | None
    """The whole tensor's shape, or None if the slot's index says nothing about that tensor."""
    start: int = 0
    """The index of the piece's first element."""
    expert: int = -1
    """The expert that the piece belongs to, in a stack of experts."""


UNPLACED = Frame(None)


@functools.lru_cache(maxsize=1024)
def frame_of(shape: tuple[int, ...]) -> Frame:
    """A whole tensor's frame. A new one for each weight would keep the garbage collector busy."""
    return Frame(shape)


class Stack(NamedTuple):
    """Says that a tensor holds the weights of several experts, one after the other."""

    first: int
    """The global number of the rank's first expert."""
    size: int
    """The number of elements of each expert."""
    skipped: int = 0
    """How many elements of the rank's experts come before the tensor, if that is a flat slice."""

    def cut(self, tensor: torch.Tensor, frame: Frame) -> list[tuple[torch.Tensor, Frame]]:
        """Each expert's part of a tensor. Those of a contiguous tensor are contiguous views."""
        tensor = tensor.detach()
        passed, into_expert = divmod(self.skipped + frame.start, self.size)
        if tensor.dim() > 1 and not into_expert and math.prod(tensor.shape[1:]) == self.size:
            parts = list(tensor.unbind())
        else:
            edges = range(self.size - into_expert, tensor.numel(), self.size)
            parts = list(tensor.reshape(-1).tensor_split(list(edges)))
        found, start = [], frame.start
        for expert, part in enumerate(parts, start=self.first + passed):
            found.append((part, Frame(frame.shape, start, expert)))
            start += part.numel()
        return found


class MemoryOrder(NamedTuple):
    """How offsets turn into indices. In memory, the tensor has at most four dims."""

    channel_stride: int = 1
    """The distance in memory between neighbours along the tensor's own last dim."""
    size_1: int = 0
    size_2: int = 1
    size_3: int = 1
    """The sizes of the inner dims in memory. ``size_1`` is 0 for a contiguous tensor."""
    step_0: int = 0
    step_1: int = 0
    step_2: int = 0
    step_3: int = 0
    """By how much each dim in memory advances the index."""


CONTIGUOUS = MemoryOrder()


def width_of(tensor: torch.Tensor) -> int:
    """The size of the last dim: the number of channels of each token."""
    return tensor.size(-1) if tensor.dim() else 1


def memory_order(piece: torch.Tensor) -> MemoryOrder:
    if piece.is_contiguous():
        return CONTIGUOUS
    order = _permutation(piece.shape, piece.stride())
    assert order is not None, "only pieces reach a kernel"
    return order


def in_memory_order(piece: torch.Tensor) -> torch.Tensor:
    """A flat view of a piece."""
    return piece.detach().as_strided((piece.numel(),), (1,))


def cut(
    tensor: torch.Tensor, frame: Frame, stack: Stack | None = None
) -> Iterator[tuple[torch.Tensor, Frame]]:
    """Yield pieces that hold each element once, in order. Any copy is of bounded size.

    A piece has no gaps in memory, and belongs to one expert of a ``stack``.
    """
    if not tensor.numel():
        return
    for part, part_frame in [(tensor, frame)] if stack is None else stack.cut(tensor, frame):
        if part.is_contiguous() or _permutation(part.shape, part.stride()) is not None:
            yield part, part_frame
            continue
        start = part_frame.start
        for copy in copies(part.detach(), _CPU_COPY if part.is_cpu else _DEVICE_COPY):
            yield copy, part_frame._replace(start=start)
            start += copy.numel()


def copies(tensor: torch.Tensor, limit: int) -> Iterator[torch.Tensor]:
    """Yield contiguous parts of at most ``limit`` elements, in the order of their indices."""
    per_slice = tensor.numel() // len(tensor)
    if per_slice > limit:
        for part in tensor:
            yield from copies(part, limit)
    else:
        step = limit // per_slice
        for start in range(0, len(tensor), step):
            yield tensor[start : start + step].contiguous()


@functools.lru_cache(maxsize=1024)
def _permutation(shape: tuple[int, ...], strides: tuple[int, ...]) -> MemoryOrder | None:
    """The order of a tensor that is contiguous but for the order of its dims, or else None."""
    long_dims = [dim for dim, size in enumerate(shape) if size > 1]
    sizes: list[int] = []
    steps: list[int] = []
    for dim in sorted(long_dims, key=strides.__getitem__):  # From the innermost in memory.
        if strides[dim] != math.prod(sizes):
            return None
        step = math.prod(shape[dim + 1 :])
        if sizes and step == steps[0] * sizes[0]:  # The two dims are neighbours in the index too.
            sizes[0] *= shape[dim]
        else:
            sizes.insert(0, shape[dim])
            steps.insert(0, step)
    missing = _MEMORY_DIMS - len(sizes)
    if missing < 0 or math.prod(shape) >= _MOST_PERMUTED:
        return None
    sizes, steps = [1] * missing + sizes, [math.prod(shape)] * missing + steps
    return MemoryOrder(strides[-1] if shape[-1] > 1 else 1, *sizes[1:], *steps)
