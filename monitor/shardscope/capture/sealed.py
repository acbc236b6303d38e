"""A step that has ended, and how its measurements become one value for each row.

All of this but the constructor runs on the gatherer's thread.
"""

from __future__ import annotations

import math
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from shardscope.capture import batches, derived_values, unclipping
from shardscope.capture.accumulator import Entries
from shardscope.capture.annotations import Flagged
from shardscope.capture.divisors import GradientScaling
from shardscope.capture.first_step import FirstStep
from shardscope.capture.meter import Meter
from shardscope.capture.passes import BackwardPass, ForwardPass, select_passes
from shardscope.capture.step import Interval, Step
from shardscope.core import kinds, peaks, reduction
from shardscope.core.messages import Messages, name_some
from shardscope.core.steps import LocalStep
from shardscope.core.table import Floats, Ints, Mask, RowValues, Table
from shardscope.core.weight_flags import WeightFlags
from shardscope_hooks import clock
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostBuffer, HostCopy
from shardscope_hooks.fields import FieldSet


class SealedStep:
    """Implements :class:`shardscope.core.steps.PendingStep`."""

    def __init__(
        self,
        step: Step,
        meter: Meter,
        fields: FieldSet,
        scaling: GradientScaling,
        evidence: FirstStep | None,
        messages: Messages,
    ) -> None:
        assert step.stamp is not None
        self.stamp = step.stamp
        self.is_gathered = False
        self.nbytes = sum(interval.nbytes for interval in step.intervals)
        self._plan = step.plan
        self.intervals = step.intervals
        self._batches = step.batches
        self._contributions = step.contributions
        self._clippings = step.clippings
        self._annotations = [own for batch in step.batches for own in batch.annotations]
        self._annotations += step.annotations
        self._rows = meter.rows.snapshot()
        self._withheld = list(meter.rows.withheld)
        self._difficult_rows = meter.difficult_rows
        self._fields = fields
        self._skips_overflows = scaling.skips_overflows
        self._replicas = scaling.replicas if scaling.divides_by_replicas else None
        self._evidence = evidence
        self._messages = messages
        self._wall_time = time.time()

    @property
    def weight_origins(self) -> set[int]:
        return {batch.origin for batch in self._batches}

    def is_ready(self) -> bool:
        parts: list[_OnItsWay] = [*self.stamp.unconfirmed]
        parts += [own.factor for own in self._clippings if own.factor is not None]
        for batch in (*self._batches, *(own for one in self._clippings for own in one.before)):
            parts += [term.values for term in batch.terms]
            if batch.divisor is not None:
                parts.append(batch.divisor)
        if self._evidence is not None:
            parts.append(self._evidence)
        parts += self._contributions
        parts += self._annotations
        for interval in self.intervals:
            parts += [interval.accumulator, interval.divisor]
            parts += [value for _, value in interval.scalars if isinstance(value, HostCopy)]
            parts += [routed.counts for routed in interval.routed]
            parts += interval.router_biases.values()
            parts += interval.binned_with
            parts += [own.batch for own in interval.forwards if own.batch is not None]
        return all(part.is_ready() for part in parts)

    def result(self) -> LocalStep:
        terms: dict[int, Floats] = {}
        expert_counts: dict[int, Floats] = {}
        batch = 0.0
        try:
            origins = self._sort_origins()
            scalars, vectors = joined_entries(self.intervals, self._fields)
            values = RowValues(
                self._merge(scalars, origins), *self._merge_vectors(vectors, origins)
            )
            terms = unclipping.terms_of(self._batches)
            unclipping.undo_clipping(self._clippings, scalars, values.scalars, terms)
            self._annotate(values.scalars, origins)
            batch = origins.first_batch
            derived_values.drop_masked_queries(values.scalars, self._rows)
            derived_values.put_router_biases(values.scalars, self.intervals)
            expert_counts = derived_values.expert_counts(self.intervals, origins.divisors)
        except Exception as error:  # The other ranks still need this one to take part.
            self._messages.fault("a step's measurements could not be read", error)
            values = RowValues.without_vectors(Table.blank(self._fields, len(self._rows.specs)))
            values.scalars[f.MISSED] = 1
        return LocalStep(
            progress=self.stamp.confirmed_progress(),
            given_number=self.stamp.given_number,
            plan=self._plan,
            communicated=self.stamp.communicated,
            skips_overflows=self._skips_overflows,
            wall_time=self._wall_time,
            rows=self._rows,
            values=values,
            replicas=self._replicas,
            terms=terms,
            evidence=None if self._evidence is None else self._evidence.result(),
            batch=batch,
            expert_counts=expert_counts,
        )

    def _annotate(self, table: Table, origins: _Origins) -> None:
        for annotation in self._annotations:
            annotation.write(table)
        of_all = WeightFlags.LOST_MICROBATCH if origins.has_lost_microbatch else WeightFlags(0)
        norms = table[f.CLIPPING_NORM]
        if (norms[norms > 0] != norms.max(initial=0)).any():
            of_all |= WeightFlags.CLIPPED_IN_GROUPS
        if of_all:
            rows = [n for n, spec in enumerate(self._rows.specs) if spec.kind == kinds.WEIGHT]
            Flagged(of_all, rows).write(table)

    def _sort_origins(self) -> _Origins:
        used = {origin for own in self._contributions for origin in own.surviving()}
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
            if not all(math.isclose(own.value(), divisor) for own in interval.binned_with):
                wrongly_binned.update(interval.backwards)

        counted_forwards = select_passes(forwards, backwards, used, sites_in_roots)
        divisors.update(dict.fromkeys(counted_forwards, 1.0))
        references = set()
        for batch in self._batches:
            if batch.is_reference:
                references.add(batch.origin)
            else:
                divisors[batch.origin] = batch.divisor_value()
        if not counted_forwards and any(forward.was_reached for forward in forwards):
            self._messages.warn_for_run(
                "a step has no activations: the gradients of all its passes had been cleared when"
                " the optimizer stepped"
            )
        dropped = training_origins(self.intervals) - divisors.keys()
        cleared = {origin for own in self._contributions for origin in own.cleared()} - used
        return _Origins(
            divisors,
            references,
            wrongly_binned,
            dropped,
            batches.first_batch(forwards, counted_forwards),
            batches.has_lost_microbatch(forwards, backwards, cleared, counted_forwards),
        )

    def _merge(self, entries: Entries, origins: _Origins) -> Table:
        count = len(self._rows.specs)
        is_reference = _is_among(entries, origins.references)
        references = np.bincount(
            entries.rows[is_reference], entries.table[f.SQUARES][is_reference], count
        )

        # A dropped pass leaves nothing but the time of its NaNs, unless the update has its own.
        is_counted = _is_among(entries, origins.divisors)
        has_nans = (entries.table[f.NANS] + entries.table[f.POSINFS])[is_counted].any()
        is_dropped = _is_among(entries, () if has_nans else origins.dropped)
        is_kept = is_counted | is_dropped
        rows = entries.rows[is_kept]
        kept = reduction.without_values(entries.table.at(is_kept), is_dropped[is_kept])

        divisors = _looked_up(entries.origins[is_kept], origins.divisors, default=1.0)
        is_usable = (divisors > 0) & (divisors < math.inf)
        kept[f.MISSED] = ~is_usable
        divisors = np.where(is_usable, divisors, 1.0)
        reduction.divide_tensors(kept, divisors)
        kept[f.PEAK] = np.where(is_dropped[is_kept], -np.inf, peaks.divided(kept[f.PEAK], divisors))

        table = reduction.merge_groups(kept, rows, count)
        table[f.REFERENCE] = references
        table[f.MISSED][self._withheld] = 1
        self._leave_out_unknown(table)
        for interval in self.intervals:
            for row, causes in interval.misses:
                if all(own in origins.divisors or own in origins.references for own in causes):
                    table[f.MISSED][row] = 1
            for row, value in interval.scalars:
                _add_number(table.at(row), value.item() if isinstance(value, HostCopy) else value)
        return table

    def _leave_out_unknown(self, table: Table) -> None:
        """Deal with what :mod:`shardscope_hooks.kernels.native` could not tell."""
        lacks_norm = np.isnan(table[f.SQUARES] + table[f.REFERENCE])
        difficult = np.flatnonzero(lacks_norm | np.isinf(table.nonfinite_count())).tolist()
        if not difficult:
            return
        table.values[lacks_norm] = Table.blank(self._fields).values
        table[f.MISSED][lacks_norm] = 1
        self._difficult_rows.update(difficult)
        names = [f"{self._rows.specs[row].kind} {self._rows.specs[row].name}" for row in difficult]
        self._messages.warn(
            "without Triton, a tensor that is full of huge or tiny values is left out, and one"
            f" that is full of non-finite ones has no count of them: {name_some(names)}. From the"
            " next steps on, such rows take a slower path that knows both",
            key="difficult rows",
        )

    def _merge_vectors(self, entries: Entries, origins: _Origins) -> tuple[Table, Ints]:
        is_kept = _is_among(entries, origins.divisors.keys() - origins.wrongly_binned)
        rows, groups = np.unique(entries.rows[is_kept], return_inverse=True)
        return reduction.merge_groups(entries.table.at(is_kept), groups, len(rows)), rows


