"""The loss, the learning rate and the gradient norm of some of a run's steps."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f


class Series(NamedTuple):
    values: Floats
    present: Mask


class Vitals(NamedTuple):
    steps: Ints
    loss: Series
    learning_rate: Series
    gradient_norm: Series
    """From before clipping, where that is known."""


def read_vitals(store: Store, positions: Ints) -> Vitals:
    """By position in the run's steps."""
    scalars = {row.name: n for n, row in enumerate(store.rows) if row.kind == kinds.SCALAR}
    loss = scalars.get(kinds.LOSS)
    if loss is None:
        loss = next((n for name, n in scalars.items() if kinds.LOSS in name.lower()), None)
    return Vitals(
        store.steps[positions],
        _scalar(store, positions, loss),
        _scalar(store, positions, scalars.get(kinds.LEARNING_RATE)),
        _gradient_norm(store, positions),
    )


def around(store: Store, step: int) -> Ints:
    """The positions of some steps that lead up to one, ever closer, and of a few after it."""
    position = int(np.searchsorted(store.steps, step))
    return _within(store, position + np.array([-50, -10, -3, -1, 0, 1, 3, 10]))


def throughout(store: Store, count: int) -> Ints:
    """The positions of so many steps, from the first to the last."""
    return _within(store, np.linspace(0, len(store.steps) - 1, count).round().astype(np.int64))


def _within(store: Store, positions: Ints) -> Ints:
    return np.unique(positions.clip(0, len(store.steps) - 1))


def _scalar(store: Store, positions: Ints, row: int | None) -> Series:
    if row is None:
        return Series(np.zeros(len(positions)), np.zeros(len(positions), bool))
    values, present = STATISTICS["mean"](store.read(positions, np.array([row])))
    return Series(values[:, 0], present[:, 0])


def _gradient_norm(store: Store, positions: Ints) -> Series:
    """A total that lacks a part is withheld."""
    rows = [n for n, row in enumerate(store.rows) if row.kind == kinds.WEIGHT_GRAD]
    total = Series(np.zeros(len(positions)), np.zeros(len(positions), bool))
    for part, columns in store.blocks(positions, np.array(rows, np.int64)):
        norms, present = STATISTICS["norm"](columns)
        with np.errstate(over="ignore"):
            clipped = np.sqrt(np.where(present, norms**2, 0).sum(axis=1))
        unclipped = columns.unclipped_norms
        total.values[part] = np.where(np.isnan(unclipped), clipped, unclipped)
        total.present[part] = present.any(axis=1) & ~columns[f.MISSED].any(axis=1)
    return total
