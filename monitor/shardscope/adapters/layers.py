"""Column- and row-parallel layers of any library, recognised by the names of their classes."""

from __future__ import annotations

import enum
import re
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from shardscope import private
from shardscope.adapters.base import Adapter, Passage, is_a
from shardscope.capture.model import Chunk, Node, Weight
from shardscope.core import kinds
from shardscope.core.messages import name_ranks
from shardscope.core.placement import Placement, PlacementHint, ShardingInfo, Source
from shardscope.group import Axes, ranks_of
from shardscope_hooks.lineage import is_gathered
from shardscope_hooks.probes import Role


class Layer(enum.Enum):
    COLUMN = enum.auto()
    ROW = enum.auto()
    EMBEDDING = enum.auto()
    DUPLICATED = enum.auto()
    """One of TransformerEngine's that is the same on all ranks."""


_CLASS_NAMES = {
    Layer.COLUMN: re.compile(r"Col(umn)?\w*Parallel\w*(Linear|Conv)|_Col$|VocabParallel(LM)?Head"),
    Layer.ROW: re.compile(r"Row\w*Parallel\w*(Linear|Conv)|_Row$"),
    Layer.EMBEDDING: re.compile(r"^(Vocab)?ParallelEmbedding"),
}
_MODES = {"column": Layer.COLUMN, "row": Layer.ROW, None: Layer.DUPLICATED}
_OWN_TENSOR = re.compile(r"(weight|bias)\d*")  # Grouped layers number theirs by expert.
_GROUP_ATTRIBUTES = ("tp_group", "_tp_group", "tensor_parallel_group", "model_parallel_group")
_GLOBAL_GROUPS = {
    "megatron.core.parallel_state": "get_tensor_model_parallel_group",
    "megatron.mpu": "get_model_parallel_group",
    "apex.transformer.parallel_state": "get_tensor_model_parallel_group",
    "fairscale.nn.model_parallel.initialize": "get_model_parallel_group",
}


def layer_of(module: nn.Module) -> Layer | None:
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
    """Of a parallel layer's own parameter. A norm that is fused into the layer is replicated."""
    layer = layer_of(module)
    if layer is Layer.DUPLICATED or (layer and attribute.startswith("layer_norm_")):
        return Placement.REPLICATED
    if layer is None or not _OWN_TENSOR.fullmatch(attribute):
        return None
    replicated = layer is Layer.ROW and attribute.startswith("bias")
    return Placement.REPLICATED if replicated else Placement.SHARDED


