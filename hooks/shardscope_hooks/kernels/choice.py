"""Pick the fastest kernel for a device that proves, on this machine, to be right."""

from __future__ import annotations

import importlib.util
import math
from collections.abc import Callable, Iterable

import torch

from shardscope_hooks import columns as c
from shardscope_hooks import private
from shardscope_hooks.kernels.portable import TorchKernel


class Kernels:
    """The kernel of each device. A device that was not prepared gets the torch path."""

    def __init__(self, *, moments: bool, histograms: bool, warn: Callable[[str], None]) -> None:
        self._moments = moments
        self._histograms = histograms
        self._warn = warn
        self._portable = TorchKernel()
        self._chosen: dict[torch.device, TorchKernel] = {}
        self._unprepared: set[torch.device] = set()

    def __getitem__(self, device: torch.device) -> TorchKernel:
        kernel = self._chosen.get(device)
        if kernel is None:
            self._unprepared.add(device)
            return self._portable
        return kernel

    @property
    def names(self) -> str:
        return " and ".join(sorted({k.name for k in self._chosen.values()})) or TorchKernel.name

    def prepare(self, devices: Iterable[torch.device] = ()) -> None:
        """Choose for these devices, and any met since. This synchronises: no hook may call it."""
        for device in {*devices, *self._unprepared} - self._chosen.keys():
            try:
                kernel = _fused_kernel(device)
                if kernel is not None:
                    check(kernel, device, moments=self._moments, histograms=self._histograms)
            except Exception as error:
                self._warn(
                    f"the fused kernel for {device} is not used, and the slower torch path gives"
                    f" the same values: {type(error).__name__}: {error}"
                )
                kernel = None
            self._chosen[device] = kernel or self._portable
        self._unprepared.clear()

    def close(self) -> None:
        for kernel in self._chosen.values():
            kernel.close()


def _fused_kernel(device: torch.device) -> TorchKernel | None:
    if device.type == "cpu" and importlib.util.find_spec("numba"):
        from shardscope_hooks.kernels.cpu import NumbaKernel

        return NumbaKernel()
    if device.type == "cuda" and importlib.util.find_spec("triton"):
        from shardscope_hooks.kernels.cuda import TritonKernel

        return TritonKernel()
    return None


def check(kernel: TorchKernel, device: torch.device, *, moments: bool, histograms: bool) -> None:
    """Raise unless the kernel agrees with the torch path on a table of its own."""
    with private.outside_dispatch_modes():
        # No random numbers: they would advance the user's generator.
        wave = torch.arange(40_003, dtype=torch.float32, device=device).sin() * 3 + 1
        wave[::7] = 0
        odd = wave.clone()
        odd[5], odd[20_000], odd[-1] = math.nan, math.inf, -math.inf
        samples = [wave, wave[1:], odd, wave * 1e25, wave * 1e-30]
        for dtype in (torch.float32, torch.bfloat16, torch.float16):
            tensors = [sample.to(dtype) for sample in samples]
            got, expected = (
                _results(candidate, tensors, moments, histograms)
                for candidate in (kernel, TorchKernel())
            )
            for ours, theirs in zip(got, expected, strict=True):
                if not torch.isclose(ours, theirs, rtol=1e-5, atol=0).all():
                    raise ArithmeticError(f"it disagrees with the torch path on {dtype}")
            if not torch.equal(got[0][:, c.NANS :], expected[0][:, c.NANS :]):
                raise ArithmeticError(f"its counts, checksum or extremes are wrong on {dtype}")


def _results(
    kernel: TorchKernel, tensors: list[torch.Tensor], moments: bool, histograms: bool
) -> list[torch.Tensor]:
    shape = (2 * len(tensors), c.SLOT_WIDTH + c.MOMENT_WIDTH)
    table = tensors[0].new_zeros(shape, dtype=torch.float64)
    bins = table.new_zeros(c.HISTOGRAM_WIDTH)
    kernel.measure_many(tensors, table, len(tensors), checksum=True)
    for slot, tensor in enumerate(tensors):
        kernel.measure(tensor, table, slot, checksum=False)
        if moments:
            kernel.add_moments(tensor, table, slot)
        if histograms:
            kernel.add_histogram(tensor, bins, 3.0)
    even_powers = table[:, c.POWERS][:, 1::2]  # The odd ones are rounding noise around zero.
    return [table[:, : c.SLOT_WIDTH], even_powers, bins]
