"""Join a step's measurements, and number its microbatches among those that count.

A clock counts every call of the model. But the user knows a microbatch by its place among those
that were trained on, without the rollouts and the dropped batches between them.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from shardscope.capture.step.accumulator import Entries
from shardscope.capture.step.state import Interval
from shardscope.core import peaks
from shardscope.core.rows import RowSpec
from shardscope.core.table import Floats, Table
from shardscope_hooks import clock
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostBuffer
from shardscope_hooks.fields import FieldSet


def joined_entries(
    intervals: Sequence[Interval],
    fields: FieldSet,
    specs: Sequence[RowSpec],
    counted: Collection[int],
    loose: Sequence[HostBuffer] = (),
) -> tuple[Entries, Entries]:
    """Join the scalars and the vectors of all intervals.

    ``counted`` has the origins of the forward passes that count, and ``loose`` are further
    measurements of the last interval.
    """
    all_scalars, all_vectors = [], []
    earlier = 0
    for interval in intervals:
        scalars, vectors = interval.accumulator.entries(loose if interval is intervals[-1] else ())
        kept: list[set[int | None]] = [set() for _ in interval.clocks]
        for forward in interval.forwards:
            if forward.origin in counted:
                kept[forward.chunk].add(forward.microbatch)
        for chunk_clock, microbatches in zip(interval.clocks, kept, strict=True):
            if earlier or len(microbatches) <= chunk_clock.microbatch:
                is_kept = [number in microbatches for number in range(chunk_clock.microbatch + 1)]
                numbers = earlier + np.cumsum(is_kept) - is_kept
                rows = [row for row, spec in enumerate(specs) if spec.stage == chunk_clock.stage]
                scalars = _renumbered(scalars, rows, numbers)
        earlier += max(map(len, kept))
        all_scalars.append(scalars)
        all_vectors.append(vectors)
    return Entries.join(fields, all_scalars), Entries.join(f.vector_fields(), all_vectors)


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
