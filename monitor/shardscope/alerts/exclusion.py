"""The threshold ``exclude``, which every rule takes: the rows that the rule passes over."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import numpy as np

from shardscope.core.patterns import Globs, suggestion
from shardscope.core.table import Mask, Table
from shardscope.merge.merger import MergedStep, MergePlan
from shardscope_hooks import fields as f


class Exclusion:
    """Globs on the names of rows. One that starts with ``kind:`` is for that kind alone."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.patterns = patterns
        self._plan: MergePlan | None = None
        self._is_excluded: Mask = np.zeros(0, bool)
        self._globs: dict[str, Globs] = {}

    def covers(self, kind: str, name: str) -> bool:
        if kind not in self._globs:
            self._globs[kind] = Globs(glob.removeprefix(f"{kind}:") for glob in self.patterns)
        return name in self._globs[kind]

    def applied_to(self, step: MergedStep) -> MergedStep:
        """The step in which the excluded rows count as missed, and hold no evidence either."""
        if not self.patterns:
            return step
        is_excluded = self._rows_of(step.plan)
        step = step.without(is_excluded)
        if is_excluded.any():
            for table in (step.parts, step.shards):
                for field in (*f.NONFINITE_NAMES, f.FLAGS):
                    table[field][..., is_excluded] = Table.blank(table.fields)[field]
        return step

    def unmatched(self, plan: MergePlan) -> list[str]:
        """The patterns that cover no row, each with the nearest names."""
        rows = [(plan.kind_of(number), plan.name_of(number)) for number in plan.rows.order.tolist()]
        names = dict.fromkeys(name for _, name in rows)
        found = []
        for pattern in self.patterns:
            if not any(itertools.starmap(Exclusion([pattern]).covers, rows)):
                found.append(f"{pattern!r} matches no row so far; {suggestion(pattern, names)}")
        return found

    def _rows_of(self, plan: MergePlan) -> Mask:
        if plan is not self._plan:
            self._plan, numbers = plan, range(len(plan.rows.index))
            found = [self.covers(plan.kind_of(number), plan.name_of(number)) for number in numbers]
            self._is_excluded = np.array(found, bool)
        return self._is_excluded
