"""The arithmetic of rows. The same formulas merge microbatches, shards and replicas.

A row is a kernel's slot (see :mod:`shardscope_hooks.columns`) with more columns before the
optional moments. In every array here, the last axis is the columns.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Final

import numpy as np
import numpy.typing as npt

from shardscope_hooks import columns as c

Floats = npt.NDArray[np.float64]
Ints = npt.NDArray[np.int64]
Mask = npt.NDArray[np.bool_]

FIRST_BAD: Final = 10
"""Minus the time of the first tensor with a NaN or +inf, on any rank."""
FIRST_NEGINF: Final = 11
"""The same for -inf, which an attention mask holds on purpose."""
PREFERENCE: Final = 12
"""Among identical copies, the one where this is highest is counted."""
MISSED: Final = 13
"""Above zero if some rank could not measure its part, so that the row has no value."""
IMBALANCE: Final = 14
"""Fingerprints, weighted so that they sum to zero over copies that are identical."""
REFERENCE: Final = 15
"""For an update, the sum of squares of the weight that it was applied to."""
WIDTH: Final = 16

EXTREMES: Final = slice(c.MAX, PREFERENCE + 1)
"""Merged by MAX, like the pivot. All other columns are merged by SUM."""
NONFINITE: Final = slice(c.NANS, c.NEGINFS + 1)


@dataclass(frozen=True)
class Table:
    """Rows, and the histograms of those few that have one."""

    rows: Floats
    bins: Floats
    binned: Ints
    """For each histogram, the index of its row."""


def width(moments: bool) -> int:
    return WIDTH + c.MOMENT_WIDTH * moments


def has_moments(rows: Floats) -> bool:
    return bool(rows.shape[-1] > WIDTH)


def blank(count: int, columns: int) -> Floats:
    """Rows with no elements, which change nothing that they are merged with."""
    rows = np.zeros((count, columns))
    rows[:, EXTREMES] = -np.inf
    if has_moments(rows):
        rows[:, c.PIVOT] = -np.inf
    return rows


def all_missed(count: int, columns: int) -> Table:
    rows = blank(count, columns)
    rows[:, MISSED] = 1
    return Table(rows, np.zeros((0, c.HISTOGRAM_WIDTH)), np.zeros(0, np.int64))


def from_slots(slots: Floats, times: Floats) -> Floats:
    """Rows for single tensors, each seen at the given time."""
    rows = blank(len(slots), width(slots.shape[1] > c.SLOT_WIDTH))
    rows[:, : c.SLOT_WIDTH] = slots[:, : c.SLOT_WIDTH]
    rows[:, WIDTH:] = slots[:, c.SLOT_WIDTH :]
    rows[:, FIRST_BAD] = np.where(slots[:, c.NANS] + slots[:, c.POSINFS] > 0, -times, -np.inf)
    rows[:, FIRST_NEGINF] = np.where(slots[:, c.NEGINFS] > 0, -times, -np.inf)
    return rows


def merge(stack: Floats) -> Floats:
    """Merge along the first axis."""
    if len(stack) == 1:
        return stack[0].copy()  # type: ignore[no-any-return]
    extremes = extremes_of(stack).max(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        return with_extremes(summands(stack, extremes).sum(axis=0), extremes)


def merge_groups(rows: Floats, groups: Ints, count: int) -> Floats:
    """``count`` rows, of which number ``g`` merges all ``rows[i]`` with ``groups[i] == g``."""
    merged = blank(count, rows.shape[-1])
    if np.bincount(groups, minlength=1).max() <= 1:
        merged[groups] = rows
        return merged
    order = np.argsort(groups, kind="stable")
    rows = rows[order]
    present, starts, which = np.unique(groups[order], return_index=True, return_inverse=True)
    extremes = np.maximum.reduceat(extremes_of(rows), starts)
    with np.errstate(over="ignore", invalid="ignore"):
        sums = np.add.reduceat(summands(rows, extremes[which]), starts)
    merged[present] = with_extremes(sums, extremes)
    return merged


# A merge has three steps, which an all-reduce takes separately: MAX, SUM, and joining the two.
def extremes_of(rows: Floats) -> Floats:
    if has_moments(rows):
        return np.concatenate([rows[..., EXTREMES], rows[..., c.PIVOT, None]], axis=-1)
    return rows[..., EXTREMES].copy()


def summands(rows: Floats, extremes: Floats) -> Floats:
    """Rows that can be added up, given the merged extremes: moments share their pivot."""
    rows = rows.copy()
    rows[..., EXTREMES] = 0
    if has_moments(rows):
        count = rows[..., c.COUNT] - rows[..., NONFINITE].sum(axis=-1)
        with np.errstate(over="ignore", invalid="ignore"):
            shift = np.where(count > 0, rows[..., c.PIVOT] - extremes[..., -1], 0.0)
            powers = shifted_powers(count, np.moveaxis(rows[..., c.POWERS], -1, 0), shift)
        rows[..., c.POWERS] = np.stack(powers, axis=-1)
        rows[..., c.PIVOT] = 0
    return rows


def with_extremes(sums: Floats, extremes: Floats) -> Floats:
    sums[..., EXTREMES] = extremes[..., : EXTREMES.stop - EXTREMES.start]
    if has_moments(sums):
        sums[..., c.PIVOT] = extremes[..., -1]
    return sums


def shifted_powers(count: Any, powers: Any, d: Any) -> tuple[Floats, Floats, Floats, Floats]:
    """From the sums of x, x², x³ and x⁴, those of the same powers of x + d."""
    s1, s2, s3, s4 = powers
    return (
        s1 + d * count,
        s2 + d * (2 * s1 + d * count),
        s3 + d * (3 * s2 + d * (3 * s1 + d * count)),
        s4 + d * (4 * s3 + d * (6 * s2 + d * (4 * s1 + d * count))),
    )


def discount(rows: Floats, where: Mask) -> None:
    """Stop these rows from counting. They keep their extremes, and what they know of faults."""
    rows[where, : c.MAX] = 0
    rows[where, REFERENCE] = 0
    if has_moments(rows):
        rows[where, c.POWERS] = 0


def divide(rows: Floats, where: Mask, divisor: float) -> None:
    """Make these the rows of their tensors divided by a positive number."""
    exponents = np.zeros(rows.shape[-1])
    exponents[[c.SUM, c.MAX, c.NEGMIN, c.SQUARES]] = 1, 1, 1, 2
    if has_moments(rows):
        exponents[c.PIVOT :] = 1, 1, 2, 3, 4
    rows[where] /= divisor**exponents


def count_once(rows: Floats, where: Mask, copies: int) -> None:
    """Undo the merging of so many identical copies."""
    rows[where, : c.MAX] /= copies
    if has_moments(rows):
        rows[where, c.POWERS] /= copies


def is_nonfinite(rows: Floats) -> Mask:
    return rows[..., NONFINITE].any(axis=-1)  # type: ignore[return-value]


def is_varied(rows: Floats) -> Mask:
    """Whether the finite elements differ. Equal constants are no evidence of anything."""
    return rows[..., c.MAX] > -rows[..., c.NEGMIN]
