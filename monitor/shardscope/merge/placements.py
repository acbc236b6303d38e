"""Keep each row's tensor-parallel placement up to date, as the steps bring evidence."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import parent_of
from shardscope.core.rows import Clue, RowIndex, RowKey, RowSpec, changed_places
from shardscope.core.steps import RunRows
from shardscope.core.table import Ints, Table
from shardscope.merge import decisions
from shardscope.merge.comparison import Evidence, compare_ranks
from shardscope.merge.decisions import ResolvedPlacement, RowFacts
from shardscope.merge.surroundings import RunContext, StageEvidence, Surroundings


class PlacementResolver:
    """The resolver keeps a decision once it is settled, so that drifting replicas stay replicas."""

    def __init__(self) -> None:
        self.resolved: tuple[ResolvedPlacement | None, ...] = ()
        """Each row's placement. It is None without tensor parallelism, or before any evidence."""
        self.version = 0
        """A counter that grows whenever ``resolved`` changes."""
        self._index = RowIndex()
        self._evidence: dict[int, Evidence] = {}
        """Each row's latest evidence. A settled row's is not updated."""
        self._unsettled: Ints = np.zeros(0, np.int64)
        """The undecided rows, in order of execution: a tensor comes before those that inherit."""
        self._compared = self._unsettled
        """The undecided rows and their gradients."""

    def review(self, rows: RunRows, shards: Table, context: RunContext) -> None:
        """Weigh one step's values, given as ``[tensor-parallel rank, row]``."""
        has_news = rows.index.version != self._index.version
        if has_news:
            self._take_new_rows(rows, has_tp=len(shards) > 1)
        if len(self._unsettled) and (self._compare(shards) or has_news):
            self._decide(rows, shards, context)

    def _take_new_rows(self, rows: RunRows, has_tp: bool) -> None:
        resolved = [*self.resolved, *[None] * (len(rows.index) - len(self.resolved))]
        changed = changed_places(self._index.specs, rows.index.specs)
        for number in changed:
            if number < len(self._index):
                old, new = self._index[number], rows.index[number]
                if (old.hint, old.carried_size) != (new.hint, new.carried_size):
                    resolved[number] = None
        self._index = rows.index
        self.resolved = tuple(resolved)
        self.version += 1
        if has_tp:
            candidates = np.union1d(self._unsettled, np.array(changed, np.int64))
            self._list_unsettled(candidates[np.argsort(rows.position[candidates])].tolist())

    def _list_unsettled(self, candidates: list[int]) -> None:
        unsettled = [number for number in candidates if not _is_settled(self.resolved[number])]
        gradients = [row for row in map(self._index.gradient_of, unsettled) if row is not None]
        self._unsettled = np.array(unsettled, np.int64)
        self._compared = np.array(sorted({*unsettled, *gradients}), np.int64)

    def _compare(self, shards: Table) -> bool:
        """Take in the evidence of the rows that have values. Returns whether any has changed."""
        table = shards.at(slice(None), self._compared)
        is_seen = table.has_elements().any(axis=0) & ~table.is_missed().any(axis=0)
        numbers = self._compared[is_seen].tolist()
        if not numbers:
            return False
        dtypes = [self._index[number].dtype for number in numbers]
        found = compare_ranks(table.at(slice(None), is_seen), dtypes)
        distinct: dict[Evidence, Evidence] = {}  # Thousands of rows have the same.
        has_changed = False
        for number, evidence in zip(numbers, found, strict=True):
            has_changed |= self._evidence.get(number) != evidence
            self._evidence[number] = distinct.setdefault(evidence, evidence)
        return has_changed

    def _decide(self, rows: RunRows, shards: Table, context: RunContext) -> None:
        @functools.cache
        def surroundings(stage: int) -> Surroundings:
            """Surroundings are built on demand: that visits all rows, and few claims need it."""
            numbers = rows.order[rows.traits["stage"][rows.order] == stage].tolist()
            seen = [number for number in numbers if number in self._evidence]
            return Surroundings(StageEvidence(self._index, seen, self._evidence, shards), context)

        resolved, ranks = list(self.resolved), len(shards)
        distinct: dict[ResolvedPlacement, ResolvedPlacement] = {}
        for number in self._unsettled.tolist():
            spec, evidence = self._index[number], self._evidence.get(number)
            if evidence is None:
                if spec.hint is not None:
                    resolved[number] = decisions.as_claimed(spec.hint, ranks, is_settled=False)
                continue
            parent = self._parent_of(spec)
            inherited = None if parent is None else resolved[parent]
            if inherited is None:
                gradient_row = self._index.gradient_of(number)
                gradient = None if gradient_row is None else self._evidence.get(gradient_row)
                facts = RowFacts(number, spec, evidence, gradient, surroundings)
                decision = decisions.decide(facts)
            else:
                is_summed_later = self._is_summed_later(spec, resolved)
                decision = decisions.derive(inherited, spec, evidence, is_summed_later)
            resolved[number] = distinct.setdefault(decision, decision)
        if tuple(resolved) != self.resolved:
            self.resolved = tuple(resolved)
            self.version += 1
        self._list_unsettled(self._unsettled.tolist())

    def _is_summed_later(self, spec: RowSpec, resolved: Sequence[ResolvedPlacement | None]) -> bool:
        """Whether a row is the gradient of a whole tensor with that clue, or of its weights."""
        key = spec.parent_key
        if key is None or spec.kind not in kinds.GRADIENTS:
            return False
        if spec.kind == kinds.WEIGHT_GRAD:
            key = RowKey(kinds.ACTIVATION, parent_of(spec.name), spec.stage)
        tensor = self._index.find(key)
        if tensor is None or not self._index[tensor].clues & Clue.HAS_GRADIENT_SUMMED:
            return False
        placement = resolved[tensor]
        return placement is not None and not any(placement.classes)

    def _parent_of(self, spec: RowSpec) -> int | None:
        """The row whose placement a row inherits, unless the claims on the two differ."""
        parent = None if spec.parent_key is None else self._index.find(spec.parent_key)
        if parent is None or spec.carried_size:
            return None
        claim = self._index[parent].hint
        if spec.hint is None:
            return parent
        is_inherited = claim is not None and claim.inherited_by(spec.kind)[:2] == spec.hint[:2]
        return parent if is_inherited else None


def _is_settled(resolved: ResolvedPlacement | None) -> bool:
    return resolved is not None and resolved.is_settled
