"""Give the layers of pipeline stages their numbers in the one-process model."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from shardscope.core.patterns import split_number

Offsets = dict[str, int]
"""What to add to the numbers that follow each prefix, such as ``layers.``."""
Stages = dict[int, tuple[int, ...]]
"""The stage of each chunk of each rank."""


@dataclass(frozen=True)
class ChunkNames:
    """Where one of a rank's chunks lies in the one-process model."""

    stage: int
    offsets: Offsets = field(default_factory=dict)
    on_earlier_stages: frozenset[str] = frozenset()
    """The global names of its modules that an earlier stage has too, and takes the input of."""

    def global_name(self, name: str) -> str:
        return renumber(name, self.offsets)


def layer_offsets(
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


def renumber(name: str, offsets: Offsets) -> str:
    parts = split_number(name)
    if parts is None or not offsets.get(parts[0]):
        return name
    return f"{parts[0]}{parts[1] + offsets[parts[0]]}{parts[2]}"
