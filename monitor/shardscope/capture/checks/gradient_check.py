"""Project what autograd delivers for each weight, and what its optimizer then gets.

A projection is linear. So that of the final gradient is the sum of those of all backward passes on
all replicas, whatever the layout, and an alert rule only has to compare the two.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence

import torch

from shardscope.adapters.descriptions import GradientRoute
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.capture.context import Closing, Context, RuleEvidence
from shardscope.capture.step.deferred import (
    Deferred,
    Divisor,
    Factor,
    StepResult,
    add_flags,
    copies_by_device,
    set_field,
)
from shardscope.capture.step.sources import Contributions
from shardscope.capture.step.state import Step, Update
from shardscope.capture.weights.gradients import WeightGradients
from shardscope.capture.weights.watched import NO_OPTIMIZER
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope.core.messages import Messages
from shardscope_hooks import fields as f
from shardscope_hooks import private, projection, tensors

_FIRST_STEPS = 4
_PERIOD = 64


class GradientCheck(RuleEvidence):
    name = "gradient_projections"

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return super().is_needed(context) and not context.model.alters_gradients

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.checkable_steps = 0
        self._was_complete = True
        """Whether all optimizers took the previous step. Otherwise gradients may be left over."""
        self._hooks: dict[int, _ProjectionHook] = {}
        """Each weight's hook, by its number. There are none at a step that is not checked."""
        context.extension(WeightGradients).readers.append(self._project_received)

    def pre_step(self, step: Step) -> None:
        """Hook the weights, if this step is one to check."""
        interval, context = step.interval, self.context
        if interval.has_training_pass or not {kinds.WEIGHT, kinds.WEIGHT_GRAD} <= interval.kinds:
            return
        is_due = _is_due(self.checkable_steps)
        self.checkable_steps += 1
        if not (is_due and self._was_complete) or private.in_backward():
            return
        for number, parameter, route in context.weights.trainable_routes():
            hook = _ProjectionHook(parameter, route, context.view.grid.tp, context.messages)
            self._hooks[number] = hook
            interval.leaf_hooks.append(private.hook_leaf_first(route.leaf, hook))

    def post_gradients(self, step: Step, update: Update) -> None:
        """Record what the backward passes have produced for the optimizer's weights."""
        if update.is_repeated:
            return
        weights = self.context.weights
        numbers = weights.owners(step)[update.optimizer]
        if not self._hooks or any(interval.has_unhooked_backward for interval in step.intervals):
            rows = weights.existing_rows(kinds.WEIGHT, numbers)
            update.deferred.append(set_field(f.PRODUCED, rows, math.nan))
            return

        totals, had_gradients, unknown = {}, {}, []
        for number, row, _ in weights.with_rows(kinds.WEIGHT, numbers):
            hook = self._hooks.get(number)
            if hook is None or not hook.is_known:
                unknown.append(row)
            elif hook.total is not None:
                totals[row] = hook.total
                if hook.had_gradient is not None:
                    had_gradients[row] = hook.had_gradient
        divisor = self.context.scaling.activation_divisor(step.interval, update.optimizer)
        update.deferred.append(set_field(f.PRODUCED, unknown, math.nan))
        for rows, values in copies_by_device(totals):
            update.deferred.append(set_field(f.PRODUCED, rows, values, divisor))
        passes = update.contributions[-1]
        forget = functools.partial(_forget_if_cleared, passes, list(totals))
        update.deferred.append(Deferred([passes], forget))
        for rows, values in copies_by_device(had_gradients):
            update.deferred.append(add_flags(Flags.NOT_CLEARED, rows, values))

    def post_step(self, step: Step) -> None:
        self._was_complete = len(step.updated) == len(self.context.optimizers)
        self._hooks = {}

    def close(self, closing: Closing) -> None:
        self._hooks = {}

    def _project_received(
        self, numbers: list[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> list[Deferred]:
        """Record the gradients as they are now, which is as they have just been measured."""
        if not self._hooks or owner is NO_OPTIMIZER:
            return []
        scaled: dict[int, torch.Tensor] = {}
        unscaled: dict[int, torch.Tensor] = {}
        unknown = []
        for number, row, parameter in self.context.weights.with_rows(kinds.WEIGHT_GRAD, numbers):
            gradient, hook = owner.gradient(parameter), self._hooks.get(number)
            if gradient is None or hook is None:
                continue
            start = hook.kept_from + owner.gradient_start(parameter)
            by_row = unscaled if id(parameter) in self.context.scaling.unscaled else scaled
            try:
                with private.outside_dispatch_modes():
                    by_row[row] = projection.project_piece(_dense(gradient), start)
            except tensors.Unmeasurable:
                unknown.append(row)
        deferred = [set_field(f.RECEIVED, unknown, math.nan)]
        for by_row, factors in ((scaled, scale), (unscaled, [])):
            for rows, values in copies_by_device(by_row):
                deferred.append(set_field(f.RECEIVED, rows, values, Divisor(factors)))
        return deferred


def _is_due(checkable_steps: int) -> bool:
    """Whether a check is due. A wrong loop shows at once, so later checks are ever rarer: two in a
    row from steps 8, 16 and 32 on, and then in every 64.
    """
    first_of_two = checkable_steps - checkable_steps % 2
    return (
        checkable_steps < _FIRST_STEPS or first_of_two in (8, 16, 32) or first_of_two % _PERIOD == 0
    )


def _forget_if_cleared(passes: Contributions, rows: Sequence[int], result: StepResult) -> None:
    """The hooks have added up every backward pass, so their sum is void if one was cleared."""
    if passes.cleared() or passes.sources.is_guessed or passes.is_unclear():
        result.table[f.PRODUCED][list(rows)] = math.nan


class _ProjectionHook:
    """Adds up the projections of one weight's gradients in one step, and keeps no gradient."""

    __torch_unserializable__ = True

    def __init__(
        self, parameter: torch.Tensor, route: GradientRoute, tp: int, messages: Messages
    ) -> None:
        self._parameter = weakref.ref(parameter)
        self._shape = local_part(route.leaf).shape
        self._part = route.part
        self._tp = tp
        self._messages = messages
        self.kept_from = route.kept_from
        self.total: torch.Tensor | None = None
        self.had_gradient: torch.Tensor | None = None
        """Whether the weight had a gradient that was not zero, before the first was delivered."""
        self.is_known = True

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if torch.compiler.is_compiling() or gradient is None or not self.is_known:
            return
        self.is_known = False  # Until the gradient has been added.
        try:
            with private.outside_dispatch_modes():
                self._add(gradient)
            self.is_known = True
        except tensors.Unmeasurable:
            pass
        except Exception as error:
            self._messages.fault("a gradient could not be checked", error)

    def _add(self, gradient: torch.Tensor) -> None:
        parameter = self._parameter()
        if parameter is None or not private.in_full_backward():
            raise tensors.Unmeasurable("the loop decides what becomes of it")
        if getattr(parameter, "grad_added_to_main_grad", False):
            raise tensors.Unmeasurable("a fused kernel has accumulated it, and this is a stand-in")
        if is_dtensor(gradient) and not self._is_like_weight(gradient):
            raise tensors.Unmeasurable("it is split over other ranks than the weight's shard is")
        values = _dense(gradient)
        if self._part is not None:
            values = values[self._part]
        projected = projection.project_piece(values, 0)
        if self.total is not None:
            self.total = self.total + projected
            return
        self.total = projected
        held = NO_OPTIMIZER.gradient(parameter) if self._part is None else None
        if held is not None:
            self.had_gradient = _dense(held).any()

    def _is_like_weight(self, gradient: torch.Tensor) -> bool:
        """Whether a DTensor is laid out as the weight is, over the tensor-parallel ranks alone.

        A sharded embedding's gradient is whole on every rank, for instance.
        """
        is_on_tp_mesh = gradient.device_mesh.size() == self._tp  # type: ignore[attr-defined]
        return is_on_tp_mesh and local_part(gradient).shape == self._shape


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    values = tensors.plain(local_part(gradient)).detach()
    tensors.require_readable_now(values)
    is_plain = values.layout is torch.strided and not (values.is_mps or values.is_complex())
    if not is_plain or values.element_size() < 2:
        raise tensors.Unmeasurable("it cannot be summed as it is")
    return tensors.stored_values(values)[0]
