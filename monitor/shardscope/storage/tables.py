"""Read an attempt's tables, by the ids of its rows."""

from __future__ import annotations

import bisect
import copy
import functools
import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from shardscope.core.rows import Row
from shardscope.core.table import ExpertCounts, Floats, Ints, Mask
from shardscope.storage import format as stored
from shardscope.storage.attempts import StoredAttempt
from shardscope.storage.catalog import Catalog
from shardscope.storage.entries import Entries
from shardscope.storage.row_lists import RowList
from shardscope_hooks.fields import Field

_Place = tuple[int, int]
"""A record's file and offset."""


class Selection:
    """Stored fields as ``[step, row]``. Absent rows are 0."""

    def __init__(self, steps: int, rows: int) -> None:
        self._shape = (steps, rows)
        self._columns: dict[int, Floats] = {}
        self.is_readable: Mask = np.ones(steps, bool)
        """False for a step whose table has turned out to be damaged. It has no values."""
        self.unclipped_norms: Floats = np.full(steps, np.nan)
        """Of all gradients, at the steps where they were clipped before they were measured."""

    def __getitem__(self, field: Field) -> Floats:
        if field.stored is None:
            raise stored.RunError(f"the accumulator {field.name!r} is not stored with a run")
        if field.stored in self._columns:
            return self._columns[field.stored]
        return np.broadcast_to(0.0, self._shape)

    def of_rows(self, rows: slice) -> Selection:
        """A view of some of its rows."""
        view = copy.copy(self)
        view._shape = (self._shape[0], len(range(self._shape[1])[rows]))
        view._columns = {number: column[:, rows] for number, column in self._columns.items()}
        return view

    def fill(self, step: int, count: int, columns: Sequence[stored.Column], places: Ints) -> None:
        """From a table of so many rows. ``places`` has each row's place in it, or -1."""
        is_held = (places >= 0) & (places < count)
        held = slice(None) if is_held.all() else is_held
        places = places[held]
        for number, column in enumerate(columns):
            if column is not None:
                if number not in self._columns:
                    self._columns[number] = np.zeros(self._shape)
                self._columns[number][step, held] = column.take(places)


class TableReader:
    """It outlives a refresh, and then reads only the lists of rows that are new."""

    def __init__(self, catalog: Catalog, known_rows: dict[Row, Row]) -> None:
        self._catalog = catalog
        self.rows = RowList(known_rows)
        self._digests: dict[bytes, Ints] = {}
        """The ids of each distinct list. Lists are stored twice."""
        self._latest: tuple[bytes, Ints] | None = None
        """The whole list is stored again at the end, and is often still the same."""
        self._lists: dict[_Place, Ints | None] = {}
        """By where each is. None if it is damaged."""

    def update(self, attempt: StoredAttempt) -> None:
        records = attempt.records_of_type(stored.ROWS)
        is_new = [place not in self._lists for place in records[["file", "offset"]].tolist()]
        records = records[np.array(is_new, bool)]
        records = records[np.argsort(records["step"], kind="stable")]
        steps = iter(records["step"].tolist())
        bodies = self._catalog.fetch(records, bytes)
        for place, body in zip(records[["file", "offset"]].tolist(), bodies, strict=True):
            self._lists[place] = self._take_list(next(steps), place, body)

    def read(self, tables: Entries, ids: Ints, into: Selection, steps: Ints) -> None:
        """Fill these steps of a selection. ``ids`` has -1 for a row that the attempt lacks."""
        unpack = functools.partial(stored.unpack_columns, width=stored.COLUMN_COUNT)
        lists = self._format_1_lists(tables)
        places_in: dict[int, Ints] = {}
        parsed = self._catalog.fetch(tables, unpack)
        for step, entry, own_ids, table in zip(steps.tolist(), tables, lists, parsed, strict=True):
            if table is None:
                into.is_readable[step] = False
                continue
            count, columns, ending = table
            into.unclipped_norms[step] = stored.unclipped_norm_in(ending)
            places = ids
            if entry["version"] == 1:
                if own_ids is None or len(own_ids) != count:
                    own_ids = self._only_list_of_length(count)
                if own_ids is None:
                    name, reason = self._catalog.name_of(entry["file"]), "its rows are not known"
                    self._catalog.damage.skip_record(name, entry["offset"], reason)
                    into.is_readable[step] = False
                    continue
                if id(own_ids) not in places_in:
                    places_in = {id(own_ids): self._places_of(ids, own_ids)}
                places = places_in[id(own_ids)]
            into.fill(step, count, columns, places)

    def read_loads(self, tables: Entries) -> Iterator[ExpertCounts]:
        """For each table, its experts' counts by the ids of their rows. A damaged one has none."""

        def unpack(body: memoryview) -> ExpertCounts:
            return stored.loads_in(stored.unpack_columns(body, stored.COLUMN_COUNT)[2])

        for loads in self._catalog.fetch(tables, unpack):
            yield loads or {}

    def _take_list(self, step: int, place: _Place, body: bytes | None) -> Ints | None:
        if body is None:
            return None
        if self._latest is not None and body == self._latest[0]:
            return self._latest[1]
        digest = hashlib.blake2b(step.to_bytes(8, "little", signed=True) + body).digest()
        if digest not in self._digests:
            try:
                self._digests[digest] = self.rows.take(step, memoryview(body))
            except stored.PARSE_ERRORS as error:
                self._catalog.damage.skip_record(self._catalog.name_of(place[0]), place[1], error)
                return None
            self._latest = body, self._digests[digest]
        return self._digests[digest]

    def _format_1_lists(self, tables: Entries) -> Iterator[Ints | None]:
        """In format 1, a table is in the order of the list that precedes it in its file."""
        known = sorted(self._lists) if (tables["version"] == 1).any() else []
        for place in tables[["file", "offset"]].tolist():
            before = bisect.bisect(known, place) - 1
            yield (
                self._lists[known[before]] if before >= 0 and known[before][0] == place[0] else None
            )

    def _only_list_of_length(self, count: int) -> Ints | None:
        """In place of a list that is lost, another copy of it."""
        fitting = [ids for ids in self._digests.values() if len(ids) == count]
        is_certain = bool(fitting) and all(np.array_equal(ids, fitting[0]) for ids in fitting)
        return fitting[0] if is_certain else None

    def _places_of(self, ids: Ints, listed: Ints) -> Ints:
        places = np.full(len(self.rows.by_id) + 1, -1)  # The last is for an id of -1.
        places[listed] = np.arange(len(listed))
        return places[ids]
