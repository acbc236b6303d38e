"""Show or change what a running job measures, without a restart."""

from __future__ import annotations

import argparse
import math
import shlex
from collections.abc import Sequence
from typing import Any

from shardscope.cli import terminal
from shardscope.cli.terminal import say
from shardscope.core.settings import OTHERS, Request, Settings
from shardscope.core.waiting import Backoff, wait_until
from shardscope.storage.names import watch_id_of
from shardscope.storage.reader import Store
from shardscope.storage.requests import Answer, RequestFiles

_PATTERN_OPTIONS = {
    "include": "watch only these; with no glob, everything",
    "exclude": "do not watch these; with no glob, nothing is excluded",
    "histograms": "the rows that get histograms; with no glob, none",
}
_BACKOFF = Backoff(shortest=0.1, longest=1.0)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logdir", metavar="RUN", help="a running job's logdir")
    several: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument(
        "--every", metavar="[KIND=]N", help="such as 1, or: 10 update=100", **several
    )
    parser.add_argument("--kinds", metavar="KIND", help="measure only these", **several)
    parser.add_argument("--add-kinds", metavar="KIND", help="such as update", **several)
    parser.add_argument("--drop-kinds", metavar="KIND", help="stop measuring these", **several)
    for option, text in _PATTERN_OPTIONS.items():
        parser.add_argument(f"--{option}", metavar="GLOB", nargs="*", action="extend", help=text)
    parser.add_argument(
        "--wait",
        type=float,
        default=30.0,
        metavar="SECONDS",
        help="how long to wait for the job to take a change (default: 30)",
    )


def run(options: argparse.Namespace) -> int:
    request = _request_of(options)
    if not 0 <= options.wait < math.inf:
        raise ValueError(f"--wait {options.wait:g} must be a number of seconds, 0 or more")
    with terminal.open_run(options.logdir, None, verify=False) as store:
        stored = store.stretches[-1].attempt.settings() if store.stretches else []
        if not stored:
            raise ValueError(
                f"{store.label} has no settings: it has finished no step, or was written by a"
                " release that cannot be configured"
            )
        files = RequestFiles(store.folder, watch_id_of(store.stretches[-1].attempt.key))
        if any(request):
            _send(request, files, store, options.wait)
        answers = [files.read_answer(name) for name in files.names()]
        taken = [answer.settings for answer in answers if answer and answer.settings]
        _say_settings(max([*taken, *stored], key=lambda settings: settings.revision), store)
        if answers:
            say(_describe_latest(answers[-1], store))
    return 0


def _send(request: Request, files: RequestFiles, store: Store, wait: float) -> None:
    """Write a request, and wait for the job to take it. Raises ``ValueError`` if it refuses."""
    if not store.is_open:
        raise ValueError(
            f"the job in {store.label} has ended; give the next launch its settings in watch()"
        )
    name = files.write_request(request)

    def is_settled() -> bool:
        answer = files.read_answer(name)
        if answer is not None and answer.refusal:
            raise ValueError(f"the job has changed nothing: {answer.refusal}")
        return answer is not None and answer.settings is not None

    wait_until(is_settled, wait, _BACKOFF)


def _say_settings(settings: Settings, store: Store) -> None:
    state = "" if store.is_open else ", until the job ended"
    say(f"Settings of {store.label}, from step {settings.first_step} on{state}:")
    every = [str(n) if kind == OTHERS else f"{kind}={n}" for kind, n in settings.every.items()]
    terminal.table(
        [
            ("every", " ".join(every) or "1"),
            ("kinds", " ".join(settings.kinds)),
            ("include", shlex.join(settings.include or ()) or "everything"),
            ("exclude", shlex.join(settings.exclude) or "nothing"),
            ("histograms", shlex.join(settings.histograms) or "none"),
        ]
    )


def _describe_latest(answer: Answer | None, store: Store) -> str:
    if answer is not None and answer.refusal:
        return f"The job refused the latest request: {answer.refusal}"
    if answer is not None and answer.settings is not None:
        return f"The job has taken the latest request, at step {answer.settings.first_step}."
    if not store.is_open:
        return "The job ended before it had answered the latest request."
    again = f"`shardscope configure {shlex.quote(store.folder.label)}` says when it has"
    if answer is None:
        return f"The job has not read the latest request yet, and may not be running; {again}."
    return f"The job has not taken the latest request yet, but will after a measured step; {again}."


def _request_of(options: argparse.Namespace) -> Request:
    changes: dict[str, Any] = {}
    if options.every is not None:
        changes["every"] = _intervals(_words(options.every))
    if options.kinds is not None:
        if options.add_kinds or options.drop_kinds:
            raise ValueError("--kinds names all kinds; leave out --add-kinds and --drop-kinds")
        changes["kinds"] = _words(options.kinds)
    for option in _PATTERN_OPTIONS:
        patterns = getattr(options, option)
        if patterns is not None:
            changes[option] = [pattern for pattern in patterns if pattern] or None
    added, dropped = _words(options.add_kinds or []), _words(options.drop_kinds or [])
    return Request("", changes, tuple(added), tuple(dropped))


def _words(arguments: Sequence[str]) -> list[str]:
    """Split arguments at commas and spaces, so that ``a,b`` works like ``a b``."""
    return " ".join(arguments).replace(",", " ").split()


def _intervals(words: Sequence[str]) -> int | dict[str, int]:
    intervals = {}
    for word in words or [""]:
        kind, _, number = word.rpartition("=")
        if not (number.isdecimal() and int(number) > 0):
            raise ValueError(
                f"--every {word} must be a whole number, 1 or more, or a kind's own as in update=10"
            )
        intervals[kind or OTHERS] = int(number)
    if OTHERS not in intervals:
        raise ValueError(
            f"--every {' '.join(words)} needs a number for all other kinds too, as in"
            f" --every 10 {words[0]}"
        )
    return intervals if len(intervals) > 1 else intervals[OTHERS]
