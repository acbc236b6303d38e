"""The checks of ``shardscope doctor``, and what they find.

The kernel checks show that a device's kernel is right, and time it. The others train a tiny model
under the monitor, and compare what it logs with known values.
"""

from __future__ import annotations

import contextlib
import logging
import math
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shardscope.core.messages import logger
from shardscope.core.report import Report
from shardscope.exchange import interfaces
from shardscope.group import ProcessGroup
from shardscope.monitor import watch
from shardscope_hooks import fields
from shardscope_hooks.buffers import DeviceBuffer
from shardscope_hooks.kernels.base import Features
from shardscope_hooks.kernels.choice import Kernels

OK, NOTE, FAILED = "ok", "note", "FAILED"
REPORT = "report this, with the versions above"
"""The fix for what can only be a fault of the monitor's."""
TIMEOUT = 20.0

_WIDTH = 64
_LAUNCHES = 200
_SLOW_KERNEL = 1.0
"""The kernel's time over that of a copy, which moves twice the bytes, above which it is slow."""
_SLOW_LAUNCH = 5.0
"""A launch's time over that of a tiny torch operation on a GPU, above which it is slow."""
_NUMBA_FIX = "install a numba that fits this numpy: pip install -U numba"
_COMPILER_FIX = (
    "Triton needs a C compiler on PATH (or CC=), Python's headers, and a writable TRITON_CACHE_DIR;"
    " install the version of triton that this torch asks for"
)


class Finding(NamedTuple):
    status: str
    """``OK``, ``FAILED``, or ``NOTE`` for something that works but could be quicker."""
    text: str
    fix: str = ""


class Check(NamedTuple):
    name: str
    run: Callable[[], Finding]
    fix: str
    """The advice to give if ``run`` raises."""

    def finding(self) -> Finding:
        try:
            return self.run()
        except Exception as error:
            return Finding(FAILED, _in_one_line(error), self.fix)


def _in_one_line(error: Exception) -> str:
    first_line, _, _ = str(error).strip().partition("\n")
    return f"{type(error).__name__}: {first_line}"


class KernelChecks:
    def __init__(self, where: torch.device) -> None:
        self._where = where
        self._kernels = Kernels(Features(checksums=True, attention=True), warn=lambda text: None)

    def self_check(self) -> Finding:
        self._kernels.prepare([self._where])
        kernel, is_cpu = self._kernels.of(self._where), self._where.type == "cpu"
        failure = (self._kernels.attention_failures | self._kernels.failures).get(self._where)
        if failure is not None:
            fix = _NUMBA_FIX if is_cpu else _COMPILER_FIX
            return Finding(FAILED, f"the fused kernel fails: {_in_one_line(failure)}", fix)
        if not kernel.fused_dtypes:
            fix = 'pip install "shardscope[cpu]"' if is_cpu else "pip install triton"
            return Finding(NOTE, "there is no fused kernel, so the slower torch path is used", fix)
        count = len(kernel.fused_dtypes)
        return Finding(OK, f"{kernel.name} agrees with the torch path on {count} dtypes")

    def bandwidth(self) -> Finding:
        elements = 1 << (28 if self._where.type == "cuda" else 24)
        source = torch.ones(elements, dtype=torch.bfloat16, device=self._where)
        target, buffer = torch.empty_like(source), self._buffer()
        kernel_time = self._seconds(lambda: buffer.kernel.measure(source, buffer, 0), calls=5)
        copy_time = self._seconds(lambda: target.copy_(source), calls=5)
        speed = source.nbytes / kernel_time / 1e9
        text = (
            f"{speed:,.0f} GB/s on {source.nbytes >> 20} MiB of bf16, in"
            f" {kernel_time / copy_time:.2f} of the time of a plain copy"
        )
        if self._where.type == "cuda" and kernel_time > _SLOW_KERNEL * copy_time:
            return Finding(NOTE, text, "measure less, with include= or every={kind: n}")
        return Finding(OK, text)

    def launch(self) -> Finding:
        tiny, buffer = torch.ones(64, device=self._where), self._buffer()
        prepared, address = buffer.kernel.prepared(tiny), tiny.data_ptr()

        def launch() -> None:
            if prepared is None:
                buffer.kernel.measure(tiny, buffer, 0)
            else:
                prepared(address, buffer, 0)

        launch_time = self._seconds(launch, _LAUNCHES)
        torch_time = self._seconds(tiny.neg_, _LAUNCHES)
        text = (
            f"{launch_time * 1e6:.1f} us, or {launch_time / torch_time:.1f} tiny torch operations"
        )
        if not getattr(buffer.kernel, "launches_directly", True):
            fix = "with this Triton, each launch goes through its JIT; use 3.3 or later"
            return Finding(NOTE, text, fix)
        if self._where.type == "cuda" and launch_time > _SLOW_LAUNCH * torch_time:
            return Finding(NOTE, text, "hook fewer modules, with include=")
        return Finding(OK, text)

    def close(self) -> None:
        self._kernels.close()

    def _buffer(self) -> DeviceBuffer:
        width = fields.scalar_fields(moments=False).slot_width
        return DeviceBuffer(self._kernels.of(self._where), width)

    def _seconds(self, work: Callable[[], object], calls: int) -> float:
        """Time one call of ``work``, in the best of three rounds."""
        device, best = self._kernels.of(self._where).device, float("inf")
        for _ in range(3):
            device.synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            device.synchronize()
            best = min(best, (time.perf_counter() - start) / calls)
        return best


