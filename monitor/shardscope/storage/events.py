"""The records of TensorBoard's event files: their framing, and the events within them.

Events are encoded here because the stock writer builds a message for each scalar and checksums it
in pure Python, holding the GIL throughout. Here a step's scalars are poked into a template that is
built once.
"""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Sequence
from typing import Final, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from tensorboard.compat.proto import event_pb2, summary_pb2, tensor_pb2, types_pb2

from shardscope.core import statistics
from shardscope.core.table import Floats, Mask, Table
from shardscope.storage import format as stored
from shardscope_hooks import columns as c
from shardscope_hooks import fields as f

HEAD = struct.Struct("<QI")
"""A record starts with the length of its data and that length's checksum."""
TAIL = struct.Struct("<I")
"""A record ends with the checksum of its data."""
FRAME: Final = HEAD.size + TAIL.size
LEAD: Final = 128
"""The first bytes of an event, which hold its tag and, if it is ours, its payload's header."""


def masked_crc(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return int((((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


# Reading.


def length_in(head: bytes) -> int | None:
    """The length of a record's data, or None if its head is damaged."""
    if len(head) < HEAD.size:
        return None
    length, checksum = HEAD.unpack_from(head)
    return int(length) if checksum == masked_crc(head[:8]) else None


def data_of(record: bytes) -> bytes:
    """The data within a record's frame. Raises ``ValueError`` if its checksum is wrong."""
    data = record[HEAD.size : -TAIL.size]
    if len(record) < FRAME or record[-TAIL.size :] != TAIL.pack(masked_crc(data)):
        raise ValueError("its checksum is wrong")
    return data


def payload_of(data: bytes) -> bytes:
    """The payload of one of our events. Raises one of ``PARSE_ERRORS`` for any other data."""
    try:
        [value] = event_pb2.Event.FromString(data).summary.value
    except DecodeError as error:
        raise ValueError("it is not an event") from error
    payload: bytes = value.tensor.tensor_content
    return payload


class Peek(NamedTuple):
    """What the first ``LEAD`` bytes of one of our events say."""

    header: stored.Header
    body_start: int
    step: int
    tag: bytes

    def is_consistent(self) -> bool:
        """Say whether the event's tag and step agree with the payload's header."""
        expected_tag = stored.TAGS.get(self.header.type, "").encode()
        return (self.tag, self.step) == (expected_tag, self.header.step % 2**64)


def peek(data: bytes) -> Peek | None:
    """Find the payload from the first bytes of an event. Returns None if the event is not ours.

    Those bytes are read by hand, since protobuf cannot parse a message that is cut short, and
    finding the records of a large run must not take reading all of it.
    """
    lead, offset, step = data[:LEAD], 0, 0
    if lead.startswith(b"\x09"):  # Event.wall_time
        offset = 9
    if lead.startswith(b"\x10", offset):  # Event.step
        step, offset = _read_varint(lead, offset + 1)
    for key in (b"\x2a", b"\x0a", b"\x0a"):  # Event.summary, Summary.value and Value.tag
        if not lead.startswith(key, offset):
            return None
        length, offset = _read_varint(lead, offset + 1)
    tag = lead[offset : offset + length]
    start = lead.find(stored.MAGIC, offset + length)
    has_header = 0 <= start <= len(lead) - stored.HEADER.size
    if not (has_header and tag.startswith(stored.TAG_PREFIX.encode())):
        return None
    return Peek(stored.header_of(lead, start), start + stored.HEADER.size, step, tag)


def _read_varint(data: bytes, offset: int) -> tuple[int, int]:
    """Read protobuf's unsigned integer of seven bits a byte. Also return where it ends."""
    value = shift = 0
    for byte in data[offset : offset + 10]:
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            break
    return value, offset + shift // 7


def peek_wall_time(record: bytes) -> float:
    """An event's time, from the first bytes of its record. 0 if they hold none."""
    event = record[HEAD.size :]
    if len(event) < 9 or event[0] != 0x09:  # The key of Event.wall_time, a double.
        return 0.0
    [seconds] = struct.unpack_from("<d", event, 1)
    return seconds if 0 < seconds < 2**35 else 0.0


# Writing.


def record(data: bytes) -> bytes:
    head = HEAD.pack(len(data), masked_crc(struct.pack("<Q", len(data))))
    return b"".join([head, data, TAIL.pack(masked_crc(data))])


def file_start(wall_time: float) -> bytes:
    event = event_pb2.Event(wall_time=wall_time, file_version="brain.Event:2")
    return record(event.SerializeToString())


def restart(wall_time: float, step: int) -> bytes:
    """The records that make TensorBoard's Python loader forget this step and all later ones."""
    log = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
    event = event_pb2.Event(wall_time=wall_time, step=step, session_log=log)
    return 2 * record(event.SerializeToString())  # It takes the first for the run's own start.


def summary(wall_time: float, step: int, values: bytes) -> bytes:
    """The record of an event whose summary has these encoded values."""
    start = event_pb2.Event(wall_time=wall_time, step=step).SerializeToString()
    return record(start + _field(5, values))


class ScalarTemplate:
    """The encoded values of a fixed list of tags, with holes for the numbers."""

    def __init__(self, tags: Sequence[str]) -> None:
        # Value.tag is field 1, and Value.simple_value, a 32-bit float, is field 2.
        values = [_field(1, _field(1, _utf8(tag)) + b"\x15\0\0\0\0") for tag in tags]
        self._lengths = np.array([len(value) for value in values], np.int32)
        self._bytes = np.frombuffer(bytearray(b"".join(values)), np.uint8)
        self._holes = np.cumsum(self._lengths) - 4
        # A float at every byte offset, so that one assignment fills all the holes.
        count = max(len(self._bytes) - 3, 0)
        self._floats = np.ndarray((count,), "<f4", self._bytes, strides=(1,))

    def fill(self, values: Floats, present: Mask) -> bytes:
        with np.errstate(over="ignore"):
            self._floats[self._holes] = values
        kept = self._bytes if present.all() else self._bytes[np.repeat(present, self._lengths)]
        return kept.tobytes()


def histogram(tag: str, bins: Floats, row: Table) -> bytes:
    counts, edges = bins[: c.BIN_COUNT], statistics.bin_edges()
    used = np.flatnonzero(counts)
    if not len(used):
        return b""
    span = slice(used[0], used[-1] + 1)
    limits = edges[span].copy()
    limits[-1] = row[f.MAX]
    proto = summary_pb2.HistogramProto(
        min=-float(row[f.NEGMIN]),
        max=float(row[f.MAX]),
        num=counts.sum(),
        sum=float(row[f.SUM]),
        sum_squares=float(row[f.SQUARES]),
        bucket_limit=limits,
        bucket=counts[span],
    )
    return _value(summary_pb2.Summary.Value(tag=_utf8(tag), histo=proto))


def text(tag: str, lines: Iterable[str]) -> bytes:
    """A value for the Text tab. That tab renders Markdown, so all markup is escaped."""
    escaped = (re.sub(r"[^\w ,;:=']|_", lambda m: f"&#{ord(m[0])};", line) for line in lines)
    markdown = "\n\n".join(escaped).replace("&#10;", "<br>")
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_STRING, string_val=[_utf8(markdown)])
    return _tensor_value(tag, "text", tensor)


def blob(tag: str, payload: bytes) -> bytes:
    """A value with no data class, which TensorBoard's loaders pass over instead of keeping."""
    tensor = tensor_pb2.TensorProto(dtype=types_pb2.DT_UINT8, tensor_content=payload)
    tensor.tensor_shape.dim.add(size=len(payload))
    return _tensor_value(tag, "shardscope", tensor)


def _tensor_value(tag: str, plugin: str, tensor: tensor_pb2.TensorProto) -> bytes:
    value = summary_pb2.Summary.Value(tag=tag, tensor=tensor)
    value.metadata.plugin_data.plugin_name = plugin
    return _value(value)


def _value(value: summary_pb2.Summary.Value) -> bytes:
    return _field(1, value.SerializeToString())


def _utf8(string: str) -> bytes:
    return string.encode(errors="backslashreplace")


def _field(number: int, data: bytes) -> bytes:
    """A length-delimited protobuf field."""
    length, encoded = len(data), bytearray([number << 3 | 2])
    while length > 0x7F:
        encoded.append(length & 0x7F | 0x80)
        length >>= 7
    encoded.append(length)
    return bytes(encoded) + data
