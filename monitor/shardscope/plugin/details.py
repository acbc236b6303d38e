"""The side panel's details of one cell: its curves, its values, the other lines' values at that
step, and the ranks that an alert names there.
"""

from __future__ import annotations

import posixpath

import numpy as np

from shardscope.core import kinds, members, statistics
from shardscope.core.messages import name_ranks
from shardscope.core.patterns import module_of, path_to
from shardscope.core.positions import bracketed
from shardscope.core.report import Alert, RankValues
from shardscope.core.rows import describe_merge
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Ints
from shardscope.plugin import curves, encoding, pictures
from shardscope.plugin.encoding import JsonObject
from shardscope.plugin.heatmap import describe_members
from shardscope.plugin.lines import Line, Part
from shardscope.plugin.runs import Runs
from shardscope.plugin.view import Query, View, stats_of, window_of
from shardscope.storage import names
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

_FORMULAS = """Over shards and microbatches i, with replicas once:
max = max(maxᵢ), min = min(minᵢ)
mean = Σ countᵢ·meanᵢ / Σ countᵢ
norm = sqrt(Σ normᵢ²)"""
_BESIDE_MEMBER = {
    kinds.EXPERT_LOAD: ("an even share", "mean"),
    kinds.EXPERT_OUTPUT: ("the experts' mean", "mean"),
}
"""What a member's value is shown beside, and which statistic of its row that is."""
_REPLICAS = 4
"""The most replicas whose curves are drawn, since each has a run of its own to open."""


def describe_cell(view: View, query: Query) -> JsonObject:
    """Describe a cell. If its line shows the worst of several rows, ``row`` says which."""
    line = _line_named(view, query["name"])
    position = min(int(np.searchsorted(view.steps, int(query["step"]))), len(view.steps) - 1)
    step = int(view.steps[position])
    beside = _lines_beside(view, line)
    profiles = [_profile(view, store, beside, step) for store in view.stores]
    by_name = {view.name_of(line, part): part for part in line.parts}
    part = by_name.get(query.get("row", ""))
    if part is None:
        part = line.parts[profiles[0].choices[beside.index(line), 0]]

    by_depth = [_values_by_line(profile) for profile in profiles]
    exact = [_values_at(view, store, part, step) for store in view.stores]
    charts = [_curves(view, store, part, query) for store in view.stores]
    return {
        "step": step,
        "row": view.name_of(line, part),
        "member": None if line.member is None else describe_members(view.kind),
        "exact": {name: [run.get(name) for run in exact] for name in exact[0]},
        "curves": {name: [run.get(name, []) for run in charts] for name in charts[0]},
        "profile": {"names": [other.name for other in beside], "values": by_depth[0]},
        "otherProfiles": by_depth[1:],
        "withheld": _why_left_out(view, part, step),
        "merging": _merging(view, part),
        "formula": _FORMULAS,
        "router": _router_within(view, line),
    }


def _line_named(view: View, name: str) -> Line:
    for line in view.lines:
        if line.name == name and line.rows:
            return line
    raise ValueError(f"{name} is not in this view")


def _position(store: Store, step: int) -> Ints:
    return np.searchsorted(store.steps, [step])


def _lines_beside(view: View, line: Line) -> list[Line]:
    """The lines to plot beside one: a head's or an expert's siblings, or else all other lines."""
    if line.member is None:
        return [other for other in view.lines if other.member is None]
    return [other for other in view.lines if other.member is not None and other.rows == line.rows]


def _profile(view: View, store: Store, lines: list[Line], step: int) -> pictures.Picture:
    """One column of one run's values."""
    lines = [line._replace(rows=view.rows_in(store, line.rows)) for line in lines]
    [position] = _position(store, step).tolist()
    window = range(position, position + 1)
    return pictures.of_store(store, lines, view.stat, window, 1, is_relative=view.is_relative)


def _values_by_line(profile: pictures.Picture) -> list[object]:
    cells = zip(profile.values[:, 0].tolist(), profile.steps[:, 0].tolist(), strict=True)
    return [encoding.number(value) if step >= 0 else None for value, step in cells]


def _known_stats(view: View, store: Store, part: Part) -> list[str]:
    stats = stats_of(store, view.kind)
    return [name for name in stats if len(part.rows) == 1 or not STATISTICS[name].moments]


def _values_at(view: View, store: Store, part: Part, step: int) -> dict[str, object]:
    stored_part, at = part._replace(rows=view.rows_in(store, part.rows)), _position(store, step)
    if part.member is not None:
        title = members.title_of(view.kind)
        found = {title: pictures.values_of(store, [stored_part], view.stat)(at)}
        beside, stat = _BESIDE_MEMBER.get(view.kind, (f"the layer's {title}", title))
        found[beside] = pictures.values_of(store, [Part(stored_part.rows)], stat)(at)
    else:
        columns = pictures.columns_of(store, [stored_part], at)
        found = {stat: STATISTICS[stat](columns) for stat in _known_stats(view, store, part)}
    return {
        name: encoding.number(value.item()) if present.item() else None
        for name, (value, present) in found.items()
    }


