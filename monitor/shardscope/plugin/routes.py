"""The page's requests, answered as plain data. ``query`` holds a request's parameters.

The routes are private to the page, and give only the keys that it reads.
"""

from __future__ import annotations

from typing import NamedTuple

from shardscope.analysis import comparison_text
from shardscope.analysis.compare import Comparison, Pair
from shardscope.analysis.tokens import describe_inputs
from shardscope.analysis.verdict import by_gravity
from shardscope.core import kinds
from shardscope.plugin import curves, encoding
from shardscope.plugin.details import describe_cell, describe_peers, describe_position
from shardscope.plugin.encoding import JsonObject
from shardscope.plugin.heatmap import describe_alert, describe_heatmap
from shardscope.plugin.runs import Runs
from shardscope.plugin.spreadsheet import as_csv
from shardscope.plugin.tree import nodes_around, tree_of
from shardscope.plugin.view import Query, View, scalars_of, stats_of, window_of
from shardscope.storage.reader import Store

_MAX_ALERTS = 500
_MAX_WARNINGS = 50


class _Compared(NamedTuple):
    """How far the latest comparison has got."""

    runs: object
    steps: int
    result: Comparison


class Routes:
    """One method for each route."""

    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        self._compared = _Compared(None, 0, Comparison())

    def runs(self, query: Query) -> JsonObject:
        """List the runs. ``ours`` leaves out the folders that only another tool has written in."""
        return {"runs": self._runs.names(), "ours": self._runs.our_names()}

    def launch(self, query: Query) -> JsonObject:
        """Find the run and the attempt of a link that ``notify=`` has posted."""
        found = self._runs.find_launch(query["launch"], int(query.get("step") or 0))
        if found is None:
            raise ValueError(
                "This link is to a run that is not within TensorBoard's --logdir, or whose files"
                " have not arrived yet."
            )
        return {"run": found[0], "attempt": str(found[1] or "")}

    def run(self, query: Query) -> JsonObject:
        """Describe a run. Only this route takes in new steps, so that the others agree with it."""
        store, *others = self._stores(query, refresh=True)
        present = dict.fromkeys(row.kind for row in store.rows)
        ordered = [kind for kind in kinds.BUILT_IN if kind in present]
        unfinished, has_steps = store.unfinished, len(store.steps) > 0
        changes = store.settings_changes()[-_MAX_WARNINGS:]
        scalars = curves.other_scalars(store)
        alerts = by_gravity(store.alerts, store)[:_MAX_ALERTS]
        return {
            "layout": str(store.layout),
            "rows": len(store.rows),
            "count": len(store.steps),
            "first": int(store.steps[0]) if has_steps else None,
            "last": int(store.steps[-1]) if has_steps else None,
            "unfinished": unfinished and {"step": unfinished.step, "message": unfinished.message},
            # The page redraws whenever this whole response changes.
            "revision": [run.revision for run in (store, *others)],
            "kinds": {kind: stats_of(store, kind) for kind in [*ordered, *present]},
            "context": curves.context_titles(store),
            "scalars": scalars,
            "usualScalars": curves.usual_scalars(scalars),
            "changes": [{"step": step, "text": text} for step, text in changes],
            "alerts": [describe_alert(alert) for alert in alerts],
            "alertCount": len(store.alerts),
            "handledCount": sum(alert.handled for alert in store.alerts),
            "warnings": [warning._asdict() for warning in store.warnings()[:_MAX_WARNINGS]],
            "damage": list(store.damage.findings)[:3],
            "notices": store.notices,
            "attempt": store.attempt,
            "attemptIds": store.attempt_ids,
            "attempts": _attempts_of(store),
            "latest": self._runs.get(query["run"]).attempt,
            "other": query.get("other", ""),
            "otherAttemptIds": others[0].attempt_ids if others else [],
            "otherAttempt": others[0].attempt if others else None,
            "otherAttempts": _attempts_of(others[0]) if others else [],
        }

    def heatmap(self, query: Query) -> JsonObject:
        return describe_heatmap(self._view(query), int(query["columns"]))

    def context(self, query: Query) -> JsonObject:
        """The loss, the learning rate, the gradient norm and some ``scalars``: each run's curve."""
        by_run = [
            curves.context_of(run, window_of(run.steps, query), scalars_of(query))
            for run in self._stores(query)
        ]
        return {
            title: [encoding.points(found.get(title, [])) for found in by_run]
            for title in by_run[0]
        }

    def details(self, query: Query) -> JsonObject:
        view = self._view(query)
        cell = describe_cell(view, query)
        peers = describe_peers(self._runs, view.store, query, cell["row"], cell["step"])
        return {**cell, "peers": peers}

    def alert(self, query: Query) -> JsonObject:
        """Describe an alert's position and its kept inputs."""
        store = self._stores(query)[0]
        wanted = (int(query["step"]), query["rule"], query.get("kind", ""), query.get("name", ""))
        for alert in store.alerts:
            if (alert.step, alert.rule, alert.kind, alert.name) == wanted:
                return {"lines": [*describe_position(alert), *describe_inputs(store, alert)]}
        return {"lines": []}

    def locate(self, query: Query) -> JsonObject:
        """The line of a row, and those that have to be open for it to be in view."""
        stores = self._stores(query)
        rows = tuple(Pair(stores[0], stores[1]).rows if len(stores) > 1 else stores[0].rows)
        for position, row in enumerate(rows):
            if row[:2] == (query["kind"], query.get("name", "")):
                nodes = nodes_around(tree_of(rows, row.kind), position)
                return {"line": nodes[-1].name, "parents": [node.name for node in nodes[:-1]]}
        return {"line": None, "parents": []}

    def divergence(self, query: Query) -> JsonObject:
        """Find two runs' first difference. Steps that the last call compared are passed over."""
        a, b = self._stores(query)
        pair = Pair(a, b)
        runs = [(run.folder.location, run.attempt_ids, run.attempt, run.rewrites) for run in (a, b)]
        compared = self._compared
        if compared.runs != runs:
            compared = _Compared(runs, pair.shared_steps, Comparison())
        result = compared.result
        if not result.first_few:
            result = pair.compare(few=1, stop_early=True, start=compared.steps, earlier=result)
        self._compared = _Compared(runs, len(pair.steps), result)
        pair.require_values(result)

        notes, first = comparison_text.only_in_one(pair), None
        if result.first_few:
            notes.insert(0, f"Compared: {comparison_text.scope(pair)}.")
            [difference] = result.first_few
            keys = ("step", "kind", "name", "stat", "a", "b")
            first = {key: encoding.number(getattr(difference, key)) for key in keys}
        else:
            notes += comparison_text.not_compared(pair, result)
        doubts = comparison_text.doubts(pair, result, may_be_running=True)
        verdict = comparison_text.verdict(pair, result, doubts)
        return {"first": first, "verdict": verdict, "notes": notes}

    def csv(self, query: Query) -> JsonObject:
        return {"text": as_csv(self._view(query), query)}

    def _view(self, query: Query) -> View:
        return View(self._stores(query), query)

    def _stores(self, query: Query, *, refresh: bool = False) -> list[Store]:
        stores = [self._runs.get(query["run"], _number(query.get("attempt")), refresh=refresh)]
        if query.get("other"):
            attempt = _number(query.get("otherAttempt"))
            stores.append(self._runs.get(query["other"], attempt, refresh=refresh))
        return stores


def _number(text: str | None) -> int | None:
    return int(text) if text else None


def _attempts_of(store: Store) -> list[JsonObject]:
    keys = ("number", "first_step", "last_step", "resumes", "alert_count")
    return [{key: getattr(attempt, key) for key in keys} for attempt in store.attempts.values()]
