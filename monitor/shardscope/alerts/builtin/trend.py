"""The rule ``trend``: a row that keeps growing or shrinking, too gradually for any one step to be a
spike, and an output that has turned to all zeros.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.alerts.builtin.dead_outputs import DeadOutputs
from shardscope.alerts.builtin.sizes import FEW_ELEMENTS, have_a_size, log_sizes
from shardscope.alerts.context import AlertContext, with_advice
from shardscope.core import kinds
from shardscope.core.messages import count_of
from shardscope.core.patterns import ROOT, module_of
from shardscope.core.report import Alert
from shardscope.core.rows import RowSpec
from shardscope.core.table import Floats, Ints, Mask, Table, grown
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

_SNAPSHOTS = 32
_RECENT = 3
"""A change counts once it has held for so many measured steps."""
_SLOWER = 5
"""A trend over this many times ``window`` has to be as many times larger."""
_EARLY_STEPS = 8
_PHASES = kinds.phase(kinds.WEIGHT_GRAD) + 1
"""Optimizer state and updates follow the gradients and the learning rate, and are not judged."""
_SAMPLE = 4096
_GRADIENT_NOISE = math.log(1.15)
_TWICE = math.log(2)
_STILL_MOVING = math.log(1.1)
_ZEROS_FOLLOW = 10
"""Outputs that die within so many steps after an earlier one in the pass have followed it."""

_GROWTH = (
    "the run is diverging, from a learning rate that is too high, or a norm or weight decay that is"
    " missing",
    "the learning rate and that layer",
)
_COLLAPSE = (
    "its units have died, or a gate, a mask or weight decay has shut it off",
    "that layer's weights and its input",
)


class _Snapshot(NamedTuple):
    step: int
    sizes: npt.NDArray[np.float16]
    """Each row's latest known size. All sizes here are logarithms."""
    typical: Floats
    """The ordinary size of each phase of a step. See :func:`_typical`."""


class _Trend(NamedTuple):
    number: int
    since: int
    start: float
    size: float

    @property
    def change(self) -> float:
        return abs(self.size - self.start)


@dataclass
class _Reported:
    """A trend that has been reported, and the rows that have moved with it."""

    row: int
    direction: int
    extreme: float
    """The furthest that the row's size has gone, times the direction."""
    moved_at: int
    """The latest step at which it went further."""
    members: Mask

    def explains(self, number: int, since: int, plan: MergePlan) -> bool:
        """Whether a row has moved with the trend, or comes after it and began while it went on."""
        if number < len(self.members) and self.members[number]:
            return True
        position = plan.rows.position
        return bool(position[number] >= position[self.row] and since <= self.moved_at)


