"""Use torch's key-value store for many keys, large values and long waits."""

from __future__ import annotations

import contextlib
import datetime
import threading
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch.distributed as dist

from shardscope.core.waiting import wait_until
from shardscope.exchange import private

FOREVER = datetime.timedelta(days=20)  # TCPStore counts milliseconds in 32 bits.
_BATCH = 2048
_PART_BYTES = 4 << 20  # A value above 8 MiB resets a TCPStore's connection.
_BRIEF = 0.002  # Seconds of waiting that are worth no thread.
_GIVEN_UP = "given up"


class Keys:
    """The keys under one prefix."""

    def __init__(self, store: dist.Store, spare: dist.Store | None) -> None:
        """``spare`` is a second connection to the same keys. Without one, waits have to poll."""
        self.store: Any = store
        self._spare = spare

    @classmethod
    def of_default_store(cls) -> Keys:
        return cls(*private.store_connections())

    def under(self, prefix: str) -> Keys:
        spare = None if self._spare is None else dist.PrefixStore(prefix, self._spare)
        return Keys(dist.PrefixStore(prefix, self.store), spare)

    def wait_for(self, key: str, timeout: float) -> bytes | None:
        """A key's value, or None if it is not set in time. No other rank may wait for that key."""
        patience = timeout if self._spare is None else _BRIEF
        is_set = wait_until(lambda: self.store.check([key]), patience)
        if not is_set and self._spare is not None:
            is_set = self._block_on(key, timeout, self._spare)
        return bytes(self.store.get(key)) if is_set else None

    def set_many(self, values: Mapping[str, str]) -> None:
        keys = list(values)
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            self.store.multi_set(batch, [values[key] for key in batch])

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        values = []
        for start in range(0, len(keys), _BATCH):
            values += self.store.multi_get(keys[start : start + _BATCH])
        return values

    def set_large(self, key: str, data: bytes) -> None:
        packed = zlib.compress(data, 1)
        starts = range(0, len(packed), _PART_BYTES)
        for part, start in enumerate(starts):
            self.store.set(f"{key}/{part}", packed[start : start + _PART_BYTES])
        self.store.set(key, str(len(starts)))

    def get_large(self, key: str) -> bytes:
        parts = [self.store.get(f"{key}/{part}") for part in range(int(self.store.get(key)))]
        return zlib.decompress(b"".join(parts))

    def _block_on(self, key: str, timeout: float, spare: dist.Store) -> bool:
        """Wait for a key without polling. Returns whether it has been set.

        Ctrl-C cannot interrupt the store's own wait, and its timeout fills the log. So another
        thread waits, and this one ends that wait by setting the key itself for a moment.
        """

        def wait() -> None:
            with contextlib.suppress(RuntimeError):  # The caller's next request raises it again.
                self.store.wait([key], FOREVER)

        thread = threading.Thread(target=wait, name="shardscope: the rendezvous", daemon=True)
        thread.start()
        has_given_up = False
        try:
            thread.join(min(timeout, threading.TIMEOUT_MAX))
        finally:
            if thread.is_alive():
                has_given_up = bytes(spare.compare_set(key, "", _GIVEN_UP)) == _GIVEN_UP.encode()
                thread.join()
            if has_given_up:
                spare.delete_key(key)  # The rank may call watch again, and wait for it anew.
        return not has_given_up
