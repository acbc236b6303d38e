"""The checks of a device's kernel: that it is right, its bandwidth, and the cost of a launch."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from shardscope.doctor.findings import FAILED, NOTE, OK, Finding, in_one_line
from shardscope_hooks import fields
from shardscope_hooks.buffers import DeviceBuffer
from shardscope_hooks.kernels.base import Features
from shardscope_hooks.kernels.choice import Kernels

_LAUNCHES = 200
_SLOW_KERNEL = 1.0
"""Against a copy, which moves twice the bytes."""
_SLOW_LAUNCH = 5.0
"""Against a tiny torch operation on a GPU."""
_NUMBA_FIX = "install a numba that fits this numpy: pip install -U numba"
_COMPILER_FIX = (
    "Triton needs a C compiler on PATH (or CC=), Python's headers, and a writable TRITON_CACHE_DIR;"
    " install the version of triton that this torch asks for"
)


class KernelChecks:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._kernels = Kernels(Features(checksums=True), warn=lambda text: None)

    def self_check(self) -> Finding:
        self._kernels.prepare([self._where])
        kernel, is_cpu = self._kernels.of(self._where), self._where.type == "cpu"
        failure = self._kernels.failures.get(self._where)
        if failure is not None:
            fix = _NUMBA_FIX if is_cpu else _COMPILER_FIX
            return Finding(FAILED, f"the fused kernel fails: {in_one_line(failure)}", fix)
        if not kernel.fused_dtypes:
            fix = 'pip install "shardscope[cpu]"' if is_cpu else "pip install triton"
            return Finding(NOTE, "there is no fused kernel, so the slower torch path is used", fix)
        count = len(kernel.fused_dtypes)
        return Finding(OK, f"{kernel.name} agrees with the torch path on {count} dtypes")

    def bandwidth(self) -> Finding:
        elements = 1 << (28 if self._where.type == "cuda" else 24)
        source = torch.ones(elements, dtype=torch.bfloat16, device=self._where)
        target, buffer = torch.empty_like(source), self._buffer()
        ours = self._seconds(lambda: buffer.kernel.measure(source, buffer, 0), calls=5)
        copy = self._seconds(lambda: target.copy_(source), calls=5)
        text = (
            f"{source.nbytes / ours / 1e9:,.0f} GB/s on {source.nbytes >> 20} MiB of bf16, in"
            f" {ours / copy:.2f} of the time of a plain copy"
        )
        if self._where.type == "cuda" and ours > _SLOW_KERNEL * copy:
            return Finding(NOTE, text, "measure less, with include= or every={kind: n}")
        return Finding(OK, text)

    def launch(self) -> Finding:
        tiny, buffer = torch.ones(64, device=self._where), self._buffer()
        prepared, address = buffer.kernel.prepared(tiny.dtype, len(tiny)), tiny.data_ptr()

        def launch() -> None:
            if prepared is None:
                buffer.kernel.measure(tiny, buffer, 0)
            else:
                prepared(address, buffer, 0)

        ours = self._seconds(launch, _LAUNCHES)
        usual = self._seconds(tiny.neg_, _LAUNCHES)
        text = f"{ours * 1e6:.1f} us, or {ours / usual:.1f} tiny torch operations"
        if not getattr(buffer.kernel, "launches_directly", True):
            fix = "with this Triton, each launch goes through its JIT; use 3.3 or later"
            return Finding(NOTE, text, fix)
        if self._where.type == "cuda" and ours > _SLOW_LAUNCH * usual:
            return Finding(NOTE, text, "hook fewer modules, with include=")
        return Finding(OK, text)

    def close(self) -> None:
        self._kernels.close()

    def _buffer(self) -> DeviceBuffer:
        width = fields.scalar_fields(moments=False).slot_width
        return DeviceBuffer(self._kernels.of(self._where), width)

    def _seconds(self, work: Callable[[], object], calls: int) -> float:
        """For one call, in the best of three rounds."""
        device, best = self._kernels.of(self._where).device, float("inf")
        for _ in range(3):
            device.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            device.synchronize()
            best = min(best, (time.perf_counter() - start) / calls)
        return best
