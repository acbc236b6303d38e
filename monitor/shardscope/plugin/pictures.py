"""Reduce any number of steps to a few hundred columns, by extremes and never by sampling."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.analysis import ranges, vitals
from shardscope.analysis.layers import finite_median
from shardscope.analysis.ranges import Range, Source
from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS, MergedColumns
from shardscope.core.table import Floats, Ints, Mask
from shardscope.plugin.lines import Line, Part
from shardscope.storage.reader import Store
from shardscope.storage.summaries import SPANS, Extremes

_BLOCK_VALUES = 1 << 18
_BASELINE_STEPS = 128
_NEIGHBOURS = 4  # Columns on each side of a cell that say what is usual there.
_SIGNED = ("max", "min", "mean")
_BEST_AT_ZERO = ("nan_count", "inf_count", "zero_fraction")

# Finite values score below these, since a score is a logarithm.
_ZERO_SCORE, _INFINITE_SCORE, NAN_SCORE = 1e4, 1e5, 1e6


class Picture(NamedTuple):
    """The cells of a heatmap. Its arrays are ``[line, column]``."""

    edges: Ints
    """The position of each column's first step, and one past the last column's last."""
    values: Floats
    """The value that stands out the most in each cell, exactly."""
    steps: Ints
    """The step of each cell's value, or -1 where the cell has none."""
    choices: Ints
    """The place of each cell's part among its line's parts."""
    baselines: list[Floats] | None = None
    """The usual magnitudes of each line's parts."""
    tolerances: Floats | None = None
    """The tolerance of each cell's error, in a comparison."""

    def column_bounds(self, steps: Ints) -> tuple[Ints, Ints]:
        """Each column's first step and its last. ``steps`` are all of the run's."""
        return steps[self.edges[:-1]], steps[self.edges[1:] - 1]

    def without_regular_gaps(self) -> Picture:
        """Widen each column over the empty ones after it, for a kind that is measured only at some
        steps. A gap that is longer than the others stays, since it says something.
        """
        kept = np.flatnonzero((self.steps >= 0).any(axis=0))
        widths = np.diff([0, *kept, self.steps.shape[1]])
        if len(kept) < 3 or widths.max() >= 2 * np.median(widths[1:-1]):
            return self
        edges = np.array([self.edges[0], *self.edges[kept[1:]], self.edges[-1]])
        values, steps, choices = self.values[:, kept], self.steps[:, kept], self.choices[:, kept]
        tolerances = None if self.tolerances is None else self.tolerances[:, kept]
        return Picture(edges, values, steps, choices, self.baselines, tolerances)


class Choice:
    """Chooses the part with the highest score, for each line and column."""

    def __init__(self, lines: Sequence[Line], scores: Floats) -> None:
        """``scores`` is ``[column, part]``, for all lines' parts."""
        counts = np.array([len(line.parts) for line in lines])
        self._ends = np.cumsum(counts)
        self._is_heading = counts == 0
        starts = self._ends - counts
        self.within_line: Ints = np.zeros((len(lines), len(scores)), np.int64)
        for line in np.flatnonzero(counts > 1).tolist():
            self.within_line[line] = scores[:, starts[line] : self._ends[line]].argmax(axis=1)
        self._parts = np.minimum(starts[:, None] + self.within_line, scores.shape[1] - 1)

    def take(self, array: np.ndarray) -> np.ndarray:
        """Take the chosen parts, from ``[column, part]`` to ``[line, column]``. Headings get -1."""
        taken = np.take_along_axis(array.T, self._parts, axis=0)
        taken[self._is_heading] = -1
        return taken

    def by_line(self, array: Floats) -> list[Floats]:
        """Split an array with one item for each part."""
        return np.split(array, self._ends[:-1])


def parts_of(lines: Iterable[Line]) -> list[Part]:
    return [part for line in lines for part in line.parts]


def columns_of(store: Store, parts: Sequence[Part], positions: Ints) -> MergedColumns:
    starts = np.cumsum([0, *(len(part.rows) for part in parts)])[:-1]
    rows = np.array([row for part in parts for row in part.rows], np.int64)
    return MergedColumns(store.read(positions, rows), starts)


