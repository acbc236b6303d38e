"""``shardscope doctor``: each check is one line, and one that fails says what to fix."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import socket
from collections.abc import Callable

import torch

import shardscope
from shardscope.doctor import training
from shardscope.doctor.cluster import Cluster
from shardscope.doctor.findings import FAILED, OK, REPORT, Check, Finding, lines_of
from shardscope.doctor.kernel import KernelChecks

_PACKAGES = ("torch", "numpy", "tensorboard", "triton", "numba")
_FRAMEWORKS = ("megatron-core", "transformer-engine", "deepspeed", "transformers")
_WRITABLE_FOLDER = f"set TMPDIR to a writable folder, or {REPORT}"
_FREE_MEMORY = "it needs 1 GiB on the device; stop what else is using it"


def examine(say: Callable[[str], None]) -> int:
    """Returns the exit status: 0, or 1 if a check has failed on any rank."""
    cluster = Cluster()
    where = _own_device()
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
        for line in lines_of(check.name, finding):
            say(line)
    kernel.close()
    failures = cluster.total(failures)
    if not cluster.rank:
        say(f"Checks that failed: {failures}" if failures else "All is well.")
    return 1 if failures else 0


def _checks(where: torch.device, kernel: KernelChecks, cluster: Cluster) -> list[Check]:
    checks = [
        Check("versions", _versions, REPORT),
        Check("device", functools.partial(_describe, where), "see whether nvidia-smi works"),
        Check("kernel", kernel.self_check, REPORT),
        Check("bandwidth", kernel.bandwidth, _FREE_MEMORY),
        Check("launch", kernel.launch, REPORT),
        Check("step", functools.partial(training.eager_steps, where), _WRITABLE_FOLDER),
    ]
    if where.type == "cuda":
        fix = "only the Triton kernel measures inside graphs, so mend that first"
        checks.append(Check("CUDA graph", functools.partial(training.graph_replay, where), fix))
    if cluster.size > 1:
        checks.append(Check("connections", cluster.check, cluster.FIX))
    return checks


def _own_device() -> torch.device:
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
