"""Check every record of a run, and write its index and summaries anew."""

from __future__ import annotations

import math
import uuid
from collections.abc import Callable

import numpy as np

from shardscope.storage import names
from shardscope.storage.attempts import Attempts, StoredAttempt
from shardscope.storage.catalog import Catalog, Progress
from shardscope.storage.files import Folder
from shardscope.storage.index import IndexWriter
from shardscope.storage.reader import explain_emptiness, require_folder
from shardscope.storage.summaries import SPANS, Summariser
from shardscope.storage.tables import Selection, TableReader
from shardscope_hooks import fields as f

_BLOCK_VALUES = 1 << 18
_RECORDS_AT_ONCE = 4096
_UNSAVED_BYTES = 16 << 20


def rebuild_index(folder: Folder, progress: Progress) -> tuple[Catalog, Attempts]:
    """Rebuild a run's index. The old one is removed only once the new one is complete, and event
    files are only read.
    """
    require_folder(folder)
    index_folder = folder.child(names.INDEX_FOLDER)
    old_files = index_folder.sizes()
    known_sizes = Catalog(folder).read_indexed_sizes()
    catalog = Catalog(folder, verify_up_to=math.inf, only_files="tfevents")
    catalog.refresh(lambda share: progress(share / 3))
    attempts = Attempts(catalog)
    if not attempts.all:
        raise explain_emptiness(catalog)

    stem = f"rebuilt-{uuid.uuid4().hex[:8]}"
    total, done = sum(len(attempt.tables) for attempt in attempts.all), 0

    def count_steps(steps: int) -> None:
        nonlocal done
        done += steps
        progress((1 + 2 * done / total) / 3)

    for number, attempt in enumerate(attempts.all, start=1):
        writer = IndexWriter(folder, attempt.key, f"{stem}-{number}")
        _summarise(attempt, catalog, writer, count_steps)
    writer = IndexWriter(folder, "", stem)
    _list_records(catalog, writer)
    writer.damage = dict(catalog.damage.findings)
    # Readers check these two for themselves, so that restoring a file is enough.
    writer.former_sizes = catalog.check_sizes(known_sizes)
    attempts.check_for_gaps(attempts.all)
    writer.save()
    for name in old_files:
        index_folder.remove(name)
    return catalog, attempts


def _summarise(
    attempt: StoredAttempt, catalog: Catalog, writer: IndexWriter, count: Callable[[int], None]
) -> None:
    reader = TableReader(catalog, {})
    reader.update(attempt)
    ids = np.arange(len(reader.rows.by_id))
    summariser = Summariser(reader.rows.has_moments)
    summariser.take_rows(reader.rows.by_id)
    fields = [field for field in f.DECLARED if field.stored is not None]
    summarised = attempt.tables[: len(attempt.tables) // SPANS[0] * SPANS[0]]
    size = max(_BLOCK_VALUES // max(len(ids), 1), 1)
    for start in range(0, len(summarised), size):
        tables = summarised[start : start + size]
        block = Selection(len(tables), len(ids))
        reader.read(tables, ids, block, np.arange(len(tables)))
        for place, step in enumerate(tables["step"].tolist()):
            columns = {field: block[field][place] for field in fields}
            writer.add_summaries(summariser.add(step, columns, block.unclipped_norms[place]))
        if writer.unsaved_summary_bytes > _UNSAVED_BYTES:
            writer.save()
        count(len(tables))
    if writer.has_summaries_to_save:
        writer.save()


def _list_records(catalog: Catalog, writer: IndexWriter) -> None:
    for file in catalog.event_files:
        records, start = catalog.records_of(file), 0
        for first in range(0, len(records), _RECORDS_AT_ONCE):
            following = records["offset"][first + _RECORDS_AT_ONCE :][:1].tolist()
            [end] = following or [catalog.bytes_read_of(file.name)]
            writer.add_records(file.original, start, end, records[first:][:_RECORDS_AT_ONCE])
            start = end
            if writer.is_part_full:
                writer.save()
