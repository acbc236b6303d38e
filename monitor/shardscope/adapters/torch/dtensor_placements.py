"""What a DTensor says of itself, in the terms of the rank grid.

Only local tensors are ever touched, since an operation on a DTensor may start a collective.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from shardscope.adapters.groups import ranks_along
from shardscope.core.grid import RankView
from shardscope.core.placement import Copies, Placement, PlacementHint, ShardingInfo, Source
from shardscope_hooks import compiled, private

_COMPILED = {
    compiled.REPLICATE: Placement.REPLICATED,
    compiled.PARTIAL: Placement.PARTIAL,
    compiled.SHARD: Placement.SHARDED,
}
_OF_ALL_REPLICAS = (
    "it is replicated over the data-parallel ranks, so it belongs to no one replica's microbatch"
)
_PARTIAL_ELSEWHERE = "it is a partial sum, and not over the tensor-parallel ranks alone"


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor as it is."""
    local: torch.Tensor = private.local(tensor) if is_dtensor(tensor) else tensor
    return local


def is_partial(tensor: Any) -> bool:
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


def term_of_sum(tensor: Any) -> torch.Tensor | None:
    """This rank's term of a partial sum, or None for another reduction such as a maximum."""
    term: torch.Tensor = local_part(tensor).detach()
    for dim, placement in enumerate(tensor.placements if is_dtensor(tensor) else ()):
        if not placement.is_partial():
            continue
        if type(placement).__name__ != "Partial" or placement.reduce_op not in ("sum", "avg"):
            return None
        if placement.reduce_op == "avg":
            term = term.double() / tensor.device_mesh.size(dim)
    return term if term.layout is torch.strided else None


