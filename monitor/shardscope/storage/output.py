"""Put an attempt's records in event files, whatever happens to their folder meanwhile.

On a disk, each step is appended to one file. In a bucket, where nothing can be appended to, steps
are held for a while and then uploaded as a new file.
"""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from shardscope.storage import entries, events, names
from shardscope.storage import format as stored
from shardscope.storage.files import Folder
from shardscope.storage.index import IndexWriter

_HELD_BYTES = 8 << 20  # Of steps that could not be written yet.
_ABSENCE = 30.0  # Seconds that a vanished folder, or its mount, gets to come back by itself.
_UPLOAD_BYTES = 32 << 20
_UPLOAD_PAUSES = (2.0, 120.0)
"""The shortest and the longest, in seconds. In between, it is a twentieth of the attempt's age."""
_MAX_FOUND = 64


class Record(NamedTuple):
    type: int
    """0 for one that only TensorBoard reads."""
    step: int
    data: bytes

    @classmethod
    def of_payload(cls, wall_time: float, payload: bytes) -> Record:
        _, _, kind, step, _ = stored.HEADER.unpack_from(payload)
        values = events.blob(stored.TAGS[kind], payload)
        return cls(kind, step, events.summary(wall_time, step, values))


class _Held(NamedTuple):
    step: int
    records: Sequence[Record]
    nbytes: int


class EventFiles:
    def __init__(
        self,
        folder: Folder,
        attempt: str,
        interval: int,
        index: IndexWriter,
        list_all_rows: Callable[[int], list[Record]],
    ) -> None:
        """``list_all_rows`` is for a new file that cannot count on the earlier ones."""
        self._folder = folder
        self._attempt = attempt
        self._interval = interval
        self._index = index
        self._list_all_rows = list_all_rows
        self._held: collections.deque[_Held] = collections.deque()
        self._held_bytes = 0
        self._file: str | None = None
        """The one that is being appended to."""
        self._file_bytes = 0
        self._latest_name: str | None = None
        self._found: dict[str, int] | None = None
        """What the folder held at first."""
        self._started = time.monotonic()
        self._next_write = 0.0
        """On a disk it is put off only by a failure, and only until the next step."""
        self._last_step: int | None = None
        """That has been written."""
        self._steps_per_upload = 0
        self._failing_since: float | None = None

    @property
    def is_due(self) -> bool:
        is_full = self._held_bytes >= _UPLOAD_BYTES and self._failing_since is None
        return bool(self._held) and (is_full or time.monotonic() >= self._next_write)

    def hold(self, step: int, records: Sequence[Record]) -> None:
        self._held.append(_Held(step, records, sum(len(record.data) for record in records)))
        self._held_bytes += self._held[-1].nbytes
        if not self._folder.is_remote:
            self._next_write = 0.0

    def write(self, *, is_last: bool = False) -> None:
        """Write all that is held. If that raises ``OSError``, the latest steps are still held."""
        if not self._held:
            return
        try:
            self._write(is_last)
        except OSError:
            self._note_failure()
            raise
        finally:
            shortest, longest = _UPLOAD_PAUSES
            now = time.monotonic()
            self._next_write = now + min(max((now - self._started) / 20, shortest), longest)
        self._last_step, self._failing_since = self._held[-1].step, None
        self._held.clear()
        self._held_bytes = 0

    def _write(self, is_last: bool) -> None:
        folder = self._folder
        records = [record for held in self._held for record in held.records]
        if self._file is None or not folder.has(self._file):
            may_lack_rows = self._failing_since is not None or self._file is not None
            self._file, self._file_bytes = None, 0
            opening = self._begin_file(is_last)
            if may_lack_rows:
                opening += self._list_all_rows(self._held[0].step)
            records = opening + records
            self._file = names.next_name(self._latest_name, f"attempt-{self._attempt}")
            self._latest_name = self._file
        data = b"".join(record.data for record in records)
        (folder.write if folder.is_remote else folder.append)(self._file, data)

        listed, offset = [], self._file_bytes
        for kind, step, own in records:
            if kind:
                listed.append((kind, stored.VERSION, 0, offset, len(own), step, 0, 0, 0))
            offset += len(own)
        self._index.add_records(self._file, self._file_bytes, offset, entries.entries_of(listed))
        self._file_bytes = offset
        if folder.is_remote:
            self._file = None

    def _begin_file(self, is_last: bool) -> list[Record]:
        folder, step, now = self._folder, self._held[0].step, time.time()
        if not folder.is_remote and not folder.exists():
            waited = 0 if self._failing_since is None else time.monotonic() - self._failing_since
            if self._last_step is not None and not (is_last or waited > _ABSENCE):
                raise FileNotFoundError("the folder has vanished")
            folder.create()
        if self._found is None:
            self._found = self._follow_earlier_attempts(step)

        if self._last_step is not None and folder.is_remote:
            taken = self._held[-1].step - self._last_step
            self._steps_per_upload = max(self._steps_per_upload, taken)
        ahead = 0 if is_last else 2 * self._steps_per_upload
        found = self._found if self._last_step is None else {}
        opening = stored.AttemptRecord(self._attempt, self._interval, ahead, found)
        return [
            Record(0, step, events.file_start(now)),
            Record.of_payload(now, stored.attempt_payload(step, opening)),
        ]

    def _follow_earlier_attempts(self, step: int) -> dict[str, int]:
        sizes, now = self._folder.sizes(), time.time()
        earlier = names.bytes_by_attempt(sizes)
        self._latest_name = names.latest_name(sizes)
        if earlier and self._latest_name is not None:
            # In a file of its own that sorts before anything new, since it makes TensorBoard
            # forget every tag, and the user's own writer may have started before this one.
            name = f"{self._latest_name}{names.RESUME_MARK}{time.time_ns() // 1000}"
            self._folder.write(name, events.file_start(now) + events.restart(now, step))
        return dict(list(earlier.items())[-_MAX_FOUND:])

    def _note_failure(self) -> None:
        """A torn record would hide the rest of its file from TensorBoard, so that is given up."""
        if self._file is not None and not self._file_bytes and not self._folder.is_remote:
            self._folder.remove(self._file)
        self._file, self._failing_since = None, self._failing_since or time.monotonic()
        limit = 2 * _UPLOAD_BYTES if self._folder.is_remote else _HELD_BYTES
        while len(self._held) > 1 and self._held_bytes > limit:
            self._held_bytes -= self._held.popleft().nbytes
