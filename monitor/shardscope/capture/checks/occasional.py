"""Checks that would cost too much at every step."""

from __future__ import annotations

from typing import ClassVar

from shardscope.capture.context import Context, RuleEvidence
from shardscope.capture.step.state import Step

_FIRST_STEPS = 4
_PERIOD = 32


class OccasionalCheck(RuleEvidence):
    """A check of the first four measured steps, and then of two in a row in every 32.

    What it looks for is a fault of the loop, which shows at every step.
    """

    flagged_kind: ClassVar[str]
    """The kind of the rows that get the finding. Only steps that measure it count."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.is_checking = False
        self._steps = 0

    def pre_step(self, step: Step) -> None:
        self.is_checking = False
        if self.flagged_kind in step.interval.kinds:
            self.is_checking = self._steps < _FIRST_STEPS or self._steps % _PERIOD < 2
            self._steps += 1
