"""Tell whether a sample of a gradient is a multiple, or a combination, of other samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core.table import Floats

SAMPLED_GRADIENTS = 4
SAMPLE_LENGTH = 32
"""The most gradients in a sample, and the most elements of each."""
TOLERANCE = 1e-4
TOLERANCE_IN_16_BITS = 1e-2
ROUNDING = 1e-6
"""A misfit that float32's rounding explains."""


def is_near(values: Floats, other: Floats, tolerance: float) -> bool:
    return bool(np.linalg.norm(values - other) <= tolerance * np.linalg.norm(values))


def factor_between(values: Floats, original: Floats, tolerance: float) -> float | None:
    """The number that turns ``original`` into ``values``, if there is one."""
    squares = original.dot(original)
    if not squares:
        return None
    factor = float(values.dot(original) / squares)
    return factor if is_near(values, factor * original, tolerance) else None


def misfit(values: Floats, original: Floats) -> float:
    """The share of ``values`` that no multiple of ``original`` explains, from 0 to 1."""
    squares = original.dot(original)
    if not 0 < squares < np.inf:
        return 1.0
    closest = original * (values.dot(original) / squares)
    return float(np.linalg.norm(values - closest) / np.linalg.norm(values))


def terms_in(values: Floats, terms: Sequence[Floats], tolerance: float) -> list[int] | None:
    """Which terms the values are a weighted sum of. None unless exactly one such sum fits."""
    if 2 * len(terms) > len(values):  # So many terms could fit anything.
        return None
    sizes = np.linalg.norm(terms, axis=1)
    if not sizes.all():
        return None
    directions = np.transpose(terms) / sizes
    shares, _, rank, _ = np.linalg.lstsq(directions, values, rcond=tolerance)
    if rank < len(terms) or not is_near(values, directions @ shares, tolerance):
        return None
    is_present = abs(shares) > tolerance * np.linalg.norm(values)
    return [int(term) for term in np.flatnonzero(is_present)]
