"""The size of a row, as the rules that follow it over time see it."""

from __future__ import annotations

import collections
import math

import numpy as np

from shardscope.core.table import Floats, Mask, Table
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

MASSIVE_MARGIN = math.log(4)
"""How much further a row with massive values has to move."""
_MANY = 1024
_MASK = 9e3
_SHORTEST_PART = 32
"""How many times shorter than usual one microbatch of a short step is taken to be."""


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
    has_mask = (depth >= _MASK) & (depth > 100 * abs(parts[f.MAX]))
    return is_tensor & ~(parts.is_nonfinite() | parts.is_missed() | has_mask)


def have_massive_values(parts: Table, plan: MergePlan) -> Mask:
    """The activations and gradients in which one of many elements has a tenth of the squares.

    Pretrained models have such rows, whose rms swings as dropout or a token switches that element.
    """
    with np.errstate(over="ignore"):
        largest = np.maximum(parts[f.MAX], parts[f.NEGMIN]) ** 2
    is_large = plan.rows.traits["is_flowing"] & (parts[f.COUNT] >= _MANY)
    return np.asarray(is_large & (10 * largest > parts[f.SQUARES]) & (largest > 0))


class BatchSizes:
    """A batch of another size has other gradients, and another loss if that is a sum."""

    def __init__(self, window: int) -> None:
        self._histories: list[collections.deque[float]] = [
            collections.deque(maxlen=window) for _ in range(2)
        ]

    def add(self, parts: Table, plan: MergePlan) -> float:
        """Returns the logarithm of the factor by which this batch differs from the usual ones.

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
