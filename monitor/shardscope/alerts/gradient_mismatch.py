"""Gradients that are not what the step's backward passes have produced, or are clipped wrongly."""

from __future__ import annotations

import enum

import numpy as np

from shardscope.alerts import balance as balancing
from shardscope.alerts.balance import Balance
from shardscope.alerts.clipping_norm import find_wrong_norm, unequal_norms_alert, wrong_norm_alert
from shardscope.alerts.context import (
    AlertContext,
    and_others,
    on_ranks,
    require_patience,
    with_advice,
)
from shardscope.alerts.weight_rows import rows_or_blank
from shardscope.core import kinds
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, grown
from shardscope.core.weight_flags import WeightFlags, has_flag
from shardscope_hooks import fields as f

_LOST_IN_A_ROW = 5
"""Measured steps. A loop may drop a batch now and then."""
_SAME_FAULT = 8
"""Checks after an alert in which further weights belong to it."""
_MASKED = 0.01
"""With this share of zeros, a gradient may have been masked to freeze a part of its weight."""


class _Fault(enum.Enum):
    LOST_MICROBATCH = enum.auto()
    ALL_CLEARED = enum.auto()
    WRONG_NORM = enum.auto()


class GradientMismatch:
    """A factor that all gradients share is no fault: it may be clipping by hand, or an average over
    microbatches or tokens. A fault has to show in ``patience`` checks in a row.
    """

    evidence = ("gradient_projections", "weight_settings", "clipping_norms", "batch_fingerprints")

    def __init__(self, patience: int = 2) -> None:
        self._patience = require_patience(patience)
        self._in_a_row = dict.fromkeys(_Fault, 0)
        self._reported: set[_Fault] = set()
        self._largest_norms: Floats = np.zeros(0)
        self._mismatches = np.zeros(0, np.int32)
        """For each weight, in how many checks in a row."""
        self._is_reported = np.zeros(0, bool)
        self._previous: tuple[Balance, float] | None = None
        """The latest check, and the factor that its gradients shared."""
        self._checks_since_alert = _SAME_FAULT

    def check(self, context: AlertContext) -> list[Alert]:
        step, rows = context.step, context.weights
        weights, gradients = step.parts.at(rows.values), rows_or_blank(step.parts, rows.gradients)
        if not weights.has_elements().any() or kinds.WEIGHT_GRAD not in step.measured_kinds:
            return []
        if gradients.is_nonfinite().any() or context.is_nonfinite:
            return []
        norms = np.sqrt(gradients.unclipped_squares())
        self._largest_norms = np.maximum(grown(self._largest_norms, len(rows), 0), norms)

        alerts = []
        has_lost = has_flag(weights, WeightFlags.LOST_MICROBATCH) & (norms > 0)
        if self._lasts(_Fault.LOST_MICROBATCH, has_lost.any(), _LOST_IN_A_ROW + self._patience - 2):
            alerts.append(_lost_microbatch_alert(context, has_lost))
        unequal_norms = (
            None if _Fault.WRONG_NORM in self._reported else unequal_norms_alert(context)
        )
        if unequal_norms is not None:
            self._reported.add(_Fault.WRONG_NORM)
            alerts.append(unequal_norms)
        wrong_norm = find_wrong_norm(context)
        if self._lasts(_Fault.WRONG_NORM, wrong_norm is not None, self._patience):
            assert wrong_norm is not None
            alerts.append(wrong_norm_alert(context, wrong_norm))

        was_produced = np.isfinite(weights[f.PRODUCED]) & (weights[f.PRODUCED] != 0)
        was_produced &= has_flag(weights, WeightFlags.IN_OPTIMIZER)
        if was_produced.any():
            are_all_gone = not (norms.any() or gradients.is_missed().any())
            if self._lasts(_Fault.ALL_CLEARED, are_all_gone, self._patience):
                alerts.append(_all_cleared_alert(context, was_produced))
            # After a wrong norm, each rank's gradients may have been clipped by another factor.
            if wrong_norm is None and _Fault.WRONG_NORM not in self._reported:
                alerts += self._check_balance(context)
        return alerts

    def _lasts(self, fault: _Fault, is_seen: bool | np.bool_, times: int) -> bool:
        """True once, when a fault has been seen so many times in a row."""
        self._in_a_row[fault] = self._in_a_row[fault] + 1 if is_seen else 0
        if self._in_a_row[fault] < times or fault in self._reported:
            return False
        self._reported.add(fault)
        return True

    def _check_balance(self, context: AlertContext) -> list[Alert]:
        step, rows = context.step, context.weights
        balance = balancing.weigh(step, rows, self._largest_norms)
        if not balance.is_judged.any():
            return []
        factor = balance.common_factor(balance.is_judged)
        is_off = balance.is_judged & ~balance.fits(factor)
        had_gradient = has_flag(step.parts.at(rows.values), WeightFlags.NOT_CLEARED)
        had_gradient &= balance.is_judged
        not_cleared = had_gradient & ~balance.fits(1.0)  # A first pass may overwrite its buffer.

        mismatches = self._mismatches = grown(self._mismatches, len(rows), 0)
        is_reported = self._is_reported = grown(self._is_reported, len(rows), False)
        mismatches[balance.is_judged & ~(is_off | not_cleared)] = 0
        mismatches += is_off | not_cleared
        previous, self._previous = self._previous, (balance, factor)
        self._checks_since_alert += 1
        if self._checks_since_alert <= _SAME_FAULT:
            is_reported |= is_off | not_cleared
        is_new = (is_off | not_cleared) & (mismatches >= self._patience) & ~is_reported
        if not is_new.any():
            return []

        if (is_new & not_cleared).any():
            alert = _not_cleared_alert(context, had_gradient)
            is_reported[:] = True
        else:
            found = _explain(context, balance, factor, is_new, previous)
            if found is None:
                return []
            alert = found
            is_reported |= is_off | (2 * is_off.sum() > balance.is_judged.sum())
        self._checks_since_alert = 0
        return [alert]


