"""A view of a store whose waits can be ended, for forming groups while a rank may die."""

from __future__ import annotations

import datetime
import threading
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from shardscope.core.waiting import Backoff, wait_until

_BACKOFF = Backoff(shortest=0.005, share=0.5, longest=0.25)  # Thousands of ranks may poll at once.


class PollingStore(dist.Store):
    """Passes gloo's requests on. A thread that is blocked in a real store aborts Python at exit."""

    def __init__(self, store: dist.Store, timeout: float) -> None:
        super().__init__()
        self._store: Any = store
        self._timeout = timeout
        self.given_up = threading.Event()
        """Setting this makes every wait raise."""

    def set(self, key: str, value: Any) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return bytes(self._store.get(key))

    def add(self, key: str, value: int) -> int:
        return int(self._store.add(key, value))

    def wait(self, keys: Sequence[str], timeout: datetime.timedelta | None = None) -> None:
        if not wait_until(lambda: self._store.check(keys), self._timeout, _BACKOFF, self.given_up):
            raise RuntimeError("a rank has not joined the group")
