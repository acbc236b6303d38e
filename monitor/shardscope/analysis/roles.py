"""The rows that ``compare`` holds to rules of their own, found at the first step of two runs."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import ROOT
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS, Columns
from shardscope.core.table import Floats, Ints, Mask
from shardscope_hooks import fields as f

_LOGITS = re.compile(r"(head|logits|output|output_layer|embed_out)$", re.IGNORECASE)
_ORDER_OF_SUMS = 1e-5  # What it can do to a statistic of the same elements.
_FEW = 1 / 64  # A loss's elements, against the largest activation's.


class Roles(NamedTuple):
    is_first_to_differ: Mask
    """In the forward pass. It was computed from the same inputs in both runs."""
    depends_on_split: Mask
    """Not comparable, since the runs split the batch into different microbatches."""
    logits: Ints
    """Their row, if there is one."""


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
    """An output of the whole model with very few elements, or the gradient of one."""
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
