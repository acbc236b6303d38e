"""Sort a folder's records into attempts, and work out which resumes which.

Each call of ``watch`` that stores something is an attempt. So is each rollback within one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.report import Alert, RankValues
from shardscope.core.settings import Settings
from shardscope.postmortem.verdict import RankNote, UnfinishedStep, conclude
from shardscope.storage import format as stored
from shardscope.storage import format1, names, trainer_logs
from shardscope.storage.catalog import Catalog, RecordGroup
from shardscope.storage.format import Gap, RunWarning
from shardscope.storage.index import Entries, join_entries

_IN_FLIGHT = 2
"""The steps that a killed job may have taken before its threads could record them."""


@dataclass(frozen=True)
class Attempt:
    """What one call of ``watch`` has stored."""

    number: int
    """Attempts are numbered from 1, in the order in which they began to write."""
    first_step: int | None
    last_step: int | None
    """Both steps are None if the attempt stopped in its first step."""
    step_count: int
    resumes: int | None
    """The number of the attempt that has the steps before this one's first."""
    alert_count: int
    last_written: float
    """The time of the last write, in seconds since the epoch by its host's clock."""


class StoredAttempt:
    """One attempt's entries, with the small records that relate it to the others."""

    def __init__(self, group: RecordGroup, catalog: Catalog) -> None:
        self.key = group.key
        self.source = group.source
        self._catalog = catalog
        records = join_entries(group.records)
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

        ends = self.records_of_type(stored.ATTEMPT)
        if len(ends):
            ends = ends[[0, -1]]
        parsed = catalog.fetch_once(ends, stored.parse_attempt)
        self._attempt_records = [record for record in parsed if record is not None]
        """The first attempt record and the last, unless damage has taken them or there are none."""
        times = catalog.wall_times(self.tables[-1:]) + [note.wall_time for note in self.notes]
        self.last_written = max(times, default=0.0)

    def records_of_type(self, record_type: int) -> Entries:
        records: Entries = self.other_records[self.other_records["type"] == record_type]
        return records

    @functools.cached_property
    def first_written(self) -> float:
        """The time of the attempt's first record, or infinity if it is of the first format."""
        openings = self.records_of_type(stored.ATTEMPT)[:1]
        return min(self._catalog.wall_times(openings), default=np.inf)

    @property
    def found(self) -> Mapping[str, int]:
        """The bytes that the other attempts had stored when this one began."""
        return self._attempt_records[0].found if self._attempt_records else {}

    @property
    def may_be_killed(self) -> bool:
        """Whether the attempt has not been closed. The first format does not say."""
        return bool(self._attempt_records) and not self._attempt_records[-1].has_ended

    @property
    def has_failed(self) -> bool:
        return bool(self._attempt_records) and self._attempt_records[-1].has_failed

    @functools.cached_property
    def first_step(self) -> int:
        """The attempt's first step, even if damage took it: no earlier attempt's may stand in."""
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
        """The highest step that the attempt may have checkpointed. Not all steps are stored."""
        last_tables = self.tables["step"][-2:].tolist() or [self.first_step - 1]
        latest = int(self.records_of_type(stored.ATTEMPT)["step"].max(initial=last_tables[-1]))
        record = self._attempt_records[-1] if self._attempt_records else None
        if record is not None and record.has_ended:
            return latest + record.ahead
        if self.unfinished is not None and self.unfinished.step > latest:
            return self.unfinished.step
        if record is not None:
            return latest + record.ahead + _IN_FLIGHT
        # Without an attempt record, the job may have got to just before its next stored step.
        interval = max(last_tables[-1] - last_tables[0], 1)
        return int((latest // interval + 1) * interval - 1)

    def alerts_before(self, end: float) -> list[Alert]:
        """The alerts before step ``end``. They include that of an unfinished step, unless the ranks
        merged that step after all.
        """
        records = self.records_of_type(stored.ALERTS)
        records = records[np.unique(records["step"], return_index=True)[1]]
        lists = self._catalog.fetch_once(records[records["step"] < end], stored.parse_alerts)
        alerts = [alert for of_step in lists for alert in of_step or ()]
        last = None if self.unfinished is None else self.unfinished.alert
        if last is not None and last.step < end:
            of_last_step = [alert for alert in alerts if alert.step == last.step]
            if not any(alert.rule == "nonfinite" and not alert.handled for alert in of_last_step):
                alerts.append(last)
        return alerts

    def gaps(self) -> list[Gap]:
        """The steps that were dropped. A write that seemed to fail may have stored some of them."""
        lists = self._catalog.fetch_once(self.records_of_type(stored.GAPS), stored.parse_gaps)
        by_first = {gap.first: gap for gaps in lists for gap in gaps or ()}
        steps = self.tables["step"]
        gaps: list[Gap] = []
        for first, last, count in sorted(by_first.values()):
            start, end = np.searchsorted(steps, [first, last + 1]).tolist()
            if count <= end - start:
                continue
            gap = Gap(first, last, count - (end - start))
            if gaps and np.searchsorted(steps, gaps[-1].last) >= start:  # No step lies in between.
                before = gaps.pop()
                gap = Gap(before.first, max(last, before.last), before.steps + gap.steps)
            gaps.append(gap)
        return gaps

    def rank_values(self, step: int) -> list[RankValues]:
        records = self.records_of_type(stored.RANKS)
        lists = self._catalog.fetch(records[records["step"] == step], stored.parse_ranks)
        return [row for rows in lists for row in rows or ()]

    def settings(self) -> list[Settings]:
        """The settings that the attempt began with, and each later revision."""
        records = self.records_of_type(stored.SETTINGS)
        found = self._catalog.fetch_once(records, stored.parse_settings)
        return list({settings.revision: settings for settings in found if settings}.values())

    def trainer_logs(self) -> list[trainer_logs.TrainerLog]:
        records = self.records_of_type(stored.TRAINER_LOGS)
        lists = self._catalog.fetch_once(records, trainer_logs.parse)
        return [log for logs in lists for log in logs or ()]

    def warnings(self) -> list[RunWarning]:
        records = self.records_of_type(stored.WARNINGS)
        lists = self._catalog.fetch_once(records, stored.parse_warnings)
        return list(dict.fromkeys(warning for batch in lists for warning in batch or ()))


ChooseParent = Callable[[StoredAttempt, Sequence[StoredAttempt]], StoredAttempt]
"""A function of an attempt, and of those that it may resume, the likeliest first."""


class Attempts:
    """All attempts of a folder, and which of them resumes which."""

    def __init__(self, catalog: Catalog, choose: ChooseParent | None = None) -> None:
        """``choose`` settles which of several attempts one resumes. Without it, the likeliest."""
        self._choose = choose
        found = [StoredAttempt(group, catalog) for group in _group_records(catalog)]
        self.all = [
            attempt for attempt in found if len(attempt.tables) or attempt.unfinished is not None
        ]
        self._damage = catalog.damage
        self._sizes = names.bytes_by_attempt(catalog.sizes)
        self._recency = _recency(self.all, self._sizes)
        self._parents: dict[StoredAttempt, StoredAttempt | None] = {}
        self._origins: dict[StoredAttempt, int] = {}
        """The first step of each attempt's history."""
        for attempt in self.all:
            parent = self._parents[attempt] = self._find_parent(attempt)
            self._origins[attempt] = attempt.first_step if parent is None else self._origins[parent]

    def latest(self) -> StoredAttempt | None:
        """The attempt that wrote last."""
        return max(reversed(self.all), key=self._recency.__getitem__, default=None)

    def history_of(self, attempt: StoredAttempt) -> list[StoredAttempt]:
        """The attempts that this one resumes, the earliest first, and then the attempt itself."""
        history = [attempt]
        while (parent := self._parents[history[-1]]) is not None:
            history.append(parent)
        return history[::-1]

    def alongside(self, attempt: StoredAttempt) -> list[StoredAttempt]:
        """The attempts that were written at the same time as this one, by another monitor."""

        def was_still_writing(earlier: StoredAttempt, later: StoredAttempt) -> bool:
            size = self._sizes.get(earlier.source, 0)
            if earlier.source in later.found:
                return later.found[earlier.source] < size
            return earlier.last_written > later.first_written  # Both began at the same moment.

        history, place = self.history_of(attempt), self.all.index(attempt)
        others = [other for other in self.all[:place] if was_still_writing(other, attempt)]
        others += [other for other in self.all[place + 1 :] if was_still_writing(attempt, other)]
        watch = names.watch_id_of(attempt.key)
        others = [other for other in others if names.watch_id_of(other.key) != watch]
        return [other for other in others if other not in history]

    def with_checkpoint(self, step: int) -> list[StoredAttempt]:
        """The attempts whose checkpoint of a step a new job may have loaded, likeliest first."""
        earlier = self._by_likelihood(step)
        return [attempt for attempt in earlier if attempt.reach >= step] or earlier[:1]

    def check_for_gaps(self, attempts: Sequence[StoredAttempt]) -> None:
        """Note as damage the steps between an attempt and the one that it resumes, if files that it
        found have gone since. Files that leave no such gap were deleted on purpose.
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
        """Find the attempt that this one resumes, among those that got as far as its checkpoint.
        If none did, it is the one that got furthest.
        """
        checkpoint = attempt.first_step - 1
        candidates: dict[StoredAttempt, None] = {}
        for earlier in self.with_checkpoint(checkpoint):
            holder: StoredAttempt | None = earlier
            while holder is not None and holder.first_step > checkpoint:
                holder = self._parents[holder]
            if holder is not None:
                candidates[holder] = None
        if len(candidates) > 1 and self._choose is not None:
            return self._choose(attempt, list(candidates))
        return next(iter(candidates), None)

    def _by_likelihood(self, checkpoint: int) -> list[StoredAttempt]:
        earlier = [attempt for attempt, origin in self._origins.items() if origin <= checkpoint]
        earlier.sort(key=lambda attempt: (min(attempt.reach, checkpoint), self._recency[attempt]))
        return earlier[::-1]


def _recency(attempts: list[StoredAttempt], sizes: dict[str, int]) -> dict[StoredAttempt, float]:
    """The time of each attempt's last write, corrected where a host's clock was behind."""
    recency: dict[StoredAttempt, float] = {}
    for attempt in attempts:
        times = [attempt.last_written]
        for earlier, time in recency.items():
            if attempt.found.get(earlier.source, -1) >= sizes.get(earlier.source, 0):
                times.append(time)
        recency[attempt] = max(times)
    return recency


def _group_records(catalog: Catalog) -> list[RecordGroup]:
    groups: dict[str, RecordGroup] = {}
    without_ids = format1.FileGrouper(catalog.sizes, groups)
    previous: names.EventFile | None = None
    latest: RecordGroup | None = None
    for file in catalog.event_files:
        records = catalog.records_of(file)
        if file.has_notes:
            _add_notes(records, catalog, groups, latest)
        elif (key := file.attempt or _id_within(records, catalog)) is not None:
            latest = groups.setdefault(key, RecordGroup(key, key))
            latest.records.append(records)
        else:
            latest = without_ids.add(file, records, previous, latest)
        previous = file
    return list(groups.values())


def _id_within(records: Entries, catalog: Catalog) -> str | None:
    """The id in a file's first attempt record, for a file that has been renamed."""
    openings = records[records["type"] == stored.ATTEMPT][:1]
    record = next(iter(catalog.fetch_once(openings, stored.parse_attempt)), None)
    return None if record is None else record.id


def _add_notes(
    records: Entries, catalog: Catalog, groups: dict[str, RecordGroup], latest: RecordGroup | None
) -> None:
    records = records[records["type"] == stored.NOTES]
    for entry, record in zip(records, catalog.fetch_once(records, stored.parse_notes), strict=True):
        if record is None:
            continue
        watch = record.watch_id
        of_watch = [group for key, group in groups.items() if names.watch_id_of(key) == watch]
        if of_watch:
            group = of_watch[-1]
        elif latest is not None and format1.notes_belong_to(latest, record, entry["version"]):
            group = latest
        else:  # The job stopped in its first step.
            group = groups.setdefault(watch, RecordGroup(watch, watch))
        group.notes.append(record)
