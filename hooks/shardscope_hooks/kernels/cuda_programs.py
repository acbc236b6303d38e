"""The Triton program of the CUDA kernel.

Several programs share a tensor, and take its blocks in turn. Each writes a partial slot and draws
a ticket, and the last one adds up the partials in a fixed order. No float is added atomically, so
results repeat exactly.

A block is read in tiles of one row for each thread, and a row is one 16-byte load. So a reduction
along a row stays in its thread, and each thread needs only one accumulator for each column.

For the slot's index, each thread remembers the block in which it saw its largest value. The thread
that has the program's largest loads its four rows of that block again.

Triton evaluates annotations, which rules out ``from __future__ import annotations`` here.
"""

from typing import Any

import triton
import triton.language as tl

from shardscope_hooks import columns as c
from shardscope_hooks.kernels.base import SAFE_MAGNITUDES

FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E5M2, FLOAT8_E4M3 = map(tl.constexpr, range(5))
THREADS = tl.constexpr(256)
BLOCK_BYTES = tl.constexpr(4 * 16 * THREADS.value)
"""Four loads of each thread, which are all in flight at once."""
MAX_PROGRAMS = tl.constexpr(512)
"""The most programs that share one tensor."""
MAX_TENSORS = tl.constexpr(THREADS.value)
"""The most tensors in one launch."""

# The scratch memory, in 8-byte words: tickets, histogram counts, a plan, and partial slots.
_COUNTS = tl.constexpr(MAX_TENSORS.value)
PLAN = tl.constexpr(_COUNTS.value + 2 * c.ZERO_BIN + 8)
"""Five lines with an entry for each tensor: first program, programs, address, elements, width."""
PARTIALS = tl.constexpr(PLAN.value + 5 * MAX_TENSORS.value)
PARTIAL_WIDTH = tl.constexpr(16)

# Triton before 3.4 cannot work these out within a program.
TO_UINT8, TO_UINT16, TO_UINT32, TO_INT64, TO_FLOAT64 = (
    tl.constexpr(tl.pointer_type(dtype))
    for dtype in (tl.uint8, tl.uint16, tl.uint32, tl.int64, tl.float64)
)

_SMALL, _LARGE = map(tl.constexpr, SAFE_MAGNITUDES)
_INF = tl.constexpr(float("inf"))
_FIRST_FACTOR, _FACTOR_STEP = tl.constexpr(c.FIRST_FACTOR), tl.constexpr(c.FACTOR_STEP)
_MIX_SHIFT = tl.constexpr(c.MIX_SHIFT)
_COUNT, _SUM, _SQUARES, _ZEROS = map(tl.constexpr, (c.COUNT, c.SUM, c.SQUARES, c.ZEROS))
_NANS, _POSINFS, _NEGINFS = map(tl.constexpr, (c.NANS, c.POSINFS, c.NEGINFS))
_CHECKSUM, _MAX, _NEGMIN = map(tl.constexpr, (c.CHECKSUM, c.MAX, c.NEGMIN))
_INDEX, _IN_TOKEN, _IN_CHANNEL = map(tl.constexpr, (c.INDEX, c.IN_TOKEN, c.IN_CHANNEL))
_MOST, _NO_INDEX = tl.constexpr(c.MOST), tl.constexpr(1 << 52)
_POWERS, _PIVOT = tl.constexpr(c.INDEX + 1), tl.constexpr(c.PIVOT)
"""Where a partial slot has its powers, and where a slot has its pivot."""
_ZERO_BIN, _LOWEST_EXPONENT = tl.constexpr(c.ZERO_BIN), tl.constexpr(c.LOWEST_EXPONENT)
_FP16_MAX, _E4M3_MAX, _E5M2_MAX = (tl.constexpr(largest) for _, largest in c.FORMATS.values())


