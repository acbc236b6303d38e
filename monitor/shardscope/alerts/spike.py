"""The rule ``spike``: a row whose size jumps far outside its recent history."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, on_ranks, with_advice
from shardscope.alerts.sizes import (
    DEVIATIONS,
    MASSIVE_MARGIN,
    BatchSizes,
    Jump,
    TotalNorm,
    have_a_size,
    have_massive_values,
    log_sizes,
)
from shardscope.core import kinds, peaks
from shardscope.core.messages import count_of
from shardscope.core.patterns import ROOT, module_of
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

_DEVIATIONS_WITHOUT_EFFECT = 9.0
"""A gradient needs more if the weights' total does not show it. A small one has heavy tails."""
_MARGIN = math.log(2)
_LOSS_MARGIN = math.log(1.25)
_WITHOUT_EFFECT = math.log(3)
"""How much larger an activation's gradient has to be, if the weights' total does not show it."""
_HEAVY_TAILS = math.log(30)
"""How much larger any gradient has to be in a model with massive values and an erratic total norm.
When dropout removes such a value, T5's gradient is a hundred times the usual, and training is
sound.
"""
_STANDS_OUT = 1.05
"""The factor by which one microbatch's rms has to exceed that of all together."""
_AFTERMATH = {"trend": 200, "resume": 32}
"""Spikes are taken for the consequences of these rules' alerts for so many steps after one."""

_ADVICE = {
    "forward": (
        "an unusual batch, or a module that the latest update has made unstable",
        "that batch, and whether the loss recovers in the next steps",
    ),
    "loss": (
        "bad labels or an unusual batch, since nothing before it in the forward pass has jumped",
        "that batch's data and its loss mask, and whether the loss recovers",
    ),
    "gradient": (
        "an unusual batch, a change in how the loss is scaled, or an unstable backward pass",
        "that batch, that gradients are clipped, and whether the loss follows",
    ),
    "optimizer": (
        "a change of the learning rate, or of the weights or the optimizer's state from outside",
        "the schedule, and any code that loads or edits them at this step",
    ),
}


class _Move(NamedTuple):
    number: int
    usual: float
    size: float
    """The usual size and the present one are logarithms."""


