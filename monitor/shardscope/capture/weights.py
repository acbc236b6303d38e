"""Measure what belongs to weights: their values, gradients, optimizer state and updates."""

from __future__ import annotations

import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.dtensor_placements import term_of_sum
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.divisors import Divisor, Factor, GradientScaling, on_device
from shardscope.capture.evidence_needs import EvidenceNeeds
from shardscope.capture.meter import Meter
from shardscope.capture.step import Interval, Original, Term, WeightBatch
from shardscope.capture.stray_gradients import StrayGradients
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.rows import RowSpec, Treatment
from shardscope.core.stages import ChunkNames
from shardscope.options import Options
from shardscope_hooks import private, tensors
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import HostCopy, Label
from shardscope_hooks.tensors import Unmeasurable

_WIDENED_AT_ONCE = 1 << 24
"""Elements. Narrow weights are unpacked, or subtracted in float32, a few at a time."""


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
        needs: EvidenceNeeds,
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
        self._wanted = set(options.kinds)
        self._kinds = needs.weight_kinds(self._wanted)
        self._strays = StrayGradients()
        self._unowned: list[int] | None = None
        """The trainable weights that belong to no optimizer, as of the latest look."""

    def attach(self) -> Removable:
        if not self._frameworks.model.hides_gradients:
            self._strays.watch_first_step(self._parameters(range(len(self._watched))))
        return self._strays

    def end_step(self, needs: EvidenceNeeds) -> None:
        self._kinds = needs.weight_kinds(self._wanted)
        self._strays.remove()
        self._strays.forget()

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
        self._unowned = [n for n, own in self._parameters(owned[nobody]) if own.requires_grad]
        return owned

    def note_gradients(self, optimizers: Sequence[OptimizerAdapter]) -> list[int]:
        """Note them as they are now. Returns the trainable weights that belong to no optimizer."""
        if self._unowned is None:
            self.find_owners(optimizers, OptimizerAdapter())
        assert self._unowned is not None
        owned = (parameter for optimizer in optimizers for parameter in optimizer.parameters())
        self._strays.note(dict(self._parameters(self._unowned)), owned)
        return self._unowned

    def values(
        self, interval: Interval, only: Sequence[int] | None = None, without: Collection[int] = ()
    ) -> list[WeightBatch]:
        if kinds.WEIGHT not in self._kinds:
            return []
        numbers = range(len(self._watched)) if only is None else only
        origin = self._new_origin()
        checksum = self._takes_checksums
        readers = self._frameworks.model.values
        waiting, read_elements = [], 0
        for number, parameter in self._parameters(numbers):
            if number in without:
                continue
            values = parameter
            reader = readers.get(self._watched[number].weight)
            try:
                if reader is not None:
                    with private.outside_dispatch_modes(), torch.no_grad():
                        values = reader(parameter)
                    read_elements += values.numel()
            except Exception as error:
                row = self._row(kinds.WEIGHT, number, parameter, None)
                self._meter.miss(interval, Label(row, origin), error)
                continue
            waiting.append((self._row(kinds.WEIGHT, number, values, None), values))
            if read_elements > _WIDENED_AT_ONCE:
                self._meter.measure_all(interval, origin, waiting, checksum=checksum)
                waiting, read_elements = [], 0
        self._meter.measure_all(interval, origin, waiting, checksum=checksum)
        return [WeightBatch(origin)]

    def gradients(
        self, interval: Interval, numbers: list[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> list[WeightBatch]:
        """``scale`` is what those are still multiplied by that no scaler has unscaled."""
        if kinds.WEIGHT_GRAD not in self._kinds:
            return []
        scaled, unscaled, missing = [], [], WeightBatch(self._new_origin())
        for number, parameter in self._parameters(numbers):
            gradient = owner.gradient(parameter)
            problem = self._strays.problem(number, parameter, gradient is not None)
            if gradient is None and problem is None and parameter.requires_grad:
                problem = self._hidden_gradient(number, owner)
            if problem is not None:
                row = self._row(kinds.WEIGHT_GRAD, number, parameter, owner)
                self._meter.miss(interval, Label(row, missing.origin), Unmeasurable(problem))
            elif gradient is None:
                continue
            elif self._scaling.is_unscaled(parameter):
                unscaled.append((self._row(kinds.WEIGHT_GRAD, number, gradient, owner), gradient))
            else:
                scaled.append((self._row(kinds.WEIGHT_GRAD, number, gradient, owner), gradient))
        batches = [missing]
        for by_row, factors in ((scaled, scale), (unscaled, [])):
            if by_row:
                origin = self._new_origin()
                divisor = on_device(factors) if self._has_histograms else 1.0
                self._meter.measure_all(interval, origin, by_row, divisor)
                batches.append(WeightBatch(origin, Divisor(factors), terms=self._terms(by_row)))
        return batches

    def holders_of(self, gradients: Iterable[torch.Tensor]) -> list[int]:
        """The numbers of the weights that have these gradients, if gradients are logged."""
        if kinds.WEIGHT_GRAD not in self._wanted:
            return []
        wanted = set(map(id, gradients))
        parameters = self._parameters(range(len(self._watched)))
        return [number for number, parameter in parameters if id(parameter.grad) in wanted]

    def gradient_rows(self, numbers: Iterable[int]) -> list[int]:
        """Of those of these weights whose gradients have been measured."""
        rows = self._rows.get(kinds.WEIGHT_GRAD)
        return [] if rows is None else [rows[number] for number in numbers if rows[number] >= 0]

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
            self._meter.measure_all(interval, origin, self._state(kind, numbers, owner))
        while originals:
            changes = self._changes(interval, origin, originals, owner)
            self._meter.measure_all(interval, origin, changes)
        return [WeightBatch(origin)]

    def _hidden_gradient(self, number: int, owner: OptimizerAdapter) -> str | None:
        """Why a weight shows no gradient, if a framework keeps it out of the owner's reach."""
        if not self._frameworks.model.hides_gradients or owner.optimizer is not None:
            return None
        weight = self._watched[number].weight
        return self._frameworks.describe_weight(weight, self._view).gradient_problem

    def _terms(self, gradients: list[tuple[int, torch.Tensor]]) -> list[Term]:
        """Copies of those that are small partial sums."""
        rows, terms = self._meter.rows, []
        for row, gradient in gradients if rows.partial else ():
            if row in rows.partial and row not in rows.withheld:
                with private.outside_dispatch_modes():
                    term = term_of_sum(gradient)
                    if term is not None and rows.carry(row, term.numel()):
                        terms.append(Term(row, HostCopy(tensors.plain(term))))
        return terms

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
        except Unmeasurable as error:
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
