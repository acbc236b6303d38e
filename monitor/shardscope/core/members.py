"""A row's *members*: the heads of an attention, or the experts of a layer.

Each member has a count, a sum and a maximum. Those merge across passes and ranks like a row's
fields, and in the end give one value for the member.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping

import numpy as np

from shardscope.core import kinds, reduction
from shardscope.core.table import MEMBER_FIELDS, Floats, Mask, Table, grown
from shardscope_hooks import fields as f

Members = Mapping[int, Table]
"""Some rows' members by number, by the number of the row. The sum is of an expert's tokens for
``expert_load``, of the values for attention, and else of the squares."""


def table_of(counts: Floats, sums: Floats, maxima: Floats | None = None, first: int = 0) -> Table:
    """Members from the number ``first`` on. A NaN shows in the sum alone, as gloo needs it to."""
    table = Table.blank(MEMBER_FIELDS, first + len(counts))
    table[f.COUNT][first:], table[f.SUM][first:] = counts, sums
    table[f.MAX][first:] = np.fmax(-sys.float_info.max, np.nan if maxima is None else maxima)
    return table


def is_held(table: Table) -> Mask:
    """The members that a rank has, whether or not they have had any element."""
    return table[f.MAX] > -np.inf


def add(members: dict[int, Table], row: int, more: Table) -> None:
    """Merge further values into a row's members. Calls may differ in how many they have."""
    if row in members:
        count = max(len(members[row]), len(more))
        both = np.stack([padded(table, count).values for table in (members[row], more)])
        more = reduction.merge(Table(MEMBER_FIELDS, both))
    members[row] = more


def padded(table: Table, count: int) -> Table:
    """The table with exactly so many members."""
    return Table(
        MEMBER_FIELDS, grown(table.values, count, Table.blank(MEMBER_FIELDS).values)[:count]
    )


def values_of(kind: str, table: Table) -> Floats:
    """Each member's value, or NaN for one without elements."""
    counts, sums = table[f.COUNT], table[f.SUM]
    if kind == kinds.EXPERT_LOAD:
        return sums
    with np.errstate(all="ignore"):
        means = np.where(counts > 0, sums / counts, np.nan)
    if kind == kinds.ATTENTION_LOGIT:
        return np.where(np.isnan(means), np.nan, table[f.MAX])
    return means if kind == kinds.ATTENTION_ENTROPY else np.sqrt(means)


def noun_of(kind: str) -> str:
    return "head" if kind in kinds.ATTENTION else "expert"


def title_of(kind: str) -> str:
    """What a member's value is."""
    titles = {kinds.EXPERT_LOAD: "tokens", kinds.ATTENTION_LOGIT: "max"}
    return titles.get(kind, "mean" if kind == kinds.ATTENTION_ENTROPY else "rms")
