"""Reduce any number of steps to a few hundred columns, by extremes and never by sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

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
    edges, cells = _summarised(store, lines, stat, window, columns, level)
    is_dip = np.zeros(cells.steps.shape, bool)
    if stat not in _SIGNED:
        is_dip = _has_collapsed(abs(cells.high), abs(cells.low), cells.total, cells.steps)
    steps = np.where(is_dip, cells.low_step, cells.high_step)
    values = np.where(is_dip, cells.low, cells.high)
    return Picture(edges, values.T, np.where(cells.steps > 0, steps, -1).T)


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
    return np.array([*edges, window.stop]), Extremes._make(map(np.stack, zip(*cells, strict=True)))


def reduce(
    source: Source, steps: Ints, window: range, columns: int, rows: int, stat: str
) -> Picture:
    """From every step in ``window``. ``rows`` says how much one step weighs."""
    per_column = max(-(-len(window) // columns), 1)
    block = per_column * max(_BLOCK_VALUES // (per_column * rows), 1)
    chosen, places = [], []
    for start in window[::block]:
        values, present = source(np.arange(start, min(start + block, window.stop)))
        padding = ((0, -len(values) % per_column), (0, 0))
        shape = (-1, per_column, values.shape[1])
        values, present = (
            np.pad(values, padding).reshape(shape),
            np.pad(present, padding).reshape(shape),
        )
        picks = _stand_out(values, present, dips=stat not in (*_SIGNED, "error"))
        chosen.append(np.take_along_axis(values, picks[:, None], axis=1)[:, 0])
        offsets = start + per_column * np.arange(len(picks))[:, None]
        places.append(np.where(present.any(axis=1), offsets + picks, -1))
    edges = np.array([*window[::per_column], window.stop])
    positions = np.concatenate(places).T
    return Picture(edges, np.concatenate(chosen).T, np.where(positions < 0, -1, steps[positions]))


def _stand_out(values: Floats, present: Mask, dips: bool) -> Ints:
    """In each cell: a NaN, else the largest magnitude, unless only a collapse stands out."""
    size = np.where(present, abs(values), -1.0)
    picks = size.argmax(axis=1)  # It takes the first NaN if there is one.
    if not dips:
        return np.asarray(picks)
    highest = np.take_along_axis(size, picks[:, None], axis=1)[:, 0]
    size[~present] = np.inf
    with np.errstate(over="ignore"):
        total = np.where(present, size, 0).sum(axis=1)
    collapsed = _has_collapsed(highest, size.min(axis=1), total, present.sum(axis=1))
    return np.where(collapsed, size.argmin(axis=1), picks) if collapsed.any() else np.asarray(picks)


def _has_collapsed(highest: Floats, lowest: Floats, total: Any, count: Any) -> Mask:
    with np.errstate(all="ignore"):
        mean = total / count
        return np.asarray((highest < 2 * mean) & (lowest < mean / 10) & np.isfinite(mean))
