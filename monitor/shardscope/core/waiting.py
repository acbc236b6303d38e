"""Wait for something that gives no signal, such as a key in a store or a copy from a device."""

from __future__ import annotations

import time
from collections.abc import Callable

_LONGEST_PAUSE = 0.25  # Seconds.


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll, less and less often. Returns whether the condition came to hold in time.

    Unlike a store's own wait, Ctrl-C can interrupt this.
    """
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            return False
        time.sleep(min(0.001 + waited / 10, _LONGEST_PAUSE))
    return True
