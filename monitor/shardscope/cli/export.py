"""Write a run as tidy CSV: one line for each step, row and statistic."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TextIO

import numpy as np

from shardscope.cli import terminal
from shardscope.core import statistics
from shardscope.core.spreadsheet import as_text, csv_lines
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Ints
from shardscope.run import select_rows, select_stats, select_steps
from shardscope.storage.reader import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a run's logdir")
    terminal.add_attempt_option(parser)
    parser.add_argument("-o", "--output", help="a file (default: standard output)")
    parser.add_argument(
        "--stat", action="append", help="repeatable (default: max, min, mean, norm)"
    )
    parser.add_argument("--kind", action="append", default=[], help="repeatable (default: all)")
    parser.add_argument("--name", action="append", default=[], help="a glob; repeatable")
    parser.add_argument(
        "--steps", metavar="FIRST:LAST", help="both included; either may be left out"
    )


def run(options: argparse.Namespace) -> int:
    span = _span(options.steps)
    with contextlib.ExitStack() as stack:
        opened = terminal.open_run(options.logdir, options.attempt, verify=span is None)
        store = stack.enter_context(opened)
        rows, steps = select_rows(store, options.name, options.kind), select_steps(store, span)
        stats = select_stats(store, options.stat or statistics.DEFAULT)
        file: TextIO = sys.stdout
        if options.output:
            file = stack.enter_context(open(options.output, "w", encoding="utf-8", newline=""))
        _write(file, store, steps, rows, stats, stack.enter_context(terminal.progress("writing")))
    return 0


def _write(
    file: TextIO,
    store: Store,
    steps: Ints,
    rows: Ints,
    stats: Sequence[str],
    progress: Callable[[float], None],
) -> None:
    [header] = csv_lines([("step", "kind", "name", "stat", "value")])
    file.write(header + "\n")
    # Only the text cells can need quoting, and they are the same at every step. Encoding them once
    # is over twice as fast as passing each line through csv.writer.
    texts = [(as_text(store.rows[row].kind), as_text(store.rows[row].name)) for row in rows]
    labels = np.array(csv_lines((*text, stat) for text in texts for stat in stats), object)
    for part, columns in store.blocks(steps, rows):
        values_by_stat, present_by_stat = zip(*(STATISTICS[s](columns) for s in stats), strict=True)
        values = np.stack(values_by_stat, -1).reshape(-1, len(labels))
        present = np.stack(present_by_stat, -1).reshape(-1, len(labels))
        for place, step in enumerate(store.steps[steps[part]].tolist()):
            exists, start = present[place], f"{step},"
            pairs = zip(labels[exists].tolist(), values[place, exists].tolist(), strict=True)
            file.write("".join([f"{start}{label},{value:.9g}\n" for label, value in pairs]))
        progress(min(part.stop / len(steps), 1))


def _span(text: str | None) -> slice | None:
    if text is None:
        return None
    first, colon, last = text.partition(":")
    last = last if colon else first
    try:
        return slice(int(first or 0), int(last) + 1 if last else None)
    except ValueError:
        raise ValueError(f"--steps {text} must be like 100:200, 100: or 100") from None
