"""Curves of a few hundred points, which keep both extremes of each stretch of steps."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from shardscope.analysis import ranges, vitals
from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask
from shardscope.plugin import pictures
from shardscope.plugin.lines import Part
from shardscope.storage.reader import Store
from shardscope.storage.summaries import Extremes

_STRETCHES = 300
LOSS, LEARNING_RATE, GRADIENT_NORM = "loss", "learning rate", "gradient norm"
_TELLING = re.compile(r"((eval|val)[_/]?)?loss|(\w+/)?(reward|kl)|rewards/margins", re.IGNORECASE)
_MAX_USUAL = 3

Curve = list[tuple[int, float]]
"""A curve's steps and values, in order."""


def of_part(store: Store, part: Part, stats: Sequence[str], window: range) -> dict[str, Curve]:
    """A part's curve of each statistic, over the steps at the positions in ``window``."""
    found = {}
    if part.member is None and ranges.level_for(store, window.start, window.stop) is None:
        positions = np.arange(window.start, window.stop)
        columns = pictures.columns_of(store, [part], positions)  # One read serves them all.
        for stat in stats:
            values, present = STATISTICS[stat](columns)
            found[stat] = _thinned(values[:, 0], present[:, 0], store.steps[positions])
    else:
        for stat in stats:
            found[stat] = _points(pictures.extremes_of(store, [part], stat, window, _STRETCHES)[1])
    return found


def context_titles(store: Store) -> list[str]:
    """The titles of the context's curves that a run has: loss, learning rate, gradient norm."""
    rows = vitals.find_rows(store)
    is_stored = {
        LOSS: rows.loss is not None,
        LEARNING_RATE: rows.learning_rate is not None,
        GRADIENT_NORM: len(rows.gradients) > 0,
    }
    return [title for title in is_stored if is_stored[title]]


def context_of(store: Store, window: range, scalars: Sequence[str]) -> dict[str, Curve]:
    """The context's curves by title, and those of some further ``scalars``, over the steps at the
    positions in ``window``.
    """
    if not window:
        return {}
    level = ranges.level_for(store, window.start, window.stop)
    found = {}
    if level is None:
        read = vitals.read_vitals(store, np.arange(window.start, window.stop))
        found[LOSS] = _thinned(*read.loss, read.steps)
        found[LEARNING_RATE] = _thinned(*read.learning_rate, read.steps)
        found[GRADIENT_NORM] = _thinned(*read.gradient_norm, read.steps)
    else:
        rows = vitals.find_rows(store)
        for title, row in ((LOSS, rows.loss), (LEARNING_RATE, rows.learning_rate)):
            if row is not None:
                found[title] = of_part(store, Part((row,)), ["mean"], window)["mean"]
        if len(rows.gradients):
            found[GRADIENT_NORM] = _summarised_gradient_norm(store, window, level)
    usual = {title: found[title] for title in context_titles(store)}
    return usual | _of_scalars(store, scalars, window)


def other_scalars(store: Store) -> list[str]:
    """The names of the scalars and of the trainer's logs that the context does not show anyway."""
    rows = vitals.find_rows(store)
    names = []
    for place, row in enumerate(store.rows):
        if row.kind == kinds.SCALAR and place not in (rows.loss, rows.learning_rate):
            names.append(row.name)
    titles = context_titles(store)
    return [name for name in [*names, *store.trainer_logs()] if name not in titles]


def usual_scalars(names: Sequence[str]) -> list[str]:
    """The scalars that are shown by default: a loss, a reward or a KL divergence."""
    return list(filter(_TELLING.fullmatch, names))[:_MAX_USUAL]


def _of_scalars(store: Store, names: Sequence[str], window: range) -> dict[str, Curve]:
    """The curves of these scalars or logs, over the steps at the positions in ``window``."""
    found: dict[str, Curve] = {}
    for place, row in enumerate(store.rows):
        if row.kind == kinds.SCALAR and row.name in names:
            found[row.name] = of_part(store, Part((place,)), ["mean"], window)["mean"]
    for name, (steps, values) in store.trainer_logs().items():
        if name in names:
            in_view = (steps >= store.steps[window[0]]) & (steps <= store.steps[window[-1]])
            found[name] = _thinned(values, in_view, steps)
    return found


def _summarised_gradient_norm(store: Store, window: range, level: int) -> Curve:
    def source(positions: Ints) -> tuple[Floats, Mask]:
        values, present = vitals.read_vitals(store, positions).gradient_norm
        return values[:, None], present[:, None]

    found = ranges.read_gradient_norms(store, window, level, source)
    return _points(pictures.into_columns(found, window, _STRETCHES, level)[1])


def _points(cells: Extremes) -> Curve:
    cells = cells.at(cells.steps > 0)
    points = dict(zip(cells.low_step.tolist(), cells.low.tolist(), strict=True))
    points.update(zip(cells.high_step.tolist(), cells.high.tolist(), strict=True))
    return sorted(points.items())


def _thinned(values: Floats, present: Mask, steps: Ints) -> Curve:
    values, steps = values[present], steps[present]
    if not len(values):
        return []
    kept = set()
    for stretch in np.array_split(np.arange(len(values)), min(_STRETCHES, len(values))):
        kept.add(int(stretch[values[stretch].argmin()]))
        kept.add(int(stretch[values[stretch].argmax()]))
    return [(int(steps[index]), float(values[index])) for index in sorted(kept)]
