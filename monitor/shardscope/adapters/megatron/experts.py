"""Megatron's routed experts, whose process groups cut across the other axes."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from shardscope.adapters.base import is_a
from shardscope.adapters.descriptions import ModuleCall, TensorDescription
from shardscope.adapters.layers import Layer, layer_of
from shardscope.adapters.model import Node
from shardscope.core.grid import RankView, describe_degrees
from shardscope.core.placement import Copies, Placement, ShardingInfo, Source

_GROUPED_TENSOR = re.compile(r"(weight|bias)(\d+)")
_PADDING_EXPERTS = ("SequentialMLP", "TEGroupedMLP")
_WHOLE_EXPERTS = ("MLP", "SequentialMLP", "GroupedMLP", "TEGroupedMLP")


def is_expert(node: Node) -> bool:
    """Whether the module is, or is part of, the routed experts of a MoE layer."""
    for child in (node, *node.ancestors()):
        layer = None if child.parent is None else child.parent.module
        is_moe_layer = hasattr(layer, "local_expert_indices")
        if is_moe_layer and child.module is getattr(layer, "experts", None):
            return True
    return False


def why_padded(node: Node, config: Any) -> str | None:
    """Say why the tensors of an expert's module hold rows that are no token's, if they do."""
    if getattr(config, "moe_expert_rank_capacity_factor", None):
        return "it is in a buffer of fixed size, whose unused part may hold anything"
    if getattr(config, "moe_router_padding_for_quantization", False):
        return "each rank pads its experts' tokens for quantisation"
    is_quantised = getattr(config, "fp8", None) or getattr(config, "fp4", None)
    if is_quantised and any(is_a(outer.module, *_PADDING_EXPERTS) for outer in node.ancestors()):
        return "each expert's tokens are padded for quantisation"
    return None


def global_expert_key(owner: Node, key: str) -> str | None:
    """The key of an expert, or of a grouped layer's tensor, with the expert's global number."""
    for ancestor in owner.ancestors():
        experts: Any = getattr(ancestor.module, "local_expert_indices", None)
        if experts is None:
            continue
        if owner.name.rpartition(".")[2] == "local_experts" and key.isdigit():
            return str(experts[int(key)])
        match = _GROUPED_TENSOR.fullmatch(key)
        if match and hasattr(owner.module, "num_gemms"):
            return f"{match[1]}{experts[int(match[2])]}"
        return None
    return None


def describe_expert_layout(config: Any) -> str:
    if not getattr(config, "num_moe_experts", None):
        return ""
    ep, tp = config.expert_model_parallel_size, config.expert_tensor_parallel_size
    if ep == 1 and tp == config.tensor_model_parallel_size:
        return ""
    return describe_degrees(ep=ep, expert_tp=tp) or "ep=1"


@dataclass(frozen=True)
class ExpertGroups:
    """The process groups of this rank's experts, and the sharding that follows from them."""

    view: RankView
    tensor_ranks: tuple[int, ...]
    """The ranks that split one expert."""
    data_ranks: tuple[int, ...]
    """The ranks that hold copies of one expert's piece."""

    def describe_tensor(self, call: ModuleCall) -> TensorDescription:
        """Experts see distinct tokens, except within their own tensor-parallel group."""
        module = call.node.module
        outer_layer = Layer.COLUMN if call.is_input else Layer.ROW
        is_at_edge = is_a(module, *_WHOLE_EXPERTS) or layer_of(module) is outer_layer
        if len(self.tensor_ranks) == 1 or not is_at_edge:
            return TensorDescription.of(ShardingInfo.of(Placement.SHARDED, Source.MEGATRON))

        reason = "it is a partial sum over the expert's tensor-parallel ranks"
        partial = ShardingInfo.of(Placement.PARTIAL, Source.MEGATRON)
        partial |= ShardingInfo(withheld_because=reason)
        if call.is_input:
            return TensorDescription(sharding=self._same_on_all(), gradient_sharding=partial)
        return TensorDescription(sharding=partial, gradient_sharding=self._same_on_all())

    def weight_sharding(self, is_replicated: bool) -> ShardingInfo | None:
        """Say whether this rank's copy of a weight counts. None if the groups are the grid's."""
        view = self.view
        has_usual_tp = self.tensor_ranks == view.tp_ranks
        if has_usual_tp and set(self.data_ranks) == set(view.data_ranks):
            return None
        number = self.data_ranks.index(view.rank)
        total = len(self.data_ranks)
        piece = min(self.data_ranks)
        placement = Placement.SHARDED
        if is_replicated and has_usual_tp:
            placement = Placement.REPLICATED
        elif is_replicated:  # The expert's tensor-parallel ranks are so many more copies.
            number += total * self.tensor_ranks.index(view.rank)
            total *= len(self.tensor_ranks)
            piece -= view.rank - min(self.tensor_ranks)
        copies = Copies(number, total, piece, is_spare=number > 0)
        return ShardingInfo.of(placement, Source.MEGATRON, copies)

    def _same_on_all(self) -> ShardingInfo:
        """The sharding of a tensor that is the same on the expert's tensor-parallel ranks."""
        ranks = self.tensor_ranks
        if ranks == self.view.tp_ranks:
            return ShardingInfo.of(Placement.REPLICATED, Source.MEGATRON)
        number = ranks.index(self.view.rank)
        copies = Copies(number, len(ranks), min(ranks), is_spare=number > 0)
        return ShardingInfo.of(Placement.SHARDED, Source.MEGATRON, copies)
