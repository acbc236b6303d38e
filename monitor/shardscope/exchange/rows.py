"""Agree on one list of rows: in each data-parallel group, and then for the whole run.

Ranks hold different rows, such as idle experts or late ones, but a collective needs one list. So a
row has three numbers: the rank's, the data-parallel group's and the run's.
"""

from __future__ import annotations

import dataclasses
import functools
import zlib
from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds, records
from shardscope.core.call_order import listing_order
from shardscope.core.grid import RankGrid
from shardscope.core.members import Members
from shardscope.core.placement import Copies
from shardscope.core.rows import (
    RowIndex,
    RowSpec,
    changed_places,
    no_traits,
    updated_traits,
)
from shardscope.core.steps import LocalRows, LocalStep, RunRows
from shardscope.core.table import MEMBER_FIELDS, Floats, Ints, RowValues, Table, grown
from shardscope.exchange.algorithms import GroupTables
from shardscope.exchange.network import Network
from shardscope_hooks import columns
from shardscope_hooks import fields as f


class GroupRows:
    """The rows that the ranks of one data-parallel group have agreed on."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.index = RowIndex()
        self._agreed = LocalRows(0, (), ())
        """This rank's rows as the others last heard of them."""
        self._row_count = 1
        self._vector_count = self._member_count = 0
        """The lengths of the tables. They are the longest group's, with at least one row."""
        self.carried_length = 0
        """The most elements that any group's small partial sums have."""
        self._traits = no_traits()
        self._weight_of: Ints = np.zeros(0, np.int64)
        """The weight's row for each weight gradient's row, and -1 for other rows."""
        self._numbers: Ints = np.zeros(0, np.int64)
        """The group's number for each of this rank's rows."""
        self._local_copies = np.zeros((0, len(Copies._fields)), np.int32)
        self._describe_local_rows()

    def has_news(self, rows: LocalRows) -> bool:
        return rows.version != self._agreed.version

    def agree(self, rows: LocalRows) -> list[list[RowSpec]] | None:
        """Exchange the new or changed specs, and return each group's on the logging rank.

        All ranks call this together. Only array operations go over all rows, since a few may be
        new at every step.
        """
        network = self._network
        changed = [rows.specs[number] for number in changed_places(self._agreed.specs, rows.specs)]
        decode = functools.cache(_decode)  # Tensor-parallel ranks mostly send the same.
        news = network.data.merge_bytes(_encode(changed), _merge)
        self._add_to_index(decode(news))
        group_counts = [max(len(self.index), 1), self._traits["has_histogram"].sum()]
        group_counts += [self._traits["carried_size"].sum(), self._traits["members"].sum()]
        counts = network.model.maximum(np.array(group_counts, np.int64)).tolist()
        self._row_count, self._vector_count, self.carried_length, self._member_count = counts
        self._take_local_rows(rows)
        self._describe_local_rows()
        self._count_holders()

        if not network.leads_data_group:
            return None
        messages = network.model.gather_bytes(news)
        return None if messages is None else [decode(message) for message in messages]

    def arrange(self, step: LocalStep) -> GroupTables:
        """This rank's values in the group's order, marked so that copies are counted once."""
        local = step.values
        scalars = Table.blank(local.scalars.fields, self._row_count)
        scalars.values[self._numbers] = local.scalars.values
        vectors = Table.blank(local.vectors.fields, self._vector_count)
        places = np.searchsorted(self._vector_rows, self._numbers[local.vector_rows])
        vectors.values[places] = local.vectors.values
        all_members = Table.blank(MEMBER_FIELDS, self._member_count)
        for row, table in step.members.items():
            start = self._first_members[self._numbers[row]]
            all_members.values[start : start + len(table)] = table.values

        scalars[f.CHECKSUM] %= columns.CHECKSUM_MODULUS
        scalars[f.PREFERENCE] = self._preference(scalars)
        imbalance = self._imbalance(scalars, self._place_in_sequence(step.forward_groups))
        scalars[f.IMBALANCE] = np.where(scalars.has_elements(), imbalance, 0)
        self._note_local_rms(scalars)
        return GroupTables((scalars, vectors, all_members), self._rows_of_lines)

    def rows_with_pieces(self) -> tuple[Ints, Ints]:
        """This rank's number, or -1, for each row that has a ``whole_size``, and those sizes."""
        return self._local_rows_with_pieces, self._whole_sizes

    def number_of(self, local_row: int) -> int:
        """The group's number for one of this rank's rows."""
        return int(self._numbers[local_row])

    def piece_of(self, number: int) -> int:
        """Which piece of a row's tensor this rank holds."""
        return int(self._copies["piece"][number])

    def _add_to_index(self, news: Sequence[RowSpec]) -> None:
        index = self.index
        numbers = [index.add(spec) for spec in news]
        self._traits = updated_traits(self._traits, index.specs, numbers)
        self._weight_of = grown(self._weight_of, len(index), -1)
        for spec in news:
            if spec.kind in (kinds.WEIGHT, kinds.WEIGHT_GRAD):
                weight = index.find(spec.key._replace(kind=kinds.WEIGHT))
                gradient = None if weight is None else index.gradient_of(weight)
                if weight is not None and gradient is not None:
                    self._weight_of[gradient] = weight

    def _take_local_rows(self, rows: LocalRows) -> None:
        new = [self.index.number_of(spec.key) for spec in rows.specs[len(self._numbers) :]]
        self._numbers = np.concatenate([self._numbers, np.array(new, np.int64)])
        self._local_copies = grown(self._local_copies, len(rows.copies), 0)
        changed = changed_places(self._agreed.copies, rows.copies)
        if changed:
            self._local_copies[changed] = [rows.copies[number] for number in changed]
        self._agreed = rows

    def _describe_local_rows(self) -> None:
        """Work out, in the group's order, what is needed at every step."""
        self._vector_rows = np.flatnonzero(self._traits["has_histogram"])
        with_pieces = np.flatnonzero(self._traits["whole_size"])
        local_numbers = np.full(len(self.index), -1)
        local_numbers[self._numbers] = np.arange(len(self._numbers))
        self._local_rows_with_pieces: Ints = local_numbers[with_pieces]
        self._whole_sizes: Ints = self._traits["whole_size"][with_pieces]
        member_counts = self._traits["members"]
        self._first_members = np.cumsum(member_counts) - member_counts
        self._rows_of_lines = (
            np.arange(self._row_count),
            grown(self._vector_rows, self._vector_count, 0),
            grown(np.repeat(np.arange(len(self.index)), member_counts), self._member_count, 0),
        )
        copies = np.zeros((self._row_count, len(Copies._fields)), np.int32)
        copies[self._numbers] = self._local_copies
        self._copies = dict(zip(Copies._fields, copies.T, strict=True))

        self._is_weight, self._is_gradient, self._is_forward = np.zeros((3, self._row_count), bool)
        self._is_weight[self._numbers] = self._traits["is_weight"][self._numbers]
        self._is_gradient[self._numbers] = self._traits["is_weight_grad"][self._numbers]
        # Like a gradient, a router's bias has no checksum, and has to be the same on all replicas.
        self._is_gradient[self._numbers] |= self._traits["is_router_bias"][self._numbers]
        self._is_forward[self._numbers] = self._traits["is_forward"][self._numbers]
        self._flowing = np.flatnonzero(self._traits["is_flowing"])

    def _count_holders(self) -> None:
        """Count the replicas that hold each weight, so that an expert's is compared among those."""
        copies, data = self._copies, self._network.data
        is_whole = copies["is_whole"] == 1
        holders = data.total(is_whole.astype(np.int64))
        first_holder = -data.maximum(np.where(is_whole, -data.index, -data.size))
        weight_of = grown(self._weight_of, self._row_count, -1)
        # Where all have the weight, it is only the gradient that the others lack.
        all_have_weight = (weight_of >= 0) & (holders[weight_of] == data.size)
        is_rare = is_whole & (holders < data.size) & ~all_have_weight
        copies["total"][is_rare] = holders[is_rare]
        copies["number"][is_rare & (first_holder == data.index)] = 0

    def _note_local_rms(self, table: Table) -> None:
        """Note this rank's rms of each activation. The group's extremes then show an outlier, at
        the same cost for any group.
        """
        if self._network.view.grid.dp == 1:
            return
        with np.errstate(all="ignore"):
            rms = np.sqrt(table[f.SQUARES][self._flowing] / table[f.COUNT][self._flowing])
        is_known = np.isfinite(rms)
        table[f.LARGEST_RMS][self._flowing[is_known]] = rms[is_known]
        table[f.NEGATED_SMALLEST_RMS][self._flowing[is_known]] = -rms[is_known]

    def _preference(self, table: Table) -> Floats:
        """How much this rank's copy is preferred. The first wins, unless another is non-finite."""
        copies = self._copies
        is_urgent = table.is_nonfinite() & (copies["is_whole"] == 1)
        preference = is_urgent * copies["total"] - copies["number"]
        return np.where(table.has_elements() & (copies["is_spare"] == 0), preference, -np.inf)

    def _place_in_sequence(self, forward_groups: Sequence[Sequence[int]]) -> tuple[int, int]:
        """This rank's number among those that may split one sequence with it, and their count."""
        view = self._network.view
        if view.grid.cp > 1:
            return view.data_index % view.grid.cp, view.grid.cp
        among_replicas = [ranks for ranks in forward_groups if set(ranks) <= set(view.data_ranks)]
        peers = min(among_replicas, key=len, default=[view.rank])
        return peers.index(view.rank), len(peers)

    def _imbalance(self, table: Table, place_in_sequence: tuple[int, int]) -> Floats:
        """The rows' fingerprints, weighted so that they sum to zero when all copies agree.

        Weights and their gradients are compared across their copies. A tensor of the forward pass
        is compared across the ranks that may split a sequence, to see whether it is whole on each.
        Without such ranks it is 1.
        """
        # Only weights have a checksum. Extremes are exact in any kernel, so they stand in for it.
        of_extremes = _bits(table[f.MAX]) + np.uint32(3) * _bits(table[f.NEGMIN])
        of_gradient = of_extremes ^ (_high_bits(table[f.SQUARES]) >> 4)
        fingerprint = np.select(
            [self._is_weight, self._is_gradient, self._is_forward],
            [table[f.CHECKSUM], of_gradient, of_extremes ^ _high_bits(table[f.SUM])],
        )
        number = np.where(self._is_forward, place_in_sequence[0], self._copies["number"])
        total = np.where(self._is_forward, place_in_sequence[1], self._copies["total"])
        weighted = fingerprint * np.where(number == 0, 1 - total, 1)
        return np.asarray(np.where(self._is_forward & (total == 1), 1, weighted))


