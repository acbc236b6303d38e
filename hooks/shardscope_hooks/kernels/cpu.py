"""The fused CPU kernel, and the loops that numba compiles for it. Importing this needs numba.

The loops take raw addresses and drop the GIL. numba widens integer arithmetic to 64 bits, which
halves the lanes of a vector; the ``np.int32`` and ``np.uint32`` casts narrow it again.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar, cast

import numba
import numpy as np
import numpy.typing as npt
import torch
from numba.extending import intrinsic

from shardscope_hooks import columns as c
from shardscope_hooks import pieces
from shardscope_hooks.devices import Device
from shardscope_hooks.kernels.base import SAFE_MAGNITUDES, Features, Histogram, Launch, Workspace
from shardscope_hooks.kernels.portable import TorchKernel

FLOAT32, BFLOAT16, FLOAT16, LOOKUP8 = range(4)

# A block is summed in float32, spread over vector lanes, and blocks are added up in float64.
# Twice this size is a little quicker, but a constant tensor's sum is then off by about 1e-6.
_BLOCK = 1024
_ORDER_LENGTH = len(pieces.MemoryOrder._fields)
_NO_INDEX = 1 << 62
_LARGEST_VALUES = tuple(largest for _, largest in c.FORMATS.values())

_ELEMENTS_PER_THREAD = 1 << 20  # Below this, handing work to a thread costs more than it saves.
_FLOAT8_VALUES = {
    dtype: torch.arange(1 << 8, dtype=torch.uint8, device="cpu").view(dtype).float()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
}
_DECODINGS = {
    torch.float32: (FLOAT32, 0),
    torch.bfloat16: (BFLOAT16, 0),
    torch.float16: (FLOAT16, 0),
    **{dtype: (LOOKUP8, values.data_ptr()) for dtype, values in _FLOAT8_VALUES.items()},
}
"""How the loops get float32 from a dtype: an encoding, and for float8 the address of its values."""


class NumbaKernel(TorchKernel):
    """One vectorised pass over a tensor of up to 32 bits, on as many threads as torch uses."""

    name = "numba"
    fused_dtypes = frozenset(_DECODINGS)

    def __init__(self, device: Device, features: Features) -> None:
        super().__init__(device, features)
        self._pool: ThreadPoolExecutor | None = None
        self._measure = _compiled_measure_loop()

    def measure(
        self,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool = False,
        histogram: Histogram | None = None,
    ) -> None:
        decoding = _DECODINGS.get(tensor.dtype)
        if decoding is None:
            super().measure(tensor, out, slot, checksum, histogram)
            return
        encoding, lookup = decoding
        address, count, width = tensor.data_ptr(), tensor.numel(), pieces.width_of(tensor)
        slot_address = out.table_address + slot * out.slot_bytes
        order_address = 0
        if not tensor.is_contiguous():
            order = _as_array(pieces.memory_order(tensor))
            order_address = order.ctypes.data
        if count < 2 * _ELEMENTS_PER_THREAD or torch.get_num_threads() < 2:
            self._measure(
                address, encoding, lookup, order_address, 0, count, width, checksum, slot_address
            )
        else:
            source = (address, encoding, lookup, order_address)
            merged = self._measure_on_threads(source, count, checksum)
            out.table.numpy()[slot, : c.INDEX + 1] = merged
            _write_token_and_channel(*source, width, slot_address)
        if self.features.moments:
            _moments_loop(address, encoding, lookup, count, out.table.numpy()[slot])
        if histogram is not None:
            bins = out.bins.numpy()[histogram.number]
            _histogram_loop(address, encoding, lookup, count, float(histogram.divisor), bins)

    def prepared(self, like: torch.Tensor) -> Launch | None:
        dtype, count, width = like.dtype, like.numel(), pieces.width_of(like)
        if dtype not in _DECODINGS or count >= 2 * _ELEMENTS_PER_THREAD or self.features.moments:
            return None
        measure, (encoding, lookup) = self._measure, _DECODINGS[dtype]

        def launch(address: int, out: Workspace, slot: int) -> None:
            slot_address = out.table_address + slot * out.slot_bytes
            measure(address, encoding, lookup, 0, 0, count, width, False, slot_address)

        return launch

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def _measure_on_threads(
        self, source: tuple[int, int, int, int], count: int, checksum: bool
    ) -> list[float]:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(torch.get_num_threads(), "shardscope-kernel")
        threads = min(count // _ELEMENTS_PER_THREAD, torch.get_num_threads())
        parts = np.empty((threads, c.SLOT_WIDTH))
        edges = [count * index // threads for index in range(threads + 1)]
        calls = [
            (*source, edges[index], edges[index + 1], 0, checksum, parts[index].ctypes.data)
            for index in range(threads)
        ]
        others = [self._pool.submit(_measure_loop, *call) for call in calls[1:]]
        try:
            _measure_loop(*calls[0])
        finally:  # They hold raw addresses, so even an interrupt has to wait for them.
            for other in others:
                other.result()
        merged = [*parts[:, c.SUMS].sum(0), *parts[:, c.EXTREMES].max(0)]
        merged[c.CHECKSUM] %= c.CHECKSUM_MODULUS
        sizes = c.sizes_at_index(parts)
        return [*merged, parts[sizes == sizes.max(), c.INDEX].min()]


@functools.lru_cache(maxsize=256)
def _as_array(order: pieces.MemoryOrder) -> npt.NDArray[np.int64]:
    return np.array(order, np.int64)


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _compiled(function: _Function) -> _Function:
    # Only reassociation: the other fast-math flags would assume that NaN does not exist.
    options = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
    try:
        return cast(_Function, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # There is no writable folder for the cache.
        return cast(_Function, numba.njit(**options)(function))


def _inlined(function: _Function) -> _Function:
    return cast(_Function, numba.njit(inline="always")(function))


def _reinterpreting(emit: Callable[..., Any], result: Callable[[Any], Any]) -> Any:
    """A compiled ``f(value, dtype)`` that emits one instruction to change the value's type."""

    def typed(typing_context: Any, value: Any, like: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder)(args[0], context.get_value_type(signature.return_type))

        return result(like.dtype)(value, like), generate

    return intrinsic(typed)


