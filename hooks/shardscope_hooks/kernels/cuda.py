"""The fused CUDA kernel's launches. Importing this module needs Triton."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from shardscope_hooks import pieces
from shardscope_hooks.attention.fused import FusedCall
from shardscope_hooks.attention.logits import PerQuery
from shardscope_hooks.devices import Device
from shardscope_hooks.kernels import cuda_attention, cuda_programs
from shardscope_hooks.kernels.base import Features, Histogram, Launch, Workspace
from shardscope_hooks.kernels.portable import TorchKernel

_ENCODINGS = {
    torch.float32: cuda_programs.FLOAT32.value,
    torch.bfloat16: cuda_programs.BFLOAT16.value,
    torch.float16: cuda_programs.FLOAT16.value,
    torch.float8_e5m2: cuda_programs.FLOAT8_E5M2.value,
    torch.float8_e4m3fn: cuda_programs.FLOAT8_E4M3.value,
}
_BYTES_PER_PROGRAM = 2 * cuda_programs.BLOCK_BYTES.value
_MAX_PROGRAMS: int = cuda_programs.MAX_PROGRAMS.value
_MAX_TENSORS: int = cuda_programs.MAX_TENSORS.value
_PROGRAMS_PER_BATCH = 16 * _MAX_PROGRAMS
_NO_HISTOGRAM = (0, 0, 0)

Variant = tuple[torch.dtype, bool, bool]
"""The dtype, and whether there is a checksum and a histogram. Each is compiled once."""


class _Compiled(NamedTuple):
    """What it takes to launch a variant without going through Triton's JIT."""

    run: Callable[..., None]
    """Triton's launcher. It takes the grid, the stream, ``function``, ``metadata``, three values
    for a profiler, and the arguments.
    """
    function: Any
    metadata: Any
    constants: tuple[Any, ...]


