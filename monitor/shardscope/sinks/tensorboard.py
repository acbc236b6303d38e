"""The run's folder: charts for TensorBoard, and every row in the stored format."""

from __future__ import annotations

import time
from typing import NamedTuple

import numpy as np

from shardscope.core.messages import Messages
from shardscope.core.patterns import Globs
from shardscope.core.report import ALL_TOTALS, Report, ReportContents, contents_of
from shardscope.sinks.base import End, Sink
from shardscope.sinks.charts import Charts
from shardscope.sinks.other_jobs import OtherJobs
from shardscope.sinks.thinning import Thinning
from shardscope.storage import names
from shardscope.storage.files import Folder
from shardscope.storage.format import Gap
from shardscope.storage.progress import Intervals
from shardscope.storage.trainer_logs import TrainerLogs
from shardscope.storage.writer import AlertTexts, RunWriter

_MAX_ATTEMPTS = 100
"""The most attempts of one ``watch``. Each takes new files, and a step number that never rises
would make one at every step.
"""
_LOG_PAUSE = 10.0
"""The seconds of a trainer's logs that share a record, so that a long run has few to read."""


class StorageOptions(NamedTuple):
    charts: Globs | None
    moments: bool
    store_every: int
    intervals: Intervals
    trainer_logs: TrainerLogs
    """The queue that the training thread adds to, and the sink empties."""


class TensorBoardSink(Sink):
    name = "the writer"
    holds_reports = True

    def __init__(
        self, folder: Folder, watch_id: str, options: StorageOptions, messages: Messages
    ) -> None:
        self._folder = folder
        self._watch_id = watch_id
        self._options = options
        self._messages = messages
        self._writers: list[RunWriter] = []
        """The run's writer, and then each replica's. The first report says how many there are."""
        self._attempts = 0
        self._other_jobs: OtherJobs | None = None
        self._thinning = Thinning(options.store_every)
        self._last_step: int | None = None
        self._due_steps = 0
        """How many steps were to be logged, up to the latest report's."""
        self._end: End | None = None
        self._charts = Charts(options.charts)
        self._has_chart = np.zeros(0, bool)
        self._version = (-1, -1)
        """The ``ReportContents.version`` that the charts were chosen for."""
        self._stored_warnings = 0
        self._own_scalars: set[str] = set(ALL_TOTALS)
        """The names under ``model/`` that have a value of ours, which a trainer's cannot share."""
        self._next_logs = 0.0

    def write(self, report: Report) -> None:
        if self._other_jobs is None:
            self._other_jobs = OtherJobs(self._folder, self._watch_id, report.step, self._messages)
        due_steps = contents_of(report).due_steps
        self._note_gap(due_steps - 1, report.step - 1)
        self._due_steps = due_steps
        is_repeat = report.step == self._last_step and not report.alerts
        if is_repeat and self._attempts >= _MAX_ATTEMPTS:
            self._messages.warn(
                f"get_step keeps repeating its numbers, which has made {_MAX_ATTEMPTS} attempts."
                " From now on, a step that repeats the last number is not stored; have it give"
                " every optimizer step a number of its own"
            )
            return
        if self._last_step is None or report.step <= self._last_step:
            self._begin_attempt(contents_of(report))  # get_step= can show a rollback.
        self._last_step = report.step
        for writer in self._writers:
            writer.note_settings(report.step, contents_of(report).settings)
        selected = self._thinning.select(report)
        for kept in selected:
            self._store(kept)
        if not selected:
            for writer in self._writers:
                writer.skip(report.step)
        self.wait()  # Steps that are not stored may come too often for it to be called.

    def wait(self) -> None:
        if time.monotonic() >= self._next_logs:
            self._store_trainer_logs()
        self._store_warnings()
        for writer in self._writers:
            writer.write_if_due()
        if self._other_jobs is not None:
            self._other_jobs.check_if_due()

    def flush(self, is_failing: bool) -> None:
        if is_failing:
            self._store_skipped()
        self._store_trainer_logs()
        self._store_warnings()
        for writer in self._writers:
            writer.flush()

    def expect_end(self, end: End) -> None:
        self._end = end

    def close(self) -> None:
        end = self._end
        try:
            if end is not None and end.is_failing:
                self._store_skipped()
            if end is not None:
                self._note_gap(end.due_steps, end.last_step)
            self._store_trainer_logs()
            self._store_warnings(is_last=True)
            for writer in self._writers:
                if end is None:
                    writer.close()
                else:
                    writer.close(end.last_step, end.is_failing)
        finally:
            if self._other_jobs is not None:
                self._other_jobs.close()

    def _note_gap(self, due_steps: int, last_step: int) -> None:
        """Note the steps after the latest report, up to this one, that have never arrived."""
        if self._last_step is None:
            return
        count, first = due_steps - self._due_steps, self._last_step + 1
        store_every = self._options.store_every
        count = min(count, last_step // store_every - self._last_step // store_every)
        if count > 0:
            for writer in self._writers:
                writer.note_gap(Gap(first, last_step, count))

    def _store_warnings(self, is_last: bool = False) -> None:
        texts = self._messages.kept[self._stored_warnings :]
        # The warning of a failed write must not cause another.
        if texts and self._writers and (is_last or not self._writers[0].is_failing):
            self._stored_warnings += len(texts)
            self._writers[0].add_warnings(texts)

    def _store_trainer_logs(self) -> None:
        pending, logs = self._options.trainer_logs, []
        while self._writers and pending and pending[0].is_ready():
            log = pending.popleft().result(without=self._own_scalars)
            if log.values:
                logs.append(log)
        if logs:
            self._next_logs = time.monotonic() + _LOG_PAUSE
            self._writers[0].add_trainer_logs(logs)

    def _store_skipped(self) -> None:
        for report in self._thinning.keep_surroundings():
            self._store(report)

    def _begin_attempt(self, contents: ReportContents) -> None:
        if self._writers:
            self._store_skipped()
            self._thinning = Thinning(self._options.store_every)
        for writer in self._writers:
            writer.close()
        self._attempts += 1
        attempt = self._watch_id if self._attempts == 1 else f"{self._watch_id}-{self._attempts}"
        folders = [(self._folder, AlertTexts.of_next_attempt(self._folder))]
        for number in range(len(contents.replicas)):
            folders.append((self._folder.child(names.replica_folder(number)), AlertTexts()))
        options = self._options
        self._writers = [
            RunWriter(
                folder,
                attempt,
                contents.grid,
                self._messages,
                moments=options.moments,
                intervals=options.intervals,
                texts=texts,
            )
            for folder, texts in folders
        ]

    def _store(self, report: Report) -> None:
        contents = contents_of(report)
        tags = contents.tags
        if contents.version != self._version:
            self._version = contents.version
            self._has_chart = self._charts.select(tags, contents.values.scalars, contents.settings)
            self._own_scalars.update(tags.scalar_names())
        step, wall_time = report.step, contents.wall_time
        whole, *of_replicas = self._writers
        whole.add_inputs(contents.input_files)
        whole.write(
            step,
            wall_time,
            tags,
            self._has_chart,
            contents.values,
            report.alerts,
            contents.rank_values,
        )
        for writer, values in zip(of_replicas, contents.replicas, strict=True):
            writer.write(step, wall_time, tags, self._has_chart, values, ())
