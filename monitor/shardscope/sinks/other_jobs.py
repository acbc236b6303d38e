"""Notice another job that writes to the same folder."""

from __future__ import annotations

import contextlib
import os
import sys
import time

from shardscope.core.messages import Messages
from shardscope.storage import names
from shardscope.storage.files import Folder

if sys.platform != "win32":
    import fcntl

_SHORTEST_PAUSE = 1.0  # Seconds between looks. It is longer where listing the folder is slow.
_locks: set[int] = set()


class OtherJobs:
    """Warns of another job, which shows by its files growing or, on this host, by its lock."""

    def __init__(self, folder: Folder, watch_id: str, first_step: int, messages: Messages) -> None:
        self._folder = folder
        self._watch_id = watch_id
        self._messages = messages
        self._next_look = 0.0
        self._lock, is_in_use = (None, False) if folder.is_remote else _lock(folder.location)
        self._known = self._look()
        if is_in_use:
            self._warn()
        elif self._known and first_step <= 1:
            messages.warn(
                f"{folder.label} holds a run already, and this attempt starts again at step"
                f" {first_step}; pass start_step to resume that run, or choose another logdir."
                " Nothing is lost: `shardscope report` lists the earlier attempts"
            )

    def check_if_due(self) -> None:
        if time.monotonic() >= self._next_look:
            self.check()

    def check(self) -> None:
        sizes = self._look()
        if self._known is None:
            self._known = sizes
        elif sizes and any(size > self._known.get(key, 0) for key, size in sizes.items()):
            self._warn()

    def close(self) -> None:
        self.check()
        if self._lock in _locks:
            _locks.remove(self._lock)
            os.close(self._lock)

    def _look(self) -> dict[str, int] | None:
        """The bytes of each other attempt. None if the folder cannot be listed."""
        start = time.monotonic()
        others = None
        with contextlib.suppress(OSError):
            sizes = names.bytes_by_attempt(self._folder.sizes())
            others = {key: n for key, n in sizes.items() if not key.startswith(self._watch_id)}
        now = time.monotonic()
        self._next_look = now + max(_SHORTEST_PAUSE, 200 * (now - start))
        return others

    def _warn(self) -> None:
        self._messages.warn(
            f"another job is writing to {self._folder.label} too; stop one of them, or give each a"
            " logdir of its own. Nothing is lost, since each is stored as an attempt, and"
            " `shardscope report` lists those"
        )


def _lock(path: str) -> tuple[int | None, bool]:
    """Take a shared lock on a folder, which blocks no other job. Returns its descriptor, and
    whether another process has a lock too.
    """
    if sys.platform == "win32":
        return None, False
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return None, False
    _locks.add(descriptor)
    is_in_use = False
    for mode in (fcntl.LOCK_EX, fcntl.LOCK_SH):
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            is_in_use = True
        except OSError:  # Not every file system has locks.
            break
    return descriptor, is_in_use


def _drop_inherited_locks() -> None:
    """Close the locks after a fork, or a DataLoader worker would hold them after the job ends."""
    while _locks:
        os.close(_locks.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_drop_inherited_locks)
