"""What the rest of a pipeline stage shows about one tensor, where its own values cannot tell.

*Twin shards* are shards that hold the same values, as they do when the ranks share a seed.
"""

from __future__ import annotations

import enum
import functools
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.patterns import ROOT, ancestors_of, module_of, parent_of
from shardscope.core.placement import Placement
from shardscope.core.rows import UNEVEN, RowIndex, RowKey, RowSpec
from shardscope.core.table import Floats, Table
from shardscope.merge.comparison import Evidence
from shardscope_hooks import fields as f


class RunContext(NamedTuple):
    watches_everything: bool
    """Whether no module or weight is hidden by ``include=`` or ``exclude=``."""
    starts_equal: bool
    """Whether the ranks began with the very same weights, but communicate as they run."""
    is_found: bool
    """Whether that communication alone has made the ranks a tensor-parallel group."""


class StageEvidence:
    """The evidence of all rows of one pipeline stage, by the rows' numbers in the run's index."""

    def __init__(
        self,
        index: RowIndex,
        numbers: Sequence[int],
        evidence: Mapping[int, Evidence],
        shards: Table,
    ) -> None:
        """``numbers`` are the stage's rows that have ``evidence``, in order of execution."""
        self.index = index
        self.evidence = evidence
        self._shards = shards
        self.forward = [number for number in numbers if index[number].kind in kinds.FORWARD]
        self.weights = [number for number in numbers if index[number].kind == kinds.WEIGHT]
        self.unequal_weights: dict[str, list[int]] = {}
        """The weights that differ between the ranks, by the module that they belong to."""
        for number in self.weights:
            if not evidence[number].is_equal:
                self.unequal_weights.setdefault(parent_of(index[number].name), []).append(number)

    def counts(self, number: int) -> Floats:
        """Each rank's number of elements, at this step."""
        return self._shards[f.COUNT][:, number]

    @functools.cached_property
    def usual_dims(self) -> int:
        """The number of dims of most activations. One that is cut into heads has more."""
        return statistics.median_low(self.index[number].dims for number in self.forward)

    def tokens(self, number: int) -> Floats:
        """Each rank's number of vectors along the last dim. It is NaN if their widths differ."""
        width = self.index[number].width
        return self.counts(number) / (width if width > 0 else math.nan)

    def squares(self, number: int) -> Floats:
        return self._shards[f.SQUARES][:, number]

    def gradient_of(self, number: int) -> Evidence | None:
        gradient = self.index.gradient_of(number)
        return None if gradient is None else self.evidence.get(gradient)

    def output_of(self, weight: RowSpec) -> int | None:
        """The row of the output of the weight's module, if there is evidence of it."""
        number = self.index.find(RowKey(kinds.ACTIVATION, parent_of(weight.name), weight.stage))
        return number if number in self.evidence else None

    def looks_sharded(self, number: int) -> bool:
        """Whether a row differs between the ranks, and its gradient shows no partial sum."""
        gradient = self.gradient_of(number)
        is_term = gradient is not None and gradient.is_equal and gradient.is_telling
        return not (self.evidence[number].is_equal or is_term)


class Split(enum.Enum):
    """Along what the ranks split an activation."""

    NONE = enum.auto()
    TOKENS = enum.auto()
    HEADS = enum.auto()
    """Along a dim before the last, and the weight is the same for each head, as a QK norm's is."""
    FEATURES = enum.auto()
    UNCLEAR = enum.auto()


class NextCollective(enum.Enum):
    """What the first collective after a tensor does."""

    UNSEEN = enum.auto()
    """The stage has not been seen to communicate at all."""
    NONE = enum.auto()
    NO_SUM = enum.auto()
    """The collective is a gather, or is inside a layer that takes the tensor as its shard."""
    SUM_OF_ITS_SIZE = enum.auto()
    SUM = enum.auto()
    """The collective may add up something that is computed from the tensor."""
    UNWATCHED = enum.auto()
    """No watched tensor comes out of the collective."""
    UNCLEAR = enum.auto()


