"""The logging rank's list of all ranks' rows, in order of execution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core import table as arithmetic
from shardscope.core.grid import RankGrid
from shardscope.core.rows import Positions, RowSpec
from shardscope.core.table import Floats, Ints, Table
from shardscope_hooks import columns as c


class Catalog:
    """Lines up the tables of the model axes, whose ranks all hold different rows."""

    def __init__(self, layout: RankGrid) -> None:
        self.layout = layout
        self.specs: list[RowSpec] = []
        """A new list whenever anything changes."""
        self.pipeline_rank: dict[int, int] = {}
        """For each stage."""
        self._places: list[Ints] = [np.zeros(0, np.int64) for _ in layout.grid]
        """For each line of the grid, where its rows are in ``specs``."""
        self.add([[] for _ in layout.grid])

    def add(self, news: Sequence[Sequence[RowSpec]]) -> None:
        """Take in, for each line of the grid, the specs that its ranks have just agreed on."""
        keys = [spec.key for spec in self.specs]
        known = dict(zip(keys, self.specs, strict=True))
        lines = [dict.fromkeys(keys[place] for place in places) for places in self._places]
        for number, specs in enumerate(news):
            for spec in specs:
                key = spec.key
                known[key] = known[key].updated(spec) if key in known else spec
                lines[number][key] = None
                self.pipeline_rank[spec.stage] = number // self.layout.tp
        # The sort is stable. A new row goes before the old one whose place in the forward pass it
        # has taken, and gradients mirror that.
        old, new = list(known.values())[: len(keys)], list(known.values())[len(keys) :]
        early = [spec for spec in new if spec.kind not in kinds.GRADIENTS]
        late = [spec for spec in reversed(new) if spec.kind in kinds.GRADIENTS]
        self.specs = sorted([*early, *old, *late], key=_execution_order)
        self.index = Positions(spec.key for spec in self.specs)
        self._places = [np.array([self.index[key] for key in line], np.int64) for line in lines]
        self._is_binned = np.array([spec.binned for spec in self.specs], bool)
        self.binned: Ints = np.flatnonzero(self._is_binned)

    def align(self, rows: Floats, bins: Floats) -> Table:
        """From ``[line, position]`` to ``[tensor-parallel rank, row of the catalog]``."""
        tp, count = self.layout.tp, len(self.specs)
        aligned = arithmetic.blank(tp * count, rows.shape[-1]).reshape(tp, count, rows.shape[-1])
        aligned_bins = np.zeros((tp, len(self.binned), c.HISTOGRAM_WIDTH))
        for number, places in enumerate(self._places):
            aligned[number % tp, places] = rows[number, : len(places)]
            histograms = np.searchsorted(self.binned, places[self._is_binned[places]])
            aligned_bins[number % tp, histograms] = bins[number, : len(histograms)]
        return Table(aligned, aligned_bins, self.binned)


def _execution_order(spec: RowSpec) -> tuple[int, int, int]:
    sign = -1 if spec.kind in kinds.GRADIENTS else 1
    return kinds.phase(spec.kind), sign * spec.stage, sign * spec.order
