"""Every statistic, each defined once, on the fields of merged rows.

They follow torch: one NaN makes every value NaN, and infinities show.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, Protocol

import numpy as np

from shardscope.core import kinds
from shardscope.core.reduction import shifted_power_sums
from shardscope.core.table import Floats, Ints, Mask, Table
from shardscope_hooks import columns as c
from shardscope_hooks import fields as f

DEFAULT: Final = ("max", "min", "mean", "norm")

# Below this share of the raw fourth power sum, the central one has lost all but six digits.
_CANCELLATION = 1e-10


class Columns(Protocol):
    """Arrays of one shape, by field: a table, or a stored run that is read on demand."""

    def __getitem__(self, field: f.Field, /) -> Any: ...


class MergedColumns:
    """The columns of groups of rows, from ``[step, row]``. Moments cannot be merged this way.

    A group has no elements at a step where one of its rows is left out.
    """

    def __init__(self, columns: Columns, starts: Ints) -> None:
        """``starts`` has the first row of each group."""
        self._columns = columns
        self._starts = starts
        self._merged: dict[f.Field, Floats] = {}

    def __getitem__(self, field: f.Field) -> Floats:
        values: Floats = self._columns[field]
        if values.shape[1] == len(self._starts):
            return values
        if not any(values.strides):  # All zeros, and not stored.
            return values[:, : len(self._starts)]
        if field not in self._merged:
            operation: np.ufunc = np.add
            if field.reduction is f.Reduction.MAX:
                values = np.where(self._columns[f.COUNT] > 0, values, -np.inf)
                operation = np.maximum
            self._merged[field] = operation.reduceat(values, self._starts, axis=1)
            if field is f.COUNT:
                self._merged[field][self[f.MISSED] > 0] = 0
        return self._merged[field]


@dataclass(frozen=True)
class Statistic:
    formula: Callable[[Columns], Floats]
    defined: Callable[[Columns], Mask] | None = None
    """Where the statistic has a value, if that is not everywhere that has elements."""
    moments: bool = False
    """Whether the statistic needs the second pass that gives central moments."""
    kind: str | None = None
    """The one kind that the statistic is for, and is always logged with."""

    def __call__(self, columns: Columns) -> tuple[Floats, Mask]:
        """The values, and which of them exist."""
        with np.errstate(all="ignore"):
            present = columns[f.COUNT] > 0
            if self.defined is not None:
                present = present & self.defined(columns)
            return self.formula(columns), present


def _unless(s: Columns, counter: f.Field, value: float, otherwise: Floats) -> Floats:
    """Choose ``value`` for the rows whose ``counter`` is above zero."""
    counts = s[counter]
    return np.where(counts > 0, value, otherwise) if counts.any() else otherwise


def _max(s: Columns) -> Floats:
    return _unless(s, f.NANS, np.nan, _unless(s, f.POSINFS, np.inf, s[f.MAX]))


def _min(s: Columns) -> Floats:
    return _unless(s, f.NANS, np.nan, _unless(s, f.NEGINFS, -np.inf, 0.0 - s[f.NEGMIN]))


def _mean(s: Columns) -> Floats:
    mean = _unless(s, f.POSINFS, np.inf, s[f.SUM] / s[f.COUNT])
    if s[f.NEGINFS].any():
        mean = mean - np.where(s[f.NEGINFS] > 0, np.inf, 0.0)
    return _unless(s, f.NANS, np.nan, mean)


def _norm(s: Columns) -> Floats:
    norm = _unless(s, f.POSINFS, np.inf, _unless(s, f.NEGINFS, np.inf, np.sqrt(s[f.SQUARES])))
    return _unless(s, f.NANS, np.nan, norm)


def _central(s: Columns) -> tuple[Floats, Floats]:
    """The second and fourth moments about the mean."""
    count, powers = s[f.COUNT], [s[field] for field in f.POWER_SUMS]
    _, second, _, fourth = shifted_power_sums(count, powers, -powers[0] / count)
    second = np.where(s[f.MAX] > -s[f.NEGMIN], np.maximum(second, 0), 0)
    finite = s[f.NANS] + s[f.POSINFS] + s[f.NEGINFS] == 0
    return np.where(finite, second / count, np.nan), fourth / count


def _kurtosis(s: Columns) -> Floats:
    second, fourth = _central(s)
    return fourth / second / second


def _has_kurtosis(s: Columns) -> Mask:
    second, fourth = _central(s)
    sound = (second > 0) & (fourth * s[f.COUNT] > _CANCELLATION * s[f.POWER_SUMS[3]])
    return np.asarray(np.isnan(second) | sound)


def _are_counted(s: Columns) -> Mask:
    """Where the non-finite elements were counted. A kernel that only saw some reports infinity."""
    return np.asarray(s[f.NANS] + s[f.POSINFS] + s[f.NEGINFS] < np.inf)


STATISTICS: Final = {
    "max": Statistic(_max),
    "min": Statistic(_min),
    "mean": Statistic(_mean),
    "norm": Statistic(_norm),
    "rms": Statistic(lambda s: _norm(s) / np.sqrt(s[f.COUNT])),
    "absmax": Statistic(lambda s: np.maximum(_max(s), -_min(s))),
    "std": Statistic(lambda s: np.sqrt(_central(s)[0]), moments=True),
    "kurtosis": Statistic(_kurtosis, _has_kurtosis, moments=True),
    "zero_fraction": Statistic(lambda s: s[f.ZEROS] / s[f.COUNT]),
    "nan_count": Statistic(lambda s: s[f.NANS], _are_counted),
    "inf_count": Statistic(lambda s: s[f.POSINFS] + s[f.NEGINFS], _are_counted),
    "count": Statistic(lambda s: s[f.COUNT]),
    "ratio": Statistic(
        lambda s: _norm(s) / np.sqrt(s[f.REFERENCE]),
        lambda s: s[f.REFERENCE] > 0,
        kind=kinds.UPDATE,
    ),
}


def total_norm(rows: Columns) -> tuple[Floats, Mask]:
    """Each step's norm over ``[step, row]``, and whether it has one, which takes every part."""
    norms, present = STATISTICS["norm"](rows)
    with np.errstate(over="ignore"):
        total = np.sqrt(np.where(present, norms**2, 0).sum(axis=1))
    return total, present.any(axis=1) & ~rows[f.MISSED].any(axis=1)


