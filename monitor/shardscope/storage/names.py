"""The names of a run's files."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

ALERTS_FILE: Final = "alerts.jsonl"
INDEX_FOLDER: Final = "shardscope-index"
REQUESTS_FOLDER: Final = "shardscope-requests"
INPUTS_FOLDER: Final = "shardscope-inputs"
RESUME_MARK: Final = ".resumed-"
_REPLICA_PREFIX: Final = "replica_"

_STEM = (
    r"events\.out\.tfevents\.(?P<seconds>\d+)\.(?P<microseconds>\d{6})\.(?P<pid>\d+)"
    r"(?:\.attempt-(?P<attempt>[0-9a-f]+(?:-\d+)?)|\.unfinished-(?P<notes>[0-9a-f]+)-\d+)?"
)
_ORIGINAL = re.compile(_STEM + r"\.shardscope")
_COPY = re.compile(f".*?(?P<stem>{_STEM}).*shardscope.*")


class EventFile(NamedTuple):
    """An event file that shardscope has written."""

    name: str
    original: str
    """The name that the file was written under, which differs from ``name`` for a copy."""
    pid: str
    attempt: str | None
    """The attempt's id, or None if the name has none, as for notes."""
    has_notes: bool
    watch_id: str = ""
    """The ``watch`` that wrote the file, if its name says so."""


def watch_id_of(attempt_id: str) -> str:
    """The id of the ``watch`` call that an attempt belongs to. A rollback begins a further one."""
    return attempt_id.partition("-")[0]


def replica_folder(number: int) -> str:
    """The subfolder of a run that ``per_replica=True`` gives to a replica."""
    return f"{_REPLICA_PREFIX}{number}"


def is_replica_folder(name: str) -> bool:
    return name.startswith(_REPLICA_PREFIX)


def event_file(name: str) -> EventFile | None:
    """Parse a file's name, or return None if it is not ours.

    Copy tools add to a name, as in ``….bak``, ``…_.gstmp`` or ``… (1).shardscope``.
    """
    match = _COPY.fullmatch(name)
    if match is None or RESUME_MARK in name:
        return None
    original = match["stem"] + ".shardscope"
    attempt, notes = match["attempt"], match["notes"]
    watch_id = watch_id_of(attempt or notes or "")
    return EventFile(name, original, match["pid"], attempt, notes is not None, watch_id)


def renamed_file(name: str, started: float) -> EventFile:
    """Describe a file whose name says nothing. It sorts by the time at which it was begun."""
    return EventFile(name, f"events.out.tfevents.{started:.6f}.{name}", "", None, False)


def event_files(sizes: Mapping[str, int]) -> list[EventFile]:
    """Our event files, in order of writing. The longest copy stands in for a lost original."""
    by_original: dict[str, list[EventFile]] = {}
    for file in filter(None, map(event_file, sizes)):
        by_original.setdefault(file.original, []).append(file)
    chosen = []
    for original, twins in sorted(by_original.items()):
        exact = [file for file in twins if file.name == original]
        chosen.append(max(exact or twins, key=lambda file: sizes[file.name]))
    return chosen


def bytes_by_attempt(sizes: Mapping[str, int]) -> dict[str, int]:
    """The total size of each attempt's files, without notes. A file with no id counts alone."""
    totals: dict[str, int] = {}
    for file in event_files(sizes):
        if not file.has_notes:
            key = file.attempt or file.original
            totals[key] = totals.get(key, 0) + sizes[file.name]
    return totals


def latest_name(names: Iterable[str]) -> str | None:
    return max(filter(_ORIGINAL.fullmatch, names), default=None)


def next_name(latest: str | None, label: str) -> str:
    """A name that sorts after the latest so far, even if a clock is wrong."""
    stamp = time.time_ns() // 1000
    match = _ORIGINAL.fullmatch(latest or "")
    if match is not None:
        stamp = max(stamp, int(match["seconds"] + match["microseconds"]) + 1)
    seconds, microseconds = divmod(stamp, 10**6)
    return f"events.out.tfevents.{seconds}.{microseconds:06d}.{os.getpid()}.{label}.shardscope"