def options(checksum: bool, moments: bool, histogram: bool) -> dict[str, Any]:
    """Choose the compiler's options for one variant, on the current device."""
    target = None if is_interpreted() else triton.runtime.driver.active.get_current_target()
    threads_per_warp = 32 if target is None else target.warp_size
    chosen = {"num_warps": THREADS.value // threads_per_warp, "enable_fp_fusion": True}
    if checksum and not (moments or histogram) and target is not None and target.backend == "cuda":
        chosen["maxnreg"] = 64  # With more, not all of a tensor's programs would run at once.
    return chosen


def is_interpreted() -> bool:
    return not isinstance(measure, triton.JITFunction)


@triton.jit
def _pointer(address: tl.tensor, POINTER: tl.constexpr) -> Any:
    return address.to(tl.int64).to(POINTER)


@triton.jit
def _decode(raw: tl.tensor, ENCODING: tl.constexpr) -> Any:
    """Decode raw words to float32, by hand since sm_80 has no float8 conversions."""
    bits = raw.to(tl.uint32)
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
    return values


@triton.jit
def _tile(ROW: tl.constexpr) -> Any:
    """The offsets of a tile's elements."""
    return tl.arange(0, THREADS)[:, None] * ROW + tl.arange(0, ROW)[None, :]


@triton.jit
def _mixed(raw: tl.tensor, position: tl.tensor) -> Any:
    """Each row's part of the checksum. A word that is zero adds nothing."""
    bits = raw.to(tl.uint32)
    factor = position.to(tl.uint32) * _FACTOR_STEP + _FIRST_FACTOR
    mix = (bits ^ (bits >> _MIX_SHIFT)) * factor
    return tl.sum(mix ^ (mix >> _MIX_SHIFT), 1).to(tl.uint32)


@triton.jit
def _scale_for(values: tl.tensor) -> Any:
    """A power of two that brings the largest of these near 1, or 1 if all are zero."""
    exponent = tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000)
    inverse = (0x7F000000 - tl.minimum(exponent, 0x7E000000)).to(tl.float32, bitcast=True)
    return tl.where(exponent == 0, 1.0, inverse)


@triton.jit
def _magnitudes(values: tl.tensor) -> Any:
    """The absolute values, with infinity for each that is not finite."""
    return tl.where(tl.abs(values) < _INF, tl.abs(values), _INF)


@triton.jit
def _index_at(
    offset: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    size_3: tl.tensor,
    step_0: tl.tensor,
    step_1: tl.tensor,
    step_2: tl.tensor,
    step_3: tl.tensor,
) -> Any:
    """Turn offsets into indices. The other arguments are those of a ``MemoryOrder``."""
    index = offset
    if size_1 != 0:
        rest = offset.to(tl.int32)
        narrow = rest % size_3.to(tl.int32) * step_3.to(tl.int32)
        rest = rest // size_3.to(tl.int32)
        narrow += rest % size_2.to(tl.int32) * step_2.to(tl.int32)
        rest = rest // size_2.to(tl.int32)
        narrow += rest % size_1.to(tl.int32) * step_1.to(tl.int32)
        narrow += rest // size_1.to(tl.int32) * step_0.to(tl.int32)
        index = narrow.to(tl.int64)
    return index


