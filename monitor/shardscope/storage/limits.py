"""The most that a stored run may hold. Readers refuse more before they spend time or memory."""

from __future__ import annotations

import json
import zlib
from typing import Any, Final

MAX_ROWS: Final = 4_000_000
MAX_RECORD_BYTES: Final = 512 << 20
"""A table of ``MAX_ROWS`` rows with every column in float64 just fits."""
MAX_TEXT_BYTES: Final = 128 << 20
"""The most that one record's JSON may take once it is decompressed."""
MAX_JSON_CONTAINERS: Final = 2_000_000
MAX_JSON_ITEMS: Final = 10_000_000
MAX_FOLDER_DEPTH: Final = 32
MAX_FOLDERS: Final = 100_000


def require_at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it has more than the limit of {limit:,} {what}")


def decompressed(body: bytes) -> bytes:
    decompressor = zlib.decompressobj()
    size = 0
    # The size is found first, a megabyte at a time, so that a refusal takes no memory.
    while not decompressor.eof:
        part = decompressor.decompress(decompressor.unconsumed_tail if size else body, 1 << 20)
        size += len(part)
        require_at_most(size, MAX_TEXT_BYTES, "bytes once it is decompressed")
        if not part:
            break
    return zlib.decompress(body)


def parsed_json(text: bytes) -> Any:
    """Parse JSON, after counting its items: small ones take 30 times their text in memory."""
    require_at_most(len(text), MAX_TEXT_BYTES, "bytes of JSON")
    require_at_most(text.count(b"[") + text.count(b"{"), MAX_JSON_CONTAINERS, "lists and objects")
    require_at_most(text.count(b","), MAX_JSON_ITEMS, "items")
    try:
        return json.loads(text)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
