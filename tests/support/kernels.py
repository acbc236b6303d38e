"""What every kernel is held to: float64 numpy."""

import math

import numpy as np
import pytest
import torch

from shardscope_hooks import columns as c
from shardscope_hooks import devices
from shardscope_hooks.kernels.base import Features, Histogram, Workspace

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float64,
]
CPU = devices.Device(torch.device("cpu"))
PLAIN = Features(checksums=True)
EVERYTHING = Features(moments=True, histograms=True, checksums=True)


def workspace(kernel, slots=1, width=c.SLOT_WIDTH + c.MOMENT_WIDTH):
    """Its slots and bins hold NaN, since a kernel has to overwrite them."""
    device = kernel.device
    return Workspace(
        device.zeros(slots, width).fill_(math.nan),
        device.zeros(1, c.HISTOGRAM_WIDTH).fill_(math.nan),
        device.zeros(kernel.scratch_size(for_batches=True)),
        device.stream_id(),
    )


def slot_of(kernel, tensor, checksum=False):
    out = workspace(kernel)
    kernel.measure(tensor, out, 0, checksum)
    return out.table[0]


def samples(dtype, size=40_001):
    """Ordinary, unaligned, tiny, extreme and non-finite values, and every bit pattern if it can."""
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    holes = noise.clone()
    holes[::3], holes[7], holes[size // 2], holes[-1] = 0, math.nan, math.inf, -math.inf
    growing = noise * torch.logspace(-30, 10, size)
    values = [noise, -noise.abs() - 1, noise[:1], noise * 1e25, noise * 1e-30, holes, noise * 0]
    tensors = [value.to(dtype) for value in [*values, noise * math.nan, growing, noise[:16384]]]
    tensors += [tensors[0][1:], tensors[0][3:5]]
    if dtype.itemsize <= 2:
        patterns = torch.arange(256**dtype.itemsize)
        tensors.append(patterns.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype))
    return tensors


def moved(tensor, where):
    """A copy that is as far from a 16-byte boundary."""
    offset = tensor.storage_offset()
    return tensor.new_empty(offset + len(tensor), device=where)[offset:].copy_(tensor)


def checksum_of(tensor):
    words = (
        tensor.cpu().view(torch.uint8).numpy().view(f"u{min(tensor.itemsize, 4)}").astype(np.uint32)
    )
    factors = c.FIRST_FACTOR + np.arange(len(words), dtype=np.uint32) * c.FACTOR_STEP
    mixed = (words ^ words >> c.MIX_SHIFT) * factors
    return (mixed ^ mixed >> c.MIX_SHIFT).sum(dtype=np.uint32)


def assert_position(slot, tensor):
    x, slot = np.atleast_1d(tensor.cpu().double().numpy()), slot.cpu().numpy()
    is_bad = ~np.isfinite(x)
    index = is_bad.argmax() if is_bad.any() else np.abs(x).argmax()
    assert slot[c.INDEX] == index
    with np.errstate(over="ignore"):
        weights = is_bad * 1.0 if is_bad.any() else np.square(x)
    *token, channel = np.unravel_index(index, x.shape)
    for column, line in (
        (c.IN_TOKEN, weights[tuple(token)]),
        (c.IN_CHANNEL, weights[..., channel]),
    ):
        is_skipped = slot[column] == 0 and line.sum() < c.MOST * weights.sum() and not is_bad.any()
        if not (is_skipped or slot[column] == c.NOT_READ):
            assert slot[column] == pytest.approx(line.sum(), rel=1e-6, abs=0)


def permuted_samples(dtype, shape=(6, 5, 7, 96)):
    """Tensors in several memory orders, with ties, or with a token or a channel that is odd."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(shape, generator=generator)
    values = [noise, noise.clamp(-2, 2), noise.clamp(-3.5, 3.5), noise * 0, noise * 0 - 1]
    for where in ((4, 2, 3), (..., 50), (3, 1, 6, 95), (slice(2, None),)):
        values += [noise.clone(), noise.clone()]
        values[-2][where] *= 100
        values[-1][where] = math.nan
    values.append(torch.where(torch.rand(shape, generator=generator) < 1e-3, -math.inf, noise))
    orders = [(0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 1, 3), (0, 3, 1, 2), (2, 3, 0, 1)]
    for number, value in enumerate(values):
        for order in (orders[0], orders[1 + number % 4], orders[1 + (number + 1) % 4]):
            back = [order.index(dim) for dim in range(4)]
            yield value.to(dtype).permute(order).contiguous().permute(back)


def assert_finds_positions(kernel, dtype, shape=(6, 5, 7, 96)):
    for tensor in permuted_samples(dtype, shape):
        assert_slot(slot_of(kernel, tensor.to(kernel.device.where)), tensor, checksum=False)


def assert_slot(slot, tensor, checksum=True):
    assert_position(slot, tensor)
    x, slot = tensor.cpu().double().numpy().ravel(), slot.cpu().numpy()
    finite = x[np.isfinite(x)]
    exact = {
        c.COUNT: len(x),
        c.NANS: np.isnan(x).sum(),
        c.POSINFS: np.isposinf(x).sum(),
        c.NEGINFS: np.isneginf(x).sum(),
        c.ZEROS: (x == 0).sum(),
        c.CHECKSUM: checksum_of(tensor) if checksum else 0,
        c.MAX: finite.max(initial=-np.inf),
        c.NEGMIN: -finite.min(initial=np.inf),
    }
    assert {column: slot[column] for column in exact} == exact
    squares = np.square(finite).sum()
    assert slot[c.SQUARES] == pytest.approx(squares, rel=1e-6, abs=0)
    assert abs(slot[c.SUM] - finite.sum()) <= 1e-6 * math.sqrt(squares * len(x))


def assert_moments(slot, tensor):
    x, slot = tensor.cpu().double().numpy(), slot.cpu().numpy()
    distances = x[np.isfinite(x)] - slot[c.PIVOT]
    for power, got in enumerate(slot[c.POWERS], 1):
        terms = distances**power
        assert abs(got - terms.sum()) <= 1e-9 * np.abs(terms).sum()


def assert_histogram(bins, tensor, divisor):
    x = tensor.cpu().double().numpy()
    x = x[np.isfinite(x)] / divisor
    levels = np.clip(np.frexp(x)[1], c.LOWEST_EXPONENT, c.HIGHEST_EXPONENT) - c.LOWEST_EXPONENT + 1
    counts = np.bincount(c.ZERO_BIN + np.sign(x).astype(int) * levels, minlength=c.BIN_COUNT)
    beyond = [(np.abs(x) > largest).sum() for _, largest in c.FORMATS.values()]
    assert bins.tolist() == [*counts, *beyond]


def assert_measures(kernel, dtype, size=40_001):
    tensors = [moved(tensor, kernel.device.where) for tensor in samples(dtype, size)]
    out = workspace(kernel, len(tensors) + 1)
    kernel.measure_many(tensors, out, 1, True)
    for index, tensor in enumerate(tensors):
        assert_slot(out.table[1 + index], tensor)
        divisor = 3.0 if index % 2 else kernel.device.zeros().add_(0.25)
        histogram = Histogram(0, divisor) if kernel.features.histograms else None
        kernel.measure(tensor, out, 0, False, histogram)
        assert_slot(out.table[0], tensor, checksum=False)
        if kernel.features.moments:
            assert_moments(out.table[0], tensor)
            assert_moments(out.table[1 + index], tensor)
        if histogram is not None:
            assert_histogram(out.bins[0], tensor, float(divisor))
