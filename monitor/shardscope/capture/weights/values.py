"""Measure the weights' values, as they are before a step updates them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

import torch

from shardscope.capture.context import Context, Extension
from shardscope.capture.step.state import Interval, Step, Update, WeightBatch
from shardscope.core import kinds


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

        def values_by_row() -> Iterator[tuple[int, torch.Tensor]]:
            for number, parameter in weights.parameters(only):
                if number in without:
                    continue
                values, reader = parameter, weights.readers.get(number)
                if reader is not None:
                    try:
                        with torch.no_grad():
                            values = reader(parameter)
                    except Exception as error:
                        row = weights.row(kinds.WEIGHT, number, parameter, None)
                        meter.miss(interval, (row, origin, 0), error)
                        continue
                yield weights.row(kinds.WEIGHT, number, values, None), values

        are_copies = bool(weights.readers)
        meter.measure_all(
            interval, origin, values_by_row(), checksum=checksum, are_copies=are_copies
        )
        return origin
