"""Megatron's core attention: its own, read at its softmax module, and TransformerEngine's."""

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
    Describe,
    Edit,
    Products,
    Scores,
    Window,
)
from shardscope_hooks.tensors import Unmeasurable

_SHARDED_HEADS = ShardingInfo.of(Placement.SHARDED, Source.MEGATRON)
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
            modules[node] = AttentionModule(_read_transformer_engine, sharding=_SHARDED_HEADS)
        elif is_a(node.module, "DotProductAttention", package="megatron"):
            modules[node] = AttentionModule(sharding=_SHARDED_HEADS)
    return modules


def _read_softmax(softmax: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Describe:
    call = named_arguments(_SOFTMAX_ARGUMENTS, args, kwargs)
    return functools.partial(_describe_softmax, softmax, call)


def _describe_softmax(softmax: Any, call: dict[str, Any]) -> Attention:
    """Describe a call of ``FusedScaleMaskSoftmax``, whose input is not scaled or masked yet."""
    scores, mask, sinks = readable(call["input"]), call["mask"], call.get("softmax_offset")
    queries, keys = scores.shape[2:]
    is_causal = softmax.attn_mask_type.name == "causal"
    window = ALL_KEYS
    if sinks is None and softmax.is_kernel_available(mask, *scores.shape):
        if is_causal:  # The fused kernels know no window, and the causal one takes no mask.
            window, mask = CAUSAL, None
    elif getattr(softmax.mask_func, "__name__", "") != "attention_mask_func":
        raise Unmeasurable(
            "its softmax has a mask_func that is not known; pass Megatron's attention_mask_func"
        )
    elif getattr(softmax, "window_size", None) is not None:
        before, after = softmax.window_size
        window = Window(before, after, offset=keys - queries)
        if mask is not None:
            mask = mask & _keeps_mask_under_window(softmax, scores)
    elif is_causal and mask is None and queries > 1:
        window = CAUSAL
    return Attention(
        Scores(scores, softmax.scale or 1.0),
        [] if mask is None else [edits.Hide(mask)],
        window,
        None if sinks is None else readable(sinks),
    )


def _keeps_mask_under_window(softmax: Any, scores: torch.Tensor) -> torch.Tensor:
    """Whether a mask applies beside a window, as in 0.21. In 0.19 the window replaces it.

    The module is asked, with one masked key and a sink, which takes all weight if the mask applies.
    The answer stays on the device.
    """
    logit = scores.new_zeros(1, 1, 1, 1)
    is_hidden = torch.ones_like(logit, dtype=torch.bool)
    weight: torch.Tensor = softmax.forward_torch_softmax(logit, is_hidden, scores.new_zeros(1))
    return weight == 0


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

    logit_edits: list[Edit] = []
    cap = getattr(core.config, "attn_logit_softcapping", None)
    if cap:
        logit_edits.append(edits.SoftCap(cap))
    if call.get("attention_bias") is not None:
        logit_edits.append(edits.Mask(readable(call["attention_bias"])))
    if layout == "thd":
        logit_edits.append(_within_packed_documents(packing, queries.shape[2], keys.shape[2]))
    elif "padding" in mask_type:
        logit_edits += _without_padding(call["attention_mask"])
    elif mask_type == "arbitrary":
        logit_edits.append(edits.Hide(call["attention_mask"]))

    sinks = getattr(core, "softmax_offset", None)
    return Attention(
        Products(queries, keys, core.unfused_attention.softmax_scale),
        logit_edits,
        _window(core.window_size, mask_type, keys.shape[2] - queries.shape[2]),
        None if sinks is None else readable(sinks),
    )


def _heads_first(tensor: torch.Tensor, layout: str) -> torch.Tensor:
    """The layout's letters stand for sequence, batch, heads, depth and tokens."""
    if layout == "thd":
        return tensor.transpose(0, 1)[None]
    return tensor.permute([layout.index(letter) for letter in "bhsd"])


def _window(size: tuple[int, int], mask_type: str, extra_keys: int) -> Window:
    is_causal = "causal" in mask_type
    if is_causal:
        size = (size[0], 0)
    elif tuple(size) == (-1, 0):  # The default of a module that was built as causal.
        size = (-1, -1)
    starts_together = mask_type in ("causal", "padding_causal")
    return Window.of_flash_attention(size, offset=0 if starts_together else extra_keys)


def _within_packed_documents(packing: Any, queries: int, keys: int) -> Edit:
    query_documents = edits.documents_of(queries, packing.cu_seqlens_q, packing.cu_seqlens_q_padded)
    key_documents = edits.documents_of(keys, packing.cu_seqlens_kv, packing.cu_seqlens_kv_padded)
    return edits.Documents(query_documents, key_documents)


def _without_padding(mask: Any) -> list[Edit]:
    """The mask is ``[batch, 1, 1, position]``. Cross-attention has two: queries' and keys'."""
    query_padding, key_padding = mask if isinstance(mask, (tuple, list)) else (mask, mask)
    if key_padding is None or key_padding.shape[1:3] != (1, 1):
        raise Unmeasurable("its padding mask is not of the shape [batch, 1, 1, position]")
    return [edits.without_padding(query_padding[:, 0, 0], key_padding[:, 0, 0])]
