"""The hooks on modules: what runs each time that a watched one is called."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from shardscope.adapters.descriptions import UseNamer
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
from shardscope_hooks.attachments import Hook
from shardscope_hooks.lineage import Role
from shardscope_hooks.outputs import Found, first_input, output_tensors

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Probe(Hook):
    """Records the tensors that pass one site, and arranges for their gradients."""

    __slots__ = ("_context", "_role", "_root", "_rows", "site")

    def __init__(self, context: ProbeContext, chunk: Chunk, site: Site) -> None:
        self._context = context
        self._root = chunk.nodes[0].reference
        self.site = site
        self._rows: dict[tuple[str, int], RowPair] = {}
        self._role: Role | None = None

    def is_training(self, module: nn.Module | None) -> bool:
        """A frozen part in eval mode counts, and so does a part trained inside a frozen whole."""
        root = self._root()
        if root is not None and root.training:
            return True
        return module is not None and module.training and (root is None or torch.is_grad_enabled())

    def see(
        self, found: Found, module: nn.Module | None, arguments: Arguments | None = None
    ) -> None:
        """Handle the tensors of one eager call."""
        if not found or self._context.is_off():
            return
        loop = self._context.loop
        if private.in_backward() or loop.replayed is not None:
            self._see_replay(found, arguments)
            return
        if self.site.name == ROOT and loop.is_redirected:
            return
        forward = loop.root_pass
        if forward is None:
            mode = Mode.now(self.is_training(module))
            forward = loop.begin_call(self.site, self.site.chunk, mode)
            if forward is None:
                return
            note_outputs(loop, forward, found)
        interval = self._context.steps.interval()
        if not interval.is_recorded:
            return
        first_step = self._context.evidence.first_step
        if first_step is not None and arguments is not None and self.site.node is not None:
            first_step.see_call(self.site.node, arguments, found)
        if self._context.may_have_stages and forward.is_training:
            self._see_received(interval, found, arguments)
        call = self._call_number(found, interval, is_replay=False)
        microbatch = interval.clocks[self.site.chunk].microbatch
        for suffix, tensor in found:
            rows = self._record(
                interval, forward, suffix, tensor, call, arguments, tensor.requires_grad
            )
            self._follow(interval, forward, suffix, tensor, rows, microbatch)

    def drop_unneeded_rows(self) -> None:
        """Stop measuring what was measured only as evidence, once that is in."""
        for key, rows in self._rows.items():
            self._rows[key] = self._context.site_rows.still_needed(self.site, rows)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        context = self._context
        if context.steps.is_idle or context.loop.is_paused:
            return
        try:
            if call.event == compiled.GRADIENT:
                self._run_compiled_gradient(call)
            elif not private.in_backward():  # A checkpoint's replay has been measured already.
                self._run_compiled_value(call)
        except Exception as error:
            context.fault(error)

    def _run_compiled_value(self, call: compiled.CompiledCall) -> None:
        loop = self._context.loop
        forward = loop.root_pass
        if forward is None:
            mode = Mode(call.is_training, call.is_grad_enabled)
            forward = loop.begin_call(self.site, self.site.chunk, mode)
            if forward is None:
                return
            forward.has_graph = call.requires_grad
            if call.requires_grad:
                loop.waiting.add_compiled(forward, (self.site, call.name), call.ticket)
        interval = self._context.steps.interval()
        if not interval.is_recorded:
            return
        rows = self._record(interval, forward, call.name, call.tensor, 0, None, call.requires_grad)
        self._confirm_mesh(rows.value, call)

    def _run_compiled_gradient(self, call: compiled.CompiledCall) -> None:
        context = self._context
        forward = context.loop.waiting.take_compiled((self.site, call.name), call.ticket)
        row = self._rows.get((call.name, 0), RowPair()).gradient
        if row is None:
            context.loop.backward_pass(forward)
        else:
            record_gradient(context, self.site, row, call.tensor, forward, None)
        self._confirm_mesh(row, call)

    def _confirm_mesh(self, row: int | None, call: compiled.CompiledCall) -> None:
        if call.mesh_sizes and row is not None:
            meter = self._context.meter
            meter.rows.confirm(row, meter.dtensors.describe_compiled(call))

    def _see_received(self, interval: Interval, found: Found, arguments: Arguments | None) -> None:
        """The first input of a microbatch shows whether a NaN has come from an earlier stage."""
        clock = interval.clocks[self.site.chunk]
        if clock.has_seen_input:
            return
        if self.site.kind == kinds.INPUT:
            received = found
        else:
            received = [] if arguments is None else first_input(*arguments)
        for _, tensor in received:
            clock.has_seen_input = True
            is_overwritten = received is not found and tensor is found[0][1]
            if not is_overwritten:
                self._context.meter.measure_received(clock.latest_forward_time(), tensor)

    def _see_replay(self, found: Found, arguments: Arguments | None) -> None:
        """A checkpoint's replay has been measured already, but in the reentrant mode it is the
        replayed tensors that get the gradients.
        """
        interval = self._context.steps.interval()
        if not interval.is_recorded:
            return
        call = self._call_number(found, interval, is_replay=True)
        loop = self._context.loop
        microbatch = None if loop.replayed is None else loop.replayed.microbatch
        for suffix, tensor in found:
            forward = loop.replayed or loop.waiting.take_checkpointed(self.site, suffix)
            rows = self._rows_of(interval, suffix, tensor, call, arguments, tensor.requires_grad)
            self._follow(interval, forward, suffix, tensor, rows, microbatch)

    def _record(
        self,
        interval: Interval,
        forward: ForwardPass,
        suffix: str,
        tensor: torch.Tensor,
        call: int,
        arguments: Arguments | None,
        has_gradient: bool,
    ) -> RowPair:
        time = interval.clocks[self.site.chunk].forward_time()
        if forward.is_root:
            interval.sites_in_roots.add(self.site)
        rows = self._rows_of(interval, suffix, tensor, call, arguments, has_gradient)
        if rows.value is not None and self.site.kind in interval.kinds:
            if self._context.evidence.marks_collectives:
                self._context.evidence.note_tensor(rows.value)
            self._context.meter.measure(interval, (rows.value, forward.origin, time), tensor)
        return rows

    def _rows_of(
        self,
        interval: Interval,
        suffix: str,
        tensor: torch.Tensor,
        call: int,
        arguments: Arguments | None,
        has_gradient: bool,
    ) -> RowPair:
        rows = self._rows.get((suffix, call))
        if rows is None:
            inputs = [] if arguments is None else first_input(*arguments)
            rows = self._rows[suffix, call] = self._context.site_rows.add(
                self.site,
                suffix,
                tensor,
                inputs[0][1] if inputs else None,
                call=call,
                order=interval.clocks[self.site.chunk].position,
                has_gradient=has_gradient,
            )
        return rows

    def _follow(
        self,
        interval: Interval,
        forward: ForwardPass | None,
        suffix: str,
        tensor: torch.Tensor,
        rows: RowPair,
        microbatch: int | None,
    ) -> None:
        """Hook a tensor's gradient, and trace where it comes from."""
        if not tensor.requires_grad or private.in_functional_transform():
            return
        context = self._context
        is_own_pass = forward is not None and not forward.is_root
        if not is_own_pass and self.site.kind == kinds.INPUT:
            forward = None  # The input of one pass may get its gradient from another.
        if rows.gradient is not None and self.site.gradient_kind in interval.kinds:
            is_leaf = tensor.grad_fn is None
            probe = GradientProbe(context, forward, self.site, rows.gradient, microbatch, is_leaf)
            probe.place(tensor, interval, needs_values=True)
        elif is_own_pass or (forward is not None and self.site.is_child_of_root):
            # The root's own output may be an object in which no tensor can be found.
            PassMarker(context, forward).place(tensor, interval)
        if context.lineage is not None and self._role is not None:
            role = Role.UNKNOWN if suffix else self._role
            context.lineage.follow(
                self.site, role, tensor, [row for row in rows if row is not None]
            )

    def _call_number(self, found: Found, interval: Interval, is_replay: bool) -> int:
        places = self._context.places
        if places is None:
            return 0
        site = self.site
        if self._role is None:
            self._role = self._context.site_rows.describe(site, "", found[0][1]).role
        if not is_replay:
            places.note_forward(interval.clocks[site.chunk])
        number = places.number(site, site.name, is_replay) if self._role is Role.UNKNOWN else 0
        if site.kind == kinds.ACTIVATION:
            places.note_return(site.name)
        return number


