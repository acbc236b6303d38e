"""Which rows get scalar charts. Tens of thousands of charts make TensorBoard unusable."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import Globs, is_layer
from shardscope.core.report import ReportContents, Tags
from shardscope.core.rows import Row
from shardscope.core.settings import Settings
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
        self._first_kinds: set[str] = set()
        self._chosen_for: object = None
        """The selection and the kinds for which a change of the settings last began a choice."""

    def select(self, tags: Tags, values: Table, settings: Settings) -> Mask:
        """Say which of ``tags.rows`` have charts. A row is decided when it first appears, and again
        if the settings change what is measured.
        """
        self._first_kinds = self._first_kinds or {*settings.kinds, *kinds.ROUTING, kinds.SCALAR}
        is_wanted: Mask | bool = True
        if settings.revision:
            is_wanted = self._follow_settings(tags, values, settings)
        new = np.flatnonzero((tags.ids >= len(self._has_chart)) & is_wanted)
        rows = [tags.rows[place] for place in new.tolist()]
        is_charted = np.array([_is_scalar(row) for row in rows], bool)
        if self._chosen is not None:
            is_charted |= np.array([row.name in self._chosen for row in rows], bool)
        else:
            order = list(range(len(rows)))
            if np.broadcast_to(is_wanted, len(tags.rows)).sum() > self._limit:
                order = self._most_telling(rows, values[f.COUNT][new])
            is_charted[order[: self._room]] = True
            self._room -= len(order[: self._room])
        self._has_chart = grown(self._has_chart, len(tags.by_id), False)
        self._has_chart[tags.ids[new]] = is_charted
        return self._has_chart[tags.ids]

    def _follow_settings(self, tags: Tags, values: Table, settings: Settings) -> Mask:
        """Say which rows are still measured, and begin the choice anew if those are others."""
        measured = {*settings.kinds, *settings.implied_kinds}
        is_wanted, seen_kinds = [], set()
        for row, has_value in zip(tags.rows, values.has_elements().tolist(), strict=True):
            is_watched = row.kind in measured and (has_value or settings.watches(row.name))
            is_wanted.append(is_watched or _is_scalar(row))
            seen_kinds.add(row.kind)
        chosen_for = settings.selection, seen_kinds & measured
        if chosen_for != self._chosen_for:
            self._chosen_for = chosen_for
            self._has_chart, self._room = np.zeros(0, bool), self._limit
        return np.array(is_wanted, bool)

    def _most_telling(self, rows: Sequence[Row], counts: Floats) -> list[int]:
        """Rank the rows for charts: attention and routers, each layer's output and its gradient,
        and then the gradients of the largest weights. A model that has neither of the last two gets
        its largest tensors. Kinds that were turned on later get up to half of the room.
        """
        derived = [index for index, row in enumerate(rows) if row.kind in kinds.DERIVED]
        layers = [
            i for i, row in enumerate(rows) if row.kind in kinds.OUTPUTS and is_layer(row.name)
        ]
        by_size: list[int] = np.argsort(-counts, kind="stable").tolist()
        gradients = [index for index in by_size if rows[index].kind == kinds.WEIGHT_GRAD]
        self._has_seen_telling |= bool(layers or gradients)
        others = layers + gradients if self._has_seen_telling else by_size
        added = [index for index in by_size if rows[index].kind not in self._first_kinds]
        return list(dict.fromkeys(derived + added[: self._limit // 2] + others))


def describe_choice(chosen: Globs | None, contents: ReportContents) -> str:
    """The start-up line's remark on charts, if some rows get none by default."""
    if chosen is not None or len(contents.tags.rows) <= LIMIT:
        return ""
    count = Charts(None).select(contents.tags, contents.values.scalars, contents.settings).sum()
    return (
        f"scalar charts for the {count:,} most telling rows (see charts=), and all rows in the"
        " shardscope tab"
    )


def _is_scalar(row: Row) -> bool:
    """A scalar that the user logs by hand always has a chart."""
    return row.kind == kinds.SCALAR
