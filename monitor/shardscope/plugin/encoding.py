"""Numbers as the page gets them."""

from __future__ import annotations

import base64
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from shardscope.core.table import Floats, Ints

JsonObject = dict[str, Any]


def packed(array: Floats | Ints) -> str:
    return base64.b64encode(np.ascontiguousarray(array, "<f8").tobytes()).decode()


def number(value: object) -> object:
    """JSON has no NaN or infinity; these strings are what JavaScript's ``Number`` reads."""
    if not isinstance(value, float) or math.isfinite(value):
        return value
    if math.isnan(value):
        return "NaN"
    return "Infinity" if value > 0 else "-Infinity"


def points(curve: Iterable[tuple[int, float]]) -> list[tuple[int, object]]:
    return [(step, number(value)) for step, value in curve]
