"""The table that ``shardscope report`` prints of several runs."""

from __future__ import annotations

from collections.abc import Sequence

from shardscope.analysis.sweep import summarise
from shardscope.cli import terminal
from shardscope.core.messages import printable

_TITLES = (
    "run",
    "last step",
    "last loss",
    "first alert",
    "peak gradient norm",
    "peak logit",
    "update ratio",
)
_OF_A_PART = " (part of the model)"
_LEGEND = (
    'A - is not stored, or was left out. The columns need monitor.scalar("loss", loss), and the'
    " kinds weight_grad, attention_logit and update."
)


def say_table(logdirs: Sequence[str], attempt: int | None) -> int:
    """Print a line for each run. One that cannot be read costs only its line, and the status."""
    lines: list[Sequence[str]] = [_TITLES]
    problems = []
    for logdir in logdirs:
        try:
            lines.append(_line(logdir, attempt))
        except (OSError, ValueError) as error:
            problems.append(f"shardscope: {error}")
    if len(lines) > 1:
        terminal.table(lines)
    if any("-" in line for line in lines):
        terminal.say(_LEGEND)
    for problem in problems:
        terminal.say_aside(printable(problem))
    return 2 if problems else 0


def _line(logdir: str, attempt: int | None) -> list[str]:
    with terminal.open_run(logdir, attempt) as store:
        loss, alert, *peaks = summarise(store)
        for notice in store.notices:
            terminal.say_aside(printable(f"shardscope: {logdir}: {notice}"))
        last_step = str(store.steps[-1]) if len(store.steps) else "none"
        if store.unfinished is not None or store.has_failed:
            last_step += " (stopped)"
        if not all(settings.watches_everything for settings in store.settings()):
            logdir += _OF_A_PART
    first_alert = "none" if alert is None else f"{alert.rule} at {alert.step}"
    cells = [logdir, last_step, _number(loss), first_alert, *map(_number, peaks)]
    return list(map(printable, cells))


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"