def values_of(store: Store, parts: Sequence[Part], stat: str) -> Source:
    """A reader of the parts' values. A head or an expert has one, whatever the statistic."""
    members = {place: part for place, part in enumerate(parts) if part.member is not None}
    owners = sorted({part.rows[0] for part in members.values()})

    def source(positions: Ints) -> tuple[Floats, Mask]:
        values, present = STATISTICS[stat](columns_of(store, parts, positions))
        if not members:
            return values, present
        values = values.copy()
        by_owner = dict(zip(owners, store.read_members(positions, owners), strict=True))
        for place, ((owner,), member) in members.items():
            assert member is not None
            is_stored = member < by_owner[owner].shape[1]
            values[:, place] = by_owner[owner][:, member] if is_stored else np.nan
            present[:, place] = ~np.isnan(values[:, place])
        return values, present

    return source


def of_store(
    store: Store,
    lines: Sequence[Line],
    stat: str,
    window: range,
    columns: int,
    *,
    is_relative: bool,
) -> Picture:
    """Draw one run, over the steps at the positions in ``window``."""
    parts = parts_of(lines)
    edges, cells = extremes_of(store, parts, stat, window, columns)
    is_low = _has_collapsed(cells, stat)
    values = np.where(is_low, cells.low, cells.high)
    steps = np.where(cells.steps > 0, np.where(is_low, cells.low_step, cells.high_step), -1)

    usual = np.full(len(parts), np.nan)
    scores = np.zeros(values.shape)
    has_choices = any(len(line.parts) > 1 for line in lines)
    if is_relative or has_choices:
        usual = _baselines(store, parts, stat)
    if has_choices:
        kind = store.rows[parts[0].rows[0]].kind
        scores = np.where(steps >= 0, _scores(values, usual, kind, stat, is_relative), -np.inf)
    choice = Choice(lines, scores)
    baselines = choice.by_line(usual) if is_relative else None
    return Picture(edges, choice.take(values), choice.take(steps), choice.within_line, baselines)


def extremes_of(
    store: Store, parts: Sequence[Part], stat: str, window: range, columns: int
) -> tuple[Ints, Extremes]:
    """The edges of at most so many columns, and their extremes as ``[column, part]``.

    A long run is read from its summaries.
    """
    level = ranges.level_for(store, window.start, window.stop)
    if level is None:
        edges = even_edges(window, columns)
        return edges, _from_tables(store, parts, stat, np.arange(window.start, window.stop), edges)

    def summarised(subset: Sequence[Part], name: str) -> tuple[Ints, Extremes]:
        members, source = [part.rows for part in subset], values_of(store, subset, name)
        found = ranges.read_ranges(store, window, members, name, level, source)
        return into_columns(found, window, columns, level)

    edges, cells = summarised(parts, stat)
    members = [place for place, part in enumerate(parts) if part.member is not None]
    if members:
        # Heads and experts have no summaries. They are read at the steps of their rows' extremes.
        owners = list({Part(parts[place].rows) for place in members})
        most, fewest = summarised(owners, "max")[1], summarised(owners, "min")[1]
        steps = np.union1d(most.high_step[most.steps > 0], fewest.low_step[fewest.steps > 0])
        positions = np.searchsorted(store.steps, steps)
        read = _from_tables(store, [parts[place] for place in members], stat, positions, edges)
        for target, array in zip(cells.arrays, read.arrays, strict=True):
            target[:, members] = array
    return edges, cells


