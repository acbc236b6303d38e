"""The rule ``rank_outlier``: a replica whose activations or gradients are far from its peers'."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shardscope.alerts.builtin.sizes import MASSIVE_MARGIN, have_a_size, have_massive_values
from shardscope.alerts.context import AlertContext, require_patience, with_advice
from shardscope.core import kinds
from shardscope.core.messages import name_ranks, name_some, on_ranks
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Ints, Mask, Table, grown
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

_FETCHED_ROWS = 4
_MIN_ELEMENTS = 8
"""The elements that a row needs on each replica. The size of fewer is mere chance."""
_FLOOR = 1e-30
_WARMUP = 8
_STEADY = math.log(1.5)
_TIMES_USUAL = 3
_FADING = 0.99
_LOOK_AGAIN = 16
"""The measured steps between two looks at the ranks, while a reported outlier lasts."""


class _Finding(NamedTuple):
    number: int
    places: Mask
    """Where the outliers are, as ``[model index, replica]``."""
    rms: float
    peers_rms: float

    @property
    def replicas(self) -> frozenset[int]:
        return frozenset(np.flatnonzero(self.places.any(axis=0)).tolist())


class RankOutlier:
    """The rule. A step brings only the largest and the smallest rms among the replicas. Each
    replica's is fetched when those two are ``factor`` apart, and much further than is usual.

    One step is enough where the replicas had agreed closely. Otherwise the same replica has to
    stand out ``patience`` times in a row.
    """

    def __init__(self, factor: float = 6.0, patience: int = 5) -> None:
        if not factor > 1:
            raise ValueError("factor must be above 1")
        self._threshold = math.log(factor)
        self._patience = require_patience(patience)
        self._usual_spread = np.zeros(0, np.float32)
        """Each row's usual spread among the replicas. It is a logarithm, as is the usual size."""
        self._usual_size = np.zeros(0, np.float32)
        self._steps = 0
        self._suspects: frozenset[int] = frozenset()
        self._streak = 0
        self._unproven: tuple[Ints, Floats] | None = None
        """The rows and their spreads when the suspicion began."""
        self._reported: set[int] = set()
        self._calm_steps = 0

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        if step.grid.dp == 1 or context.is_nonfinite or context.past.was_nonfinite:
            return []
        is_judged, largest, spread = _spreads(step)
        if not is_judged.any():
            return []
        self._steps += 1
        usual = self._usual_spread = grown(self._usual_spread, len(spread), 0)
        self._usual_size = grown(self._usual_size, len(spread), np.nan)
        least = self._threshold + MASSIVE_MARGIN * have_massive_values(step.parts, step.plan)
        is_wide = is_judged & (spread > np.maximum(least, _TIMES_USUAL * usual))
        if not is_wide.any():
            self._drop_suspicion()
            usual[is_judged] = np.maximum(_FADING * usual, spread)[is_judged]
            self._usual_size[is_judged] = largest[is_judged]
            self._calm_steps += 1
            if self._calm_steps > _LOOK_AGAIN:
                self._reported.clear()
            return []

        self._calm_steps = 0
        if self._reported and not self._streak and self._steps % _LOOK_AGAIN:
            return []
        wide = step.plan.rows.order[is_wide[step.plan.rows.order]]
        finding = self._examine(context, wide[:_FETCHED_ROWS].tolist())
        if finding is None or not finding.replicas & self._suspects:
            self._drop_suspicion()
            self._unproven = (wide, spread[wide])
        if finding is None:
            self._drop_suspicion()
            return []
        self._suspects, self._streak = finding.replicas, self._streak + 1

        was_steady = self._steps > _WARMUP and 0 < usual[finding.number] < _STEADY
        is_sudden = was_steady and finding.rms > finding.peers_rms
        if is_sudden:
            self._unproven = None
        is_explained = any(not alert.handled for alert in context.alerts)
        is_first_sight = is_sudden and self._streak == 1 and not is_explained
        if not is_first_sight and self._streak < self._patience:
            return []
        alert = _alert(context, finding, self._streak)
        self._reported |= finding.replicas
        self._unproven = None
        self._drop_suspicion()
        return [alert]

    def _drop_suspicion(self) -> None:
        """End the suspicion. If it was unfounded, such a spread is usual for its rows."""
        if self._unproven is not None and not self._reported:
            numbers, spreads = self._unproven
            self._usual_spread[numbers] = np.maximum(self._usual_spread[numbers], spreads / 2)
        self._suspects, self._streak, self._unproven = frozenset(), 0, None

    def _examine(self, context: AlertContext, numbers: list[int]) -> _Finding | None:
        """The first of these rows in which some replicas that have not been reported stand out."""
        fetched, step = context.fetch_rank_rows(numbers), context.step
        if fetched is None:
            return None
        for place, number in enumerate(numbers):
            by_rank = fetched.table.at(..., place, slice(None))
            all_sizes, all_counts = _by_replica(by_rank, step)
            places = np.zeros(all_sizes.shape, bool)
            rms = peers_rms = 0.0
            for model_index in np.flatnonzero((all_counts > 0).sum(axis=1) > 1).tolist():
                sizes, counts = all_sizes[model_index], all_counts[model_index]
                peer = self._typical_replica(sizes, number)
                threshold = np.full(len(sizes), self._threshold)
                if step.plan.rows.traits["runs_backward"][number]:  # A shorter batch's are larger.
                    threshold += abs(np.log(np.maximum(counts, 1) / counts[peer]))
                places[model_index] = abs(sizes - sizes[peer]) > threshold
                places[model_index, list(self._reported)] = False
                if places[model_index].any():
                    rms, peers_rms = math.exp(sizes[places[model_index]][0]), math.exp(sizes[peer])
            if places.any():
                context.rows_by_rank[number] = by_rank
                return _Finding(number, places, rms, peers_rms)
        return None

    def _typical_replica(self, sizes: Floats, number: int) -> int:
        """The median replica. Of two middle ones, that which has moved less, or the smaller."""
        ordered = np.argsort(sizes)[: np.count_nonzero(~np.isnan(sizes))]
        lower, upper = ordered[(len(ordered) - 1) // 2], ordered[len(ordered) // 2]
        before = self._usual_size[number]
        is_upper_nearer = abs(sizes[upper] - before) < abs(sizes[lower] - before)
        return int(upper if is_upper_nearer or sizes[lower] <= math.log(_FLOOR) else lower)


def _spreads(step: MergedStep) -> tuple[Mask, Floats, Floats]:
    """Which rows are judged, their largest size, and how far the smallest is from that."""
    traits, parts, shards = step.plan.rows.traits, step.parts, step.shards
    is_judged = traits["is_flowing"] & ~(traits["is_loss"] | traits["is_of_expert"])
    is_judged &= have_a_size(parts, step.plan) & (parts[f.COUNT] >= _MIN_ELEMENTS * step.grid.dp)
    largest = np.log(np.maximum(shards[f.LARGEST_RMS], _FLOOR))
    smallest = np.log(np.maximum(-shards[f.NEGATED_SMALLEST_RMS], _FLOOR))
    return is_judged, largest.max(axis=0), np.maximum((largest - smallest).max(axis=0), 0)


def _by_replica(by_rank: Table, step: MergedStep) -> tuple[Floats, Floats]:
    """Sizes and counts as ``[model index, replica]``. The parts of a sequence differ by nature."""
    shape = (step.grid.model_size, step.grid.dp, step.grid.cp)
    squares = by_rank[f.SQUARES].reshape(shape).sum(axis=-1)
    counts = by_rank[f.COUNT].reshape(shape).sum(axis=-1)
    with np.errstate(invalid="ignore"):
        return np.log(np.maximum(np.sqrt(squares / counts), _FLOOR)), counts


def _alert(context: AlertContext, finding: _Finding, steps: int) -> Alert:
    step = context.step
    kind, name = step.plan.kind_of(finding.number), step.plan.name_of(finding.number)
    ranks = context.ranks_where(np.repeat(finding.places, step.grid.cp, axis=1))
    hosts = list(dict.fromkeys(context.run.hosts.get(rank, "unknown") for rank in ranks))
    size = "all zeros"
    if finding.rms > 2 * _FLOOR:
        size = f"{finding.rms / finding.peers_rms:.3g} times as large as on its peers"
    headline = f"{kind} {name} is {size}, {on_ranks(ranks)}"
    noun = "host" if len(hosts) == 1 else "hosts"
    details = [
        f"That is on {name_ranks(ranks)} ({noun} {name_some(hosts)})",
        f"The peers' rms is {finding.peers_rms:.3g}",
    ]
    if steps > 1:
        details[-1] += f", and it has stood out for {steps} measured steps"
    if step.grid.dp == 2:
        details.append("With two replicas, it may be the other one that is wrong")
    cause = "bad data on that replica, or a machine that computes wrongly"
    if kind in kinds.BACKWARD:
        cause = "bad labels or another loss scale there, or a machine that computes wrongly"
    check = "its batches, and whether the fault stays with the host when the job is moved"
    message = with_advice(headline, cause, check, details)
    return Alert(step.number, "rank_outlier", kind, name, ranks, message)