class _OnItsWay(Protocol):
    def is_ready(self) -> bool: ...


class _Origins(NamedTuple):
    """What is to become of the measurements of each origin."""

    divisors: dict[int, float]
    """For each origin that counts."""
    references: set[int]
    wrongly_binned: set[int]
    dropped: set[int]
    """The training passes that the update did not come from."""
    first_batch: float
    has_lost_microbatch: bool


def joined_entries(
    intervals: Sequence[Interval], fields: FieldSet, loose: Sequence[HostBuffer] = ()
) -> tuple[Entries, Entries]:
    """All scalars and all vectors, with the microbatches numbered on through the intervals.

    ``loose`` are further measurements of the last interval.
    """
    scalars, vectors = [], []
    microbatches = 0
    for interval in intervals:
        own_scalars, own_vectors = interval.accumulator.entries(
            loose if interval is intervals[-1] else ()
        )
        for field in fields.fields:
            if field.first_time_of is not None:
                own_scalars.table[field] -= clock.start_of(microbatches)
        own_scalars.table[f.PEAK] = peaks.delayed(own_scalars.table[f.PEAK], microbatches)
        microbatches += 1 + max(own.microbatch for own in interval.clocks)
        scalars.append(own_scalars)
        vectors.append(own_vectors)
    return Entries.join(fields, scalars), Entries.join(f.vector_fields(), vectors)


def training_origins(intervals: Sequence[Interval]) -> set[int]:
    """The passes in which a NaN is worth an alert: all but unused ones in eval mode."""
    origins: set[int] = set()
    for interval in intervals:
        origins.update(interval.backwards)
        origins.update(
            own.origin for own in interval.forwards if own.is_training or own.was_reached
        )
    return origins


def _is_among(entries: Entries, origins: Collection[int]) -> Mask:
    return np.isin(entries.origins, np.fromiter(origins, np.int64, len(origins)))


def _looked_up(keys: Ints, values: dict[int, float], default: float) -> Floats:
    distinct, inverse = np.unique(keys, return_inverse=True)
    return np.array([values.get(key, default) for key in distinct.tolist()], np.float64)[inverse]


def _add_number(row: Table, number: float) -> None:
    """Enough of a row for its mean, which is all that is kept of a scalar."""
    row[f.COUNT] += 1
    if math.isfinite(number):
        row[f.SUM] += number
    elif math.isnan(number):
        row[f.NANS] += 1
    else:
        row[f.POSINFS if number > 0 else f.NEGINFS] += 1
