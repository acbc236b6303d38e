"""Move a rank's steps from the place that it assumed in ``watch`` to the one that was found.

Hooks go on recording under their own names and stages, since training does not wait for the layout.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from shardscope.core import kinds
from shardscope.core.layout import ChunkNames
from shardscope.core.rows import RowSpec, Treatment, changed_places
from shardscope.core.steps import FinalPlace, LocalRows, LocalStep
from shardscope.core.table import Floats, Ints, RowValues, grown
from shardscope_hooks import clock

T = TypeVar("T")


class Relocation:
    """Renames and renumbers the rows of each step of one rank."""

    def __init__(self, place: FinalPlace) -> None:
        self._place = place
        self._given = self._rows = LocalRows(0, (), ())
        """The latest rows, before and after they are moved."""
        self._numbers: Ints = np.zeros(0, np.int64)
        """The new number of each given row, or -1 if it is dropped."""
        self._kept = self._numbers
        self._delays: Floats = np.zeros(0)

    def apply(self, step: LocalStep) -> LocalStep:
        if step.rows.version != self._rows.version:
            self._move_rows(step.rows)
        scalars = step.values.scalars.at(self._kept)
        for field in scalars.fields.fields:
            if field.first_time_of is not None:
                scalars[field] -= self._delays
        vector_rows = self._numbers[step.values.vector_rows]
        vectors = step.values.vectors.at(vector_rows >= 0)
        return dataclasses.replace(
            step,
            rows=self._rows,
            values=RowValues(scalars, vectors, vector_rows[vector_rows >= 0]),
            terms=self._by_new_number(step.terms),
            members=self._by_new_number(step.members),
            unreduced_sums=self._by_new_number(step.unreduced_sums),
        )

    def given_number(self, row: int) -> int:
        """The number that a row had before it was moved."""
        return int(self._kept[row])

    def _by_new_number(self, by_row: Mapping[int, T]) -> dict[int, T]:
        return {int(self._numbers[row]): values for row, values in by_row.items()}

    def _move_rows(self, rows: LocalRows) -> None:
        """Relocate the rows that are new or have changed."""
        specs, copies = list(self._rows.specs), list(self._rows.copies)
        delays = []
        whole_copy = self._place.view.whole_copy()
        changed = {*changed_places(self._given.specs, rows.specs)}
        changed.update(changed_places(self._given.copies, rows.copies))
        self._numbers = grown(self._numbers, len(rows.specs), -1)
        for number in sorted(changed):
            chunk = self._place.chunks[rows.specs[number].stage]
            moved, delay = relocated(rows.specs[number], chunk)
            if moved.kind in kinds.INPUTS and moved.name in chunk.on_earlier_stages:
                continue
            row_copies = whole_copy if rows.copies[number].is_whole else rows.copies[number]
            if self._numbers[number] >= 0:
                specs[self._numbers[number]], copies[self._numbers[number]] = moved, row_copies
                continue
            self._numbers[number] = len(specs)
            specs.append(moved)
            copies.append(row_copies)
            delays.append(delay)
        self._given, self._rows = rows, LocalRows(rows.version, specs, copies)
        self._kept = np.flatnonzero(self._numbers >= 0)
        self._delays = np.concatenate([self._delays, delays])


def relocated(spec: RowSpec, chunk: ChunkNames) -> tuple[RowSpec, int]:
    """A row in the place that was found, and how much later in a microbatch its tensors are."""
    is_users = spec.treatment is Treatment.ADDITIVE
    name = spec.name if is_users else chunk.global_name(spec.name)
    direction = (spec.kind in kinds.FORWARD) - (spec.kind in kinds.BACKWARD)
    delay = direction * clock.delay_of(chunk.stage - spec.stage)
    return spec._replace(name=name, stage=chunk.stage), delay
