"""Measurements on the host, kept apart by origin until it is known which origins count."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardscope.capture.step.measurements import NO_MEASUREMENTS, Measurements
from shardscope.core import members, peaks, reduction
from shardscope.core.table import MEMBER_FIELDS, Ints, Mask, Table
from shardscope_hooks import clock
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostBuffer
from shardscope_hooks.fields import FieldSet


@dataclass(frozen=True)
class Entries:
    """Measurements, each with the row and the origin that it belongs to."""

    rows: Ints
    origins: Ints
    table: Table

    @classmethod
    def join(cls, fields: FieldSet, parts: Sequence[Entries]) -> Entries:
        if len(parts) == 1:
            return parts[0]
        nothing = np.zeros(0, np.int64)
        values = [Table.blank(fields, 0).values, *(part.table.values for part in parts)]
        return cls(
            np.concatenate([nothing, *(part.rows for part in parts)]),
            np.concatenate([nothing, *(part.origins for part in parts)]),
            Table(fields, np.concatenate(values)),
        )

    def at(self, is_picked: Mask) -> Entries:
        return Entries(self.rows[is_picked], self.origins[is_picked], self.table.at(is_picked))

    def merged(self, same_as: Mapping[int, int]) -> Entries:
        """Merge the entries of each row and origin, after replacing some origins by others."""
        distinct, inverse = np.unique(self.origins, return_inverse=True)
        replaced = np.array([same_as.get(origin, origin) for origin in distinct.tolist()], np.int64)
        pairs = np.stack([self.rows, replaced[inverse]], axis=1)
        pairs, groups = np.unique(pairs, axis=0, return_inverse=True)
        table = reduction.merge_groups(self.table, groups.ravel(), len(pairs))
        return Entries(pairs[:, 0], pairs[:, 1], table)

    @property
    def nbytes(self) -> int:
        return self.table.values.nbytes + 2 * self.rows.nbytes


MOST_EXPERTS = 1 << 24


class AllEntries(NamedTuple):
    scalars: Entries
    vectors: Entries
    experts: Entries
    """The experts in stacked weights. Each has ``row * MOST_EXPERTS + expert`` for its row."""

    @classmethod
    def join(cls, fields: FieldSet, parts: Sequence[AllEntries]) -> AllEntries:
        return cls(
            Entries.join(fields, [part.scalars for part in parts]),
            Entries.join(f.vector_fields(), [part.vectors for part in parts]),
            Entries.join(MEMBER_FIELDS, [part.experts for part in parts]),
        )


class Accumulator:
    """The buffers that one interval's measurements are copied to.

    The gatherer's thread reads them once the step has ended. Only a step with very many tensors
    compacts them early, on the training thread, so that it does not grow with the microbatches.
    """

    def __init__(self, fields: FieldSet) -> None:
        self._fields = fields
        self._vector_fields = f.vector_fields()
        self._buffers: list[HostBuffer] = []
        self._compacted: list[AllEntries] = []
        self._singles = NO_MEASUREMENTS
        """What is left of the buffers that have been compacted: their sums, and a few slots."""
        self.loose_bytes = 0
        self.compacted_bytes = 0
        self.keeps_earliest = False
        """Whether the buffers of the first compaction are kept, for :meth:`earliest_entries`."""
        self._earliest: list[HostBuffer] = []

    def add(self, buffers: list[HostBuffer]) -> None:
        self._buffers += buffers
        self.loose_bytes += sum(buffer.nbytes for buffer in buffers)

    def is_ready(self) -> bool:
        return all(buffer.is_ready() for buffer in self._buffers)

    def entries(self, more: Sequence[HostBuffer] = ()) -> AllEntries:
        """The entries that have reached the host."""
        return self._joined([buffer for buffer in (*self._buffers, *more) if buffer.is_ready()])

    def measurements_of(self, row: int, more: Sequence[HostBuffer] = ()) -> Measurements:
        """One row's single measurements that have reached the host, and have been kept."""
        arrived = [buffer for buffer in (*self._buffers, *more) if buffer.is_ready()]
        singles = Measurements.join([self._singles, Measurements.of(arrived)])
        return singles.at(singles.rows == row)

    def earliest_entries(self) -> Entries:
        """The scalars of single tensors, from the start until the first compaction."""
        buffers = self._earliest if self._compacted else self._buffers
        if not buffers:
            return Entries.join(self._fields, [])
        return self._read_scalars(Measurements.of(buffers))

    def rows_with_nans(self, more: Sequence[HostBuffer]) -> set[int]:
        """The rows in which a NaN or +inf has reached the host since the last compaction."""
        rows: set[int] = set()
        for buffer in (*self._buffers, *more):
            if buffer.is_ready():
                slots = buffer.slots.numpy()
                counts = slots[:, f.NANS.slot] + slots[:, f.POSINFS.slot]
                if counts.any():
                    rows.update(np.asarray(buffer.labels)[counts > 0, 0].tolist())
        return rows

    def compact(self, same_as: Mapping[int, int]) -> None:
        """Merge what has arrived. ``same_as`` maps origins to others that will share their fate."""
        arrived = list(itertools.takewhile(HostBuffer.is_ready, self._buffers))
        if self.keeps_earliest and not self.compacted_bytes:
            self._earliest = arrived
        merged = AllEntries._make(entries.merged(same_as) for entries in self._joined(arrived))
        self._compacted = [merged]
        singles = Measurements.join([self._singles, Measurements.of(arrived)])
        self._singles = singles.worth_keeping(same_as)
        self._buffers = self._buffers[len(arrived) :]
        self.compacted_bytes = sum(entries.nbytes for entries in merged) + self._singles.nbytes
        self.loose_bytes = sum(buffer.nbytes for buffer in self._buffers)

    def _joined(self, buffers: list[HostBuffer]) -> AllEntries:
        parts = list(self._compacted)
        if buffers:
            singles = Measurements.of(buffers)
            scalars = self._read_scalars(singles)
            experts = _read_experts(singles, scalars)
            parts.append(AllEntries(scalars, self._read_vectors(buffers), experts))
        return parts[0] if len(parts) == 1 else AllEntries.join(self._fields, parts)

    def _read_scalars(self, singles: Measurements) -> Entries:
        rows, origins, times = singles.labels.T
        table = Table.from_slots(self._fields, singles.slots, times.astype(float))
        table[f.PEAK] = peaks.encode(table, times)
        table[f.REPEAT_SQUARES] = np.where(_are_repeats(rows, times), table[f.SQUARES], 0)
        return Entries(rows, origins, table)

    def _read_vectors(self, buffers: list[HostBuffer]) -> Entries:
        rows, origins, _ = np.concatenate([buffer.histogram_labels for buffer in buffers]).T
        table = Table.blank(self._vector_fields, len(rows))
        bins = [buffer.histograms.numpy() for buffer in buffers if buffer.histograms is not None]
        if bins:
            table[f.HISTOGRAM] = np.concatenate(bins)
        return Entries(rows, origins, table)


def _read_experts(singles: Measurements, scalars: Entries) -> Entries:
    experts = np.array([frame.expert for frame in singles.frames], np.int64)
    is_expert = experts >= 0
    if not is_expert.any():
        return Entries(experts[:0], experts[:0], Table.blank(MEMBER_FIELDS, 0))
    rows, origins, table = scalars.rows, scalars.origins, scalars.table.at(is_expert)
    squares = np.where(table.is_nonfinite(), np.inf, table[f.SQUARES])
    squares[table[f.NANS] > 0] = np.nan
    keys = rows[is_expert] * MOST_EXPERTS + experts[is_expert]
    return Entries(keys, origins[is_expert], members.table_of(table[f.COUNT], squares))


def _are_repeats(rows: Ints, times: Ints) -> Mask:
    """The measurements whose row has had an earlier one in the same forward or backward pass."""
    is_repeat = times > 0  # Weights belong to no pass.
    _, firsts = np.unique(clock.start_of_pass(times) + rows, return_index=True)
    is_repeat[firsts] = False
    return is_repeat
