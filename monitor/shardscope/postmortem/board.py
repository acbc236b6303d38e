"""Pass the ranks' notes on an unfinished step through torch's key-value store.

No collective can do that, since any rank may be blocked or dead. Every method raises
``RuntimeError`` once the store's host is gone, or has stopped answering.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent import futures
from typing import Any

import torch.distributed as dist

from shardscope.core.waiting import wait_until
from shardscope.exchange import private
from shardscope.exchange.keys import FOREVER
from shardscope.postmortem.verdict import RankNote
from shardscope.runtime.worker import Worker

_ASKED, _RELEASED = "asked", "released"
_POLL = 0.1
_NO_ANSWER = 1.0  # Seconds after which the store is taken for gone.


class NoteBoard:
    """The first rank to stop asks all for their notes. One rank collects them."""

    def __init__(self, store: dist.Store, rank: int, members: Sequence[int]) -> None:
        own_keys = dist.PrefixStore("notes", store)
        self._store: Any = _PromptStore(own_keys)
        self._polled = own_keys
        self._waiting = private.blocking_connection(own_keys)
        """If there is none, the listener polls."""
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
        """A thread that is still blocked in the store could abort the interpreter as that exits."""
        self._is_stopped.set()
        if self._finalizer is not None:
            self._finalizer.detach()
        with contextlib.suppress(RuntimeError):
            if self.is_listening and self._waiting is not None:
                self._store.set(f"wake/{self._rank}", _RELEASED)
        self._store.worker.close()
        if not self._store.is_silent:
            self._store.worker.join(timeout)
            if self._listener is not None:
                self._listener.join(timeout)

    def ask_all(self) -> None:
        self._wake_all(_ASKED)

    def release_all(self) -> None:
        """For the rank that may host the store: the others would see it vanish, and say so."""
        with contextlib.suppress(RuntimeError):
            self._wake_all(_RELEASED)
            if self._finalizer is not None:
                wait_until(lambda: self._store.add("awake", 0) == len(self._members), _NO_ANSWER)

    def post(self, note: RankNote) -> None:
        self._store.append("notes", note.to_json() + "\n")
        self._store.add("count", 1)

    def count(self) -> int:
        return int(self._store.add("count", 0))

    def read(self) -> list[RankNote]:
        return [RankNote.from_json(line) for line in self._store.get("notes").splitlines()]

    def has_collector(self) -> bool:
        return bool(self._store.check(["collectors"]))

    def become_collector(self) -> bool:
        """Returns whether this rank is the first to."""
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
        store = self._waiting or self._polled
        while not store.check([key]):
            if self._waiting is not None:
                with contextlib.suppress(RuntimeError):  # If it is no timeout, check raises too.
                    store.wait([key], FOREVER)
                    break
            if self._is_stopped.wait(_POLL):
                return _RELEASED
        reason = str(store.get(key).decode())
        store.add("awake", 1)
        return reason


class _PromptStore:
    """Calls a store's methods on another thread: they wait for minutes for a frozen host."""

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self.is_silent = False
        self.worker: Worker[Callable[[], None]] = Worker("the store", _run, lambda: None)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, getattr(self._store, method))

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        answer: futures.Future[Any] = futures.Future()

        def call() -> None:
            try:
                answer.set_result(method(*args))
            except Exception as error:
                answer.set_exception(error)

        if not self.is_silent and self.worker.offer(call, 0):
            futures.wait([answer], _NO_ANSWER)
        if not answer.done():
            self.is_silent = True
            raise RuntimeError("the store does not answer")
        return answer.result()


def _run(job: Callable[[], None]) -> None:
    job()
