"""Put an attempt's records in event files, whatever happens to their folder meanwhile."""

from __future__ import annotations

import collections
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from shardscope.storage import events, names
from shardscope.storage import format as stored
from shardscope.storage.files import Folder
from shardscope.storage.format import Gap
from shardscope.storage.index import IndexWriter, entries_of
from shardscope.storage.progress import AttemptProgress

_ABSENCE = 30.0  # Seconds that a vanished folder, or its mount, gets to come back by itself.
_UPLOAD_BYTES = 32 << 20
_UPLOAD_PAUSES = (2.0, 120.0)
"""The shortest and the longest pause between uploads, in seconds. Between those bounds, a pause is
a twentieth of the attempt's age.
"""
_MAX_FOUND = 64
_MAX_HELD_ALERT_BYTES = 512 << 20
"""Steps with alerts are dropped only beyond this, where they would threaten the job's memory."""


class Record(NamedTuple):
    type: int
    """The payload's type, or 0 for a record that only TensorBoard reads."""
    step: int
    data: bytes

    @classmethod
    def of_payload(cls, wall_time: float, payload: bytes) -> Record:
        header = stored.header_of(payload)
        values = events.blob(stored.TAGS[header.type], payload)
        return cls(header.type, header.step, events.summary(wall_time, header.step, values))


class _Held(NamedTuple):
    step: int
    records: Sequence[Record]
    nbytes: int

    def has(self, *record_types: int) -> bool:
        return any(record.type in record_types for record in self.records)


class EventFiles:
    """Holds steps until they have been written. A subclass says when and how they are."""

    max_held_bytes: int
    """The most that is held while writes fail. Older steps are dropped, unless they have alerts."""

    def __init__(
        self,
        folder: Folder,
        attempt: str,
        progress: AttemptProgress,
        index: IndexWriter,
        list_all_rows: Callable[[int], list[Record]],
    ) -> None:
        """``list_all_rows`` is for a new file that cannot count on the earlier ones."""
        self._folder = folder
        self._attempt = attempt
        self._progress = progress
        self._is_progress_due = False
        self._index = index
        self._list_all_rows = list_all_rows
        self._held: collections.deque[_Held] = collections.deque()
        self._held_bytes = 0
        self._saved: collections.deque[_Held] = collections.deque()
        """The alerts' steps and the warnings that are older than all that is held."""
        self._saved_bytes = 0
        self._gaps: list[Gap] = []
        """The dropped steps that no record names yet."""
        self._latest_name: str | None = None
        self._found: dict[str, int] | None = None
        """The bytes of the earlier attempts, when this one first wrote."""
        self._started = time.monotonic()
        self._pause_ends = 0.0
        self._written_step: int | None = None
        self._failing_since: float | None = None

    @property
    def is_due(self) -> bool:
        return bool(self._held) and time.monotonic() >= self._pause_ends

    @property
    def is_failing(self) -> bool:
        return self._failing_since is not None

    def hold(self, step: int, records: Sequence[Record]) -> None:
        self._held.append(_Held(step, records, sum(len(record.data) for record in records)))
        self._held_bytes += self._held[-1].nbytes

    def note_gap(self, gap: Gap) -> None:
        """Have the next write name steps that have been dropped on their way here."""
        self._gaps.append(gap)

    def hold_progress(self) -> None:
        """Have the next write end with a record of how far the job has got."""
        assert self._progress.step is not None
        if not self._held:
            self.hold(self._progress.step, [])
        self._is_progress_due = True

    def write(self, *, is_last: bool = False) -> None:
        """Write all that is held. If that raises ``OSError``, the latest steps are still held."""
        if not self._held:
            return
        records = [record for held in (*self._saved, *self._held) for record in held.records]
        if self._gaps:
            gaps = stored.gaps_payload(self._held[-1].step, self._gaps)
            records.append(Record.of_payload(time.time(), gaps))
        if self._is_progress_due:
            assert self._progress.step is not None
            records.append(self._attempt_record(self._progress.step, {}))
        try:
            self._put(records, is_last)
        except OSError:
            self._failing_since = self._failing_since or time.monotonic()
            while len(self._held) > 1 and self._held_bytes > self.max_held_bytes:
                self._drop_oldest()
            raise
        finally:
            shortest, longest = _UPLOAD_PAUSES
            now = time.monotonic()
            self._pause_ends = now + min(max((now - self._started) / 20, shortest), longest)
        self._written_step, self._failing_since = self._held[-1].step, None
        for written in (self._held, self._saved, self._gaps):
            written.clear()
        self._held_bytes, self._saved_bytes, self._is_progress_due = 0, 0, False

    def _drop_oldest(self) -> None:
        oldest = self._held.popleft()
        self._held_bytes -= oldest.nbytes
        has_room = self._saved_bytes < _MAX_HELD_ALERT_BYTES
        if oldest.has(stored.ALERTS, stored.WARNINGS, stored.SETTINGS) and has_room:
            self._saved.append(oldest)
            self._saved_bytes += oldest.nbytes
        elif oldest.has(stored.TABLE):
            self._add_to_gaps(oldest.step)

    def _add_to_gaps(self, step: int) -> None:
        """Lengthen the gap that a dropped step follows, unless a saved step lies in between."""
        latest_saved = self._saved[-1].step if self._saved else -1
        for place, gap in enumerate(self._gaps):
            if latest_saved < gap.last < step:
                self._gaps[place] = Gap(gap.first, step, gap.steps + 1)
                return
        self._gaps.append(Gap(step, step, 1))

    def _put(self, records: list[Record], is_last: bool) -> None:
        raise NotImplementedError

    def _steps_at_risk(self) -> int:
        """The number of further steps that the job may take while records are held back."""
        return 0

    def _attempt_record(self, step: int, found: Mapping[str, int]) -> Record:
        progress = self._progress
        ahead = progress.ahead if progress.has_ended else progress.ahead + self._steps_at_risk()
        attempt = stored.AttemptRecord(
            self._attempt,
            progress.first_step,
            ahead,
            progress.has_ended,
            found,
            progress.has_failed,
        )
        return Record.of_payload(time.time(), stored.attempt_payload(step, attempt))

    def _begin_file(self, *, repeats_rows: bool) -> tuple[str, list[Record]]:
        """A new file's name, and the records that it starts with."""
        step = (self._saved or self._held)[0].step
        if self._found is None:
            self._found = self._follow_earlier_attempts(self._progress.first_step)
        found = self._found if self._written_step is None else {}
        opening = [Record(0, step, events.file_start(time.time()))]
        opening.append(self._attempt_record(step, found))
        if repeats_rows:
            opening += self._list_all_rows(step)
        self._latest_name = names.next_name(self._latest_name, f"attempt-{self._attempt}")
        return self._latest_name, opening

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

    def _add_to_index(self, name: str, start: int, records: list[Record]) -> int:
        """Index the records that were written from offset ``start``. Returns where they end."""
        listed, offset = [], start
        for record_type, step, data in records:
            if record_type:
                listed.append((record_type, stored.VERSION, 0, offset, len(data), step, 0, 0, 0))
            offset += len(data)
        self._index.add_records(name, start, offset, entries_of(listed))
        return offset


