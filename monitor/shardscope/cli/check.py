"""Run the alert rules again on a stored run, with other thresholds if you like."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardscope.alerts import replay, rules
from shardscope.cli import terminal
from shardscope.cli.terminal import say
from shardscope.core.messages import count_of
from shardscope.core.patterns import require_match, split_kind
from shardscope.core.report import Alert
from shardscope.storage.reader import Store

_EXAMPLE = "such as spike.factor=5, spike.exclude='layers.3.*' or trend=off"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a run's logdir")
    terminal.add_attempt_option(parser)
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="RULE.THRESHOLD=VALUE",
        help=f"repeatable, {_EXAMPLE}",
    )


def run(options: argparse.Namespace) -> int:
    settings = _settings(options.set)
    with terminal.open_run(options.logdir, options.attempt) as store:
        _require_matches(settings, store)
        with terminal.progress("checking") as update:
            alerts = replay.replay(store, settings, update)
        say(terminal.describe(store))
        say()
        handled = sum(alert.handled for alert in alerts)
        say(f"Alerts: {len(alerts) or 'none'}{f' ({handled} handled)' if handled else ''}")
        for alert in alerts:
            say(f"  {alert}")
        say()
        for line in _what_was_not_seen(store):
            say(line)
    return 0


def _settings(assignments: Sequence[str]) -> rules.Settings:
    option: dict[str, Any] = {}
    for assignment in assignments:
        target, equals, value = (part.strip() for part in assignment.partition("="))
        rule, _, threshold = target.partition(".")
        start = f"--set {assignment}"
        if rule not in rules.BUILT_IN:
            raise ValueError(f"{start} names no rule; choose from {', '.join(rules.BUILT_IN)}")
        if not threshold and value.lower() in ("off", "false"):
            option[rule] = False
            continue
        if not (equals and threshold and value):
            raise ValueError(f"{start} must be RULE.THRESHOLD=VALUE, {_EXAMPLE}")
        if threshold not in rules.thresholds_of(rule):
            known = ", ".join(rules.thresholds_of(rule))
            raise ValueError(f"{start}: {rule} has no threshold {threshold!r}; it has {known}")
        if replay.needs_live_run(rule):
            raise ValueError(f"{start}: {rule} needs a live run; set it in watch(alerts=...)")
        thresholds = option[rule] = option.get(rule) or {}
        if threshold == rules.EXCLUDE:
            thresholds.setdefault(threshold, []).append(value)
        else:
            thresholds[threshold] = _number(start, value)
    return rules.parse(option)


def _number(assignment: str, text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        raise ValueError(f"{assignment}: {text!r} must be a number, such as 5 or 2.5") from None
    return int(number) if number.is_integer() else number


def _require_matches(settings: rules.Settings, store: Store) -> None:
    for rule, thresholds in settings.items():
        for pattern in thresholds.get(rules.EXCLUDE, ()):
            kind, glob = split_kind(pattern, {row.kind for row in store.rows})
            names = dict.fromkeys(row.name for row in store.rows if kind in (row.kind, None))
            require_match(f"{rule}.exclude", glob, names)


def _what_was_not_seen(store: Store) -> list[str]:
    live = [rule for rule in rules.BUILT_IN if replay.needs_live_run(rule)]
    lines = [
        f"These rules need a live run, and were not run: {', '.join(live)}. Nor was not_learning,"
        " except for gradients that are all zeros."
    ]
    stored = [alert for alert in store.alerts if _needs_live_run(alert)]
    if stored:
        counted = count_of(len(stored), "alert")
        lines.append(f"The run has stored {counted} that may need one; see `shardscope report`.")
    if len(store.steps) > 1 and np.diff(store.steps).min() > 1:
        lines.append("Not every step is stored, so the run itself may have seen more.")
    if store.unfinished is not None:
        lines.append(f"The job stopped, and left no table to check: {store.unfinished.message}")
    return lines + store.notices


def _needs_live_run(alert: Alert) -> bool:
    is_built_in = alert.rule in rules.BUILT_IN
    return not is_built_in or alert.rule == "not_learning" or replay.needs_live_run(alert.rule)
