import pytest
import torch
from hypothesis import HealthCheck, settings

from ranks import Ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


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
