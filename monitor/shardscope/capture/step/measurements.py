"""Single measurements, which are kept beside their sums in case an alert asks for a position."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.core.positions import Extent, Position
from shardscope.core.table import Floats, Ints, Mask
from shardscope_hooks import clock
from shardscope_hooks import columns as c
from shardscope_hooks.buffers import HostBuffer, Labels
from shardscope_hooks.pieces import Frame


@dataclass(frozen=True)
class Measurements:
    """Slots as the kernels have written them, each with its label and its frame."""

    labels: Labels
    slots: Floats
    frames: Sequence[Frame]

    @classmethod
    def of(cls, buffers: Sequence[HostBuffer]) -> Measurements:
        return cls.join([cls(part.labels, part.slots.numpy(), part.frames) for part in buffers])

    @classmethod
    def join(cls, parts: Sequence[Measurements]) -> Measurements:
        parts = [part for part in parts if len(part.labels)]
        if len(parts) < 2:
            return parts[0] if parts else NO_MEASUREMENTS
        return cls(
            np.concatenate([part.labels for part in parts]),
            np.concatenate([part.slots for part in parts]),
            [frame for part in parts for frame in part.frames],
        )

    @property
    def rows(self) -> Ints:
        return self.labels[:, 0]

    @property
    def origins(self) -> Ints:
        return self.labels[:, 1]

    @property
    def times(self) -> Ints:
        return self.labels[:, 2]

    @property
    def microbatches(self) -> Ints:
        """Each one's microbatch among all that were run, including those that do not count."""
        return self.times // clock.start_of(1)

    @property
    def nbytes(self) -> int:
        return self.labels.nbytes + self.slots.nbytes

    def is_nonfinite(self) -> Mask:
        return np.isinf(c.sizes_at_index(self.slots))

    def at(self, is_picked: Mask) -> Measurements:
        frames = list(itertools.compress(self.frames, is_picked.tolist()))
        return Measurements(self.labels[is_picked], self.slots[is_picked], frames)

    def worth_keeping(self, same_as: Mapping[int, int]) -> Measurements:
        """Keep the microbatches that an alert can name: for each row and origin the first, the
        largest, and the first that is not finite. ``same_as`` replaces some origins by others.
        """
        labels = self.labels.copy()
        labels[:, 1] = [same_as.get(origin, origin) for origin in self.origins.tolist()]
        groups = np.unique(labels[:, :2], axis=0, return_inverse=True)[1].ravel()
        with np.errstate(all="ignore"):
            mean_squares = self.slots[:, c.SQUARES] / self.slots[:, c.COUNT]
        passes, is_kept = clock.start_of_pass(self.times), np.zeros(len(labels), bool)
        for key in (self.times, -mean_squares, ~self.is_nonfinite()):
            order = np.lexsort((self.times, key, groups))
            best_of_group = order[np.unique(groups[order], return_index=True)[1]]
            is_kept |= passes == passes[best_of_group][groups]
        return Measurements(labels, self.slots, self.frames).at(is_kept)

    def position(self, is_nonfinite: bool) -> Position | None:
        """Find the first non-finite element of one row's measurements, or the largest."""
        if not len(self.labels) or self.is_nonfinite().any() != is_nonfinite:
            return None
        sizes, starts = c.sizes_at_index(self.slots), [frame.start for frame in self.frames]
        best = int(np.lexsort((np.array(starts), self.times, -sizes))[0])
        pieces = self.at((self.labels == self.labels[best]).all(axis=1))
        shape = self.frames[best].shape
        # An extension may have measured a tensor in parts, without saying where each one lies.
        if shape is None or pieces.slots[:, c.COUNT].sum() != math.prod(shape):
            return None
        index = starts[best] + int(self.slots[best, c.INDEX])
        element = tuple(map(int, np.unravel_index(index, shape)))
        return Position(element, tuple(shape), _extent(pieces.slots, shape))


NO_MEASUREMENTS = Measurements(np.zeros((0, 3), np.int64), np.zeros((0, c.SLOT_WIDTH)), ())


def _extent(slots: Floats, shape: tuple[int, ...]) -> Extent:
    """Judge the extent from the slots of one tensor's pieces."""
    nonfinite, count = slots[:, c.NANS : c.NEGINFS + 1].sum(), math.prod(shape)
    if nonfinite:
        in_element, needed = 1.0, nonfinite
    else:
        with np.errstate(over="ignore"):
            in_element = slots[:, c.EXTREMES].max() ** 2
        needed = c.MOST * slots[:, c.SQUARES].sum()
    if not 0 < needed < math.inf:
        return Extent.UNKNOWN
    if in_element >= needed:
        return Extent.ELEMENT
    if nonfinite == count:
        return Extent.ALL
    if shape[-1] in (1, count):  # The one token, or the one channel, is the whole tensor.
        return Extent.SPREAD
    if len(slots) > 1 or slots[0, c.IN_TOKEN] == c.NOT_READ:
        return Extent.UNKNOWN
    if slots[0, c.IN_TOKEN] >= needed:
        return Extent.TOKEN
    return Extent.CHANNEL if slots[0, c.IN_CHANNEL] >= needed else Extent.SPREAD
