"""Which rows get scalar charts. Tens of thousands of charts make TensorBoard unusable."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import Globs, is_layer
from shardscope.core.report import Tags
from shardscope.core.rows import Row
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope_hooks import fields as f

LIMIT = 1000


class Charts:
    """Chooses the rows that get charts: those that match ``charts=``, or else up to a limit."""

    def __init__(self, chosen: Globs | None, limit: int = LIMIT) -> None:
        self._chosen = chosen
        self._limit = limit
        self._has_chart: Mask = np.zeros(0, bool)
        """The choice for each row, by id."""
        self._room = limit
        self._has_seen_telling = False

    def select(self, tags: Tags, values: Table) -> Mask:
        """Say which of ``tags.rows`` have charts. A row is decided once, when it first appears."""
        new = np.flatnonzero(tags.ids >= len(self._has_chart))
        rows = [tags.rows[place] for place in new.tolist()]
        is_charted = np.array([_is_scalar(row) for row in rows], bool)
        if self._chosen is not None:
            is_charted |= np.array([row.name in self._chosen for row in rows], bool)
        else:
            order = list(range(len(rows)))
            if len(tags.rows) > self._limit:
                order = self._most_telling(rows, values[f.COUNT][new])
            is_charted[order[: self._room]] = True
            self._room -= len(order[: self._room])
        self._has_chart = grown(self._has_chart, len(tags.by_id), False)
        self._has_chart[tags.ids[new]] = is_charted
        return self._has_chart[tags.ids]

    def _most_telling(self, rows: Sequence[Row], counts: Floats) -> list[int]:
        """Rank the rows for charts: attention and routers, each layer's output and its gradient,
        and then the gradients of the largest weights. A model that has neither of the last two gets
        its largest tensors.
        """
        derived = [index for index, row in enumerate(rows) if row.kind in kinds.DERIVED]
        layers = [
            i for i, row in enumerate(rows) if row.kind in kinds.OUTPUTS and is_layer(row.name)
        ]
        by_size: list[int] = np.argsort(-counts, kind="stable").tolist()
        gradients = [index for index in by_size if rows[index].kind == kinds.WEIGHT_GRAD]
        self._has_seen_telling |= bool(layers or gradients)
        others = layers + gradients if self._has_seen_telling else by_size
        return list(dict.fromkeys(derived + others))


def describe_choice(chosen: Globs | None, tags: Tags, values: Table) -> str:
    """The start-up line's remark on charts, if some rows get none by default."""
    if chosen is not None or len(tags.rows) <= LIMIT:
        return ""
    count = Charts(None).select(tags, values).sum()
    return (
        f"scalar charts for the {count:,} most telling rows (see charts=), and all rows in the"
        " shardscope tab"
    )


def _is_scalar(row: Row) -> bool:
    """A scalar that the user logs by hand always has a chart."""
    return row.kind == kinds.SCALAR
