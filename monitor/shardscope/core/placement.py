"""How a tensor is spread over ranks, and who says so."""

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


class DataPlacement(str, enum.Enum):
    """What the ranks along dp and cp together hold of a tensor. The values are stored."""

    SHARDED = "sharded"
    REPLICATED = "replicated"
    SHARDED_AND_REPLICATED = "sharded, and each shard replicated"
    REPLICATED_OVER_CP = "replicated over cp"


class Source(enum.IntEnum):
    """Where a placement comes from. A lower number outranks a higher one."""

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
_BY_CAUTION = [Placement.PARTIAL, Placement.SHARDED, Placement.REPLICATED]


class PlacementHint(NamedTuple):
    """What one source says of a tensor's placement on the tensor-parallel axis."""

    placement: Placement
    source: Source
    classes: tuple[int, ...] = ()
    """The first rank that holds each rank's shard. It is empty if all shards differ."""

    @property
    def is_declared(self) -> bool:
        """Whether the hint is more than a class name or an attribute, which anything may have."""
        return self.source in (Source.USER, Source.DTENSOR)

    def inherited_by(self, kind: str) -> PlacementHint:
        """The hint for a row derived from this one.

        Every term of a partial sum gets the sum's gradient, so that gradient is replicated.
        """
        if self.placement is Placement.PARTIAL and kind in kinds.BACKWARD:
            return PlacementHint(Placement.REPLICATED, self.source)
        return self


def strongest(*hints: PlacementHint | None) -> PlacementHint | None:
    """The hint with the best source.

    Within one source, "sharded" beats "replicated": a rank that holds all of an unevenly split
    tensor can mistake its shard for a replica.
    """
    given = [hint for hint in hints if hint is not None]
    if not given:
        return None
    return min(given, key=lambda hint: (hint.source, _BY_CAUTION.index(hint.placement)))


class Copies(NamedTuple):
    """Which of the identical copies of its piece of a tensor a rank holds, on the data axes."""

    number: int = 0
    total: int = 1
    piece: int = 0
    """The lowest global rank that holds the piece, which identifies it."""
    is_spare: bool = False
    """Whether this copy is never counted, because the first is known to be on another rank."""
    is_whole: bool = False
    """Whether every rank of the data-parallel group holds the same piece."""

    @property
    def placement(self) -> DataPlacement:
        if self.is_whole:
            return DataPlacement.REPLICATED
        if self.total == 1:
            return DataPlacement.SHARDED
        return DataPlacement.SHARDED_AND_REPLICATED


@dataclass(frozen=True)
class ShardingInfo:
    """What an adapter knows about how a tensor is held. None means that it does not know."""

    hint: PlacementHint | None = None
    copies: Copies | None = None
    withheld_because: str | None = None
    """Why the tensor's statistics cannot be had. It completes "left out: ..."."""
    is_unsplit: bool = False
    """Whether the tensor's shape shows that it is no shard. If ranks differ, it is partial."""
    is_unreadable: bool = False
    """Whether some of the tensor's memory holds no values, so it is not even searched for NaNs."""
    split_dim: int | None = None
    """The dim along which the tensor-parallel ranks hold its shards, in the order of the ranks."""

    @classmethod
    def unreadable(cls, reason: str) -> ShardingInfo:
        return cls(withheld_because=reason, is_unreadable=True)

    @classmethod
    def of(cls, placement: Placement, source: Source, copies: Copies | None = None) -> ShardingInfo:
        return cls(PlacementHint(placement, source), copies)

    @classmethod
    def split_along(cls, dim: int, source: Source) -> ShardingInfo:
        return cls(PlacementHint(Placement.SHARDED, source), split_dim=dim)

    def __or__(self, other: ShardingInfo) -> ShardingInfo:
        """What both know together. Where they differ, the left one is believed."""
        return ShardingInfo(
            strongest(self.hint, other.hint),
            self.copies or other.copies,
            self.withheld_because or other.withheld_because,
            self.is_unsplit or other.is_unsplit,
            self.is_unreadable or other.is_unreadable,
            other.split_dim if self.split_dim is None else self.split_dim,
        )
