"""Check that this machine, and under torchrun the cluster, is ready for the monitor."""

from __future__ import annotations

import argparse
import importlib

from shardscope.cli import terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "On a cluster: torchrun <your usual options> -m shardscope doctor"


def run(options: argparse.Namespace) -> int:
    try:
        doctor = importlib.import_module("shardscope.doctor")  # Unlike the others, it needs torch.
    except ImportError as error:
        terminal.say(f"FAILED  imports: {error}")
        terminal.say("        fix: install torch 2.4 or later, and then shardscope again")
        return 1
    return int(doctor.examine(terminal.say))
