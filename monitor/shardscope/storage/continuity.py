"""Tell by the weights which of several attempts a resumed one continues.

Step numbers alone cannot: a launch that forgot ``start_step`` may have run past the checkpoint too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.table import Floats
from shardscope.storage.attempts import StoredAttempt
from shardscope.storage.tables import Selection, TableReader
from shardscope_hooks import fields as f

_CLEARLY_CLOSER = 2.0


class _Weights(NamedTuple):
    step: int
    by_name: dict[str, Floats]
    """Each weight's norm, sum and extremes."""


class Continuity:
    def __init__(self, reader_of: Callable[[StoredAttempt], TableReader]) -> None:
        self._reader_of = reader_of
        self._choices: dict[tuple[str, ...], str] = {}

    def choose(self, attempt: StoredAttempt, candidates: Sequence[StoredAttempt]) -> StoredAttempt:
        """The first candidate, unless another one's weights are clearly closer to the attempt's."""
        by_key = {candidate.key: candidate for candidate in candidates}
        question = (attempt.key, *by_key)
        if question not in self._choices and len(attempt.tables):
            self._choices[question] = self._closest(attempt, candidates).key
        return by_key.get(self._choices.get(question, ""), candidates[0])

    def _closest(
        self, attempt: StoredAttempt, candidates: Sequence[StoredAttempt]
    ) -> StoredAttempt:
        resumed = self._weights_until(attempt, int(attempt.tables["step"][0]))
        best, *others = candidates
        of_best = self._weights_until(best, resumed.step)
        for other in others:
            of_other = self._weights_until(other, resumed.step)
            # Weights that were stored longer before the checkpoint have had more time to move.
            ages = [1 + resumed.step - weights.step for weights in (of_best, of_other)]
            margin = _CLEARLY_CLOSER * max(ages[0] / ages[1], 1)
            if margin * _distance(resumed, of_other) < _distance(resumed, of_best):
                best, of_best = other, of_other
        return best

    def _weights_until(self, attempt: StoredAttempt, step: int) -> _Weights:
        """The weights of an attempt's latest stored step up to this one."""
        tables = attempt.tables[attempt.tables["step"] <= step][-1:]
        if not len(tables):
            return _Weights(step, {})
        reader, names = self._reader_of(attempt), {}
        for row_id, row in enumerate(reader.rows.by_id):
            if row is not None and row.kind == kinds.WEIGHT:
                names[row_id] = row.name
        table = Selection(1, len(names))
        reader.read(tables, np.array(list(names), np.int64), table, np.zeros(1, np.int64))
        outlines = np.sqrt(abs(table[f.SQUARES])), table[f.SUM], table[f.MAX], table[f.NEGMIN]
        values = np.concatenate(outlines).T
        is_known = (table[f.COUNT][0] > 0) & np.isfinite(values).all(axis=1)
        listed = zip(names.values(), values, is_known, strict=True)
        by_name = {name: outline for name, outline, known in listed if known}
        return _Weights(int(tables["step"][0]), by_name)


def _distance(one: _Weights, other: _Weights) -> float:
    """The mean difference of the weights' outlines, each relative to the weight's norm.

    It is infinite for another model, and NaN, which compares as false, where nothing is stored.
    """
    if not (one.by_name and other.by_name):
        return math.nan
    shared = [name for name in one.by_name if name in other.by_name]
    if not shared:
        return math.inf
    ours, theirs = (np.array([side.by_name[name] for name in shared]) for side in (one, other))
    norms = np.maximum(ours[:, :1] + theirs[:, :1], np.finfo(float).tiny)
    return float((abs(ours - theirs) / norms).mean())
