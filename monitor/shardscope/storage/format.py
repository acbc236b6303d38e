"""The stored format, as in ``docs/internals/format.md``. What is released stays readable.

Whatever a parser here finds wrong is among ``PARSE_ERRORS``.
"""

from __future__ import annotations

import dataclasses
import json
import math
import struct
import zlib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.core.grid import RankGrid
from shardscope.core.records import from_record
from shardscope.core.report import Alert, RankValues
from shardscope.core.settings import Settings
from shardscope.core.table import Floats, MemberValues
from shardscope.postmortem.verdict import RankNote, conclude
from shardscope.storage import limits
from shardscope_hooks.fields import Field

VERSION: Final = 3
TAG_PREFIX: Final = "shardscope/"
MAGIC: Final = b"SSCP"
ROWS, TABLE, ALERTS, NOTES, ATTEMPT, INDEX, SUMMARY, WARNINGS, RANKS, GAPS = range(1, 11)
SETTINGS, TRAINER_LOGS = range(11, 13)
TAGS: Final = {
    ROWS: TAG_PREFIX + "rows",
    TABLE: TAG_PREFIX + "table",
    ALERTS: TAG_PREFIX + "alerts",
    NOTES: TAG_PREFIX + "notes",
    ATTEMPT: TAG_PREFIX + "attempt",
    WARNINGS: TAG_PREFIX + "warnings",
    RANKS: TAG_PREFIX + "ranks",
    GAPS: TAG_PREFIX + "gaps",
    SETTINGS: TAG_PREFIX + "settings",
    TRAINER_LOGS: TAG_PREFIX + "trainer",
}
"""The tag of each type of record that goes into event files."""

HEADER: Final = struct.Struct("<4sHHqI")
"""Magic, version, type of record, step, and the length of the body."""

FIRST_ROW, UNLISTED_ROW = -1, -2
"""The ``after`` of the first row in a row list, and that of a row that is no longer logged."""

_COLUMN_COUNT: Final = 23
"""Each field declares which of these columns it is stored in."""
_UINT32, _FLOAT32, _FLOAT64, _UINT8, _UINT16 = range(1, 6)
ENCODINGS: Final[dict[int, np.dtype[Any]]] = {
    _UINT32: np.dtype("<u4"),
    _FLOAT32: np.dtype("<f4"),
    _FLOAT64: np.dtype("<f8"),
    _UINT8: np.dtype("<u1"),
    _UINT16: np.dtype("<u2"),
}
"""Encoding 0 stores nothing: the column is all zeros."""
_COUNT = struct.Struct("<I")
_NORM = struct.Struct("<d")

PARSE_ERRORS: Final = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    OverflowError,
    RecursionError,
    struct.error,
    zlib.error,
)
Column = npt.NDArray[Any] | None
"""A stored column, or None for one that is all zeros."""


class RunError(ValueError):
    """A folder holds no run that can be read. The message is one line."""


def payload(record_type: int, step: int, body: bytes) -> bytes:
    return HEADER.pack(MAGIC, VERSION, record_type, step, len(body)) + body


class Header(NamedTuple):
    version: int
    type: int
    step: int
    length: int


def header_of(data: bytes, start: int = 0) -> Header:
    """The header of the payload that begins at ``start``."""
    magic, version, record_type, step, length = HEADER.unpack_from(data, start)
    if magic != MAGIC:
        raise ValueError("it has no payload of shardscope")
    return Header(version, record_type, step, length)


def split_payload(payload: bytes) -> tuple[Header, memoryview]:
    """A payload's header, and a view of its body."""
    header = header_of(payload)
    return header, memoryview(payload)[HEADER.size : HEADER.size + header.length]


def pack_json(content: object) -> bytes:
    return zlib.compress(json.dumps(content, separators=(",", ":")).encode())


def unpack_json(body: bytes | memoryview) -> Any:
    return limits.parsed_json(limits.decompressed(bytes(body)))


def require_all(values: Iterable[object], *types: type) -> None:
    if not set(map(type, values)) <= set(types):
        raise TypeError(f"it has something else in place of a {types[0].__name__}")


# Tables.


def column_count(version: int) -> int:
    return 16 if version < 3 else _COLUMN_COUNT


def pack_columns(count: int, columns: Sequence[Column]) -> bytes:
    """Pack the number of rows, each column's encoding, and then the columns one by one."""
    codes, data = bytearray(), []
    for column in columns:
        code, packed = _narrowest(column)
        codes.append(code)
        data.append(packed)
    return b"".join([_COUNT.pack(count), codes, *data])


