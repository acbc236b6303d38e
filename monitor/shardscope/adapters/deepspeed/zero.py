"""Where ZeRO keeps each rank's piece of a weight. DeepSpeed's private state is read only here.

Its ``safe_get_full_*`` functions communicate on the run's own groups, so they are never called.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardscope.adapters.groups import ranks_of
from shardscope.core.grid import RankView
from shardscope.core.placement import Copies, ShardingInfo
from shardscope_hooks.tensors import Unmeasurable

_ON_DISK = "DeepSpeed keeps it on disk"
_STAGE_3_GRADIENTS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"


class Piece(NamedTuple):
    """A weight's part of one of the tensors that the inner optimizer updates."""

    whole: torch.Tensor
    start: int
    size: int

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Cut this piece from a tensor that is shaped like ``whole``."""
        return tensor.detach().reshape(-1)[self.start : self.start + self.size]


def is_partitioned(parameter: object) -> bool:
    """Whether ZeRO-3 manages the parameter, which is then empty between its uses."""
    return hasattr(parameter, "ds_id")


def is_expert(parameter: object) -> bool:
    return getattr(parameter, "allreduce", True) is False and hasattr(parameter, "group_name")


def group_of(parameter: Any) -> dist.ProcessGroup | None:
    """The ranks among which ZeRO splits a weight's gradient and state, if it does."""
    if is_partitioned(parameter):
        return parameter.ds_process_group or dist.group.WORLD
    return parameter._dp_group if hasattr(parameter, "_hp_mapping") else None


def sharding_of_pieces(parameter: Any, view: RankView) -> ShardingInfo:
    group = group_of(parameter)
    assert group is not None
    if is_expert(parameter):  # It is split among all that hold it.
        return ShardingInfo(copies=Copies(piece=view.rank))
    copies = view.copies_of_shard(ranks_of(group))
    if copies is None:
        reason = "ZeRO's group is not a regular part of the data-parallel ranks"
        return ShardingInfo(withheld_because=reason)
    return ShardingInfo(copies=copies)


def local_values(parameter: Any) -> torch.Tensor:
    """This rank's partition of a ZeRO-3 weight, without its padding."""
    partition: torch.Tensor = parameter.ds_tensor
    if partition.numel() != parameter.ds_tensor.ds_numel:
        raise Unmeasurable(_ON_DISK)
    return partition.detach()[: _unpadded_size(parameter)]


def local_gradient(optimizer: Any, parameter: Any) -> torch.Tensor | None:
    """This rank's piece of a gradient, valid from a step's last backward pass to its update."""
    if is_partitioned(parameter):
        if optimizer.offload_optimizer:
            partition = optimizer.get_local_fp32_grad_for_param(parameter)
        else:
            partition = getattr(optimizer, _STAGE_3_GRADIENTS)[parameter.ds_id]
        return partition[: _unpadded_size(parameter)]  # type: ignore[no-any-return]
    mapping = parameter._hp_mapping
    if mapping is None:  # Other ranks have all of it.
        return None
    try:
        gradient: torch.Tensor = mapping.get_lp_grad_fragment(parameter._index_in_param_group)
    except ValueError:  # There has been no backward pass.
        return None
    address = mapping.lp_fragment_address
    if gradient.numel() == address.numel:
        return gradient
    return Piece(gradient, address.start, address.numel).of(gradient)  # BF16_Optimizer's is whole.


def local_piece(optimizer: Any, parameter: Any) -> Piece | None:
    if is_partitioned(parameter):
        group, start, _ = optimizer.grad_position[optimizer.get_param_id(parameter)]
        whole = optimizer.fp32_partitioned_groups_flat[group]
        return Piece(whole, start, _unpadded_size(parameter))
    mapping = parameter._hp_mapping
    if mapping is None:
        return None
    partitions = getattr(optimizer, "single_partition_of_fp32_groups", None)
    whole = (partitions or optimizer.fp32_groups_flat_partition)[mapping.param_group_index]
    return Piece(whole, mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel)


def local_start(parameter: Any) -> int:
    """Where this rank's piece begins in the flattened weight."""
    if is_partitioned(parameter):
        return int(dist.get_rank(group_of(parameter)) * parameter.ds_tensor.ds_numel)
    mapping = parameter._hp_mapping
    return 0 if mapping is None else int(mapping.lp_fragment_address.start)


def clipping_norm(optimizer: Any) -> torch.Tensor | float | None:
    """The gradient norm by which the latest step clipped. With experts it is only an average, so
    there is none.
    """
    if not getattr(optimizer, "clip_grad", 0) or getattr(optimizer, "has_moe_layers", False):
        return None
    return getattr(optimizer, "_global_grad_norm", None)


def problem_with(optimizer: Any, parameter: Any, is_gradient: bool) -> str | None:
    """Why a weight's gradient, or its update and state, cannot be read."""
    if getattr(optimizer, "swap_optimizer", False):
        return _ON_DISK
    uses_muon = getattr(parameter, "use_muon", False)
    if is_gradient and uses_muon and "muon" in type(optimizer.optimizer).__name__.lower():
        return "ZeRO has replaced it by Muon's update before the step"
    return None


def _unpadded_size(parameter: Any) -> int:
    partition_size = parameter.ds_tensor.ds_numel
    before = dist.get_rank(group_of(parameter)) * partition_size
    return int(min(max(parameter.ds_numel - before, 0), partition_size))
