"""The names of a run's files."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

ALERTS_FILE: Final = "alerts.jsonl"
INDEX_FOLDER: Final = "shardscope-index"
RESUME_MARK: Final = ".resumed-"
_REPLICA_PREFIX: Final = "replica_"

_STEM = (
    r"events\.out\.tfevents\.(?P<seconds>\d+)\.(?P<microseconds>\d{6})\.(?P<pid>\d+)"
    r"(?:\.attempt-(?P<attempt>[0-9a-f]+(?:-\d+)?)|\.unfinished-(?P<notes>[0-9a-f]+)-\d+)?"
)
_OWN = re.compile(_STEM + r"\.shardscope")
_COPY = re.compile(f".*?(?P<stem>{_STEM}).*shardscope.*")


class EventFile(NamedTuple):
    """One that shardscope has written."""

    name: str
    original: str
    """The name that it was written under, if this is a copy. Otherwise the same."""
    pid: str
    attempt: str | None
    """None in format 1, and for notes."""
    has_notes: bool


def replica_folder(number: int) -> str:
    """Within the run's, with ``per_replica=True``."""
    return f"{_REPLICA_PREFIX}{number}"


def is_replica_folder(name: str) -> bool:
    return name.startswith(_REPLICA_PREFIX)


def own_file(name: str) -> EventFile | None:
    """Copy tools add to a name, as in ``….bak``, ``…_.gstmp`` or ``… (1).shardscope``."""
    match = _COPY.fullmatch(name)
    if match is None or RESUME_MARK in name:
        return None
    original = match["stem"] + ".shardscope"
    return EventFile(name, original, match["pid"], match["attempt"], match["notes"] is not None)


def renamed_file(name: str, started: float) -> EventFile:
    """One whose name says nothing any more. It sorts by the time at which it was begun."""
    return EventFile(name, f"events.out.tfevents.{started:.6f}.{name}", "", None, False)


def own_files(sizes: Mapping[str, int]) -> list[EventFile]:
    """In order of writing. A copy is taken only in place of a missing original: the longest."""
    by_original: dict[str, list[EventFile]] = {}
    for file in filter(None, map(own_file, sizes)):
        by_original.setdefault(file.original, []).append(file)
    chosen = []
    for original, twins in sorted(by_original.items()):
        exact = [file for file in twins if file.name == original]
        chosen.append(max(exact or twins, key=lambda file: sizes[file.name]))
    return chosen


def bytes_by_attempt(sizes: Mapping[str, int]) -> dict[str, int]:
    """Of the files with steps. In format 1, each file stands for itself."""
    totals: dict[str, int] = {}
    for file in own_files(sizes):
        if not file.has_notes:
            key = file.attempt or file.original
            totals[key] = totals.get(key, 0) + sizes[file.name]
    return totals


def latest_name(names: Iterable[str]) -> str | None:
    return max(filter(_OWN.fullmatch, names), default=None)


def next_name(latest: str | None, label: str) -> str:
    """A name that sorts after the latest so far, even if a clock is wrong."""
    stamp = time.time_ns() // 1000
    match = _OWN.fullmatch(latest or "")
    if match is not None:
        stamp = max(stamp, int(match["seconds"] + match["microseconds"]) + 1)
    seconds, microseconds = divmod(stamp, 10**6)
    return f"events.out.tfevents.{seconds}.{microseconds:06d}.{os.getpid()}.{label}.shardscope"
