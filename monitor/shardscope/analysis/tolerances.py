"""What rounding can do to each statistic, relative to its tensor's scale.

Layouts add in different orders, so each element of a 16-bit tensor is off by several units of
rounding. An extreme is one element, and has its whole error. In the rms and the mean, the errors
of many elements cancel, so those are held much closer. A rerouted token is the same kind of noise,
but in few elements, each of which it changes entirely.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscope.analysis.routing import Rerouting
from shardscope.core import kinds
from shardscope.core.patterns import ROOT
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS, Columns
from shardscope.core.table import Floats, Ints, Mask
from shardscope_hooks import fields as f

_OF_ELEMENT = {"float64": 1e-9, "float32": 1e-4, "float16": 2**-7, "bfloat16": 2**-4}
"""The relative tolerance of one element, which for the 16-bit types is 16 units of rounding."""
_FLOAT8 = 2**-2
_UNITS = 16
_WIDE_GROWTH, _NARROW_GROWTH = 10, 4
_ANY_EXTREME = 0.5
"""The token that held an extreme may be the one that was rerouted."""
_PLAIN_LOGITS, _MAX_SOFTMAX_GAIN = 8, 16
"""A softmax makes a logit's absolute error a relative one, so logits with a larger rms than the
first make all gradients noisier in proportion."""
_LOGITS = re.compile(r"(head|logits|output|output_layer|embed_out)$", re.IGNORECASE)
_ORDER_OF_SUMS = 1e-5  # The relative error from adding the same elements in another order.
_FEW = 1 / 64  # The most elements of a loss, as a share of the largest activation's.


class _Noise(NamedTuple):
    """A kind's errors at the first step, in units of rounding. See docs/internals/compare.md."""

    lasting: float
    """The part of a sum's error that all elements share, as when a common factor is rounded."""
    cancelling: float
    """The part that shrinks with the root of their number."""
    of_extreme: float
    of_rerouting: float
    """A factor on the share of rerouted tokens. A layer's output dilutes its experts'."""


_FORWARD = _Noise(2, 8, 16, 0.25)
_GRADIENT = _Noise(4, 32, 32, 1)
_UPDATED = _Noise(8, 256, 48, 1)  # Adam turns a gradient near zero into a whole step, up or down.


class Limits(NamedTuple):
    """The tolerances of each class of statistic, as ``[step, row]``."""

    of_sums: Floats
    of_extremes: Floats
    of_rerouted_share: Floats

    def of(self, stat: str) -> Floats:
        if stat == "count":
            return self.of_rerouted_share
        return self.of_extremes if stat in ("max", "min") else self.of_sums


class Tolerances:
    def __init__(
        self,
        pairs: Sequence[tuple[Row, Row]],
        is_of_mixture: Mask,
        is_first_to_differ: Mask,
        first_step: int,
        given: float | None,
    ) -> None:
        """``pairs`` are the two runs' rows, in order of execution."""
        of_dtype = [max(_OF_ELEMENT.get(row.dtype, _FLOAT8) for row in pair) for pair in pairs]
        self._of_dtype = np.array(of_dtype)
        # Errors of the coarsest working type reach every tensor, including float32 gradients.
        self._of_element = min(max(of_dtype), _OF_ELEMENT["bfloat16"])
        self._is_narrow = given is None and self._of_element > _OF_ELEMENT["float32"]
        self._unit = self._of_element / _UNITS
        self._first_step = first_step
        self._given = given
        self._is_first_to_differ = is_first_to_differ

        row_kinds = [row.kind for row, _ in pairs]
        self._is_weight = np.array([kind == kinds.WEIGHT for kind in row_kinds], bool)
        self._noise = np.array([_noise_of_kind(kind) for kind in row_kinds])
        is_forward = np.array([kind in kinds.FORWARD for kind in row_kinds], bool)
        self._follows_softmax = ~(is_forward | self._is_weight)
        self._has_router = bool(is_of_mixture.any())
        has_met_router = np.logical_or.accumulate(is_of_mixture & is_forward)
        self._precedes_routing = self._is_weight.copy()
        if has_met_router[-1]:
            self._precedes_routing |= is_forward & ~has_met_router

    @property
    def smallest(self) -> float:
        """The tolerance of the rms of the first activation to differ, if that is a large one."""
        if self._given is not None:
            return self._given
        return self._unit if self._is_narrow else self._of_element

    def limits(
        self, steps: Ints, rows: Ints, elements: Floats, rerouting: Rerouting, logits: Floats
    ) -> Limits:
        """The tolerances at these step numbers. ``elements`` counts those of each tensor that carry
        its norm, and ``logits`` is the logits' rms at each step.
        """
        # Rounding differences feed back through the weights, so they grow for a while.
        age = (steps - self._first_step + 1)[:, None]
        is_untrained = (steps == 1)[:, None] & self._is_weight[rows]
        if self._given is not None:
            limits = Limits(*np.full((3, *elements.shape), self._given))
        elif self._is_narrow:
            limits = self._of_16_bits(age, rows, elements, is_untrained, logits)
        else:
            grown = self._of_element * np.minimum(age, _WIDE_GROWTH)
            limit = np.where(is_untrained, self._of_dtype[rows], grown)
            limits = Limits(limit, limit, limit)

        share = rerouting.of_layer.max(axis=1, keepdims=True)
        share = np.minimum(share, limits.of_rerouted_share)  # More than that is no rounding.
        if self._is_narrow and self._has_router:
            # Counts show neither tokens that have swapped places, nor any inside grouped experts.
            share = np.maximum(share, 2 * self._unit * np.minimum(age, _NARROW_GROWTH**2))
        if not share.any():
            return limits
        share = np.where((age == 1) & self._precedes_routing[rows], 0, share)
        of_expert = rerouting.of_expert[:, rows] * (share > 0)
        share = np.maximum(share * self._noise_of(rows).of_rerouting, of_expert)
        of_sums = limits.of_sums + 2 * share + 4 * np.sqrt(share / elements)
        of_extremes = limits.of_extremes + np.where(share > 0, _ANY_EXTREME + share, 0)
        return Limits(of_sums, of_extremes, limits.of_rerouted_share)

    def _noise_of(self, rows: Ints) -> _Noise:
        """The noise of these rows, with an array in each field."""
        return _Noise(*self._noise[rows].T)

    def _of_16_bits(
        self, age: Ints, rows: Ints, elements: Floats, is_untrained: Mask, logits: Floats
    ) -> Limits:
        unit = self._unit * np.minimum(np.sqrt(age), _NARROW_GROWTH)
        noise = self._noise_of(rows)
        softmax_gain = np.clip(logits / _PLAIN_LOGITS, 1, _MAX_SOFTMAX_GAIN)[:, None]
        gain = np.where(self._follows_softmax[rows], softmax_gain, 1)
        # From the same weights and inputs, only one module's rounding can part the runs.
        lasting = np.where((age == 1) & self._is_first_to_differ[rows], 1, noise.lasting)
        of_sums = gain * unit * (lasting + noise.cancelling / np.sqrt(elements))
        of_extremes = gain * unit * noise.of_extreme
        of_share = unit * np.full(len(rows), _UNITS)

        # Weights that no step has changed are only as far apart as their own type rounds them.
        of_dtype = self._of_dtype[rows]
        of_untrained = np.minimum(of_dtype, _FORWARD.lasting * self._unit)
        is_float8 = of_dtype > self._of_element
        choices = [is_float8, is_untrained]
        of_sums = np.select(choices, [np.maximum(of_dtype, of_sums), of_untrained], of_sums)
        of_extremes = np.select(
            choices, [np.maximum(of_dtype, of_extremes), of_untrained], of_extremes
        )
        return Limits(of_sums, of_extremes, of_share)


