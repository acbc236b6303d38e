"""From a tensor's evidence, its gradient's, and what is claimed of it, to its placement.

| Values | Gradients | Placement |
|---|---|---|
| Equal | Equal | Replicated |
| Differ | Differ | Sharded. Ranks that hold the same shard count once |
| Differ | Equal | A partial sum. Its gradient is replicated |
| Equal | Differ | Replicated, with a gradient that is still to be reduced |

The rest of this module is about gradients that cannot tell, and shards that start equal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.placement import Placement, PlacementHint, Source
from shardscope.core.rows import RowSpec
from shardscope.merge.collectives import NextCollective
from shardscope.merge.comparison import Classes, Evidence, splits
from shardscope.merge.surroundings import Surroundings

_PARTIAL_SUM = "it is a partial sum, whose max, min and norm say nothing about the whole sum's"
_UNEQUAL_WHOLES = (
    "it differs between tensor-parallel ranks but cannot be a shard, like a partial sum"
)
_UNEQUAL_REPLICAS = (
    "it should be replicated but differs between tensor-parallel ranks, like a partial sum. If it"
    " is a shard, say so with placements="
)
_UNREDUCED = (
    "it differs between tensor-parallel ranks that hold the same tensor, so it is a partial sum"
    " that is still to be reduced"
)
_UNMATCHED_CALLS = (
    "its module is called in several places, which are not the same on all tensor-parallel ranks;"
    " give each place a module of its own, or pass placements="
)
_SHARD_OR_PARTIAL = (
    "it differs between tensor-parallel ranks, and nothing shows whether it is a shard or a partial"
    " sum; say which with placements="
)
_SHARD_OR_REPLICA = (
    "it is equal on the tensor-parallel ranks, but may be a shard that started equal, as it does"
    " when ranks share a seed; say which with placements="
)
_SAME_OR_ALIKE = (
    "it is equal on the tensor-parallel ranks, and nothing shows whether they have the same heads"
    " and tokens or different ones; say which with placements=, under a glob that starts with the"
    " kind"
)
_NOTHING_SPLIT = (
    "the ranks work on one batch together, but all their weights are equal. If they split the"
    " sequence, pass group=shardscope.ProcessGroup(cp_degree=...). If they hold shards that started"
    " equal, as they do when ranks share a seed, say which with placements="
)
_LOCAL_EXPERTS = (
    "the ranks hold different weights under its name and give them different tokens, as with"
    " experts; give those their global names, for example as keys of a ModuleDict"
)


class ResolvedPlacement(NamedTuple):
    classes: Classes
    source: Source
    is_settled: bool = True
    """If not, the next step's evidence decides anew."""
    reason: str = ""
    """Why the row is left out, if it is."""
    is_partial: bool = False
    is_assumed: bool = False
    """Whether it is taken for a shard only because nothing speaks against that."""

    @property
    def may_be_twin_shard(self) -> bool:
        """Whether it is left out because all ranks hold the same, as twin shards would."""
        return self.reason in (_SHARD_OR_REPLICA, _NOTHING_SPLIT)

    @property
    def description(self) -> str:
        if self.is_partial:
            return Placement.PARTIAL.value if self.reason else "partial, and added up"
        if self.reason:
            return "unknown"
        distinct = len(set(self.classes))
        if distinct == 1:
            return Placement.REPLICATED.value
        if distinct < len(self.classes):
            return f"sharded, with {distinct} distinct shards"
        return "assumed sharded" if self.is_assumed else Placement.SHARDED.value


class Case(NamedTuple):
    """A row, and everything that is known about it."""

    number: int
    spec: RowSpec
    values: Evidence
    gradient: Evidence | None
    surroundings_of_stage: Callable[[int], Surroundings]

    @property
    def surroundings(self) -> Surroundings:
        return self.surroundings_of_stage(self.spec.stage)

    @property
    def telling_gradient(self) -> Evidence | None:
        return self.gradient if self.gradient is not None and self.gradient.is_telling else None


def as_claimed(hint: PlacementHint, ranks: int) -> ResolvedPlacement:
    if hint.placement is Placement.PARTIAL:
        return _partial(ranks, _PARTIAL_SUM)._replace(source=hint.source, is_settled=True)
    if hint.placement is Placement.REPLICATED:
        return ResolvedPlacement((0,) * ranks, hint.source)
    return ResolvedPlacement(hint.classes or _apart(ranks), hint.source)


