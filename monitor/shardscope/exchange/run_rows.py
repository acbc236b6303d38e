"""The logging rank's list of all ranks' rows."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core.grid import RankGrid
from shardscope.core.rows import RowIndex, RowSpec
from shardscope.core.steps import RunRows
from shardscope.core.table import Ints, RowValues, Table
from shardscope.core.traits import Traits, no_traits, updated_traits


class RunRowsBuilder:
    """Lines up the tables of the data-parallel groups, which all have different rows."""

    def __init__(self, grid: RankGrid) -> None:
        self._tp = grid.tp
        no_rows = np.zeros(0, np.int64)
        self.rows = RunRows(RowIndex(), no_rows, no_rows, {}, no_traits())
        self.numbers: list[Ints] = [no_rows] * grid.model_size
        """For each group, the run's number of each of its rows."""
        self._has_vectors = np.zeros(0, bool)

    def add(self, news: Sequence[Sequence[RowSpec]]) -> None:
        """Take in, for each group, the specs that its ranks have just agreed on."""
        index = self.rows.index.copy()  # Earlier steps may still be using the old one.
        pipeline_rank = dict(self.rows.pipeline_rank)
        changed: dict[int, None] = {}
        for model_index, specs in enumerate(news):
            own = dict.fromkeys(index.add(spec) for spec in specs)
            changed |= own
            pipeline_rank |= {spec.stage: model_index // self._tp for spec in specs}
            known, numbers = self.numbers[model_index], np.array(list(own), np.int64)
            self.numbers[model_index] = np.concatenate([known, numbers[~np.isin(numbers, known)]])
        traits = updated_traits(self.rows.traits, index.specs, list(changed))
        order = _execution_order(traits, self.rows.order)
        position = np.empty_like(order)
        position[order] = np.arange(len(order))
        self.rows = RunRows(index, order, position, pipeline_rank, traits)
        self._has_vectors = traits["has_histogram"].copy()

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


def _execution_order(traits: Traits, old_order: Ints) -> Ints:
    """A new row goes before the old one whose place in the forward pass it has taken. Gradients
    mirror that.
    """
    new = np.arange(len(old_order), len(traits))
    is_late = traits["runs_backward"][new]
    numbers = np.concatenate([new[~is_late], old_order, new[is_late][::-1]])
    direction = np.where(traits["runs_backward"], -1, 1)
    keys = [direction * traits["order"], direction * traits["stage"], traits["phase"]]
    return numbers[
        np.lexsort([key[numbers] for key in keys])
    ]  # By the last key first; it is stable.
