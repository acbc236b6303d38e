"""Read a stored run: index its event files once, then fetch only the columns that are asked for."""

from __future__ import annotations

import functools
import itertools
import os
import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO, NamedTuple

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.messages import count_of
from shardscope.core.report import Alert
from shardscope.core.rows import Row
from shardscope.core.table import Floats, Ints
from shardscope.core.unfinished import RankNote, UnfinishedStep, conclude
from shardscope.storage import events
from shardscope.storage import format as stored
from shardscope.storage.files import Folder
from shardscope_hooks.fields import Field

_LEAD = 160  # A record's first bytes hold its tag and the header of its payload, if it is ours.
_TAG_END = 64
_BLOCK_VALUES = 1 << 19

Progress = Callable[[float], None]
"""Is told the share of the work that is done."""


class RunError(ValueError):
    """A folder holds no run that can be read. The message is one line."""


@dataclass(eq=False)
class _RowList:
    ids: Ints
    """Each row's number among all rows that the run has ever had."""
    moments: bool


class _Entry(NamedTuple):
    step: int
    file: str
    offset: int
    """Of the first column."""
    rows: _RowList
    encodings: bytes


@dataclass
class _Cursor:
    offset: int = 0
    rows: _RowList | None = None
    stuck: bool = False


@dataclass
class _Stop:
    """The notes that the ranks of one attempt have left."""

    layout: RankGrid
    notes: list[RankNote]
    is_passed: bool = False
    """Whether a later attempt has got beyond its step."""

    @functools.cached_property
    def verdict(self) -> UnfinishedStep | None:
        return conclude(self.notes, self.layout)


