"""Finish adding up each expert's tokens, and only then take their statistics.

Until here, a row of ``expert_load`` has held the statistics of its router's scores. Those show
whether tensor-parallel ranks have routed the same tokens, which equal counts would not.
"""

from __future__ import annotations

import numpy as np

from shardscope.core.table import ExpertCounts, Floats, Ints, Table


def put_loads(table: Table, by_rank: ExpertCounts, classes: Ints, row_of: Ints) -> ExpertCounts:
    """Give the logged rows that have a value the statistics of their loads, and return the loads.

    Args:
        by_rank: By the rows of the run's index, as ``[tensor-parallel rank, expert]``.
        classes: As ``[tensor-parallel rank, row]``, the first rank that has the same tokens.
        row_of: For each row of the run's index, the logged row that it is a part of, or -1.
    """
    has_value = table.has_elements()
    loads: dict[int, Floats] = {}
    for number, counts in by_rank.items():
        row = int(row_of[number])
        if row >= 0 and has_value[row]:
            own = _count_each_class_once(counts, classes[:, number])
            loads[row] = _added(loads[row], own) if row in loads else own
    for row, counts in loads.items():
        table.put_values(row, counts)
    return loads


def _count_each_class_once(counts: Floats, classes: Ints) -> Floats:
    total = np.zeros(counts.shape[1])
    for first in set(classes.tolist()):
        members = counts[classes == first]
        total += members[members.sum(axis=1).argmax()]  # Some may not have run the router.
    return total


def _added(one: Floats, other: Floats) -> Floats:
    """Stages may give one name different numbers of experts."""
    total = np.zeros(max(len(one), len(other)))
    total[: len(one)] += one
    total[: len(other)] += other
    return total
