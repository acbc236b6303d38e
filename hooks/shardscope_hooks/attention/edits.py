"""The masks and other changes that attention applies to its logits before the softmax.

Every mask has to broadcast to ``[batch, head, query, key]``.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardscope_hooks import private
from shardscope_hooks.attention.logits import MASKED, Block, Edit

_MASK_DEPTH = -9e3
"""An additive mask hides a key with -10,000 or less, which bfloat16 rounds to -9,984."""


def hide(is_hidden: torch.Tensor) -> Edit:
    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.masked_fill_(block.part_of(is_hidden), MASKED)

    return edit


def hide_masked(mask: torch.Tensor) -> Edit:
    """Hide the keys that an additive mask hides, in logits to which it has been added already."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.masked_fill_(block.part_of(mask) <= _MASK_DEPTH, MASKED)

    return edit


def hide_filled(fill: torch.Tensor, is_kept: torch.Tensor) -> Edit:
    """Hide the keys that ``torch.where(is_kept, logits, fill)`` has masked."""
    return hide(~is_kept & (fill <= _MASK_DEPTH))


def apply_mask(mask: torch.Tensor) -> Edit:
    """Apply a mask of ``scaled_dot_product_attention``: True shows a key, a number is added."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        part = block.part_of(mask)
        if part.dtype is torch.bool:
            return logits.masked_fill_(~part, MASKED)
        return logits.add_(part).masked_fill_(part <= _MASK_DEPTH, MASKED)

    return edit


def soft_cap(cap: float) -> Edit:
    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    return edit


def within_documents(query_documents: torch.Tensor, key_documents: torch.Tensor) -> Edit:
    """Hide other documents' keys. The tensors number each ``[batch, position]``, padding as -1."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        queries = block.part_of(query_documents[:, None, :, None])
        keys = block.part_of(key_documents[:, None, None, :])
        return logits.masked_fill_((queries != keys) | (keys < 0), MASKED)

    return edit


def documents_of(
    length: int, boundaries: torch.Tensor, padded_boundaries: torch.Tensor | None = None
) -> torch.Tensor:
    """Number each token's document, given the cumulative lengths that FlashAttention takes."""
    starts = boundaries if padded_boundaries is None else padded_boundaries
    positions = torch.arange(length, dtype=starts.dtype, device=starts.device)
    documents = torch.searchsorted(starts[:-1].contiguous(), positions, right=True) - 1
    ends = starts[:-1] + boundaries.diff()
    return documents.masked_fill(positions >= ends[documents], -1)[None]


def flex_edits(score_mod: Callable[..., Any] | None, block_mask: Any) -> list[Edit]:
    """The edits that ``flex_attention`` makes for its arguments of these names."""
    edits = []
    if score_mod is not None:
        edits.append(_score_mod(score_mod))
    if block_mask is not None:
        edits.append(_block_mask(block_mask))
    return edits


def _score_mod(score_mod: Callable[..., Any]) -> Edit:
    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        changed = _for_each_logit(score_mod, _positions(block, logits.device), logits)
        return logits.copy_(changed).masked_fill_(changed <= torch.finfo(changed.dtype).min, MASKED)

    return edit


def _block_mask(block_mask: Any) -> Edit:
    """A key is seen if it is in one of the mask's tiles, and passes its ``mask_mod``."""
    has_tile = block_mask.to_dense().bool()
    tile_height, tile_width = block_mask.BLOCK_SIZE

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        positions = _positions(block, logits.device)
        tiles = block._replace(queries=slice(None), keys=slice(None)).part_of(has_tile)
        is_in_tile = tiles[:, :, positions[2] // tile_height][..., positions[3] // tile_width]
        logits.masked_fill_(~is_in_tile, MASKED)
        return logits.masked_fill_(~_for_each_logit(block_mask.mask_mod, positions), MASKED)

    return edit


def _positions(block: Block, device: torch.device) -> list[torch.Tensor]:
    return [torch.arange(part.start, part.stop, device=device) for part in block]


def _for_each_logit(
    function: Callable[..., Any], positions: list[torch.Tensor], *logits: torch.Tensor
) -> torch.Tensor:
    """Call one of FlexAttention's functions, which take single numbers, on a whole block."""
    for dim in reversed(range(4)):
        dims = [0 if other == dim else None for other in range(4)]
        function = torch.vmap(function, in_dims=(*[0] * len(logits), *dims))
    with private.indexing_under_vmap():
        result: torch.Tensor = function(*logits, *positions)
    return result
