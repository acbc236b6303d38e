"""Read the steps that will never be gathered, to find each one's first NaN on this rank.

Another thread may do this while the training thread is blocked, runs on, or has been interrupted
by a signal with a lock in its hand. So nothing here takes a lock, or asks anything of a device.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.capture.context import Context
from shardscope.capture.rows import ShardPlaces
from shardscope.capture.step.deferred import InFlight
from shardscope.capture.step.state import RECEIVED, Interval
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.placement import Placement, Source
from shardscope.core.positions import Position
from shardscope.core.report import Alert
from shardscope.core.rows import RowSpec
from shardscope.core.steps import Feedback, FinalPlace
from shardscope.core.table import Table
from shardscope.core.waiting import wait_until
from shardscope.finalize.kept_inputs import inputs_in
from shardscope.finalize.microbatches import Microbatches
from shardscope.finalize.sealed import SealedStep, training_origins
from shardscope.layout.relocation import relocated
from shardscope.postmortem.verdict import FirstNonFinite, RankNote, order_in_run
from shardscope_hooks import clock
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostBuffer
from shardscope_hooks.fields import FieldSet

_DEVICE_WAIT = 0.3  # Seconds that measurements get to reach the host.


@dataclass(frozen=True)
class LastSteps:
    """A rank's open step and its latest finished ones, with no tensor of the model's."""

    number: int
    """The number of the open step."""
    due_steps: int
    has_begun: bool
    intervals: Sequence[Interval]
    """The open step's intervals, if it is measured."""
    loose: Sequence[HostBuffer]
    """The measurements that no interval has collected yet."""
    gradient_origins: Collection[int]
    """The origins of the open step's weight gradients, if they have been measured."""
    searched_weights: Collection[int]
    """The origins of its weights, if a NaN has had them searched."""
    finished: Sequence[tuple[int, SealedStep]]
    """The finished steps in order, with their numbers."""
    specs: Sequence[RowSpec]
    fields: FieldSet
    skips_overflows: bool
    place: FinalPlace | None
    last_stage: int | None
    """The number of the pipeline's last stage, once the layout is known."""
    view: RankView
    shards: ShardPlaces
    keeps_inputs: bool

    def note(self, rank: int, ending: str, wall_time: float, *, finds_nonfinite: bool) -> RankNote:
        findings = self._findings() if finds_nonfinite else ()
        has_begun = self.has_begun or any(finding.step == self.number for finding in findings)
        is_searched = finds_nonfinite and bool(self.intervals)
        return RankNote(rank, ending, wall_time, self.number, has_begun, is_searched, findings)

    def inputs_of(self, alert: Alert) -> bytes:
        """The file of an alert's kept inputs, in the open step or in one of the finished."""
        by_number: dict[int, tuple[Sequence[Interval], Sequence[HostBuffer]]]
        by_number = {number: (sealed.intervals, ()) for number, sealed in self.finished}
        by_number[self.number] = (self.intervals, self.loose)
        intervals, loose = by_number.get(alert.step, ((), ()))
        keys = [(spec.kind, spec.name) for spec in self.specs]
        row = keys.index((alert.kind, alert.name)) if (alert.kind, alert.name) in keys else None
        microbatches = Microbatches(intervals, _counted(intervals), loose)
        return inputs_in(microbatches, alert.microbatch or 0, row, is_nonfinite=True)

    def _findings(self) -> tuple[FirstNonFinite, ...]:
        wait_until(self._is_ready, _DEVICE_WAIT)
        search = _Search(self)
        findings = []
        for number, sealed in self.finished:
            origins = training_origins(sealed.intervals)
            origins.update(sealed.searched_weights, (batch.origin for batch in sealed.batches))
            finding = search.first_in(number, sealed.intervals, (), origins, is_finished=True)
            if finding is not None:
                findings.append(dataclasses.replace(finding, is_gathered=sealed.is_gathered))
        origins = training_origins(self.intervals)
        origins.update(self.gradient_origins, self.searched_weights)
        finding = search.first_in(
            self.number, self.intervals, self.loose, origins, is_finished=False
        )
        if finding is not None:
            is_in_doubt = finding.kind in kinds.FORWARD and not self.searched_weights
            findings.append(dataclasses.replace(finding, may_be_in_weights=is_in_doubt))
        return tuple(findings)

    def _is_ready(self) -> bool:
        intervals = list(self.intervals)
        for _, sealed in self.finished:
            intervals += sealed.intervals
        parts: list[InFlight] = [*self.loose, *(interval.accumulator for interval in intervals)]
        return all(part.is_ready() for part in parts)


