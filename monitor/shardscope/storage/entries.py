"""Entries, which say where a record is, and how a record is checked and opened."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable
from typing import Any, Final, NamedTuple

import google_crc32c
import numpy as np
import numpy.typing as npt

from shardscope.storage import events
from shardscope.storage import format as stored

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
FRAME: Final = events.HEAD.size + events.TAIL.size
LEAD: Final = 128
"""So many bytes of an event hold its tag, and the header of its payload if it is ours."""

_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"
_OWN_EVENT = re.compile(
    rb"(?:\x09.{8})?(?:\x10(?P<step>%b))?\x2a%b\x0a%b\x0a.(?P<tag>shardscope/[a-z]+)\x42"
    % (_VARINT, _VARINT, _VARINT),
    re.DOTALL,
)
_POLYNOMIAL = 0x82F63B78  # Of CRC-32C, with its bits reversed.
_MAX_REPAIRED = 2 << 20


class Header(NamedTuple):
    version: int
    type: int
    step: int
    body: slice
    is_consistent: bool
    """Whether the event around the payload says the same of its type and step."""


def entries_of(rows: Iterable[tuple[int, ...]]) -> Entries:
    return np.array(list(rows), ENTRY)


def joined(parts: Iterable[Entries]) -> Entries:
    return np.concatenate([entries_of([]), *parts])


def header_of(data: bytes | memoryview) -> Header | None:
    """From the start of an event, or of a bare payload. None if it is not ours."""
    lead = bytes(data[:LEAD])
    event = _OWN_EVENT.match(lead)
    start = lead.find(stored.MAGIC, event.end() if event else 0)
    if start < 0 or (start and not event) or start + stored.HEADER.size > len(lead):
        return None
    _, version, kind, step, length = stored.HEADER.unpack_from(lead, start)
    is_consistent = True
    if event:
        has_same_step = _varint(event["step"] or b"") == step % 2**64
        is_consistent = has_same_step and event["tag"].decode() == stored.TAGS.get(kind)
    start += stored.HEADER.size
    return Header(version, kind, step, slice(start, start + length), is_consistent)


def wall_time_of(record: bytes) -> float:
    """From the first bytes of an event's record. 0 if they hold none."""
    event = record[events.HEAD.size :]
    if len(event) < 9 or event[0] != 0x09:
        return 0.0
    [seconds] = struct.unpack_from("<d", event, 1)
    return seconds if 0 < seconds < 2**35 else 0.0


def length_in(head: bytes) -> int | None:
    """The length of a record's data, if its head is intact."""
    if len(head) < events.HEAD.size:
        return None
    length, checksum = events.HEAD.unpack_from(head)
    return int(length) if checksum == events.masked_crc(head[:8]) else None


def data_of(record: bytes) -> bytes | None:
    """What a record holds, if its checksum is right."""
    if len(record) < FRAME:
        return None
    data = record[events.HEAD.size : -events.TAIL.size]
    [checksum] = events.TAIL.unpack(record[-events.TAIL.size :])
    return data if checksum == events.masked_crc(data) else None


def repaired_rows(record: bytes) -> bytes | None:
    """The data of a list of rows in which one bit has flipped. No table can be read without it.

    A checksum tells where a single flipped bit is. Worse damage can look like one, so this is only
    for these records, whose compression has a second checksum.
    """
    data = bytearray(record[events.HEAD.size : -events.TAIL.size])
    lead = data[:LEAD]
    has_tag = stored.TAGS[stored.ROWS].encode() in lead
    has_header = re.search(stored.MAGIC + b"..\x01\0", lead, re.DOTALL)
    if not (has_tag or has_header) or len(data) > _MAX_REPAIRED:
        return None
    [masked] = events.TAIL.unpack(record[-events.TAIL.size :])
    if (masked ^ events.masked_crc(bytes(data))).bit_count() == 1:
        return bytes(data)  # It is the checksum's own bit.

    # Run the checksum's register backwards, until only the bit that entered it is left.
    difference = google_crc32c.value(bytes(data)) ^ events.unmasked(masked)
    for bit in reversed(range(8 * len(data))):
        difference = (difference ^ _POLYNOMIAL) << 1 | 1 if difference >> 31 else difference << 1
        if difference == 1:
            data[bit // 8] ^= 1 << bit % 8
            return bytes(data)
    return None


def _varint(encoded: bytes) -> int:
    number = 0
    for byte in reversed(encoded):
        number = number << 7 | byte & 0x7F
    return number
