"""The rule ``attention_logit``: a layer whose largest logit is too large, or keeps growing."""

from __future__ import annotations

import collections
import math
import operator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, with_advice, worst_layers
from shardscope.core import kinds
from shardscope.core.report import Alert
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Table
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

_GROWN_SHARE = 0.3
"""A share of the threshold. Healthy logits grow a hundredfold from a small start, but less far."""
_STEPS_IN_A_ROW = 3
_FEWEST_POINTS = 8
"""The measured steps that are kept, however far apart they are."""
_MOST_POINTS = 64
_LIKELY_CAUSE = "nothing bounds the queries and keys, and the learning rate is too high for that"
_WHAT_TO_CHECK = "that the layer has QK norm, clipping or soft-capping, or lower the learning rate"


class _Point(NamedTuple):
    step: int
    largest: float


@dataclass
class _Layer:
    earlier: collections.deque[_Point] = field(default_factory=collections.deque)
    """Points that are spread over the window."""
    latest: collections.deque[_Point] = field(
        default_factory=lambda: collections.deque(maxlen=_STEPS_IN_A_ROW)
    )
    has_passed_threshold: bool = False
    has_grown: bool = False
    """Whether each of the two has been reported, and the logits have not come down since."""


class _Finding(NamedTuple):
    number: int
    largest: float
    seen: str
    history: str


class AttentionLogit:
    """The rule. Growth is ``factor``-fold within ``window`` steps, to 30% of ``threshold``."""

    runs_on_stored_steps = True

    def __init__(self, threshold: float = 100.0, factor: float = 4.0, window: int = 100) -> None:
        if not (threshold > 0 and factor > 1 and operator.index(window) >= 1):
            raise ValueError("threshold must be above 0, factor above 1, and window 1 or more")
        self._threshold = threshold
        self._factor = factor
        self._window = window
        self._layers: dict[int, _Layer] = collections.defaultdict(_Layer)

    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        self._judge(number, parts, plan)

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        if kinds.ATTENTION_LOGIT not in step.measured_kinds:
            return []
        findings = self._judge(step.number, step.parts, step.plan)
        findings.sort(key=lambda finding: -finding.largest)
        alerts = []
        for finding, others in worst_layers(findings):
            name = step.plan.name_of(finding.number)
            headline = f"the largest attention logit of {name}{others} {finding.seen}"
            details = [finding.history]
            heads = step.contents.values.by_member.get(step.plan.logged.row_of[finding.number])
            if heads is not None:
                details.append(f"It is in head {np.nanargmax(heads)} of {len(heads)}")
            message = with_advice(headline, _LIKELY_CAUSE, _WHAT_TO_CHECK, details)
            ranks = _ranks_with_largest(context, finding.number)
            alerts.append(context.alert("attention_logit", finding.number, ranks, message))
        return alerts

    def _judge(self, step: int, parts: Table, plan: MergePlan) -> list[_Finding]:
        is_known = ~parts.is_missed() & (plan.logged.row_of >= 0)
        numbers = np.flatnonzero(plan.rows.traits["is_attention_logit"] & is_known)
        values, present = STATISTICS["max"](parts.at(numbers))
        findings = []
        for number, largest in zip(
            numbers[present].tolist(), values[present].tolist(), strict=True
        ):
            if math.isfinite(largest):  # Others are for the rule `nonfinite`.
                words = self._add(self._layers[number], _Point(step, largest))
                if words is not None:
                    findings.append(_Finding(number, largest, *words))
        return findings

    def _add(self, layer: _Layer, point: _Point) -> tuple[str, str] | None:
        """Add a step's point. Return words for what has newly gone wrong, and for its history."""
        is_first = not layer.latest
        self._keep(layer, point)
        highest = max(recent.largest for recent in layer.latest)
        layer.has_passed_threshold &= highest > self._threshold / 2
        layer.has_grown &= highest > _GROWN_SHARE * self._threshold / 2

        if point.largest > self._threshold and not layer.has_passed_threshold:
            layer.has_passed_threshold = layer.has_grown = True
            seen = f"is {point.largest:.4g}, above the threshold of {self._threshold:g}"
            if is_first:
                return seen, "That is from the first measured step on, as in some pretrained models"
            start = layer.earlier[0]
            return seen, f"It was {start.largest:.3g} at step {start.step}"
        start = min(layer.earlier, key=lambda earlier: earlier.largest)
        if not layer.has_grown and self._keeps_growing(layer, start):
            layer.has_grown = True
            history = f"It was {start.largest:.3g} at step {start.step}"
            return f"keeps growing, and is now {point.largest:.3g}", history
        return None

    def _keep(self, layer: _Layer, point: _Point) -> None:
        layer.latest.append(point)
        earlier = layer.earlier
        if not earlier or (point.step - earlier[-1].step) * _MOST_POINTS >= self._window:
            earlier.append(point)
        while len(earlier) > _FEWEST_POINTS and earlier[0].step < point.step - self._window:
            earlier.popleft()

    def _keeps_growing(self, layer: _Layer, start: _Point) -> bool:
        """One batch with a large logit is no growth, so the latest few all have to show it."""
        level = max(_GROWN_SHARE * self._threshold, self._factor * start.largest)
        is_above = all(recent.largest >= level for recent in layer.latest)
        return is_above and start.step < layer.latest[0].step


def _ranks_with_largest(context: AlertContext, number: int) -> tuple[int, ...]:
    by_rank = context.fetch_row(number)
    if by_rank is None:
        return ()
    return context.ranks_where(by_rank[f.MAX] == by_rank[f.MAX].max())
