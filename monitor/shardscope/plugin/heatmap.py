"""A view's picture as the page gets it, with its lines and its alerts."""

from __future__ import annotations

import numpy as np

from shardscope.analysis.verdict import by_gravity
from shardscope.core.patterns import layer_around, suggestion
from shardscope.core.report import Alert
from shardscope.core.table import Ints
from shardscope.plugin import encoding
from shardscope.plugin.encoding import Answer
from shardscope.plugin.lines import Line, Shows
from shardscope.plugin.order import from_input_to_output
from shardscope.plugin.view import View

_MAX_MARKS = 2000


def describe_heatmap(view: View, columns: int) -> Answer:
    if not view.window:
        return {"lines": [], "hasSteps": False}
    if not view.lines:
        return {"lines": [], "hasSteps": True, "reason": _why_no_lines(view)}
    picture = view.picture(columns)
    firsts, lasts = picture.column_bounds(view.steps)
    lines = [_describe_line(view, line) for line in view.lines]
    baselines = None
    if picture.baselines is not None:
        baselines = np.array([own[0] if len(own) else np.nan for own in picture.baselines])
        for line, own in zip(lines, picture.baselines, strict=True):
            if len(own) > 1:
                line["baselines"] = [encoding.number(value) for value in own.tolist()]
    return {
        "lines": lines,
        "hasSteps": True,
        "firsts": firsts.tolist(),
        "lasts": lasts.tolist(),
        "values": encoding.packed(picture.values),
        "steps": encoding.packed(picture.steps),
        "choices": encoding.packed(picture.choices) if picture.choices.any() else None,
        "baselines": None if baselines is None else encoding.packed(baselines),
        "tolerance": None if view.pair is None else view.pair.tolerance,
        "tolerances": None if picture.tolerances is None else encoding.packed(picture.tolerances),
        "isSummarised": view.is_summarised,
        "marks": _marks(view, firsts, lasts),
    }


def describe_alert(alert: Alert) -> Answer:
    return {**alert.as_dict(), "layer": layer_around(alert.name) or ""}


def _describe_line(view: View, line: Line) -> Answer:
    described: Answer = {
        "name": line.name,
        "shows": line.shows.value,
        "members": len(line.rows),
        "layer": layer_around(line.name) or "",
        "parents": line.parents,
        "nested": bool(line.parents),
        "expandable": line.can_open,
        "open": line.is_open,
    }
    if line.shows in (Shows.ROW, Shows.WORST):
        described["rows"] = [view.rows[row].name for row in line.rows]
    reasons = view.reasons_within(line)
    if reasons:
        name, reason = next(iter(reasons.items()))
        described["withheld"] = {"name": name, "reason": reason, "count": len(reasons)}
    return described


def _why_no_lines(view: View) -> str:
    names = [view.rows[row].name for row in from_input_to_output(view.rows, view.kind)]
    if names:
        advice = suggestion(view.pattern, names)
        return f"No {view.kind} row is named like {view.pattern!r}; {advice}."
    if view.pair is not None:
        return f"The two runs have no {view.kind} row in common."
    return f"The run has no {view.kind} row."


def _marks(view: View, firsts: Ints, lasts: Ints) -> list[Answer]:
    """Of the alerts that name one tensor in one column, the gravest."""
    marks: dict[tuple[int, str, str], Alert] = {}
    for alert in by_gravity(view.store.alerts, view.store):
        if firsts[0] <= alert.step <= lasts[-1] and len(marks) < _MAX_MARKS:
            column = int(np.searchsorted(lasts, alert.step))
            marks.setdefault((column, alert.kind, alert.name), alert)
    return [describe_alert(alert) for alert in marks.values()]