def _explain(
    context: AlertContext,
    balance: Balance,
    common: float,
    is_off: Mask,
    previous: tuple[Balance, float] | None,
) -> Alert | None:
    """None if the loop seems to have changed these gradients on purpose."""
    factor = balance.common_factor(is_off)
    scaled = balance.fits(factor) & is_off
    if previous is not None and len(previous[0].is_judged) == len(scaled):
        before, common_before = previous
        constant = scaled & before.fits(factor / common * common_before)
    else:
        constant = scaled
    gradients = rows_or_blank(context.step.parts, context.weights.gradients)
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
    number, subject = _first(context, is_off)
    return _alert(
        context,
        number,
        context.holders_of(number),
        f"the gradient of {subject} is not the sum of what this step's backward passes produced",
        "a microbatch or a replica is lost or counted twice, gradients are never cleared, or code"
        " edits them before the step",
        "everything that touches the gradients between backward() and the optimizer's step",
    )


def _is_like_a_groups_size(factor: float) -> bool:
    size = max(abs(factor), 1 / abs(factor))
    return factor > 0 and abs(size / round(size) - 1) < 0.02


def _scaled_alert(context: AlertContext, scaled: Mask, factor: float) -> Alert:
    number, subject = _first(context, scaled)
    return _alert(
        context,
        number,
        context.holders_of(number),
        f"the gradient of {subject} is {factor:.3g} times what this step's backward passes"
        " produced, unlike the other weights'",
        "it is summed where it should be averaged, or the reverse, or a hook scales it",
        "each reduction and hook of that gradient, and the sizes of their groups",
    )


def _not_cleared_alert(context: AlertContext, chosen: Mask) -> Alert:
    number, subject = _first(context, chosen)
    return _alert(
        context,
        number,
        _flagged_ranks(context, chosen, WeightFlags.NOT_CLEARED),
        f"the gradient of {subject} is never cleared: it still holds those of earlier steps",
        "zero_grad() is missing, or clears other parameters",
        "that the gradients are cleared between the optimizer's step and the next backward pass",
    )


def _lost_microbatch_alert(context: AlertContext, chosen: Mask) -> Alert:
    number, subject = _first(context, chosen)
    return _alert(
        context,
        number,
        _flagged_ranks(context, chosen, WeightFlags.LOST_MICROBATCH),
        f"the gradient of {subject} loses a microbatch at every step: it is cleared between two"
        " backward passes",
        "zero_grad() is inside the loop over the microbatches",
        "that the gradients are cleared once for each optimizer step",
    )


def _all_cleared_alert(context: AlertContext, chosen: Mask) -> Alert:
    rows = context.weights
    number = int(rows.values[rows.first_of(chosen, context.step)])
    return _alert(
        context,
        number,
        context.holders_of(number),
        "the backward passes produce gradients, but all are cleared before the optimizer's step",
        "zero_grad() comes between backward() and step()",
        "the order of those three calls",
    )


def _first(context: AlertContext, chosen: Mask) -> tuple[int, str]:
    """The row of the first of some weights, and words for all of them."""
    rows = context.weights
    number = int(rows.values[rows.first_of(chosen, context.step)])
    return number, context.step.plan.name_of(number) + and_others(int(chosen.sum()))


def _flagged_ranks(context: AlertContext, chosen: Mask, flag: WeightFlags) -> tuple[int, ...]:
    by_rank = context.fetch_row(_first(context, chosen)[0])
    return () if by_rank is None else context.ranks_where(has_flag(by_rank, flag))


def _alert(
    context: AlertContext, number: int, ranks: tuple[int, ...], seen: str, cause: str, check: str
) -> Alert:
    name = context.step.plan.name_of(number)
    message = with_advice(f"{seen}, {on_ranks(ranks)}", cause, check)
    return Alert(context.step.number, "gradient_mismatch", kinds.WEIGHT_GRAD, name, ranks, message)
