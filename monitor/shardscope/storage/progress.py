"""How far an attempt has got. Not every step is stored, and any may have left a checkpoint."""

from __future__ import annotations

from typing import NamedTuple


class Intervals(NamedTuple):
    """The intervals of measuring and of storing, in steps, as ``watch`` was given them."""

    measured: int = 1
    stored: int = 1


class AttemptProgress:
    """Keeps up a promise to readers: the job is at most ``ahead`` steps beyond its latest record.

    The promise starts small and doubles, so that a launch which is killed after a few steps is not
    credited with a whole ``store_every``. It takes a record only when it changes.
    """

    def __init__(self, intervals: Intervals) -> None:
        self._intervals = intervals
        self.first_step = 0
        self.step: int | None = None
        """The latest step that the job is known to have taken."""
        self.ahead = intervals.measured - 1
        self.has_ended = self.has_failed = False
        self._recorded_step = 0
        self._shortest_gap: int | None = None

    def advance(self, step: int, *, is_stored: bool) -> bool:
        """Take in a measured step. Returns whether it takes a record to keep the promise."""
        if self.step is None:
            self.first_step = self.step = self._recorded_step = step
        if step <= self.step:
            return False
        gap, self.step = step - self.step, step
        self._shortest_gap = min(gap, self._shortest_gap or gap)

        needed = step - self._recorded_step - 1
        if not is_stored:  # The next chance to write is as far away as this one was.
            needed += gap
        is_broken = needed > self.ahead
        if is_broken:
            self.ahead = max(needed, min(2 * self.ahead, self._intervals.stored - 1))
        if is_broken or is_stored:
            self._recorded_step = step
        return is_broken

    def end(self, last_step: int, has_failed: bool) -> None:
        """The job has taken its last step, which need not have been measured."""
        self.step = last_step if self.step is None else max(self.step, last_step)
        self.has_ended, self.has_failed = True, has_failed
        # get_step= may count in strides, such as of samples. The next number is a stride away.
        stride = (self._shortest_gap or 1) // self._intervals.measured
        self.ahead = max(stride - 1, 0)
