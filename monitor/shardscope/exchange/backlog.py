"""Finished steps that wait for the background thread. Adding one never blocks."""

from __future__ import annotations

import collections
import threading
from typing import Protocol

from shardscope.core.table import Table

MIN_STEPS = 4
MIN_BYTES = 8 << 20
"""A step is dropped only when the backlog has reached both of these."""


class Step(Protocol):
    """One rank's measurements of one step, perhaps still on their way to the host."""

    number: int
    skips: int
    """How many passes this rank has made, so far, that ended in no step."""
    skips_overflows: bool
    wall_time: float
    nbytes: int

    def ready(self) -> bool: ...

    def table(self, count: int) -> Table:
        """With ``count`` rows, by local number."""


class Backlog:
    def __init__(self) -> None:
        self._steps: collections.deque[Step] = collections.deque()
        self._bytes = 0
        self._changed = threading.Condition()
        self._ended = False
        self.last_offered = self.last_taken = -1
        self.dropped = 0

    def offer(self, step: Step) -> None:
        with self._changed:
            if self._ended:
                return
            self.last_offered = step.number
            # The first step is the one being worked on; it no longer waits.
            if len(self._steps) > MIN_STEPS and self._bytes - self._steps[0].nbytes >= MIN_BYTES:
                self.dropped += 1
                return
            self.last_taken = step.number
            self._steps.append(step)
            self._bytes += step.nbytes
            self._changed.notify_all()

    def first(self) -> Step | None:
        """Wait for a step, and leave it in place. None once the backlog has ended and is empty."""
        with self._changed:
            self._changed.wait_for(lambda: self._steps or self._ended)
            return self._steps[0] if self._steps else None

    def remove_first(self) -> None:
        with self._changed:
            if self._steps:
                self._bytes -= self._steps.popleft().nbytes
            self._changed.notify_all()

    def wait_until_empty(self, timeout: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._steps, timeout)

    def end(self, *, discard: bool = False) -> None:
        """Take no more steps."""
        with self._changed:
            self._ended = True
            if discard:
                self._steps.clear()
            self._changed.notify_all()

    def __len__(self) -> int:
        return len(self._steps)
