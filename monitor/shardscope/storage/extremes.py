"""What is kept of a range of steps: the values that are largest and smallest in magnitude."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.core.table import Floats, Ints, Mask


class Extremes(NamedTuple):
    """Arrays of one shape, whose last axis is that of rows. Values are exact, and signed."""

    high: Floats
    """The first NaN, if there is one."""
    high_step: Ints
    low: Floats
    low_step: Ints
    total: npt.NDArray[np.float32]
    """The sum of the magnitudes, which tells whether an extreme stands out."""
    steps: npt.NDArray[np.int32]
    """How many had a value. Where none had, the other arrays hold zeros."""

    @classmethod
    def empty(cls, *shape: int) -> Extremes:
        types = (np.float64, np.int64, np.float64, np.int64, np.float32, np.int32)
        return cls._make(np.zeros(shape, dtype) for dtype in types)

    @classmethod
    def of(cls, values: Floats, present: Mask, steps: Ints) -> Extremes:
        """From ``[step, row]``."""
        rows = np.arange(values.shape[1])
        sizes = abs(values)
        highest = np.where(present, sizes, -1.0).argmax(axis=0)  # It takes the first NaN.
        lowest = np.where(present, np.fmin(sizes, np.finfo(float).max), np.inf).argmin(axis=0)
        has_values = present.any(axis=0)
        with np.errstate(over="ignore"):
            total = np.where(present, sizes, 0).sum(axis=0).astype(np.float32)
        return cls(
            np.where(has_values, values[highest, rows], 0),
            np.where(has_values, steps[highest], 0),
            np.where(has_values, values[lowest, rows], 0),
            np.where(has_values, steps[lowest], 0),
            total,
            present.sum(axis=0, dtype=np.int32),
        )

    @classmethod
    def stacked(cls, ranges: Sequence[Extremes]) -> Extremes:
        """Along a new first axis."""
        return cls._make(map(np.stack, zip(*ranges, strict=True)))

    def add_step(self, values: Floats, present: Mask, step: int) -> None:
        """Take in a later step."""
        with np.errstate(over="ignore"):
            sizes = np.where(present, abs(values), 0).astype(np.float32)
        own_step: Any = np.int64(step)
        counts: Any = present
        self.add(Extremes(values, own_step, values, own_step, sizes, counts))

    def add(self, later: Extremes) -> None:
        """Take in a later range of steps."""
        has_values, is_first = later.steps > 0, self.steps == 0
        # Written with negations, so that a NaN comes out highest, and never lowest.
        is_higher = ~(abs(later.high) <= abs(self.high)) & ~np.isnan(self.high)
        is_lower = ~(abs(later.low) >= abs(self.low)) & ~np.isnan(later.low)
        is_higher = has_values & (is_higher | is_first)
        is_lower = has_values & (is_lower | is_first)
        np.copyto(self.high, later.high, where=is_higher)
        np.copyto(self.high_step, later.high_step, where=is_higher)
        np.copyto(self.low, later.low, where=is_lower)
        np.copyto(self.low_step, later.low_step, where=is_lower)
        with np.errstate(over="ignore"):
            np.add(self.total, later.total, out=self.total)
        np.add(self.steps, later.steps, out=self.steps)

    @property
    def arrays(self) -> tuple[npt.NDArray[Any], ...]:
        return self

    def at(self, *index: Any) -> Extremes:
        return Extremes._make(array[index] for array in self)

    def widened(self, rows: int) -> Extremes:
        """With room for at least so many rows."""
        *leading, own_rows = self.steps.shape
        if own_rows >= rows:
            return self
        wider = Extremes.empty(*leading, rows)
        for target, array in zip(wider.arrays, self.arrays, strict=True):
            target[..., :own_rows] = array
        return wider
