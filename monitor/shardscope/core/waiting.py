"""Wait for something that gives no signal, such as a key in a store or a copy from a device."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import NamedTuple


class Backoff(NamedTuple):
    """The seconds between two polls: the shortest, plus a share of the time waited so far."""

    shortest: float = 0.001
    share: float = 0.1
    longest: float = 0.25


_DEFAULT_BACKOFF = Backoff()


def wait_until(
    condition: Callable[[], bool],
    timeout: float,
    backoff: Backoff = _DEFAULT_BACKOFF,
    stop: threading.Event | None = None,
) -> bool:
    """Poll, less and less often. Returns whether the condition came to hold in time.

    Setting ``stop`` ends the wait at once. Unlike a store's own wait, Ctrl-C can interrupt this.
    """
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        pause = min(backoff.shortest + backoff.share * waited, backoff.longest)
        if stop is None:
            time.sleep(pause)
        elif stop.wait(pause):
            return False
    return True