def decide(case: Case) -> ResolvedPlacement:
    """For a row that inherits nothing."""
    spec, values = case.spec, case.values
    ranks = len(values.classes)
    if spec.carried_size:
        return _partial(ranks, "")._replace(source=spec.hint.source if spec.hint else Source.USER)
    if spec.hint is not None:
        return _check_claim(spec.hint, case)
    if case.surroundings.is_in_expert(spec):
        return _unknown(ranks, _LOCAL_EXPERTS)._replace(is_settled=True)
    if case.surroundings.has_nothing_split:
        return _unknown(ranks, _NOTHING_SPLIT)
    if not values.is_on_all_ranks:
        if spec.call:
            return _unknown(ranks, _UNMATCHED_CALLS)
        return _compared(values.classes, is_settled=False)
    if not values.is_finite:
        return _compared(values.classes, is_settled=False)
    if spec.kind in kinds.DERIVED:
        return _decide_derived(case)
    return _decide_equal(case) if values.is_equal else _decide_unequal(case)


def derive(parent: ResolvedPlacement, spec: RowSpec, own: Evidence) -> ResolvedPlacement:
    """For a gradient, an update or optimizer state, from its tensor's placement."""
    ranks = len(own.classes)
    if parent.is_partial and spec.kind in kinds.BACKWARD:  # Every term gets the sum's gradient.
        is_shared = len(set(own.classes)) < ranks
        classes = own.classes if is_shared else (0,) * ranks
        parent = ResolvedPlacement(classes, parent.source, parent.is_settled)
    if parent.reason or parent.classes == _apart(ranks):
        return parent
    is_comparable = own.is_finite and own.is_on_all_ranks
    if is_comparable and splits(own.classes, parent.classes):
        return _partial(ranks, _UNREDUCED)
    return parent._replace(is_settled=parent.is_settled and is_comparable and own.is_telling)


def _check_claim(hint: PlacementHint, case: Case) -> ResolvedPlacement:
    values, gradient = case.values, case.telling_gradient
    ranks = len(values.classes)
    claimed = as_claimed(hint, ranks)
    if hint.placement is Placement.PARTIAL:
        return claimed
    if hint.placement is Placement.SHARDED and hint.is_declared:
        return claimed
    if not (values.is_finite and values.is_on_all_ranks):
        return claimed._replace(is_settled=False)
    if hint.placement is Placement.REPLICATED:
        if not values.is_equal:
            return _partial(ranks, _UNEQUAL_REPLICAS)
        is_weight = case.spec.kind == kinds.WEIGHT  # Even a constant one, so that drift shows.
        return claimed._replace(is_settled=values.is_varied or is_weight)

    around = case.surroundings
    if around.has_twin_shards and not _is_shared_by_some(values):
        return claimed
    if values.is_equal:
        # Where other weights differ, twin shards would get different gradients.
        has_equal_gradients = gradient is not None and gradient.is_equal
        is_replica = has_equal_gradients and around.has_unequal_weights and not hint.is_confirmed
        if is_replica and not values.is_zero:
            return _compared(values.classes)
        return claimed._replace(is_settled=gradient is not None or hint.is_confirmed)
    if case.spec.kind in kinds.FORWARD and gradient and splits(values.classes, gradient.classes):
        sums = (NextCollective.SUM_OF_ITS_SIZE, NextCollective.SUM)
        if around.collectives.after(case.number) in sums:
            return _partial(ranks, _PARTIAL_SUM)._replace(is_settled=True)
    if _is_shared_by_some(values):
        return _compared(values.classes, is_settled=values.is_varied)
    return claimed


def _decide_derived(case: Case) -> ResolvedPlacement:
    """Attention and routers have no partial sums. Ranks differ by their heads or their tokens."""
    values = case.values
    if values.is_equal and (not values.is_varied or case.surroundings.has_twin_shards):
        return _unknown(len(values.classes), _SAME_OR_ALIKE)
    return _compared(values.classes, is_settled=values.is_varied)


