"""The rule ``resume``: a resumed run whose weights or optimizer state are not what it had."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, with_advice
from shardscope.alerts.history import StoredRun
from shardscope.alerts.weight_rows import COARSEST_ROUNDING, ROUNDING, rows_or_blank
from shardscope.core.flags import Flags, has_flag
from shardscope.core.messages import on_ranks
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table
from shardscope_hooks import fields as f

_PAST_STEPS = 16
_FETCHED_ROWS = 32
_STATISTICS = ("rms", "mean", "max", "min")
_SAME_STEP = 0.3
"""The steps' worth of change that is allowed against the very same step of the stored run."""


class _Break(NamedTuple):
    """The weights that do not continue one stored run."""

    chosen: Mask
    stored_step: int
    stored: Floats
    now: Floats
    """The stored and the present statistics, as ``[statistic, weight]``."""
    excess: Floats
    """Each change, as a multiple of what is allowed."""
    equals_step: dict[int, int]
    """The earlier step whose values a weight is back at, for each one that is."""


class Resume:
    """The rule. It compares weights by their statistics, which do not depend on the layout.

    They may have changed ``factor`` times as much as in any of the latest stored steps.
    """

    evidence = ("missing_state", "weight_settings")
    reads_stored_runs = True

    def __init__(self, factor: float = 10.0) -> None:
        if not factor > 1:
            raise ValueError("factor must be above 1")
        self._factor = factor
        self._is_resumed = False
        self._was_trained: Mask | None = None
        """The weights that had gradients in the latest stored steps."""
        self._has_reported_state = False

    def check(self, context: AlertContext) -> list[Alert]:
        alerts = []
        if context.past.previous_number is None:
            self._is_resumed = context.run.start_step > 0 or bool(context.stored)
        if context.stored and len(context.weights):
            breaks = [self._compare(context, run) for run in context.stored]
            if all(found.chosen.any() for found in breaks):
                alerts.append(_weights_alert(context, breaks[0]))
            self._was_trained = _had_gradients(context, context.stored[0])
        if self._is_resumed and not self._has_reported_state:
            alerts += self._check_state(context, has_lost_weights=bool(alerts))
        if alerts:
            context.past.unfolded_at = context.step.number
        return alerts

    def _check_state(self, context: AlertContext, has_lost_weights: bool) -> list[Alert]:
        step, rows = context.step, context.weights
        has_gradient = rows.gradients_at(step)[f.SQUARES] > 0
        had_none = has_flag(rows.values_at(step), Flags.HAD_NO_STATE) & has_gradient
        if not had_none.any():
            return []
        # An idle expert, or a part that is unfrozen now, rightly has none.
        is_expert = step.plan.rows.traits["is_of_expert"][rows.values]
        has_lost_all = had_none[has_gradient & ~is_expert].all() and not is_expert[had_none].all()
        if not has_lost_all:
            was_trained = np.zeros(len(rows), bool)
            if self._was_trained is not None:
                was_trained[: len(self._was_trained)] = self._was_trained
            had_none = _where_needed(context, had_none & was_trained)
        self._has_reported_state = True
        if has_lost_weights or not had_none.any():  # The checkpoint's alert covers both.
            return []
        return [_state_alert(context, had_none)]

    def _compare(self, context: AlertContext, run: StoredRun) -> _Break:
        step, rows = context.step, context.weights
        weights = rows.values_at(step)
        has_same_step = run.before < len(run.steps) and run.steps[run.before] == step.number
        last = run.before if has_same_step else run.before - 1
        positions = sorted({0, *range(max(last - _PAST_STEPS, 0), last + 1)})
        stored_weights = (run.parts_at(position).at(rows.values) for position in positions)
        past = np.stack([_outline(earlier, weights) for earlier in stored_weights])
        now, stored = _outline(weights, weights), past[-1]
        noise = _rounding_noise(context, run, weights)

        # A change grows at most with the steps, and at least with their root.
        gap = max(step.number - run.steps[last], _SAME_STEP)
        ratios = gap / np.diff(run.steps[positions])[-_PAST_STEPS:, None, None]
        changes = abs(np.diff(past, axis=0))[-_PAST_STEPS:] * np.maximum(ratios, np.sqrt(ratios))
        usual = np.fmax.reduce(changes, axis=0, initial=0.0)
        # An expert may get its first update, and Adam moves no element by much more than the rate.
        is_trainable = has_flag(weights, Flags.TRAINABLE)
        rates = weights[f.LEARNING_RATE]
        first_update = np.where(rates >= 0, rates, np.inf) * gap
        is_unknown = (usual == 0) | (len(changes) < 3)
        usual = np.maximum(usual, np.where(is_unknown & is_trainable, first_update, 0))
        if len(changes) < 3 and not has_same_step:  # SGD's steps have no such bound.
            gradients = rows.gradients_at(step)
            largest = np.maximum(gradients.largest_magnitude(), 1)
            usual = usual * largest
        with np.errstate(invalid="ignore", divide="ignore"):
            excess = np.nan_to_num(abs(now - stored) / (self._factor * usual + noise))
        chosen = rows.are_known(step) & (excess > 1).any(axis=0)

        # Weights that were not loaded at all are back at their first values.
        equals_step: dict[int, int] = {}
        has_left = (abs(now - stored) > 100 * noise).any(axis=0) & rows.are_known(step)
        for position, earlier in zip(positions, past, strict=True):
            if position < run.before - 1:
                is_back = has_left & (abs(now - earlier) <= noise).all(axis=0)
                for place in np.flatnonzero(is_back).tolist():
                    equals_step.setdefault(place, int(run.steps[position]))
        chosen[list(equals_step)] = True
        return _Break(chosen, int(run.steps[last]), stored, now, excess, equals_step)