class Trend:
    """The rule. Healthy tensors grow by orders of magnitude from a small start, until they are
    about as large as the model's others. So growth counts only if it also leaves those behind.
    """

    runs_on_stored_steps = True

    def __init__(self, factor: float = 100.0, window: int = 200) -> None:
        if not (factor > 1 and operator.index(window) >= 2 * _RECENT):
            raise ValueError(f"factor must be above 1, and window at least {2 * _RECENT}")
        self._threshold = math.log(factor)
        self._window = window
        self._snapshots: list[_Snapshot] = []
        self._lowest = self._highest = np.zeros(0, np.float32)
        self._dead_outputs = DeadOutputs()
        self._counts: Floats = np.zeros(0)
        self._early_steps: list[int] = []
        """The first measured steps of a run that has no stored history."""
        self._reported: list[_Reported] = []

    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        self._add(number, parts, plan)

    def check(self, context: AlertContext) -> list[Alert]:
        step, plan = context.step, context.step.plan
        if context.is_nonfinite or context.past.was_nonfinite:
            return []
        if len(self._early_steps) == len(self._snapshots) < _EARLY_STEPS:
            self._early_steps.append(step.number)
        self._add(step.number, step.parts, plan)
        self._follow_reported(context)

        alerts = []
        dead = self._dead_outputs.newly_dead(plan)
        dead = self._unexplained(dead, self._dead_outputs.zero_since, plan)
        if len(dead):
            alerts.append(self._zero_alert(context, dead))
        for direction in (1, -1) if len(self._snapshots) >= 2 * _RECENT else ():
            found = self._find(plan, direction)
            if len(found) and not (direction > 0 and self._approaches_target(plan, found)):
                found = self._unexplained(found, functools.partial(self._onset, direction), plan)
                if len(found):
                    alerts.append(self._alert(context, found, direction))
        return alerts

    def _follow_reported(self, context: AlertContext) -> None:
        """Note which reported trends go on, and forget those that no snapshot shows any more."""
        now = self._snapshots[-1]
        self._reported = [old for old in self._reported if old.moved_at > self._snapshots[0].step]
        if not self._reported:
            context.past.trending_rows.clear()
        for trend in self._reported:
            size = trend.direction * float(now.sizes[trend.row])
            if size > trend.extreme + _STILL_MOVING:
                trend.extreme, trend.moved_at = size, now.step
                context.past.unfolded_at = now.step

    def _unexplained(self, found: Ints, onset_of: Callable[[int], int], plan: MergePlan) -> Ints:
        """Leave out the rows that belong to a trend that has been reported."""
        for trend in self._reported:
            trend.members = grown(trend.members, len(plan.rows.index), False)
            found = found[~trend.members[found]]
            for number in found.tolist():
                trend.members[number] = trend.explains(number, onset_of(number), plan)
            found = found[~trend.members[found]]
        return found

    def _note_reported(
        self, context: AlertContext, number: int, direction: int, since: int, until: int
    ) -> None:
        now = self._snapshots[-1].sizes
        before = next(kept for kept in self._snapshots if kept.step >= since).sizes
        members = abs(now - grown(before, len(now), np.nan)) > _TWICE
        # Once most weights have left their place, nothing that the model does is a new fault.
        weights = np.flatnonzero(context.step.plan.is_weight & np.isfinite(now))
        weights = weights[~self._dead_outputs.have_been_zero(weights)]
        members |= 2 * members[weights].sum() > len(weights)
        extreme = direction * float(now[number])
        self._reported.append(_Reported(number, direction, extreme, until, members))
        context.past.unfolded_at = context.step.number
        context.past.trending_rows.update(np.flatnonzero(members).tolist())

    def _add(self, number: int, parts: Table, plan: MergePlan) -> None:
        is_judged = have_a_size(parts, plan) & ~plan.rows.traits["is_loss"]
        is_judged &= plan.rows.traits["phase"] < _PHASES
        self._dead_outputs.add(number, is_judged, is_judged & (parts[f.SQUARES] == 0))

        sizes = log_sizes(parts)
        self._counts = np.where(is_judged, parts[f.COUNT], grown(self._counts, len(parts), 1))
        is_known = is_judged & np.isfinite(sizes)
        latest = self._snapshots[-1].sizes if self._snapshots else np.zeros(0, np.float16)
        sizes = np.where(is_known, sizes, grown(latest, len(parts), np.nan))
        self._lowest = np.fmin(grown(self._lowest, len(parts), np.nan), sizes, dtype=np.float32)
        self._highest = np.fmax(grown(self._highest, len(parts), np.nan), sizes, dtype=np.float32)
        typical = _typical(sizes + self._to_norms(plan), plan)
        self._snapshots.append(_Snapshot(number, sizes.astype(np.float16), typical))
        self._thin_out(number)

    def _to_norms(self, plan: MergePlan) -> Floats:
        """What turns a gradient's size into that of its norm. A small weight has a large rms."""
        return np.asarray(plan.rows.traits["runs_backward"] * np.log(self._counts) / 2)

    def _thin_out(self, now: int) -> None:
        """Keep the snapshots the further apart, the older they are."""
        snapshots = self._snapshots
        while len(snapshots) > 2 * _RECENT and now - snapshots[1].step >= _SLOWER * self._window:
            del snapshots[0]
        if len(snapshots) > _SNAPSHOTS:
            ages = np.array([now - kept.step for kept in snapshots[: 1 - _RECENT]], np.float64)
            ages[ages == 0] = 1  # get_step= may repeat a number.
            del snapshots[1 + int((ages[:-2] / ages[2:]).argmin())]

    def _find(self, plan: MergePlan, direction: int) -> Ints:
        """The rows that have grown (1) or shrunk (-1) enough."""
        snapshots, traits, threshold = self._snapshots, plan.rows.traits, self._threshold
        numbers = self._candidates(plan, direction, threshold)
        if not len(numbers):
            return numbers
        sizes = direction * self._sizes_of(numbers)
        now = sizes[-_RECENT:].min(axis=0)
        past = _smoothed(sizes)
        if snapshots[0].step in self._early_steps:  # A rate that is far too high acts at once.
            past[0] = np.fmin(past[0], sizes[0])
        change = now - past
        is_large = change >= threshold + math.log(_SLOWER)

        is_trend = is_large
        if direction > 0:
            earlier = snapshots[:-2]
            typical = np.array([kept.typical for kept in earlier])[:, traits["phase"][numbers]]
            lead = now + self._to_norms(plan)[numbers] - typical
            ages = snapshots[-1].step - np.array([kept.step for kept in earlier])
            is_quick = (ages <= self._window)[:, None] & ~traits["runs_backward"][numbers]
            is_trend = is_large & (lead >= threshold)
            is_trend |= is_quick & (change >= threshold) & (lead >= 0.75 * threshold)
            had_a_size = ~self._dead_outputs.have_been_zero(numbers)
            is_trend |= is_quick & is_large & had_a_size & (lead >= 0.5 * threshold)

        # One jump to a new level is a spike, except in the first steps, which have no usual level.
        jumps = np.nan_to_num(np.diff(sizes, axis=0))
        jumps[[kept.step in self._early_steps for kept in snapshots[1:]]] = 0
        largest_since = np.maximum.accumulate(jumps[::-1], axis=0)[::-1][:-1]
        is_gradual = change - largest_since >= threshold / 2
        found: Ints = numbers[(is_trend & is_gradual).any(axis=0)]
        return found

    def _candidates(self, plan: MergePlan, direction: int, threshold: float) -> Ints:
        latest, traits = self._snapshots[-1].sizes.astype(np.float32), plan.rows.traits
        if direction > 0:
            return np.flatnonzero(latest - self._lowest >= threshold)
        # Gradients may fall by any amount.
        has_shrunk = (self._highest - latest >= threshold) & ~traits["runs_backward"]
        has_shrunk &= ~(traits["is_of_expert"] | (self._counts < FEW_ELEMENTS))
        numbers = np.flatnonzero(has_shrunk).tolist()
        return np.array([n for n in numbers if not _may_shrink(plan.rows.index[n])], np.int64)

    def _approaches_target(self, plan: MergePlan, found: Ints) -> bool:
        """Whether the model's output grows because a regression's targets are large.

        It then outgrows all that comes before it. Its gradient is the error, which does not rise.
        """
        rows = plan.rows
        has_size = rows.traits["is_forward"] & np.isfinite(self._snapshots[-1].sizes)
        if not (rows.traits["is_forward"][found].all() and has_size.any()):
            return False
        output = int(rows.order[has_size[rows.order]][-1])
        gradient = rows.index.gradient_of(output)
        if gradient is None:
            return False
        outputs, errors = self._sizes_of(np.array([output, gradient])).T
        is_error_settling = errors[-_RECENT:].max() < errors[:_RECENT].max() + _GRADIENT_NOISE
        is_error_constant = np.ptp(errors) == 0  # As for a loss that is a plain sum.

        sizes = self._sizes_of(found)
        is_output_itself = sizes[-1] == outputs[-1]
        is_outgrown = sizes[-1] - sizes[0] < outputs[-1] - outputs[0] - math.log(2)
        is_leading = (is_output_itself | is_outgrown).all()
        return bool(is_error_settling and not is_error_constant and is_leading)

    def _sizes_of(self, numbers: Ints) -> Floats:
        """Some rows' sizes, as ``[snapshot, row]``."""
        sizes = np.full((len(self._snapshots), len(numbers)), np.nan)
        for line, snapshot in zip(sizes, self._snapshots, strict=True):
            existed = numbers < len(snapshot.sizes)
            line[existed] = snapshot.sizes[numbers[existed]]
        return sizes

    def _trend_of(self, number: int, direction: int, not_before: int = 0) -> _Trend:
        """A row's trend begins at its knee, from which the change is both large and quick."""
        steps = np.array([kept.step for kept in self._snapshots])
        sizes = direction * self._sizes_of(np.array([number]))[:, 0]
        is_usable = np.isfinite(sizes) & (steps >= not_before)
        steps, sizes = steps[is_usable], sizes[is_usable]
        changes = np.maximum(sizes[-1] - sizes, 0)
        start = int((changes**2 / (steps[-1] - steps + _RECENT)).argmax())
        return _Trend(number, int(steps[start]), direction * sizes[start], direction * sizes[-1])

    def _onset(self, direction: int, number: int) -> int:
        return self._trend_of(number, direction).since

    def _alert(self, context: AlertContext, found: Ints, direction: int) -> Alert:
        """Blame the first row of the pass that has taken a good part in the trend."""
        plan, traits = context.step.plan, context.step.plan.rows.traits
        position = plan.rows.position
        first = trend = self._trend_of(int(found[position[found].argmin()]), direction)
        involved = self._candidates(plan, direction, first.change / 2)
        for number in sorted(involved.tolist(), key=position.__getitem__):
            if position[number] >= position[first.number]:
                break
            earlier = self._trend_of(number, direction, first.since)
            typical = self._snapshots[0].typical[traits["phase"][number]]
            has_been_zero = self._dead_outputs.have_been_zero(number)
            is_catching_up = direction > 0 and has_been_zero and earlier.size < typical
            if earlier.change >= first.change / 2 and not is_catching_up:
                trend = earlier
                break

        kind, name = plan.kind_of(trend.number), plan.name_of(trend.number)
        verb, advice = ("growing", _GROWTH) if direction > 0 else ("shrinking", _COLLAPSE)
        headline = f"{kind} {name} has been {verb} since step {trend.since}"
        detail = f"Its rms has gone from {math.exp(trend.start):.3g} to {math.exp(trend.size):.3g}"
        if trend is not first:
            detail += (
                f", and that of {plan.kind_of(first.number)} {plan.name_of(first.number)}"
                f" from {math.exp(first.start):.3g} to {math.exp(first.size):.3g}"
            )
        message = _message(headline, detail, *advice, since=trend.since)
        self._note_reported(context, first.number, direction, trend.since, context.step.number)
        return context.alert("trend", trend.number, context.holders_of(trend.number), message)

    def _zero_alert(self, context: AlertContext, dead: Ints) -> Alert:
        plan = context.step.plan
        number = int(dead[plan.rows.position[dead].argmin()])
        kind, name = plan.kind_of(number), plan.name_of(number)
        since = self._dead_outputs.zero_since(number)
        headline = f"{kind} {name} has been all zeros since step {since}"
        detail = f"That is so for {count_of(len(dead), 'tensor')}" if len(dead) > 1 else ""
        message = _message(headline, detail, *_COLLAPSE, since=since)
        self._note_reported(context, number, -1, context.step.number, since + _ZEROS_FOLLOW)
        return context.alert("trend", number, context.holders_of(number), message)


