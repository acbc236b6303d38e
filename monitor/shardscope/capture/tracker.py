"""Opens each step, follows its optimizers' updates, and seals it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.counter import StepCounter
from shardscope.capture.divisors import Divisor, GradientScaling
from shardscope.capture.evidence import EvidenceNotes
from shardscope.capture.ledger import GradientLedger
from shardscope.capture.meter import Meter
from shardscope.capture.rule_evidence import RuleEvidence
from shardscope.capture.sealed import SealedStep
from shardscope.capture.step import Interval, Miss, Step, Update
from shardscope.capture.tape import Tape
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.capture.weight_gradients import FoundGradients, GradientMeter
from shardscope.capture.weights import WeightMeter
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.steps import PendingStep
from shardscope_hooks.fields import FieldSet

MAX_INTERVAL_BYTES = 256 << 20
"""A step whose passes take more than this on the host is dropped."""

_EARLIER_FORWARD = "some of the step's forward passes ran before the previous step had ended"


class StepReceiver(Protocol):
    def offer(self, step: PendingStep, count: int, nbytes: int, is_due: bool) -> None: ...


class StepTracker:
    """Implements :class:`shardscope.adapters.optimizers.OptimizerListener`.

    A step is opened by the first thing that happens in it, and takes its settings then. It ends
    when all optimizers have stepped, or when one steps again.
    """

    def __init__(
        self,
        optimizers: Sequence[OptimizerAdapter],
        counter: StepCounter,
        ledger: GradientLedger,
        meter: Meter,
        watched: WatchedWeights,
        weights: WeightMeter,
        gradients: GradientMeter,
        scaling: GradientScaling,
        evidence: EvidenceNotes,
        rule_evidence: RuleEvidence,
        receiver: StepReceiver,
        messages: Messages,
        *,
        fields: FieldSet,
        stages: Sequence[int],
        new_origin: Callable[[], int],
        on_seal: Callable[[int, bool], None],
    ) -> None:
        """``on_seal`` is told the lowest origin that belongs to no step that has ended, and whether
        the step was measured.
        """
        self._optimizers = optimizers
        self.nobody = OptimizerAdapter()
        """Owns the weights that no optimizer has."""
        self._counter = counter
        self._ledger = ledger
        self._meter = meter
        self._watched = watched
        self._weights = weights
        self._gradients = gradients
        self._unowned: list[int] | None = None
        """The trainable weights that belong to no optimizer, as of the latest look."""
        self._scaling = scaling
        self._evidence = evidence
        self.rule_evidence = rule_evidence
        self._receiver = receiver
        self._messages = messages
        self._fields = fields
        self._stages = stages
        self._new_origin = new_origin
        self._on_seal = on_seal
        self._step: Step | None = None
        self._is_closed = False
        self._is_kept_open = False
        self.is_idle = False
        """Whether it is certain that nothing is being recorded. Hooks then look no further."""
        self.tape: Tape | None = None
        """While a CUDA graph is captured, where everything goes instead of to the open step."""
        self.latest_sealed: SealedStep | None = None

    # Opening.

    @property
    def open_step(self) -> Step | None:
        """Unlike :meth:`interval`, this opens none."""
        return self._step

    def interval(self) -> Interval:
        """The interval that passes belong to now."""
        step = self._step
        if step is None:
            step = self._step = Step.beginning_with(self._new_interval(may_join=None))
            self.rule_evidence.step_opens(step.intervals[0])
        elif step.intervals[-1].is_closed:
            with self._guard(step):
                self._meter.collect_all(step.intervals[-1])
            step.intervals.append(self._new_interval(may_join=step))
        return step.intervals[-1]

    def begin_pass(self) -> Interval:
        """The same, as a pass begins. That also shows an update which never returned."""
        self._interrupt_updates()
        interval = self.interval()
        if interval.is_recorded:
            self._meter.collect_filled(interval)
            if interval.nbytes > MAX_INTERVAL_BYTES:
                self._messages.warn(
                    f"step {self._counter.next_number} is not logged: it has run"
                    f" {len(interval.forwards):,} passes with no update, and they take too much"
                    " memory to keep apart; run passes that are not trained on in eval mode and"
                    " under no_grad",
                    key="too many passes",
                )
                self.drop_measurements()
        return interval

    def pass_ended(self) -> None:
        """The device may block for good in what comes next. The host still gets this pass."""
        if not self.is_idle:
            self._meter.send_to_host()

    def _new_interval(self, may_join: Step | None) -> Interval:
        for optimizer in self._optimizers:
            optimizer.stay_attached()
        plan = self._counter.plan()
        recorded: frozenset[str] = frozenset() if self._is_closed else plan.kinds
        if may_join is not None and may_join.is_measured and not self._is_closed:
            recorded |= may_join.plan.kinds
        self.is_idle = not recorded
        return Interval(self._new_origin(), plan, recorded, self._fields, self._stages)

    def _current_step(self) -> Step:
        if self._step is None:
            self.interval()
        assert self._step is not None
        return self._step

    # Updates.

    def capture_gradients(self) -> None:
        """Take the weight gradients now, for the updates to come."""
        interval = self.interval()
        step = self._current_step()
        if interval.is_recorded:
            with self._guard(step):
                scale = self._scaling.weight_factors()
                for owner, numbers in self._owned(step).items():
                    step.captured[owner] = self._gradients.measure(interval, numbers, owner, scale)
        self._messages.raise_fault()

    def take_replayed(self, owner: OptimizerAdapter, gradients: FoundGradients) -> None:
        """The same for those that a CUDA graph has measured, unless they have been taken."""
        interval = self.interval()
        step = self._current_step()
        if interval.is_recorded and owner not in step.captured:
            with self._guard(step):
                scale = self._scaling.weight_factors(None if owner is self.nobody else owner)
                step.captured[owner] = self._gradients.measure_found(interval, gradients, scale)

    def forget_captured(self) -> None:
        """The gradients that were taken are no longer those that an update would get."""
        if self._step is not None:
            self._step.captured.clear()
        self._gradients.clippings.clear()

    def backward_ended(self) -> None:
        """Something else may update the weights that no optimizer has, so they are taken now."""
        step = self._step
        if step is None or not step.is_measured:
            return
        with self._guard(step):
            self._evidence.note_backward_end()
            if self._unowned is None:
                self._find_owners()
            unowned = self._unowned or []
            self._gradients.note_unowned(unowned)
            if unowned and step.early_weights is None and not step.updated:
                step.early_weights = set(unowned), self._weights.values(self.interval(), unowned)

    def before_capture(self, action: Callable[[Interval], None]) -> None:
        """Do something about the gradients, if they are still to be measured."""
        interval, step = self.interval(), self._current_step()
        if interval.is_recorded and not step.captured:
            with self._guard(step):
                action(interval)

    def update_begins(self, optimizer: OptimizerAdapter) -> None:
        step = self._current_step()
        if optimizer in step.updated:
            self._seal(step)
            step = self._current_step()
        update = step.updating[optimizer] = Update()  # In place of one that raised.
        if step.is_measured:
            with self._guard(step):
                interval, numbers = step.intervals[-1], self._owned(step)[optimizer]
                if not step.updated:
                    early, batches = step.early_weights or ((), [])
                    update.weights = batches + self._weights.values(interval, without=early)
                update.originals, batches = self._weights.copy_originals(
                    interval, numbers, optimizer
                )
                update.batches += batches
                self.rule_evidence.update_begins(optimizer, numbers)

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        step = self._step
        if step is None or optimizer not in step.updating:
            return
        update, interval = step.updating[optimizer], step.intervals[-1]
        is_first_time = not update.contributions
        with self._guard(step):
            is_manual = optimizer.optimizer is None  # monitor.step() may come after zero_grad().
            contributions = self._ledger.contributions(optimizer, may_be_empty=not is_manual)
            update.contributions.append(contributions)
            self._evidence.note_update(self._optimizers)
            if not step.is_measured:
                return
            if interval.backwards and not interval.is_closed:  # Before the loss scale changes.
                factors = self._scaling.activation_factors(optimizer)
                interval.divisor = Divisor(factors, over=interval.multiplier)
            if is_first_time:
                self._measure_gradients(step, update, optimizer)

    def update_ends(self, optimizer: OptimizerAdapter) -> None:
        step = self._step
        if step is None or optimizer not in step.updating:
            return
        if step.is_measured:
            with self._guard(step):
                self._measure_results(step, step.updating[optimizer], optimizer)
        clearings = self._ledger.take_clearings()
        if not step.updated:
            passes = step.intervals[0].backward_count
            is_unseen = not (passes and self._ledger.has_seen_gradients)
            step.stamp = self._counter.advance(step.plan, passes, clearings, is_unseen)
        step.commit(optimizer)
        self._ledger.note_update(optimizer)
        self.is_idle = self._is_closed
        if not self._is_kept_open:
            self._seal_if_complete()
        self._messages.raise_fault()

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[None]:
        """Within this, a step is not sealed by its last update."""
        self._is_kept_open = True
        try:
            yield
        finally:
            self._is_kept_open = False
            self._seal_if_complete()

    def updated_interval(self) -> Interval | None:
        """The first interval of the open step, if that is measured and has had an update."""
        step = self._step
        if step is None or not (step.updated and step.is_measured):
            return None
        return step.intervals[0]

    def _interrupt_updates(self) -> None:
        if self._step is not None:
            for optimizer in list(self._step.updating):
                optimizer.interrupt()

    def _owned(self, step: Step) -> dict[OptimizerAdapter, list[int]]:
        if step.owned is None:
            step.owned = self._find_owners()
        return step.owned

    def _find_owners(self) -> dict[OptimizerAdapter, list[int]]:
        owned = self._watched.find_owners(self._optimizers, self.nobody)
        parameters = self._watched.parameters(owned[self.nobody])
        self._unowned = [number for number, parameter in parameters if parameter.requires_grad]
        return owned

    def _measure_gradients(self, step: Step, update: Update, optimizer: OptimizerAdapter) -> None:
        scale = self._scaling.weight_factors(optimizer)
        for owner in [optimizer] if step.updated else [optimizer, self.nobody]:
            batches = step.captured.get(owner)
            if batches is None:
                numbers = self._owned(step)[owner]
                batches = self._gradients.measure(step.intervals[-1], numbers, owner, scale)
            update.batches += batches
            numbers = self._owned(step)[owner]
            update.clippings += self._gradients.take_clippings(numbers)
        owned = self._owned(step)
        unowned = None if step.updated else owned[self.nobody]
        self.rule_evidence.gradients_measured(
            step.intervals[-1], update, optimizer, owned[optimizer], unowned
        )
        if self._meter.rows.has_fp16_gradients and not scale:
            self._messages.warn_for_run(
                "gradients are fp16 but no loss scale is known, so they are logged as they are;"
                " pass grad_scale=scaler, or grad_scale=1 if the loss is not scaled"
            )

    def _measure_results(self, step: Step, update: Update, optimizer: OptimizerAdapter) -> None:
        interval, numbers = step.intervals[-1], self._owned(step)[optimizer]
        update.batches += self._weights.after_update(interval, numbers, optimizer, update.originals)
        self.rule_evidence.update_ends(update, optimizer, numbers)
        # An unknown optimizer's keys could not be checked before its first step.
        if self._weights.state_kinds and len(self._optimizers) == 1:
            keys = optimizer.existing_keys()
            for kind in self._weights.state_kinds:
                if keys and kind not in keys:
                    self._messages.warn_for_run(
                        f"kinds has {kind!r}, but the optimizer's per-element state is only"
                        f" {', '.join(sorted(keys))}"
                    )

    # Ending.

    def close(self) -> None:
        """At the end of a run, a step counts even if only some of its optimizers took it."""
        self._interrupt_updates()
        if self._step is not None and self._step.updated:
            self._seal(self._step)
        self._is_closed = self.is_idle = True

    def drop_open_step(self) -> None:
        if self._step is not None:
            for interval in self._step.intervals:
                interval.remove_leaf_hooks()
            self._step = None
        self.latest_sealed = None
        self.rule_evidence.step_ends(is_complete=False)
        self._gradients.clippings.clear()
        self._ledger.forget_before(self._new_origin())

    def take_stranded_gradients(self) -> None:
        """As a job stops: its weight gradients may be the only tensors that hold a NaN."""
        step = self._step
        if step is None or not step.is_measured or not step.intervals[-1].backward_count:
            return
        with contextlib.suppress(Exception):  # The device may be what has failed.
            for owner, numbers in self._owned(step).items():
                if owner not in step.captured:
                    step.captured[owner] = self._gradients.measure(
                        step.intervals[-1], numbers, owner, []
                    )

    def _seal_if_complete(self) -> None:
        if self._step is not None and len(self._step.updated) == len(self._optimizers):
            self._seal(self._step)

    def _seal(self, step: Step) -> None:
        """End the step. Passes that have followed its last update begin the next one."""
        self._step = None
        for optimizer in step.updating:  # They have raised.
            optimizer.abandon()
        if step.intervals[-1].is_closed:
            first_open_origin = self._new_origin()
            with self._guard(step):
                self._meter.collect_all(step.intervals[-1])
        else:
            self._step = Step.beginning_with(step.intervals.pop())
            self._step.captured = step.captured
            first_open_origin = self._step.intervals[0].first_origin
        for interval in step.intervals:
            interval.remove_leaf_hooks()
        self._ledger.forget_before(first_open_origin)
        self.rule_evidence.step_ends(len(step.updated) == len(self._optimizers))

        assert step.stamp is not None
        # Without get_step, the other ranks may yet show that it is due.
        if step.is_measured and (step.stamp.is_due or step.stamp.given_number is None):
            with self._guard(step):
                self._submit(step)
        self._on_seal(first_open_origin, step.is_measured)

    def _submit(self, step: Step) -> None:
        rows = self._meter.rows
        for backward in step.backwards_of_earlier_passes():
            for row, spec in enumerate(rows.index):
                if spec.kind in (*kinds.FORWARD, *kinds.ATTENTION, kinds.EXPERT_LOAD):
                    rows.set_reason(row, _EARLIER_FORWARD)
                    step.intervals[0].misses.add(Miss(row, (backward.origin,)))
        sealed = SealedStep(
            step, self._meter, self._fields, self._scaling, self._evidence.of_layout, self._messages
        )
        stamp = sealed.stamp
        self.latest_sealed = sealed
        self._receiver.offer(sealed, stamp.progress.step, sealed.nbytes, stamp.is_due)

    def drop_measurements(self) -> None:
        """Free what the open step has measured. It still ends, and is counted, as usual."""
        step = self._current_step()
        step.is_measured = False
        self.is_idle = True
        self._meter.collect_all(step.intervals[-1])
        for interval in step.intervals:
            interval.discard()

    @contextlib.contextmanager
    def _guard(self, step: Step) -> Iterator[None]:
        """A step that could be measured only in part is not logged."""
        try:
            yield
        except Exception as error:
            step.is_measured = False
            self._messages.fault("a step could not be measured", error)
