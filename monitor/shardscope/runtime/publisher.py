"""The logging rank's thread that merges each step, runs the rules, and passes on the report."""

from __future__ import annotations

import collections
import shlex
from typing import NamedTuple

from shardscope.alerts.rules import RuleRunner
from shardscope.core.messages import Messages, count_of
from shardscope.core.patterns import Globs
from shardscope.core.report import Alert
from shardscope.core.steps import GatheredStep
from shardscope.exchange.requests import RuleRequests
from shardscope.merge.explain import explain
from shardscope.merge.merger import MergedStep, Merger
from shardscope.merge.warnings import RowWarnings
from shardscope.runtime.worker import Worker
from shardscope.sinks.chain import SinkChain
from shardscope.sinks.charts import describe_choice


class StartUpLine(NamedTuple):
    """The one line that says, after the first step, what is being logged and where."""

    logdir: str
    charts: Globs | None
    kernels: str
    assumes_mean: bool
    expert_layout: str

    def text(self, step: MergedStep, adds_gradients: bool | None, more_notes: list[str]) -> str:
        logged = step.plan.logged
        assumed = set()
        for resolved, row in zip(step.plan.resolved, logged.row_of.tolist(), strict=True):
            if resolved is not None and resolved.is_assumed and row >= 0:
                assumed.add(row)
        rows = count_of(len(logged.rows), "row")
        if assumed:
            rows += f" ({len(assumed):,} assumed sharded; see explain())"
        charts = describe_choice(self.charts, step.contents)
        notes = [f"{self.kernels} kernel", *more_notes]
        if adds_gradients:
            notes.append("replicas' gradients found to be added")
        elif self.assumes_mean and step.grid.data_size > 1:
            notes.append("replicas' gradients taken to be averaged (grad_reduction='mean')")
        layout = str(step.grid)
        if self.expert_layout:
            layout += f", with experts as {self.expert_layout}"
        parts = filter(None, [layout, rows, *notes, charts])
        return f"{'; '.join(parts)}. To view: tensorboard --logdir {shlex.quote(self.logdir)}"


class Publisher:
    """The gatherer's ``Receiver`` on the logging rank."""

    def __init__(
        self,
        merger: Merger,
        warnings: RowWarnings,
        rules: RuleRunner,
        sinks: SinkChain,
        start_up_line: StartUpLine,
        messages: Messages,
    ) -> None:
        self._merger = merger
        self._warnings = warnings
        self._rules = rules
        self.sinks = sinks
        self._start_up_line = start_up_line
        self._messages = messages
        self._latest: MergedStep | None = None
        self._alerts: collections.deque[Alert] = collections.deque()
        self.worker: Worker[tuple[GatheredStep, RuleRequests]]
        self.worker = Worker("the rules", self._publish, sinks.close)

    def offer(self, step: GatheredStep, requests: RuleRequests) -> bool:
        return self.worker.offer((step, requests), step.nbytes)

    def take_alerts(self) -> list[Alert]:
        return [self._alerts.popleft() for _ in range(len(self._alerts))]

    def close(self) -> None:
        self.worker.close()

    def explain(self, pattern: str) -> str:
        """Say how the latest step's rows were merged. Any thread may ask."""
        step = self._latest
        if step is None:
            return "No step has been measured yet."
        return explain(pattern, step, self._warnings.silent_modules(step))

    def _publish(self, item: tuple[GatheredStep, RuleRequests]) -> None:
        gathered, requests = item
        with self._messages.guard("a step could not be merged"):
            step = self._merger.merge(gathered)
            is_first, self._latest = self._latest is None, step
            report = self._rules.check(step, gathered.skips_overflows, requests.fetch, requests.ask)
            self._alerts.extend(alert.with_plain_types() for alert in report.alerts)
            requests.finish()
            with self._messages.guard("a step's rows could not be described"):
                if is_first:
                    notes = self._messages.take_start_up_notes()
                    line = self._start_up_line.text(step, gathered.adds_gradients, notes)
                    self._messages.inform(line)
                self._warnings.review(step)
            self.sinks.offer(report)
        requests.finish()
