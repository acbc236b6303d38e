"""The ranks that an alert names, against the others."""

from __future__ import annotations

import posixpath

import numpy as np

from shardscope.core.messages import name_ranks
from shardscope.core.report import Alert, RankValues
from shardscope.plugin import curves, encoding
from shardscope.plugin.encoding import Answer
from shardscope.plugin.lines import Part
from shardscope.plugin.runs import Runs
from shardscope.plugin.view import Query, window_of
from shardscope.storage import names
from shardscope.storage.reader import Store

_REPLICAS = 4
"""Each has a run of its own to open, so the curves of only so many are drawn."""


def describe_peers(runs: Runs, store: Store, query: Query, name: str, step: int) -> Answer | None:
    """None unless an alert names this tensor and some ranks at this step."""
    key = (step, query["kind"], name)
    alerts = [own for own in store.alerts if (own.step, own.kind, own.name) == key and own.ranks]
    if not alerts or store.layout is None or store.layout.size == 1:
        return None
    alert = alerts[0]
    stat = RankValues.stat_of(alert.kind)
    answer: Answer = {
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
            answer.update(ranks=row.ranks, values=[encoding.number(own) for own in row.values])
    return answer


def _replica_curves(
    runs: Runs, store: Store, query: Query, alert: Alert, stat: str
) -> list[Answer]:
    """If the run has ``per_replica=True``. The first is a replica that the alert names."""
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
