"""The total norm of the gradients or of the updates, for the rule ``spike``."""

from __future__ import annotations

import collections
import math
import statistics
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.table import Floats, Table, grown
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

_DEVIATIONS = 6.0
_CLEARANCE = 0.7
"""The share of the jump that has to lie beyond every step of the window."""
_RISE = math.log(3)
_NOISY = 0.2
_SLACK = 0.05
"""A norm that is doubled may have been a little below its median."""


class Jump(NamedTuple):
    kind: str
    norm: float
    usual: float
    row: int
    """The one that has added most to it."""


class TotalNorm:
    """Far less noisy than any one row, so a small jump means something if it has been steady."""

    def __init__(self, kind: str, factor: float, window: int, warmup: int) -> None:
        self._kind = kind
        self._threshold = math.log(factor)
        self._warmup = min(2 * warmup, window)
        self._history: collections.deque[float] = collections.deque(maxlen=window)
        self._counts: collections.deque[float] = collections.deque(maxlen=window)
        self._previous_squares: Floats = np.zeros(0)
        self._has_just_jumped = False
        self.is_erratic = False
        """Whether it had jumped about by itself before the latest step."""
        self._has_had_outlier = False
        self.has_risen = True
        """Whether the latest norm stands out from the window's, or that is not known."""

    def add(self, parts: Table, plan: MergePlan, allowance: float) -> Jump | None:
        """``allowance`` is the logarithm of the factor that the batch's size accounts for."""
        is_of_kind = plan.rows.traits["phase"] == kinds.phase(self._kind)
        numbers = np.flatnonzero(is_of_kind & (plan.logged.row_of >= 0) & ~plan.is_withheld)
        rows = parts.at(numbers)
        squares = rows.unclipped_squares()
        self.has_risen = True
        if rows.is_nonfinite().any() or not 0 < squares.sum() < math.inf:
            return None
        size, count = math.log(squares.sum()) / 2, float(rows[f.COUNT].sum())
        previous = self._previous_squares = grown(self._previous_squares, len(parts), 0)
        increases = squares - previous[numbers]
        previous[numbers] = squares

        if self._history:
            median, deviation = self._median_and_deviation()
            self.has_risen = size > median + max(_RISE, 2 * _DEVIATIONS * deviation)
            self.is_erratic = self._has_had_outlier or deviation > _NOISY
            self._has_had_outlier |= size > median + _RISE

        # More elements mean that a part of the model has been unfrozen.
        is_comparable = len(self._history) >= self._warmup and count <= max(self._counts)
        usual = self._usual_size(size, allowance) if is_comparable else None
        self._counts.append(count)
        is_new = usual is not None and not self._has_just_jumped
        self._has_just_jumped = usual is not None
        # A lone jump stays out of the history, where it would hide the next.
        if usual is None or not is_new:
            self._history.append(size)
            return None
        return Jump(self._kind, math.exp(size), math.exp(usual), int(numbers[increases.argmax()]))

    def _usual_size(self, size: float, allowance: float) -> float | None:
        """The usual size, if this one is a jump."""
        least = self._threshold + allowance
        if size < max(self._history) + _CLEARANCE * least:
            return None
        usual, deviation = self._median_and_deviation()
        is_steady = _DEVIATIONS * deviation < self._threshold
        return usual if is_steady and size - usual > least - _SLACK else None

    def _median_and_deviation(self) -> tuple[float, float]:
        """The latter is a robust standard deviation."""
        median = statistics.median(self._history)
        return median, 1.48 * statistics.median(abs(size - median) for size in self._history)
