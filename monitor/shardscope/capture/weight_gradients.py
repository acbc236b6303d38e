"""Measure the weights' gradients, and follow what happens to them before the update."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import term_of_sum
from shardscope.capture.clippings import PendingClippings
from shardscope.capture.divisors import Divisor, Factor, GradientScaling, on_device
from shardscope.capture.gradient_balance import GradientBalance
from shardscope.capture.meter import Meter
from shardscope.capture.step import Clipping, Interval, Term, WeightBatch
from shardscope.capture.stray_gradients import StrayGradients
from shardscope.capture.tape import Tape
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.core import kinds
from shardscope.options import Options
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.graph_buffers import Captured

_PARTIAL_IN_GRAPH = "it is a partial sum, whose terms are not copied out of a CUDA graph"
_UNOWNED_IN_GRAPH = (
    "the update is in a CUDA graph, and it belongs to no optimizer that watch() was given; pass a"
    " list of all optimizers"
)

_ByRow = list[tuple[int, torch.Tensor | Captured]]


class FoundGradients(NamedTuple):
    scaled: _ByRow
    unscaled: _ByRow
    """By a loss scaler."""
    problems: dict[int, str]
    """For the rows whose gradients cannot be had."""


class GradientMeter:
    def __init__(
        self,
        options: Options,
        weights: WatchedWeights,
        optimizers: Sequence[OptimizerAdapter],
        meter: Meter,
        scaling: GradientScaling,
        balance: GradientBalance,
        new_origin: Callable[[], int],
        *,
        hides_gradients: bool,
        is_ever_measured: bool,
    ) -> None:
        self._weights = weights
        self._optimizers = optimizers
        self._meter = meter
        self._scaling = scaling
        self._new_origin = new_origin
        self._hides_gradients = hides_gradients
        self._is_ever_measured = is_ever_measured
        self._has_histograms = bool(options.histograms.patterns)
        self.balance = balance
        self.strays = StrayGradients()
        self.clippings = PendingClippings()

    def measure(
        self, interval: Interval, numbers: list[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> list[WeightBatch]:
        """``scale`` is what those are still multiplied by that no scaler has unscaled."""
        if kinds.WEIGHT_GRAD not in interval.kinds:
            return []
        batches = self.measure_found(interval, self._find(numbers, owner), scale)
        if self.balance.is_checking and owner in self._optimizers:
            received = self.balance.received(numbers, owner, scale)
            batches.append(WeightBatch(self._new_origin(), annotations=received))
        return batches

    def measure_found(
        self, interval: Interval, found: FoundGradients, scale: list[Factor]
    ) -> list[WeightBatch]:
        if kinds.WEIGHT_GRAD not in interval.kinds:
            return []
        missing = WeightBatch(self._new_origin())
        for row, problem in found.problems.items():
            self._meter.miss(interval, (row, missing.origin, 0), tensors.Unmeasurable(problem))
        batches = [missing]
        for by_row, factors in ((found.scaled, scale), (found.unscaled, [])):
            if by_row:
                origin = self._new_origin()
                self._meter.measure_all(interval, origin, by_row, self._divisor(factors))
                batches.append(WeightBatch(origin, Divisor(factors), terms=self._terms(by_row)))
        return batches

    def capture(
        self, tape: Tape, numbers: list[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> FoundGradients:
        """Put their measurement into a CUDA graph."""
        if not self._is_ever_measured:
            return FoundGradients([], [], {})
        found = self._find(numbers, owner)
        for by_row, factors in ((found.scaled, scale), (found.unscaled, [])):
            divisor = self._divisor(factors)
            for place, (row, gradient) in enumerate(by_row):
                assert isinstance(gradient, torch.Tensor)
                if row in self._meter.rows.partial:
                    captured = Captured(problem=_PARTIAL_IN_GRAPH)
                elif owner not in self._optimizers:
                    captured = Captured(problem=_UNOWNED_IN_GRAPH)
                else:
                    captured = self._meter.capture(tape, row, gradient, divisor)
                by_row[place] = (row, captured)
        return found

    def _find(self, numbers: list[int], owner: OptimizerAdapter) -> FoundGradients:
        found = FoundGradients([], [], {})
        unowned = set(self.strays.unowned)
        for number, parameter in self._weights.parameters(numbers):
            gradient = owner.gradient(parameter)
            problem = None
            if gradient is None or number in unowned:
                problem = self._problem(number, parameter, owner, gradient is not None)
            if problem is not None:
                row = self._weights.row(kinds.WEIGHT_GRAD, number, parameter, owner)
                found.problems[row] = problem
            elif gradient is not None:
                row = self._weights.row(kinds.WEIGHT_GRAD, number, gradient, owner)
                if self._scaling.is_unscaled(parameter):
                    found.unscaled.append((row, gradient))
                else:
                    found.scaled.append((row, gradient))
        return found

    def _divisor(self, factors: list[Factor]) -> Factor:
        return on_device(factors) if self._has_histograms else 1.0

    def note_unowned(self, unowned: Iterable[int]) -> None:
        """Note how the gradients of the weights that no optimizer has are now."""
        owned = (parameter for own in self._optimizers for parameter in own.parameters())
        self.strays.note(dict(self._weights.parameters(unowned)), owned)

    def holders_of(self, gradients: Iterable[torch.Tensor]) -> list[int]:
        """The numbers of the weights that have these gradients."""
        wanted = set(map(id, gradients))
        return [number for number, own in self._weights.parameters() if id(own.grad) in wanted]

    def take_clippings(self, numbers: Sequence[int]) -> list[Clipping]:
        """Those of these weights' gradients, once they have been measured."""
        rows_of = functools.partial(self._weights.existing_rows, kinds.WEIGHT_GRAD)
        return self.clippings.take(numbers, rows_of)

    def _problem(
        self, number: int, parameter: torch.Tensor, owner: OptimizerAdapter, has_gradient: bool
    ) -> str | None:
        """Why the gradient that a weight shows, or lacks, is not the one that trains it."""
        may_be_hidden = self._hides_gradients and not has_gradient and parameter.requires_grad
        if may_be_hidden and owner.optimizer is None:
            return self._weights.describe(number).gradient_problem
        return self.strays.problem(number, parameter, has_gradient)

    def _terms(self, gradients: _ByRow) -> list[Term]:
        """Copies of those that are small partial sums."""
        rows, terms = self._meter.rows, []
        for row, gradient in gradients if rows.partial else ():
            if (
                row in rows.partial
                and row not in rows.withheld
                and not isinstance(gradient, Captured)
            ):
                with private.outside_dispatch_modes():
                    term = term_of_sum(gradient)
                    if term is not None and rows.carry(row, term.numel()):
                        terms.append(Term(row, HostCopy(tensors.plain(term))))
        return terms
