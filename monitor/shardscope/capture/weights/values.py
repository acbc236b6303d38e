"""Measure the weights' values, as they are before a step updates them."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import torch

from shardscope.capture.context import Context, Extension
from shardscope.capture.step.state import Interval, Step, Update, WeightBatch
from shardscope.core import kinds
from shardscope_hooks import private

WIDENED_AT_ONCE = 1 << 24
"""The most elements of narrow tensors that are unpacked, or copied to float32, at a time."""


class WeightValues(Extension):
    """The kind ``weight``, taken once a step, as its first update begins."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._early_numbers: set[int] = set()
        self._early_batches: list[WeightBatch] = []
        """The weights that this step has measured ahead of its update, and their measurements."""

    def post_backward(self, step: Step) -> None:
        """Measure the weights of no optimizer now, since something else may update them."""
        unowned = self.context.weights.unowned()
        if unowned and not (self._early_numbers or step.updated):
            self._early_batches = self._measure(self.context.steps.interval(), unowned)
            self._early_numbers = set(unowned)

    def pre_optim_step(self, step: Step, update: Update) -> None:
        if not step.updated:
            others = self._measure(step.interval, without=self._early_numbers)
            update.weights = self._early_batches + others

    def post_step(self, step: Step) -> None:
        self._early_numbers, self._early_batches = set(), []

    def _measure(
        self, interval: Interval, only: Iterable[int] | None = None, without: Collection[int] = ()
    ) -> list[WeightBatch]:
        if kinds.WEIGHT not in interval.kinds:
            return []
        return [WeightBatch(self.measure(interval, only, without))]

    def measure(
        self, interval: Interval, only: Iterable[int] | None = None, without: Collection[int] = ()
    ) -> int:
        """Measure some weights, or by default all, under a new origin, and return that."""
        weights, meter = self.context.weights, self.context.meter
        origin, checksum = self.context.steps.new_origin(), meter.kernels.features.checksums
        waiting, unpacked = [], 0
        for number, parameter in weights.parameters(only):
            if number in without:
                continue
            values, reader = parameter, weights.readers.get(number)
            if reader is not None:
                try:
                    with private.outside_dispatch_modes(), torch.no_grad():
                        values = reader(parameter)
                except Exception as error:
                    row = weights.row(kinds.WEIGHT, number, parameter, None)
                    meter.miss(interval, (row, origin, 0), error)
                    continue
                unpacked += values.numel()
            waiting.append((weights.row(kinds.WEIGHT, number, values, None), values))
            if unpacked > WIDENED_AT_ONCE:
                meter.measure_all(interval, origin, waiting, checksum=checksum)
                waiting, unpacked = [], 0
        meter.measure_all(interval, origin, waiting, checksum=checksum)
        return origin