def _bits(values: Floats) -> Ints:
    """32 bits that depend on all 64 of each value. Adding zero makes -0.0 equal to 0.0."""
    words = (values + 0.0).view(np.uint32)
    return words[0::2] + np.uint32(5) * words[1::2]


def _high_bits(values: Floats) -> Ints:
    """The leading 32 bits of each value, which rounding in a sum rarely reaches."""
    return (values + 0.0).view(np.uint32)[1::2]  # type: ignore[return-value]


def _merge(messages: Sequence[bytes]) -> bytes:
    """Merge replicas' lists, which differ with their batches and experts, into one spec a row."""
    index = RowIndex()
    for message in messages:
        for spec in _decode(message):
            index.add(spec)
    return _encode(index.specs)


def _encode(specs: list[RowSpec]) -> bytes:
    return zlib.compress(records.encode(specs, list[RowSpec]), 1) if specs else b""


def _decode(message: bytes) -> list[RowSpec]:
    return records.decode(zlib.decompress(message), list[RowSpec]) if message else []


class RunRowsBuilder:
    """The logging rank's list of all rows. It lines up the data-parallel groups' tables."""

    def __init__(self, grid: RankGrid) -> None:
        self._tp = grid.tp
        no_rows = np.zeros(0, np.int64)
        self.rows = RunRows(RowIndex(), no_rows, no_rows, {}, no_traits())
        self.numbers: list[Ints] = [no_rows] * grid.model_size
        """The run's number for each row of each group."""
        self._member_counts: list[dict[int, int]] = [{} for _ in self.numbers]
        """How many members each group's rows have: by the run's numbers, in the group's order."""
        self._has_vectors = np.zeros(0, bool)
        self._places: Floats = np.zeros(0)
        """Each row's latest known place in its stage's order of calls."""

    def add(self, news: Sequence[Sequence[RowSpec]]) -> None:
        """Take in, for each group, the specs that its ranks have just agreed on."""
        index = self.rows.index.copy()  # Earlier steps may still be using the old one.
        pipeline_rank = dict(self.rows.pipeline_rank)
        changed: dict[int, None] = {}
        for model_index, specs in enumerate(news):
            group_rows = dict.fromkeys(index.add(spec) for spec in specs)
            changed |= group_rows
            pipeline_rank |= {spec.stage: model_index // self._tp for spec in specs}
            known, numbers = self.numbers[model_index], np.array(list(group_rows), np.int64)
            self.numbers[model_index] = np.concatenate([known, numbers[~np.isin(numbers, known)]])
            self._count_members(model_index, index, specs)
        traits = updated_traits(self.rows.traits, index.specs, list(changed))
        self._places = grown(self._places, len(index), 0)
        order = listing_order(traits, self._places)
        self.rows = RunRows(index, order, np.argsort(order), pipeline_rank, traits)
        self._has_vectors = traits["has_histogram"].copy()

    def _count_members(self, model_index: int, index: RowIndex, specs: Sequence[RowSpec]) -> None:
        with_members = [spec for spec in specs if spec.members]
        if not with_members:
            return
        counts, numbers = self._member_counts[model_index], self.numbers[model_index]
        for spec in with_members:
            number = index.number_of(spec.key)
            counts[number] = max(spec.members, counts.get(number, 0))
        in_order = numbers[np.isin(numbers, list(counts))].tolist()
        self._member_counts[model_index] = {number: counts[number] for number in in_order}

    def follow_calls(self, shards: Table) -> None:
        """Bring the rows into the order in which a step has called them."""
        places = shards[f.FIRST_CALL].max(axis=0)
        places = np.where(places > 0, places, self._places)
        if np.array_equal(places, self._places):
            return
        self._places = places
        order = listing_order(self.rows.traits, places)
        if not np.array_equal(order, self.rows.order):
            index = self.rows.index.copy()
            index.version += 1
            position = np.argsort(order)
            self.rows = dataclasses.replace(self.rows, index=index, order=order, position=position)

    def align(self, groups: GroupTables) -> RowValues:
        """Rearrange ``[model index, group's row]`` as ``[tensor-parallel rank, run's row]``."""
        of_groups, vectors_of_groups, _ = groups.tables
        vector_rows = np.flatnonzero(self._has_vectors)
        scalars = Table.blank(of_groups.fields, self._tp, len(self.rows.index))
        vectors = Table.blank(vectors_of_groups.fields, self._tp, len(vector_rows))
        for model_index, numbers in enumerate(self.numbers):
            tp_index = model_index % self._tp
            scalars.values[tp_index, numbers] = of_groups.values[model_index, : len(numbers)]
            places = np.searchsorted(vector_rows, numbers[self._has_vectors[numbers]])
            vectors.values[tp_index, places] = vectors_of_groups.values[model_index, : len(places)]
        return RowValues(scalars, vectors, vector_rows)

    def align_members(self, groups: GroupTables) -> Members:
        """Rearrange the members by the run's rows, as ``[tensor-parallel rank, member]``."""
        aligned: dict[int, Table] = {}
        for model_index, counts in enumerate(self._member_counts):
            lines, start = groups.tables[2].values[model_index], 0
            for number, count in counts.items():
                if number not in aligned:
                    most = self.rows.index[number].members
                    aligned[number] = Table.blank(MEMBER_FIELDS, self._tp, most)
                of_rank = aligned[number].values[model_index % self._tp]
                of_rank[:count] = lines[start : start + count]
                start += count
        return aligned