def _counted(intervals: Sequence[Interval]) -> set[int]:
    """The origins of a step's forward passes. All but rollouts are taken to count."""
    forwards = [forward for interval in intervals for forward in interval.forwards]
    trained = {forward.chunk for forward in forwards if forward.is_grad_enabled}
    counted = set()
    for forward in forwards:
        if forward.is_grad_enabled or forward.chunk not in trained:
            counted.add(forward.origin)
    return counted


def read_last_steps(
    context: Context, sealed: Sequence[SealedStep], feedback: Feedback
) -> LastSteps:
    loose = context.meter.recorder.peek()  # First, since these buffers move on to the step.
    step, counter = context.steps.open_step, context.steps.counter
    intervals = [] if step is None else list(step.intervals)
    measured = []
    for interval in intervals:
        if interval.is_recorded and (interval.forwards or interval.backwards):
            measured.append(interval)
    has_begun = any(interval.has_training_pass for interval in intervals)
    number = counter.next_number(feedback.calibration)
    if has_begun or measured:
        number = counter.unfinished_number(feedback.calibration)
    batches = [] if step is None else step.uncommitted_batches()

    grid = None if context.layout.is_open else context.view.grid
    if feedback.place is not None:
        grid = feedback.place.view.grid
    return LastSteps(
        number=number,
        due_steps=context.steps.due_steps,
        has_begun=has_begun,
        intervals=measured,
        loose=loose,
        gradient_origins=[batch.origin for batch in batches],
        searched_weights=[] if step is None else list(step.searched_weights),
        finished=[(step.stamp.number(feedback.calibration), step) for step in sealed],
        specs=list(context.rows.index.specs),
        fields=context.meter.fields,
        skips_overflows=context.scaling.skips_overflows,
        place=feedback.place,
        last_stage=None if grid is None else grid.pp * len(context.names) - 1,
        view=context.view if feedback.place is None else feedback.place.view,
        shards=context.rows.shards,
        keeps_inputs=context.options.keep_inputs,
    )


