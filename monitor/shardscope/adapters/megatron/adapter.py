"""Megatron-Core: its groups, names, placements and gradient scaling."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from shardscope.adapters.base import (
    Adapter,
    ExpertListener,
    LoopListener,
    all_nodes,
    all_weights,
    all_wrappers,
    is_a,
)
from shardscope.adapters.descriptions import (
    ModelDescription,
    ModuleCall,
    RankDescription,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.groups import Axes, ranks_of, world
from shardscope.adapters.layers import tensor_placement
from shardscope.adapters.megatron.attention import attention_modules
from shardscope.adapters.megatron.expert_outputs import (
    expert_taps,
    follow_dispatchers,
    stacked_experts,
)
from shardscope.adapters.megatron.experts import (
    ExpertGroups,
    describe_expert_layout,
    global_expert_key,
    is_expert,
    why_padded,
)
from shardscope.adapters.megatron.graphs import attach_to_replays, partial_calls, without_pre_hooks
from shardscope.adapters.megatron.mtp import embeds_again, head_namers
from shardscope.adapters.megatron.optimizer import MegatronOptimizer
from shardscope.adapters.megatron.routers import MegatronRouters
from shardscope.adapters.megatron.schedule import OverlapSchedule
from shardscope.adapters.megatron.weight_shards import (
    ShardGroups,
    is_weight_shard,
    weight_without_padding,
)
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.core.grid import RankView
from shardscope.core.layout import UnsupportedLayout
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.attachments import MethodWrapper, Removable

_AXES = ("tp", "cp", "dp", "pp")
_GETTERS = {
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
    "expt_dp": "get_expert_data_parallel_group",
}
_WEIGHT_SHARD_GROUPS = ("gtp_remat", "expt_gtp_remat", "dp_gtp_remat", "dp_cp")
_WRAPPERS = ("_BaseDataParallel", "DistributedDataParallel", "Float16Module")
_BLOCKS = ("TransformerBlock", "TransformerLayer", "HybridStack", "MambaStack", "MambaLayer")
_RESIDUAL_STREAM = (*_BLOCKS, "Attention", "MLP", "MoELayer")
_PER_HEAD = ("core_attention", "q_layernorm", "k_layernorm")
_LATE_GRADIENTS = ("defer_embedding_wgrad_compute", "delay_wgrad_compute")
"""Settings with which some weight gradients are computed outside autograd."""
_OUTPUT_WEIGHT = "output_layer.weight"
_NEEDS_OPTIMIZER = "only the distributed optimizer knows which slice is valid; pass it to watch()"
_PADDED_SHARD = "a weight shard's gradient is read through Megatron's optimizer; pass it to watch()"


class MegatronAdapter(Adapter):
    @staticmethod
    def unwrap(module: nn.Module) -> nn.Module | None:
        if not is_a(module, *_WRAPPERS, package="megatron"):
            return None
        inner: nn.Module = module.module  # type: ignore[assignment]
        return inner

    @staticmethod
    def rename(owner: Node, key: str, member: object) -> str | None:
        is_layer = owner.name.rpartition(".")[2] == "layers" and is_a(member, "MegatronModule")
        if not is_layer:
            return global_expert_key(owner, key)
        number = getattr(member, "layer_number", None)
        # A stack inside a layer, as in multi-token prediction, is numbered within it.
        is_nested = any(hasattr(node.module, "layer_number") for node in owner.ancestors())
        return None if number is None or is_nested else str(number - 1)

    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        _refuse_megatron_fsdp(chunks)
        self._chunks = chunks
        modules = [node.module for node in all_nodes(chunks)]
        self._is_in_use = any(type(module).__module__.startswith("megatron.") for module in modules)
        self._groups = _ranks_of_groups(chunks[0].root) if self._is_in_use else {}
        self._configs = list(filter(None, map(_config_of, modules)))
        self._config: Any = next(iter(self._configs), None)
        """The whole model's configuration. A part, such as a vision tower, may have its own."""
        self._ddp: list[Any] = [
            wrapper for wrapper in all_wrappers(chunks) if hasattr(wrapper, "scale_gradients")
        ]
        weights = all_weights(chunks)
        self._shards = [weight for weight in weights if is_weight_shard(weight.parameter)]
        self._check_shards()
        self._is_language_model = all(is_a(chunk.root, "LanguageModule") for chunk in chunks)
        if self._is_language_model:
            self._check_chunks()
        self._routers = MegatronRouters(chunks)
        self._schedules: dict[Chunk, OverlapSchedule] = {}
        if getattr(self._config, "overlap_moe_expert_parallel_comm", False):
            planning = [chunk for chunk in chunks if hasattr(chunk.root, "build_schedule_plan")]
            self._schedules = {chunk: OverlapSchedule(chunk) for chunk in planning}

    def adapt_optimizer(self, optimizer: object) -> OptimizerAdapter | None:
        return MegatronOptimizer(optimizer) if is_a(optimizer, "MegatronOptimizer") else None

    def describe_model(self) -> ModelDescription:
        return ModelDescription(
            is_pipeline=self._is_language_model or bool(self._ddp),
            weight_names=self._tied_output_names(),
            values=dict.fromkeys(self._shards, weight_without_padding),
            uses=head_namers(self._chunks),
            partial_calls=partial_calls(self._chunks),
            without_pre_hooks=without_pre_hooks(self._chunks) if self._is_in_use else (),
            attention=attention_modules(self._chunks),
            routers=self._routers.described,
            expert_taps=expert_taps(self._chunks),
            stacked_experts=stacked_experts(self._chunks),
            expert_layout=describe_expert_layout(self._config),
            gradient_divisor=self._gradient_divisor if self._ddp else None,
            hides_gradients=bool(self._ddp),  # It moves each one to main_grad at once.
            # Autograd is given only a placeholder for a weight shard's gradient.
            alters_gradients=bool(self._shards) or any(map(_has_late_gradients, self._configs)),
        )

    def describe_ranks(self) -> RankDescription:
        axes: Axes = {axis: self._groups[axis] for axis in _AXES if axis in self._groups}
        if len(self._ranks("gtp_remat")) > 1:
            axes["dp"] = self._data_ranks_with_shards()
        if "tp" not in axes:
            return RankDescription(axes)
        # Megatron's layers may be used in a pipeline that Megatron knows nothing about.
        runs_the_loop = self._ddp or len(axes.get("pp", ())) > 1
        return RankDescription(axes, binding_axes=_AXES if runs_the_loop else ["tp"])

    def attach(self, listener: LoopListener, view: RankView) -> list[Removable]:
        # With a per-token loss, this call is all that a rank sees of the global token count.
        def scale_gradients(method: Callable[..., Any], scaling_factor: Any) -> Any:
            listener.gradients_multiplied(scaling_factor)
            return method(scaling_factor)

        def zero_grad_buffer(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            listener.gradients_cleared()
            return method(*args, **kwargs)

        handles = [*attach_to_replays(self._chunks), *self._routers.attach()]
        if self._ddp:
            handles.append(MethodWrapper(self._ddp[0], "scale_gradients", scale_gradients))
            handles.append(MethodWrapper(self._ddp[0], "zero_grad_buffer", zero_grad_buffer))
        for schedule in self._schedules.values():
            handles += schedule.attach(listener)
        return handles

    def attach_to_experts(self, listener: ExpertListener) -> list[Removable]:
        return follow_dispatchers(self._chunks, listener)

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        config = _nearest_config(call.node)
        if config is None:
            return TensorDescription()
        if is_expert(call.node):
            reason = why_padded(call.node, config)
            if reason is not None:
                return TensorDescription.of(ShardingInfo.unreadable(reason))
            return self._expert_groups(view).describe_tensor(call)
        description = TensorDescription.of(_tensor_sharding(call, config, view))
        description |= TensorDescription(is_further_call=embeds_again(call.node))
        schedule = self._schedules.get(call.node.chunk)
        return description if schedule is None else description | schedule.describe_tensor(call)

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        is_marked = hasattr(weight.parameter, "tensor_model_parallel")
        if not (self._is_in_use or is_marked or hasattr(weight.parameter, "sequence_parallel")):
            return WeightDescription()
        placement = self._weight_placement(weight)
        sharding = ShardingInfo()
        if placement is not None:
            sharding = ShardingInfo.of(placement, Source.MEGATRON)
        if is_expert(weight.owner):
            is_replicated = placement is Placement.REPLICATED
            sharding = self._expert_groups(view).weight_sharding(is_replicated) or sharding
        groups = self._shard_groups(*_sharding_group_names(weight))
        if len(groups.shard_ranks) > 1:
            copies = groups.copies(weight.parameter, sharding.copies or view.whole_copy())
            sharding = dataclasses.replace(sharding, copies=copies)
        problem = None
        if self._ddp and self._ddp[0].ddp_config.use_distributed_optimizer:
            problem = _NEEDS_OPTIMIZER
        elif is_weight_shard(weight.parameter):
            problem = _PADDED_SHARD
        return WeightDescription(
            sharding,
            is_tied_copy=self._is_in_use and _is_shared_copy(weight),
            gradient_problem=problem,
        )

    def _weight_placement(self, weight: Weight) -> Placement | None:
        # The class outranks the attribute, which perform_initialization=False leaves unset, and
        # which TransformerEngine sets on duplicated weights too.
        by_class = tensor_placement(weight.owner.module, weight.attribute)
        if by_class is not None:
            return by_class
        is_parallel = getattr(weight.parameter, "tensor_model_parallel", None)
        if is_parallel is not None:
            return Placement.SHARDED if is_parallel else Placement.REPLICATED
        is_norm = self._config is not None and _is_norm(weight.owner.module)
        if is_norm or getattr(weight.parameter, "sequence_parallel", False):
            return Placement.REPLICATED
        return None

    def _tied_output_names(self) -> dict[Weight, str | None]:
        """Give a tied output layer's weight the embedding's name, as in the one-process model."""
        names: dict[Weight, str | None] = {}
        for chunk in self._chunks:
            root = chunk.root
            # A stage that predicts further tokens computes logits with its embedding, and never
            # uses its output layer's weight.
            predicts = (
                getattr(root, "mtp_process", False) and root.share_embeddings_and_output_weights
            )
            for weight in chunk.weights:
                if predicts and weight.name == _OUTPUT_WEIGHT:
                    names[weight] = None
                elif weight.name.endswith(_OUTPUT_WEIGHT) and _is_shared_copy(weight):
                    prefix = weight.name.removesuffix(_OUTPUT_WEIGHT)
                    names[weight] = prefix + "embedding.word_embeddings.weight"
        return names

    def _gradient_divisor(self, replicas: int) -> float:
        return 1 if self._config.calculate_per_token_loss else replicas

    def _ranks(self, group: str) -> tuple[int, ...]:
        return self._groups.get(group, (world()[0],))

    def _shard_groups(self, shards: str, replicas: str) -> ShardGroups:
        return ShardGroups(world()[0], self._ranks(shards), self._ranks(replicas))

    def _data_ranks_with_shards(self) -> tuple[int, ...]:
        """The whole dp axis. Megatron's dp group omits the ranks that share out a weight."""
        if "dp_gtp_remat" in self._groups:  # From megatron-core 0.21 on.
            return self._ranks("dp_gtp_remat")
        return self._shard_groups("gtp_remat", "dp").all_ranks()

    def _expert_groups(self, view: RankView) -> ExpertGroups:
        data_ranks = self._shard_groups("expt_gtp_remat", "expt_dp").all_ranks()
        return ExpertGroups(view, self._ranks("expt_tp"), data_ranks)

    def _check_shards(self) -> None:
        for weight in self._shards:
            shards, replicas = _sharding_group_names(weight)
            parameter: Any = weight.parameter
            if ranks_of(parameter.group) != self._ranks(shards) or replicas not in self._groups:
                raise UnsupportedLayout(
                    f"{weight.name} is a weight shard (--tensor-parallel-num-weight-shards), but"
                    f" the model's pg_collection lacks its {shards} and {replicas} groups. All"
                    " layers have to be built with one ProcessGroupCollection; set that as the"
                    " outermost module's pg_collection"
                )

    def _check_chunks(self) -> None:
        stages = [getattr(chunk.root, "vp_stage", None) for chunk in self._chunks]
        count = getattr(self._config, "virtual_pipeline_model_parallel_size", None) or 1
        if count > 1:
            fits = stages == list(range(count))
            expected = f"{count} chunks with vp_stage 0 to {count - 1}"
        else:
            fits = len(stages) == 1
            expected = "one chunk"
        if not fits:
            raise UnsupportedLayout(
                f"the chunks do not form a pipeline: they have vp_stage {stages}, but Megatron's"
                f" configuration describes {expected}; pass the list that Megatron trains"
            )


def _ranks_of_groups(root: nn.Module) -> dict[str, tuple[int, ...]]:
    """The ranks of each process group, by Megatron's name. The model's own are preferred."""
    collection = getattr(root, "pg_collection", None)
    state = sys.modules.get("megatron.core.parallel_state")
    found = {}
    for name in (*_GETTERS, *_WEIGHT_SHARD_GROUPS):
        group = getattr(collection, name, None)
        if group is None and name in _GETTERS and state is not None and state.is_initialized():
            group = getattr(state, _GETTERS[name])()
        if isinstance(group, dist.ProcessGroup):
            found[name] = ranks_of(group)
    return found


def _refuse_megatron_fsdp(chunks: Sequence[Chunk]) -> None:
    # Megatron-FSDP's first version marks the weights, and its second the modules that hold them.
    weights, nodes = all_weights(chunks), all_nodes(chunks)
    is_first = any(hasattr(weight.parameter, "__fsdp_param__") for weight in weights)
    is_second = any(is_a(node.module, "FsdpModule", package="megatron") for node in nodes)
    if is_first or is_second:
        raise UnsupportedLayout(
            "Megatron-FSDP (use_megatron_fsdp, MegatronFSDP or its fully_shard) is not supported."
            " To watch this model, train it with --use-distributed-optimizer, --use-torch-fsdp2 or"
            " torch.distributed.fsdp.fully_shard instead"
        )


def _sharding_group_names(weight: Weight) -> tuple[str, str]:
    """Megatron's names for the group that may split a weight, and for that of its replicas."""
    return ("expt_gtp_remat", "expt_dp") if is_expert(weight.owner) else ("gtp_remat", "dp_cp")


def _config_of(module: nn.Module) -> Any:
    config = getattr(module, "config", None)
    return config if is_a(config, "ModelParallelConfig") else None


def _nearest_config(node: Node) -> Any:
    """The configuration of a module, or else of the nearest one around it that has one."""
    configs = (_config_of(outer.module) for outer in (node, *node.ancestors()))
    return next(filter(None, configs), None)


def _has_late_gradients(config: Any) -> bool:
    return any(getattr(config, flag, False) for flag in _LATE_GRADIENTS)


def _tensor_sharding(call: ModuleCall, config: Any, view: RankView) -> ShardingInfo:
    member = _member_of_attention(call.node)
    is_split = _is_tensor_parallel(call.node)
    if member == "k_layernorm" and is_split and config.num_query_groups < view.grid.tp:
        reason = "some, but not all, tensor-parallel ranks share its keys"
        return ShardingInfo(withheld_because=reason)
    if call.is_input or call.suffix or not is_split:
        return ShardingInfo()
    if member in _PER_HEAD:
        return ShardingInfo.of(Placement.SHARDED, Source.MEGATRON)
    if not _is_in_residual_stream(call.node):
        return ShardingInfo()
    if config.sequence_parallel:
        return ShardingInfo.split_along(0, Source.MEGATRON)
    return ShardingInfo.of(Placement.REPLICATED, Source.MEGATRON)


def _is_tensor_parallel(node: Node) -> bool:
    """Whether a module is split at all. A tower may have a tensor-parallel group of one rank."""
    for outer in (node, *node.ancestors()):
        group = getattr(getattr(outer.module, "pg_collection", None), "tp", None)
        if isinstance(group, dist.ProcessGroup):
            return group.size() > 1
    return True


def _member_of_attention(node: Node) -> str | None:
    """The name of the attention's child that this module is, or is part of."""
    for ancestor in node.ancestors():
        if is_a(ancestor.module, "MultiLatentAttention"):
            return None
        if is_a(ancestor.module, "Attention"):
            return node.name.removeprefix(ancestor.path_to("")).partition(".")[0]
    return None


def _is_in_residual_stream(node: Node) -> bool:
    if is_a(node.module, "SharedExpertMLP"):
        return False
    if is_a(node.module, *_RESIDUAL_STREAM, package="megatron"):
        return True
    is_in_block = node.parent is not None and is_a(node.parent.module, *_BLOCKS, package="megatron")
    return is_in_block and _is_norm(node.module)


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


def _is_shared_copy(weight: Weight) -> bool:
    return getattr(weight.parameter, "shared", False) is True
