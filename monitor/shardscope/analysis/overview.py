"""The largest and the fastest-growing layers of a run."""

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
"""Steps at each end of the run, whose medians are compared; a single step is too noisy."""


class Trend(NamedTuple):
    row: Row
    early: float
    late: float
    """The rms, at the run's last steps that were finite."""

    @property
    def growth(self) -> float:
        return self.late / self.early if self.early > 0 else float("nan")


def layer_rows(rows: list[Row], kind: str) -> list[int]:
    """Of one kind, the numbered layers if there are several, or else all rows."""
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
    """Of all steps, unless these rows end in NaNs. Then what came before is what matters."""
    fatal = [a.step for a in store.alerts if a.rule == "nonfinite" and not a.handled]
    positions = np.arange(len(store.steps))
    if fatal and np.isnan(_typical(store, positions[-1:], rows)).any():
        return positions[: max(int(np.searchsorted(store.steps, fatal[-1])), 1)]
    return positions


def _typical(store: Store, steps: Ints, rows: Ints) -> Floats:
    return finite_median(*STATISTICS["rms"](store.read(steps, rows)))


def finite_median(values: Floats, present: Mask) -> Floats:
    """Along the first axis; NaN where there is no finite value."""
    usable = present & np.isfinite(values)
    ordered = np.sort(np.where(usable, values, np.nan), axis=0)  # NaN sorts last.
    return np.take_along_axis(ordered, usable.sum(axis=0)[None] // 2, axis=0)[0]  # type: ignore[no-any-return]
