"""Arrays of rows, whose values are read and written by field."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from shardscope_hooks import fields as f
from shardscope_hooks.fields import Field, FieldSet

Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]
MemberValues = Mapping[int, Floats]
"""The value of each head or expert, by the number of its row. See ``core/members.py``."""
MEMBER_FIELDS = FieldSet([f.COUNT, f.SUM, f.MAX])


@dataclass(frozen=True, slots=True)
class Table:
    """The fields of some rows. Leading axes, if any, stand for ranks or other parts to merge."""

    fields: FieldSet
    values: Floats
    """The array, as ``[..., row, column]``."""

    @classmethod
    def blank(cls, fields: FieldSet, *shape: int) -> Table:
        """Rows with no elements, which change nothing that they are merged with."""
        values = np.zeros((*shape, fields.width))
        values[..., fields.maxima] = -np.inf
        return cls(fields, values)

    @classmethod
    def from_slots(cls, fields: FieldSet, slots: Floats, times: Floats) -> Table:
        """A row for each tensor that a kernel has measured, each seen at the given time."""
        table = cls.blank(fields, len(slots))
        for field, column in fields.slot.items():
            table[field] = slots[:, column]
        for field in fields.fields:
            if field.first_time_of is not None:
                table[field] = np.where(table[field.first_time_of] > 0, -times, -np.inf)
        return table

    def __getitem__(self, field: Field) -> Floats:
        """A view of one field of all rows."""
        return self.values[..., self.fields.column[field]]

    def __setitem__(self, field: Field, values: npt.ArrayLike) -> None:
        self.values[..., self.fields.column[field]] = values

    def __len__(self) -> int:
        return len(self.values)

    def at(self, *index: Any) -> Table:
        """Index the leading axes as numpy does."""
        return Table(self.fields, self.values[index])

    def copy(self) -> Table:
        return Table(self.fields, self.values.copy())

    @classmethod
    def of_single_numbers(cls, fields: f.FieldSet, numbers: Floats, present: Mask) -> Table:
        """A table whose rows each have one element, or none where it is not ``present``."""
        table = cls.blank(fields, *numbers.shape)
        table[f.COUNT], table[f.ZEROS] = present, present & (numbers == 0)
        table[f.NANS] = present & np.isnan(numbers)
        table[f.POSINFS] = present & np.isposinf(numbers)
        table[f.NEGINFS] = present & np.isneginf(numbers)
        is_finite = present & np.isfinite(numbers)
        finite = numbers[is_finite]
        for field in (f.SUM, f.MAX, *([f.PIVOT] if fields.has_moments else [])):
            table[field][is_finite] = finite
        with np.errstate(over="ignore"):
            table[f.SQUARES][is_finite], table[f.NEGMIN][is_finite] = finite**2, -finite
        return table

    def put_values(self, row: int, values: Floats) -> None:
        """Set a row to the fields of a few values on the host. A missed row stays missed."""
        new = Table.blank(self.fields)
        finite = values[np.isfinite(values)]
        new[f.MISSED] = self[f.MISSED][row]
        new[f.COUNT], new[f.ZEROS] = values.size, np.count_nonzero(values == 0)
        new[f.NANS] = np.isnan(values).sum()
        new[f.POSINFS], new[f.NEGINFS] = np.isposinf(values).sum(), np.isneginf(values).sum()
        if len(finite):
            new[f.SUM], new[f.SQUARES] = finite.sum(), finite @ finite
            new[f.MAX], new[f.NEGMIN] = finite.max(), -finite.min()
        if len(finite) and self.fields.has_moments:
            new[f.PIVOT] = finite.mean()
            for field in f.POWER_SUMS:
                new[field] = ((finite - new[f.PIVOT]) ** field.power).sum()
        self.values[row] = new.values

    def has_elements(self) -> Mask:
        return self[f.COUNT] > 0

    def is_missed(self) -> Mask:
        return self[f.MISSED] > 0

    def nonfinite_count(self) -> Floats:
        return self[f.NANS] + self[f.POSINFS] + self[f.NEGINFS]

    def is_nonfinite(self) -> Mask:
        return self.nonfinite_count() > 0

    def largest_magnitude(self) -> Floats:
        """The largest absolute value among the finite elements, or -inf if there are none."""
        return np.maximum(self[f.MAX], self[f.NEGMIN])

    def unclipped_squares(self) -> Floats:
        """The sum of squares, and for a gradient that has been clipped, that from before."""
        return np.where(self[f.UNCLIPPED] != 0, self[f.UNCLIPPED], self[f.SQUARES])

    def is_varied(self) -> Mask:
        """Whether the finite elements differ. Equal constants are no evidence of anything."""
        return self[f.MAX] > -self[f.NEGMIN]

    def is_close(self, other: Table, tolerance: float | Floats) -> Mask:
        """Whether rows have the same count, and statistics that agree relative to their scale."""
        with np.errstate(all="ignore"):
            size = other.largest_magnitude()
            scales = {
                f.SUM: np.sqrt(other[f.SQUARES] * other[f.COUNT]),
                f.SQUARES: 2 * other[f.SQUARES],
                f.MAX: size,
                f.NEGMIN: size,
            }
            close: Mask = self[f.COUNT] == other[f.COUNT]
            for field, scale in scales.items():
                is_near = abs(self[field] - other[field]) <= tolerance * scale
                close = close & (is_near | (self[field] == other[field]))
        return close


@dataclass(frozen=True, slots=True)
class RowValues:
    """All fields of a list of rows: scalars for every row, and vectors for a few."""

    scalars: Table
    vectors: Table
    vector_rows: Ints
    """The number in ``scalars`` of each row of ``vectors``."""
    by_member: MemberValues = dataclasses.field(default_factory=dict)
    """Only the logged rows have these values."""

    @classmethod
    def without_vectors(cls, scalars: Table) -> RowValues:
        vectors = Table.blank(f.vector_fields(), *scalars.values.shape[:-2], 0)
        return cls(scalars, vectors, np.zeros(0, np.int64))

    @property
    def nbytes(self) -> int:
        return self.scalars.values.nbytes + self.vectors.values.nbytes

    def at(self, index: Any) -> RowValues:
        """Index the first of the leading axes."""
        return RowValues(self.scalars.at(index), self.vectors.at(index), self.vector_rows)


def grown(array: npt.NDArray[Any], length: int, fill: Any) -> npt.NDArray[Any]:
    """Per-row state, with room for the rows that have appeared since it was made."""
    if len(array) >= length:
        return array
    added = np.full((length - len(array), *array.shape[1:]), fill, array.dtype)
    return np.concatenate([array, added])
