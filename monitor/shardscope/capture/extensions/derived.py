"""What attention, routers and experts share. Their values are *derived* from a module's call. A
site gives them their rows, and finds the pass that the call belongs to.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from shardscope.adapters.base import all_nodes
from shardscope.adapters.model import Chunk, Node
from shardscope.capture.context import Context
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.state import Interval
from shardscope.core.placement import ShardingInfo
from shardscope.core.rows import RowKey, RowSpec, Treatment
from shardscope_hooks import private
from shardscope_hooks.buffers import Label


class RecordedCall(NamedTuple):
    """Where the values of one call go."""

    interval: Interval
    origin: int
    time: int

    def label(self, row: int) -> Label:
        return row, self.origin, self.time


@dataclass(frozen=True, eq=False, slots=True)
class DerivedSite:
    """A module from whose calls values are derived, or a name that the user gives them."""

    context: Context
    name: str
    chunk: Chunk
    node: Node | None = None
    """The module. A name of the user's has none."""

    @classmethod
    def of_module(cls, context: Context, node: Node) -> DerivedSite:
        return cls(context, context.name_of(node), node.chunk, node)

    def is_training(self) -> bool:
        return self.chunk.is_training(self.chunk.root if self.node is None else self.node.module)

    def is_recomputed(self) -> bool:
        """Whether a checkpoint or a framework is running the call again."""
        return private.in_backward() or self.context.loop.recomputed is not None

    def is_wanted(self) -> bool:
        """Whether a call may have to be recorded. Ask this before touching any tensor."""
        return not (self.context.mode.is_idle() or self.is_recomputed())

    def recorded_call(self, kinds: tuple[str, ...], part: str = "") -> RecordedCall | None:
        """Find where a call's values go, if any of these kinds is measured now.

        Outside a root, each ``part`` of a call is a pass of its own.
        """
        steps, loop = self.context.steps, self.context.loop
        if steps.is_idle or self.is_recomputed() or self.context.is_off():
            return None
        forward = loop.calls.root_pass
        if forward is None:
            state = CallState.now(self.is_training())
            forward = loop.begin_call((self, part), self.chunk.index, state)
            if forward is None:
                return None
            forward.has_graph = False
            forward.is_part_of_next = self.node is not None
        interval = steps.interval()
        if interval.kinds.isdisjoint(kinds):
            return None
        time = interval.clocks[self.chunk.index].latest_forward_time()
        return RecordedCall(interval, forward.origin, time)

    def row(
        self,
        kind: str,
        name: str,
        like: torch.Tensor | None,
        sharding: ShardingInfo,
        members: int = 0,
    ) -> int:
        """Note a use of a row of this site, and return the row."""
        row = self.find_row(kind, name, like, sharding, members)
        step = self.context.steps.open_step
        if step is not None:
            step.interval.clocks[self.chunk.index].calls.append(row)
        return row

    def find_row(
        self,
        kind: str,
        name: str,
        like: torch.Tensor | None,
        sharding: ShardingInfo,
        members: int = 0,
    ) -> int:
        """Look up a row of this site. The first time, it is added with the dtype of a tensor."""
        rows, stage = self.context.rows, self.context.names[self.chunk.index].stage
        row = rows.index.find(RowKey(kind, name, stage))
        if row is None:
            treatment = Treatment.ADDITIVE if self.node is None else Treatment.PLAIN
            spec = RowSpec(kind, name, stage, treatment=treatment, members=members)
            row = rows.add(spec, torch.empty(1, device="cpu") if like is None else like, sharding)
        return row


class ObservedSites:
    """Turns the first argument of ``Monitor.observe``, a module or a name, into a site."""

    def __init__(self, context: Context) -> None:
        self._context = context
        nodes = all_nodes(context.frameworks.chunks)
        self._names = {id(node.module): context.name_of(node) for node in nodes}

    def name_of(self, given: object) -> str:
        name = self._names.get(id(given)) if isinstance(given, nn.Module) else given
        if not isinstance(name, str) or not name:
            got = repr(given) if isinstance(given, str) else f"a {type(given).__name__}"
            if isinstance(given, nn.Module):
                got += " that is no part of it"
            raise ValueError(
                f"observe() needs a name first, or a module of the watched model, but got {got}"
            )
        return name

    def new_site(self, name: str, is_module: bool) -> DerivedSite:
        context = self._context
        for node in reversed(all_nodes(context.frameworks.chunks)) if is_module else ():
            if context.name_of(node) == name:
                return DerivedSite.of_module(context, node)
        return DerivedSite(context, name, context.frameworks.chunks[-1])