@triton.jit
def _quick_pass(
    words: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    stop: tl.tensor,
    partial: tl.tensor,
    ROW: tl.constexpr,
    ENCODING: tl.constexpr,
    CHECKSUM: tl.constexpr,
) -> Any:
    """Write the partial slot of this program's whole blocks, in float32 and with no masks.

    Returns whether the slot is valid, which takes finite values whose squares fit float32, and the
    largest magnitude. Then each thread's first offset that has it, or ``_NO_INDEX``, and whether
    any thread has seen it more than once.
    """
    TILE: tl.constexpr = THREADS * ROW
    total = tl.zeros((THREADS,), tl.float64)
    squares = tl.zeros((THREADS,), tl.float64)
    high = tl.full((THREADS,), -_INF, tl.float32)
    low = tl.full((THREADS,), _INF, tl.float32)
    zeros = tl.zeros((THREADS,), tl.int32)
    mixed = tl.zeros((THREADS,), tl.uint32)
    start = tl.where(start < head, start + step, start)
    first_start, turn = start, tl.zeros((), tl.int32)
    # Twice the turn in which a thread's largest magnitude came, plus 1 if it has come again.
    mark = tl.zeros((THREADS,), tl.int32)
    scale = tl.full((), 1.0, tl.float32)
    if ENCODING == FLOAT32:  # Optimizer state can be tiny throughout.
        offsets = start + tl.arange(0, THREADS)
        sample = tl.load(words + offsets, mask=offsets < stop, other=0)
        scale = _scale_for(_decode(sample, ENCODING))

    while start + 4 * TILE <= stop:
        block = words + tl.multiple_of(start, 4 * TILE) + _tile(ROW)
        block_total = tl.zeros((THREADS,), tl.float32)
        block_squares = tl.zeros((THREADS,), tl.float32)
        block_zeros = tl.zeros((THREADS,), tl.float32)
        block_high = tl.full((THREADS,), -_INF, tl.float32)
        block_low = tl.full((THREADS,), _INF, tl.float32)
        for index in tl.static_range(4):
            raw = tl.load(block + index * TILE)
            values = _decode(raw, ENCODING)
            scaled = values * scale
            block_total += tl.sum(values, 1)
            block_squares += tl.sum(scaled * scaled, 1)
            block_zeros += tl.sum(tl.where(values == 0, 1.0, 0.0), 1)
            block_high = tl.maximum(block_high, tl.max(values, 1))
            block_low = tl.minimum(block_low, tl.min(values, 1))
            if CHECKSUM:
                mixed += _mixed(raw, (start - head + index * TILE).to(tl.int32) + _tile(ROW))
        total += block_total.to(tl.float64)
        squares += block_squares.to(tl.float64)
        zeros += block_zeros.to(tl.int32)
        before, now = tl.maximum(high, -low), tl.maximum(block_high, -block_low)
        mark = tl.where(now > before, turn, tl.where(now == before, mark | 1, mark))
        high, low = tl.maximum(high, block_high), tl.minimum(low, block_low)
        turn += 2
        start += step

    all_total, highest, lowest = tl.sum(total), tl.max(high), tl.min(low)
    wide_scale = scale.to(tl.float64)
    tl.store(partial + _SUM, all_total)
    tl.store(partial + _SQUARES, tl.sum(squares) / (wide_scale * wide_scale))
    tl.store(partial + _ZEROS, tl.sum(zeros).to(tl.float64))
    tl.store(partial + _CHECKSUM, (tl.sum(mixed.to(tl.int64)) & 0xFFFFFFFF).to(tl.float64))
    tl.store(partial + _MAX, highest.to(tl.float64))
    tl.store(partial + _NEGMIN, (-lowest).to(tl.float64))
    size = tl.maximum(highest, -lowest)
    is_in_range = (size <= 0) | ((size * scale > _SMALL) & (size * scale < _LARGE))
    is_valid = is_in_range & (tl.abs(all_total) < _INF)

    # Without a whole block, the size is -inf, and no thread has it.
    has_largest = tl.maximum(high, -low) == tl.maximum(size, 0.0)
    row = first_start + (mark >> 1) * step + tl.arange(0, THREADS) * ROW
    first = tl.full((THREADS,), 4 * TILE, tl.int32)
    seen = mark & 1
    for place in range(0, 4 * ROW, 4):  # Four at a time, to save registers.
        places = place // ROW * TILE + place % ROW + tl.arange(0, 4)[None, :]
        rows = words + tl.multiple_of(row, ROW)[:, None] + places
        values = _decode(tl.load(rows, mask=has_largest[:, None], other=0), ENCODING)
        first = tl.minimum(first, tl.min(tl.where(tl.abs(values) == size, places, 4 * TILE), 1))
        seen += _number_of(tl.abs(values) == size)
    is_repeated = tl.max(tl.where(has_largest, seen, 0)) > 1
    return is_valid, size, tl.where(has_largest, row + first - head, _NO_INDEX), is_repeated


@triton.jit
def _pivot(words: tl.tensor, head: tl.tensor, stop: tl.tensor, ENCODING: tl.constexpr) -> Any:
    """The mean of the first elements. It is near enough to the tensor's, and needs no pass."""
    offsets = head + tl.arange(0, THREADS)
    values = _decode(tl.load(words + offsets, mask=offsets < stop, other=0), ENCODING)
    is_finite = (offsets < stop) & (tl.abs(values) < _INF)
    total = tl.sum(tl.where(is_finite, values, 0.0).to(tl.float64))
    return total / tl.maximum(tl.sum(is_finite.to(tl.int32)), 1).to(tl.float64)


