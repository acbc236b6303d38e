"""Decide each row's tensor-parallel placement: by a hint, by inheritance, or by comparison."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.placement import Placement, PlacementHint, Source
from shardscope.core.rows import RowSpec
from shardscope.core.steps import RunRows
from shardscope.core.table import Mask, Table
from shardscope_hooks import fields as f

_EQUAL = 1e-6  # Replicas may have been summed by different kernels.
# Replicas may have been computed by kernels that do not repeat, and differ in the last place.
_ALIKE = {"float64": 1e-5, "float32": 1e-5, "float16": 2**-10}
_ALIKE_OTHERWISE = 2**-7

_PARTIAL_SUM = "it is a partial sum, whose max, min and norm say nothing about the whole sum's"
_UNEQUAL_WHOLES = (
    "it differs between tensor-parallel ranks but cannot be a shard, like a partial sum"
)
_UNEQUAL_REPLICAS = (
    "it should be replicated but differs between tensor-parallel ranks, like a partial sum"
)
_UNMATCHED_CALLS = (
    "its module is called in several places, which are not the same on all tensor-parallel ranks;"
    " give each place a module of its own, or pass placements="
)


class ResolvedPlacement(NamedTuple):
    placement: Placement
    source: Source
    is_settled: bool = True
    """If not, the next step's evidence decides anew."""
    reason: str = _PARTIAL_SUM
    """Why the row is left out, if it is partial."""

    @property
    def is_assumed(self) -> bool:
        return self.source is Source.COMPARISON and self.placement is Placement.SHARDED


class _Evidence(NamedTuple):
    """What comparing one row across the tensor-parallel ranks shows."""

    is_seen: bool
    is_on_all_ranks: bool
    is_finite: bool
    is_varied: bool
    is_equal: bool
    is_alike: bool
    """Equal but for the rounding of its dtype."""


class PlacementResolver:
    """Keeps a decision once there is evidence, so that drifting replicas stay replicas."""

    def __init__(self) -> None:
        self.resolved: tuple[ResolvedPlacement | None, ...] = ()
        """For each row. None without tensor parallelism, or before there is any evidence."""
        self.version = 0
        """Grows whenever ``resolved`` changes."""
        self._rows_version = -1
        self._hints: list[PlacementHint | None] = []
        self._compared: dict[int, ResolvedPlacement] = {}
        self._unsettled: list[int] = []
        """In order of execution, so that a tensor comes before the rows that inherit from it."""

    def review(self, rows: RunRows, shards: Table) -> None:
        """Weigh one step's values, given as ``[tensor-parallel rank, row]``."""
        if rows.index.version != self._rows_version:
            self._take_new_rows(rows, has_tp=len(shards) > 1)
        if not self._unsettled:
            return
        dtypes = [rows.index[number].dtype for number in self._unsettled]
        evidence = _compare_ranks(shards.at(slice(None), self._unsettled), dtypes)
        resolved = list(self.resolved)
        for number, own in zip(self._unsettled, evidence, strict=True):
            if own.is_seen or resolved[number] is None:
                resolved[number] = self._resolve(number, rows, resolved, own)
        self._unsettled = [n for n in self._unsettled if not _is_settled(resolved[n])]
        if tuple(resolved) != self.resolved:
            self.resolved = tuple(resolved)
            self.version += 1

    def where(self, placement: Placement) -> Mask:
        return np.array(
            [own is not None and own.placement is placement for own in self.resolved], bool
        )

    def _take_new_rows(self, rows: RunRows, has_tp: bool) -> None:
        hints = [spec.hint for spec in rows.index]
        has_new_hints = hints[: len(self._hints)] != self._hints
        self._hints = hints
        self._rows_version = rows.index.version
        self.resolved += (None,) * (len(hints) - len(self.resolved))
        self.version += 1
        if has_tp:
            order = rows.order.tolist()
            self._unsettled = [
                n for n in order if has_new_hints or not _is_settled(self.resolved[n])
            ]

    def _resolve(
        self,
        number: int,
        rows: RunRows,
        resolved: list[ResolvedPlacement | None],
        evidence: _Evidence,
    ) -> ResolvedPlacement | None:
        spec = rows.index[number]
        parent = None if spec.parent_key is None else rows.index.find(spec.parent_key)
        hint = spec.hint
        if hint is None and parent is not None:
            inherited = resolved[parent]
            if inherited is not None and (inherited.is_settled or rows.index[parent].hint):
                hint = PlacementHint(inherited.placement, inherited.source).inherited_by(spec.kind)
        if hint is not None:
            return _check_hint(hint, spec, evidence)

        if number in self._compared:
            return self._compared[number]
        if not evidence.is_seen:
            return None
        # A row that will inherit a placement is compared only until its parent has one.
        result = _from_comparison(spec, evidence, may_settle=parent is None)
        if result.is_settled:
            self._compared[number] = result
        return result


def _check_hint(hint: PlacementHint, spec: RowSpec, evidence: _Evidence) -> ResolvedPlacement:
    """A replicated tensor's gradient is partial if its all-reduce comes later, or never."""
    may_be_partial = spec.kind in (*kinds.FLOWING, kinds.WEIGHT_GRAD)
    is_in_doubt = hint.placement is Placement.REPLICATED and hint.source is not Source.USER
    if not (may_be_partial and is_in_doubt):
        return ResolvedPlacement(*hint)
    if evidence.is_finite and not evidence.is_alike:
        return ResolvedPlacement(Placement.PARTIAL, Source.COMPARISON, False, _UNEQUAL_REPLICAS)
    return ResolvedPlacement(*hint, is_settled=evidence.is_finite and evidence.is_varied)


def _from_comparison(spec: RowSpec, evidence: _Evidence, may_settle: bool) -> ResolvedPlacement:
    if spec.call and not evidence.is_on_all_ranks:
        return ResolvedPlacement(Placement.PARTIAL, Source.COMPARISON, False, _UNMATCHED_CALLS)
    may_settle = may_settle and evidence.is_on_all_ranks
    if evidence.is_equal:
        is_settled = may_settle and evidence.is_varied
        return ResolvedPlacement(Placement.REPLICATED, Source.COMPARISON, is_settled)
    is_settled = may_settle and evidence.is_finite
    if spec.is_unsplit and evidence.is_on_all_ranks:
        return ResolvedPlacement(Placement.PARTIAL, Source.COMPARISON, is_settled, _UNEQUAL_WHOLES)
    return ResolvedPlacement(Placement.SHARDED, Source.COMPARISON, is_settled)


def _compare_ranks(shards: Table, dtypes: list[str]) -> list[_Evidence]:
    held = shards.has_elements()
    first_holder = shards.at(held.argmax(axis=0), np.arange(len(dtypes)))
    is_equal = shards.is_close(first_holder, _EQUAL)
    for field in (f.NANS, f.POSINFS, f.NEGINFS, f.MAX, f.NEGMIN):
        is_equal &= shards[field] == first_holder[field]
    tolerances = np.array([_ALIKE.get(dtype, _ALIKE_OTHERWISE) for dtype in dtypes])
    findings = [
        held.any(axis=0) & ~shards.is_missed().any(axis=0),
        held.all(axis=0),
        ~shards.is_nonfinite().any(axis=0),
        shards.is_varied().any(axis=0),
        is_equal.all(axis=0),
        (~held | shards.is_close(first_holder, tolerances)).all(axis=0),
    ]
    return [_Evidence(*own) for own in np.transpose(findings).tolist()]


def _is_settled(resolved: ResolvedPlacement | None) -> bool:
    return resolved is not None and resolved.is_settled
