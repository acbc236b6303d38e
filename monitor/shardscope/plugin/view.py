"""What a request is about: which runs, which of their steps, and which lines."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shardscope.analysis import ranges
from shardscope.analysis.compare import Pair
from shardscope.analysis.members import count_members
from shardscope.core import statistics
from shardscope.core.patterns import is_layer
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Ints
from shardscope.plugin import differences, pictures
from shardscope.plugin.lines import Line, Lines, Part
from shardscope.plugin.pictures import Picture
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

Query = Mapping[str, str]

_MAX_CELLS = 1 << 19
_MAX_CELLS_OF_PARTS = 1 << 21
_PROBED_STEPS = 16


class View:
    def __init__(self, stores: list[Store], query: Query) -> None:
        """``stores`` are the run, and the one that it is compared with, if any."""
        statistics.require_known("stat", [query["stat"]])
        self.stores = stores
        self.store = stores[0]
        self.pair = Pair(stores[0], stores[1]) if len(stores) > 1 else None
        self.kind, self.stat = query["kind"], query["stat"]
        self.is_relative = bool(query.get("relative")) and self.pair is None
        self.steps: Ints = (self.pair or self.store).steps
        self.rows = tuple((self.pair or self.store).rows)
        """The view's rows. In a comparison, its rows and steps are those that both runs have."""

        window = window_of(self.steps, query)
        if self.pair is not None:
            window = range(max(window.start, self.pair.shared_steps), window.stop)
        self.window = window
        """The positions of the steps in view."""
        level = ranges.level_for(self.store, window.start, window.stop)
        self.is_summarised = self.pair is None and level is not None

        of_kind = [number for number, row in enumerate(self.rows) if row.kind == self.kind]
        lines = Lines(
            self.rows,
            self.kind,
            opened=set(query.get("expanded", "").split("\n")),
            shows_worst=bool(query.get("worst")),
            can_merge=self._can_merge,
            member_counts=count_members(self.store, of_kind) if self.pair is None else {},
        )
        self.pattern = query.get("pattern", "").strip()
        is_list = bool(self.pattern or query.get("all"))
        self.lines: list[Line] = lines.as_list(self.pattern) if is_list else lines.as_tree()

    def picture(self, columns: int) -> Picture:
        """Draw the view, with fewer columns than asked for if there are very many lines."""
        parts = len(pictures.parts_of(self.lines))
        columns = min(columns, _MAX_CELLS // len(self.lines), _MAX_CELLS_OF_PARTS // parts)
        columns = max(columns, 1)
        if self.pair is not None:
            picture = differences.of_pair(self.pair, self.lines, self.window, columns)
        else:
            picture = pictures.of_store(
                self.store,
                self.lines,
                self.stat,
                self.window,
                columns,
                is_relative=self.is_relative,
            )
        widened = picture.without_regular_gaps()
        return widened if widened is picture or self._are_unmeasured(picture) else picture

    def _are_unmeasured(self, picture: Picture) -> bool:
        """Whether the empty columns are of steps that lack the whole kind.

        They may also be empty because rows are left out, or because those in view did not run.
        """
        empty = picture.edges[:-1][(picture.steps < 0).all(axis=0)]
        steps = self.steps[empty[:: len(empty) // _PROBED_STEPS + 1]]
        for store in self.stores:
            rows = store.rows_of(self.kind)
            columns = store.read(np.searchsorted(store.steps, steps), rows)
            if not (columns[f.COUNT].any() or columns[f.MISSED].any()):
                return True
        return False

    def name_of(self, line: Line, part: Part) -> str:
        """A part's name: that of its row if it is a single row, and else that of its line."""
        if len(part.rows) == 1 and part.member is None:
            return self.rows[part.rows[0]].name
        return line.name

    def rows_in(self, store: Store, rows: tuple[int, ...]) -> tuple[int, ...]:
        """Translate positions among the view's rows to positions among a run's."""
        if self.pair is None:
            return rows
        return tuple(self.pair.rows_in(store)[list(rows)].tolist())

    def reasons_within(self, line: Line) -> dict[str, str]:
        """The reasons why a line's rows are left out, by name. The rows that it shows are first."""
        reasons = {}
        for store in self.stores:
            for position in self.rows_in(store, (*line.rows, *line.covers)):
                row = store.rows[position]
                if row.reason:
                    reasons[row.name] = row.reason
        return reasons

    def _can_merge(self, name: str) -> bool:
        """Say whether a module's weights can be merged. Summaries merge only numbered layers."""
        if self.pair is not None or STATISTICS[self.stat].moments:
            return False
        return is_layer(name) or not self.is_summarised


def window_of(steps: Ints, query: Query) -> range:
    """The positions of the steps that are zoomed in on."""
    first, last = query.get("first"), query.get("last")
    start = int(np.searchsorted(steps, int(first))) if first else 0
    stop = int(np.searchsorted(steps, int(last), side="right")) if last else len(steps)
    return range(start, max(start, stop))


def scalars_of(query: Query) -> list[str]:
    """The names of the further curves that are shown above the picture."""
    return query.get("scalars", "").split("\n")


def stats_of(store: Store, kind: str) -> list[str]:
    return [
        name
        for name, statistic in STATISTICS.items()
        if statistic.kind in (None, kind) and (store.has_moments or not statistic.moments)
    ]
