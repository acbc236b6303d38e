"""Pick the fastest kernel for a device that proves, on this machine, to be right."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Iterator

import torch

from shardscope_hooks import devices
from shardscope_hooks.devices import Device
from shardscope_hooks.kernels.base import Features, Kernel
from shardscope_hooks.kernels.portable import NativeKernel, TorchKernel
from shardscope_hooks.kernels.self_check import check


class Kernels:
    """The kernel of each device. A device that was not prepared gets the torch path."""

    def __init__(self, features: Features, warn: Callable[[str], None]) -> None:
        self.features = features
        self.chosen: dict[torch.device, Kernel] = {}
        self.failures: dict[torch.device, Exception] = {}
        """Why a device's fused kernel is not used."""
        self._warn = warn
        self._unprepared: dict[torch.device, Kernel] = {}

    def of(self, where: torch.device) -> Kernel:
        kernel = self.chosen.get(where) or self._unprepared.get(where)
        if kernel is None:
            kernel = self._unprepared[where] = TorchKernel(devices.of(where), self.features)
        return kernel

    @property
    def names(self) -> str:
        names = {kernel.name for kernel in self.chosen.values()}
        return " and ".join(sorted(names)) or TorchKernel.name

    def prepare(self, places: Iterable[torch.device] = ()) -> None:
        """Choose for these devices, and any met since. This synchronises: no hook may call it."""
        for where in {*places, *self._unprepared} - self.chosen.keys():
            self.chosen[where] = self._choose(devices.of(where))
        self._unprepared.clear()

    def close(self) -> None:
        for kernel in self.chosen.values():
            kernel.close()

    def _choose(self, device: Device) -> Kernel:
        failure = None
        try:
            for kernel in fused_kernels(device, self.features):
                try:
                    check(kernel)
                except Exception as error:
                    failure = error
                else:
                    return kernel
        except Exception as error:  # Its package does not import.
            failure = error
        if failure is not None:
            self.failures[device.where] = failure.with_traceback(None)
            self._warn(
                f"the fused kernel for {device.where} is not used, but the slower torch path;"
                f" `shardscope doctor` says more: {type(failure).__name__}: {failure}"
            )
        features = self.features
        needs_every_count = features.counts or features.moments or features.histograms
        if device.where.type == "cpu" or needs_every_count:
            return TorchKernel(device, features)
        return NativeKernel(device, features)


def fused_kernels(device: Device, features: Features) -> Iterator[Kernel]:
    """Yield the fused kernels that may work on this device, the quickest first."""
    if device.where.type == "cpu" and importlib.util.find_spec("numba"):
        from shardscope_hooks.kernels.cpu import NumbaKernel

        yield NumbaKernel(device, features)
    if device.where.type == "cuda" and importlib.util.find_spec("triton"):
        from shardscope_hooks.kernels.cuda import TritonKernel

        yield TritonKernel(device, features, launches_directly=True)
        yield TritonKernel(device, features, launches_directly=False)
