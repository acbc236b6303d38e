"""Search the weights when a forward pass has had a NaN, in case it has come through one of them.

The step may not log weights, or may never reach its update, at which they are measured. The search
starts only if the NaN has reached the host by itself, so nothing waits for a device.
"""

from __future__ import annotations

import contextlib
import functools

import numpy as np

from shardscope.capture.context import Closing, RuleEvidence
from shardscope.capture.step.deferred import Deferred, StepResult, add_flags, weight_rows
from shardscope.capture.step.state import Step, Update
from shardscope.capture.weights.values import WeightValues
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope_hooks import fields as f


class NonFiniteWeights(RuleEvidence):
    name = "nonfinite_weights"

    def post_forward(self, step: Step) -> None:
        """A bad weight shows in the first pass, after which another rank may stop the job."""
        if len(step.interval.forwards) == 1:
            self._search_if_needed(step)

    def pre_optim_step(self, step: Step, update: Update) -> None:
        if kinds.WEIGHT not in step.interval.kinds:
            self._search_if_needed(step)

    def pre_close(self, closing: Closing) -> None:
        step = self.context.steps.open_step
        if step is not None and not closing.is_collected:
            with contextlib.suppress(Exception):  # The device may be what has failed.
                self._search_if_needed(step)

    def _search_if_needed(self, step: Step) -> None:
        interval, context = step.interval, self.context
        if step.updated or step.searched_weights or not interval.forwards:
            return
        rows = interval.accumulator.rows_with_nans(context.meter.recorder.peek())
        specs = context.rows.index.specs
        if any(row < len(specs) and specs[row].kind in kinds.FORWARD for row in rows):
            origin = context.extension(WeightValues).measure(interval)
            context.meter.send_to_host()
            step.searched_weights.append(origin)
            step.deferred.append(Deferred([], functools.partial(_note_findings, origin)))


def _note_findings(origin: int, result: StepResult) -> None:
    searched = result.uncounted.at(result.uncounted.origins == origin)
    for field in f.NONFINITE_NAMES:
        np.maximum.at(result.table[field], searched.rows, searched.table[field])
    add_flags(Flags.WAS_SEARCHED, weight_rows(result)).finish(result)
