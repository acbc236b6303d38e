"""Put the ranks' names of modules and weights together into those of the one-process model."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardscope.core.layout import ChunkNames, Offsets, Stages, renumber
from shardscope.core.patterns import layer_around, split_number

Names = dict[str, None]
"""A set that keeps its order."""


class LocalNames(NamedTuple):
    """The names in one chunk of one rank, as its own modules spell them."""

    modules: Sequence[str]
    callable: Sequence[str]
    never_called: Sequence[str]
    heads: Sequence[str]
    """The modules that a fused loss may do the work of: heads, and those with a tied weight."""
    placeholders: Sequence[str]
    weights: Sequence[str]


ProposedNames = Mapping[int, Sequence[LocalNames]]
"""The names in each chunk of each rank."""


@dataclass
class StageNames:
    """The names that any rank of one pipeline stage has."""

    modules: Names = field(default_factory=dict)
    callable: Names = field(default_factory=dict)
    never_called: Names = field(default_factory=dict)
    heads: Names = field(default_factory=dict)
    placeholders: Names = field(default_factory=dict)
    weights: Names = field(default_factory=dict)

    def add(self, other: LocalNames | StageNames, offsets: Offsets) -> None:
        for group in LocalNames._fields:
            renumbered = (renumber(name, offsets) for name in getattr(other, group))
            getattr(self, group).update(dict.fromkeys(renumbered))

    def mark_unused_layers(self, used_layers: Collection[str]) -> None:
        """Take a list's unused layers for placeholders, if the list has a used one."""
        lists = {layer.rpartition(".")[0] for layer in used_layers}
        for name in self.modules:
            layer = layer_around(name)
            if layer is not None and layer not in used_layers and layer.rpartition(".")[0] in lists:
                self.placeholders[name] = None


class ModelNames:
    """The names of the whole model, and how each stage's names map to them."""

    def __init__(
        self,
        proposed: ProposedNames,
        stages: Stages,
        *,
        renumbers: bool,
        used_layers: Mapping[int, Collection[str]] | None = None,
    ) -> None:
        """Raises ``ValueError`` if ``renumbers`` is set, and the stages do not form a pipeline.

        A stage may have built layers that only other stages run, as ``used_layers`` shows.
        """
        local: dict[int, StageNames] = collections.defaultdict(StageNames)
        seen = set()
        for rank, chunks in proposed.items():
            for stage, chunk in zip(stages[rank], chunks, strict=True):
                if (stage, id(chunk)) not in seen:  # Ranks that sent the same share one object.
                    seen.add((stage, id(chunk)))
                    local[stage].add(chunk, {})
        self._local = dict(sorted(local.items()))
        for stage, used in (used_layers or {}).items():
            self._local[stage].mark_unused_layers(used)

        offsets: dict[int, Offsets] = {stage: {} for stage in local}
        if renumbers:
            offsets = _layer_offsets(
                {stage: names.modules for stage, names in self._local.items()},
                {stage: names.placeholders for stage, names in self._local.items()},
            )
        self.whole = StageNames()
        self.chunks: dict[int, ChunkNames] = {}
        """Where each stage lies in the whole model."""
        working: set[str] = set()
        for stage, names in self._local.items():
            renamed = StageNames()
            renamed.add(names, offsets[stage])
            self.whole.add(renamed, {})
            earlier = [name for name in renamed.modules if renumbers and name in working]
            self.chunks[stage] = ChunkNames(stage, offsets[stage], frozenset(earlier))
            working.update(renamed.modules.keys() - renamed.placeholders.keys())

    @property
    def are_renumbered(self) -> bool:
        return any(any(chunk.offsets.values()) for chunk in self.chunks.values())

    def clashes(self) -> list[str]:
        """The weights and the numbered modules that several stages have under one local name."""
        counts: collections.Counter[str] = collections.Counter()
        for stage in self._local.values():
            counts.update(stage.weights.keys())
            counts.update(filter(split_number, stage.modules.keys() - stage.placeholders.keys()))
        return sorted(name for name, count in counts.items() if count > 1)

    def on_several_stages(self) -> set[str]:
        """The modules and weights whose rows depend on the order of the stages."""
        counts: collections.Counter[str] = collections.Counter()
        for stage in self._local.values():
            counts.update((stage.modules.keys() - stage.placeholders.keys()) | stage.weights.keys())
        return {name for name, count in counts.items() if count > 1}


def _layer_offsets(
    modules: Mapping[int, Collection[str]], placeholders: Mapping[int, Collection[str]]
) -> dict[int, Offsets]:
    """Each stage's offsets, from the names of its modules, and of those that do nothing."""
    # Both hold the layer numbers by prefix and stage, but ``working`` has no placeholders.
    numbers: dict[str, dict[int, set[int]]] = {}
    working: dict[str, dict[int, set[int]]] = {}
    for stage in sorted(modules):
        for name in modules[stage]:
            parts = split_number(name)
            if parts is None:
                continue
            prefix, number, _ = parts
            numbers.setdefault(prefix, {}).setdefault(stage, set()).add(number)
            if name not in placeholders[stage]:
                working.setdefault(prefix, {}).setdefault(stage, set()).add(number)
    offsets: dict[int, Offsets] = {stage: {} for stage in modules}
    for prefix, held in numbers.items():
        pairs = itertools.combinations(working.get(prefix, {}).values(), 2)
        if not any(one & other for one, other in pairs):
            continue  # The numbers are global already.
        firsts = {min(layers) for layers in held.values()}
        if len(firsts) > 1:
            listing = "; ".join(
                f"stage {s} has {min(layers)} to {max(layers)}" for s, layers in held.items()
            )
            raise ValueError(
                f"the stages do not form a pipeline: of {prefix}*, {listing}. Each stage must"
                " either restart its numbers or hold numbers that no other stage has"
            )
        total = 0
        for stage, layers in held.items():
            offsets[stage][prefix] = total
            total += max(layers) - min(layers) + 1
    return offsets
