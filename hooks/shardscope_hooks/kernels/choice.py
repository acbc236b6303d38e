"""Pick the fastest kernel for a device that proves, on this machine, to be right."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from shardscope_hooks import devices
from shardscope_hooks.attention import fused, reduction
from shardscope_hooks.attention.logits import Attention, PerQuery
from shardscope_hooks.devices import Device
from shardscope_hooks.kernels.base import Features, Kernel
from shardscope_hooks.kernels.portable import NativeKernel, TorchKernel
from shardscope_hooks.kernels.self_check import check, check_attention
from shardscope_hooks.tensors import Unmeasurable

NOT_FUSED = (
    "it is in a CUDA graph, where only the fused kernel can skip the unmeasured steps, and that"
    " does not know its form"
)


class Kernels:
    """The kernel of each device. A device that was not prepared gets the torch path."""

    def __init__(self, features: Features, warn: Callable[[str], None]) -> None:
        self.features = features
        self.chosen: dict[torch.device, Kernel] = {}
        self.failures: dict[torch.device, Exception] = {}
        """Why a device's fused kernel is not used."""
        self.attention_failures: dict[torch.device, Exception] = {}
        self._warn = warn
        self._unprepared: dict[torch.device, Kernel] = {}
        self._replaced: list[Kernel] = []
        """Kernels for earlier features, which a device or a CUDA graph may still be running."""

    def use_features(self, features: Features) -> None:
        """Choose anew for each device, if the features are others. This synchronises."""
        if features != self.features:
            self.features = features
            earlier, self.chosen = self.chosen, {}
            self._replaced += earlier.values()
            self.prepare(earlier)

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
            kernel = self.chosen[where] = self._choose(devices.of(where))
            if self.features.attention and kernel.fuses_attention:
                try:
                    check_attention(kernel)
                except Exception as error:
                    self._give_up_attention(kernel, error)
        self._unprepared.clear()

    def reduce_attention(
        self, attention: Attention, switches: Sequence[torch.Tensor], *, with_entropies: bool
    ) -> PerQuery:
        """Reduce an attention in the quickest way. In a CUDA graph, the work gets ``switches``."""
        kernel = self.of(attention.logits.source.device)
        result = None
        if kernel.fuses_attention and (switches or not kernel.device.is_capturing()):
            try:
                call = fused.as_fused(attention)
                if call is not None:
                    result = kernel.reduce_attention(call, switches)
                elif not switches:
                    result = fused.reduce_with_flex_mask(attention, kernel.reduce_attention)
            except torch.cuda.OutOfMemoryError:
                raise
            except Exception as error:
                self._give_up_attention(kernel, error)
        if result is not None:
            return result if with_entropies else result._replace(entropies=None)
        if switches or kernel.device.is_capturing():
            raise Unmeasurable(NOT_FUSED)
        return reduction.reduce_logits(attention, with_entropies=with_entropies)

    def _give_up_attention(self, kernel: Kernel, error: Exception) -> None:
        kernel.fuses_attention = False
        self.attention_failures[kernel.device.where] = error.with_traceback(None)
        self._warn(
            f"the fused attention kernel for {kernel.device.where} is not used, but the slower"
            f" torch path: {type(error).__name__}: {error}"
        )

    def close(self) -> None:
        for kernel in (*self._replaced, *self.chosen.values()):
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
