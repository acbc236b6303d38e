"""Give a verdict on a run, with its alerts and warnings, or a line on each of several runs."""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence

import numpy as np

from shardscope.analysis import vitals
from shardscope.analysis.layers import attention_by_layer, loads_by_layer, trends
from shardscope.analysis.tokens import describe_inputs
from shardscope.analysis.verdict import by_gravity, verdict
from shardscope.cli import sweep, terminal
from shardscope.cli.terminal import say
from shardscope.core import kinds
from shardscope.core.messages import count_of, name_numbers, name_some
from shardscope.core.report import Alert
from shardscope.core.rows import Row
from shardscope.core.table import Ints
from shardscope.storage.reader import Store

_ALERTS = 8
_ALERTS_WITH_VITALS = 2
_STEPS = 6
_WARNINGS = 10
_SETTINGS_CHANGES = 10
_LAYERS = 2
_WORST_LAYERS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "logdirs", metavar="RUN", nargs="+", help="a run's logdir; several give a line each"
    )
    terminal.add_attempt_option(parser)


def run(options: argparse.Namespace) -> int:
    if len(options.logdirs) > 1:
        return sweep.say_table(options.logdirs, options.attempt)
    with terminal.open_run(options.logdirs[0], options.attempt) as store:
        first, *rest = verdict(store)
        say(f"Verdict: {first}")
        for line in rest:
            say(f"         {line}")
        say()
        say(terminal.describe(store))
        say()
        shown = by_gravity(store.alerts, store)[:_ALERTS]
        _say_alerts(store, shown)
        if len(store.steps):
            _say_vitals(store, shown)
            _say_attention(store)
            _say_experts(store)
        _say_settings_changes(store)
        _say_warnings(store)
        _say_attempts(store)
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
    say()
    say("Attempts (* is shown; --attempt N shows another):")
    lines = []
    for attempt in store.attempts.values():
        steps = "no finished step"
        if attempt.step_count:
            steps = f"steps {attempt.first_step} to {attempt.last_step}"
        written = time.strftime("%Y-%m-%d %H:%M", time.localtime(attempt.last_written))
        lines.append(
            (
                f"{'*' if attempt.number in shown else ' '} attempt {attempt.number}",
                steps if attempt.step_count != 1 else f"step {attempt.first_step}",
                "" if attempt.resumes is None else f"resumes {attempt.resumes}",
                count_of(attempt.alert_count, "alert") if attempt.alert_count else "",
                f"until {written}",
            )
        )
    terminal.table(lines)


def _say_alerts(store: Store, shown: Sequence[Alert]) -> None:
    if store.unfinished is not None and store.unfinished.alert is None:
        say(f"Stopped: {store.unfinished.message}")
        say()
    say(f"Alerts: {len(store.alerts) or 'none'}")
    for alert in sorted(shown, key=lambda alert: alert.step):
        say(f"  {alert}")
        for line in describe_inputs(store, alert):
            say(f"    {line}")
    if len(store.alerts) > len(shown):
        say(f"  and {len(store.alerts) - len(shown):,} more, in alerts.jsonl")


def _say_vitals(store: Store, alerts: Sequence[Alert]) -> None:
    """Print the vitals around the gravest alerts, and at both ends of the run."""
    grave = [alert for alert in alerts if not alert.handled][:_ALERTS_WITH_VITALS]
    positions = [vitals.throughout(store, 2 if grave else _STEPS)]
    positions += [vitals.around(store, alert.step) for alert in grave]
    found = vitals.read_vitals(store, np.unique(np.concatenate(positions)))
    columns = {
        "loss": found.loss,
        "learning rate": found.learning_rate,
        "gradient norm": found.gradient_norm,
    }
    columns = {title: series for title, series in columns.items() if series.present.any()}
    if not columns:
        return
    lines = [["step", *columns, ""]]
    for place, step in enumerate(found.steps.tolist()):
        cells = [
            f"{series.values[place]:.4g}" if series.present[place] else "-"
            for series in columns.values()
        ]
        rules = dict.fromkeys(alert.rule for alert in alerts if alert.step == step)
        lines.append([str(step), *cells, f"<- {', '.join(rules)}" if rules else ""])
    say()
    say("Around the alerts:" if grave else "Over the run:")
    terminal.table(lines)
    if "loss" not in columns:
        say('  The loss is not stored; to have it here, call monitor.scalar("loss", loss).')


