"""A step that has ended, and how its measurements become one value for each row."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.capture.context import Context
from shardscope.capture.step.accumulator import MOST_EXPERTS, Entries
from shardscope.capture.step.deferred import Deferred, InFlight, StepPasses, StepResult
from shardscope.capture.step.passes import BackwardPass, ForwardPass, select_passes
from shardscope.capture.step.state import Interval, Step, terms_of
from shardscope.core import kinds, peaks, reduction
from shardscope.core.call_order import CallOrder, Calls
from shardscope.core.messages import name_some
from shardscope.core.positions import Position
from shardscope.core.rows import RowSpec
from shardscope.core.steps import LocalStep, MicrobatchSize
from shardscope.core.table import Floats, Ints, Mask, RowValues, Table
from shardscope.core.withheld import Withheld
from shardscope.finalize import doubts
from shardscope.finalize.doubts import UnknownScale
from shardscope.finalize.kept_inputs import inputs_in
from shardscope.finalize.microbatches import Microbatches
from shardscope_hooks import fields as f


class _Origins(NamedTuple):
    """What is to become of the measurements of each origin."""

    passes: StepPasses
    divisors: dict[int, float]
    """The origins that count, and what the tensors of each are divided by."""
    references: set[int]
    """The batches of weights that updates are compared with."""
    wrongly_binned: set[int]
    """The origins whose histograms were made with another divisor than the right one."""
    dropped: set[int]
    """The training passes that the update did not come from."""


class SealedStep:
    """The gatherer's ``PendingStep``. Only the constructor runs on the training thread, and takes
    a snapshot of all that may change there.
    """

    def __init__(self, step: Step, context: Context, call_order: CallOrder) -> None:
        assert step.stamp is not None
        self._call_order = call_order
        self.stamp = step.stamp
        self.intervals = step.intervals
        self.batches = step.batches
        self.searched_weights = step.searched_weights
        self.is_gathered = False
        self.nbytes = sum(interval.nbytes for interval in step.intervals)
        self._plan = step.plan
        self._contributions = step.contributions
        self._deferred = step.deferred
        self._layout_evidence = step.layout_evidence
        self._rows = context.rows.snapshot()
        self._withheld = list(context.rows.withheld)
        self._shards = context.rows.shards
        self._fields = context.meter.fields
        self._skips_overflows = context.scaling.skips_overflows
        scaling = context.scaling
        self._replicas = scaling.averaged_replicas if scaling.divides_by_replicas else None
        self._reduction_evidence = step.reduction_evidence
        self._forward_groups = step.forward_groups
        self._may_be_stage = context.layout.may_have_pp
        self._unknown_scale = None
        if not step.has_loss_scale:
            self._unknown_scale = UnknownScale(
                scaling.replicas, context.rows.has_fp16_gradients, scaling.has_unknown_optimizer
            )
        self._messages = context.messages
        self._wall_time = time.time()
        self.due_steps = context.steps.due_steps

    def is_ready(self) -> bool:
        parts: list[InFlight] = [*self.stamp.unconfirmed, *self._contributions]
        if self._layout_evidence is not None:
            parts.append(self._layout_evidence)
        if self._reduction_evidence is not None:
            parts.append(self._reduction_evidence)
        for interval in self.intervals:
            parts += [interval.accumulator, interval.divisor, *interval.binned_with]
        for batch in self.batches:
            parts += batch.waits_for()
        for work in self._all_deferred():
            parts += work.waits_for
        return all(part.is_ready() for part in parts)

    def result(self) -> LocalStep:
        unread = Table.blank(self._fields, 0)
        step = LocalStep(
            progress=self.stamp.confirmed_progress(),
            given_number=self.stamp.given_number,
            plan=self._plan,
            communicated=self.stamp.communicated,
            skips_overflows=self._skips_overflows,
            wall_time=self._wall_time,
            rows=self._rows,
            values=RowValues.without_vectors(unread),
            replicas=self._replicas,
            evidence=None if self._layout_evidence is None else self._layout_evidence.result(),
            due_steps=self.due_steps,
            forward_groups=self._forward_groups,
        )
        try:
            return self._with_values(step)
        except Exception as error:  # The other ranks still need this one to take part.
            self._messages.fault("a step's measurements could not be read", error)
            missed = Table.blank(self._fields, len(self._rows.specs))
            missed[f.MISSED] = 1
            return dataclasses.replace(step, values=RowValues.without_vectors(missed))

    def position_in(self, row: int, microbatch: int | None, is_nonfinite: bool) -> Position | None:
        microbatches = self._microbatches()
        singles = microbatches.measurements(row, self._rows.specs[row].stage, microbatch)
        is_counted = np.isin(singles.origins, list(microbatches.counted))
        # A NaN is also reported from a pass that was dropped, or from a search of the weights.
        if not is_nonfinite or singles.is_nonfinite()[is_counted].any():
            singles = singles.at(is_counted)
        return self._shards.place(row, singles.position(is_nonfinite))

    def sizes_of(self, row: int) -> list[MicrobatchSize]:
        return self._microbatches().sizes(row, self._rows.specs[row].stage)

    def inputs_of(self, microbatch: int | None, row: int | None, is_nonfinite: bool) -> bytes:
        return inputs_in(self._microbatches(), microbatch, row, is_nonfinite)

    def _microbatches(self) -> Microbatches:
        return Microbatches(self.intervals, self._sort_origins().divisors)

    def _with_values(self, step: LocalStep) -> LocalStep:
        origins = self._sort_origins()
        specs = self._rows.specs
        microbatches = Microbatches(self.intervals, origins.divisors)
        scalars, vectors, experts = microbatches.entries(self._fields, specs)
        kept, uncounted = _split(scalars, origins)
        del scalars  # With many rows, each copy of the table counts.
        table = self._merge(kept, uncounted, origins)
        float64_rows = self._leave_out_unknown(table)
        self._mark_misses(table, origins)
        self._call_order.write_places(table, self._call_sequences())
        result = StepResult(table, specs, uncounted, origins.passes, terms_of(self.batches))
        result.members = _merge_experts(experts, origins, specs)
        for work in self._all_deferred():
            work.finish(result)
        evidence = self._reduction_evidence
        step = dataclasses.replace(
            step,
            passes=doubts.pass_evidence(origins.passes, self._contributions),
            reduction=None if evidence is None else evidence.result(origins.passes.counted),
            values=RowValues(table, *_merge_vectors(vectors, origins)),
            terms=result.terms,
            unreduced_sums=result.unreduced_sums,
            batch=result.batch,
            members=result.members,
            float64_rows=float64_rows,
        )
        doubts.withhold_unclear_passes(step, origins.passes, self._contributions)
        if self._unknown_scale is not None:
            self._unknown_scale.review(step, self._contributions, self._messages)
        if any(math.isnan(batch.divisor_value()) for batch in self.batches):
            step.withhold([kinds.WEIGHT_GRAD], Withheld.UNCLEAR_UNSCALING)
        return step

    def _call_sequences(self) -> list[Calls]:
        clocks = [clock for interval in self.intervals for clock in interval.clocks]
        return [calls for clock in clocks for calls in clock.call_sequences()]

    def _all_deferred(self) -> Iterator[Deferred]:
        for interval in self.intervals:
            yield from interval.deferred
        for batch in self.batches:
            yield from batch.deferred
        yield from self._deferred

    def _sort_origins(self) -> _Origins:
        used: set[int] = set()
        cleared: set[int] = set()
        for contributions in self._contributions:
            used.update(contributions.kept())
            cleared.update(contributions.cleared())

        # The backward passes count whose gradients an optimizer got.
        forwards: list[ForwardPass] = []
        backwards: list[BackwardPass] = []
        sites_in_roots = set()
        divisors: dict[int, float] = {}
        wrongly_binned: set[int] = set()
        for interval in self.intervals:
            forwards += interval.forwards
            backwards += interval.backwards.values()
            sites_in_roots |= interval.sites_in_roots
            divisor = interval.divisor.value()
            divisors.update(dict.fromkeys(used & interval.backwards.keys(), divisor))
            if not all(math.isclose(guess.value(), divisor) for guess in interval.binned_with):
                wrongly_binned.update(interval.backwards)

        # The forward passes follow from those.
        counted_forwards = select_passes(
            forwards, backwards, used, sites_in_roots, self._may_be_stage
        )
        divisors.update(dict.fromkeys(counted_forwards, 1.0))
        if not counted_forwards and any(forward.was_reached for forward in forwards):
            self._messages.warn_for_run(
                "a step has no activations: the gradients of all its passes had been cleared when"
                " the optimizer stepped"
            )

        references = set()
        for batch in self.batches:
            if batch.is_reference:
                references.add(batch.origin)
            else:
                divisors[batch.origin] = batch.divisor_value()
            if batch.divisor is not None and not batch.divisor.is_as_predicted():
                wrongly_binned.add(batch.origin)
        passes = StepPasses(forwards, backwards, divisors.keys(), cleared - used)
        dropped = training_origins(self.intervals) - divisors.keys()
        return _Origins(passes, divisors, references, wrongly_binned, dropped)

    def _merge(self, kept: Entries, uncounted: Entries, origins: _Origins) -> Table:
        is_dropped = ~_is_among(kept, origins.divisors)
        values = reduction.without_values(kept.table, is_dropped)

        # Unscale the gradients. A loss scale of zero or infinity leaves nothing to know.
        divisors = _looked_up(kept.origins, origins.divisors, default=1.0)
        is_usable = (divisors > 0) & (divisors < math.inf)
        values[f.MISSED] = ~is_usable
        divisors = np.where(is_usable, divisors, 1.0)
        reduction.divide_tensors(values, divisors)
        values[f.PEAK] = np.where(is_dropped, -np.inf, peaks.divided(values[f.PEAK], divisors))

        count = len(self._rows.specs)
        table = reduction.merge_groups(values, kept.rows, count)
        references = uncounted.at(_is_among(uncounted, origins.references))
        table[f.REFERENCE] = np.bincount(references.rows, references.table[f.SQUARES], count)
        return table

    def _mark_misses(self, table: Table, origins: _Origins) -> None:
        table[f.MISSED][self._withheld] = 1
        counted = origins.divisors.keys() | origins.references
        for interval in self.intervals:
            for row, causes in interval.misses:
                if counted.issuperset(causes):
                    table[f.MISSED][row] = 1

    def _leave_out_unknown(self, table: Table) -> frozenset[int]:
        """Leave out what torch's native reductions could not tell, and return the rows of that."""
        lacks_norm = np.isnan(table[f.SQUARES] + table[f.REFERENCE])
        rows = np.flatnonzero(lacks_norm | np.isinf(table.nonfinite_count())).tolist()
        if not rows:
            return frozenset()
        table.values[lacks_norm] = Table.blank(self._fields).values
        table[f.MISSED][lacks_norm] = 1
        names = [f"{self._rows.specs[row].kind} {self._rows.specs[row].name}" for row in rows]
        self._messages.warn(
            "without Triton, a tensor that is full of huge or tiny values is left out, and one"
            f" that is full of non-finite ones has no count of them: {name_some(names)}. From the"
            " next steps on, such rows take a slower path that knows both",
            key="float64 rows",
        )
        return frozenset(rows)


