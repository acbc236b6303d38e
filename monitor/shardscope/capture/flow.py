"""Put probes on the modules, and give a row to each tensor that flows through them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import torch
from torch import nn

from shardscope.adapters.base import Passage, Position, Removable
from shardscope.adapters.stack import Stack
from shardscope.capture.model import Chunk, Node
from shardscope.capture.rowbook import RowBook
from shardscope.core import kinds
from shardscope.core import rows as roles
from shardscope.core.placement import Placement, PlacementHint, ShardingInfo, Source
from shardscope.core.rows import RowSpec
from shardscope.options import Options
from shardscope_hooks import compiled
from shardscope_hooks.attachments import attach_after, attach_before
from shardscope_hooks.clock import Clock
from shardscope_hooks.gradients import Gradients
from shardscope_hooks.lineage import Lineage
from shardscope_hooks.probes import (
    Context,
    InputProbe,
    OutputProbe,
    Probe,
    Role,
    RootProbe,
    RowPair,
)
from shardscope_hooks.recorder import Recorder


class Flow:
    """The probes of all of this rank's chunks."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        options: Options,
        stack: Stack,
        position: Position,
        book: RowBook,
        recorder: Recorder,
        on_call: Callable[[], None],
    ) -> None:
        self.options = options
        self.stack = stack
        self.position = position
        self.book = book
        self._chunks = chunks
        parallel = position.tp > 1
        self._gradients = Gradients(recorder)
        self._lineage = Lineage(book.between_parallel_layers) if parallel else None
        self.contexts = [
            Context(c.root, Clock(c.stage), recorder, self._gradients, self._lineage, on_call)
            for c in chunks
        ]
        self.module_names = {node.name for chunk in chunks for node in chunk.nodes}
        self._observed: dict[str, tuple[Probe, Placement | None]] = {}
        self._handle = compiled.register(self)

    def attach(
        self, on_earlier_stage: Collection[tuple[int, str]], handles: list[Removable]
    ) -> None:
        """``on_earlier_stage`` lists, by stage and name, modules whose input is not the first."""
        options = self.options
        included = options.include and options.include.modules()
        sides = [
            side for side in kinds.FORWARD if {side, kinds.GRADIENT_OF[side]} & {*options.kinds}
        ]
        for chunk, context in zip(self._chunks, self.contexts, strict=True):
            for node in chunk.nodes:
                if not node.is_callable or isinstance(node.module, torch.jit.ScriptModule):
                    continue
                watched = (
                    not included or node.name in included
                ) and node.name not in options.exclude
                for side in kinds.FORWARD:
                    repeated = side == kinds.INPUT and (chunk.stage, node.name) in on_earlier_stage
                    site = _ModuleSite(self, node, side, watched and side in sides and not repeated)
                    if site.watched or (sides and self._lineage and site.guides_lineage()):
                        handles.append(_hook(node.module, side, context, site))
            if not isinstance(chunk.root, torch.jit.ScriptModule):
                handles.append(attach_before(chunk.root, RootProbe(context)))

    def observe(self, name: str, tensor: torch.Tensor, placement: Placement | None) -> None:
        context = self.contexts[-1]
        if not context.root.training:
            return
        if torch.compiler.is_compiling():  # Its probe cannot be made until the graph runs.
            label = ("" if placement is None else placement.value) + ":" + name
            compiled.trace(self._handle, [(label, tensor)], owns_base=False)
        elif context.recorder.active:
            self._observer(name, placement).see([("", tensor)])

    def run_compiled(self, sighting: compiled.Sighting) -> None:
        word, _, name = sighting.suffix.partition(":")
        observer = self._observer(name, Placement(word) if word else None)
        observer.run_compiled(sighting._replace(suffix=""))

    def _observer(self, name: str, placement: Placement | None) -> Probe:
        if name not in self._observed:
            site = _ObservedSite(self, name, placement, self._chunks[-1].stage)
            self._observed[name] = Probe(self.contexts[-1], site), placement
        probe, first_placement = self._observed[name]
        if placement is not first_placement:
            raise ValueError(
                f"observe({name!r}) was given another placement before; use one name for each"
            )
        return probe

    def has_begun(self) -> bool:
        """Whether the model has been called in this step."""
        return any(context.clock.has_begun for context in self.contexts)

    def end_step(self) -> None:
        for adapter in self.stack.adapters:
            adapter.end_step()
        self._gradients.end_step()
        if self._lineage is not None:
            self._lineage.end_step()
        for context in self.contexts:
            context.clock.restart()

    def add_rows(
        self, spec: RowSpec, tensor: torch.Tensor, spread_of: Callable[[str], ShardingInfo]
    ) -> RowPair:
        """The rows of a tensor and its gradient, as far as they are wanted."""
        gradient_kind = kinds.GRADIENT_OF[spec.kind]
        wanted, gradient_row, row = self.options.kinds, None, None
        evidence = False
        if gradient_kind in wanted:
            spread = spread_of(gradient_kind)
            gradient_row = self.book.add(spec._replace(kind=gradient_kind), tensor, spread)
            # A gradient inherits its placement, so the tensor may have to be compared after all.
            evidence = self.position.tp > 1 and not self.book.claim(
                gradient_kind, spec.name, spread
            )
        if spec.kind in wanted or evidence:
            spread = spread_of(spec.kind)
            if self.position.cp > 1 and not (spec.treatment or tensor.requires_grad):
                spec = spec._replace(treatment=roles.Treatment.CONSTANT)
            row = self.book.add(spec, tensor, spread)
        return row, gradient_row


