"""Where the ranks of one ``watch`` find each other, and get a part of the store of their own.

The store can outlive a job: torchrun keeps it across restarts, with every key in it. So no key is
trusted merely because it exists. Each member draws a number from a counter, and the leader replies
to the numbers that have been drawn. A reply can then only come from a leader that is alive.
"""

from __future__ import annotations

import time
from collections.abc import Callable

from shardscope.exchange.keys import Keys


class Lobby:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys

    def ring(self) -> int:
        """Draw a number, and wake the leader."""
        number = int(self._keys.store.add("drawn", 1))
        self._keys.store.set(f"bell/{number}", "")
        return number

    def ask_for_prefix(self, timeout: float) -> str | None:
        """For a member. None if the leader does not reply in time."""
        reply = self._keys.wait_for(f"reply/{self.ring()}", timeout)
        return None if reply is None else reply.decode()

    def hand_out_prefix(self, prefix: str, is_done: Callable[[], bool], timeout: float) -> None:
        """For the leader. Whoever makes ``is_done`` true has to ring afterwards."""
        store = self._keys.store
        deadline = time.monotonic() + timeout
        replied = int(store.add("replied", 0))
        drawn = self.ring()  # An earlier leader may have deleted the latest bell as it gave up.
        while True:
            self._keys.set_many({f"reply/{n}": prefix for n in range(replied + 1, drawn + 1)})
            replied = drawn
            remaining = max(deadline - time.monotonic(), 0)
            if is_done() or self._keys.wait_for(f"bell/{drawn + 1}", remaining) is None:
                break
            drawn = int(store.add("drawn", 0))
        store.set("replied", str(replied))
