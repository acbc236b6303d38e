"""The logits of one attention call, described so that any block of them can be computed alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

MASKED = float("-inf")
_MASK_FILLS = (-1e4, -5e4, -1e5, -1e6, -1e7)
"""What models put in place of a masked logit. A diverging run has real ones of such sizes."""
_CERTAINLY_MASKED = -1e8


class Block(NamedTuple):
    """A part of the logits, which are ``[batch, head, query, key]``."""

    batch: slice
    heads: slice
    queries: slice
    keys: slice


Edit = Callable[[torch.Tensor, Block], torch.Tensor]
"""Masks or changes a block of logits, and returns it. It may do so in place."""


class Window(NamedTuple):
    """Which keys a query sees, by their distance from it. None stands for no limit."""

    before: int | None = None
    after: int | None = None
    offset: int = 0
    """The position of the first query among the keys."""

    @classmethod
    def of_flash_attention(cls, size: Sequence[int], offset: int = 0) -> Window:
        """From a ``window_size``, in which -1 stands for no limit."""
        before, after = (None if own < 0 else own for own in size)
        return cls(before, after, offset)


ALL_KEYS = Window()
CAUSAL = Window(after=0)


@dataclass(frozen=True)
class Products:
    """Logits that have to be computed. Consecutive query heads may share a key head."""

    queries: torch.Tensor
    keys: torch.Tensor
    """Both are ``[batch, head, position, width]``."""
    scale: float | None = None
    """By default, one over the root of the width."""

    @property
    def source(self) -> torch.Tensor:
        return self.queries

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.queries.shape[:3], self.keys.shape[2])

    @property
    def heads_per_key(self) -> int:
        return self.queries.shape[1] // self.keys.shape[1]

    def compute(self, block: Block, dtype: torch.dtype) -> torch.Tensor:
        group = self.heads_per_key
        key_heads = slice(block.heads.start // group, block.heads.stop // group)
        keys = self.keys[block.batch, key_heads, block.keys].to(dtype)
        queries = self.queries[block.batch, block.heads, block.queries].to(dtype)
        batch, heads, length, width = queries.shape
        scale = width**-0.5 if self.scale is None else self.scale
        grouped = (queries * scale).reshape(batch, heads // group, group * length, width)
        return (grouped @ keys.transpose(2, 3)).view(batch, heads, length, -1)

    def is_masked(self, largest: torch.Tensor) -> torch.Tensor:
        """From their largest logits, the queries that see no key."""
        return largest == MASKED


@dataclass(frozen=True)
class Scores:
    """Logits that the model has computed itself."""

    source: torch.Tensor
    scale: float = 1.0
    heads_per_key = 1

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.source.shape)

    def compute(self, block: Block, dtype: torch.dtype) -> torch.Tensor:
        return self.source[block].to(dtype) * self.scale

    def is_masked(self, largest: torch.Tensor) -> torch.Tensor:
        """The model may have masked them already, with any large negative number."""
        dtype = self.source.dtype
        floor = max(_CERTAINLY_MASKED, torch.finfo(dtype).min / 2)
        is_masked, rounded = largest <= floor, largest.to(dtype)
        for fill in _MASK_FILLS:
            if fill > floor:
                is_masked |= rounded == fill
        return is_masked


@dataclass(frozen=True)
class Attention:
    logits: Products | Scores
    edits: Sequence[Edit] = ()
    """They are applied in order, and the window after them."""
    window: Window = ALL_KEYS
    sinks: torch.Tensor | None = None
    """For each head, a logit that takes part in the softmax and belongs to no key."""
    has_unknown_sinks: bool = False
    may_be_shifted: bool = False
    """Whether the model may have subtracted each query's largest logit from its logits."""
