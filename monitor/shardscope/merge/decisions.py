"""Decide a tensor's placement from its evidence, its gradient's, and what is claimed of it.

| Values | Gradients | Placement | Case |
|---|---|---|---|
| Equal | Equal | Replicated | ``_replica`` |
| Equal | Differ | Replicated, with a gradient still to be reduced | ``_unreduced_replica`` |
| Differ | Differ | Sharded. Ranks that hold the same shard count once | ``_shard`` |
| Differ | Equal | A partial sum. Its gradient is replicated | ``_partial_sum`` |

A *case* is a function that returns a placement, or None if it does not apply. The lists at the end
of this module put the cases in order, and the first that applies decides. The cases that the table
lacks are about claims, gradients that cannot tell, and shards that start equal (*twin shards*).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.placement import Placement, PlacementHint, Source
from shardscope.core.rows import Clue, RowSpec
from shardscope.merge.comparison import Classes, Evidence, splits
from shardscope.merge.surroundings import NextCollective, Split, Surroundings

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
_ADDED_BY_EACH = (
    "each tensor-parallel rank adds it to a partial sum, so the model's is the sum of their copies;"
    " add it once, after the all-reduce"
)
_SUMMED_LATER = (
    "the backward pass adds it up over the tensor-parallel ranks, as torch.distributed.nn does, so"
    " each rank may hold only a term; if it is the whole gradient, say so with placements="
)
_UNMATCHED_CALLS = (
    "its module is called in several places, which are not the same on all tensor-parallel ranks;"
    " give each place a module of its own, or pass placements="
)
_SHARD_OR_PARTIAL = (
    "it differs between tensor-parallel ranks, and nothing shows whether it is a shard or a partial"
    " sum; say which with placements="
)
_UNSEEN_TENSOR = (
    "it differs between tensor-parallel ranks, and the tensor that it is the gradient of has no"
    " values that would show whether it is a shard or a partial sum; say which with placements="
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
    """The decision on one row: which tensor-parallel ranks count once, or why none counts."""

    classes: Classes
    source: Source
    is_settled: bool = True
    """Whether the decision is final. Otherwise the next step's evidence decides anew."""
    reason: str = ""
    """Why the row is left out, if it is."""
    is_partial: bool = False
    is_assumed: bool = False
    """Whether the row is taken for a shard only because nothing speaks against that."""

    @property
    def may_be_twin_shard(self) -> bool:
        """Whether the row is left out because all ranks hold the same, as twin shards would."""
        return self.reason in (_SHARD_OR_REPLICA, _NOTHING_SPLIT)

    @property
    def is_unequal_replica(self) -> bool:
        """Whether the row is left out because it is claimed to be a replica, and is none."""
        return self.reason == _UNEQUAL_REPLICAS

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


class RowFacts:
    """One row, and everything that the cases may ask about it."""

    def __init__(
        self,
        number: int,
        spec: RowSpec,
        values: Evidence,
        gradient: Evidence | None,
        surroundings_of_stage: Callable[[int], Surroundings],
    ) -> None:
        self.number = number
        self.spec = spec
        self.values = values
        self.ranks = len(values.classes)
        self.gradient = gradient
        self.telling_gradient = gradient if gradient is not None and gradient.is_telling else None
        self._surroundings_of_stage = surroundings_of_stage

    @property
    def hint(self) -> PlacementHint:
        assert self.spec.hint is not None, "only the cases of a claimed row may ask"
        return self.spec.hint

    @property
    def stage(self) -> Surroundings:
        return self._surroundings_of_stage(self.spec.stage)

    @functools.cached_property
    def trusted_gradient(self) -> Evidence | None:
        """The telling gradient, unless the backward pass lacks a collective near this row."""
        if self.stage.collectives.sum_has_unequal_gradients(self.number):
            return None
        return self.telling_gradient

    @functools.cached_property
    def next_collective(self) -> NextCollective:
        return self.stage.collectives.after(self.number)


