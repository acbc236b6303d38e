"""This rank's rows, and what is known about each."""

from __future__ import annotations

import operator
import sys
from dataclasses import replace
from typing import NamedTuple

import torch

from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.placement import (
    Copies,
    Placement,
    PlacementHint,
    ShardingInfo,
    Source,
    strongest,
)
from shardscope.core.positions import Position
from shardscope.core.rows import Clue, RowIndex, RowSpec, Treatment
from shardscope.core.steps import LocalRows
from shardscope.options import Options
from shardscope_hooks.pieces import Stack
from shardscope_hooks.tensors import dtype_name

_MAX_CARRIED_TENSOR = 1 << 16
_MAX_CARRIED = 1 << 21
"""The most elements of partial sums that a rank sends at a step: of one tensor, and of all."""


class ShardPlaces(NamedTuple):
    """Where this rank's shards of some rows lie in their tensors. Any thread may read it."""

    split_dims: dict[int, int]
    corners: dict[int, tuple[tuple[int, ...], tuple[int, ...]]]
    """The index in the whole tensor of a weight shard's first element, and the shard's shape."""

    def place(self, row: int, position: Position | None) -> Position | None:
        """Add to a position what is known of its row's shard."""
        if position is None or not position.shape:
            return position
        corner, shape = self.corners.get(row, ((), ()))
        if shape == position.shape:
            return replace(position, in_whole=tuple(map(operator.add, corner, position.element)))
        dim = self.split_dims.get(row)
        is_known = dim is not None and dim < len(position.shape)
        return replace(position, split_dim=dim) if is_known else position


