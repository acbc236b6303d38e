"""Find the rows that should be the same on all data-parallel replicas, and are not."""

from __future__ import annotations

import numpy as np

from shardscope.core import kinds
from shardscope.core.rows import RowIndex
from shardscope.core.table import Table, grown
from shardscope_hooks import fields as f

_UNREDUCED = (
    "it differs between data-parallel replicas, so it is not the global loss's; reduce gradients"
    " before the step, and check that group= describes the run"
)
_OWN_BIASES = (
    "it differs between data-parallel replicas; update it from the counts of all of them together"
)
_NEVER_EQUAL = (
    "the data-parallel replicas have held different values of its weight from the start; if those"
    " are different experts, give them their global names"
)


class ReplicaCheck:
    """A weight that drifts apart later is the business of an alert, and keeps its row."""

    def __init__(self) -> None:
        self._has_been_equal = np.zeros(0, bool)

    def review(self, index: RowIndex, shards: Table) -> dict[int, str]:
        """The rows that have no value at this step, each with its reason."""
        is_unequal = (shards[f.IMBALANCE] != 0).any(axis=0)
        self._has_been_equal = grown(self._has_been_equal, len(index), False)
        self._has_been_equal |= shards.has_elements().any(axis=0) & ~is_unequal

        reasons = {}
        never_equal = set()
        for number in np.flatnonzero(is_unequal).tolist():
            spec = index[number]
            if spec.kind == kinds.WEIGHT_GRAD:
                reasons[number] = _UNREDUCED
            elif spec.kind == kinds.ROUTER_BIAS:
                reasons[number] = _OWN_BIASES
            elif spec.kind == kinds.WEIGHT and not self._has_been_equal[number]:
                never_equal.add((spec.name, spec.stage))
        for number, spec in enumerate(index if never_equal else ()):
            if kinds.belongs_to_weight(spec.kind) and (spec.name, spec.stage) in never_equal:
                reasons[number] = _NEVER_EQUAL
        return reasons
