"""Summaries: the extremes of every statistic and row, for ranges of an attempt's stored steps.

The tab shows a layer's weights as one line. Its extremes do not follow from those of its members,
so each such layer is summarised too, and so is the total gradient norm.
"""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any, Final, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.core import kinds
from shardscope.core.patterns import layer_around
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS, Columns, MergedColumns, total_gradient_norm
from shardscope.core.table import Floats, Ints, Mask, grown
from shardscope.storage import events
from shardscope.storage import format as stored
from shardscope_hooks.fields import Field

SPANS: Final = (32, 320, 3200, 32000)
"""The steps in a summary of each level."""
GRADIENT_NORM: Final = "gradient_norm"
"""The name of the total gradient norm, whose summaries have a single row."""
STATS: Final = (
    *("max", "min", "mean", "norm", "rms", "absmax", "zero_fraction"),
    *("nan_count", "inf_count", "count", "ratio", "std", "kurtosis"),
    GRADIENT_NORM,
)
"""The summarised statistics. The index knows each by its place here, so new ones go last."""
_HELD_ROWS = 8192
"""A small model's steps are summarised several at once, which takes hardly longer than one."""
_FIRST_STEP = struct.Struct("<q")


class Extremes(NamedTuple):
    """The values of largest and smallest magnitude in a range of steps, exact and signed.

    All arrays have one shape, whose last axis is that of rows.
    """

    high: Floats
    """The value of the largest magnitude, or the first NaN if there is one."""
    high_step: Ints
    low: Floats
    low_step: Ints
    total: npt.NDArray[np.float32]
    """The sum of the magnitudes, which tells whether an extreme stands out."""
    steps: npt.NDArray[np.int32]
    """The number of steps that had a value. Where none had, the other arrays hold zeros."""

    @classmethod
    def empty(cls, *shape: int) -> Extremes:
        types = (np.float64, np.int64, np.float64, np.int64, np.float32, np.int32)
        return cls._make(np.zeros(shape, dtype) for dtype in types)

    @classmethod
    def of(cls, values: Floats, present: Mask, steps: Ints) -> Extremes:
        """Reduce ``[step, row]`` values over their steps."""
        rows = np.arange(values.shape[1])
        sizes = abs(values)
        highest = np.where(present, sizes, -1.0).argmax(axis=0)  # It takes the first NaN.
        lowest = np.where(present, np.fmin(sizes, np.finfo(float).max), np.inf).argmin(axis=0)
        has_values = present.any(axis=0)
        with np.errstate(over="ignore"):
            total = np.where(present, sizes, 0).sum(axis=0).astype(np.float32)
        return cls(
            np.where(has_values, values[highest, rows], 0),
            np.where(has_values, steps[highest], 0),
            np.where(has_values, values[lowest, rows], 0),
            np.where(has_values, steps[lowest], 0),
            total,
            present.sum(axis=0, dtype=np.int32),
        )

    @classmethod
    def stacked(cls, ranges: Sequence[Extremes]) -> Extremes:
        """Stack ranges along a new first axis."""
        return cls._make(map(np.stack, zip(*ranges, strict=True)))

    def add_steps(self, values: Floats, present: Mask, steps: Ints) -> None:
        """Take in the ``[step, row]`` values of later steps."""
        if len(steps) > 1:
            self.add(Extremes.of(values, present, steps))
            return
        with np.errstate(over="ignore"):
            sizes = np.where(present[0], abs(values[0]), 0).astype(np.float32)
        self.add(Extremes(values[0], steps[0], values[0], steps[0], sizes, present[0]))

    def add(self, later: Extremes) -> None:
        """Take in a later range of steps."""
        has_values, is_first = later.steps > 0, self.steps == 0
        # Written with negations, so that a NaN comes out highest, and never lowest.
        is_higher = ~(abs(later.high) <= abs(self.high)) & ~np.isnan(self.high)
        is_lower = ~(abs(later.low) >= abs(self.low)) & ~np.isnan(later.low)
        is_higher = has_values & (is_higher | is_first)
        is_lower = has_values & (is_lower | is_first)
        np.copyto(self.high, later.high, where=is_higher)
        np.copyto(self.high_step, later.high_step, where=is_higher)
        np.copyto(self.low, later.low, where=is_lower)
        np.copyto(self.low_step, later.low_step, where=is_lower)
        with np.errstate(over="ignore"):
            np.add(self.total, later.total, out=self.total)
        np.add(self.steps, later.steps, out=self.steps)

    @property
    def arrays(self) -> tuple[npt.NDArray[Any], ...]:
        return self

    def at(self, *index: Any) -> Extremes:
        return Extremes._make(array[index] for array in self)

    def widened(self, rows: int) -> Extremes:
        """Copy the extremes, with room for at least ``rows`` rows."""
        *leading, width = self.steps.shape
        if width >= rows:
            return self
        wider = Extremes.empty(*leading, rows)
        for target, array in zip(wider.arrays, self.arrays, strict=True):
            target[..., :width] = array
        return wider