@triton.jit
def _count_bins(wide: tl.tensor, divisor: tl.tensor) -> Any:
    """Counts by sign and exponent, without the zero bin. Zeros are counted in the first."""
    # The difference of two floats' bits holds the exponent of their quotient.
    difference = tl.abs(wide).to(tl.int64, bitcast=True) - divisor.to(tl.int64, bitcast=True)
    level = (difference >> 52).to(tl.int32) + 1 - _LOWEST_EXPONENT
    level = tl.minimum(tl.maximum(level, 0), _ZERO_BIN - 1)
    place = tl.where(wide > 0, _ZERO_BIN + level, _ZERO_BIN - 1 - level)
    return tl.histogram(tl.ravel(tl.where(wide == 0, 0, place)), 2 * _ZERO_BIN)


@triton.jit
def _number_of(is_true: tl.tensor) -> Any:
    return tl.sum(is_true.to(tl.int32), 1)


@triton.jit
def _add_to(partial: tl.tensor, value: tl.tensor, is_kept: tl.tensor) -> None:
    earlier = tl.load(partial, mask=is_kept, other=0.0, volatile=True)
    tl.store(partial, earlier + value.to(tl.float64))


@triton.jit
def _raise_to(partial: tl.tensor, value: tl.tensor, is_kept: tl.tensor) -> None:
    earlier = tl.load(partial, mask=is_kept, other=-_INF, volatile=True)
    tl.store(partial, tl.maximum(earlier, value.to(tl.float64)))


