"""The rule ``not_learning``: a trainable weight that is not being trained."""

from __future__ import annotations

import enum
import math
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.alerts.builtin.no_gradient import PAUSE, MissingGradients
from shardscope.alerts.context import AlertContext, require_patience, with_advice
from shardscope.alerts.weight_rows import ROUNDING, rows_or_blank
from shardscope.core import kinds
from shardscope.core.flags import Flags, has_flag
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope_hooks import fields as f

_BELOW_EPSILON = 0.1
"""The share of Adam's eps at which a gradient's updates have shrunk tenfold."""
_UNKNOWN_RATE = 1e-4
"""What an update by hand is at least taken to multiply a gradient by."""
_SURE_TO_SHOW = 64
"""An update of so many roundings must show. Momentum may keep one far below its estimate."""
_NEAR_EPSILON = 10
"""A gradient within this factor of eps belongs to the alert of one that has sunk below it."""


class _Cause(enum.Enum):
    UNUSED = enum.auto()
    CUT_OFF = enum.auto()
    BELOW_EPSILON = enum.auto()
    NO_OPTIMIZER = enum.auto()
    ROUNDED_AWAY = enum.auto()
    UNCHANGED = enum.auto()


_MAY_FOLLOW_TREND = (_Cause.CUT_OFF, _Cause.BELOW_EPSILON, _Cause.ROUNDED_AWAY)


class _Suspects(NamedTuple):
    """The weights that show a cause at this step, and for how many steps each has."""

    places: Mask
    lengths: npt.NDArray[Any]


