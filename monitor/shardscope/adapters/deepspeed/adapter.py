"""DeepSpeed: its engine and groups, ZeRO-3's partitions, its pipelines and its experts."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from shardscope.adapters.base import Adapter, all_nodes, all_weights, all_wrappers, is_a
from shardscope.adapters.deepspeed import zero
from shardscope.adapters.deepspeed.optimizer import DeepSpeedOptimizer
from shardscope.adapters.descriptions import (
    ModelDescription,
    ModuleCall,
    RankDescription,
    Router,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.groups import Axes, ranks_of
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.adapters.optimizers import OptimizerAdapter, unwrap_optimizer
from shardscope.core.grid import RankView
from shardscope.core.placement import Copies, ShardingInfo

_NEEDS_OPTIMIZER = "only DeepSpeed's optimizer has its gradient; pass watch() the engine"


class DeepSpeedAdapter(Adapter):
    """Works without an engine too, since a trainer's callback is given only the model."""

    @staticmethod
    def unwrap(module: nn.Module) -> nn.Module | None:
        inner: Any = module.module if _is_engine(module) else None
        return inner  # type: ignore[no-any-return]

    @staticmethod
    def rename(owner: Node, key: str, member: object) -> str | None:
        if owner.name.rpartition(".")[2] != "deepspeed_experts" or not key.isdigit():
            return None
        for ancestor in owner.ancestors():
            layer: Any = ancestor.module
            if is_a(layer, "MOELayer") and layer.ep_group is not None:
                return str(layer.ep_group.rank() * layer.num_local_experts + int(key))
        return None

    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._engine: Any = next(filter(_is_engine, all_wrappers(chunks)), None)
        self._weights = all_weights(chunks) if "deepspeed" in sys.modules else []
        nodes = all_nodes(chunks) if self._weights else []
        gates = [node for node in nodes if is_a(node.module, "TopKGate")]
        self._routers = {gate: _router(gate.module) for gate in gates}
        self._inside_gates = {node for node in nodes if node.parent in self._routers}
        root: Any = chunks[0].root
        self._pipeline = root if is_a(root, "PipelineModule", package="deepspeed") else None

    def adapt_optimizer(self, optimizer: object) -> OptimizerAdapter | None:
        """Any optimizer that an engine was given, or has returned, stands for the engine's."""
        engine = self._engine
        if engine is not None and not is_a(engine.optimizer, "DummyOptim", "NoneType"):
            known = (engine, engine.optimizer, engine.client_optimizer, engine.basic_optimizer)
            if optimizer is None or any(optimizer is unwrap_optimizer(alias) for alias in known):
                return DeepSpeedOptimizer(engine.optimizer, engine)
        if is_a(optimizer, "DeepSpeedOptimizer", package="deepspeed"):
            return DeepSpeedOptimizer(optimizer, None)
        return None

    def describe_model(self) -> ModelDescription:
        data_group = self._data_group()
        if data_group is None:
            return ModelDescription(routers=self._routers)
        partitioned = [weight for weight in self._weights if zero.is_partitioned(weight.parameter)]
        return ModelDescription(
            is_pipeline=self._pipeline is not None,
            values=dict.fromkeys(partitioned, zero.local_values),
            never_called=self._inside_gates,
            routers=self._routers,
            is_passive_hook=_is_zero_hook if partitioned else None,
            data_groups=[data_group],
            gradient_divisor=float,
            hides_gradients=any(zero.group_of(weight.parameter) for weight in self._weights),
        )

    def describe_ranks(self) -> RankDescription:
        data_group = self._data_group()
        if data_group is None:
            return RankDescription()
        axes: Axes = {"dp": ranks_of(data_group)}
        if getattr(self._engine, "sequence_parallel_size", 1) > 1:
            axes["cp"] = ranks_of(self._engine.seq_parallel_group)
        if self._pipeline is not None:
            axes["pp"] = tuple(self._pipeline.mpu().pp_group)
        return RankDescription(axes)

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        return TensorDescription(is_further_call=self._is_tied(call.node))

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        if not self._weights:
            return WeightDescription()
        parameter = weight.parameter
        sharding = ShardingInfo(copies=_copies_of_expert(parameter, view))
        if zero.is_partitioned(parameter):
            sharding = zero.sharding_of_pieces(parameter, view)
        return WeightDescription(
            sharding,
            is_tied_copy=self._is_tied(weight.owner) and self._is_synchronised(weight),
            gradient_problem=_NEEDS_OPTIMIZER if zero.group_of(parameter) else None,
        )

    def _is_tied(self, node: Node) -> bool:
        """Whether the one-process pipeline would have one such module for several stages."""
        return self._pipeline is not None and node.name.startswith("tied_modules.")

    def _is_synchronised(self, weight: Weight) -> bool:
        """Whether DeepSpeed keeps this weight of a tied module equal across the stages."""
        _, key, path = weight.name.split(".", 2)
        return path in self._pipeline.tied_weight_attrs[key]  # type: ignore[union-attr]

    def _data_group(self) -> dist.ProcessGroup | None:
        if self._engine is not None:
            return self._engine.seq_data_parallel_group or self._engine.data_parallel_group  # type: ignore[no-any-return]
        groups = filter(None, (zero.group_of(weight.parameter) for weight in self._weights))
        return max(groups, key=lambda group: group.size(), default=None)


def _router(gate: Any) -> Router:
    """Describe a ``TopKGate``, whose last output is the experts' counts before any token drop."""
    return Router(gate.wg.out_features, lambda output: output[-1], lambda counts, experts: counts)


def _is_engine(module: object) -> bool:
    return is_a(module, "DeepSpeedEngine", package="deepspeed")


def _is_zero_hook(hook: object) -> bool:
    """Whether the hook is ZeRO-3's. That replaces each output by an alias, which gets no gradient
    from uses of the original.
    """
    return str(getattr(hook, "__module__", "")).startswith("deepspeed.runtime.zero")


def _copies_of_expert(parameter: Any, view: RankView) -> Copies | None:
    if not zero.is_expert(parameter):
        return None
    from deepspeed.utils import groups

    holders = ranks_of(groups._get_expert_data_parallel_group(parameter.group_name))
    number = holders.index(view.rank)
    return Copies(number, len(holders), min(holders), is_spare=number > 0)
