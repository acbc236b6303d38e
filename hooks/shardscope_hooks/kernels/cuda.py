"""The fused CUDA kernel's launches. Importing this module needs Triton."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardscope_hooks import columns as c
from shardscope_hooks.kernels import cuda_programs
from shardscope_hooks.kernels.portable import TorchKernel

_ENCODINGS = {
    torch.float32: cuda_programs.FLOAT32.value,
    torch.bfloat16: cuda_programs.BFLOAT16.value,
    torch.float16: cuda_programs.FLOAT16.value,
    torch.float8_e5m2: cuda_programs.FLOAT8_E5M2.value,
    torch.float8_e4m3fn: cuda_programs.FLOAT8_E4M3.value,
}
_ELEMENTS_PER_PROGRAM = 8 * cuda_programs.BLOCK.value
_SCRATCH_PROGRAMS = 8 * cuda_programs.MAX_PROGRAMS.value
_CACHED_PLANS = 64


class TritonKernel(TorchKernel):
    """One launch for a tensor, or for many, with results that repeat from run to run."""

    name = "triton"

    def __init__(self) -> None:
        self._scratch: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}
        self._plans: dict[Hashable, torch.Tensor] = {}

    def measure(self, tensor: torch.Tensor, table: torch.Tensor, slot: int, checksum: bool) -> None:
        encoding = _ENCODINGS.get(tensor.dtype)
        if encoding is None:
            super().measure(tensor, table, slot, checksum)
            return
        count, address = tensor.numel(), tensor.data_ptr()
        with _on_device(table):
            cuda_programs.measure_one[(_programs(count),)](
                address,
                count,
                table,
                slot * table.stride(0),
                *self._scratch_for(table),
                ENCODING=encoding,
                ALIGNED=address % 16 == 0,
                CHECKSUM=checksum,
            )

    def measure_many(
        self, tensors: Sequence[torch.Tensor], table: torch.Tensor, slot: int, checksum: bool
    ) -> None:
        encoding = _ENCODINGS.get(tensors[0].dtype)
        if encoding is None:
            super().measure_many(tensors, table, slot, checksum)
            return
        extents = [(tensor.data_ptr(), tensor.numel()) for tensor in tensors]
        with _on_device(table):
            for batch in _batches(extents):
                plan = self._plan(batch, table)
                cuda_programs.measure_batch[(len(plan),)](
                    plan,
                    table,
                    slot * table.stride(0),
                    table.stride(0),
                    *self._scratch_for(table),
                    ENCODING=encoding,
                    ALIGNED=all(address % 16 == 0 for address, _ in batch),
                    CHECKSUM=checksum,
                )
                slot += len(batch)

    def close(self) -> None:
        self._scratch.clear()
        self._plans.clear()

    def _scratch_for(self, table: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Partial results and tickets. Launches on one stream take turns, so they share them."""
        key = _stream(table)
        if key not in self._scratch:
            partials = table.new_empty((c.SLOT_WIDTH, _SCRATCH_PROGRAMS))
            self._scratch[key] = partials, table.new_zeros(_SCRATCH_PROGRAMS, dtype=torch.int32)
        return self._scratch[key]

    def _plan(self, batch: tuple[tuple[int, int], ...], table: torch.Tensor) -> torch.Tensor:
        """What each program reads. Weights do not move, so a plan is normally sent once."""
        key = (_stream(table), batch)
        if key not in self._plans:
            if len(self._plans) >= _CACHED_PLANS:
                del self._plans[next(iter(self._plans))]
            programs = [_programs(count) for _, count in batch]
            firsts = itertools.accumulate(programs, initial=0)
            tensors = [
                (address, count, index, first, number)
                for index, ((address, count), first, number) in enumerate(
                    zip(batch, firsts, programs, strict=False)
                )
            ]
            plan = torch.tensor(tensors, dtype=torch.int64, device="cpu")
            plan = plan.repeat_interleave(plan[:, -1], dim=0)
            if table.is_cuda:
                plan = plan.pin_memory().to(table.device, non_blocking=True)
            self._plans[key] = plan
        return self._plans[key]


def _programs(count: int) -> int:
    return min(-(-count // _ELEMENTS_PER_PROGRAM), int(cuda_programs.MAX_PROGRAMS.value))


def _batches(extents: list[tuple[int, int]]) -> list[tuple[tuple[int, int], ...]]:
    """Runs of tensors whose programs fit into the scratch memory together."""
    batches: list[list[tuple[int, int]]] = [[]]
    programs = 0
    for extent in extents:
        programs += _programs(extent[1])
        if programs > _SCRATCH_PROGRAMS:
            batches.append([])
            programs = _programs(extent[1])
        batches[-1].append(extent)
    return [tuple(batch) for batch in batches]


# Triton's interpreter runs the same launches on CPU tensors.
def _stream(table: torch.Tensor) -> Hashable:
    return torch.cuda.current_stream(table.device) if table.is_cuda else None


def _on_device(table: torch.Tensor) -> AbstractContextManager[Any]:
    return torch.cuda.device(table.device) if table.is_cuda else contextlib.nullcontext()
