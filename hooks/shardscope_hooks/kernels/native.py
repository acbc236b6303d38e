"""The kernel for an accelerator without Triton: four of torch's own reductions, in the tensor's
dtype, and so about four reads of it.

They work on rows of the tensor, and add up in float32. That says nothing about a row with NaNs,
infinities or huge values, so the worst rows are read again in float64. If there are more such rows
than that, the slot says what it does not know, since asking the device would stall the step:

- a count of NaNs or infinities is infinite where there are some, but they were not counted;
- the sum of squares is NaN where float32 could not form it.
"""

from __future__ import annotations

import math

import torch

from shardscope_hooks import columns as c
from shardscope_hooks.kernels.base import SAFE_MAGNITUDES
from shardscope_hooks.kernels.portable import TorchKernel, branchless, merged

_ROW = 4096
_ROWS_FOR_EACH_REREAD = 64
_MOST_REREAD = 64
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class NativeKernel(TorchKernel):
    def _slot_on_device(self, flat: torch.Tensor) -> torch.Tensor:
        row_count = len(flat) // _ROW
        reread_count = min(row_count // _ROWS_FOR_EACH_REREAD, _MOST_REREAD)
        if flat.dtype not in _DTYPES or not reread_count:
            return super()._slot_on_device(flat)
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
        slot = merged([others, branchless(reread)])

        size = slot[c.MAX :].amax()
        has_underflowed = (size > 0) & (size < SAFE_MAGNITUDES[0])
        has_overflowed = ~totals.isfinite().all()
        is_finite = slot[c.NANS : c.NEGINFS + 1].sum() == 0
        slot[c.SQUARES].masked_fill_((has_underflowed | has_overflowed) & is_finite, math.nan)
        return slot


def _slot_of_rows(count: int, totals: torch.Tensor, extremes: torch.Tensor) -> torch.Tensor:
    """From each row's sum, squares and zeros, and its maximum and negated minimum."""
    total, squares, zeros = totals.nan_to_num(0.0, 0.0, 0.0).sum(dim=1)
    has_some = torch.cat([extremes.isnan().any().view(1), extremes.isposinf().any(dim=1)])
    nans, posinfs, neginfs = torch.zeros_like(totals[:, 0]).masked_fill_(has_some, math.inf)
    high, negmin = extremes.nan_to_num(-math.inf, -math.inf, -math.inf).amax(dim=1)
    elements, checksum = total.new_full((), count), total.new_zeros(())
    return torch.stack(
        [elements, total, squares, nans, posinfs, neginfs, zeros, checksum, high, negmin]
    )
