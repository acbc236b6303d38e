"""Show a run's layout, its alerts, and its largest and fastest-growing layers."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from shardscope.analysis.overview import trends
from shardscope.cli import terminal
from shardscope.cli.terminal import say
from shardscope.core import kinds
from shardscope.core.messages import name_some
from shardscope.core.rows import Row

_ALERTS = 6
_LAYERS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a run's logdir")


def run(options: argparse.Namespace) -> int:
    store = terminal.open_run(options.logdir)
    say(terminal.describe(store))
    say()
    fatal = None if store.unfinished is None else store.unfinished.alert
    if store.unfinished is not None and fatal is None:
        say(f"Stopped: {store.unfinished.message}")
        say()
    alerts = sorted(store.alerts, key=lambda alert: (alert != fatal, alert.handled))
    say(f"Alerts: {len(alerts) or 'none'}")
    for alert in sorted(alerts[:_ALERTS], key=lambda alert: alert.step):
        say(f"  {alert}")
    if len(alerts) > _ALERTS:
        say(f"  and {len(alerts) - _ALERTS:,} more, in alerts.jsonl")
    if not len(store.steps):
        return 0
    _say_what_is_left_out(store.rows)
    present = dict.fromkeys(row.kind for row in store.rows)
    shown: list[str] = [kind for kind in kinds.DEFAULT if kind in present] or list(present)
    by_kind = [trends(store, kind) for kind in shown]
    largest = [
        (trend.row.kind, trend.row.name, f"{trend.late:.3g}")
        for own in by_kind
        for trend in sorted(own, key=lambda trend: -trend.late)[:_LAYERS]
    ]
    # By kind, or biases that start at zero would fill the list.
    growing = (
        sorted((t for t in own if t.growth > 1.005), key=lambda t: -t.growth) for own in by_kind
    )
    fastest = [
        (t.row.kind, t.row.name, f"x{t.growth:.3g}", f"from {t.early:.3g} to {t.late:.3g}")
        for own in growing
        for t in own[:_LAYERS]
    ]
    for title, lines in (("Largest, by recent rms", largest), ("Fastest-growing, by rms", fastest)):
        say()
        say(f"{title}:{'' if lines else ' none'}")
        terminal.table(lines)
    return 0


def _say_what_is_left_out(rows: Sequence[Row]) -> None:
    by_reason: dict[str, list[str]] = {}
    for row in rows:
        if row.reason:
            by_reason.setdefault(row.reason, []).append(f"{row.kind} {row.name}")
    if by_reason:
        say()
        say("Left out, at some steps or all:")
    for reason, names in by_reason.items():
        say(f"  {name_some(names)}: {reason}")
