"""Work out which of the ranks' rows make up each row of the one-process model."""

from __future__ import annotations

import collections
import types
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import module_of
from shardscope.core.placement import DataPlacement
from shardscope.core.report import Tags
from shardscope.core.rows import Row, RowSpec, Treatment, changed_places
from shardscope.core.steps import RunRows
from shardscope.core.table import Ints, grown
from shardscope.merge.decisions import ResolvedPlacement

_Owner = tuple[bool, str]


@dataclass(frozen=True)
class LoggedRows:
    """The rows of the one-process model, in order of execution."""

    tags: Tags
    row_of: Ints
    """The logged row that each row of the run's index is a part of, or -1."""

    @property
    def rows(self) -> Sequence[Row]:
        return self.tags.rows

    def parts_of(self, row: int) -> list[int]:
        return np.flatnonzero(self.row_of == row).tolist()


class Findings(NamedTuple):
    """What merging has found out about the rows of the run's index, by their numbers."""

    resolved: Sequence[ResolvedPlacement | None] = ()
    reasons: Mapping[int, str] = types.MappingProxyType({})
    tied_copies: frozenset[int] = frozenset()
    whole_over_cp: frozenset[int] = frozenset()
    logged_kinds: frozenset[str] = frozenset()


class RowNamer:
    """The namer builds the logged rows, looking again only at rows that are new or changed."""

    def __init__(self, stats: Sequence[str]) -> None:
        self._stats = stats
        self._specs: Sequence[RowSpec] = ()
        self._findings = Findings()
        """The rows and the findings of the last call."""
        self._last_stages: dict[_Owner, tuple[bool, int]] = {}
        """Whether each module and weight is more than a placeholder, and its last stage."""
        self._ids: dict[str, dict[str, int]] = collections.defaultdict(dict)
        """The ids of the logged rows, by kind and name."""
        self._by_id: list[Row] = []
        self._id_of: Ints = np.zeros(0, np.int64)
        """The id of the logged row that each row of the run's index is a part of, or -1."""
        self._tags = Tags((), self._id_of, stats)

    def name(self, rows: RunRows, findings: Findings) -> LoggedRows:
        before, specs = self._findings, rows.index.specs
        changed = {*changed_places(self._specs, specs)}
        changed.update(changed_places(before.resolved, findings.resolved))
        changed.update(number for number, _ in findings.reasons.items() - before.reasons.items())
        changed.update(findings.whole_over_cp ^ before.whole_over_cp)
        changed.update(self._assign_ids(rows, findings))
        self._specs, self._findings = specs, findings

        in_order = rows.order[self._id_of[rows.order] >= 0]
        ids = self._id_of[in_order]
        is_changed = np.zeros(len(self._by_id) + 1, bool)  # The last is for an id of -1.
        is_changed[self._id_of[list(changed)]] = True
        parts: dict[int, list[int]] = collections.defaultdict(list)
        for number in in_order[is_changed[ids]].tolist():
            parts[int(self._id_of[number])].append(number)
        shared_tuples: dict[tuple[int, ...], tuple[int, ...]] = {}  # Thousands have the same.
        for row_id, numbers in parts.items():
            stages = tuple(sorted({rows.pipeline_rank[specs[n].stage] for n in numbers}))
            stages = shared_tuples.setdefault(stages, stages)
            self._by_id[row_id] = self._describe(self._by_id[row_id].name, numbers, stages)

        if np.bincount(ids).max(initial=0) > 1:  # A row stands where its first part does.
            ids = ids[np.sort(np.unique(ids, return_index=True)[1])]
        by_id = tuple(self._by_id)
        if not (np.array_equal(ids, self._tags.ids) and by_id == self._tags.by_id):
            self._tags = Tags(by_id, ids, self._stats, self._tags)
        place_of = np.full(len(is_changed), -1)
        place_of[ids] = np.arange(len(ids))
        return LoggedRows(self._tags, place_of[self._id_of])

    def _assign_ids(self, rows: RunRows, findings: Findings) -> Sequence[int]:
        """Give ids to the new rows, or to all if an old name may have changed. Return which."""
        specs, tied_copies = rows.index.specs, findings.tied_copies
        copies = {(specs[number].name, specs[number].stage) for number in tied_copies}
        numbers = range(len(self._specs), len(specs))
        if tied_copies != self._findings.tied_copies:
            self._last_stages, numbers = {}, range(len(specs))
        has_new_stages = self._note_stages([specs[number] for number in numbers], copies)
        if has_new_stages or findings.logged_kinds != self._findings.logged_kinds:
            numbers = range(len(specs))

        self._id_of = grown(self._id_of, len(specs), -1)
        for number in numbers:
            spec, name = specs[number], None
            if spec.kind in findings.logged_kinds and not _is_of_copy(spec, copies):
                name = _logged_name(spec, self._last_stages)
            self._id_of[number] = -1 if name is None else self._id_for(spec.kind, name)
        return numbers

    def _note_stages(self, specs: Sequence[RowSpec], copies: Collection[tuple[str, int]]) -> bool:
        """Note each owner's last stage, and return whether any has changed. Placeholders yield."""
        has_changed = False
        for spec in specs:
            if not (_keeps_its_name(spec) or _is_of_copy(spec, copies)):
                candidate = (spec.treatment is not Treatment.PLACEHOLDER, spec.stage)
                if self._last_stages.setdefault(_owner(spec), candidate) < candidate:
                    self._last_stages[_owner(spec)] = candidate
                    has_changed = True
        return has_changed

    def _id_for(self, kind: str, name: str) -> int:
        row_id = self._ids[kind].setdefault(name, len(self._by_id))
        if row_id == len(self._by_id):
            self._by_id.append(Row(kind, name))
        return row_id

    def _describe(self, name: str, numbers: list[int], pipeline_ranks: tuple[int, ...]) -> Row:
        first, findings = self._specs[numbers[0]], self._findings
        placement, source = _describe_placements([findings.resolved[n] for n in numbers])
        data = first.data_placement
        if numbers[0] in findings.whole_over_cp:
            data = DataPlacement.REPLICATED_OVER_CP
        reason = next((findings.reasons[n] for n in numbers if n in findings.reasons), "")
        return Row(
            first.kind, name, first.dtype, pipeline_ranks, placement, source, data.value, reason
        )


