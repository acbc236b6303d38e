"""Measure the weights' values, their optimizer state and their updates."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.meter import Meter
from shardscope.capture.step import Interval, Original, WeightBatch
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.core import kinds
from shardscope.options import Options
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import Label
from shardscope_hooks.tensors import Unmeasurable

_WIDENED_AT_ONCE = 1 << 24
"""Elements. Narrow weights are unpacked, or subtracted in float32, a few at a time."""


class WeightMeter:
    def __init__(
        self,
        options: Options,
        weights: WatchedWeights,
        meter: Meter,
        new_origin: Callable[[], int],
        *,
        takes_checksums: bool,
    ) -> None:
        self._weights = weights
        self._meter = meter
        self._new_origin = new_origin
        self.state_kinds = [kind for kind in options.kinds if kind not in kinds.BUILT_IN]
        self._takes_checksums = takes_checksums

    def values(
        self, interval: Interval, only: Iterable[int] | None = None, without: Collection[int] = ()
    ) -> list[WeightBatch]:
        if kinds.WEIGHT not in interval.kinds:
            return []
        origin, checksum = self._new_origin(), self._takes_checksums
        waiting, read_elements = [], 0
        for number, parameter in self._weights.parameters(only):
            if number in without:
                continue
            values, reader = parameter, self._weights.readers.get(number)
            if reader is not None:
                try:
                    with private.outside_dispatch_modes(), torch.no_grad():
                        values = reader(parameter)
                except Exception as error:
                    row = self._weights.row(kinds.WEIGHT, number, parameter, None)
                    self._meter.miss(interval, (row, origin, 0), error)
                    continue
                read_elements += values.numel()
            waiting.append((self._weights.row(kinds.WEIGHT, number, values, None), values))
            if read_elements > _WIDENED_AT_ONCE:
                self._meter.measure_all(interval, origin, waiting, checksum=checksum)
                waiting, read_elements = [], 0
        self._meter.measure_all(interval, origin, waiting, checksum=checksum)
        return [WeightBatch(origin)]

    def copy_originals(
        self, interval: Interval, numbers: list[int], owner: OptimizerAdapter
    ) -> tuple[list[Original], list[WeightBatch]]:
        """Copy and measure the weights that are about to be updated."""
        if kinds.UPDATE not in interval.kinds:
            return [], []
        origin = self._new_origin()
        originals = []
        for number, parameter in self._weights.parameters(numbers):
            master = self._read(interval, origin, kinds.UPDATE, number, parameter, owner)
            if master is not None:
                row = self._weights.row(kinds.UPDATE, number, master, owner)
                values = self._readable(interval, (row, origin, 0), master)
                if values is not None and row not in self._meter.rows.unreadable:
                    originals.append(Original(row, number, values.clone()))
        self._meter.measure_all(interval, origin, [(own.row, own.values) for own in originals])
        return originals, [WeightBatch(origin, is_reference=True)]

    def after_update(
        self,
        interval: Interval,
        numbers: list[int],
        owner: OptimizerAdapter,
        originals: list[Original],
    ) -> list[WeightBatch]:
        """Measure the optimizer's state and the changes, which uses up the ``originals``."""
        if not (self.state_kinds or originals):
            return []
        origin = self._new_origin()
        for kind in self.state_kinds:
            if kind in interval.kinds:
                self._measure_state(interval, origin, kind, numbers, owner)
        while originals:
            changes = self._changes(interval, origin, originals, owner)
            self._meter.measure_all(interval, origin, changes)
        return [WeightBatch(origin)]

    def _measure_state(
        self,
        interval: Interval,
        origin: int,
        kind: str,
        numbers: list[int],
        owner: OptimizerAdapter,
    ) -> None:
        waiting, widened = [], 0
        for number, parameter in self._weights.parameters(numbers):
            state = self._read(interval, origin, kind, number, parameter, owner)
            if state is not None:
                waiting.append((self._weights.row(kind, number, state, owner), state))
                widened += state.numel() if owner.widens_state else 0
            if widened > _WIDENED_AT_ONCE:
                self._meter.measure_all(interval, origin, waiting)
                waiting, widened = [], 0
        self._meter.measure_all(interval, origin, waiting)

    def _read(
        self,
        interval: Interval,
        origin: int,
        kind: str,
        number: int,
        parameter: torch.Tensor,
        owner: OptimizerAdapter,
    ) -> torch.Tensor | None:
        """A weight's state, or for an update its master copy."""
        try:
            return owner.master(parameter) if kind == kinds.UPDATE else owner.state(parameter, kind)
        except Unmeasurable as error:
            row = self._weights.row(kind, number, parameter, owner)
            self._meter.miss(interval, (row, origin, 0), error)
            return None

    def _changes(
        self, interval: Interval, origin: int, originals: list[Original], owner: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Take some of the originals, and turn each into the new weight minus itself."""
        widened = 0
        while originals and widened < _WIDENED_AT_ONCE:
            row, number, before = originals.pop()
            for _, parameter in self._weights.parameters([number]):
                master = self._read(interval, origin, kinds.UPDATE, number, parameter, owner)
                after = (
                    None if master is None else self._readable(interval, (row, origin, 0), master)
                )
                if after is None:
                    continue
                if before.element_size() < 4:  # The difference of two bf16 values is no bf16 value.
                    before = before.float()
                    widened += before.numel()
                # An optimizer that offloads makes its master weights on the host.
                after = after.to(before.device, non_blocking=not before.is_cpu)
                yield row, before.neg_().add_(after)

    def _readable(
        self, interval: Interval, label: Label, weight: torch.Tensor
    ) -> torch.Tensor | None:
        try:
            with private.outside_dispatch_modes():
                values = self._meter.plain(label[0], weight).detach()
                tensors.require_real(values)
        except Unmeasurable as error:
            self._meter.miss(interval, label, error)
            return None
        return values
