"""The rule ``spike``: the first row of a step to jump. ``jumps.py`` says what counts as a jump."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Collection

import numpy as np

from shardscope.alerts.builtin.jumps import JumpFinder, Jumps, Thresholds, TotalJump, log_means
from shardscope.alerts.builtin.leads import follow_lead
from shardscope.alerts.builtin.sizes import log_sizes
from shardscope.alerts.context import AlertContext, with_advice
from shardscope.core import call_order, kinds, peaks
from shardscope.core.messages import count_of, in_lines
from shardscope.core.report import Alert
from shardscope.core.table import Table
from shardscope.merge.merger import MergedStep, MergePlan
from shardscope_hooks import fields as f

_STANDS_OUT = 1.05
"""The factor by which one microbatch's rms has to exceed that of all together."""
_APART = 1.25
"""Or else, the factor by which it has to exceed that of the first microbatch."""
_AFTERMATH = 8
"""For so many measured steps after a spike, the rows that it has set in motion belong to it."""
_RATE_JUMP = 3.0
_LONGEST_WINDOW = 10_000
"""Each row keeps this many sizes."""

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


class Spike:
    evidence = ("clipping_limits",)
    runs_on_stored_steps = True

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
        if window > _LONGEST_WINDOW:
            raise ValueError(f"window must be at most {_LONGEST_WINDOW:,}")
        thresholds = Thresholds(*map(math.log, (factor, gradient_factor, total_factor)))
        self._finder = JumpFinder(thresholds, window, warmup)
        self._factor = factor
        self._previous_first: int | None = None
        """The row that was blamed at the previous step, if that had a spike."""
        self._previous_jumps: Collection[int] = ()
        self._was_handled = False
        self._calm_steps = _AFTERMATH
        """The measured steps since the latest spike that was not handled."""
        self._rates: collections.deque[tuple[int, float]] = collections.deque(maxlen=warmup)

    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        self._finder.keep(self._finder.look(parts, plan))

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        jumps = self._finder.look(step.parts, step.plan)
        first = _first_to_jump(context, jumps)
        alerts, is_handled = [], False
        if first is not None:
            is_alone = self._previous_first is None or jumps.is_gradient_intermittent
            is_handled = is_alone and self._is_absorbed(step, jumps)
            if not self._is_consequence(context, jumps, first):
                alerts.append(self._alert(context, jumps, first, is_handled))

        # A lone spike stays out of the history, where it would hide the next. One that lasts is
        # the new normal.
        if first is None or self._previous_first is not None:
            self._finder.keep(jumps)
        self._calm_steps = self._calm_steps + 1 if first is None or is_handled else 0
        self._previous_first, self._was_handled = first, is_handled
        self._previous_jumps = {*jumps.large, *jumps.small}
        self._rates.append((step.number, _learning_rate(step)))
        return alerts

    def _is_absorbed(self, step: MergedStep, jumps: Jumps) -> bool:
        """Whether only gradients have jumped, and clipping holds them near their usual norm."""
        traits = step.plan.rows.traits
        is_update_jump = jumps.update_norm is not None and jumps.update_norm.is_large
        if jumps.small or is_update_jump or not traits["runs_backward"][list(jumps.large)].all():
            return False
        gradients = step.parts.at(traits["is_weight_grad"] & step.parts.has_elements())
        squares, limits = gradients[f.SQUARES], gradients[f.CLIPPING_LIMIT]
        is_clipped = limits > 0
        if is_clipped.any():
            bound = math.hypot(limits.max(), math.sqrt(squares[~is_clipped].sum()))
        elif (gradients[f.UNCLIPPED] > squares).any():  # As by value, or in an older stored run.
            bound = math.sqrt(squares.sum())
        else:
            return False
        is_loose = bound > self._factor * jumps.usual_gradient_norm
        return jumps.is_gradient_intermittent or not is_loose

    def _is_consequence(self, context: AlertContext, jumps: Jumps, number: int) -> bool:
        """Whether a spike follows from something that has been reported."""
        plan, past = context.step.plan, context.past
        kind, position = plan.kind_of(number), plan.rows.position
        if past.was_nonfinite:
            return True
        for alert in context.alerts:
            # A spike may precede an overflow that the loss scaler handles.
            is_later = not alert.handled or kinds.phase(alert.kind) <= kinds.phase(kind)
            is_of_step = alert.rule in ("nonfinite", "resume") and is_later
            if is_of_step or (alert.kind, alert.name) == (kind, plan.name_of(number)):
                return True

        # The previous step's spike goes on, unless this one begins earlier in the pass, or that
        # one's activation is back to normal and this one is new.
        previous = self._previous_first
        if previous is not None and not self._was_handled:
            is_later = position[number] >= position[previous] or kind == kinds.WEIGHT
            is_forward = plan.rows.traits["is_forward"]
            has_passed = is_forward[previous] and previous not in {*jumps.large, *jumps.small}
            is_new = has_passed and is_forward[number] and number in jumps.large
            if (is_later and not is_new) or number in self._previous_jumps:
                return True
        if past.is_unfolding(context.step.number):
            if number in past.trending_rows:
                return True
        elif self._calm_steps >= _AFTERMATH:
            return False
        return self._finder.was_in_motion(number)

    def _alert(self, context: AlertContext, jumps: Jumps, first: int, is_handled: bool) -> Alert:
        plan = context.step.plan
        jumped = {**jumps.small, **jumps.large}
        kind, name = plan.kind_of(first), plan.name_of(first)
        if first in jumped:
            ranks, microbatch = _where_it_jumped(context, first, jumped[first], jumps.sizes[first])
            factor = math.exp(jumps.sizes[first] - jumped[first])
            headline = (
                f"{kind} {name} is the first to jump (x{factor:.3g}){context.on_ranks(ranks)}"
            )
            if microbatch is not None:
                headline += f", in microbatch {microbatch}"
            details = [_describe_row(kind, jumped[first], jumps.sizes[first])]
            if len(jumped) > 1:
                details[0] += f"; {count_of(len(jumped) - 1, 'later tensor')} jumped too"
            if jumps.gradient_norm is not None:
                details.append(f"Also, {_describe_total(context.step, jumps.gradient_norm)}")
        else:
            assert jumps.total is not None
            headline = _describe_total(context.step, jumps.total)
            details = [f"The weight {name} has added most to it"]
            ranks, microbatch = context.holders_of(first), None
        position, where = context.locate(first, ranks, microbatch, is_nonfinite=False)
        if jumps.sizes[first] > jumped.get(first, -math.inf):  # The largest says nothing of a fall.
            details.append(where)
            if microbatch is None or (position is not None and not position.shape):
                details += follow_lead(context, self._finder, jumps, first)

        if is_handled:
            start = "one step's gradient has jumped, and clipping bounds it"
            message = in_lines(start, f"Here, {headline}", *details)
        else:
            if self._was_handled:
                details.append("The step before had a jump too")
            message = with_advice(headline, *self._advice(plan, first), details)
        step = context.step.number
        return Alert(step, "spike", kind, name, ranks, message, microbatch, is_handled).at(position)

    def _advice(self, plan: MergePlan, number: int) -> tuple[str, str]:
        for (_, before), (step, rate) in zip(self._rates, list(self._rates)[1:], strict=False):
            if rate > _RATE_JUMP * before > 0:
                cause = f"the learning rate went from {before:.3g} to {rate:.3g} at step {step}"
                return cause, "the schedule, and whether the loss recovers"
        kind = plan.kind_of(number)
        if plan.rows.traits["is_loss"][number]:
            return _ADVICE["loss"]
        if kind in kinds.FORWARD:
            return _ADVICE["forward"]
        return _ADVICE["gradient" if kind in kinds.GRADIENTS else "optimizer"]