def decide(row: RowFacts) -> ResolvedPlacement:
    """Decide on a row that inherits no placement from another."""
    if row.spec.hint is not None:
        cases = _CASES_OF_A_CLAIM
    elif row.values.is_equal:
        cases = _CASES_OF_EQUAL_VALUES
    else:
        cases = _CASES_OF_DIFFERENT_VALUES
    for case in cases:
        placement = case(row)
        if placement is not None:
            return placement
    raise AssertionError("the last case of each list always applies")


def derive(
    parent: ResolvedPlacement, spec: RowSpec, values: Evidence, is_summed_later: bool
) -> ResolvedPlacement:
    """Decide on a gradient, an update or optimizer state, from its tensor's placement."""
    ranks = len(values.classes)
    is_of_replica = not parent.reason and parent.classes != _all_distinct(ranks)
    is_vouched_for = spec.hint is not None and spec.hint.source is not Source.STRUCTURE
    if is_summed_later and is_of_replica and not is_vouched_for:
        return _partial(ranks, _SUMMED_LATER, parent.is_settled)
    if parent.is_partial and spec.kind in kinds.BACKWARD:  # Every term gets the sum's gradient.
        is_shared = len(set(values.classes)) < ranks
        classes = values.classes if is_shared else (0,) * ranks
        parent = ResolvedPlacement(classes, parent.source, parent.is_settled)
    if parent.reason or parent.classes == _all_distinct(ranks):
        return parent
    is_comparable = values.is_finite and values.is_on_all_ranks
    if is_comparable and splits(values.classes, parent.classes):
        return _partial(ranks, _UNREDUCED)
    return parent._replace(is_settled=parent.is_settled and is_comparable and values.is_telling)


@functools.lru_cache
def as_claimed(hint: PlacementHint, ranks: int, is_settled: bool = True) -> ResolvedPlacement:
    if hint.placement is Placement.PARTIAL:
        return _partial(ranks, _PARTIAL_SUM, is_settled)._replace(source=hint.source)
    if hint.placement is Placement.REPLICATED:
        return ResolvedPlacement((0,) * ranks, hint.source, is_settled)
    return ResolvedPlacement(hint.classes or _all_distinct(ranks), hint.source, is_settled)


# Cases in which the values need not, or cannot, be compared.


def _sent_whole(row: RowFacts) -> ResolvedPlacement | None:
    """A small partial sum, whose terms are sent whole and added up, is not left out."""
    if not row.spec.carried_size:
        return None
    source = row.spec.hint.source if row.spec.hint else Source.USER
    return _partial(row.ranks, reason="")._replace(source=source)


def _stage_that_cannot_be_merged(row: RowFacts) -> ResolvedPlacement | None:
    stage = row.stage
    if stage.is_in_expert(row.spec):
        return _unknown(row.ranks, _LOCAL_EXPERTS, is_settled=True)
    return _unknown(row.ranks, _NOTHING_SPLIT) if stage.has_nothing_split else None


def _incomparable(row: RowFacts) -> ResolvedPlacement | None:
    """Values that are non-finite, or that some ranks lack, settle nothing."""
    if row.values.is_finite and row.values.is_on_all_ranks:
        return None
    if row.spec.call and not row.values.is_on_all_ranks:
        return _unknown(row.ranks, _UNMATCHED_CALLS)
    return _compared(row.values.classes, is_settled=False)


def _attention_or_router(row: RowFacts) -> ResolvedPlacement | None:
    """Attention and routers have no partial sums. Ranks differ by their heads or their tokens."""
    if row.spec.kind not in kinds.DERIVED:
        return None
    if row.values.is_equal and (not row.values.is_varied or row.stage.has_twin_shards):
        return _unknown(row.ranks, _SAME_OR_ALIKE)
    return _compared(row.values.classes, is_settled=row.values.is_varied)


# Cases of a claim. Evidence that contradicts the claim wins, and equal values never do.


