"""Write a run as tidy CSV: one line for each step, row and statistic."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TextIO

import numpy as np

from shardscope.analysis.spreadsheet import as_text, csv_lines
from shardscope.analysis.totals import blocks_with_totals
from shardscope.cli import terminal
from shardscope.core import statistics
from shardscope.core.kinds import SCALAR
from shardscope.core.messages import printable
from shardscope.core.report import ALL_TOTALS
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints
from shardscope.run import TOTAL_TAGS, select_logs, select_rows, select_stats, select_steps
from shardscope.storage.reader import Store

_MODEL = "model"
"""The kind under which the totals are listed."""


class _Lines(NamedTuple):
    """What is written: positions of steps and rows, statistics, and the names of totals."""

    steps: Ints
    rows: Ints
    stats: Sequence[str]
    totals: Sequence[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a run's logdir")
    terminal.add_attempt_option(parser)
    parser.add_argument("-o", "--output", help="a file (default: standard output)")
    parser.add_argument(
        "--stat", action="append", help="repeatable (default: max, min, mean, norm)"
    )
    terminal.add_filter_options(parser, "repeatable; model is the totals (default: all)")


def run(options: argparse.Namespace) -> int:
    span = terminal.span_of_steps(options.steps)
    with contextlib.ExitStack() as stack:
        opened = terminal.open_run(options.logdir, options.attempt, verify=span is None)
        store = stack.enter_context(opened)
        stats = select_stats(store, options.stat or statistics.DEFAULT)
        rows, totals = _select(store, options.name, options.kind, stats)
        lines = _Lines(select_steps(store, span), rows, stats, totals)
        for notice in store.notices:
            terminal.say_aside(f"shardscope: {notice}")
        file: TextIO = sys.stdout
        if options.output:
            file = stack.enter_context(open(options.output, "w", encoding="utf-8", newline=""))
        _write(file, store, lines, stack.enter_context(terminal.progress("writing")))
        steps = None if span is None else range(span.start, span.stop or sys.maxsize)
        _write_logs(file, select_logs(store, options.name, options.kind, steps))
    return 0


def _select(
    store: Store, names: Sequence[str], kinds: Sequence[str], stats: Sequence[str]
) -> tuple[Ints, list[str]]:
    """The rows and the totals that the options pick. Without a choice, totals go with the norms."""
    totals = [TOTAL_TAGS[name] for name in names if name in TOTAL_TAGS]
    if not totals and (_MODEL in kinds or ("norm" in stats and not (names or kinds))):
        totals = list(ALL_TOTALS)
    of_rows = [kind for kind in kinds if kind != _MODEL]
    if kinds and not of_rows:
        return np.zeros(0, np.int64), totals
    return select_rows(store, names, of_rows), totals


def _write(file: TextIO, store: Store, lines: _Lines, progress: Callable[[float], None]) -> None:
    steps, rows, stats, totals = lines
    [header] = csv_lines([("step", "kind", "name", "stat", "value")])
    file.write(header + "\n")
    # Only the text cells can need quoting, and they are the same at every step. Encoding them once
    # is over twice as fast as passing each line through csv.writer.
    texts = [(as_text(store.rows[row].kind), as_text(store.rows[row].name)) for row in rows]
    if file is sys.stdout:  # It may lead to a terminal.
        texts = [(printable(kind), printable(name)) for kind, name in texts]
    cells = [(*text, stat) for text in texts for stat in stats]
    cells += [(_MODEL, name, "norm") for name in totals]
    labels = np.array(csv_lines(cells), object)

    for part, columns, of_model in blocks_with_totals(store, steps, rows):
        numbers = store.steps[steps[part]].tolist()
        by_stat = [STATISTICS[stat](columns) for stat in stats]
        by_total = [of_model[name] for name in totals]
        values = _by_line([value for value, _ in by_stat], [value for value, _ in by_total])
        present = _by_line([mask for _, mask in by_stat], [mask for _, mask in by_total])
        for place, step in enumerate(numbers):
            exists, start = present[place], f"{step},"
            pairs = zip(labels[exists].tolist(), values[place, exists].tolist(), strict=True)
            file.write("".join([f"{start}{label},{value:.9g}\n" for label, value in pairs]))
        progress(min(part.stop / len(steps), 1))


def _write_logs(file: TextIO, logs: Mapping[str, tuple[Ints, Floats]]) -> None:
    """Write what a trainer has logged, which has steps of its own, after all else."""
    for name, (steps, values) in logs.items():
        [label] = csv_lines([(SCALAR, printable(as_text(name)), "mean")])
        for step, value in zip(steps.tolist(), values.tolist(), strict=True):
            file.write(f"{step},{label},{value:.9g}\n")


def _by_line(by_stat: Sequence[Any], by_total: Sequence[Any]) -> Any:
    """Join each statistic's ``[step, row]`` and each total's ``[step]`` as ``[step, line]``."""
    stacked = np.stack(by_stat, axis=-1)
    of_rows = stacked.reshape(len(stacked), stacked.shape[1] * len(by_stat))
    return np.column_stack([of_rows, *by_total])
