"""Every accumulator of a row, each declared once. This module imports without torch.

Merging, unscaling, packing and storing all follow from these declarations.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from shardscope_hooks import columns


class Reduction(enum.Enum):
    """How the values of two parts of a tensor give the value of the whole."""

    SUM = enum.auto()
    MAX = enum.auto()


@dataclass(frozen=True, eq=False)
class Field:
    """One accumulator. Its value comes from ``slot``, ``measure`` or ``first_time_of``."""

    name: str
    reduction: Reduction = Reduction.SUM
    power: int = 0
    """Multiplying the tensor by ``s`` multiplies the field by ``s ** power``."""
    slot: int | None = None
    """The slot's column that the kernels write the field to."""
    measure: Callable[[Any], Any] | None = None
    """A function from a tensor to the field as a 0-dim tensor, at the cost of another pass."""
    first_time_of: Field | None = None
    """A counting field. This one is then minus the time of the first tensor that added to it."""
    stored: int | None = None
    """The field's column in the stored format, if it is stored."""
    width: int = 1
    """The number of values: above 1 for a vector, which only the rows that ask for it have."""
    is_moment: bool = False
    """Whether the field is measured only when a statistic needs central moments."""
    is_bookkeeping: bool = False
    """Whether the field is about the measuring, and so is kept where the values do not count."""


DECLARED: list[Field] = []


def declare(name: str, reduction: Reduction = Reduction.SUM, **properties: Any) -> Field:
    field = Field(name, reduction, **properties)
    DECLARED.append(field)
    return field


def named(name: str) -> Field:
    """Look up a field that an extension declares in its own file, for the rule that reads it."""
    return {field.name: field for field in DECLARED}[name]


_MAX = Reduction.MAX

# Sums and extremes cover finite elements only, because gloo's MAX mishandles NaN.
COUNT = declare("count", slot=columns.COUNT, stored=0)
SUM = declare("sum", power=1, slot=columns.SUM, stored=1)
SQUARES = declare("squares", power=2, slot=columns.SQUARES, stored=2)
NANS = declare("nans", slot=columns.NANS, stored=3)
POSINFS = declare("posinfs", slot=columns.POSINFS, stored=4)
NEGINFS = declare("neginfs", slot=columns.NEGINFS, stored=5)
ZEROS = declare("zeros", slot=columns.ZEROS, stored=6)
CHECKSUM = declare("checksum", slot=columns.CHECKSUM)
MAX = declare("max", _MAX, power=1, slot=columns.MAX, stored=7)
NEGMIN = declare("negmin", _MAX, power=1, slot=columns.NEGMIN, stored=8)
"""The negated minimum, so that one MAX reduction serves both extremes."""
REFERENCE = declare("reference", stored=10)
"""The sum of squares of the weight that an update was applied to."""
UNCLIPPED = declare("unclipped", power=2)
"""A weight gradient's sum of squares before torch clipped it, or 0 if torch has not."""
REPEAT_SQUARES = declare("repeat_squares", power=2, stored=16)
"""The part of the sum of squares that is from a module's further calls within one microbatch."""
PROJECTION = declare("projection", power=1)
"""The fingerprint of :mod:`shardscope_hooks.projection`, or 0 once the ranks are compared."""

FIRST_CALL = declare("first_call", _MAX, stored=17, is_bookkeeping=True)
LAST_CALL = declare("last_call", _MAX, stored=18, is_bookkeeping=True)
"""Where a module's first call comes in the forward pass, and the last of several, counted from 1.
See :mod:`shardscope.core.call_order`."""
FIRST_NAN = declare("first_nan", _MAX, first_time_of=NANS, stored=19, is_bookkeeping=True)
FIRST_POSINF = declare("first_posinf", _MAX, first_time_of=POSINFS, stored=20, is_bookkeeping=True)
FIRST_NEGINF = declare("first_neginf", _MAX, first_time_of=NEGINFS, stored=21, is_bookkeeping=True)
NONFINITE_NAMES = {FIRST_NAN: "NaN", FIRST_POSINF: "+inf", FIRST_NEGINF: "-inf"}
MISSED = declare("missed", stored=9, is_bookkeeping=True)
"""A count of the ranks' failures to measure their parts. A row with any has no value."""
WITHHELD = declare("withheld", _MAX, is_bookkeeping=True)
"""Why a missed row has no value at this step, as a :class:`shardscope.core.withheld.Withheld`."""
PREFERENCE = declare("preference", _MAX, is_bookkeeping=True)
"""A replica's priority: of those that hold a copy, the one with the highest is counted."""
IMBALANCE = declare("imbalance", is_bookkeeping=True)
"""The replicas' fingerprints, weighted so that they sum to zero when all replicas agree."""