class _Run:
    """A tiny training run. Its model is the identity, so that the norm of its output is known."""

    def __init__(self, where: torch.device) -> None:
        self.model = nn.Linear(_WIDTH, _WIDTH, bias=False, device=where)
        nn.init.eye_(self.model.weight)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.0)
        self.batch = torch.ones(1, _WIDTH, device=where)
        self._reports: list[Report] = []

    @contextlib.contextmanager
    def watched(self, ranks: int = 1) -> Iterator[None]:
        with (
            tempfile.TemporaryDirectory() as folder,
            _quiet_monitor(),
            watch(
                self.model,
                self.optimizer,
                logdir=folder,
                group=ProcessGroup(dp_degree=ranks) if ranks > 1 else None,
                on_report=self._reports.append,
                notify=False,
                timeout=TIMEOUT,
                strict=True,
            ),
        ):
            yield

    def step(self) -> None:
        self.optimizer.zero_grad()
        self.model(self.batch).sum().backward()
        self.optimizer.step()

    def verdict(self, expected: list[float], success: str) -> Finding:
        logged = [report.scalars().get("activation.norm/(root)", 0.0) for report in self._reports]
        if len(logged) == len(expected) and np.allclose(logged, expected, rtol=1e-5, atol=0):
            return Finding(OK, success)
        return Finding(FAILED, f"the norms of the steps were {logged}, not {expected}", REPORT)


@contextlib.contextmanager
def _no_host_sync(where: torch.device) -> Iterator[None]:
    if where.type != "cuda":
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # That the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def eager_steps(where: torch.device) -> Finding:
    run = _Run(where)
    with run.watched(), _no_host_sync(where):
        for value in (1, 2):
            run.batch.fill_(value)
            run.step()
    how = ", with no host sync" if where.type == "cuda" else ""
    return run.verdict([8.0, 16.0], f"two steps are logged exactly{how}")


def graph_replay(where: torch.device) -> Finding:
    run, graph, stream = _Run(where), torch.cuda.CUDAGraph(), torch.cuda.Stream()  # type: ignore[no-untyped-call]
    with run.watched():
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            run.step()
        with torch.cuda.graph(graph, stream=stream):
            run.step()
        with _no_host_sync(where):
            for value in (2, 3):
                run.batch.fill_(value)
                graph.replay()
    return run.verdict([8.0, 16.0, 24.0], "two replays of a whole step are logged exactly")


def connections() -> Finding:
    """Merge a step across all ranks, on the CPU as the monitor does. Rank 0 checks the result."""
    rank, size = dist.get_rank(), dist.get_world_size()
    run = _Run(torch.device("cpu"))
    run.batch.fill_(rank + 1)
    with run.watched(size):
        run.step()
    success = f"{size} ranks merged a step over {interfaces.choose()}"
    if rank:
        return Finding(OK, success)
    squares = sum(value * value for value in range(1, size + 1))
    return run.verdict([math.sqrt(_WIDTH * squares)], success)


@contextlib.contextmanager
def _quiet_monitor() -> Iterator[None]:
    """Silence the monitor's log, since a check reports what matters itself."""
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