@triton.jit
def _careful_pass(
    words: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    stop: tl.tensor,
    partial: tl.tensor,
    only_edges: tl.tensor,
    pivot: tl.tensor,
    divisor: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
    ROW: tl.constexpr,
    ENCODING: tl.constexpr,
    CHECKSUM: tl.constexpr,
    MOMENTS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
) -> None:
    """Read blocks in float64, which is right for any values.

    With ``only_edges``, it adds those that the tensor fills in part to the quick pass's slot.
    """
    total = tl.zeros((THREADS,), tl.float64)
    squares = tl.zeros((THREADS,), tl.float64)
    first, second, third, fourth = total, total, total, total
    high = tl.full((THREADS,), -_INF, tl.float32)
    low = tl.full((THREADS,), _INF, tl.float32)
    zeros = tl.zeros((THREADS,), tl.int32)
    nans, posinfs, neginfs = zeros, zeros, zeros
    unbinned, beyond_fp16, beyond_e4m3, beyond_e5m2 = zeros, zeros, zeros, zeros
    mixed = tl.zeros((THREADS,), tl.uint32)
    bins = tl.zeros((2 * _ZERO_BIN,), tl.int32)
    while start < stop:
        is_whole = (start >= head) & (start + BLOCK <= stop)
        begin = tl.maximum(head - start, 0).to(tl.int32)
        end = tl.where(only_edges & is_whole, 0, tl.minimum(stop - start, BLOCK)).to(tl.int32)
        block = words + tl.multiple_of(start, BLOCK)
        offset = tl.zeros((), tl.int32)
        while offset < end:
            offsets = tl.multiple_of(offset, THREADS * ROW) + _tile(ROW)
            is_inside = (offsets >= begin) & (offsets < end)
            if is_whole:  # Without a mask, the loads are vectorised.
                raw = tl.load(block + offsets)
            else:
                raw = tl.load(block + offsets, mask=is_inside, other=0)
            values = _decode(raw, ENCODING)
            is_finite = is_inside & (tl.abs(values) < _INF)
            wide = tl.where(is_finite, values, 0.0).to(tl.float64)
            total += tl.sum(wide, 1)
            squares += tl.sum(wide * wide, 1)
            high = tl.maximum(high, tl.max(tl.where(is_finite, values, -_INF), 1))
            low = tl.minimum(low, tl.min(tl.where(is_finite, values, _INF), 1))
            zeros += _number_of(is_inside & (values == 0))
            nans += _number_of(values != values)
            posinfs += _number_of(values == _INF)
            neginfs += _number_of(values == -_INF)
            if CHECKSUM:
                mixed += _mixed(raw, (start - head).to(tl.int32) + offsets)
            if MOMENTS:
                distance = tl.where(is_finite, wide - pivot, 0.0)
                square = distance * distance
                first += tl.sum(distance, 1)
                second += tl.sum(square, 1)
                third += tl.sum(square * distance, 1)
                fourth += tl.sum(square * square, 1)
            if HISTOGRAM:
                bins += _count_bins(wide, divisor)
                unbinned += _number_of(wide == 0)
                beyond_fp16 += _number_of(tl.abs(wide) > divisor * _FP16_MAX)
                beyond_e4m3 += _number_of(tl.abs(wide) > divisor * _E4M3_MAX)
                beyond_e5m2 += _number_of(tl.abs(wide) > divisor * _E5M2_MAX)
            offset += THREADS * ROW
        start += step

    _add_to(partial + _SUM, tl.sum(total), only_edges)
    _add_to(partial + _SQUARES, tl.sum(squares), only_edges)
    _add_to(partial + _ZEROS, tl.sum(zeros), only_edges)
    _add_to(partial + _CHECKSUM, tl.sum(mixed.to(tl.int64)) & 0xFFFFFFFF, only_edges)
    _raise_to(partial + _MAX, tl.max(high), only_edges)
    _raise_to(partial + _NEGMIN, -tl.min(low), only_edges)
    tl.store(partial + _NANS, tl.sum(nans).to(tl.float64))
    tl.store(partial + _POSINFS, tl.sum(posinfs).to(tl.float64))
    tl.store(partial + _NEGINFS, tl.sum(neginfs).to(tl.float64))
    if MOMENTS:
        tl.store(partial + _POWERS, tl.sum(first))
        tl.store(partial + _POWERS + 1, tl.sum(second))
        tl.store(partial + _POWERS + 2, tl.sum(third))
        tl.store(partial + _POWERS + 3, tl.sum(fourth))
    if HISTOGRAM:
        places = tl.arange(0, 2 * _ZERO_BIN)
        bins -= tl.where(places == 0, tl.sum(unbinned), 0)
        tl.atomic_add(counts + places, bins.to(tl.int64), mask=bins != 0, sem="relaxed")
        beyond = counts + 2 * _ZERO_BIN
        tl.atomic_add(beyond, tl.sum(beyond_fp16).to(tl.int64), sem="relaxed")
        tl.atomic_add(beyond + 1, tl.sum(beyond_e4m3).to(tl.int64), sem="relaxed")
        tl.atomic_add(beyond + 2, tl.sum(beyond_e5m2).to(tl.int64), sem="relaxed")


@triton.jit
def _search(
    words: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    step: tl.tensor,
    stop: tl.tensor,
    only_edges: tl.tensor,
    size: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    size_3: tl.tensor,
    step_0: tl.tensor,
    step_1: tl.tensor,
    step_2: tl.tensor,
    step_3: tl.tensor,
    BLOCK: tl.constexpr,
    ENCODING: tl.constexpr,
) -> Any:
    """Read this program's blocks again, for the lowest index that has the magnitude ``size``.

    A thread takes one element at a time, since more would cost the quick pass registers.
    """
    lowest = tl.full((THREADS,), _NO_INDEX, tl.int64)
    while start < stop:
        is_whole = (start >= head) & (start + BLOCK <= stop)
        end = tl.where(only_edges & is_whole, start, tl.minimum(stop, start + BLOCK))
        tile = start
        while tile < end:
            offsets = tile + tl.arange(0, THREADS)
            is_inside = (offsets >= head) & (offsets < end)
            values = _decode(tl.load(words + offsets, mask=is_inside, other=0), ENCODING)
            index = _index_at(
                offsets - head, size_1, size_2, size_3, step_0, step_1, step_2, step_3
            )
            index = tl.where(is_inside & (_magnitudes(values) == size), index, _NO_INDEX)
            lowest = tl.minimum(lowest, index)
            tile += THREADS
        start += step
    return tl.min(lowest)


