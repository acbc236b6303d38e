"""Work out which of the ranks' rows make up each row of the one-process model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.core import kinds
from shardscope.core.patterns import module_of
from shardscope.core.placement import DataPlacement
from shardscope.core.rows import Row, RowIndex, RowSpec, Treatment
from shardscope.core.steps import RunRows
from shardscope.core.table import Ints
from shardscope.merge.decisions import ResolvedPlacement


@dataclass(frozen=True)
class LoggedRows:
    """The rows of the one-process model, in order of execution."""

    rows: tuple[Row, ...]
    row_of: Ints
    """For each row of the run's index, the logged row that it is a part of, or -1."""

    def parts_of(self, row: int) -> list[int]:
        return np.flatnonzero(self.row_of == row).tolist()


def name_rows(
    rows: RunRows,
    logged_kinds: Collection[str],
    resolved: Sequence[ResolvedPlacement | None],
    reasons: Mapping[int, str],
    tied_copies: Collection[int],
    whole_over_cp: Collection[int],
) -> LoggedRows:
    index = rows.index
    copies = {(index[number].name, index[number].stage) for number in tied_copies}
    last_stages = _last_stages(index, copies)
    parts: dict[tuple[str, str], list[int]] = {}
    for number in rows.order.tolist():
        spec = index[number]
        if spec.kind in logged_kinds and not _is_of_copy(spec, copies):
            name = _logged_name(spec, last_stages)
            if name is not None:
                parts.setdefault((spec.kind, name), []).append(number)

    logged: list[Row] = []
    row_of = np.full(len(index), -1)
    shared_tuples: dict[tuple[int, ...], tuple[int, ...]] = {}  # Thousands of rows have the same.
    for (kind, name), numbers in parts.items():
        row_of[numbers] = len(logged)
        first = index[numbers[0]]
        pipeline_ranks = tuple(sorted({rows.pipeline_rank[index[n].stage] for n in numbers}))
        pipeline_ranks = shared_tuples.setdefault(pipeline_ranks, pipeline_ranks)
        placement, source = _describe_placements([resolved[number] for number in numbers])
        data = first.data_placement
        if numbers[0] in whole_over_cp:
            data = DataPlacement.REPLICATED_OVER_CP
        reason = next((reasons[number] for number in numbers if number in reasons), "")
        logged.append(
            Row(kind, name, first.dtype, pipeline_ranks, placement, source, data.value, reason)
        )
    return LoggedRows(tuple(logged), row_of)


def _is_of_copy(spec: RowSpec, copies: Collection[tuple[str, int]]) -> bool:
    return kinds.belongs_to_weight(spec.kind) and (spec.name, spec.stage) in copies


def _keeps_its_name(spec: RowSpec) -> bool:
    """Only the first stage that has a module watches its input, so inputs never compete."""
    return spec.treatment is Treatment.ADDITIVE or spec.kind in kinds.INPUTS


def _owner(spec: RowSpec) -> tuple[bool, str]:
    """The module or the weight that a row belongs to."""
    return spec.kind in kinds.FLOWING, module_of(spec.name)


def _last_stages(
    index: RowIndex, copies: Collection[tuple[str, int]]
) -> dict[tuple[bool, str], int]:
    """For each module and weight, the last stage that has it. A placeholder yields to any other."""
    best: dict[tuple[bool, str], tuple[bool, int]] = {}
    for spec in index:
        if not (_keeps_its_name(spec) or _is_of_copy(spec, copies)):
            candidate = (spec.treatment is not Treatment.PLACEHOLDER, spec.stage)
            best[_owner(spec)] = max(best.get(_owner(spec), candidate), candidate)
    return {owner: stage for owner, (_, stage) in best.items()}


def _logged_name(spec: RowSpec, last_stages: Mapping[tuple[bool, str], int]) -> str | None:
    """None for a module whose output in the one-process model is a later stage's."""
    if _keeps_its_name(spec) or last_stages[_owner(spec)] == spec.stage:
        return spec.name
    if spec.kind in kinds.FLOWING:
        return None
    return f"{spec.name}@stage{spec.stage}"


def _describe_placements(resolved: list[ResolvedPlacement | None]) -> tuple[str, str]:
    """The placement of a logged row's parts, and its weakest source, in words."""
    known = [own for own in resolved if own is not None]
    if not known:
        return "", ""
    words = dict.fromkeys(own.description for own in known)
    text = " in some calls, ".join(words)
    if len(words) > 1:
        text += " in others"
    return text, max(own.source for own in known).label
