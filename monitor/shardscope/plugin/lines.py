"""The lines of the picture: the parts of the tree that are in view, and what each one shows."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from shardscope.core import kinds, members
from shardscope.core.patterns import Globs, path_to
from shardscope.core.rows import Row
from shardscope.plugin.tree import Node, further_outputs, tree_of


class Shows(str, enum.Enum):
    ROW = "row"
    MERGED = "merged"
    """Several weights as one tensor."""
    WORST = "worst"
    """The one of several rows that stands out most, chosen for each cell."""
    MEMBER = "member"
    """One of a row's heads or experts."""
    NOTHING = "nothing"
    """The heading of an open module."""


class Part(NamedTuple):
    """A thing with one value at each step: a row, some merged rows, a head or an expert."""

    rows: tuple[int, ...]
    member: int | None = None


class Line(NamedTuple):
    name: str
    shows: Shows
    rows: tuple[int, ...]
    """The positions of the rows that the line's values come from."""
    covers: tuple[int, ...]
    """The rows that have no other line, whether or not this one shows their values."""
    parents: tuple[str, ...] = ()
    """The open lines around this one, from the outermost."""
    can_open: bool = False
    is_open: bool = False
    member: int | None = None

    @property
    def parts(self) -> list[Part]:
        if self.shows is Shows.WORST:
            return [Part((row,)) for row in self.rows]
        return [Part(self.rows, self.member)] if self.rows else []


@dataclass(frozen=True)
class Lines:
    """The choices that decide the lines of one kind."""

    rows: tuple[Row, ...]
    kind: str
    opened: Collection[str]
    shows_worst: bool
    can_merge: Callable[[str], bool]
    """Says whether the weights within a module of this name can be read as one tensor."""
    member_counts: Mapping[int, int]
    """The number of heads or experts of each row that opens into those, by its position."""

    def as_tree(self) -> list[Line]:
        """The lines from the model's input down to its output, for gradients too."""
        return list(self._of_nodes(tree_of(self.rows, self.kind), ()))

    def as_list(self, pattern: str) -> list[Line]:
        """One line for each row, or for each row that matches a pattern."""
        positions = [row for node in tree_of(self.rows, self.kind) for row in node.rows]
        names = [self.rows[row].name for row in positions]
        wanted = matching(pattern, names) if pattern else set(names)
        nodes = []
        for row, name in zip(positions, names, strict=True):
            if name in wanted:
                nodes.append(Node(name, row, (), (row,)))
        return list(self._of_nodes(nodes, ()))

    def _of_nodes(self, nodes: Sequence[Node], parents: tuple[str, ...]) -> Iterator[Line]:
        for node in nodes:
            can_open = bool(node.children) or node.row in self.member_counts
            if can_open and node.name in self.opened:
                yield from self._open(node, parents)
            else:
                shows, rows = self._shown_when_closed(node)
                yield Line(node.name, shows, rows, node.rows, parents, can_open)

    def _shown_when_closed(self, node: Node) -> tuple[Shows, tuple[int, ...]]:
        if not node.children:
            return Shows.ROW, node.rows
        if self.shows_worst:
            return Shows.WORST, node.rows
        if node.row is not None:
            return Shows.ROW, (node.row,)
        outputs = further_outputs(node.name, node.children)
        if outputs:
            return Shows.ROW, outputs[0].rows
        return (Shows.MERGED if self._merges(node) else Shows.WORST), node.rows

    def _open(self, node: Node, parents: tuple[str, ...]) -> Iterator[Line]:
        heading = Line(node.name, Shows.NOTHING, (), (), parents, can_open=True, is_open=True)
        inside = (*parents, node.name)
        if node.row is None:
            is_merged = self._merges(node) and not self.shows_worst
            yield heading._replace(shows=Shows.MERGED, rows=node.rows) if is_merged else heading
            yield from self._of_nodes(node.children, inside)
        elif self.kind in kinds.OUTPUTS:
            # A module's output comes after its parts', or it would seem to be where a fault began.
            outputs = further_outputs(node.name, node.children)
            yield heading
            yield from self._of_nodes(
                [child for child in node.children if child not in outputs], inside
            )
            yield Line(node.name, Shows.ROW, (node.row,), (node.row,), inside)
            yield from self._of_nodes(outputs, inside)
        else:
            yield heading._replace(shows=Shows.ROW, rows=(node.row,), covers=(node.row,))
            for member in range(self.member_counts.get(node.row, 0)):
                name = f"{node.name} {members.noun_of(self.kind)} {member}"
                yield Line(name, Shows.MEMBER, (node.row,), (), inside, member=member)
            yield from self._of_nodes(node.children, inside)

    def _merges(self, node: Node) -> bool:
        """Say whether a node's weights show as one tensor. A total that lacks one has no value."""
        if not (kinds.belongs_to_weight(self.kind) and self.can_merge(node.name)):
            return False
        return not any(self.rows[row].reason for row in node.rows)


def matching(pattern: str, names: Sequence[str]) -> set[str]:
    """The names that a filter selects.

    A glob may begin at any dot. If it matches a module that has no row itself, as for weights, it
    selects the rows within. Plain text may be anywhere in a name, in either case.
    """
    lowered = pattern.lower()
    if not set(pattern) & set("*?["):
        return {name for name in names if lowered in name.lower()}
    globs, with_row = Globs([pattern, f"*.{pattern}"]), set(names)
    found = set()
    for name in names:
        modules = [module for module in path_to(name) if module not in with_row]
        if name in globs or any(module in globs for module in modules):
            found.add(name)
    if found:
        return found
    anywhere = Globs([f"*{lowered}*"])
    return {name for name in names if name.lower() in anywhere or lowered in name.lower()}
