"""Where a folder's records are: from the index as far as it goes, and then from the files."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardscope.storage import events, index, limits, names
from shardscope.storage import format as stored
from shardscope.storage.files import Folder, Span
from shardscope.storage.index import Entries, entries_of, join_entries
from shardscope.storage.names import EventFile
from shardscope.storage.scan import Damage, Scanner

T = TypeVar("T")
Progress = Callable[[float], None]
"""A callback that gets the share of the work that is done."""
Place = tuple[int, int]
"""A record's file number and offset."""

_BATCH_BYTES = 16 << 20
_PEEK = 512


class _Indexed(NamedTuple):
    """All records between two offsets of a file."""

    start: int
    end: int
    records: Entries


@dataclass
class _FileState:
    records: Entries = field(default_factory=lambda: entries_of([]))
    offset: int = 0
    """The offset up to which all records are known."""
    size: int = 0


@dataclass(eq=False)
class RecordGroup:
    """One attempt's records, as they are collected from a catalog's files."""

    key: str
    source: str
    """The key of its latest file in :func:`names.bytes_by_attempt`."""
    records: list[Entries] = field(default_factory=list)
    notes: list[stored.Notes] = field(default_factory=list)

    def last_step(self) -> int | None:
        for records in reversed(self.records):
            steps = records["step"][records["type"] == stored.TABLE]
            if len(steps):
                return int(steps[-1])
        return None


