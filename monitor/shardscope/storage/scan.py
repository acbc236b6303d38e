"""Find our records in an event file, where no index says where they are."""

from __future__ import annotations

import re
from collections.abc import Callable

from shardscope.storage import entries, events, limits
from shardscope.storage import format as stored
from shardscope.storage.damage import Damage
from shardscope.storage.entries import FRAME, LEAD, Entries, Header
from shardscope.storage.files import Folder, Span

_LOCAL_BLOCK = 1 << 10
_LARGE_BLOCK = 4 << 20
_MAX_HEADLESS = 32 << 20  # Bytes without an intact head that are read at once.
_POSSIBLE_EVENT = re.compile(rb"\x09(?<=\0{4}.{4}\x09)", re.DOTALL)
"""An event begins with its time, after the head of its record."""
_SIGNS_OF_DAMAGE = (stored.TAG_PREFIX.encode(), stored.MAGIC, bytes(16))
"""In the start of a record that does not seem to be ours."""


class Scanner:
    """Unless it ``verifies``, it reads only the start of each record."""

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
            length = entries.length_in(lead)
            if length is None:
                following = self._find_next_head(offset, end)
                length = self._length_of_intact_data(offset, following or end)
            if length is None:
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
        return entries.entries_of(found), offset

    def _header(self, offset: int, length: int, lead: bytes, end: int) -> Header | None:
        if length > limits.MAX_RECORD_BYTES:
            reason = f"it has more than the limit of {limits.MAX_RECORD_BYTES:,} bytes"
            self._damage.skip_record(self._name, offset, reason)
            return None
        header = entries.header_of(lead)
        if header is None:
            is_doubtful = any(sign in lead for sign in _SIGNS_OF_DAMAGE)
        else:
            is_doubtful = not header.is_consistent or not 1 <= header.version <= stored.VERSION
        if not (self._verifies or is_doubtful):
            return header

        record = self._read(offset, length + FRAME, end)
        data = entries.data_of(record) or entries.repaired_rows(record)
        if data is None:
            self._damage.skip_record(self._name, offset, "its checksum is wrong")
            return None
        header = entries.header_of(data)
        if header is not None and header.version > stored.VERSION:
            raise stored.RunError(
                f"{self._folder.label} is in format {header.version}, which is newer than the"
                f" format {stored.VERSION} that this shardscope reads; upgrade shardscope"
            )
        return header

    def _find_next_head(self, offset: int, end: int) -> int | None:
        """The offset of the next one that is intact."""
        for start in range(offset, end, _LARGE_BLOCK):
            block = self._read(start, _LARGE_BLOCK + events.HEAD.size, end)
            for match in _POSSIBLE_EVENT.finditer(block):
                head = match.start() - events.HEAD.size
                if head >= 0 and entries.length_in(block[head : match.start()]) is not None:
                    return start + head
        return None

    def _length_of_intact_data(self, offset: int, end: int) -> int | None:
        """If these bytes are one record, of which only the head is damaged."""
        if end - offset > _MAX_HEADLESS:
            return None
        data = entries.data_of(self._read(offset, end - offset, end))
        if not data:
            return None
        where = f"the record at byte {offset:,} of {self._name}"
        self._damage.add(f"the length of {where} has been corrected", is_loss=False)
        return len(data)

    def _note_damage(self, offset: int, following: int | None, end: int, longest: int) -> None:
        if following is not None:
            span = f"bytes {offset:,} to {following:,} of {self._name}"
            self._damage.add(f"{span} cannot be read, and are skipped")
            return
        # A crash can leave zeros where its last write should be.
        is_short = end - offset <= min(4 * longest, _MAX_HEADLESS)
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
