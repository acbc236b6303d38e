"""The sizes of rows, batches and total norms, as the rules that follow them over time see them."""

from __future__ import annotations

import collections
import math
import statistics
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

MASSIVE_MARGIN = math.log(4)
"""How much further a row with massive values has to move."""
_MANY_ELEMENTS = 1024
_MASK_DEPTH = 9e3
_SHORTEST_PART = 32
"""How many times shorter than usual one microbatch of a short step is taken to be."""
DEVIATIONS = 6.0
"""The robust standard deviations by which a spike has to lie outside the median."""
_CLEARANCE = 0.7
"""The share of the jump that has to lie beyond every step of the window."""
_RISE = math.log(3)
_NOISY = 0.2
_SLACK = 0.05
"""A norm that is doubled may have been a little below its median."""


def log_sizes(table: Table) -> Floats:
    """The logarithm of the rms, which does not depend on the batch or the width."""
    with np.errstate(all="ignore"):
        return np.asarray(np.log(table.unclipped_squares() / table[f.COUNT]) / 2)


def have_a_size(parts: Table, plan: MergePlan) -> Mask:
    """The logged tensors whose size means something at this step."""
    is_tensor = (plan.logged.row_of >= 0) & ~plan.is_scalar & parts.has_elements()
    is_tensor &= ~plan.rows.traits["is_derived"]  # Those have rules of their own.
    # An attention mask may be a large negative number, in only some batches.
    depth = parts[f.NEGMIN]
    has_mask = (depth >= _MASK_DEPTH) & (depth > 100 * abs(parts[f.MAX]))
    return is_tensor & ~(parts.is_nonfinite() | parts.is_missed() | has_mask)


def have_massive_values(parts: Table, plan: MergePlan) -> Mask:
    """The activations and gradients in which one of many elements has a tenth of the squares.

    Pretrained models have such rows, whose rms swings as dropout or a token switches that element.
    """
    with np.errstate(over="ignore"):
        largest = np.maximum(parts[f.MAX], parts[f.NEGMIN]) ** 2
    is_large = plan.rows.traits["is_flowing"] & (parts[f.COUNT] >= _MANY_ELEMENTS)
    return np.asarray(is_large & (10 * largest > parts[f.SQUARES]) & (largest > 0))


class BatchSizes:
    """The recent batches' sizes. Another size gives other gradients, and another summed loss."""

    def __init__(self, window: int) -> None:
        self._histories: list[collections.deque[float]] = [
            collections.deque(maxlen=window) for _ in range(2)
        ]

    def add(self, parts: Table, plan: MergePlan) -> float:
        """Return the logarithm of the factor by which this batch differs from the usual ones.

        A batch that is padded to the usual size shows in the zeros of the gradients. One that is
        a little short, where all others are alike, may have one very short microbatch or replica.
        """
        traits = plan.rows.traits
        is_backward = traits["is_flowing"] & ~traits["is_forward"]
        sizes = (
            parts[f.COUNT] @ traits["is_forward"],
            (parts[f.COUNT] - parts[f.ZEROS]) @ is_backward,
        )
        difference = 0.0
        for size, history in zip(sizes, self._histories, strict=True):
            if size > 0 and history:
                usual = sorted(history)[len(history) // 2]
                factor = max(size / usual, usual / size)
                if size < 0.99 * usual and 4 * history.count(usual) >= 3 * len(history):
                    factor = max(factor, _SHORTEST_PART)
                difference = max(difference, float(np.log(factor)))
            if size > 0:
                history.append(size)
        return difference


class Jump(NamedTuple):
    kind: str
    norm: float
    usual: float
    row: int
    """The row that has added most to the jump."""


class TotalNorm:
    """The total norm of the gradients or of the updates, for the rule ``spike``.

    It is far less noisy than any one row, so a small jump means something if it has been steady.
    """

    def __init__(self, kind: str, factor: float, window: int, warmup: int) -> None:
        self._kind = kind
        self._threshold = math.log(factor)
        self._warmup = min(2 * warmup, window)
        self._history: collections.deque[float] = collections.deque(maxlen=window)
        self._counts: collections.deque[float] = collections.deque(maxlen=window)
        self._previous_squares: Floats = np.zeros(0)
        self._has_just_jumped = False
        self.is_erratic = False
        """Whether the norm had jumped about by itself before the latest step."""
        self._has_had_outlier = False
        self.has_risen = True
        """Whether the latest norm stands out from the window's, or that is not known."""

    def add(self, parts: Table, plan: MergePlan, allowance: float) -> Jump | None:
        """Add a step. ``allowance`` is the log of the factor that the batch's size accounts for."""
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
            self.has_risen = size > median + max(_RISE, 2 * DEVIATIONS * deviation)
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
        is_steady = DEVIATIONS * deviation < self._threshold
        return usual if is_steady and size - usual > least - _SLACK else None

    def _median_and_deviation(self) -> tuple[float, float]:
        """The history's median, and its robust standard deviation."""
        median = statistics.median(self._history)
        return median, 1.48 * statistics.median(abs(size - median) for size in self._history)
