"""The rule ``nonfinite``: the first tensor of a step that holds a NaN or an infinity."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, with_advice
from shardscope.core import kinds
from shardscope.core.flags import Flags, has_flag
from shardscope.core.messages import count_of, in_lines
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope.merge.merger import MergedStep, MergePlan
from shardscope.postmortem.verdict import update_before
from shardscope_hooks import fields as f
from shardscope_hooks.clock import microbatch_of

_HOPELESS = 48
"""The overflows in a row that are an alarm. A loss scale of 2**32 is gone long before."""
_MAX_DROPPED_IN_A_ROW = 5

_ADVICE_FORWARD = (
    "an overflow, a division by zero or a fully masked row, in that module or in the code just"
    " before it; or a bad batch",
    "that batch, and the sizes of the module's input and weights in the steps before",
)
_ADVICE_BACKWARD = (
    "an overflow, or a derivative that is undefined there, as that of sqrt() at 0 is",
    "what is computed from that tensor in the forward pass, and the loss",
)
_ADVICE_WEIGHT = (
    "the update before it, or a checkpoint that was bad when it was loaded",
    "the optimizer's eps and its state, and the last checkpoint before you resume from it",
)


class _Suspects(NamedTuple):
    """The rows of one step that hold something non-finite."""

    numbers: list[int]
    """The rows' numbers, the earliest first."""
    blames_neginf: Mask
    is_dropped: bool
    """Whether the values were only in passes that the update did not come from."""


class NonFinite:
    """The rule. It takes -inf in the forward pass for an attention mask until proved otherwise.

    Such a row is blamed only if something worse follows, and it has never held -inf in a healthy
    step.
    """

    evidence = ("nonfinite_weights",)
    runs_on_stored_steps = True
    reads_left_out_rows = True
    """A NaN in one term or copy of a tensor is a NaN in that tensor, whatever its other values."""

    def __init__(self) -> None:
        self._was_healthy = np.zeros(0, bool)
        """Whether each row has had values in a healthy step."""
        self._is_mask = np.zeros(0, bool)
        self._was_finite = np.zeros(0, bool)
        """Whether each row was finite when it was last measured."""
        self._cause: int | None = None
        """The row that is to blame for the latest step, unless that was healthy or dropped it."""
        self._was_spreading = False
        """Whether the latest step had new non-finite rows, which nothing dealt with."""
        self._had_bad_gradients = False
        """Whether most of the latest step's weight gradients were non-finite."""
        self._overflows = 0
        self._dropped_in_a_row = 0

    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        self._make_room(len(parts))
        if not (parts[f.NANS] + parts[f.POSINFS]).any():
            self._was_healthy |= parts.has_elements()
            self._is_mask |= parts[f.NEGINFS] > 0

    def check(self, context: AlertContext) -> list[Alert]:
        step = context.step
        self._make_room(len(step.parts))
        suspects = self._find_suspects(step)
        was_finite = self._was_finite.copy()
        self._was_finite |= step.parts.has_elements() | has_flag(step.parts, Flags.WAS_SEARCHED)
        if suspects is None:
            self._cause = None
            self._overflows = self._dropped_in_a_row = 0
            return []

        # A condition that lasts is reported when it starts, and hides nothing that starts later.
        lasting = None if suspects.is_dropped else self._cause
        new = suspects.numbers
        if lasting is not None:
            new = [number for number in new if was_finite[number]]
        is_news = bool(new) and (lasting is None or not self._follows(step, suspects, new[0]))
        cause = lasting if lasting in suspects.numbers else suspects.numbers[0]
        if is_news or cause is None:
            cause = new[0]

        kind = step.plan.kind_of(cause)
        is_overflow = context.skips_overflows and kind in kinds.GRADIENTS
        self._overflows = self._overflows + 1 if is_overflow else 0
        is_handled = is_overflow and self._overflows < _HOPELESS
        if self._overflows > 1 and lasting is not None:
            is_news = self._overflows == _HOPELESS

        bad_gradients = _share_of_nonfinite(step, "is_weight_grad")
        is_harmful = bool(new) or bad_gradients > 0
        context.is_nonfinite = is_harmful and not (is_handled or suspects.is_dropped)
        self._was_spreading = bool(new) and context.is_nonfinite
        self._had_bad_gradients = bad_gradients > 0.5 and context.is_nonfinite
        self._cause = None if suspects.is_dropped else cause
        if not suspects.is_dropped:
            self._was_finite[suspects.numbers] = False

        # Each dropped batch is an event of its own, until they come at every step.
        self._dropped_in_a_row = self._dropped_in_a_row + 1 if suspects.is_dropped else 0
        if not is_news or self._dropped_in_a_row > _MAX_DROPPED_IN_A_ROW:
            return []
        return [self._alert(context, cause, suspects._replace(numbers=new or [cause]), is_handled)]

    def _make_room(self, rows: int) -> None:
        self._was_healthy = grown(self._was_healthy, rows, False)
        self._is_mask = grown(self._is_mask, rows, False)
        self._was_finite = grown(self._was_finite, rows, False)

    def _follows(self, step: MergedStep, suspects: _Suspects, first_new: int) -> bool:
        """Whether the rows that are new at this step are consequences of the previous step's."""
        bad_weights = _share_of_nonfinite(step, "is_weight")
        may_have_spread = bad_weights > 0 or kinds.WEIGHT not in step.measured_kinds
        if bad_weights > 0.5 or (may_have_spread and self._was_spreading):
            return True
        return self._had_bad_gradients and first_new != suspects.numbers[0]

    def _find_suspects(self, step: MergedStep) -> _Suspects | None:
        parts, rows = step.parts, step.plan.rows
        is_tensor = ~(step.plan.is_scalar | rows.traits["is_derived"])
        is_tensor |= rows.traits["is_attention_logit"]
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
            phase = kinds.phase(kinds.ACTIVATION if kind in kinds.OF_TOKENS else kind)
            return phase, times[number], rows.position[number]

        suspects = np.flatnonzero(has_worse | blames_neginf).tolist()
        # What reached the update matters more than what an earlier, dropped pass held.
        is_counted = (parts[f.NANS] + parts[f.POSINFS] + blames_neginf * parts[f.NEGINFS]) > 0
        counted = [
            n for n in suspects if is_counted[n] or rows.index[n].kind not in kinds.OF_TOKENS
        ]
        return _Suspects(sorted(counted or suspects, key=time_in_step), blames_neginf, not counted)

    def _alert(
        self, context: AlertContext, cause: int, suspects: _Suspects, is_handled: bool
    ) -> Alert:
        step, plan = context.step.number, context.step.plan
        kind, name = plan.kind_of(cause), plan.name_of(cause)
        by_rank = context.fetch_row(cause)
        rows = context.step.parts.at([cause]) if by_rank is None else by_rank
        times = _first_times(rows, bool(suspects.blames_neginf[cause]))
        is_holder = times < np.inf
        microbatch = None
        if kind in kinds.OF_TOKENS:
            microbatch = microbatch_of(times.min())
            is_holder[is_holder] = [microbatch_of(time) == microbatch for time in times[is_holder]]
        ranks = () if by_rank is None else context.ranks_where(is_holder)
        held = " and ".join(
            word
            for field, word in f.NONFINITE_NAMES.items()
            if (rows[field][is_holder] > -np.inf).any()
        )

        previous = context.past.previous_number
        has_gap = previous is not None and step - previous > 1
        if has_gap and kind == kinds.WEIGHT:
            return _between_steps(context, suspects, held, ranks)
        headline = f"{kind} {name} is the first to hold {held}{context.on_ranks(ranks)}"
        if microbatch is not None:
            headline += f", in microbatch {microbatch}"
        details = []
        if suspects.is_dropped:
            details.append("That is a batch which the update did not come from")
        if kind == kinds.WEIGHT:
            details.append(f"The weight has it from {update_before(step)}")
        elif kind in kinds.FORWARD and not (microbatch or _has_searched_weights(context.step)):
            when = update_before(step)
            if has_gap:
                when = f"between the measured steps {previous} and {step}"
            details.append(f"This step has not measured the weights, which may have it from {when}")
        position = None
        first_may_be_mask = self._is_mask[cause] and "-inf" in held
        if not first_may_be_mask:
            position, where = context.locate(cause, ranks, microbatch, is_nonfinite=True)
            details.append(where)
        if len(suspects.numbers) > 1:
            later = count_of(len(suspects.numbers) - 1, "later tensor")
            details.append(f"It has spread to {later}")
        if is_handled:
            start = "gradient overflow, which the loss scaler handles by skipping the step"
            message = in_lines(start, f"Here, {headline}", *details)
        else:
            if self._overflows >= _HOPELESS:
                details.insert(0, f"A lower loss scale has not helped in {self._overflows} steps")
            message = with_advice(headline, *_advice(kind), details)
        alert = Alert(step, "nonfinite", kind, name, ranks, message, microbatch, is_handled)
        return alert.at(position)


