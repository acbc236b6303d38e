"""Add up values element by element, where the terms' statistics say nothing about the sum's.

There are two such cases, and in both the values themselves are sent: small partial sums, such as a
norm's gradient under sequence parallelism, and each expert's count of tokens.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from shardscope.core import reduction
from shardscope.core.rows import RowIndex
from shardscope.core.table import ExpertCounts, Floats, Ints, RowValues, Table
from shardscope.exchange.network import Network
from shardscope_hooks import fields as f
from shardscope_hooks.devices import Device
from shardscope_hooks.kernels.base import Features, Histogram, Workspace
from shardscope_hooks.kernels.portable import TorchKernel


def gather_terms(
    network: Network, index: RowIndex, terms: Mapping[int, Floats], length: int
) -> Floats | None:
    """Gather the terms of partial sums. The data-parallel groups' leaders call this together.

    The logging rank gets ``[model index, clipped or unclipped, element]``. It has no unclipped
    terms if no rank has.
    """
    local_versions = max(map(len, terms.values()), default=1)
    [versions] = network.model.maximum(np.array([local_versions])).tolist()
    packed = np.zeros((versions, length), np.float32)
    for number, place in _term_places(index, range(len(index))).items():
        if number in terms:
            packed[:, place] = terms[number]
    gathered = network.model.gather(packed)
    return None if gathered is None else gathered.astype(np.float64)


def add_up_terms(gathered: Floats, index: RowIndex, numbers: Sequence[Ints]) -> dict[int, Floats]:
    """The sums, by the run's rows. ``numbers`` has the run's number for each group's rows."""
    sums: dict[int, Floats] = {}
    with np.errstate(invalid="ignore"):
        for packed, group_numbers in zip(gathered, numbers, strict=True):
            for number, place in _term_places(index, group_numbers.tolist()).items():
                sums[number] = sums.get(number, 0) + packed[:, place]
    return sums


def put_sums(shards: RowValues, sums: Mapping[int, Floats]) -> RowValues:
    """Put each sum on the first tensor-parallel rank, in place of the terms on all."""
    is_term = np.zeros(shards.scalars.values.shape[:2], bool)
    is_term[:, list(sums)] = True
    is_term &= shards.scalars.has_elements().any(axis=0)
    scalars = reduction.without_values(shards.scalars, is_term)
    vectors = reduction.without_values(shards.vectors, is_term[:, shards.vector_rows])

    fields = scalars.fields
    host = Device(torch.device("cpu"))
    kernel = TorchKernel(host, Features(moments=fields.has_moments))
    is_value = [not field.is_bookkeeping for field in fields.by_column]
    for number in np.flatnonzero(is_term[0]).tolist():
        whole = torch.from_numpy(sums[number][0])
        bins = torch.from_numpy(vectors[f.HISTOGRAM][0])
        out = Workspace(host.zeros(1, fields.slot_width), bins, host.zeros(0), host.stream_id())
        places = np.flatnonzero(shards.vector_rows == number).tolist()
        kernel.measure(whole, out, 0, histogram=Histogram(places[0], 1.0) if places else None)
        row = Table.from_slots(fields, out.table.numpy(), np.zeros(1))
        was_clipped = shards.scalars[f.UNCLIPPED][:, number].any()
        row[f.UNCLIPPED] = np.square(sums[number][-1]).sum() if was_clipped else 0
        scalars.values[0, number, is_value] = row.values[0, is_value]
    return RowValues(scalars, vectors, shards.vector_rows)


def gather_counts(
    network: Network, sizes: Mapping[int, int], local: ExpertCounts, replicas: int
) -> list[ExpertCounts] | None:
    """Add up the experts' counts over the data axes. All ranks call this together.

    ``sizes`` has the number of experts for each of the data-parallel group's rows that has any,
    and ``replicas`` the number of replicas to keep apart, or 0.
    The logging rank gets each group's counts, as ``[all replicas and then each, expert]``.
    """
    places = _places(sizes)
    packed = np.zeros(max(sum(sizes.values()), 1))
    for number, counts in local.items():
        packed[places[number]][: len(counts)] = counts
    totals = _add_up_counts(network, packed, replicas)
    if totals is None:
        return None
    header = np.array([len(sizes), *sizes.keys(), *sizes.values()], np.float64)
    messages = network.model.gather_bytes(header.tobytes() + totals.tobytes())
    if messages is None:
        return None
    return [_decode_counts(message, 1 + replicas) for message in messages]


def align_counts(
    groups: Sequence[ExpertCounts], index: RowIndex, numbers: Sequence[Ints], tp: int, part: int
) -> ExpertCounts:
    """One part of what was gathered, by the run's rows, as ``[tensor-parallel rank, expert]``.

    ``numbers`` has, for each group, the run's number of each of its rows.
    """
    aligned: dict[int, Floats] = {}
    for model_index, group in enumerate(groups):
        for group_number, counts in group.items():
            number = int(numbers[model_index][group_number])
            by_rank = aligned.setdefault(number, np.zeros((tp, index[number].experts)))
            by_rank[model_index % tp, : counts.shape[1]] = counts[part]
    return aligned


def _add_up_counts(network: Network, packed: Floats, replicas: int) -> Floats | None:
    """The leader of a data-parallel group gets the sum of all, and then each replica's."""
    if not replicas:
        total = network.data.total_at_root(packed)
        return total[None] if network.leads_data_group else None
    by_rank = network.data.gather(packed)
    if by_rank is None:
        return None
    return np.stack([part.sum(axis=0) for part in (by_rank, *np.split(by_rank, replicas))])


def _decode_counts(message: bytes, parts: int) -> ExpertCounts:
    values = np.frombuffer(message, np.float64)
    header_size = 1 + 2 * int(values[0])
    numbers, sizes = values[1:header_size].astype(np.int64).reshape(2, -1).tolist()
    totals = values[header_size:].reshape(parts, -1)
    places = _places(dict(zip(numbers, sizes, strict=True)))
    return {number: totals[:, place] for number, place in places.items()}


def _term_places(index: RowIndex, numbers: Sequence[int]) -> dict[int, slice]:
    specs = index.specs
    return _places({row: specs[row].carried_size for row in numbers if specs[row].carried_size})


def _places(sizes: Mapping[int, int]) -> dict[int, slice]:
    """Where each row's values lie in a message, from the number of values of each."""
    places, start = {}, 0
    for number, size in sizes.items():
        places[number] = slice(start, start + size)
        start += size
    return places
