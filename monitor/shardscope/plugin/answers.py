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
from shardscope.plugin.lines import Line, layer_of, lines_of
from shardscope.plugin.runs import Runs
from shardscope.storage.reader import Store

Query = Mapping[str, str]
Answer = dict[str, Any]

_MAX_ALERTS = 500
_MAX_CELLS = 1 << 19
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
            "damage": list(store.damage.findings)[:3],
        }

    def heatmap(self, query: Query) -> Answer:
        store, *other = self._stores(query)
        pair = Pair(store, other[0]) if other else None
        steps, rows = (pair.steps, pair.rows) if pair else (store.steps, store.rows)
        lines, stat = _lines(rows, query), query["stat"]
        first, stop = _window(steps, query)
        if not lines or first == stop:
            return {"lines": []}
        columns = max(min(int(query["columns"]), _MAX_CELLS // len(lines)), 1)
        window = range(first, stop)
        if pair:
            source = pictures.errors_of(pair, lines, query["kind"])
            picture = pictures.reduce(source, steps, window, columns, len(rows), "error")
        else:
            source = pictures.values_of(store, lines, stat)
            picture = pictures.of_store(store, lines, stat, window, columns)
        relative = query.get("relative") and not pair
        return {
            "lines": [line._asdict() | {"members": len(line.members)} for line in lines],
            "firsts": steps[picture.edges[:-1]].tolist(),
            "lasts": steps[picture.edges[1:] - 1].tolist(),
            "values": _packed(picture.values),
            "steps": _packed(picture.steps),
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
        stats = _stats_of(store, query["kind"])
        stats = [name for name in stats if len(line.members) == 1 or not STATISTICS[name].moments]
        exact = [_values_at(run, query, stats, int(store.steps[at[0]])) for run in stores]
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
        curves = [_curves(run, query, list(charted)) for run in stores]
        return {
            "step": int(store.steps[at[0]]),
            "exact": {name: [own[name] for own in exact] for name in stats},
            "curves": {name: [own[name] for own in curves] for name in charted},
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


def _named_line(store: Store, query: Query) -> list[Line]:
    """Empty if this run has none of that name."""
    return [line for line in _lines(store.rows, query) if line.name == query["name"]][:1]


def _values_at(store: Store, query: Query, stats: list[str], step: int) -> dict[str, object]:
    lines, at = _named_line(store, query), _position(store.steps, step)
    values: dict[str, object] = dict.fromkeys(stats)
    if lines and store.steps[at[0]] == step:
        columns = pictures.columns_of(store, lines, at)
        for stat in set(stats) & set(_stats_of(store, query["kind"])):
            value, present = STATISTICS[stat](columns)
            values[stat] = _json(float(value[0, 0])) if present[0, 0] else None
    return values


def _curves(store: Store, query: Query, stats: list[str]) -> dict[str, list[tuple[int, object]]]:
    lines, window = _named_line(store, query), range(*_window(store.steps, query))
    known = [stat for stat in stats if stat in _stats_of(store, query["kind"])]
    curves = pictures.curves(store, lines[0], known, window) if lines and window else {}
    return {stat: [(step, _json(value)) for step, value in curves.get(stat, [])] for stat in stats}


def _packed(array: Floats | Ints) -> str:
    return base64.b64encode(np.ascontiguousarray(array, "<f8").tobytes()).decode()


def _json(value: object) -> object:
    """JSON has no NaN or infinity; these strings are what JavaScript's ``Number`` reads."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
