"""Megatron-Core: its groups, names, placements and gradient scaling."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from shardscope.adapters.base import Adapter, Passage, Removable, is_a
from shardscope.adapters.layers import Layer, layer_of, tensor_placement
from shardscope.capture.model import Chunk, Node, Weight
from shardscope.core import kinds
from shardscope.core.placement import Copies, Placement, PlacementHint, ShardingInfo, Source
from shardscope.group import Axes, ProcessGroup, coordinates_of, degrees_of, from_axes, ranks_of
from shardscope_hooks.attachments import MethodWrapper
from shardscope_hooks.probes import Context

NEEDS_OPTIMIZER = "only the distributed optimizer knows which slice is valid; pass it to watch()"

_GETTERS = {
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "dp": "get_data_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
    "expt_dp": "get_expert_data_parallel_group",
}
_WRAPPERS = ("_BaseDataParallel", "DistributedDataParallel", "Float16Module")
_RESIDUAL_STREAM = ("TransformerBlock", "TransformerLayer", "Attention", "MLP", "MoELayer")
_PER_HEAD = ("core_attention", "q_layernorm", "k_layernorm")
_GROUPED_TENSOR = re.compile(r"(weight|bias)(\d+)")


class MegatronAdapter(Adapter):
    def unwrap(self, module: nn.Module) -> nn.Module | None:
        if not is_a(module, *_WRAPPERS, package="megatron"):
            return None
        if getattr(getattr(module, "ddp_config", None), "use_megatron_fsdp", False):
            raise ValueError(
                "Megatron-FSDP (use_megatron_fsdp) is not supported; use the distributed optimizer"
            )
        inner: nn.Module = module.module  # type: ignore[assignment]
        return inner

    def key(self, owner: Node, key: str, member: object) -> str | None:
        container = owner.name.rpartition(".")[2]
        if container == "layers" and is_a(member, "MegatronModule"):
            number = getattr(member, "layer_number", None)
            # A stack inside a layer, as in multi-token prediction, is numbered within it.
            nested = any(hasattr(node.module, "layer_number") for node in owner.ancestors())
            return None if number is None or nested else str(number - 1)
        moe = next(
            (n for n in owner.ancestors() if hasattr(n.module, "local_expert_indices")), None
        )
        if moe is not None:
            experts: Any = moe.module.local_expert_indices
            if container == "local_experts" and key.isdigit():
                return str(experts[int(key)])
            if hasattr(owner.module, "num_gemms") and (match := _GROUPED_TENSOR.fullmatch(key)):
                return f"{match[1]}{experts[int(match[2])]}"
        return None

    def inspect(self, chunks: Sequence[Chunk]) -> None:
        self.chunks = chunks
        modules = [node.module for chunk in chunks for node in chunk.nodes]
        self._in_use = any(type(m).__module__.startswith("megatron.") for m in modules)
        self._config: Any = next(
            (m.config for m in modules if is_a(getattr(m, "config", None), "ModelParallelConfig")),
            None,
        )
        wrappers = (wrapper for chunk in chunks for wrapper in chunk.wrappers)
        self._ddp: list[Any] = [w for w in wrappers if hasattr(w, "scale_gradients")]
        self._scaling: float | torch.Tensor | None = None
        self._scaled_this_step = False
        for chunk in chunks:
            root = chunk.root
            if getattr(root, "mtp_process", False) and root.share_embeddings_and_output_weights:
                # Such a stage computes logits with its embedding, and never uses this weight.
                chunk.weights = [w for w in chunk.weights if w.name != "output_layer.weight"]
            for weight in chunk.weights:
                if _is_shared_copy(weight.parameter) and weight.name.endswith(
                    "output_layer.weight"
                ):
                    prefix = weight.name.removesuffix("output_layer.weight")
                    weight.name = prefix + "embedding.word_embeddings.weight"
        self._check_chunks()

    def axes(self) -> Axes:
        groups = {axis: self._group(axis) for axis in ("tp", "cp", "dp", "pp")}
        return {axis: ranks_of(group) for axis, group in groups.items() if group is not None}

    def check_given(self, group: ProcessGroup) -> None:
        if "tp" not in (axes := self.axes()):
            return
        own = from_axes(axes)
        theirs, ours = coordinates_of(group), coordinates_of(own)
        same_place = all(theirs[axis] in (ours[axis], None) for axis in ours)
        # Megatron's layers may be used in a pipeline that Megatron knows nothing about.
        matters = degrees_of(own) if self._ddp or own.pp_degree > 1 else {"tp": own.tp_degree}
        if len(matters) == 1:
            same_place = theirs["tp"] == ours["tp"]
        if not same_place or any(degrees_of(group)[axis] != matters[axis] for axis in matters):
            raise ValueError(
                f"group={group!r} contradicts Megatron's own groups, which give {own!r}; leave"
                " group out"
            )

    def attach(self, contexts: Sequence[Context]) -> list[Removable]:
        # With a per-token loss, this call is all that a rank sees of the global token count.
        def scale_gradients(method: Callable[..., Any], scaling_factor: Any) -> Any:
            self._scaling, self._scaled_this_step = scaling_factor, True
            return method(scaling_factor)

        return [MethodWrapper(ddp, "scale_gradients", scale_gradients) for ddp in self._ddp[:1]]

    def is_further_call(self, node: Node) -> bool | None:
        """Multi-token prediction embeds its own tokens, with a copy of the embedding."""
        root = node.chunk.root
        predicts = getattr(root, "mtp_process", False) and not getattr(root, "pre_process", True)
        return True if predicts and node.name.partition(".")[0] == "embedding" else None

    def flow_spread(self, passage: Passage) -> ShardingInfo | None:
        node = passage.node
        if self._config is None:
            return None
        if _is_expert(node):
            return self._expert_flow(passage)
        is_output = passage.kind in (kinds.ACTIVATION, kinds.ACTIVATION_GRAD) and not passage.suffix
        attention = next((n for n in node.ancestors() if is_a(n.module, "Attention")), None)
        if attention is not None and not is_a(attention.module, "MultiLatentAttention"):
            member = node.name.removeprefix(attention.path_to("")).partition(".")[0]
            if member == "k_layernorm" and self._config.num_query_groups < self.position.tp:
                return ShardingInfo(
                    withheld_because="some, but not all, tensor-parallel ranks share its keys"
                )
            if member in _PER_HEAD and is_output:
                return _claim(Placement.SHARDED)
        in_stream = is_a(node.module, *_RESIDUAL_STREAM, package="megatron") or (
            node.parent is not None
            and is_a(node.parent.module, *_RESIDUAL_STREAM[:2], package="megatron")
            and _is_norm(node.module)
        )
        if is_output and in_stream and not is_a(node.module, "SharedExpertMLP"):
            return _claim(
                Placement.SHARDED if self._config.sequence_parallel else Placement.REPLICATED
            )
        return None

    def weight_spread(self, weight: Weight, kind: str) -> ShardingInfo | None:
        parameter, module = weight.parameter, weight.owner.module
        marked = getattr(parameter, "tensor_model_parallel", None)
        # The class outranks the attribute, which perform_initialization=False leaves unset, and
        # which TransformerEngine sets on duplicated weights too.
        placement = tensor_placement(module, weight.attribute)
        if placement is None and marked is not None:
            placement = Placement.SHARDED if marked else Placement.REPLICATED
        elif (placement is None and getattr(parameter, "sequence_parallel", False)) or (
            placement is None and self._config is not None and _is_norm(module)
        ):
            placement = Placement.REPLICATED
        elif marked is None and not self._in_use:
            return None
        spread = _claim(placement) if placement else ShardingInfo()
        if _is_expert(weight.owner):
            spread = self._expert_weight(placement is Placement.REPLICATED) or spread
        if (
            kind == kinds.WEIGHT_GRAD
            and self._ddp
            and self._ddp[0].ddp_config.use_distributed_optimizer
        ):
            spread |= ShardingInfo(withheld_because=NEEDS_OPTIMIZER)
        return spread

    def is_tied_copy(self, weight: Weight) -> bool | None:
        return True if self._in_use and _is_shared_copy(weight.parameter) else None

    def data_factor(self) -> float | None:
        if not self._ddp:
            return None
        return 1 if self._config.calculate_per_token_loss else len(self.position.data_ranks)

    def late_factor(self, final: bool) -> float | torch.Tensor | None:
        if self._scaling is None or (final and not self._scaled_this_step):
            return None
        return 1 / self._scaling

    def end_step(self) -> None:
        self._scaled_this_step = False

    def _group(self, name: str) -> dist.ProcessGroup | None:
        if not self._in_use:
            return None
        collection = getattr(self.chunks[0].root, "pg_collection", None)
        group = getattr(collection, name, None)
        state = sys.modules.get("megatron.core.parallel_state")
        if group is None and state is not None and state.is_initialized():
            group = getattr(state, _GETTERS[name])()
        return group if isinstance(group, dist.ProcessGroup) else None

    def _expert_ranks(self, name: str) -> tuple[int, ...]:
        group = self._group(name)
        return (self.position.rank,) if group is None else ranks_of(group)

    def _expert_flow(self, passage: Passage) -> ShardingInfo:
        """Experts see distinct tokens, except within their own tensor-parallel group."""
        ranks, module = self._expert_ranks("expt_tp"), passage.node.module
        is_input = passage.kind in (kinds.INPUT, kinds.INPUT_GRAD)
        layer = layer_of(module)
        is_whole_expert = is_a(module, "MLP", "SequentialMLP", "GroupedMLP", "TEGroupedMLP")
        at_edge = is_whole_expert or layer is (Layer.COLUMN if is_input else Layer.ROW)
        if len(ranks) == 1 or not at_edge:
            return _claim(Placement.SHARDED)
        if passage.kind in (kinds.ACTIVATION, kinds.INPUT_GRAD):
            reason = "it is a partial sum over the expert's tensor-parallel ranks"
            return ShardingInfo(
                PlacementHint(Placement.PARTIAL, Source.MEGATRON), withheld_because=reason
            )
        if ranks == self.position.tp_ranks:
            return _claim(Placement.REPLICATED)
        number = ranks.index(self.position.rank)
        return _claim(
            Placement.SHARDED, Copies(number, len(ranks), min(ranks), is_spare=number > 0)
        )

    def _expert_weight(self, replicated: bool) -> ShardingInfo | None:
        """Expert groups cut across the others, so each rank says whether its copy is counted."""
        tensor, data, rank = (
            self._expert_ranks("expt_tp"),
            self._expert_ranks("expt_dp"),
            self.position.rank,
        )
        if (tensor, {*data}) == (self.position.tp_ranks, {*self.position.data_ranks}):
            return None
        number, total, piece = data.index(rank), len(data), min(data)
        if replicated and tensor != self.position.tp_ranks:
            number, total = number + total * tensor.index(rank), total * len(tensor)
            piece -= rank - min(tensor)
            replicated = False
        placement = Placement.REPLICATED if replicated else Placement.SHARDED
        return _claim(placement, Copies(number, total, piece, is_spare=number > 0))

    def _check_chunks(self) -> None:
        stages = [getattr(chunk.root, "vp_stage", None) for chunk in self.chunks]
        if not all(is_a(chunk.root, "LanguageModule") for chunk in self.chunks):
            return
        count = getattr(self._config, "virtual_pipeline_model_parallel_size", None)
        if stages != ([*range(count)] if count and count > 1 else stages[:1]):
            expected = f"{count} chunks with vp_stage 0 to {count - 1}" if count else "one chunk"
            raise ValueError(
                f"the chunks do not form a pipeline: they have vp_stage {stages}, but Megatron's"
                f" configuration describes {expected}; pass the list that Megatron trains"
            )


def _claim(placement: Placement, copies: Copies | None = None) -> ShardingInfo:
    return ShardingInfo(PlacementHint(placement, Source.MEGATRON), copies)


def _is_expert(node: Node) -> bool:
    """Whether the module is, or is part of, the routed experts of a MoE layer."""
    return any(
        n.parent is not None
        and hasattr(n.parent.module, "local_expert_indices")
        and n.module is getattr(n.parent.module, "experts", None)
        for n in (node, *node.ancestors())
    )


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith(("LayerNorm", "RMSNorm"))


def _is_shared_copy(parameter: object) -> bool:
    return getattr(parameter, "shared", False) is True