def _claim_taken_on_trust(row: RowFacts) -> ResolvedPlacement | None:
    """A partial sum is never checked, nor a shard that the user or DTensor declares."""
    hint = row.hint
    is_declared_shard = hint.placement is Placement.SHARDED and hint.is_declared
    is_of_experts = row.spec.kind == kinds.EXPERT_OUTPUT  # merge/members.py checks those.
    if is_declared_shard or is_of_experts or hint.placement is Placement.PARTIAL:
        return as_claimed(hint, row.ranks)
    return None


def _claim_not_yet_checkable(row: RowFacts) -> ResolvedPlacement | None:
    if row.values.is_finite and row.values.is_on_all_ranks:
        return None
    return as_claimed(row.hint, row.ranks, is_settled=False)


def _claimed_replica(row: RowFacts) -> ResolvedPlacement | None:
    if row.hint.placement is not Placement.REPLICATED:
        return None
    if not row.values.is_equal:
        return _partial(row.ranks, _UNEQUAL_REPLICAS)
    is_weight = row.spec.kind == kinds.WEIGHT  # Even a constant one settles, so that drift shows.
    return as_claimed(row.hint, row.ranks, is_settled=row.values.is_varied or is_weight)


def _claimed_shard_that_may_be_twins(row: RowFacts) -> ResolvedPlacement | None:
    """Equal values contradict no claim: shards may share a seed, or start as one constant."""
    if row.values.is_equal or (row.stage.has_twin_shards and not _is_shared_by_some(row.values)):
        return as_claimed(row.hint, row.ranks)
    return None


def _claimed_shard_that_is_a_partial_sum(row: RowFacts) -> ResolvedPlacement | None:
    gradient = row.telling_gradient
    if row.spec.kind not in kinds.FORWARD or gradient is None:
        return None
    sums = (NextCollective.SUM_OF_ITS_SIZE, NextCollective.SUM)
    if splits(row.values.classes, gradient.classes) and row.next_collective in sums:
        return _partial(row.ranks, _PARTIAL_SUM, is_settled=True)
    return None


def _claimed_shard(row: RowFacts) -> ResolvedPlacement:
    if _is_shared_by_some(row.values):
        return _compared(row.values.classes, is_settled=row.values.is_varied)
    return as_claimed(row.hint, row.ranks)


# Cases of equal values.


def _in_symmetric_module(row: RowFacts) -> ResolvedPlacement | None:
    """A module that communicates, though all its weights are equal, may consist of twin shards."""
    has_not_drifted = row.telling_gradient is None or row.values.is_identical
    if has_not_drifted and row.stage.is_in_symmetric_module(row.spec):
        return _unknown(row.ranks, _SHARD_OR_REPLICA)
    return None


def _replica_without_gradient(row: RowFacts) -> ResolvedPlacement | None:
    if row.telling_gradient is not None:
        return None
    has_zero_gradient = row.gradient is not None and row.gradient.is_zero
    is_sure = row.values.is_varied and row.values.is_identical and not has_zero_gradient
    return _compared(row.values.classes, is_settled=is_sure)


def _equal_terms(row: RowFacts) -> ResolvedPlacement | None:
    """A weight with equal gradients that is added to a partial sum is added once by each rank."""
    gradient = row.telling_gradient
    if row.spec.kind != kinds.WEIGHT or gradient is None or not gradient.is_equal:
        return None
    is_summed = row.spec.clues & Clue.GOES_INTO_COLLECTIVE or row.stage.has_partial_output(row.spec)
    if is_summed and row.stage.has_sharded_sibling(row.spec):
        return _partial(row.ranks, _ADDED_BY_EACH, is_settled=True)
    return None


def _replica(row: RowFacts) -> ResolvedPlacement | None:
    if row.telling_gradient is None or not row.telling_gradient.is_equal:
        return None
    is_sure = not row.values.is_zero or row.spec.kind == kinds.WEIGHT
    return _compared(row.values.classes, is_settled=is_sure)


