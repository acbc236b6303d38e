"""The two groups of one rank, and the few patterns of communication that are built on them.

Each rank is in one group along the model axes and one along the data axes. No group spans all
ranks, so the number of connections stays small in a large run.
"""

from __future__ import annotations

import json
import threading
import time
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from shardscope.core.grid import RankView
from shardscope.exchange import interfaces, private
from shardscope.exchange.channel import Array, Channel, ExchangeError
from shardscope.exchange.interfaces import Interface

_NOTICES = "notices"
_QUIET_WAIT = 0.25  # Seconds of waiting before a rank looks whether another has left.


class Abandoned(Exception):
    """This rank has stopped waiting for the others."""


class Notice(NamedTuple):
    """A rank has left the exchange."""

    cause: str
    rounds: int = -1
    """How many rounds it has taken part in to their end. -1 stops the others at once."""
    last_step: int = -1
    """The last step that it finished, whether or not it had room for it."""


class Network:
    def __init__(
        self, store: dist.Store | None, view: RankView, timeout: float, interface: Interface
    ) -> None:
        self.rounds = 0
        """How many rounds this rank has begun. All ranks take part in each."""
        self._store: Any = store
        self._timeout = timeout
        self._interface = interface
        self._next_look = 0.0
        self._abandoned = threading.Event()
        self._channels: list[Channel] = []
        """Also those of an earlier grid: closing one could cut off a rank that still reads it."""
        self.connect(view)

    def connect(self, view: RankView) -> None:
        """Form the two groups of a place on a grid. All ranks call this together."""
        grid = view.grid
        root = grid.locate(grid.logging_rank)

        def channel(name: str, index: int, size: int, root_index: int) -> Channel:
            prefix = f"{len(self._channels)}/{name}"
            store = None if self._store is None else dist.PrefixStore(prefix, self._store)
            own = Channel(
                store, index, size, root_index, self._timeout, self._interface, self.keep_waiting
            )
            self._channels.append(own)
            return own

        try:
            self.model = channel(
                f"model/{view.data_index}", view.model_index, grid.model_size, root.model_index
            )
            self.data = channel(
                f"data/{view.model_index}", view.data_index, grid.data_size, root.data_index
            )
        except RuntimeError as error:
            raise _connection_error(self._interface, error) from error
        self.view = view

    @property
    def leads_data_group(self) -> bool:
        """Whether this rank passes its data-parallel group's results on to the logging rank."""
        return self.data.index == self.data.root

    def maximum(self, array: Array) -> Array:
        """The element-wise maximum over all ranks, on all ranks."""
        return self.model.maximum(self.data.maximum(array))

    def gather(self, array: Array) -> Array | None:
        """On the logging rank, every rank's array, as ``[model index, data index]``."""
        of_group = self.data.gather(array)
        return None if of_group is None else self.model.gather(of_group)

    def broadcast(self, array: Array) -> Array:
        """The logging rank's array, on all ranks."""
        if self.leads_data_group:
            array = self.model.broadcast(array)
        return self.data.broadcast(array)

    def broadcast_bytes(self, data: bytes) -> bytes:
        length = int(self.broadcast(np.array([len(data)]))[0])
        if not length:
            return b""
        return self.broadcast(np.frombuffer(data.ljust(length), np.uint8)).tobytes()

    def abandon(self) -> None:
        """Make whatever waits raise :class:`Abandoned`. Any thread may call this."""
        self._abandoned.set()

    def keep_waiting(self, waited: float) -> None:
        """Raise if there is no point in waiting any longer."""
        if self._abandoned.is_set():
            raise Abandoned
        now = time.monotonic()
        if waited > _QUIET_WAIT and now >= self._next_look:
            self._next_look = now + min(waited / 4, 5.0)  # Less and less often, to spare the store.
            notice = self.find_notice()
            if notice is not None:
                raise ExchangeError(notice.cause)

    # A rank that leaves cannot say so in a collective, for which it would have to wait. And one
    # that fails would leave the ranks outside its own two groups waiting. So both use the store.
    def post_notice(self, notice: Notice) -> None:
        if self._store is None:
            return
        try:
            self._store.append(_NOTICES, json.dumps(notice) + "\n")
        except RuntimeError:  # Its host is gone; the connections will tell the others.
            self._store = None

    def find_notice(self) -> Notice | None:
        """The first notice of a rank that will not finish the current round."""
        try:
            if self._store is None or not self._store.check([_NOTICES]):
                return None
            lines = self._store.get(_NOTICES).splitlines()
        except RuntimeError:
            self._store = None
            return None
        for line in lines:
            notice = Notice(*json.loads(line))
            if notice.rounds < self.rounds:
                return notice
        return None

    def close(self) -> None:
        for channel in self._channels:
            channel.close()
        self._store = None


def checked_interface() -> Interface:
    """Fail now if gloo cannot listen here. Later, the other ranks would wait for the timeout."""
    interface = interfaces.choose()
    try:
        private.gloo_group(dist.HashStore(), 0, 1, 10, interface.name, interface.address)
    except (RuntimeError, ValueError) as error:
        raise _connection_error(interface, error) from error
    return interface


def _connection_error(interface: Interface, error: Exception) -> ConnectionError:
    return ConnectionError(
        f"the monitor's own gloo groups cannot connect over {interface}; set GLOO_SOCKET_IFNAME to"
        f" a network interface on which the ranks reach each other ({str(error).splitlines()[0]})"
    )
