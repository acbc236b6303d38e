"""``shardscope doctor``, which checks that a machine or a cluster is ready for the monitor.

A *check* gives a *finding*: ok, a note that something could be quicker, or a failure with its fix.
:func:`examine` runs the checks of ``checks`` and prints one line for each.
"""

from __future__ import annotations

import contextlib
import datetime
import functools
import importlib.metadata
import os
import platform
import socket
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import shardscope
from shardscope.core.waiting import wait_until
from shardscope.doctor import checks
from shardscope.doctor.checks import FAILED, OK, REPORT, Check, Finding, KernelChecks
from shardscope.exchange import private

_PACKAGES = ("torch", "numpy", "tensorboard", "triton", "numba")
_FRAMEWORKS = ("megatron-core", "transformer-engine", "deepspeed", "transformers")
_WRITABLE_FOLDER = f"set TMPDIR to a writable folder, or {REPORT}"
_FREE_MEMORY = "it needs 1 GiB on the device; stop what else is using it"


def examine(say: Callable[[str], None]) -> int:
    """Run all checks, and return the exit status: 0, or 1 if one has failed on any rank."""
    cluster = Cluster()
    where = _local_device()
    kernel = KernelChecks(where)
    failures = 0
    for check in _checks(where, kernel, cluster):
        finding = check.finding()
        if finding.status == FAILED:
            failures += 1
        if cluster.rank:  # The other ranks speak only of what fails.
            if finding.status != FAILED:
                continue
            finding = finding._replace(text=f"rank {cluster.rank}: {finding.text}")
        say(f"{finding.status:8}{check.name:13}{finding.text}")
        if finding.fix:
            say(f"{'':21}fix: {finding.fix}")
    kernel.close()
    failures = cluster.total(failures)
    if not cluster.rank:
        say(f"Checks that failed: {failures}" if failures else "All is well.")
    return 1 if failures else 0


def _checks(where: torch.device, kernel: KernelChecks, cluster: Cluster) -> list[Check]:
    chosen = [
        Check("versions", _versions, REPORT),
        Check("device", functools.partial(_describe, where), "see whether nvidia-smi works"),
        Check("kernel", kernel.self_check, REPORT),
        Check("bandwidth", kernel.bandwidth, _FREE_MEMORY),
        Check("launch", kernel.launch, REPORT),
        Check("step", functools.partial(checks.eager_steps, where), _WRITABLE_FOLDER),
    ]
    if where.type == "cuda":
        fix = "only the Triton kernel measures inside graphs, so mend that first"
        chosen.append(Check("CUDA graph", functools.partial(checks.graph_replay, where), fix))
    if cluster.size > 1:
        chosen.append(Check("connections", cluster.check, cluster.FIX))
    return chosen


def _local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def _versions() -> Finding:
    found = [f"shardscope {shardscope.__version__}", f"Python {platform.python_version()}"]
    for name in (*_PACKAGES, *_FRAMEWORKS):
        try:
            found.append(f"{name} {importlib.metadata.version(name)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    return Finding(OK, ", ".join(found))


def _describe(where: torch.device) -> Finding:
    host = socket.gethostname()
    if where.type == "cpu":
        why = "it sees no GPU" if torch.backends.cuda.is_built() else "it is built without CUDA"  # type: ignore[no-untyped-call]
        return Finding(OK, f"the CPU of {host}; torch uses that, as {why}")
    torch.cuda.set_device(where)
    major, minor = torch.cuda.get_device_capability(where)
    return Finding(OK, f"{torch.cuda.get_device_name(where)} (sm_{major}{minor}) of {host}")


class Cluster:
    """The ranks that torchrun has started the doctor on, or this process alone."""

    FIX = (
        "start the same command on every node, and set GLOO_SOCKET_IFNAME to an interface on which"
        " the nodes reach each other, with no firewall between their ports"
    )

    def __init__(self) -> None:
        is_launched = "RANK" in os.environ and "MASTER_ADDR" in os.environ
        self.rank = int(os.environ["RANK"]) if is_launched else 0
        self.size = int(os.environ.get("WORLD_SIZE", 1)) if is_launched else 1
        self._store: Any = None

    def check(self) -> Finding:
        timeout = datetime.timedelta(seconds=checks.TIMEOUT)
        store, _, _ = next(dist.rendezvous("env://", timeout=timeout))  # type: ignore[attr-defined,unused-ignore]
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = dist.PrefixStore(f"shardscope doctor/{attempt}", store)
        # A real backend would connect on its own terms, and it is the monitor's that are in doubt.
        private.init_without_backend(self._store, self.rank, self.size)
        try:
            return checks.connections()
        finally:
            dist.destroy_process_group()

    def total(self, failures: int) -> int:
        """Add up the failures of the ranks that answer in time. Each rank waits for the others,
        since torchrun would stop them at its exit.
        """
        store = self._store
        if store is None:
            return failures
        with contextlib.suppress(RuntimeError):  # The store's host is gone.
            store.add("failures", failures)
            store.add("answered", 1)
            wait_until(lambda: store.add("answered", 0) == self.size, checks.TIMEOUT / 2)
            failures = store.add("failures", 0)
            store.add("leaving", 1)
            if not self.rank:  # It may be the host.
                wait_until(lambda: store.add("leaving", 0) == self.size, 2.0)
        return failures