class TritonKernel(TorchKernel):
    """One launch for a tensor, or for many, with results that repeat from run to run."""

    name = "triton"
    fused_dtypes = frozenset(_ENCODINGS)
    is_capturable = True
    fuses_attention = True

    def __init__(self, device: Device, features: Features, *, launches_directly: bool) -> None:
        """A direct launch skips the JIT's binding and checks, which are most of a launch's cost.
        Its arguments are no stable interface, so a kernel without it is the stand-by.
        """
        super().__init__(device, features)
        self.launches_directly = launches_directly
        self._compiled: dict[Variant, _Compiled] = {}
        self._options: dict[Variant, dict[str, Any]] = {}

    def scratch_size(self, *, for_batches: bool) -> int:
        programs = _PROGRAMS_PER_BATCH if for_batches else _MAX_PROGRAMS
        return int(cuda_programs.PARTIALS.value + programs * cuda_programs.PARTIAL_WIDTH.value)

    def measure(
        self,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool = False,
        histogram: Histogram | None = None,
    ) -> None:
        if tensor.dtype in _ENCODINGS:
            self._measure_one(0, tensor, out, slot, checksum, histogram)
        else:
            super().measure(tensor, out, slot, checksum, histogram)

    def prepared(self, like: torch.Tensor) -> Launch | None:
        dtype, count, width = like.dtype, like.numel(), pieces.width_of(like)
        compiled = self._compiled.get((dtype, False, False))
        if compiled is None:
            return None
        run, function, metadata, (encoding, checksum, moments, histogram) = compiled
        programs = _programs(count * dtype.itemsize)

        def launch(address: int, out: Workspace, slot: int) -> None:
            slot_address = out.table_address + slot * out.slot_bytes
            run(
                programs, 1, 1, out.stream_id, function, metadata, None, None, None,
                address, count, slot_address, out.slot_bytes, out.scratch_address, 0, 0, 0, 0,
                width, 1, 0, 1, 1, 0, 0, 0, 0,  # It is contiguous.
                encoding, checksum, moments, histogram,
            )  # fmt: skip

        return launch

    def measure_if(
        self,
        switch: torch.Tensor,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        histogram: Histogram | None,
    ) -> None:
        self._measure_one(switch.data_ptr(), tensor, out, slot, False, histogram)

    def measure_many(
        self, tensors: Sequence[torch.Tensor], out: Workspace, slot: int, checksum: bool
    ) -> None:
        dtype = tensors[0].dtype
        if dtype not in _ENCODINGS:
            super().measure_many(tensors, out, slot, checksum)
            return
        for batch in _batches(tensors):
            programs = self._send_plan(batch, out)
            address = out.table_address + slot * out.slot_bytes
            arguments = (0, len(batch), address, out.slot_bytes, out.scratch_address, 0)
            rest = (*_NO_HISTOGRAM, 0, *pieces.CONTIGUOUS)
            self._launch((dtype, checksum, False), programs, out, arguments + rest)
            slot += len(batch)

    def reduce_attention(self, call: FusedCall, switches: Sequence[torch.Tensor] = ()) -> PerQuery:
        with self.device.made_current():
            return cuda_attention.reduce_logits(call, switches)

    def _measure_one(
        self,
        switch_address: int,
        tensor: torch.Tensor,
        out: Workspace,
        slot: int,
        checksum: bool,
        histogram: Histogram | None,
    ) -> None:
        arguments = (
            tensor.data_ptr(),
            tensor.numel(),
            out.table_address + slot * out.slot_bytes,
            out.slot_bytes,
            out.scratch_address,
            switch_address,
            *(_NO_HISTOGRAM if histogram is None else _histogram_arguments(histogram, out)),
            pieces.width_of(tensor),
            *pieces.memory_order(tensor),
        )
        variant = (tensor.dtype, checksum, histogram is not None)
        self._launch(variant, _programs(tensor.nbytes), out, arguments)

    def _launch(
        self, variant: Variant, programs: int, out: Workspace, arguments: tuple[int, ...]
    ) -> None:
        compiled = self._compiled.get(variant)
        if compiled is not None and self.device.is_current():
            run, function, metadata, constants = compiled
            leading = (programs, 1, 1, out.stream_id, function, metadata, None, None, None)
            run(*leading, *arguments, *constants)
            return
        dtype, checksum, has_histogram = variant
        constants = (_ENCODINGS[dtype], checksum, self.features.moments, has_histogram)
        with self.device.made_current():
            launch = cuda_programs.measure[(programs,)]
            if variant not in self._options:
                self._options[variant] = cuda_programs.options(*constants[1:])
            kernel = launch(*arguments, *constants, **self._options[variant])
        if self.launches_directly:
            self._compiled[variant] = _Compiled(
                kernel.run, kernel.function, kernel.packed_metadata, constants
            )

    def _send_plan(self, batch: Sequence[torch.Tensor], out: Workspace) -> int:
        """Tell the device what each program reads. Returns the number of programs.

        A plan is 10 kB, so it is sent each time. No cache would help with gradients, which move.
        """
        entries = []
        first_program = 0
        for tensor in batch:
            programs = _programs(tensor.nbytes)
            width = pieces.width_of(tensor)
            entries.append((first_program, programs, tensor.data_ptr(), tensor.numel(), width))
            first_program += programs
        plan = torch.zeros((5, _MAX_TENSORS), dtype=torch.int64, device="cpu")
        plan.numpy().T[: len(batch)] = entries
        start = cuda_programs.PLAN.value
        target = out.scratch[start : start + plan.numel()].view(torch.int64).view(plan.shape)
        if self.device.pinned is None:  # Triton's interpreter.
            target.copy_(plan)
        else:
            self.device.pinned.upload(target, plan)
        return first_program


def _programs(nbytes: int) -> int:
    programs = (nbytes + _BYTES_PER_PROGRAM - 1) // _BYTES_PER_PROGRAM
    return programs if programs < _MAX_PROGRAMS else _MAX_PROGRAMS


def _batches(tensors: Sequence[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    """Runs of tensors whose programs fit into the scratch memory together."""
    batch: list[torch.Tensor] = []
    programs = 0
    for tensor in tensors:
        needed = _programs(tensor.nbytes)
        if programs + needed > _PROGRAMS_PER_BATCH or len(batch) == _MAX_TENSORS:
            yield batch
            batch, programs = [], 0
        batch.append(tensor)
        programs += needed
    yield batch


def _histogram_arguments(histogram: Histogram, out: Workspace) -> tuple[int, int, int]:
    """The address of the bins, and either the divisor's bits or its address."""
    bins = out.bins[histogram.number].data_ptr()
    if isinstance(histogram.divisor, torch.Tensor):
        return bins, 0, histogram.divisor.data_ptr()
    (bits,) = struct.unpack("q", struct.pack("d", histogram.divisor))
    return bins, bits, 0
