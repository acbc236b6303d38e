"""Join a step's measurements, and number its microbatches among those that count.

A clock counts every call of the model. But the user knows a microbatch by its place among those
that were trained on, without the rollouts and the dropped batches between them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.capture.step.accumulator import AllEntries, Entries
from shardscope.capture.step.measurements import Measurements
from shardscope.capture.step.state import Interval
from shardscope.core import peaks
from shardscope.core.rows import RowSpec
from shardscope.core.steps import MicrobatchSize
from shardscope.core.table import Floats, Ints, Table
from shardscope_hooks import clock
from shardscope_hooks import columns as c
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostBuffer
from shardscope_hooks.fields import FieldSet


class NumberedInterval(NamedTuple):
    interval: Interval
    numbers: list[list[int]]
    """The user's number for each microbatch of a clock, as ``[chunk][microbatch]``. One that does
    not count has the number of the next that does.
    """
    loose: Sequence[HostBuffer]


class Microbatches:
    """A step's intervals, with the user's number for each of their microbatches."""

    def __init__(
        self,
        intervals: Sequence[Interval],
        counted: Collection[int],
        loose: Sequence[HostBuffer] = (),
    ) -> None:
        """``counted`` has the origins of the forward passes that count, and ``loose`` has further
        measurements of the last interval.
        """
        self.counted = counted
        self.intervals: list[NumberedInterval] = []
        earlier = 0
        for interval in intervals:
            kept: list[set[int | None]] = [set() for _ in interval.clocks]
            for forward in interval.forwards:
                if forward.origin in counted:
                    kept[forward.chunk].add(forward.microbatch)
            by_chunk = []
            for chunk_clock, microbatches in zip(interval.clocks, kept, strict=True):
                is_kept = [number in microbatches for number in range(chunk_clock.microbatch)]
                by_chunk.append(list(itertools.accumulate(is_kept, initial=earlier)))
            more = loose if interval is intervals[-1] else ()
            self.intervals.append(NumberedInterval(interval, by_chunk, more))
            earlier += max(map(len, kept))

    def entries(self, fields: FieldSet, specs: Sequence[RowSpec]) -> AllEntries:
        """Join the entries of all intervals."""
        parts = []
        for interval, by_chunk, loose in self.intervals:
            entries = interval.accumulator.entries(loose)
            scalars = entries.scalars
            for chunk, numbers in zip(interval.clocks, by_chunk, strict=True):
                if numbers != list(range(len(numbers))):
                    rows = [row for row, spec in enumerate(specs) if spec.stage == chunk.stage]
                    scalars = _renumbered(scalars, rows, np.array(numbers))
            parts.append(entries._replace(scalars=scalars))
        return parts[0] if len(parts) == 1 else AllEntries.join(fields, parts)

    def measurements(self, row: int, stage: int, microbatch: int | None) -> Measurements:
        """A row's single measurements in the microbatch of that number, or with None in all."""
        found = []
        for singles, numbers in self._numbered_measurements(row, stage):
            found.append(singles if microbatch is None else singles.at(numbers == microbatch))
        return Measurements.join(found)

    def sizes(self, row: int, stage: int) -> list[MicrobatchSize]:
        """A row's size in each microbatch that counts, and whose measurements are still there."""
        sizes = []
        for singles, numbers in self._numbered_measurements(row, stage):
            is_counted = np.isin(singles.origins, list(self.counted))
            for number in np.unique(numbers[is_counted]).tolist():
                slots = singles.slots[is_counted & (numbers == number)]
                elements = float(slots[:, c.COUNT].sum())
                rms = math.sqrt(slots[:, c.SQUARES].sum() / elements)
                sizes.append(MicrobatchSize(number, rms, elements))
        return sizes

    def _numbered_measurements(self, row: int, stage: int) -> Iterator[tuple[Measurements, Ints]]:
        """Yield a row's single measurements in each interval, and their microbatches' numbers."""
        for interval, by_chunk, loose in self.intervals:
            singles = interval.accumulator.measurements_of(row, loose)
            stages = [chunk.stage for chunk in interval.clocks]
            numbers = np.array(by_chunk[stages.index(stage) if stage in stages else 0])
            yield singles, numbers[np.minimum(singles.microbatches, len(numbers) - 1)]


def _renumbered(entries: Entries, rows: Sequence[int], numbers: Floats) -> Entries:
    """Give the measurements of some rows in each microbatch ``m`` to ``numbers[m]``."""
    table: Table = entries.table.copy()
    is_chosen = np.isin(entries.rows, rows)

    def delays(microbatches: Floats) -> Floats:
        old = np.minimum(microbatches, len(numbers) - 1).astype(np.int64)
        return np.asarray(numbers[old] - old)

    for field in f.NONFINITE_NAMES:
        has_time = is_chosen & (-np.inf < table[field]) & (table[field] < 0)
        microbatches = -table[field][has_time] // clock.start_of(1)
        table[field][has_time] -= delays(microbatches) * clock.start_of(1)
    has_peak = is_chosen & np.isfinite(table[f.PEAK])
    old_peaks = table[f.PEAK][has_peak]
    table[f.PEAK][has_peak] = peaks.delayed(old_peaks, delays(peaks.microbatches_of(old_peaks)))
    return Entries(entries.rows, entries.origins, table)
