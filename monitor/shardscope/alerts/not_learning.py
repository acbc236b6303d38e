"""The rule ``not_learning``: a trainable weight that is not being trained."""

from __future__ import annotations

import enum
import math
from typing import Any

import numpy as np
import numpy.typing as npt

from shardscope.alerts.context import AlertContext, require_patience, with_advice
from shardscope.alerts.weight_rows import ROUNDING, rows_or_blank
from shardscope.core import kinds
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope.core.weight_flags import WeightFlags, has_flag
from shardscope_hooks import fields as f

_BELOW_EPSILON = 0.1
"""The share of Adam's eps at which a gradient's updates have shrunk tenfold."""
_UNKNOWN_RATE = 1e-4
"""What an update by hand is at least taken to multiply a gradient by."""
_SURE_TO_SHOW = 64
"""An update of so many roundings must show. Momentum may keep one far below its estimate."""
_SAME_FAULT = 10
"""Weights with the same cause belong to one alert for so many times ``patience``."""
_AFTER_TREND = 200
_PAUSE = 5
"""A weight that has had gradients may go without for so many times ``patience``."""


class _Cause(enum.Enum):
    NO_GRADIENT = enum.auto()
    NO_MORE_GRADIENTS = enum.auto()
    BELOW_EPSILON = enum.auto()
    NO_OPTIMIZER = enum.auto()
    ROUNDED_AWAY = enum.auto()
    UNCHANGED = enum.auto()


_STATE = np.dtype(
    [
        ("fingerprint", np.float64, 2),
        ("steps_unchanged", np.int32),
        ("steps_without_gradient", np.int32),
        ("steps_below_epsilon", np.int32),
        ("gradient_at_first", np.float32),
        ("largest_gradient", np.float64),
        ("is_seen", bool),
        ("rate", np.float64),
        ("highest_rate", np.float64),
        ("last_gradient_step", np.int64),
        ("has_had_gradient", bool),
        ("is_reported", bool),
    ]
)


class _Readings:
    """One step's evidence. Arrays are by weight, or ``[tensor-parallel rank, weight]``."""

    def __init__(self, context: AlertContext) -> None:
        step, rows = context.step, context.weights
        self.weights = rows.values_at(step)
        self.gradients = rows.gradients_at(step)
        self.weight_shards = rows_or_blank(step.shards, rows.values)
        self.gradient_shards = rows_or_blank(step.shards, rows.gradients)
        self.is_known = rows.are_known(step)
        self.is_trainable = self.is_known & has_flag(self.weights, WeightFlags.TRAINABLE)
        self.is_in_optimizer = has_flag(self.weight_shards, WeightFlags.IN_OPTIMIZER)
        self.has_master = has_flag(self.weights, WeightFlags.HAS_MASTER)
        self.rates = self.weight_shards[f.LEARNING_RATE]
        """The learning rates, or -inf where they are not known."""
        self.is_16_bit = rows.rounding > ROUNDING["float32"]


