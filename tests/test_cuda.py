"""What only a GPU can show. These are skipped without one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope_hooks import columns as c
from support.reference import Reference, assert_matches, read_scalars
from test_kernels import DTYPES, assert_measures

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def kernel():
    from shardscope_hooks.kernels.cuda import TritonKernel

    return TritonKernel()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_triton_kernel(kernel, dtype):
    assert_measures(kernel, dtype, torch.device("cuda"))


def test_its_results_repeat(kernel):
    x = torch.randn(1 << 26, device="cuda")
    table = torch.zeros(50, c.SLOT_WIDTH, dtype=torch.float64, device="cuda")
    for slot in range(len(table)):
        kernel.measure(x, table, slot, True)
    assert (table == table[0]).all()


def test_a_step_on_a_side_stream_under_nccl_is_exact_and_never_synchronises(tmp_path):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    models = [
        nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8)).cuda() for _ in range(2)
    ]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [torch.optim.SGD(model.parameters(), 0.01) for model in models]
    x, stream, expected = (
        torch.randn(32, 64, device="cuda"),
        torch.cuda.Stream(),
        Reference(models[1]),
    )
    torch.cuda.synchronize()
    try:
        with shardscope.watch(models[0], optimizers[0], logdir=tmp_path, strict=True):
            torch.cuda.set_sync_debug_mode("error")
            with torch.cuda.stream(stream):
                models[0](x).square().sum().backward()
                optimizers[0].step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        dist.destroy_process_group()
    models[1](x).square().sum().backward()
    expected.step(optimizers[1])
    assert_matches(
        read_scalars(tmp_path), {1: {key: x.cpu() for key, x in expected.steps[1].items()}}
    )
