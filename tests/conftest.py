import contextlib
import importlib
import os
import socket
import sys
import warnings

import pytest
import torch
from hypothesis import HealthCheck, settings

import shardscope
from support import real_gpu, simulated_gpu
from support.ranks import OWN_MODULES, Ranks
from support.warm_up import warm_up

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
os.environ.pop("SHARDSCOPE_NOTIFY", None)


@pytest.fixture(autouse=True)
def _own_warnings_are_errors():
    warnings.filterwarnings("error", module=OWN_MODULES)


def pytest_collection():
    """The same for what importing the library warns of."""
    warnings.filterwarnings("error", module=OWN_MODULES)
    importlib.import_module("shardscope.monitor")


def pytest_collection_finish():
    warm_up()


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.fixture
def reports():
    return []


@pytest.fixture
def watch(tmp_path, reports):
    """``shardscope.watch``, which fills ``reports`` and raises its own faults."""

    def start(*args, **options):
        defaults = {"logdir": tmp_path, "on_report": reports.append, "strict": True}
        return shardscope.watch(*args, **defaults | options)

    return start


@pytest.fixture(scope="session")
def ranks():
    pool = Ranks("torch.distributed.fsdp", "torch.distributed.tensor.parallel")
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def megatron_ranks():
    """Apart from the others, because running Megatron on a CPU patches torch for good."""
    pool = Ranks("megatron_gpt")
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def pretrain_ranks():
    """With Megatron-LM's training loop."""
    pool = Ranks("support.megatron_lm")
    yield pool
    pool.close()


@pytest.fixture
def free_port():
    """Below the ports that the system hands out, which other ranks could take before it is used."""
    for port in range(20000 + os.getpid() % 500 * 20, 32000):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("no port is free")


def pytest_itemcollected(item):
    if "simulated" in item.fixturenames:
        item.add_marker("simulated")


@pytest.fixture(params=[pytest.param("simulated", marks=pytest.mark.simulated), "cuda"])
def gpu(request):
    """A real GPU where there is one, and the simulated one everywhere."""
    if request.param == "cuda":
        if not torch.cuda.is_available():
            pytest.skip("there is no GPU")
        yield real_gpu.RealGpu()
    else:
        yield request.getfixturevalue("simulated")


@pytest.fixture
def simulated(monkeypatch):
    with simulated_gpu.installed(monkeypatch) as gpu:
        yield gpu
