"""Describe torch's own attention, or ready-made scores, from the arguments of the call."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardscope_hooks import private, tensors
from shardscope_hooks.attachments import Hook
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.logits import (
    ALL_KEYS,
    CAUSAL,
    Attention,
    Describe,
    Edit,
    Products,
    Scores,
)
from shardscope_hooks.tensors import Unmeasurable

SPLIT_SEQUENCE = (
    "its sequence is split over ranks, so this rank does not hold all keys of its queries"
)
_MULTIHEAD_ARGUMENTS = ("query", "key", "value", "key_padding_mask", "need_weights", "attn_mask")


def of_fused_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Attention:
    """Describe ``scaled_dot_product_attention``, which takes any number of batch dims."""
    knows_heads = queries.dim() in (2, 4)
    queries, keys = _with_four_dims(readable(queries)), _with_four_dims(readable(keys))
    batch = torch.broadcast_shapes(queries.shape[:-3], keys.shape[:-3])  # type: ignore[no-untyped-call,unused-ignore]
    if queries.shape[-3] == 1:
        queries = queries.expand(*queries.shape[:-3], keys.shape[-3], -1, -1)
    logits = Products(_with_one_batch_dim(queries, batch), _with_one_batch_dim(keys, batch), scale)
    masks: list[Edit] = []
    if mask is not None:
        mask = _with_one_batch_dim(_with_four_dims(readable(mask)), batch)
        masks.append(edits.Mask(mask))
    return Attention(logits, masks, CAUSAL if is_causal else ALL_KEYS, knows_heads=knows_heads)


def of_scores(scores: torch.Tensor, mask: torch.Tensor | None = None) -> Attention:
    """Describe scaled logits ``[..., query, key]``, and a mask that is still to be applied."""
    masks = [] if mask is None else [edits.Mask(part_for_scores(mask, scores))]
    local_scores = _with_four_dims(readable(local_parts(scores, None)[0]))
    knows_heads = scores.dim() in (2, 4) and not _splits_batch(scores)
    return Attention(Scores(local_scores.flatten(0, -4)), masks, knows_heads=knows_heads)


def part_for_scores(tensor: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Take this rank's part of a tensor that broadcasts to the scores, with one batch dim."""
    local_scores, _, local_tensor = local_parts(scores, None, tensor)
    assert local_tensor is not None
    batch = _with_four_dims(readable(local_scores)).shape[:-3]
    return _with_one_batch_dim(_with_four_dims(readable(local_tensor)), batch)


