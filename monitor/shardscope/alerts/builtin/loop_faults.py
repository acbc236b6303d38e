"""The rules for faults of the training loop that a rank sees by itself, and flags in a row.

``capture/checks`` says how each is seen.
"""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from shardscope.alerts.context import AlertContext, and_others, with_advice
from shardscope.core import kinds
from shardscope.core.flags import Flags, has_flag
from shardscope.core.messages import on_ranks
from shardscope.core.patterns import layer_around, parent_of
from shardscope.core.report import Alert
from shardscope.core.table import Mask, grown


class _FlaggedFault:
    """A rule that names the first of the rows that have had a flag at some steps in a row.

    A layer is reported once. The other flagged rows are counted.
    """

    rule: ClassVar[str]
    flag: ClassVar[Flags]
    steps_in_a_row: ClassVar[int] = 2
    seen: ClassVar[str]
    """What has been seen, with a place for the rows' ``names``."""
    detail: ClassVar[str] = ""
    cause: ClassVar[str]
    advice: ClassVar[str]

    def __init__(self) -> None:
        self._streaks = np.zeros(0, np.int32)
        self._reported_layers: set[str] = set()
        self._is_known = np.zeros(0, bool)
        """Whether each row has been looked at since its streak was complete."""

    def check(self, context: AlertContext) -> list[Alert]:
        parts, plan = context.step.parts, context.step.plan
        is_flagged = self._flagged(context)
        if not (is_flagged.any() or self._streaks.any()):
            return []
        before = grown(self._streaks, len(parts), 0)
        self._streaks = np.where(is_flagged, before + 1, before * ~parts.has_elements())
        self._is_known = grown(self._is_known, len(parts), False)
        is_new = (self._streaks >= self.steps_in_a_row) & ~self._is_known
        if not is_new.any():
            return []

        # A flag may be missed by chance, so the rows of the step before count too.
        self._is_known |= is_new
        layers = {}
        for number in np.flatnonzero(is_flagged | (before > 0)).tolist():
            name = plan.name_of(number)
            layer = layer_around(name) or parent_of(name)
            if layer not in self._reported_layers:
                layers[number] = layer
        if not is_new[list(layers)].any():
            return []
        self._reported_layers.update(layers.values())
        return [self._alert(context, context.earliest_first(np.array(list(layers))).tolist())]

    def _flagged(self, context: AlertContext) -> Mask:
        parts = context.step.parts
        return has_flag(parts, self.flag) & ~parts.is_missed()

    def _alert(self, context: AlertContext, numbers: list[int]) -> Alert:
        first, plan = numbers[0], context.step.plan
        by_rank = context.fetch_row(first)
        ranks = () if by_rank is None else context.ranks_where(has_flag(by_rank, self.flag))
        ranks = ranks or context.holders_of(first)
        noun = "weight" if plan.kind_of(first) == kinds.WEIGHT else "module"
        seen = self.seen.format(names=plan.name_of(first) + and_others(len(numbers), noun))
        message = with_advice(f"{seen}, {on_ranks(ranks)}", self.cause, self.advice, [self.detail])
        return context.alert(self.rule, first, ranks, message)


class RecomputeDiffers(_FlaggedFault):
    rule, flag, evidence = "recompute_differs", Flags.RECOMPUTED_OTHERWISE, ("recomputation",)
    seen = "a checkpoint recomputes {names} with other values"
    detail = "They differ from the forward pass's, so the gradients are not those of the loss"
    cause = (
        "it draws new random numbers, runs in another mode or precision, or reads a state that has"
        " changed; or a device computes wrongly"
    )
    advice = "preserve_rng_state=True, any generator of your own, and what that module keeps"


class StaleAutocast(_FlaggedFault):
    rule, flag, evidence = "stale_autocast", Flags.STALE_CAST, ("stale_casts",)
    steps_in_a_row = 1
    seen = "the forward pass uses a stale copy of weight {names}"
    detail = "It has the weight as it was before the latest update"
    cause = "a torch.autocast stays open across optimizer.step(), and keeps its copy of each weight"
    advice = "that every autocast block ends before the next step, or pass cache_enabled=False"


class LeftInEval(_FlaggedFault):
    rule, flag, evidence = "left_in_eval", Flags.LEFT_IN_EVAL, ("eval_mode",)
    steps_in_a_row = 3
    seen = "{names} is now trained in eval mode"
    detail = "For three measured steps, it has had no dropout or batch statistics"
    cause = "a validation has called eval(), and nothing has called train() again"
    advice = "the end of the validation, and any early return from it"

    def _flagged(self, context: AlertContext) -> Mask:
        """A part that runs under ``no_grad()`` is frozen too, and may well be in eval mode."""
        step, is_flagged = context.step, super()._flagged(context)
        for number in np.flatnonzero(is_flagged).tolist():
            gradient = step.plan.rows.index.gradient_of(number)
            if gradient is not None and step.plan.kind_of(gradient) in step.measured_kinds:
                of_gradient = step.parts.at(gradient)
                is_flagged[number] = of_gradient.has_elements() or of_gradient.is_missed()
        return is_flagged


class LeakedGradient(_FlaggedFault):
    rule, flag, evidence = "leaked_gradient", Flags.LEAKED_INTO, ("leaked_gradients",)
    seen = "another loss leaks into the gradient of {names}"
    detail = "It also holds a backward pass that was meant for another optimizer"
    cause = "another network's loss goes through it, and its gradient is not cleared after that"
    advice = "that each optimizer's zero_grad() comes just before its own backward pass"
