"""The run's folder: charts for TensorBoard, and every row in the stored format."""

from __future__ import annotations

import numpy as np

from shardscope.core.messages import Messages
from shardscope.core.patterns import Globs
from shardscope.core.report import Report, contents_of
from shardscope.sinks.base import Sink
from shardscope.storage.charts import Charts
from shardscope.storage.files import Folder
from shardscope.storage.writer import RunWriter


class TensorBoardSink(Sink):
    name = "the writer"

    def __init__(
        self, folder: Folder, messages: Messages, *, charts: Globs | None, moments: bool
    ) -> None:
        self._folder = folder
        self._messages = messages
        self._moments = moments
        self._writers: list[RunWriter] = []
        """The run's, and then each replica's. The first report says how many there are."""
        self._charts = Charts(charts)
        self._has_chart = np.zeros(0, bool)
        self._tags_version = -1

    def write(self, report: Report) -> None:
        contents = contents_of(report)
        tags = contents.tags
        if tags.version != self._tags_version:
            self._tags_version = tags.version
            self._has_chart = self._charts.select(tags.rows, contents.values.scalars)
        if not self._writers:
            replicas = range(len(contents.replicas))
            for folder in [self._folder, *(self._folder.child(f"replica_{n}") for n in replicas)]:
                self._writers.append(
                    RunWriter(folder, contents.grid, self._moments, self._messages)
                )
        step, wall_time = report.step, contents.wall_time
        whole, *of_replicas = self._writers
        whole.write(step, wall_time, tags, self._has_chart, contents.values, report.alerts)
        for writer, values in zip(of_replicas, contents.replicas, strict=True):
            writer.write(step, wall_time, tags, self._has_chart, values, ())

    def close(self) -> None:
        for writer in self._writers:
            writer.close()
