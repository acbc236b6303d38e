"""Finish a sealed step's values of attention and of routers, on the gatherer's thread."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from shardscope.capture.step import Interval
from shardscope.core import kinds
from shardscope.core.steps import LocalRows
from shardscope.core.table import Floats, Table
from shardscope_hooks import fields as f


def drop_masked_queries(table: Table, rows: LocalRows) -> None:
    """A query that sees no key was measured as -inf, since removing it would wait for a GPU."""
    for row in np.flatnonzero(table[f.NEGINFS]).tolist():
        if rows.specs[row].kind in kinds.ATTENTION:
            table[f.COUNT][row] -= table[f.NEGINFS][row]
            table[f.NEGINFS][row] = 0
            table[f.FIRST_NEGINF][row] = -np.inf


def put_router_biases(table: Table, intervals: Sequence[Interval]) -> None:
    """Each as it was when the step first used it."""
    for interval in reversed(intervals):
        for row, bias in interval.router_biases.items():
            table.put_values(row, bias.numpy().ravel())


def expert_counts(intervals: Sequence[Interval], origins: Collection[int]) -> dict[int, Floats]:
    """By row, the sum over the passes with these origins."""
    sums: dict[int, Floats] = {}
    for interval in intervals:
        for row, origin, counts in interval.routed:
            if origin in origins:
                sums[row] = sums.get(row, 0) + counts.numpy()
    return sums