class Collective(NamedTuple):
    """A collective, known by the rows of the two watched tensors that it lies between."""

    before: int
    after: int | None


class ForwardCollectives:
    """What the collectives of a forward pass show about the tensors that come before them.

    Only their places are known, so each is judged by the tensor that comes out of it.
    """

    def __init__(self, stage: StageEvidence) -> None:
        self._stage = stage
        self._next: dict[int, Collective] = {}
        """The next collective, for each tensor that one follows."""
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
        """Whether a sum of a tensor's very shape follows it at once, with no layer in between."""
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
        """Whether a row's module has a matrix that fits a nearby shard's width and not the sum's.

        Its output is then a partial sum, as that of a LoRA's first matrix on a row-parallel layer.
        """
        stage, result = self._stage, self._result_after(number)
        spec = stage.index[number]
        if result is None or spec.width <= 0:
            return False
        shards = self._shards_before.get(self._next[number], ())
        widths = {stage.index[shard].width for shard in shards}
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


class Surroundings:
    """The questions that a placement decision asks about the rest of its stage."""

    def __init__(self, stage: StageEvidence, context: RunContext) -> None:
        self._stage = stage
        self.collectives = ForwardCollectives(stage)
        self.communicates = bool(self.collectives.all)
        self.has_unequal_weights = bool(stage.unequal_weights)

        self._around_weights: set[str] = set()
        self._around_shards: set[str] = set()
        """The modules that hold a weight which differs, or is claimed to be sharded."""
        for number in stage.weights:
            spec = stage.index[number]
            self._around_weights.update(ancestors_of(spec.name))
            if not stage.evidence[number].is_equal or _is_claimed_sharded(spec):
                self._around_shards.update(ancestors_of(spec.name))

        self._symmetric: set[str] = set()
        if context.watches_everything and stage.forward:
            self._symmetric.update(self._find_symmetric_modules())
        elif context.starts_equal:  # Any part that is not watched may be the one.
            self._symmetric.add(ROOT)
        self._expert_lists = set(self._find_expert_lists())
        self.has_twin_shards = any(map(self._may_be_twin, stage.weights))
        """Whether some equal weights are shards, or may be. They make other tensors equal too."""
        is_unexplained = context.starts_equal and context.is_found
        self.has_nothing_split = is_unexplained and not self._around_shards
        """Whether no weight looks split. The ranks may share a seed, or be context-parallel."""

    def has_sharded_sibling(self, weight: RowSpec) -> bool:
        return parent_of(weight.name) in self._stage.unequal_weights

    def has_sharded_output(self, weight: RowSpec) -> bool:
        output = self._stage.output_of(weight)
        return output is not None and self._stage.looks_sharded(output)

    def has_partial_output(self, weight: RowSpec) -> bool:
        output = self._stage.output_of(weight)
        if output is None or self._stage.evidence[output].is_equal:
            return False
        gradient = self._stage.gradient_of(output)
        return gradient is not None and gradient.is_equal and gradient.is_varied

    def split_of_output(self, weight: int) -> Split:
        """How the ranks split the output of a weight's module, judged by the number of its tokens.

        The tensors next to a collective show how many tokens there are in all.
        """
        stage = self._stage
        output = stage.output_of(stage.index[weight])
        if output is None or not stage.looks_sharded(output):
            return Split.NONE
        if stage.index[output].dims > stage.usual_dims:
            is_one_head_wide = stage.counts(weight).max() == stage.index[output].width
            is_shared = is_one_head_wide and stage.index[weight].dims == 1
            return Split.HEADS if is_shared else Split.FEATURES
        tokens, wholes = stage.tokens(output), set()
        for number in {row for collective in self.collectives.all for row in collective}:
            if number is not None:
                wholes.add(stage.tokens(number).max())
        if tokens.sum() in wholes:
            return Split.TOKENS
        return Split.FEATURES if tokens.max() in wholes else Split.UNCLEAR

    def explains_unequal_gradients(self, weight: RowSpec) -> bool:
        """Whether a replica in this place would get other gradients on each rank.

        A norm does under sequence parallelism, and so does a layer whose output goes into shards.
        Twin shards would instead make everything equal up to the next collective.
        """
        output = self._stage.output_of(weight)
        if output is None:
            return False
        gradient = self._stage.gradient_of(output)
        gradients_differ = gradient is not None and not gradient.is_equal
        feeds_shards = gradients_differ and self.collectives.is_among_shards(output)
        return feeds_shards or self._stage.looks_sharded(output)

    def is_in_symmetric_module(self, spec: RowSpec) -> bool:
        """Whether a row is inside a module that communicates, though all its weights are equal."""
        return not self._symmetric.isdisjoint(ancestors_of(module_of(spec.name)))

    def is_in_expert(self, spec: RowSpec) -> bool:
        """Whether a row's name stands for another expert on each rank."""
        return not self._expert_lists.isdisjoint(ancestors_of(module_of(spec.name)))

    def _may_be_twin(self, number: int) -> bool:
        spec, values = self._stage.index[number], self._stage.evidence[number]
        if not (values.is_equal and values.is_varied):
            return False
        if spec.hint is not None:
            return _is_claimed_sharded(spec)
        gradient = self._stage.gradient_of(number)
        gradients_differ = gradient is not None and gradient.is_finite and not gradient.is_equal
        is_replica = self.has_sharded_sibling(spec) or self.explains_unequal_gradients(spec)
        return gradients_differ and self.communicates and not is_replica

    def _find_symmetric_modules(self) -> Iterator[str]:
        """Find the largest all-equal module around each collective that follows an equal tensor."""
        index = self._stage.index
        for before, after in self.collectives.all:
            if after is None or not self._stage.evidence[before].is_equal:
                continue
            name_after = module_of(index[after].name)
            around_after = {name_after, *ancestors_of(name_after)}
            for module in reversed(list(ancestors_of(index[before].name))):
                if module in around_after and module not in self._around_shards:
                    if module in self._around_weights:
                        yield module
                    break

    def _find_expert_lists(self) -> Iterator[str]:
        """Find the module lists with a member that has other weights and tokens on each rank.

        Shards all get the same tokens, unless a collective in their module splits those.
        """
        stage = self._stage
        candidates: set[str] = set()
        for module, weights in stage.unequal_weights.items():
            if all(map(self._is_like_an_experts, weights)):
                candidates.update(filter(_is_numbered, (module, *ancestors_of(module))))
        if not candidates:
            return
        for place, number in enumerate(stage.forward):
            spec = stage.index[number]
            if spec.name not in candidates:
                continue
            counts = stage.counts(number)
            tokens_differ = spec.width != UNEVEN and counts.min() != counts.max()
            if tokens_differ and not self._communicates_inside(place):
                yield parent_of(spec.name)

    def _is_like_an_experts(self, weight: int) -> bool:
        counts = self._stage.counts(weight)
        return self._stage.index[weight].hint is None and counts.min() == counts.max()

    def _communicates_inside(self, place: int) -> bool:
        """Whether the module whose output has this place in the forward pass holds a collective."""
        *earlier, output = (self._stage.index[row] for row in self._stage.forward[: place + 1])
        inner = [spec for spec in earlier if spec.name.startswith(f"{output.name}.")]
        return any(spec.precedes_collective for spec in inner or earlier[-1:])


def _is_claimed_sharded(spec: RowSpec) -> bool:
    return spec.hint is not None and spec.hint.placement is Placement.SHARDED


def _is_numbered(name: str) -> bool:
    return name.rpartition(".")[2].isdigit()
