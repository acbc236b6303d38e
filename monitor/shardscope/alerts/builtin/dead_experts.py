"""The rule ``dead_experts``: experts that no longer get tokens, and routers that have collapsed.

A healthy router is lopsided early in training. Some experts fade to no tokens for dozens of steps,
until balancing brings them back. So those take longer to be reported than ones that stop at once.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, require_patience, with_advice, worst_layers
from shardscope.core import kinds
from shardscope.core.messages import name_numbers
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Ints, Mask
from shardscope_hooks import fields as f

_FEWEST_MEASURED = 3
_FAIR_TOKENS = 32
"""The tokens that even routing would have given an expert, before having none means anything."""
_BUSY_SHARE, _BUSY_STEPS = 0.5, 3
"""An expert has faded unless it had so much of an even share at its last few steps with tokens."""
_FADING = 3
"""An expert that has faded gets so many times the patience."""
_COLLAPSED_SHARE = 0.02
"""A router has collapsed if half of its experts together get less than this share of tokens."""
_RECOVERY = 10
"""A layer that has been sound for so many times the patience is reported anew."""
_LIKELY_CAUSE = "load balancing is off or too weak, or the router's learning rate is too high"
_WHAT_TO_CHECK = "the balancing loss's coefficient, or the rate at which the router's bias moves"


class _Trouble(NamedTuple):
    idle_share: float
    seen: str
    detail: str


class _Streaks:
    """How long each of some conditions has held without a break."""

    def __init__(self, count: int) -> None:
        self.since: Ints = np.zeros(count, np.int64)
        self._measured: Ints = np.zeros(count, np.int64)
        self._fair_tokens: Floats = np.zeros(count)

    def add(self, step: int, holds: Mask, fair_tokens: float) -> None:
        self.since[self._measured == 0] = step
        self._measured = np.where(holds, self._measured + 1, 0)
        self._fair_tokens = np.where(holds, self._fair_tokens + fair_tokens, 0)

    def are_long(self, step: int, patience: int) -> Mask:
        has_lasted = step - self.since + 1 >= patience
        is_measured = self._measured >= min(_FEWEST_MEASURED, patience)
        return has_lasted & is_measured & (self._fair_tokens >= _FAIR_TOKENS)


class _Layer:
    """The history of one router's loads, and what has been reported of it."""

    def __init__(self, experts: int, patience: int) -> None:
        self.experts = experts
        self._patience = patience
        self._had_tokens = np.zeros(experts, bool)
        self._busy_steps: Ints = np.zeros(experts, np.int64)
        """How many busy steps in a row each expert had when it last had tokens."""
        self._previous_step = 0
        self._idle = _Streaks(experts)
        self._collapsed = _Streaks(1)
        self._loads_since_collapse: Floats = np.zeros(experts)
        self._reported_dead = 0
        self._quiet_until = 0
        self._is_collapse_reported = False
        self._last_unsound = 0
        """The latest step at which the layer had dead experts, or had collapsed."""

    def add(self, step: int, loads: Floats) -> _Trouble | None:
        """Return what has newly gone wrong: the share of experts that it concerns, and words."""
        self._follow_experts(step, loads)
        self._follow_collapse(step, loads)
        has_faded = self._had_tokens & (self._busy_steps < _BUSY_STEPS)
        is_idle = self._idle.are_long(step, self._patience)
        is_given_up = (is_idle & ~has_faded) | self._idle.are_long(step, _FADING * self._patience)
        # One such expert makes the case. The others that are idle are then named with it.
        has_dead = (is_given_up & self._had_tokens).any()
        dead = np.flatnonzero(is_idle & self._had_tokens & has_dead)
        is_plain = is_given_up.mean() >= 1 / 2 or is_idle.mean() >= 3 / 4
        patience = self._patience if is_plain else _FADING * self._patience
        has_collapsed = self._collapsed.are_long(step, patience)[0]

        if has_dead or has_collapsed:
            self._last_unsound = step
        elif step - self._last_unsound >= _RECOVERY * self._patience:
            self._reported_dead, self._is_collapse_reported = 0, False
        if self._is_collapse_reported:
            return None
        if has_collapsed:
            self._is_collapse_reported = True
            return self._describe_collapse()
        # Experts die one by one, which is one fault.
        if len(dead) > 2 * self._reported_dead and step >= self._quiet_until:
            self._reported_dead = len(dead)
            self._quiet_until = step + _FADING * self._patience
            return self._describe_dead(dead)
        return None

    def _follow_experts(self, step: int, loads: Floats) -> None:
        if step - self._previous_step > 1:  # Any may have faded in the steps between.
            self._busy_steps[:] = 0
        self._previous_step = step
        is_busy = loads >= _BUSY_SHARE * loads.mean()
        self._busy_steps[~is_busy & (loads > 0)] = 0
        self._busy_steps += is_busy
        self._had_tokens |= loads > 0
        self._idle.add(step, loads == 0, loads.mean())

    def _follow_collapse(self, step: int, loads: Floats) -> None:
        """A collapse keeps to the same experts: few tokens go to few experts at any one step."""
        added = self._loads_since_collapse + loads
        holds = _is_lopsided(loads) and _is_lopsided(added)
        self._loads_since_collapse = added if holds else np.zeros(self.experts)
        self._collapsed.add(step, np.array([holds]), loads.mean())

    def _describe_dead(self, dead: Ints) -> _Trouble:
        is_one = len(dead) == 1
        return _Trouble(
            len(dead) / self.experts,
            f"{len(dead)} of {self.experts} experts no longer {'gets' if is_one else 'get'} tokens",
            f"Here, {name_numbers('expert', dead.tolist())} of {self.experts} had tokens, and"
            f" {'has' if is_one else 'have'} had none since step {self._idle.since[dead].max()}",
        )

    def _describe_collapse(self) -> _Trouble:
        shares = self._loads_since_collapse / self._loads_since_collapse.sum()
        least_first = np.argsort(shares, kind="stable")
        idle = least_first[np.cumsum(shares[least_first]) < _COLLAPSED_SHARE]
        busy = np.setdiff1d(least_first, idle)
        return _Trouble(
            len(idle) / self.experts,
            "the router has collapsed",
            f"Since step {self._collapsed.since[0]},"
            f" {shares[busy].sum():.1%} of the tokens have gone to"
            f" {name_numbers('expert', busy.tolist())} of {self.experts}, and next to none to"
            f" {name_numbers('expert', idle.tolist())}",
        )


