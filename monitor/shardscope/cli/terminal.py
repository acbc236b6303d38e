"""What the commands share: opening a run, showing progress, and laying out text."""

from __future__ import annotations

import argparse
import contextlib
import os
import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from typing import TextIO

from shardscope.core.messages import count_of, printable, printable_lines
from shardscope.storage.catalog import Progress
from shardscope.storage.reader import Store

_QUIET_SECONDS = 1.0
_WORTH_INDEXING = 1 << 30


@contextlib.contextmanager
def unless_closed(stream: TextIO) -> Iterator[None]:
    """Leave the block quietly if nobody reads the stream any more, as with ``| head``."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:  # Python would complain again while it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say_aside(text: str, end: str = "\n") -> None:
    """Print to stderr."""
    with unless_closed(sys.stderr):
        print(text, end=end, file=sys.stderr)


@contextlib.contextmanager
def progress(label: str) -> Iterator[Progress]:
    """Show progress on stderr once the work has taken a while: in place on a terminal, and
    otherwise by lines.
    """
    live = sys.stderr.isatty()
    due, shown = time.monotonic() + _QUIET_SECONDS, False

    def update(share: float) -> None:
        nonlocal due, shown
        if time.monotonic() >= due:
            due, shown = time.monotonic() + (0.1 if live else 5.0), True
            say_aside(f"{label} {share:.0%}", end="\r" if live else "\n")

    try:
        yield update
    finally:
        if live and shown:
            say_aside("\x1b[K", end="")


def add_attempt_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--attempt", type=int, metavar="N", help="from 1 (default: the one that wrote last)"
    )


def add_filter_options(parser: argparse.ArgumentParser, help_on_kinds: str) -> None:
    parser.add_argument("--kind", action="append", default=[], help=help_on_kinds)
    parser.add_argument("--name", action="append", default=[], help="a glob; repeatable")
    parser.add_argument(
        "--steps", metavar="FIRST:LAST", help="both included; either may be left out"
    )


def span_of_steps(text: str | None) -> slice | None:
    if text is None:
        return None
    first, colon, last = text.partition(":")
    last = last if colon else first
    try:
        return slice(int(first or 0), int(last) + 1 if last else None)
    except ValueError:
        raise ValueError(f"--steps {text} must be like 100:200, 100: or 100") from None


@contextlib.contextmanager
def open_run(location: str, attempt: int | None, *, verify: bool = True) -> Iterator[Store]:
    """Open a run, and report its damage at the end, since reading may find more."""
    with progress(f"reading {location}") as update:
        store = Store.open(location, attempt, verify=verify, progress=update)
    if store.catalog.scanned_bytes > _WORTH_INDEXING:
        say_aside(f"shardscope: `shardscope index {shlex.quote(location)}` would speed this up")
    if store.hidden_steps_warning:
        say_aside(printable(f"shardscope: {store.hidden_steps_warning}"))
    try:
        yield store
    finally:
        if store.damage:
            say_aside(printable(f"shardscope: {location} is damaged: {store.damage.describe()}"))


def describe(store: Store) -> str:
    if not len(store.steps):
        return f"{store.label}: {store.layout}, no finished step"
    return (
        f"{store.label}: {store.layout}, {count_of(len(store.rows), 'row')},"
        f" {count_of(len(store.steps), 'step')} from {store.describe_steps()}"
    )


def say(text: str = "") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable_lines(text).encode(encoding, "backslashreplace").decode(encoding))


def table(lines: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        say("  " + "  ".join(cell.ljust(w) for cell, w in zip(line, widths, strict=True)).rstrip())