class ModuleProbe(Probe):
    """One that is a hook of a module, and so may be traced with it."""

    __slots__ = ("_name_use", "_other_uses", "handle")

    def __init__(
        self, context: ProbeContext, chunk: Chunk, site: Site, name_use: UseNamer | None
    ) -> None:
        super().__init__(context, chunk, site)
        self.handle = compiled.register(self)
        self._name_use = name_use
        self._other_uses: dict[str, Probe] = {}

    def drop_unneeded_rows(self) -> None:
        super().drop_unneeded_rows()
        for probe in self._other_uses.values():
            probe.drop_unneeded_rows()

    def for_use(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Probe:
        """The probe for one call. A module may have further uses, with rows of their own."""
        use = "" if self._name_use is None else self._name_use(args, kwargs)
        if not use:
            return self
        if use not in self._other_uses:
            assert self.site.node is not None
            site = dataclasses.replace(self.site, name=f"{self.site.name}:{use}")
            self._other_uses[use] = Probe(self._context, self.site.node.chunk, site)
        return self._other_uses[use]

    def trace(self, found: Found, module: nn.Module | None) -> None:
        """Under ``torch.compile``, leave operators that will call :meth:`run_compiled`.

        Nothing here may depend on whether the step is measured, or the model would recompile.
        """
        if compiled.can_trace() and self.site.is_watched:
            is_training = self.is_training(module)
            if is_training or torch.is_grad_enabled():
                owns_base = type(module) is nn.Linear and self.site.kind == kinds.ACTIVATION
                compiled.trace_tensors(self.handle, found, is_training, owns_base=owns_base)


class OutputProbe(ModuleProbe):
    """A forward hook."""

    __slots__ = ()

    def __call__(self, *call: Any) -> None:
        if torch.compiler.is_compiling():
            self.trace(output_tensors(call[-1]), call[0])
        elif not self._context.steps.is_idle:
            try:
                module, args, kwargs, output = call
                self.for_use(args, kwargs).see(output_tensors(output), module, (args, kwargs))
            except Exception as error:
                self._context.fault(error)


class InputProbe(ModuleProbe):
    """A forward pre-hook."""

    __slots__ = ()

    def __call__(self, *call: Any) -> None:
        if torch.compiler.is_compiling():
            self.trace(first_input(call[1], call[2]), call[0])
        elif not self._context.steps.is_idle:
            try:
                module, args, kwargs = call
                self.for_use(args, kwargs).see(first_input(args, kwargs), module)
            except Exception as error:
                self._context.fault(error)


def note_outputs(loop: LoopTracker, forward: ForwardPass, found: Found) -> None:
    """Settle whether a backward pass can reach an eager pass that has these outputs."""
    forward.has_graph = any(tensor.requires_grad for _, tensor in found)
    if not forward.has_graph and private.in_function_forward():  # It may get one in a replay.
        forward.has_graph = True
        for suffix, _ in found:
            loop.waiting.add_checkpointed(forward, suffix)