def _curves(view: View, store: Store, part: Part, query: Query) -> dict[str, object]:
    stored_part = part._replace(rows=view.rows_in(store, part.rows))
    window = window_of(store.steps, query)
    if not window:
        return {}
    if part.member is not None:
        curve = curves.of_part(store, stored_part, ["max"], window)["max"]
        return {members.title_of(view.kind): encoding.points(curve)}
    stats = [view.stat]
    for stat in statistics.DEFAULT:
        if stat != view.stat and {stat, view.stat} != {"norm", "rms"}:  # Those two look alike.
            stats.append(stat)
    known = _known_stats(view, store, part)
    stats = [stat for stat in stats if stat in known]
    found = curves.of_part(store, stored_part, stats, window)
    return {stat: encoding.points(curve) for stat, curve in found.items()}


def _why_left_out(view: View, part: Part, step: int) -> str | None:
    """The reason why a part is left out at this very step, or None if it is not."""
    for store in view.stores:
        rows = np.array(view.rows_in(store, part.rows))
        for row in rows[store.read(_position(store, step), rows)[f.MISSED][0] > 0]:
            return store.rows[row].reason or "no reason was stored"
    return None


def _merging(view: View, part: Part) -> list[str]:
    if len(part.rows) > 1:
        return [
            f"those of its {len(part.rows)} weights that have a value; open the line to see each"
        ]
    assert view.store.layout is not None
    row = view.rows[part.rows[0]]
    lines = describe_merge(row, view.store.layout)
    if row.reason:
        lines.append(f"where it is left out: {row.reason}")
    return lines


def _router_within(view: View, line: Line) -> str | None:
    """The only router in the line's module or, failing that, in the closest one around it."""
    if view.kind == kinds.EXPERT_LOAD:
        return None
    routers = [row.name for row in view.rows if row.kind == kinds.EXPERT_LOAD]
    modules = [*line.parents, module_of(line.name)]
    for module in reversed(modules):
        within = [router for router in routers if module in path_to(router)]
        if within:
            return within[0] if len(within) == 1 else None
    return None


def describe_position(alert: Alert) -> list[str]:
    if not (alert.position and alert.shape):
        return []
    line = f"position {bracketed(alert.position)} of {bracketed(alert.shape)}"
    if alert.global_position is not None:
        line += f", or {bracketed(alert.global_position)} of the joined shards"
    return [line]


def describe_peers(
    runs: Runs, store: Store, query: Query, name: str, step: int
) -> JsonObject | None:
    """Compare the ranks that an alert names with the others. Returns None unless an alert names
    this tensor and some ranks at this step.
    """
    key = (step, query["kind"], name)
    alerts = [alert for alert in store.alerts if (alert.step, alert.kind, alert.name) == key]
    alerts = [alert for alert in alerts if alert.ranks]
    if not alerts or store.layout is None or store.layout.size == 1:
        return None
    alert = alerts[0]
    stat = RankValues.stat_of(alert.kind)
    peers: JsonObject = {
        "named": alert.ranks,
        "title": name_ranks(alert.ranks),
        "stat": stat,
        "ranks": [],
        "values": [],
        "replicas": _replica_curves(runs, store, query, alert, stat),
        "hasReplicas": store.layout.dp > 1,
    }
    for row in store.read_rank_values(int(np.searchsorted(store.steps, step))):
        if (row.kind, row.name) == (alert.kind, alert.name):
            peers.update(ranks=row.ranks, values=[encoding.number(value) for value in row.values])
    return peers


def _replica_curves(
    runs: Runs, store: Store, query: Query, alert: Alert, stat: str
) -> list[JsonObject]:
    """The replicas' curves, with ``per_replica=True``. The first is one that the alert names."""
    grid = store.layout
    assert grid is not None and store.attempt is not None
    named = {view.data_index // grid.cp for view in grid.locate_all(alert.ranks)}
    others = [number for number in range(grid.dp) if number not in named]
    attempt_id = store.attempt_ids[store.attempt - 1]
    found = []
    for number in [*sorted(named)[:1], *others][:_REPLICAS]:
        run = posixpath.join(query["run"], names.replica_folder(number))
        replica = runs.find_attempt(run, attempt_id)
        if replica is None:
            continue
        rows = [n for n, row in enumerate(replica.rows) if row[:2] == (alert.kind, alert.name)]
        window = window_of(replica.steps, query)
        if rows and window:
            curve = curves.of_part(replica, Part(tuple(rows)), [stat], window)[stat]
            found.append(
                {"number": number, "isNamed": number in named, "curve": encoding.points(curve)}
            )
    return found
