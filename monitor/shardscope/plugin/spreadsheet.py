"""The numbers of a view as CSV: one line for each cell that has a value, and then the context."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from shardscope.analysis.spreadsheet import as_text, csv_lines
from shardscope.core import members
from shardscope.plugin import curves
from shardscope.plugin.view import Query, View, scalars_of, window_of

_HEADER = ("step", "kind", "name", "stat", "value", "line", "first_step", "last_step", "tolerance")
_CsvRow = tuple[object, ...]


def as_csv(view: View, query: Query) -> str:
    """The text of a view's CSV file, whose first columns are those of ``shardscope export``."""
    if not (view.lines and view.window):
        raise ValueError("the view is empty")
    rows = itertools.chain([_HEADER], _picture(view, int(query["columns"])), _context(view, query))
    return "\n".join([*csv_lines(rows), ""])


def _picture(view: View, columns: int) -> Iterator[_CsvRow]:
    picture, kind = view.picture(columns), as_text(view.kind)
    firsts, lasts = (list(map(str, steps.tolist())) for steps in picture.column_bounds(view.steps))
    for place, line in enumerate(view.lines):
        label = as_text(line.name)
        names = [as_text(view.name_of(line, part)) for part in line.parts]
        stat = view.stat if line.member is None else members.title_of(view.kind)
        tolerances = [""] * len(firsts)
        if picture.tolerances is not None:
            stat = "error"
            tolerances = [f"{limit:.9g}" for limit in picture.tolerances[place].tolist()]
        values, choices = picture.values[place].tolist(), picture.choices[place].tolist()
        for column, step in enumerate(picture.steps[place].tolist()):
            if step >= 0:
                name, value = names[choices[column]], f"{values[column]:.9g}"
                first, last = firsts[column], lasts[column]
                yield step, kind, name, stat, value, label, first, last, tolerances[column]


def _context(view: View, query: Query) -> Iterator[_CsvRow]:
    for label, store in zip("AB", view.stores, strict=False):
        found = curves.context_of(store, window_of(store.steps, query), scalars_of(query))
        for name, curve in found.items():
            title = as_text(name)
            line = title if view.pair is None else f"{title} of {label}"
            for step, value in curve:
                yield step, "context", title, "value", f"{value:.9g}", line, step, step, ""
