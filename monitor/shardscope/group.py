"""How ranks are arranged, as one rank sees it."""

from __future__ import annotations

import collections
import itertools
import math
import operator
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch.distributed as dist

from shardscope.adapters.groups import axis_named, mesh_axes, ranks_of, world
from shardscope.core.grid import RankGrid, describe_degrees
from shardscope.core.layout import UnsupportedLayout
from shardscope.core.messages import name_ranks

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

AXES = ("tp", "cp", "dp", "pp")


class ProcessGroup:
    """A description of how ranks are arranged. It holds no communicator, and making one is local.

    Args:
        rank: The caller's global rank. It is only checked.
        ranks: The global ranks that call ``watch``; by default all. The lowest logs.
        tp_degree: The number of tensor-parallel ranks.
        dp_degree: The number of data-parallel replicas. One of these two is derived if it is
            missing; with neither, there is no tensor parallelism.
        pp_degree: The number of pipeline ranks.
        cp_degree: The number of context-parallel ranks.
        order: The axes, of which the first varies fastest along ``ranks``. Those of degree 1
            may be left out.
    """

    def __init__(
        self,
        rank: int | None = None,
        ranks: Iterable[int] | None = None,
        tp_degree: int | None = None,
        dp_degree: int | None = None,
        *,
        pp_degree: int = 1,
        cp_degree: int = 1,
        order: str = "tp-cp-dp-pp",
    ) -> None:
        self._rank, self._ranks = _membership(rank, ranks)
        given = {"tp": tp_degree, "cp": cp_degree, "dp": dp_degree, "pp": pp_degree}
        self._degrees = _degrees(given, len(self._ranks))
        self._coordinates: dict[str, int | None] = dict.fromkeys(AXES, 0)
        self._anchor = self._rank
        position = self._ranks.index(self._rank)
        for axis in _axis_order(order, self._degrees):
            position, self._coordinates[axis] = divmod(position, self._degrees[axis])

    @classmethod
    def from_groups(
        cls,
        *,
        tp: dist.ProcessGroup | None = None,
        dp: dist.ProcessGroup | None = None,
        pp: dist.ProcessGroup | None = None,
        cp: dist.ProcessGroup | None = None,
    ) -> ProcessGroup:
        """Describe the ranks by the torch process groups that this rank is in.

        Without ``dp``, what the other groups leave of the world is data-parallel.
        """
        groups = {"tp": tp, "cp": cp, "dp": dp, "pp": pp}
        for axis, group in groups.items():
            if group is not None and not isinstance(group, dist.ProcessGroup):
                raise ValueError(
                    f"{axis}={group!r} is not a process group that this rank is in; pass what"
                    " dist.new_group() returned for this rank's own ranks"
                )
        return from_axes({axis: ranks_of(g) for axis, g in groups.items() if g is not None})

    @classmethod
    def from_mesh(cls, mesh: DeviceMesh) -> ProcessGroup:
        """Describe the ranks by a ``DeviceMesh``, with dimensions named like tp, dp_shard or pp."""
        names = getattr(mesh, "mesh_dim_names", None)
        if not names or None in map(axis_named, names):
            raise ValueError(
                f"cannot tell the axes of a mesh with mesh_dim_names={names}; name them tp, cp,"
                " pp, and dp or dp_*, or use ProcessGroup.from_groups"
            )
        return from_axes(mesh_axes(mesh, [axis_named(name) for name in names]))

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def ranks(self) -> list[int]:
        return list(self._ranks)

    @property
    def tp_degree(self) -> int:
        return self._degrees["tp"]

    @property
    def dp_degree(self) -> int:
        return self._degrees["dp"]

    @property
    def pp_degree(self) -> int:
        return self._degrees["pp"]

    @property
    def cp_degree(self) -> int:
        return self._degrees["cp"]

    def __repr__(self) -> str:
        place = ", ".join(
            f"{axis} index {index}"
            for axis, index in self._coordinates.items()
            if self._degrees[axis] > 1 and index is not None
        )
        arrangement = f"{name_ranks(self._ranks)} as {describe_degrees(**self._degrees) or 'dp=1'}"
        if place:
            arrangement += f"; rank {self._rank} at {place}"
        return f"<ProcessGroup of {arrangement}>"


class Place(NamedTuple):
    """A rank's index on each axis. One is None if only all ranks together can tell it."""

    tp: int | None
    cp: int
    dp: int | None
    pp: int | None
    anchor: int
    """The sort key that numbers the ranks on the unknown axis, and keeps known groups together."""


def degrees_of(group: ProcessGroup) -> dict[str, int]:
    return dict(group._degrees)


def coordinates_of(group: ProcessGroup) -> dict[str, int | None]:
    return dict(group._coordinates)


def place_of(group: ProcessGroup) -> Place:
    coordinates: dict[str, Any] = coordinates_of(group)
    return Place(**coordinates, anchor=group._anchor)


