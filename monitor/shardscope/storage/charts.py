"""Which rows get scalar charts. Tens of thousands of charts make TensorBoard unusable."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import Globs, is_layer
from shardscope.core.rows import Row
from shardscope.core.table import Mask, Table
from shardscope_hooks import fields as f

LIMIT = 1000


class Charts:
    def __init__(self, chosen: Globs | None) -> None:
        self._chosen = chosen
        self._charted: set[tuple[str, str]] = set()

    def select(self, rows: Sequence[Row], values: Table) -> Mask:
        """A row that has had a chart keeps it."""
        if self._chosen is not None:
            return np.array([_is_scalar(row) or row.name in self._chosen for row in rows], bool)
        order: Sequence[int] = range(len(rows))
        if len(rows) > LIMIT:
            order = _most_telling(rows, values)
        for index in order:
            if len(self._charted) < LIMIT:
                self._charted.add(rows[index][:2])
        return np.array([_is_scalar(row) or row[:2] in self._charted for row in rows], bool)


def describe_choice(chosen: Globs | None, rows: Sequence[Row], values: Table) -> str:
    """For the start-up line, if rows go without a chart and the user has not chosen which."""
    if chosen is not None or len(rows) <= LIMIT:
        return ""
    count = Charts(None).select(rows, values).sum()
    return (
        f"scalar charts for the {count:,} most telling rows (see charts=), and all rows in the"
        " shardscope tab"
    )


def _is_scalar(row: Row) -> bool:
    """What the user logs by hand always has a chart."""
    return row.kind == kinds.SCALAR


def _most_telling(rows: Sequence[Row], values: Table) -> list[int]:
    """Each layer's output and its gradient, then the gradients of the largest weights."""
    layers = [i for i, row in enumerate(rows) if row.kind in kinds.OUTPUTS and is_layer(row.name)]
    by_size = np.argsort(-values[f.COUNT], kind="stable").tolist()
    gradients = [index for index in by_size if rows[index].kind == kinds.WEIGHT_GRAD]
    return layers + gradients or by_size
