"""The Triton program that reduces attention logits, without ever storing one.

It is FlashAttention's forward pass without the values. A program holds a block of one head's
queries, and goes through the tiles of the keys that any of them may see. For each query it keeps
the largest logit m, Z = Σ exp(x - m) and S = Σ (x - m)·exp(x - m). The entropy is log(Z) - S / Z.

Triton evaluates annotations, which rules out ``from __future__ import annotations`` here.
"""

from typing import Any

import triton
import triton.language as tl

from shardscope_hooks.attention.edits import MASK_DEPTH
from shardscope_hooks.kernels.cuda_programs import TO_INT64

NO_MASK, SHOWS, HIDES, ADDS = map(tl.constexpr, range(4))
"""What a dense mask does to a key: True shows it, True hides it, or a number is added."""

_INF = tl.constexpr(float("inf"))
_LOG2_E = tl.constexpr(1.4426950408889634)
_MASK_DEPTH = tl.constexpr(MASK_DEPTH)
_FAR = tl.constexpr(1 << 30)
_DOCUMENT_SCAN = tl.constexpr(1024)
"""How many keys' documents are looked through at once."""


@triton.jit
def _load_mask(
    mask_rows: tl.tensor, key_stride: tl.tensor, keys: tl.tensor, key_count: tl.tensor
) -> Any:
    """A tile of the mask. What lies beyond the last key is hidden by the window."""
    pointers = mask_rows[:, None] + keys[None, :] * key_stride
    return tl.load(pointers, mask=(keys < key_count)[None, :], other=0)


@triton.jit
def _is_shown(tile: tl.tensor, MASK: tl.constexpr) -> Any:
    if MASK == SHOWS:
        is_shown = tile != 0
    elif MASK == HIDES:
        is_shown = tile == 0
    else:
        is_shown = ~(tile.to(tl.float32) <= _MASK_DEPTH)  # A NaN has to reach the logits.
    return is_shown


@triton.jit
def _keys_in_documents(
    documents: tl.tensor, key_documents: tl.tensor, start: tl.tensor, stop: tl.tensor
) -> Any:
    """Narrow a range of keys to those from the first to the last of these queries' documents."""
    lowest, highest = tl.min(tl.where(documents < 0, _FAR, documents)), tl.max(documents)
    first = tl.full((_DOCUMENT_SCAN,), _FAR, tl.int32)
    last = tl.full((_DOCUMENT_SCAN,), -1, tl.int32)
    for scanned in range(start, stop, _DOCUMENT_SCAN):
        keys = scanned + tl.arange(0, _DOCUMENT_SCAN)
        theirs = tl.load(key_documents + keys, mask=keys < stop, other=-1)
        is_ours = (theirs >= lowest) & (theirs <= highest)
        first = tl.minimum(first, tl.where(is_ours, keys, _FAR))
        last = tl.maximum(last, tl.where(is_ours, keys, -1))
    return tl.min(first), tl.max(last) + 1


