"""The fused CPU kernel. Importing this module needs numba."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from shardscope_hooks import columns as c
from shardscope_hooks.devices import Device
from shardscope_hooks.kernels import cpu_loops
from shardscope_hooks.kernels.base import Features, Histogram, Launch, Workspace
from shardscope_hooks.kernels.portable import TorchKernel

_ELEMENTS_PER_THREAD = 1 << 20  # Below this, handing work to a thread costs more than it saves.
_FLOAT8_VALUES = {
    dtype: torch.arange(1 << 8, dtype=torch.uint8, device="cpu").view(dtype).float()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
}
_DECODINGS = {
    torch.float32: (cpu_loops.FLOAT32, 0),
    torch.bfloat16: (cpu_loops.BFLOAT16, 0),
    torch.float16: (cpu_loops.FLOAT16, 0),
    **{dtype: (cpu_loops.LOOKUP8, own.data_ptr()) for dtype, own in _FLOAT8_VALUES.items()},
}
"""How the loops get float32 from a dtype: an encoding, and for float8 the address of its values."""


class NumbaKernel(TorchKernel):
    """One vectorised pass over a tensor of up to 32 bits, on as many threads as torch uses."""

    name = "numba"
    fused_dtypes = frozenset(_DECODINGS)

    def __init__(self, device: Device, features: Features) -> None:
        super().__init__(device, features)
        self._pool: ThreadPoolExecutor | None = None
        self._measure = cpu_loops.compiled_measure()

    def measure(
        self,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool = False,
        histogram: Histogram | None = None,
    ) -> None:
        decoding = _DECODINGS.get(tensor.dtype)
        if decoding is None:
            super().measure(tensor, out, slot, checksum, histogram)
            return
        encoding, lookup = decoding
        address, count = tensor.data_ptr(), tensor.numel()
        if count < 2 * _ELEMENTS_PER_THREAD or torch.get_num_threads() < 2:
            slot_address = out.table_address + slot * out.slot_bytes
            cpu_loops.measure(address, encoding, lookup, 0, count, checksum, slot_address)
        else:
            merged = self._measure_on_threads((address, encoding, lookup), count, checksum)
            out.table.numpy()[slot, : c.SLOT_WIDTH] = merged
        if self.features.moments:
            cpu_loops.moments(address, encoding, lookup, count, out.table.numpy()[slot])
        if histogram is not None:
            bins = out.bins.numpy()[histogram.number]
            cpu_loops.histogram(address, encoding, lookup, count, float(histogram.divisor), bins)

    def prepared(self, dtype: torch.dtype, count: int) -> Launch | None:
        if dtype not in _DECODINGS or count >= 2 * _ELEMENTS_PER_THREAD or self.features.moments:
            return None
        measure, (encoding, lookup) = self._measure, _DECODINGS[dtype]

        def launch(address: int, out: Workspace, slot: int) -> None:
            slot_address = out.table_address + slot * out.slot_bytes
            measure(address, encoding, lookup, 0, count, False, slot_address)

        return launch

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None

    def _measure_on_threads(
        self, source: tuple[int, int, int], count: int, checksum: bool
    ) -> list[float]:
        if self._pool is None:
            self._pool = ThreadPoolExecutor(torch.get_num_threads(), "shardscope-kernel")
        threads = min(count // _ELEMENTS_PER_THREAD, torch.get_num_threads())
        parts = np.empty((threads, c.SLOT_WIDTH))
        edges = [count * index // threads for index in range(threads + 1)]
        calls = [
            (*source, edges[index], edges[index + 1], checksum, parts[index].ctypes.data)
            for index in range(threads)
        ]
        others = [self._pool.submit(cpu_loops.measure, *call) for call in calls[1:]]
        try:
            cpu_loops.measure(*calls[0])
        finally:  # They hold raw addresses, so even an interrupt has to wait for them.
            for other in others:
                other.result()
        merged = [*parts[:, : c.MAX].sum(0), *parts[:, c.MAX :].max(0)]
        merged[c.CHECKSUM] %= c.CHECKSUM_MODULUS
        return merged