class Spike:
    """The rule. A row's size is the logarithm of its rms, which does not depend on the batch.

    A spike is ``factor`` times the median of the last ``window`` measured steps, six robust
    standard deviations from it, and twice as far out as all of them but one. So a row that is
    always noisy, or that grows steadily through warm-up, raises nothing.

    Gradients, and what an optimizer derives from them, swing more than tenfold in healthy runs,
    most of all at the start. They need ``gradient_factor``, and twice that until the window fills.
    Their total norm, and that of the updates, need only ``total_factor`` if they have been steady.
    """

    def __init__(
        self,
        factor: float = 10.0,
        gradient_factor: float | None = None,
        window: int = 32,
        warmup: int = 8,
        total_factor: float | None = None,
    ) -> None:
        gradient_factor = 3 * factor if gradient_factor is None else gradient_factor
        total_factor = max(2.0, gradient_factor / 15) if total_factor is None else total_factor
        are_factors = factor > 1 and gradient_factor > 1 and total_factor > 1
        if not (are_factors and 3 <= operator.index(warmup) <= operator.index(window)):
            raise ValueError("factors must be above 1, and warmup between 3 and window")
        self._threshold = math.log(factor)
        self._gradient_threshold = math.log(gradient_factor)
        self._warmup = warmup
        self._history = np.zeros((0, window), np.float16)
        """A ring of each row's recent sizes."""
        self._steps_seen = np.zeros(0, np.int64)
        self._was_massive = np.zeros(0, bool)
        """Whether each row has had massive values in a step without a spike."""
        self._previous_first: int | None = None
        """The first row that spiked at the previous step."""
        self._batches = BatchSizes(window)
        self._gradient_norm = TotalNorm(kinds.WEIGHT_GRAD, total_factor, window, warmup)
        self._update_norm = TotalNorm(kinds.UPDATE, total_factor, window, warmup)

    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        self._make_room(len(parts))
        allowance = self._batches.add(parts, plan)
        self._add_to_totals(parts, plan, allowance)
        self._add_to_history(_sizes(parts, plan))
        self._was_massive |= have_massive_values(parts, plan)

    def check(self, context: AlertContext) -> list[Alert]:
        parts, plan = context.step.parts, context.step.plan
        self._make_room(len(parts))
        sizes = _sizes(parts, plan)
        allowance = self._batches.add(parts, plan)
        jump = self._add_to_totals(parts, plan, allowance)
        if jump and jump.kind == kinds.WEIGHT_GRAD and self._has_massive_activations(plan):
            jump = None
        is_massive = have_massive_values(parts, plan)
        spikes = self._find_spikes(plan, sizes, allowance, is_massive)
        if not spikes:
            self._was_massive |= is_massive
        first = min(spikes, key=plan.rows.position.__getitem__, default=None)
        previous, self._previous_first = self._previous_first, first

        alerts = []
        if first is not None and not _is_explained(context, first, previous):
            move = _Move(first, spikes[first], sizes[first])
            alerts.append(self._alert(context, move, len(spikes) - 1, sizes, allowance))
        elif jump and first is None and not _is_explained(context, jump.row, previous):
            context.fallback = self._total_alert(context, jump, sizes, allowance)

        # A lone spike stays out of the history, where it would hide the next. One that lasts is
        # the new normal.
        if previous is None:
            sizes[list(spikes)] = list(spikes.values())
        self._add_to_history(sizes)
        return alerts

    def _make_room(self, rows: int) -> None:
        self._history = grown(self._history, rows, np.nan)
        self._steps_seen = grown(self._steps_seen, rows, 0)
        self._was_massive = grown(self._was_massive, rows, False)

    def _add_to_totals(self, parts: Table, plan: MergePlan, allowance: float) -> Jump | None:
        gradient_jump = self._gradient_norm.add(parts, plan, allowance)
        update_jump = self._update_norm.add(parts, plan, allowance)
        return gradient_jump or update_jump

    def _add_to_history(self, sizes: Floats) -> None:
        is_usable = np.isfinite(sizes)
        places = self._steps_seen[is_usable] % self._history.shape[1]
        self._history[is_usable, places] = sizes[is_usable]
        self._steps_seen[is_usable] += 1

    def _has_massive_activations(self, plan: MergePlan) -> bool:
        return bool((self._was_massive & plan.rows.traits["is_forward"]).any())

    def _have_moved(self, sizes: Floats, margin: float) -> Mask:
        """A spike lies beyond at least one of any two earlier steps, which rules out most rows."""
        history, seen = self._history, self._steps_seen
        rows, window = np.arange(len(seen)), history.shape[1]
        recent = np.stack([history[rows, (seen - back) % window] for back in (1, 2)])
        return np.asarray((abs(sizes - recent) > margin).any(axis=0) & (seen >= self._warmup))

    def _find_spikes(
        self, plan: MergePlan, sizes: Floats, allowance: float, is_massive: Mask
    ) -> dict[int, float]:
        """The usual size of each row that has jumped."""
        has_heavy_tails = self._gradient_norm.is_erratic and self._has_massive_activations(plan)
        spikes = {}
        for number in np.flatnonzero(self._have_moved(sizes, _MARGIN) & ~plan.is_scalar).tolist():
            kind = plan.kind_of(number)
            threshold, may_fall = self._threshold, False
            if kind not in (*kinds.FORWARD, kinds.WEIGHT):
                is_full = self._steps_seen[number] >= self._history.shape[1]
                threshold = self._gradient_threshold + allowance + (0 if is_full else _MARGIN)
                threshold *= 2 if "sq" in kind else 1  # Such as exp_avg_sq, a square of gradients.
                if has_heavy_tails:
                    threshold += _HEAVY_TAILS
                elif kind in kinds.BACKWARD and not self._gradient_norm.has_risen:
                    threshold += _WITHOUT_EFFECT
                may_fall = True
            elif _may_be_loss(plan, number):
                threshold, may_fall = threshold + allowance, True
            deviations = DEVIATIONS
            if kind in kinds.GRADIENTS and not self._gradient_norm.has_risen:
                deviations = _DEVIATIONS_WITHOUT_EFFECT
            usual = self._usual_size(
                number, sizes[number], threshold, _MARGIN, may_fall, deviations
            )
            if usual is None:
                continue
            # Massive values that have come or gone explain a moderate jump.
            is_explained = self._was_massive[number] and (
                is_massive[number] or sizes[number] < usual
            )
            if not (is_explained and abs(sizes[number] - usual) < threshold + MASSIVE_MARGIN):
                spikes[number] = usual
        return spikes

    def _usual_size(
        self,
        number: int,
        size: float,
        threshold: float,
        margin: float,
        may_fall: bool,
        deviations: float = DEVIATIONS,
    ) -> float | None:
        """A row's usual size, if this one is far from it."""
        ordered = np.sort(self._history[number, : self._steps_seen[number]].astype(np.float64))
        usual = float(ordered[len(ordered) // 2])
        jump = size - usual if may_fall else abs(size - usual)
        if jump < threshold:
            return None
        deviation = 1.48 * np.median(abs(ordered - usual))
        is_outside = size > ordered[-2] + margin or size < ordered[1] - margin
        return usual if is_outside and jump > deviations * deviation else None

    def _earlier_cause(
        self, plan: MergePlan, kind: str, sizes: Floats, allowance: float
    ) -> _Move | None:
        """Find a smaller jump of an activation or the loss, to blame for a gradient's."""
        if kind not in kinds.GRADIENTS:
            return None
        traits = plan.rows.traits
        is_suspect = self._have_moved(sizes, _LOSS_MARGIN / 2)
        is_suspect &= traits["is_forward"] | traits["is_loss"]
        for number in plan.rows.order[is_suspect[plan.rows.order]].tolist():
            threshold = _LOSS_MARGIN + allowance if _may_be_loss(plan, number) else _MARGIN
            usual = self._usual_size(number, sizes[number], threshold, threshold / 2, True)
            if usual is not None:
                return _Move(number, usual, sizes[number])
        return None

    def _alert(
        self, context: AlertContext, move: _Move, others: int, sizes: Floats, allowance: float
    ) -> Alert:
        plan = context.step.plan
        cause = self._earlier_cause(plan, plan.kind_of(move.number), sizes, allowance)
        others += cause is not None
        sequel = f"; {count_of(others, 'later tensor')} jumped too" if others else ""
        return _describe(context, cause or move, sequel)

    def _total_alert(
        self, context: AlertContext, jump: Jump, sizes: Floats, allowance: float
    ) -> Alert:
        plan = context.step.plan
        noun, advice = "update", _ADVICE["optimizer"]
        if jump.kind == kinds.WEIGHT_GRAD:
            noun, advice = "gradient", _ADVICE["gradient"]
        seen = (
            f"the total {noun} norm is {jump.norm:.3g}, or {jump.norm / jump.usual:.2g} times the"
            f" {jump.usual:.3g} at which it had been steady"
        )
        cause = self._earlier_cause(plan, jump.kind, sizes, allowance)
        if cause is not None:
            return _describe(context, cause, f"; then {seen}")
        name = plan.name_of(jump.row)
        message = with_advice(f"{seen}; {name} has added most to it", *advice)
        ranks = context.holders_of(jump.row)
        return Alert(context.step.number, "spike", jump.kind, name, ranks, message)


def _sizes(parts: Table, plan: MergePlan) -> Floats:
    """Each row's size, or NaN if it is not judged. Of the scalars, only a loss is followed."""
    sizes = log_sizes(parts)
    sizes[~(have_a_size(parts, plan) & np.isfinite(sizes))] = np.nan
    losses = np.flatnonzero(plan.is_scalar & plan.rows.traits["is_loss"])
    loss_sizes = _loss_sizes(parts.at(losses))
    sizes[losses] = np.where(np.isfinite(loss_sizes), loss_sizes, np.nan)
    return sizes


def _loss_sizes(scalars: Table) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.log(scalars[f.SUM] / scalars[f.COUNT]))


def _may_be_loss(plan: MergePlan, number: int) -> bool:
    """A model may return each token's loss, as Megatron's does."""
    spec = plan.rows.index[number]
    is_result = spec.kind == kinds.ACTIVATION and module_of(spec.name) == ROOT
    return is_result or bool(plan.rows.traits["is_loss"][number])


def _is_explained(context: AlertContext, number: int, previous: int | None) -> bool:
    """Whether a spike follows from something known. ``previous`` spiked first at the last step."""
    rows = context.step.plan.rows
    kind = rows.index[number].kind
    is_aftermath = any(context.follows_alert_of(rule, steps) for rule, steps in _AFTERMATH.items())
    if context.past.was_nonfinite or is_aftermath:
        return True
    # The previous step's spike explains this one, unless this begins earlier in the pass.
    if previous is not None:
        is_later = rows.position[number] >= rows.position[previous]
        if is_later or kind == kinds.WEIGHT:
            return True
    # So does what an earlier rule has found, but a spike may precede an overflow.
    return any(
        not alert.handled or kinds.phase(alert.kind) <= kinds.phase(kind)
        for alert in context.alerts
    )


def _describe(context: AlertContext, move: _Move, sequel: str) -> Alert:
    plan = context.step.plan
    kind, name = plan.kind_of(move.number), plan.name_of(move.number)
    ranks: tuple[int, ...] = ()
    microbatch = None
    by_rank = context.fetch_row(move.number)
    if by_rank is not None:
        sizes = _loss_sizes(by_rank) if kind == kinds.SCALAR else log_sizes(by_rank)
        jump = move.size - move.usual
        has_moved = (sizes - move.usual) * np.sign(jump) > min(abs(jump), math.log(10)) / 2
        if not has_moved.any():
            has_moved = ~np.isnan(sizes)
        ranks = context.ranks_where(has_moved)
        if kind in kinds.FLOWING:
            microbatch = _first_microbatch(by_rank.at(has_moved)) if jump > 0 else 0
    seen = (
        f"{kind} {name} is the first to jump: its {'value' if kind == kinds.SCALAR else 'rms'} is"
        f" {math.exp(move.size):.3g}, or {math.exp(move.size - move.usual):.3g} times the usual"
        f" {math.exp(move.usual):.2g}, {on_ranks(ranks)}"
    )
    if microbatch is not None:
        seen += f", in microbatch {microbatch}"
    message = with_advice(seen + sequel, *_ADVICE[_topic(plan, move.number)])
    return Alert(context.step.number, "spike", kind, name, ranks, message, microbatch)


def _first_microbatch(holders: Table) -> int | None:
    """The largest microbatch on the rank where it is largest, or 0 if all have jumped alike."""
    if not np.isfinite(holders[f.PEAK]).any():
        return None
    largest = holders.at(holders[f.PEAK].argmax())
    rms, microbatch = peaks.decode(float(largest[f.PEAK]))
    return microbatch if rms > _STANDS_OUT * math.exp(log_sizes(largest)) else 0


def _topic(plan: MergePlan, number: int) -> str:
    kind = plan.kind_of(number)
    if plan.rows.traits["is_loss"][number]:
        return "loss"
    if kind in kinds.FORWARD:
        return "forward"
    return "gradient" if kind in kinds.GRADIENTS else "optimizer"