class EncodedSummary(NamedTuple):
    level: int
    stat: int
    first_step: int
    last_step: int
    record: bytes


class Summary(NamedTuple):
    """One statistic, over one range of steps."""

    rows: Extremes
    layers: Extremes
    first_members: Ints
    """The lowest id among each layer's rows, by which the layer is known."""


def pack_summary(summary: Summary, first_step: int) -> bytes:
    parts = [_FIRST_STEP.pack(first_step)]
    for extremes in (summary.rows, summary.layers):
        high_step, low_step = (
            np.where(extremes.steps > 0, steps - first_step, 0)
            for steps in (extremes.high_step, extremes.low_step)
        )
        columns = extremes._replace(high_step=high_step, low_step=low_step)
        parts.append(stored.pack_columns(len(extremes.steps), columns))
    parts.append(stored.pack_columns(len(summary.first_members), [summary.first_members]))
    return b"".join(parts)


class PackedSummary:
    """A stored summary, of which only the rows that are asked for are unpacked."""

    def __init__(self, body: memoryview) -> None:
        [self._first_step] = _FIRST_STEP.unpack_from(body)
        width = len(Extremes._fields)
        self.row_count, self._rows, rest = stored.unpack_columns(body[_FIRST_STEP.size :], width)
        self.layer_count, self._layers, rest = stored.unpack_columns(rest, width)
        count, [members], _ = stored.unpack_columns(rest, 1)
        if count != self.layer_count:
            raise ValueError("its layers have no names")
        self.first_members: Ints = np.zeros(count, np.int64)
        if members is not None:
            self.first_members[:] = members

    def select(self, ids: Ints, is_layer: np.ndarray) -> Extremes:
        """Unpack rows by id, and layers by their first member's id. An id of -1 gives no value."""
        result = Extremes.empty(len(ids))
        self._fill(result, self._rows, ~is_layer & (ids >= 0) & (ids < self.row_count), ids)
        if self.layer_count and is_layer.any():
            places = np.searchsorted(self.first_members, ids).clip(max=self.layer_count - 1)
            self._fill(result, self._layers, is_layer & (self.first_members[places] == ids), places)
        return result

    def whole(self) -> Summary:
        parts = []
        for columns, count in ((self._rows, self.row_count), (self._layers, self.layer_count)):
            parts.append(Extremes.empty(count))
            self._fill(parts[-1], columns, np.ones(count, bool), np.arange(count))
        return Summary(parts[0], parts[1], self.first_members)

    def _fill(
        self, result: Extremes, columns: Sequence[stored.Column], where: np.ndarray, places: Ints
    ) -> None:
        places = places[where]
        for target, column in zip(result.arrays, columns, strict=True):
            if column is not None:
                target[where] = column[places]
        result.high_step[where] += self._first_step
        result.low_step[where] += self._first_step


