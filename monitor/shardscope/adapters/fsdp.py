"""Fully sharded data parallelism, in both generations. Their private state is read only here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters.base import Adapter, is_a
from shardscope.capture.model import Chunk, Node, Weight
from shardscope.core.placement import ShardingInfo
from shardscope.group import Axes, ranks_of


class Fsdp2Adapter(Adapter):
    """``fully_shard``. Its parameters are DTensors, which tell how they are spread."""

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        modules: list[Any] = [
            m for c in chunks for m in (*c.wrappers, *(n.module for n in c.nodes))
        ]
        states = [module._get_fsdp_state() for module in modules if is_a(module, "FSDPModule")]
        self._groups = [group for state in states for group in _parameter_groups(state)]
        self._sharded = {
            (id(p._module_info.module), p._module_info.param_name): p
            for group in self._groups
            for p in group.fsdp_params
        }

    def axes(self) -> Axes:
        meshes = [group.mesh_info.mesh for group in self._groups]
        widest = max(meshes, key=lambda mesh: mesh.size(), default=None)
        return {} if widest is None else {"dp": tuple(widest.mesh.flatten().tolist())}

    def parameter(self, weight: Weight) -> torch.Tensor | None:
        # The module shows the gathered copy during a pass, and the root does even after one.
        managed = self._sharded and self._sharded.get((id(weight.owner.module), weight.attribute))
        return managed.sharded_param if managed else None

    def data_factor(self) -> float | None:
        if not self._groups:
            return None
        group = max(self._groups, key=lambda group: group.mesh_info.mesh.size())
        names = ("gradient_divide_factor", "reduce_scatter_divide_factor")
        factor = next((f for name in names if (f := getattr(group, name, None))), None)
        return float(factor or len(self.position.data_ranks))


class Fsdp1Adapter(Adapter):
    """``FullyShardedDataParallel``. At a step, its parameters are flat slices, some empty."""

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        inner: Any = module.module if _is_fsdp1(module) else None
        return inner  # type: ignore[no-any-return]

    def key(self, owner: Node, key: str, member: object) -> str | None:
        return "(flat parameter)" if key == "_flat_param" else None

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        self._wrappers: list[Any] = [w for chunk in chunks for w in chunk.wrappers if _is_fsdp1(w)]
        self._managers = {
            (id(info.module), info.param_name): wrapper
            for wrapper in self._wrappers
            if wrapper._handle is not None
            for info in wrapper._handle.flat_param._param_infos
        }

    def axes(self) -> Axes:
        if not self._wrappers:
            return {}
        root = self._wrappers[0]
        ranks = ranks_of(root.process_group)
        if (across := getattr(root, "_inter_node_pg", None)) is not None:
            me = torch.distributed.get_rank()
            ranks = tuple(other - me + rank for other in ranks_of(across) for rank in ranks)
        return {"dp": ranks}

    def weight_spread(self, weight: Weight, kind: str) -> ShardingInfo | None:
        if weight.attribute == "_flat_param":
            return ShardingInfo(
                withheld_because="FSDP has flattened the weights; pass it use_orig_params=True"
            )
        wrapper = self._managers.get((id(weight.owner.module), weight.attribute))
        if wrapper is None or not wrapper._handle.uses_sharded_strategy:
            return None
        copies = self.position.copies_of_shard(ranks_of(wrapper.process_group))
        unknown = "FSDP's group is not a regular part of the data-parallel ranks"
        return ShardingInfo(copies=copies, withheld_because=None if copies else unknown)

    def data_factor(self) -> float | None:
        return len(self.position.data_ranks) if self._wrappers else None


def _is_fsdp1(module: nn.Module) -> bool:
    return is_a(module, "FullyShardedDataParallel", package="torch.")


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [group for group in [state._fsdp_param_group] if group is not None]
