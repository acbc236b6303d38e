"""Which rows get scalar charts. Tens of thousands of charts make TensorBoard unusable."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.grid import Row
from shardscope.core.patterns import Globs, is_layer
from shardscope.core.table import Floats, Mask
from shardscope_hooks import columns as c

LIMIT = 1000


class Charts:
    def __init__(self, chosen: Globs | None) -> None:
        self._chosen = chosen
        self._charted: set[tuple[str, str]] = set()
        self.note = ""
        """For the start-up line."""

    def select(self, rows: Sequence[Row], values: Floats) -> Mask:
        """A row that has had a chart keeps it."""
        if self._chosen is not None:
            return np.array([row.name in self._chosen for row in rows], bool)
        order: Sequence[int] = range(len(rows))
        if len(rows) > LIMIT:
            order = _most_telling(rows, values)
        for index in order:
            if len(self._charted) < LIMIT:
                self._charted.add(rows[index][:2])
        if len(rows) > LIMIT:
            self.note = (
                f"scalar charts for the {len(self._charted):,} most telling rows (see charts=), and"
                " all rows in the shardscope tab"
            )
        return np.array([row[:2] in self._charted for row in rows], bool)


def _most_telling(rows: Sequence[Row], values: Floats) -> list[int]:
    """Each layer's output and its gradient, then the gradients of the largest weights."""
    outputs = (kinds.ACTIVATION, kinds.ACTIVATION_GRAD)
    layers = [i for i, row in enumerate(rows) if row.kind in outputs and is_layer(row.name)]
    by_size = np.argsort(-values[:, c.COUNT], kind="stable").tolist()
    gradients = [index for index in by_size if rows[index].kind == kinds.WEIGHT_GRAD]
    return layers + gradients or by_size