class LayersAdapter(Adapter):
    def inspect(self, chunks: Sequence[Chunk]) -> None:
        self._nodes = [node for chunk in chunks for node in chunk.nodes]
        found = ((node, layer_of(node.module)) for node in self._nodes)
        self._layers = {
            node: layer for node, layer in found if layer not in (None, Layer.DUPLICATED)
        }
        self._tokens: dict[Node, torch.Size] = {}
        """For each row-parallel layer, the shape of its latest input without the features."""

    def axes(self) -> Axes:
        groups = {ranks_of(group) for node in self._nodes if (group := self._carried_group(node))}
        if not groups and self._layers:
            groups = _global_groups()
        self._found = groups
        # Expert and duplicated layers have groups of their own, which are no larger.
        return {"tp": max(groups, key=len)} if groups else {}

    def check_found(self, axes: Axes) -> None:
        # A data-parallel group that fills the world leaves no room for tensor parallelism.
        if self._layers and not {"tp", "dp"} & axes.keys():
            name = next(iter(self._layers)).name
            raise ValueError(
                f"the model has tensor-parallel layers, such as {name}, but their process group"
                " cannot be found; pass group=shardscope.ProcessGroup(tp_degree=...), or"
                " group=shardscope.ProcessGroup.from_groups(tp=...)"
            )
        widest = [ranks for ranks in self._found if len(ranks) > 1]
        if len(widest) > 1 and not any(is_a(n.module, "MegatronModule") for n in self._nodes):
            listing = " and ".join(map(name_ranks, sorted(widest)))
            raise ValueError(
                f"the model's parallel layers carry different groups ({listing}); say which is"
                " tensor-parallel with group=shardscope.ProcessGroup.from_groups(tp=...)"
            )

    def role(self, passage: Passage) -> Role | None:
        layer, module = self._layers.get(passage.node), passage.node.module
        if layer is None or getattr(module, "is_expert", False):
            return None
        if passage.kind in (kinds.INPUT, kinds.INPUT_GRAD):
            if layer is Layer.ROW and passage.tensor is not None:
                self._tokens[passage.node] = passage.tensor.shape[:-1]
            return Role.ROW_INPUT if layer is Layer.ROW and _takes_shard(module) else None
        sharded = layer is Layer.COLUMN and not _gathers(module, passage.tensor)
        return Role.COLUMN_OUTPUT if sharded else Role.WHOLE

    def flow_spread(self, passage: Passage) -> ShardingInfo | None:
        if passage.suffix:
            return None
        if self.role(passage) in (Role.COLUMN_OUTPUT, Role.ROW_INPUT):
            return _structural(Placement.SHARDED)
        node = passage.node
        layer = self._layer_around(node)
        if passage.kind in (kinds.INPUT, kinds.INPUT_GRAD):
            return _structural(Placement.SHARDED) if layer is Layer.ROW else None
        if layer is not None:
            return _structural(Placement.SHARDED if layer is Layer.COLUMN else Placement.PARTIAL)
        if self._layers.get(node) is not Layer.ROW or passage.tensor is None:
            return None
        if not _reduces(node.module):
            return _structural(Placement.PARTIAL)
        # With all its tokens and features, it has not been scattered, and may not be reduced yet.
        weight = private.own_weight(node.module)
        whole = (*self._tokens.get(node, [-1]), *getattr(weight, "shape", ())[:1])
        return ShardingInfo(is_unsplit=passage.tensor.shape == whole)

    def weight_spread(self, weight: Weight, kind: str) -> ShardingInfo | None:
        placement = tensor_placement(weight.owner.module, weight.attribute)
        if placement is None and (layer := self._layer_around(weight.owner)):
            replicated = layer is Layer.ROW and weight.attribute == "bias"
            placement = Placement.REPLICATED if replicated else Placement.SHARDED
        return None if placement is None else _structural(placement)

    def _layer_around(self, node: Node) -> Layer | None:
        """The parallel layer that does its work through this plain ``Linear`` or ``Embedding``."""
        outer = node.parent
        if outer is None or outer not in self._layers or node in self._layers:
            return None
        working = [child for child in outer.module.children() if _has_weight(child)]
        has_own = _has_weight(outer.module)
        return self._layers[outer] if working == [node.module] and not has_own else None

    def _carried_group(self, node: Node) -> dist.ProcessGroup | None:
        attributes = vars(node.module)
        names = [*_GROUP_ATTRIBUTES, *(attributes if node in self._layers else ())]
        values = (attributes.get(name) for name in names)
        return next((value for value in values if isinstance(value, dist.ProcessGroup)), None)


def _global_groups() -> set[tuple[int, ...]]:
    for module, function in _GLOBAL_GROUPS.items():
        try:
            return {ranks_of(getattr(sys.modules[module], function)())}
        except (KeyError, AttributeError, AssertionError, RuntimeError, ValueError):
            continue  # Not imported, or not initialised.
    return set()


def _has_weight(module: nn.Module) -> bool:
    return private.own_weight(module) is not None


def _structural(placement: Placement) -> ShardingInfo:
    return ShardingInfo(PlacementHint(placement, Source.STRUCTURE))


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
    weight = private.own_weight(column)
    if width is None and isinstance(weight, torch.Tensor) and weight.dim() == 2:
        width = len(weight) if output.shape[-1:] != weight.shape[1:] else None
    return is_gathered(output) or (
        width is not None and output.dim() > 0 and output.shape[-1] > width
    )
