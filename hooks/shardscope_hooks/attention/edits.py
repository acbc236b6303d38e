"""The masks and other changes that attention applies to its logits before the softmax.

Every mask has to broadcast to ``[batch, head, query, key]``.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from shardscope_hooks import private_compiler
from shardscope_hooks.attention.logits import MASKED, Block, Edit

MASK_DEPTH = -9e3
"""An additive mask hides a key with -10,000 or less, which bfloat16 rounds to -9,984."""


# The edits that are classes are those that a fused kernel knows too.


@dataclass(frozen=True)
class Hide:
    """Hides the keys for which a tensor is True."""

    tensor: torch.Tensor

    def __call__(self, logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.masked_fill_(block.part_of(self.tensor), MASKED)


@dataclass(frozen=True)
class Mask:
    """A mask of ``scaled_dot_product_attention``: True shows a key, and a number is added."""

    tensor: torch.Tensor

    def __call__(self, logits: torch.Tensor, block: Block) -> torch.Tensor:
        part = block.part_of(self.tensor)
        if part.dtype is torch.bool:
            return logits.masked_fill_(~part, MASKED)
        return logits.add_(part).masked_fill_(part <= MASK_DEPTH, MASKED)


@dataclass(frozen=True)
class SoftCap:
    cap: float

    def __call__(self, logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.div_(self.cap).tanh_().mul_(self.cap)


@dataclass(frozen=True)
class Documents:
    """Hides other documents' keys. The tensors number each ``[batch, position]``, padding as -1."""

    of_queries: torch.Tensor
    of_keys: torch.Tensor

    def __call__(self, logits: torch.Tensor, block: Block) -> torch.Tensor:
        queries = block.part_of(self.of_queries[:, None, :, None])
        keys = block.part_of(self.of_keys[:, None, None, :])
        return logits.masked_fill_((queries != keys) | (keys < 0), MASKED)


class FlexMask:
    """A ``BlockMask``. A key is seen if it is in one of its tiles, and passes its ``mask_mod``."""

    def __init__(self, block_mask: Any) -> None:
        self._block_mask = block_mask

    def __call__(self, logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.masked_fill_(~self.is_shown(block), MASKED)

    @functools.cached_property
    def _has_tile(self) -> torch.Tensor:
        has_tile: torch.Tensor = self._block_mask.to_dense().bool()
        return has_tile

    def is_shown(self, block: Block) -> torch.Tensor:
        """Evaluate the mask for a block. A dim that it does not depend on has the size 1."""
        tile_height, tile_width = self._block_mask.BLOCK_SIZE
        positions = _positions(block, self._has_tile.device)
        tiles = block._replace(queries=slice(None), keys=slice(None)).part_of(self._has_tile)
        is_in_tile = tiles[:, :, positions[2] // tile_height][..., positions[3] // tile_width]
        passes = _for_each_logit(self._block_mask.mask_mod, positions)
        distinct = [slice(None) if stride else slice(1) for stride in passes.stride()]
        return is_in_tile & passes[tuple(distinct)]


def without_padding(of_queries: torch.Tensor, of_keys: torch.Tensor) -> Documents:
    """Hide padding, given where it is as two boolean tensors of ``[batch, position]``."""
    return Documents(-of_queries.int(), -of_keys.int())


def hide_masked(mask: torch.Tensor) -> Edit:
    """Hide the keys that an additive mask hides, in logits to which it has been added already."""

    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        return logits.masked_fill_(block.part_of(mask) <= MASK_DEPTH, MASKED)

    return edit


def hide_filled(fill: torch.Tensor, is_kept: torch.Tensor) -> Edit:
    """Hide the keys that ``torch.where(is_kept, logits, fill)`` has masked."""
    return Hide(~is_kept & (fill <= MASK_DEPTH))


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
    edits: list[Edit] = []
    if score_mod is not None:
        edits.append(_score_mod(score_mod))
    if block_mask is not None:
        edits.append(FlexMask(block_mask))
    return edits


def _score_mod(score_mod: Callable[..., Any]) -> Edit:
    def edit(logits: torch.Tensor, block: Block) -> torch.Tensor:
        changed = _for_each_logit(score_mod, _positions(block, logits.device), logits)
        return logits.copy_(changed).masked_fill_(changed <= torch.finfo(changed.dtype).min, MASKED)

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
    with private_compiler.indexing_under_vmap():
        result: torch.Tensor = function(*logits, *positions)
    return result
