"""Find our records in an event file where no index lists them, and keep a list of any damage."""

from __future__ import annotations

import re
from collections.abc import Callable

from shardscope.core.messages import count_of
from shardscope.storage import events, limits
from shardscope.storage import format as stored
from shardscope.storage.events import FRAME, LEAD
from shardscope.storage.files import Folder, Span
from shardscope.storage.index import Entries, entries_of

_LOCAL_BLOCK = 1 << 10
_LARGE_BLOCK = 4 << 20
_MAX_ZEROED_TAIL = 32 << 20
_POSSIBLE_EVENT = re.compile(rb"\x09(?<=\0{4}.{4}\x09)", re.DOTALL)
"""Where a record may begin amid damage: an event's time follows a head with a short length."""
_SIGNS_OF_DAMAGE = (stored.TAG_PREFIX.encode(), stored.MAGIC, bytes(16))
"""Bytes that suggest damage, at the start of a record that does not seem to be ours."""


class Damage:
    """What a reader has found wrong. A torn last record is not damage: it may still be growing."""

    def __init__(self) -> None:
        self.findings: dict[str, bool] = {}
        """Each finding's text, and whether something may have been lost by it."""

    def add(self, text: str, *, is_loss: bool = True) -> None:
        self.findings[text] = is_loss

    def skip_record(self, name: str, offset: int, reason: object, *, is_loss: bool = True) -> None:
        self.add(f"the record at byte {offset:,} of {name} is skipped: {reason}", is_loss=is_loss)

    @property
    def has_losses(self) -> bool:
        return any(self.findings.values())

    def describe(self) -> str:
        """Sum up the findings in one line, which begins with a loss if there is one."""
        first = max(self.findings, key=self.findings.__getitem__)
        others = len(self.findings) - 1
        return first + (f" (and {count_of(others, 'more finding')})" if others else "")

    def __bool__(self) -> bool:
        return bool(self.findings)


class Scanner:
    """Walks one event file. It reads only the start of each record, unless it ``verifies``."""

    def __init__(
        self, folder: Folder, name: str, number: int, damage: Damage, *, verifies: bool
    ) -> None:
        """``number`` is what entries call the file."""
        self._folder = folder
        self._name = name
        self._number = number
        self._damage = damage
        self._verifies = verifies
        self._block_size = _LARGE_BLOCK if verifies or folder.is_remote else _LOCAL_BLOCK
        self._block = b""
        self._block_offset = 0

    def scan(self, offset: int, end: int, progress: Callable[[int], None]) -> tuple[Entries, int]:
        """The records between two offsets, and the offset at which to go on if the file grows."""
        found = []
        longest = 0
        while offset + FRAME <= end:
            lead = self._read(offset, events.HEAD.size + LEAD, end)
            length = events.length_in(lead)
            if length is None:
                following = self._find_next_head(offset, end)
                self._note_damage(offset, following, end, longest)
                if following is None:
                    break
                offset = following
                continue
            if offset + FRAME + length > end:
                break
            header = self._header(offset, length, lead[events.HEAD.size :][:length], end)
            if header is not None and header.type in stored.TAGS:
                place = (self._number, offset, length + FRAME)
                found.append((header.type, header.version, *place, header.step, 0, 0, 0))
            offset += FRAME + length
            longest = max(longest, length)
            progress(offset)
        return entries_of(found), offset

    def _header(self, offset: int, length: int, lead: bytes, end: int) -> stored.Header | None:
        """The header of a record's payload, or None if the record is damaged or not ours."""
        if length > limits.MAX_RECORD_BYTES:
            reason = f"it has more than the limit of {limits.MAX_RECORD_BYTES:,} bytes"
            self._damage.skip_record(self._name, offset, reason)
            return None
        peek = events.peek(lead)
        if peek is None:
            header = None
            is_doubtful = any(sign in lead for sign in _SIGNS_OF_DAMAGE)
        else:
            header = peek.header
            is_doubtful = not peek.is_consistent() or not 1 <= header.version <= stored.VERSION
        if self._verifies or is_doubtful:
            try:
                events.data_of(self._read(offset, length + FRAME, end))
            except ValueError as error:
                self._damage.skip_record(self._name, offset, error)
                return None
        if header is not None and header.version > stored.VERSION:
            raise stored.RunError(
                f"{self._folder.label} is in format {header.version}, which is newer than the"
                f" format {stored.VERSION} that this shardscope reads; upgrade shardscope"
            )
        return header

    def _find_next_head(self, offset: int, end: int) -> int | None:
        """The offset of the next record whose head is intact."""
        for start in range(offset, end, _LARGE_BLOCK):
            block = self._read(start, _LARGE_BLOCK + events.HEAD.size, end)
            for match in _POSSIBLE_EVENT.finditer(block):
                head = match.start() - events.HEAD.size
                if head >= 0 and events.length_in(block[head : match.start()]) is not None:
                    return start + head
        return None

    def _note_damage(self, offset: int, following: int | None, end: int, longest: int) -> None:
        if following is not None:
            span = f"bytes {offset:,} to {following:,} of {self._name}"
            self._damage.add(f"{span} cannot be read, and are skipped")
            return
        # A crash can leave zeros where its last write should be.
        is_short = end - offset <= min(4 * longest, _MAX_ZEROED_TAIL)
        if not is_short or self._read(offset, end - offset, end).strip(b"\0"):
            self._damage.add(f"{self._name} cannot be read beyond byte {offset:,}")

    def _read(self, offset: int, length: int, end: int) -> bytes:
        length = min(length, end - offset)
        start = offset - self._block_offset
        if start < 0 or start + length > len(self._block):
            span = Span(self._name, offset, min(max(length, self._block_size), end - offset))
            [self._block] = self._folder.read([span])
            self._block_offset, start = offset, 0
        return self._block[start : start + length]
