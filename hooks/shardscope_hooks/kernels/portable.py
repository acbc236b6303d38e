"""The kernels that are made of torch operations, and so work on any device."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import torch

from shardscope_hooks import columns as c
from shardscope_hooks import pieces
from shardscope_hooks.kernels.base import SAFE_MAGNITUDES, Histogram, Kernel, Workspace

# Work is done in chunks, which bounds temporaries, and on a CPU keeps a chunk in the cache.
_CPU_CHUNK = 1 << 17
_DEVICE_CHUNK = 1 << 22

_WORD_TYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}

# NativeKernel's rows, and how many of them it reads again in float64.
_ROW = 4096
_ROWS_FOR_EACH_REREAD = 64
_MOST_REREAD = 64
_NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class TorchKernel(Kernel):
    """The reference that fused kernels are checked against. It is right for any values, which on an
    accelerator takes float64 and many passes.
    """

    name = "torch"

    def measure(
        self,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool = False,
        histogram: Histogram | None = None,
    ) -> None:
        flat, columns = pieces.in_memory_order(tensor), out.table[slot]
        if flat.is_cpu:
            _write_slot_on_host(tensor.detach(), columns.numpy())
        else:
            columns[: c.INDEX + 1].copy_(self._slot_on_device(tensor.detach()))
            columns[c.IN_TOKEN : c.SLOT_WIDTH].fill_(c.NOT_READ)
        if checksum:
            columns[c.CHECKSUM].copy_(_checksum(flat))
        if self.features.moments:
            _write_moments(flat, columns)
        if histogram is not None:
            _write_histogram(flat, out.bins[histogram.number], histogram.divisor)

    def _slot_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        """The columns up to the index."""
        slot = _merged([branchless(chunk) for chunk in _chunks(pieces.in_memory_order(tensor))])
        return torch.cat([slot, _index_of(tensor)])


class NativeKernel(TorchKernel):
    """The kernel for an accelerator without Triton: four of torch's reductions, in the tensor's
    dtype, and so about four reads of it.

    They work on rows of the tensor, and add up in float32. That says nothing about a row with
    NaNs, infinities or huge values, so the worst rows are read again in float64. If there are too
    many such rows, the slot says what it does not know, since asking the device would stall:

    - a count of NaNs or infinities is infinite where there are some, but they were not counted;
    - the sum of squares is NaN where float32 could not form it.
    """

    def _slot_on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        flat = pieces.in_memory_order(tensor)
        row_count = len(flat) // _ROW
        reread_count = min(row_count // _ROWS_FOR_EACH_REREAD, _MOST_REREAD)
        if flat.dtype not in _NATIVE_DTYPES or not reread_count:
            return super()._slot_on_device(tensor)
        rows, tail = flat[: row_count * _ROW].view(row_count, _ROW), flat[row_count * _ROW :]
        low, high = torch.aminmax(rows, dim=1)
        sums = rows.sum(dim=1, dtype=torch.float32)
        norms = torch.linalg.vector_norm(rows, 2, dim=1, dtype=torch.float32)
        nonzeros = torch.linalg.vector_norm(rows, 0, dim=1, dtype=torch.float32)

        worst = norms.nan_to_num(math.inf, math.inf).topk(reread_count, sorted=False).indices
        reread = torch.cat([rows.index_select(0, worst).view(-1), tail])
        # What is read again adds nothing here.
        extremes = torch.stack([high, -low]).double().index_fill_(1, worst, -math.inf)
        totals = torch.stack([sums, norms, _ROW - nonzeros]).double().index_fill_(1, worst, 0.0)
        totals[1].square_()
        others = _slot_of_rows((row_count - reread_count) * _ROW, totals, extremes)
        slot = _merged([others, branchless(reread)])

        size = slot[c.EXTREMES].amax()
        has_underflowed = (size > 0) & (size < SAFE_MAGNITUDES[0])
        has_overflowed = ~totals.isfinite().all()
        is_finite = slot[c.NANS : c.NEGINFS + 1].sum() == 0
        slot[c.SQUARES].masked_fill_((has_underflowed | has_overflowed) & is_finite, math.nan)
        if not tensor.is_contiguous():
            return torch.cat([slot, _index_of(tensor)])
        row = _magnitudes(torch.maximum(high, -low)).argmax().view(1)
        place = _magnitudes(torch.cat([rows.index_select(0, row).view(-1), tail])).argmax()
        index = place + _ROW * torch.where(place < _ROW, row, row_count - 1)
        return torch.cat([slot, index.double()])


def _magnitudes(values: torch.Tensor) -> torch.Tensor:
    """The absolute values, with infinity for each that is not finite."""
    wide = values.float() if values.itemsize == 1 else values
    return wide.abs().nan_to_num_(math.inf, math.inf)


def _index_of(tensor: torch.Tensor) -> torch.Tensor:
    """The slot's index, as a float64 tensor of one element."""
    limit = _CPU_CHUNK if tensor.is_cpu else _DEVICE_CHUNK
    sizes, indices, start = [], [], 0
    for part in pieces.copies(tensor.view(-1) if tensor.is_contiguous() else tensor, limit):
        size, place = _magnitudes(part).view(-1).max(dim=0)
        sizes.append(size)
        indices.append(place + start)
        start += part.numel()
    return torch.stack(indices).index_select(0, torch.stack(sizes).argmax().view(1)).double()


