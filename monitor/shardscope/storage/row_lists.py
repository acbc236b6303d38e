"""An attempt's list of rows, which is stored as the changes to it.

A row keeps its id for good, and tables are in order of id. The order of execution is stored as each
row's predecessor, so that a new row changes only itself and the one after it.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.report import Tags
from shardscope.core.rows import Row, changed_places
from shardscope.core.table import Ints, grown
from shardscope.storage import format as stored
from shardscope.storage import format1, limits

_NEVER = np.iinfo(np.int64).max
_ROWS_PER_RECORD = 50_000
_FIELDS = (*Row._fields, "id", "after", "since")


class RowListEncoder:
    def __init__(self, layout: RankGrid, moments: bool) -> None:
        self._context = {"layout": dataclasses.asdict(layout), "moments": moments}
        self._rows: tuple[Row, ...] = ()
        self._after: Ints = np.zeros(0, np.int64)
        self._since: Ints = np.zeros(0, np.int64)

    def changes(self, step: int, tags: Tags) -> list[bytes]:
        """Take in a step's rows. Returns the payloads that say what is new about them."""
        is_first = not self._rows
        rows = tags.by_id[: limits.MAX_ROWS]
        order = tags.ids[tags.ids < len(rows)]
        after = np.full(len(rows), stored.UNLISTED_ROW)
        after[order] = np.concatenate([[stored.FIRST_ROW], order])[:-1]
        is_changed = np.ones(len(rows), bool)
        is_changed[: len(self._after)] = after[: len(self._after)] != self._after
        is_changed[changed_places(self._rows, rows)] = True
        self._rows, self._after = rows, after
        self._since = grown(self._since, len(rows), step)
        if is_first:
            return self.complete(step)
        return self._payloads(step, np.flatnonzero(is_changed), {})

    def complete(self, step: int) -> list[bytes]:
        """The payloads of the whole list, which need no earlier ones."""
        payloads = self._payloads(step, np.arange(len(self._rows)), self._context)
        return payloads or [_payload(step, [], self._context)]

    def _payloads(self, step: int, ids: Ints, context: dict[str, Any]) -> list[bytes]:
        payloads = []
        for start in range(0, len(ids), _ROWS_PER_RECORD):
            batch = ids[start : start + _ROWS_PER_RECORD]
            places = np.stack([batch, self._after[batch], self._since[batch]], axis=1).tolist()
            rows = [(*self._rows[place[0]], *place) for place in places]
            payloads.append(_payload(step, rows, context))
        return payloads


def _payload(step: int, rows: list[tuple[Any, ...]], context: dict[str, Any]) -> bytes:
    body = stored.pack_json({**context, "fields": _FIELDS, "rows": rows})
    return stored.payload(stored.ROWS, step, body)


class RowList:
    """An attempt's rows, built up from its row lists in order of step."""

    def __init__(self, known_rows: dict[Row, Row]) -> None:
        """Dozens of attempts have the same rows, and share them through ``known_rows``."""
        self.by_id: list[Row | None] = []
        """The rows by id, with gaps if records were lost."""
        self.layout: RankGrid | None = None
        self.has_moments = False
        self._known_rows = known_rows
        self._after: Ints = np.zeros(0, np.int64)
        self._since: Ints = np.zeros(0, np.int64)
        self._numbering = format1.RowNumbering()
        self._records: dict[bytes, tuple[int, Ints]] = {}
        """A number for each distinct record and the ids of its rows, by its digest."""
        self._set_by: Ints = np.zeros(0, np.int64)
        """The number of the record that has last set each row."""

    def take(self, step: int, body: bytes) -> Ints:
        """Apply one record of the list, and return the ids of its rows.

        Records are written again and again, and parsing them is most of the time to open a run. So
        one that would change nothing is not parsed.
        """
        digest = hashlib.blake2b(body).digest()
        number, ids = self._records.get(digest, (len(self._records), None))
        if ids is None or (self._set_by[ids] != number).any():
            ids = self._apply(step, body)
            self._set_by = grown(self._set_by, len(self.by_id), -1)
            self._set_by[ids] = number
            self._records[digest] = number, ids
        return ids

    def _apply(self, step: int, body: bytes) -> Ints:
        content = stored.unpack_json(body)
        limits.require_at_most(len(content["rows"]), limits.MAX_ROWS, "rows")
        columns: dict[str, tuple[Any, ...]] = dict.fromkeys(content["fields"], ())
        if content["rows"]:
            columns = dict(zip(content["fields"], zip(*content["rows"], strict=True), strict=True))
        rows = _checked_rows(columns, len(content["rows"]))
        layout = stored.parse_layout(content["layout"]) if "layout" in content else self.layout

        ids: Ints
        if "id" in columns:
            stored.require_all([*columns["id"], *columns["after"], *columns["since"]], int)
            ids, after, since = np.array([columns[key] for key in _FIELDS[-3:]], np.int64)
        else:
            ids, after, since = self._numbering.number(rows, step)
            self._after[:] = stored.UNLISTED_ROW  # Such a list replaces all earlier ones.
            self._set_by[:] = -1
        if (ids < 0).any():
            raise ValueError("it has a negative id")
        count = int(ids.max(initial=-1)) + 1
        limits.require_at_most(count, limits.MAX_ROWS, "rows")

        self.layout = layout
        self.has_moments = bool(content.get("moments", self.has_moments))
        self.by_id += [None] * (count - len(self.by_id))
        for number, row in zip(ids.tolist(), rows, strict=True):
            self.by_id[number] = self._known_rows.setdefault(row, row)
        self._after = grown(self._after, count, stored.UNLISTED_ROW)
        self._since = grown(self._since, count, _NEVER)
        self._after[ids], self._since[ids] = after, since
        return ids

    def in_order(self, last_step: int) -> dict[int, Row]:
        """The rows that existed by a step, keyed by id: in order of execution, then any others."""
        ids = np.flatnonzero(self._since != _NEVER)
        successor = dict(zip(self._after[ids].tolist(), ids.tolist(), strict=True))
        order = []
        number = successor.pop(stored.FIRST_ROW, None)
        while number is not None:
            order.append(number)
            number = successor.pop(number, None)
        listed = np.array([*order, *ids.tolist()], np.int64)
        listed = listed[self._since[listed] <= last_step]
        return {number: row for number in listed.tolist() if (row := self.by_id[number])}


def _checked_rows(columns: dict[str, tuple[Any, ...]], count: int) -> list[Row]:
    items = []
    for name in Row._fields:
        column = columns[name] if name in columns else [Row._field_defaults[name]] * count
        if name == "pipeline_ranks":
            shared: dict[tuple[int, ...], tuple[int, ...]] = {}
            column = [shared.setdefault(ranks, ranks) for ranks in map(tuple, column)]
            for ranks in shared:
                stored.require_all(ranks, int)
        else:
            stored.require_all(column, str)
            texts: dict[str, str] = {}  # Thousands of rows have the same.
            column = list(map(texts.setdefault, column, column))
        items.append(column)
    return list(map(Row._make, zip(*items, strict=True)))
