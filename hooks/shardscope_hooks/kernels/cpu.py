"""The fused CPU kernel. Importing this module needs numba."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import numpy.typing as npt
import torch

from shardscope_hooks import columns as c
from shardscope_hooks.kernels import cpu_loops
from shardscope_hooks.kernels.portable import TorchKernel

_ELEMENTS_PER_THREAD = 1 << 20  # Below this, handing work to a thread costs more than it saves.
_ENCODINGS = {
    torch.float32: cpu_loops.FLOAT32,
    torch.bfloat16: cpu_loops.BFLOAT16,
    torch.float16: cpu_loops.FLOAT16,
}


class NumbaKernel(TorchKernel):
    """One vectorised pass over a tensor of up to 32 bits, on as many threads as torch uses."""

    name = "numba"

    def __init__(self) -> None:
        self._pool: ThreadPoolExecutor | None = None

    def measure(self, tensor: torch.Tensor, table: torch.Tensor, slot: int, checksum: bool) -> None:
        if tensor.dtype is torch.float64:
            return super().measure(tensor, table, slot, checksum)
        count = tensor.numel()
        source = (tensor.data_ptr(), *_decoding(tensor.dtype))
        out = table.data_ptr() + 8 * slot * table.stride(0)
        threads = count // _ELEMENTS_PER_THREAD
        if threads >= 2:
            threads = min(threads, torch.get_num_threads())
        if threads < 2:
            cpu_loops.measure(*source, 0, count, checksum, out)
            return None
        if self._pool is None:
            self._pool = ThreadPoolExecutor(torch.get_num_threads(), "shardscope-kernel")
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
        merged = np.append(parts[:, : c.MAX].sum(0), parts[:, c.MAX :].max(0))
        merged[c.CHECKSUM] %= c.CHECKSUM_MODULUS
        table.numpy()[slot, : c.SLOT_WIDTH] = merged
        return None

    def add_moments(self, tensor: torch.Tensor, table: torch.Tensor, slot: int) -> None:
        if tensor.dtype is torch.float64:
            super().add_moments(tensor, table, slot)
        else:
            source = (tensor.data_ptr(), *_decoding(tensor.dtype))
            cpu_loops.moments(*source, tensor.numel(), table.numpy()[slot])

    def add_histogram(
        self, tensor: torch.Tensor, bins: torch.Tensor, divisor: float | torch.Tensor
    ) -> None:
        if tensor.dtype is torch.float64:
            super().add_histogram(tensor, bins, divisor)
        else:
            source = (tensor.data_ptr(), *_decoding(tensor.dtype))
            cpu_loops.histogram(*source, tensor.numel(), float(divisor), bins.numpy())

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
            self._pool = None


@functools.cache
def _decoding(dtype: torch.dtype) -> tuple[int, npt.NDArray[np.float32]]:
    """How the loops get float32 from this type: an encoding, and for float8 all its values."""
    if dtype in _ENCODINGS:
        return _ENCODINGS[dtype], np.zeros(1, np.float32)
    patterns = torch.arange(1 << 8, dtype=torch.uint8, device="cpu")
    return cpu_loops.LOOKUP8, patterns.view(dtype).float().numpy()
