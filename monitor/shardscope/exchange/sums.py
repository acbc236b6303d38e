"""Add up small partial sums element by element, since the terms' statistics say nothing about the
sum's. An example is a norm's gradient under sequence parallelism.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from shardscope.core import reduction
from shardscope.core.rows import RowIndex
from shardscope.core.table import Floats, Ints, RowValues, Table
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


def _term_places(index: RowIndex, numbers: Sequence[int]) -> dict[int, slice]:
    """Where each row's term lies in a message."""
    places, start = {}, 0
    for number in numbers:
        if size := index.specs[number].carried_size:
            places[number] = slice(start, start + size)
            start += size
    return places
