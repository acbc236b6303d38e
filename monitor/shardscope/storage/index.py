"""The index: a list of entries, each of which says where one of an attempt's records is.

The index comes in parts of bounded size. A part is rewritten whole until it is full.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.storage import events, limits, names
from shardscope.storage import format as stored
from shardscope.storage.files import Folder
from shardscope.storage.summaries import EncodedSummary

SUFFIX = ".index"
_PART_ENTRIES = 4096
_HELD_SUMMARY_BYTES = 256 << 20


ENTRY: Final = np.dtype(
    [
        ("type", "u1"),
        ("version", "u1"),
        ("file", "<u4"),
        ("offset", "<i8"),
        ("length", "<u4"),  # With the record's head and tail.
        ("step", "<i8"),
        # Only a summary has these.
        ("first_step", "<i8"),
        ("level", "u1"),
        ("stat", "u1"),
    ]
)
Entries = npt.NDArray[Any]


def entries_of(rows: Iterable[tuple[int, ...]]) -> Entries:
    return np.array(list(rows), ENTRY)


def join_entries(parts: Iterable[Entries]) -> Entries:
    return np.concatenate([entries_of([]), *parts])


class IndexPart(NamedTuple):
    attempt: str
    files: Sequence[str]
    """The names of the files. Entries refer to a file by its place here, and are sorted by it."""
    covered: Mapping[str, Sequence[int]]
    """The offsets, by event file, between which this part lists every record."""
    damage: Mapping[str, bool]
    """The damage that was found when the index was rebuilt."""
    former_sizes: Mapping[str, int]
    """The sizes that the old index knew, of the event files that the rebuild found missing or
    shorter.
    """
    entries: Entries

    def pack(self) -> bytes:
        head = json.dumps({key: getattr(self, key) for key in self._fields[:-1]}).encode()
        ordered = self.entries[np.argsort(self.entries["file"], kind="stable")]
        differences = [np.diff(ordered[key].astype("<i8"), prepend=0) for key in ENTRY.names or ()]
        body = zlib.compress(head + b"\n" + np.array(differences, "<i8").tobytes())
        return events.record(stored.payload(stored.INDEX, 0, body))

    @classmethod
    def unpack(cls, record: bytes) -> IndexPart:
        header, body = stored.split_payload(events.data_of(record))
        if header.type != stored.INDEX or header.version > stored.VERSION:
            raise ValueError("it is of another format")
        text, _, numbers = limits.decompressed(bytes(body)).partition(b"\n")
        keys = ENTRY.names or ()
        columns = np.frombuffer(numbers, "<i8").reshape(len(keys), -1).cumsum(axis=1)
        listed = np.zeros(columns.shape[1], ENTRY)
        for key, column in zip(keys, columns, strict=True):
            listed[key] = column
        head = limits.parsed_json(text)
        part = cls(**{key: head[key] for key in cls._fields[:-1]}, entries=listed)
        stored.require_all([part.attempt, *part.files], str)
        stored.require_all(part.damage.values(), bool)
        stored.require_all(part.former_sizes.values(), int)
        for start, end in part.covered.values():
            stored.require_all([start, end], int)
            if not 0 <= start <= end:
                raise ValueError("it covers no range of bytes")
        if (listed["file"] >= len(part.files)).any() or (listed["offset"] < 0).any():
            raise ValueError("it has an entry outside its files")
        longest = int(listed["length"].max(initial=0))
        limits.require_at_most(longest, limits.MAX_RECORD_BYTES + events.FRAME, "bytes in a record")
        return part


class IndexWriter:
    """Writes one attempt's index and summaries. It raises ``OSError``, and can go on after that."""

    def __init__(self, run_folder: Folder, attempt: str, stem: str) -> None:
        """The names of the index files begin with ``stem``."""
        self._folder = run_folder.child(names.INDEX_FOLDER)
        self._attempt = attempt
        self._stem = stem
        self.damage: Mapping[str, bool] = {}
        self.former_sizes: Mapping[str, int] = {}
        self.has_saved = False
        self.unsaved_bytes = 0
        """The bytes of event files that a reader would have to scan for want of a saved index."""
        self._summaries: list[EncodedSummary] = []
        self._summary_files = 0
        self._summary_file: str | None = None
        self._summary_offset = 0
        self._part_number = 0
        self._files: dict[str, int] = {}
        self._covered: dict[str, list[int]] = {}
        self._entries: list[Entries] = []

    @property
    def has_summaries_to_save(self) -> bool:
        return bool(self._summaries)

    @property
    def is_part_full(self) -> bool:
        return sum(map(len, self._entries)) >= _PART_ENTRIES

    @property
    def unsaved_summary_bytes(self) -> int:
        return sum(len(summary.record) for summary in self._summaries)

    def add_records(self, file: str, start: int, end: int, records: Entries) -> None:
        """Add all records between two offsets of an event file. The ranges must come in order."""
        self._covered.setdefault(file, [start, end])[1] = end
        self._add(file, records)
        self.unsaved_bytes += end - start

    def add_summaries(self, summaries: Sequence[EncodedSummary]) -> None:
        if summaries and self.unsaved_summary_bytes > _HELD_SUMMARY_BYTES:
            self._summaries = []  # Steps cannot be written either.
        self._summaries += summaries

    def save(self) -> None:
        """Write the summaries and the current part. Little is kept after a failure, since readers
        find it all in the event files.
        """
        summaries, self._summaries = self._summaries, []
        self.unsaved_bytes = 0
        try:
            self._folder.create(with_parents=False)
            if summaries:
                self._save_summaries(summaries)
            listed = join_entries(self._entries)
            self._entries = [listed]
            files = list(self._files)
            part = IndexPart(
                self._attempt, files, self._covered, self.damage, self.former_sizes, listed
            )
            self._folder.write(f"{self._stem}.{self._part_number}{SUFFIX}", part.pack())
            self.has_saved = True
        finally:
            if self.is_part_full:
                self._part_number += 1
                self._files, self._covered, self._entries = {}, {}, []

    def _add(self, file: str, records: Entries) -> None:
        records = records.copy()
        records["file"] = self._files.setdefault(file, len(self._files))
        self._entries.append(records)

    def _save_summaries(self, summaries: Sequence[EncodedSummary]) -> None:
        name, self._summary_file = self._summary_file, None  # After a failure, a new one is begun.
        data = b"".join(summary.record for summary in summaries)
        if name is None or self._folder.is_remote or not self._folder.has(name):
            name = f"{self._stem}.{self._summary_files}.summaries"
            self._summary_files += 1
            self._summary_offset = 0
            self._folder.write(name, data)
        else:
            self._folder.append(name, data)
        self._summary_file = name

        listed = []
        for summary in summaries:
            place = (0, self._summary_offset, len(summary.record))
            content = (summary.last_step, summary.first_step, summary.level, summary.stat)
            listed.append((stored.SUMMARY, stored.VERSION, *place, *content))
            self._summary_offset += len(summary.record)
        self._add(f"{names.INDEX_FOLDER}/{name}", entries_of(listed))
