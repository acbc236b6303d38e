"""A thread that works through a bounded backlog. Handing it something never blocks."""

from __future__ import annotations

import collections
import functools
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

MIN_ITEMS = 4
MIN_BYTES = 8 << 20
"""An item is dropped only when the backlog has reached both of these."""
MAX_URGENT_BYTES = 512 << 20
"""An urgent item is dropped only beyond this, where the backlog would threaten the job's memory."""
_BYTES_PER_ITEM = 1024  # About what an item takes beside its arrays.
_IDLE_SECONDS = 1.0


class _Entry(NamedTuple):
    item: object
    nbytes: int
    is_awaited: bool


class Worker(Generic[T]):
    """Calls ``handle`` with each item in order, and ``finish`` once, all on a thread of its own."""

    def __init__(
        self,
        name: str,
        handle: Callable[[T], None],
        finish: Callable[[], None],
        idle: Callable[[], None] | None = None,
    ) -> None:
        """``idle`` is called about once a second while there is no item."""
        self.name = name
        """What messages call the worker."""
        self.patience = 0.0
        """The seconds that a job which ends well should wait for the worker, at the least."""
        self.dropped = 0
        """How many items that someone would have waited for found no room."""
        self._handle = handle
        self._idle = idle
        self._finishers = [finish]
        self._backlog: collections.deque[_Entry] = collections.deque()
        """The items that are waiting. The first is the one being handled."""
        self._bytes = 0
        self._handled = 0
        self._is_open = True
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._run, name=f"shardscope: {name}", daemon=True)
        self._thread.start()

    @property
    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def offer(
        self, item: T, nbytes: int, *, is_awaited: bool = True, is_urgent: bool = False
    ) -> bool:
        """Add an item if there is room. Unless it ``is_awaited``, :meth:`flush` ignores it."""
        with self._changed:
            if not self._is_open:
                return False
            is_long = len(self._backlog) > MIN_ITEMS
            room = MAX_URGENT_BYTES if is_urgent else MIN_BYTES
            if is_long and self._bytes - self._backlog[0].nbytes >= room:
                self.dropped += is_awaited
                return False
            self._append(_Entry(item, nbytes + _BYTES_PER_ITEM, is_awaited))
            return True

    def offer_always(self, item: T) -> None:
        """Add a small item even if the backlog is full, unless the last item is the same."""
        with self._changed:
            is_repeat = len(self._backlog) > 1 and self._backlog[-1].item == item
            if self._is_open and not is_repeat:
                self._append(_Entry(item, 0, True))

    def items(self) -> list[T]:
        """List the items that have not been handled to their end, without taking a lock."""
        return [entry.item for entry in list(self._backlog)]  # type: ignore[misc]

    def when_finished(self, callback: Callable[[], None]) -> None:
        """Have the thread run a callback last of all. Add it before the worker is closed."""
        self._finishers.append(callback)

    def flush(self, timeout: float) -> None:
        """Wait for the backlog, for at most so many seconds without progress."""
        self._wait_while_any(lambda entry: entry.is_awaited, timeout)

    def wait_for(self, is_wanted: Callable[[T], bool], timeout: float) -> bool:
        """Wait likewise for some of the items. Returns whether none of them is left."""
        return self._wait_while_any(lambda entry: is_wanted(entry.item), timeout)  # type: ignore[arg-type]

    def close(self) -> None:
        """Take no more items. The thread ends once it has handled those that it has."""
        with self._changed:
            self._is_open = False
            self._changed.notify_all()

    def abandon(self) -> int:
        """Close, and forget what has not been begun. Returns how many awaited items that was."""
        with self._changed:
            self.close()
            forgotten = 0
            while len(self._backlog) > 1:
                forgotten += self._backlog.pop().is_awaited
            return forgotten

    def join(self, timeout: float, deadline: float = float("inf")) -> bool:
        """Wait for the thread to end, for at most so many seconds without progress, and never
        beyond a ``time.monotonic()`` of ``deadline``. Returns whether it has ended.
        """
        handled = None
        while self._thread.is_alive() and handled != self._handled:
            handled = self._handled
            self._thread.join(max(min(timeout, deadline - time.monotonic()), 0))
        return not self._thread.is_alive()

    def _wait_while_any(self, is_wanted: Callable[[_Entry], bool], timeout: float) -> bool:
        with self._changed:
            while any(map(is_wanted, self._backlog)):
                has_progressed = functools.partial(self._has_handled_more, self._handled)
                if not self._changed.wait_for(has_progressed, timeout):
                    return False
        return True

    def _has_handled_more(self, handled: int) -> bool:
        return self._handled > handled

    def _append(self, entry: _Entry) -> None:
        self._backlog.append(entry)
        self._bytes += entry.nbytes
        self._changed.notify_all()

    def _run(self) -> None:
        try:
            while self._wait_for_item():
                try:
                    self._handle(self._backlog[0].item)  # type: ignore[arg-type]
                finally:
                    self._remove_first()
        finally:
            for finish in self._finishers:
                finish()

    def _wait_for_item(self) -> bool:
        timeout = None if self._idle is None else _IDLE_SECONDS
        while True:
            with self._changed:
                if self._changed.wait_for(lambda: self._backlog or not self._is_open, timeout):
                    return bool(self._backlog)
            assert self._idle is not None
            self._idle()

    def _remove_first(self) -> None:
        with self._changed:
            self._bytes -= self._backlog.popleft().nbytes
            self._handled += 1
            self._changed.notify_all()
