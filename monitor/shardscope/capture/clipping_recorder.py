"""Note each call of torch's clipping functions in the step whose gradients it clips."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.divisors import GradientScaling
from shardscope.capture.step import Interval
from shardscope.capture.tracker import StepTracker
from shardscope.capture.weight_gradients import GradientMeter
from shardscope.core.messages import Messages
from shardscope_hooks import private
from shardscope_hooks.buffers import HostCopy


class ClippingRecorder:
    """Implements :class:`shardscope.adapters.clipping.ClippingListener`."""

    def __init__(
        self, steps: StepTracker, meter: GradientMeter, scaling: GradientScaling, messages: Messages
    ) -> None:
        self._steps = steps
        self._meter = meter
        self._scaling = scaling
        self._messages = messages

    def gradients_may_be_clipped(self, gradients: Sequence[torch.Tensor]) -> None:
        numbers = self._holders_of(gradients)

        def measure(interval: Interval) -> None:
            scale = self._scaling.weight_factors()
            before = self._meter.measure(interval, numbers, OptimizerAdapter(), scale)
            self._meter.clippings.add(numbers, gradients, before=before)

        if numbers:
            self._steps.before_capture(measure)

    def gradients_were_scaled(
        self,
        gradients: Sequence[torch.Tensor],
        get_factor: Callable[[], torch.Tensor],
        norm: torch.Tensor | None,
    ) -> None:
        numbers = self._holders_of(gradients)

        def keep_factor(interval: Interval) -> None:
            with private.outside_dispatch_modes():
                factor, own_norm = HostCopy(get_factor()), None
                if norm is not None and len(numbers) == len(gradients):  # All are watched.
                    own_norm = HostCopy(norm.reshape(()))
                self._meter.clippings.add(numbers, gradients, factor=factor, norm=own_norm)
            self._meter.note_unowned(self._meter.strays.unowned)

        if numbers:
            self._steps.before_capture(keep_factor)

    def _holders_of(self, gradients: Sequence[torch.Tensor]) -> list[int]:
        if self._steps.tape is None:
            return [] if self._steps.is_idle else self._meter.holders_of(gradients)
        if self._meter.holders_of(gradients):
            self._messages.warn_for_run(
                "gradients are clipped inside a CUDA graph, so model/weight_grad.unclipped_norm is"
                " not logged; to log them unclipped, call monitor.capture_grads() before that"
            )
        return []