def read_multihead_attention(
    module: nn.MultiheadAttention, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Describe | None:
    """Describe a call with ``need_weights=True``. Any other calls the fused operator."""
    call = dict(zip(_MULTIHEAD_ARGUMENTS, args, strict=False)) | kwargs
    if type(module).forward is not nn.MultiheadAttention.forward:
        return None
    if not call.get("need_weights", True):
        return None
    return functools.partial(_of_multihead_attention, module, call)


def _of_multihead_attention(module: nn.MultiheadAttention, call: dict[str, Any]) -> Attention:
    """The module does not show its queries and keys, so they are projected again."""
    tensors.require_readable_now(call["query"])  # A graph would do that at every replay.
    pre_hooks = private.forward_pre_hook_tables(module)[0].values()
    if "forward" in vars(module) or not all(isinstance(hook, Hook) for hook in pre_hooks):
        raise Unmeasurable(
            "a forward pre-hook or a wrapper may still change its arguments or weights; call it"
            " with need_weights=False"
        )
    if module.in_proj_weight is None:
        query_weight, key_weight = readable(module.q_proj_weight), readable(module.k_proj_weight)
    else:
        query_weight, key_weight, _ = readable(module.in_proj_weight).chunk(3)
    query_bias = key_bias = None
    if module.in_proj_bias is not None:
        query_bias, key_bias, _ = readable(module.in_proj_bias).chunk(3)

    def project(inputs: Any, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        projected = F.linear(readable(inputs), weight, bias)
        if projected.dim() == 2:
            return projected[None]
        return projected if module.batch_first else projected.transpose(0, 1)

    queries = project(call["query"], query_weight, query_bias)
    keys = project(call["key"], key_weight, key_bias)
    batch, given_keys, _ = keys.shape
    if module.bias_k is not None:
        keys = torch.cat([keys, readable(module.bias_k).expand(batch, 1, -1)], dim=1)
    if module.add_zero_attn:
        keys = F.pad(keys, (0, 0, 0, 1))

    masks = []
    if call.get("attn_mask") is not None:
        mask = readable(call["attn_mask"])
        masks.append(mask if mask.dim() == 2 else torch.unflatten(mask, 0, (batch, -1)))
    if call.get("key_padding_mask") is not None:
        masks.append(readable(call["key_padding_mask"]).reshape(batch, 1, 1, -1))
    mask_edits: list[Edit] = []
    for mask in masks:
        if keys.shape[1] > given_keys:  # Every query sees the appended keys.
            mask = F.pad(mask, (0, keys.shape[1] - given_keys))
        # In this module's boolean masks, True hides a key.
        mask_edits.append(edits.Hide(mask) if mask.dtype is torch.bool else edits.Mask(mask))

    heads = (module.num_heads, -1)
    queries, keys = (
        torch.unflatten(tensor, 2, heads).transpose(1, 2) for tensor in (queries, keys)
    )
    return Attention(Products(queries, keys), mask_edits)


def local_parts(
    queries: Any, keys: Any, mask: Any = None, position_dim: int = -2
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """Unwrap DTensors, if this rank can attend with its parts alone. Plain tensors pass."""
    if not hasattr(queries, "placements"):
        return queries, keys, mask
    whole_dims = (position_dim % queries.dim(), queries.dim() - 1)
    for axis, placement in enumerate(queries.placements):
        if queries.device_mesh.size(axis) == 1:
            continue
        if placement.is_shard(whole_dims[0]):
            raise Unmeasurable(SPLIT_SEQUENCE)
        is_usual = placement.is_replicate() or (
            placement.is_shard() and placement.dim not in whole_dims
        )
        if not (is_usual and _fits(keys, axis, queries) and _fits(mask, axis, queries)):
            raise Unmeasurable(f"its DTensors are redistributed first, from {queries.placements}")
    return private.local(queries), private.local(keys), private.local(mask)


def local_call(
    queries: Any, keys: Any, mask: Any
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The ``local_parts`` of a fused call. A further batch dim says that its heads are unknown."""
    local_queries, local_keys, local_mask = local_parts(queries, keys, mask)
    return local_queries[None] if _splits_batch(queries) else local_queries, local_keys, local_mask


def _splits_batch(tensor: Any) -> bool:
    """Whether tensor-parallel ranks may hold the same heads of different samples."""
    if not hasattr(tensor, "placements") or tensor.device_mesh.size(-1) == 1:
        return False
    return bool(tensor.placements[-1].is_shard(0))


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as a plain, dense one outside autograd, or raise ``Unmeasurable``."""
    tensor = tensors.plain(tensor)
    tensors.require_values(tensor)
    if tensor.is_nested:
        raise Unmeasurable("it is a nested tensor")
    return tensor.detach()


def _fits(other: Any, axis: int, queries: Any) -> bool:
    """Whether a tensor is split like the queries along one axis of their mesh, or broadcast."""
    if other is None:
        return True
    query_placement = queries.placements[axis]
    placement = other.placements[axis] if hasattr(other, "placements") else None
    is_replicated = placement is None or placement.is_replicate()
    if query_placement.is_replicate():
        return is_replicated
    dim = query_placement.dim - queries.dim() + other.dim()
    if is_replicated:
        return bool(dim < 0 or other.shape[dim] == 1)
    return placement is not None and bool(placement.is_shard(dim))


def _with_four_dims(tensor: torch.Tensor) -> torch.Tensor:
    """Prepend dims of size 1 until the tensor has at least four."""
    return tensor[(None,) * (4 - tensor.dim())]


def _with_one_batch_dim(tensor: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
