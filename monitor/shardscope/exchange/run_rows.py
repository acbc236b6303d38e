"""The logging rank's list of all ranks' rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.rows import RowIndex, RowSpec
from shardscope.core.steps import RunRows
from shardscope.core.table import Ints, RowValues, Table


class RunRowsBuilder:
    """Lines up the tables of the data-parallel groups, which all have different rows."""

    def __init__(self, grid: RankGrid) -> None:
        self._tp = grid.tp
        no_rows = np.zeros(0, np.int64)
        self.rows = RunRows(RowIndex(), no_rows, no_rows, {})
        self.numbers: list[Ints] = [no_rows] * grid.model_size
        """For each group, the run's number of each of its rows."""
        self._has_vectors = np.zeros(0, bool)

    def add(self, news: Sequence[Sequence[RowSpec]]) -> None:
        """Take in, for each group, the specs that its ranks have just agreed on."""
        index = self.rows.index.copy()  # Earlier steps may still be using the old one.
        pipeline_rank = dict(self.rows.pipeline_rank)
        for model_index, specs in enumerate(news):
            numbers = dict.fromkeys(self.numbers[model_index].tolist())
            for spec in specs:
                numbers[index.add(spec)] = None
                pipeline_rank[spec.stage] = model_index // self._tp
            self.numbers[model_index] = np.array(list(numbers), np.int64)
        order = _execution_order(index, self.rows.order.tolist())
        self.rows = RunRows(index, order, np.argsort(order), pipeline_rank)
        self._has_vectors = np.array([spec.has_histogram for spec in index], bool)

    def align(self, groups: RowValues) -> RowValues:
        """From ``[model index, group's row]`` to ``[tensor-parallel rank, run's row]``."""
        vector_rows = np.flatnonzero(self._has_vectors)
        scalars = Table.blank(groups.scalars.fields, self._tp, len(self.rows.index))
        vectors = Table.blank(groups.vectors.fields, self._tp, len(vector_rows))
        for model_index, numbers in enumerate(self.numbers):
            tp_index = model_index % self._tp
            scalars.values[tp_index, numbers] = groups.scalars.values[model_index, : len(numbers)]
            places = np.searchsorted(vector_rows, numbers[self._has_vectors[numbers]])
            vectors.values[tp_index, places] = groups.vectors.values[model_index, : len(places)]
        return RowValues(scalars, vectors, vector_rows)


def _execution_order(index: RowIndex, old_order: list[int]) -> Ints:
    """A new row goes before the old one whose place in the forward pass it has taken. Gradients
    mirror that.
    """

    def time_in_step(number: int) -> tuple[int, int, int]:
        spec = index[number]
        direction = -1 if spec.kind in kinds.GRADIENTS else 1
        return kinds.phase(spec.kind), direction * spec.stage, direction * spec.order

    new = range(len(old_order), len(index))
    early = [number for number in new if index[number].kind not in kinds.GRADIENTS]
    late = [number for number in reversed(new) if index[number].kind in kinds.GRADIENTS]
    return np.array(sorted([*early, *old_order, *late], key=time_in_step), np.int64)
