"""Measure what an optimizer has done: its per-element state, and the update of each weight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.state import Interval, Step, Update, WeightBatch
from shardscope.capture.weights.values import WIDENED_AT_ONCE
from shardscope.core import kinds
from shardscope_hooks import private, tensors
from shardscope_hooks.tensors import Unmeasurable


class OptimizerState(Extension):
    """The kinds that are keys of optimizer state, such as ``exp_avg``, after each update."""

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return bool(context.options.state_kinds)

    def post_optim_step(self, step: Step, update: Update) -> None:
        origin = self.context.steps.new_origin()
        for kind in self.context.options.state_kinds:
            if kind in step.interval.kinds:
                self._measure(step, origin, kind, update.optimizer)
        update.batches.append(WeightBatch(origin))
        if len(self.context.optimizers) == 1:
            self._warn_of_missing_keys(update.optimizer)

    def _measure(self, step: Step, origin: int, kind: str, optimizer: OptimizerAdapter) -> None:
        weights, meter = self.context.weights, self.context.meter
        waiting, widened = [], 0
        for number, parameter in weights.parameters(weights.owners(step)[optimizer]):
            try:
                state = optimizer.state(parameter, kind)
            except Unmeasurable as error:
                row = weights.row(kind, number, parameter, optimizer)
                meter.miss(step.interval, (row, origin, 0), error)
                continue
            if state is not None:
                waiting.append((weights.row(kind, number, state, optimizer), state))
                widened += state.numel() if optimizer.widens_state else 0
            if widened > WIDENED_AT_ONCE:
                meter.measure_all(step.interval, origin, waiting)
                waiting, widened = [], 0
        meter.measure_all(step.interval, origin, waiting)

    def _warn_of_missing_keys(self, optimizer: OptimizerAdapter) -> None:
        """Check the kinds now, since an unknown optimizer has no keys before its first step."""
        keys = optimizer.existing_keys()
        for kind in self.context.options.state_kinds:
            if keys and kind not in keys:
                self.context.messages.warn_for_run(
                    f"kinds has {kind!r}, but the optimizer's per-element state is only"
                    f" {', '.join(sorted(keys))}"
                )


class _Original(NamedTuple):
    """A copy of a weight that is about to be updated."""

    row: int
    number: int
    values: torch.Tensor


class WeightUpdates(Extension):
    """The kind ``update``: each weight after its optimizer's step, minus a copy from before."""

    kinds = (kinds.UPDATE,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._originals: dict[OptimizerAdapter, list[_Original]] = {}

    def pre_optim_step(self, step: Step, update: Update) -> None:
        originals = self._originals[update.optimizer] = []
        if kinds.UPDATE not in step.interval.kinds:
            return
        context, origin = self.context, self.context.steps.new_origin()
        for number in context.weights.owners(step)[update.optimizer]:
            for row, values in self._master(step.interval, origin, number, update.optimizer):
                if row not in context.rows.unreadable:
                    originals.append(_Original(row, number, values.clone()))
        by_row = [(original.row, original.values) for original in originals]
        context.meter.measure_all(step.interval, origin, by_row)
        update.batches.append(WeightBatch(origin, is_reference=True))

    def post_optim_step(self, step: Step, update: Update) -> None:
        originals = self._originals.pop(update.optimizer, [])
        origin = self.context.steps.new_origin()
        while originals:
            changes = self._changes(step.interval, origin, originals, update.optimizer)
            self.context.meter.measure_all(step.interval, origin, changes)
        update.batches.append(WeightBatch(origin))

    def post_step(self, step: Step) -> None:
        self._originals.clear()

    def close(self, closing: Closing) -> None:
        self._originals.clear()

    def _changes(
        self, interval: Interval, origin: int, originals: list[_Original], owner: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Use up some of the originals, turning each into the new weight minus itself."""
        widened = 0
        while originals and widened < WIDENED_AT_ONCE:
            _, number, before = originals.pop()
            for row, after in self._master(interval, origin, number, owner):
                if before.element_size() < 4:  # The difference of two bf16 values is no bf16 value.
                    before = before.float()
                    widened += before.numel()
                # An optimizer that offloads makes its master weights on the host.
                after = after.to(before.device, non_blocking=not before.is_cpu)
                yield row, before.neg_().add_(after)

    def _master(
        self, interval: Interval, origin: int, number: int, owner: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the row and the values of the tensor that the optimizer updates, if any."""
        weights, meter = self.context.weights, self.context.meter
        for _, parameter in weights.parameters([number]):
            try:
                master = owner.master(parameter)
                if master is None:
                    return
                row = weights.row(kinds.UPDATE, number, master, owner)
                with private.outside_dispatch_modes():
                    values = meter.plain(row, master).detach()
                    tensors.require_floating_point(values)
            except Unmeasurable as error:
                row = weights.row(kinds.UPDATE, number, parameter, owner)
                meter.miss(interval, (row, origin, 0), error)
                return
            yield row, values
