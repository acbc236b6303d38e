"""The logits of one attention call, described so that any block of them can be computed alone."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

MASKED = float("-inf")


class Block(NamedTuple):
    """A part of the logits, which are ``[batch, head, query, key]``."""

    batch: slice
    heads: slice
    queries: slice
    keys: slice

    def part_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Slice a tensor that broadcasts to the logits. A dim that is broadcast stays so."""
        index = []
        for size, part in zip(tensor.shape, self[4 - tensor.dim() :], strict=True):
            index.append(slice(None) if size == 1 else part)
        return tensor[tuple(index)]


Edit = Callable[[torch.Tensor, Block], torch.Tensor]
"""A function that masks or changes a block of logits, maybe in place, and returns it."""


class Window(NamedTuple):
    """The keys that a query sees, by their distance from it. None stands for no limit."""

    before: int | None = None
    after: int | None = None
    offset: int = 0
    """The position of the first query among the keys."""

    @classmethod
    def of_flash_attention(cls, size: Sequence[int], offset: int = 0) -> Window:
        """Convert FlashAttention's ``window_size``, in which -1 stands for no limit."""
        before, after = (None if limit < 0 else limit for limit in size)
        return cls(before, after, offset)


ALL_KEYS = Window()
CAUSAL = Window(after=0)


@dataclass(frozen=True)
class Products:
    """Logits that have to be computed. Consecutive query heads may share a key head."""

    queries: torch.Tensor
    keys: torch.Tensor
    """Queries and keys are ``[batch, head, position, width]``."""
    scale: float | None = None
    """The default scale is one over the root of the width."""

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


@dataclass(frozen=True)
class Attention:
    """The description of one attention call."""

    logits: Products | Scores
    edits: Sequence[Edit] = ()
    """The edits are applied in order, and the window after them."""
    window: Window = ALL_KEYS
    sinks: torch.Tensor | None = None
    """A sink is a logit that takes part in the softmax and belongs to no key. The shape is
    ``[head]``, or broadcasts to ``[batch, head, query, 1]``."""
    has_unknown_sinks: bool = False
    knows_heads: bool = True
    """False if the model's own tensors had 3 dims or over 4, any of which may be the heads, or
    if the ranks split the batch in place of the heads."""

    @property
    def sinks_by_query(self) -> torch.Tensor | None:
        """The sinks in a shape that broadcasts to ``[batch, head, query, 1]``."""
        if self.sinks is not None and self.sinks.dim() == 1:
            return self.sinks.view(-1, 1, 1)
        return self.sinks


class PerQuery(NamedTuple):
    """Two tensors of ``[batch, head, query]``. A query that sees no key has -inf in both."""

    largest_logits: torch.Tensor
    entropies: torch.Tensor | None


Describe = Callable[[], Attention]
"""A description that is made only if the step is measured. It may raise ``Unmeasurable``."""