_pointer = _reinterpreting(lambda builder: builder.inttoptr, numba.types.CPointer)
_bitcast = _reinterpreting(lambda builder: builder.bitcast, lambda dtype: dtype)


@_inlined
def _array(address: int, count: int, dtype: Any) -> Any:
    return numba.carray(_pointer(address, dtype), count)


@_inlined
def _ordered(bits: Any) -> Any:
    """Map a float's bits to an integer that sorts like the float, or back again."""
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@_inlined
def _quick_block(words: Any, shift: int, out: Any) -> Any:
    """Add a block of ordinary values to ``out``, and return its largest magnitude. For any other
    block, return -1 and leave ``out`` as it was.
    """
    total = squares = np.float32(0)
    zeros, signed_high = np.int32(0), np.int32(-(2**31))
    high, low = np.uint32(0), np.uint32(2**32 - 1)
    for index in range(words.size):
        bits = np.int32(words[index] << shift)
        value = _bitcast(bits, np.float32)
        total += value
        squares += value * value
        # Float max does not vectorise. These three integer ones do, and between them hold both
        # extremes: as unsigned integers, negative floats come last and grow with their size.
        signed_high = max(signed_high, bits)
        high, low = max(high, np.uint32(bits)), min(low, np.uint32(bits))
        zeros = np.int32(zeros + (value == 0))
    largest = _bitcast(np.uint32(signed_high if signed_high >= 0 else low), np.float32)
    smallest = _bitcast(np.uint32(high if high >= 2**31 else low), np.float32)
    size = max(abs(largest), abs(smallest))
    if math.isnan(total) or not (SAFE_MAGNITUDES[0] < size < SAFE_MAGNITUDES[1] or size == 0):
        return np.float32(-1)
    out[c.SUM] += total
    out[c.SQUARES] += squares
    out[c.ZEROS] += zeros
    out[c.MAX] = max(out[c.MAX], largest)
    out[c.NEGMIN] = max(out[c.NEGMIN], -smallest)
    return size


