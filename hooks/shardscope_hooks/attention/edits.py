"""The masks and other changes that attention applies to its logits before the softmax."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardscope_hooks import private
from shardscope_hooks.attention.logits import MASKED, Block, Edit

_MASK_DEPTH = -9e3
"""An additive mask hides a key with -10,000 or less, which bfloat16 rounds to -9,984."""


def hide(is_hidden: torch.Tensor) -> Edit:
    """Like every mask here, it has to broadcast to ``[batch, head, query, key]``."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.masked_fill_(_part(is_hidden, block), MASKED)

    return edit


def apply_mask(mask: torch.Tensor) -> Edit:
    """As ``scaled_dot_product_attention`` does: True shows a key, and a number is added."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        part = _part(mask, block)
        if part.dtype is torch.bool:
            return logits.masked_fill_(~part, MASKED)
        return logits.add_(part).masked_fill_(part <= _MASK_DEPTH, MASKED)

    return edit


def soft_cap(cap: float) -> Edit:
    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.div_(cap).tanh_().mul_(cap)

    return edit


def within_documents(of_queries: torch.Tensor, of_keys: torch.Tensor) -> Edit:
    """Each is ``[batch, position]``, and has each token's document. Padding has -1."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        queries = _part(of_queries[:, None, :, None], block)
        keys = _part(of_keys[:, None, None, :], block)
        return logits.masked_fill_((queries != keys) | (keys < 0), MASKED)

    return edit


def documents_of(
    length: int, boundaries: torch.Tensor, padded_boundaries: torch.Tensor | None = None
) -> torch.Tensor:
    """For :func:`within_documents`, from the cumulative lengths that FlashAttention takes."""
    starts = boundaries if padded_boundaries is None else padded_boundaries
    positions = torch.arange(length, dtype=starts.dtype, device=starts.device)
    documents = torch.searchsorted(starts[:-1].contiguous(), positions, right=True) - 1
    ends = starts[:-1] + boundaries.diff()
    return documents.masked_fill(positions >= ends[documents], -1)[None]


def flex_edits(score_mod: Callable[..., Any] | None, block_mask: Any) -> list[Edit]:
    """For the arguments of ``flex_attention`` with these names."""
    edits = [] if score_mod is None else [_score_mod(score_mod)]
    return edits if block_mask is None else [*edits, _block_mask(block_mask)]


def _score_mod(score_mod: Callable[..., Any]) -> Edit:
    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        changed = _for_each_logit(score_mod, _positions(block, logits.device), logits)
        return logits.copy_(changed).masked_fill_(changed <= torch.finfo(changed.dtype).min, MASKED)

    return edit


def _block_mask(block_mask: Any) -> Edit:
    """A key has to be in one of its tiles, and to pass its function."""
    has_tile = block_mask.to_dense().bool()
    tile_height, tile_width = block_mask.BLOCK_SIZE

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        positions = _positions(block, logits.device)
        tiles = _part(has_tile, block._replace(queries=slice(None), keys=slice(None)))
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


def _part(mask: torch.Tensor, block: Block) -> torch.Tensor:
    """What a block needs of a mask. A dim that is broadcast stays so."""
    index = []
    for size, part in zip(mask.shape, block[4 - mask.dim() :], strict=True):
        index.append(slice(None) if size == 1 else part)
    return mask[tuple(index)]
