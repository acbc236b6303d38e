"""From the arguments of torch's own operators to the attention that they compute."""

from __future__ import annotations

from typing import Any

import torch

from shardscope_hooks import tensors
from shardscope_hooks.attention import edits
from shardscope_hooks.attention.logits import ALL_KEYS, CAUSAL, Attention, Products, Scores
from shardscope_hooks.tensors import Unmeasurable

SPLIT_SEQUENCE = (
    "its sequence is split over ranks, so this rank does not hold all keys of its queries"
)


def of_fused_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> Attention:
    """For ``scaled_dot_product_attention``, which takes any number of batch dims."""
    queries, keys = (_with_four_dims(readable(own)) for own in (queries, keys))
    batch = torch.broadcast_shapes(queries.shape[:-3], keys.shape[:-3])  # type: ignore[no-untyped-call,unused-ignore]
    if queries.shape[-3] == 1:
        queries = queries.expand(*queries.shape[:-3], keys.shape[-3], -1, -1)
    logits = Products(_with_one_batch_dim(queries, batch), _with_one_batch_dim(keys, batch), scale)
    own_edits = []
    if mask is not None:
        mask = _with_one_batch_dim(_with_four_dims(readable(mask)), batch)
        own_edits.append(edits.apply_mask(mask))
    return Attention(logits, own_edits, CAUSAL if is_causal else ALL_KEYS)


def of_softmax(scores: torch.Tensor) -> Attention:
    """For a softmax over the last dim."""
    scores = _with_four_dims(readable(scores))
    return Attention(Scores(scores.flatten(0, -4)), may_be_shifted=True)


def local_parts(
    queries: Any, keys: Any, mask: Any = None, position_dim: int = -2
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """This rank's parts of DTensors, if it can attend with those alone. Others stay as they are."""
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
    return _local(queries), _local(keys), _local(mask)


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """A plain, dense tensor outside autograd."""
    tensor = tensors.plain(tensor)
    tensors.require_readable_now(tensor)
    if tensor.is_nested:
        raise Unmeasurable("it is a nested tensor")
    return tensor.detach()


def _fits(other: Any, axis: int, queries: Any) -> bool:
    """Whether a tensor is split like the queries along one axis of their mesh, or broadcast."""
    if other is None:
        return True
    own = queries.placements[axis]
    theirs = other.placements[axis] if hasattr(other, "placements") else None
    is_replicated = theirs is None or theirs.is_replicate()
    if own.is_replicate():
        return is_replicated
    dim = own.dim - queries.dim() + other.dim()
    if is_replicated:
        return bool(dim < 0 or other.shape[dim] == 1)
    return theirs is not None and bool(theirs.is_shard(dim))


def _local(tensor: Any) -> Any:
    return getattr(tensor, "_local_tensor", tensor)


def _with_four_dims(tensor: torch.Tensor) -> torch.Tensor:
    """Or with more, if it has them."""
    return tensor[(None,) * (4 - tensor.dim())]


def _with_one_batch_dim(tensor: torch.Tensor, batch: torch.Size) -> torch.Tensor:
    return tensor.expand(*batch, -1, -1, -1).flatten(0, -4)