@_compiled
def _careful_block(values: Any, out: Any) -> Any:
    """Add a block with non-finite, huge or tiny values to ``out``, in float64. Return its largest
    magnitude, which is infinite if any value is not finite.
    """
    total = squares = 0.0
    high, low = np.int32(-(2**31)), np.int32(2**31 - 1)
    nans = posinfs = neginfs = zeros = 0
    for index in range(values.size):
        value = values[index]
        finite = abs(value) < np.inf
        wide = np.float64(value) if finite else 0.0
        total += wide
        squares += wide * wide
        key = _ordered(_bitcast(value, np.int32))
        high, low = max(high, key if finite else high), min(low, key if finite else low)
        nans += value != value
        posinfs += value == np.inf
        neginfs += value == -np.inf
        zeros += value == 0
    out[c.SUM] += total
    out[c.SQUARES] += squares
    out[c.NANS] += nans
    out[c.POSINFS] += posinfs
    out[c.NEGINFS] += neginfs
    out[c.ZEROS] += zeros
    largest, smallest = _bitcast(_ordered(high), np.float32), _bitcast(_ordered(low), np.float32)
    if nans + posinfs + neginfs < values.size:
        out[c.MAX] = max(out[c.MAX], largest)
        out[c.NEGMIN] = max(out[c.NEGMIN], -smallest)
    return np.float32(np.inf) if nans + posinfs + neginfs else max(largest, -smallest)


@_inlined
def _from_half(bits: Any) -> Any:
    """numba has no float16, and not every processor can convert it."""
    size = np.int32(bits & 0x7FFF)
    normal = np.int32((size << 13) + ((112 if size < 0x7C00 else 224) << 23))
    subnormal = _bitcast(np.float32(size) * np.float32(2.0**-24), np.int32)
    wide = np.int32((subnormal if size < 0x400 else normal) | ((bits & 0x8000) << 16))
    return _bitcast(wide, np.float32)


@_compiled
def _decoded(address: int, encoding: int, lookup: int, start: int, size: int, buffer: Any) -> Any:
    """A block as float32: in place if it already is, else in ``buffer``."""
    if encoding == FLOAT32:
        return _array(address + 4 * start, size, np.float32)
    if encoding == LOOKUP8:
        octets = _array(address + start, size, np.uint8)
        values = _array(lookup, 1 << 8, np.float32)
        for index in range(size):
            buffer[index] = values[octets[index]]
        return buffer[:size]
    halves = _array(address + 2 * start, size, np.uint16)
    if encoding == BFLOAT16:
        for index in range(size):
            buffer[index] = _bitcast(np.uint32(halves[index] << 16), np.float32)
    else:
        for index in range(size):
            buffer[index] = _from_half(halves[index])
    return buffer[:size]


@_inlined
def _mixed_sum(words: Any, start: int) -> Any:
    total = np.uint32(0)
    factor, shift = np.uint32(c.FIRST_FACTOR + start * c.FACTOR_STEP), np.uint32(c.MIX_SHIFT)
    for index in range(words.size):
        word = np.uint32(words[index])
        mixed = np.uint32(np.uint32(word ^ (word >> shift)) * factor)
        total = np.uint32(total + np.uint32(mixed ^ (mixed >> shift)))
        factor = np.uint32(factor + np.uint32(c.FACTOR_STEP))
    return total


@_compiled
def _block_checksum(address: int, encoding: int, start: int, size: int) -> Any:
    if encoding == FLOAT32:
        return _mixed_sum(_array(address + 4 * start, size, np.uint32), start)
    if encoding == LOOKUP8:
        return _mixed_sum(_array(address + start, size, np.uint8), start)
    return _mixed_sum(_array(address + 2 * start, size, np.uint16), start)


@_inlined
def _index_at(offset: int, order: Any) -> Any:
    rest, digit_3 = divmod(offset, order[3])
    rest, digit_2 = divmod(rest, order[2])
    digit_0, digit_1 = divmod(rest, order[1])
    return digit_0 * order[4] + digit_1 * order[5] + digit_2 * order[6] + digit_3 * order[7]


@_inlined
def _offset_of(index: int, count: int, order: Any) -> Any:
    offset = index // order[4] % (count // (order[1] * order[2] * order[3]))
    for dim in range(1, 4):
        offset = offset * order[dim] + index // order[4 + dim] % order[dim]
    return offset


