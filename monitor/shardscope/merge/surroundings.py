"""What the rest of a pipeline stage shows about one tensor, where its own values cannot tell.

*Twin shards* are shards that hold the same values, as they do when the ranks share a seed.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from shardscope.core.patterns import ROOT, ancestors_of, module_of, parent_of
from shardscope.core.placement import Placement
from shardscope.core.rows import UNEVEN, RowSpec
from shardscope.merge.collectives import ForwardCollectives
from shardscope.merge.stage_evidence import StageEvidence


class RunContext(NamedTuple):
    watches_everything: bool
    """False if ``include=`` or ``exclude=`` hides some modules or weights."""
    starts_equal: bool
    """Whether the ranks began with the very same weights, but communicate as they run."""
    is_found: bool
    """Whether only that has made them a tensor-parallel group."""


class Surroundings:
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
        """Its ranks may share a seed, or be context-parallel ones."""

    def has_sharded_sibling(self, weight: RowSpec) -> bool:
        return parent_of(weight.name) in self._stage.unequal_weights

    def has_sharded_output(self, weight: RowSpec) -> bool:
        output = self._stage.output_of(weight)
        return output is not None and self._stage.looks_sharded(output)

    def explains_unequal_gradients(self, weight: RowSpec) -> bool:
        """Whether a replica in this place would get other gradients on each rank.

        A norm does under sequence parallelism, and so does a layer whose output goes into shards.
        Twin shards would instead make everything equal up to the next collective.
        """
        output = self._stage.output_of(weight)
        if output is None:
            return False
        gradient = self._stage.gradient_of(output)
        has_own_gradients = gradient is not None and not gradient.is_equal
        feeds_shards = has_own_gradients and self.collectives.is_among_shards(output)
        return feeds_shards or self._stage.looks_sharded(output)

    def is_in_symmetric_module(self, spec: RowSpec) -> bool:
        """Whether it is inside a module that communicates, though all its weights are equal."""
        return not self._symmetric.isdisjoint(ancestors_of(module_of(spec.name)))

    def is_in_expert(self, spec: RowSpec) -> bool:
        """Whether its name stands for another expert on each rank."""
        return not self._expert_lists.isdisjoint(ancestors_of(module_of(spec.name)))

    def _may_be_twin(self, number: int) -> bool:
        spec, own = self._stage.index[number], self._stage.evidence[number]
        if not (own.is_equal and own.is_varied):
            return False
        gradient = self._stage.gradient_of(number)
        has_own_gradients = gradient is not None and gradient.is_finite and not gradient.is_equal
        if spec.hint is not None:
            is_certain = spec.hint.is_declared or spec.hint.is_confirmed
            return _is_claimed_sharded(spec) and (is_certain or has_own_gradients)
        is_replica = self.has_sharded_sibling(spec) or self.explains_unequal_gradients(spec)
        return has_own_gradients and self.communicates and not is_replica

    def _find_symmetric_modules(self) -> Iterator[str]:
        """For each collective that follows an equal tensor, the largest such module around it."""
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
        """The lists with a member that has weights and tokens of its own on each rank.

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
            has_own_tokens = spec.width != UNEVEN and counts.min() != counts.max()
            if has_own_tokens and not self._communicates_inside(place):
                yield parent_of(spec.name)

    def _is_like_an_experts(self, weight: int) -> bool:
        counts = self._stage.counts(weight)
        return self._stage.index[weight].hint is None and counts.min() == counts.max()

    def _communicates_inside(self, place: int) -> bool:
        """Of the module whose output has this place in the forward pass."""
        *earlier, output = (self._stage.index[own] for own in self._stage.forward[: place + 1])
        inner = [spec for spec in earlier if spec.name.startswith(f"{output.name}.")]
        return any(spec.precedes_collective for spec in inner or earlier[-1:])


def _is_claimed_sharded(spec: RowSpec) -> bool:
    return spec.hint is not None and spec.hint.placement is Placement.SHARDED


def _is_numbered(name: str) -> bool:
    return name.rpartition(".")[2].isdigit()
