"""Sort a folder's records into attempts, and work out which resumes which.

Each call of ``watch`` that stores something is an attempt. So is each rollback within one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.report import Alert, RankValues
from shardscope.postmortem.verdict import RankNote, UnfinishedStep, conclude
from shardscope.storage import entries, names
from shardscope.storage import format as stored
from shardscope.storage.catalog import Catalog
from shardscope.storage.entries import Entries
from shardscope.storage.format import RunWarning

_IN_FLIGHT = 2
"""Steps that a job which is killed may have taken, before its threads could write of them."""


@dataclass(frozen=True)
class Attempt:
    """What one call of ``watch`` has stored."""

    number: int
    """From 1, in the order in which they began to write."""
    first_step: int | None
    last_step: int | None
    """None if it stopped in its first step."""
    step_count: int
    resumes: int | None
    """The attempt that has the steps before its first."""
    alert_count: int
    last_written: float
    """In seconds since the epoch, by its host's clock."""


@dataclass(eq=False)
class _Group:
    """One attempt's records, as they are found."""

    key: str
    source: str
    """What :func:`names.bytes_by_attempt` calls its latest file."""
    records: list[Entries] = field(default_factory=list)
    notes: list[stored.Notes] = field(default_factory=list)

    def last_step(self) -> int | None:
        for records in reversed(self.records):
            steps = records["step"][records["type"] == stored.TABLE]
            if len(steps):
                return int(steps[-1])
        return None