@_inlined
def _first_at_least(values: Any, size: Any) -> Any:
    """The place of the first value of this magnitude, or NaN. Without one, it is ``_BLOCK``."""
    first = np.int32(_BLOCK)
    for place in range(values.size):  # With no early exit, this vectorises.
        first = min(first, np.int32(_BLOCK if abs(values[place]) < size else place))
    return first


@_compiled
def _first_offset(values: Any, start: int, size: Any, order_address: int, best: int) -> int:
    """Find the block's value of this magnitude that has the lowest index, and return its offset.
    Return ``best`` if the value at that offset comes earlier still.
    """
    if not order_address:
        return int(start + _first_at_least(values, size))
    order = _array(order_address, _ORDER_LENGTH, np.int64)
    lowest = _NO_INDEX if best < 0 else _index_at(best, order)
    place = 0
    while place < values.size:
        if abs(values[place]) < size:
            place += 1
            continue
        index = _index_at(start + place, order)
        if index < lowest:
            best, lowest = start + place, index
        place += order[3] - (start + place) % order[3]  # Along the innermost dim, indices rise.
    return best


@_compiled
def _measure_loop(
    address: int,
    encoding: int,
    lookup: int,
    order: int,
    first: int,
    stop: int,
    width: int,
    checksum: bool,
    slot: int,
) -> None:
    """Write the slot at address ``slot`` for the elements at the offsets ``first`` to ``stop``.

    ``order`` is the address of a ``MemoryOrder``, or 0. A ``width`` of 0 stands for a part of a
    tensor, which does not have a token and a channel.
    """
    out = _array(slot, c.SLOT_WIDTH, np.float64)
    out[: c.MAX] = 0.0
    out[c.MAX : c.INDEX] = -np.inf
    out[c.COUNT] = stop - first
    buffer = _array(0, 0, np.float32)  # Ordinary float32 needs none.
    if encoding != FLOAT32:
        buffer = np.empty(_BLOCK, np.float32)
    words = np.uint32(0)
    largest, block_of_largest, found = np.float32(-1), first, -1
    for start in range(first, stop, _BLOCK):
        size = min(_BLOCK, stop - start)
        if encoding == FLOAT32:
            magnitude = _quick_block(_array(address + 4 * start, size, np.int32), 0, out)
        elif encoding == BFLOAT16:
            magnitude = _quick_block(_array(address + 2 * start, size, np.int16), 16, out)
        else:
            values = _decoded(address, encoding, lookup, start, size, buffer)
            magnitude = _quick_block(values.view(np.int32), 0, out)
        if magnitude < 0:
            values = _decoded(address, encoding, lookup, start, size, buffer)
            magnitude = _careful_block(values, out)
        if checksum:  # The block is in the first-level cache by now.
            words = np.uint32(words + _block_checksum(address, encoding, start, size))
        if magnitude > largest:
            largest, block_of_largest, found = magnitude, start, -1
        elif order and magnitude == largest and largest:  # A later block may have a lower index.
            values = _decoded(address, encoding, lookup, start, size, buffer)
            found = _first_offset(values, start, largest, order, found)
    out[c.CHECKSUM] = words

    size = min(_BLOCK, stop - block_of_largest)
    values = _decoded(address, encoding, lookup, block_of_largest, size, buffer)
    found = _first_offset(values, block_of_largest, largest, order, found)
    out[c.INDEX] = _index_at(found, _array(order, _ORDER_LENGTH, np.int64)) if order else found
    if width:
        _write_token_and_channel(address, encoding, lookup, order, width, slot)


@_inlined
def _value_at(address: int, encoding: int, lookup: int, offset: int) -> Any:
    if encoding == FLOAT32:
        return _array(address + 4 * offset, 1, np.float32)[0]
    if encoding == LOOKUP8:
        return _array(lookup, 1 << 8, np.float32)[_array(address + offset, 1, np.uint8)[0]]
    half = _array(address + 2 * offset, 1, np.uint16)[0]
    return _bitcast(np.uint32(half << 16), np.float32) if encoding == BFLOAT16 else _from_half(half)