def _activation_with_different_gradients(row: RowFacts) -> ResolvedPlacement | None:
    if row.spec.kind == kinds.WEIGHT:
        return None
    if row.values.is_zero:
        return _sharded_like_its_gradient(row)
    if row.stage.has_twin_shards:
        return _unknown(row.ranks, _SHARD_OR_REPLICA)
    is_sure = row.values.is_varied and row.stage.has_unequal_weights
    return _compared(row.values.classes, is_settled=is_sure)


def _twin_shards_drifting_apart(row: RowFacts) -> ResolvedPlacement | None:
    return None if row.values.is_identical else _sharded_like_its_gradient(row)


def _bias_of_a_sharded_layer(row: RowFacts) -> ResolvedPlacement | None:
    """A bias that was drawn alike on all ranks is a replica. A constant one may be a shard."""
    if not row.stage.has_sharded_sibling(row.spec):
        return None
    if row.values.is_varied:
        return _compared(row.values.classes)
    return _sharded_like_its_gradient(row)


def _shard_that_starts_at_zero(row: RowFacts) -> ResolvedPlacement | None:
    """A LoRA's second matrix is an example."""
    if row.values.is_zero and not row.stage.has_sharded_output(row.spec):
        return _sharded_like_its_gradient(row)
    return None


def _unreduced_replica(row: RowFacts) -> ResolvedPlacement:
    """A weight's different gradients may be twin shards', unless something else explains them."""
    if not row.stage.communicates:
        return _compared(row.values.classes, is_settled=False)
    if not row.stage.explains_unequal_gradients(row.spec):
        return _unknown(row.ranks, _SHARD_OR_REPLICA)
    # The decision is final: the copies will drift apart, and then look like shards.
    split = row.stage.split_of_output(row.number)
    if row.values.is_varied or split in (Split.NONE, Split.TOKENS, Split.HEADS):
        return _compared(row.values.classes)
    if split is Split.FEATURES:
        return _sharded_like_its_gradient(row)
    return _unknown(row.ranks, _SHARD_OR_REPLICA, is_settled=True)


# Cases of different values.


def _gradient_of_unseen_tensor(row: RowFacts) -> ResolvedPlacement | None:
    """A gradient inherits its placement, so one that is here has a tensor without values. Alone,
    a shard's gradient looks just like that of a replica which is still to be reduced.
    """
    return _unknown(row.ranks, _UNSEEN_TENSOR) if row.spec.kind in kinds.GRADIENTS else None


def _certain_partial_sum(row: RowFacts) -> ResolvedPlacement | None:
    """The shape, or a sum that follows at once, decides even if a mask makes gradients differ."""
    if row.spec.is_unsplit:
        return _partial(row.ranks, _UNEQUAL_WHOLES, is_settled=True)
    if row.stage.collectives.is_summed_next(row.number):
        return _partial(row.ranks, _PARTIAL_SUM, is_settled=True)
    return None


def _shard(row: RowFacts) -> ResolvedPlacement | None:
    gradient = row.trusted_gradient
    if gradient is None or splits(row.values.classes, gradient.classes):
        return None
    return _compared(row.values.classes, is_settled=row.values.is_varied)


def _weight_without_different_gradients(row: RowFacts) -> ResolvedPlacement | None:
    """A weight with equal gradients is a term: every rank may add its own bias to a partial sum."""
    if row.spec.kind in kinds.FORWARD:
        return None
    gradient = row.trusted_gradient
    if gradient is not None and gradient.is_varied and not row.stage.has_twin_shards:
        return _partial(row.ranks, _PARTIAL_SUM)
    return _compared(row.values.classes, is_settled=row.values.is_varied)


def _shard_that_is_never_summed(row: RowFacts) -> ResolvedPlacement | None:
    """A shard may have equal gradients: a loss such as ``sum()`` gives all tokens the same."""
    if row.next_collective in (NextCollective.NONE, NextCollective.NO_SUM):
        return _compared(row.values.classes, is_settled=row.values.is_varied)
    return None


