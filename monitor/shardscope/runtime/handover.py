"""Pass each measured step on to the gatherer, and an unfinished one to the postmortem."""

from __future__ import annotations

import contextlib

from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.state import Step
from shardscope.core.call_order import CallOrder
from shardscope.exchange.gatherer import Gatherer
from shardscope.finalize.sealed import SealedStep
from shardscope.postmortem import sigterm
from shardscope.postmortem.last_steps import LastSteps, read_last_steps
from shardscope.postmortem.recorder import Postmortem


class Handover(Extension):
    """The session's last extension. None of its methods blocks."""

    def __init__(self, context: Context, gatherer: Gatherer, postmortem: Postmortem) -> None:
        super().__init__(context)
        self._gatherer = gatherer
        self._postmortem = postmortem
        self._latest: SealedStep | None = None
        self._call_order = CallOrder()
        """Only the gatherer's thread uses this, as it reads each sealed step."""

    def pre_seal(self, step: Step) -> None:
        sealed = self._latest = SealedStep(step, self.context, self._call_order)
        number = sealed.stamp.number(self._gatherer.latest_feedback().calibration)
        is_due = step.plan.logged.is_due(number)
        self._gatherer.offer(sealed, sealed.stamp.progress.step, sealed.nbytes, is_due)

    def post_step(self, step: Step) -> None:
        assert step.stamp is not None
        self._gatherer.settings.steps_taken = step.stamp.progress.step
        if not self.context.steps.is_closed:
            sigterm.check()

    def pre_close(self, closing: Closing) -> None:
        with contextlib.suppress(Exception):  # The device may be what has failed.
            self.context.meter.send_to_host()
        self._postmortem.on_close(closing.ending, self.last_steps())

    def close(self, closing: Closing) -> None:
        self._latest = None
        self._gatherer.close()
        self._postmortem.after_close()

    def last_steps(self) -> LastSteps:
        """Read the open step and the steps that may not have been gathered. Any thread may ask."""
        # The latest step is searched even if it has been gathered, or has found no room.
        steps = dict.fromkeys([*self._gatherer.ungathered(), self._latest])
        sealed = [step for step in steps if isinstance(step, SealedStep)]
        return read_last_steps(self.context, sealed, self._gatherer.latest_feedback())
