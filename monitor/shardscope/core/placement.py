"""The words for how a tensor is spread over ranks."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from shardscope.core import kinds


class Placement(str, enum.Enum):
    """What the ranks along one axis hold of a tensor."""

    SHARDED = "sharded"
    REPLICATED = "replicated"
    PARTIAL = "partial"


class Source(enum.IntEnum):
    """Who says so. The lowest that knows is believed."""

    USER = 1
    DTENSOR = 2
    MEGATRON = 3
    STRUCTURE = 4
    COMPARISON = 5

    @property
    def label(self) -> str:
        return _SOURCE_LABELS[self]


_SOURCE_LABELS = {
    Source.USER: "the user's placements",
    Source.DTENSOR: "DTensor placements",
    Source.MEGATRON: "Megatron's attributes",
    Source.STRUCTURE: "the column-to-row structure",
    Source.COMPARISON: "comparison across ranks",
}


class PlacementHint(NamedTuple):
    """A placement on the tensor-parallel axis, and its source."""

    placement: Placement
    source: Source

    def inherited_by(self, kind: str) -> PlacementHint:
        """The claim for a row derived from this one. Every term of a sum gets its gradient."""
        if self.placement is Placement.PARTIAL and kind in kinds.BACKWARD:
            return PlacementHint(Placement.REPLICATED, self.source)
        return self


def strongest(*claims: PlacementHint | None) -> PlacementHint | None:
    """The claim to believe. A rank that holds all of an uneven shard can take it for a replica."""
    caution = [Placement.PARTIAL, Placement.SHARDED, Placement.REPLICATED]
    made = (claim for claim in claims if claim is not None)
    return min(made, key=lambda c: (c.source, caution.index(c.placement)), default=None)


class Copies(NamedTuple):
    """Which of the identical copies of its piece of a tensor a rank holds, on the data axes."""

    number: int = 0
    total: int = 1
    piece: int = 0
    """The lowest global rank that holds the same piece."""
    spare: bool = False
    """Never counted, because the first copy is known to be on another rank."""
    whole: bool = False
    """Every rank of the data group holds the same piece."""


@dataclass(frozen=True)
class ShardingInfo:
    """What someone knows about how a tensor is held. None means "I don't know"."""

    claim: PlacementHint | None = None
    copies: Copies | None = None
    unknowable: str | None = None
    """Why its statistics cannot be had."""
    unsplit: bool = False
    """Its shape shows that it is no shard. If ranks differ, it is a partial sum."""

    def __or__(self, other: ShardingInfo) -> ShardingInfo:
        return ShardingInfo(
            strongest(self.claim, other.claim),
            self.copies or other.copies,
            self.unknowable or other.unknowable,
            self.unsplit or other.unsplit,
        )
