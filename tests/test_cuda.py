"""What only a real GPU can show. These are skipped without one."""

import pytest
import torch
import torch.distributed as dist

from shardscope.cli import main
from shardscope_hooks import devices
from shardscope_hooks.kernels import choice, self_check
from shardscope_hooks.kernels.portable import NativeKernel
from support import fused_attention
from support.graphs import batches, build, eager_steps, loss_of
from support.kernels import (
    DTYPES,
    EVERYTHING,
    PLAIN,
    assert_measures,
    assert_slot,
    slot_of,
    workspace,
)
from support.reference import assert_matches, read_scalars

pytestmark = pytest.mark.parametrize("gpu", ["cuda"], indirect=True)


def triton_kernel(gpu, features=PLAIN):
    return next(choice.fused_kernels(devices.of(gpu.where), features))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("features", [PLAIN, EVERYTHING], ids=["plain", "everything"])
def test_the_triton_kernel(gpu, features, dtype):
    assert_measures(triton_kernel(gpu, features), dtype)


def test_it_passes_its_own_check_with_direct_launches_and_through_the_jit(gpu):
    kernels = list(choice.fused_kernels(devices.of(gpu.where), PLAIN))
    assert [kernel.launches_directly for kernel in kernels] == [True, False]
    for kernel in kernels:
        self_check.check(kernel)


def test_the_attention_kernel(gpu):
    kernel = triton_kernel(gpu)
    self_check.check_attention(kernel)
    fused_attention.assert_reduces_any_form(kernel, calls=12)  # Each is compiled on its own.
    fused_attention.assert_reduces_extreme_logits(kernel)
    fused_attention.assert_reduces_flex_masks(kernel)


def test_its_results_repeat(gpu):
    kernel, x = triton_kernel(gpu), torch.randn(1 << 26, device=gpu.where)
    out = workspace(kernel, 50, width=10)
    for slot in range(len(out.table)):
        kernel.measure(x, out, slot, True)
    assert (out.table == out.table[0]).all()
    assert_slot(out.table[0], x)


def test_it_reads_more_elements_than_an_int32_counts(gpu):
    x = torch.ones(2**31 + 5, dtype=torch.bfloat16, device=gpu.where)
    x[-1] = 3
    count, total, squares = slot_of(triton_kernel(gpu), x)[:3].tolist()
    assert (count, total, squares) == (len(x), len(x) + 2, len(x) + 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_native_reductions(gpu, dtype):
    x = torch.randn((1 << 22) + 3, device=gpu.where).to(dtype)
    x[77] = torch.nan
    with gpu.in_steps():
        slot = slot_of(NativeKernel(devices.of(gpu.where), PLAIN), x, checksum=True)
    assert_slot(slot, x)


def test_ddp_under_nccl_with_weights_that_come_to_the_gpu_after_watch(gpu, watch, tmp_path):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    (model, optimizer), data = build(), batches(gpu)
    try:
        with watch(model, optimizer):
            wrapped = torch.nn.parallel.DistributedDataParallel(model.to(gpu.where))
            for batch in data:
                optimizer.zero_grad()
                loss_of(wrapped, batch[0]).backward()
                optimizer.step()
    finally:
        dist.destroy_process_group()
    assert_matches(read_scalars(tmp_path), eager_steps())


def test_the_doctor_finds_nothing_wrong(gpu, capsys):
    assert main(["doctor"]) == 0
    assert "CUDA graph" in capsys.readouterr().out
