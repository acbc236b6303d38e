"""What is done with the tensors that pass a site, each time that they do."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from shardscope.adapters.model import Chunk
from shardscope.capture.gradient_probes import GradientProbe, PassMarker, record_gradient
from shardscope.capture.loop import LoopTracker, Mode
from shardscope.capture.passes import ForwardPass
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.sites import RowPair, Site
from shardscope.capture.step import Interval
from shardscope.core import kinds
from shardscope.core.patterns import ROOT
from shardscope_hooks import compiled, private
from shardscope_hooks.clock import Clock
from shardscope_hooks.graph_buffers import Captured
from shardscope_hooks.lineage import Role
from shardscope_hooks.outputs import Found, first_input

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Probe:
    """Records the tensors that pass one site, and arranges for their gradients."""

    __slots__ = ("_chunk", "_role", "_rows", "context", "site")

    def __init__(self, context: ProbeContext, chunk: Chunk, site: Site) -> None:
        self.context = context
        self._chunk = chunk
        self.site = site
        self._rows: dict[tuple[str, int], RowPair] = {}
        self._role: Role | None = None

    def is_training(self, module: nn.Module | None) -> bool:
        return self._chunk.is_training(module)

    def see(
        self, found: Found, module: nn.Module | None, arguments: Arguments | None = None
    ) -> None:
        """Handle the tensors of one eager call."""
        context, site = self.context, self.site
        loop = context.loop
        if not found or loop.is_paused or private.is_jit_tracing():
            return
        if private.running_backward() != -1 or loop.replayed is not None:
            self._see_replay(found, arguments)
            return
        if site.name == ROOT and loop.is_redirected:
            return
        forward = loop.calls.root_pass
        if forward is None:
            forward = loop.begin_call(site, site.chunk, Mode.now(self.is_training(module)))
            if forward is None:
                return
            note_outputs(loop, forward, found)
        interval = context.steps.interval()
        if not interval.is_recorded:
            return
        first_step = context.evidence.first_step
        if first_step is not None and arguments is not None and site.node is not None:
            first_step.see_call(site.node, arguments, found)
        clock = interval.clocks[site.chunk]
        if context.may_have_stages and forward.is_training and not clock.has_seen_input:
            self._see_received(clock, found, arguments)
        call = 0 if context.places is None else self.call_number(found, clock)
        for suffix, tensor in found:
            has_gradient = tensor.requires_grad
            rows = self._rows.get((suffix, call))
            if rows is None:
                order = clock.position + 1
                rows = self.rows_of(suffix, tensor, call, arguments, has_gradient, order)
            self.record(interval, forward, rows, tensor)
            if has_gradient:
                self._follow(interval, forward, suffix, tensor, rows, clock.microbatch)

    def drop_unneeded_rows(self) -> None:
        """Stop measuring what was measured only as evidence, once that is in."""
        for key, rows in self._rows.items():
            self._rows[key] = self.context.site_rows.still_needed(self.site, rows)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        context = self.context
        if context.steps.is_idle or context.loop.is_paused:
            return
        if call.event == compiled.GRADIENT:
            self._run_compiled_gradient(call)
        elif not private.in_backward():  # A checkpoint's replay has been measured already.
            self._run_compiled_value(call)

    def _run_compiled_value(self, call: compiled.CompiledCall) -> None:
        loop = self.context.loop
        forward = loop.calls.root_pass
        if forward is None:
            mode = Mode(call.is_training, call.is_grad_enabled)
            forward = loop.begin_call(self.site, self.site.chunk, mode)
            if forward is None:
                return
            forward.has_graph = call.requires_grad
            if call.requires_grad:
                loop.waiting.add_compiled(forward, (self.site, call.name), call.ticket)
        interval = self.context.steps.interval()
        if not interval.is_recorded:
            return
        rows = self.known_rows(call.name)
        if not isinstance(call.tensor, Captured):
            order = interval.clocks[self.site.chunk].position + 1
            rows = self.rows_of(call.name, call.tensor, 0, None, call.requires_grad, order)
        self.record(interval, forward, rows, call.tensor)
        self._confirm_mesh(rows.value, call)

    def _run_compiled_gradient(self, call: compiled.CompiledCall) -> None:
        context = self.context
        forward = context.loop.waiting.take_compiled((self.site, call.name), call.ticket)
        row = self.known_rows(call.name).gradient
        if row is None:
            context.loop.backward_pass(forward)
        else:
            record_gradient(context, self.site, row, call.tensor, forward, None)
        self._confirm_mesh(row, call)

    def _confirm_mesh(self, row: int | None, call: compiled.CompiledCall) -> None:
        if call.mesh_sizes and row is not None:
            meter = self.context.meter
            meter.rows.confirm(row, meter.dtensors.describe_compiled(call))

    def _see_received(self, clock: Clock, found: Found, arguments: Arguments | None) -> None:
        """The first input of a microbatch shows whether a NaN has come from an earlier stage."""
        if self.site.kind == kinds.INPUT:
            received = found
        else:
            received = [] if arguments is None else first_input(*arguments)
        for _, tensor in received:
            clock.has_seen_input = True
            is_overwritten = received is not found and tensor is found[0][1]
            if not is_overwritten:
                self.context.meter.measure_received(clock.latest_forward_time(), tensor)

    def _see_replay(self, found: Found, arguments: Arguments | None) -> None:
        """A checkpoint's replay has been measured already, but in the reentrant mode it is the
        replayed tensors that get the gradients.
        """
        interval = self.context.steps.interval()
        if not interval.is_recorded:
            return
        call = self.call_number(found, None)
        order = interval.clocks[self.site.chunk].position
        loop = self.context.loop
        microbatch = None if loop.replayed is None else loop.replayed.microbatch
        for suffix, tensor in found:
            forward = loop.replayed or loop.waiting.take_checkpointed(self.site, suffix)
            rows = self.rows_of(suffix, tensor, call, arguments, tensor.requires_grad, order)
            if tensor.requires_grad:
                self._follow(interval, forward, suffix, tensor, rows, microbatch)

    def record(
        self,
        interval: Interval,
        forward: ForwardPass,
        rows: RowPair,
        tensor: torch.Tensor | Captured,
    ) -> None:
        site, context = self.site, self.context
        time = interval.clocks[site.chunk].forward_time()
        if forward.is_root:
            interval.sites_in_roots.add(site)
        row = rows.value
        if row is not None and site.kind in interval.kinds:
            if context.evidence.marks_collectives and type(tensor) is not Captured:
                context.evidence.note_tensor(row)
            context.meter.measure(interval, (row, forward.origin, time), tensor)

    def known_rows(self, suffix: str) -> RowPair:
        return self._rows.get((suffix, 0), RowPair())

    def rows_of(
        self,
        suffix: str,
        tensor: torch.Tensor,
        call: int,
        arguments: Arguments | None,
        has_gradient: bool,
        order: int,
    ) -> RowPair:
        """They are added when the tensor is first seen."""
        rows = self._rows.get((suffix, call))
        if rows is None:
            inputs = [] if arguments is None else first_input(*arguments)
            rows = self._rows[suffix, call] = self.context.site_rows.add(
                self.site,
                suffix,
                tensor,
                inputs[0][1] if inputs else None,
                call=call,
                order=order,
                has_gradient=has_gradient,
            )
        return rows

    def marker(
        self,
        interval: Interval,
        forward: ForwardPass | None,
        rows: RowPair,
        microbatch: int | None,
    ) -> PassMarker | None:
        """What has to be called with a tensor's gradient, if anything."""
        site = self.site
        is_own_pass = forward is not None and not forward.is_root
        if not is_own_pass and site.kind == kinds.INPUT:
            forward = None  # The input of one pass may get its gradient from another.
        if rows.gradient is not None and site.gradient_kind in interval.kinds:
            return GradientProbe(self.context, forward, site, rows.gradient, microbatch)
        if is_own_pass or (forward is not None and site.is_child_of_root):
            # The root's own output may be an object in which no tensor can be found.
            return PassMarker(self.context, forward)
        return None

    def call_number(self, found: Found, clock: Clock | None) -> int:
        """Tells apart the places in which a module is used. A repeated call has no ``clock``."""
        places = self.context.places
        if places is None:
            return 0
        site = self.site
        if self._role is None:
            self._role = self.context.site_rows.describe(site, "", found[0][1]).role
        if clock is not None:
            places.note_forward(clock)
        number = places.number(site, site.name, clock is None) if self._role is Role.UNKNOWN else 0
        if site.kind == kinds.ACTIVATION:
            places.note_return(site.name)
        return number

    def _follow(
        self,
        interval: Interval,
        forward: ForwardPass | None,
        suffix: str,
        tensor: torch.Tensor,
        rows: RowPair,
        microbatch: int | None,
    ) -> None:
        """Hook the gradient of a tensor that has one, and trace where the tensor comes from."""
        if private.in_functional_transform():
            return
        marker = self.marker(interval, forward, rows, microbatch)
        if marker is not None:
            marker.attach(tensor, interval.leaf_hooks)
        lineage = self.context.lineage
        if lineage is not None and self._role is not None:
            role = Role.UNKNOWN if suffix else self._role
            lineage.follow(self.site, role, tensor, [row for row in rows if row is not None])


def note_outputs(loop: LoopTracker, forward: ForwardPass, found: Found) -> None:
    """Settle whether a backward pass can reach an eager pass that has these outputs."""
    forward.has_graph = any(tensor.requires_grad for _, tensor in found)
    if not forward.has_graph and private.in_function_forward():  # It may get one in a replay.
        forward.has_graph = True
        for suffix, _ in found:
            loop.waiting.add_checkpointed(forward, suffix)