def _is_lopsided(loads: Floats) -> bool:
    less_used_half = np.sort(loads)[: (len(loads) + 1) // 2]
    return bool(less_used_half.sum() < _COLLAPSED_SHARE * loads.sum())


def _may_route_nans(context: AlertContext) -> bool:
    """Scores that are NaN all choose the same experts."""
    step = context.step
    if kinds.WEIGHT_GRAD in step.measured_kinds:  # They show whether a lasting NaN does harm.
        return context.is_nonfinite
    traits = step.plan.rows.traits
    is_forward = traits["is_forward"] | traits["is_attention_logit"]
    return context.is_nonfinite or bool(step.parts[f.NANS][is_forward].any())


class DeadExperts:
    runs_on_stored_steps = True

    def __init__(self, patience: int = 15) -> None:
        self._patience = require_patience(patience)
        self._layers: dict[str, _Layer] = {}

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        rows, by_member = step.plan.logged.rows, step.contents.values.by_member
        by_row = {row: by_member[row] for row in by_member if rows[row].kind == kinds.EXPERT_LOAD}
        if not by_row or _may_route_nans(context):
            return []
        findings = []
        for row, loads in sorted(by_row.items()):
            name = rows[row].name
            layer = self._layers.get(name)
            if layer is None or layer.experts != len(loads):
                layer = self._layers[name] = _Layer(len(loads), self._patience)
            trouble = layer.add(step.number, loads) if loads.any() else None
            if trouble is not None:
                findings.append((name, trouble))

        findings.sort(key=lambda finding: -finding[1].idle_share)
        alerts = []
        for (name, trouble), others in worst_layers(findings):
            headline = f"in {name}{others}, {trouble.seen}"
            message = with_advice(headline, _LIKELY_CAUSE, _WHAT_TO_CHECK, [trouble.detail])
            alerts.append(Alert(step.number, "dead_experts", kinds.EXPERT_LOAD, name, (), message))
        return alerts
