"""Write one attempt: its steps, its alerts, and the index and summaries of those."""

from __future__ import annotations

import collections
import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.messages import Messages
from shardscope.core.report import Alert, RankValues, Tags, range_scalars, tag_of
from shardscope.core.settings import Settings
from shardscope.core.table import Floats, Mask, RowValues, Table
from shardscope.storage import events, limits, names, trainer_logs
from shardscope.storage import format as stored
from shardscope.storage.files import Folder
from shardscope.storage.format import Gap, RunError
from shardscope.storage.index import IndexWriter
from shardscope.storage.inputs import write_inputs
from shardscope.storage.output import BucketFiles, DiskFiles, Record
from shardscope.storage.progress import AttemptProgress, Intervals
from shardscope.storage.reader import Store
from shardscope.storage.row_lists import RowListEncoder
from shardscope.storage.summaries import Summariser
from shardscope_hooks import fields as f

_REPEAT_AFTER = 32
"""The steps after which a row list is written again, since no table can be read without it."""
_FIRST_WHOLE_LIST = 128
"""The whole list is written after so many steps, and whenever their number has doubled. So the
latest steps of a job that was killed can be read without its first files."""
_UNINDEXED_BYTES = 64 << 20
_WORTH_AN_INDEX = 256 << 10
_HELD_ALERT_STEPS = 1000
_EVERY_STEP = Intervals()


class AlertTexts(NamedTuple):
    """Words the alerts for TensorBoard's Text tab, which knows nothing of attempts."""

    attempt: int | None = None
    """The number of the attempt that is being written, if it is known."""
    follows_alerts: bool = False
    """Whether an earlier attempt has alerts."""

    @classmethod
    def of_next_attempt(cls, folder: Folder) -> AlertTexts:
        try:
            store = Store(folder.location)
            store.refresh()
            earlier = store.attempts.values()
        except (OSError, RunError):
            return cls(None, follows_alerts=True)
        return cls(len(earlier) + 1, any(attempt.alert_count for attempt in earlier))

    def lines(self, step: int, alerts: Sequence[Alert], is_first_step: bool) -> list[str]:
        """The texts of a step. One at an attempt's first step makes TensorBoard drop the earlier
        attempts' texts from that step on.
        """
        name = "a new attempt" if self.attempt is None else f"attempt {self.attempt}"
        lines = []
        if is_first_step and self.follows_alerts:
            lines.append(
                f"{name} begins at step {step}. The alerts of the steps that it replaces are in the"
                " shardscope tab, under their own attempt."
            )
        return lines + [f"{name}, {alert}" for alert in alerts]


_FIRST_ATTEMPT = AlertTexts(attempt=1)


