"""Reduce an attention call with a fused kernel, if it has a form that the kernel knows."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardscope_hooks.attention.edits import Documents, FlexMask, Hide, Mask, SoftCap
from shardscope_hooks.attention.logits import Attention, Block, PerQuery, Products, Window
from shardscope_hooks.attention.reduction import slices

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
MAX_WIDTH = 256
_FLEX_MASK_ELEMENTS = 1 << 24
"""How much of a FlexAttention mask is evaluated at once. Its function may work in int64."""


class FusedCall(NamedTuple):
    """Products that are capped, and then masked by a tensor, by documents and by a window."""

    logits: Products
    window: Window
    cap: float | None = None
    mask: Hide | Mask | None = None
    documents: Documents | None = None
    sinks: torch.Tensor | None = None
    """The sinks broadcast to ``[batch, head, query, 1]``."""


def can_multiply(queries: torch.Tensor, keys: torch.Tensor) -> bool:
    return (
        queries.dtype is keys.dtype and queries.dtype in DTYPES and queries.shape[-1] <= MAX_WIDTH
    )


def as_fused(attention: Attention) -> FusedCall | None:
    """Put a call in the form of one launch, if it has that."""
    logits = attention.logits
    if not (isinstance(logits, Products) and can_multiply(logits.queries, logits.keys)):
        return None
    if not all(logits.shape):
        return None
    call = FusedCall(logits, attention.window, sinks=attention.sinks_by_query)
    for place, edit in enumerate(attention.edits):
        if isinstance(edit, SoftCap) and place == 0:
            call = call._replace(cap=edit.cap)
        elif isinstance(edit, (Hide, Mask)) and call.mask is None:
            call = call._replace(mask=edit)
        elif isinstance(edit, Documents) and call.documents is None:
            call = call._replace(documents=edit)
        else:
            return None
    return call


def reduce_with_flex_mask(
    attention: Attention, launch: Callable[[FusedCall], PerQuery]
) -> PerQuery | None:
    """Reduce a call whose only edit is a FlexAttention mask, or else return None.

    The mask is Python code. So torch evaluates it for some queries at a time, which is once for all
    heads unless it depends on them, and the kernel is given the result.
    """
    mask = attention.edits[0] if len(attention.edits) == 1 else None
    call = as_fused(dataclasses.replace(attention, edits=()))
    if not isinstance(mask, FlexMask) or call is None or call.sinks is not None:
        return None
    batch, heads, queries, keys = call.logits.shape
    block = Block(slice(0, batch), slice(0, heads), slice(0, 1), slice(0, keys))
    step = max(_FLEX_MASK_ELEMENTS // mask.is_shown(block).numel(), 1)
    parts = []
    for part in slices(queries, step):
        logits = dataclasses.replace(call.logits, queries=call.logits.queries[:, :, part])
        window = call.window._replace(offset=call.window.offset + part.start)
        is_shown = mask.is_shown(block._replace(queries=part))
        parts.append(launch(FusedCall(logits, window, mask=Mask(is_shown))))
    return PerQuery._make(torch.cat(values, dim=2) for values in zip(*parts, strict=True))
