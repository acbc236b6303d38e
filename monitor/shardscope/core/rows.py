"""Rows: what ranks tell each other of them, how they are numbered, and how they are logged."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterator, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.messages import name_ranks
from shardscope.core.placement import DataPlacement, PlacementHint, strongest
from shardscope.core.records import Interned

UNEVEN = -1
"""The width of a row whose ranks have different ones."""
_BLOCK = 512


class RowKey(NamedTuple):
    """What makes a row the same row on every rank."""

    kind: str
    name: str
    stage: int
    call: int = 0


class Treatment(enum.IntEnum):
    """What merging has to do differently for a row."""

    PLAIN = 0
    ADDITIVE = 1
    """The row merges with other stages' calls instead of replacing them, as observed names do."""
    PLACEHOLDER = 2
    """The module is an ``nn.Identity``, which may only stand in for a module of another stage."""
    CONSTANT = 3
    """The tensor has no gradient, so it may be the same on all context-parallel ranks."""
    TIED = 4
    """The weight is known to be a copy of an earlier stage's weight of the same name."""


class Clue(enum.IntFlag):
    """What the model's collectives have shown of a tensor."""

    PRECEDES_COLLECTIVE = 1
    """The model communicated between this tensor and the next that was watched."""
    HAS_GRADIENT_SUMMED = 2
    """The tensor follows a collective whose backward pass adds up the ranks' gradients, as those
    of ``torch.distributed.nn`` do. So each rank has a term of a replica's gradient."""
    GOES_INTO_COLLECTIVE = 4
    """The weight is used just before a collective, as a bias that is added to a partial sum is."""


class RowSpec(NamedTuple):
    """One kind of one tensor on one stage. Ranks exchange it once, and again if it changes."""

    kind: Interned
    name: Interned
    stage: int
    call: int = 0
    """The number of the call, for a module that is used in several places."""
    order: int = 0
    """Where a weight or a scalar comes among the stage's. Other rows go by the order of calls."""
    dtype: Interned = ""
    is_unsplit: bool = False
    """Whether the tensor's shape shows that it is no shard."""
    has_histogram: bool = False
    hint: PlacementHint | None = None
    data_placement: DataPlacement = DataPlacement.SHARDED
    reason: Interned = ""
    """Why the row last could not be measured."""
    treatment: Treatment = Treatment.PLAIN
    width: int = 0
    """The size of the last dimension of what flows through a module, or ``UNEVEN``."""
    dims: int = 0
    """The tensor's number of dimensions."""
    clues: int = 0
    """The row's :class:`Clue` flags."""
    carried_size: int = 0
    """The number of elements of a partial sum whose terms are sent whole and added up."""
    members: int = 0
    """The number of the row's experts, or of its heads on one rank."""
    whole_size: int = 0
    """The tensor's number of elements, if replicas hold pieces of it that nothing describes."""

    @property
    def key(self) -> RowKey:
        return RowKey(self.kind, self.name, self.stage, self.call)

    @property
    def precedes_collective(self) -> bool:
        return bool(self.clues & Clue.PRECEDES_COLLECTIVE)

    @property
    def parent_key(self) -> RowKey | None:
        """The row whose placement this one inherits."""
        parent = kinds.parent(self.kind)
        return None if parent is None else RowKey(parent, self.name, self.stage, self.call)

    def updated(self, news: RowSpec) -> RowSpec:
        """This spec, with what another rank says, or this one says later."""
        return self._replace(
            has_histogram=news.has_histogram,
            hint=strongest(self.hint, news.hint),
            data_placement=news.data_placement,
            reason=news.reason or self.reason,
            width=self.width if self.width == news.width else UNEVEN,
            clues=self.clues | news.clues,
            carried_size=max(self.carried_size, news.carried_size),
            members=max(self.members, news.members),
            whole_size=max(self.whole_size, news.whole_size),
        )


class RowIndex:
    """Numbers rows in order of arrival. A row keeps its number for good.

    A rank has one for its own rows, each data-parallel group one for its members' rows, and the
    logging rank one for the whole run.
    """

    def __init__(self) -> None:
        self.specs: list[RowSpec] = []
        self.version = 0
        """A count of the changes, so that what is derived from the rows can be cached."""
        # Two levels, so that no key has to be kept for each of tens of thousands of rows.
        self._numbers: dict[tuple[str, int, int], dict[str, int]] = {}

    def add(self, spec: RowSpec) -> int:
        """Add a row, or update the one with the same key. Returns its number."""
        by_name = self._numbers.setdefault((spec.kind, spec.stage, spec.call), {})
        number = by_name.setdefault(spec.name, len(self.specs))
        if number == len(self.specs):
            self.specs.append(spec)
            self.version += 1
            return number
        updated = self.specs[number].updated(spec)
        if updated != self.specs[number]:
            self.specs[number] = updated
            self.version += 1
        return number

    def find(self, key: RowKey) -> int | None:
        return self._numbers.get((key.kind, key.stage, key.call), {}).get(key.name)

    def gradient_of(self, number: int) -> int | None:
        """The number of the row of a row's gradient, if there is one."""
        key = self.specs[number].key
        kind = kinds.WEIGHT_GRAD if key.kind == kinds.WEIGHT else kinds.GRADIENT_OF.get(key.kind)
        return None if kind is None else self.find(key._replace(kind=kind))

    def number_of(self, key: RowKey) -> int:
        return self._numbers[key.kind, key.stage, key.call][key.name]

    def copy(self) -> RowIndex:
        index = RowIndex()
        index.specs = list(self.specs)
        index.version = self.version
        index._numbers = {prefix: dict(names) for prefix, names in self._numbers.items()}
        return index

    def __getitem__(self, number: int) -> RowSpec:
        return self.specs[number]

    def __iter__(self) -> Iterator[RowSpec]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)


