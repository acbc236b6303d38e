"""The rule ``gradient_mismatch``: gradients that the step's backward passes did not produce, and a
framework's clipping norm that is not the exact one.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

import numpy as np

from shardscope.alerts.builtin.balance import Balance, weigh
from shardscope.alerts.context import (
    AlertContext,
    and_others,
    require_patience,
    with_advice,
)
from shardscope.alerts.weight_rows import rows_or_blank
from shardscope.core import kinds
from shardscope.core.flags import Flags, has_flag
from shardscope.core.messages import on_ranks
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, grown
from shardscope_hooks import fields as f

_LOST_IN_A_ROW = 5
"""The measured steps that have to lose a microbatch. A loop may drop a batch now and then."""
_SOUND = 3
"""A weight that fails before it has passed so many checks after an alert belongs to that alert. It
may have passed by chance, or not have been used."""
_MASKED = 0.01
"""A gradient with this share of zeros may have been masked to freeze a part of its weight."""
_NORM_TOLERANCE = 1e-3
_COARSE_NORM_TOLERANCE = 0.02
"""A norm is coarse if it is taken in 16 bits, or adds up millions of elements in float32."""
_LARGE_TENSOR = 1 << 21
_CHECK_THE_NORM = "which gradients go into the norm, and over which ranks it is reduced"


class _Fault(enum.Enum):
    LOST_MICROBATCH = enum.auto()
    ALL_CLEARED = enum.auto()
    WRONG_NORM = enum.auto()


class GradientMismatch:
    """The rule. A fault has to show in ``patience`` checks in a row.

    A factor that all gradients share is no fault: it may be clipping by hand, or an average over
    microbatches or tokens.
    """

    evidence = ("gradient_projections", "weight_settings", "clipping_norms", "batch_fingerprints")

    def __init__(self, patience: int = 2) -> None:
        self._patience = require_patience(patience)
        self._in_a_row = dict.fromkeys(_Fault, 0)
        self._reported: set[_Fault] = set()
        self._largest_norms: Floats = np.zeros(0)
        self._mismatches = np.zeros(0, np.int32)
        """How many checks in a row each weight has failed."""
        self._is_reported = np.zeros(0, bool)
        self._previous: tuple[Balance, float] | None = None
        """The latest check, and the factor that its gradients shared."""
        self._checks_to_pass = np.zeros(0, np.int32)
        """How many checks each weight has yet to pass to be clear of the latest alert."""

    def check(self, context: AlertContext) -> list[Alert]:
        step, rows = context.step, context.weights
        weights, gradients = rows.values_at(step), rows.gradients_at(step)
        if not weights.has_elements().any() or kinds.WEIGHT_GRAD not in step.measured_kinds:
            return []
        if gradients.is_nonfinite().any() or context.is_nonfinite:
            return []
        norms = np.sqrt(np.nan_to_num(gradients.unclipped_squares()))  # Clipping to 0 gives 0 / 0.
        self._largest_norms = np.maximum(grown(self._largest_norms, len(rows), 0), norms)

        alerts = []
        has_lost = has_flag(weights, Flags.LOST_MICROBATCH) & (norms > 0)
        if self._lasts(_Fault.LOST_MICROBATCH, has_lost.any(), _LOST_IN_A_ROW + self._patience - 2):
            alerts.append(_lost_microbatch_alert(context, has_lost))
        unequal_norms = None
        if _Fault.WRONG_NORM not in self._reported:
            unequal_norms = _unequal_norms_alert(context)
        if unequal_norms is not None:
            self._reported.add(_Fault.WRONG_NORM)
            alerts.append(unequal_norms)
        wrong_norm = _find_wrong_norm(context)
        if self._lasts(_Fault.WRONG_NORM, wrong_norm is not None, self._patience):
            assert wrong_norm is not None
            alerts.append(_wrong_norm_alert(context, wrong_norm))

        was_produced = np.isfinite(weights[f.PRODUCED]) & (weights[f.PRODUCED] != 0)
        was_produced &= has_flag(weights, Flags.IN_OPTIMIZER)
        if was_produced.any():
            are_all_gone = not (norms.any() or gradients.is_missed().any())
            if self._lasts(_Fault.ALL_CLEARED, are_all_gone, self._patience):
                alerts.append(_all_cleared_alert(context, was_produced))
            # After a wrong norm, each rank's gradients may have been clipped by another factor.
            if wrong_norm is None and _Fault.WRONG_NORM not in self._reported:
                alerts += self._check_balance(context)
        return alerts

    def _lasts(self, fault: _Fault, is_seen: bool | np.bool_, times: int) -> bool:
        """Count a sighting of a fault. The result is True once, at ``times`` in a row."""
        self._in_a_row[fault] = self._in_a_row[fault] + 1 if is_seen else 0
        if self._in_a_row[fault] < times or fault in self._reported:
            return False
        self._reported.add(fault)
        return True

    def _check_balance(self, context: AlertContext) -> list[Alert]:
        step, rows = context.step, context.weights
        balance = weigh(step, rows, self._largest_norms)
        if not balance.is_judged.any():
            return []
        factor = balance.common_factor(balance.is_judged)
        is_off = balance.is_judged & ~balance.fits(factor)
        had_gradient = has_flag(rows.values_at(step), Flags.NOT_CLEARED)
        had_gradient &= balance.is_judged
        not_cleared = had_gradient & ~balance.fits(1.0)  # A first pass may overwrite its buffer.

        mismatches = self._mismatches = grown(self._mismatches, len(rows), 0)
        is_reported = self._is_reported = grown(self._is_reported, len(rows), False)
        has_failed = is_off | not_cleared
        mismatches[balance.is_judged & ~has_failed] = 0
        mismatches += has_failed
        previous, self._previous = self._previous, (balance, factor)
        to_pass = self._checks_to_pass = grown(self._checks_to_pass, len(rows), 0)
        is_reported |= has_failed & (to_pass > 0)
        to_pass -= balance.is_judged & (to_pass > 0)
        is_new = has_failed & (mismatches >= self._patience) & ~is_reported
        if not is_new.any():
            return []

        alert: Alert | None
        if (is_new & not_cleared).any():
            alert = _not_cleared_alert(context, had_gradient)
            is_reported[:] = True
        else:
            alert = _explain(context, balance, factor, is_new, previous)
            if alert is None:
                return []
            is_reported |= is_off | (2 * is_off.sum() > balance.is_judged.sum())
        to_pass[:] = _SOUND - (balance.is_judged & ~has_failed)
        return [alert]


def _explain(
    context: AlertContext,
    balance: Balance,
    common: float,
    is_off: Mask,
    previous: tuple[Balance, float] | None,
) -> Alert | None:
    """Describe gradients that are off, unless the loop seems to have changed them on purpose."""
    factor = balance.common_factor(is_off)
    scaled = balance.fits(factor) & is_off
    constant = scaled  # The weights whose factor has been the same at the previous check.
    if previous is not None and len(previous[0].is_judged) == len(scaled):
        before, common_before = previous
        constant = scaled & before.fits(factor / common * common_before)
    gradients = context.weights.gradients_at(context.step)
    may_be_masked = gradients[f.ZEROS] >= _MASKED * gradients[f.COUNT]
    if not _is_like_a_groups_size(factor / common):
        constant = constant & ~may_be_masked
    if constant.any() and 2 * constant.sum() >= is_off.sum():
        return _scaled_alert(context, constant, factor / common)
    if (scaled == is_off).all() and is_off.sum() > 1:
        return None  # One group of weights has been clipped by hand, apart from the others.
    shares = balance.received[is_off] / balance.produced[is_off]
    if ((shares > 0) & (shares < 1)).all():
        return None  # Each has been clipped by its own norm.

    is_widespread = 2 * is_off.sum() > balance.is_judged.sum()
    if not is_widespread:
        is_off = is_off & ~may_be_masked
    if not is_off.any():
        return None
    return _gradient_alert(
        context,
        is_off,
        "is wrong",
        "It is not the sum of what this step's backward passes produced",
        "a microbatch or a replica is lost or counted twice, gradients are never cleared, or code"
        " edits them before the step",
        "everything that touches the gradients between backward() and the optimizer's step",
    )


def _is_like_a_groups_size(factor: float) -> bool:
    size = max(abs(factor), 1 / abs(factor))
    return factor > 0 and abs(size / round(size) - 1) < 0.02


def _scaled_alert(context: AlertContext, scaled: Mask, factor: float) -> Alert:
    return _gradient_alert(
        context,
        scaled,
        f"is scaled by {factor:.3g}",
        f"It is {factor:.3g} times what this step's backward passes produced, unlike the other"
        " weights'",
        "it is summed where it should be averaged, or the reverse, or a hook scales it",
        "each reduction and hook of that gradient, and the sizes of their groups",
    )


def _not_cleared_alert(context: AlertContext, chosen: Mask) -> Alert:
    return _gradient_alert(
        context,
        chosen,
        "is never cleared",
        "It still holds those of earlier steps",
        "zero_grad() is missing, clears other parameters, or comes before another network's"
        " backward pass",
        "that the gradients are cleared between the optimizer's step and the next backward pass",
        Flags.NOT_CLEARED,
    )


def _lost_microbatch_alert(context: AlertContext, chosen: Mask) -> Alert:
    return _gradient_alert(
        context,
        chosen,
        "loses a microbatch",
        "At every step, it is cleared between two backward passes",
        "zero_grad() is inside the loop over the microbatches",
        "that the gradients are cleared once for each optimizer step",
        Flags.LOST_MICROBATCH,
    )


def _all_cleared_alert(context: AlertContext, chosen: Mask) -> Alert:
    number, _ = context.first_weight(chosen)
    return _alert(
        context,
        context.step.plan.name_of(number),
        context.holders_of(number),
        "gradients are produced, but all are cleared before the optimizer's step",
        "zero_grad() comes between backward() and step(), or they are clipped to a norm of 0",
        "the order of those three calls, and the limit of clipping",
    )


def _gradient_alert(
    context: AlertContext,
    chosen: Mask,
    fault: str,
    detail: str,
    cause: str,
    check: str,
    flag: Flags | None = None,
) -> Alert:
    """Blame the first of some weights, on the ranks that hold it, or that have set ``flag``."""
    number, subject = context.first_weight(chosen)
    if flag is None:
        ranks = context.holders_of(number)
    else:
        by_rank = context.fetch_row(number)
        ranks = () if by_rank is None else context.ranks_where(has_flag(by_rank, flag))
    name = context.step.plan.name_of(number)
    return _alert(context, name, ranks, f"the gradient of {subject} {fault}", cause, check, detail)


def _alert(
    context: AlertContext,
    name: str,
    ranks: tuple[int, ...],
    seen: str,
    cause: str,
    check: str,
    detail: str = "",
) -> Alert:
    message = with_advice(f"{seen}, {on_ranks(ranks)}", cause, check, [detail])
    return Alert(context.step.number, "gradient_mismatch", kinds.WEIGHT_GRAD, name, ranks, message)


# The clipping norm.


class _WrongNorm(NamedTuple):
    used: float
    exact: float
    covered: Mask
    """The weights whose gradients the norm should cover."""
    squares: Floats
    """The sum of squares of each weight's gradient, before clipping."""


