"""The Triton programs of the CUDA kernel.

Several programs share a tensor. Each writes a partial slot and draws a ticket, and the last one
adds up the partials in a fixed order. No float is added atomically, so results repeat exactly.

Triton evaluates annotations, which rules out ``from __future__ import annotations`` here.
"""

from typing import Any

import triton
import triton.language as tl

from shardscope_hooks import columns as c
from shardscope_hooks.kernels.portable import SAFE_MAGNITUDES

FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E5M2, FLOAT8_E4M3 = map(tl.constexpr, range(5))
BLOCK = tl.constexpr(2048)
MAX_PROGRAMS = tl.constexpr(1024)
"""The most programs that share one tensor."""

_STRIDE = tl.constexpr(8 * MAX_PROGRAMS.value)  # Between the columns of the partial slots.
_RUN = tl.constexpr(16)  # Blocks that a lane adds up in float32 before float64 takes over.
_SMALL, _LARGE = map(tl.constexpr, SAFE_MAGNITUDES)
_FIRST_FACTOR, _FACTOR_STEP = tl.constexpr(c.FIRST_FACTOR), tl.constexpr(c.FACTOR_STEP)
_MIX_SHIFT = tl.constexpr(c.MIX_SHIFT)
_COUNT, _SUM, _SQUARES, _ZEROS = map(tl.constexpr, (c.COUNT, c.SUM, c.SQUARES, c.ZEROS))
_NANS, _POSINFS, _NEGINFS = map(tl.constexpr, (c.NANS, c.POSINFS, c.NEGINFS))
_CHECKSUM, _MAX, _NEGMIN = map(tl.constexpr, (c.CHECKSUM, c.MAX, c.NEGMIN))
_INF = tl.constexpr(float("inf"))


@triton.jit
def _typed(address: tl.tensor, ENCODING: tl.constexpr, ALIGNED: tl.constexpr) -> Any:
    if ENCODING == FLOAT32:
        words = address.to(tl.int64).to(tl.pointer_type(tl.uint32))
    elif ENCODING <= FLOAT16:
        words = address.to(tl.int64).to(tl.pointer_type(tl.uint16))
    else:
        words = address.to(tl.int64).to(tl.pointer_type(tl.uint8))
    if ALIGNED:
        words = tl.multiple_of(words, 16)
    return words


@triton.jit
def _load(words: tl.tensor, start: tl.tensor, count: tl.tensor, ENCODING: tl.constexpr) -> Any:
    """A block's bits and its values as float32, both zero past the end, and which lanes count."""
    lanes = tl.arange(0, BLOCK)
    left = tl.minimum(count - start, BLOCK).to(tl.int32)
    inside = lanes < left
    if left == BLOCK:  # Without a mask, the loads are vectorised.
        raw = tl.load(words + start + lanes)
    else:
        raw = tl.load(words + start + lanes, mask=inside, other=0)
    bits = raw.to(tl.uint32)
    # Decoding by hand works on every architecture; sm_80 has no float8 conversions.
    if ENCODING == FLOAT32:
        values = bits.to(tl.float32, bitcast=True)
    elif ENCODING == BFLOAT16:
        values = (bits << 16).to(tl.float32, bitcast=True)
    elif ENCODING == FLOAT16:
        values = raw.to(tl.float16, bitcast=True).to(tl.float32)
    elif ENCODING == FLOAT8_E5M2:
        values = (bits << 8).to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        half = ((bits & 0x80) << 8) | ((bits & 0x7F) << 7)
        half = tl.where((bits & 0x7F) == 0x7F, 0x7E00, half)
        values = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    return bits, values, inside


@triton.jit
def _quick_share(
    words: tl.tensor,
    first: tl.tensor,
    step: tl.tensor,
    count: tl.tensor,
    ENCODING: tl.constexpr,
    CHECKSUM: tl.constexpr,
) -> Any:
    """Read this program's blocks once. Sums and extremes hold only if all values are ordinary."""
    total = tl.zeros((), tl.float64)
    squares = tl.zeros((), tl.float64)
    high = tl.full((BLOCK,), -_INF, tl.float32)
    low = tl.full((BLOCK,), _INF, tl.float32)
    zeros = tl.zeros((BLOCK,), tl.int32)
    mixed = tl.zeros((BLOCK,), tl.uint32)
    start = first
    while start < count:
        stop = tl.minimum(start + _RUN * step, count)
        run_total = tl.zeros((BLOCK,), tl.float32)
        run_squares = tl.zeros((BLOCK,), tl.float32)
        while start < stop:
            bits, values, inside = _load(words, start, count, ENCODING)
            run_total += values
            run_squares += values * values
            high = tl.maximum(high, tl.where(inside, values, -_INF))
            low = tl.minimum(low, tl.where(inside, values, _INF))
            zeros += (inside & (values == 0)).to(tl.int32)
            if CHECKSUM:
                position = start.to(tl.uint32) + tl.arange(0, BLOCK).to(tl.uint32)
                mix = (bits ^ (bits >> _MIX_SHIFT)) * (position * _FACTOR_STEP + _FIRST_FACTOR)
                mixed += mix ^ (mix >> _MIX_SHIFT)  # Zeros past the end add nothing.
            start += step
        total += tl.sum(run_total.to(tl.float64))
        squares += tl.sum(run_squares.to(tl.float64))
    checksum = tl.sum(mixed.to(tl.int64)) & 0xFFFFFFFF
    return total, squares, tl.max(high), tl.min(low), tl.sum(zeros), checksum


