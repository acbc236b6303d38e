"""torchtitan's routers, and its attention modules that torch's dispatcher does not show."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardscope.adapters.base import Adapter, all_nodes, is_a
from shardscope.adapters.descriptions import AttentionModule, ModelDescription, Router, find_bias
from shardscope.adapters.model import Chunk
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.arguments import local_parts, readable
from shardscope_hooks.attention.logits import Attention, Describe, Products, Window
from shardscope_hooks.tensors import Unmeasurable

_ROUTER_PACKAGES = ("torchtitan", "deepspeed")
"""DeepSpeed's AutoEP has a router like torchtitan's."""
_Describer = Callable[[Any, torch.Tensor, torch.Tensor, dict[str, Any]], Attention]


class TorchTitanAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._nodes = all_nodes(chunks)

    def describe_model(self) -> ModelDescription:
        attention, routers = {}, {}
        for node in self._nodes:
            module: Any = node.module
            if is_a(module, "FlexAttention", package="torchtitan"):
                attention[node] = AttentionModule(functools.partial(_read, _describe_flex))
            elif is_a(module, "VarlenAttention", package="torchtitan"):
                attention[node] = AttentionModule(functools.partial(_read, _describe_packed))
            elif _is_router(module):
                routers[node] = Router(module.num_experts, _chosen_experts, bias=find_bias(node))
        return ModelDescription(attention=attention, routers=routers)


def _is_router(module: object) -> bool:
    return any(is_a(module, "TokenChoiceTopKRouter", package=name) for name in _ROUTER_PACKAGES)


def _chosen_experts(output: Any) -> torch.Tensor | None:
    chosen: torch.Tensor = output[1]
    return chosen


def _read(
    describe: _Describer, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Describe:
    def describe_call() -> Attention:
        if len(args) < 2 or "attention_masks" not in kwargs:
            raise Unmeasurable("its arguments are not those of torchtitan 0.3")
        queries, keys, _ = local_parts(args[0], args[1], position_dim=1)
        return describe(module, readable(queries), readable(keys), kwargs)

    return describe_call


def _describe_flex(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, options: dict[str, Any]
) -> Attention:
    """The tensors are ``[batch, position, head, width]``."""
    return Attention(
        Products(queries.transpose(1, 2), keys.transpose(1, 2), options.get("scale")),
        edits.flex_edits(options.get("score_mod"), options["attention_masks"]),
        has_unknown_sinks=options.get("out_transform") is not None,
    )


def _describe_packed(
    module: Any, queries: torch.Tensor, keys: torch.Tensor, options: dict[str, Any]
) -> Attention:
    """The whole batch is one row of documents, and is rounded to bfloat16."""
    queries = queries.flatten(0, 1).transpose(0, 1)[None].bfloat16()
    keys = keys.flatten(0, 1).transpose(0, 1)[None].bfloat16()
    packing = options["attention_masks"]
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
