"""The stored format, as ``docs/format.md`` describes it. What is released stays readable."""

from __future__ import annotations

import dataclasses
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.records import from_record
from shardscope.core.report import Alert
from shardscope.core.rows import Row
from shardscope.core.table import Floats, Table
from shardscope.core.unfinished import RankNote

VERSION: Final = 1
TAG_PREFIX: Final = "shardscope/"
MAGIC: Final = b"SSCP"
ROWS, TABLE, ALERTS, NOTES = 1, 2, 3, 4
TAGS: Final = {
    ROWS: TAG_PREFIX + "rows",
    TABLE: TAG_PREFIX + "table",
    ALERTS: TAG_PREFIX + "alerts",
    NOTES: TAG_PREFIX + "notes",
}

HEADER: Final = struct.Struct("<4sHHqI")
"""Magic, version, type of record, step, and the length of the body."""

COLUMN_COUNT: Final = 16
"""Each field declares which of these columns it is stored in."""
TABLE_HEADER: Final = struct.Struct(f"<I{COLUMN_COUNT}s")
"""The number of rows, and each column's encoding."""
ENCODINGS: Final[dict[int, np.dtype[Any]]] = {
    1: np.dtype("<u4"),
    2: np.dtype("<f4"),
    3: np.dtype("<f8"),
}
"""Encoding 0 stores nothing: the column is all zeros."""


def rows_payload(step: int, rows: Sequence[Row], layout: RankGrid, moments: bool) -> bytes:
    content = {
        "layout": dataclasses.asdict(layout),
        "moments": moments,
        "fields": Row._fields,
        "rows": rows,
    }
    return _payload(ROWS, step, zlib.compress(json.dumps(content).encode()))


def parse_rows(body: bytes) -> tuple[list[Row], RankGrid, bool]:
    content = json.loads(zlib.decompress(body))
    records = (dict(zip(content["fields"], row, strict=True)) for row in content["rows"])
    rows = [from_record(Row, record) for record in records]
    return rows, from_record(RankGrid, content["layout"]), content["moments"]


def table_payload(step: int, table: Table) -> bytes:
    by_column = {field.stored: table[field] for field in table.fields.fields}
    codes, data = bytearray(COLUMN_COUNT), []
    for number in range(COLUMN_COUNT):
        column = by_column.get(number)
        if column is not None and column.any():
            codes[number] = _narrowest_encoding(column)
            data.append(column.astype(ENCODINGS[codes[number]]).tobytes())
    return _payload(TABLE, step, b"".join([TABLE_HEADER.pack(len(table), bytes(codes)), *data]))


def _narrowest_encoding(column: Floats) -> int:
    """The first that loses nothing."""
    with np.errstate(invalid="ignore", over="ignore"):
        for code in (1, 2):
            if (column.astype(ENCODINGS[code]) == column).all():
                return code
    return 3


def alerts_payload(step: int, alerts: Sequence[Alert]) -> bytes:
    return _payload(ALERTS, step, json.dumps([alert.as_dict() for alert in alerts]).encode())


def parse_alerts(body: bytes) -> list[Alert]:
    return [from_record(Alert, record) for record in json.loads(body)]


class Notes(NamedTuple):
    """What some ranks have said of an unfinished step."""

    watch_id: str
    layout: RankGrid
    notes: list[RankNote]


def notes_payload(step: int, record: Notes) -> bytes:
    content = {
        "watch": record.watch_id,
        "layout": dataclasses.asdict(record.layout),
        "notes": [dataclasses.asdict(note) for note in record.notes],
    }
    return _payload(NOTES, step, zlib.compress(json.dumps(content).encode()))


def parse_notes(body: bytes) -> Notes:
    content = json.loads(zlib.decompress(body))
    notes = [RankNote.from_dict(note) for note in content["notes"]]
    return Notes(content["watch"], from_record(RankGrid, content["layout"]), notes)


def _payload(kind: int, step: int, body: bytes) -> bytes:
    return HEADER.pack(MAGIC, VERSION, kind, step, len(body)) + body
