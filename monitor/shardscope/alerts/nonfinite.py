"""The first tensor of a step that holds a NaN or an infinity."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, on_ranks
from shardscope.core import kinds
from shardscope.core.messages import count_of
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f
from shardscope_hooks.clock import microbatch_of

_HOPELESS = 48
"""Overflows in a row. A loss scale of 2**32 has been halved to nothing long before."""
_MAX_DROPPED_IN_A_ROW = 5


class _Cause(NamedTuple):
    number: int
    """Of the first row that is to blame."""
    blames_neginf: bool
    is_dropped: bool
    """Whether it was only in passes that the update did not come from."""
    followers: int


class NonFinite:
    """-inf in the forward pass is an attention mask until proved otherwise. It is blamed only if
    something worse follows, and its row has never held -inf in a healthy step.
    """

    def __init__(self) -> None:
        self._was_healthy = np.zeros(0, bool)
        """For each row, whether it has had values in a healthy step."""
        self._is_mask = np.zeros(0, bool)
        self._cause: _Cause | None = None
        self._is_handled = False
        self._overflows = 0
        self._dropped_in_a_row = 0

    def check(self, context: AlertContext) -> list[Alert]:
        previous, was_handled = self._cause, self._is_handled
        cause = self._cause = self._find_cause(context.step)
        if cause is None:
            self._overflows = self._dropped_in_a_row = 0
            return []

        kind = context.step.plan.rows.index[cause.number].kind
        is_overflow = context.skips_overflows and kind in kinds.GRADIENTS
        self._overflows = self._overflows + 1 if is_overflow else 0
        self._is_handled = is_overflow and self._overflows < _HOPELESS
        context.is_nonfinite = not (self._is_handled or cause.is_dropped)

        # Each dropped batch is an event of its own, until they come at every step.
        self._dropped_in_a_row = self._dropped_in_a_row + 1 if cause.is_dropped else 0
        if self._dropped_in_a_row > _MAX_DROPPED_IN_A_ROW:
            return []
        # A condition that lasts is reported when it starts. Weights stay bad once they are.
        if previous is not None and not (previous.is_dropped or cause.is_dropped):
            may_follow = is_overflow or cause.number == previous.number or kind not in kinds.FLOWING
            if may_follow and self._is_handled == was_handled:
                return []
        return [self._alert(context, cause)]

    def _find_cause(self, step: MergedStep) -> _Cause | None:
        parts, rows = step.parts, step.plan.rows
        self._was_healthy = grown(self._was_healthy, len(parts), False)
        self._is_mask = grown(self._is_mask, len(parts), False)

        is_tensor = ~step.plan.is_scalar
        has_worse = is_tensor & (_first_times(parts, with_neginf=False) < np.inf)
        has_neginf = is_tensor & (parts[f.FIRST_NEGINF] > -np.inf)
        cannot_be_mask = np.zeros(len(parts), bool)
        for number in np.flatnonzero(has_neginf).tolist():
            cannot_be_mask[number] = rows.index[number].kind not in (*kinds.FORWARD, kinds.WEIGHT)
        if not (has_worse | cannot_be_mask).any():
            self._was_healthy |= parts.has_elements()
            self._is_mask |= has_neginf
            return None

        blames_neginf = has_neginf & self._was_healthy & ~self._is_mask
        blames_neginf |= cannot_be_mask & ~has_worse
        times = _first_times(parts, blames_neginf)

        def time_in_step(number: int) -> tuple[int, float, int]:
            # Forward and backward passes alternate, so among them the time decides.
            kind = rows.index[number].kind
            phase = kinds.phase(kinds.ACTIVATION if kind in kinds.FLOWING else kind)
            return phase, times[number], rows.position[number]

        suspects = np.flatnonzero(has_worse | blames_neginf).tolist()
        # What reached the update matters more than what an earlier, dropped pass held.
        is_counted = (parts[f.NANS] + parts[f.POSINFS] + blames_neginf * parts[f.NEGINFS]) > 0
        counted = [n for n in suspects if is_counted[n] or rows.index[n].kind not in kinds.FLOWING]
        first = min(counted or suspects, key=time_in_step)
        followers = len(counted or suspects) - 1
        return _Cause(first, bool(blames_neginf[first]), not counted, followers)

    def _alert(self, context: AlertContext, cause: _Cause) -> Alert:
        plan = context.step.plan
        kind, name = plan.rows.index[cause.number].kind, plan.name_of(cause.number)
        by_rank = context.fetch_row(cause.number)
        rows = context.step.parts.at([cause.number]) if by_rank is None else by_rank
        times = _first_times(rows, cause.blames_neginf)
        is_holder = times < np.inf
        microbatch = None
        if kind in kinds.FLOWING:
            microbatch = microbatch_of(times.min())
            is_holder[is_holder] = [microbatch_of(time) == microbatch for time in times[is_holder]]
        ranks = () if by_rank is None else context.ranks_where(is_holder)

        held = [
            word
            for field, word in f.NONFINITE_NAMES.items()
            if (rows[field][is_holder] > -np.inf).any()
        ]
        message = f"{kind} {name} is the first to hold {' and '.join(held)}, {on_ranks(ranks)}"
        if microbatch is not None:
            message += f", in microbatch {microbatch}"
        if cause.is_dropped:
            message += ", which the update did not come from"
        if cause.followers:
            message += f"; {count_of(cause.followers, 'later tensor')} followed"
        if self._overflows >= _HOPELESS:
            message = f"a lower loss scale has not helped in {self._overflows} steps: {message}"
        elif self._is_handled:
            message = (
                f"gradient overflow, which the loss scaler handles by skipping the step: {message}"
            )
        step = context.step.number
        return Alert(step, "nonfinite", kind, name, ranks, message, microbatch, self._is_handled)


def _first_times(table: Table, with_neginf: Mask | bool) -> Floats:
    """When each row first held a NaN, +inf or, where asked, -inf. Infinite if it never did."""
    neginf = np.where(with_neginf, table[f.FIRST_NEGINF], -np.inf)
    return -np.maximum(np.maximum(table[f.FIRST_NAN], table[f.FIRST_POSINF]), neginf)
