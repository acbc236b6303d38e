"""The checks that train a tiny model under the monitor, and compare what it logs with torch."""

from __future__ import annotations

import contextlib
import math
import tempfile
import warnings
from collections.abc import Iterator

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from shardscope.core.report import Report
from shardscope.doctor.findings import FAILED, OK, REPORT, Finding, quiet_monitor
from shardscope.exchange import interfaces
from shardscope.group import ProcessGroup
from shardscope.monitor import watch

TIMEOUT = 20.0
_WIDTH = 64


class _Run:
    """The model returns its input, so that the norm of its output is known."""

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
            quiet_monitor(),
            watch(
                self.model,
                self.optimizer,
                logdir=folder,
                group=ProcessGroup(dp_degree=ranks) if ranks > 1 else None,
                on_report=self._reports.append,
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
    """On the CPU, as the monitor's own exchange is. Only rank 0 gets the merged values."""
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
