"""Every statistic, each defined once, on the columns of merged rows.

They follow torch: one NaN makes every value NaN, and infinities show.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Final, Protocol

import numpy as np

from shardscope.core import kinds
from shardscope.core.table import REFERENCE, Floats, Mask, shifted_powers
from shardscope_hooks import columns as c

DEFAULT: Final = ("max", "min", "mean", "norm")

# Below this share of the raw fourth power sum, the central one has lost all but six digits.
_CANCELLATION = 1e-10


class Columns(Protocol):
    """Arrays of one shape, by column number: a transposed table, or stored runs read on demand."""

    def __getitem__(self, column: int, /) -> Any: ...


@dataclass(frozen=True)
class Statistic:
    formula: Callable[[Columns], Floats]
    defined: Callable[[Columns], Mask] | None = None
    """Where it has a value, if that is not everywhere that has elements."""
    moments: bool = False
    """Whether it needs the second pass that gives central moments."""
    kind: str | None = None
    """The one kind that it is for, and is always logged with."""

    def __call__(self, columns: Columns) -> tuple[Floats, Mask]:
        """The values, and which of them exist."""
        with np.errstate(all="ignore"):
            present = columns[c.COUNT] > 0
            if self.defined is not None:
                present = present & self.defined(columns)
            return self.formula(columns), present


def _unless(s: Columns, column: int, value: float, otherwise: Floats) -> Floats:
    """``value`` for rows that hold any of what the column counts."""
    counts = s[column]
    return np.where(counts > 0, value, otherwise) if counts.any() else otherwise


def _max(s: Columns) -> Floats:
    return _unless(s, c.NANS, np.nan, _unless(s, c.POSINFS, np.inf, s[c.MAX]))


def _min(s: Columns) -> Floats:
    return _unless(s, c.NANS, np.nan, _unless(s, c.NEGINFS, -np.inf, 0.0 - s[c.NEGMIN]))


def _mean(s: Columns) -> Floats:
    mean = _unless(s, c.POSINFS, np.inf, s[c.SUM] / s[c.COUNT])
    if s[c.NEGINFS].any():
        mean = mean - np.where(s[c.NEGINFS] > 0, np.inf, 0.0)
    return _unless(s, c.NANS, np.nan, mean)


def _norm(s: Columns) -> Floats:
    norm = _unless(s, c.POSINFS, np.inf, _unless(s, c.NEGINFS, np.inf, np.sqrt(s[c.SQUARES])))
    return _unless(s, c.NANS, np.nan, norm)


def _central(s: Columns) -> tuple[Floats, Floats]:
    """The second and fourth moments about the mean."""
    count, powers = s[c.COUNT], [s[column] for column in range(-4, 0)]
    _, second, _, fourth = shifted_powers(count, powers, -powers[0] / count)
    second = np.where(s[c.MAX] > -s[c.NEGMIN], np.maximum(second, 0), 0)
    finite = s[c.NANS] + s[c.POSINFS] + s[c.NEGINFS] == 0
    return np.where(finite, second / count, np.nan), fourth / count


def _kurtosis(s: Columns) -> Floats:
    second, fourth = _central(s)
    return fourth / second / second


def _has_kurtosis(s: Columns) -> Mask:
    second, fourth = _central(s)
    sound = (second > 0) & (fourth * s[c.COUNT] > _CANCELLATION * s[-1])
    return np.asarray(np.isnan(second) | sound)


STATISTICS: Final = {
    "max": Statistic(_max),
    "min": Statistic(_min),
    "mean": Statistic(_mean),
    "norm": Statistic(_norm),
    "rms": Statistic(lambda s: _norm(s) / np.sqrt(s[c.COUNT])),
    "absmax": Statistic(lambda s: np.maximum(_max(s), -_min(s))),
    "std": Statistic(lambda s: np.sqrt(_central(s)[0]), moments=True),
    "kurtosis": Statistic(_kurtosis, _has_kurtosis, moments=True),
    "zero_fraction": Statistic(lambda s: s[c.ZEROS] / s[c.COUNT]),
    "nan_count": Statistic(lambda s: s[c.NANS]),
    "inf_count": Statistic(lambda s: s[c.POSINFS] + s[c.NEGINFS]),
    "count": Statistic(lambda s: s[c.COUNT]),
    "ratio": Statistic(
        lambda s: _norm(s) / np.sqrt(s[REFERENCE]), lambda s: s[REFERENCE] > 0, kind=kinds.UPDATE
    ),
}


def require_known(option: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in STATISTICS:
            raise ValueError(f"{option} has no {name!r}; choose from {', '.join(STATISTICS)}")


def bin_edges() -> Floats:
    """The upper edge of each bin of a histogram."""
    powers = 2.0 ** np.arange(c.LOWEST_EXPONENT, c.HIGHEST_EXPONENT + 1)
    # No negative value is as high as zero, so the highest negative bin ends just below it.
    return np.concatenate([-powers[-2::-1], [-np.finfo(np.float32).tiny, 0.0], powers])


def range_fractions(bins: Floats, row: Floats) -> dict[str, float]:
    """The shares of a row's elements that each narrow format would turn to zero, or not hold."""
    fractions = {}
    infinities = row[c.POSINFS] + row[c.NEGINFS]
    for index, (name, (smallest, _)) in enumerate(c.FORMATS.items()):
        reach = int(np.log2(smallest)) - c.LOWEST_EXPONENT + 1
        tiny = bins[c.ZERO_BIN - reach : c.ZERO_BIN + reach + 1].sum() - bins[c.ZERO_BIN]
        huge = bins[c.BIN_COUNT + index] + infinities
        fractions[f"underflow_{name}"] = float(tiny / row[c.COUNT])
        fractions[f"overflow_{name}"] = float(huge / row[c.COUNT])
    return fractions
