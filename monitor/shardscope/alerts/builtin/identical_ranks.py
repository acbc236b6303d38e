"""The rule ``identical_ranks``: replicas with the same data, and shards that are copies."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable

import numpy as np

from shardscope.alerts.context import AlertContext, and_others, require_patience, with_advice
from shardscope.core import kinds
from shardscope.core.messages import on_ranks
from shardscope.core.report import Alert
from shardscope.core.steps import RankRows
from shardscope.core.table import Mask, Table
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

_CONTENT = (f.COUNT, f.CHECKSUM, f.SUM, f.SQUARES, f.MAX, f.NEGMIN)
_LOOK_EVERY = 100
"""The measured steps between two looks at each replica's batch, while nothing is suspected."""
_FIRST_ROWS = 3
_MAX_FETCHED = 16384
"""The most rows times ranks to fetch for FSDP's shards. At least eight weights are looked at."""
_KEYS_OR_VALUES = re.compile(r"(^|[._])w?(k|v|kv|key|value)(_proj)?\.[^.]+$")
"""Key and value heads are repeated on purpose where there are more ranks than heads."""
_ONE_SEED = (
    "each rank has drawn its shard from the same seed, so the layer has fewer distinct units than"
    " it seems"
)
_OWN_SEEDS = "that each shard has its own seed, or is cut out of one whole tensor"


class IdenticalRanks:
    evidence = ("replica_checksums", "batch_fingerprints")
    reads_left_out_rows = True
    """Shards that are copies are left out for that very reason."""

    def __init__(self, patience: int = 5) -> None:
        self._patience = require_patience(patience)
        self._has_seen_weights = False
        self._steps = 0
        self._twins: frozenset[int] = frozenset()
        """The replicas that have had another one's batch at the latest steps."""
        self._batches: list[Hashable] = []
        """The batch that the first of those replicas had at each of those steps."""
        self._is_reported = False

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        if step.layout.doubt is not None or step.grid.size == 1 or context.is_nonfinite:
            return []
        alerts = []
        if not self._has_seen_weights and context.weights.are_known(step).any():
            self._has_seen_weights = True  # Different gradients may pull the copies apart.
            alerts += _copied_shards(context)
        elif not self._has_seen_weights and _are_copies_throughout(context):
            self._has_seen_weights = True
            alerts.append(_copies_throughout_alert(context))
        if step.grid.dp > 1 and not self._is_reported:
            alerts += self._same_data(context)
        return alerts

    def _same_data(self, context: AlertContext) -> list[Alert]:
        step = context.step
        numbers = _telling_rows(step)
        is_trained = (step.parts[f.LEARNING_RATE][context.weights.values] != 0).any()
        has_only_constants = not numbers and kinds.ACTIVATION in step.measured_kinds
        if has_only_constants or not is_trained:
            return []
        is_due = self._steps % _LOOK_EVERY == 0
        self._steps += 1
        last = step.parts.at(numbers[-2:])
        has_gradients = any(step.plan.rows.traits["runs_backward"][numbers])
        all_agree = has_gradients and (last[f.LARGEST_RMS] == -last[f.NEGATED_SMALLEST_RMS]).all()
        fetched = None
        if is_due or all_agree or self._twins:
            fetched = context.fetch_rank_rows(numbers or [0])
        if fetched is None:
            return []

        twins = _twin_replicas(fetched, step, has_rows=bool(numbers))
        same_results = _twins_among(_results(fetched, step)) if has_gradients else frozenset()
        twins = twins | same_results
        if not twins & self._twins:
            self._batches = []
        self._twins = twins
        if not twins:
            return []
        self._batches.append(tuple(fetched.batches[:, min(twins) * step.grid.cp].tolist()))
        del self._batches[: -self._patience]
        # Replicas may be given the same constant, and have their data in the labels.
        is_data = bool(same_results) or len(set(self._batches)) > 1
        if len(self._batches) < self._patience:
            return []
        if not is_data:
            self._twins = frozenset()
            return []
        self._is_reported = True
        return [_same_data_alert(context, twins, numbers)]


