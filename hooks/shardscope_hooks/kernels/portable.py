"""The kernel for any device, made of torch operations. The fused ones are checked against it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from shardscope_hooks import columns as c
from shardscope_hooks.kernels.base import SAFE_MAGNITUDES, Histogram, Kernel, Workspace

# Work is done in chunks, which bounds temporaries, and on a CPU keeps a chunk in the cache.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22

_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


class TorchKernel(Kernel):
    """It is right for any values. On an accelerator that takes float64, and many passes."""

    name = "torch"

    def measure(
        self,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool = False,
        histogram: Histogram | None = None,
    ) -> None:
        flat, own = tensor.detach().reshape(-1), out.table[slot]
        if flat.is_cpu:
            parts = np.array([_on_host(chunk) for chunk in _chunks(flat)])
            with np.errstate(over="ignore", invalid="ignore"):
                own.numpy()[: c.MAX] = parts[:, : c.MAX].sum(0)
                own.numpy()[c.MAX : c.SLOT_WIDTH] = parts[:, c.MAX :].max(0)
        else:
            own[: c.SLOT_WIDTH].copy_(self._slot_on_device(flat))
        if checksum:
            own[c.CHECKSUM].copy_(_checksum(flat))
        if self.features.moments:
            _write_moments(flat, own)
        if histogram is not None:
            _write_histogram(flat, out.bins[histogram.number], histogram.divisor)

    def _slot_on_device(self, flat: torch.Tensor) -> torch.Tensor:
        return merged([branchless(chunk) for chunk in _chunks(flat)])


def merged(slots: Sequence[torch.Tensor]) -> torch.Tensor:
    """The slot of a tensor, from those of its parts."""
    stacked = torch.stack(list(slots))
    return torch.cat([stacked[:, : c.MAX].sum(0), stacked[:, c.MAX :].amax(0)])


def _write_moments(flat: torch.Tensor, slot: torch.Tensor) -> None:
    """Into a slot that has its sums."""
    slot[c.PIVOT].copy_(slot[c.SUM] / slot[c.COUNT])
    slot[c.POWERS].zero_()
    for chunk in _chunks(flat):
        first = (chunk.double() - slot[c.PIVOT]).nan_to_num_(0.0, 0.0, 0.0)
        second = first * first
        powers = (first.sum(), second.sum(), second.dot(first), second.dot(second))
        slot[c.POWERS].add_(torch.stack(powers))


def _write_histogram(flat: torch.Tensor, bins: torch.Tensor, divisor: float | torch.Tensor) -> None:
    bins.zero_()
    for chunk in _chunks(flat):
        values = chunk.double() / divisor
        finite = values.isfinite()
        values.nan_to_num_(0.0, 0.0, 0.0)
        exponents = torch.frexp(values).exponent.clamp_(c.LOWEST_EXPONENT, c.HIGHEST_EXPONENT)
        index = c.ZERO_BIN + values.sign().long() * (exponents - (c.LOWEST_EXPONENT - 1))
        bins.index_add_(0, index, finite.double())
        values.abs_()
        beyond = [(values > largest).sum() for _, largest in c.FORMATS.values()]
        bins[c.BIN_COUNT :].add_(torch.stack(beyond))


def branchless(chunk: torch.Tensor) -> torch.Tensor:
    """A chunk's slot, computed in float64 without looking at any value from the host."""
    values = chunk.double()
    finite = values.nan_to_num(0.0, 0.0, 0.0)
    slot = [
        values.new_full((), len(values)),
        finite.sum(),
        finite.dot(finite),
        values.isnan().sum(),
        values.isposinf().sum(),
        values.isneginf().sum(),
        (values == 0).sum(),
        values.new_zeros(()),
        values.nan_to_num(-math.inf, -math.inf, -math.inf).max(),
        -values.nan_to_num(math.inf, math.inf, math.inf).min(),
    ]
    return torch.stack([value.double() for value in slot])


def _on_host(chunk: torch.Tensor) -> list[float]:
    """A CPU chunk's slot. Ordinary values take a short cut in float32, at a tenth of the cost."""
    if chunk.dtype is not torch.float64:
        chunk = chunk.float()
    array = chunk.numpy()
    high, low = float(array.max()), float(array.min())
    size = max(high, -low)
    if not (SAFE_MAGNITUDES[0] < size < SAFE_MAGNITUDES[1] or size == 0):
        return branchless(chunk).tolist()
    zeros = np.count_nonzero(array == 0) if low <= 0 <= high else 0
    # torch sums pairwise, which keeps a chunk within 1e-7; its dot and norm do not.
    total, squares = chunk.sum().item(), chunk.square().sum().item()
    return [len(array), total, squares, 0, 0, 0, float(zeros), 0, high, -low]


def _checksum(tensor: torch.Tensor) -> torch.Tensor:
    words = tensor.view(_WORD_TYPES[tensor.element_size()])
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    start = 0
    for chunk in _chunks(words):
        mixed = torch.arange(len(chunk), dtype=torch.int32, device=tensor.device)
        mixed.add_((start + 2**31) % 2**32 - 2**31).mul_(c.FACTOR_STEP).add_(c.FIRST_FACTOR)
        mixed.mul_(_folded(chunk) if chunk.dtype is torch.int32 else chunk.int() & 0xFFFF)
        total += _folded(mixed).sum(dtype=torch.int32)
        start += len(chunk)
    return total % c.CHECKSUM_MODULUS


def _folded(words: torch.Tensor) -> torch.Tensor:
    # int32 arithmetic wraps like uint32; only the shift has to be masked to match it.
    return (words >> c.MIX_SHIFT).bitwise_and_((1 << 32 - c.MIX_SHIFT) - 1).bitwise_xor_(words)


def _chunks(flat: torch.Tensor) -> Iterator[torch.Tensor]:
    size = _CPU_CHUNK if flat.is_cpu else _DEVICE_CHUNK
    for start in range(0, len(flat), size):
        yield flat[start : start + size]
