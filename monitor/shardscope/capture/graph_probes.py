"""What the probes do while a CUDA graph is captured, and again after each of its replays."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import nn

from shardscope.capture.divisors import on_device
from shardscope.capture.gradient_probes import PassMarker
from shardscope.capture.loop import Mode
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.probes import Arguments, Probe
from shardscope.capture.sites import RowPair
from shardscope.capture.tape import Tape
from shardscope_hooks import compiled, private
from shardscope_hooks.attachments import Removable
from shardscope_hooks.gradients import GradientHook
from shardscope_hooks.graph_buffers import Captured
from shardscope_hooks.outputs import Found

_NOT_MEASURED = Captured()


class GradientRelay(GradientHook):
    """Placed during the capture of a forward pass, it fires during that of the backward pass.

    Each replay of the one sets ``marker``, and the next replay of the other calls that.
    """

    def __init__(self, context: ProbeContext, tensor: torch.Tensor, row: int | None) -> None:
        self.needs_values = row is not None
        self._context = context
        self._row = row
        self.marker: PassMarker | None = None
        self._leaf_hooks: list[Removable] = []
        self.attach(tensor, self._leaf_hooks)

    def on_gradient(self, gradient: torch.Tensor | Captured) -> None:
        while self._leaf_hooks:  # A leaf may go on to be the input of other graphs.
            self._leaf_hooks.pop().remove()
        tape = self._context.steps.tape
        if tape is not None and not isinstance(gradient, Captured):
            captured = _capture_gradient(self._context, tape, self._row, gradient)
            tape.actions.append(functools.partial(self._replay, captured))

    def on_error(self, error: Exception) -> None:
        self._context.fault(error)

    def _replay(self, gradient: Captured) -> None:
        if self.marker is not None:
            self.marker.on_gradient(gradient)


@dataclass(slots=True)
class _CapturedTensor:
    rows: RowPair
    value: Captured
    relay: GradientRelay | None
    has_new_rows: bool
    """If so, their place among all rows is known only at the first replay."""


def capture_call(
    probe: Probe, tape: Tape, found: Found, module: nn.Module | None, arguments: Arguments | None
) -> None:
    """In place of :meth:`Probe.see`."""
    context, mode = probe.context, Mode.now(probe.is_training(module))
    if not found or mode.is_evaluation:
        return
    is_recomputed = private.in_backward()
    call = probe.call_number(found, None)
    tensors = []
    for suffix, tensor in found:
        rows_before = len(context.meter.rows.index)
        rows = probe.rows_of(suffix, tensor, call, arguments, tensor.requires_grad, order=0)
        value, relay = _NOT_MEASURED, None
        if rows.value is not None and not is_recomputed:
            value = context.meter.capture(tape, rows.value, tensor)
        if tensor.requires_grad and not private.in_functional_transform():
            relay = GradientRelay(context, tensor, rows.gradient)
        has_new_rows = len(context.meter.rows.index) > rows_before
        tensors.append(_CapturedTensor(rows, value, relay, has_new_rows))
    tape.actions.append(functools.partial(_replay_call, probe, mode, is_recomputed, tensors))


def _replay_call(
    probe: Probe, mode: Mode, is_recomputed: bool, tensors: list[_CapturedTensor]
) -> None:
    context, site = probe.context, probe.site
    for tensor in tensors:
        if tensor.relay is not None:
            tensor.relay.marker = None
    if context.steps.is_idle:
        return
    forward = None
    if not (is_recomputed or private.in_backward()):
        forward = context.loop.calls.root_pass
        if forward is None:
            forward = context.loop.begin_call(site, site.chunk, mode)
            if forward is None:
                return
            forward.has_graph = any(tensor.relay is not None for tensor in tensors)
    interval = context.steps.interval()
    if not interval.is_recorded:
        return
    clock = interval.clocks[site.chunk]
    for tensor in tensors:
        if forward is not None:
            probe.record(interval, forward, tensor.rows, tensor.value)
            if tensor.has_new_rows:
                tensor.has_new_rows = False
                context.meter.rows.set_order(tensor.rows, clock.position)
        if tensor.relay is not None:
            microbatch = None if forward is None else clock.microbatch
            tensor.relay.marker = probe.marker(interval, forward, tensor.rows, microbatch)


def capture_compiled(probe: Probe, tape: Tape, call: compiled.CompiledCall) -> None:
    """In place of :meth:`Probe.run_compiled`."""
    context, tensor = probe.context, call.tensor
    assert isinstance(tensor, torch.Tensor)
    if call.event == compiled.GRADIENT:
        captured = _capture_gradient(context, tape, probe.known_rows(call.name).gradient, tensor)
    elif private.in_backward():  # A checkpoint's replay.
        return
    else:
        order = len(context.meter.rows.index)
        row = probe.rows_of(call.name, tensor, 0, None, call.requires_grad, order=order).value
        captured = _NOT_MEASURED if row is None else context.meter.capture(tape, row, tensor)
    tape.actions.append(functools.partial(probe.run_compiled, call._replace(tensor=captured)))


def _capture_gradient(
    context: ProbeContext, tape: Tape, row: int | None, gradient: torch.Tensor
) -> Captured:
    context.loop.capture_backward(tape)
    if row is None:
        return _NOT_MEASURED
    if row not in context.meter.rows.with_histogram:
        return context.meter.capture(tape, row, gradient)
    if tape.histogram_divisor is None:
        tape.histogram_divisor = context.loop.expected_divisor()
        tape.actions.append(functools.partial(context.loop.note_binned, *tape.histogram_divisor))
    with private.outside_dispatch_modes():
        return context.meter.capture(tape, row, gradient, on_device(*tape.histogram_divisor))
