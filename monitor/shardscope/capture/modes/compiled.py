"""Follow a model through ``torch.compile``.

While Dynamo traces a hook, the hook leaves an operator in the graph. Each time that the graph runs,
the operator calls ``run_compiled``, which emits the event. Only ``should_trace`` may depend on the
step, so that there are two graphs, whatever the kinds that are due.
"""

from __future__ import annotations

import torch
from torch import nn

from shardscope.capture.activations.probes import Probe, RootProbe, record_gradient
from shardscope.capture.step.loop import CallState
from shardscope.core import kinds
from shardscope_hooks import compiled, private
from shardscope_hooks.compiled import CompiledCall
from shardscope_hooks.outputs import Found, output_tensors


class CompiledProbe:
    """A probe's counterpart in compiled code."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe

    def should_trace(self, handle: compiled.Handle, module: nn.Module | None) -> bool:
        # A torch that is too old for the operators cannot even trace the question.
        is_training = compiled.IS_SUPPORTED and self._probe.chunk.is_training(module)
        return compiled.should_trace(handle, is_training) and self._probe.site.is_watched

    def trace(self, handle: compiled.Handle, found: Found, module: nn.Module | None) -> None:
        """Leave operators for some tensors and their gradients. ``handle`` leads back here."""
        if found:
            is_training = self._probe.chunk.is_training(module)
            owns_base = type(module) is nn.Linear and self._probe.site.kind == kinds.ACTIVATION
            compiled.trace_tensors(handle, found, is_training, owns_base=owns_base)

    def run_compiled(self, call: CompiledCall) -> None:
        context = self._probe.context
        try:
            context.mode.emit_operator(call, self._find_row, self._record)
        except Exception as error:
            context.fault(error)

    def _find_row(self, call: CompiledCall) -> int | None:
        probe = self._probe
        if call.event == compiled.GRADIENT:
            return probe.known_rows(call.name).gradient
        assert isinstance(call.tensor, torch.Tensor)
        return probe.rows_of(call.name, call.tensor, 0, None, call.requires_grad).value

    def _record(self, call: CompiledCall) -> None:
        context = self._probe.context
        if context.steps.is_idle or context.loop.is_paused:
            return
        if call.event == compiled.GRADIENT:
            self._record_gradient(call)
        elif not private.in_backward():  # A checkpoint's recomputation has been measured already.
            self._record_value(call)

    def _record_value(self, call: CompiledCall) -> None:
        probe = self._probe
        site, loop = probe.site, probe.context.loop
        forward = loop.calls.root_pass
        if forward is None:
            state = CallState(call.is_training, call.is_grad_enabled)
            forward = loop.begin_call(site, site.chunk, state)
            if forward is None:
                return
            forward.has_graph = call.requires_grad
            if call.requires_grad:
                loop.waiting.add_compiled(forward, (site, call.name), call.ticket)
        interval = probe.context.steps.interval()
        if not interval.is_recorded:
            return
        if isinstance(call.tensor, torch.Tensor):
            rows = probe.rows_of(call.name, call.tensor, 0, None, call.requires_grad)
        else:
            rows = probe.known_rows(call.name)
        probe.record(interval, forward, rows, call.tensor, call.identity)
        self._confirm_mesh(rows.value, call)

    def _record_gradient(self, call: CompiledCall) -> None:
        context, site = self._probe.context, self._probe.site
        forward = context.loop.waiting.take_compiled((site, call.name), call.ticket)
        row = self._probe.known_rows(call.name).gradient
        if row is None:
            context.loop.backward_pass(forward)
        else:
            record_gradient(self._probe, row, call.tensor, forward, None, call.identity)
        self._confirm_mesh(row, call)

    def _confirm_mesh(self, row: int | None, call: CompiledCall) -> None:
        if call.mesh_sizes and row is not None:
            context = self._probe.context
            context.rows.check_sharding(row, context.meter.dtensors.describe_compiled(call))


class CompiledRoot:
    """A root probe's counterpart in compiled code."""

    def __init__(self, root: RootProbe) -> None:
        self._root = root
        self._handle = root.context.switch.register(self)

    def trace_entry(self, is_training: bool) -> None:
        if compiled.should_trace(self._handle, is_training, is_root=True):
            compiled.trace_event(self._handle, compiled.ENTRY, is_training)

    def trace_exit(self, output: object, is_training: bool) -> None:
        if compiled.should_trace(self._handle, is_training, is_root=True):
            compiled.trace_tensors(self._handle, output_tensors(output), is_training)
            compiled.trace_event(self._handle, compiled.EXIT, is_training)

    def run_compiled(self, call: CompiledCall) -> None:
        context = self._root.context
        try:
            context.mode.emit_operator(call, lambda call: None, self._record)
        except Exception as error:
            context.fault(error)

    def _record(self, call: CompiledCall) -> None:
        root, loop = self._root, self._root.context.loop
        is_recomputed = call.event != compiled.GRADIENT and private.in_backward()
        if loop.is_paused or is_recomputed:
            return
        output = (root.chunk, call.name)
        if call.event == compiled.GRADIENT:
            if root.follows_backward():
                loop.backward_pass(loop.waiting.take_compiled(output, call.ticket))
        elif call.event == compiled.ENTRY:
            root.enter(CallState(call.is_training, call.is_grad_enabled))
        elif call.event == compiled.EXIT:
            forward = loop.leave_root()
            if forward is not None:
                forward.has_graph = call.is_grad_enabled
        elif call.requires_grad and loop.calls.root_pass is not None:
            loop.waiting.add_compiled(loop.calls.root_pass, output, call.ticket)