@triton.jit
def _careful_share(
    words: tl.tensor, first: tl.tensor, step: tl.tensor, count: tl.tensor, ENCODING: tl.constexpr
) -> Any:
    """Read the blocks again in float64, for non-finite, huge or tiny values."""
    total = tl.zeros((), tl.float64)
    squares = tl.zeros((), tl.float64)
    high = tl.full((), -_INF, tl.float32)
    low = tl.full((), _INF, tl.float32)
    nans = tl.zeros((), tl.int32)
    posinfs = tl.zeros((), tl.int32)
    neginfs = tl.zeros((), tl.int32)
    start = first
    while start < count:
        _, values, inside = _load(words, start, count, ENCODING)
        finite = inside & (tl.abs(values) < _INF)
        wide = tl.where(finite, values, 0.0).to(tl.float64)
        total += tl.sum(wide)
        squares += tl.sum(wide * wide)
        high = tl.maximum(high, tl.max(tl.where(finite, values, -_INF)))
        low = tl.minimum(low, tl.min(tl.where(finite, values, _INF)))
        nans += tl.sum((values != values).to(tl.int32))
        posinfs += tl.sum((values == _INF).to(tl.int32))
        neginfs += tl.sum((values == -_INF).to(tl.int32))
        start += step
    return total, squares, high, low, nans, posinfs, neginfs


@triton.jit
def _finish(partials: tl.tensor, programs: tl.tensor, count: tl.tensor, out: tl.tensor) -> None:
    lanes = tl.arange(0, MAX_PROGRAMS)
    used = lanes < programs
    tl.store(out + _COUNT, count.to(tl.float64))
    for column in tl.static_range(_SUM, _MAX):
        parts = tl.load(partials + column * _STRIDE + lanes, used, other=0.0, volatile=True)
        total = tl.sum(parts)
        if column == _CHECKSUM:
            total = (total.to(tl.int64) & 0xFFFFFFFF).to(tl.float64)
        tl.store(out + column, total)
    for column in tl.static_range(_MAX, _NEGMIN + 1):
        parts = tl.load(partials + column * _STRIDE + lanes, used, other=-_INF, volatile=True)
        tl.store(out + column, tl.max(parts))


@triton.jit
def _measure(
    words: tl.tensor,
    count: tl.tensor,
    program: tl.tensor,
    programs: tl.tensor,
    out: tl.tensor,
    partials: tl.tensor,
    ticket: tl.tensor,
    ENCODING: tl.constexpr,
    CHECKSUM: tl.constexpr,
) -> None:
    first, step = program.to(tl.int64) * BLOCK, programs.to(tl.int64) * BLOCK
    total, squares, high, low, zeros, checksum = _quick_share(
        words, first, step, count, ENCODING, CHECKSUM
    )
    nans = tl.zeros((), tl.int32)
    posinfs = tl.zeros((), tl.int32)
    neginfs = tl.zeros((), tl.int32)
    size = tl.maximum(high, -low)
    if (total != total) | (size >= _LARGE) | ((size <= _SMALL) & (size != 0)):
        total, squares, high, low, nans, posinfs, neginfs = _careful_share(
            words, first, step, count, ENCODING
        )
    mine = partials + program
    tl.store(mine + _SUM * _STRIDE, total)
    tl.store(mine + _SQUARES * _STRIDE, squares)
    tl.store(mine + _NANS * _STRIDE, nans.to(tl.float64))
    tl.store(mine + _POSINFS * _STRIDE, posinfs.to(tl.float64))
    tl.store(mine + _NEGINFS * _STRIDE, neginfs.to(tl.float64))
    tl.store(mine + _ZEROS * _STRIDE, zeros.to(tl.float64))
    tl.store(mine + _CHECKSUM * _STRIDE, checksum.to(tl.float64))
    tl.store(mine + _MAX * _STRIDE, high.to(tl.float64))
    tl.store(mine + _NEGMIN * _STRIDE, (-low).to(tl.float64))
    tl.debug_barrier()  # The stores are done before the ticket announces them.
    if tl.atomic_add(ticket, 1, sem="acq_rel") == programs - 1:
        _finish(partials, programs, count, out)
        tl.store(ticket, 0)


@triton.jit(do_not_specialize=["address", "count", "offset"])
def measure_one(
    address: tl.int64,
    count: tl.int64,
    table: tl.tensor,
    offset: tl.int64,
    partials: tl.tensor,
    tickets: tl.tensor,
    ENCODING: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHECKSUM: tl.constexpr,
) -> None:
    """All programs share one tensor."""
    words = _typed(address, ENCODING, ALIGNED)
    program, programs = tl.program_id(0), tl.num_programs(0)
    out = table + offset
    _measure(words, count, program, programs, out, partials, tickets, ENCODING, CHECKSUM)


@triton.jit(do_not_specialize=["offset", "width"])
def measure_batch(
    plan: tl.tensor,
    table: tl.tensor,
    offset: tl.int64,
    width: tl.int64,
    partials: tl.tensor,
    tickets: tl.tensor,
    ENCODING: tl.constexpr,
    ALIGNED: tl.constexpr,
    CHECKSUM: tl.constexpr,
) -> None:
    """Each program reads its line of the plan: address, count, tensor, first program, programs."""
    line = plan + 5 * tl.program_id(0)
    words, count = _typed(tl.load(line), ENCODING, ALIGNED), tl.load(line + 1)
    tensor, first, programs = tl.load(line + 2), tl.load(line + 3), tl.load(line + 4)
    program, out = tl.program_id(0) - first, table + offset + tensor * width
    _measure(
        words, count, program, programs, out, partials + first, tickets + tensor, ENCODING, CHECKSUM
    )
