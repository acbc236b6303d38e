"""Sort the tensor-parallel ranks into classes that hold the same values of a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core.table import Floats, Mask, Table
from shardscope_hooks import fields as f

Classes = tuple[int, ...]
"""The *class* of each tensor-parallel rank: the first rank that holds the same values.

On four ranks, a replica is ``(0, 0, 0, 0)``, a sharded tensor ``(0, 1, 2, 3)``, and key heads that
two ranks share ``(0, 0, 2, 2)``.
"""

_SUMMING_ERROR = 1e-6  # Replicas may have been summed by different kernels.
_SQUARES_SUMMING_ERROR = 2e-5  # The same for squares about the mean, relative to all the squares.
# Replicas may have been computed by kernels that do not repeat, and differ in the last place.
_ROUNDING = {"float64": 1e-5, "float32": 1e-5, "float16": 2**-10}
_ROUNDING_OTHERWISE = 2**-7
# A sum of rounding errors is random, so replicas' sums may differ by several standard deviations.
_STANDARD_DEVIATIONS = 4
_NONFINITE_COUNTS = (f.NANS, f.POSINFS, f.NEGINFS)


class Evidence(NamedTuple):
    """What one step shows of one row."""

    classes: Classes
    is_identical: bool
    """Whether the ranks of each class agree exactly, and not only up to rounding."""
    is_on_all_ranks: bool
    is_finite: bool
    is_varied: bool
    """Whether the tensor's elements differ. Equal constants may be a coincidence."""
    is_zero: bool

    @property
    def is_equal(self) -> bool:
        return not any(self.classes)

    @property
    def is_telling(self) -> bool:
        """Whether the classes can be believed."""
        return self.is_finite and (self.is_varied or not self.is_equal)


def splits(one: Classes, other: Classes) -> bool:
    """Whether ``one`` tells some ranks apart that ``other`` has in the same class."""
    return any(one[rank] != one[first] for rank, first in enumerate(other))


def compare_ranks(shards: Table, dtypes: Sequence[str]) -> list[Evidence]:
    """Return the evidence of each row of ``shards``, a ``[tensor-parallel rank, row]`` table."""
    rounding = np.array([_ROUNDING.get(dtype, _ROUNDING_OTHERWISE) for dtype in dtypes])
    size, rows = len(shards), np.arange(len(dtypes))
    all_distinct = np.tile(np.arange(size)[:, None], len(dtypes))
    classes = all_distinct.copy()
    for first in range(size - 1):  # Each class takes in the later ranks that are still alone.
        later = classes[first + 1 :]
        is_free = (later == all_distinct[first + 1 :]) & (classes[first] == first)
        is_alike = _are_alike(shards.at(slice(first + 1, None)), shards.at(first), rounding)
        later[is_free & is_alike] = first

    # Some ranks may hold the same constant by chance, such as the zeros of an unused shard.
    is_varied = shards.is_varied().any(axis=0)
    is_zero = shards[f.SQUARES] == 0
    class_sizes = (classes[:, None] == classes[None]).sum(axis=0)
    is_irregular = (class_sizes != class_sizes[0]).any(axis=0)
    is_by_chance = (is_irregular & ~is_varied) | (is_zero & ~is_zero.all(axis=0))
    classes = np.where(is_by_chance, all_distinct, classes)

    firsts = shards.at(classes, rows)
    is_identical = np.ones(len(dtypes), bool)
    for field in (f.CHECKSUM, f.MAX, f.NEGMIN, f.SUM, f.SQUARES):
        is_identical &= (shards[field] == firsts[field]).all(axis=0)
    findings = [
        is_identical,
        shards.has_elements().all(axis=0),
        ~shards.is_nonfinite().any(axis=0),
        is_varied,
        is_zero.all(axis=0),
    ]
    by_row = zip(classes.T.tolist(), np.transpose(findings).tolist(), strict=True)
    return [Evidence(tuple(row_classes), *flags) for row_classes, flags in by_row]


def _are_alike(these: Table, that: Table, rounding: Floats) -> Mask:
    """Whether each of some ranks' rows agrees with one rank's, up to rounding.

    Rounding errors cancel in a sum, and so do the differences between two shards that were drawn
    alike. So three sums are each held to what random rounding errors would add up to: the sum of
    the elements, their projection, and their squares about the mean. Shards may agree in one of
    these by chance, but hardly in all.
    """
    alike = these.is_close(that, rounding) & that.has_elements()
    for field in _NONFINITE_COUNTS:
        alike &= these[field] == that[field]
    with np.errstate(all="ignore"):
        squares, total = that[f.SQUARES], that[f.SUM]
        centred = _squares_about_mean(that)
        rounding_slack = _STANDARD_DEVIATIONS * rounding * np.sqrt(centred)

        slack = rounding_slack + _SUMMING_ERROR * np.sqrt(squares)
        alike &= ~(abs(these[f.SUM] - total) > slack + _SUMMING_ERROR * abs(total))
        has_projections = (these[f.PROJECTION] != 0) & (that[f.PROJECTION] != 0)
        alike &= ~(has_projections & (abs(these[f.PROJECTION] - that[f.PROJECTION]) > slack))

        # An error e in an element x changes its square by about 2 * x * e.
        squares_slack = 2 * that.largest_magnitude() * rounding_slack
        squares_slack += _SQUARES_SUMMING_ERROR * squares
        alike &= ~(abs(_squares_about_mean(these) - centred) > squares_slack)
    return alike


def _squares_about_mean(rows: Table) -> Floats:
    return np.maximum(rows[f.SQUARES] - rows[f.SUM] ** 2 / rows[f.COUNT], 0)
