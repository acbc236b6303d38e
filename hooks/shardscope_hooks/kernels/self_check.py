"""Hold a fused kernel to the torch path. That also compiles all that a step may launch."""

from __future__ import annotations

import math

import torch

from shardscope_hooks import columns as c
from shardscope_hooks import private
from shardscope_hooks.kernels.base import Histogram, Kernel, Workspace
from shardscope_hooks.kernels.portable import TorchKernel

_ELEMENTS = 40_003  # Several blocks of any dtype, and a part of one.
_DIVISOR = 3.0


def check(kernel: Kernel) -> None:
    """Raise unless every variant that the kernel's features call for is right."""
    reference = TorchKernel(kernel.device, kernel.features)
    with private.outside_dispatch_modes(), kernel.device.made_current():
        for dtype in kernel.fused_dtypes:
            tensors = _samples(dtype, kernel.device.where)
            got, expected = _results(kernel, tensors), _results(reference, tensors)
            kernel.device.synchronize()
            _compare(got, expected, dtype)


def _samples(dtype: torch.dtype, where: torch.device) -> list[torch.Tensor]:
    # No random numbers: they would advance the user's generator.
    wave = torch.arange(_ELEMENTS, dtype=torch.float32, device="cpu").sin() * 3 + 1
    wave[::7] = 0
    odd = wave.clone()
    odd[5], odd[20_000], odd[-1] = math.nan, math.inf, -math.inf
    tensors = [own.to(dtype).to(where) for own in (wave, odd, wave * 1e25, wave * 1e-30)]
    return [*tensors, tensors[0][1:]]


def _results(kernel: Kernel, tensors: list[torch.Tensor]) -> Workspace:
    device, features = kernel.device, kernel.features
    checksums = [False, True] if features.checksums else [False]
    slots = 3 * len(tensors) * len(checksums)
    out = Workspace(
        device.zeros(slots, c.SLOT_WIDTH + c.MOMENT_WIDTH),
        device.zeros(slots, c.HISTOGRAM_WIDTH),
        device.zeros(kernel.scratch_size(for_batches=True)),
        device.stream_id(),
    )
    divisors: list[float | torch.Tensor] = [_DIVISOR, device.zeros().add_(_DIVISOR)]
    slot = 0
    for checksum in checksums:
        kernel.measure_many(tensors, out, slot, checksum)
        slot += len(tensors)
        for index, tensor in enumerate(tensors):
            launch = None if checksum else kernel.prepared(tensor.dtype, tensor.numel())
            if launch is None:
                kernel.measure(tensor, out, slot, checksum)
            else:
                launch(tensor.data_ptr(), out, slot)
            if features.histograms:
                histogram = Histogram(slot + 1, divisors[index % 2])
                kernel.measure(tensor, out, slot + 1, checksum, histogram)
            slot += 2
    return out


def _compare(got: Workspace, expected: Workspace, dtype: torch.dtype) -> None:
    ours, theirs = got.table.cpu(), expected.table.cpu()
    exact = [c.COUNT, *range(c.NANS, c.SLOT_WIDTH)]
    if not torch.equal(ours[:, exact], theirs[:, exact]):
        raise ArithmeticError(f"its counts, checksum or extremes are wrong on {dtype}")
    if not torch.equal(got.bins.cpu(), expected.bins.cpu()):
        raise ArithmeticError(f"its histogram is wrong on {dtype}")
    if not torch.allclose(_sums(ours), _sums(theirs), rtol=1e-5, atol=0):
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
