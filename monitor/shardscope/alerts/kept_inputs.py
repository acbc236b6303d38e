"""Fetch the inputs of each alert's microbatch from the rank that has kept them."""

from __future__ import annotations

import dataclasses

from shardscope.alerts.context import AlertContext
from shardscope.core import inputs, kinds
from shardscope.core.report import Alert
from shardscope.core.steps import Question

_MOVED_ON = "the ranks had moved on by the time that the alert was raised"
_OF_ALL_REPLICAS = "the alert is about all replicas' batches together"


class InputFetcher:
    def __init__(self, watch_id: str) -> None:
        self._watch_id = watch_id
        self._files = 0
        self._bytes = 0

    def fetch(self, context: AlertContext) -> None:
        """Give the step's alerts their ``inputs_file``, and the context those files."""
        names: dict[Question | str, str] = {}
        for place, alert in enumerate(context.alerts):
            if alert.microbatch is None and alert.rule not in ("nonfinite", "spike"):
                continue
            source = self._source_of(alert, context)
            if source not in names:
                self._files += 1
                names[source] = f"{self._watch_id}-{alert.step}-{self._files}.npz"
                context.input_files[names[source]] = self._file_from(source, context)
            context.alerts[place] = dataclasses.replace(alert, inputs_file=names[source])

    def _source_of(self, alert: Alert, context: AlertContext) -> Question | str:
        """The question that gets an alert's inputs, or the reason why it has none."""
        grid = context.step.grid
        limit = inputs.DISK_BYTES // 2 if alert.handled else inputs.DISK_BYTES
        if self._bytes + inputs.MICROBATCH_BYTES > limit:
            return (
                f"this run has stored {self._bytes >> 20} MiB of inputs, and the limit is reached"
            )
        if not alert.ranks:
            return _MOVED_ON
        if grid.dp > 1 and kinds.belongs_to_weight(alert.kind):
            return _OF_ALL_REPLICAS
        return Question(grid.first_stage_of(min(alert.ranks)), alert.microbatch)

    def _file_from(self, source: Question | str, context: AlertContext) -> bytes:
        data = None if isinstance(source, str) else context.ask_rank(source)
        if not data:
            data = inputs.pack(
                inputs.none_because(source if isinstance(source, str) else _MOVED_ON)
            )
        self._bytes += len(data)
        return data