_STATE = np.dtype(
    [
        ("fingerprint", np.float64, 2),
        ("steps_unchanged", np.int32),
        ("steps_below_epsilon", np.int32),
        ("gradient_at_first", np.float32),
        ("largest_gradient", np.float64),
        ("is_seen", bool),
        ("rate", np.float64),
        ("highest_rate", np.float64),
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
        self.is_trainable = self.is_known & has_flag(self.weights, Flags.TRAINABLE)
        self.is_in_optimizer = has_flag(self.weight_shards, Flags.IN_OPTIMIZER)
        self.has_master = has_flag(self.weights, Flags.HAS_MASTER)
        self.rates = self.weight_shards[f.LEARNING_RATE]
        """The learning rates, or -inf where they are not known."""
        self.is_16_bit = rows.rounding > ROUNDING["float32"]


class NotLearning:
    """The rule. A step counts against a weight only if it should have changed that weight.

    A step with a zero rate does not, nor one that a loss scaler skips, nor one in which an expert
    gets no tokens.
    """

    evidence = ("checksums", "gradient_projections", "weight_settings")
    runs_on_stored_steps = True
    """There it finds only gradients that are all zeros."""

    def __init__(self, patience: int = 10) -> None:
        self._patience = require_patience(patience)
        self._state: npt.NDArray[Any] = np.zeros((0, 1), _STATE)
        """The history, as ``[weight, tensor-parallel rank]``. A whole weight's is at rank 0."""
        self._previous: int | None = None
        self._has_learned = False
        """Whether any weight has ever changed."""
        self._missing = MissingGradients()
        self._related = dict.fromkeys(_Cause, np.zeros(0, bool))
        """The weights that belong to a fault of each cause that has been reported."""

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
        lack = self._missing.add(context, steps)
        if lack.has_recovered.any():
            self._forget(lack.has_recovered)
        suspects = {
            _Cause.UNUSED: _Suspects(lack.is_unused, lack.steps),
            _Cause.CUT_OFF: _Suspects(lack.is_cut_off, lack.steps),
        }
        if context.run.is_live:
            is_rate_steady = self._follow_rates(now)
            largest = self._state["largest_gradient"][:, 0]
            np.maximum(largest, _rms_of_nonzero(now.gradients), out=largest)
            suspects[_Cause.BELOW_EPSILON] = self._below_epsilon(
                context, now, steps, is_rate_steady
            )
            suspects |= self._unchanged(context, now, steps, is_rate_steady)

        alerts = []
        for cause, (places, lengths) in suspects.items():
            places = np.broadcast_to(places, now.rates.shape) & ~self._state["is_reported"][:, 0]
            if (places & (lengths >= self._patience)).any():
                alerts += self._report(context, now, cause, _Suspects(places, lengths))
        return alerts

    def _forget(self, recovered: Mask) -> None:
        """Weights whose gradient has come back are reported again when they lose it."""
        for cause in (_Cause.UNUSED, _Cause.CUT_OFF):
            related = self._related[cause] = grown(self._related[cause], len(recovered), False)
            self._state["is_reported"][related & recovered] = False
            related[recovered] = False

    def _report(
        self, context: AlertContext, now: _Readings, cause: _Cause, suspects: _Suspects
    ) -> list[Alert]:
        """Report a suspect that has used up its patience, together with those at half of it.

        The other suspects of that moment belong to the same fault, when their time comes.
        """
        state, patience = self._state[:, 0], self._patience
        is_due = suspects.places & (suspects.lengths >= patience)
        places = suspects.places & (2 * suspects.lengths >= patience)
        state["is_reported"] |= places.any(axis=0)
        related = self._related[cause] = grown(self._related[cause], len(state), False)
        is_news = (is_due & ~related).any()
        related |= suspects.places.any(axis=0)
        if cause is _Cause.ROUNDED_AWAY:
            related |= True  # The cause is the precision, which they share.
        elif cause is _Cause.BELOW_EPSILON:
            related |= _rms_of_nonzero(now.gradients) < _NEAR_EPSILON * now.gradients[f.EPSILON]

        first = context.weights.first_of(np.asarray(places.any(axis=0)), context.step)
        began = context.step.number - patience * (PAUSE if cause is _Cause.CUT_OFF else 1)
        # A trend can shrink a gradient to nothing, but cannot take its weight out of the graph.
        may_follow = cause in _MAY_FOLLOW_TREND and now.gradients.has_elements()[first]
        if not is_news or (may_follow and context.past.is_unfolding(began)):
            return []
        return [_alert(context, now, cause, places, self._missing.last_gradient_step(first))]

    def _follow_rates(self, now: _Readings) -> Mask:
        """Whether each weight's rate is past its warm-up, and has not decayed far."""
        state, rates = self._state[:, 0], now.weights[f.LEARNING_RATE]
        is_rising = rates > state["rate"]
        state["rate"] = np.where(rates >= 0, rates, state["rate"])
        state["highest_rate"] = np.maximum(state["highest_rate"], rates)
        return np.asarray((rates > 0) & ~is_rising & (2 * rates >= state["highest_rate"]))

    def _below_epsilon(
        self, context: AlertContext, now: _Readings, steps: int, is_rate_steady: Mask
    ) -> _Suspects:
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
        return _Suspects(is_below & (count > 0), count)

    def _unchanged(
        self, context: AlertContext, now: _Readings, steps: int, is_rate_steady: Mask
    ) -> dict[_Cause, _Suspects]:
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
        lengths = state["steps_unchanged"]
        is_small = update < 4 * context.weights.rounding * _absmax(now.weights)
        is_rounded = ~has_no_optimizer & is_lost & is_small & ~must_show
        return {
            _Cause.NO_OPTIMIZER: _Suspects(counts & has_no_optimizer, lengths),
            _Cause.ROUNDED_AWAY: _Suspects(counts & is_rounded, lengths),
            _Cause.UNCHANGED: _Suspects(counts & ~has_no_optimizer & ~is_rounded, lengths),
        }


def _absmax(table: Table) -> Floats:
    return np.maximum(table.largest_magnitude(), 0)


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
    context: AlertContext, now: _Readings, cause: _Cause, places: Mask, last_gradient: int | None
) -> Alert:
    chosen = np.asarray(places.any(axis=0))
    first = context.weights.first_of(chosen, context.step)
    number, names = context.first_weight(chosen)
    subject = f"weight {names}"
    rate, gradient = now.weights[f.LEARNING_RATE][first], now.gradients.at(first)
    dtype = context.step.plan.rows.index[number].dtype
    since = "from the start" if last_gradient is None else f"since step {last_gradient}"
    if cause is _Cause.CUT_OFF and gradient.has_elements():
        message = with_advice(
            f"{subject} has had no gradient {since}",
            "a gate, a mask, dead units or a hook have shut it off, or the loss is flat, as when"
            " all rewards are equal or all labels are masked",
            "the loss and its mask, the rewards, and what comes after that weight",
            ["That is, it is all zeros"],
        )
    elif cause in (_Cause.UNUSED, _Cause.CUT_OFF):
        lack = "never gets a gradient" if last_gradient is None else f"has had no gradient {since}"
        message = with_advice(
            f"{subject} {lack}",
            "it is cut off from the loss, by detach(), no_grad(), an unused output, an input that"
            " is all zeros, or reentrant checkpointing of an input that needs no gradient",
            "the path from it to the loss, or set requires_grad=False if it is meant to be frozen",
            ["It is trainable, and its module runs"],
        )
    elif cause is _Cause.BELOW_EPSILON:
        sizes = f"Its rms is {_rms_of_nonzero(gradient):.2g} and eps is {gradient[f.EPSILON]:.2g}"
        message = with_advice(
            f"the gradient of {subject} has sunk below Adam's eps",
            "a vanishing gradient, a loss that is scaled down, or an eps that is too large",
            "the gradients of the layers after it, or lower eps",
            [f"{sizes}, so its updates have all but stopped"],
        )
    elif cause is _Cause.NO_OPTIMIZER:
        message = with_advice(
            f"{subject} has gradients, but is in no optimizer",
            "it was left out of the parameter groups, or added or replaced after the optimizer was"
            " built, as wrapping a model can do",
            "how the optimizer is built, or set requires_grad=False if it is meant to be frozen",
        )
    elif cause is _Cause.ROUNDED_AWAY:
        short = {"bfloat16": " (bf16)", "float16": " (fp16)"}.get(dtype, "")
        detail = (
            f"It has gradients, but {dtype}{short} rounds its updates away, at a learning rate of"
            f" {rate:.2g} and values of up to {_absmax(now.weights)[first]:.2g}"
        )
        message = with_advice(
            f"{subject} does not change: its updates are too small",
            "the optimizer updates the weights in their own precision",
            "that there are float32 master weights, or use Kahan summation or stochastic rounding",
            [detail],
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