class DTensorPlacements:
    """Translates each DTensor's mesh and placements into sharding on the rank grid."""

    def __init__(self, view: RankView, on_global_batch: Callable[[], None]) -> None:
        """``on_global_batch`` is called if an activation is one DTensor of all replicas' tokens."""
        self._on_global_batch = on_global_batch
        self._view = view
        self._cache: dict[tuple[Any, ...], ShardingInfo] = {}

    def describe(self, dtensor: Any, is_flowing: bool) -> ShardingInfo:
        """``is_flowing`` is true for what passes through a module, and false for a weight's."""
        key = (dtensor.device_mesh, dtensor.placements, is_flowing)
        if key not in self._cache:
            self._cache[key] = self._describe(*key)
        return self._cache[key]

    def describe_compiled(self, call: compiled.CompiledCall) -> ShardingInfo:
        """Describe a DTensor of compiled code, which passes on its mesh's sizes but no ranks."""
        dims = zip(call.mesh_sizes, call.mesh_placements, strict=True)
        split = [(size, code) for size, code in dims if size > 1]
        is_sharded = [code == compiled.SHARD for _, code in split]
        if not split:
            return ShardingInfo()
        grid = self._view.grid
        *others, (size, code) = split
        is_whole_stage = math.prod(call.mesh_sizes) == grid.tp * grid.data_size
        if is_whole_stage and all(is_sharded):
            return ShardingInfo.of(Placement.SHARDED, Source.DTENSOR)
        # The tensor-parallel dimension comes last, and each rank along the others has its own data.
        has_distinct_data = is_whole_stage and all(is_sharded[:-1])
        if size == grid.tp and (has_distinct_data or not others):
            return ShardingInfo.of(_COMPILED[code], Source.DTENSOR)
        reason = f"in compiled code, its mesh of shape {call.mesh_sizes} cannot be placed"
        return ShardingInfo(withheld_because=reason)

    def _describe(self, mesh: Any, placements: Sequence[Any], is_flowing: bool) -> ShardingInfo:
        view = self._view
        by_dim = {
            dim: _placement_of(placement)
            for dim, placement in enumerate(placements)
            if mesh.size(dim) > 1
        }
        stage = set(view.grid.ranks_at(view.pipeline_rank))
        if None in by_dim.values() or not stage.issuperset(mesh.mesh.flatten().tolist()):
            reason = f"its placements {placements} on {mesh} are not understood"
            return ShardingInfo(withheld_because=reason)

        def dims_within(ranks: Sequence[int]) -> dict[int, Any]:
            dims = [dim for dim in by_dim if set(ranks_along(mesh, [dim])) <= set(ranks)]
            return {dim: by_dim[dim] for dim in dims}

        on_tp, on_data = dims_within(view.tp_ranks), dims_within(view.data_ranks)
        is_plain_sum = set(on_tp.values()) == {Placement.PARTIAL} and self._spans_tp(mesh, on_tp)
        for dim, placement in by_dim.items():
            if placement is Placement.PARTIAL and not (dim in on_tp and is_plain_sum):
                return ShardingInfo(withheld_because=_PARTIAL_ELSEWHERE)

        copies = None
        if is_flowing and Placement.REPLICATED in on_data.values():
            return ShardingInfo(withheld_because=_OF_ALL_REPLICAS)
        if is_flowing and on_data:
            self._on_global_batch()
        if not is_flowing:
            sharded = [dim for dim in on_data if on_data[dim] is Placement.SHARDED]
            copies = view.copies_of_shard(ranks_along(mesh, sharded))
        if len(on_tp) + len(on_data) < len(by_dim) or (copies is None and not is_flowing):
            return self._across_axes(mesh, by_dim, stage, is_flowing)
        split_dims = [getattr(placements[dim], "dim", None) for dim in on_tp]
        split_dim = split_dims[0] if is_flowing and len(split_dims) == 1 else None
        return ShardingInfo(self._hint_on_tp(mesh, on_tp), copies, split_dim=split_dim)

    def _spans_tp(self, mesh: Any, dims: Collection[int]) -> bool:
        return len(ranks_along(mesh, dims)) == self._view.grid.tp

    def _hint_on_tp(self, mesh: Any, on_tp: Mapping[int, Placement]) -> PlacementHint | None:
        if not (on_tp and self._spans_tp(mesh, on_tp)):
            return None
        if len(set(on_tp.values())) == 1:
            return PlacementHint(next(iter(on_tp.values())), Source.DTENSOR)
        # Several ranks hold each shard, as when there are more ranks than key heads.
        sharded = [dim for dim in on_tp if on_tp[dim] is Placement.SHARDED]
        shards = []
        for rank in self._view.tp_ranks:
            [coordinate] = (mesh.mesh == rank).nonzero().tolist()
            shards.append([coordinate[dim] for dim in sharded])
        classes = tuple(shards.index(shard) for shard in shards)
        return PlacementHint(Placement.SHARDED, Source.DTENSOR, classes=classes)

    def _across_axes(
        self, mesh: Any, by_dim: Mapping[int, Any], stage: set[int], is_flowing: bool
    ) -> ShardingInfo:
        """Describe a mesh across the grid's axes, such as experts'. Each rank says if it counts."""
        if Placement.PARTIAL in by_dim.values():
            return ShardingInfo(withheld_because=_PARTIAL_ELSEWHERE)
        replicated = [dim for dim in by_dim if by_dim[dim] is Placement.REPLICATED]
        first_holder = min(ranks_along(mesh, replicated))
        is_spare = first_holder != self._view.rank
        if not is_flowing:  # Other meshes of the stage hold copies of this one's weights.
            is_spare |= min(stage) not in mesh.mesh.flatten().tolist()
        copies = Copies(piece=self._view.rank, is_spare=is_spare)
        return ShardingInfo.of(Placement.SHARDED, Source.DTENSOR, copies)


def _placement_of(placement: Any) -> Placement | None:
    if placement.is_replicate():
        return Placement.REPLICATED
    if placement.is_partial():
        return Placement.PARTIAL
    is_strided = type(placement).__name__ == "_StridedShard"  # FSDP's shard of a shard.
    return Placement.SHARDED if placement.is_shard() or is_strided else None
