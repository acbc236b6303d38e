"""Pinned host memory that is reused and never freed.

Freeing a pinned tensor records a CUDA event, and querying an event is a CUDA call too. Neither may
happen on the background thread. So the device marks the end of each copy in the memory itself.
"""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from shardscope_hooks.devices import Device

_MARK_BYTES = 16
_SMALLEST_BLOCK = 64
_SLAB_BYTES = 1 << 18
"""Small blocks are cut from slabs, since each allocation of pinned memory is slow."""


class Block:
    """Bytes for one copy, and a mark that the device sets when it is done with them."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.nbytes = len(memory)
        self.mark = memory[:1]
        self._mark = self.mark.numpy()
        self._payload = memory[_MARK_BYTES:]

    def is_done(self) -> bool:
        """Any thread may ask."""
        return bool(self._mark[0])

    def begin_use(self, like: torch.Tensor) -> torch.Tensor:
        """The payload, with the shape and the dtype of a tensor."""
        self._mark[0] = 0
        return self._payload[: like.nbytes].view(like.dtype).view(like.shape)


class PinnedPool:
    def __init__(self, device: Device, allocate: Callable[[int], torch.Tensor]) -> None:
        self._device = device
        self._allocate = allocate
        self._lock = threading.Lock()
        self._slabs: list[torch.Tensor] = []
        self._unused = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._released: dict[int, collections.deque[Block]] = {}
        self._done = device.zeros(1).add_(1).to(torch.uint8)
        device.synchronize()  # Any stream may read it.

    def download(self, tensor: torch.Tensor) -> tuple[Block, torch.Tensor]:
        """Start copying a tensor to the host. Release the block when its values are used up."""
        block = self._take(tensor.nbytes)
        values = block.begin_use(tensor)
        self._device.copy(values, tensor)
        self._device.copy(block.mark, self._done)
        return block, values

    def upload(self, target: torch.Tensor, values: torch.Tensor) -> None:
        """Start copying to the device. A copy from ordinary host memory would synchronise."""
        block = self._take(values.nbytes)
        self._device.copy(target, block.begin_use(values).copy_(values))
        self._device.copy(block.mark, self._done)
        self.release(block)

    def release(self, block: Block) -> None:
        """Any thread may call this, even before the device is done with the block."""
        self._released[block.nbytes].append(block)

    def _take(self, payload_bytes: int) -> Block:
        nbytes = max(_SMALLEST_BLOCK, 1 << (payload_bytes + _MARK_BYTES - 1).bit_length())
        with self._lock:
            released = self._released.setdefault(nbytes, collections.deque())
            if released and released[0].is_done():
                return released.popleft()
            released.rotate(-1)  # A stream that is stuck must not hold up the others' blocks.
            with torch.inference_mode(False):
                if len(self._unused) < nbytes:
                    self._unused = self._allocate(max(nbytes, _SLAB_BYTES))
                    self._slabs.append(self._unused)
                memory, self._unused = self._unused[:nbytes], self._unused[nbytes:]
                return Block(memory)