def unpack_columns(body: memoryview, width: int) -> tuple[int, list[Column], memoryview]:
    """Unpack the number of rows, views of ``width`` columns, and the bytes that follow them."""
    [count] = _COUNT.unpack_from(body)
    limits.require_at_most(count, limits.MAX_ROWS, "rows")
    offset = _COUNT.size + width
    columns: list[Column] = []
    for code in struct.unpack_from(f"{width}B", body, _COUNT.size):
        column = np.frombuffer(body, ENCODINGS[code], count, offset) if code else None
        offset += 0 if column is None else column.nbytes
        columns.append(column)
    return count, columns, body[offset:]


def table_payload(
    step: int,
    count: int,
    by_field: Mapping[Field, Floats],
    unclipped_norm: float,
    by_member: MemberValues,
) -> bytes:
    """Encode a step's table. ``by_member`` is keyed by row id, and ``unclipped_norm`` is NaN if
    the gradients were not clipped.
    """
    by_number = {field.stored: column for field, column in by_field.items()}
    columns = [by_number.get(number) for number in range(_COLUMN_COUNT)]
    ending = b""
    if by_member or not math.isnan(unclipped_norm):
        ending = _NORM.pack(unclipped_norm)
    if by_member:
        ending += _pack_members(by_member)
    return payload(TABLE, step, pack_columns(count, columns) + ending)


def to_column(field: Field, values: Floats) -> Floats:
    """A field as it is stored. Times and places are 0 where there is none, which takes no space."""
    if field.first_time_of is not None:
        return np.where(values > -np.inf, 1 - values, 0)
    return np.maximum(values, 0) if field.is_bookkeeping else values


def from_column(field: Field, column: Floats) -> Floats:
    return column if field.first_time_of is None else np.where(column > 0, 1 - column, -np.inf)


def unclipped_norm_in(ending: memoryview) -> float:
    """The gradient norm that follows a table's columns, or NaN if there was no clipping."""
    return float(_NORM.unpack_from(ending)[0]) if len(ending) >= _NORM.size else float("nan")


def _pack_members(by_member: MemberValues) -> bytes:
    ids, sizes = np.array(list(by_member)), np.array([len(row) for row in by_member.values()])
    values = np.concatenate(list(by_member.values()))
    return pack_columns(len(ids), [ids, sizes]) + pack_columns(len(values), [values])


def members_in(ending: memoryview) -> MemberValues:
    """The values of heads and experts that follow a table's columns, by row id."""
    if len(ending) <= _NORM.size:
        return {}
    rows, (ids, sizes), rest = unpack_columns(ending[_NORM.size :], width=2)
    count, (values,), _ = unpack_columns(rest, width=1)
    if sizes is None or sizes.min() < 1 or sizes.sum() != count:
        raise ValueError("its heads and experts are not those of its rows")
    ids = np.zeros(rows) if ids is None else ids
    values = np.zeros(count) if values is None else values.astype(np.float64)
    by_row = np.split(values, np.cumsum(sizes.astype(np.int64))[:-1])
    return dict(zip(ids.astype(np.int64).tolist(), by_row, strict=True))


def _narrowest(column: Column) -> tuple[int, bytes]:
    """The smallest encoding that loses nothing, and the column in it."""
    if column is None or not column.any():
        return 0, b""
    highest = column.max()
    if highest < 1 << 8:
        integer_code = _UINT8
    elif highest < 1 << 16:
        integer_code = _UINT16
    else:
        integer_code = _UINT32
    with np.errstate(invalid="ignore", over="ignore"):
        for code in (integer_code, _FLOAT32):
            narrow = column.astype(ENCODINGS[code])
            if (narrow == column).all():
                return code, narrow.tobytes()
    return _FLOAT64, column.astype(ENCODINGS[_FLOAT64]).tobytes()


# Alerts and notes.


def alerts_payload(step: int, alerts: Sequence[Alert]) -> bytes:
    return payload(ALERTS, step, json.dumps([alert.as_dict() for alert in alerts]).encode())


def alert_lines(alerts: Iterable[Alert]) -> bytes:
    return "".join(json.dumps(alert.as_dict()) + "\n" for alert in alerts).encode()


