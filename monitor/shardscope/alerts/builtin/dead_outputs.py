"""Follow the outputs that turn to all zeros, for the rule ``trend``."""

from __future__ import annotations

import numpy as np

from shardscope.core.table import Ints, Mask, grown
from shardscope.merge.merger import MergePlan

_ZERO_STEPS = 5
"""An output is dead after so many measured steps of zeros in a row. A dropped path's zeros come and
go, so each earlier such step adds as many.
"""
_NONZERO_STEPS_BEFORE = 10
_ZERO_HISTORY = np.dtype(
    [
        ("nonzero_steps", np.int32),
        ("earlier_zero_steps", np.int32),
        ("zero_steps_in_a_row", np.int32),
        ("zero_since", np.int64),
        ("is_reported", bool),
    ]
)


class DeadOutputs:
    """The outputs that have turned to all zeros, and stay so."""

    def __init__(self) -> None:
        self._history = np.zeros(0, _ZERO_HISTORY)

    def add(self, step: int, is_judged: Mask, is_zero: Mask) -> None:
        history = self._history = grown(self._history, len(is_zero), 0)
        in_a_row = history["zero_steps_in_a_row"]
        is_nonzero = is_judged & ~is_zero
        history["nonzero_steps"] += is_nonzero
        history["earlier_zero_steps"] += in_a_row * is_nonzero
        history["zero_since"][is_zero & (in_a_row == 0)] = step
        in_a_row[is_nonzero] = 0
        in_a_row += is_zero

    def newly_dead(self, plan: MergePlan) -> Ints:
        """Return each dead output once. An expert may be idle for any time."""
        history, traits = self._history, plan.rows.traits
        is_dead = history["zero_steps_in_a_row"] >= _ZERO_STEPS * (
            1 + history["earlier_zero_steps"]
        )
        is_dead &= (history["nonzero_steps"] >= _NONZERO_STEPS_BEFORE) & ~history["is_reported"]
        is_dead &= traits["is_forward"] & ~traits["is_of_expert"]
        history["is_reported"] |= is_dead
        return np.flatnonzero(is_dead)

    def have_been_zero(self, numbers: Ints | int) -> Mask:
        history = self._history[numbers]
        return np.asarray(history["earlier_zero_steps"] + history["zero_steps_in_a_row"] > 0)

    def zero_since(self, number: int) -> int:
        return int(self._history["zero_since"][number])
