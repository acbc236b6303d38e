"""Two ways to merge rows along the data axes and bring them to the logging rank."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from shardscope.core import reduction
from shardscope.core.table import Floats, Mask, RowValues, Table
from shardscope.exchange.network import Network
from shardscope_hooks import fields as f

GATHER_LIMIT = 4 << 20
"""The most bytes to gather into one rank. It lies between the two measured crossovers: a gather
takes more of the receiver's processor from about 1 MB, but finishes sooner until about 25 MB."""

Algorithm = Callable[[Network, RowValues, int], list[RowValues] | None]
"""A function that all ranks call together, with the number of replicas to keep apart, or 0.

The logging rank gets the values of all replicas together, and then those of each replica that is
kept apart, each as ``[model index, row of that data-parallel group]``.
"""


def choose(network: Network, values: RowValues, replicas: int) -> Algorithm:
    """Pick an algorithm. All ranks pick the same, since their tables are of one size."""
    is_small = (network.data.size - 1) * values.nbytes <= GATHER_LIMIT
    return by_gather if replicas or is_small else by_all_reduce


def by_gather(network: Network, values: RowValues, replicas: int) -> list[RowValues] | None:
    """Each data-parallel group's leader receives all tables of its group, and merges them."""
    packed = network.data.gather(_pack(values))
    if packed is None:
        return None
    stacks = [packed]
    if replicas:
        stacks += np.split(packed, replicas)
    merged = []
    for stack in stacks:
        copies = _unpack(stack, values)
        best = copies.scalars[f.PREFERENCE].max(axis=0)
        merged.append(reduction.reduce_axis(copies, _is_spare(copies.scalars, best)))
    return _to_logging_rank(network, merged)


def by_all_reduce(network: Network, values: RowValues, replicas: int) -> list[RowValues] | None:
    """Reduce the maxima, and then the sums. No rank receives more as replicas are added."""
    assert not replicas
    scalars, vectors = values.scalars, values.vectors
    local_maxima = [table.values[:, table.fields.maxima] for table in (scalars, vectors)]
    scalar_maxima, vector_maxima = _all_reduce(network.data.maximum, local_maxima)

    best = reduction.maximum_of(f.PREFERENCE, scalars.fields, scalar_maxima)
    is_spare = _is_spare(scalars, best)
    scalars = reduction.without_sums(scalars, is_spare)
    vectors = reduction.without_sums(vectors, is_spare[values.vector_rows])
    local_sums = [
        reduction.summands(scalars, scalar_maxima),
        reduction.summands(vectors, vector_maxima),
    ]
    scalar_sums, vector_sums = _all_reduce(network.data.total_at_root, local_sums)

    if not network.leads_data_group:
        return None
    scalars = reduction.joined(scalars.fields, scalar_sums, scalar_maxima)
    vectors = reduction.joined(vectors.fields, vector_sums, vector_maxima)
    return _to_logging_rank(network, [RowValues(scalars, vectors, values.vector_rows)])


def _is_spare(table: Table, best: Floats) -> Mask:
    """Where a rank's copy is not counted, because another rank's is preferred."""
    preference = table[f.PREFERENCE]
    return (preference < best) | np.isneginf(preference)


def _all_reduce(collective: Callable[[Floats], Floats], pair: list[Floats]) -> list[Floats]:
    """Reduce two arrays in one collective."""
    first, second = pair
    flat = collective(np.concatenate([first.ravel(), second.ravel()]))
    return [flat[: first.size].reshape(first.shape), flat[first.size :].reshape(second.shape)]


def _to_logging_rank(network: Network, merged: list[RowValues]) -> list[RowValues] | None:
    packed = network.model.gather(np.stack([_pack(values) for values in merged]))
    if packed is None:
        return None
    return [_unpack(packed[:, index], like) for index, like in enumerate(merged)]


def _pack(values: RowValues) -> Floats:
    if not len(values.vectors):
        return values.scalars.values.ravel()
    return np.concatenate([values.scalars.values.ravel(), values.vectors.values.ravel()])


def _unpack(packed: Floats, like: RowValues) -> RowValues:
    """Undo :func:`_pack` for each rank of ``[rank, packed]``."""
    cut = like.scalars.values.size
    scalars = packed[:, :cut].reshape(len(packed), *like.scalars.values.shape)
    vectors = packed[:, cut:].reshape(len(packed), *like.vectors.values.shape)
    return RowValues(
        Table(like.scalars.fields, scalars), Table(like.vectors.fields, vectors), like.vector_rows
    )
