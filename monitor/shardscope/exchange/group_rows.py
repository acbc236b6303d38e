"""The rows that the ranks of one data-parallel group have agreed on."""

from __future__ import annotations

import json
import sys
import zlib
from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core.placement import Copies, DataPlacement, Placement, PlacementHint, Source
from shardscope.core.rows import RowIndex, RowSpec, Treatment
from shardscope.core.steps import LocalRows
from shardscope.core.table import Floats, Ints, RowValues, Table
from shardscope.exchange.network import Network
from shardscope_hooks import columns
from shardscope_hooks import fields as f


class GroupRows:
    """Ranks hold different rows, such as idle experts or late ones. Collectives need one list."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.index = RowIndex()
        self._agreed = LocalRows(0, (), ())
        """This rank's rows as the others last heard of them."""
        self._row_count = 1
        self._vector_count = 0
        """Tables are padded to the longest list of any group, and are never empty."""
        self.carried_length = 0
        """The same for the elements of small partial sums."""
        self._describe_own_rows()

    def has_news(self, rows: LocalRows) -> bool:
        return rows.version != self._agreed.version

    def agree(self, rows: LocalRows) -> list[list[RowSpec]] | None:
        """All ranks call this together. The logging rank gets each group's new or changed specs."""
        network = self._network
        known = self._agreed.specs
        changed = [spec for spec, old in zip(rows.specs, known, strict=False) if spec != old]
        news = []
        for message in network.data.share_bytes(_encode([*changed, *rows.specs[len(known) :]])):
            news += _decode(message)
        for spec in news:
            self.index.add(spec)
        own_counts = [max(len(self.index), 1), sum(spec.has_histogram for spec in self.index)]
        own_counts.append(sum(spec.carried_size for spec in self.index))
        counts = network.model.maximum(np.array(own_counts)).tolist()
        self._row_count, self._vector_count, self.carried_length = counts
        self._agreed = rows
        self._describe_own_rows()
        self._count_holders()

        if not network.leads_data_group:
            return None
        messages = network.model.gather_bytes(_encode(news))
        return None if messages is None else [_decode(message) for message in messages]

    def arrange(self, local: RowValues) -> RowValues:
        """This rank's values in the group's order, marked so that copies are counted once."""
        scalars = Table.blank(local.scalars.fields, self._row_count)
        scalars.values[self._numbers] = local.scalars.values
        vectors = Table.blank(local.vectors.fields, self._vector_count)
        places = np.searchsorted(self._vector_rows, self._numbers[local.vector_rows])
        vectors.values[places] = local.vectors.values
        vector_rows = np.pad(self._vector_rows, (0, self._vector_count - len(self._vector_rows)))

        scalars[f.CHECKSUM] %= columns.CHECKSUM_MODULUS
        scalars[f.PREFERENCE] = self._preference(scalars)
        scalars[f.IMBALANCE] = np.where(scalars.has_elements(), self._imbalance(scalars), 0)
        return RowValues(scalars, vectors, vector_rows)

    def number_of(self, own_row: int) -> int:
        """The group's number for one of this rank's rows."""
        return int(self._numbers[own_row])

    def piece_of(self, number: int) -> int:
        """Which piece of a row's tensor this rank holds."""
        return int(self._copies["piece"][number])

    def _describe_own_rows(self) -> None:
        """Work out, in the group's order, what is needed at every step."""
        specs = self._agreed.specs
        self._numbers: Ints = np.array([self.index.number_of(spec.key) for spec in specs], np.int64)
        self._vector_rows = np.flatnonzero([spec.has_histogram for spec in self.index])

        copies = np.zeros((self._row_count, len(Copies._fields)), np.int32)
        copies[self._numbers] = np.reshape(self._agreed.copies, (-1, len(Copies._fields)))
        self._copies = dict(zip(Copies._fields, copies.T, strict=True))

        self._is_weight, self._is_gradient, self._is_constant = np.zeros((3, self._row_count), bool)
        self._is_weight[self._numbers] = [spec.kind == kinds.WEIGHT for spec in specs]
        self._is_gradient[self._numbers] = [spec.kind == kinds.WEIGHT_GRAD for spec in specs]
        self._is_constant[self._numbers] = [spec.treatment is Treatment.CONSTANT for spec in specs]

    def _count_holders(self) -> None:
        """A weight that only some replicas have, such as an expert's, is compared among those."""
        copies, data = self._copies, self._network.data
        is_whole = copies["is_whole"] == 1
        holders = data.total(is_whole.astype(np.int64))
        first_holder = -data.maximum(np.where(is_whole, -data.index, -data.size))
        for number in np.flatnonzero(is_whole & (holders < data.size)).tolist():
            weight = self.index.find(self.index[number].key._replace(kind=kinds.WEIGHT))
            if self._is_gradient[number] and weight is not None and holders[weight] == data.size:
                continue  # It is only the gradient that the others lack.
            copies["total"][number] = holders[number]
            if data.index == first_holder[number]:
                copies["number"][number] = 0

    def _preference(self, table: Table) -> Floats:
        """The first copy is preferred, unless another has gone non-finite: that one is shown."""
        copies = self._copies
        is_urgent = table.is_nonfinite() & (copies["is_whole"] == 1)
        preference = is_urgent * copies["total"] - copies["number"]
        return np.where(table.has_elements() & (copies["is_spare"] == 0), preference, -np.inf)

    def _imbalance(self, table: Table) -> Floats:
        """Weights the fingerprints so that they sum to zero when all copies agree.

        Weights and their gradients are compared across their copies. A tensor with no gradient is
        compared across the context-parallel ranks, to see whether it is whole on each.
        """
        # Only weights have a checksum. Extremes are exact in any kernel, so they stand in for it.
        of_extremes = _bits(table[f.MAX]) + np.uint32(3) * _bits(table[f.NEGMIN])
        of_gradient = of_extremes ^ (_high_bits(table[f.SQUARES]) >> 4)
        fingerprint = np.select(
            [self._is_weight, self._is_gradient, self._is_constant],
            [table[f.CHECKSUM], of_gradient, of_extremes ^ _high_bits(table[f.SUM])],
        )
        view = self._network.view
        number = np.where(self._is_constant, view.data_index % view.grid.cp, self._copies["number"])
        total = np.where(self._is_constant, view.grid.cp, self._copies["total"])
        return np.asarray(fingerprint * np.where(number == 0, 1 - total, 1))


def _bits(values: Floats) -> Ints:
    """32 bits that depend on all 64 of each value. Adding zero makes -0.0 equal to 0.0."""
    words = (values + 0.0).view(np.uint32)
    return words[0::2] + np.uint32(5) * words[1::2]


def _high_bits(values: Floats) -> Ints:
    """The leading 32 bits of each value, which rounding in a sum rarely reaches."""
    return (values + 0.0).view(np.uint32)[1::2]  # type: ignore[return-value]


def _encode(specs: Sequence[RowSpec]) -> bytes:
    return zlib.compress(json.dumps(specs).encode(), 1) if specs else b""


def _decode(message: bytes) -> list[RowSpec]:
    if not message:
        return []
    specs = []
    for items in json.loads(zlib.decompress(message)):
        spec = RowSpec._make(sys.intern(item) if isinstance(item, str) else item for item in items)
        hint = None
        if spec.hint is not None:
            placement, source, is_confirmed, classes = spec.hint
            hint = PlacementHint(Placement(placement), Source(source), is_confirmed, tuple(classes))
        data_placement = DataPlacement(spec.data_placement)
        treatment = Treatment(spec.treatment)
        specs.append(spec._replace(hint=hint, data_placement=data_placement, treatment=treatment))
    return specs