def _outline(weights: Table, like: Table) -> Floats:
    """The ``_STATISTICS`` as ``[statistic, weight]``. A vocabulary padded otherwise gives NaN."""
    is_usable = weights.has_elements() & (weights[f.COUNT] == like[f.COUNT])
    count = np.where(is_usable & ~weights.is_nonfinite(), weights[f.COUNT], np.nan)
    rms, mean = np.sqrt(weights[f.SQUARES] / count), weights[f.SUM] / count
    return np.where(np.isnan(count), np.nan, [rms, mean, weights[f.MAX], -weights[f.NEGMIN]])


def _rounding_noise(context: AlertContext, run: StoredRun, weights: Table) -> Floats:
    """What summing in another order does to each statistic, or one rounding of each element."""
    rows = context.weights
    dtypes = [run.dtype_of(number) for number in rows.values.tolist()]
    before = np.array([ROUNDING.get(dtype, COARSEST_ROUNDING) for dtype in dtypes])
    rounding = 2 * np.maximum(rows.rounding, before)
    rms, _, highest, lowest = _outline(weights, weights)
    of_sums = rms * (1e-6 + rounding * np.minimum(8 / np.sqrt(np.maximum(weights[f.COUNT], 1)), 1))
    # Equal elements, as a norm starts with, are all rounded the same way.
    is_narrow = (highest * lowest > 0) & (rounding > 1e-6)
    of_sums = np.where(is_narrow, rms * rounding, of_sums)
    return np.array([of_sums, of_sums, abs(highest) * rounding, abs(lowest) * rounding])


def _had_gradients(context: AlertContext, run: StoredRun) -> Mask:
    """The weights that had gradients at each of the latest stored steps.

    One step is not enough, since a checkpoint may be from before a part's first gradient.
    """
    had = np.ones(len(context.weights), bool)
    for position in range(max(run.before - 2, 0), run.before):
        parts = run.parts_at(position)
        had &= rows_or_blank(parts, context.weights.gradients)[f.SQUARES] > 0
    return had


def _where_needed(context: AlertContext, had_none: Mask) -> Mask:
    """Keep the weights that had no state on a rank whose part of them has a gradient.

    One shard of an embedding may hold only rows that are never used.
    """
    rows, places = context.weights, np.flatnonzero(had_none)[:_FETCHED_ROWS]
    numbers = [*rows.values[places].tolist(), *rows.gradients[places].tolist()]
    fetched = context.fetch_rank_rows(numbers) if numbers else None
    if fetched is None:
        return had_none
    had_no_state = has_flag(fetched.table, Flags.HAD_NO_STATE)[..., : len(places)]
    has_gradient = fetched.table[f.SQUARES][..., len(places) :] > 0
    needed = had_none.copy()
    needed[places] = (had_no_state & has_gradient).any(axis=(0, 1))
    return needed


def _weights_alert(context: AlertContext, found: _Break) -> Alert:
    step, rows = context.step, context.weights
    first = rows.first_of(found.chosen, step)
    number, names = context.first_weight(found.chosen)
    if first in found.equals_step:
        detail = f"It is back at its values of step {found.equals_step[first]}"
    else:
        which = 0 if found.excess[0, first] > 1 else int(found.excess[:, first].argmax())
        detail = (
            f"Its {_STATISTICS[which]} is {found.now[which, first]:.4g}, and was"
            f" {found.stored[which, first]:.4g} at step {found.stored_step}"
        )
    if has_flag(rows.values_at(step), Flags.HAD_NO_STATE)[found.chosen].all():
        detail += "; the optimizer's state is empty too"
    message = with_advice(
        f"weight {names} does not continue the stored run",
        "the checkpoint was not loaded in full, was converted wrongly, or is of another step",
        f"the keys that loading has skipped, and that the checkpoint is of step {step.number - 1}",
        [detail],
    )
    return context.alert("resume", number, context.holders_of(number), message)


def _state_alert(context: AlertContext, chosen: Mask) -> Alert:
    number, names = context.first_weight(chosen)
    # A rank may hold the state of only some weights.
    numbers = context.weights.values[chosen]
    fetched = context.fetch_rank_rows(numbers[:: len(numbers) // _FETCHED_ROWS + 1].tolist())
    ranks: tuple[int, ...] = ()
    if fetched is not None:
        had_none = has_flag(fetched.table, Flags.HAD_NO_STATE)
        ranks = context.ranks_where(np.asarray(had_none.any(axis=-1)))
    message = with_advice(
        f"the optimizer's state was empty for weight {names}, {on_ranks(ranks)}",
        "the run has resumed, but the state was not saved or not loaded, or the optimizer was built"
        " anew after loading, so its moments start from zero",
        "that every rank calls optimizer.load_state_dict() before its first step",
    )
    return context.alert("resume", number, ranks, message)