class RowRegistry:
    """Numbers this rank's rows as their tensors first appear."""

    def __init__(self, options: Options, view: RankView, last_stage: int) -> None:
        self._last_stage = last_stage
        self._scalar_rows: dict[str, int] = {}
        self._options = options
        self._whole_copy = view.whole_copy()
        self._unshared = Copies()
        self.index = RowIndex()
        self._copies: list[Copies] = []
        self._copies_version = 0
        self._carried = 0
        self._snapshot = LocalRows(0, (), ())
        self._self_described: dict[int, ShardingInfo] = {}
        """What the first tensor of a row said of its sharding, if it was a DTensor."""
        self.withheld: set[int] = set()
        """The rows that can have no value at any step."""
        self.unreadable: set[int] = set()
        """The withheld rows whose tensors are not even looked at."""
        self.partial: set[int] = set()
        """The rows that are declared to be partial sums."""
        self.with_histogram: set[int] = set()
        self.stacks: dict[int, Stack] = {}
        """The rows whose tensors are measured one expert at a time."""
        self.shards = ShardPlaces({}, {})
        self.has_fp16_gradients = False

    def follow_options(self, options: Options) -> None:
        self._options = options
        self.with_histogram.clear()
        for row, spec in enumerate(self.index):
            has_histogram = options.has_histogram(spec.kind, spec.name)
            self.index.add(spec._replace(has_histogram=has_histogram))
            if has_histogram:
                self.with_histogram.add(row)

    def hint(self, kind: str, name: str, sharding: ShardingInfo) -> PlacementHint | None:
        """The best hint for a row, given what the adapters say of its tensor."""
        given = self._options.hint(kind, name)
        if given is not None:
            return given
        parent = kinds.parent(kind)
        of_parent = None if parent is None else self._options.hint(parent, name)
        best = strongest(of_parent, sharding.hint)
        return None if best is None else best.inherited_by(kind)

    def add(self, spec: RowSpec, tensor: torch.Tensor, sharding: ShardingInfo) -> int:
        """Add the row of a tensor that is seen for the first time, and return its number."""
        spec = spec._replace(
            name=sys.intern(spec.name),
            dtype=dtype_name(tensor),
            dims=tensor.dim(),
            is_unsplit=sharding.is_unsplit or tensor.dim() == 0,
            has_histogram=self._options.has_histogram(spec.kind, spec.name),
            hint=self.hint(spec.kind, spec.name, sharding),
        )
        row = self._add_spec(spec, sharding.copies)
        if spec.has_histogram:
            self.with_histogram.add(row)
        if spec.kind in kinds.GRADIENTS and tensor.dtype is torch.float16:
            self.has_fp16_gradients = True
        if sharding.withheld_because:
            self.withhold(row, sharding.withheld_because)
        if sharding.is_unreadable:
            self.unreadable.add(row)
        if sharding.split_dim is not None:
            self.shards.split_dims[row] = sharding.split_dim
        self._note_if_partial(row)
        return row

    def _add_spec(self, spec: RowSpec, copies: Copies | None = None) -> int:
        known = self.index.find(spec.key)
        if known is not None:
            copies = self._copies[known]
        elif copies is None:  # By default, replicas share their weights and nothing else.
            copies = self._whole_copy if kinds.belongs_to_weight(spec.kind) else self._unshared
        row = self.index.add(spec._replace(data_placement=copies.placement))
        if row == len(self._copies):
            self._copies.append(copies)
        return row

    def scalar_row(self, name: str) -> int:
        """The row of a scalar, which is added at its first use."""
        if name not in self._scalar_rows:
            # Every rank's values count, so that their mean is over all that gave one.
            spec = RowSpec(
                kinds.SCALAR,
                name,
                self._last_stage,
                order=len(self._scalar_rows),
                dtype="float64",
                hint=PlacementHint(Placement.SHARDED, Source.USER),
                treatment=Treatment.ADDITIVE,
            )
            self._scalar_rows[name] = self._add_spec(spec)
        return self._scalar_rows[name]

    def update_sharding(self, row: int, sharding: ShardingInfo) -> None:
        """Take in what has since been learnt of a row's sharding."""
        if sharding.copies not in (None, self._copies[row]):
            assert sharding.copies is not None
            self._copies[row] = sharding.copies
            self._copies_version += 1
        placement = self._copies[row].placement
        self.index.add(self.index[row]._replace(hint=sharding.hint, data_placement=placement))
        self._note_if_partial(row)
        if sharding.withheld_because:
            self.withhold(row, sharding.withheld_because)
        if sharding.split_dim is not None:
            self.shards.split_dims[row] = sharding.split_dim

    def expect_members(self, row: int, count: int) -> None:
        """Note that a row has at least so many heads or experts."""
        if self.index[row].members < count:
            self.index.add(self.index[row]._replace(members=count))

    def expect_pieces(self, row: int, whole_size: int) -> None:
        """Note that each replica holds any part of a row's tensor, which has so many elements."""
        if self.index[row].whole_size != whole_size:
            self.index.add(self.index[row]._replace(whole_size=whole_size))
            self.update_sharding(row, ShardingInfo(copies=self._unshared))

    def check_sharding(self, row: int, sharding: ShardingInfo) -> None:
        """Take in what a tensor says about itself, each time that it is measured."""
        if row not in self._self_described:
            self._self_described[row] = sharding
            self.update_sharding(row, sharding)
        elif self._self_described[row] != sharding:
            self.withhold(row, "its placement changes from call to call")

    def set_reason(self, row: int, reason: str) -> None:
        """Note why a row may have no value at this step."""
        self.index.add(self.index[row]._replace(reason=reason))

    def add_clue(self, row: int, clue: Clue) -> None:
        self.index.add(self.index[row]._replace(clues=int(clue)))

    def try_sending_whole(self, row: int, size: int) -> bool:
        """Have a partial sum's terms sent whole, if they are few. Returns whether they go."""
        spec = self.index[row]
        is_small = size <= _MAX_CARRIED_TENSOR and self._carried + size <= _MAX_CARRIED
        if is_small and not spec.carried_size and self._copies[row].is_whole:
            self._carried += size
            self.index.add(spec._replace(carried_size=size))
        return self.index[row].carried_size == size > 0

    def snapshot(self) -> LocalRows:
        version = self.index.version + self._copies_version
        if version != self._snapshot.version:
            self._snapshot = LocalRows(version, tuple(self.index), tuple(self._copies))
        return self._snapshot

    def _note_if_partial(self, row: int) -> None:
        hint = self.index[row].hint
        if hint is not None and hint.placement is Placement.PARTIAL and hint.is_declared:
            self.partial.add(row)

    def withhold(self, row: int, reason: str) -> None:
        """Leave a row without a value from now on."""
        self.withheld.add(row)
        self.set_reason(row, reason)