def parse_alerts(body: memoryview) -> list[Alert]:
    alerts = []
    for record in limits.parsed_json(bytes(body)):
        for key in ("rule", "kind", "name", "message"):  # A user's rule may have given anything.
            record[key] = "" if record[key] is None else str(record[key])
        record["handled"] = bool(record.get("handled"))
        if type(record.get("microbatch")) is not int:
            record["microbatch"] = None
        alerts.append(from_record(Alert, record))
    return alerts


def ranks_payload(step: int, rows: Sequence[RankValues]) -> bytes:
    return payload(RANKS, step, pack_json([row._asdict() for row in rows]))


def parse_ranks(body: memoryview) -> list[RankValues]:
    rows = [from_record(RankValues, record) for record in unpack_json(body)]
    for row in rows:
        if len(row.ranks) != len(row.values):
            raise ValueError("it has not one value for each rank")
    return rows


class RunWarning(NamedTuple):
    step: int
    """The latest step that had been stored when the warning was logged."""
    text: str


def warnings_payload(step: int, texts: Sequence[str]) -> bytes:
    return payload(WARNINGS, step, json.dumps([(step, text) for text in texts]).encode())


def parse_warnings(body: memoryview) -> list[RunWarning]:
    warnings = [RunWarning(*item) for item in limits.parsed_json(bytes(body))]
    require_all([warning.step for warning in warnings], int)
    require_all([warning.text for warning in warnings], str)
    return warnings


def settings_payload(step: int, settings: Settings) -> bytes:
    return payload(SETTINGS, step, json.dumps(dataclasses.asdict(settings)).encode())


def parse_settings(body: memoryview) -> Settings:
    return from_record(Settings, limits.parsed_json(bytes(body)))


class Gap(NamedTuple):
    """Steps in a row that were to be stored, and were dropped."""

    first: int
    last: int
    steps: int
    """How many they are. Not every number in between need be one of them."""


def gaps_payload(step: int, gaps: Sequence[Gap]) -> bytes:
    return payload(GAPS, step, json.dumps(list(gaps)).encode())


def parse_gaps(body: memoryview) -> list[Gap]:
    gaps = [Gap(*item) for item in limits.parsed_json(bytes(body))]
    for gap in gaps:
        require_all(gap, int)
        if max(map(abs, gap)) >= 2**63:
            raise ValueError("its steps are out of range")
    return gaps


def parse_layout(content: Mapping[str, Any]) -> RankGrid:
    grid = from_record(RankGrid, content)
    is_whole = len(grid.grid) == grid.model_size and set(map(len, grid.grid)) == {grid.data_size}
    if not is_whole or min(grid.tp, grid.cp, grid.dp, grid.pp) < 1:
        raise ValueError("its layout is no grid")
    return grid


class Notes(NamedTuple):
    """Some ranks' notes on an unfinished step."""

    watch_id: str
    layout: RankGrid
    notes: list[RankNote]


def notes_payload(step: int, record: Notes) -> bytes:
    content = {
        "watch": record.watch_id,
        "layout": dataclasses.asdict(record.layout),
        "notes": [dataclasses.asdict(note) for note in record.notes],
    }
    return payload(NOTES, step, pack_json(content))


def parse_notes(body: memoryview) -> Notes:
    content = unpack_json(body)
    notes = [from_record(RankNote, note) for note in content["notes"]]
    layout = parse_layout(content["layout"])
    require_all([content["watch"]], str)
    if not notes:
        raise ValueError("no notes")
    conclude(notes, layout)  # Notes that give no verdict must fail here, as damage.
    return Notes(content["watch"], layout, notes)


# Attempts.


class AttemptRecord(NamedTuple):
    """The record that relates an attempt to the others. One begins each of its files."""

    id: str
    first_step: int
    ahead: int
    """How many steps the job may take beyond its latest record of any type."""
    has_ended: bool
    found: Mapping[str, int]
    """The bytes that the latest other attempts had stored when this one began. An attempt that has
    not grown since wrote before this one, whatever the hosts' clocks say.
    """
    has_failed: bool = False
    """Whether an exception has closed the monitor."""


def attempt_payload(step: int, record: AttemptRecord) -> bytes:
    return payload(ATTEMPT, step, json.dumps(record._asdict()).encode())


def parse_attempt(body: memoryview) -> AttemptRecord:
    record = from_record(AttemptRecord, limits.parsed_json(bytes(body)))
    if max(abs(record.first_step), abs(record.ahead)) >= 2**63:
        raise ValueError("its steps are out of range")
    return record
