"""Reduce any number of steps to a few hundred columns, by extremes and never by sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscope.analysis.compare import Pair
from shardscope.analysis.overview import finite_median
from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS, MergedColumns
from shardscope.core.table import Floats, Ints, Mask
from shardscope.plugin.lines import Line, members_of
from shardscope.storage import ranges
from shardscope.storage.extremes import Extremes
from shardscope.storage.ranges import Source
from shardscope.storage.reader import Store
from shardscope.storage.summaries import SPANS

_BLOCK_VALUES = 1 << 18
_BASELINE_STEPS = 128
_CURVE_POINTS = 300
_NEIGHBOURS = 4  # Columns on each side of a cell that say what is usual there.
_SIGNED = ("max", "min", "mean")

Curve = list[tuple[int, float]]
"""Steps and values, in order."""


class Picture(NamedTuple):
    edges: Ints
    """The position of each column's first step, and one past the last column's last."""
    values: Floats
    """``[line, column]``: the value that stands out the most in each cell, exactly."""
    steps: Ints
    """That value's step, or -1 where the cell has none."""


def columns_of(store: Store, lines: Sequence[Line], positions: Ints) -> MergedColumns:
    members, starts = members_of(lines)
    return MergedColumns(store.read(positions, members), starts)


def values_of(store: Store, lines: Sequence[Line], stat: str) -> Source:
    return lambda positions: STATISTICS[stat](columns_of(store, lines, positions))


def errors_of(pair: Pair, lines: Sequence[Line], kind: str) -> Source:
    """Each line's largest relative error, as ``shardscope compare`` finds it."""
    members, starts = members_of(lines)
    rows = np.unique(members)
    if kind not in kinds.FORWARD:
        rows = np.flatnonzero([row.kind == kind for row in pair.rows])
    places = np.searchsorted(rows, members)

    def source(steps: Ints) -> tuple[Floats, Mask]:
        errors = pair.errors(steps, rows)
        # In proportion to each one's own tolerance, so that one colour marks the threshold.
        shares = [own / errors.limits.of(stat) for stat, own in errors.by_stat.items()]
        worst = (np.maximum.reduce(shares) * pair.tolerance)[:, places]
        present = np.logical_or.reduceat(errors.in_both[:, places], starts, axis=1)
        return np.maximum.reduceat(worst, starts, axis=1), present

    return source


def baselines(source: Source, steps: int) -> Floats:
    """Each line's usual magnitude: the median over the whole run, so that zooming keeps it."""
    values, present = source(np.unique(np.linspace(0, steps - 1, _BASELINE_STEPS).astype(np.int64)))
    return finite_median(abs(values), present)


def of_store(
    store: Store, lines: Sequence[Line], stat: str, window: range, columns: int
) -> Picture:
    """For the steps at the positions in ``window``. A long run is read from its summaries."""
    level = ranges.level_for(store, window.start, window.stop)
    if level is None:
        rows = len(members_of(lines)[0])
        return reduce(values_of(store, lines, stat), store.steps, window, columns, rows, stat)
    return _picture(*_summarised(store, lines, stat, window, columns, level), stat)


def curves(store: Store, line: Line, stats: Sequence[str], window: range) -> dict[str, Curve]:
    """For each statistic, the two extremes of each stretch of steps."""
    level = ranges.level_for(store, window.start, window.stop)
    found = {}
    if level is None:
        columns = columns_of(store, [line], np.arange(window.start, window.stop))
        for stat in stats:
            found[stat] = _thinned(
                *STATISTICS[stat](columns), store.steps[window.start : window.stop]
            )
        return found
    for stat in stats:
        cells = _summarised(store, [line], stat, window, _CURVE_POINTS, level)[1].at(slice(None), 0)
        cells = cells.at(cells.steps > 0)
        points = dict(zip(cells.low_step.tolist(), cells.low.tolist(), strict=True))
        points.update(zip(cells.high_step.tolist(), cells.high.tolist(), strict=True))
        found[stat] = sorted(points.items())
    return found


def _thinned(values: Floats, present: Mask, steps: Ints) -> Curve:
    values, steps = values[present], steps[present[:, 0]]
    stretches = np.array_split(np.arange(len(values)), min(_CURVE_POINTS, len(values)) or 1)
    kept = {int(s[pick(values[s])]) for s in stretches if len(s) for pick in (np.argmin, np.argmax)}
    return [(int(steps[index]), float(values[index])) for index in sorted(kept)]


def _summarised(
    store: Store, lines: Sequence[Line], stat: str, window: range, columns: int, level: int
) -> tuple[Ints, Extremes]:
    """The edges of at most so many columns, and their extremes as ``[column, line]``."""
    span = SPANS[level]
    per_column = span * -(-len(window) // (span * columns))
    members, source = [line.members for line in lines], values_of(store, lines, stat)
    edges: list[int] = []
    cells: list[Extremes] = []
    for start, extremes in ranges.read_ranges(store, window, members, stat, level, source):
        if edges and start - edges[-1] < per_column:
            cells[-1].add(extremes)
        else:
            edges.append(start)
            cells.append(extremes)
    return np.array([*edges, window.stop]), Extremes.stacked(cells)


def reduce(
    source: Source, steps: Ints, window: range, columns: int, rows: int, stat: str
) -> Picture:
    """From every step in ``window``. ``rows`` says how much one step weighs."""
    per_column = max(-(-len(window) // columns), 1)
    block = per_column * max(_BLOCK_VALUES // (per_column * rows), 1)
    cells = []
    for start in window[::block]:
        positions = np.arange(start, min(start + block, window.stop))
        values, present = source(positions)
        for first in range(0, len(positions), per_column):
            own = slice(first, first + per_column)
            cells.append(Extremes.of(values[own], present[own], steps[positions[own]]))
    edges = np.array([*window[::per_column], window.stop])
    return _picture(edges, Extremes.stacked(cells), stat)


def _picture(edges: Ints, cells: Extremes, stat: str) -> Picture:
    """In each cell: a NaN, else the largest magnitude, unless only a collapse stands out."""
    values, steps = cells.high, cells.high_step
    if stat not in (*_SIGNED, "error"):
        has_collapsed = _has_collapsed(cells)
        values = np.where(has_collapsed, cells.low, values)
        steps = np.where(has_collapsed, cells.low_step, steps)
    return Picture(edges, values.T, np.where(cells.steps > 0, steps, -1).T)


def _has_collapsed(cells: Extremes) -> Mask:
    """A cell with two levels may hold a spike or a collapse. The cells around it tell which."""
    high, low = abs(cells.high), abs(cells.low)
    columns, lines = np.nonzero(low < high / 10)
    with np.errstate(invalid="ignore"):
        means = cells.total / cells.steps
    padded = np.pad(means, ((_NEIGHBOURS, _NEIGHBOURS), (0, 0)), constant_values=np.nan)
    offsets = np.delete(np.arange(2 * _NEIGHBOURS + 1), _NEIGHBOURS)
    around = padded[columns + offsets[:, None], lines]
    usual = np.full(means.shape, np.nan)
    # The lower of the two middle values, so that a lasting jump shows in the cell where it begins.
    usual[columns, lines] = -finite_median(-around, np.isfinite(around))
    return np.asarray((high < 2 * usual) & (low < usual / 10))
