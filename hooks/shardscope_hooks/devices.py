"""All that the monitor asks of a device: streams, capture, memory and copies.

Only the training thread and autograd's threads may call a device. A call from any other thread
could invalidate a CUDA graph that is being captured. The tests put a simulated device in ``KNOWN``.
"""

from __future__ import annotations

import contextlib
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardscope_hooks import private
from shardscope_hooks.pinned import PinnedPool


class Device:
    """A device whose work is done when a call returns, as a CPU's is."""

    pinned: PinnedPool | None = None
    """For a device that works asynchronously, the host memory that it copies to and from."""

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
        """On the current stream. One of the two may be pinned memory."""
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

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)


def _allocate_pinned(nbytes: int) -> torch.Tensor:
    return torch.zeros(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)


KNOWN: dict[torch.device, Device] = {}
"""They last as long as the process, so that their pinned memory is never freed."""


def of(where: torch.device) -> Device:
    """``where`` is a tensor's device, so a CUDA one has an index."""
    device = KNOWN.get(where)
    if device is None:
        device = KNOWN[where] = CudaDevice(where) if where.type == "cuda" else Device(where)
    return device


def current_accelerator() -> torch.device | None:
    """The GPU that this process uses, if it has begun to use one."""
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        return None
    return torch.device("cuda", torch.cuda.current_device())