class Summariser:
    """Builds the summaries from an attempt's stored steps, in order, with rows in order of id."""

    def __init__(self, has_moments: bool) -> None:
        of_rows = [name for name in STATS if name != GRADIENT_NORM]
        self._stats = [name for name in of_rows if has_moments or not STATISTICS[name].moments]
        self._gradients: Ints = np.zeros(0, np.int64)
        """The ids of the weights' gradients."""
        self._gradient_norm = Extremes.empty(1)
        self._layer_numbers: dict[tuple[str, str], int] = {}
        self._layer_of: Ints = np.zeros(0, np.int64)
        """The number of each row's layer, or -1."""
        self._members = self._starts = self._layer_of
        """The ids of all layers' rows, one layer after the other, and where each layer's begin."""
        self._steps = 0
        self._held: list[tuple[int, Mapping[Field, Floats], float]] = []
        """The arguments of :meth:`add` that have not been taken in yet."""
        self._first_steps = [0] * len(SPANS)
        self._rows = self._layers = Extremes.empty(len(self._stats), 0)
        """The extremes since the last summary, as ``[statistic, row or layer]``."""
        self._longer: dict[tuple[int, str], bytes] = {}
        """The unfinished summaries by level and statistic. Packed, they take a third of the room.
        """

    def take_rows(self, by_id: Sequence[Row | None]) -> None:
        self._take_in_held()
        known = len(self._layer_of)
        self._layer_of = grown(self._layer_of, len(by_id), -1)
        gradients = []
        for number, row in enumerate(by_id[known:], start=known):
            if row is not None and row.kind == kinds.WEIGHT_GRAD:
                gradients.append(number)
            if row is not None and row.kind not in kinds.FLOWING:
                layer = layer_around(row.name)
                if layer is not None:
                    numbers = self._layer_numbers
                    self._layer_of[number] = numbers.setdefault((row.kind, layer), len(numbers))
        self._gradients = np.concatenate([self._gradients, np.array(gradients, np.int64)])
        members = np.flatnonzero(self._layer_of >= 0)
        self._members = members[np.argsort(self._layer_of[members], kind="stable")]
        layers = np.arange(len(self._layer_numbers))
        self._starts = np.searchsorted(self._layer_of[self._members], layers)
        if len(by_id) > self._rows.steps.shape[1]:  # With room to spare, since more may follow.
            self._rows = self._rows.widened(len(by_id) + known // 8)
        self._layers = self._layers.widened(len(layers))

    def add(
        self, step: int, columns: Mapping[Field, Floats], unclipped_norm: float
    ) -> list[EncodedSummary]:
        """Add a step, and return the summaries that it completes. An unknown norm is NaN."""
        for level, span in enumerate(SPANS):
            if self._steps % span == 0:
                self._first_steps[level] = step
        self._steps += 1
        self._held.append((step, columns, unclipped_norm))
        is_complete = self._steps % SPANS[0] == 0
        if is_complete or len(self._held) * len(self._layer_of) >= _HELD_ROWS:
            self._take_in_held()
        return self._finish(step) if is_complete else []

    def _take_in_held(self) -> None:
        if not self._held:
            return
        numbers, tables, norms = zip(*self._held, strict=True)
        self._held = []
        steps = np.array(numbers)
        columns = {field: np.stack([table[field] for table in tables]) for field in tables[0]}
        self._add(self._rows.at(slice(None), slice(len(self._layer_of))), columns, steps)
        if len(self._starts):
            members = {field: column[:, self._members] for field, column in columns.items()}
            self._add(self._layers, MergedColumns(members, self._starts), steps)
        gradients = {field: column[:, self._gradients] for field, column in columns.items()}
        norm, is_known = total_gradient_norm(gradients, np.array(norms))
        self._gradient_norm.add_steps(norm[:, None], is_known[:, None], steps)

    def _add(self, extremes: Extremes, columns: Columns, steps: Ints) -> None:
        for number, name in enumerate(self._stats):
            if not (STATISTICS[name].moments and isinstance(columns, MergedColumns)):
                extremes.at(number).add_steps(*STATISTICS[name](columns), steps)

    def _finish(self, step: int) -> list[EncodedSummary]:
        finished = []
        for number, name in enumerate(self._stats):
            rows = self._rows.at(number, slice(len(self._layer_of)))
            summary = Summary(rows, self._layers.at(number), self._members[self._starts])
            finished += self._encode(name, summary, step)
        total = Summary(self._gradient_norm, Extremes.empty(0), np.zeros(0, np.int64))
        finished += self._encode(GRADIENT_NORM, total, step)
        for array in (*self._rows, *self._layers, *self._gradient_norm):
            array.fill(0)
        return finished

    def _encode(self, name: str, summary: Summary, step: int) -> list[EncodedSummary]:
        """Encode a finished summary of level 0, and the longer ones that it completes."""
        finished = []
        for level, span in enumerate(SPANS):
            if (level, name) in self._longer:
                summary = _extended(self._longer.pop((level, name)), summary)
            body = pack_summary(summary, self._first_steps[level])
            if self._steps % span:
                self._longer[level, name] = body
                break
            record = events.record(stored.payload(stored.SUMMARY, step, body))
            stat = STATS.index(name)
            finished.append(EncodedSummary(level, stat, self._first_steps[level], step, record))
        return finished


def _extended(packed: bytes, later: Summary) -> Summary:
    earlier = PackedSummary(memoryview(packed)).whole()
    rows = earlier.rows.widened(len(later.rows.steps))
    layers = earlier.layers.widened(len(later.layers.steps))
    rows.add(later.rows)
    layers.add(later.layers)
    return Summary(rows, layers, later.first_members)