def _decide_equal(case: Case) -> ResolvedPlacement:
    spec, values, gradient = case.spec, case.values, case.telling_gradient
    around, ranks = case.surroundings, len(values.classes)
    if around.is_in_symmetric_module(spec) and (gradient is None or values.is_identical):
        return _unknown(ranks, _SHARD_OR_REPLICA)
    if gradient is None:
        has_zero_gradient = case.gradient is not None and case.gradient.is_zero
        is_sure = values.is_varied and values.is_identical and not has_zero_gradient
        return _compared(values.classes, is_settled=is_sure)
    if gradient.is_equal:
        return _compared(values.classes, is_settled=not values.is_zero or spec.kind == kinds.WEIGHT)

    # The gradients differ. They are a replica's that are not reduced yet, or twin shards' own.
    as_shards = _compared(gradient.classes, is_settled=False)
    as_replica = _compared(values.classes, is_settled=False)
    if spec.kind != kinds.WEIGHT:
        if values.is_zero:
            return as_shards
        if around.has_twin_shards:
            return _unknown(ranks, _SHARD_OR_REPLICA)
        return as_replica._replace(is_settled=values.is_varied and around.has_unequal_weights)
    if not values.is_identical:  # Their gradients have begun to pull them apart.
        return as_shards
    if around.has_sharded_sibling(spec):  # A bias that starts constant, or that was drawn alike.
        return as_replica._replace(is_settled=True) if values.is_varied else as_shards
    if values.is_zero and not around.has_sharded_output(spec):  # Such as a LoRA's second matrix.
        return as_shards
    if around.explains_unequal_gradients(spec):
        return as_replica
    return _unknown(ranks, _SHARD_OR_REPLICA) if around.communicates else as_replica


def _decide_unequal(case: Case) -> ResolvedPlacement:
    spec, values, gradient = case.spec, case.values, case.telling_gradient
    around, ranks = case.surroundings, len(values.classes)
    as_shards = _compared(values.classes, is_settled=values.is_varied)
    if spec.is_unsplit:
        return _partial(ranks, _UNEQUAL_WHOLES)._replace(is_settled=True)
    if around.collectives.is_summed_next(case.number):  # Even if a mask makes its gradients differ.
        return _partial(ranks, _PARTIAL_SUM)._replace(is_settled=True)
    if around.collectives.sum_has_unequal_gradients(case.number):
        gradient = None
    if gradient is not None and not splits(values.classes, gradient.classes):
        return as_shards
    if spec.kind not in kinds.FORWARD:
        # Every rank adds its own bias to a partial sum, for example.
        is_term = gradient is not None and gradient.is_varied and not around.has_twin_shards
        return _partial(ranks, _PARTIAL_SUM) if is_term else as_shards

    collective = around.collectives.after(case.number)
    if collective in (NextCollective.NONE, NextCollective.NO_SUM):
        return as_shards  # A loss such as sum() gives all tokens the same gradient.
    if gradient is not None and gradient.is_varied:
        is_far = collective is NextCollective.UNWATCHED and not spec.precedes_collective
        if around.has_twin_shards or is_far or collective is NextCollective.UNCLEAR:
            return _unknown(ranks, _SHARD_OR_PARTIAL)
        return _partial(ranks, _PARTIAL_SUM)._replace(is_settled=True)
    if collective is NextCollective.SUM_OF_ITS_SIZE:
        return _partial(ranks, _SHARD_OR_PARTIAL)
    if collective is NextCollective.SUM and around.collectives.may_contract_a_shard(case.number):
        return _unknown(ranks, _SHARD_OR_PARTIAL)
    if collective is NextCollective.UNWATCHED and spec.precedes_collective and case.gradient:
        return _unknown(ranks, _SHARD_OR_PARTIAL)
    may_tell_later = case.gradient is not None and not case.gradient.is_telling
    return as_shards._replace(is_settled=values.is_varied and not may_tell_later, is_assumed=True)


def _is_shared_by_some(values: Evidence) -> bool:
    return 1 < len(set(values.classes)) < len(values.classes)


def _apart(ranks: int) -> Classes:
    return tuple(range(ranks))


def _compared(classes: Classes, is_settled: bool = True) -> ResolvedPlacement:
    return ResolvedPlacement(classes, Source.COMPARISON, is_settled)


def _unknown(ranks: int, reason: str) -> ResolvedPlacement:
    return ResolvedPlacement(_apart(ranks), Source.COMPARISON, False, reason)


def _partial(ranks: int, reason: str) -> ResolvedPlacement:
    return _unknown(ranks, reason)._replace(is_partial=True)
