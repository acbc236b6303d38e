"""Read an attempt's tables, by the ids of its rows."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from shardscope.core.rows import Row
from shardscope.core.table import Floats, Ints, Mask, MemberValues, Table
from shardscope.storage import format as stored
from shardscope.storage import format1
from shardscope.storage.attempts import StoredAttempt
from shardscope.storage.catalog import Catalog, Place
from shardscope.storage.index import Entries
from shardscope.storage.row_lists import RowList
from shardscope_hooks import fields as f
from shardscope_hooks.fields import Field, FieldSet


class Selection:
    """Stored fields as ``[step, row]``. Absent rows are 0."""

    def __init__(self, steps: int, rows: int) -> None:
        self._shape = (steps, rows)
        self._columns: dict[int, Floats] = {}
        self.is_readable: Mask = np.ones(steps, bool)
        """The flag is False for a step whose table has turned out damaged. It has no values."""
        self.unclipped_norms: Floats = np.full(steps, np.nan)
        """The total gradient norm before clipping, at the steps that have one, and else NaN."""

    def __getitem__(self, field: Field) -> Floats:
        if field.stored is None:
            raise stored.RunError(f"the accumulator {field.name!r} is not stored with a run")
        if field.stored in self._columns:
            return self._columns[field.stored]
        return np.broadcast_to(0.0, self._shape)

    def of_rows(self, rows: slice | Ints) -> Selection:
        """Some of its rows."""
        view = copy.copy(self)
        view._shape = (self._shape[0], len(np.arange(self._shape[1])[rows]))
        view._columns = {number: column[:, rows] for number, column in self._columns.items()}
        return view

    def table_at(self, step: int, fields: FieldSet, is_weight_grad: Mask) -> Table:
        """One step as the alert rules saw it, with the fields that are stored."""
        table = Table.blank(fields, self._shape[1])
        has_value = self[f.COUNT][step] > 0
        for field in fields.fields:
            if field.stored in self._columns or field in (f.MAX, f.NEGMIN):
                values = stored.from_column(field, self[field][step])
                table[field] = np.where(has_value | field.is_bookkeeping, values, table[field])

        # Of the gradients before clipping, only the total is stored.
        squares, total = table[f.SQUARES][is_weight_grad], self.unclipped_norms[step]
        if total > 0 and squares.any():
            table[f.UNCLIPPED][is_weight_grad] = squares * (total**2 / squares.sum())
        return table

    def fill(self, step: int, count: int, columns: Sequence[stored.Column], places: Ints) -> None:
        """Fill one step from a table of ``count`` rows. ``places`` has each row's place, or -1."""
        is_held = (places >= 0) & (places < count)
        held = slice(None) if is_held.all() else is_held
        places = places[held]
        for number, column in enumerate(columns):
            if column is not None:
                if number not in self._columns:
                    self._columns[number] = np.zeros(self._shape)
                self._columns[number][step, held] = column.take(places)


class TableReader:
    """Reads one attempt's tables. It outlives a refresh, and then reads only the new row lists."""

    def __init__(self, catalog: Catalog, known_rows: dict[Row, Row]) -> None:
        self._catalog = catalog
        self.rows = RowList(known_rows)
        self._lists: dict[Place, Ints | None] = {}
        """The ids of each stored row list, or None for a damaged one."""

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
        unpack = functools.partial(stored.unpack_columns, width=_width_of(tables))
        order = None
        if (tables["version"] == format1.VERSION).any():
            order = format1.TableOrder(self._catalog, self._lists, ids, len(self.rows.by_id))
        listed = tables[["version", "file", "offset"]].tolist()
        parsed = self._catalog.fetch(tables, unpack)
        for step, (version, file, offset), table in zip(
            steps.tolist(), listed, parsed, strict=True
        ):
            if table is None:
                into.is_readable[step] = False
                continue
            count, columns, ending = table
            into.unclipped_norms[step] = stored.unclipped_norm_in(ending)
            places: Ints | None = ids
            if order is not None and version == format1.VERSION:
                places = order.places_in((file, offset), count)
            if places is None:
                into.is_readable[step] = False
            else:
                into.fill(step, count, columns, places)

    def read_members(self, tables: Entries) -> Iterator[MemberValues]:
        """Yield each table's heads and experts, by row id. A damaged table has none."""
        width = _width_of(tables)

        def unpack(body: memoryview) -> MemberValues:
            return stored.members_in(stored.unpack_columns(body, width)[2])

        for by_id in self._catalog.fetch(tables, unpack):
            yield by_id or {}

    def _take_list(self, step: int, place: Place, body: bytes | None) -> Ints | None:
        if body is None:
            return None
        try:
            return self.rows.take(step, body)
        except stored.PARSE_ERRORS as error:
            self._catalog.damage.skip_record(self._catalog.name_of(place[0]), place[1], error)
            return None


def _width_of(tables: Entries) -> int:
    """The number of columns of one attempt's tables, which one release has written."""
    return stored.column_count(int(tables["version"].max(initial=0)))
