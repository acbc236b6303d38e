"""The loss, the learning rate and the gradient norm of some of a run's steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.analysis import ranges
from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS, total_gradient_norm
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.reader import Store


class Series(NamedTuple):
    values: Floats
    present: Mask


class Vitals(NamedTuple):
    steps: Ints
    loss: Series
    learning_rate: Series
    gradient_norm: Series
    """The total gradient norm, from before clipping where that is known."""


class VitalRows(NamedTuple):
    """The positions of the rows that the vitals come from."""

    loss: int | None
    learning_rate: int | None
    gradients: list[int]


def find_rows(store: Store) -> VitalRows:
    scalars = {row.name: n for n, row in enumerate(store.rows) if row.kind == kinds.SCALAR}
    loss = scalars.get(kinds.LOSS)
    if loss is None:
        loss = next((n for name, n in scalars.items() if kinds.LOSS in name.lower()), None)
    gradients = store.rows_of(kinds.WEIGHT_GRAD).tolist()
    return VitalRows(loss, scalars.get(kinds.LEARNING_RATE), gradients)


def read_vitals(store: Store, positions: Ints) -> Vitals:
    """Read the vitals at these positions of steps, with one read of each table."""
    rows, count = find_rows(store), len(positions)
    loss, rate, norm = (Series(np.zeros(count), np.zeros(count, bool)) for _ in range(3))
    scalars = {rows.loss: loss, rows.learning_rate: rate}
    scalars.pop(None, None)
    for part, columns in store.blocks(positions, np.array([*scalars, *rows.gradients], np.int64)):
        means, present = STATISTICS["mean"](columns.of_rows(slice(len(scalars))))
        for place, series in enumerate(scalars.values()):
            series.values[part], series.present[part] = means[:, place], present[:, place]
        gradients = columns.of_rows(slice(len(scalars), None))
        total = total_gradient_norm(gradients, columns.unclipped_norms)
        norm.values[part], norm.present[part] = total
    return Vitals(store.steps[positions], loss, rate, norm)


def nonfinite_loss_step(store: Store) -> int | None:
    """A step whose loss is NaN or infinite, from the earliest range of steps that has any."""
    row = find_rows(store).loss
    if row is None:
        return None

    def read(positions: Ints) -> tuple[Floats, Mask]:
        return STATISTICS["mean"](store.read(positions, np.array([row])))

    window = range(len(store.steps))
    level = ranges.level_for(store, 0, len(window)) or 0
    for _, extremes in ranges.read_ranges(store, window, [[row]], "mean", level, read):
        if not np.isfinite(extremes.high[0]):
            return int(extremes.high_step[0])
    return None


def around(store: Store, step: int) -> Ints:
    """The positions of some steps that lead up to one, ever closer, and of a few after it."""
    position = int(np.searchsorted(store.steps, step))
    return _within(store, position + np.array([-50, -10, -3, -1, 0, 1, 3, 10]))


def throughout(store: Store, count: int) -> Ints:
    """The positions of ``count`` steps, spread from the first to the last."""
    return _within(store, np.linspace(0, len(store.steps) - 1, count).round().astype(np.int64))


def _within(store: Store, positions: Ints) -> Ints:
    return np.unique(positions.clip(0, len(store.steps) - 1))
