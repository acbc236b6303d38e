"""What the rest of a pipeline stage shows about one tensor, where its own values cannot tell."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.patterns import ROOT, module_of
from shardscope.core.placement import Placement
from shardscope.core.rows import UNEVEN, RowIndex, RowKey, RowSpec
from shardscope.core.table import Table
from shardscope.merge.comparison import Evidence
from shardscope_hooks import fields as f


class NextCollective(enum.Enum):
    """What the first collective after a tensor does, judged by the tensor that comes out of it."""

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


class RunContext(NamedTuple):
    watches_everything: bool
    """False if ``include=`` or ``exclude=`` hides some modules or weights."""
    starts_equal: bool
    """Whether the ranks began with the very same weights, but communicate as they run."""
    is_found: bool
    """Whether only that has made them a tensor-parallel group."""


class Surroundings:
    def __init__(
        self,
        index: RowIndex,
        numbers: Sequence[int],
        evidence: Mapping[int, Evidence],
        shards: Table,
        context: RunContext,
    ) -> None:
        """``numbers`` are the stage's rows that have ``evidence``, in order of execution."""
        self._index = index
        self._evidence = evidence
        self._shards = shards
        self._with_own_shard: set[str] = set()
        """The modules that have a weight which differs between the ranks."""
        self._with_shard_on_each_rank: set[str] = set()
        self._with_any_shard: set[str] = set()
        """Those and all around them, also if a weight is only claimed to be sharded."""
        self._with_any_weight: set[str] = set()
        self._matrix_sizes: dict[str, list[float]] = {}
        """For each module, the elements of each of its weights that differ."""
        self.has_twin_shards = False
        """Whether some equal weights are shards, or may be. They make other tensors equal too."""

        forward = [number for number in numbers if index[number].kind in kinds.FORWARD]
        self._crossing: dict[int, tuple[int, int | None]] = {}
        """For each tensor, the two between which the next collective lies."""
        crossing = None
        for number, following in reversed(list(zip(forward, [*forward[1:], None], strict=False))):
            if index[number].precedes_collective:
                crossing = (number, following)
            if crossing is not None:
                self._crossing[number] = crossing

        self._crossings_of_shards = {self._crossing.get(n) for n in forward if self._is_shard(n)}

        weights = [number for number in numbers if index[number].kind == kinds.WEIGHT]
        for number in weights:
            self._note_weight(index[number], evidence[number])
            if not evidence[number].is_equal:
                sizes = self._matrix_sizes.setdefault(_parent_of(index[number].name), [])
                sizes.append(shards[f.COUNT][0, number])
        is_whole_stage = context.watches_everything and bool(forward)
        self._symmetric = set(self._find_symmetric_modules() if is_whole_stage else ())
        if context.starts_equal and not is_whole_stage:
            self._symmetric = {ROOT}
        self.has_nothing_split = (
            context.starts_equal and context.is_found and not self._with_any_shard
        )
        """Its ranks may share a seed, or be context-parallel ones."""
        self._expert_lists = set(self._find_expert_lists(forward))
        self.has_twin_shards = any(self._may_be_twin(number) for number in weights)

    @property
    def communicates(self) -> bool:
        return bool(self._crossing)

    @property
    def has_unequal_weights(self) -> bool:
        return bool(self._with_own_shard)

    def has_sharded_sibling(self, weight: RowSpec) -> bool:
        return _parent_of(weight.name) in self._with_own_shard

    def has_sharded_output(self, weight: RowSpec) -> bool:
        output = self._output_of(weight)
        return output is not None and self._is_shard(output)

    def explains_unequal_gradients(self, weight: RowSpec) -> bool:
        """Whether a replica in this place would get other gradients on each rank.

        A norm does under sequence parallelism, and so does a layer whose output goes into shards.
        Twin shards would instead make everything equal up to the next collective.
        """
        number = self._output_of(weight)
        if number is None:
            return False
        gradient = self._gradient_of(number)
        is_among_shards = self._crossing.get(number) in self._crossings_of_shards
        has_own_gradients = gradient is not None and not gradient.is_equal
        return self._is_shard(number) or (has_own_gradients and is_among_shards)

    def sum_has_unequal_gradients(self, number: int) -> bool:
        """Whether the backward pass lacks a collective, so that gradients are no evidence here."""
        _, after = self._crossing.get(number, (None, None))
        gradient = None if after is None else self._gradient_of(after)
        if after is None or gradient is None:
            return False
        return self._evidence[after].is_equal and gradient.is_finite and not gradient.is_equal

    def is_in_symmetric_module(self, spec: RowSpec) -> bool:
        """Whether it is inside a module that communicates, though all its weights are equal."""
        return any(module in self._symmetric for module in _ancestors(module_of(spec.name)))

    def is_in_expert(self, spec: RowSpec) -> bool:
        """Whether its name stands for another expert on each rank."""
        return any(module in self._expert_lists for module in _ancestors(module_of(spec.name)))

    def is_summed_next(self, number: int) -> bool:
        """Whether a sum of its very size follows at once, with no layer in between."""
        before, after = self._crossing.get(number, (None, None))
        if before != number or after is None:
            return False
        if module_of(self._index[after].name) in self._with_own_shard:
            return False
        counts = self._shards[f.COUNT]
        whole = counts[0, after] if self._evidence[after].is_equal else counts[:, after].sum()
        is_as_wide = self._index[number].width == self._index[after].width
        return is_as_wide and bool((counts[:, number] == whole).all())

    def may_contract_a_shard(self, number: int) -> bool:
        """Whether its module has a matrix that fits an earlier shard's features, and not the sum's.

        Its output is then a partial sum, as that of a LoRA's first matrix on a row-parallel layer.
        """
        spec, (_, after) = self._index[number], self._crossing.get(number, (None, None))
        if after is None or spec.width <= 0:
            return False
        widths = {
            self._index[earlier].width
            for earlier, crossing in self._crossing.items()
            if crossing == self._crossing[number] and self._is_shard(earlier)
        }
        widths -= {self._index[after].width}
        return any(size / spec.width in widths for size in self._matrix_sizes.get(spec.name, ()))

    def next_collective(self, number: int) -> NextCollective:
        if number not in self._crossing:
            return NextCollective.NONE if self.communicates else NextCollective.UNSEEN
        before, after = self._crossing[number]
        if after is None:
            return NextCollective.UNWATCHED
        count, count_after = self._shards[f.COUNT][:, [number, after]].max(axis=0)
        if not self._evidence[after].is_equal:  # It may be a reduce-scatter.
            whole = self._shards[f.COUNT][:, after].sum()
            if count == whole:
                return NextCollective.SUM_OF_ITS_SIZE
            return NextCollective.SUM if whole and count % whole == 0 else NextCollective.UNCLEAR
        layer = module_of(self._index[after].name)
        is_around = layer in _ancestors(self._index[number].name)
        if self._is_gathered(before, after) or (layer in self._with_own_shard and not is_around):
            return NextCollective.NO_SUM
        # An expert's part of a sum has fewer tokens than the sum, but all of its features.
        is_as_wide = self._index[number].width == self._index[after].width != UNEVEN
        is_like_piece = self._shards[f.COUNT][:, number].sum() == count_after and number == before
        if count == count_after or (is_as_wide and not is_like_piece):
            return NextCollective.SUM_OF_ITS_SIZE
        return NextCollective.SUM

    def _output_of(self, weight: RowSpec) -> int | None:
        """The row of the output of the weight's module, if there is evidence of it."""
        number = self._index.find(RowKey(kinds.ACTIVATION, _parent_of(weight.name), weight.stage))
        return number if number in self._evidence else None

    def _is_shard(self, number: int) -> bool:
        gradient = self._gradient_of(number)
        is_term = gradient is not None and gradient.is_equal and gradient.is_telling
        return not (self._evidence[number].is_equal or is_term)

    def _is_gathered(self, pieces: int, whole: int) -> bool:
        counts, squares = self._shards[f.COUNT], self._shards[f.SQUARES]
        if counts[:, pieces].sum() != counts[0, whole]:
            return False
        return math.isclose(squares[:, pieces].sum(), squares[0, whole], rel_tol=1e-5)

    def _note_weight(self, spec: RowSpec, evidence: Evidence) -> None:
        self._with_any_weight.update(_ancestors(spec.name))
        if evidence.is_on_all_ranks and not evidence.is_equal:
            self._with_shard_on_each_rank.add(_parent_of(spec.name))
        if not evidence.is_equal:
            self._with_own_shard.add(_parent_of(spec.name))
        if not evidence.is_equal or _is_claimed_sharded(spec):
            self._with_any_shard.update(_ancestors(spec.name))

    def _may_be_twin(self, number: int) -> bool:
        spec, own = self._index[number], self._evidence[number]
        if not (own.is_equal and own.is_varied):
            return False
        gradient = self._gradient_of(number)
        has_own_gradients = gradient is not None and gradient.is_finite and not gradient.is_equal
        if spec.hint is not None:
            is_certain = spec.hint.is_declared or spec.hint.is_confirmed
            return _is_claimed_sharded(spec) and (is_certain or has_own_gradients)
        is_replica = self.has_sharded_sibling(spec) or self.explains_unequal_gradients(spec)
        return has_own_gradients and self.communicates and not is_replica

    def _find_symmetric_modules(self) -> Iterator[str]:
        """For each collective that follows an equal tensor, the largest such module around it."""
        for before, after in set(self._crossing.values()):
            if after is None or not self._evidence[before].is_equal:
                continue
            name_after = module_of(self._index[after].name)
            around_after = {name_after, *_ancestors(name_after)}
            for module in reversed(list(_ancestors(self._index[before].name))):
                if module in around_after and module not in self._with_any_shard:
                    if module in self._with_any_weight:
                        yield module
                    break

    def _find_expert_lists(self, forward: Sequence[int]) -> Iterator[str]:
        """The shards of a layer all get the same tokens, unless a collective in it splits them."""
        for previous, number in itertools.pairwise(forward):
            spec, counts = self._index[number], self._shards[f.COUNT][:, number]
            has_other_tokens = spec.width != UNEVEN and counts.min() != counts.max()
            is_alone = not self._index[previous].precedes_collective
            if has_other_tokens and is_alone and spec.name in self._with_shard_on_each_rank:
                members = [own for own in (spec.name, *_ancestors(spec.name)) if _is_numbered(own)]
                if members:
                    yield _parent_of(members[0])

    def _gradient_of(self, number: int) -> Evidence | None:
        gradient = self._index.gradient_of(number)
        return None if gradient is None else self._evidence.get(gradient)


def _is_claimed_sharded(spec: RowSpec) -> bool:
    return spec.hint is not None and spec.hint.placement is Placement.SHARDED


def _is_numbered(name: str) -> bool:
    return name.rpartition(".")[2].isdigit()


def _parent_of(name: str) -> str:
    return name.rpartition(".")[0] or ROOT


def _ancestors(name: str) -> Iterator[str]:
    """The modules around a module or a weight, from the parent outwards."""
    while name != ROOT:
        name = _parent_of(name)
        yield name