class StoredAttempt:
    def __init__(self, group: _Group, catalog: Catalog) -> None:
        self.key = group.key
        self.source = group.source
        self._catalog = catalog
        records = entries.joined(group.records)
        is_table = records["type"] == stored.TABLE
        self.tables: Entries = records[is_table]
        if (np.diff(self.tables["step"]) <= 0).any():  # A write that seemed to fail was repeated.
            self.tables = self.tables[np.unique(self.tables["step"], return_index=True)[1]]
        self.other_records: Entries = records[~is_table]
        self.notes: list[RankNote] = [note for record in group.notes for note in record.notes]
        self.notes_layout: RankGrid | None = group.notes[-1].layout if group.notes else None
        self.unfinished: UnfinishedStep | None = None
        if self.notes_layout is not None:
            self.unfinished = conclude(self.notes, self.notes_layout)

        own = self.records_of_type(stored.ATTEMPT)
        parsed = catalog.fetch_once(own[[0, -1]] if len(own) else own, stored.parse_attempt)
        self._attempt_records = [record for record in parsed if record is not None]
        """Its first and its last. Format 1 has none."""
        times = catalog.wall_times(self.tables[-1:]) + [note.wall_time for note in self.notes]
        self.last_written = max(times, default=0.0)

    def records_of_type(self, kind: int) -> Entries:
        records: Entries = self.other_records[self.other_records["type"] == kind]
        return records

    @property
    def found(self) -> Mapping[str, int]:
        """The bytes that the other attempts had stored when it began."""
        return self._attempt_records[0].found if self._attempt_records else {}

    @functools.cached_property
    def first_step(self) -> int:
        """Even if damage has taken that step, in whose place no earlier attempt's may be shown."""
        steps = self.tables["step"][:1].tolist()
        steps += [record.first_step for record in self._attempt_records]
        lists = self.records_of_type(stored.ROWS)
        steps += lists["step"][lists["version"] > 1].tolist()  # The first list is repeated.
        if not len(self.tables):
            assert self.unfinished is not None
            steps.append(self.unfinished.step)
        return int(min(steps))

    @functools.cached_property
    def reach(self) -> int:
        """The highest step of which it may have left a checkpoint. Not all steps are stored."""
        last_tables = self.tables["step"][-2:].tolist() or [self.first_step - 1]
        latest = int(self.records_of_type(stored.ATTEMPT)["step"].max(initial=last_tables[-1]))
        record = self._attempt_records[-1] if self._attempt_records else None
        if record is not None and record.has_ended:
            return latest + record.ahead
        if self.unfinished is not None and self.unfinished.step > latest:
            return self.unfinished.step
        if record is not None:
            return latest + record.ahead + _IN_FLIGHT
        interval = max(last_tables[-1] - last_tables[0], 1)
        return int((latest // interval + 1) * interval - 1)

    def alerts_before(self, end: float) -> list[Alert]:
        """With that of the step that it stopped in, unless the ranks merged that after all."""
        records = self.records_of_type(stored.ALERTS)
        records = records[np.unique(records["step"], return_index=True)[1]]
        lists = self._catalog.fetch_once(records[records["step"] < end], stored.parse_alerts)
        alerts = [alert for own in lists for alert in own or ()]
        last = None if self.unfinished is None else self.unfinished.alert
        if last is not None and last.step < end:
            fatal = [own.step for own in alerts if own.rule == "nonfinite" and not own.handled]
            if last.step not in fatal:
                alerts.append(last)
        return alerts

    def rank_values(self, step: int) -> list[RankValues]:
        records = self.records_of_type(stored.RANKS)
        lists = self._catalog.fetch(records[records["step"] == step], stored.parse_ranks)
        return [row for own in lists for row in own or ()]

    def warnings(self) -> list[RunWarning]:
        records = self.records_of_type(stored.WARNINGS)
        lists = self._catalog.fetch_once(records, stored.parse_warnings)
        return list(dict.fromkeys(warning for own in lists for warning in own or ()))


class Attempts:
    def __init__(self, catalog: Catalog) -> None:
        found = [StoredAttempt(group, catalog) for group in _group_records(catalog)]
        self.all = [own for own in found if len(own.tables) or own.unfinished is not None]
        self._damage = catalog.damage
        self._sizes = names.bytes_by_attempt(catalog.sizes)
        self._recency = _recency(self.all, self._sizes)
        self._parents: dict[StoredAttempt, StoredAttempt | None] = {}
        self._origins: dict[StoredAttempt, int] = {}
        """The first step of each one's history."""
        for attempt in self.all:
            parent = self._parents[attempt] = self._find_parent(attempt)
            self._origins[attempt] = attempt.first_step if parent is None else self._origins[parent]

    def latest(self) -> StoredAttempt | None:
        """The one that wrote last."""
        return max(reversed(self.all), key=self._recency.__getitem__, default=None)

    def history_of(self, attempt: StoredAttempt) -> list[StoredAttempt]:
        """Those that it resumes, the earliest first, and then itself."""
        history = [attempt]
        while (parent := self._parents[history[-1]]) is not None:
            history.append(parent)
        return history[::-1]

    def with_checkpoint(self, step: int) -> list[StoredAttempt]:
        """Those whose checkpoint of a step a new attempt may have loaded, the likeliest first."""
        earlier = self._by_likelihood(step)
        return [own for own in earlier if own.reach >= step] or earlier[:1]

    def check_for_gaps(self, attempts: Sequence[StoredAttempt]) -> None:
        """Note as damage the steps between each and the one that it resumes, if files that it
        found have gone since. Without such a gap, they were deleted on purpose.
        """
        for attempt in attempts:
            parent = self._parents[attempt]
            if parent is None or parent.reach + 1 >= attempt.first_step:
                continue
            if any(self._sizes.get(key, 0) < size for key, size in attempt.found.items()):
                steps = f"{parent.reach + 1} to {attempt.first_step - 1}"
                self._damage.add(f"the files with steps {steps} are missing or cut short")

    @functools.cached_property
    def described(self) -> dict[int, Attempt]:
        numbers = {attempt: number for number, attempt in enumerate(self.all, start=1)}
        described = {}
        for attempt, number in numbers.items():
            steps, parent = attempt.tables["step"], self._parents[attempt]
            described[number] = Attempt(
                number=number,
                first_step=int(steps[0]) if len(steps) else None,
                last_step=int(steps[-1]) if len(steps) else None,
                step_count=len(steps),
                resumes=None if parent is None else numbers[parent],
                alert_count=len(attempt.alerts_before(np.inf)),
                last_written=attempt.last_written,
            )
        return described

    def _find_parent(self, attempt: StoredAttempt) -> StoredAttempt | None:
        """Of the earlier attempts that got as far as its checkpoint, the one that wrote last.
        If none did, the one that got furthest.
        """
        checkpoint = attempt.first_step - 1
        parent = next(iter(self._by_likelihood(checkpoint)), None)
        while parent is not None and parent.first_step > checkpoint:
            parent = self._parents[parent]
        return parent

    def _by_likelihood(self, checkpoint: int) -> list[StoredAttempt]:
        earlier = [own for own, origin in self._origins.items() if origin <= checkpoint]
        earlier.sort(key=lambda own: (min(own.reach, checkpoint), self._recency[own]))
        return earlier[::-1]


def _recency(attempts: list[StoredAttempt], sizes: dict[str, int]) -> dict[StoredAttempt, float]:
    """When each last wrote, corrected where a host's clock was behind an earlier one's."""
    recency: dict[StoredAttempt, float] = {}
    for attempt in attempts:
        times = [attempt.last_written]
        for earlier, time in recency.items():
            if attempt.found.get(earlier.source, -1) >= sizes.get(earlier.source, 0):
                times.append(time)
        recency[attempt] = max(times)
    return recency


def _group_records(catalog: Catalog) -> list[_Group]:
    groups: dict[str, _Group] = {}
    resumed = {name.partition(names.RESUME_MARK)[0] for name in catalog.sizes if _is_mark(name)}
    previous: names.EventFile | None = None
    latest: _Group | None = None
    for file in catalog.event_files:
        records = catalog.records_of(file)
        key = None if file.has_notes else file.attempt or _id_within(records, catalog)
        if key is not None:
            latest = groups.setdefault(key, _Group(key, key))
            latest.records.append(records)
        elif file.has_notes:
            _add_notes(records, catalog, groups, latest)
        else:
            # Format 1 has no ids. It began a new file after a failed write too, but left no mark.
            may_continue = previous is not None and previous.pid == file.pid
            may_continue = may_continue and previous is not None and previous.name not in resumed
            for number, part in enumerate(_split_at_rollbacks(records)):
                if not (may_continue and latest is not None and _follows(part, latest)):
                    key = f"{file.original}/{number}"
                    latest = groups[key] = _Group(key, file.original)
                latest.records.append(part)
                latest.source = file.original
        previous = file
    return list(groups.values())


def _is_mark(name: str) -> bool:
    return names.RESUME_MARK in name


def _id_within(records: Entries, catalog: Catalog) -> str | None:
    """For a file that has been renamed."""
    openings = records[records["type"] == stored.ATTEMPT][:1]
    record = next(iter(catalog.fetch_once(openings, stored.parse_attempt)), None)
    return None if record is None else record.id


def _split_at_rollbacks(records: Entries) -> list[Entries]:
    """Each part keeps the lists of rows that came before it."""
    tables = np.flatnonzero(records["type"] == stored.TABLE)
    rollbacks = tables[1:][np.diff(records["step"][tables]) <= 0].tolist()
    parts = []
    for start, end in itertools.pairwise([0, *rollbacks, len(records)]):
        earlier = records[:start]
        parts.append(entries.joined([earlier[earlier["type"] == stored.ROWS], records[start:end]]))
    return parts


def _follows(records: Entries, group: _Group) -> bool:
    steps, last = records["step"][records["type"] == stored.TABLE], group.last_step()
    return not len(steps) or last is None or bool(steps[0] > last)


def _add_notes(
    records: Entries, catalog: Catalog, groups: dict[str, _Group], latest: _Group | None
) -> None:
    records = records[records["type"] == stored.NOTES]
    for entry, record in zip(records, catalog.fetch_once(records, stored.parse_notes), strict=True):
        if record is None:
            continue
        watch = record.watch_id
        own = [group for key, group in groups.items() if key.partition("-")[0] == watch]
        if not own and entry["version"] == 1 and latest is not None:
            # In format 1, steps do not say which watch they are of.
            is_free = all(notes.watch_id == watch for notes in latest.notes)
            if is_free and max(note.step for note in record.notes) > (latest.last_step() or 0):
                own = [latest]
        group = own[-1] if own else groups.setdefault(watch, _Group(watch, watch))
        group.notes.append(record)
