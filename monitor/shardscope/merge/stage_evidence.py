"""The evidence of all rows of one pipeline stage, and ways to look it up."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from shardscope.core import kinds
from shardscope.core.patterns import parent_of
from shardscope.core.rows import RowIndex, RowKey, RowSpec
from shardscope.core.table import Floats, Table
from shardscope.merge.comparison import Evidence
from shardscope_hooks import fields as f


class StageEvidence:
    """Rows are known by their numbers in the run's index."""

    def __init__(
        self,
        index: RowIndex,
        numbers: Sequence[int],
        evidence: Mapping[int, Evidence],
        shards: Table,
    ) -> None:
        """``numbers`` are the stage's rows that have ``evidence``, in order of execution."""
        self.index = index
        self.evidence = evidence
        self._shards = shards
        self.forward = [number for number in numbers if index[number].kind in kinds.FORWARD]
        self.weights = [number for number in numbers if index[number].kind == kinds.WEIGHT]
        self.unequal_weights: dict[str, list[int]] = {}
        """By the module that they belong to."""
        for number in self.weights:
            if not evidence[number].is_equal:
                self.unequal_weights.setdefault(parent_of(index[number].name), []).append(number)

    def counts(self, number: int) -> Floats:
        """Each rank's number of elements, at this step."""
        return self._shards[f.COUNT][:, number]

    def squares(self, number: int) -> Floats:
        return self._shards[f.SQUARES][:, number]

    def gradient_of(self, number: int) -> Evidence | None:
        gradient = self.index.gradient_of(number)
        return None if gradient is None else self.evidence.get(gradient)

    def output_of(self, weight: RowSpec) -> int | None:
        """The row of the output of the weight's module, if there is evidence of it."""
        number = self.index.find(RowKey(kinds.ACTIVATION, parent_of(weight.name), weight.stage))
        return number if number in self.evidence else None

    def looks_sharded(self, number: int) -> bool:
        """Whether it differs between the ranks, and its gradient does not show a partial sum."""
        gradient = self.gradient_of(number)
        is_term = gradient is not None and gradient.is_equal and gradient.is_telling
        return not (self.evidence[number].is_equal or is_term)
