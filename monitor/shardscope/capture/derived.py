"""What the probes of attention and of routers share: their rows, and the pass of a call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from shardscope.adapters.model import Chunk, Node
from shardscope.capture.loop import Mode
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.step import Interval
from shardscope.core.placement import ShardingInfo
from shardscope.core.rows import RowKey, RowSpec, Treatment
from shardscope_hooks import private
from shardscope_hooks.buffers import Label


class RecordedCall(NamedTuple):
    interval: Interval
    origin: int
    time: int

    def label(self, row: int) -> Label:
        return row, self.origin, self.time


@dataclass(frozen=True, eq=False, slots=True)
class DerivedSite:
    """A module from whose calls values are derived, or a name that the user gives them."""

    context: ProbeContext
    name: str
    chunk: Chunk
    stage: int
    node: Node | None = None
    """None for a name of the user's."""

    def is_training(self) -> bool:
        return self.chunk.is_training(self.chunk.root if self.node is None else self.node.module)

    def is_repeated(self) -> bool:
        """Whether a checkpoint or a framework is running the call again."""
        return private.in_backward() or self.context.loop.replayed is not None

    def recorded_call(self, kinds: tuple[str, ...], part: str = "") -> RecordedCall | None:
        """Where a call's values go, if any of these kinds is measured now.

        Outside a root, each ``part`` of a call is a pass of its own.
        """
        steps, loop = self.context.steps, self.context.loop
        if steps.is_idle or self.is_repeated() or self.context.is_off():
            return None
        forward = loop.calls.root_pass
        if forward is None:
            forward = loop.begin_call((self, part), self.chunk.index, Mode.now(self.is_training()))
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
        experts: int = 0,
    ) -> int:
        """It is added at its first use, with the dtype of a tensor."""
        rows = self.context.meter.rows
        row = rows.index.find(RowKey(kind, name, self.stage))
        if row is not None:
            return row
        step = self.context.steps.open_step
        order = 0 if step is None else step.intervals[-1].clocks[self.chunk.index].position + 1
        treatment = Treatment.ADDITIVE if self.node is None else Treatment.PLAIN
        spec = RowSpec(kind, name, self.stage, order=order, treatment=treatment, experts=experts)
        return rows.add(spec, torch.empty(1, device="cpu") if like is None else like, sharding)