def _telling_rows(step: MergedStep) -> list[int]:
    """The first few activations, the last one, and its gradient."""
    rows, parts = step.plan.rows, step.parts
    is_varied = parts.is_varied() & ~parts.is_nonfinite() & ~rows.traits["is_of_expert"]
    is_varied &= rows.traits["is_flowing"]
    in_order = rows.order[is_varied[rows.order]]
    is_forward = rows.traits["is_forward"][in_order]
    forward, backward = in_order[is_forward], in_order[~is_forward]
    return [*forward[:_FIRST_ROWS].tolist(), *forward[-1:].tolist(), *backward[:1].tolist()]


def _contents(table: Table) -> bytes:
    return np.stack([table[field] for field in _CONTENT]).tobytes()


def _results(fetched: RankRows, step: MergedStep) -> list[Hashable]:
    """Each replica's last activation, and that one's gradient."""
    by_replica = np.split(np.arange(step.grid.data_size), step.grid.dp)
    return [
        _contents(fetched.table.at(slice(None), ranks, slice(-2, None))) for ranks in by_replica
    ]


def _twin_replicas(fetched: RankRows, step: MergedStep, *, has_rows: bool) -> frozenset[int]:
    """The replicas with the same inputs, and with an early activation in common.

    Inputs are not enough, since a model may be given the whole batch and take its own part. Dropout
    makes the later activations differ.
    """
    firsts = range(0, step.grid.data_size, step.grid.cp)
    twins: frozenset[int] = frozenset()
    for row in range(min(fetched.pieces.shape[-1], _FIRST_ROWS)):
        keys: list[Hashable] = []
        for index in firsts:
            batches = fetched.batches[:, index]
            values = _contents(fetched.table.at(slice(None), index, row)) if has_rows else b""
            keys.append((batches.tobytes(), values) if batches.any() else index)
        twins |= _twins_among(keys)
    return twins


def _twins_among(keys: list[Hashable]) -> frozenset[int]:
    counts = collections.Counter(keys)
    return frozenset(place for place, key in enumerate(keys) if counts[key] > 1)


