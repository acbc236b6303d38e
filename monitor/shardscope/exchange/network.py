"""The two channels of one rank, and the few patterns of communication that are built on them.

Each rank is in one channel along the model axes and one along the data axes.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
import torch.distributed as dist

from shardscope.core import records
from shardscope.core.grid import RankView
from shardscope.core.messages import MAX_KEPT, Messages
from shardscope.exchange import interfaces, private
from shardscope.exchange.channel import Array, Channel, Connection, ExchangeError
from shardscope.exchange.interfaces import Interface
from shardscope.exchange.polling import PollingStore

_QUIET_WAIT = 0.25  # Seconds of waiting before a rank looks whether another has left.
_REGROUP_PAUSE = 0.1
_Warnings = dict[str, int]
"""The lowest rank that has logged each text."""


class Abandoned(Exception):
    """This rank has stopped waiting for the others."""


class Notice(NamedTuple):
    """The word that a rank has left the exchange, which it posts in the store."""

    cause: str
    rounds: int = -1
    """How many rounds the rank has taken part in to their end. -1 stops the others at once."""
    last_step: int = -1
    """The last step that the rank finished, whether or not it had room for it."""


class Network:
    """A rank's connections: the channels ``model`` and ``data``, and the monitor's store."""

    def __init__(
        self, store: dist.Store | None, view: RankView, timeout: float, interface: Interface
    ) -> None:
        self.rounds = 0
        """How many rounds this rank has begun. All ranks take part in each."""
        self._store: Any = store
        self._connection = Connection(interface, timeout, self.keep_waiting)
        self._next_look = 0.0
        self._abandoned = threading.Event()
        self._channels: list[Channel] = []
        """All channels, even an earlier grid's: closing one could cut off a rank that reads it."""
        self._polling: PollingStore | None = None
        """The store of the groups that :meth:`regroup` has made. It has to live as long as they."""
        self.model, self.data = self.connect(view, store)
        self.view = view

    def connect(self, view: RankView, store: dist.Store | None) -> tuple[Channel, Channel]:
        """Form the two channels of a place on a grid. All ranks call this together."""
        grid = view.grid
        root = grid.locate(grid.logging_rank)

        def channel(name: str, index: int, size: int, root_index: int) -> Channel:
            prefix = f"{len(self._channels)}/{name}"
            keys = None if store is None else dist.PrefixStore(prefix, store)
            self._channels.append(Channel(keys, index, size, root_index, self._connection))
            return self._channels[-1]

        try:
            model = channel(
                f"model/{view.data_index}", view.model_index, grid.model_size, root.model_index
            )
            data = channel(
                f"data/{view.model_index}", view.data_index, grid.data_size, root.data_index
            )
        except RuntimeError as error:
            raise _connection_error(self._connection.interface, error) from error
        return model, data

    def regroup(self, view: RankView) -> None:
        """Move to a place on another grid. All ranks call this together.

        Forming a group waits for a dead rank until the timeout. So another thread does that, while
        this one asks over the old channels whether all are done, which fails at once on a death.
        """
        store = self._polling = PollingStore(self._store, self._connection.timeout)
        channels: futures.Future[tuple[Channel, Channel]] = futures.Future()

        def connect() -> None:
            try:
                channels.set_result(self.connect(view, store))
            except Exception as error:
                channels.set_exception(error)

        thread = threading.Thread(target=connect, name="shardscope: regrouping", daemon=True)
        thread.start()
        try:
            is_anyone_busy = True
            while is_anyone_busy:
                thread.join(_REGROUP_PAUSE)
                is_busy = thread.is_alive()
                if not is_busy:
                    channels.result()  # It raises if this rank could not connect.
                self.keep_waiting(0.0)
                is_anyone_busy = bool(self.maximum(np.array([int(is_busy)]))[0])
        finally:
            store.given_up.set()
            thread.join(_QUIET_WAIT)
        self.model, self.data = channels.result()
        self.view = view

    @property
    def leads_data_group(self) -> bool:
        """Whether this rank passes its data-parallel group's results on to the logging rank."""
        return self.data.index == self.data.root

    def maximum(self, array: Array) -> Array:
        """The element-wise maximum over all ranks, on all ranks."""
        return self.model.maximum(self.data.maximum(array))

    def gather(self, array: Array) -> Array | None:
        """Stack every rank's array on the logging rank, as ``[model index, data index]``."""
        of_group = self.data.gather(array)
        return None if of_group is None else self.model.gather(of_group)

    def collect_bytes(self, data: bytes) -> bytes:
        """All ranks' messages one after the other, on the logging rank. Most should be empty."""
        of_group = self.data.gather_bytes(data)
        of_run = None if of_group is None else self.model.gather_bytes(b"".join(of_group))
        return b"".join(of_run or ())

    def broadcast_bytes(self, data: bytes) -> bytes:
        """The logging rank's message, on all ranks."""
        if self.leads_data_group:
            data = self.model.broadcast_bytes(data)
        return self.data.broadcast_bytes(data)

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
    # that fails would leave the ranks outside its own groups waiting. So both use the store.
    # Only the first notice of a round is kept, or each of N ranks could have to read N.
    def post_notice(self, notice: Notice) -> None:
        if self._store is None:
            return
        text = records.encode(notice, Notice).decode()
        try:
            self._store.compare_set(f"notice/{notice.rounds}", "", text)
        except RuntimeError:  # Its host is gone; the connections will tell the others.
            self._store = None

    def find_notice(self) -> Notice | None:
        """The first notice of a rank that will not finish the current round."""
        # No rank can be more than one round ahead of one that has left.
        for key in ("notice/-1", f"notice/{self.rounds - 1}"):
            try:
                if self._store is not None and self._store.check([key]):
                    return records.decode(self._store.get(key), Notice)
            except RuntimeError:
                self._store = None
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


class WarningRelay:
    """Brings the other ranks' warnings to the logging rank, which stores them with the run."""

    def __init__(self, network: Network, messages: Messages) -> None:
        self._network = network
        self._messages = messages
        self._sent = 0

    def has_news(self) -> bool:
        view = self._network.view
        return view.rank != view.grid.logging_rank and len(self._messages.kept) > self._sent

    def send(self) -> None:
        """Send the new warnings, each under the lowest rank with it. All ranks call this."""
        network = self._network
        news: _Warnings = {}
        if self.has_news():
            texts = self._messages.kept[self._sent :]
            self._sent += len(texts)
            news = dict.fromkeys(texts, network.view.rank)
        of_group = network.data.merge_bytes(records.encode(news, _Warnings), _merge_warnings)
        if not network.leads_data_group:
            return
        of_run = network.model.merge_bytes(of_group, _merge_warnings)
        if network.view.rank == network.view.grid.logging_rank:
            for text, rank in records.decode(of_run, _Warnings).items():
                self._messages.keep_from_rank(rank, text)


def _merge_warnings(messages: Sequence[bytes]) -> bytes:
    first_rank: _Warnings = {}
    for message in messages:
        for text, rank in records.decode(message, _Warnings).items():
            if text in first_rank or len(first_rank) < MAX_KEPT:
                first_rank[text] = min(rank, first_rank.get(text, rank))
    return records.encode(first_rank, _Warnings)
