"""What the page asks for, as plain data. ``query`` holds a request's parameters."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardscope.analysis.compare import Difference, Pair
from shardscope.core import kinds, statistics
from shardscope.core.rows import Row, describe_merge
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints
from shardscope.plugin import pictures
from shardscope.plugin.lines import Line, layer_of, lines_of, members_of
from shardscope.plugin.runs import Runs
from shardscope.storage.reader import Store

Query = Mapping[str, str]
Answer = dict[str, Any]

_MAX_ALERTS = 500
_MAX_CELLS = 1 << 19
_CURVE_POINTS = 300
_FORMULAS = """Over shards and microbatches i, with replicas once:
max = max(maxᵢ), min = min(minᵢ)
mean = Σ countᵢ·meanᵢ / Σ countᵢ
norm = sqrt(Σ normᵢ²)"""


class Answers:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._compared: tuple[object, int, Difference | None] = (None, 0, None)

    def runs(self, query: Query) -> Answer:
        return {"runs": self._runs.names()}

    def run(self, query: Query) -> Answer:
        store = self._runs.get(query["run"], refresh=True)
        if query.get("other"):
            self._runs.get(query["other"], refresh=True)
        present = {row.kind: None for row in store.rows}
        ordered = [kind for kind in kinds.BUILT_IN if kind in present]
        unfinished, alerts = store.unfinished, store.alerts[:_MAX_ALERTS]
        if unfinished is not None and unfinished.alert not in (None, *alerts):
            alerts[-1:] = filter(None, [unfinished.alert])
        has_steps = len(store.steps) > 0
        return {
            "layout": str(store.layout),
            "rows": len(store.rows),
            "count": len(store.steps),
            "first": int(store.steps[0]) if has_steps else None,
            "last": int(store.steps[-1]) if has_steps else None,
            "unfinished": unfinished and {"step": unfinished.step, "message": unfinished.message},
            "revision": [run.revision for run in self._stores(query)],
            "kinds": {kind: _stats_of(store, kind) for kind in [*ordered, *present]},
            "alerts": [{**alert.as_dict(), "layer": layer_of(alert.name)} for alert in alerts],
            "alertCount": len(store.alerts),
            "damage": store.damage[:3],
        }

    def heatmap(self, query: Query) -> Answer:
        store, *other = self._stores(query)
        pair = Pair(store, other[0]) if other else None
        steps, rows = (pair.steps, pair.rows) if pair else (store.steps, store.rows)
        lines, stat = _lines(rows, query), query["stat"]
        first, stop = _window(steps, query)
        if not lines or first == stop:
            return {"lines": []}
        if pair:
            source, stat = pictures.errors_of(pair, lines, query["kind"]), "error"
        else:
            source = pictures.values_of(store, lines, stat)
        columns = max(min(int(query["columns"]), _MAX_CELLS // len(lines)), 1)
        weight = len(rows) if pair else len(members_of(lines)[0])
        picture = pictures.reduce(source, first, stop, columns, weight, stat)
        relative = query.get("relative") and not pair
        return {
            "lines": [line._asdict() | {"members": len(line.members)} for line in lines],
            "firsts": steps[picture.edges[:-1]].tolist(),
            "lasts": steps[picture.edges[1:] - 1].tolist(),
            "values": _packed(picture.values),
            "steps": _packed(np.where(picture.positions < 0, -1, steps[picture.positions])),
            "baselines": _packed(pictures.baselines(source, len(steps))) if relative else None,
            "tolerance": pair and pair.tolerance,
        }

    def details(self, query: Query) -> Answer:
        """One line's curves, its values at one step, and all lines' values at that step."""
        stores, stat = self._stores(query), query["stat"]
        store = stores[0]
        shown = _lines(store.rows, query)
        line = _line_named(shown, query["name"])
        at = _position(store.steps, int(query["step"]))
        exact = {}
        for name in _stats_of(store, query["kind"]):
            if len(line.members) == 1 or not STATISTICS[name].moments:
                exact[name] = [
                    _value_at(run, query, name, int(store.steps[at[0]])) for run in stores
                ]
        profile, present = pictures.values_of(store, shown, stat)(at)
        assert store.layout is not None
        merging = [f"its {len(line.members)} weights, merged; expand the layer to see how each is"]
        if len(line.members) == 1:
            row = store.rows[line.members[0]]
            merging = describe_merge(row, store.layout)
            if row.reason:
                merging.append(f"where it is left out: {row.reason}")
        charted = dict.fromkeys(
            [stat, *(s for s in statistics.DEFAULT if {s, stat} != {"norm", "rms"})]
        )
        return {
            "step": int(store.steps[at[0]]),
            "exact": exact,
            "curves": {name: [_curve(run, query, name) for run in stores] for name in charted},
            "profile": {
                "names": [other.name for other in shown],
                "values": [
                    _json(v) if p else None for v, p in zip(profile[0], present[0], strict=True)
                ],
            },
            "merging": merging,
            "formula": _FORMULAS,
        }

    def divergence(self, query: Query) -> Answer:
        """For live runs, only the steps that are new since the last call are compared."""
        a, b = self._stores(query)
        pair = Pair(a, b)
        identity = (a, a.rewrites, b, b.rewrites)
        start, first = self._compared[1:] if self._compared[0] == identity else (0, None)
        if first is None:
            first = next(iter(pair.compare(few=1, stop_early=True, start=start).first_few), None)
        self._compared = identity, len(pair.steps), first
        found = first and {key: _json(value) for key, value in first._asdict().items()}
        return {
            "first": first and {**(found or {}), "layer": layer_of(first.name)},
            "tolerance": pair.tolerance,
        }

    def _stores(self, query: Query) -> list[Store]:
        return [self._runs.get(query[key]) for key in ("run", "other") if query.get(key)]


def _stats_of(store: Store, kind: str) -> list[str]:
    return [
        name
        for name, statistic in STATISTICS.items()
        if statistic.kind in (None, kind) and (store.has_moments or not statistic.moments)
    ]


def _lines(rows: list[Row], query: Query) -> list[Line]:
    statistics.require_known("stat", [query["stat"]])
    by_layer = not query.get("all")
    if query["kind"] not in kinds.FLOWING and STATISTICS[query["stat"]].moments:
        by_layer = False
    expanded = query.get("expanded", "").split("\n")
    return lines_of(rows, query["kind"], query.get("pattern", ""), by_layer, expanded)


def _line_named(lines: list[Line], name: str) -> Line:
    for line in lines:
        if line.name == name:
            return line
    raise ValueError(f"{name} is not in this view")


def _window(steps: Ints, query: Query) -> tuple[int, int]:
    first = np.searchsorted(steps, int(query.get("first") or steps[0]))
    stop = np.searchsorted(steps, int(query.get("last") or steps[-1]), side="right")
    return int(first), int(max(first, stop))


def _position(steps: Ints, step: int) -> Ints:
    return np.minimum(np.searchsorted(steps, [step]), len(steps) - 1)


def _source(store: Store, query: Query, stat: str) -> pictures.Source | None:
    lines = [line for line in _lines(store.rows, query) if line.name == query["name"]]
    known = stat in _stats_of(store, query["kind"])
    return pictures.values_of(store, lines, stat) if lines and known else None


def _value_at(store: Store, query: Query, stat: str, step: int) -> object:
    source, at = _source(store, query, stat), _position(store.steps, step)
    if source is None or store.steps[at[0]] != step:
        return None
    value, present = source(at)
    return _json(float(value[0, 0])) if present[0, 0] else None


def _curve(store: Store, query: Query, stat: str) -> list[tuple[int, object]]:
    """The lowest and the highest point of each stretch of steps, in order."""
    source, (first, stop) = _source(store, query, stat), _window(store.steps, query)
    if source is None or first == stop:
        return []
    values, present = source(np.arange(first, stop))
    values, steps = values[present], store.steps[first:stop][present[:, 0]]
    stretches = np.array_split(np.arange(len(values)), min(_CURVE_POINTS, len(values)) or 1)
    kept = {int(s[pick(values[s])]) for s in stretches if len(s) for pick in (np.argmin, np.argmax)}
    return [(int(steps[index]), _json(float(values[index]))) for index in sorted(kept)]


def _packed(array: Floats | Ints) -> str:
    return base64.b64encode(np.ascontiguousarray(array, "<f8").tobytes()).decode()


def _json(value: object) -> object:
    """JSON has no NaN or infinity; these strings are what JavaScript's ``Number`` reads."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
