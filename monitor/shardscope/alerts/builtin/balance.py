"""Compare each weight's gradient with what the step's backward passes have produced for it.

The hooks give each as a *projection*, its dot product with a fixed random vector.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.alerts.weight_rows import ROUNDING, WeightRows
from shardscope.core.table import Floats, Mask, Table
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

_TOLERANCE = 0.02
"""A share of a gradient's norm. It covers a float32 gradient that was reduced in 16 bits."""
_TOLERANCE_IN_16_BITS = 0.06
_SAME_ON_ALL_RANKS = 1e-3
_CANDIDATE_FACTORS = 16


class Balance(NamedTuple):
    """The projections of what was produced and of what was received. Arrays are by weight."""

    is_judged: Mask
    produced: Floats
    received: Floats
    """The projection of the gradient that the optimizer has got, before clipping."""
    slack: Floats
    """How far apart rounding may leave the two."""

    def fits(self, factor: float) -> Mask:
        """The weights whose gradient is ``factor`` times what was produced."""
        return self.is_judged & (abs(self.received - factor * self.produced) <= self.slack)

    def common_factor(self, among: Mask) -> float:
        """The factor that most of some weights fit, or 1 if a third fits that and none fits all."""
        clearest = np.argsort(np.where(among, -abs(self.produced) / self.slack, 0), kind="stable")
        clearest = clearest[among[clearest]][:_CANDIDATE_FACTORS]
        ratios = self.received[clearest] / self.produced[clearest]
        factors = [1.0, *ratios[ratios != 0].tolist()]
        votes = [np.count_nonzero(self.fits(factor) & among) for factor in factors]
        total = np.count_nonzero(among)
        if max(votes) < total and 3 * votes[0] >= total:
            return 1.0
        return factors[int(np.argmax(votes))]


def weigh(step: MergedStep, rows: WeightRows, largest_norms: Floats) -> Balance:
    """Draw up a step's balance.

    ``largest_norms`` are each gradient's so far, as a measure of the terms that cancel in it.
    """
    gradients = rows.gradients_at(step)
    norms = np.sqrt(gradients.unclipped_squares())
    specs = step.plan.rows.index
    dtypes = [specs[number].dtype if number >= 0 else "" for number in rows.gradients.tolist()]
    is_wide = np.array([ROUNDING.get(dtype, 1) < 1e-6 for dtype in dtypes], bool)
    is_wide &= rows.rounding < 1e-6
    slack = np.where(is_wide, _TOLERANCE, _TOLERANCE_IN_16_BITS) * norms
    slack += 4 * rows.rounding * largest_norms + np.finfo(np.float64).tiny

    produced, is_clear = _produced(step, rows, norms, slack)
    with np.errstate(all="ignore"):
        received = gradients[f.RECEIVED] * norms / np.sqrt(gradients[f.SQUARES])
    is_judged = rows.are_known(step) & is_clear & (produced != 0)
    is_judged &= np.isfinite(produced) & np.isfinite(received) & ~gradients.is_missed()
    is_judged &= step.plan.rows.traits["carried_size"][rows.gradients] == 0
    is_judged &= ~np.isin(rows.values, list(step.plan.tied_to.values()))
    is_judged &= ~(rows.have_noise_for_gradient(gradients) | _were_clamped(gradients))
    produced, received = np.where(is_judged, produced, 1.0), np.where(is_judged, received, 1.0)
    return Balance(is_judged, produced, received, slack)


def _produced(
    step: MergedStep, rows: WeightRows, norms: Floats, slack: Floats
) -> tuple[Floats, Mask]:
    """Add up what the tensor-parallel ranks have produced, and say where it is clear how to.

    Ranks that hold the same weight have either produced the same gradient, which counts once, or
    each a term of it, as under sequence parallelism.
    """
    by_rank = step.shards[f.PRODUCED][:, rows.values]
    classes = step.plan.classes[:, rows.values]
    is_first = classes == np.arange(len(classes))[:, None]
    difference = abs(by_rank - np.take_along_axis(by_rank, classes, axis=0)).max(axis=0)
    are_copies = difference <= _SAME_ON_ALL_RANKS * norms
    produced = np.where(are_copies, (by_rank * is_first).sum(axis=0), by_rank.sum(axis=0))
    return produced, are_copies | (difference > slack)


def _were_clamped(gradients: Table) -> Mask:
    """Clipping by value, or of each weight's own norm, leaves gradients at one limit."""
    were_clamped = np.zeros(len(gradients), bool)
    extremes = np.maximum(gradients.largest_magnitude(), 0)
    for sizes in (extremes, np.sqrt(gradients[f.SQUARES])):
        limit = sizes.max(initial=0)
        if 0 < limit < np.inf:
            is_at_limit = sizes >= limit * (1 - 1e-4)
            is_round = abs(float(f"{limit:.1e}") / limit - 1) < 1e-4
            if is_round or np.count_nonzero(is_at_limit) > 2:
                were_clamped |= is_at_limit
    return were_clamped
