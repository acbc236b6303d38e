"""The rows of one kind as a tree of the model's parts."""

from __future__ import annotations

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.patterns import is_layer, path_to
from shardscope.core.rows import Row
from shardscope.plugin.order import (
    ExecutionOrder,
    from_input_to_output,
    is_named_expert,
    split_last_number,
)


class Node(NamedTuple):
    """A module, a weight, or one of a module's outputs."""

    name: str
    row: int | None
    """The position of its own row, if it has one."""
    children: tuple[Node, ...]
    rows: tuple[int, ...]
    """Its own and all within it, in order of execution."""


@dataclass
class _Branch:
    """A node while the tree is being built."""

    name: str
    row: int | None = None
    size: int = 0
    children: dict[str, _Branch] = field(default_factory=dict)


@functools.lru_cache(maxsize=4)
def tree_of(rows: tuple[Row, ...], kind: str) -> tuple[Node, ...]:
    """The top level: each layer or stage, and whatever comes before, between and after them.

    The modules around those, such as ``model`` and ``model.layers``, are not levels.
    """
    root = _Branch("")
    for position in from_input_to_output(rows, kind):
        branch = root
        branch.size += 1
        for name in path_to(rows[position].name):
            branch = branch.children.setdefault(name, _Branch(name))
            branch.size += 1
        branch.row = position

    order = ExecutionOrder(rows, kind)
    top = {branch.name: branch for branch in _TopLevel(kind, order, root.size).within(root)}
    builder = _NodeBuilder(rows, kind, order)
    return tuple(builder.build(top[name]) for name in order.sort(list(top)))


class _TopLevel:
    """Tells the modules that wrap the layers from the layers and the other parts."""

    def __init__(self, kind: str, order: ExecutionOrder, row_count: int) -> None:
        self._is_of_weights = kinds.belongs_to_weight(kind)
        self._order = order
        self._row_count = row_count

    def within(self, parent: _Branch) -> Iterator[_Branch]:
        numbered = self._numbered_children(parent)
        for name in self._order.sort(list(parent.children)):
            branch = parent.children[name]
            has_most_rows = 2 * branch.size > self._row_count
            if name in numbered:  # Of those, only an item of a model that is an nn.Sequential.
                is_wrapper = name.isdigit() and has_most_rows and self._holds_layers(branch)
            else:
                is_wrapper = has_most_rows or self._holds_layers(branch)
            if is_wrapper and branch.children and not is_named_expert(name):
                yield from self.within(branch)
                if branch.row is not None:
                    yield _Branch(name, branch.row, size=1)
            else:
                yield branch

    def _numbered_children(self, parent: _Branch) -> set[str]:
        """Those like ``layers.0``, and those like ``layer1`` that have parts and a ``layer2``."""
        by_prefix = collections.defaultdict(list)
        for name, child in parent.children.items():
            numbered = split_last_number(name)
            if numbered is not None and (_is_list_item(name) or self._has_submodules(child)):
                by_prefix[numbered[0]].append(name)
        found = set()
        for names in by_prefix.values():
            if len(names) > 1 or _is_list_item(names[0]):
                found.update(names)
        return found

    def _has_submodules(self, branch: _Branch) -> bool:
        if self._is_of_weights:
            return any(child.children for child in branch.children.values())
        return any(":" not in name for name in branch.children)

    def _holds_layers(self, branch: _Branch) -> bool:
        if self._numbered_children(branch):
            return True
        return any(self._holds_layers(child) for child in branch.children.values())


def _is_list_item(name: str) -> bool:
    return name.rpartition(".")[2].isdigit()


class _NodeBuilder:
    def __init__(self, rows: Sequence[Row], kind: str, order: ExecutionOrder) -> None:
        self._rows = rows
        self._kind = kind
        self._order = order

    def build(self, branch: _Branch) -> Node:
        """It leaves out the levels that would open into a single line."""
        names = self._order.sort(list(branch.children))
        children = tuple(self.build(branch.children[name]) for name in names)
        if len(children) == 1 and children[0].row is None:
            children = children[0].children
        if branch.row is None and branch.size == 1:
            [row] = children[0].rows
            name = branch.name if is_layer(branch.name) else self._rows[row].name
            return Node(name, row, (), (row,))

        rows = [row for child in children for row in child.rows]
        if branch.row is not None:
            place = 0
            if self._kind in kinds.OUTPUTS:
                place = len(rows) - len(further_outputs(branch.name, children))
            rows.insert(place, branch.row)
        return Node(branch.name, branch.row, children, tuple(rows))


def further_outputs(name: str, children: Sequence[Node]) -> list[Node]:
    """Those of a module's children that are no modules, such as ``attention:1``."""
    return [child for child in children if child.name.startswith(f"{name}:")]


def nodes_around(tree: Sequence[Node], row: int) -> list[Node]:
    """From the top level down to the node of a row."""
    for node in tree:
        if row in node.rows:
            return [node, *nodes_around(node.children, row)]
    return []
