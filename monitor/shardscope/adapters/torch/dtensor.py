"""DTensor: its meshes give the arrangement, and its parallel styles the sharding of outputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, LoopListener, all_nodes, all_weights
from shardscope.adapters.descriptions import ModuleCall, RankDescription, TensorDescription
from shardscope.adapters.groups import Axes, axis_named, mesh_axes, ranks_along
from shardscope.adapters.model import Chunk
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.adapters.torch.fsdp import Fsdp2Adapter
from shardscope.core.grid import RankView
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.attachments import Hook, Removable, attach_after
from shardscope_hooks.lineage import Role
from shardscope_hooks.outputs import output_tensors


class DTensorAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._chunks = chunks
        self._shapes = {
            node: _GlobalShapes() for node in all_nodes(chunks) if _has_style(node.module)
        }

    def describe_ranks(self) -> RankDescription:
        fsdp = Fsdp2Adapter(self._chunks, ())
        sharded = fsdp.describe_model().parameters
        meshes: dict[Any, None] = {}
        for weight in all_weights(self._chunks):
            parameter: Any = sharded[weight]() if weight in sharded else weight.parameter
            if is_dtensor(parameter):
                meshes[parameter.device_mesh] = None
        fsdp_ranks = set(fsdp.describe_ranks().axes.get("dp", ()))
        axes: Axes = {}
        for mesh in sorted(meshes, key=lambda mesh: -mesh.size()):
            # What was found first stands, and a name says more than a role.
            axes = _axes_by_role(mesh, fsdp_ranks) | _axes_by_name(mesh, fsdp_ranks) | axes
        return RankDescription(axes)

    def attach(self, listener: LoopListener, view: RankView) -> list[Removable]:
        """Note output shapes before a parallel style's hook turns a DTensor into a plain tensor."""
        if view.grid.tp == 1:
            return []
        return [
            attach_after(node.module, hook, before=lambda other: True)
            for node, hook in self._shapes.items()
        ]

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        if call.node not in self._shapes:
            return TensorDescription()
        role = _role_of(call, view)
        if call.tensor is None or is_dtensor(call.tensor):  # A DTensor describes itself.
            return TensorDescription(role)
        sharding = ShardingInfo.split_along(-1, Source.DTENSOR)
        if role not in (Role.COLUMN_OUTPUT, Role.ROW_INPUT):
            global_shape = self._shapes[call.node].by_suffix.get(call.suffix)
            if call.is_input or global_shape is None:
                return TensorDescription(role)
            sharding = _sharding_by_shape(call.tensor.shape, global_shape)
        return TensorDescription.of(sharding, role)


class _GlobalShapes(Hook):
    """Notes the global shapes of a module's DTensor outputs."""

    def __init__(self) -> None:
        self.by_suffix: dict[str, torch.Size] = {}

    def __call__(self, *call: Any) -> None:
        if not torch.compiler.is_compiling():
            found = output_tensors(call[-1])
            self.by_suffix = {
                suffix: tensor.shape for suffix, tensor in found if is_dtensor(tensor)
            }


def _sharding_by_shape(local: torch.Size, whole: torch.Size) -> ShardingInfo:
    if local == whole:
        return ShardingInfo.of(Placement.REPLICATED, Source.DTENSOR)
    dims = [dim for dim, sizes in enumerate(zip(local, whole, strict=False)) if len(set(sizes)) > 1]
    if len(dims) == 1 and len(local) == len(whole):
        return ShardingInfo.split_along(dims[0], Source.DTENSOR)
    return ShardingInfo.of(Placement.SHARDED, Source.DTENSOR)


def _axes_by_name(mesh: Any, fsdp_ranks: set[int]) -> Axes:
    """The axes other than dp that the root mesh names, unless FSDP shards over what it calls tp."""
    root = private.root_of(mesh)
    axes = mesh_axes(root, [axis_named(name) for name in root.mesh_dim_names or ()])
    if len(fsdp_ranks.intersection(axes.get("tp", ()))) > 1:
        return {}
    return {axis: ranks for axis, ranks in axes.items() if axis != "dp"}


def _axes_by_role(mesh: Any, fsdp_ranks: set[int]) -> Axes:
    """Take for tp the dims that FSDP does not shard over, and no name claims for another axis."""
    dims = []
    for dim, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim):
        if axis_named(name) in (None, "tp") and not fsdp_ranks.issuperset(ranks_along(mesh, [dim])):
            dims.append(dim)
    return {"tp": ranks_along(mesh, dims)} if dims else {}


def _has_style(module: nn.Module) -> bool:
    """Whether ``parallelize_module`` has given the module a parallel style's hooks."""
    origins = [getattr(hook, "__module__", None) or "" for hook in private.forward_hooks(module)]
    return any(origin.startswith("torch.distributed.tensor") for origin in origins)


def _role_of(call: ModuleCall, view: RankView) -> Role:
    weight: Any = private.direct_weight(call.node.module)
    if view.grid.tp == 1 or not (isinstance(call.node.module, nn.Linear) and is_dtensor(weight)):
        return Role.UNKNOWN
    split_dim = _tp_dim(weight, view)
    if split_dim is None:
        return Role.UNKNOWN
    out_features, in_features = weight.shape
    if call.is_input:
        is_shard = split_dim == 1 and not _has_all_features(call.tensor, in_features)
        return Role.ROW_INPUT if is_shard else Role.UNKNOWN
    is_shard = split_dim == 0 and not _has_all_features(call.tensor, out_features)
    return Role.COLUMN_OUTPUT if is_shard else Role.WHOLE


def _tp_dim(weight: Any, view: RankView) -> int | None:
    """The dimension of the tensor that is split among the tensor-parallel ranks."""
    for dim, placement in enumerate(weight.placements):
        if set(ranks_along(weight.device_mesh, [dim])) == set(view.tp_ranks):
            return getattr(placement, "dim", None)
    return None


def _has_all_features(tensor: torch.Tensor | None, features: int) -> bool:
    """Whether a linear layer's input or output has all of its features on this rank."""
    return tensor is not None and math.prod(local_part(tensor).shape[-1:]) == features
