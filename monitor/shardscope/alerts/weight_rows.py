"""The rows that belong to each weight: its values, its gradient, and its module's output."""

from __future__ import annotations

from typing import Final

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import parent_of
from shardscope.core.rows import RowKey
from shardscope.core.steps import RunRows
from shardscope.core.table import Floats, Ints, Mask, Table, grown
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

ROUNDING: Final = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11}
"""The largest relative error of one rounding."""
COARSEST_ROUNDING: Final = 2.0**-8
_NEGLIGIBLE = 1e-3


class WeightRows:
    """Each array has one item for each weight, in order of arrival. A missing row is -1."""

    def __init__(self) -> None:
        self.values: Ints = np.zeros(0, np.int64)
        self.gradients: Ints = np.zeros(0, np.int64)
        self.rounding: Floats = np.zeros(0)
        self._modules: Ints = np.zeros(0, np.int64)
        self._module_numbers: dict[tuple[str, int], int] = {}
        self._module_rows: Ints = np.zeros((0, 2), np.int64)
        """The rows of the output and of the output's gradient, for each module with weights."""
        self._row_count = 0

    def __len__(self) -> int:
        return len(self.values)

    @property
    def outputs(self) -> Ints:
        """The row of the output of each weight's module."""
        return self._module_rows[:, 0].take(self._modules)

    @property
    def output_gradients(self) -> Ints:
        return self._module_rows[:, 1].take(self._modules)

    def update(self, rows: RunRows) -> None:
        """Take in the rows that are new."""
        first, self._row_count = self._row_count, len(rows.index)
        if first == self._row_count:
            return
        self._add_weights(rows, first + np.flatnonzero(rows.traits["is_weight"][first:]))
        for number, spec in enumerate(rows.index.specs[first:], first):
            if spec.kind == kinds.WEIGHT_GRAD:
                weight = rows.index.find(spec.key._replace(kind=kinds.WEIGHT))
                if weight is not None:
                    self.gradients[np.searchsorted(self.values, weight)] = number
            elif spec.kind in kinds.OUTPUTS and not spec.call:
                module = self._module_numbers.get((spec.name, spec.stage))
                if module is not None:
                    self._module_rows[module, kinds.OUTPUTS.index(spec.kind)] = number

    def values_at(self, step: MergedStep) -> Table:
        return step.parts.at(self.values)

    def gradients_at(self, step: MergedStep) -> Table:
        return rows_or_blank(step.parts, self.gradients)

    def are_known(self, step: MergedStep) -> Mask:
        """The logged weights that have finite values at this step."""
        weights = self.values_at(step)
        is_logged = (step.plan.logged.row_of[self.values] >= 0) & ~step.is_left_out[self.values]
        return is_logged & weights.has_elements() & ~(weights.is_missed() | weights.is_nonfinite())

    def have_noise_for_gradient(self, gradients: Table) -> Mask:
        """The weights whose gradient is zero on paper, as for a key's bias or one before a norm.

        Such a gradient is far smaller than that of another weight of the same module.
        """
        mean_squares = gradients[f.SQUARES] / np.maximum(gradients[f.COUNT], 1)
        largest = np.zeros(len(self._module_rows))
        np.maximum.at(largest, self._modules, mean_squares)
        return np.asarray(mean_squares < _NEGLIGIBLE**2 * largest[self._modules])

    def first_of(self, chosen: Mask, step: MergedStep) -> int:
        """The place of the first of some weights, in the model's order."""
        places = np.flatnonzero(chosen)
        return int(places[step.plan.rows.position[self.values[places]].argmin()])

    def _add_weights(self, rows: RunRows, numbers: Ints) -> None:
        gradients, rounding, modules, module_rows = [], [], [], []
        for number in numbers.tolist():
            spec = rows.index[number]
            gradients.append(_or_missing(rows.index.gradient_of(number)))
            rounding.append(ROUNDING.get(spec.dtype, COARSEST_ROUNDING))
            key = (parent_of(spec.name), spec.stage)
            if key not in self._module_numbers:
                self._module_numbers[key] = len(self._module_numbers)
                found = [rows.index.find(RowKey(kind, *key)) for kind in kinds.OUTPUTS]
                module_rows.append(list(map(_or_missing, found)))
            modules.append(self._module_numbers[key])
        self.values = np.concatenate([self.values, numbers])
        self.gradients = np.concatenate([self.gradients, np.array(gradients, np.int64)])
        self.rounding = np.concatenate([self.rounding, rounding])
        self._modules = np.concatenate([self._modules, np.array(modules, np.int64)])
        known = len(self._module_rows)
        self._module_rows = grown(self._module_rows, len(self._module_numbers), -1)
        self._module_rows[known:] = np.array(module_rows, np.int64).reshape(-1, 2)


def rows_or_blank(table: Table, numbers: Ints) -> Table:
    """Some rows of a table with any leading axes. -1 gives one with no elements."""
    chosen = Table(table.fields, table.values.take(numbers, axis=-2))
    chosen.values[..., numbers < 0, :] = Table.blank(table.fields).values
    return chosen


def _or_missing(number: int | None) -> int:
    return -1 if number is None else number
