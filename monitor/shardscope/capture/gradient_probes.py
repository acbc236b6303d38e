"""The hooks on tensors: what runs when a backward pass reaches one."""

from __future__ import annotations

import torch

from shardscope.capture.divisors import Factor
from shardscope.capture.passes import ForwardPass
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.sites import Site
from shardscope.capture.step import Miss
from shardscope_hooks.gradients import GradientHook
from shardscope_hooks.graph_buffers import Captured

_SEVERAL_PASSES = "several backward passes reached it, and their sum is never formed"


def record_gradient(
    context: ProbeContext,
    site: Site,
    row: int,
    gradient: torch.Tensor | Captured,
    forward: ForwardPass | None,
    microbatch: int | None,
) -> int | None:
    """Returns the origin of the backward pass, if the gradient was recorded."""
    interval, backward = context.loop.backward_pass(forward)
    if site.gradient_kind not in interval.kinds:
        return None
    if context.places is not None:
        context.places.note_gradient()
    time = interval.clocks[site.chunk].backward_time(microbatch)
    divisor: Factor = 1.0
    if row in context.meter.rows.with_histogram and not isinstance(gradient, Captured):
        divisor = context.loop.histogram_divisor(interval)
    context.meter.measure(interval, (row, backward.origin, time), gradient, divisor)
    return backward.origin


class PassMarker(GradientHook):
    """Notes that a backward pass has reached a forward pass."""

    needs_values = False

    def __init__(self, context: ProbeContext, forward: ForwardPass | None) -> None:
        self._context = context
        self._forward = forward

    def on_gradient(self, gradient: torch.Tensor | Captured) -> None:
        self._context.loop.backward_pass(self._forward)

    def on_error(self, error: Exception) -> None:
        self._context.fault(error)


class GradientProbe(PassMarker):
    """Also records the gradient, of one tensor."""

    needs_values = True
    _origins: tuple[int, ...] = ()
    """Of the backward passes that have reached the tensor."""

    def __init__(
        self,
        context: ProbeContext,
        forward: ForwardPass | None,
        site: Site,
        row: int,
        microbatch: int | None,
    ) -> None:
        self._context = context
        self._forward = forward
        self._site = site
        self._row = row
        self._microbatch = microbatch

    def on_gradient(self, gradient: torch.Tensor | Captured) -> None:
        context = self._context
        # A leaf's hook also sees the gradients of later passes, which have hooks of their own.
        is_stale = self._origins and (self.is_on_leaf or context.loop.splits_backward)
        if is_stale or context.steps.is_idle:
            return
        origin = record_gradient(
            context, self._site, self._row, gradient, self._forward, self._microbatch
        )
        if origin is None:
            return
        for earlier in self._origins:
            context.meter.rows.set_reason(self._row, _SEVERAL_PASSES)
            context.steps.interval().misses.add(Miss(self._row, (earlier, origin)))
        self._origins += (origin,)
