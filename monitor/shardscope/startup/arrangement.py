"""What the frameworks show of how the ranks are arranged, or what the user says.

Whatever they leave open is assumed for now, and found from the evidence of the first step.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardscope.adapters.descriptions import RankDescription
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.groups import Axes, world
from shardscope.core.layout import UnsupportedLayout
from shardscope.core.messages import name_ranks
from shardscope.group import ProcessGroup, coordinates_of, degrees_of, from_axes


class Arrangement(NamedTuple):
    """How the ranks are arranged, as far as one rank can tell in ``watch``."""

    group: ProcessGroup
    known_axes: Collection[str]
    """The axes that a framework has shown."""
    is_given: bool
    is_complete: bool
    """Whether the frameworks' own groups account for all ranks."""
    has_parallel_layers: bool


def arrange(frameworks: Frameworks, given: object) -> Arrangement:
    if given is not None and not isinstance(given, ProcessGroup):
        raise ValueError(
            f"group is a {type(given).__module__}.{type(given).__name__}, not a"
            " shardscope.ProcessGroup; use ProcessGroup.from_groups(tp=...) or .from_mesh()"
        )
    size = world()[1]
    descriptions = frameworks.describe_ranks() if size > 1 or given is not None else []
    axes = _combine(descriptions)
    has_layers = any(description.has_parallel_layers for description in descriptions)
    if given is not None:
        for description in descriptions:
            if description.binding_axes:
                _check(given, description)
        return Arrangement(given, list(axes), True, False, has_layers)

    for description in descriptions:
        if description.problem:
            raise UnsupportedLayout(description.problem)
    is_complete = math.prod(map(len, axes.values())) >= size
    rest = "dp" if is_complete else _open_axis(axes, size)
    return Arrangement(from_axes(axes, rest), list(axes), False, is_complete, has_layers)


def _combine(descriptions: Sequence[RankDescription]) -> Axes:
    axes: Axes = {}
    for description in descriptions:
        axes = description.axes | axes
    if len(set(axes.get("cp", ())) & set(axes.get("dp", ()))) > 1:
        del axes["dp"]  # Gradients are reduced over both; what cp leaves is derived.
    return axes


def _open_axis(axes: Axes, size: int) -> str:
    """The axis along which the ranks that no framework accounts for are assumed to lie."""
    for axis in ("dp", "pp", "tp"):
        if axis not in axes and size % math.prod(map(len, axes.values())) == 0:
            return axis
    found = "; ".join(f"{axis} over {name_ranks(ranks)}" for axis, ranks in axes.items())
    raise UnsupportedLayout(
        f"the model's groups ({found}) do not account for all {size} ranks; describe them"
        " with group=shardscope.ProcessGroup(tp_degree=..., pp_degree=...), or"
        " ProcessGroup(ranks=...) to watch only some"
    )


def _check(given: ProcessGroup, description: RankDescription) -> None:
    shown = from_axes(description.axes)
    for axis in description.binding_axes:
        has_same_degree = degrees_of(given)[axis] == degrees_of(shown)[axis]
        has_same_place = coordinates_of(given)[axis] in (coordinates_of(shown)[axis], None)
        if not (has_same_degree and has_same_place):
            raise ValueError(
                f"group={given!r} contradicts the model's own groups, which give {shown!r}; leave"
                " group out"
            )
