"""The sizes of rows and batches, as the rules that follow them over time see them.

A row's *size* is the logarithm of its rms, which does not depend on the batch or the width.
"""

from __future__ import annotations

import collections
import math
from typing import NamedTuple

import numpy as np

from shardscope.core.table import Floats, Ints, Mask, Table, grown
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

MASSIVE_MARGIN = math.log(4)
"""How much further a row with massive values has to move."""
_MANY_ELEMENTS = 1024
_MASK_DEPTH = 9e3
_SHORTEST_PART = 32
"""How many times shorter than usual one microbatch of a short step is taken to be."""
FEW_ELEMENTS = 8
"""The size of fewer says little. Such a row is a gate or a loss, and may pass through zero."""
_LEAST_NOISE = 0.005


def log_sizes(table: Table) -> Floats:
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
        largest = parts.largest_magnitude() ** 2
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


class Moves(NamedTuple):
    """How far some sizes are from their recent ones. All is in logarithms, and NaN if unknown."""

    usual: Floats
    """The median."""
    rise: Floats
    """How far the size is above the median. It is negative for a fall."""
    noise: Floats
    """The robust standard deviation."""
    clearance: Floats
    """How far the size lies outside all recent ones but one. A row that drifts has next to none."""

    def are_jumps(self, threshold: Floats | float, deviations: float) -> Mask:
        """The moves, up or down, that are large, beyond the noise, and abrupt."""
        distance = abs(self.rise)
        is_abrupt = self.clearance > np.minimum(distance / 2, math.log(2))
        return np.asarray(is_abrupt & (distance > np.maximum(threshold, deviations * self.noise)))


class RecentSizes:
    """A ring of the latest sizes of each of many rows."""

    def __init__(self, window: int, warmup: int) -> None:
        self._ring = np.zeros((0, window), np.float16)
        self._warmup = warmup
        self._seen = np.zeros(0, np.int64)

    def add(self, sizes: Floats) -> None:
        self._make_room(len(sizes))
        is_known = np.isfinite(sizes)
        self._ring[is_known, self._seen[is_known] % self._ring.shape[1]] = sizes[is_known]
        self._seen[is_known] += 1

    def are_full(self, numbers: Ints) -> Mask:
        return self._seen[numbers] >= self._ring.shape[1]

    def latest(self, steps: int, numbers: Ints) -> Floats:
        """The latest sizes of some rows, as ``[step, row]``."""
        places = self._seen[numbers] - np.arange(1, steps + 1)[:, None]
        return self._ring[numbers, places % self._ring.shape[1]].astype(np.float32)

    def previous(self, numbers: Ints) -> Floats:
        """The size that each of some rows had when it was last added."""
        return np.asarray(self.latest(1, numbers)[0])

    def may_have_jumped(self, sizes: Floats, clearance: float) -> Ints:
        """The rows that are far from their previous size, as one that grows steadily is not."""
        self._make_room(len(sizes))
        has_moved = abs(sizes - self.previous(np.arange(len(sizes)))) > clearance
        return np.flatnonzero(has_moved & (self._seen >= self._warmup))

    def moves(self, numbers: Ints, sizes: Floats) -> Moves:
        """Compare the present ``sizes`` of all rows with the recent ones of some."""
        self._make_room(len(sizes))
        seen, now = np.minimum(self._seen[numbers], self._ring.shape[1]), sizes[numbers]
        ordered = np.sort(self._ring[numbers].astype(np.float32))  # NaNs come last.
        each = np.arange(len(numbers))
        usual = np.where(seen >= self._warmup, ordered[each, seen // 2], np.nan)
        noise = 1.48 * np.sort(abs(ordered - usual[:, None]))[each, seen // 2]
        clearance = np.maximum(now - ordered[each, seen - 2], ordered[:, 1] - now)
        return Moves(usual, now - usual, np.maximum(noise, _LEAST_NOISE), clearance)

    def _make_room(self, rows: int) -> None:
        self._ring, self._seen = grown(self._ring, rows, np.nan), grown(self._seen, rows, 0)