class _ModuleSite:
    """Implements :class:`shardscope_hooks.probes.Site` for a module's input or output."""

    __slots__ = ("_flow", "_node", "_side", "watched")

    def __init__(self, flow: Flow, node: Node, side: str, watched: bool) -> None:
        self._flow = flow
        self._node = node
        self._side = side
        self.watched = watched

    def guides_lineage(self) -> bool:
        return self.role(None) is not Role.UNKNOWN

    def role(self, tensor: torch.Tensor | None) -> Role:
        passage = Passage(self._node, self._side, "", tensor)
        return self._flow.stack.first(lambda adapter: adapter.role(passage)) or Role.UNKNOWN

    def rows(self, suffix: str, call: int, tensor: torch.Tensor, position: int) -> RowPair:
        node, name = self._node, self._node.name + suffix
        if not (self.watched and self._flow.options.watches(name)):
            return None, None
        role = (
            roles.Treatment.PLACEHOLDER
            if isinstance(node.module, nn.Identity)
            else roles.Treatment.PLAIN
        )
        if self._flow.stack.first(lambda adapter: adapter.is_further_call(node)):
            role = roles.Treatment.ADDITIVE
        spec = RowSpec(self._side, name, node.chunk.stage, call, position, treatment=role)
        spread_of = functools.partial(self._spread, Passage(node, self._side, suffix, tensor))
        return self._flow.add_rows(spec, tensor, spread_of)

    def _spread(self, passage: Passage, kind: str) -> ShardingInfo:
        passage = dataclasses.replace(passage, kind=kind)
        spread = self._flow.stack.spread(lambda adapter: adapter.flow_spread(passage))
        if self._flow.position.cp > 1 and passage.tensor is not None and passage.tensor.dim() == 0:
            return spread | ShardingInfo(
                withheld_because="it is a single number for a part of each sequence"
            )
        return spread


class _ObservedSite:
    """Implements :class:`shardscope_hooks.probes.Site` for ``Monitor.observe``."""

    def __init__(self, flow: Flow, name: str, placement: Placement | None, stage: int) -> None:
        self._flow = flow
        self._name = name
        self._spread = ShardingInfo(
            None if placement is None else PlacementHint(placement, Source.USER)
        )
        self._stage = stage

    def role(self, tensor: torch.Tensor) -> Role:
        return Role.UNKNOWN

    def rows(self, suffix: str, call: int, tensor: torch.Tensor, position: int) -> RowPair:
        if self._name in self._flow.options.exclude:
            return None, None
        spec = RowSpec(kinds.ACTIVATION, self._name, self._stage, call, position)
        spec = spec._replace(treatment=roles.Treatment.ADDITIVE)
        return self._flow.add_rows(spec, tensor, lambda kind: self._spread)


def _hook(module: nn.Module, side: str, context: Context, site: _ModuleSite) -> Removable:
    if side == kinds.ACTIVATION:
        return attach_after(module, OutputProbe(context, site))
    return attach_before(module, InputProbe(context, site))