@triton.jit
def _keys_in_mask(
    mask_rows: tl.tensor,
    key_stride: tl.tensor,
    key_count: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    MASK: tl.constexpr,
    KEYS: tl.constexpr,
) -> Any:
    """Narrow a range of keys to those from the first to the last that a mask shows to any query."""
    first = tl.full(mask_rows.shape, _FAR, tl.int32)
    last = tl.full(mask_rows.shape, -1, tl.int32)
    for number in range(tl.cdiv(stop, KEYS) - start // KEYS):
        scanned = (start // KEYS + number) * KEYS
        keys = scanned + tl.arange(0, KEYS)
        is_shown = _is_shown(_load_mask(mask_rows, key_stride, keys, key_count), MASK)
        has_keys = tl.max(is_shown.to(tl.int32), 1) > 0
        first = tl.where(has_keys, tl.minimum(first, scanned), first)
        last = tl.where(has_keys, scanned + KEYS, last)
    return tl.maximum(tl.min(first), start), tl.minimum(tl.max(last), stop)


@triton.jit
def _pivot(largest: tl.tensor) -> Any:
    """What the logits are shifted by. An infinite one would turn them all into NaN."""
    return tl.where(tl.abs(largest) == _INF, 0.0, largest)


@triton.jit
def _rescaled(largest: tl.tensor, total: tl.tensor, weighted: tl.tensor, pivot: tl.tensor) -> Any:
    """Move Z and S, which is kept in bits, from the pivot of ``largest`` to a new one."""
    shift = tl.maximum(tl.minimum((_pivot(largest) - pivot) * _LOG2_E, 0.0), -1e4)
    factor = tl.exp2(shift)
    return total * factor, (weighted + shift * total) * factor


@triton.jit
def _add_tiles(
    largest: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    queries: tl.tensor,
    key_columns: tl.tensor,
    has_column: tl.tensor,
    key_stride: tl.tensor,
    key_count: tl.tensor,
    first_keys: tl.tensor,
    last_keys: tl.tensor,
    documents: tl.tensor,
    key_documents: tl.tensor,
    mask_rows: tl.tensor,
    mask_stride: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    DOCUMENTS: tl.constexpr,
    MASK: tl.constexpr,
    IS_EDGE: tl.constexpr,
) -> Any:
    """Take in some tiles of keys. Only those at an edge reach beyond a query's window."""
    for number in range((stop - start) // KEYS):
        keys = (start // KEYS + number) * KEYS + tl.arange(0, KEYS)
        is_loaded = has_column[:, None]
        if IS_EDGE:
            is_loaded &= (keys < key_count)[None, :]
        tile = key_columns[:, None] + keys.to(tl.int64)[None, :] * key_stride
        key_tile = tl.load(tile, mask=is_loaded, other=0.0).to(queries.dtype)
        logits = tl.dot(queries, key_tile, input_precision="ieee") * scale

        if CAP:  # cap · tanh(x / cap), from exp(-2|x| / cap). Small x would cancel in that.
            ratio = logits / cap
            decay = tl.exp2(tl.abs(ratio) * _LOG2_E * -2)
            size = cap * (1 - decay) / (1 + decay)
            square = ratio * ratio
            series = logits * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
            logits = tl.where(square < 0.04, series, tl.where(logits < 0, -size, size))
        if MASK != NO_MASK:
            mask = _load_mask(mask_rows, mask_stride, keys, key_count)
            if MASK == ADDS:
                logits += mask.to(tl.float32)
            logits = tl.where(_is_shown(mask, MASK), logits, -_INF)
        if DOCUMENTS:
            theirs = tl.load(key_documents + keys, mask=keys < key_count, other=-1)
            is_same = (theirs[None, :] == documents[:, None]) & (theirs >= 0)[None, :]
            logits = tl.where(is_same, logits, -_INF)
        if IS_EDGE:
            is_near = (keys[None, :] >= first_keys[:, None]) & (keys[None, :] <= last_keys[:, None])
            logits = tl.where(is_near, logits, -_INF)

        new_largest = tl.maximum(largest, tl.max(logits, 1))
        pivot = _pivot(new_largest)
        total, weighted = _rescaled(largest, total, weighted, pivot)
        bits = (logits - pivot[:, None]) * _LOG2_E
        weights = tl.exp2(bits)
        total += tl.sum(weights, 1)
        weighted += tl.sum(weights * tl.maximum(bits, -1e4), 1)  # A hidden key is 0 times -inf.
        largest = new_largest
    return largest, total, weighted


@triton.jit(do_not_specialize=range(7))
def reduce_logits(
    first_switch: tl.int64,
    second_switch: tl.int64,
    heads: tl.int32,
    heads_per_key: tl.int32,
    query_count: tl.int32,
    nearest: tl.int32,
    farthest: tl.int32,
    key_count: tl.tensor,
    scale: tl.float32,
    cap: tl.float32,
    largest_out: tl.tensor,
    entropies_out: tl.tensor,
    all_queries: tl.tensor,
    query_batch_stride: tl.tensor,
    query_head_stride: tl.tensor,
    query_stride: tl.tensor,
    query_column_stride: tl.tensor,
    all_keys: tl.tensor,
    key_batch_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_stride: tl.tensor,
    key_column_stride: tl.tensor,
    mask: tl.tensor,
    mask_batch_stride: tl.tensor,
    mask_head_stride: tl.tensor,
    mask_query_stride: tl.tensor,
    mask_key_stride: tl.tensor,
    sinks: tl.tensor,
    sink_batch_stride: tl.tensor,
    sink_head_stride: tl.tensor,
    sink_query_stride: tl.tensor,
    query_documents: tl.tensor,
    query_documents_stride: tl.tensor,
    key_documents: tl.tensor,
    key_documents_stride: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    CAP: tl.constexpr,
    DOCUMENTS: tl.constexpr,
    MASK: tl.constexpr,
    SINKS: tl.constexpr,
    WIDENS: tl.constexpr,
) -> None:
    """Write each query's largest logit and entropy, or -inf twice if it sees no key.

    Query ``i`` sees the keys from ``i + nearest`` to ``i + farthest``. Switches other than 0 are
    addresses of words, of which one has to be non-zero. ``COLUMNS`` is ``WIDTH`` as a power of two.

    With ``int`` for a type, Triton would not note that a stride is 1, and would load no vectors.
    """
    is_on = tl.load(first_switch.to(tl.int64).to(TO_INT64), first_switch != 0, 1)
    is_on |= tl.load(second_switch.to(tl.int64).to(TO_INT64), second_switch != 0, 0)
    if is_on == 0:
        return

    # Heads come first, so that they find their keys and the mask in the cache. The last queries see
    # the most keys, and so go before the others.
    blocks = tl.cdiv(query_count, QUERIES)
    head = tl.program_id(0) % heads
    first_query = (blocks - 1 - tl.program_id(0) // heads % blocks) * QUERIES
    batch = (tl.program_id(0) // heads // blocks).to(tl.int64)
    key_head, head = (head // heads_per_key).to(tl.int64), head.to(tl.int64)
    positions = first_query + tl.arange(0, QUERIES)
    rows = tl.minimum(positions, query_count - 1)  # Those beyond the end repeat the last.
    wide_rows = rows.to(tl.int64)

    columns = tl.arange(0, COLUMNS)
    has_column = columns < WIDTH
    query_rows = all_queries + batch * query_batch_stride + head * query_head_stride
    query_rows += wide_rows * query_stride
    tile = query_rows[:, None] + columns.to(tl.int64)[None, :] * query_column_stride
    queries = tl.load(tile, mask=has_column[None, :], other=0.0)
    if WIDENS:  # Triton's interpreter cannot multiply bfloat16. Each product is exact either way.
        queries = queries.to(tl.float32)
    key_columns = all_keys + batch * key_batch_stride + key_head * key_head_stride
    key_columns += columns.to(tl.int64) * key_column_stride

    # The keys that any of these queries may see.
    first_keys, last_keys = rows + nearest, tl.minimum(rows + farthest, key_count - 1)
    start, stop = tl.maximum(tl.min(first_keys), 0), tl.max(last_keys) + 1
    documents, mask_rows = rows, rows
    if DOCUMENTS:
        documents = tl.load(query_documents + batch * query_documents_stride + rows).to(tl.int32)
        key_documents += batch * key_documents_stride
        start, stop = _keys_in_documents(documents, key_documents, start, stop)
    if MASK != NO_MASK:
        mask_rows = mask + batch * mask_batch_stride + head * mask_head_stride
        mask_rows += wide_rows * mask_query_stride
        start, stop = _keys_in_mask(mask_rows, mask_key_stride, key_count, start, stop, MASK, KEYS)

    # Their tiles: those that all of the queries' windows cover, and an edge on each side.
    start = start // KEYS * KEYS
    stop = tl.maximum(tl.cdiv(tl.maximum(stop, 0), KEYS) * KEYS, start)
    inner_start = tl.cdiv(tl.maximum(tl.max(first_keys), 0), KEYS) * KEYS
    inner_start = tl.minimum(tl.maximum(inner_start, start), stop)
    inner_stop = tl.maximum(tl.min(last_keys) + 1, 0) // KEYS * KEYS
    inner_stop = tl.minimum(tl.maximum(inner_stop, inner_start), stop)

    largest = tl.full((QUERIES,), -_INF, tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    weighted = tl.zeros((QUERIES,), tl.float32)
    for part in tl.static_range(3):
        if part == 0:
            part_start, part_stop = start, inner_start
        elif part == 1:
            part_start, part_stop = inner_start, inner_stop
        else:
            part_start, part_stop = inner_stop, stop
        largest, total, weighted = _add_tiles(
            largest, total, weighted, part_start, part_stop,
            queries, key_columns, has_column, key_stride, key_count, first_keys, last_keys,
            documents, key_documents, mask_rows, mask_key_stride, scale, cap,
            KEYS, CAP, DOCUMENTS, MASK, part != 1,
        )  # fmt: skip

    has_nan = total != total  # A maximum drops NaN.
    has_no_keys = (largest == -_INF) & ~has_nan
    if SINKS:
        sinks += batch * sink_batch_stride + head * sink_head_stride
        sink = tl.load(sinks + wide_rows * sink_query_stride).to(tl.float32)
        pivot = _pivot(tl.maximum(largest, sink))
        total, weighted = _rescaled(largest, total, weighted, pivot)
        bits = (sink - pivot) * _LOG2_E
        total += tl.exp2(bits)
        weighted += tl.exp2(bits) * tl.maximum(bits, -1e4)
    entropies = (tl.log2(total) - weighted / total) / _LOG2_E

    outputs = (batch * heads + head) * query_count + positions
    is_query = positions < query_count
    tl.store(largest_out + outputs, tl.where(has_nan, total, largest), mask=is_query)
    tl.store(entropies_out + outputs, tl.where(has_no_keys, -_INF, entropies), mask=is_query)
