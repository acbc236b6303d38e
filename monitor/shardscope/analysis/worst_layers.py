"""The layers with the largest attention logits, and those with the most uneven experts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.analysis.overview import positions_before_nans
from shardscope.core import kinds
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints
from shardscope.storage.reader import Store

_RECENT = 10
"""The steps that are taken together, measured or not, since a single one is noisy."""
_FURTHEST = 2000
"""Stored steps to go back for those. A kind with a long interval is absent from most."""


class LayerAttention(NamedTuple):
    name: str
    first_logit: float
    recent_logit: float
    first_entropy: float
    recent_entropy: float
    """The largest logit and the mean entropy. Each is NaN if it is not known."""


class LayerLoads(NamedTuple):
    name: str
    shares: Floats
    """Each expert's, of the recent steps' tokens."""

    @property
    def imbalance(self) -> float:
        """How many times its even share the busiest expert has got."""
        return float(self.shares.max() * len(self.shares))

    @property
    def idle(self) -> list[int]:
        return np.flatnonzero(self.shares == 0).tolist()


def attention_by_layer(store: Store) -> tuple[Ints, list[LayerAttention]]:
    """The recent steps, and the layers with the largest logits first."""
    recent, logits = _first_and_recent(store, kinds.ATTENTION_LOGIT, "max")
    recent_of_entropies, entropies = _first_and_recent(store, kinds.ATTENTION_ENTROPY, "mean")
    unknown = (np.nan, np.nan)
    layers = [
        LayerAttention(name, *logits.get(name, unknown), *entropies.get(name, unknown))
        for name in logits | entropies
    ]
    layers.sort(key=lambda own: -own.recent_logit if logits else own.recent_entropy)
    return store.steps[recent if logits else recent_of_entropies], layers


def loads_by_layer(store: Store) -> tuple[Ints, list[LayerLoads]]:
    """The recent steps, and first the layers with most idle experts, then the most uneven."""
    rows = _rows_of(store, kinds.EXPERT_LOAD)
    # Scores that are NaN choose experts too, so the counts do not show which steps had any.
    is_forward = [row.kind in (kinds.ACTIVATION, kinds.ATTENTION_LOGIT) for row in store.rows]
    recent = _recent_positions(store, rows, np.flatnonzero(is_forward))
    layers = []
    for row, loads in zip(rows, store.read_loads(recent, rows.tolist()), strict=True):
        totals = np.nansum(loads, axis=0)
        if totals.any():
            layers.append(LayerLoads(store.rows[row].name, totals / totals.sum()))
    layers.sort(key=lambda own: (-len(own.idle) / len(own.shares), -own.imbalance))
    return store.steps[recent], layers


def _first_and_recent(
    store: Store, kind: str, stat: str
) -> tuple[Ints, dict[str, tuple[float, float]]]:
    rows = _rows_of(store, kind)
    recent = _recent_positions(store, rows, rows)
    values, present = STATISTICS[stat](store.read(np.append(0, recent), rows))
    values = np.where(present, values, np.nan)
    by_name = {}
    for row, (first, *later) in zip(rows, values.T, strict=True):
        known = np.array([own for own in later if not np.isnan(own)])
        if len(known):
            typical = known.max() if stat == "max" else known.mean()
            by_name[store.rows[row].name] = (float(first), float(typical))
    return recent, by_name


def _rows_of(store: Store, kind: str) -> Ints:
    return np.array([n for n, row in enumerate(store.rows) if row.kind == kind], np.int64)


def _recent_positions(store: Store, rows: Ints, showing_nans: Ints) -> Ints:
    """Of the latest step at which ``rows`` have values and no NaN, and of those just before."""
    found = np.zeros(0, np.int64)
    if not len(rows):
        return found
    candidates = positions_before_nans(store, showing_nans)[-_FURTHEST:]
    while len(candidates) and len(found) < _RECENT:
        candidates, last = candidates[:-_RECENT], candidates[-_RECENT:]
        values, present = STATISTICS["max"](store.read(last, rows))
        is_usable = present.any(axis=1) & ~(present & np.isnan(values)).any(axis=1)
        found = np.append(last[is_usable], found)
    steps = store.steps[found]
    recent: Ints = found[steps > steps.max(initial=0) - _RECENT]
    return recent
