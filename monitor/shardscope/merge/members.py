"""Merge the heads and the experts of rows along the model axes, and give each its value."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from shardscope.core import kinds, members, reduction
from shardscope.core.members import Members
from shardscope.core.placement import Source
from shardscope.core.rows import RowIndex, RowSpec
from shardscope.core.table import MEMBER_FIELDS, Floats, Ints, Table
from shardscope_hooks import fields as f

_MAY_BE_TERMS = (
    "tensor-parallel ranks give different outputs for as many tokens of one expert, so they may be"
    " the terms of a sum; if they are not, pass placements={'expert_output:*': 'sharded'}"
)
_UNCLEAR_EXPERTS = "its experts' weights are left out, so one number may stand for several experts"
_OF_MEMBERS = (kinds.EXPERT_LOAD, kinds.EXPERT_OUTPUT)
"""The kinds whose statistics are taken of their members' values."""


def doubts(by_rank: Members, index: RowIndex, reasons: Mapping[int, str]) -> dict[int, str]:
    """Why some rows of ``expert_output`` have no value, given the ``reasons`` of other rows."""
    found = {}
    for number, table in by_rank.items():
        spec = index[number]
        if spec.kind != kinds.EXPERT_OUTPUT:
            continue
        if spec.hint is not None and spec.hint.source <= Source.MEGATRON:
            continue
        unclear = (index[other] for other in reasons if index[other].kind == kinds.WEIGHT)
        if any(weight.name.startswith(f"{spec.name}.") for weight in unclear):
            found[number] = _UNCLEAR_EXPERTS
        elif _may_be_terms(table):
            found[number] = _MAY_BE_TERMS
    return found


def _may_be_terms(by_rank: Table) -> bool:
    """Whether ranks that share experts have the same counts for all, and other values for some."""
    has_tokens = by_rank.has_elements()
    is_shared = has_tokens.sum(axis=0) > 1
    spreads = []
    for field in (f.COUNT, f.SUM):
        values = np.where(has_tokens, by_rank[field], np.nan)[:, is_shared]
        with np.errstate(invalid="ignore"):
            spreads.append(np.fmax.reduce(values) > np.fmin.reduce(values) * (1 + 1e-5))
    counts_differ, sums_differ = spreads
    return bool(sums_differ.any() and not counts_differ.any())


def merge_members(
    by_rank: Members, index: RowIndex, classes: Ints, row_of: Ints, logged: Table
) -> dict[int, Floats]:
    """Return the members' values by logged row, and complete the rows that are made of those.

    ``by_rank`` has the members of the index's rows, as ``[tensor-parallel rank, member]``. Until
    here, a row of ``expert_load`` has held the statistics of its router's scores. Those show
    whether tensor-parallel ranks have routed the same tokens, which equal counts would not.
    """
    has_value = logged.has_elements()
    merged: dict[int, Table] = {}
    kind_of = {}
    for number, table in by_rank.items():
        row, spec = int(row_of[number]), index[number]
        if row >= 0 and has_value[row] and not spec.carried_size:
            members.add(merged, row, _merge_shards(spec, table, classes[:, number]))
            kind_of[row] = spec.kind

    by_row = {}
    for row, table in merged.items():
        values = members.values_of(kind_of[row], table)
        if kind_of[row] in _OF_MEMBERS:
            logged.put_values(row, values[table.has_elements()])
        elif not _are_complete(kind_of[row], table[f.COUNT], logged[f.COUNT][row]):
            continue
        by_row[row] = values
    return by_row


def _merge_shards(spec: RowSpec, by_rank: Table, classes: Ints) -> Table:
    """Count each class of ranks once. Some of its ranks may not have run the module."""
    shards = []
    for first in sorted(set(classes.tolist())):
        copies = by_rank.at(classes == first)
        # As for the row itself, a non-finite copy beats a finite one.
        shards.append(copies.at((copies[f.COUNT] + abs(copies[f.SUM])).sum(axis=1).argmax()))
    if spec.kind in kinds.ATTENTION:  # Each rank numbers its own heads from 0.
        heads = [shard.values[members.is_held(shard)] for shard in shards]
        return Table(MEMBER_FIELDS, np.concatenate(heads))
    return reduction.merge(Table(MEMBER_FIELDS, np.stack([shard.values for shard in shards])))


def _are_complete(kind: str, counts: Floats, count_of_row: float) -> bool:
    """Whether the members have all of their row's elements, and a stack's experts equal parts."""
    is_even = kind in kinds.ATTENTION or counts.min() == counts.max()
    return bool(counts.sum() == count_of_row and is_even)
