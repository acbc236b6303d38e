"""Reduce an attention's logits with torch's own operations, one block at a time.

Nothing here waits for the device. A block holds whole rows, so no result has to be merged with
another. Two blocks are in memory at once, whatever the batch, the heads and the number of queries.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardscope_hooks.attention.logits import MASKED, Attention, Block, PerQuery, Window


class _BlockSize(NamedTuple):
    logits: int
    queries: int
    """A block of fewer queries skips more of the keys that a causal mask hides."""


_ON_CPU = _BlockSize(1 << 17, 128)  # Two fit into a core's cache.
_ON_DEVICE = _BlockSize(1 << 24, 256)  # Each block takes a dozen launches.


def reduce_logits(attention: Attention, *, with_entropies: bool) -> PerQuery:
    """Reduce the logits in float32, or in float64 if the model computes in that."""
    source = attention.logits.source
    dtype = torch.float64 if source.dtype is torch.float64 else torch.float32
    shape = attention.logits.shape[:3]
    largest = torch.full(shape, MASKED, dtype=dtype, device=source.device)
    entropies = torch.empty_like(largest) if with_entropies else None
    sinks = attention.sinks_by_query
    with torch.no_grad(), torch.autocast(source.device.type, enabled=False):
        for block in _blocks(attention):
            logits = attention.logits.compute(block, dtype)
            for edit in attention.edits:
                logits = edit(logits, block)
            _apply_window(logits, block, attention.window)
            block_largest = logits.amax(dim=3, keepdim=True)
            largest[block[:3]] = block_largest.squeeze(3)
            if entropies is not None:
                block_sinks = None if sinks is None else block.part_of(sinks)
                entropies[block[:3]] = _entropies(logits, block_largest, block_sinks)
        if entropies is not None:
            entropies.masked_fill_(largest == MASKED, MASKED)
    return PerQuery(largest, entropies)


def _entropies(
    logits: torch.Tensor, largest: torch.Tensor, sinks: torch.Tensor | None
) -> torch.Tensor:
    """The entropy is log(Z) - Σ x·exp(x) / Z, where x = logits - largest and Z = Σ exp(x)."""
    if sinks is not None:
        sinks = sinks.to(logits.dtype)
        largest = torch.maximum(largest, sinks)
    weights = logits.sub_(largest).exp()
    total = weights.sum(dim=3)
    # A masked key gives -inf times 0. A real NaN still shows, through the total.
    weighted = logits.mul_(weights).nansum(dim=3)
    if sinks is not None:
        shifted = (sinks - largest).squeeze(3)
        total += shifted.exp()
        weighted += (shifted * shifted.exp()).nan_to_num(0.0)
    return total.log() - weighted / total


def _blocks(attention: Attention) -> Iterator[Block]:
    """Yield blocks that cover all queries that have keys in their window."""
    batch, heads, queries, keys = attention.logits.shape
    if not batch * heads * queries * keys:
        return
    size = _ON_CPU if attention.logits.source.is_cpu else _ON_DEVICE
    group = attention.logits.heads_per_key
    query_step = _clamped(size.logits // (group * keys), min(queries, size.queries))
    # The keys are copied too, which matters if the queries are few.
    per_key_head = keys * max(group * query_step, size.queries)
    head_step = group * _clamped(size.logits // per_key_head, heads // group)
    batch_step = _clamped(size.logits // (per_key_head * heads // group), batch)

    parts = (slices(batch, batch_step), slices(heads, head_step), slices(queries, query_step))
    for batch_part, head_part, query_part in itertools.product(*parts):
        key_part = _keys_in_window(query_part, keys, attention.window)
        if key_part.start < key_part.stop:
            yield Block(batch_part, head_part, query_part, key_part)


def _clamped(count: int, most: int) -> int:
    return max(1, min(count, most))


def slices(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def _keys_in_window(queries: slice, keys: int, window: Window) -> slice:
    start, stop = 0, keys
    if window.before is not None:
        start = max(start, queries.start + window.offset - window.before)
    if window.after is not None:
        stop = min(stop, queries.stop + window.offset + window.after)
    return slice(start, stop)


def _apply_window(logits: torch.Tensor, block: Block, window: Window) -> None:
    """Only the keys at the two edges of a block are hidden from any of its queries."""
    first_query = block.queries.start + window.offset - block.keys.start  # Among the block's keys.
    if window.after is not None:
        first_hidden = first_query + window.after + 1
        start = max(first_hidden, 0)
        edge = logits[..., start:]
        edge.masked_fill_(_all_true(edge).triu_(first_hidden - start), MASKED)
    if window.before is not None:
        last_hidden = first_query - window.before - 1
        edge = logits[..., : max(last_hidden + logits.shape[2], 0)]
        edge.masked_fill_(_all_true(edge).tril_(last_hidden), MASKED)


def _all_true(logits: torch.Tensor) -> torch.Tensor:
    return torch.ones(logits.shape[2:], dtype=torch.bool, device=logits.device)
