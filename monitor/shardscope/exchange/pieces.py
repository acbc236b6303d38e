"""Check that the pieces which replicas hold of a gradient or of optimizer state make up the whole.

Nothing but their sizes says what the pieces of ``capture_grads(parts)`` are. Those that add up to
the weight's size are shards. Those that each have its size, and are equal, are copies. Anything
else, such as padding or a missing piece, leaves the row without a value.
"""

from __future__ import annotations

import math

import numpy as np

from shardscope.core import fitting, reduction
from shardscope.core.steps import LocalStep
from shardscope.core.table import Floats, Ints, Mask, Table
from shardscope.core.withheld import Withheld
from shardscope.exchange.channel import Channel
from shardscope_hooks import fields as f

_EQUAL = 1e-5
"""Copies may have been measured by kernels that add up in different orders."""


def review_pieces(data: Channel, step: LocalStep, rows: Ints, sizes: Ints) -> bool:
    """Edit a step so that each element counts once. All of a data-parallel group call this.

    Args:
        rows: This rank's number for each of the group's rows that have pieces, or -1.
        sizes: The number of elements of each of those rows' whole tensor.

    Returns:
        Whether the pieces show that the optimizer has added the gradients, and not averaged them.
    """
    table, has_row = step.values.scalars, rows >= 0
    held = Table.blank(table.fields, len(rows))
    held.values[has_row] = table.values[rows[has_row]]
    is_whole = held[f.COUNT] == sizes
    has_gradient = [row in step.unreduced_sums for row in rows.tolist()]
    unreduced = [step.unreduced_sums.get(row, 0.0) for row in rows.tolist()]

    local = np.array([held[f.COUNT], is_whole, has_gradient, unreduced, held[f.SUM]], np.float64)
    counts, wholes, gradients, unreduced_sums, sums = data.total(local)
    first_holder, are_equal = _compare_copies(data, held, is_whole)
    are_copies = (wholes > 1) & (counts == wholes * sizes)
    is_complete = (counts == sizes) | (are_copies & are_equal)

    is_expected = (counts > 0) | (gradients > 0)
    _withhold(table, rows[has_row & is_expected & ~is_complete & ~are_copies], Withheld.PIECES)
    _withhold(table, rows[has_row & are_copies & ~are_equal], Withheld.UNEQUAL_COPIES)
    _leave_uncounted(step, rows[is_whole & is_complete & (first_holder != data.index)])

    is_telling = is_complete & (gradients == data.size) & np.isfinite(unreduced_sums + sums)
    reduced = (sums / np.maximum(wholes, 1))[is_telling]
    factor = fitting.factor_between(
        reduced, unreduced_sums[is_telling], fitting.TOLERANCE_IN_16_BITS
    )
    return data.size > 1 and factor is not None and math.isclose(factor, 1, rel_tol=0.02)


def _compare_copies(data: Channel, held: Table, is_whole: Mask) -> tuple[Floats, Mask]:
    """The first rank that holds each whole tensor, and whether all such ranks agree."""
    marks = np.array([held[f.SQUARES], held[f.MAX], held[f.NEGMIN], held.nonfinite_count()])
    marks = np.nan_to_num(marks)  # gloo's MAX mishandles NaN.
    place = np.full((1, len(is_whole)), -float(data.index))
    bounds = data.maximum(np.where(is_whole, np.concatenate([marks, -marks, place]), -np.inf))
    highest, negated_lowest = np.split(bounds[:-1], 2)
    with np.errstate(all="ignore"):
        are_equal = np.isclose(highest, -negated_lowest, rtol=_EQUAL, atol=0).all(axis=0)
    return -bounds[-1], are_equal


def _withhold(table: Table, rows: Ints, reason: Withheld) -> None:
    table[f.MISSED][rows] = 1
    table[f.WITHHELD][rows] = reason


def _leave_uncounted(step: LocalStep, rows: Ints) -> None:
    """Take the values out of this rank's copies, since another rank's are counted."""
    scalars, vectors = step.values.scalars, step.values.vectors
    is_spare = np.isin(np.arange(len(scalars)), rows)
    scalars.values[:] = reduction.without_values(scalars, is_spare).values
    vectors.values[is_spare[step.values.vector_rows]] = Table.blank(vectors.fields).values
