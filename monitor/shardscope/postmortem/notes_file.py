"""Write the ranks' notes on an unfinished step. Any rank may have to, so each has its own file."""

from __future__ import annotations

import time
from collections.abc import Sequence

from shardscope.core.grid import RankGrid
from shardscope.core.report import Alert
from shardscope.postmortem.verdict import RankNote
from shardscope.storage import events, names
from shardscope.storage import format as stored
from shardscope.storage.catalog import Catalog
from shardscope.storage.files import Folder
from shardscope.storage.inputs import write_inputs
from shardscope.storage.output import Record


class NotesFile:
    """One rank's event file of notes, which is created with its first record."""

    def __init__(self, logdir: str, watch_id: str, rank: int, *, may_create: bool) -> None:
        """``watch_id`` is the same on all ranks of one call of ``watch``.

        Without ``may_create``, a missing folder is not created: on another host, nobody would look
        there.
        """
        self.logdir = logdir
        self._may_create = may_create
        self._watch_id = watch_id
        self._rank = rank
        self._name: str | None = None
        self.inputs_file = f"{watch_id}-unfinished.npz"

    def write_notes(self, notes: Sequence[RankNote], grid: RankGrid) -> None:
        step = min(note.step for note in notes)
        payload = stored.notes_payload(step, stored.Notes(self._watch_id, grid, list(notes)))
        self._append(Record.of_payload(time.time(), payload).data)

    def write_alert(self, alert: Alert) -> None:
        """Write the alert for the Text tab and ``alerts.jsonl``. Readers derive it from notes."""
        self._append(events.summary(time.time(), alert.step, events.text("alerts", [str(alert)])))
        Folder(self.logdir).append(names.ALERTS_FILE, stored.alert_lines([alert]))

    def write_inputs(self, data: bytes) -> None:
        write_inputs(Folder(self.logdir), self.inputs_file, data)

    def read_notes(self) -> list[RankNote]:
        """Read the notes that any rank of this ``watch`` has written."""
        catalog = Catalog(Folder(self.logdir), only_files=f".unfinished-{self._watch_id}-")
        catalog.refresh()
        notes = []
        for file in catalog.event_files:
            records = catalog.records_of(file)
            for record in catalog.fetch(records, stored.parse_notes):
                notes += [] if record is None else record.notes
        return notes

    def _append(self, data: bytes) -> None:
        folder = Folder(self.logdir)
        if self._may_create:
            folder.create()
        if self._name is None:
            label = f"unfinished-{self._watch_id}-{self._rank}"
            self._name = names.next_name(names.latest_name(folder.sizes()), label)
            data = events.file_start(time.time()) + data
        folder.append(self._name, data)
