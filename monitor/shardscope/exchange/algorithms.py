"""Two ways to merge rows along the data axes and bring them to the logging rank."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core import reduction
from shardscope.core.table import Floats, Ints, Mask, Table
from shardscope.exchange.network import Network
from shardscope_hooks import fields as f

GATHER_LIMIT = 4 << 20
"""The most bytes to gather into one rank. It lies between the two measured crossovers: a gather
takes more of the receiver's processor from about 1 MB, but finishes sooner until about 25 MB."""


class GroupTables(NamedTuple):
    """A data-parallel group's rows, and further tables whose lines each belong to one of those."""

    tables: tuple[Table, ...]
    """The scalars of all rows, the vectors of a few, and the members of a few."""
    rows: tuple[Ints, ...]
    """For each table, the row that each line belongs to."""

    @property
    def scalars(self) -> Table:
        return self.tables[0]

    @property
    def nbytes(self) -> int:
        return sum(table.values.nbytes for table in self.tables)

    def with_tables(self, tables: Iterable[Table]) -> GroupTables:
        return GroupTables(tuple(tables), self.rows)


Algorithm = Callable[[Network, GroupTables, int], list[GroupTables] | None]
"""A function that all ranks call together, with the number of replicas to keep apart, or 0.

The logging rank gets the values of all replicas together, and then those of each replica that is
kept apart, each as ``[model index, line of that data-parallel group]``.
"""


def choose(network: Network, local: GroupTables, replicas: int) -> Algorithm:
    """Pick an algorithm. All ranks pick the same, since their tables are of one size."""
    is_small = (network.data.size - 1) * local.nbytes <= GATHER_LIMIT
    return by_gather if replicas or is_small else by_all_reduce


def by_gather(network: Network, local: GroupTables, replicas: int) -> list[GroupTables] | None:
    """Each data-parallel group's leader receives all tables of its group, and merges them."""
    packed = network.data.gather(_pack(local))
    if packed is None:
        return None
    stacks = [packed]
    if replicas:
        stacks += np.split(packed, replicas)
    merged = []
    for stack in stacks:
        copies = _unpack(stack, local)
        is_spare = _is_spare(copies.scalars, copies.scalars[f.PREFERENCE].max(axis=0))
        tables = zip(copies.tables, local.rows, strict=True)
        merged.append(
            local.with_tables(reduction.merge(table, is_spare[:, rows]) for table, rows in tables)
        )
    return _to_logging_rank(network, merged)


def by_all_reduce(network: Network, local: GroupTables, replicas: int) -> list[GroupTables] | None:
    """Reduce the maxima, and then the sums. No rank receives more as replicas are added."""
    assert not replicas
    local_maxima = [table.values[:, table.fields.maxima] for table in local.tables]
    maxima = _all_reduce(network.data.maximum, local_maxima)

    best = reduction.maximum_of(f.PREFERENCE, local.scalars.fields, maxima[0])
    is_spare = _is_spare(local.scalars, best)
    local_sums = []
    for table, rows, table_maxima in zip(local.tables, local.rows, maxima, strict=True):
        counted = reduction.without_sums(table, is_spare[rows])
        local_sums.append(reduction.summands(counted, table_maxima))
    sums = _all_reduce(network.data.total_at_root, local_sums)

    if not network.leads_data_group:
        return None
    all_fields = [table.fields for table in local.tables]
    merged = local.with_tables(map(reduction.joined, all_fields, sums, maxima))
    return _to_logging_rank(network, [merged])


def _is_spare(table: Table, best: Floats) -> Mask:
    """Where a rank's copy is not counted, because another rank's is preferred."""
    preference = table[f.PREFERENCE]
    return (preference < best) | np.isneginf(preference)


def _all_reduce(collective: Callable[[Floats], Floats], arrays: list[Floats]) -> list[Floats]:
    """Reduce several arrays in one collective."""
    return _split(collective(np.concatenate([array.ravel() for array in arrays])), arrays)


def _to_logging_rank(network: Network, merged: list[GroupTables]) -> list[GroupTables] | None:
    packed = network.model.gather(np.stack([_pack(tables) for tables in merged]))
    if packed is None:
        return None
    return [_unpack(packed[:, index], like) for index, like in enumerate(merged)]


def _pack(group: GroupTables) -> Floats:
    arrays = [table.values.ravel() for table in group.tables if len(table)]
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def _unpack(packed: Floats, like: GroupTables) -> GroupTables:
    """Undo :func:`_pack` for each rank of ``[rank, packed]``."""
    arrays = _split(packed, [table.values for table in like.tables])
    return like.with_tables(map(Table, [table.fields for table in like.tables], arrays))


def _split(packed: Floats, like: Sequence[Floats]) -> list[Floats]:
    """Split the last axis into arrays with the shapes of some others."""
    arrays, start = [], 0
    for other in like:
        part = packed[..., start : start + other.size]
        arrays.append(part.reshape(*packed.shape[:-1], *other.shape))
        start += other.size
    return arrays
