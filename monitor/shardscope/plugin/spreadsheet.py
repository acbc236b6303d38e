"""The numbers of a view as CSV: one line for each cell that has a value, and then the context."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shardscope.core.spreadsheet import text_cell
from shardscope.plugin import curves
from shardscope.plugin.view import Query, View, window_of

_HEADER = "step,kind,name,stat,value,line,first_step,last_step,tolerance\n"


def as_csv(view: View, query: Query) -> str:
    """Its first columns are those of ``shardscope export``."""
    if not (view.lines and view.window):
        raise ValueError("the view is empty")
    return "".join([_HEADER, *_cells(view, int(query["columns"])), *_context(view, query)])


def _cells(view: View, columns: int) -> Iterator[str]:
    picture, kind = view.picture(columns), text_cell(view.kind)
    firsts, lasts = picture.column_bounds(view.steps)
    for place, line in enumerate(view.lines):
        label, names = text_cell(line.name), [view.name_of(line, part) for part in line.parts]
        stat = view.stat if line.expert is None else "tokens"
        for column in np.flatnonzero(picture.steps[place] >= 0).tolist():
            cell = (place, column)
            tolerance = ""
            if picture.tolerances is not None:
                stat, tolerance = "error", f"{picture.tolerances[cell]:.9g}"
            name = text_cell(names[picture.choices[cell]])
            yield (
                f"{picture.steps[cell]},{kind},{name},{stat},{picture.values[cell]:.9g},{label},"
                f"{firsts[column]},{lasts[column]},{tolerance}\n"
            )


def _context(view: View, query: Query) -> Iterator[str]:
    for label, store in zip("AB", view.stores, strict=False):
        for title, curve in curves.context_of(store, window_of(store.steps, query)).items():
            line = title if view.pair is None else f"{title} of {label}"
            for step, value in curve:
                yield f"{step},context,{title},value,{value:.9g},{line},{step},{step},\n"