def _for_rules(name: str) -> Field:
    return declare(name, _MAX, is_bookkeeping=True)


# What the alert rules need beyond the statistics. Each is for some kinds of row only.
# For what flows through a module:
LARGEST_RMS = _for_rules("largest_rms")
NEGATED_SMALLEST_RMS = _for_rules("negated_smallest_rms")
"""The extremes of the rms among the data-parallel ranks' own parts."""
PEAK = _for_rules("peak")
"""The microbatch with the largest rms, and that rms: see :mod:`shardscope.core.peaks`."""
# For a weight or an activation:
FLAGS = _for_rules("flags")
"""The row's :class:`shardscope.core.flags.Flags`."""
# For a weight:
LEARNING_RATE = _for_rules("learning_rate")
PRODUCED = declare("produced", is_bookkeeping=True)
"""The projection of the gradients that the backward passes have produced for it, on all replicas.
It is NaN where that cannot be known, and at steps where it is not checked."""
# For a weight's gradient:
RECEIVED = declare("received")
"""The projection of the gradient that the optimizer has received."""
EPSILON = _for_rules("epsilon")
"""The ``eps`` of an optimizer that divides by the gradient's size, as Adam does."""
CLIPPING_NORM = _for_rules("clipping_norm")
"""The total norm by which the framework has clipped the gradient."""
CLIPPING_LIMIT = declare("clipping_limit", _MAX, stored=22, is_bookkeeping=True)
"""The ``max_norm`` of that clipping, whether or not the gradients have reached it."""

PIVOT = declare("pivot", _MAX, power=1, slot=columns.PIVOT, stored=11, is_moment=True)
"""A value near the mean. Raw power sums would cancel when the mean dwarfs the spread."""
POWER_SUMS = tuple(
    declare(f"power_{n}", power=n, slot=columns.PIVOT + n, stored=11 + n, is_moment=True)
    for n in (1, 2, 3, 4)
)
"""The sums of the first four powers of the elements minus the pivot."""

HISTOGRAM = declare("histogram", width=columns.HISTOGRAM_WIDTH)
"""Counts by sign and exponent. Bins cannot be rescaled, so a gradient is unscaled first."""


class FieldSet:
    """Some fields, and where each lies in an array whose last axis holds them all."""

    def __init__(self, fields: Iterable[Field]) -> None:
        # Fields with the same reduction are adjacent, so that each reduction takes one slice.
        self.fields = tuple(sorted(fields, key=lambda field: field.reduction is Reduction.MAX))
        self.column: dict[Field, int | slice] = {}
        self.by_column: list[Field] = []
        for field in self.fields:
            start = len(self.by_column)
            self.column[field] = start if field.width == 1 else slice(start, start + field.width)
            self.by_column += [field] * field.width
        self.width = len(self.by_column)
        summed = sum(field.reduction is Reduction.SUM for field in self.by_column)
        self.sums = slice(0, summed)
        self.maxima = slice(summed, self.width)

        # A kernel's slot has the kernel's own columns, those that torch writes, and the moments.
        self.slot = {field: field.slot for field in self.fields if field.slot is not None}
        self.measured = [field for field in self.fields if field.measure is not None]
        for offset, field in enumerate([*self.measured, PROJECTION]):
            self.slot[field] = columns.SLOT_WIDTH + offset
        self.has_moments = PIVOT in self.column
        self.slot_width = columns.SLOT_WIDTH + len(self.measured) + 1
        if self.has_moments:
            self.slot_width += columns.MOMENT_WIDTH


def scalar_fields(*, moments: bool) -> FieldSet:
    """The fields that every row has."""
    scalars = [field for field in DECLARED if field.width == 1]
    return FieldSet(field for field in scalars if moments or not field.is_moment)


def vector_fields() -> FieldSet:
    """The fields that only some rows have."""
    return _vector_fields(len(DECLARED))


@functools.cache
def _vector_fields(declared: int) -> FieldSet:
    return FieldSet(field for field in DECLARED[:declared] if field.width > 1)
