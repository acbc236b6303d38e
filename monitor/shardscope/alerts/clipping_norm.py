"""Compare a framework's clipping norm with the exact one, for ``gradient_mismatch``."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from shardscope.alerts.context import AlertContext, and_others, on_ranks, with_advice
from shardscope.alerts.weight_rows import rows_or_blank
from shardscope.core import kinds
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Ints, Mask
from shardscope.core.weight_flags import WeightFlags, has_flag
from shardscope_hooks import fields as f

_TOLERANCE = 1e-3
_COARSE_TOLERANCE = 0.02
"""For a norm that is taken in 16 bits, or that adds up millions of elements in float32."""
_LARGE_TENSOR = 1 << 21
_CHECK = "which gradients go into the norm, and over which ranks it is reduced"


class WrongNorm(NamedTuple):
    theirs: float
    exact: float
    covered: Mask
    """The weights whose gradients it should cover."""
    squares: Floats
    """Of each weight's gradient."""


def unequal_norms_alert(context: AlertContext) -> Alert | None:
    """If tensor-parallel ranks have clipped by different norms, the exact one is not needed."""
    step, rows = context.step, context.weights
    if step.grid.tp == 1:
        return None
    norms = rows_or_blank(step.shards, rows.gradients)[f.CLIPPING_NORM].clip(0)
    lowest, highest = norms.min(axis=0), norms.max(axis=0)
    differs = (lowest > 0) & (highest > lowest * (1 + _TOLERANCE))
    if not differs.any():
        return None
    first = rows.first_of(differs, step)
    ranks = context.holders_of(int(rows.gradients[first]))
    message = with_advice(
        f"tensor-parallel ranks have clipped their gradients by different norms, from"
        f" {lowest[first]:.5g} to {highest[first]:.5g}, {on_ranks(ranks)}",
        "each covers only this rank's shards, which also makes replicated weights drift apart",
        _CHECK,
    )
    return Alert(step.number, "gradient_mismatch", kinds.WEIGHT_GRAD, "", ranks, message)


def find_wrong_norm(context: AlertContext) -> WrongNorm | None:
    """Gradients that were clipped by one norm form a group, and it has to be that group's."""
    step, rows = context.step, context.weights
    gradients = rows_or_blank(step.parts, rows.gradients)
    is_logged = step.plan.logged.row_of[rows.values] >= 0
    norms = np.where(is_logged & gradients.has_elements(), gradients[f.CLIPPING_NORM], -np.inf)
    if not (context.run.watches_everything and (norms > 0).any()):
        return None
    is_unknown = gradients.is_nonfinite() | (gradients[f.IMBALANCE] != 0)
    if is_unknown.any() or step.contents.values.scalars.is_missed()[_logged(context)].any():
        return None

    squares = gradients.unclipped_squares()
    distinct = np.unique(norms[norms > 0]).tolist()
    groups = [(norm, norms == norm) for norm in distinct]
    if not has_flag(step.parts.at(rows.values), WeightFlags.CLIPPED_IN_GROUPS).any():
        groups = [(norm, norms > 0) for norm in distinct]  # Each rank means its own for all.

    is_coarse = (rows.rounding > 1e-6) | (gradients[f.COUNT] > _LARGE_TENSOR)
    for theirs, covered in groups:
        exact = math.sqrt(squares[covered].sum())
        tolerance = _COARSE_TOLERANCE if is_coarse[covered].any() else _TOLERANCE
        if abs(theirs - exact) > tolerance * exact:
            return WrongNorm(theirs, exact, covered, squares)
    return None


def _logged(context: AlertContext) -> Ints:
    gradients = context.weights.gradients
    logged = context.step.plan.logged.row_of[gradients[gradients >= 0]]
    return logged[logged >= 0]


def wrong_norm_alert(context: AlertContext, wrong: WrongNorm) -> Alert:
    step, rows = context.step, context.weights
    seen = f"gradients were clipped by a norm of {wrong.theirs:.5g}, but the exact one is"
    seen += f" {wrong.exact:.5g}"
    left_out = has_flag(step.parts.at(rows.values), WeightFlags.LEFT_OUT_OF_NORM) & wrong.covered
    missing = wrong.exact**2 - wrong.theirs**2
    if not left_out.any():
        errors = np.where(wrong.covered, abs(wrong.squares - missing), np.inf)
        left_out[errors.argmin()] = errors.min() < 1e-4 * wrong.exact**2

    first = rows.first_of(left_out if left_out.any() else wrong.covered, step)
    number = int(rows.gradients[first])
    ranks = context.holders_of(number)
    name = ""
    if left_out.any():
        name = step.plan.name_of(number)
        seen += f"; it leaves out {name}{and_others(int(left_out.sum()))}"
        cause = "the list of parameters that is clipped is not the optimizer's"
    elif missing > 0:
        cause = "it covers only this rank's shards or stage, or leaves some weights out"
    else:
        cause = "it counts copies of a weight twice, or was taken before the loss scale was undone"
    if not name:
        ranks = tuple(sorted(rank for group in step.grid.grid for rank in group))
    message = with_advice(f"{seen}, {on_ranks(ranks)}", cause, _CHECK)
    return Alert(step.number, "gradient_mismatch", kinds.WEIGHT_GRAD, name, ranks, message)
