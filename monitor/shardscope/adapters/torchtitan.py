"""torchtitan's routers and experts, its attention modules that torch's dispatcher does not show,
and the layouts that its modules declare with ``spmd_types``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, all_nodes, all_weights, is_a
from shardscope.adapters.descriptions import (
    AttentionModule,
    ExpertParts,
    ExpertTap,
    ModelDescription,
    ModuleCall,
    RouteFinder,
    Router,
    TensorDescription,
    find_bias,
)
from shardscope.adapters.experts import experts_of_stack
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.core.grid import RankView
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.arguments import SPLIT_SEQUENCE, local_parts, readable
from shardscope_hooks.attention.logits import Attention, Describe, Products, Window
from shardscope_hooks.members import Part
from shardscope_hooks.tensors import Unmeasurable

_ROUTER_PACKAGES = ("torchtitan", "deepspeed")
"""DeepSpeed's AutoEP has a router like torchtitan's."""
_UNPADDED_DISPATCHERS = ("LocalTokenDispatcher", "AllToAllTokenDispatcher")
_PADDED = "its token dispatcher may add rows of padding; the kind expert_output passes over those"
_Describer = Callable[[Any, torch.Tensor, torch.Tensor, dict[str, Any]], Attention]
"""A function of a module, its queries and keys as ``[batch, position, head, width]``, and its other
arguments.
"""


class TorchTitanAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._nodes = all_nodes(chunks)
        self._weights = all_weights(chunks)

    def describe_model(self) -> ModelDescription:
        attention, routers = {}, {}
        for node in self._nodes:
            module: Any = node.module
            if is_a(module, "FlexAttention", "FlexInnerAttention", package="torchtitan"):
                attention[node] = AttentionModule(functools.partial(_read, _describe_flex))
            elif is_a(module, "VarlenAttention", "VarlenInnerAttention", package="torchtitan"):
                attention[node] = AttentionModule(functools.partial(_read, _describe_packed))
            elif _is_router(module):
                routers[node] = Router(module.num_experts, _chosen_experts, bias=find_bias(node))
        routes: dict[Weight, RouteFinder] = {}
        for weight in self._weights:
            # Such a layer hands autograd the sum so far, in place of one pass's gradient.
            if vars(weight.owner.module).get("inplace_wgrad_accum"):
                routes[weight] = lambda: None
        taps = {node: tap for node in self._nodes if (tap := _expert_tap(node)) is not None}
        return ModelDescription(
            attention=attention, routers=routers, expert_taps=taps, gradient_routes=routes
        )

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        """Under ``spmd_types`` an output is a plain tensor. The last layer's shards would be taken
        for partial sums, because the final norm gathers them within its own call.
        """
        for outer in call.node.ancestors():
            if is_a(outer.module, "RoutedExperts", package="torchtitan") and _may_pad(outer.module):
                return TensorDescription.of(ShardingInfo(withheld_because=_PADDED))
        if call.is_input or call.suffix or not _returns_share_of_tokens(call.node.module):
            return TensorDescription()
        return TensorDescription.of(ShardingInfo.of(Placement.SHARDED, Source.STRUCTURE))


def _returns_share_of_tokens(module: Any) -> bool:
    """Whether a module declares that the tensor-parallel ranks split its output's first dim."""
    config: Any = vars(module).get("_sharding_config")
    if not is_a(config, "ShardingConfig", package="torchtitan"):
        return False
    layout = config.out_dst_shardings or config.out_src_shardings
    if not (is_a(layout, "SpmdType") and layout.partition_spec):
        return False
    token_axes = layout.partition_spec[0]
    return isinstance(token_axes, tuple) and "tp" in token_axes


def _may_pad(experts: object) -> bool:
    """Whether the dispatcher may add tokens of zeros to each expert's, and count those."""
    return type(getattr(experts, "token_dispatcher", None)).__name__ not in _UNPADDED_DISPATCHERS


