"""What the collectives of a forward pass show about the tensors that come before them.

Only their places are known, so each is judged by the tensor that comes out of it.
"""

from __future__ import annotations

import enum
import functools
import math
from typing import NamedTuple

from shardscope.core.patterns import ancestors_of, module_of
from shardscope.core.rows import UNEVEN
from shardscope.merge.stage_evidence import StageEvidence


class NextCollective(enum.Enum):
    """What the first collective after a tensor does."""

    UNSEEN = enum.auto()
    """The stage has not been seen to communicate at all."""
    NONE = enum.auto()
    NO_SUM = enum.auto()
    """It is a gather, or it is inside a layer that takes the tensor as its shard."""
    SUM_OF_ITS_SIZE = enum.auto()
    SUM = enum.auto()
    """It may add up something that is computed from the tensor."""
    UNWATCHED = enum.auto()
    """No watched tensor comes out of it."""
    UNCLEAR = enum.auto()


class Collective(NamedTuple):
    """The rows of the two watched tensors that it lies between."""

    before: int
    after: int | None


class ForwardCollectives:
    def __init__(self, stage: StageEvidence) -> None:
        self._stage = stage
        self._next: dict[int, Collective] = {}
        """For each tensor that some collective follows."""
        collective = following = None
        for number in reversed(stage.forward):
            if stage.index[number].precedes_collective:
                collective = Collective(number, following)
            if collective is not None:
                self._next[number] = collective
            following = number
        self.all = set(self._next.values())

    @functools.cached_property
    def _shards_before(self) -> dict[Collective | None, list[int]]:
        """The tensors that look sharded, by the collective that follows them. Few rows need it."""
        shards: dict[Collective | None, list[int]] = {}
        for number in filter(self._stage.looks_sharded, self._stage.forward):
            shards.setdefault(self._next.get(number), []).append(number)
        return shards

    def is_among_shards(self, number: int) -> bool:
        """Whether a sharded tensor lies between the same two collectives as this one."""
        return self._next.get(number) in self._shards_before

    def after(self, number: int) -> NextCollective:
        if number not in self._next:
            return NextCollective.NONE if self.all else NextCollective.UNSEEN
        stage, (before, result) = self._stage, self._next[number]
        if result is None:
            return NextCollective.UNWATCHED
        count = stage.counts(number).max()
        if not stage.evidence[result].is_equal:  # It may be a reduce-scatter.
            whole = stage.counts(result).sum()
            if count == whole:
                return NextCollective.SUM_OF_ITS_SIZE
            return NextCollective.SUM if whole and count % whole == 0 else NextCollective.UNCLEAR

        layer = module_of(stage.index[result].name)
        is_around = layer in ancestors_of(stage.index[number].name)
        if self._is_gathered(before, result) or (layer in stage.unequal_weights and not is_around):
            return NextCollective.NO_SUM
        # An expert's part of a sum has fewer tokens than the sum, but all of its features.
        whole = stage.counts(result).max()
        may_be_gathered = number == before and stage.counts(number).sum() == whole
        if count == whole or (self._are_as_wide(number, result) and not may_be_gathered):
            return NextCollective.SUM_OF_ITS_SIZE
        return NextCollective.SUM

    def is_summed_next(self, number: int) -> bool:
        """Whether a sum of its very shape follows at once, with no layer in between."""
        stage, result = self._stage, self._result_after(number)
        if result is None or not stage.index[number].precedes_collective:
            return False
        if module_of(stage.index[result].name) in stage.unequal_weights:
            return False
        counts = stage.counts(result)
        whole = counts[0] if stage.evidence[result].is_equal else counts.sum()
        return self._are_as_wide(number, result) and bool((stage.counts(number) == whole).all())

    def sum_has_unequal_gradients(self, number: int) -> bool:
        """Whether the backward pass lacks a collective, so that gradients are no evidence here."""
        result = self._result_after(number)
        if result is None or not self._stage.evidence[result].is_equal:
            return False
        gradient = self._stage.gradient_of(result)
        return gradient is not None and gradient.is_finite and not gradient.is_equal

    def may_contract_a_shard(self, number: int) -> bool:
        """Whether its module has a matrix that fits a nearby shard's features, and not the sum's.

        Its output is then a partial sum, as that of a LoRA's first matrix on a row-parallel layer.
        """
        stage, result = self._stage, self._result_after(number)
        spec = stage.index[number]
        if result is None or spec.width <= 0:
            return False
        widths = {stage.index[own].width for own in self._shards_before.get(self._next[number], ())}
        widths.discard(stage.index[result].width)
        matrices = stage.unequal_weights.get(spec.name, ())
        return any(stage.counts(matrix)[0] / spec.width in widths for matrix in matrices)

    def _result_after(self, number: int) -> int | None:
        return self._next[number].after if number in self._next else None

    def _are_as_wide(self, one: int, other: int) -> bool:
        return self._stage.index[one].width == self._stage.index[other].width != UNEVEN

    def _is_gathered(self, pieces: int, whole: int) -> bool:
        stage = self._stage
        if stage.counts(pieces).sum() != stage.counts(whole)[0]:
            return False
        return math.isclose(stage.squares(pieces).sum(), stage.squares(whole)[0], rel_tol=1e-5)
