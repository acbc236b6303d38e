"""Measurements on the host, kept apart by origin until it is known which origins count."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.core import peaks, reduction
from shardscope.core.table import Ints, Mask, Table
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


class Accumulator:
    """The buffers that one interval's measurements are copied to.

    The gatherer's thread reads them once the step has ended. Only a step with very many tensors
    compacts them early, on the training thread, so that it does not grow with the microbatches.
    """

    def __init__(self, fields: FieldSet) -> None:
        self._fields = fields
        self._vector_fields = f.vector_fields()
        self._buffers: list[HostBuffer] = []
        self._compacted: list[tuple[Entries, Entries]] = []
        """The scalars and the vectors of the buffers that have been compacted."""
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

    def entries(self, more: Sequence[HostBuffer] = ()) -> tuple[Entries, Entries]:
        """The scalars and the vectors that have reached the host."""
        return self._joined([buffer for buffer in (*self._buffers, *more) if buffer.is_ready()])

    def earliest_entries(self) -> Entries:
        """The scalars of single tensors, from the start until the first compaction."""
        buffers = self._earliest if self._compacted else self._buffers
        return self._read_scalars(buffers) if buffers else Entries.join(self._fields, [])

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
        scalars, vectors = (entries.merged(same_as) for entries in self._joined(arrived))
        self._compacted = [(scalars, vectors)]
        self._buffers = self._buffers[len(arrived) :]
        self.compacted_bytes = scalars.nbytes + vectors.nbytes
        self.loose_bytes = sum(buffer.nbytes for buffer in self._buffers)

    def _joined(self, buffers: list[HostBuffer]) -> tuple[Entries, Entries]:
        parts = list(self._compacted)
        if buffers:
            parts.append((self._read_scalars(buffers), self._read_vectors(buffers)))
        return (
            Entries.join(self._fields, [scalars for scalars, _ in parts]),
            Entries.join(self._vector_fields, [vectors for _, vectors in parts]),
        )

    def _read_scalars(self, buffers: list[HostBuffer]) -> Entries:
        rows, origins, times = np.concatenate([buffer.labels for buffer in buffers]).T
        slots = np.concatenate([buffer.slots.numpy() for buffer in buffers])
        table = Table.from_slots(self._fields, slots, times.astype(float))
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


def _are_repeats(rows: Ints, times: Ints) -> Mask:
    """The measurements whose row has had an earlier one in the same forward or backward pass."""
    is_repeat = times > 0  # Weights belong to no pass.
    _, firsts = np.unique(clock.start_of_pass(times) + rows, return_index=True)
    is_repeat[firsts] = False
    return is_repeat
