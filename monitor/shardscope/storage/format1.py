"""All that is needed only to read format 1, which had ids for neither attempts nor rows.

Its attempts are told apart by process id and step. Each of its row lists is complete, and the
tables that follow a list in the same file are in that list's order.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from shardscope.core.rows import Row
from shardscope.core.table import Ints, grown
from shardscope.storage import format as stored
from shardscope.storage import names
from shardscope.storage.catalog import Catalog, Place, RecordGroup
from shardscope.storage.index import Entries, join_entries

VERSION = 1


class FileGrouper:
    """Sorts event files that have no attempt id into attempts, which it adds to ``groups``."""

    def __init__(self, file_names: Iterable[str], groups: dict[str, RecordGroup]) -> None:
        marks = [name for name in file_names if names.RESUME_MARK in name]
        self._resumed_files = {name.partition(names.RESUME_MARK)[0] for name in marks}
        self._groups = groups

    def add(
        self,
        file: names.EventFile,
        records: Entries,
        previous: names.EventFile | None,
        latest: RecordGroup | None,
    ) -> RecordGroup:
        """Add a file's records, given the file and the attempt before it. Returns its last attempt.

        A failed write began a new file too. Unlike a resume, it left no mark.
        """
        may_continue = (
            previous is not None
            and previous.pid == file.pid
            and previous.name not in self._resumed_files
        )
        for number, part in enumerate(_split_at_rollbacks(records)):
            if not (may_continue and latest is not None and _follows(part, latest)):
                key = f"{file.original}/{number}"
                latest = self._groups[key] = RecordGroup(key, file.original)
            latest.records.append(part)
            latest.source = file.original
        assert latest is not None
        return latest


def _split_at_rollbacks(records: Entries) -> list[Entries]:
    """Split a file's records where the step goes back. Each part keeps the earlier row lists."""
    tables = np.flatnonzero(records["type"] == stored.TABLE)
    rollbacks = tables[1:][np.diff(records["step"][tables]) <= 0].tolist()
    parts = []
    for start, end in itertools.pairwise([0, *rollbacks, len(records)]):
        earlier = records[:start]
        parts.append(join_entries([earlier[earlier["type"] == stored.ROWS], records[start:end]]))
    return parts


def _follows(records: Entries, group: RecordGroup) -> bool:
    steps, last = records["step"][records["type"] == stored.TABLE], group.last_step()
    return not len(steps) or last is None or bool(steps[0] > last)


def notes_belong_to(group: RecordGroup, record: stored.Notes, version: int) -> bool:
    """Guess whether notes are an attempt's, since its steps do not name their ``watch``."""
    if version != VERSION or any(notes.watch_id != record.watch_id for notes in group.notes):
        return False
    return max(note.step for note in record.notes) > (group.last_step() or 0)


class RowNumbering:
    """Gives an attempt's rows the ids that format 2 would have stored."""

    def __init__(self) -> None:
        self._ids: dict[tuple[str, str], int] = {}
        self._since: Ints = np.zeros(0, np.int64)

    def number(self, rows: Sequence[Row], step: int) -> tuple[Ints, Ints, Ints]:
        """The columns ``id``, ``after`` and ``since`` of a row list."""
        ids = np.array([self._ids.setdefault(row[:2], len(self._ids)) for row in rows], np.int64)
        self._since = grown(self._since, len(self._ids), step)
        return ids, np.concatenate([[stored.FIRST_ROW], ids])[:-1], self._since[ids]


class TableOrder:
    """Finds some rows in an attempt's tables, which are not in order of id."""

    def __init__(
        self, catalog: Catalog, lists: Mapping[Place, Ints | None], ids: Ints, row_count: int
    ) -> None:
        """``lists`` has each row list's ids, or None for a damaged one. ``ids`` are the rows to
        find, among the attempt's ``row_count``.
        """
        self._catalog = catalog
        self._lists = lists
        self._list_places = sorted(lists)
        self._ids = ids
        self._row_count = row_count
        self._cached: tuple[Ints, Ints] | None = None
        """The latest list and the rows' places in it. Thousands of tables follow one list."""

    def places_in(self, table: Place, count: int) -> Ints | None:
        """The rows' places in a table of ``count`` rows, with -1 for a row that it lacks.

        If the table's row list is lost, that is noted as damage, and the result is None.
        """
        listed = self._list_before(table)
        if listed is None or len(listed) != count:
            listed = self._only_list_of_length(count)
        if listed is None:
            file, offset = table
            name = self._catalog.name_of(file)
            self._catalog.damage.skip_record(name, offset, "its rows are not known")
            return None
        if self._cached is None or self._cached[0] is not listed:
            places = np.full(self._row_count + 1, -1)  # The last is for an id of -1.
            places[listed] = np.arange(len(listed))
            self._cached = listed, places[self._ids]
        return self._cached[1]

    def _list_before(self, table: Place) -> Ints | None:
        before = bisect.bisect(self._list_places, table) - 1
        is_in_same_file = before >= 0 and self._list_places[before][0] == table[0]
        return self._lists[self._list_places[before]] if is_in_same_file else None

    def _only_list_of_length(self, count: int) -> Ints | None:
        """Another copy of a lost list, if all lists of its length agree."""
        fitting = [ids for ids in self._lists.values() if ids is not None and len(ids) == count]
        is_certain = bool(fitting) and all(np.array_equal(ids, fitting[0]) for ids in fitting)
        return fitting[0] if is_certain else None
