"""Which rows make up the lines of the picture."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import Globs, layer_around
from shardscope.core.rows import Row
from shardscope.core.table import Ints


class Line(NamedTuple):
    name: str
    members: list[int]
    """Positions of rows. A layer's weights merge into one line; any other line has one row."""
    layer: str = ""
    """The numbered layer that it is, or is part of."""
    expandable: bool = False
    nested: bool = False


def layer_of(name: str) -> str:
    return layer_around(name) or ""


def lines_of(
    rows: Sequence[Row], kind: str, pattern: str, by_layer: bool, expanded: Collection[str]
) -> list[Line]:
    """From the model's input down to its output, for gradients too."""
    own = [Line(r.name, [i], layer_of(r.name)) for i, r in enumerate(rows) if r.kind == kind]
    if kind in kinds.GRADIENTS:
        own.reverse()
    if pattern:
        globs = Globs([pattern if set(pattern) & set("*?[") else f"*{pattern}*"])
        return [line for line in own if line.name in globs]
    layers: dict[str, list[Line]] = {}
    for line in own:
        if line.layer:
            layers.setdefault(line.layer, []).append(line)
    if not by_layer or len(layers) < 2:
        return own
    lines = []
    for layer, parts in layers.items():
        inner = [part for part in parts if part.name != layer]
        members = [part.members[0] for part in parts]
        if kind in kinds.FLOWING:
            members = [part.members[0] for part in parts if part.name == layer]
        own_line = [Line(layer, members, layer, expandable=bool(inner))] if members else []
        shown = inner if layer in expanded or not members else []
        nested = [part._replace(nested=bool(members)) for part in shown]
        # A layer's output comes after its parts', or it would seem to be where a fault began.
        is_output = kind in (kinds.ACTIVATION, kinds.ACTIVATION_GRAD)
        lines += nested + own_line if is_output else own_line + nested
    return lines


def members_of(lines: Sequence[Line]) -> tuple[Ints, Ints]:
    """All lines' rows, one after the other, and where each line's begin."""
    starts = np.cumsum([0, *(len(line.members) for line in lines)])[:-1]
    return np.array([row for line in lines for row in line.members], np.int64), starts
