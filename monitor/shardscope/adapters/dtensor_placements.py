"""What a DTensor says of itself, in the terms of the rank grid.

Only local tensors are ever touched, since an operation on a DTensor may start a collective.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from shardscope.adapters.groups import ranks_along
from shardscope.core.grid import RankView
from shardscope.core.placement import Placement, PlacementHint, ShardingInfo, Source
from shardscope_hooks import compiled

_COMPILED = {
    compiled.REPLICATE: Placement.REPLICATED,
    compiled.PARTIAL: Placement.PARTIAL,
    compiled.SHARD: Placement.SHARDED,
}


def is_dtensor(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_part(tensor: Any) -> torch.Tensor:
    """This rank's part of a DTensor, or any other tensor as it is."""
    local: torch.Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def is_partial(tensor: Any) -> bool:
    return is_dtensor(tensor) and any(placement.is_partial() for placement in tensor.placements)


class DTensorPlacements:
    def __init__(self, view: RankView) -> None:
        self._view = view
        self._cache: dict[tuple[Any, ...], ShardingInfo] = {}

    def describe(self, dtensor: Any, is_flowing: bool) -> ShardingInfo:
        """``is_flowing`` is true for what passes through a module, and false for a weight's."""
        key = (dtensor.device_mesh, dtensor.placements, is_flowing)
        if key not in self._cache:
            self._cache[key] = self._describe(*key)
        return self._cache[key]

    def describe_compiled(self, call: compiled.CompiledCall) -> ShardingInfo:
        """Compiled code passes on the sizes of the mesh's dimensions, but not its ranks."""
        dims = zip(call.mesh_sizes, call.mesh_placements, strict=True)
        split = [(size, code) for size, code in dims if size > 1]
        if not split:
            return ShardingInfo()
        size, code = split[0]
        if len(split) == 1 and size == self._view.grid.tp:
            return ShardingInfo.of(_COMPILED[code], Source.DTENSOR)
        reason = f"in compiled code, its mesh of shape {call.mesh_sizes} is not the tp group alone"
        return ShardingInfo(withheld_because=reason)

    def _describe(self, mesh: Any, placements: Sequence[Any], is_flowing: bool) -> ShardingInfo:
        view = self._view
        unknown = ShardingInfo(
            withheld_because=f"its placements {placements} on {mesh} are not understood"
        )
        on_tp: set[Placement] = set()
        tp_size = 1
        dims_sharded_over_data = []
        for dim, own in enumerate(placements):
            ranks, placement = set(ranks_along(mesh, [dim])), _placement_of(own)
            if len(ranks) == 1:
                continue
            if placement is None:
                return unknown
            if ranks.issubset(view.tp_ranks):
                on_tp.add(placement)
                tp_size *= len(ranks)
            elif is_flowing or not ranks.issubset(view.data_ranks):
                return unknown
            elif placement is Placement.PARTIAL:
                return ShardingInfo(withheld_because="it is a partial sum over data-parallel ranks")
            elif placement is Placement.SHARDED:
                dims_sharded_over_data.append(dim)
        if len(on_tp) > 1 or tp_size not in (1, view.grid.tp):
            return unknown

        hint = PlacementHint(on_tp.pop(), Source.DTENSOR) if on_tp else None
        if is_flowing:
            return ShardingInfo(hint)
        copies = view.copies_of_shard(ranks_along(mesh, dims_sharded_over_data))
        return unknown if copies is None else ShardingInfo(hint, copies)


def _placement_of(placement: Any) -> Placement | None:
    if placement.is_replicate():
        return Placement.REPLICATED
    if placement.is_partial():
        return Placement.PARTIAL
    is_strided = type(placement).__name__ == "_StridedShard"  # FSDP's shard of a shard.
    return Placement.SHARDED if placement.is_shard() or is_strided else None
