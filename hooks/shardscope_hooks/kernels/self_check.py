"""Hold a fused kernel to the torch path. That also compiles all that a step may launch."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import torch

from shardscope_hooks import columns as c
from shardscope_hooks import private
from shardscope_hooks.attention.edits import Documents
from shardscope_hooks.attention.fused import as_fused
from shardscope_hooks.attention.logits import CAUSAL, Attention, Products
from shardscope_hooks.attention.reduction import reduce_logits
from shardscope_hooks.kernels.base import Histogram, Kernel, Workspace
from shardscope_hooks.kernels.portable import TorchKernel

_BYTES = 40_004  # Two of Triton's blocks, and a part of one.
_DIVISOR = 3.0
_TOKENS = 333  # Some whole tiles, and a part of one.


class _Case(NamedTuple):
    tensor: torch.Tensor
    checksum: bool
    histogram: Histogram | None


def check(kernel: Kernel) -> None:
    """Raise unless every variant that the kernel's features call for is right."""
    device, reference = kernel.device, TorchKernel(kernel.device, kernel.features)
    with private.outside_dispatch_modes(), device.made_current():
        for dtype in kernel.fused_dtypes:
            cases = _cases(kernel, _samples(dtype, device.where))
            expected, singly, together = (_workspace(kernel, len(cases)) for _ in range(3))
            for slot, (tensor, checksum, histogram) in enumerate(cases):
                reference.measure(tensor, expected, slot, checksum, histogram)
                _measure_as_a_hook_does(kernel, cases[slot], singly, slot)
            slot = 0
            for checksum, alike in itertools.groupby(cases, lambda case: case.checksum):
                tensors = [case.tensor for case in alike]
                kernel.measure_many(tensors, together, slot, checksum)
                slot += len(tensors)
            device.synchronize()
            _compare(singly.table.cpu(), expected.table.cpu(), dtype)
            _compare(together.table.cpu(), expected.table.cpu(), dtype)
            if not torch.equal(singly.bins, expected.bins):
                raise ArithmeticError(f"its histogram is wrong on {dtype}")
            _check_transposed(kernel, reference, _samples(dtype, device.where)[1:3])


def _check_transposed(kernel: Kernel, reference: Kernel, samples: list[torch.Tensor]) -> None:
    actual, expected = _workspace(kernel, len(samples)), _workspace(kernel, len(samples))
    for slot, sample in enumerate(samples):
        transposed = sample[:10_000].view(10, 25, 40).transpose(0, 2)
        kernel.measure(transposed, actual, slot)
        reference.measure(transposed, expected, slot)
    kernel.device.synchronize()
    _compare(actual.table.cpu(), expected.table.cpu(), samples[0].dtype)


def check_attention(kernel: Kernel) -> None:
    """Raise unless the kernel reduces a causal attention over packed documents as torch does."""
    device = kernel.device
    with private.outside_dispatch_modes(), device.made_current():
        wave = torch.arange(3 * _TOKENS * 64, dtype=torch.float32, device="cpu").square().sin()
        heads = wave.view(1, 3, _TOKENS, 64).half().to(device.where)
        queries, keys = heads[:, :2], heads[:, 2:]
        documents = torch.arange(_TOKENS, device=device.where)[None] // 200
        edits = [Documents(documents, documents)]
        attention = Attention(Products(queries, keys, 0.5), edits, CAUSAL)
        call = as_fused(attention)
        assert call is not None
        expected = reduce_logits(attention, with_entropies=True)
        for actual, wanted in zip(kernel.reduce_attention(call), expected, strict=True):
            assert actual is not None and wanted is not None
            if not torch.allclose(actual, wanted, rtol=1e-4, atol=1e-4):
                raise ArithmeticError("it disagrees with the torch path")


def _samples(dtype: torch.dtype, where: torch.device) -> list[torch.Tensor]:
    # No random numbers: they would advance the user's generator.
    count = _BYTES // dtype.itemsize
    wave = torch.arange(count, dtype=torch.float32, device="cpu").sin() * 3 + 1
    wave[::7] = 0
    odd = wave.clone()
    odd[5], odd[count // 2], odd[-1] = math.nan, math.inf, -math.inf
    samples = [wave, odd]
    if dtype in (torch.float32, torch.bfloat16):
        samples += [wave * 1e25, wave * 1e-30]
    tensors = [sample.to(dtype).to(where) for sample in samples]
    return [tensors[0][1:], *tensors]


def _cases(kernel: Kernel, tensors: list[torch.Tensor]) -> list[_Case]:
    cases: list[_Case] = []
    for checksum in [False, True] if kernel.features.checksums else [False]:
        cases += [_Case(tensor, checksum, None) for tensor in tensors]
        for index, tensor in enumerate(tensors if kernel.features.histograms else []):
            divisor = kernel.device.zeros().add_(_DIVISOR) if index % 2 else _DIVISOR
            cases.append(_Case(tensor, checksum, Histogram(len(cases), divisor)))
    return cases


def _workspace(kernel: Kernel, slots: int) -> Workspace:
    device = kernel.device
    return Workspace(
        device.zeros(slots, c.SLOT_WIDTH + c.MOMENT_WIDTH),
        device.zeros(slots, c.HISTOGRAM_WIDTH),
        device.zeros(kernel.scratch_size(for_batches=True)),
        device.stream_id(),
    )


def _measure_as_a_hook_does(kernel: Kernel, case: _Case, out: Workspace, slot: int) -> None:
    launch = None
    if not case.checksum and case.histogram is None:
        launch = kernel.prepared(case.tensor)
    if launch is None:
        kernel.measure(case.tensor, out, slot, case.checksum, case.histogram)
    else:
        launch(case.tensor.data_ptr(), out, slot)


def _compare(actual: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    exact = [c.COUNT, *range(c.NANS, c.INDEX + 1)]
    if not torch.equal(actual[:, exact], expected[:, exact]):
        raise ArithmeticError(f"its counts, checksum, extremes or index are wrong on {dtype}")
    if not torch.allclose(_sums(actual), _sums(expected), rtol=1e-5, atol=0):
        raise ArithmeticError(f"it disagrees with the torch path on {dtype}")


def _sums(table: torch.Tensor) -> torch.Tensor:
    """The sums, and the even powers about zero, which do not depend on the choice of pivot."""
    count = table[:, c.COUNT] - table[:, c.NANS : c.NEGINFS + 1].sum(dim=1)
    pivot = table[:, c.PIVOT]
    powers = [count, *table[:, c.POWERS].unbind(dim=1)]
    sums = [table[:, c.SUM], table[:, c.SQUARES]]
    for power in (2, 4):
        terms = [math.comb(power, k) * powers[k] * pivot ** (power - k) for k in range(power + 1)]
        sums.append(torch.stack(terms).sum(dim=0))
    return torch.stack(sums)