class RunWriter:
    """Encodes one attempt's steps as records, and hands them to its event files and its index."""

    def __init__(
        self,
        folder: Folder,
        attempt: str,
        layout: RankGrid,
        messages: Messages,
        *,
        moments: bool,
        intervals: Intervals = _EVERY_STEP,
        texts: AlertTexts = _FIRST_ATTEMPT,
    ) -> None:
        self._texts = texts
        self._folder = folder
        self._messages = messages
        self._rows = RowListEncoder(layout, moments)
        self._summariser = Summariser(moments)
        self._index = IndexWriter(folder, attempt, attempt)
        self._progress = AttemptProgress(intervals)
        files = BucketFiles if folder.is_remote else DiskFiles
        self._files = files(folder, attempt, self._progress, self._index, self._list_all_rows)
        self._tags_version = -1
        self._charted_rows: Mask = np.zeros(0, bool)
        self._has_chart: Mask = np.zeros(0, bool)
        self._template = events.ScalarTemplate([])
        self._settings: Settings | None = None
        self._step_count = 0
        self._next_whole_list = _FIRST_WHOLE_LIST
        self._last_step = 0
        self._repeats: collections.deque[tuple[int, Record]] = collections.deque()
        """The row lists to repeat, each with the count of steps at which it is due."""
        self._alert_lines: collections.deque[bytes] = collections.deque(maxlen=_HELD_ALERT_STEPS)
        """Each step's lines for ``alerts.jsonl``, until they are in that file."""

    def write(
        self,
        step: int,
        wall_time: float,
        tags: Tags,
        charted: Mask,
        rows: RowValues,
        alerts: Sequence[Alert],
        rank_values: Sequence[RankValues] = (),
    ) -> None:
        """Store a step, whose number must be above the last one's."""
        self._step_count, self._last_step = self._step_count + 1, step
        records = []
        while self._repeats and self._repeats[0][0] <= self._step_count:
            records.append(self._repeats.popleft()[1])
        if tags.version != self._tags_version or not np.array_equal(charted, self._charted_rows):
            records += self._take_rows(step, wall_time, tags, charted)
        has_whole_list = self._step_count == self._next_whole_list
        if has_whole_list:
            self._next_whole_list *= 2
            records += self._list_all_rows(step)

        columns = _columns_by_id(rows.scalars, tags)
        values, present = tags.values(rows.scalars)
        unclipped_norm = float(values[-1]) if present[-1] else math.nan  # The last tag.
        by_id = {int(tags.ids[row]): members for row, members in rows.by_member.items()}
        table = stored.table_payload(step, len(columns[f.COUNT]), columns, unclipped_norm, by_id)
        records.append(Record.of_payload(wall_time, table))
        charts = self._template.fill(values[self._has_chart], present[self._has_chart])
        for_tensorboard = [charts + _histograms(tags, rows)]
        if alerts:
            records.append(Record.of_payload(wall_time, stored.alerts_payload(step, alerts)))
            self._alert_lines.append(stored.alert_lines(alerts))
        if rank_values:
            records.append(Record.of_payload(wall_time, stored.ranks_payload(step, rank_values)))
        lines = self._texts.lines(step, alerts, is_first_step=self._step_count == 1)
        if lines:
            for_tensorboard.append(events.text("alerts", lines))
        for encoded in filter(None, for_tensorboard):
            records.append(Record(0, step, events.summary(wall_time, step, encoded)))

        self._files.hold(step, records)
        if self._progress.advance(step, is_stored=True) or has_whole_list:
            self._files.hold_progress()
        self._index.add_summaries(self._summariser.add(step, columns, unclipped_norm))
        if any(not alert.handled for alert in alerts):
            self.flush()
        self.write_if_due()

    @property
    def is_failing(self) -> bool:
        """Whether the latest write has failed."""
        return self._files.is_failing

    def add_warnings(self, texts: Sequence[str]) -> None:
        """Store warnings with the latest stored step. On a disk, they are written at once."""
        payload = stored.warnings_payload(self._last_step, texts)
        self._files.hold(self._last_step, [Record.of_payload(time.time(), payload)])
        self.write_if_due()

    def add_inputs(self, files: Mapping[str, bytes]) -> None:
        """Store kept inputs, ahead of the alerts that refer to them."""
        for name, data in files.items():
            try:
                write_inputs(self._folder, name, data)
            except OSError as error:
                self._report_failure(names.INPUTS_FOLDER, error, "the alert is stored without them")

    def add_trainer_logs(self, logs: Sequence[trainer_logs.TrainerLog]) -> None:
        step = self._last_step
        records = [Record.of_payload(time.time(), trainer_logs.payload(step, logs))]
        records += [Record(0, step, trainer_logs.charts(log)) for log in logs]
        self._files.hold(step, records)
        self.write_if_due()

    def note_settings(self, step: int, settings: Settings) -> None:
        """Store the settings of a measured step, if they are new."""
        before, self._settings = self._settings, settings
        if settings is before or settings == before:
            return
        if settings.first_step > step:  # get_step= has gone back since they were set.
            settings = dataclasses.replace(settings, first_step=step)
        records = [Record.of_payload(time.time(), stored.settings_payload(step, settings))]
        change = "" if before is None else settings.describe_change(before)
        if change:
            text = events.text("settings", [f"from step {settings.first_step}: {change}"])
            records.append(Record(0, step, events.summary(time.time(), step, text)))
        self._files.hold(self._last_step if self._step_count else step, records)

    def note_gap(self, gap: Gap) -> None:
        self._files.note_gap(gap)

    def skip(self, step: int) -> None:
        """Note a step that has been measured, and is not stored."""
        if self._progress.advance(step, is_stored=False):
            self._files.hold_progress()

    def write_if_due(self) -> None:
        """Write the held steps if they are due. A job that hangs has to get its last ones out."""
        if self._files.is_due:
            self._write(is_last=False)

    def flush(self) -> None:
        """Upload now what would have waited for more steps."""
        if self._folder.is_remote:
            self._write(is_last=False)

    def close(self, last_step: int | None = None, has_failed: bool = False) -> None:
        """Write all that is left. ``last_step`` is None if the job goes on, or may."""
        if self._step_count:
            self._files.hold(self._last_step, self._list_all_rows(self._last_step))
            if last_step is not None:
                self._progress.end(last_step, has_failed)
            self._files.hold_progress()
        self._write(is_last=True)

    def _write(self, is_last: bool) -> None:
        try:
            self._files.write(is_last=is_last)
        except OSError as error:
            self._report_failure("steps", error, "logging will resume in a new file")
            return
        # A failure of either of these must hold up neither the steps nor the other.
        self._append_alert_lines()
        self._save_index_if_due(is_last)

    def _append_alert_lines(self) -> None:
        if not self._alert_lines:
            return
        try:
            self._folder.append(names.ALERTS_FILE, b"".join(self._alert_lines))
            self._alert_lines.clear()
        except OSError as error:
            self._report_failure(names.ALERTS_FILE, error, "the event files have every alert")

    def _save_index_if_due(self, is_last: bool) -> None:
        index = self._index
        enough = _UNINDEXED_BYTES
        if is_last:
            enough = 1 if index.has_saved else _WORTH_AN_INDEX
        if not (index.has_summaries_to_save or index.unsaved_bytes >= enough):
            return
        try:
            index.save()
        except OSError as error:
            outcome = "no step is lost. The run opens slowly until `shardscope index` rebuilds it"
            self._report_failure(names.INDEX_FOLDER, error, outcome)

    def _report_failure(self, what: str, error: OSError, outcome: str) -> None:
        text = f"cannot write {what} to {self._folder.label} ({error})"
        if self._messages.strict:
            self._messages.fault(text, error)
        else:
            self._messages.warn(f"{text}; training goes on, and {outcome}", key=("write", what))

    def _take_rows(self, step: int, wall_time: float, tags: Tags, charted: Mask) -> list[Record]:
        self._tags_version, self._charted_rows = tags.version, charted
        self._has_chart = np.append(charted, True)[tags.row_of]
        self._template = events.ScalarTemplate(tags.names(self._has_chart))
        if len(tags.by_id) > limits.MAX_ROWS:
            self._messages.warn(
                f"only the first {limits.MAX_ROWS:,} rows are stored, which is the limit; narrow"
                " them with include=, exclude= or kinds="
            )
        self._summariser.take_rows(tags.by_id[: limits.MAX_ROWS])
        records = [
            Record.of_payload(wall_time, payload) for payload in self._rows.changes(step, tags)
        ]
        self._repeats.extend((self._step_count + _REPEAT_AFTER, record) for record in records)
        return records

    def _list_all_rows(self, step: int) -> list[Record]:
        return [Record.of_payload(time.time(), payload) for payload in self._rows.complete(step)]


def _columns_by_id(table: Table, tags: Tags) -> dict[f.Field, Floats]:
    """The stored fields in order of row id. A row that is no longer logged has no elements."""
    columns = {}
    for field in table.fields.fields:
        if field.stored is not None:
            column = np.zeros(len(tags.by_id))
            column[tags.ids] = stored.to_column(field, table[field])
            columns[field] = column[: limits.MAX_ROWS]
    return columns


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
