"""A view's picture as the page gets it, with its lines and its alerts."""

from __future__ import annotations

import numpy as np

from shardscope.analysis.verdict import by_gravity
from shardscope.core import members
from shardscope.core.patterns import suggestion
from shardscope.core.report import Alert
from shardscope.core.table import Ints
from shardscope.plugin import encoding
from shardscope.plugin.encoding import JsonObject
from shardscope.plugin.lines import Line, Shows
from shardscope.plugin.tree import from_input_to_output
from shardscope.plugin.view import View

_MAX_MARKS = 2000


def describe_heatmap(view: View, columns: int) -> JsonObject:
    if not view.window:
        return {"lines": [], "hasSteps": False}
    if not view.lines:
        return {"lines": [], "hasSteps": True, "reason": _why_no_lines(view)}
    picture = view.picture(columns)
    firsts, lasts = picture.column_bounds(view.steps)
    lines = [_describe_line(view, line) for line in view.lines]
    baselines = None
    if picture.baselines is not None:
        baselines = np.array([usual[0] if len(usual) else np.nan for usual in picture.baselines])
        for line, usual in zip(lines, picture.baselines, strict=True):
            if len(usual) > 1:  # The line shows the worst of several parts, each with a baseline.
                line["baselines"] = [encoding.number(value) for value in usual.tolist()]
    return {
        "lines": lines,
        "hasSteps": True,
        "firsts": firsts.tolist(),
        "lasts": lasts.tolist(),
        "values": encoding.packed(picture.values),
        "steps": encoding.packed(picture.steps),
        "choices": encoding.packed(picture.choices) if picture.choices.any() else None,
        "baselines": None if baselines is None else encoding.packed(baselines),
        "tolerances": None if picture.tolerances is None else encoding.packed(picture.tolerances),
        "isSummarised": view.is_summarised,
        "marks": _marks(view, firsts, lasts),
    }


def describe_alert(alert: Alert) -> JsonObject:
    keys = ("step", "rule", "kind", "name", "message", "handled")
    has_details = alert.position is not None or alert.inputs_file is not None
    return {**{key: getattr(alert, key) for key in keys}, "hasDetails": has_details}


def describe_members(kind: str) -> JsonObject:
    return {"noun": members.noun_of(kind), "title": members.title_of(kind)}


def _describe_line(view: View, line: Line) -> JsonObject:
    described: JsonObject = {
        "name": line.name,
        "shows": line.shows.value,
        "members": len(line.rows),
        "parents": line.parents,
        "expandable": line.can_open,
        "open": line.is_open,
    }
    if line.shows in (Shows.ROW, Shows.WORST):
        described["rows"] = [view.rows[row].name for row in line.rows]
    if line.shows is Shows.MEMBER:
        described["member"] = describe_members(view.kind)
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


def _marks(view: View, firsts: Ints, lasts: Ints) -> list[JsonObject]:
    """The alerts to mark in the picture: the gravest for each tensor and column."""
    marks: dict[tuple[int, str, str], Alert] = {}
    for alert in by_gravity(view.store.alerts, view.store):
        if firsts[0] <= alert.step <= lasts[-1] and len(marks) < _MAX_MARKS:
            column = int(np.searchsorted(lasts, alert.step))
            marks.setdefault((column, alert.kind, alert.name), alert)
    return [describe_alert(alert) for alert in marks.values()]
