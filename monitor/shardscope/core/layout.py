"""Where a rank's chunks lie in the model, what its first step shows of the layout, and what is
concluded from that.
"""

from __future__ import annotations

import enum
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.patterns import module_of, parent_of, split_number
from shardscope.core.rows import RowSpec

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


def renumber(name: str, offsets: Offsets) -> str:
    parts = split_number(name)
    if parts is None or not offsets.get(parts[0]):
        return name
    return f"{parts[0]}{parts[1] + offsets[parts[0]]}{parts[2]}"


class Fingerprint(NamedTuple):
    """Enough of a tensor to recognise it on another rank."""

    size: int
    norm: float
    projection: float
    is_varied: bool

    def is_near(self, other: Fingerprint) -> bool:
        """Whether two tensors are equal, but for a flipped bit or a rounding error."""
        difference = max(abs(self.norm - other.norm), abs(self.projection - other.projection))
        return self.size == other.size and difference <= 1e-5 * self.norm


class WeightEvidence(NamedTuple):
    values: Fingerprint
    gradient: Fingerprint | None


class ChunkEvidence(NamedTuple):
    """What went into and out of a chunk in its first training pass."""

    first_module: str | None = None
    inputs: tuple[Fingerprint, ...] | None = None
    """What the chunk was given. None if its pass could not be seen."""
    received: tuple[Fingerprint, ...] = ()
    """The inputs of its first modules that it has not computed itself."""
    sent: tuple[Fingerprint, ...] = ()
    """The outputs of its last modules."""
    used_layers: tuple[str, ...] = ()
    """The numbered modules, such as ``layers.3``, that were called or got gradients."""


class RankEvidence(NamedTuple):
    """What one rank held and did in its first step."""

    weights: Mapping[str, WeightEvidence]
    """The weights that no framework has described, by chunk index and name: ``0/head.bias``."""
    chunks: Sequence[ChunkEvidence]
    forward_groups: Sequence[tuple[int, ...]]
    """The ranks of each process group that was used during a forward pass."""


@dataclass(frozen=True)
class Doubt:
    """The layout is contradicted or unknown, so some rows have no value."""

    reason: str
    names: Collection[str] | None = None
    """The modules and weights that depend on the layout. None stands for all."""

    def covers(self, spec: RowSpec) -> bool:
        if spec.kind == kinds.SCALAR:  # A scalar is a mean over all ranks, wherever they are.
            return False
        if self.names is None or module_of(spec.name) in self.names:
            return True
        return spec.kind == kinds.ROUTER_BIAS and parent_of(spec.name) in self.names


class Expected(enum.Enum):
    """When a module that is never called is worth a warning."""

    NEVER = enum.auto()
    IF_TRAINED = enum.auto()
    ALWAYS = enum.auto()


@dataclass(frozen=True)
class RunLayout:
    """What the logging rank knows of the run as a whole."""

    grid: RankGrid
    modules: Mapping[str, Expected] = field(default_factory=dict)
    """The global names of the watched modules that can be called, and whether each should be."""
    doubt: Doubt | None = None
    starts_equal: bool = False
    """Whether tensor-parallel ranks began with the same weights, but communicate as they run."""
    is_found: bool = False
    """Whether the layout was inferred, so nobody has said that there are tensor-parallel ranks."""


class UnsupportedLayout(ValueError):
    """The model is split in a way that cannot be watched. Unlike a bad option, that is not the
    user's mistake, so an integration lets the job train on.
    """
