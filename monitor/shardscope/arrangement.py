"""Find how the ranks are arranged from what the frameworks show, or check what the user says."""

from __future__ import annotations

import math
from collections.abc import Sequence

from shardscope.adapters.descriptions import RankDescription
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import Axes, world
from shardscope.core.messages import name_ranks
from shardscope.group import ProcessGroup, coordinates_of, degrees_of, from_axes


def arrange(frameworks: Frameworks, given: object) -> ProcessGroup:
    """The user's group if the model bears it out, or else the one that the model shows."""
    if given is None:
        return _discover(frameworks.describe_ranks() if world()[1] > 1 else [])
    if not isinstance(given, ProcessGroup):
        raise ValueError(
            f"group is a {type(given).__module__}.{type(given).__name__}, not a"
            " shardscope.ProcessGroup; use ProcessGroup.from_groups(tp=...) or .from_mesh()"
        )
    for description in frameworks.describe_ranks():
        if description.binding_axes:
            _check(given, description)
    return given


def _discover(descriptions: Sequence[RankDescription]) -> ProcessGroup:
    size = world()[1]
    axes: Axes = {}
    for description in descriptions:
        axes = description.axes | axes
    if len(set(axes.get("cp", ())) & set(axes.get("dp", ()))) > 1:
        del axes["dp"]  # Gradients are reduced over both; what cp leaves is derived.
    if "dp" in axes and math.prod(map(len, axes.values())) < size:
        found = "; ".join(f"{axis} over {name_ranks(ranks)}" for axis, ranks in axes.items())
        raise ValueError(
            f"the model's groups ({found}) do not account for all {size} ranks; describe them"
            " with group=shardscope.ProcessGroup(tp_degree=..., pp_degree=...), or"
            " ProcessGroup(ranks=...) to watch only some"
        )
    for description in descriptions:
        # A data-parallel group that fills the world leaves no room for tensor parallelism.
        if description.problem_without_tp and "tp" not in axes and "dp" not in axes:
            raise ValueError(description.problem_without_tp)
        if description.problem:
            raise ValueError(description.problem)
    return from_axes(axes)


def _check(given: ProcessGroup, description: RankDescription) -> None:
    own = from_axes(description.axes)
    for axis in description.binding_axes:
        has_same_degree = degrees_of(given)[axis] == degrees_of(own)[axis]
        has_same_place = coordinates_of(given)[axis] in (coordinates_of(own)[axis], None)
        if not (has_same_degree and has_same_place):
            raise ValueError(
                f"group={given!r} contradicts the model's own groups, which give {own!r}; leave"
                " group out"
            )
