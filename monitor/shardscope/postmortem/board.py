"""Pass the ranks' notes on an unfinished step through torch's key-value store.

No collective can do that, since any rank may be blocked or dead. Every method raises
``RuntimeError`` once the store's host is gone, or has stopped answering.
"""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import torch.distributed as dist

from shardscope.core import records
from shardscope.core.waiting import Backoff, wait_until
from shardscope.exchange import private
from shardscope.exchange.keys import FOREVER
from shardscope.postmortem.verdict import RankNote
from shardscope.runtime.worker import Worker

_ASKED, _RELEASED = "asked", "released"
_LISTENING = Backoff(shortest=0.1, longest=0.1)
_STORE_TIMEOUT = 1.0  # Seconds after which the store is taken for gone.


class NoteBoard:
    """The store's keys for notes. The first rank to stop asks all for theirs, and one collects."""

    def __init__(self, store: dist.Store, rank: int, members: Sequence[int]) -> None:
        note_keys = dist.PrefixStore("notes", store)
        self._store: Any = _StoreWithTimeout(note_keys)
        self._polled = note_keys
        self._blocking = private.blocking_connection(note_keys)
        """A connection that the listener can block on. Without one, it polls."""
        self._is_stopped = threading.Event()
        self._rank = rank
        self._members = members
        self._listener: threading.Thread | None = None
        self._finalizer: weakref.finalize[..., Any] | None = None
        self.is_listening = False

    def listen(self, on_asked: Callable[[], object]) -> None:
        """Have a thread wait until this rank is asked, or released."""

        def wait() -> None:
            try:
                reason = self._wait_for(f"wake/{self._rank}")
            except RuntimeError:
                reason = _RELEASED
            self.is_listening = False
            if reason == _ASKED:
                on_asked()

        # If the store's host is none of ours, nobody could release the listener before that exits.
        if private.is_hosted_by_rank_0(self._polled):
            if 0 not in self._members:
                return
            if self._rank == 0:
                self._finalizer = private.before_store_is_freed(self.release_all)
        self.is_listening = True
        self._listener = threading.Thread(target=wait, name="shardscope: the listener", daemon=True)
        self._listener.start()

    def close(self, timeout: float) -> None:
        """End the board's threads: one that is blocked in the store could abort Python at exit."""
        self._is_stopped.set()
        if self._finalizer is not None:
            self._finalizer.detach()
        with contextlib.suppress(RuntimeError):
            if self.is_listening and self._blocking is not None:
                self._store.set(f"wake/{self._rank}", _RELEASED)
        self._store.worker.close()
        if not self._store.is_silent:
            self._store.worker.join(timeout)
            if self._listener is not None:
                self._listener.join(timeout)

    def ask_all(self) -> None:
        self._wake_all(_ASKED)

    def release_all(self) -> None:
        """Release all listeners before this rank's store goes, or they would log its loss."""
        with contextlib.suppress(RuntimeError):
            self._wake_all(_RELEASED)
            if self._finalizer is not None:
                wait_until(
                    lambda: self._store.add("awake", 0) == len(self._members), _STORE_TIMEOUT
                )

    def post(self, note: RankNote) -> None:
        self._store.append("notes", records.encode(note, RankNote).decode() + "\n")
        self._store.add("count", 1)

    def count(self) -> int:
        return int(self._store.add("count", 0))

    def read(self) -> list[RankNote]:
        return records.decode_all(self._store.get("notes").splitlines(), RankNote)

    def has_collector(self) -> bool:
        return bool(self._store.check(["collectors"]))

    def become_collector(self) -> bool:
        """Count this rank as a collector. Returns whether it is the first."""
        return bool(self._store.add("collectors", 1) == 1)

    def stop_collecting(self) -> None:
        self._store.set("collected", "yes")

    def is_too_late(self) -> bool:
        return bool(self._store.check(["collected"]))

    def _wake_all(self, reason: str) -> None:
        if self._store.add("woken", 1) == 1:
            keys = [f"wake/{rank}" for rank in self._members]
            self._store.multi_set(keys, [reason] * len(keys))

    def _wait_for(self, key: str) -> str:
        store = self._blocking or self._polled

        def is_set() -> bool:
            if store.check([key]):
                return True
            if self._blocking is not None:
                with contextlib.suppress(RuntimeError):  # If it is no timeout, check raises too.
                    store.wait([key], FOREVER)
                    return True
            return False

        if not wait_until(is_set, math.inf, _LISTENING, stop=self._is_stopped):
            return _RELEASED
        reason = str(store.get(key).decode())
        store.add("awake", 1)
        return reason


class _StoreWithTimeout:
    """A store whose calls run on another thread, since they wait minutes for a frozen host."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self.is_silent = False
        self.worker: Worker[Callable[[], None]] = Worker("the store", _run, lambda: None)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(self._store, method))

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        reply: futures.Future[Any] = futures.Future()

        def call() -> None:
            try:
                reply.set_result(method(*args))
            except Exception as error:
                reply.set_exception(error)

        if not self.is_silent and self.worker.offer(call, 0):
            futures.wait([reply], _STORE_TIMEOUT)
        if not reply.done():
            self.is_silent = True
            raise RuntimeError("the store does not answer")
        return reply.result()


def _run(job: Callable[[], None]) -> None:
    job()