class Row(NamedTuple):
    """One row of the one-process model, as it is logged and stored. Its texts are for people."""

    kind: str
    name: str
    dtype: str = ""
    pipeline_ranks: tuple[int, ...] = (0,)
    placement: str = ""
    """The placement on the tensor-parallel axis. It is empty with no such axis, or no evidence."""
    source: str = ""
    data_placement: str = ""
    """The value of a :class:`~shardscope.core.placement.DataPlacement`."""
    reason: str = ""
    """Why the row was left out, the last time that it was. Empty if it never has been."""


def changed_places(old: Sequence[object], new: Sequence[object]) -> list[int]:
    """Where a list that only grows differs from an earlier state of it, its new items included.

    Most items are the very same objects, which whole blocks are compared for much faster.
    """
    places = []
    for start in range(0, len(old), _BLOCK):
        before = old[start : start + _BLOCK]
        after = new[start : start + len(before)]
        if before != after:
            pairs = enumerate(zip(before, after, strict=True), start)
            places += [place for place, (one, other) in pairs if one != other]
    return [*places, *range(len(old), len(new))]


def describe_merge(row: Row, grid: RankGrid) -> list[str]:
    """Lines that give the row's placement on each axis, and the ranks merged."""
    lines = []
    if grid.tp > 1 and row.placement:
        lines.append(f"tp: {row.placement}, from {row.source}")
    elif grid.tp > 1:
        lines.append("tp: not known yet")
    for axis, degree in (("cp", grid.cp), ("dp", grid.dp)):
        if degree > 1:
            lines.append(f"{axis}: {_describe_data_axis(row, axis)}")
    if grid.pp > 1:
        lines.append("pp: on pipeline " + name_ranks(row.pipeline_ranks))
    ranks = [rank for index in row.pipeline_ranks for rank in grid.ranks_at(index)]
    return [*lines, f"merged over: {name_ranks(ranks)}"]


def _describe_data_axis(row: Row, axis: str) -> str:
    if row.data_placement == DataPlacement.REPLICATED_OVER_CP:
        return "replicated, from comparison across ranks" if axis == "cp" else "sharded"
    if row.kind in kinds.OF_TOKENS:
        return f"{row.data_placement} (each rank has its own tokens)"
    return row.data_placement


# Traits: what each step needs to know of every row, as arrays that are cheap to keep up to date.

_LOSS = re.compile(r"(loss|criterion)[^.]*$", re.IGNORECASE)
_EXPERT = re.compile("expert|moe", re.IGNORECASE)
_TRAITS: Final = np.dtype(
    [
        ("is_weight", bool),
        ("is_weight_grad", bool),
        ("is_scalar", bool),
        ("is_forward", bool),
        ("is_flowing", bool),
        ("is_derived", bool),
        ("is_attention_logit", bool),
        ("is_router_bias", bool),
        ("is_loss", bool),
        ("is_of_expert", bool),
        ("runs_backward", bool),
        ("is_constant", bool),
        ("is_split_among_replicas", bool),
        ("has_histogram", bool),
        ("phase", np.int8),
        ("stage", np.int32),
        ("order", np.int64),
        ("carried_size", np.int32),
        ("members", np.int32),
        ("whole_size", np.int64),
    ]
)
Traits = npt.NDArray[Any]
"""A numpy record of flags and numbers for each row, read as in ``traits["is_weight"]``."""


def no_traits() -> Traits:
    return np.zeros(0, _TRAITS)


def updated_traits(traits: Traits, specs: Sequence[RowSpec], changed: Sequence[int]) -> Traits:
    """The traits of all ``specs``. Only the ``changed`` rows' are worked out anew."""
    updated = np.zeros(len(specs), _TRAITS)
    updated.view(np.uint8)[: traits.nbytes] = traits.view(np.uint8)
    updated[list(changed)] = np.array([_traits_of(specs[number]) for number in changed], _TRAITS)
    return updated


def is_of_expert(name: str) -> bool:
    return _EXPERT.search(name) is not None


def _is_loss(spec: RowSpec) -> bool:
    """Whether a row is a single number that a module returns, or is named like a loss."""
    if spec.kind not in (kinds.ACTIVATION, kinds.SCALAR):
        return False
    is_number = spec.kind == kinds.ACTIVATION and spec.is_unsplit and spec.width == 0
    return is_number or _LOSS.search(spec.name) is not None


def _traits_of(spec: RowSpec) -> tuple[int, ...]:
    is_replicated = spec.data_placement is DataPlacement.REPLICATED
    return (
        spec.kind == kinds.WEIGHT,
        spec.kind == kinds.WEIGHT_GRAD,
        spec.kind == kinds.SCALAR,
        spec.kind in kinds.FORWARD,
        spec.kind in kinds.FLOWING,
        spec.kind in kinds.DERIVED,
        spec.kind == kinds.ATTENTION_LOGIT,
        spec.kind == kinds.ROUTER_BIAS,
        _is_loss(spec),
        is_of_expert(spec.name),
        spec.kind in kinds.GRADIENTS,
        spec.treatment is Treatment.CONSTANT,
        kinds.belongs_to_weight(spec.kind) and not is_replicated,
        spec.has_histogram,
        kinds.phase(spec.kind),
        spec.stage,
        spec.order,
        spec.carried_size,
        spec.members,
        spec.whole_size,
    )
