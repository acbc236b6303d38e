"""Open each step, follow its optimizers' updates, and end it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.meter import Meter
from shardscope.capture.step.counter import StepCounter
from shardscope.capture.step.ledger import GradientLedger
from shardscope.capture.step.moments import Listeners, Moments
from shardscope.capture.step.state import Interval, Step, Update
from shardscope.capture.step.turns import Turns
from shardscope.core.messages import Messages
from shardscope.core.steps import Feedback

MAX_INTERVAL_BYTES = 256 << 20
"""A step whose passes take more than this on the host is dropped."""


class StepTracker:
    """Holds the open step. A step is opened by the first thing that happens in it, and takes its
    settings then. It ends when all optimizers have stepped, or the loop begins its next turn.
    """

    def __init__(
        self,
        optimizers: Sequence[OptimizerAdapter],
        stages: Sequence[int],
        counter: StepCounter,
        ledger: GradientLedger,
        meter: Meter,
        get_feedback: Callable[[], Feedback],
        messages: Messages,
    ) -> None:
        self._optimizers = optimizers
        self._turns = Turns(optimizers)
        self._stages = stages
        self._ledger = ledger
        self._meter = meter
        self._get_feedback = get_feedback
        self._messages = messages
        self._is_kept_open = False
        self.counter = counter
        self.listeners = Listeners(messages)
        self.new_origin = itertools.count().__next__
        self.feedback = Feedback()
        """What the later stages had to say, as of the latest boundary between steps."""
        self.open_step: Step | None = None
        self.due_steps = 0
        """How many steps have ended that were to be logged. The writer tells gaps by it."""
        self.is_closed = False
        self.is_idle = False
        """Whether the open interval is known to record nothing. Hooks then look no further."""

    def next_number(self) -> int:
        """The number of the next step to end."""
        return self.counter.next_number(self.feedback.calibration)

    # Opening.

    def step(self) -> Step:
        """The open step, which is opened now if there is none."""
        if self.open_step is None:
            return self._open(self._new_interval(may_join=None))
        return self.open_step

    def interval(self) -> Interval:
        """The interval that passes belong to now, which is opened if there is none."""
        step = self.open_step or self.step()
        if step.intervals[-1].is_closed:
            with self.guard(step):
                self._meter.collect_all(step.interval)
            step.intervals.append(self._new_interval(may_join=step))
            self.listeners.announce(Moments.pre_interval, step, step.interval)
        return step.intervals[-1]

    def begin_pass(self) -> Interval:
        """The interval of a pass that begins now. That also ends an update which has raised."""
        self._interrupt_updates()
        interval = self.interval()
        if interval.is_recorded:
            self._meter.collect_filled(interval)
            interval.compact(self._ledger.passes_with_one_fate)
            if interval.nbytes > MAX_INTERVAL_BYTES:
                number = self.next_number()
                self._messages.warn(
                    f"step {number} is not logged: it has run {len(interval.forwards):,} passes"
                    " with no update, and they take too much memory to keep apart; run passes that"
                    " are not trained on in eval mode and under no_grad",
                    key="too many passes",
                )
                self.drop_measurements()
        return interval

    def end_pass(self) -> None:
        """Send a pass's measurements to the host: the device may block for good in the next."""
        if not self.is_idle:
            self._meter.send_to_host()

    def expected_kinds(self) -> frozenset[str]:
        """The kinds that the next passes will be measured for, unless the trainer's count jumps."""
        kinds = self.counter.plan(self.feedback.calibration, may_ask=False).kinds
        if self.open_step is not None and self.open_step.is_measured:
            kinds |= self.open_step.plan.kinds
        return kinds

    def _read_feedback(self) -> None:
        self.feedback = self._get_feedback()
        self._meter.float64_rows.update(self.feedback.float64_rows)

    def _open(self, interval: Interval) -> Step:
        step = self.open_step = Step.beginning_with(interval)
        self.listeners.announce(Moments.pre_step, step)
        self.listeners.announce(Moments.pre_interval, step, interval)
        return step

    def _new_interval(self, may_join: Step | None) -> Interval:
        for optimizer in self._optimizers:
            optimizer.stay_attached()
        self._read_feedback()
        plan = self.counter.plan(self.feedback.calibration)
        kinds = plan.kinds
        if may_join is not None and may_join.is_measured:
            kinds |= may_join.plan.kinds
        if self.is_closed:
            kinds = frozenset()
        self.is_idle = not kinds
        self._ledger.is_measured = bool(kinds)
        return Interval(self.new_origin(), plan, kinds, self._meter.fields, self._stages)

    # Updates.

    def update_begins(self, optimizer: OptimizerAdapter) -> None:
        if self._turns.begins_turn(optimizer, self.step().updated):
            self._end(self.step())
        step = self.step()
        update = step.updating[optimizer] = Update(optimizer)  # It replaces one that has raised.
        self.listeners.announce(Moments.pre_optim_step, step, update)

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        step = self.open_step
        if step is None or optimizer not in step.updating:
            return
        update = step.updating[optimizer]
        with self.guard(step):
            is_manual = optimizer.optimizer is None  # monitor.step() may come after zero_grad().
            contributions = self._ledger.at_update(optimizer, may_be_empty=not is_manual)
            update.contributions.append(contributions)
        self.listeners.announce(Moments.post_gradients, step, update)

    def update_ends(self, optimizer: OptimizerAdapter) -> None:
        step = self.open_step
        if step is None or optimizer not in step.updating:
            return
        self.listeners.announce(Moments.post_optim_step, step, step.updating[optimizer])
        clearings = self._ledger.take_clearings()
        if not step.updated:
            passes = step.intervals[0].backward_count
            is_unseen = not (passes and self._ledger.can_see_clearing)
            step.stamp = self.counter.advance(step.plan, passes, clearings, is_unseen)
        step.commit(optimizer)
        self._ledger.note_update(optimizer)
        self.is_idle = self.is_closed
        if not self._is_kept_open:
            self._end_if_complete()
        self._messages.raise_fault()

    def _interrupt_updates(self) -> None:
        if self.open_step is not None:
            for optimizer in list(self.open_step.updating):
                optimizer.interrupt()

    # Ending.

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Put off the end of a step until the end of this block."""
        self._is_kept_open = True
        try:
            yield
        finally:
            self._is_kept_open = False
            self._end_if_complete()

    @contextlib.contextmanager
    def guard(self, step: Step) -> Iterator[None]:
        """Drop the step if the block raises: one that is measured in part is not logged."""
        try:
            yield
        except Exception as error:
            step.is_measured = False
            self._messages.fault("a step could not be measured", error)

    def drop_measurements(self) -> None:
        """Free what the open step has measured. It still ends, and is counted, as usual."""
        step = self.step()
        step.is_measured = False
        self.is_idle = True
        self._meter.collect_all(step.interval)
        for interval in step.intervals:
            interval.discard()

    def close(self) -> None:
        """Record no more. A last step counts even if only some of its optimizers took it."""
        self._interrupt_updates()
        self.is_closed = True
        if self.open_step is not None and self.open_step.updated:
            self._end(self.open_step)
        self.is_idle = True

    def drop_open_step(self) -> None:
        if self.open_step is not None:
            for interval in self.open_step.intervals:
                interval.remove_leaf_hooks()
            self.open_step = None
        self._ledger.forget_before(self.new_origin())

    def _end_if_complete(self) -> None:
        step = self.open_step
        if step is None or not step.updated:
            return
        if len(step.updated) == len(self._optimizers):
            self._end(step)
        self.listeners.announce(Moments.post_update, step)

    def _end(self, step: Step) -> None:
        """End the step. Passes that have followed its last update begin the next one."""
        self.open_step = None
        for optimizer in step.updating:  # These have raised.
            optimizer.abandon()
        if step.interval.is_closed:
            with self.guard(step):
                self._meter.collect_all(step.interval)
        else:
            self.open_step = Step.beginning_with(step.intervals.pop())
            self.open_step.early_gradients = step.early_gradients
        for interval in step.intervals:
            interval.remove_leaf_hooks()
        self._ledger.forget_before(self.first_open_origin())

        assert step.stamp is not None
        self.due_steps += step.plan.logged.is_due(step.stamp.number(self.feedback.calibration))
        # Without get_step, the other ranks may yet show that the step is one to log.
        number = step.stamp.given_number
        if number is None or step.plan.logged.is_due(number):
            self.listeners.announce(Moments.pre_seal, step)
        self._read_feedback()  # Now too, so that extensions can act on it before the next step.
        self.listeners.announce(Moments.post_step, step)
        if self.open_step is not None:
            self.listeners.announce(Moments.pre_step, self.open_step)
        if not self.is_closed:
            self._meter.prepare_for_new_devices()

    def first_open_origin(self) -> int:
        """The lowest origin that belongs to no step that has ended."""
        if self.open_step is None:
            return self.new_origin()
        return self.open_step.intervals[0].first_origin
