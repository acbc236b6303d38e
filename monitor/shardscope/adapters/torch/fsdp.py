"""Fully sharded data parallelism, in both generations. Their private state is read only here."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters.base import Adapter, all_nodes, all_weights, all_wrappers, is_a
from shardscope.adapters.descriptions import (
    GradientRoute,
    ModelDescription,
    RankDescription,
    RouteFinder,
    WeightDescription,
)
from shardscope.adapters.groups import ranks_of, world
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.core.grid import RankView
from shardscope.core.placement import ShardingInfo

_FLAT_PARAMETER = "_flat_param"


class Fsdp2Adapter(Adapter):
    """``fully_shard``. Its parameters are DTensors, which tell how they are spread."""

    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._groups: list[Any] = []
        modules: list[Any] = [*all_wrappers(chunks), *(node.module for node in all_nodes(chunks))]
        for module in modules:
            if is_a(module, "FSDPModule"):
                self._groups += _parameter_groups(module._get_fsdp_state())
        managed = {}
        for group in self._groups:
            for fsdp_param in group.fsdp_params:
                info = fsdp_param._module_info
                managed[id(info.module), info.param_name] = fsdp_param

        # A module shows the gathered copy during a pass, and the root does even after one.
        self._parameters: dict[Weight, Callable[[], torch.Tensor]] = {}
        self._routes: dict[Weight, RouteFinder] = {}
        for weight in all_weights(chunks) if managed else ():
            fsdp_param = managed.get((id(weight.owner.module), weight.attribute))
            if fsdp_param is not None:
                self._parameters[weight] = functools.partial(getattr, fsdp_param, "sharded_param")
                self._routes[weight] = functools.partial(_route_in_fsdp2, fsdp_param)

    def describe_model(self) -> ModelDescription:
        if not self._groups:
            return ModelDescription()
        return ModelDescription(
            parameters=self._parameters,
            gradient_routes=self._routes,
            data_groups=self._widest_group().mesh_info.mesh.get_all_groups(),
            gradient_divisor=self._gradient_divisor,
        )

    def describe_ranks(self) -> RankDescription:
        if not self._groups:
            return RankDescription()
        mesh = self._widest_group().mesh_info.mesh
        return RankDescription({"dp": tuple(mesh.mesh.flatten().tolist())})

    def _widest_group(self) -> Any:
        return max(self._groups, key=lambda group: group.mesh_info.mesh.size())

    def _gradient_divisor(self, replicas: int) -> float:
        group = self._widest_group()
        newer = getattr(group, "gradient_divide_factor", None)
        older = getattr(group, "reduce_scatter_divide_factor", None)
        return float(newer or older or replicas)


class Fsdp1Adapter(Adapter):
    """``FullyShardedDataParallel``. At a step, its parameters are flat slices, some empty."""

    @staticmethod
    def unwrap(module: nn.Module) -> nn.Module | None:
        inner: Any = module.module if _is_fsdp1(module) else None
        return inner  # type: ignore[no-any-return]

    @staticmethod
    def rename(owner: Node, key: str, member: object) -> str | None:
        return "(flat parameter)" if key == _FLAT_PARAMETER else None

    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._wrappers: list[Any] = list(filter(_is_fsdp1, all_wrappers(chunks)))
        self._wrapper_of = {}
        routes: dict[tuple[int, str], RouteFinder] = {}
        for wrapper in self._wrappers:
            if wrapper._handle is not None:
                flat = wrapper._handle.flat_param
                for number, info in enumerate(flat._param_infos):
                    key = (id(info.module), info.param_name)
                    self._wrapper_of[key] = wrapper
                    routes[key] = functools.partial(_route_in_fsdp1, flat, number)
        self._routes = {}
        for weight in all_weights(chunks) if routes else ():
            key = (id(weight.owner.module), weight.attribute)
            if key in routes:
                self._routes[weight] = routes[key]

    def describe_model(self) -> ModelDescription:
        if not self._wrappers:
            return ModelDescription()
        return ModelDescription(
            data_groups=[self._wrappers[0].process_group],
            gradient_routes=self._routes,
            gradient_divisor=float,
            omits_empty_gradients=True,
        )

    def describe_ranks(self) -> RankDescription:
        if not self._wrappers:
            return RankDescription()
        root = self._wrappers[0]
        shards = ranks_of(root.process_group)
        across_nodes = getattr(root, "_inter_node_pg", None)
        if across_nodes is None:
            return RankDescription({"dp": shards})
        offsets = [other - world()[0] for other in ranks_of(across_nodes)]
        return RankDescription(
            {"dp": tuple(rank + offset for offset in offsets for rank in shards)}
        )

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        if weight.attribute == _FLAT_PARAMETER:
            reason = "FSDP has flattened the weights into one; pass it use_orig_params=True"
            return WeightDescription(ShardingInfo(withheld_because=reason))
        wrapper = self._wrapper_of.get((id(weight.owner.module), weight.attribute))
        if wrapper is None or not wrapper._handle.uses_sharded_strategy:
            return WeightDescription()
        copies = view.copies_of_shard(ranks_of(wrapper.process_group))
        if copies is None:
            reason = "FSDP's group is not a regular part of the data-parallel ranks"
            return WeightDescription(ShardingInfo(withheld_because=reason))
        return WeightDescription(ShardingInfo(copies=copies))


def _route_in_fsdp2(fsdp_param: Any) -> GradientRoute | None:
    """Route to the gathered parameter, which the first forward pass makes once and for all."""
    gathered = getattr(fsdp_param, "_unsharded_param", None)
    placement = getattr(fsdp_param, "fsdp_placement", None)
    if gathered is None or getattr(placement, "dim", 0) != 0:
        return None
    shard = getattr(fsdp_param.mesh_info, "shard_mesh_rank", 0)
    return GradientRoute(gathered, kept_from=shard * fsdp_param.padded_sharded_param_size.numel())


def _route_in_fsdp1(flat: Any, number: int) -> GradientRoute:
    """Route to one weight's slice of the flat parameter, which has padding between the weights."""
    ends = itertools.accumulate(flat._numels_with_padding)
    of_weights = itertools.compress(ends, [not is_padding for is_padding in flat._is_padding_mask])
    end = next(itertools.islice(of_weights, number, None))
    kept_from = flat._shard_param_infos[number].intra_param_start_idx or 0
    return GradientRoute(flat, slice(end - flat._numels[number], end), kept_from)


def _is_fsdp1(module: nn.Module) -> bool:
    return is_a(module, "FullyShardedDataParallel", package="torch.")


def _parameter_groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]
