"""Move a rank's steps from the place that it assumed in ``watch`` to the one that was found.

Hooks go on recording under their own names and stages, since training does not wait for the answer.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from shardscope.core import kinds, reduction
from shardscope.core.rows import RowSpec, Treatment
from shardscope.core.stages import ChunkNames
from shardscope.core.steps import FinalPlace, LocalRows, LocalStep
from shardscope.core.table import RowValues
from shardscope_hooks import clock


class Relocation:
    def __init__(self, place: FinalPlace) -> None:
        self._place = place
        self._move_rows(LocalRows(0, (), ()))

    def apply(self, step: LocalStep) -> LocalStep:
        if step.rows.version != self._rows.version:
            self._move_rows(step.rows)
        scalars = step.values.scalars.at(self._kept)
        for field in scalars.fields.fields:
            if field.first_time_of is not None:
                scalars[field] -= self._delays
        vector_rows = self._numbers[step.values.vector_rows]
        is_binned_right = vector_rows >= 0

        replicas = self._place.averaged_replicas
        if step.replicas not in (None, replicas):
            assert step.replicas is not None
            divisors = np.where(self._is_backward, replicas / step.replicas, 1.0)
            reduction.divide_tensors(scalars, divisors)
            is_binned_right &= ~self._is_backward[vector_rows]
        vectors = step.values.vectors.at(is_binned_right)
        return dataclasses.replace(
            step,
            rows=self._rows,
            values=RowValues(scalars, vectors, vector_rows[is_binned_right]),
            terms={int(self._numbers[row]): term for row, term in step.terms.items()},
        )

    def _move_rows(self, rows: LocalRows) -> None:
        specs, copies, kept, delays = [], [], [], []
        whole_copy = self._place.view.whole_copy()
        for number, (spec, own_copies) in enumerate(zip(rows.specs, rows.copies, strict=True)):
            chunk = self._place.chunks[spec.stage]
            moved, delay = relocated(spec, chunk)
            if moved.kind in kinds.INPUTS and moved.name in chunk.on_earlier_stages:
                continue
            kept.append(number)
            specs.append(moved)
            copies.append(whole_copy if own_copies.is_whole else own_copies)
            delays.append(delay)
        self._rows = LocalRows(rows.version, specs, copies)
        self._kept = np.array(kept, np.int64)
        self._numbers = np.full(len(rows.specs), -1)
        self._numbers[self._kept] = np.arange(len(kept))
        self._delays = np.array(delays, np.float64)
        self._is_backward = np.array([spec.kind in kinds.BACKWARD for spec in specs], bool)


def relocated(spec: RowSpec, chunk: ChunkNames) -> tuple[RowSpec, int]:
    """A row in the place that was found, and how much later in a microbatch its tensors are."""
    is_users = spec.treatment is Treatment.ADDITIVE
    name = spec.name if is_users else chunk.global_name(spec.name)
    direction = (spec.kind in kinds.FORWARD) - (spec.kind in kinds.BACKWARD)
    delay = direction * clock.delay_of(chunk.stage - spec.stage)
    return spec._replace(name=name, stage=chunk.stage), delay