@triton.jit
def _size_of(partial: tl.tensor, is_used: tl.tensor) -> Any:
    """The magnitude at the index of one partial slot, or of each of several."""
    nonfinite = tl.load(partial + _NANS, mask=is_used, other=0.0, volatile=True)
    nonfinite += tl.load(partial + _POSINFS, mask=is_used, other=0.0, volatile=True)
    nonfinite += tl.load(partial + _NEGINFS, mask=is_used, other=0.0, volatile=True)
    high = tl.load(partial + _MAX, mask=is_used, other=-_INF, volatile=True)
    negated_low = tl.load(partial + _NEGMIN, mask=is_used, other=-_INF, volatile=True)
    return tl.where(nonfinite > 0, _INF, tl.maximum(high, negated_low).to(tl.float32))


@triton.jit
def _total_along(
    words: tl.tensor,
    length: tl.tensor,
    run: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    total: tl.tensor,
    ENCODING: tl.constexpr,
) -> Any:
    """The non-finite elements, or else the sum of squares, of a token or a channel.

    It has ``length`` elements, in runs of ``run`` that are ``stride`` apart. The whole tensor has
    ``count`` elements and that ``total``.
    """
    wide_size = size.to(tl.float64)
    could_hold_most = (size > 0) & (wide_size * wide_size * length >= _MOST * total)
    end = tl.where(could_hold_most & (length < count), length, 0).to(tl.int32)
    sums = tl.zeros((THREADS,), tl.float64)
    first = tl.zeros((), tl.int32)
    while first < end:
        places = first + _tile(2)
        offsets = (places // run.to(tl.int32)) * stride + places % run.to(tl.int32)
        values = _decode(tl.load(words + offsets, mask=places < end, other=0), ENCODING)
        wide = values.to(tl.float64)
        is_nonfinite = (_magnitudes(values) == _INF).to(tl.float64)
        sums += tl.sum(tl.where(size == _INF, is_nonfinite, wide * wide), 1)
        first += 2 * THREADS
    return tl.where(length < count, tl.sum(sums), total)


@triton.jit
def _column(
    partials: tl.tensor, programs: tl.tensor, column: tl.constexpr, other: tl.constexpr
) -> Any:
    lanes = tl.arange(0, MAX_PROGRAMS)
    pointers = partials + lanes * PARTIAL_WIDTH + column
    return tl.load(pointers, mask=lanes < programs, other=other, volatile=True)


@triton.jit
def _finish_slot(partials: tl.tensor, programs: tl.tensor, out: tl.tensor) -> None:
    for column in tl.static_range(_SUM, _MAX):
        total = tl.sum(_column(partials, programs, column, 0.0))
        if column == _CHECKSUM:
            total = (total.to(tl.int64) & 0xFFFFFFFF).to(tl.float64)
        tl.store(out + column, total)
    for column in tl.static_range(_MAX, _NEGMIN + 1):
        tl.store(out + column, tl.max(_column(partials, programs, column, -_INF)))


@triton.jit
def _finish_index(
    words: tl.tensor,
    count: tl.tensor,
    partials: tl.tensor,
    programs: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    size_1: tl.tensor,
    size_2: tl.tensor,
    size_3: tl.tensor,
    step_0: tl.tensor,
    step_1: tl.tensor,
    step_2: tl.tensor,
    step_3: tl.tensor,
    ENCODING: tl.constexpr,
) -> None:
    """Write the index, and what its token and its channel hold, to a slot that has its sums."""
    lanes = tl.arange(0, MAX_PROGRAMS)
    sizes = _size_of(partials + lanes * PARTIAL_WIDTH, lanes < programs)
    size = tl.max(sizes)
    indices = _column(partials, programs, _INDEX, 0.0).to(tl.int64)
    index = tl.min(tl.where(sizes == size, indices, _NO_INDEX))
    tl.store(out + _INDEX, index.to(tl.float64))

    offset = index
    if size_1 != 0:
        digit = index // step_0 % (count // (size_1 * size_2 * size_3))
        digit = digit * size_1 + index // step_1 % size_1
        digit = digit * size_2 + index // step_2 % size_2
        offset = digit * size_3 + index // step_3 % size_3
    tl.debug_barrier()
    total = tl.load(out + _SQUARES, volatile=True)
    if size == _INF:
        total = tl.load(out + _NANS, volatile=True) + tl.load(out + _POSINFS, volatile=True)
        total += tl.load(out + _NEGINFS, volatile=True)
    stride = stride.to(tl.int64)
    to_channel, one = index % width * stride, tl.full((), 1, tl.int64)
    token = words + offset - to_channel
    tl.store(out + _IN_TOKEN, _total_along(token, width, one, stride, count, size, total, ENCODING))
    in_channel = _total_along(
        words + to_channel, count // width, stride, stride * width, count, size, total, ENCODING
    )
    tl.store(out + _IN_CHANNEL, in_channel)


@triton.jit
def _finish_histogram(counts: tl.tensor, zeros: tl.tensor, out: tl.tensor) -> None:
    """Move the counts to their bins, which leaves them zero for the next launch."""
    places = tl.arange(0, 4 * _ZERO_BIN)
    is_used = places < 2 * _ZERO_BIN + 3
    counted = tl.load(counts + places, mask=is_used, other=0, volatile=True)
    tl.store(out + places + (places >= _ZERO_BIN), counted.to(tl.float64), mask=is_used)
    tl.store(out + _ZERO_BIN, zeros)
    tl.debug_barrier()
    tl.store(counts + places, 0, mask=is_used)


@triton.jit(do_not_specialize=range(18))
def measure(
    address: tl.int64,
    count: tl.int64,
    slot: tl.int64,
    slot_bytes: tl.int64,
    scratch: tl.int64,
    switch: tl.int64,
    bins: tl.int64,
    divisor_bits: tl.int64,
    divisor_address: tl.int64,
    width: tl.int64,
    channel_stride: tl.int64,
    size_1: tl.int64,
    size_2: tl.int64,
    size_3: tl.int64,
    step_0: tl.int64,
    step_1: tl.int64,
    step_2: tl.int64,
    step_3: tl.int64,
    ENCODING: tl.constexpr,
    CHECKSUM: tl.constexpr,
    MOMENTS: tl.constexpr,
    HISTOGRAM: tl.constexpr,
) -> None:
    """Measure one tensor or a batch. All arguments are integers, so that nothing recompiles.

    With an ``address`` of 0, it measures the ``count`` tensors of the plan in the scratch memory.
    A ``switch`` other than 0 is the address of a word that has to be non-zero. The arguments
    after ``width`` are the tensor's ``MemoryOrder``.
    """
    if tl.load(_pointer(switch, TO_INT64), mask=switch != 0, other=1) == 0:
        return
    integers = _pointer(scratch, TO_INT64)
    address, count, width = address.to(tl.int64), count.to(tl.int64), width.to(tl.int64)
    tensor = tl.zeros((), tl.int32)
    first_program = tl.zeros((), tl.int32)
    programs = tl.zeros((), tl.int32) + tl.num_programs(0)
    tl.debug_barrier()  # Triton 3.2 for ROCm would move the branch above the values that it uses.
    if address == 0:
        entries = tl.arange(0, MAX_TENSORS)
        firsts = tl.load(integers + PLAN + entries, mask=entries < count, other=1 << 30)
        tensor = tl.sum((firsts <= tl.program_id(0)).to(tl.int32)) - 1
        entry = integers + PLAN + tensor
        first_program = tl.load(entry).to(tl.int32)
        programs = tl.load(entry + MAX_TENSORS).to(tl.int32)
        address = tl.load(entry + 2 * MAX_TENSORS)
        count = tl.load(entry + 3 * MAX_TENSORS)
        width = tl.load(entry + 4 * MAX_TENSORS)

    # Offsets count from the 16-byte boundary before the tensor, which fills head to stop.
    BYTES: tl.constexpr = 4 if ENCODING == FLOAT32 else 2 if ENCODING <= FLOAT16 else 1
    TO_WORD: tl.constexpr = TO_UINT32 if BYTES == 4 else TO_UINT16 if BYTES == 2 else TO_UINT8
    BLOCK: tl.constexpr = BLOCK_BYTES // BYTES
    words = tl.multiple_of(_pointer(address & -16, TO_WORD), 16)
    head = (address & 15) // BYTES
    stop = head + count
    start = (tl.program_id(0) - first_program).to(tl.int64) * BLOCK
    step = programs.to(tl.int64) * BLOCK

    partials = _pointer(scratch, TO_FLOAT64) + PARTIALS
    partial = partials + tl.program_id(0) * PARTIAL_WIDTH
    pivot = tl.zeros((), tl.float64)
    if MOMENTS:
        pivot = _pivot(words, head, stop, ENCODING)
    divisor = divisor_bits.to(tl.int64).to(tl.float64, bitcast=True)
    if HISTOGRAM:
        on_device = _pointer(divisor_address, TO_FLOAT64)
        divisor = tl.load(on_device, mask=divisor_address != 0, other=divisor)

    only_edges = tl.zeros((), tl.int1)
    quick_size = tl.full((), -1.0, tl.float32)
    index = tl.full((), _NO_INDEX, tl.int64)
    has_ties = tl.zeros((), tl.int1)
    if not (MOMENTS or HISTOGRAM):
        only_edges, quick_size, offsets, is_repeated = _quick_pass(
            words, head, start, step, stop, partial, 16 // BYTES, ENCODING, CHECKSUM
        )
        indices = _index_at(offsets, size_1, size_2, size_3, step_0, step_1, step_2, step_3)
        index = tl.min(tl.where(offsets < _NO_INDEX, indices, _NO_INDEX))
        # Of a permuted tensor's equal values, a later one in memory may have the lower index.
        has_ties = is_repeated & (size_1 != 0) & (quick_size > 0)
        tl.debug_barrier()
    # Where it is only a stand-by, it reads short rows, so as not to cost the quick pass registers.
    # Rows of 16 elements would take minutes to compile for ROCm, on Triton before 3.5.
    LONG_ROW: tl.constexpr = 4 if BYTES == 4 else 8
    ROW: tl.constexpr = LONG_ROW if MOMENTS or HISTOGRAM else 2
    _careful_pass(
        words, head, start, step, stop, partial, only_edges, pivot, divisor, integers + _COUNTS,
        BLOCK, ROW, ENCODING, CHECKSUM, MOMENTS, HISTOGRAM,
    )  # fmt: skip

    tl.debug_barrier()
    size = _size_of(partial, start < stop)
    index = tl.where(only_edges & (size == quick_size), index, _NO_INDEX)
    found = _search(
        words, head, start, step, stop, only_edges & ~has_ties, size,
        size_1, size_2, size_3, step_0, step_1, step_2, step_3, BLOCK, ENCODING,
    )  # fmt: skip
    tl.store(partial + _INDEX, tl.minimum(index, found).to(tl.float64))

    tl.debug_barrier()  # The stores are done before the ticket announces them.
    if tl.atomic_add(integers + tensor, 1, sem="acq_rel") == programs - 1:
        partials += first_program * PARTIAL_WIDTH
        out = _pointer(slot + tensor * slot_bytes, TO_FLOAT64)
        tl.store(out + _COUNT, count.to(tl.float64))
        _finish_slot(partials, programs, out)
        _finish_index(
            words + head, count, partials, programs, out, width, channel_stride,
            size_1, size_2, size_3, step_0, step_1, step_2, step_3, ENCODING,
        )  # fmt: skip
        if MOMENTS:
            moments = out + slot_bytes // 8 + _PIVOT
            tl.store(moments, pivot)
            for power in tl.static_range(4):
                total = tl.sum(_column(partials, programs, _POWERS + power, 0.0))
                tl.store(moments + 1 + power, total)
        if HISTOGRAM:
            zeros = tl.sum(_column(partials, programs, _ZEROS, 0.0))
            _finish_histogram(integers + _COUNTS, zeros, _pointer(bins, TO_FLOAT64))
        tl.store(integers + tensor, 0)
