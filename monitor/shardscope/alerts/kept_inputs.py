"""Fetch the inputs of each alert's microbatch from the rank that has kept them."""

from __future__ import annotations

import dataclasses

from shardscope.alerts.context import AlertContext
from shardscope.core import inputs, kinds
from shardscope.core.positions import Lead
from shardscope.core.report import Alert
from shardscope.core.steps import Question, Topic

_MOVED_ON = "the ranks had moved on by the time that the alert was raised"
_BEFORE_THE_BATCH = "the weights were like that before this step's batch"
_OF_ALL_REPLICAS = "the alert is about all replicas' batches together"


class InputFetcher:
    """Names the files of one launch's kept inputs, and holds them to the limit on disk."""

    def __init__(self, watch_id: str) -> None:
        self._watch_id = watch_id
        self._files = 0
        self._bytes = 0

    def fetch(self, context: AlertContext) -> None:
        """Give the step's alerts their ``inputs_file``, and the context those files."""
        names: dict[tuple[Question | str, Lead | None], str] = {}
        for place, alert in enumerate(context.alerts):
            if alert.microbatch is None and alert.rule not in ("nonfinite", "spike"):
                continue
            lead = context.leads.get((alert.kind, alert.name))
            source = self._source_of(alert, lead, context)
            if (source, lead) not in names:
                self._files += 1
                names[source, lead] = f"{self._watch_id}-{alert.step}-{self._files}.npz"
                context.input_files[names[source, lead]] = self._file_from(source, lead, context)
            context.alerts[place] = dataclasses.replace(alert, inputs_file=names[source, lead])

    def _source_of(self, alert: Alert, lead: Lead | None, context: AlertContext) -> Question | str:
        """The question that gets an alert's inputs, or the reason why it has none."""
        limit = inputs.DISK_BYTES // 2 if alert.handled else inputs.DISK_BYTES
        if self._bytes + inputs.FILE_BYTES > limit:
            return f"this launch has stored {self._bytes >> 20} MiB of inputs, which is the limit"
        grid = context.step.grid
        if lead is not None:
            return Question(Topic.INPUTS, grid.first_stage_of(lead.rank), lead.microbatch)
        if alert.kind == kinds.WEIGHT:
            return _BEFORE_THE_BATCH
        if not alert.ranks:
            return _MOVED_ON
        if grid.dp > 1 and kinds.belongs_to_weight(alert.kind):
            return _OF_ALL_REPLICAS
        rank = grid.first_stage_of(min(alert.ranks))
        if alert.rule != "nonfinite":
            return Question(Topic.INPUTS, rank, alert.microbatch)
        row = context.located.get((alert.kind, alert.name))
        return Question(Topic.INPUTS, rank, alert.microbatch, row, is_nonfinite=True)

    def _file_from(self, source: Question | str, lead: Lead | None, context: AlertContext) -> bytes:
        if isinstance(source, str):
            return inputs.pack(inputs.none_because(source))
        data = context.ask_rank(source) or inputs.pack(inputs.none_because(_MOVED_ON))
        if lead is not None:
            data = inputs.pack(inputs.unpack(data)._replace(lead=lead))
        self._bytes += len(data)
        return data
