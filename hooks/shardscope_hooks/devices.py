"""All that the monitor asks of a device: streams, capture, memory and copies.

Only the training thread and autograd's threads may call a device. A call from any other thread
could invalidate a CUDA graph that is being captured. The tests put a simulated device in ``KNOWN``.
"""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardscope_hooks import private

_MARK_BYTES = 16
_SMALLEST_BLOCK = 64
_SLAB_BYTES = 1 << 18
"""Small blocks are cut from slabs, since each allocation of pinned memory is slow."""


class Device:
    """A device whose work is done when a call returns, as a CPU's is."""

    pinned: PinnedPool | None = None
    """The host memory that an asynchronous device copies to and from."""

    def __init__(self, where: torch.device) -> None:
        self.where = where

    def stream_id(self) -> int:
        """The handle of the current stream."""
        return 0

    def current_stream(self) -> Any:
        return None

    def on_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def is_current(self) -> bool:
        """Whether a kernel that this thread launches would run on this device."""
        return True

    def made_current(self) -> AbstractContextManager[Any]:
        return contextlib.nullcontext()

    def is_capturing(self) -> bool:
        """Whether the current stream's work goes into a graph instead of being done."""
        return False

    def launches_at_once(self, stream_id: int) -> bool:
        """Whether this thread's current device is this one, with that stream, and no capture."""
        return self.is_current() and self.stream_id() == stream_id and not self.is_capturing()

    def zeros(self, *shape: int) -> torch.Tensor:
        """New float64 memory. Never call this during a capture."""
        with torch.inference_mode(False):
            return torch.zeros(shape, dtype=torch.float64, device=self.where)

    def fill(self, target: torch.Tensor, value: float) -> None:
        target.fill_(value)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        """Copy on the current stream. One of the two tensors may be pinned memory."""
        target.copy_(source)

    def synchronize(self) -> None:
        """Wait for all streams. No hook may call this."""


class CudaDevice(Device):
    def __init__(self, where: torch.device) -> None:
        super().__init__(where)
        self._index = where.index
        self.pinned = PinnedPool(self, _allocate_pinned)

    def stream_id(self) -> int:
        return private.raw_cuda_stream(self._index)

    def current_stream(self) -> Any:
        return torch.cuda.current_stream(self._index)

    def on_stream(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def is_current(self) -> bool:
        return private.current_cuda_device() == self._index

    def made_current(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self._index)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def launches_at_once(self, stream_id: int) -> bool:
        return private.launches_at_once(self._index, stream_id)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)


class Block:
    """Bytes for one copy, and a mark that the device sets when it is done with them."""

    def __init__(self, memory: torch.Tensor) -> None:
        self.nbytes = len(memory)
        self.mark = memory[:1]
        self._mark = self.mark.numpy()
        self._payload = memory[_MARK_BYTES:]

    def is_done(self) -> bool:
        """Whether the device has finished the copy. Any thread may ask."""
        return bool(self._mark[0])

    def begin_use(self, like: torch.Tensor) -> torch.Tensor:
        """Clear the mark, and return the payload with the shape and the dtype of a tensor."""
        self._mark[0] = 0
        return self._payload[: like.nbytes].view(like.dtype).view(like.shape)


class PinnedPool:
    """Pinned host memory that is reused and never freed.

    Freeing a pinned tensor records a CUDA event, and querying an event is a CUDA call too. Neither
    may happen on a background thread. So the device marks the end of each copy in the memory.
    """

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
        """Give a block back. Any thread may, even before the device is done with it."""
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


def _allocate_pinned(nbytes: int) -> torch.Tensor:
    return torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


KNOWN: dict[torch.device, Device] = {}
"""The devices met so far. They last as long as the process, so pinned memory is never freed."""


def of(where: torch.device) -> Device:
    """Get the ``Device`` for a tensor's ``device``, which on CUDA has to have an index."""
    device = KNOWN.get(where)
    if device is None:
        device = KNOWN[where] = CudaDevice(where) if where.type == "cuda" else Device(where)
    return device


def current_accelerator() -> torch.device | None:
    """The GPU that this process uses, if it has begun to use one."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    return torch.device("cuda", torch.cuda.current_device())