class NotLearning:
    """The rule. A step counts against a weight only if it should have changed that weight.

    A step with a zero rate does not, nor one that a loss scaler skips, nor one in which an expert
    gets no tokens.
    """

    evidence = ("checksums", "gradient_projections", "weight_settings")

    def __init__(self, patience: int = 10) -> None:
        self._patience = require_patience(patience)
        self._state: npt.NDArray[Any] = np.zeros((0, 1), _STATE)
        """The history, as ``[weight, tensor-parallel rank]``. A whole weight's is at rank 0."""
        self._previous: int | None = None
        self._has_learned = False
        """Whether any weight has ever changed."""
        self._last_found: dict[_Cause, int] = {}

    def check(self, context: AlertContext) -> list[Alert]:
        number, tp = context.step.number, context.step.grid.tp
        now = _Readings(context)
        if not (now.is_known.any() and kinds.WEIGHT_GRAD in context.step.measured_kinds):
            return []
        if now.gradients.is_nonfinite().any() or context.is_nonfinite:
            return []
        if self._state.shape[1] != tp:
            self._state = np.zeros((0, tp), _STATE)
        self._state = grown(self._state, len(context.weights), 0)

        # Steps that were not measured count too, but it takes three that were.
        gap = 1 if self._previous is None else number - self._previous
        steps = max(min(gap, math.ceil(self._patience / 3)), 1)
        self._previous = number
        is_rate_steady = self._follow_rates(now)
        largest = self._state["largest_gradient"][:, 0]
        np.maximum(largest, _rms_of_nonzero(now.gradients), out=largest)
        found = {
            **self._without_gradient(context, now, steps),
            _Cause.BELOW_EPSILON: self._below_epsilon(context, now, steps, is_rate_steady),
            **self._unchanged(context, now, steps, is_rate_steady),
        }
        alerts = []
        is_reported = self._state["is_reported"][:, 0]
        for cause, places in found.items():
            places = places & ~is_reported
            if places.any():
                is_reported |= places.any(axis=0)
                if self._is_news(context, cause):
                    alerts.append(_alert(context, now, cause, places, self._state[:, 0]))
                self._last_found[cause] = number
        return alerts

    def _out_of_patience(self, is_suspect: Mask, steps: npt.NDArray[Any]) -> Mask:
        """The suspects to report: once one has used up its patience, those at half of it too."""
        is_new = is_suspect & ~self._state["is_reported"][:, 0]
        is_any = (is_new & (steps >= self._patience)).any()
        return np.asarray(is_any & is_suspect & (2 * steps >= self._patience))

    def _is_news(self, context: AlertContext, cause: _Cause) -> bool:
        is_gradual = cause in (_Cause.BELOW_EPSILON, _Cause.ROUNDED_AWAY)
        if is_gradual and context.follows_alert_of("trend", _AFTER_TREND):
            return False
        if cause not in self._last_found:
            return True
        age = context.step.number - self._last_found[cause]
        return not is_gradual and age > _SAME_FAULT * self._patience

    def _follow_rates(self, now: _Readings) -> Mask:
        """Whether each weight's rate is past its warm-up, and has not decayed far."""
        state, rates = self._state[:, 0], now.weights[f.LEARNING_RATE]
        is_rising = rates > state["rate"]
        state["rate"] = np.where(rates >= 0, rates, state["rate"])
        state["highest_rate"] = np.maximum(state["highest_rate"], rates)
        return np.asarray((rates > 0) & ~is_rising & (2 * rates >= state["highest_rate"]))

    def _without_gradient(
        self, context: AlertContext, now: _Readings, steps: int
    ) -> dict[_Cause, Mask]:
        """Find the weights that get no gradient, although their modules run."""
        state, rows, step = self._state[:, 0], context.weights, context.step
        has_gradient = (now.gradients[f.SQUARES] > 0) | now.gradients.is_missed()
        # A loop may freeze a weight by deleting the gradient that it has got.
        has_gradient |= abs(now.weights[f.PRODUCED]) > 0
        state["has_had_gradient"] |= has_gradient
        state["last_gradient_step"][has_gradient] = step.number
        state["steps_without_gradient"][has_gradient] = 0
        has_had_one = state["has_had_gradient"]
        is_suspect = now.is_trainable & now.is_in_optimizer.any(axis=0) & ~has_gradient
        if is_suspect.any():
            is_suspect &= rows_or_blank(step.parts, rows.outputs).has_elements()
            is_suspect &= now.weights[f.LEARNING_RATE] != 0  # A zero start stays zero meanwhile.
            output_gradients = rows_or_blank(step.parts, rows.output_gradients)
            is_cut_off = ~now.gradients.has_elements() & ~has_had_one
            if kinds.ACTIVATION_GRAD in step.measured_kinds:
                is_cut_off = ~(output_gradients.has_elements() | output_gradients.is_missed())
            # An idle expert may be run on all tokens, and then masked out.
            is_expert = step.plan.rows.traits["is_of_expert"][rows.values]
            is_unused = (output_gradients[f.SQUARES] > 0) & ~is_expert
            is_suspect &= np.where(has_had_one, is_cut_off & ~is_expert, is_cut_off | is_unused)
        count = state["steps_without_gradient"]
        count += steps * is_suspect
        never = self._out_of_patience(is_suspect & ~has_had_one, count)
        no_more = self._out_of_patience(is_suspect & has_had_one, count // _PAUSE)
        return {
            _Cause.NO_GRADIENT: np.broadcast_to(never, now.rates.shape),
            _Cause.NO_MORE_GRADIENTS: np.broadcast_to(no_more, now.rates.shape),
        }

    def _below_epsilon(
        self, context: AlertContext, now: _Readings, steps: int, is_rate_steady: Mask
    ) -> Mask:
        state, gradients = self._state[:, 0], now.gradients
        rms, epsilon = _rms_of_nonzero(gradients), gradients[f.EPSILON]
        is_below = (rms > 0) & (rms < _BELOW_EPSILON * epsilon) & (_absmax(gradients) < epsilon)
        if is_below.any():
            is_below &= ~context.step.plan.rows.traits["is_of_expert"][context.weights.values]
            is_below &= now.is_trainable & ~context.weights.have_noise_for_gradient(gradients)
        # The gradient behind a zero start is tiny too, but it grows.
        count = state["steps_below_epsilon"]
        count[(rms > 0) & (~is_below | (rms > 2 * state["gradient_at_first"]))] = 0
        state["gradient_at_first"] = np.where(count == 0, rms, state["gradient_at_first"])
        count += steps * (is_below & is_rate_steady)
        return np.broadcast_to(self._out_of_patience(is_below, count), now.rates.shape)

    def _unchanged(
        self, context: AlertContext, now: _Readings, steps: int, is_rate_steady: Mask
    ) -> dict[_Cause, Mask]:
        """Find the weights that do not change. Each tensor-parallel rank's part is judged alone."""
        state, shards = self._state.T, now.weight_shards
        fingerprint = np.stack([shards[f.CHECKSUM], shards[f.SQUARES]], axis=-1)
        has_changed = (fingerprint != state["fingerprint"]).any(axis=-1) & shards.has_elements()
        self._has_learned |= bool((has_changed & state["is_seen"]).any())
        has_changed |= ~state["is_seen"]
        state["fingerprint"], state["is_seen"] = fingerprint, True
        state["steps_unchanged"][has_changed] = 0
        has_gradient = now.gradient_shards[f.SQUARES] > 0
        has_gradient |= now.gradient_shards.is_missed() & ~now.is_in_optimizer
        is_stuck = now.is_trainable & shards.has_elements() & has_gradient & ~has_changed
        if not is_stuck.any():
            return {}

        # If some weights of no optimizer change, something that we cannot see updates them.
        has_no_optimizer = (
            ~now.is_in_optimizer & ~(has_changed & ~now.is_in_optimizer & now.is_trainable).any()
        )
        has_rate = now.rates >= 0
        is_updated = np.where(has_rate, now.rates > 0, has_changed.any())
        is_updated &= ~context.weights.have_noise_for_gradient(now.gradients)
        update = np.where(has_rate, now.rates, _UNKNOWN_RATE)
        update *= _update_for_unit_rate(now.gradients, state["largest_gradient"][0])
        rounding = _SURE_TO_SHOW * context.weights.rounding
        must_show = is_updated & (update > rounding * _smallest_trained(now.weights, now.gradients))
        # In float32, healthy runs have such weights too, and so does a model that has converged.
        may_be_rounded = (now.is_16_bit | (not self._has_learned)) & ~now.has_master
        is_lost = is_updated & is_rate_steady & may_be_rounded

        counts = is_stuck & (has_no_optimizer | must_show | is_lost)
        state["steps_unchanged"] += steps * counts
        is_found = self._out_of_patience(counts, state["steps_unchanged"])
        is_small = update < 4 * context.weights.rounding * _absmax(now.weights)
        is_rounded = ~has_no_optimizer & is_lost & is_small & ~must_show
        return {
            _Cause.NO_OPTIMIZER: is_found & has_no_optimizer,
            _Cause.ROUNDED_AWAY: is_found & is_rounded,
            _Cause.UNCHANGED: is_found & ~has_no_optimizer & ~is_rounded,
        }


def _absmax(table: Table) -> Floats:
    return np.maximum(np.maximum(table[f.MAX], table[f.NEGMIN]), 0)


def _rms_of_nonzero(table: Table) -> Floats:
    """The rms of the elements that are not zero. Most of an embedding's gradient is zero."""
    return np.sqrt(table[f.SQUARES] / np.maximum(table[f.COUNT] - table[f.ZEROS], 1))


def _update_for_unit_rate(gradients: Table, largest_rms: Floats) -> Floats:
    """Estimate what Adam or SGD moves an element by. Other optimizers move it by more than SGD.

    Adam remembers large gradients for a long time, and divides by those.
    """
    rms, epsilon = _rms_of_nonzero(gradients), gradients[f.EPSILON]
    with np.errstate(invalid="ignore"):
        return np.where(epsilon >= 0, np.nan_to_num(rms / (largest_rms + epsilon)), rms)


def _smallest_trained(weights: Table, gradients: Table) -> Floats:
    """Estimate the size of the smallest element that has a gradient. That one changes first."""
    has_both_signs = (weights[f.MAX] > 0) & (weights[f.NEGMIN] > 0)
    trained = np.maximum(gradients[f.COUNT] - gradients[f.ZEROS], 1)
    return _absmax(weights) * np.where(has_both_signs, np.minimum(16 / trained, 1), 1)


def _alert(
    context: AlertContext, now: _Readings, cause: _Cause, places: Mask, state: npt.NDArray[Any]
) -> Alert:
    chosen = np.asarray(places.any(axis=0))
    first = context.weights.first_of(chosen, context.step)
    number, names = context.first_weight(chosen)
    subject = f"weight {names}"
    rate, gradient = now.weights[f.LEARNING_RATE][first], now.gradients.at(first)
    dtype = context.step.plan.rows.index[number].dtype
    if cause in (_Cause.NO_GRADIENT, _Cause.NO_MORE_GRADIENTS):
        lack = "never gets a gradient"
        if cause is _Cause.NO_MORE_GRADIENTS:
            lack = f"has had no gradient since step {state['last_gradient_step'][first]}"
        message = with_advice(
            f"{subject} is trainable and its module runs, but it {lack}",
            "it is cut off from the loss, by detach(), no_grad(), an unused output, an input that"
            " is all zeros, or reentrant checkpointing of an input that needs no gradient",
            "the path from it to the loss, or set requires_grad=False if it is meant to be frozen",
        )
    elif cause is _Cause.BELOW_EPSILON:
        message = with_advice(
            f"the gradient of {subject} has sunk below Adam's eps: its rms is"
            f" {_rms_of_nonzero(gradient):.2g} and eps is {gradient[f.EPSILON]:.2g}, so its updates"
            " have all but stopped",
            "a vanishing gradient, a loss that is scaled down, or an eps that is too large",
            "the gradients of the layers after it, or lower eps",
        )
    elif cause is _Cause.NO_OPTIMIZER:
        message = with_advice(
            f"{subject} has gradients, but is in no optimizer and does not change",
            "it was left out of the parameter groups, or added or replaced after the optimizer was"
            " built, as wrapping a model can do",
            "how the optimizer is built, or set requires_grad=False if it is meant to be frozen",
        )
    elif cause is _Cause.ROUNDED_AWAY:
        short = {"bfloat16": " (bf16)", "float16": " (fp16)"}.get(dtype, "")
        message = with_advice(
            f"{subject} does not change although it has gradients: {dtype}{short} rounds its"
            f" updates away, at a learning rate of {rate:.2g} and values of up to"
            f" {_absmax(now.weights)[first]:.2g}",
            "the optimizer updates the weights in their own precision",
            "that there are float32 master weights, or use Kahan summation or stochastic rounding",
        )
    else:
        message = with_advice(
            f"{subject} does not change although it has gradients",
            "the optimizer skips it or updates a stale copy, or something overwrites it after each"
            " step",
            "the optimizer's parameter groups, and any code that copies into the weights",
        )
    ranks = context.holders_of(number, places[:, first])
    return context.alert("not_learning", number, ranks, message)
