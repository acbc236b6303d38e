"""Write a run's steps to its folder, whatever happens to that folder meanwhile."""

from __future__ import annotations

import collections
import json
import os
import re
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.messages import Messages
from shardscope.core.report import Alert, Tags, range_scalars, tag_of
from shardscope.core.table import Mask, RowValues
from shardscope.storage import events
from shardscope.storage import format as stored
from shardscope.storage.files import Folder
from shardscope_hooks import fields as f

ALERTS_FILE = "alerts.jsonl"
_STAMP = r"events\.out\.tfevents\.(\d+)\.(\d+)\.\d+"
_STEPS_FILE = re.compile(_STAMP + r"\.shardscope")
_OWN_FILE = re.compile(_STAMP + r"(\.unfinished-[\w-]+)?\.shardscope")
_HELD_BYTES = 8 << 20  # Of steps that could not be written yet.
_ABSENCE = 30.0  # Seconds that a vanished folder, or its mount, gets to come back by itself.
_REMOTE_FILE_BYTES = 16 << 20  # An object store appends by copying the whole file.


class _Encoded(NamedTuple):
    step: int
    rows: bytes
    """The record that describes its rows, which every file has to have once."""
    records: bytes
    alert_lines: bytes


class RunWriter:
    def __init__(self, folder: Folder, layout: RankGrid, moments: bool, messages: Messages) -> None:
        self._folder = folder
        self._layout = layout
        self._moments = moments
        self._messages = messages
        self._tags_version = -1
        self._held: collections.deque[_Encoded] = collections.deque()
        self._file: str | None = None
        self._file_rows = b""
        self._file_bytes = 0
        self._has_written = False
        self._failing_since: float | None = None

    def write(
        self,
        step: int,
        wall_time: float,
        tags: Tags,
        charted: Mask,
        rows: RowValues,
        alerts: Sequence[Alert],
    ) -> None:
        """One write for the whole step."""
        if tags.version != self._tags_version:
            self._tags_version = tags.version
            self._wanted = np.append(charted, True)[tags.row_of]
            self._template = events.ScalarTemplate(tags.names(self._wanted))
            payload = stored.rows_payload(step, tags.rows, self._layout, self._moments)
            self._rows = events.summary(
                wall_time, step, events.blob(stored.TAGS[stored.ROWS], payload)
            )
        values, present = tags.values(rows.scalars)
        charts = self._template.fill(values[self._wanted], present[self._wanted])
        summaries = [
            events.blob(stored.TAGS[stored.TABLE], stored.table_payload(step, rows.scalars)),
            charts + _histograms(tags, rows),
        ]
        if alerts:
            summaries += [
                events.blob(stored.TAGS[stored.ALERTS], stored.alerts_payload(step, alerts)),
                events.text("alerts", map(str, alerts)),
            ]
        records = b"".join(
            events.summary(wall_time, step, values) for values in summaries if values
        )
        self._held.append(_Encoded(step, self._rows, records, alert_lines(alerts)))
        self._write_held(last_chance=False)

    def close(self) -> None:
        self._write_held(last_chance=True)
        self._held.clear()

    def _write_held(self, last_chance: bool) -> None:
        try:
            while self._held:
                self._write_one(self._held[0], last_chance)
                self._held.popleft()
            self._failing_since = None
        except Exception as error:  # Remote file systems raise their own kinds.
            # A torn record would hide the rest of its file.
            if self._file is not None and not self._file_bytes:
                self._folder.remove(self._file)
            self._file, self._failing_since = None, self._failing_since or time.monotonic()
            while len(self._held) > 1 and sum(len(e.records) for e in self._held) > _HELD_BYTES:
                self._held.popleft()
            text = f"cannot write to {self._folder.label} ({error})"
            if self._messages.strict:
                self._messages.fault(text, error)
            else:
                self._messages.warn(
                    f"{text}; training goes on, and logging will resume in a new file", key="write"
                )

    def _write_one(self, encoded: _Encoded, last_chance: bool) -> None:
        folder, data = self._folder, encoded.records
        full = folder.is_remote and self._file_bytes > _REMOTE_FILE_BYTES
        start = b""
        if self._file is None or full or not folder.has(self._file):
            self._file = None
            self._file = self._new_file(encoded.step, last_chance)
            self._file_rows, self._file_bytes = b"", 0
            start = events.file_start(time.time())
        if encoded.rows is not self._file_rows:
            start += encoded.rows
        folder.append(self._file, start + data)
        self._file_rows, self._has_written = encoded.rows, True
        self._file_bytes += len(data)
        if encoded.alert_lines:
            folder.append(ALERTS_FILE, encoded.alert_lines)

    def _new_file(self, step: int, last_chance: bool) -> str:
        folder, now = self._folder, time.time()
        if not folder.exists():
            waited = 0 if self._failing_since is None else time.monotonic() - self._failing_since
            if self._has_written and not (last_chance or folder.is_remote or waited > _ABSENCE):
                raise FileNotFoundError("the folder has vanished")
            folder.create()
        names = folder.sizes() if folder.exists() else {}
        earlier = [name for name in names if _STEPS_FILE.fullmatch(name)]
        if earlier and not self._has_written:
            if step == 1:
                self._messages.inform(
                    f"this run replaces the one in {folder.label}; pass start_step to resume it"
                )
            # In a file of its own that sorts before anything new, since it makes TensorBoard
            # forget every tag, and the user's own writer may have started before this one.
            marker = events.file_start(now) + events.restart(now, step)
            latest = max(name for name in names if _OWN_FILE.fullmatch(name))
            folder.append(f"{latest}.resumed-{time.time_ns() // 1000}", marker)
        return next_file_name(names)


def next_file_name(names: Iterable[str], label: str = "") -> str:
    """A name that sorts after those of the earlier files, even if a clock is wrong."""
    stamp = time.time_ns() // 1000
    for match in filter(None, map(_OWN_FILE.fullmatch, names)):
        stamp = max(stamp, int(match[1]) * 10**6 + int(match[2]) + 1)
    seconds, microseconds = divmod(stamp, 10**6)
    return f"events.out.tfevents.{seconds}.{microseconds:06d}.{os.getpid()}{label}.shardscope"


def alert_lines(alerts: Iterable[Alert]) -> bytes:
    return "".join(json.dumps(alert.as_dict()) + "\n" for alert in alerts).encode()


def _histograms(tags: Tags, rows: RowValues) -> bytes:
    if not len(rows.vector_rows):
        return b""
    fractions = range_scalars(tags.rows, rows)
    values = np.array(list(fractions.values()))
    encoded = [events.ScalarTemplate(list(fractions)).fill(values, np.ones(len(values), bool))]
    for bins, number in zip(rows.vectors[f.HISTOGRAM], rows.vector_rows, strict=True):
        tag = tag_of(tags.rows[number], "histogram")
        encoded.append(events.histogram(tag, bins, rows.scalars.at(number)))
    return b"".join(encoded)
