"""Check every record of a run, and rebuild its index and summaries."""

from __future__ import annotations

import argparse

from shardscope.cli import terminal
from shardscope.cli.terminal import say
from shardscope.core.messages import count_of
from shardscope.storage.files import Folder
from shardscope.storage.rebuild import rebuild_index

_FINDINGS = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a run's logdir")


def run(options: argparse.Namespace) -> int:
    folder = Folder(options.logdir)
    with terminal.progress("indexing") as update:
        catalog, attempts = rebuild_index(folder, update)
    steps = sum(len(attempt.tables) for attempt in attempts.all)
    of_attempts = count_of(len(attempts.all), "attempt")
    say(f"{folder.label}: indexed {count_of(steps, 'step')} of {of_attempts}")
    findings = list(catalog.damage.findings)
    say(f"Damage: {count_of(len(findings), 'finding') if findings else 'none'}")
    for finding in findings[:_FINDINGS]:
        say(f"  {finding}")
    return int(catalog.damage.has_losses)