def _noise_of_kind(kind: str) -> _Noise:
    if kind in (*kinds.FORWARD, kinds.SCALAR):
        return _FORWARD
    return _GRADIENT if kind in kinds.GRADIENTS else _UPDATED


class Roles(NamedTuple):
    """The rows that ``compare`` treats specially, as found at the first step of two runs."""

    is_first_to_differ: Mask
    """The first row of the forward pass that differs. Its inputs were the same in both runs."""
    depends_on_split: Mask
    """The rows that cannot be compared, since the runs have different microbatch sizes."""
    logits: Ints
    """The row of the logits, if there is one."""


def find_roles(rows: Sequence[Row], a: Columns, b: Columns) -> Roles:
    """``a`` and ``b`` hold one step of all ``rows``, which are in order of execution."""
    in_a, in_b = a[f.COUNT][0], b[f.COUNT][0]
    in_both = (in_a > 0) & (in_b > 0)
    agrees = np.ones(len(rows), bool)
    for stat in ("rms", "max", "min"):
        one, other = (STATISTICS[stat](run)[0][0] for run in (a, b))
        agrees &= np.isclose(one, other, rtol=_ORDER_OF_SUMS, atol=0, equal_nan=True)

    is_recounted = in_both & (in_a != in_b)
    depends_on_split = is_recounted & _may_be_loss(rows, np.maximum(in_a, in_b))
    depends_on_split |= _gradients_of(rows, is_recounted & agrees)  # Such as position tables.
    return Roles(_first_of_forward_pass(rows, in_both & ~agrees), depends_on_split, _logits(rows))


def _first_of_forward_pass(rows: Sequence[Row], among: Mask) -> Mask:
    is_first = np.zeros(len(rows), bool)
    for kind in kinds.FORWARD:
        of_kind = np.array([row.kind == kind for row in rows], bool)
        is_first[np.flatnonzero(among & of_kind)[:1]] = True
    return is_first


def _may_be_loss(rows: Sequence[Row], counts: Floats) -> Mask:
    """Mark the whole model's outputs that have very few elements, and their gradients."""
    is_flowing = np.array([row.kind in kinds.FLOWING for row in rows], bool)
    is_of_root = np.array([row.name.startswith(ROOT) for row in rows], bool)
    largest = counts[is_flowing].max(initial=0)
    may_be_loss: Mask = is_flowing & is_of_root & (counts <= _FEW * largest)
    return may_be_loss


def _gradients_of(rows: Sequence[Row], chosen: Mask) -> Mask:
    gradients = {
        (kinds.GRADIENT_OF.get(row.kind), row.name) for row in itertools.compress(rows, chosen)
    }
    return np.array([(row.kind, row.name) in gradients for row in rows], bool)


def _logits(rows: Sequence[Row]) -> Ints:
    candidates = [
        index
        for index, row in enumerate(rows)
        if row.kind == kinds.ACTIVATION and _LOGITS.search(row.name)
    ]
    return np.array(candidates[-1:], np.int64)
