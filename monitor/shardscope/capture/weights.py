"""Measure what belongs to weights: their values, gradients, optimizer state and updates."""

from __future__ import annotations

import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.divisors import Divisor, Factor, GradientScaling, on_device
from shardscope.capture.meter import Meter
from shardscope.capture.names import ChunkNames
from shardscope.capture.step import Interval, Original, WeightBatch
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.rows import RowSpec, Treatment
from shardscope.options import Options
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import Label

_WIDENED_AT_ONCE = 1 << 24
"""Elements. Narrow weights are subtracted in float32, a few at a time."""


class _Watched(NamedTuple):
    weight: Weight
    name: str
    stage: int


class WeightMeter:
    def __init__(
        self,
        options: Options,
        frameworks: Frameworks,
        names: Sequence[ChunkNames],
        view: RankView,
        meter: Meter,
        scaling: GradientScaling,
        new_origin: Callable[[], int],
    ) -> None:
        self._frameworks = frameworks
        self._view = view
        self._meter = meter
        self._scaling = scaling
        self._new_origin = new_origin
        self._watched: list[_Watched] = []
        for chunk, own in zip(frameworks.chunks, names, strict=True):
            for weight in chunk.weights:
                name = own.global_name(weight.name)
                if options.watches(name):
                    self._watched.append(_Watched(weight, name, own.stage))
        self._rows: dict[str, array.array[int]] = {}
        """For each kind, each weight's row, or -1."""
        self.state_kinds = [kind for kind in options.kinds if kind not in kinds.BUILT_IN]
        self._has_histograms = bool(options.histograms.patterns)
        self._takes_checksums = "replica_drift" in options.alerts and view.grid.size > 1
        self._kinds = set(options.kinds)
        if any(map(kinds.belongs_to_weight, options.kinds)):
            # Placements are inherited from the weight, and ties are told by both.
            is_pipeline = view.grid.pp > 1 or len(names) > 1
            if is_pipeline or view.grid.tp > 1:
                self._kinds.add(kinds.WEIGHT)
            if is_pipeline:
                self._kinds.add(kinds.WEIGHT_GRAD)

    def find_owners(
        self, optimizers: Sequence[OptimizerAdapter], nobody: OptimizerAdapter
    ) -> dict[OptimizerAdapter, list[int]]:
        """The numbers of each optimizer's weights. One that is in several is the first's."""
        owner_of: dict[int, OptimizerAdapter] = {}
        for optimizer in reversed(optimizers):
            owner_of.update(dict.fromkeys(map(id, optimizer.parameters()), optimizer))
        owned: dict[OptimizerAdapter, list[int]] = {own: [] for own in (*optimizers, nobody)}
        for number, parameter in self._parameters(range(len(self._watched))):
            owned[owner_of.get(id(parameter), nobody)].append(number)
        return owned

    def values(self, interval: Interval) -> list[WeightBatch]:
        if kinds.WEIGHT not in self._kinds:
            return []
        by_row = (
            (self._row(kinds.WEIGHT, number, parameter, None), parameter)
            for number, parameter in self._parameters(range(len(self._watched)))
        )
        origin = self._new_origin()
        self._meter.measure_all(interval, origin, by_row, checksum=self._takes_checksums)
        return [WeightBatch(origin)]

    def gradients(
        self, interval: Interval, numbers: list[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> list[WeightBatch]:
        """``scale`` is what those are still multiplied by that no scaler has unscaled."""
        if kinds.WEIGHT_GRAD not in self._kinds:
            return []
        scaled, unscaled = [], []
        for number, parameter in self._parameters(numbers):
            gradient = owner.gradient(parameter)
            if gradient is None:
                continue
            row = self._row(kinds.WEIGHT_GRAD, number, gradient, owner)
            if self._scaling.is_unscaled(parameter):
                unscaled.append((row, gradient))
            else:
                scaled.append((row, gradient))
        batches = []
        for by_row, factors in ((scaled, scale), (unscaled, [])):
            if by_row:
                batches.append(WeightBatch(self._new_origin(), Divisor(factors)))
                divisor = on_device(factors) if self._has_histograms else 1.0
                self._meter.measure_all(interval, batches[-1].origin, by_row, divisor)
        return batches

    def copy_originals(
        self, interval: Interval, numbers: list[int], owner: OptimizerAdapter
    ) -> tuple[list[Original], list[WeightBatch]]:
        """Copy and measure the weights that are about to be updated."""
        if kinds.UPDATE not in self._kinds:
            return [], []
        origin = self._new_origin()
        originals = []
        for number, parameter in self._parameters(numbers):
            master = owner.master(parameter)
            if master is not None:
                row = self._row(kinds.UPDATE, number, master, owner)
                values = self._readable(interval, Label(row, origin), master)
                if values is not None:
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
            self._meter.measure_all(interval, origin, self._state(kind, numbers, owner))
        while originals:
            changes = self._changes(interval, origin, originals, owner)
            self._meter.measure_all(interval, origin, changes)
        return [WeightBatch(origin)]

    def _state(
        self, kind: str, numbers: list[int], owner: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        for number, parameter in self._parameters(numbers):
            state = owner.state(parameter, kind)
            if state is not None:
                yield self._row(kind, number, state, owner), state

    def _changes(
        self, interval: Interval, origin: int, originals: list[Original], owner: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Take some of the originals, and turn each into the new weight minus itself."""
        widened = 0
        while originals and widened < _WIDENED_AT_ONCE:
            row, number, before = originals.pop()
            for _, parameter in self._parameters([number]):
                master = owner.master(parameter)
                after = (
                    None if master is None else self._readable(interval, Label(row, origin), master)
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
                values = self._meter.plain(label.row, weight).detach()
                tensors.require_real(values)
        except tensors.Unmeasurable as error:
            self._meter.miss(interval, label, error)
            return None
        return values

    def _parameters(self, numbers: Iterable[int]) -> Iterator[tuple[int, torch.Tensor]]:
        for number in numbers:
            parameter = self._frameworks.parameter_of(self._watched[number].weight)
            if parameter is not None:
                yield number, parameter

    def _row(
        self, kind: str, number: int, tensor: torch.Tensor, owner: OptimizerAdapter | None
    ) -> int:
        if kind not in self._rows:
            self._rows[kind] = array.array("q", [-1] * len(self._watched))
        rows = self._rows[kind]
        if rows[number] < 0:
            weight, name, stage = self._watched[number]
            description = self._frameworks.describe_weight(weight, self._view)
            sharding = description.sharding
            parameter = self._frameworks.parameter_of(weight)
            if owner is not None and parameter is not None:
                sharding = owner.sharding(parameter, kind, description, self._view)
            treatment = Treatment.TIED if description.is_tied_copy else Treatment.PLAIN
            spec = RowSpec(kind, name, stage, order=number, treatment=treatment)
            rows[number] = self._meter.rows.add(spec, tensor, sharding)
        return rows[number]
