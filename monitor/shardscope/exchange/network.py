"""The two groups of one rank, and the few patterns of communication that are built on them.

Each rank is in one group along the model axes and one along the data axes. No group spans all
ranks, so the number of connections stays small in a large run.
"""

from __future__ import annotations

import datetime
import json
import time
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from shardscope import private
from shardscope.exchange.channel import Array, Channel

_NOTICES = "notices"


@dataclass(frozen=True)
class Seat:
    """One rank's place on the grid of :class:`~shardscope.core.grid.RankGrid`."""

    rank: int
    model_index: int
    data_index: int
    model_size: int
    data_size: int
    root_model_index: int
    root_data_index: int

    @property
    def logs(self) -> bool:
        return (self.model_index, self.data_index) == (self.root_model_index, self.root_data_index)


class Notice(NamedTuple):
    """A rank will take part in no exchange after ``last_step``."""

    last_step: int
    cause: str
    last_dropped: int = -1
    """It did finish the steps up to this one, but had no room for them."""


def check_interface() -> None:
    """Fail now if gloo cannot listen here. Later, the other ranks would wait for the timeout."""
    try:
        private.gloo_group(dist.HashStore(), 0, 1, datetime.timedelta(seconds=10))
    except (RuntimeError, ValueError) as error:
        raise connection_error(error) from error


def connection_error(error: Exception) -> ConnectionError:
    return ConnectionError(
        "the monitor's own gloo groups cannot connect; set GLOO_SOCKET_IFNAME to a network"
        f" interface on which the ranks reach each other ({str(error).splitlines()[0]})"
    )


class Network:
    def __init__(self, store: dist.Store | None, seat: Seat, timeout: float) -> None:
        self.seat = seat
        self._store: Any = store

        def within(prefix: str) -> dist.Store | None:
            return None if store is None else dist.PrefixStore(prefix, store)

        try:
            self.model = Channel(
                within(f"model/{seat.data_index}"),
                seat.model_index,
                seat.model_size,
                seat.root_model_index,
                timeout,
            )
            self.data = Channel(
                within(f"data/{seat.model_index}"),
                seat.data_index,
                seat.data_size,
                seat.root_data_index,
                timeout,
            )
        except RuntimeError as error:
            raise connection_error(error) from error
        self._next_look = 0.0

    @property
    def leads_line(self) -> bool:
        """Whether this rank speaks for its data group."""
        return self.data.index == self.data.root

    def maximum(self, array: Array) -> Array:
        """The element-wise maximum over all ranks, on all ranks."""
        return self.data.maximum(self.model.maximum(array))

    def collect(self, array: Array) -> Array | None:
        """On the logging rank, every rank's array, as ``[model index, data index]``."""
        line = self.data.gather(array)
        return None if line is None else self.model.gather(line)

    def announce(self, array: Array) -> Array:
        """The logging rank's array, on all ranks."""
        return self.data.broadcast(self.model.broadcast(array) if self.leads_line else array)

    def announce_bytes(self, data: bytes) -> bytes:
        length = int(self.announce(np.array([len(data)]))[0])
        if not length:
            return b""
        return self.announce(np.frombuffer(data.ljust(length), np.uint8)).tobytes()

    # A rank that leaves cannot say so in a collective, for which it would have to wait. And one
    # that fails would leave the ranks outside its own two groups waiting. So both use the store.
    def post_notice(self, notice: Notice) -> None:
        if self._store is not None:
            try:
                self._store.append(_NOTICES, json.dumps(notice) + "\n")
            except RuntimeError:  # Its host is gone; the connections will tell the others.
                self._store = None

    def earliest_notice(self, waited: float) -> Notice | None:
        """Looks less and less often as ``waited`` grows, to spare the store."""
        store, now = self._store, time.monotonic()
        if store is None or now < self._next_look:
            return None
        self._next_look = now + min(waited / 4, 5.0)
        try:
            lines = store.get(_NOTICES).splitlines() if store.check([_NOTICES]) else []
        except RuntimeError:
            self._store = None
            return None
        notices = (Notice(*json.loads(line)) for line in lines)
        return min(notices, key=lambda notice: notice.last_step, default=None)

    def look_again(self) -> None:
        self._next_look = 0.0

    def close(self) -> None:
        self.model.close()
        self.data.close()
        self._store = None