class _Search:
    """Searches steps in order, and blames the tensor that the rule ``nonfinite`` would."""

    def __init__(self, steps: LastSteps) -> None:
        self._steps = steps
        self._never_masked = np.zeros(len(steps.specs), bool)
        """Whether each row had no -inf in the latest healthy step."""
        self._masked: set[int] = set()
        """The rows that have had -inf in a healthy step."""
        self._is_gradient = np.array([spec.kind in kinds.GRADIENTS for spec in steps.specs], bool)
        self._is_derived = np.array([spec.kind in kinds.DERIVED for spec in steps.specs], bool)

    def first_in(
        self,
        step: int,
        intervals: Sequence[Interval],
        loose: Sequence[HostBuffer],
        origins: Collection[int],
        *,
        is_finished: bool,
    ) -> FirstNonFinite | None:
        steps, microbatches = self._steps, Microbatches(intervals, _counted(intervals), loose)
        entries = microbatches.entries(steps.fields, steps.specs).scalars
        is_counted = np.isin(entries.origins, list(origins))
        is_counted &= entries.rows < len(self._steps.specs)  # The training thread may add rows.
        is_counted[is_counted] = ~self._is_derived[entries.rows[is_counted]]
        rows, table = entries.rows[is_counted], entries.table.at(is_counted)
        times = {field: -table[field] for field in f.NONFINITE_NAMES}
        has_neginf = times[f.FIRST_NEGINF] < np.inf
        is_bad = (times[f.FIRST_NAN] < np.inf) | (times[f.FIRST_POSINF] < np.inf)
        is_bad |= has_neginf & self._is_gradient[rows]
        if self._steps.skips_overflows:  # The loss scaler would have dealt with them.
            is_bad &= ~self._is_gradient[rows]
        if not is_bad.any():
            self._never_masked[rows] = True
            self._never_masked[rows[has_neginf]] = False
            self._masked.update(rows[has_neginf].tolist())
            return None

        # -inf in the forward pass is an attention mask, unless it is new and worse has followed.
        is_blamed = self._is_gradient[rows] | self._never_masked[rows]
        times[f.FIRST_NEGINF] = np.where(is_blamed, times[f.FIRST_NEGINF], np.inf)
        is_bad |= (times[f.FIRST_NEGINF] < np.inf) & ~self._is_gradient[rows]
        received = _first_time(entries.table.at(entries.origins == RECEIVED))
        candidates = {}
        for row in np.unique(rows[is_bad]).tolist():
            in_row = is_bad & (rows == row)
            first_times = {
                word: times[field][in_row].min() for field, word in f.NONFINITE_NAMES.items()
            }
            candidates[row] = self._finding(step, steps.specs[row], first_times, received)
        has_weight = any(
            kinds.belongs_to_weight(candidate.kind) for candidate in candidates.values()
        )
        row = min(candidates, key=lambda row: _order_on_rank(candidates[row]))
        first = dataclasses.replace(candidates[row], spoils_weights=is_finished and has_weight)
        if row in self._masked and has_neginf[rows == row].any():  # The first may be a mask's.
            return first
        singles = microbatches.measurements(row, steps.specs[row].stage, first.microbatch)
        singles = singles.at(np.isin(singles.origins, list(origins)))
        return dataclasses.replace(
            first, position=self._in_layout(row, singles.position(is_nonfinite=True))
        )

    def _in_layout(self, row: int, position: Position | None) -> Position | None:
        """Add the index in the joined shards. No other rank can say how large its shard is, so
        that takes layers which always split evenly.
        """
        position, view = self._steps.shards.place(row, position), self._steps.view
        hint = self._steps.specs[row].hint
        if position is None or hint is None or view.grid.tp == 1:
            return position
        is_even = hint.placement is Placement.SHARDED and hint.source is not Source.DTENSOR
        is_flowing = self._steps.specs[row].kind in kinds.FLOWING
        if is_even and is_flowing:
            return position.as_shard(view.model_index % view.grid.tp)
        return position

    def _finding(
        self, step: int, spec: RowSpec, first_times: dict[str, float], received: float
    ) -> FirstNonFinite:
        when = int(min(first_times.values()))
        held = " and ".join(word for word, time in first_times.items() if time == when)
        delay, place, last_stage = 0, self._steps.place, self._steps.last_stage
        if place is not None and place.chunks:
            spec, delay = relocated(spec, place.chunks[spec.stage])
        if spec.kind in kinds.FORWARD:
            has_arrived = received < when and (last_stage is None or spec.stage > 0)
        elif spec.kind in kinds.BACKWARD:
            has_arrived = clock.position_of(when) == 1 and spec.stage < (last_stage or 0)
        else:
            return FirstNonFinite(
                step, spec.kind, spec.name, held, clock.delay_of(spec.stage) + spec.order
            )
        return FirstNonFinite(step, spec.kind, spec.name, held, when + delay, has_arrived)


def _order_on_rank(finding: FirstNonFinite) -> tuple[int, ...]:
    """The key that sorts one rank's findings, for which the time alone gives the order."""
    return order_in_run(dataclasses.replace(finding, has_arrived=False))


def _first_time(table: Table) -> float:
    """The time of the first NaN or +inf, or infinity if there is none."""
    return -float(np.maximum(table[f.FIRST_NAN], table[f.FIRST_POSINF]).max(initial=-np.inf))