def _message(headline: str, detail: str, cause: str, check: str, since: int) -> str:
    if since > 1:
        check += f", and keep a checkpoint from before step {since}"
    return with_advice(headline, cause, check, [detail])


def _may_shrink(spec: RowSpec) -> bool:
    """A model's result may be each token's loss, and the best value of a bias may be zero."""
    if spec.kind == kinds.WEIGHT:
        return "bias" in spec.name.rpartition(".")[2]
    return module_of(spec.name) == ROOT


def _typical(sizes: Floats, plan: MergePlan) -> Floats:
    """Each phase's ordinary size, which is at least 1.

    For values, it is the upper quartile of the rows. For gradients it is the largest norm: behind a
    projection that starts at zero, all others are rounding noise.
    """
    phases, is_known = plan.rows.traits["phase"], np.isfinite(sizes)
    typical = np.zeros(_PHASES)
    for phase in range(_PHASES):
        of_phase = sizes[is_known & (phases == phase)]
        if not len(of_phase):
            continue
        if phase <= kinds.phase(kinds.ACTIVATION):
            sample = np.sort(of_phase[:: len(of_phase) // _SAMPLE + 1])
            typical[phase] = sample[3 * (len(sample) - 1) // 4]
        else:
            typical[phase] = of_phase.max()
    return np.maximum(typical, 0)


def _smoothed(sizes: Floats) -> Floats:
    """The median of each three snapshots, so that one odd step is no starting point."""
    return np.asarray(np.median([sizes[:-2], sizes[1:-1], sizes[2:]], axis=0))
