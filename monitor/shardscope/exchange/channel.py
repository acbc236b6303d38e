"""Collectives on numpy arrays, over a gloo group of the monitor's own."""

from __future__ import annotations

import ctypes
import hashlib
import time
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shardscope.exchange import private
from shardscope.exchange.interfaces import Interface

Array = TypeVar("Array", bound=npt.NDArray[Any])


class ExchangeError(Exception):
    """The ranks can no longer exchange anything. The message gives the cause."""


class Channel:
    """One axis of the grid. All members must make the same calls with arrays of the same size."""

    def __init__(
        self,
        store: dist.Store | None,
        index: int,
        size: int,
        root: int,
        timeout: float,
        interface: Interface,
        keep_waiting: Callable[[float], None],
    ) -> None:
        """``keep_waiting`` is told now and then of the seconds waited. It raises to give up."""
        self.index = index
        self.size = size
        self.root = root
        self.collectives = 0
        self._timeout = timeout
        self._keep_waiting = keep_waiting
        self._in_flight: tuple[object, ...] | None = None
        self._group: Any = None
        if size > 1:
            assert store is not None
            self._group = private.gloo_group(
                store, index, size, timeout, interface.name, interface.address
            )

    def maximum(self, array: Array) -> Array:
        """The element-wise maximum, on all members. gloo gets it wrong if there is a NaN."""
        return self._all_reduce(array, dist.ReduceOp.MAX)

    def total(self, array: Array) -> Array:
        return self._all_reduce(array, dist.ReduceOp.SUM)

    def gather(self, array: Array) -> Array | None:
        """On the root, all members' arrays, stacked."""
        if self._group is None:
            return array[None]  # type: ignore[return-value]
        tensor, options = _tensor(array), private.gather_options(self.root)
        stack = None
        if self.index == self.root:
            stack = tensor.new_empty((self.size, *tensor.shape))
        outputs = [] if stack is None else [list(stack)]
        self._wait(self._group.gather(outputs, [tensor], options), tensor)
        return None if stack is None else stack.numpy()  # type: ignore[return-value]

    def broadcast(self, array: Array) -> Array:
        """The root's array."""
        if self._group is None:
            return array
        tensor = _tensor(array)
        options = private.broadcast_options(self.root)
        self._wait(self._group.broadcast([tensor], options), tensor)
        return tensor.numpy()  # type: ignore[return-value]

    def share_bytes(self, data: bytes) -> list[bytes]:
        """The distinct non-empty messages of all members, on all. Repeats are sent once."""
        heads = np.zeros((self.size, 2), np.int64)
        heads[self.index] = _fingerprint(data), len(data)
        senders: dict[tuple[int, int], int] = {}
        for index, (digest, length) in enumerate(self.total(heads).tolist()):
            if length:
                senders.setdefault((digest, length), index)
        ends = np.cumsum([0, *(length for _, length in senders)])
        joined = np.zeros(ends[-1] + 1, np.uint8)
        if self.index in senders.values():
            start = ends[list(senders.values()).index(self.index)]
            joined[start : start + len(data)] = np.frombuffer(data, np.uint8)
        joined = self.total(joined)
        return [joined[ends[i] : ends[i + 1]].tobytes() for i in range(len(senders))]

    def gather_bytes(self, data: bytes) -> list[bytes] | None:
        lengths = np.zeros(self.size, np.int64)
        lengths[self.index] = len(data)
        lengths = self.total(lengths)
        stack = self.gather(np.frombuffer(data.ljust(int(lengths.max()) + 1), np.uint8))
        if stack is None:
            return None
        return [line[:length].tobytes() for line, length in zip(stack, lengths, strict=True)]

    def close(self) -> None:
        if self._in_flight is not None:
            # Destroying a group with work in flight blocks until its timeout, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, self._in_flight)))
        self._group = self._in_flight = None

    def _all_reduce(self, array: Array, operation: Any) -> Array:
        if self._group is None:
            return array
        tensor = _tensor(array)
        self._wait(self._group.allreduce([tensor], operation), tensor)
        return tensor.numpy()  # type: ignore[return-value]

    def _wait(self, work: Any, tensor: torch.Tensor) -> None:
        """Poll: a thread that is blocked in ``wait()`` aborts the interpreter when that exits."""
        self.collectives += 1
        self._in_flight = (work, tensor)
        start = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - start
            self._keep_waiting(waited)
            time.sleep(min(0.0001 + waited / 4, 0.02))
        self._in_flight = None
        try:
            work.wait()
        except RuntimeError as error:
            cause = "the connection to another rank was lost, so it has probably died"
            if time.monotonic() - start > 0.9 * self._timeout:
                cause = "a rank did not answer within the timeout"
            raise ExchangeError(cause) from error


def _tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """A copy in torch's own memory, which gloo's threads can free without the GIL."""
    return torch.tensor(array, device="cpu").contiguous()


def _fingerprint(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
