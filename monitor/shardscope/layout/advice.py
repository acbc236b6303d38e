"""Spell out a layout as the ``group=`` that describes it."""

from __future__ import annotations

import itertools

from shardscope.core.grid import RankGrid

_USUAL_ORDER = ("tp", "dp", "pp")


def spell_group(grid: RankGrid) -> str:
    """For a grid with no context parallelism."""
    degrees = {axis: getattr(grid, axis) for axis in _USUAL_ORDER if getattr(grid, axis) > 1}
    arguments = [f"{axis}_degree={degree}" for axis, degree in degrees.items()]
    for order in itertools.permutations(degrees):
        if _is_in_order(grid, [(axis, degrees[axis]) for axis in order]):
            if order != tuple(degrees):
                arguments.append(f'order="{"-".join(order)}"')
            return f"group=shardscope.ProcessGroup({', '.join(arguments)})"

    first = grid.locate(grid.logging_rank)
    stages = [grid.grid[index * grid.tp][0] for index in range(grid.pp)]
    along = {"tp": first.tp_ranks, "dp": first.data_ranks, "pp": stages}
    groups = ", ".join(f"{axis}={axis}_group" for axis in degrees)
    listing = ", ".join(f"{axis}_group has ranks {list(along[axis])}" for axis in degrees)
    return f"group=shardscope.ProcessGroup.from_groups({groups}), where on one rank {listing}"


def spell_choices(ranks: int) -> str:
    """For when the evidence fits no layout."""
    return (
        f"pass group=shardscope.ProcessGroup(tp_degree={ranks}) if the ranks split the weights, or"
        f" group=shardscope.ProcessGroup(pp_degree={ranks}) if they are pipeline stages. Replicas"
        " need the same weights, and experts their global names"
    )


def _is_in_order(grid: RankGrid, axes: list[tuple[str, int]]) -> bool:
    """Whether the axes, of which the first varies fastest, give the grid's data-parallel groups."""
    groups: dict[tuple[int, int], set[int]] = {}
    for position, rank in enumerate(sorted(itertools.chain(*grid.grid))):
        place = dict.fromkeys(_USUAL_ORDER, 0)
        for axis, degree in axes:
            position, place[axis] = divmod(position, degree)
        groups.setdefault((place["pp"], place["tp"]), set()).add(rank)
    return all(set(grid.grid[pp * grid.tp + tp]) == ranks for (pp, tp), ranks in groups.items())