class DiskFiles(EventFiles):
    """Appends each step to one file. It pauses only after a failure, and until the next step."""

    max_held_bytes = 8 << 20
    _file: str | None = None
    _file_bytes = 0

    def hold(self, step: int, records: Sequence[Record]) -> None:
        super().hold(step, records)
        self._pause_ends = 0.0

    def _put(self, records: list[Record], is_last: bool) -> None:
        # A torn record hides the rest of its file from TensorBoard, so a failure ends the file.
        name, self._file = self._file, None
        if name is None or not self._folder.has(name):
            self._require_folder(is_last)
            is_first_try = name is None and self._failing_since is None
            name, opening = self._begin_file(repeats_rows=not is_first_try)
            records, self._file_bytes = opening + records, 0
        try:
            self._folder.append(name, b"".join(record.data for record in records))
        except OSError:
            if not self._file_bytes:
                self._folder.remove(name)
            raise
        self._file, self._file_bytes = name, self._add_to_index(name, self._file_bytes, records)

    def _require_folder(self, is_last: bool) -> None:
        if self._folder.exists():
            return
        waited = 0 if self._failing_since is None else time.monotonic() - self._failing_since
        if self._written_step is not None and not (is_last or waited > _ABSENCE):
            raise FileNotFoundError("the folder has vanished")
        self._folder.create()


class BucketFiles(EventFiles):
    """Holds steps, and uploads them as a new file, since an object cannot be appended to."""

    max_held_bytes = 2 * _UPLOAD_BYTES
    _most_steps_per_upload = 0

    @property
    def is_due(self) -> bool:
        is_full = self._held_bytes >= _UPLOAD_BYTES and self._failing_since is None
        return is_full or super().is_due

    def hold(self, step: int, records: Sequence[Record]) -> None:
        super().hold(step, records)
        if self._written_step is not None:
            steps = step - self._written_step
            self._most_steps_per_upload = max(self._most_steps_per_upload, steps)

    def _steps_at_risk(self) -> int:
        return 2 * self._most_steps_per_upload

    def _put(self, records: list[Record], is_last: bool) -> None:
        name, opening = self._begin_file(repeats_rows=self._failing_since is not None)
        records = opening + records
        self._folder.write(name, b"".join(record.data for record in records))
        self._add_to_index(name, 0, records)
