"""Show a run's layout, its attempts, its alerts, and its largest and fastest-growing layers."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence

from shardscope.analysis.overview import trends
from shardscope.cli import terminal
from shardscope.cli.terminal import say
from shardscope.core import kinds
from shardscope.core.messages import count_of, name_some
from shardscope.core.rows import Row
from shardscope.storage.reader import Store

_ALERTS = 6
_LAYERS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a run's logdir")
    terminal.add_attempt_option(parser)


def run(options: argparse.Namespace) -> int:
    with terminal.open_run(options.logdir, options.attempt) as store:
        say(terminal.describe(store))
        say()
        _say_attempts(store)
        _say_alerts(store)
        if len(store.steps):
            _say_what_is_left_out(store.rows)
            _say_trends(store)
    return 0


def _say_attempts(store: Store) -> None:
    if len(store.attempts) < 2:
        return
    shown = set()
    number = store.attempt
    while number is not None:
        shown.add(number)
        number = store.attempts[number].resumes
    say("Attempts (* is shown; --attempt N shows another):")
    lines = []
    for own in store.attempts.values():
        steps = "no finished step"
        if own.step_count:
            steps = f"steps {own.first_step} to {own.last_step}"
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(own.last_written))
        lines.append(
            (
                f"{'*' if own.number in shown else ' '} attempt {own.number}",
                steps if own.step_count != 1 else f"step {own.first_step}",
                "" if own.resumes is None else f"resumes {own.resumes}",
                count_of(own.alert_count, "alert") if own.alert_count else "",
                f"until {written}",
            )
        )
    terminal.table(lines)
    say()


def _say_alerts(store: Store) -> None:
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


def _say_trends(store: Store) -> None:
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
