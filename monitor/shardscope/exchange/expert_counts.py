"""Add up each expert's tokens over the data axes, and bring the counts to the logging rank.

The statistics of a rank's counts say nothing about their sum's, so the counts themselves are sent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from shardscope.core.rows import RowIndex
from shardscope.core.table import ExpertCounts, Floats, Ints
from shardscope.exchange.network import Network


def gather_counts(
    network: Network, sizes: Mapping[int, int], own: ExpertCounts, replicas: int
) -> list[ExpertCounts] | None:
    """All ranks call this together, with the number of replicas to keep apart, or 0.

    ``sizes`` has the number of experts for each of the data-parallel group's rows that has any.
    The logging rank gets each group's counts, as ``[all replicas and then each, expert]``.
    """
    places = _places(sizes)
    packed = np.zeros(max(sum(sizes.values()), 1))
    for number, counts in own.items():
        packed[places[number]][: len(counts)] = counts
    totals = _add_up(network, packed, replicas)
    if totals is None:
        return None
    header = np.array([len(sizes), *sizes.keys(), *sizes.values()], np.float64)
    messages = network.model.gather_bytes(header.tobytes() + totals.tobytes())
    return None if messages is None else [_decode(own, 1 + replicas) for own in messages]


def align(
    groups: Sequence[ExpertCounts], index: RowIndex, numbers: Sequence[Ints], tp: int, part: int
) -> ExpertCounts:
    """One part of what was gathered, by the run's rows, as ``[tensor-parallel rank, expert]``.

    ``numbers`` has, for each group, the run's number of each of its rows.
    """
    aligned: dict[int, Floats] = {}
    for model_index, group in enumerate(groups):
        for own_number, counts in group.items():
            number = int(numbers[model_index][own_number])
            by_rank = aligned.setdefault(number, np.zeros((tp, index[number].experts)))
            by_rank[model_index % tp, : counts.shape[1]] = counts[part]
    return aligned


def _add_up(network: Network, packed: Floats, replicas: int) -> Floats | None:
    """The leader of a data-parallel group gets the sum of all, and then each replica's."""
    if not replicas:
        total = network.data.total_at_root(packed)
        return total[None] if network.leads_data_group else None
    by_rank = network.data.gather(packed)
    if by_rank is None:
        return None
    return np.stack([own.sum(axis=0) for own in (by_rank, *np.split(by_rank, replicas))])


def _decode(message: bytes, parts: int) -> ExpertCounts:
    values = np.frombuffer(message, np.float64)
    header_size = 1 + 2 * int(values[0])
    numbers, sizes = values[1:header_size].astype(np.int64).reshape(2, -1).tolist()
    totals = values[header_size:].reshape(parts, -1)
    places = _places(dict(zip(numbers, sizes, strict=True)))
    return {number: totals[:, place] for number, place in places.items()}


def _places(sizes: Mapping[int, int]) -> dict[int, slice]:
    places, start = {}, 0
    for number, size in sizes.items():
        places[number] = slice(start, start + size)
        start += size
    return places
