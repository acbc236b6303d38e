"""The logging rank's side: merge a step, look for trouble, and tell everyone who listens."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

import numpy as np

from shardscope.alerts.rules import Watchdog
from shardscope.alerts.situation import Situation
from shardscope.commentary import Commentary
from shardscope.core.messages import Messages, logger
from shardscope.core.report import Report, Tags
from shardscope.core.rows import RowSpec
from shardscope.exchange.algorithms import Arrival
from shardscope.exchange.backlog import Step
from shardscope.exchange.worker import Inquire
from shardscope.handshake import Plan
from shardscope.merge import explain
from shardscope.merge.catalog import Catalog
from shardscope.merge.merger import Merged, Merger
from shardscope.options import Options
from shardscope.storage.charts import Charts
from shardscope.storage.files import Folder
from shardscope.storage.writer import RunWriter


class Publisher:
    """Implements :class:`shardscope.exchange.worker.Receiver`, on the background thread."""

    def __init__(
        self, options: Options, plan: Plan, folder: Folder, messages: Messages, notes: Sequence[str]
    ) -> None:
        self._options = options
        self._layout = layout = plan.layout
        self._messages = messages
        self._catalog = Catalog(layout)
        self._merger = Merger(self._catalog, options.kinds)
        self._watchdog = Watchdog(options.alerts, messages)
        self._charts = Charts(options.charts)
        self._commentary = Commentary(options, plan, folder, messages, notes)
        replicas = range(layout.dp if options.per_replica else 0)
        folders = [folder, *(folder.child(f"replica_{index}") for index in replicas)]
        self._writers = [RunWriter(f, layout, options.moments, messages) for f in folders]
        self._tags = Tags((), options.stats)
        self._charted = np.zeros(0, bool)
        self._latest: tuple[int, Merged] | None = None

    def add_specs(self, news: Sequence[Sequence[RowSpec]]) -> None:
        self._catalog.add(news)

    def merge(self, step: Step, arrival: Arrival, inquire: Inquire) -> Callable[[], None]:
        merged = self._merger.merge(*arrival.lines)
        replicas = [
            self._merger.merge(*lines, one_replica=True).table for lines in arrival.replicas
        ]
        situation = Situation(step.number, step.skips_overflows, merged, self._catalog, inquire)
        alerts = self._watchdog.check(situation)
        self._latest = step.number, merged

        def publish() -> None:
            if merged.rows is not self._tags.rows:
                self._tags = Tags(merged.rows, self._options.stats)
                self._charted = self._charts.select(merged.rows, merged.table.rows)
            report = self._watchdog.add_custom(
                Report(step.number, alerts, self._tags, merged.table)
            )
            self._commentary.on_step(merged, self._charts.note)
            for alert in report.alerts:
                logger.log(
                    logging.INFO if alert.handled else logging.WARNING, "shardscope: %s", alert
                )
            for index, (writer, table) in enumerate(
                zip(self._writers, [merged.table, *replicas], strict=True)
            ):
                own_alerts = () if index else report.alerts
                writer.write(
                    step.number, step.wall_time, self._tags, self._charted, table, own_alerts
                )
            self._call_back(report)

        return publish

    def explain(self, pattern: str) -> str:
        """May be called from any thread."""
        if self._latest is None:
            return "No step has been measured yet."
        step, merged = self._latest
        return explain.explain(pattern, step, merged, self._layout, self._commentary.silent(merged))

    def close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _call_back(self, report: Report) -> None:
        if self._options.on_report is not None:
            try:
                self._options.on_report(report)
            except (Exception, SystemExit) as error:
                self._messages.fault("on_report raised", error)