def even_edges(window: range, columns: int) -> Ints:
    per_column = max(-(-len(window) // columns), 1)
    return np.array([*window[::per_column], window.stop])


def in_blocks(positions: Ints, edges: Ints, rows: int) -> Iterator[tuple[Ints, list[slice]]]:
    """Yield as many whole columns as can be read at once: their steps' positions, and each column's
    slice of those.
    """
    bounds = np.searchsorted(positions, edges)
    longest = max(int(np.diff(bounds).max()), 1)
    count = max(_BLOCK_VALUES // (longest * rows), 1)
    for first in range(0, len(edges) - 1, count):
        block = bounds[first : first + count + 1]
        columns = [slice(start, stop) for start, stop in itertools.pairwise(block - block[0])]
        yield positions[block[0] : block[-1]], columns


def into_columns(
    found: Iterable[Range], window: range, columns: int, level: int
) -> tuple[Ints, Extremes]:
    """Join summaries until there are at most so many. Returns their edges too."""
    span = SPANS[level]
    per_column = span * -(-len(window) // (span * columns))
    edges: list[int] = []
    cells: list[Extremes] = []
    for start, extremes in found:
        if edges and start - edges[-1] < per_column:
            cells[-1].add(extremes)
        else:
            edges.append(start)
            cells.append(extremes)
    return np.array([*edges, window.stop]), Extremes.stacked(cells)


def _from_tables(
    store: Store, parts: Sequence[Part], stat: str, positions: Ints, edges: Ints
) -> Extremes:
    source, cells = values_of(store, parts, stat), []
    for block, columns in in_blocks(positions, edges, sum(len(part.rows) for part in parts)):
        values, present = source(block)
        for column in columns:
            if column.start == column.stop:
                cells.append(Extremes.empty(len(parts)))
            else:
                cells.append(
                    Extremes.of(values[column], present[column], store.steps[block[column]])
                )
    return Extremes.stacked(cells)


def _baselines(store: Store, parts: Sequence[Part], stat: str) -> Floats:
    """Each part's usual magnitude: the median over the whole run, so that zooming keeps it.

    Zeros are passed over, or a row that has been dead for long would seem to be as usual.
    """
    sampled = vitals.throughout(store, _BASELINE_STEPS)
    values, present = values_of(store, parts, stat)(sampled)
    is_seldom = present.sum(axis=0) < _BASELINE_STEPS // 4
    counts_zeros = stat in _BEST_AT_ZERO
    usual = finite_median(abs(values), present & (counts_zeros | (values != 0)))
    if is_seldom.any() and len(sampled) < len(store.steps):
        # Its kind may have an interval of its own, which the sample misses.
        seldom = [parts[place] for place in np.flatnonzero(is_seldom).tolist()]
        cells = extremes_of(store, seldom, stat, range(len(store.steps)), _BASELINE_STEPS)[1]
        means = cells.total / np.maximum(cells.steps, 1)
        usual[is_seldom] = finite_median(means, (cells.steps > 0) & (counts_zeros | (means != 0)))
    return usual


def _scores(values: Floats, usual: Floats, kind: str, stat: str, is_relative: bool) -> Floats:
    """Score how bad each cell is: a NaN is worst, then an infinity, then a fall to zero."""
    tiny = np.finfo(float).tiny
    with np.errstate(invalid="ignore"):
        scores = np.log(np.maximum(abs(values), tiny))
        if is_relative:
            scores = np.nan_to_num(scores - np.log(np.maximum(usual, tiny)))
            scores = scores if stat in _BEST_AT_ZERO else abs(scores)
        elif kind == kinds.ATTENTION_ENTROPY and stat not in _BEST_AT_ZERO:
            scores = -scores
    if stat not in (*_BEST_AT_ZERO, "min"):  # After a ReLU, the minimum is often zero.
        scores[(values == 0) & (usual > 0)] = _ZERO_SCORE
    scores[np.isinf(values)] = _INFINITE_SCORE
    scores[np.isnan(values)] = NAN_SCORE
    return np.asarray(scores)


def _has_collapsed(cells: Extremes, stat: str) -> Mask:
    """Tell a collapse from a spike in each cell that has two levels, by the cells around it."""
    if stat in _BEST_AT_ZERO:
        return np.zeros(cells.high.shape, bool)
    high, low = abs(cells.high), abs(cells.low)
    has_two_levels = low < high / 10
    if stat in _SIGNED:  # It comes near zero whenever it changes its sign.
        has_two_levels &= low == 0
    columns, lines = np.nonzero(has_two_levels)
    with np.errstate(invalid="ignore"):
        means = cells.total / cells.steps
    padded = np.pad(means, ((_NEIGHBOURS, _NEIGHBOURS), (0, 0)), constant_values=np.nan)
    offsets = np.delete(np.arange(2 * _NEIGHBOURS + 1), _NEIGHBOURS)
    around = padded[columns + offsets[:, None], lines]
    usual = np.full(means.shape, np.nan)
    # The lower of the two middle values, so that a lasting jump shows in the cell where it begins.
    usual[columns, lines] = -finite_median(-around, np.isfinite(around))
    is_ordinary = high < np.where(low == 0, 10, 2) * usual  # Only a real spike outweighs a zero.
    return np.asarray(is_ordinary & (low < usual / 10))