def _between_steps(
    context: AlertContext, suspects: _Suspects, held: str, ranks: tuple[int, ...]
) -> Alert:
    """The weights show only that an unmeasured step has spoilt them, so none of many is blamed."""
    step, plan = context.step.number, context.step.plan
    weights = [number for number in suspects.numbers if plan.is_weight[number]]
    name = plan.name_of(weights[0]) if len(weights) == 1 else ""
    already = f"weight {name} already holds" if name else f"{len(weights):,} weights already hold"
    message = with_advice(
        f"{held} arose between the measured steps {context.past.previous_number} and {step}",
        "a step in between had a non-finite gradient, and its update was not skipped",
        "those steps, by running them again from a checkpoint with every=1",
        [f"Where it began is not known: {already} it{context.on_ranks(ranks)}"],
    )
    return Alert(step, "nonfinite", kinds.WEIGHT, name, ranks, message)


def _advice(kind: str) -> tuple[str, str]:
    if kind in (*kinds.FORWARD, kinds.ATTENTION_LOGIT):
        return _ADVICE_FORWARD
    return _ADVICE_BACKWARD if kind in kinds.GRADIENTS else _ADVICE_WEIGHT


def _share_of_nonfinite(step: MergedStep, trait: str) -> float:
    """The share of a trait's rows that hold NaN or +inf. A weight with -inf may be a mask."""
    is_seen = step.parts.has_elements() | has_flag(step.parts, Flags.WAS_SEARCHED)
    rows = step.parts.at(step.plan.rows.traits[trait] & is_seen)
    return float((_first_times(rows, with_neginf=False) < np.inf).mean()) if len(rows) else 0.0


def _has_searched_weights(step: MergedStep) -> bool:
    is_logged = kinds.WEIGHT in step.measured_kinds
    return is_logged or bool(has_flag(step.parts, Flags.WAS_SEARCHED).any())


def _first_times(table: Table, with_neginf: Mask | bool) -> Floats:
    """The time at which each row first held a NaN, +inf or, where asked, -inf. Never is inf."""
    neginf = np.where(with_neginf, table[f.FIRST_NEGINF], -np.inf)
    return -np.maximum(np.maximum(table[f.FIRST_NAN], table[f.FIRST_POSINF]), neginf)