class Catalog:
    """The entries of all records in a run's folder, and the means to fetch those records."""

    def __init__(
        self, folder: Folder, *, verify_up_to: float = 0, only_files: str | None = None
    ) -> None:
        """A run of up to ``verify_up_to`` bytes is read and checked whole. Otherwise, a record is
        checked when it is fetched. With ``only_files``, it reads the files that have this in their
        names, and no index.
        """
        self.folder = folder
        self.damage = Damage()
        self.event_files: list[EventFile] = []
        """The event files that shardscope wrote, in order of writing."""
        self.sizes: dict[str, int] = {}
        """The size of every file in the folder."""
        self.is_outdated = False
        """Whether files have been replaced, so that it takes a new catalog to read them."""
        self.scanned_bytes = 0
        """The bytes that were scanned because no index described them."""
        self._indexed_sizes: dict[str, int] = {}
        self._indexed_damage: dict[str, bool] = {}
        self._verify_up_to = verify_up_to
        self._only_files = only_files
        self._names: list[str] = []
        self._numbers: dict[str, int] = {}
        self._states: dict[str, _FileState] = collections.defaultdict(_FileState)
        self._index_files: dict[str, int] = {}
        self._part_sizes: dict[str, int] = {}
        self._summaries: dict[str, dict[str, Entries]] = collections.defaultdict(dict)
        """The summaries' entries, by attempt and by the part of the index that lists them."""
        self._renamed: dict[str, EventFile | None] = {}
        self._parsed: dict[Place, Any] = {}

    def refresh(self, progress: Progress | None = None) -> bool:
        """Take in what has been written since the last call. Returns whether there is any."""
        # The index comes first, so that it cannot be ahead of a run that is still going.
        indexed = self._read_index() if self._only_files is None else {}
        part = self._only_files or ""
        sizes = {name: size for name, size in self.folder.sizes().items() if part in name}
        self.sizes = sizes
        if any(sizes.get(name, -1) < state.size for name, state in self._states.items()):
            self.is_outdated = True
            return True
        files = [*names.event_files(sizes), *self._renamed_files()]
        self.event_files = sorted(files, key=lambda file: file.original)

        total = sum(sizes[file.name] for file in files)
        done, has_news = 0, bool(indexed)
        for file in self.event_files:

            def report(offset: int, done: int = done) -> None:
                if progress is not None:
                    progress((done + offset) / total)

            if sizes[file.name] > self._states[file.name].size:
                has_news = True
                self._extend(file, indexed.get(file.original, []), total, report)
            done += sizes[file.name]
        self.check_sizes(self._indexed_sizes)
        if total > self._verify_up_to:  # A smaller run has just been checked whole.
            for text, is_loss in self._indexed_damage.items():
                self.damage.add(f"{text}, as `shardscope index` last found", is_loss=is_loss)
        return has_news

    def read_indexed_sizes(self) -> Mapping[str, int]:
        """Read the index alone, and return the size that it knows for each event file."""
        self._read_index()
        return self._indexed_sizes

    def check_sizes(self, expected: Mapping[str, int]) -> dict[str, int]:
        """Note which event files are missing or shorter, and return what those should have.

        An attempt that has no file left may have been deleted on purpose.
        """
        present = {file.original: file.name for file in self.event_files}
        attempts = {file.attempt for file in self.event_files if file.attempt}
        lacking = {}
        for name, size in sorted(expected.items()):
            if name in present:
                offset = self.bytes_read_of(present[name])
                if offset < size:
                    lacking[name] = size
                    self.damage.add(f"{present[name]} cannot be read beyond byte {offset:,}")
            elif (file := names.event_file(name)) is not None and file.attempt in attempts:
                lacking[name] = size
                self.damage.add(f"{name} is missing")
        return lacking

    def records_of(self, file: EventFile) -> Entries:
        return self._states[file.name].records

    def summaries_of(self, attempt: str) -> Entries:
        return join_entries(self._summaries.get(attempt, {}).values())

    def name_of(self, file: int) -> str:
        return self._names[file]

    def bytes_read_of(self, name: str) -> int:
        return self._states[name].offset

    def fetch(self, wanted: Entries, parse: Callable[[memoryview], T]) -> Iterator[T | None]:
        """Parse each record's body. A damaged record is noted, and gives None."""
        batch_of = np.cumsum(wanted["length"], dtype=np.int64) // _BATCH_BYTES
        for batch in np.split(wanted, np.flatnonzero(np.diff(batch_of)) + 1):
            listed = batch[["file", "offset", "length", "type", "step"]].tolist()
            spans = [Span(self._names[file], offset, length) for file, offset, length, *_ in listed]
            records = self.folder.read(spans)
            for span, record, (*_, record_type, step) in zip(spans, records, listed, strict=True):
                result = None
                try:
                    result = parse(_body_of(record, span.length, record_type, step))
                except stored.PARSE_ERRORS as error:
                    is_loss = record_type != stored.SUMMARY
                    self.damage.skip_record(span.name, span.offset, error, is_loss=is_loss)
                yield result

    def fetch_once(self, wanted: Entries, parse: Callable[[memoryview], T]) -> list[T | None]:
        """Fetch small records, and cache the results."""
        keys = wanted[["file", "offset"]].tolist()
        new = [place for place, key in enumerate(keys) if key not in self._parsed]
        for place, result in zip(new, self.fetch(wanted[new], parse), strict=True):
            self._parsed[keys[place]] = result
        return [self._parsed[key] for key in keys]

    def wall_times(self, wanted: Entries) -> list[float]:
        listed = wanted[["file", "offset"]].tolist()
        spans = [Span(self._names[file], offset, events.FRAME + 9) for file, offset in listed]
        return [events.peek_wall_time(record) for record in self.folder.read(spans)]

    def _extend(
        self, file: EventFile, indexed: list[_Indexed], total: int, report: Callable[[int], None]
    ) -> None:
        state, number = self._states[file.name], self._number_of(file.name)
        state.size = self.sizes[file.name]
        verifies = total <= self._verify_up_to
        scanner = Scanner(self.folder, file.name, number, self.damage, verifies=verifies)
        parts = [state.records]

        def scan(end: int) -> None:
            if state.offset < end:
                self.scanned_bytes += end - state.offset
                found, state.offset = scanner.scan(state.offset, end, report)
                parts.append(found)

        if verifies:
            scan(state.size)
        for start, end, records in sorted(indexed, key=lambda known: known.start):
            if verifies or end > state.size:
                continue
            scan(start)
            if end > state.offset:
                records = records[np.searchsorted(records["offset"], state.offset) :]
                records["file"] = number
                parts.append(records)
                state.offset = end
        scan(state.size)
        state.records = join_entries(parts)

    def _read_index(self) -> dict[str, list[_Indexed]]:
        """Read the index's new and changed parts. Returns their entries by event file."""
        folder = self.folder.child(names.INDEX_FOLDER)
        self._index_files = listing = folder.sizes()
        sizes = {name: size for name, size in listing.items() if name.endswith(index.SUFFIX)}
        changed = [name for name in sorted(sizes) if sizes[name] != self._part_sizes.get(name)]
        if self._part_sizes.keys() - sizes.keys():  # The index has been rebuilt.
            self._summaries.clear()
            changed = sorted(sizes)
        self._part_sizes = sizes
        indexed: dict[str, list[_Indexed]] = collections.defaultdict(list)
        spans = [Span(name, 0, min(sizes[name], limits.MAX_TEXT_BYTES)) for name in changed]
        for name, record in zip(changed, folder.read(spans), strict=True):
            try:
                self._take_part(name, index.IndexPart.unpack(record), indexed)
            except stored.PARSE_ERRORS as error:
                # A live run may have replaced it since it was listed.
                if len(record) == folder.sizes().get(name):
                    text = f"{names.INDEX_FOLDER}/{name} is not used: {error}"
                    self.damage.add(f"{text}; `shardscope index` rebuilds it", is_loss=False)
        return indexed

    def _take_part(
        self, part_name: str, part: index.IndexPart, indexed: dict[str, list[_Indexed]]
    ) -> None:
        summaries = []
        starts = np.searchsorted(part.entries["file"], np.arange(len(part.files) + 1)).tolist()
        for place, name in enumerate(part.files):
            records = part.entries[starts[place] : starts[place + 1]]
            if name in part.covered:
                start, end = part.covered[name]
                indexed[name].append(_Indexed(start, end, records))
                self._note_size(name, end)
            elif name.removeprefix(f"{names.INDEX_FOLDER}/") in self._index_files:
                # A rebuild deletes summaries that a live run's index goes on listing.
                records["file"] = self._number_of(name)
                summaries.append(records)
        self._summaries[part.attempt][part_name] = join_entries(summaries)
        self._indexed_damage.update(part.damage)
        for name, size in part.former_sizes.items():
            self._note_size(name, size)

    def _note_size(self, name: str, size: int) -> None:
        self._indexed_sizes[name] = max(size, self._indexed_sizes.get(name, 0))

    def _renamed_files(self) -> list[EventFile]:
        """The event files that begin with our records, although their names are not ours."""
        others = [name for name in self.sizes if "tfevents" in name and not names.event_file(name)]
        new = [name for name in others if name not in self._renamed and self.sizes[name]]
        with contextlib.suppress(PermissionError):
            starts = self.folder.read([Span(name, 0, _PEEK) for name in new])
            for name, start in zip(new, starts, strict=True):
                self._renamed[name] = None
                if stored.TAG_PREFIX.encode() in start and stored.MAGIC in start:
                    self._renamed[name] = names.renamed_file(name, events.peek_wall_time(start))
        return [file for file in map(self._renamed.get, others) if file is not None]

    def _number_of(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self._names)
            self._names.append(name)
        return self._numbers[name]


def _body_of(record: bytes, length: int, record_type: int, step: int) -> memoryview:
    """Check a record against its checksum and its entry, and return its payload's body."""
    if len(record) < length:
        raise ValueError("it is missing")
    data = events.data_of(record)
    peek = events.peek(data) if record_type == stored.TABLE else None
    if peek is not None:
        # Tables are nearly all of a run's bytes, so they are read in place. Protobuf would copy
        # each twice, which doubles the time to open a table of a few megabytes.
        header, start = peek.header, peek.body_start
        body = memoryview(data)[start : start + header.length]
    elif record_type == stored.SUMMARY:  # The index's files hold bare payloads.
        header, body = stored.split_payload(data)
    else:
        header, body = stored.split_payload(events.payload_of(data))
    if (header.type, header.step) != (record_type, step):
        raise ValueError("it is not the one that the index lists")
    return body
