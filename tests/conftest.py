import os
import socket
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")
os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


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


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