def _say_attention(store: Store) -> None:
    steps, layers = attention_by_layer(store)
    if not layers:
        return
    lines = [["layer", "largest logit", "mean entropy"]]
    for layer in layers[:_WORST_LAYERS]:
        logits = _change(layer.first_logit, layer.recent_logit)
        lines.append([layer.name, logits, _change(layer.first_entropy, layer.recent_entropy)])
    say()
    say(f"Attention, at step {store.steps[0]} -> {_span(steps)}{_worst_of(len(layers))}:")
    terminal.table(lines)


def _say_experts(store: Store) -> None:
    steps, layers = loads_by_layer(store)
    if not layers:
        return
    lines = [["router", "busiest", "without tokens"]]
    for layer in layers[:_WORST_LAYERS]:
        busiest = (
            f"expert {layer.shares.argmax()} of {len(layer.shares)}, with {layer.shares.max():.0%}"
            f" (x{layer.imbalance:.2g} an even share)"
        )
        idle = name_numbers("expert", layer.idle) if layer.idle else "none"
        lines.append([layer.name, busiest, idle])
    say()
    say(f"Expert load, at {_span(steps)}{_worst_of(len(layers))}:")
    terminal.table(lines)


def _change(first: float, recent: float) -> str:
    if np.isnan(recent):
        return "-"
    start = "?" if np.isnan(first) else f"{first:.3g}"
    return f"{start} -> {recent:.3g}"


def _span(steps: Ints) -> str:
    return f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"


def _worst_of(layers: int) -> str:
    return f" (the worst {_WORST_LAYERS} of {layers} layers)" if layers > _WORST_LAYERS else ""


def _say_settings_changes(store: Store) -> None:
    changes = store.settings_changes()
    if changes:
        say()
        say(f"Settings changed: {count_of(len(changes), 'time')}")
    for step, text in changes[-_SETTINGS_CHANGES:]:
        say(f"  from step {step}: {text}")


def _say_warnings(store: Store) -> None:
    warnings = store.warnings()
    if warnings:
        say()
        say(f"Warnings: {len(warnings)}")
    for warning in warnings[:_WARNINGS]:
        say(f"  around step {warning.step}: {warning.text}")
    if len(warnings) > _WARNINGS:
        say(f"  and {len(warnings) - _WARNINGS:,} more, in the job's log")


def _say_trends(store: Store) -> None:
    shown_elsewhere = (*kinds.DERIVED, kinds.SCALAR)
    present = dict.fromkeys(row.kind for row in store.rows if row.kind not in shown_elsewhere)
    shown: list[str] = [kind for kind in kinds.DEFAULT if kind in present] or list(present)
    if not shown:
        return
    largest: list[Sequence[str]] = []
    fastest: list[Sequence[str]] = []
    for kind in shown:  # Each kind is ranked alone, or biases that start at 0 would fill the list.
        of_kind = trends(store, kind)
        for trend in sorted(of_kind, key=lambda trend: -trend.late)[:_LAYERS]:
            largest.append((kind, trend.row.name, f"{trend.late:.3g}"))
        growing = [trend for trend in of_kind if trend.growth > 1.005]
        for trend in sorted(growing, key=lambda trend: -trend.growth)[:_LAYERS]:
            change = f"from {trend.early:.3g} to {trend.late:.3g}"
            fastest.append((kind, trend.row.name, f"x{trend.growth:.3g}", change))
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