class Store:
    """The steps of one run. A step that is written again, on a resume, replaces all from it on."""

    def __init__(self, location: str | os.PathLike[str], only_files: str = "tfevents") -> None:
        """``only_files`` is a part of the names of the files that are read."""
        self.folder = Folder(location)
        self._only_files = only_files
        self.revision = 0
        """Changes whenever a step is added."""
        self.rewrites = 0
        """Changes whenever steps are replaced."""
        self._forget()

    @classmethod
    def open(cls, location: str | os.PathLike[str], progress: Progress | None = None) -> Store:
        """Index a run, or raise an error that says why this is none."""
        store = cls(location)
        folder = store.folder
        if not folder.exists():
            raise FileNotFoundError(f"{folder.label} is not a folder; pass the logdir of a run")
        store.refresh(progress)
        if len(store.steps) or store.unfinished is not None:
            return store
        if store.damage:
            raise RunError(f"{folder.label} is damaged: {store.damage[0]}")
        if runs := [name for name in find_runs(folder) if name != "."]:
            raise RunError(
                f"{folder.label} is not a run, but holds {count_of(len(runs), 'run')}; pass one,"
                f" such as {' or '.join(os.path.join(folder.label, name) for name in runs[:3])}"
            )
        if store._cursors:
            raise RunError(
                f"{folder.label} has event files but no shardscope tables: another tool wrote them,"
                " or the run has not finished a step"
            )
        raise RunError(f"{folder.label} has no event files; pass the logdir of a run")

    def refresh(self, progress: Progress | None = None) -> None:
        """Index what has been written since the last call."""
        listing = sorted(self.folder.sizes().items())
        sizes = {name: size for name, size in listing if self._only_files in name}
        if any(sizes.get(name, -1) < cursor.offset for name, cursor in self._cursors.items()):
            self._forget()  # Files were replaced.
        done, total = 0, sum(sizes.values())
        for name, size in sizes.items():
            cursor = self._cursors.setdefault(name, _Cursor())
            if cursor.offset < size and not cursor.stuck:
                with self.folder.open(name) as file:
                    for _ in self._scan(file, name, size, cursor):
                        if progress is not None:
                            progress((done + cursor.offset) / total)
            done += size
        self.steps: Ints = np.array([entry.step for entry in self._entries], np.int64)
        self._order_rows()
        self._conclude_unfinished()

    def describe_steps(self) -> str:
        return f"{self.steps[0]} to {self.steps[-1]}" if len(self.steps) else "no finished step"

    def notes_of(self, watch_id: str) -> list[RankNote]:
        stop = self._stops.get(watch_id)
        return [] if stop is None else stop.notes

    def read(self, steps: Ints, rows: Ints) -> Selection:
        """By position in ``steps`` and ``rows``. Nothing is read until a column is asked for."""
        return Selection(self.folder, [self._entries[i] for i in steps], self._ids_in_order[rows])

    def blocks(self, steps: Ints, rows: Ints) -> Iterator[tuple[slice, Selection]]:
        """The same in bounded memory: each part of ``steps``, and its selection."""
        size = max(_BLOCK_VALUES // max(len(rows), 1), 1)
        for start in range(0, len(steps), size):
            yield slice(start, start + size), self.read(steps[start : start + size], rows)

    def _forget(self) -> None:
        self.rewrites += 1
        self._cursors: dict[str, _Cursor] = {}
        self._entries: list[_Entry] = []
        self._ids: dict[tuple[str, str], int] = {}
        self._described: list[Row] = []
        self._alerts: list[Alert] = []
        """Of the finished steps."""
        self._stops: dict[str, _Stop] = {}
        """By the call of ``watch`` that each ended, in order."""
        self.layout: RankGrid | None = None
        self.damage: list[str] = []
        """What had to be skipped. A torn last record is not damage: it may still be growing."""

    def _scan(self, file: BinaryIO, name: str, size: int, cursor: _Cursor) -> Iterator[None]:
        frame = events.HEAD.size + events.TAIL.size
        while cursor.offset + frame <= size:
            file.seek(cursor.offset)
            lead = file.read(_LEAD)
            length, crc = events.HEAD.unpack_from(lead)
            if crc != events.masked_crc(lead[:8]):
                cursor.stuck = True
                if lead.strip(b"\0"):  # A crash can leave zeros where the last write should be.
                    self.damage.append(f"{name} cannot be read beyond byte {cursor.offset:,}")
                return
            if cursor.offset + frame + length > size:
                return
            lead = lead[events.HEAD.size :][:length]
            tag = lead.find(stored.TAG_PREFIX.encode(), 0, _TAG_END)
            if tag >= 0 and (start := lead.find(stored.MAGIC, tag)) >= 0:
                file.seek(cursor.offset + events.HEAD.size)
                data, tail = file.read(length), file.read(events.TAIL.size)
                self._take(data, tail, start, name, cursor)
            cursor.offset += frame + length
            yield

    def _take(self, data: bytes, tail: bytes, start: int, name: str, cursor: _Cursor) -> None:
        try:
            if events.TAIL.unpack(tail)[0] != events.masked_crc(data):
                if stored.TAGS[stored.ROWS].encode() in data[:_TAG_END]:
                    cursor.rows = None
                raise ValueError("its checksum is wrong")
            _, version, kind, step, length = stored.HEADER.unpack_from(data, start)
            if version > stored.VERSION:
                raise RunError(
                    f"{self.folder.label} is in format {version}, which is newer than the format"
                    f" {stored.VERSION} that this shardscope reads; upgrade shardscope"
                )
            start += stored.HEADER.size
            if kind == stored.TABLE:
                self._take_table(step, data, start, name, cursor)
            elif kind == stored.ROWS:
                cursor.rows = self._take_rows(data[start : start + length])
            elif kind == stored.ALERTS:
                self._alerts += stored.parse_alerts(data[start : start + length])
            elif kind == stored.NOTES:
                self._take_notes(stored.parse_notes(data[start : start + length]))
        except RunError:
            raise
        except (ValueError, KeyError, TypeError, struct.error, zlib.error) as error:
            self.damage.append(
                f"the record at byte {cursor.offset:,} of {name} is skipped: {error}"
            )

    def _take_rows(self, body: bytes) -> _RowList:
        rows, self.layout, moments = stored.parse_rows(body)
        ids = [self._ids.setdefault(row[:2], len(self._ids)) for row in rows]
        self._described += rows[: len(self._ids) - len(self._described)]
        for number, row in zip(ids, rows, strict=True):
            self._described[number] = row
        return _RowList(np.array(ids, np.int64), moments)

    def _take_table(self, step: int, data: bytes, start: int, name: str, cursor: _Cursor) -> None:
        count, encodings = stored.TABLE_HEADER.unpack_from(data, start)
        start += stored.TABLE_HEADER.size
        if cursor.rows is None or count != len(cursor.rows.ids):
            raise ValueError("its list of rows is missing")
        if start + count * sum(stored.ENCODINGS[e].itemsize for e in encodings if e) > len(data):
            raise ValueError("it is too short")
        is_rewrite = bool(self._entries) and self._entries[-1].step >= step
        if self._stops:
            self._pass_stops(step, is_rewrite)
        if is_rewrite:
            self.rewrites += 1
            self._entries = [entry for entry in self._entries if entry.step < step]
            self._alerts = [alert for alert in self._alerts if alert.step < step]
        self.revision += 1
        offset = cursor.offset + events.HEAD.size + start
        self._entries.append(_Entry(step, name, offset, cursor.rows, encodings))

    def _take_notes(self, record: stored.Notes) -> None:
        self._stops[record.watch_id] = _Stop(
            record.layout, self.notes_of(record.watch_id) + record.notes
        )
        self.layout = self.layout or record.layout
        self.revision += 1

    def _pass_stops(self, step: int, is_rewrite: bool) -> None:
        """A later attempt has finished this step. Like a table, a stop goes when it is replayed."""
        for watch_id, stop in list(self._stops.items()):
            verdict = stop.verdict
            if verdict is None or verdict.step == step or (is_rewrite and verdict.step > step):
                del self._stops[watch_id]
            elif verdict.step < step:
                stop.is_passed = True

    def _conclude_unfinished(self) -> None:
        self.unfinished: UnfinishedStep | None = None
        """The step that the latest attempt stopped in, if it left a record."""
        by_step = {}  # Of attempts that stopped in the same step, the last.
        for stop in self._stops.values():
            if stop.verdict is not None:
                by_step[stop.verdict.step] = stop.verdict.alert
                self.unfinished = None if stop.is_passed else stop.verdict
        for alert in self._alerts:  # The ranks may have merged that step at the last moment.
            if alert.rule == "nonfinite" and not alert.handled:
                by_step.pop(alert.step, None)
        alerts = [*self._alerts, *filter(None, by_step.values())]
        self.alerts = sorted(alerts, key=lambda alert: alert.step)

    def _order_rows(self) -> None:
        """The latest step's order of execution, then the rows that only earlier steps have."""
        lists = list(dict.fromkeys(entry.rows for entry in reversed(self._entries)))
        ids = dict.fromkeys(itertools.chain.from_iterable(rows.ids.tolist() for rows in lists))
        self._ids_in_order = np.array(list(ids), np.int64)
        self.rows: list[Row] = [self._described[number] for number in ids]
        self.has_moments = bool(lists) and all(rows.moments for rows in lists)


class Selection:
    """Stored fields as ``[step, row]``, read on demand. Absent rows are 0."""

    def __init__(self, folder: Folder, entries: Sequence[_Entry], ids: Ints) -> None:
        self._folder = folder
        self._entries = entries
        self._ids = ids
        self._columns: dict[Field, Floats] = {}

    def __getitem__(self, field: Field) -> Floats:
        if field not in self._columns:
            if field.stored is None:
                raise RunError(f"the accumulator {field.name!r} is not stored with a run")
            self._columns[field] = self._read(field.stored)
        return self._columns[field]

    def _read(self, position: int) -> Floats:
        shape = (len(self._entries), len(self._ids))
        if not any(entry.encodings[position] for entry in self._entries):
            return np.broadcast_to(0.0, shape)
        values, done = np.zeros(shape), 0
        for (name, rows, code), alike in itertools.groupby(
            self._entries, lambda entry: (entry.file, entry.rows, entry.encodings[position])
        ):
            entries = list(alike)
            places = np.full(max(rows.ids.max(initial=0), self._ids.max(initial=0)) + 1, -1)
            places[rows.ids] = np.arange(len(rows.ids))
            places = places[self._ids]
            held = places >= 0
            if code and held.any():
                first, stop = places[held].min(), places.max() + 1
                span = np.empty((len(entries), stop - first), stored.ENCODINGS[code])
                self._fill(span, name, entries, position, int(first))
                target = values[done : done + len(entries)]
                target[:, slice(None) if held.all() else held] = span.take(places[held] - first, 1)
            done += len(entries)
        return values

    def _fill(
        self, span: Floats, name: str, entries: list[_Entry], position: int, first: int
    ) -> None:
        starts = {
            encodings: sum(stored.ENCODINGS[e].itemsize for e in encodings[:position] if e)
            for encodings in {entry.encodings for entry in entries}
        }
        count, skipped = len(entries[0].rows.ids), first * span.itemsize
        with self._folder.open(name) as file:
            for line, entry in zip(span, entries, strict=True):
                file.seek(entry.offset + count * starts[entry.encodings] + skipped)
                if file.readinto(line) != line.nbytes:  # type: ignore[attr-defined]
                    raise RunError(f"{name} in {self._folder.label} has shrunk while it was read")


def find_runs(parent: Folder) -> list[str]:
    """The relative paths of the folders that shardscope has written to."""
    return [
        name
        for name in parent.descendants()
        if any(file.endswith(".shardscope") for file in parent.child(name).sizes())
    ]
