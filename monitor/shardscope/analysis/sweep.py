"""The few numbers by which the runs of a sweep are told apart."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.analysis import ranges, vitals
from shardscope.core import kinds
from shardscope.core.report import Alert
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

_FIRST_BLOCK = 16


class RunSummary(NamedTuple):
    """Each number is None if the run has not stored what it takes."""

    last_loss: float | None
    first_alert: Alert | None
    """The earliest that the loop has not handled."""
    peak_gradient_norm: float | None
    """The largest finite total, from before clipping where that is known."""
    peak_logit: float | None
    update_ratio: float | None
    """The norm of the latest update of all weights together, over the norm of those weights."""


def summarise(store: Store) -> RunSummary:
    first_alert = next((alert for alert in store.alerts if not alert.handled), None)
    if not len(store.steps):
        return RunSummary(None, first_alert, None, None, None)
    return RunSummary(
        _last_loss(store),
        first_alert,
        _peak_gradient_norm(store),
        _peak_logit(store),
        _update_ratio(store),
    )


def _from_the_end(store: Store) -> list[Ints]:
    """The steps' positions in growing blocks, the latest first. A rare kind is in few steps."""
    blocks, stop, size = [], len(store.steps), _FIRST_BLOCK
    while stop > 0:
        blocks.append(np.arange(max(stop - size, 0), stop))
        stop, size = stop - size, 2 * size
    return blocks


def _last_loss(store: Store) -> float | None:
    for positions in _from_the_end(store) if vitals.find_rows(store).loss is not None else ():
        values, present = vitals.read_vitals(store, positions).loss
        if present.any():
            return float(values[present][-1])
    logged = store.trainer_logs().get(kinds.LOSS)
    return None if logged is None else float(logged[1][-1])


def _update_ratio(store: Store) -> float | None:
    rows = store.rows_of(kinds.UPDATE)
    for positions in _from_the_end(store) if len(rows) else ():
        ratios: list[float] = []
        for _, columns in store.blocks(positions, rows):
            # A total that lacks a part is no total.
            is_known = (columns[f.COUNT] > 0).any(axis=1) & ~columns[f.MISSED].any(axis=1)
            nonfinite = columns[f.NANS] + columns[f.POSINFS] + columns[f.NEGINFS]
            with np.errstate(all="ignore"):
                ratio = np.sqrt(columns[f.SQUARES].sum(axis=1) / columns[f.REFERENCE].sum(axis=1))
            ratios += np.where(nonfinite.any(axis=1), np.nan, ratio)[is_known].tolist()
        if ratios:
            return ratios[-1]
    return None


def _peak_gradient_norm(store: Store) -> float | None:
    def read(positions: Ints) -> tuple[Floats, Mask]:
        values, present = vitals.read_vitals(store, positions).gradient_norm
        return values[:, None], present[:, None]

    window = range(len(store.steps))
    level = ranges.level_for(store, 0, len(window))
    if level is None or not len(store.rows_of(kinds.WEIGHT_GRAD)):
        return _largest_finite(*read(np.array(window)))
    # A long run's summaries have each range's peak. One with an overflow has to be read in full.
    found = list(ranges.read_gradient_norms(store, window, level, read))
    stops = [*(later.start for later in found[1:]), len(window)]
    peaks = []
    for (start, extremes), stop in zip(found, stops, strict=True):
        values, present = extremes.high, extremes.steps > 0
        if not np.isfinite(values[present]).all():
            values, present = read(np.arange(start, stop))
        peaks.append(_largest_finite(values, present))
    return max((peak for peak in peaks if peak is not None), default=None)


def _peak_logit(store: Store) -> float | None:
    rows, peaks = store.rows_of(kinds.ATTENTION_LOGIT), []
    for _, columns in store.blocks(np.arange(len(store.steps)), rows) if len(rows) else ():
        peaks.append(_largest_finite(*STATISTICS["max"](columns)))
    return max((peak for peak in peaks if peak is not None), default=None)


def _largest_finite(values: Floats, present: Mask) -> float | None:
    finite = values[present & np.isfinite(values)]
    return float(finite.max()) if len(finite) else None
