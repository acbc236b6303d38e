"""Column- and row-parallel layers of any library, recognised by the names of their classes."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, all_nodes, is_a
from shardscope.adapters.descriptions import (
    ModuleCall,
    RankDescription,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.groups import ranks_of
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.core.grid import RankView
from shardscope.core.messages import name_ranks
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.lineage import Role, is_gathered


class Layer(enum.Enum):
    COLUMN = enum.auto()
    ROW = enum.auto()
    EMBEDDING = enum.auto()
    DUPLICATED = enum.auto()
    """A layer that is the same on all ranks."""


_CLASS_NAMES = {
    Layer.COLUMN: re.compile(r"Col(umn)?\w*Parallel\w*(Linear|Conv)|_Col$|VocabParallel(LM)?Head"),
    Layer.ROW: re.compile(r"Row\w*Parallel\w*(Linear|Conv)|_Row$"),
    Layer.EMBEDDING: re.compile(r"^(Vocab)?ParallelEmbedding"),
}
_MODES = {"column": Layer.COLUMN, "row": Layer.ROW, None: Layer.DUPLICATED}
_LAYER_TENSOR = re.compile(r"(weight|bias)\d*")  # Grouped layers number theirs by expert.
_GROUP_ATTRIBUTES = ("tp_group", "_tp_group", "tensor_parallel_group", "model_parallel_group")
_GLOBAL_GROUPS = {
    "megatron.core.parallel_state": "get_tensor_model_parallel_group",
    "megatron.mpu": "get_model_parallel_group",
    "apex.transformer.parallel_state": "get_tensor_model_parallel_group",
    "fairscale.nn.model_parallel.initialize": "get_model_parallel_group",
}

_SPLIT_DIMS: dict[Layer | None, int] = {Layer.COLUMN: 0, Layer.ROW: 1}


def layer_of(module: nn.Module) -> Layer | None:
    """Classify a parallel layer. Whatever its class, one whose group has one rank splits nothing.

    Such an expert's layer is not duplicated, though, since each rank has other experts.
    """
    layer = _layer_by_class(module)
    group = None if layer is None else carried_group(module)
    if group is not None and group.size() == 1 and not getattr(module, "is_expert", False):
        return Layer.DUPLICATED
    return layer


def carried_group(module: nn.Module) -> dist.ProcessGroup | None:
    """Find the process group that a module holds. A parallel layer may keep it under any name."""
    attributes = vars(module)
    is_parallel = _layer_by_class(module) or is_a(module, "TensorParallel_Layer")  # DeepSpeed's.
    names = [*_GROUP_ATTRIBUTES, *(attributes if is_parallel else ())]
    values = (attributes.get(name) for name in names)
    return next((value for value in values if isinstance(value, dist.ProcessGroup)), None)


def _layer_by_class(module: nn.Module) -> Layer | None:
    for cls in type(module).__mro__:
        for layer, pattern in _CLASS_NAMES.items():
            if pattern.search(cls.__name__):
                return layer
    if is_a(module, "TELinear") or is_a(
        module, "Linear", "LayerNormLinear", package="transformer_engine"
    ):
        return _MODES.get(getattr(module, "parallel_mode", None))
    return None


def tensor_placement(module: nn.Module, attribute: str) -> Placement | None:
    """The placement of a parallel layer's parameter. A norm fused into the layer is replicated."""
    layer = layer_of(module)
    if layer is Layer.DUPLICATED or (layer and attribute.startswith("layer_norm_")):
        return Placement.REPLICATED
    if layer is None or not _LAYER_TENSOR.fullmatch(attribute):
        return None
    replicated = layer is Layer.ROW and attribute.startswith("bias")
    return Placement.REPLICATED if replicated else Placement.SHARDED


class LayersAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._nodes = all_nodes(chunks)
        self._layers: dict[Node, Layer] = {}
        for node in self._nodes:
            layer = layer_of(node.module)
            if layer is not None and layer is not Layer.DUPLICATED:
                self._layers[node] = layer

    def describe_ranks(self) -> RankDescription:
        carried = [carried_group(node.module) for node in self._nodes]
        groups = {ranks_of(group) for group in carried if group is not None}
        if not groups and self._layers:
            groups = _global_groups()
        if all(len(ranks) == 1 for ranks in groups):  # Other layers may be split all the same.
            return RankDescription(has_parallel_layers=bool(self._layers) and not groups)

        # Megatron's expert and duplicated layers have groups of their own, which are no larger.
        problem = None
        shared = sorted(ranks for ranks in groups if len(ranks) > 1)
        if len(shared) > 1 and not any(is_a(n.module, "MegatronModule") for n in self._nodes):
            problem = (
                "the model's parallel layers carry different groups"
                f" ({' and '.join(map(name_ranks, shared))}); say which is tensor-parallel with"
                " group=shardscope.ProcessGroup.from_groups(tp=...)"
            )
        return RankDescription({"tp": max(groups, key=len)}, problem=problem)

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        if call.suffix:
            return TensorDescription()
        role = self._role_of(call)
        if role in (Role.COLUMN_OUTPUT, Role.ROW_INPUT):
            return TensorDescription.of(ShardingInfo.split_along(-1, Source.STRUCTURE), role)
        if call.is_input:
            is_shard = self._layer_around(call.node) is Layer.ROW
            sharding = _structural(Placement.SHARDED) if is_shard else ShardingInfo()
            return TensorDescription.of(sharding, role)
        return TensorDescription.of(self._output_sharding(call), role)

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        placement = tensor_placement(weight.owner.module, weight.attribute)
        layer = self._layer_around(weight.owner)
        if placement is None and layer is not None:
            is_replicated = layer is Layer.ROW and weight.attribute == "bias"
            placement = Placement.REPLICATED if is_replicated else Placement.SHARDED
        if placement is None:
            return WeightDescription()
        split_dim = _SPLIT_DIMS.get(layer_of(weight.owner.module))
        if placement is Placement.SHARDED and split_dim is not None:
            return WeightDescription(ShardingInfo.split_along(split_dim, Source.STRUCTURE))
        return WeightDescription(_structural(placement))

    def _role_of(self, call: ModuleCall) -> Role:
        layer, module = self._layers.get(call.node), call.node.module
        if layer is None or getattr(module, "is_expert", False):
            return Role.UNKNOWN
        if call.is_input:
            return Role.ROW_INPUT if layer is Layer.ROW and _takes_shard(module) else Role.UNKNOWN
        is_shard = layer is Layer.COLUMN and not _gathers(module, call.tensor)
        return Role.COLUMN_OUTPUT if is_shard else Role.WHOLE

    def _output_sharding(self, call: ModuleCall) -> ShardingInfo:
        """The sharding of an output other than a column-parallel layer's shard."""
        around = self._layer_around(call.node)
        if around is not None:
            return _structural(Placement.SHARDED if around is Layer.COLUMN else Placement.PARTIAL)
        if self._layers.get(call.node) is not Layer.ROW or call.tensor is None:
            return ShardingInfo()
        if not _reduces(call.node.module):
            return _structural(Placement.PARTIAL)
        # With all its tokens and features, it has not been scattered, and may not be reduced yet.
        weight = private.direct_weight(call.node.module)
        if weight is None or call.first_input is None:
            return ShardingInfo()
        whole_shape = (*call.first_input.shape[:-1], *weight.shape[:1])
        is_scattered = call.tensor.shape[1:] == whole_shape[1:] and call.tensor.shape != whole_shape
        return ShardingInfo(
            is_unsplit=call.tensor.shape == whole_shape, split_dim=0 if is_scattered else None
        )

    def _layer_around(self, node: Node) -> Layer | None:
        """The parallel layer that does its work through this plain ``Linear`` or ``Embedding``."""
        outer = node.parent
        if outer is None or outer not in self._layers or node in self._layers:
            return None
        working = [child for child in outer.module.children() if _has_weight(child)]
        if working != [node.module] or _has_weight(outer.module):
            return None
        return self._layers[outer]


def _global_groups() -> set[tuple[int, ...]]:
    """Ask the libraries that keep their tensor-parallel group in a global variable."""
    for module, function in _GLOBAL_GROUPS.items():
        try:
            return {ranks_of(getattr(sys.modules[module], function)())}
        except (KeyError, AttributeError, AssertionError, RuntimeError, ValueError):
            continue  # Not imported, or not initialised.
    return set()


def _has_weight(module: nn.Module) -> bool:
    return private.direct_weight(module) is not None


def _structural(placement: Placement) -> ShardingInfo:
    return ShardingInfo.of(placement, Source.STRUCTURE)


def _takes_shard(row: nn.Module) -> bool:
    return all(getattr(row, flag, True) for flag in ("input_is_parallel", "parallel_input"))


def _reduces(row: nn.Module) -> bool:
    return getattr(row, "reduce_results", True) and not getattr(row, "parallel_output", False)


def _gathers(column: nn.Module, output: torch.Tensor | None) -> bool:
    if getattr(column, "gather_output", False):
        return True
    if output is None:
        return False
    # Megatron can be told to gather call by call.
    width = getattr(column, "output_size_per_partition", None)
    weight = private.direct_weight(column)
    if width is None and weight is not None and weight.dim() == 2:
        may_be_transposed = output.shape[-1:] == weight.shape[1:]
        width = None if may_be_transposed else len(weight)
    is_wider = width is not None and output.dim() > 0 and output.shape[-1] > width
    return is_wider or is_gathered(output)