def _split(entries: Entries, origins: _Origins) -> tuple[Entries, Entries]:
    """Split measurements into those that go into the step's table, and the rest."""
    is_kept = _is_among(entries, origins.divisors)
    # A dropped pass leaves the time of its NaNs, and nothing else, unless the update has its own.
    if not (entries.table[f.NANS] + entries.table[f.POSINFS])[is_kept].any():
        is_kept |= _is_among(entries, origins.dropped)
    return entries.at(is_kept), entries.at(~is_kept)


def _merge_vectors(entries: Entries, origins: _Origins) -> tuple[Table, Ints]:
    if not len(entries.rows):
        return entries.table, entries.rows
    is_kept = _is_among(entries, origins.divisors.keys() - origins.wrongly_binned)
    rows, groups = np.unique(entries.rows[is_kept], return_inverse=True)
    return reduction.merge_groups(entries.table.at(is_kept), groups, len(rows)), rows


def _merge_experts(
    entries: Entries, origins: _Origins, specs: Sequence[RowSpec]
) -> dict[int, Table]:
    """The members of each row of stacked experts, unscaled."""
    if not len(entries.rows):
        return {}
    entries = entries.at(_is_among(entries, origins.divisors))
    with np.errstate(all="ignore"):
        entries.table[f.SUM] /= _looked_up(entries.origins, origins.divisors, default=1.0) ** 2
    rows, experts = np.divmod(entries.rows, MOST_EXPERTS)
    by_row = {}
    for row in np.unique(rows).tolist():
        count = specs[row].members
        is_chosen = (rows == row) & (experts < count)
        by_row[row] = reduction.merge_groups(entries.table.at(is_chosen), experts[is_chosen], count)
    return by_row


def training_origins(intervals: Sequence[Interval]) -> set[int]:
    """The passes in which a NaN is worth an alert: all but unused ones in eval mode."""
    origins: set[int] = set()
    for interval in intervals:
        origins.update(interval.backwards)
        for forward in interval.forwards:
            if forward.is_training or forward.was_reached:
                origins.add(forward.origin)
    return origins


def _is_among(entries: Entries, origins: Collection[int]) -> Mask:
    """Do what ``np.isin`` does, which takes several times as long on small arrays."""
    known = np.array([*sorted(origins), np.iinfo(np.int64).max])
    return np.asarray(known[np.searchsorted(known, entries.origins)] == entries.origins)


def _looked_up(keys: Ints, values: dict[int, float], default: float) -> Floats:
    distinct, inverse = np.unique(keys, return_inverse=True)
    return np.array([values.get(key, default) for key in distinct.tolist()], np.float64)[inverse]
