"""Reduce any number of steps to a few hundred columns, by extremes and never by sampling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.analysis.compare import Pair
from shardscope.analysis.overview import finite_median
from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask
from shardscope.plugin.lines import Line, MergedColumns, members_of
from shardscope.storage.reader import Store

_BLOCK_VALUES = 1 << 18
_BASELINE_STEPS = 128
_SIGNED = ("max", "min", "mean")

Source = Callable[[Ints], tuple[Floats, Mask]]
"""For positions of steps, the values as ``[step, line]``, and which exist."""


class Picture(NamedTuple):
    edges: Ints
    """The position of each column's first step, and one past the last column's last."""
    values: Floats
    """``[line, column]``: the value that stands out the most in each cell, exactly."""
    positions: Ints
    """The position of that value's step, or -1 where the cell has none."""


def values_of(store: Store, lines: Sequence[Line], stat: str) -> Source:
    members, starts = members_of(lines)
    return lambda steps: STATISTICS[stat](MergedColumns(store.read(steps, members), starts))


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


def reduce(source: Source, first: int, stop: int, columns: int, rows: int, stat: str) -> Picture:
    """For the steps at positions ``first`` to ``stop``. ``rows`` says how much one step weighs."""
    per_column = max(-(-(stop - first) // columns), 1)
    block = per_column * max(_BLOCK_VALUES // (per_column * rows), 1)
    chosen, places = [], []
    for start in range(first, stop, block):
        values, present = source(np.arange(start, min(start + block, stop)))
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
    edges = np.append(np.arange(first, stop, per_column), stop)
    return Picture(edges, np.concatenate(chosen).T, np.concatenate(places).T)


def _stand_out(values: Floats, present: Mask, dips: bool) -> Ints:
    """In each cell: a NaN, else the largest magnitude, unless only a collapse stands out."""
    size = np.where(present, abs(values), -1.0)
    picks = size.argmax(axis=1)  # It takes the first NaN if there is one.
    if not dips:
        return np.asarray(picks)
    highest = np.take_along_axis(size, picks[:, None], axis=1)[:, 0]
    size[~present] = np.inf
    with np.errstate(all="ignore"):
        mean = np.where(present, size, 0).sum(axis=1) / present.sum(axis=1)
        collapsed = (highest < 2 * mean) & (size.min(axis=1) < mean / 10)
    return np.where(collapsed, size.argmin(axis=1), picks) if collapsed.any() else np.asarray(picks)