def _same_data_alert(context: AlertContext, twins: frozenset[int], numbers: list[int]) -> Alert:
    step, grid = context.step, context.step.grid
    is_twin = np.isin(np.arange(grid.data_size) // grid.cp, list(twins))
    ranks = context.ranks_where(np.tile(is_twin, (grid.model_size, 1)))
    seen = f"{len(twins):,} of the {grid.dp:,} data-parallel replicas see the same data as another"
    if len(twins) == grid.dp:
        seen = "each data-parallel replica sees the same data as another"
    message = with_advice(
        f"{seen}, {on_ranks(ranks)}",
        "the data is not split by the data-parallel rank, so the batch is smaller than it seems",
        "the sampler's rank and number of replicas, and the seed of the data loader",
    )
    if not numbers:
        return Alert(step.number, "identical_ranks", "", "", ranks, message)
    return context.alert("identical_ranks", numbers[0], ranks, message)


def _are_copies_throughout(context: AlertContext) -> bool:
    """Whether every shard is a copy, so that nothing shows which weights are shards."""
    step = context.step
    placements = [step.plan.resolved[number] for number in context.weights.values.tolist()]
    if not any(placement is not None and placement.may_be_twin_shard for placement in placements):
        return False
    is_telling = step.plan.rows.traits["is_forward"] & step.parts.is_varied()
    squares = step.shards[f.SQUARES][:, is_telling]
    return bool(squares.size and (squares == squares[0]).all())


def _copies_throughout_alert(context: AlertContext) -> Alert:
    ranks = context.all_ranks()
    message = with_advice(
        f"the tensor-parallel ranks are copies of each other, {on_ranks(ranks)}",
        _ONE_SEED,
        _OWN_SEEDS,
        ["They work on one batch together, but all their weights and activations are equal"],
    )
    return Alert(context.step.number, "identical_ranks", kinds.WEIGHT, "", ranks, message)


def _copied_shards(context: AlertContext) -> list[Alert]:
    """Report shards that are copies, of weights that look random. Upcycling copies experts."""
    step, rows = context.step, context.weights
    whole, traits = rows.values_at(step), step.plan.rows.traits[rows.values]
    is_random = (whole[f.MAX] > 0) & (whole[f.NEGMIN] > 0) & ~whole.is_nonfinite()
    is_random &= ~(traits["is_of_expert"] | whole.is_missed())

    axis, ranks_of = "tensor-parallel", _copies_on_tp(context, is_random)
    if not ranks_of:
        is_split = is_random & traits["is_split_among_replicas"]
        axis, ranks_of = "data-parallel", _copies_on_dp(context, is_split)
    names = {number: step.plan.name_of(number) for number in ranks_of}
    numbers = [number for number, name in names.items() if not _KEYS_OR_VALUES.search(name)]
    if not numbers:
        return []
    first = min(numbers, key=step.plan.rows.position.__getitem__)
    message = with_advice(
        f"the {axis} shards of weight {names[first]}{and_others(len(ranks_of))} are copies,"
        f" {on_ranks(ranks_of[first])}",
        _ONE_SEED,
        _OWN_SEEDS,
    )
    return [context.alert("identical_ranks", first, ranks_of[first], message)]


def _copies_on_tp(context: AlertContext, is_candidate: Mask) -> dict[int, tuple[int, ...]]:
    """The ranks whose tensor-parallel shards are copies, for each weight's row that has any."""
    step, grid = context.step, context.step.grid
    if grid.tp == 1:
        return {}
    # Context-parallel ranks that are not declared hold equal weights too, but other activations.
    squares = step.shards[f.SQUARES][:, step.plan.rows.traits["is_forward"]]
    have_same_activations = 2 * (squares == squares[0]).all(axis=0).sum() >= squares.shape[1] > 0

    found = {}
    for number in context.weights.values[is_candidate].tolist():
        resolved, shards = step.plan.resolved[number], step.shards.at(slice(None), number)
        if resolved is None or len(set(resolved.classes)) == 1:
            continue
        if resolved.reason and not (resolved.may_be_twin_shard and have_same_activations):
            continue
        if resolved.reason and _only_clipping_differs(step, number):
            continue
        holders = [tp_rank for tp_rank in set(resolved.classes) if shards.at(tp_rank).is_varied()]
        twins = _twins_among([_contents(shards.at(tp_rank)) for tp_rank in holders])
        if twins:
            stage = step.plan.rows.pipeline_rank[step.plan.rows.index[number].stage]
            groups = [grid.grid[stage * grid.tp + holders[place]] for place in twins]
            found[number] = tuple(sorted(rank for group in groups for rank in group))
    return found


def _only_clipping_differs(step: MergedStep, weight: int) -> bool:
    """A replica looks like a shard if each rank clips its gradient by another norm."""
    number = step.plan.rows.index.gradient_of(weight)
    if number is None:
        return False
    gradients = step.shards.at(slice(None), number)
    are_alike = np.allclose(gradients[f.UNCLIPPED], gradients[f.UNCLIPPED][0], 1e-4, 0)
    return bool(are_alike and np.ptp(gradients[f.CLIPPING_NORM].clip(0)) > 0)


def _copies_on_dp(context: AlertContext, is_candidate: Mask) -> dict[int, tuple[int, ...]]:
    """The ranks whose shards are copies, for weights that the replicas split, as under FSDP."""
    step, grid = context.step, context.step.grid
    numbers = context.weights.values[is_candidate]
    by_size = numbers[np.argsort(-step.parts[f.COUNT][numbers], kind="stable")]
    chosen = by_size[: max(_MAX_FETCHED // grid.size, 8)].tolist()
    fetched = context.fetch_rank_rows(chosen) if chosen and grid.data_size > 1 else None
    if fetched is None:
        return {}
    is_holder = fetched.table.is_varied() & (fetched.table[f.PREFERENCE] > -np.inf)
    found = {}
    for place, number in enumerate(chosen):
        holders: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
        for model_index, data_index in np.argwhere(is_holder[..., place]).tolist():
            at = (model_index, data_index, place)
            rank = grid.grid[model_index][data_index]
            holders[model_index, _contents(fetched.table.at(*at))][rank] = fetched.pieces[at]
        ranks: list[int] = []
        for piece_by_rank in holders.values():
            if len(set(piece_by_rank.values())) > 1:  # Different pieces have the same contents.
                ranks += piece_by_rank
        if ranks:
            found[number] = tuple(sorted(ranks))
    return found