def build_grid(group: ProcessGroup, places: Mapping[int, Place]) -> RankGrid:
    """Put every rank on the grid, at its place. ``group`` gives the degrees."""
    degrees = group._degrees
    rank_at: dict[tuple[int, ...], int] = {}
    numbered_so_far: collections.Counter[tuple[int | None, ...]] = collections.Counter()
    for rank in sorted(places, key=lambda rank: places[rank].anchor):
        known = places[rank][: len(AXES)]
        # The ranks that agree on all known axes are numbered in turn on the unknown one.
        place = tuple(numbered_so_far[known] if index is None else index for index in known)
        numbered_so_far[known] += 1
        is_on_grid = all(index < degrees[axis] for axis, index in zip(AXES, place, strict=True))
        if rank_at.setdefault(place, rank) != rank or not is_on_grid:
            raise UnsupportedLayout(
                f"ranks disagree on the arrangement: rank {rank} is not the only one at tp index"
                f" {place[0]}, cp index {place[1]}, dp index {place[2]} and pp index {place[3]};"
                " pass the same group, with the same order, on every rank"
            )
    tp, cp, dp, pp = (range(degrees[axis]) for axis in AXES)
    groups = []
    for stage, shard in itertools.product(pp, tp):
        groups.append(tuple(rank_at[shard, part, replica, stage] for replica in dp for part in cp))
    return RankGrid(len(tp), len(cp), len(dp), len(pp), tuple(groups))


def from_axes(axes: Mapping[str, tuple[int, ...]], rest: str = "dp") -> ProcessGroup:
    """The group with these ranks along each axis. The ``rest`` axis takes what they leave over."""
    rank, size = world()
    for (one, these), (other, those) in itertools.combinations(axes.items(), 2):
        if len({*these} & {*those}) > 1:
            raise UnsupportedLayout(
                f"the {one} group ({name_ranks(these)}) and the {other} group"
                f" ({name_ranks(those)}) overlap; two axes may share only this rank"
            )
    degrees = {axis: len(axes.get(axis, [rank])) for axis in AXES}
    ranks = None
    if rest not in axes:
        degrees[rest] = size // math.prod(degrees.values())
    elif math.prod(degrees.values()) < size:
        # Part of the world. The rest of its grid is taken to repeat this rank's own steps.
        steps = itertools.product(*([other - rank for other in ranks] for ranks in axes.values()))
        ranks = [rank + sum(step) for step in steps]
    group = ProcessGroup(
        None, ranks, degrees["tp"], degrees["dp"], pp_degree=degrees["pp"], cp_degree=degrees["cp"]
    )
    group._coordinates = {axis: axes.get(axis, [rank]).index(rank) for axis in AXES}
    if rest not in axes:
        group._coordinates[rest] = None
        group._anchor = min(axes.get("tp" if rest == "dp" else "dp", [rank]))
    return group


def _membership(rank: int | None, ranks: Iterable[int] | None) -> tuple[int, tuple[int, ...]]:
    actual, size = world()
    if rank is not None and rank != actual:
        raise ValueError(f"rank={rank!r}, but this process is rank {actual}; leave rank out")
    try:
        members = tuple(sorted(map(operator.index, range(size) if ranks is None else ranks)))
    except TypeError:
        raise ValueError(f"ranks={ranks!r} is not a list of global ranks") from None
    if len(set(members)) < len(members) or not all(0 <= member < size for member in members):
        advice = "" if size > 1 else "; call torch.distributed.init_process_group() first"
        raise ValueError(
            f"ranks={list(members)} must be distinct ranks from 0 to {size - 1}{advice}"
        )
    if actual not in members:
        raise ValueError(f"rank {actual} is not in ranks={list(members)}; only members call watch")
    return actual, members


def _degrees(given: Mapping[str, Any], count: int) -> dict[str, int]:
    known = {}
    for axis, degree in given.items():
        if degree is None and axis in ("tp", "dp"):
            continue
        if isinstance(degree, bool) or not hasattr(degree, "__index__") or degree < 1:
            raise ValueError(f"{axis}_degree={degree!r} must be a whole number, 1 or more")
        if count % degree:
            divisors = ", ".join(str(n) for n in range(1, count + 1) if count % n == 0)
            ranks = f"{count} ranks" if count > 1 else "1 rank (is torch.distributed initialised?)"
            raise ValueError(
                f"{axis}_degree={degree} does not divide the {ranks}; pass one of {divisors}"
            )
        known[axis] = int(degree)
    product = math.prod(known.values())
    missing = [axis for axis in ("dp", "tp") if axis not in known]
    if count % product or (product != count and not missing):
        factors = " x ".join(f"{axis}_degree={degree}" for axis, degree in known.items())
        raise ValueError(
            f"{factors} is {product}, which does not fit the {count} ranks; pass degrees that"
            f" multiply to {count}"
        )
    # dp takes the remaining ranks. If tp is missing too, it is 1.
    known.update(zip(missing, [count // product, 1], strict=False))
    return {axis: known[axis] for axis in AXES}


def _axis_order(order: str, degrees: Mapping[str, int]) -> list[str]:
    names = str(order).lower().split("-")
    # Megatron's own order string works too: its expert axis lies within the data-parallel one.
    axes = [name for name in names if name != "ep"]
    needed = [axis for axis in AXES if degrees[axis] > 1]
    if len(set(names)) < len(names) or not {*needed} <= {*axes} <= {*AXES}:
        raise ValueError(
            f"order={order!r} must name each of {', '.join(needed or AXES)} once and no unknown"
            " axis, as in 'tp-cp-dp-pp'"
        )
    return axes
