"""The logging rank's list of all ranks' rows, in order of execution."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope import kinds
from shardscope.layout import Layout
from shardscope.merge import rows as arithmetic
from shardscope.merge.rows import Floats, Ints, Table
from shardscope.merge.spec import Key, RowSpec
from shardscope_hooks import columns as c


class Catalog:
    """Lines up the tables of the model axes, whose ranks all hold different rows."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.specs: list[RowSpec] = []
        """A new list whenever anything changes."""
        self.pipeline_rank: dict[int, int] = {}
        """For each stage."""
        self._lines: list[list[Key]] = [[] for _ in layout.grid]
        self.add([])

    def add(self, news: Sequence[Sequence[RowSpec]]) -> None:
        """Take in, for each line of the grid, the specs that its ranks have just agreed on."""
        known = {spec.key: spec for spec in self.specs}
        for number, specs in enumerate(news):
            line = dict.fromkeys(self._lines[number])
            for spec in specs:
                key = spec.key
                known[key] = known[key].updated(spec) if key in known else spec
                line[key] = None
                self.pipeline_rank[spec.stage] = number // self.layout.tp
            self._lines[number] = list(line)
        self.specs = sorted(known.values(), key=_execution_order)
        self.index: dict[Key, int] = {spec.key: index for index, spec in enumerate(self.specs)}
        self._places = [
            np.array([self.index[key] for key in line], np.int64) for line in self._lines
        ]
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


def _execution_order(spec: RowSpec) -> tuple[int, int, int, str, str, int]:
    sign = -1 if spec.kind in kinds.GRADIENTS else 1
    position = sign * spec.stage, sign * spec.order
    return kinds.phase(spec.kind), *position, spec.name, spec.kind, spec.call
