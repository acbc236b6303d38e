"""The rule ``replica_drift``: a weight whose copies differ. Merging alone would hide it."""

from __future__ import annotations

import collections
import enum

import numpy as np

from shardscope.alerts.context import AlertContext, and_others, with_advice
from shardscope.core.messages import on_ranks
from shardscope.core.report import Alert
from shardscope.core.table import Ints, Mask
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

_MAX_EXAMINED = 8
"""How many of a step's drifting weights get their ranks looked up."""
_NEAR = 0.05
_ADVICE = (
    "its gradient is not reduced over those ranks, they clip or update it differently, or a bit has"
    " flipped",
    "the reduction of that gradient, and then those ranks' hardware",
)
_FROM_THE_START = (
    "the copies had drifted apart in the checkpoint, or were initialised from different seeds",
    "how it is loaded and broadcast, or if it is a shard, say so with placements=",
)


class _Axis(enum.Enum):
    DATA = "data-parallel ranks"
    TENSOR = "tensor-parallel ranks"
    TIED = "tied pipeline stages"


class ReplicaDrift:
    evidence = ("replica_checksums",)
    reads_left_out_rows = True
    """Copies that differ from the start are left out, since none of them is the model's."""

    def __init__(self) -> None:
        self._drifting: set[tuple[int, _Axis]] = set()

    def check(self, context: AlertContext) -> list[Alert]:
        if context.past.was_nonfinite:  # NaNs differ in their bits.
            return []
        new = self._newly_drifting(context.step)
        in_order = sorted(new, key=context.step.plan.rows.position.__getitem__)

        # Weights that differ on the same ranks share one alert.
        by_ranks: dict[tuple[int, ...], list[tuple[int, str]]] = {}
        for number in in_order[:_MAX_EXAMINED]:
            found = _odd_ranks(context, number)
            if found is not None:
                ranks, verdict = found
                by_ranks.setdefault(ranks, []).append((number, verdict))

        alerts = []
        unexamined = len(in_order[_MAX_EXAMINED:])
        for ranks, [(first, verdict), *rest] in by_ranks.items():
            name = context.step.plan.name_of(first)
            axes = " and ".join(axis.value for axis in new[first])
            others = and_others(1 + len(rest) + unexamined)
            headline = f"weight {name}{others} differs from its copies, {on_ranks(ranks)}"
            details = [f"It should be identical across {axes}, and {verdict}"]
            advice = _FROM_THE_START if context.step.plan.is_withheld[first] else _ADVICE
            message = with_advice(headline, *advice, details)
            unexamined = 0
            alerts.append(context.alert("replica_drift", first, ranks, message))
        return alerts

    def _newly_drifting(self, step: MergedStep) -> dict[int, list[_Axis]]:
        found = _differences(step)
        known, self._drifting = self._drifting, set(found)
        # Once replicas within one model differ, their gradients do, and all the others follow.
        is_spreading = any(axis is _Axis.TENSOR for _, axis in known & self._drifting)
        new: dict[int, list[_Axis]] = {}
        for number, axis in dict.fromkeys(found):
            if (number, axis) not in known and not (is_spreading and axis is _Axis.TENSOR):
                new.setdefault(number, []).append(axis)
        return new


def _differences(step: MergedStep) -> list[tuple[int, _Axis]]:
    """The weights whose copies differ, with the axis along which they do."""
    plan, parts = step.plan, step.parts
    over_data = plan.is_weight & (step.shards[f.IMBALANCE] != 0).any(axis=0)
    checksums = step.shards[f.CHECKSUM]
    over_tp = plan.is_weight & step.shards.has_elements().all(axis=0)
    over_tp &= (checksums != np.take_along_axis(checksums, _classes(step), axis=0)).any(axis=0)

    found = [(number, _Axis.DATA) for number in np.flatnonzero(over_data).tolist()]
    found += [(number, _Axis.TENSOR) for number in np.flatnonzero(over_tp).tolist()]
    for copy, original in plan.tied_to.items():
        if parts[f.CHECKSUM][copy] != parts[f.CHECKSUM][original]:
            found.append((original, _Axis.TIED))
    is_unknown = parts.is_missed() | (plan.is_withheld & ~_are_unequal_replicas(step))
    return [(number, axis) for number, axis in found if not is_unknown[number]]


def _classes(step: MergedStep) -> Ints:
    """The first rank that should hold the same values, as ``[tensor-parallel rank, row]``."""
    return np.where(_are_unequal_replicas(step), 0, step.plan.classes)


def _are_unequal_replicas(step: MergedStep) -> Mask:
    """The weights that are left out because they are said to be replicas, and have never been.

    Megatron says so of any weight that it has not marked, so there the copies also have to be
    closer than two shards would be.
    """
    plan, shards = step.plan, step.shards
    is_unequal = np.zeros(len(step.parts), bool)
    if step.layout.doubt is not None:
        return is_unequal
    for number in np.flatnonzero(plan.is_withheld & plan.is_weight).tolist():
        resolved, hint = plan.resolved[number], plan.rows.index[number].hint
        if resolved is not None and resolved.is_unequal_replica and hint is not None:
            copies = shards.at(slice(None), number)
            is_unequal[number] = hint.is_declared or copies.is_close(copies.at(0), _NEAR).all()
    return is_unequal


def _odd_ranks(context: AlertContext, number: int) -> tuple[tuple[int, ...], str] | None:
    """Find the ranks that differ from their majority, or all holders of a piece that has none.

    The words that come with them say which of the two it is. None means that all ranks agree.
    """
    plan, grid = context.step.plan, context.step.grid
    original = plan.tied_to.get(number, number)
    copies = [copy for copy, source in plan.tied_to.items() if source == original]
    fetched = context.fetch_rank_rows([original, *copies])
    if fetched is None:
        return (), "its checksums differ"
    context.rows_by_rank[original] = fetched.table.at(slice(None), slice(None), 0)

    # Ranks are compared if they hold the same piece as the original's holder in their position.
    is_held = fetched.table.has_elements()
    first_of_stage = plan.rows.pipeline_rank[plan.rows.index[original].stage] * grid.tp
    classes = _classes(context.step)[:, number]
    holders: dict[int, list[tuple[float, int]]] = {}
    for model_index, data_index, copy in np.argwhere(is_held).tolist():
        place = (model_index, data_index, copy)
        tp_index = classes[model_index % grid.tp]
        counterpart = (first_of_stage + tp_index, data_index, 0)
        piece = fetched.pieces[counterpart if is_held[counterpart] else place]
        rank = grid.grid[model_index][data_index]
        holders.setdefault(piece, []).append((fetched.table[f.CHECKSUM][place], rank))

    odd = set()
    verdict = "the rest agree with each other"
    for group in holders.values():
        [(usual, votes)] = collections.Counter(checksum for checksum, _ in group).most_common(1)
        if 2 * votes > len(group):
            odd |= {rank for checksum, rank in group if checksum != usual}
        else:
            odd |= {rank for _, rank in group}
            verdict = "no majority shows which copy is right"
    return (tuple(sorted(odd)), verdict) if odd else None