def _unequal_norms_alert(context: AlertContext) -> Alert | None:
    """Report tensor-parallel ranks that have clipped by different norms, whatever the exact one."""
    step, rows = context.step, context.weights
    if step.grid.tp == 1:
        return None
    norms = rows_or_blank(step.shards, rows.gradients)[f.CLIPPING_NORM].clip(0)
    lowest, highest = norms.min(axis=0), norms.max(axis=0)
    differs = (lowest > 0) & (highest > lowest * (1 + _NORM_TOLERANCE))
    if not differs.any():
        return None
    first = rows.first_of(differs, step)
    ranks = context.holders_of(int(rows.gradients[first]))
    seen = "tensor-parallel ranks have clipped by different norms"
    detail = f"The norms are from {lowest[first]:.5g} to {highest[first]:.5g}"
    cause = "each covers only this rank's shards, which also makes replicated weights drift apart"
    return _alert(context, "", ranks, seen, cause, _CHECK_THE_NORM, detail)


def _find_wrong_norm(context: AlertContext) -> _WrongNorm | None:
    """Gradients that were clipped by one norm form a group, and it has to be that group's."""
    step, rows = context.step, context.weights
    gradients, row_of = rows.gradients_at(step), step.plan.logged.row_of
    is_logged = row_of[rows.values] >= 0
    norms = np.where(is_logged & gradients.has_elements(), gradients[f.CLIPPING_NORM], -np.inf)
    if not (context.step.contents.settings.watches_everything and (norms > 0).any()):
        return None
    # The exact norm needs every gradient.
    if (gradients.is_nonfinite() | gradients.is_missed()).any():
        return None

    squares = gradients.unclipped_squares()
    has_groups = has_flag(rows.values_at(step), Flags.CLIPPED_IN_GROUPS).any()
    is_coarse = (rows.rounding > 1e-6) | (gradients[f.COUNT] > _LARGE_TENSOR)
    for used in np.unique(norms[norms > 0]).tolist():
        # Without groups, each rank means its norm for all gradients.
        covered = norms == used if has_groups else norms > 0
        exact = math.sqrt(squares[covered].sum())
        tolerance = _COARSE_NORM_TOLERANCE if is_coarse[covered].any() else _NORM_TOLERANCE
        if abs(used - exact) > tolerance * exact:
            return _WrongNorm(used, exact, covered, squares)
    return None


