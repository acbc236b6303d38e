"""How many tokens two runs of a mixture of experts have routed differently.

A router's choice between two close scores turns on their last bits. So runs that differ only by
rounding give a few tokens to different experts, whose rows then have different counts.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.rows import Row
from shardscope.core.statistics import Columns
from shardscope.core.table import Floats, Ints, Mask
from shardscope_hooks import fields as f

_NAMED_EXPERT = re.compile(r"(.*expert[^.]*\.)(\d+)([.:].*)?", re.IGNORECASE | re.DOTALL)
_NUMBERED = re.compile(r"((?:.*?\.)??(?:\d+\.(?:.*?\.)??)?)(\d+)([.:].*)?", re.DOTALL)
"""Finds the second number in any other name, or else its only one."""
_OF_A_MIXTURE = re.compile(r"expert|router|moe", re.IGNORECASE)


class Rerouting(NamedTuple):
    """The tokens that two runs have routed differently, as ``[step, row]`` for all rows."""

    is_routed: Mask
    """Whether each row's count depends on a router."""
    of_layer: Floats
    """The share of a routed row's layer's tokens that went to another expert."""
    of_expert: Floats
    """The share of its tokens that an expert lost or won, for all its rows, weights included."""


def rerouted_share(a: Floats, b: Floats) -> Floats:
    """The rerouted share at each step, from ``[step, expert]`` loads. 0 if the shapes differ."""
    if a.shape != b.shape:
        return np.zeros(len(a))
    moved = np.nansum(abs(a - b), axis=1)
    shares: Floats = moved / np.maximum(np.nansum(a + b, axis=1), 1)
    return shares


class Experts:
    """Sorts rows into siblings: the same tensor of each of a layer's experts.

    Experts are known by their names. Other numbered modules are taken for experts where their
    counts differ and have the same sum.
    """

    def __init__(self, rows: Sequence[Row]) -> None:
        self._count = len(rows)
        families: dict[tuple[str, str, str], int] = {}
        experts: dict[str, int] = {}
        flowing, family_of, is_named = [], [], []
        self._expert_of = np.full(len(rows), -1)
        for index, row in enumerate(rows):
            match = _NAMED_EXPERT.fullmatch(row.name) or _NUMBERED.fullmatch(row.name)
            has_name = "expert" in row.name.lower()
            if match is not None:
                self._expert_of[index] = experts.setdefault(match[1] + match[2], len(experts))
            if row.kind in kinds.FLOWING and (match is not None or has_name):
                key = (row.name, "") if match is None else (match[1], match[3] or "")
                flowing.append(index)
                family_of.append(families.setdefault((row.kind, *key), len(families)))
                is_named.append(has_name)
        self.flowing: Ints = np.array(flowing, np.int64)
        """The rows whose counts :meth:`rerouting` needs."""
        self._family_of = np.array(family_of, np.int64)
        self._is_named = np.array(is_named, bool)
        self._families, self._experts = len(families), len(experts)
        self.is_of_mixture = np.array([bool(_OF_A_MIXTURE.search(row.name)) for row in rows], bool)

    def rerouting(self, a: Columns, b: Columns) -> Rerouting:
        """Estimate the rerouting from the two runs' counts of the rows ``flowing``."""
        is_known = (a[f.MISSED] == 0) & (b[f.MISSED] == 0)
        in_a, in_b = a[f.COUNT] * is_known, b[f.COUNT] * is_known
        shape = (len(in_a), self._count)
        result = Rerouting(np.zeros(shape, bool), np.zeros(shape), np.zeros(shape))
        moved = abs(in_a - in_b)
        if not moved.any():
            return result

        all_moved, total_a, total_b = (
            self._sum_of_family(counts) for counts in (moved, in_a, in_b)
        )
        is_routed = (self._is_named | (total_a == total_b)) & (all_moved > 0)
        result.is_routed[:, self.flowing] = is_routed
        result.of_layer[:, self.flowing] = is_routed * all_moved / np.maximum(total_a + total_b, 1)

        by_expert = np.zeros((self._experts + 1, len(in_a)))
        expert_share = is_routed * moved / np.maximum(np.maximum(in_a, in_b), 1)
        np.maximum.at(by_expert, self._expert_of[self.flowing], expert_share.T)
        by_expert[-1] = 0  # For the rows of no expert.
        result.of_expert[:] = by_expert[self._expert_of].T
        return result

    def _sum_of_family(self, values: Floats) -> Floats:
        """Sum each row's values with its siblings'."""
        sums = np.zeros((self._families, len(values)))
        np.add.at(sums, self._family_of, values.T)
        return sums[self._family_of].T
