"""Give the layers of pipeline stages their numbers in the one-process model."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from shardscope.core.patterns import split_number

Offsets = dict[str, int]
"""What to add to the numbers that follow each prefix, such as ``layers.``."""


@dataclass(frozen=True)
class ChunkNames:
    """Where one of a rank's chunks lies in the one-process model."""

    stage: int
    offsets: Offsets
    on_earlier_stages: Collection[str]
    """The global names of its modules that an earlier stage has too, and takes the input of."""

    def pack(self) -> list[Any]:
        """As JSON, for :meth:`unpack` on the rank that holds the chunk."""
        return [self.stage, self.offsets, sorted(self.on_earlier_stages)]

    @classmethod
    def unpack(cls, stage: int, offsets: Offsets, on_earlier_stages: list[str]) -> ChunkNames:
        return cls(stage, offsets, set(on_earlier_stages))

    def global_name(self, name: str) -> str:
        return renumber(name, self.offsets)


def layer_offsets(
    modules: Mapping[int, Collection[str]], placeholders: Mapping[int, Collection[str]]
) -> dict[int, Offsets]:
    """For each stage, from its modules' names and those among them that do nothing."""
    numbers: dict[str, dict[int, set[int]]] = {}
    working: dict[str, dict[int, set[int]]] = {}
    for stage in sorted(modules):
        for name in modules[stage]:
            if parts := split_number(name):
                numbers.setdefault(parts[0], {}).setdefault(stage, set()).add(parts[1])
                if name not in placeholders[stage]:
                    working.setdefault(parts[0], {}).setdefault(stage, set()).add(parts[1])
    offsets: dict[int, Offsets] = {stage: {} for stage in modules}
    for prefix, held in numbers.items():
        pairs = itertools.combinations(working.get(prefix, {}).values(), 2)
        if not any(one & other for one, other in pairs):
            continue  # They are global already.
        firsts = {min(own) for own in held.values()}
        if len(firsts) > 1:
            listing = "; ".join(
                f"stage {s} has {min(own)} to {max(own)}" for s, own in held.items()
            )
            raise ValueError(
                f"the stages do not form a pipeline: of {prefix}*, {listing}. Each stage must"
                " either restart its numbers or hold numbers that no other stage has"
            )
        total = 0
        for stage, own in held.items():
            offsets[stage][prefix] = total
            total += max(own) - min(own) + 1
    return offsets


def renumber(name: str, offsets: Offsets) -> str:
    parts = split_number(name)
    if parts is None or not offsets.get(parts[0]):
        return name
    return f"{parts[0]}{parts[1] + offsets[parts[0]]}{parts[2]}"
