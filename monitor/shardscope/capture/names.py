"""Where one of this rank's chunks lies in the one-process model."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from shardscope.core.stages import Offsets, renumber


@dataclass(frozen=True)
class ChunkNames:
    stage: int
    offsets: Offsets
    on_earlier_stages: Collection[str]
    """The global names of its modules that an earlier stage has too, and takes the input of."""

    def global_name(self, name: str) -> str:
        return renumber(name, self.offsets)
