"""The arithmetic of rows. The same formulas merge microbatches, shards, replicas and stages.

A merge first finds the maxima, and then adds up the sums, whose moments have to be moved to the
common pivot for that. An all-reduce takes these two steps separately.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core.table import Floats, Ints, Mask, RowValues, Table
from shardscope_hooks import fields as f


def reduce_axis(stack: RowValues, is_spare: Mask) -> RowValues:
    """Merge along the first axis, whichever parallel axis it stands for.

    Where ``is_spare[rank, row]``, that rank holds a copy of what another rank is counted for.
    """
    vectors = merge(stack.vectors, is_spare[:, stack.vector_rows])
    return RowValues(merge(stack.scalars, is_spare), vectors, stack.vector_rows)


def merge(stack: Table, is_spare: Mask | None = None) -> Table:
    """Merge along the first axis. Spare parts give their extremes and bookkeeping, but no sums."""
    fields = stack.fields
    is_added: Mask | bool = True
    if is_spare is not None and is_spare.any():  # A mask takes an eighth of a blanked copy.
        is_added = ~(is_spare[..., None] & _value_columns(fields, f.Reduction.SUM)[fields.sums])
    elif len(stack) == 1:
        return stack.at(0).copy()
    maxima = stack.values[..., fields.maxima].max(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = summands(stack, maxima).sum(axis=0, where=is_added)
    return joined(fields, sums, maxima)


def merge_groups(table: Table, groups: Ints, count: int) -> Table:
    """Merge into ``count`` rows, of which ``g`` covers every row ``i`` with ``groups[i] == g``."""
    merged = Table.blank(table.fields, count)
    if np.bincount(groups, minlength=1).max() <= 1:
        merged.values[groups] = table.values
        return merged
    order = np.argsort(groups, kind="stable")
    table = table.at(order)
    present, starts, group_of = np.unique(groups[order], return_index=True, return_inverse=True)
    maxima = np.maximum.reduceat(table.values[:, table.fields.maxima], starts)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.add.reduceat(summands(table, maxima[group_of]), starts)
    merged.values[present] = joined(table.fields, sums, maxima).values
    return merged


def summands(table: Table, maxima: Floats) -> Floats:
    """The columns that are merged by adding, given the merged maxima."""
    fields = table.fields
    sums = table.values[..., fields.sums]
    if not fields.has_moments:
        return sums
    count = table[f.COUNT] - table.nonfinite_count()
    power_sums = [table[field] for field in f.POWER_SUMS]
    with np.errstate(over="ignore", invalid="ignore"):
        shift = table[f.PIVOT] - maximum_of(f.PIVOT, fields, maxima)
        shifted = shifted_power_sums(count, power_sums, np.where(count > 0, shift, 0.0))
    sums = sums.copy()
    for field, values in zip(f.POWER_SUMS, shifted, strict=True):
        sums[..., fields.column[field]] = values
    return sums


def maximum_of(field: f.Field, fields: f.FieldSet, maxima: Floats) -> Floats:
    """One field out of the columns that are merged by MAX."""
    return maxima[..., fields.by_column.index(field) - fields.maxima.start]


def joined(fields: f.FieldSet, sums: Floats, maxima: Floats) -> Table:
    return Table(fields, np.concatenate([sums, maxima], axis=-1))


def shifted_power_sums(count: Floats, power_sums: Sequence[Floats], d: Floats) -> list[Floats]:
    """The sums of the first four powers of x + d, from those of x."""
    s1, s2, s3, s4 = power_sums
    return [
        s1 + d * count,
        s2 + d * (2 * s1 + d * count),
        s3 + d * (3 * s2 + d * (3 * s1 + d * count)),
        s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * count))),
    ]


def without_sums(table: Table, where: Mask) -> Table:
    """The table in which these rows add nothing. They keep their extremes and bookkeeping."""
    return _blanked(table, where, _value_columns(table.fields, f.Reduction.SUM))


def without_values(table: Table, where: Mask) -> Table:
    """The table in which these rows have no elements. They keep only their bookkeeping."""
    return _blanked(table, where, _value_columns(table.fields, *f.Reduction))


def only_rows(values: RowValues, is_kept: Mask) -> RowValues:
    """A copy in which all other rows are as if they had never been measured."""
    scalars, vectors = values.scalars.copy(), values.vectors.copy()
    scalars.values[~is_kept] = Table.blank(scalars.fields).values
    vectors.values[~is_kept[values.vector_rows]] = Table.blank(vectors.fields).values
    return RowValues(scalars, vectors, values.vector_rows)


def divide_tensors(table: Table, divisors: Floats) -> None:
    """Rescale each row, as if its tensor had been divided by that row's positive divisor."""
    for field in table.fields.fields:
        if field.power:
            table[field] = table[field] / divisors**field.power


def count_once(table: Table, where: Mask, copies: int) -> None:
    """Undo the merging of so many identical copies."""
    columns = _value_columns(table.fields, f.Reduction.SUM)
    table.values[where[:, None] & columns] /= copies


def _value_columns(fields: f.FieldSet, *reductions: f.Reduction) -> Mask:
    return np.array(
        [field.reduction in reductions and not field.is_bookkeeping for field in fields.by_column]
    )


def _blanked(table: Table, rows: Mask, columns: Mask) -> Table:
    if not rows.any():
        return table
    blank = Table.blank(table.fields).values
    return Table(table.fields, np.where(rows[..., None] & columns, blank, table.values))