def total_gradient_norm(gradients: Columns, unclipped: Floats) -> tuple[Floats, Mask]:
    """The total, from before clipping at the steps where ``unclipped`` is not NaN."""
    clipped, is_whole = total_norm(gradients)
    return np.where(np.isnan(unclipped), clipped, unclipped), is_whole


def require_known(option: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in STATISTICS:
            raise ValueError(f"{option} has no {name!r}; choose from {', '.join(STATISTICS)}")


def bin_edges() -> Floats:
    """The upper edge of each bin of a histogram."""
    powers = 2.0 ** np.arange(c.LOWEST_EXPONENT, c.HIGHEST_EXPONENT + 1)
    # No negative value is as high as zero, so the highest negative bin ends just below it.
    return np.concatenate([-powers[-2::-1], [-np.finfo(np.float32).tiny, 0.0], powers])


def range_fractions(bins: Floats, row: Table) -> dict[str, float]:
    """The shares of a row's elements that each narrow format would turn to zero, or not hold.

    An FP8 recipe first scales the largest magnitude into the format's range, here by a power of
    two. Nothing then overflows, so that share is of a cast without a scale, and says so.
    """
    fractions = {}
    infinities = row[f.POSINFS] + row[f.NEGINFS]
    absmax = float(max(row[f.MAX], row[f.NEGMIN]))
    for index, (name, (smallest, largest)) in enumerate(c.FORMATS.items()):
        is_scaled = name.startswith("fp8")
        exponent = int(math.log2(smallest))
        if is_scaled and 0 < absmax < math.inf:
            exponent += _doublings_to_reach(absmax, largest)
        tiny = _count_below(bins, exponent)
        if tiny is not None:
            fractions[f"underflow_{name}"] = float(tiny / row[f.COUNT])
        huge = bins[c.BIN_COUNT + index] + infinities
        overflow = f"overflow_unscaled_{name}" if is_scaled else f"overflow_{name}"
        fractions[overflow] = float(huge / row[f.COUNT])
    return fractions


def _doublings_to_reach(value: float, limit: float) -> int:
    """The least n, which may be negative, for which value <= limit * 2**n."""
    (value_digits, value_exponent), (limit_digits, limit_exponent) = map(math.frexp, (value, limit))
    return value_exponent - limit_exponent + (value_digits > limit_digits)


def _count_below(bins: Floats, exponent: int) -> float | None:
    """Count the elements with 0 < |x| < 2**exponent. None if an open-ended bin may hold some."""
    by_size = bins[c.ZERO_BIN + 1 : c.BIN_COUNT] + bins[: c.ZERO_BIN][::-1]
    reach = exponent - c.LOWEST_EXPONENT + 1
    if (reach < 1 and by_size[0]) or (reach >= len(by_size) and by_size[-1]):
        return None
    return float(by_size[: max(reach, 0)].sum())