def _partial_sum(row: RowFacts) -> ResolvedPlacement | None:
    gradient, collective = row.trusted_gradient, row.next_collective
    if gradient is None or not gradient.is_varied:
        return None
    is_far = collective is NextCollective.UNWATCHED and not row.spec.precedes_collective
    if row.stage.has_twin_shards or is_far or collective is NextCollective.UNCLEAR:
        return _unknown(row.ranks, _SHARD_OR_PARTIAL)
    return _partial(row.ranks, _PARTIAL_SUM, is_settled=True)


def _possible_partial_sum(row: RowFacts) -> ResolvedPlacement | None:
    """The gradient cannot tell, and the next collective may add this tensor up."""
    collective = row.next_collective
    if collective is NextCollective.SUM_OF_ITS_SIZE:
        return _partial(row.ranks, _SHARD_OR_PARTIAL)
    if collective is NextCollective.SUM and row.stage.collectives.may_contract_a_shard(row.number):
        return _unknown(row.ranks, _SHARD_OR_PARTIAL)
    if collective is NextCollective.UNWATCHED and row.spec.precedes_collective and row.gradient:
        return _unknown(row.ranks, _SHARD_OR_PARTIAL)
    return None


def _assumed_shard(row: RowFacts) -> ResolvedPlacement:
    may_tell_later = row.gradient is not None and not row.gradient.is_telling
    is_settled = row.values.is_varied and not may_tell_later
    return ResolvedPlacement(row.values.classes, Source.COMPARISON, is_settled, is_assumed=True)


_Cases = tuple[Callable[[RowFacts], ResolvedPlacement | None], ...]

_CASES_OF_A_CLAIM: _Cases = (
    _sent_whole,
    _claim_taken_on_trust,
    _claim_not_yet_checkable,
    _claimed_replica,
    # What is left is a shard by Megatron's attributes or by the structure.
    _claimed_shard_that_may_be_twins,
    _claimed_shard_that_is_a_partial_sum,
    _claimed_shard,
)
_CASES_OF_ANY_VALUES: _Cases = (
    _sent_whole,
    _stage_that_cannot_be_merged,
    _incomparable,
    _attention_or_router,
)
_CASES_OF_EQUAL_VALUES: _Cases = (
    *_CASES_OF_ANY_VALUES,
    _in_symmetric_module,
    _replica_without_gradient,
    _equal_terms,
    _replica,
    # The gradients differ. They are a replica's that are not reduced yet, or twin shards'.
    _activation_with_different_gradients,
    # What is left is a weight.
    _twin_shards_drifting_apart,
    _bias_of_a_sharded_layer,
    _shard_that_starts_at_zero,
    _unreduced_replica,
)
_CASES_OF_DIFFERENT_VALUES: _Cases = (
    *_CASES_OF_ANY_VALUES,
    _gradient_of_unseen_tensor,
    _certain_partial_sum,
    _shard,
    # The gradients are equal, or cannot tell.
    _weight_without_different_gradients,
    # What is left is an activation or an input, so the next collective is evidence too.
    _shard_that_is_never_summed,
    _partial_sum,
    _possible_partial_sum,
    _assumed_shard,
)


def _is_shared_by_some(values: Evidence) -> bool:
    return 1 < len(set(values.classes)) < len(values.classes)


def _all_distinct(ranks: int) -> Classes:
    return tuple(range(ranks))


def _sharded_like_its_gradient(row: RowFacts) -> ResolvedPlacement:
    assert row.telling_gradient is not None
    return _compared(row.telling_gradient.classes, is_settled=False)


# Thousands of rows get the same few decisions, so each is made once.


@functools.lru_cache
def _compared(classes: Classes, is_settled: bool = True) -> ResolvedPlacement:
    return ResolvedPlacement(classes, Source.COMPARISON, is_settled)


@functools.lru_cache
def _unknown(ranks: int, reason: str, is_settled: bool = False) -> ResolvedPlacement:
    return ResolvedPlacement(_all_distinct(ranks), Source.COMPARISON, is_settled, reason)


@functools.lru_cache
def _partial(ranks: int, reason: str, is_settled: bool = False) -> ResolvedPlacement:
    return _unknown(ranks, reason, is_settled)._replace(is_partial=True)