def _is_of_copy(spec: RowSpec, copies: Collection[tuple[str, int]]) -> bool:
    return kinds.belongs_to_weight(spec.kind) and (spec.name, spec.stage) in copies


def _keeps_its_name(spec: RowSpec) -> bool:
    """Whether a row needs no stage in its name. Only a module's first stage watches its input."""
    return spec.treatment is Treatment.ADDITIVE or spec.kind in kinds.INPUTS


def _owner(spec: RowSpec) -> _Owner:
    """The module or the weight that a row belongs to."""
    return spec.kind in kinds.FLOWING, module_of(spec.name)


def _logged_name(spec: RowSpec, last_stages: Mapping[_Owner, tuple[bool, int]]) -> str | None:
    """A row's logged name, or None if its module's output is really a later stage's."""
    if _keeps_its_name(spec) or last_stages[_owner(spec)][1] == spec.stage:
        return spec.name
    if spec.kind in kinds.FLOWING:
        return None
    return f"{spec.name}@stage{spec.stage}"


def _describe_placements(resolved: list[ResolvedPlacement | None]) -> tuple[str, str]:
    """The placement of a logged row's parts, and its weakest source, in words."""
    known = [part for part in resolved if part is not None]
    if not known:
        return "", ""
    words = dict.fromkeys(part.description for part in known)
    text = " in some calls, ".join(words)
    if len(words) > 1:
        text += " in others"
    return text, max(part.source for part in known).label
