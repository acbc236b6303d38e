"""Find what is computed between a column-parallel layer and the row-parallel layer after it.

Such tensors are sharded even when the shards happen to look alike. "Computed from" is read off
the autograd graph, so something unrelated that merely runs in between is not caught up in it.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Iterator

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import Node

from shardscope_hooks import private

# Behind one of these, a tensor is no longer the column's shard.
_COLLECTIVE_WORDS = ("gather", "reduce", "alltoall", "all_to_all", "redistribute")

Columns = frozenset[Hashable]
_NONE: Columns = frozenset()


class Role(enum.Enum):
    """What a tensor is to the search for sharded ones."""

    COLUMN_OUTPUT = enum.auto()
    ROW_INPUT = enum.auto()
    WHOLE = enum.auto()
    UNKNOWN = enum.auto()


class Lineage:
    """Follows each column-parallel layer through the first step in which it has a graph."""

    def __init__(self, found: Callable[[int], None]) -> None:
        """``found`` is given each row that proves to lie between two such layers."""
        self._found = found
        self._traced: set[Hashable] = set()
        self._started: set[Hashable] = set()
        self._sources: dict[Node, Columns] = {}
        self._candidates: list[tuple[int, Columns]] = []
        self._open: set[Hashable] = set()
        """The columns whose row-parallel layer has not run yet."""

    def follow(self, site: Hashable, role: Role, tensor: torch.Tensor, rows: list[int]) -> None:
        """Take in a tensor that has a graph, with its rows, as it passes a site."""
        if role is Role.COLUMN_OUTPUT and tensor.grad_fn is not None and site not in self._traced:
            self._started.add(site)
            self._open.add(site)
            self._mark(tensor, frozenset([site]))
        elif not self._open:
            return
        elif role in (Role.WHOLE, Role.COLUMN_OUTPUT):
            self._mark(tensor, _NONE)  # Whatever it came from, no open column's shard goes on.
        elif role is Role.ROW_INPUT:
            self._row_input(tensor)
        elif rows:
            columns = self._columns_behind(tensor.grad_fn)
            if columns:
                self._candidates += [(row, columns) for row in rows]

    def _row_input(self, tensor: torch.Tensor) -> None:
        """A row-parallel layer takes this shard, which settles everything on the way to it."""
        consumed = self._columns_behind(tensor.grad_fn)
        for row, columns in self._candidates:
            if columns & consumed:
                self._found(row)
        self._candidates = [
            (row, columns) for row, columns in self._candidates if not columns & consumed
        ]
        self._open -= consumed
        if not self._open:
            self.forget_graph()

    def forget_graph(self) -> None:
        """Let go of the graph, whose nodes keep activations alive."""
        self._open.clear()
        self._sources.clear()
        self._candidates.clear()

    def end_step(self) -> None:
        self.forget_graph()
        self._traced |= self._started

    def _mark(self, tensor: torch.Tensor, columns: Columns) -> None:
        if tensor.grad_fn is not None:
            self._sources[tensor.grad_fn] = columns
        # An in-place operation on a view continues from the node of its base.
        base = private.view_base(tensor)
        if base is not None and base.grad_fn is not None and not _is_custom(tensor.grad_fn):
            self._sources[base.grad_fn] = columns

    def _columns_behind(self, start: Node | None) -> Columns:
        """The column-parallel layers whose shards an autograd node was computed from."""
        if start is None:
            return _NONE
        sources, stack = self._sources, [start]
        while stack:
            node = stack[-1]
            if node not in sources:
                edges = () if is_collective(node) else node.next_functions
                parents = [parent for parent, _ in edges if parent]
                unvisited = [parent for parent in parents if parent not in sources]
                if unvisited:
                    stack.extend(unvisited)
                    continue
                sources[node] = _NONE.union(*(sources[parent] for parent in parents))
            stack.pop()
        return sources[start]


def is_gathered(tensor: torch.Tensor) -> bool:
    """Whether the last thing done to the tensor was a gather across ranks."""
    return _is_custom(tensor.grad_fn) and "gather" in type(tensor.grad_fn).__name__.lower()


def latest_function(tensor: torch.Tensor, first_node: int) -> Node | None:
    """The latest custom ``Function`` behind a tensor, among the nodes from that number on."""
    nodes = _nodes_behind(tensor.grad_fn, first_node)
    functions = [node for node in nodes if _is_custom(node) and not _is_wait(node)]
    return max(functions, key=private.node_number, default=None)


def leaves_behind(function: Node, first_node: int) -> Iterator[torch.Tensor]:
    """The leaves that go into a ``Function`` through no other one, and no older node."""
    for start, _ in function.next_functions:
        for node in _nodes_behind(start, first_node):
            if hasattr(node, "variable"):
                yield node.variable


def _nodes_behind(start: Node | None, first_node: int) -> Iterator[Node]:
    """Walk back from a node, as far as custom ``Function`` nodes, leaves and older nodes."""
    seen, stack = set(), [start]
    while stack:
        node = stack.pop()
        if node is None or node in seen or private.node_number(node) < first_node:
            continue
        seen.add(node)
        yield node
        # A functional collective is followed by a Function that only waits for it.
        if not _is_custom(node) or _is_wait(node):
            stack += [parent for parent, _ in node.next_functions]


def _is_wait(node: Node) -> bool:
    return "wait" in node.name().lower() or "wrap_tensor" in node.name()


def _is_custom(node: object) -> bool:
    return isinstance(node, BackwardCFunction)


def is_collective(node: Node) -> bool:
    return _is_custom(node) and any(word in node.name().lower() for word in _COLLECTIVE_WORDS)