def _first_to_jump(context: AlertContext, jumps: Jumps) -> int | None:
    """The row to blame. A value's large jump outranks small ones, and those outrank gradients."""
    traits = context.step.plan.rows.traits
    is_value = traits["is_forward"] | traits["is_weight"]
    usual = jumps.large if is_value[list(jumps.large)].any() else jumps.small or jumps.large
    if not usual:
        return None if jumps.total is None else jumps.total.row
    numbers = np.array(list(usual))
    rows, usual_sizes = context.step.parts.at(numbers), np.array(list(usual.values()))
    # A module's first call takes part in a jump if it alone would raise the row's size clearly.
    least = usual_sizes + np.minimum((jumps.sizes[numbers] - usual_sizes) / 2, math.log(3))
    in_first_call = call_order.first_call_squares(rows) > rows[f.COUNT] * np.exp(2 * least)
    return int(context.earliest_first(numbers, in_first_call | (least < usual_sizes))[0])


def _where_it_jumped(
    context: AlertContext, number: int, usual: float, size: float
) -> tuple[tuple[int, ...], int | None]:
    """Find the ranks on which a row has jumped, and its microbatch."""
    kind = context.step.plan.kind_of(number)
    ranks: tuple[int, ...] = ()
    microbatch = None
    by_rank = context.fetch_row(number)
    if by_rank is not None:
        sizes = log_means(by_rank) if kind == kinds.SCALAR else log_sizes(by_rank)
        jump = size - usual
        has_moved = (sizes - usual) * np.sign(jump) > min(abs(jump), math.log(10)) / 2
        if not has_moved.any():
            has_moved = ~np.isnan(sizes)
        ranks = context.ranks_where(has_moved)
        if kind in kinds.FLOWING and ranks:
            view = context.step.grid.locate(ranks[0])
            on_first_rank = by_rank.at(view.model_index, view.data_index)
            microbatch = 0
            if jump > 0:
                microbatch = _largest_microbatch(context, number, ranks[0], on_first_rank)
    return ranks, microbatch


