"""What the alert rules need to know of a step beyond its statistics, taken around each update."""

from __future__ import annotations

import math
import numbers as number_types
from collections.abc import Sequence

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture import gradient_balance
from shardscope.capture.annotations import Annotation, FieldValues, Flagged
from shardscope.capture.divisors import Divisor, GradientScaling
from shardscope.capture.gradient_balance import GradientBalance
from shardscope.capture.missing_state import MissingState
from shardscope.capture.rows import OwnRows
from shardscope.capture.step import Interval, Update
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.weight_flags import WeightFlags
from shardscope.options import Options
from shardscope_hooks import fields as f
from shardscope_hooks import private
from shardscope_hooks.buffers import HostCopy

_FAILED = "the alert rules' evidence could not be taken"


class RuleEvidence:
    """It is told only of measured steps. A failure here costs alerts, and no statistic."""

    def __init__(
        self,
        options: Options,
        weights: WatchedWeights,
        balance: GradientBalance,
        rows: OwnRows,
        scaling: GradientScaling,
        messages: Messages,
        *,
        can_balance: bool,
    ) -> None:
        self._weights = weights
        self._balance = balance
        self._rows = rows
        self._scaling = scaling
        self._messages = messages
        rules = set(options.built_in_rules)
        self._checks_clipping = "gradient_mismatch" in rules
        self._can_balance = can_balance and bool(rules & {"gradient_mismatch", "not_learning"})
        self._checks_state = "resume" in rules and bool(options.start_step or options.get_step)
        self._needs_flags = bool(rules & {"not_learning", "gradient_mismatch", "resume"})
        self.needs_batches = bool(rules & {"identical_ranks", "gradient_mismatch"})
        self._missing_state: dict[OptimizerAdapter, MissingState] = {}
        self._balanceable_steps = 0
        self._was_complete = True
        """Whether all optimizers took the previous step. Otherwise gradients may be left over."""

    def step_opens(self, interval: Interval) -> None:
        if not (self._can_balance and {kinds.WEIGHT, kinds.WEIGHT_GRAD} <= interval.kinds):
            return
        is_due = gradient_balance.is_due(self._balanceable_steps)
        self._balanceable_steps += 1
        if is_due and self._was_complete and not private.in_backward():
            with self._messages.guard(_FAILED):
                interval.leaf_hooks.extend(self._balance.begin())

    def graph_is_replayed(self) -> None:
        self._balance.give_up()

    def step_ends(self, is_complete: bool) -> None:
        """Of any step, measured or not."""
        self._was_complete = is_complete
        self._balance.end()

    def update_begins(self, optimizer: OptimizerAdapter, numbers: Sequence[int]) -> None:
        if self._checks_state and optimizer not in self._missing_state:
            with self._messages.guard(_FAILED):
                self._missing_state[optimizer] = MissingState(self._weights, optimizer, numbers)

    def gradients_measured(
        self,
        interval: Interval,
        update: Update,
        optimizer: OptimizerAdapter,
        numbers: Sequence[int],
        unowned: Sequence[int] | None,
    ) -> None:
        """``unowned`` has the weights of no optimizer, at a step's first update."""
        notes = update.annotations
        with self._messages.guard(_FAILED):
            if unowned is not None and kinds.SCALAR in interval.kinds:
                notes += self._learning_rate(optimizer)
            if self._needs_flags:
                notes += self._flags(numbers, _flags_of(optimizer))
                notes += self._flags(unowned or (), WeightFlags(0))
                notes += self._settings(optimizer, numbers)
            if self._can_balance:
                factors = self._scaling.activation_factors(optimizer)
                divisor = Divisor(factors, over=interval.multiplier)
                notes += self._balance.produced(numbers, divisor, update.contributions[-1])
            if self._checks_clipping:
                notes += self._clipping_by_torch(update, optimizer, numbers)

    def update_ends(
        self, update: Update, optimizer: OptimizerAdapter, numbers: Sequence[int]
    ) -> None:
        with self._messages.guard(_FAILED):
            if optimizer in self._missing_state:
                update.annotations += self._missing_state[optimizer].after_update()
            if self._checks_clipping:
                update.annotations += self._clipping_by_optimizer(optimizer, numbers)

    def _learning_rate(self, optimizer: OptimizerAdapter) -> list[Annotation]:
        """That of the first group. It is logged unless the user gives a scalar of that name."""
        for group in optimizer.groups():
            rate = _number(group.settings.get("lr"))
            if rate is not None:
                row = self._rows.scalar_row(kinds.LEARNING_RATE)
                return [FieldValues(f.LEARNING_RATE, [row], rate)]
        return []

    def _flags(self, numbers: Sequence[int], of_all: WeightFlags) -> list[Annotation]:
        rows, trainable = [], []
        for _, row, parameter in self._weights.with_rows(kinds.WEIGHT, numbers):
            rows.append(row)
            if parameter.requires_grad:
                trainable.append(row)
        return [Flagged(of_all, rows), Flagged(WeightFlags.TRAINABLE, trainable)]

    def _settings(self, optimizer: OptimizerAdapter, numbers: Sequence[int]) -> list[Annotation]:
        number_of = {id(own): number for number, own in self._weights.parameters(numbers)}
        notes: list[Annotation] = []
        for settings, parameters in optimizer.groups():
            members = [number_of[id(own)] for own in parameters if id(own) in number_of]
            rate = _number(settings.get("lr"))
            if rate is not None:
                rows = self._weights.existing_rows(kinds.WEIGHT, members)
                notes.append(FieldValues(f.LEARNING_RATE, rows, rate))
            epsilon = _number(settings.get("eps")) if "betas" in settings else None
            if epsilon is not None:
                rows = self._weights.existing_rows(kinds.WEIGHT_GRAD, members)
                notes.append(FieldValues(f.EPSILON, rows, epsilon))
        return notes

    def _clipping_by_torch(
        self, update: Update, optimizer: OptimizerAdapter, numbers: Sequence[int]
    ) -> list[Annotation]:
        """Only a gradient's first clipping is by the norm of what the passes have produced."""
        # A scale that no scaler undoes may be in the limit too. A scaler's is there by mistake.
        is_scaled = self._scaling.scaler is None
        divisor = Divisor(self._scaling.weight_factors(optimizer) if is_scaled else ())
        notes: list[Annotation] = []
        clipped: set[int] = set()
        for clipping in update.clippings:
            if clipping.norm is not None and clipped.isdisjoint(clipping.rows):
                notes.append(FieldValues(f.CLIPPING_NORM, [*clipping.rows], clipping.norm, divisor))
            clipped.update(clipping.rows)
        first = update.clippings[0].norm if update.clippings else None
        if first is None:
            return notes

        left_out = []
        for number, row, parameter in self._weights.with_rows(kinds.WEIGHT_GRAD, numbers):
            gradient = None if row in clipped else optimizer.gradient(parameter)
            if gradient is not None and gradient.layout is torch.strided:
                left_out.append(number)
        gradient_rows = self._weights.existing_rows(kinds.WEIGHT_GRAD, left_out)
        weight_rows = self._weights.existing_rows(kinds.WEIGHT, left_out)
        notes.append(FieldValues(f.CLIPPING_NORM, gradient_rows, first, divisor))
        return [*notes, Flagged(WeightFlags.LEFT_OUT_OF_NORM, weight_rows)]

    def _clipping_by_optimizer(
        self, optimizer: OptimizerAdapter, numbers: Sequence[int]
    ) -> list[Annotation]:
        clipping = optimizer.clipping_norm()
        norm = None if clipping is None else _number(clipping.value)
        if clipping is None or norm is None:
            return []
        covered = set(map(id, clipping.parameters))
        members = [n for n, own in self._weights.parameters(numbers) if id(own) in covered]
        rows = self._weights.existing_rows(kinds.WEIGHT_GRAD, members)
        return [FieldValues(f.CLIPPING_NORM, rows, norm)]


def _flags_of(optimizer: OptimizerAdapter) -> WeightFlags:
    if optimizer.keeps_masters:
        return WeightFlags.IN_OPTIMIZER | WeightFlags.HAS_MASTER
    return WeightFlags.IN_OPTIMIZER


def _number(value: object) -> float | HostCopy | None:
    """None for anything but one real number."""
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        with private.outside_dispatch_modes():
            return HostCopy(local_part(value).reshape(()))
    if isinstance(value, number_types.Real) and math.isfinite(value):
        return float(value)
    return None
