"""The run's folder: charts for TensorBoard, and every row in the stored format."""

from __future__ import annotations

import numpy as np

from shardscope.core.grid import RankGrid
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
        self,
        folder: Folder,
        grid: RankGrid,
        messages: Messages,
        *,
        charts: Globs | None,
        moments: bool,
        per_replica: bool,
    ) -> None:
        self._writer = RunWriter(folder, grid, moments, messages)
        self._replica_writers = []
        for index in range(grid.dp if per_replica else 0):
            own_folder = folder.child(f"replica_{index}")
            self._replica_writers.append(RunWriter(own_folder, grid, moments, messages))
        self._charts = Charts(charts)
        self._has_chart = np.zeros(0, bool)
        self._tags_version = -1

    def write(self, report: Report) -> None:
        contents = contents_of(report)
        tags = contents.tags
        if tags.version != self._tags_version:
            self._tags_version = tags.version
            self._has_chart = self._charts.select(tags.rows, contents.values.scalars)
        step, wall_time = report.step, contents.wall_time
        self._writer.write(step, wall_time, tags, self._has_chart, contents.values, report.alerts)
        for writer, values in zip(self._replica_writers, contents.replicas, strict=True):
            writer.write(step, wall_time, tags, self._has_chart, values, ())

    def close(self) -> None:
        for writer in (self._writer, *self._replica_writers):
            writer.close()
