"""The layers that stand out in a run: by size and growth, by attention, and by experts' load."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import is_layer
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.reader import Store

_SPAN = 20
"""The steps at each end of the run whose medians are compared. A single step is too noisy."""
_RECENT = 10
"""The recent steps, measured or not, that are taken together, since a single one is noisy."""
_FURTHEST = 2000
"""The most stored steps to search for them. A kind with a long interval is absent from most."""


class Trend(NamedTuple):
    row: Row
    early: float
    late: float
    """The rms, at the run's last steps that were finite."""

    @property
    def growth(self) -> float:
        return self.late / self.early if self.early > 0 else float("nan")


def layer_rows(rows: list[Row], kind: str) -> list[int]:
    """The positions of a kind's numbered layers if there are several, or else of all its rows."""
    of_kind = [index for index, row in enumerate(rows) if row.kind == kind]
    layers = [index for index in of_kind if is_layer(rows[index].name)]
    return layers if len(layers) > 1 and kind in kinds.FLOWING else of_kind


def trends(store: Store, kind: str) -> list[Trend]:
    rows = np.array(layer_rows(store.rows, kind), np.int64)
    if not len(rows):
        return []
    positions = positions_before_nans(store, rows)
    span = int(np.clip(len(positions) // 10, 1, _SPAN))
    early, late = _typical(store, positions[:span], rows), _typical(store, positions[-span:], rows)
    return [
        Trend(store.rows[index], float(first), float(last))
        for index, first, last in zip(rows, early, late, strict=True)
        if np.isfinite(last)
    ]


def positions_before_nans(store: Store, rows: Ints) -> Ints:
    """The positions of all steps or, if these rows end in NaNs, of the steps before those."""
    fatal = [a.step for a in store.alerts if a.rule == "nonfinite" and not a.handled]
    positions = np.arange(len(store.steps))
    if fatal and np.isnan(_typical(store, positions[-1:], rows)).any():
        return positions[: max(int(np.searchsorted(store.steps, fatal[-1])), 1)]
    return positions


def _typical(store: Store, steps: Ints, rows: Ints) -> Floats:
    return finite_median(*STATISTICS["rms"](store.read(steps, rows)))


def finite_median(values: Floats, present: Mask) -> Floats:
    """The median of the finite values along the first axis, or NaN where there are none."""
    usable = present & np.isfinite(values)
    ordered = np.sort(np.where(usable, values, np.nan), axis=0)  # NaN sorts last.
    return np.take_along_axis(ordered, usable.sum(axis=0)[None] // 2, axis=0)[0]  # type: ignore[no-any-return]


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
    """Each expert's share of the recent steps' tokens."""

    @property
    def imbalance(self) -> float:
        """The busiest expert's load, as a multiple of an even share."""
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
    layers.sort(key=lambda layer: -layer.recent_logit if logits else layer.recent_entropy)
    return store.steps[recent if logits else recent_of_entropies], layers


def loads_by_layer(store: Store) -> tuple[Ints, list[LayerLoads]]:
    """The recent steps, and first the layers with most idle experts, then the most uneven."""
    rows = store.rows_of(kinds.EXPERT_LOAD)
    # Scores that are NaN choose experts too, so the counts do not show which steps had any.
    is_forward = [row.kind in (kinds.ACTIVATION, kinds.ATTENTION_LOGIT) for row in store.rows]
    recent = _recent_positions(store, rows, np.flatnonzero(is_forward))
    layers = []
    for row, loads in zip(rows, store.read_members(recent, rows.tolist()), strict=True):
        totals = np.nansum(loads, axis=0)
        if totals.any():
            layers.append(LayerLoads(store.rows[row].name, totals / totals.sum()))
    layers.sort(key=lambda layer: (-len(layer.idle) / len(layer.shares), -layer.imbalance))
    return store.steps[recent], layers


def _first_and_recent(
    store: Store, kind: str, stat: str
) -> tuple[Ints, dict[str, tuple[float, float]]]:
    rows = store.rows_of(kind)
    recent = _recent_positions(store, rows, rows)
    values, present = STATISTICS[stat](store.read(np.append(0, recent), rows))
    values = np.where(present, values, np.nan)
    by_name = {}
    for row, (first, *later) in zip(rows, values.T, strict=True):
        known = np.array([value for value in later if not np.isnan(value)])
        if len(known):
            typical = known.max() if stat == "max" else known.mean()
            by_name[store.rows[row].name] = (float(first), float(typical))
    return recent, by_name


def _recent_positions(store: Store, rows: Ints, showing_nans: Ints) -> Ints:
    """The positions of the latest steps at which ``rows`` have values and no NaN."""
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