def _expert_tap(node: Node) -> ExpertTap | None:
    """Tap 0.3's ``GroupedExperts``, or in 0.4 the first and last modules of ``RoutedExperts``."""
    if node.parent is None:
        return None
    module, key, parent = node.module, node.name.rpartition(".")[2], node.parent.module
    is_within = is_a(parent, "RoutedExperts", package="torchtitan")
    is_whole = (
        key == "inner_experts"
        if is_within
        else is_a(module, "GroupedExperts", package="torchtitan")
    )
    children = private.children(parent)
    last_key = "w2" if children.get("output_postprocess") is None else "output_postprocess"
    if not (is_whole or (is_within and key in ("w13", last_key))):
        return None
    stack = next((module if is_whole else parent).parameters(), None)
    if stack is None:
        return None

    is_first, is_last = is_whole or key == "w13", is_whole or key == last_key
    picked = {}
    if is_first:
        picked[1] = (Part.COUNTS if is_whole else Part.ENDS).value
        if _may_pad(parent):
            picked[0] = Part.INPUTS.value
    pick = functools.partial(_pick_parts, picked, is_last)
    layer, total = node.parent if is_within else node, stack.shape[0]
    local = experts_of_stack(stack, total)
    return ExpertTap(layer, total, pick, local, is_first=is_first, is_last=is_last)


def _pick_parts(
    by_place: dict[int, str],
    with_output: bool,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    output: Any,
) -> ExpertParts:
    given = (*args, *kwargs.values())
    parts = [(part, given[place]) for place, part in by_place.items() if place < len(given)]
    return [*parts, (Part.OUTPUTS.value, output)] if with_output else parts


def _is_router(module: object) -> bool:
    return any(is_a(module, "TokenChoiceTopKRouter", package=name) for name in _ROUTER_PACKAGES)


def _chosen_experts(output: Any) -> torch.Tensor | None:
    chosen: torch.Tensor = output[1]
    return chosen


def _read(
    describe: _Describer, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Describe:
    def describe_call() -> Attention:
        if is_a(module, "CPInnerAttention", package="torchtitan"):
            raise Unmeasurable(SPLIT_SEQUENCE)  # It exchanges its arguments with other ranks first.
        if len(args) >= 2 and "attention_metadata" in kwargs:  # 0.4, which has no batch dim.
            return describe(module, readable(args[0])[None], readable(args[1])[None], kwargs)
        if len(args) >= 2 and "attention_masks" in kwargs:  # 0.3.
            queries, keys, _ = local_parts(args[0], args[1], position_dim=1)
            options = {**kwargs, "attention_metadata": kwargs["attention_masks"]}
            return describe(module, readable(queries), readable(keys), options)
        raise Unmeasurable("its arguments are not those of torchtitan 0.3 or 0.4")

    return describe_call


def _describe_flex(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, options: dict[str, Any]
) -> Attention:
    return Attention(
        Products(queries.transpose(1, 2), keys.transpose(1, 2), options.get("scale")),
        edits.flex_edits(options.get("score_mod"), options["attention_metadata"]),
        has_unknown_sinks=options.get("out_transform") is not None,
    )


def _describe_packed(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, options: dict[str, Any]
) -> Attention:
    """The whole batch is one row of documents, and is rounded to 16 bits."""
    keeps_float16 = queries.dtype is torch.float16 and is_a(module, "VarlenInnerAttention")
    dtype = torch.float16 if keeps_float16 else torch.bfloat16
    queries = queries.flatten(0, 1).transpose(0, 1)[None].to(dtype)
    keys = keys.flatten(0, 1).transpose(0, 1)[None].to(dtype)
    packing = options["attention_metadata"]
    query_documents = edits.documents_of(queries.shape[2], packing.cu_seq_q)
    key_documents = edits.documents_of(keys.shape[2], packing.cu_seq_k)
    window = Window.of_flash_attention(module.window_size)
    if window.before is None:  # So that the keys of far earlier documents are not even multiplied.
        window = window._replace(before=packing.max_k)
    return Attention(
        Products(queries, keys, options.get("scale")),
        [edits.Documents(query_documents, key_documents)],
        window,
        has_unknown_sinks=options.get("out_transform") is not None,
    )
