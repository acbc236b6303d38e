"""The stored format, as ``docs/format.md`` describes it. What is released stays readable."""

from __future__ import annotations

import dataclasses
import json
import struct
import zlib
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from shardscope.core.grid import RankGrid, Row
from shardscope.core.report import Alert
from shardscope.core.table import MISSED, REFERENCE, Floats, has_moments
from shardscope_hooks import columns as c

VERSION: Final = 1
TAG_PREFIX: Final = "shardscope/"
MAGIC: Final = b"SSCP"
ROWS, TABLE, ALERTS = 1, 2, 3
TAGS: Final = {
    ROWS: TAG_PREFIX + "rows",
    TABLE: TAG_PREFIX + "table",
    ALERTS: TAG_PREFIX + "alerts",
}

HEADER: Final = struct.Struct("<4sHHqI")
"""Magic, version, type of record, step, and the length of the body."""

COLUMNS: Final = (
    *(c.COUNT, c.SUM, c.SQUARES, c.NANS, c.POSINFS, c.NEGINFS, c.ZEROS, c.MAX, c.NEGMIN),
    *(MISSED, REFERENCE, c.PIVOT, -4, -3, -2, -1),
)
"""The stored columns, in their stored order, by their numbers in memory."""
TABLE_HEADER: Final = struct.Struct(f"<I{len(COLUMNS)}s")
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
    rows = [Row(**_known(Row._fields, record)) for record in records]
    layout = RankGrid(
        **_known([field.name for field in dataclasses.fields(RankGrid)], content["layout"])
    )
    return rows, layout, content["moments"]


def table_payload(step: int, rows: Floats) -> bytes:
    """Each column in the narrowest encoding that loses nothing."""
    codes, data = bytearray(), []
    for number in COLUMNS:
        code = 0
        if (number >= 0 or has_moments(rows)) and (column := rows[:, number]).any():
            with np.errstate(invalid="ignore", over="ignore"):
                code = next((n for n in (1, 2) if (column.astype(ENCODINGS[n]) == column).all()), 3)
            data.append(column.astype(ENCODINGS[code]).tobytes())
        codes.append(code)
    return _payload(TABLE, step, b"".join([TABLE_HEADER.pack(len(rows), bytes(codes)), *data]))


def alerts_payload(step: int, alerts: Sequence[Alert]) -> bytes:
    return _payload(ALERTS, step, json.dumps([alert.as_dict() for alert in alerts]).encode())


def parse_alerts(body: bytes) -> list[Alert]:
    fields = [field.name for field in dataclasses.fields(Alert)]
    return [Alert(**_known(fields, record)) for record in json.loads(body)]


def _payload(kind: int, step: int, body: bytes) -> bytes:
    return HEADER.pack(MAGIC, VERSION, kind, step, len(body)) + body


def _known(fields: Sequence[str], record: dict[str, Any]) -> dict[str, Any]:
    """Later releases may add keys without a new version."""
    return {key: _frozen(value) for key, value in record.items() if key in fields}


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
