"""A stored run as one curve: an attempt's steps, after those of the attempts that it resumes."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import math
import numbers
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.messages import count_of, name_numbers
from shardscope.core.report import Alert, RankValues
from shardscope.core.rows import Row
from shardscope.core.settings import Settings
from shardscope.core.table import Floats, Ints
from shardscope.postmortem.verdict import UnfinishedStep
from shardscope.storage import limits, names, search, trainer_logs
from shardscope.storage.attempts import Attempt, Attempts, StoredAttempt
from shardscope.storage.catalog import Catalog, Progress
from shardscope.storage.continuity import Continuity
from shardscope.storage.files import Folder
from shardscope.storage.format import Gap, RunError, RunWarning
from shardscope.storage.index import Entries
from shardscope.storage.scan import Damage
from shardscope.storage.tables import Selection, TableReader

_BLOCK_VALUES = 1 << 18
_QUICK_TO_VERIFY = 32 << 20


class Stretch(NamedTuple):
    """The steps that one attempt contributes."""

    attempt: StoredAttempt
    reader: TableReader
    tables: Entries
    start: int
    """The position of the first table among the run's steps."""
    ids: Ints
    """The attempt's id for each of the run's rows, or -1."""


class Store:
    """A stored run, open for reading. Steps and rows are addressed by their positions."""

    def __init__(
        self, location: str | os.PathLike[str], attempt: int | None = None, *, verify: bool = False
    ) -> None:
        """A store follows the attempt that wrote last, unless one is chosen. To ``verify`` is to
        check all of a small run at once. In a large one, damage is only ever found in what is read.
        """
        is_number = isinstance(attempt, numbers.Integral) and not isinstance(attempt, bool)
        if not (attempt is None or is_number):
            raise ValueError(f"attempt={attempt!r} must be the number of an attempt, from 1")
        self.folder = Folder(location)
        self._chosen = attempt
        self._verify_up_to = _QUICK_TO_VERIFY if verify else 0
        self.revision = 0
        """A counter that rises whenever a step is added."""
        self.rewrites = 0
        """A counter that rises whenever steps are replaced."""
        self.stretches: list[Stretch] = []
        self._trainer_logs: dict[str, tuple[Ints, Floats]] | None = None
        self._begin_catalog()
        self._show(Attempts(self.catalog))

    @classmethod
    def open(
        cls,
        location: str | os.PathLike[str],
        attempt: int | None = None,
        *,
        verify: bool = False,
        progress: Progress | None = None,
    ) -> Store:
        """Open a run, or raise an error that says why this is none."""
        store = cls(location, attempt, verify=verify)
        require_folder(store.folder)
        store.refresh(progress)
        if len(store.steps) or store.unfinished is not None:
            return store
        if store.attempt is None and store.attempts:
            raise RunError(
                f"{store.folder.label} has no attempt {attempt}; its attempts are numbered from 1"
                f" to {len(store.attempts)}"
            )
        raise explain_emptiness(store.catalog)

    @property
    def damage(self) -> Damage:
        """The damage found so far. It grows as tables are read."""
        return self.catalog.damage

    @property
    def attempts(self) -> Mapping[int, Attempt]:
        return self._attempts.described

    @property
    def attempt_ids(self) -> list[str]:
        """The attempts' ids, by number. An id survives deleting others, and replicas share it."""
        return [attempt.key for attempt in self._attempts.all]

    @property
    def label(self) -> str:
        """The run's name in messages."""
        if len(self._attempts.all) < 2:
            return self.folder.label
        return f"{self.folder.label} (attempt {self.attempt})"

    @property
    def hidden_steps_warning(self) -> str | None:
        """A warning, if no step is shown only because the latest launch failed in its first."""
        others = [other.number for other in self.attempts.values() if other.step_count]
        if len(self.steps) or self._chosen is not None or not others:
            return None
        return (
            f"{self.label} stopped in its first step; to read the steps of an earlier attempt,"
            f" pass its number, such as {others[-1]}"
        )

    @property
    def notices(self) -> list[str]:
        """What a reader should know of steps that are not shown, although nothing is damaged."""
        notices = [describe_gaps(self.gaps)] if self.gaps else []
        if self.other_monitors:
            notices.append(
                f"another monitor wrote {name_numbers('attempt', self.other_monitors)} at the same"
                f" time. The alerts are of all, and the values of attempt {self.attempt} alone"
            )
        return notices

    def refresh(self, progress: Progress | None = None) -> None:
        """Take in what has been written since the last call."""
        has_news = self.catalog.refresh(progress)
        if self.catalog.is_outdated:
            self._begin_catalog()
            self.catalog.refresh(progress)
            self.rewrites += 1
        if has_news:
            before = [stretch.attempt.key for stretch in self.stretches]
            self._show(Attempts(self.catalog, self._continuity.choose))
            self.revision += 1
            self.rewrites += before != [stretch.attempt.key for stretch in self.stretches]

    def attempts_with_checkpoint(self, step: int) -> list[int]:
        """The attempts from which a job may have been resumed after a step, likeliest first."""
        return [
            self._attempts.all.index(attempt) + 1
            for attempt in self._attempts.with_checkpoint(step)
        ]

    def showing(self, attempt: int) -> Store:
        """A store that shows another attempt of the same folder, as far as that has been read."""
        other = copy.copy(self)
        other._chosen = attempt
        other._show(self._attempts)
        return other

    def warnings(self) -> list[RunWarning]:
        """The distinct warnings of the shown attempt and of those that it resumes."""
        if self.attempt is None:
            return []
        by_text: dict[str, RunWarning] = {}
        for attempt in self._attempts.history_of(self._attempts.all[self.attempt - 1]):
            for warning in attempt.warnings():
                by_text.setdefault(warning.text, warning)
        return list(by_text.values())

    def settings(self) -> list[Settings]:
        """The settings of the shown steps, in order. Releases before ``configure`` stored none."""
        shown: list[Settings] = []
        for stretch in self.stretches:
            for settings in stretch.attempt.settings():
                shown = [earlier for earlier in shown if earlier.first_step < settings.first_step]
                shown.append(settings)
        return shown

    def settings_changes(self) -> list[tuple[int, str]]:
        """The steps at which the settings changed, each with what changed, in words."""
        changes = []
        for before, after in itertools.pairwise(self.settings()):
            if text := after.describe_change(before):
                changes.append((after.first_step, text))
        return changes

    def trainer_logs(self) -> dict[str, tuple[Ints, Floats]]:
        """The steps and values of what the trainer has logged, by name. They need not be stored
        steps. A scalar row of the same name stands in for any of them.
        """
        if self._trainer_logs is None:
            ends = [*(stretch.attempt.first_step for stretch in self.stretches[1:]), math.inf]
            logs = []
            for stretch, end in zip(self.stretches, ends, strict=False):
                logs += [log for log in stretch.attempt.trainer_logs() if log.step < end]
            self._trainer_logs = trainer_logs.as_series(logs)
            for row in self.rows if logs else ():
                if row.kind == kinds.SCALAR:
                    self._trainer_logs.pop(row.name, None)
        return self._trainer_logs

    def rows_of(self, kind: str) -> Ints:
        """The positions of the rows of one kind."""
        return np.flatnonzero([row.kind == kind for row in self.rows])

    def describe_steps(self) -> str:
        return f"{self.steps[0]} to {self.steps[-1]}" if len(self.steps) else "no finished step"

    def read(self, steps: Ints, rows: Ints) -> Selection:
        """Read the stored fields at these positions of steps and rows."""
        selection = Selection(len(steps), len(rows))
        for stretch, tables, places in self._tables_of(steps) if len(rows) else ():
            stretch.reader.read(tables, stretch.ids[rows], selection, places)
        return selection

    def read_members(self, steps: Ints, rows: Sequence[int]) -> list[Floats]:
        """Read rows' heads or experts, each as ``[step, member]``, with NaN for no value."""
        members = [np.full((len(steps), 0), np.nan) for _ in rows]
        for stretch, tables, places in self._tables_of(steps) if rows else ():
            numbers = {
                row_id: number for number, row_id in enumerate(stretch.ids[list(rows)].tolist())
            }
            for place, by_id in zip(places, stretch.reader.read_members(tables), strict=True):
                for row_id in by_id.keys() & numbers.keys():
                    number, values = numbers[row_id], by_id[row_id]
                    missing = len(values) - members[number].shape[1]
                    if missing > 0:  # At the first step, or if an attempt has more of them.
                        widths = ((0, 0), (0, missing))
                        members[number] = np.pad(members[number], widths, constant_values=np.nan)
                    members[number][place, : len(values)] = values
        return members

    def read_rank_values(self, position: int) -> list[RankValues]:
        """Read the single ranks' values that are stored with the alerts of a step."""
        [(stretch, _, _)] = self._tables_of(np.array([position]))
        return stretch.attempt.rank_values(int(self.steps[position]))

    def blocks(self, steps: Ints, rows: Ints) -> Iterator[tuple[slice, Selection]]:
        """Read in bounded memory: yield each slice of ``steps``, and its selection."""
        size = max(_BLOCK_VALUES // max(len(rows), 1), 1)
        for start in range(0, len(steps), size):
            yield slice(start, start + size), self.read(steps[start : start + size], rows)

    def shared_steps(self, other: Store) -> int:
        """The number of leading steps that two attempts of one run both have from earlier ones."""
        shared = 0
        if self.folder.location == other.folder.location and self.attempt != other.attempt:
            for ours, theirs in zip(self.stretches, other.stretches, strict=False):
                if ours.attempt.key != theirs.attempt.key:
                    break
                shared += min(len(ours.tables), len(theirs.tables))
        return shared

    def _tables_of(self, steps: Ints) -> Iterator[tuple[Stretch, Entries, Ints]]:
        """Each stretch with some of these steps, their tables, and their places in ``steps``."""
        for stretch in self.stretches:
            places = steps - stretch.start
            inside = np.flatnonzero((places >= 0) & (places < len(stretch.tables)))
            if len(inside):
                yield stretch, stretch.tables[places[inside]], inside

    def _begin_catalog(self) -> None:
        self.catalog = Catalog(self.folder, verify_up_to=self._verify_up_to)
        self._readers: dict[str, TableReader] = {}
        self._known_rows: dict[Row, Row] = {}
        self._continuity = Continuity(self._reader_of)

    def _reader_of(self, attempt: StoredAttempt) -> TableReader:
        reader = self._readers.setdefault(attempt.key, TableReader(self.catalog, self._known_rows))
        reader.update(attempt)
        return reader

    def _show(self, attempts: Attempts) -> None:
        self._attempts = attempts
        self._trainer_logs = None
        shown = attempts.latest()
        if self._chosen is not None:
            shown = dict(enumerate(attempts.all, start=1)).get(self._chosen)
        self.attempt: int | None = None if shown is None else attempts.all.index(shown) + 1
        """The number of the attempt that is shown."""
        self.unfinished: UnfinishedStep | None = None if shown is None else shown.unfinished
        """The step that this attempt stopped in, if it left a record."""
        self.is_open = shown is not None and shown.may_be_killed
        """Whether the job has not closed its monitor: it is still running, or was killed."""
        self.has_failed = shown is not None and shown.has_failed
        """Whether an exception has ended the job, within a step or between two."""
        self.layout: RankGrid | None = None
        self.alerts: list[Alert] = []
        self.gaps: list[Gap] = []
        """The steps that the job has dropped instead of storing them."""
        self.other_monitors: list[int] = []
        """The attempts that were written at the same time, and whose alerts are among these."""

        history = [] if shown is None else attempts.history_of(shown)
        attempts.check_for_gaps(history)
        ends = [*(attempt.first_step for attempt in history[1:]), math.inf]
        parts = []
        for attempt, end in zip(history, ends, strict=False):
            reader = self._reader_of(attempt)
            self.gaps += [gap for gap in attempt.gaps() if gap.first < end]
            tables = attempt.tables[: np.count_nonzero(attempt.tables["step"] < end)]
            self.alerts += attempt.alerts_before(end)
            if len(tables) and reader.rows.layout is None:
                self.damage.add(f"the rows of attempt {attempts.all.index(attempt) + 1} are lost")
            elif len(tables):
                parts.append((attempt, reader, tables))
            self.layout = reader.rows.layout or self.layout or attempt.notes_layout
        if self._chosen is None:
            self._add_other_monitors(history)
        self.alerts.sort(key=lambda alert: alert.step)
        self._join(parts)

    def _add_other_monitors(self, history: Sequence[StoredAttempt]) -> None:
        """No monitor's alerts may be hidden only because another one wrote last."""
        others = [other for attempt in history for other in self._attempts.alongside(attempt)]
        for number, other in enumerate(self._attempts.all, start=1):
            if other not in others or other in history:
                continue
            self.other_monitors.append(number)
            for alert in other.alerts_before(math.inf):
                message = f"in attempt {number}, which ran at the same time: {alert.message}"
                self.alerts.append(dataclasses.replace(alert, message=message))

    def _join(self, parts: list[tuple[StoredAttempt, TableReader, Entries]]) -> None:
        """Rows are in the latest order of execution, before those that only earlier steps have."""
        self.rows: list[Row] = []
        positions: dict[tuple[str, str], int] = {}
        found = []
        for _, reader, tables in reversed(parts):
            rows = reader.rows.in_order(int(tables["step"][-1]))
            places = []
            for row in rows.values():
                places.append(positions.setdefault((row.kind, row.name), len(self.rows)))
                if places[-1] == len(self.rows):
                    self.rows.append(row)
            found.append(np.array([places, list(rows)], np.int64))

        self.stretches = []
        start = 0
        for (attempt, reader, tables), (places, ids) in zip(parts, reversed(found), strict=True):
            id_of_row = np.full(len(self.rows), -1)
            id_of_row[places] = ids
            self.stretches.append(Stretch(attempt, reader, tables, start, id_of_row))
            start += len(tables)
        steps = [stretch.tables["step"] for stretch in self.stretches]
        self.steps: Ints = np.concatenate([np.zeros(0, np.int64), *steps])
        self.has_moments = bool(parts) and all(reader.rows.has_moments for _, reader, _ in parts)


def describe_gaps(gaps: Sequence[Gap]) -> str:
    spans = []
    for first, last, steps in gaps:
        span = f"{count_of(steps, 'step')} from {first} to {last}"
        spans.append(f"step {first}" if first == last else span)
    listing = ", ".join(spans)
    if len(gaps) > 1:
        listing += f" ({sum(gap.steps for gap in gaps):,} in all)"
    return f"the job has dropped steps that it should have stored: {listing}"


def require_folder(folder: Folder) -> None:
    if not folder.exists():
        raise FileNotFoundError(f"{folder.label} is not a folder; pass the logdir of a run")


def explain_emptiness(catalog: Catalog) -> RunError:
    folder = catalog.folder
    if catalog.damage:
        return RunError(f"{folder.label} is damaged: {catalog.damage.describe()}")
    runs = []
    for path, files in itertools.islice(search.event_folders(folder), 1000):
        if path != "." and any(map(names.event_file, files)):
            runs.append(os.path.join(folder.label, path))
    if runs:
        return RunError(
            f"{folder.label} is not a run, but holds {count_of(len(runs), 'run')}; pass one,"
            f" such as {' or '.join(runs[:3])}"
        )
    if any("tfevents" in name for name in catalog.sizes):
        return RunError(
            f"{folder.label} has event files but no shardscope tables: another tool wrote them,"
            " or the run has not finished a step"
        )
    return RunError(
        f"{folder.label} has no event files, and no run within {limits.MAX_FOLDER_DEPTH} levels of"
        " folders; pass the logdir of a run"
    )
