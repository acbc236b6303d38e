"""The ``shardscope`` command. Only ``doctor`` imports torch.

Each subcommand is a module with ``add_arguments`` and ``run``, whose docstring is its help text.
``terminal.py`` has what they share.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import shardscope
from shardscope.cli import check, compare, configure, doctor, export, index, report, terminal
from shardscope.core.messages import printable


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="shardscope",
        description="Look into runs, change a running job's settings, or check a machine.",
    )
    parser.add_argument("--version", action="version", version=shardscope.__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (compare, report, check, export, configure, index, doctor):
        summary = (command.__doc__ or "").strip()
        subparser = commands.add_parser(
            command.__name__.rpartition(".")[2], help=summary, description=summary
        )
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 1 for runs that differ or a failed check, or 2 for bad input."""
    options = make_parser().parse_args(arguments)
    status = 0
    try:
        with terminal.unless_closed(sys.stdout):
            status = int(options.run(options))
    except (OSError, ValueError) as error:
        terminal.say_aside(printable(f"shardscope: {error}"))
        return 2
    except KeyboardInterrupt:
        return 130
    return status
