"""The rows of one kind as a tree of the model's parts, in order of execution."""

from __future__ import annotations

import collections
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.patterns import is_layer, path_to
from shardscope.core.rows import Row

_NUMBERED = re.compile(r"([^:]*?)([0-9]+)")
_SHOWING_ORDER = (kinds.ACTIVATION, kinds.ACTIVATION_GRAD, kinds.INPUT, kinds.INPUT_GRAD)


class Node(NamedTuple):
    """A module, a weight, or one of a module's outputs."""

    name: str
    row: int | None
    """The position of the node's row, if it has one."""
    children: tuple[Node, ...]
    rows: tuple[int, ...]
    """The node's row and all rows within it, in order of execution."""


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
    return tuple(_node_of(top[name], rows, kind, order) for name in order.sort(list(top)))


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
            if name in numbered:  # A numbered module wraps only as an item of a root nn.Sequential.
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
        """The numbered children: ``layers.0``, or ``layer1`` if it has parts and a ``layer2``."""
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


def _node_of(branch: _Branch, rows: Sequence[Row], kind: str, order: ExecutionOrder) -> Node:
    """Build a branch's node, leaving out the levels that would open into a single line."""
    names = order.sort(list(branch.children))
    children = tuple(_node_of(branch.children[name], rows, kind, order) for name in names)
    if len(children) == 1 and children[0].row is None:
        children = children[0].children
    if branch.row is None and branch.size == 1:
        [row] = children[0].rows
        name = branch.name if is_layer(branch.name) else rows[row].name
        return Node(name, row, (), (row,))

    within = [row for child in children for row in child.rows]
    if branch.row is not None:
        place = 0
        if kind in kinds.OUTPUTS:  # A module's output follows its parts'.
            place = len(within) - len(further_outputs(branch.name, children))
        within.insert(place, branch.row)
    return Node(branch.name, branch.row, children, tuple(within))


def further_outputs(name: str, children: Sequence[Node]) -> list[Node]:
    """The children of a module that are not modules but outputs, such as ``attention:1``."""
    return [child for child in children if child.name.startswith(f"{name}:")]


def nodes_around(tree: Sequence[Node], row: int) -> list[Node]:
    """The nodes from the top level down to that of a row."""
    for node in tree:
        if row in node.rows:
            return [node, *nodes_around(node.children, row)]
    return []


def split_last_number(name: str) -> tuple[str, int] | None:
    """``layers.3`` is ``("layers.", 3)``, and ``layer3`` is ``("layer", 3)``."""
    match = _NUMBERED.fullmatch(name)
    return None if match is None else (match[1], int(match[2]))


def is_named_expert(name: str) -> bool:
    """Recognise names such as ``mlp.experts``, ``mlp.local_experts.`` and ``mlp.expert_``."""
    return "expert" in name.rstrip(".").rpartition(".")[2].lower()


def from_input_to_output(rows: Sequence[Row], kind: str) -> list[int]:
    """The positions of a kind's rows, as they are stored. Gradients are turned round."""
    positions = [position for position, row in enumerate(rows) if row.kind == kind]
    return positions[::-1] if kind in kinds.GRADIENTS else positions


class ExecutionOrder:
    """Sorts a model's parts in order of execution.

    Weights are stored in order of definition, so they take their order from their modules' calls.
    """

    def __init__(self, rows: Sequence[Row], kind: str) -> None:
        self._routers = {row.name for row in rows if row.kind == kinds.EXPERT_LOAD}
        if kinds.belongs_to_weight(kind):
            present = {row.kind for row in rows}
            kind = next((other for other in _SHOWING_ORDER if other in present), "")
        names = [rows[position].name for position in from_input_to_output(rows, kind)]
        self._time_of_row = {name: time for time, name in enumerate(names)}
        self._times_within: dict[str, list[int]] = {}
        for time, name in enumerate(names):
            for part in path_to(name):
                self._times_within.setdefault(part, []).append(time)

    def sort(self, names: Sequence[str]) -> list[str]:
        """Sort names. A part that has never been seen to run stays behind the one before it."""
        times, time = {}, -1
        for name in names:
            if name in self._time_of_row:
                time = self._time_of_row[name]
            elif name in self._times_within:
                within = self._times_within[name]
                time = within[len(within) // 2]
            times[name] = time
        return self._sort_numbered(sorted(names, key=times.__getitem__))

    def _sort_numbered(self, names: list[str]) -> list[str]:
        """Sort a list's items by number, where their order of execution is an accident."""
        lists = collections.defaultdict(list)
        for place, name in enumerate(names):
            numbered = split_last_number(name)
            if numbered is not None:
                lists[numbered[0]].append((numbered[1], name, place))
        result = list(names)
        for prefix, items in lists.items():
            if self._holds_experts(prefix) or not self._ran_in_turn([item[1] for item in items]):
                places = [place for _, _, place in items]
                for place, (_, name, _) in zip(places, sorted(items), strict=True):
                    result[place] = name
        return result

    def _holds_experts(self, prefix: str) -> bool:
        if is_named_expert(prefix):
            return True
        if not prefix.endswith("."):
            return False
        parent, dot, _ = prefix[:-1].rpartition(".")
        # A module that is named gate may be anything, unless it is known to route.
        return f"{parent}{dot}router" in self._times_within or f"{parent}{dot}gate" in self._routers

    def _ran_in_turn(self, names: Sequence[str]) -> bool:
        """Say whether each module ended before the next began. In formats 1 and 2, one that first
        runs in a later pass is stored among the parts of another.
        """
        if not all(name in self._times_within for name in names):
            return False
        times = [self._times_within[name] for name in names]
        return all(earlier[-1] < later[0] for earlier, later in itertools.pairwise(times))