def _wrong_norm_alert(context: AlertContext, wrong: _WrongNorm) -> Alert:
    step, rows = context.step, context.weights
    seen = f"gradients were clipped by a norm of {wrong.used:.5g}, and not {wrong.exact:.5g}"
    left_out = has_flag(rows.values_at(step), Flags.LEFT_OUT_OF_NORM) & wrong.covered
    missing = wrong.exact**2 - wrong.used**2
    if not left_out.any():  # One gradient may account for all that is missing.
        errors = np.where(wrong.covered, abs(wrong.squares - missing), np.inf)
        left_out[errors.argmin()] = errors.min() < 1e-4 * wrong.exact**2

    name, ranks, detail = "", context.all_ranks(), ""
    if left_out.any():
        number = int(rows.gradients[rows.first_of(left_out, step)])
        name, ranks = step.plan.name_of(number), context.holders_of(number)
        detail = f"That norm is wrong because it leaves out {name}{and_others(int(left_out.sum()))}"
        cause = "the list of parameters that is clipped is not the optimizer's"
    elif missing > 0:
        cause = "it covers only this rank's shards or stage, or leaves some weights out"
    else:
        cause = "it counts copies of a weight twice, or was taken before the loss scale was undone"
    return _alert(context, name, ranks, seen, cause, _CHECK_THE_NORM, detail)
