"""Collectives on numpy arrays, over one small gloo group of the monitor's own."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from shardscope.exchange import private
from shardscope.exchange.interfaces import Interface

Array = TypeVar("Array", bound=npt.NDArray[Any])


class ExchangeError(Exception):
    """The ranks can no longer exchange anything. The message gives the cause."""


class Connection(NamedTuple):
    """What all of a rank's groups have in common."""

    interface: Interface
    timeout: float
    keep_waiting: Callable[[float], None]
    """Is told now and then of the seconds waited. It raises to give up."""


class GlooGroup:
    """Its root is member 0. All members must make the same calls with arrays of the same size."""

    def __init__(self, store: dist.Store, index: int, size: int, connection: Connection) -> None:
        self._index = index
        self._size = size
        self._connection = connection
        self._in_flight: tuple[object, ...] | None = None
        interface = connection.interface
        self._group = private.gloo_group(
            store, index, size, connection.timeout, interface.name, interface.address
        )

    def all_reduce(self, array: Array, operation: Any) -> Array:
        tensor = _tensor(array)
        self._wait(self._group.allreduce([tensor], operation), tensor)
        return tensor.numpy()  # type: ignore[return-value]

    def broadcast(self, array: Array) -> Array:
        tensor = _tensor(array)
        self._wait(self._group.broadcast([tensor], private.broadcast_options(0)), tensor)
        return tensor.numpy()  # type: ignore[return-value]

    def gather(self, array: Array) -> Array | None:
        """On the root, all members' arrays, stacked."""
        tensor = _tensor(array)
        if self._index != 0:
            self._wait(self._group.gather([], [tensor], private.gather_options(0)), tensor)
            return None
        stack = tensor.new_empty((self._size, *tensor.shape))
        self._wait(self._group.gather([list(stack)], [tensor], private.gather_options(0)), tensor)
        return stack.numpy()  # type: ignore[return-value]

    def gather_bytes(self, data: bytes) -> list[bytes] | None:
        """The same for messages of any lengths."""
        lengths = np.zeros(self._size, np.int64)
        lengths[self._index] = len(data)
        lengths = self.all_reduce(lengths, dist.ReduceOp.SUM)
        stack = self.gather(np.frombuffer(data.ljust(int(lengths.max()) + 1), np.uint8))
        if stack is None:
            return None
        return [line[:length].tobytes() for line, length in zip(stack, lengths, strict=True)]

    def close(self) -> None:
        if self._in_flight is not None:
            # Destroying a group with work in flight blocks until its timeout, even at exit.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object((self._group, self._in_flight)))
        self._group = self._in_flight = None

    def _wait(self, work: Any, tensor: torch.Tensor) -> None:
        """Poll: a thread that is blocked in ``wait()`` aborts the interpreter when that exits."""
        self._in_flight = (work, tensor)
        start = time.monotonic()
        while not work.is_completed():
            waited = time.monotonic() - start
            self._connection.keep_waiting(waited)
            time.sleep(min(0.0001 + waited / 4, 0.02))
        self._in_flight = None
        try:
            work.wait()
        except RuntimeError as error:
            cause = "the connection to another rank was lost, so it has probably died"
            if time.monotonic() - start > 0.9 * self._connection.timeout:
                cause = "a rank did not answer within the timeout"
            raise ExchangeError(cause) from error


def _tensor(array: npt.NDArray[Any]) -> torch.Tensor:
    """A copy in torch's own memory, which gloo's threads can free without the GIL."""
    return torch.tensor(array, device="cpu").contiguous()