@_compiled
def _write_token_and_channel(
    address: int, encoding: int, lookup: int, order_address: int, width: int, slot: int
) -> None:
    """Complete a slot that has its index."""
    out = _array(slot, c.SLOT_WIDTH, np.float64)
    count, offset, stride = int(out[c.COUNT]), int(out[c.INDEX]), 1
    channel = offset % width
    if order_address:
        order = _array(order_address, _ORDER_LENGTH, np.int64)
        offset, stride = _offset_of(offset, count, order), order[0]
    nonfinite = out[c.NANS] + out[c.POSINFS] + out[c.NEGINFS]
    largest = max(out[c.MAX], out[c.NEGMIN])
    for column, length in ((c.IN_TOKEN, width), (c.IN_CHANNEL, count // width)):
        out[column] = 0.0
        if length == count:
            out[column] = nonfinite if nonfinite else out[c.SQUARES]
        elif nonfinite or (largest and largest * largest * length >= c.MOST * out[c.SQUARES]):
            total = 0.0
            for place in range(length):
                if column == c.IN_TOKEN:
                    at = offset + (place - channel) * stride
                elif stride == 1:
                    at = place * width + channel
                else:
                    at = (place // stride * width + channel) * stride + place % stride
                value = np.float64(_value_at(address, encoding, lookup, at))
                total += (not abs(value) < np.inf) if nonfinite else value * value
            out[column] = total


def _compiled_measure_loop() -> Callable[..., None]:
    """Compile the loop for fixed types, so that numba does not check them at each call."""
    integer, dispatcher = numba.int64, cast(Any, _measure_loop)
    return cast(Callable[..., None], dispatcher.compile((*[integer] * 7, numba.boolean, integer)))


@_compiled
def _moments_loop(address: int, encoding: int, lookup: int, count: int, out: Any) -> None:
    pivot = out[c.SUM] / out[c.COUNT]
    first = second = third = fourth = 0.0
    buffer = np.empty(_BLOCK, np.float32)
    for start in range(0, count, _BLOCK):
        values = _decoded(address, encoding, lookup, start, min(_BLOCK, count - start), buffer)
        for index in range(values.size):
            value = values[index]
            offset = np.float64(value) - pivot if abs(value) < np.inf else 0.0
            square = offset * offset
            first += offset
            second += square
            third += square * offset
            fourth += square * square
    out[c.PIVOT] = pivot
    out[-4], out[-3], out[-2], out[-1] = first, second, third, fourth


@_compiled
def _histogram_loop(
    address: int, encoding: int, lookup: int, count: int, divisor: float, bins: Any
) -> None:
    buffer = np.empty(_BLOCK, np.float32)
    places = np.empty(_BLOCK, np.uint16)
    bins[:] = 0.0
    # Neighbours often share a bin; with four copies, their increments do not wait on each other.
    counts = np.zeros((4, c.BIN_COUNT + 1), np.int64)
    for start in range(0, count, _BLOCK):
        values = _decoded(address, encoding, lookup, start, min(_BLOCK, count - start), buffer)
        first = second = third = 0
        for index in range(values.size):
            value = np.float64(values[index]) / divisor
            size = abs(value) if abs(value) < np.inf else 0.0
            exponent = (_bitcast(size, np.int64) >> 52) - 1022
            step = min(max(exponent, c.LOWEST_EXPONENT), c.HIGHEST_EXPONENT) - c.LOWEST_EXPONENT + 1
            place = c.ZERO_BIN + (step if value > 0 else -step if value < 0 else 0)
            places[index] = place if abs(value) < np.inf else c.BIN_COUNT
            first += size > _LARGEST_VALUES[0]
            second += size > _LARGEST_VALUES[1]
            third += size > _LARGEST_VALUES[2]
        for index in range(values.size):
            counts[index & 3, places[index]] += 1
        bins[c.BIN_COUNT] += first
        bins[c.BIN_COUNT + 1] += second
        bins[c.BIN_COUNT + 2] += third
    for place in range(c.BIN_COUNT):
        bins[place] += counts[0, place] + counts[1, place] + counts[2, place] + counts[3, place]
