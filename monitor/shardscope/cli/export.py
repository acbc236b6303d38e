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
from shardscope.core.spreadsheet import text_cell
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
    labels = np.array(
        [
            f",{text_cell(store.rows[index].kind)},{text_cell(store.rows[index].name)},{stat},"
            for index in rows
            for stat in stats
        ],
        object,
    )
    file.write("step,kind,name,stat,value\n")
    for part, columns in store.blocks(steps, rows):
        results = [STATISTICS[stat](columns) for stat in stats]
        values, present = (
            np.stack(a, -1).reshape(-1, len(labels)) for a in zip(*results, strict=True)
        )
        for step, own, exists in zip(
            store.steps[steps[part]].tolist(), values, present, strict=True
        ):
            pairs = zip(labels[exists].tolist(), own[exists].tolist(), strict=True)
            file.write("".join([f"{step}{label}{value:.9g}\n" for label, value in pairs]))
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