def _describe_row(kind: str, usual: float, size: float) -> str:
    return (
        f"Its {'value' if kind == kinds.SCALAR else 'rms'} is {math.exp(size):.3g}, or"
        f" {math.exp(size - usual):.3g} times the usual {math.exp(usual):.2g}"
    )


def _describe_total(step: MergedStep, jump: TotalJump) -> str:
    noun = "gradient" if jump.kind == kinds.WEIGHT_GRAD else "update"
    subject = f"the total {noun} norm"
    if step.parts.is_missed()[step.plan.rows.traits["phase"] == kinds.phase(jump.kind)].any():
        subject = f"the norm of the {noun}s that have a value"
    return (
        f"{subject} is {jump.norm:.3g}, or {jump.norm / jump.usual:.2g} times the usual"
        f" {jump.usual:.3g}"
    )


def _largest_microbatch(context: AlertContext, number: int, rank: int, row: Table) -> int | None:
    """The largest microbatch of one rank's row, or 0 if all have jumped alike."""
    if not np.isfinite(row[f.PEAK]):
        return None
    rms, microbatch = peaks.decode(float(row[f.PEAK]))
    if not microbatch or rms > _STANDS_OUT * math.exp(log_sizes(row)):
        return microbatch
    # One that has nearly all elements cannot stand out from them, so look at the first itself.
    sizes = {size.microbatch: size.rms for size in context.microbatch_sizes(number, rank)}
    return microbatch if 0 in sizes and sizes.get(microbatch, 0) > _APART * sizes[0] else 0


def _learning_rate(step: MergedStep) -> float:
    """The rate that the step has logged, or NaN."""
    for number in np.flatnonzero(step.plan.is_scalar).tolist():
        row = step.plan.logged.row_of[number]
        if row >= 0 and step.plan.name_of(number) == kinds.LEARNING_RATE:
            return float(step.contents.values.scalars[f.SUM][row])
    return math.nan
