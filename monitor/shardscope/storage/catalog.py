"""Where a folder's records are: from the index as far as it goes, and then from the files."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from shardscope.storage import entries, index, limits, names
from shardscope.storage import format as stored
from shardscope.storage.damage import Damage
from shardscope.storage.entries import Entries
from shardscope.storage.files import Folder, Span
from shardscope.storage.names import EventFile
from shardscope.storage.scan import Scanner

T = TypeVar("T")
Progress = Callable[[float], None]
"""Is told the share of the work that is done."""

_BATCH_BYTES = 16 << 20
_PEEK = 512


class _Indexed(NamedTuple):
    """All records between two offsets of a file."""

    start: int
    end: int
    records: Entries


@dataclass
class _FileState:
    records: Entries = field(default_factory=lambda: entries.entries_of([]))
    offset: int = 0
    """Up to here, all records are known."""
    size: int = 0


class Catalog:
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
        """Ours, in order of writing."""
        self.sizes: dict[str, int] = {}
        """Of all files in the folder."""
        self.is_outdated = False
        """Whether files have been replaced, so that it takes a new catalog to read them."""
        self.scanned_bytes = 0
        """Those that no index has described."""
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
        """By attempt, and by the part of the index that lists them."""
        self._renamed: dict[str, EventFile | None] = {}
        self._parsed: dict[tuple[int, int], Any] = {}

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
        files = [*names.own_files(sizes), *self._renamed_files()]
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
        if total > self._verify_up_to:  # Otherwise it has just seen for itself.
            for text, is_loss in self._indexed_damage.items():
                self.damage.add(f"{text}, as `shardscope index` last found", is_loss=is_loss)
        return has_news

    def read_indexed_sizes(self) -> Mapping[str, int]:
        """The bytes that the index knows each event file to have had. It reads nothing else."""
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
            elif (file := names.own_file(name)) is not None and file.attempt in attempts:
                lacking[name] = size
                self.damage.add(f"{name} is missing")
        return lacking

    def records_of(self, file: EventFile) -> Entries:
        return self._states[file.name].records

    def summaries_of(self, attempt: str) -> Entries:
        return entries.joined(self._summaries.get(attempt, {}).values())

    def name_of(self, file: int) -> str:
        return self._names[file]

    def bytes_read_of(self, name: str) -> int:
        return self._states[name].offset

    def fetch(self, wanted: Entries, parse: Callable[[memoryview], T]) -> Iterator[T | None]:
        """Each record's body, parsed. None for one that is damaged, which is noted."""
        batch_of = np.cumsum(wanted["length"], dtype=np.int64) // _BATCH_BYTES
        for batch in np.split(wanted, np.flatnonzero(np.diff(batch_of)) + 1):
            listed = batch[["file", "offset", "length", "type", "step"]].tolist()
            spans = [Span(self._names[file], offset, length) for file, offset, length, *_ in listed]
            records = self.folder.read(spans)
            for span, record, (*_, kind, step) in zip(spans, records, listed, strict=True):
                result = None
                try:
                    result = parse(self._body_of(record, span, kind, step))
                except stored.PARSE_ERRORS as error:
                    is_loss = kind != stored.SUMMARY
                    self.damage.skip_record(span.name, span.offset, error, is_loss=is_loss)
                yield result

    def fetch_once(self, wanted: Entries, parse: Callable[[memoryview], T]) -> list[T | None]:
        """The same for small records, whose results are kept."""
        keys = wanted[["file", "offset"]].tolist()
        new = [place for place, key in enumerate(keys) if key not in self._parsed]
        for place, result in zip(new, self.fetch(wanted[new], parse), strict=True):
            self._parsed[keys[place]] = result
        return [self._parsed[key] for key in keys]

    def wall_times(self, wanted: Entries) -> list[float]:
        listed = wanted[["file", "offset"]].tolist()
        spans = [Span(self._names[file], offset, entries.FRAME + 9) for file, offset in listed]
        return [entries.wall_time_of(record) for record in self.folder.read(spans)]

    def _body_of(self, record: bytes, span: Span, kind: int, step: int) -> memoryview:
        if len(record) < span.length:
            raise ValueError("it is missing")
        data = entries.data_of(record)
        if data is None and kind == stored.ROWS:
            data = entries.repaired_rows(record)
            if data is not None:
                where = f"the list of rows at byte {span.offset:,} of {span.name}"
                self.damage.add(f"a flipped bit in {where} has been corrected", is_loss=False)
        if data is None:
            raise ValueError("its checksum is wrong")
        header = entries.header_of(data)
        if header is None or (header.type, header.step) != (kind, step):
            raise ValueError("it is not the one that the index lists")
        return memoryview(data)[header.body]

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
        for start, end, records in sorted(indexed, key=lambda own: own.start):
            if verifies or end > state.size:
                continue
            scan(start)
            if end > state.offset:
                records = records[np.searchsorted(records["offset"], state.offset) :]
                records["file"] = number
                parts.append(records)
                state.offset = end
        scan(state.size)
        state.records = entries.joined(parts)

    def _read_index(self) -> dict[str, list[_Indexed]]:
        """What its new and changed parts say, by event file."""
        folder = self.folder.child(names.INDEX_FOLDER)
        self._index_files = listing = folder.sizes()
        sizes = {name: size for name, size in listing.items() if name.endswith(index.SUFFIX)}
        changed = [name for name in sorted(sizes) if sizes[name] != self._part_sizes.get(name)]
        if self._part_sizes.keys() - sizes.keys():  # It has been rebuilt.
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
        self._summaries[part.attempt][part_name] = entries.joined(summaries)
        self._indexed_damage.update(part.damage)
        for name, size in part.former_sizes.items():
            self._note_size(name, size)

    def _note_size(self, name: str, size: int) -> None:
        self._indexed_sizes[name] = max(size, self._indexed_sizes.get(name, 0))

    def _renamed_files(self) -> list[EventFile]:
        """The event files that begin with our records, although their names are not ours."""
        others = [name for name in self.sizes if "tfevents" in name and not names.own_file(name)]
        new = [name for name in others if name not in self._renamed and self.sizes[name]]
        with contextlib.suppress(PermissionError):
            starts = self.folder.read([Span(name, 0, _PEEK) for name in new])
            for name, start in zip(new, starts, strict=True):
                self._renamed[name] = None
                if stored.TAG_PREFIX.encode() in start and stored.MAGIC in start:
                    self._renamed[name] = names.renamed_file(name, entries.wall_time_of(start))
        return [file for file in map(self._renamed.get, others) if file is not None]

    def _number_of(self, name: str) -> int:
        if name not in self._numbers:
            self._numbers[name] = len(self._names)
            self._names.append(name)
        return self._numbers[name]
