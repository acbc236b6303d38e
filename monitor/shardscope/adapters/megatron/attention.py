"""Megatron's core attention: its own with a fused softmax, and TransformerEngine's."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardscope.adapters.base import all_nodes, is_a, named_arguments
from shardscope.adapters.descriptions import AttentionModule
from shardscope.adapters.model import Chunk, Node
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.arguments import readable
from shardscope_hooks.attention.logits import (
    ALL_KEYS,
    CAUSAL,
    Attention,
    Edit,
    Products,
    Scores,
    Window,
)
from shardscope_hooks.attention.operators import Describe
from shardscope_hooks.tensors import Unmeasurable

_OWN_HEADS = ShardingInfo.of(Placement.SHARDED, Source.MEGATRON)
_SOFTMAX_ARGUMENTS = ("input", "mask", "softmax_offset")
_CORE_ARGUMENTS = (
    "query",
    "key",
    "value",
    "attention_mask",
    "attn_mask_type",
    "attention_bias",
    "packed_seq_params",
)


def attention_modules(chunks: Sequence[Chunk]) -> dict[Node, AttentionModule]:
    modules = {}
    for node in all_nodes(chunks):
        if is_a(node.module, "FusedScaleMaskSoftmax", package="megatron"):
            modules[node] = AttentionModule(_read_softmax, is_part_of_parent=True)
        elif is_a(node.module, "TEDotProductAttention"):
            modules[node] = AttentionModule(_read_transformer_engine, sharding=_OWN_HEADS)
        elif is_a(node.module, "DotProductAttention", package="megatron"):
            modules[node] = AttentionModule(sharding=_OWN_HEADS)
    return modules


def _read_softmax(softmax: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Describe | None:
    """None if it passes just the masked logits to torch's softmax, where they are seen as usual."""
    call = named_arguments(_SOFTMAX_ARGUMENTS, args, kwargs)
    scores, mask, sinks = (call.get(name) for name in _SOFTMAX_ARGUMENTS)
    if scores is None or (sinks is None and not softmax.is_kernel_available(mask, *scores.shape)):
        return None
    return functools.partial(_describe_softmax, softmax, scores, mask, sinks)


def _describe_softmax(
    softmax: Any, scores: torch.Tensor, mask: torch.Tensor | None, sinks: torch.Tensor | None
) -> Attention:
    is_causal = softmax.attn_mask_type.name == "causal"
    window = ALL_KEYS
    if sinks is None:  # The fused kernels know no window, and the causal one takes no mask.
        if is_causal:
            window, mask = CAUSAL, None
    elif softmax.window_size is not None:
        before, after = softmax.window_size
        window = Window(before, after, offset=scores.shape[3] - scores.shape[2])
    elif is_causal and mask is None and scores.shape[2] > 1:
        window = CAUSAL
    return Attention(
        Scores(readable(scores), softmax.scale or 1.0),
        [] if mask is None else [edits.hide(mask)],
        window,
        None if sinks is None else readable(sinks),
    )


def _read_transformer_engine(core: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Describe:
    call = named_arguments(_CORE_ARGUMENTS, args, kwargs)
    return functools.partial(_describe_transformer_engine, core, call)


def _describe_transformer_engine(core: Any, call: dict[str, Any]) -> Attention:
    packing = call.get("packed_seq_params")
    if core.config.context_parallel_size > 1 or (getattr(packing, "local_cp_size", 1) or 1) > 1:
        raise Unmeasurable("TransformerEngine exchanges its keys between context-parallel ranks")
    layout = getattr(packing, "qkv_format", None) or core.qkv_format
    queries, keys = (_heads_first(readable(call[name]), layout) for name in ("query", "key"))
    mask_type = getattr(call.get("attn_mask_type"), "name", core.attn_mask_type)

    own_edits = []
    cap = getattr(core.config, "attn_logit_softcapping", None)
    if cap:
        own_edits.append(edits.soft_cap(cap))
    if call.get("attention_bias") is not None:
        own_edits.append(edits.apply_mask(readable(call["attention_bias"])))
    if layout == "thd":
        own_edits.append(_within_packed_documents(packing, queries.shape[2], keys.shape[2]))
    elif "padding" in mask_type:
        own_edits += _without_padding(call["attention_mask"])
    elif mask_type == "arbitrary":
        own_edits.append(edits.hide(call["attention_mask"]))

    sinks = getattr(core, "softmax_offset", None)
    return Attention(
        Products(queries, keys, core.unfused_attention.softmax_scale),
        own_edits,
        _window(core.window_size, mask_type, keys.shape[2] - queries.shape[2]),
        None if sinks is None else readable(sinks),
    )


def _heads_first(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """The layout's letters stand for sequence, batch, heads, depth and tokens."""
    if layout == "thd":
        return tensor.transpose(0, 1)[None]
    return tensor.permute([layout.index(letter) for letter in "bhsd"])


def _window(size: tuple[int, int], mask_type: str, further_keys: int) -> Window:
    is_causal = "causal" in mask_type
    if is_causal:
        size = (size[0], 0)
    elif tuple(size) == (-1, 0):  # The default of a module that was built as causal.
        size = (-1, -1)
    starts_together = mask_type in ("causal", "padding_causal")
    return Window.of_flash_attention(size, offset=0 if starts_together else further_keys)


def _within_packed_documents(packing: Any, queries: int, keys: int) -> Edit:
    of_queries = edits.documents_of(queries, packing.cu_seqlens_q, packing.cu_seqlens_q_padded)
    of_keys = edits.documents_of(keys, packing.cu_seqlens_kv, packing.cu_seqlens_kv_padded)
    return edits.within_documents(of_queries, of_keys)


def _without_padding(mask: Any) -> list[Edit]:
    """It is ``[batch, 1, 1, position]``. Cross-attention has one for queries and one for keys."""
    of_queries, of_keys = mask if isinstance(mask, (tuple, list)) else (mask, mask)
    if of_keys is None or of_keys.shape[1:3] != (1, 1):
        raise Unmeasurable("its padding mask is not of the shape [batch, 1, 1, position]")
    return [edits.hide(of_queries.transpose(2, 3)), edits.hide(of_keys)]