def _write_slot_on_host(tensor: torch.Tensor, slot: npt.NDArray[np.float64]) -> None:
    chunks = list(_chunks(pieces.in_memory_order(tensor)))
    parts = np.array([_on_host(chunk) for chunk in chunks])
    with np.errstate(over="ignore", invalid="ignore"):
        slot[c.SUMS], slot[c.EXTREMES] = parts[:, c.SUMS].sum(0), parts[:, c.EXTREMES].max(0)
    if tensor.is_contiguous():
        worst = int(c.sizes_at_index(parts).argmax())
        slot[c.INDEX] = worst * _CPU_CHUNK + _on_host_magnitudes(chunks[worst]).argmax()
    else:
        slot[c.INDEX] = _index_of(tensor).item()

    nonfinite, largest = slot[c.NANS : c.NEGINFS + 1].sum(), slot[c.EXTREMES].max()
    tensor = torch.atleast_1d(tensor)  # type: ignore[no-untyped-call]
    *token, channel = map(int, np.unravel_index(int(slot[c.INDEX]), tensor.shape))
    for column, line in ((c.IN_TOKEN, tensor[tuple(token)]), (c.IN_CHANNEL, tensor[..., channel])):
        with np.errstate(over="ignore"):
            could_hold_most = largest * largest * line.numel() >= c.MOST * slot[c.SQUARES]
        if line.numel() == tensor.numel():
            slot[column] = nonfinite or slot[c.SQUARES]
        elif nonfinite:
            slot[column] = (~line.double().isfinite()).sum().item()
        else:
            slot[column] = line.double().square().sum().item() if could_hold_most else 0.0


def _on_host_magnitudes(chunk: torch.Tensor) -> npt.NDArray[Any]:
    """The magnitudes as an array, whose ``argmax`` is many times quicker than torch's."""
    return _magnitudes(chunk if chunk.dtype is torch.float64 else chunk.float()).numpy()


def _slot_of_rows(count: int, totals: torch.Tensor, extremes: torch.Tensor) -> torch.Tensor:
    """Make a slot from each row's sum, squares and zeros, and its maximum and negated minimum."""
    total, squares, zeros = totals.nan_to_num(0.0, 0.0, 0.0).sum(dim=1)
    has_some = torch.cat([extremes.isnan().any().view(1), extremes.isposinf().any(dim=1)])
    nans, posinfs, neginfs = torch.zeros_like(totals[:, 0]).masked_fill_(has_some, math.inf)
    high, negmin = extremes.nan_to_num(-math.inf, -math.inf, -math.inf).amax(dim=1)
    elements, checksum = total.new_full((), count), total.new_zeros(())
    return torch.stack(
        [elements, total, squares, nans, posinfs, neginfs, zeros, checksum, high, negmin]
    )


def _merged(slots: Sequence[torch.Tensor]) -> torch.Tensor:
    """The slot of a tensor, from those of its parts."""
    stacked = torch.stack(list(slots))
    return torch.cat([stacked[:, c.SUMS].sum(0), stacked[:, c.EXTREMES].amax(0)])


def _write_moments(flat: torch.Tensor, slot: torch.Tensor) -> None:
    """Add the pivot and the power sums to a slot that already has its sums."""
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
