"""The Triton kernel without a GPU: interpreted, compiled, and launched on an idle driver."""

import functools
import os
import subprocess
import sys

import pytest
import torch

from shardscope_hooks import columns as c
from shardscope_hooks.attention import edits, fused
from shardscope_hooks.attention.logits import Window
from shardscope_hooks.kernels import self_check
from support import fused_attention
from support.kernels import (
    CPU,
    DTYPES,
    EVERYTHING,
    PLAIN,
    assert_finds_positions,
    assert_measures,
    assert_slot,
    workspace,
)

pytest.importorskip("triton")


def kernel_with(features, launches_directly=False):
    from shardscope_hooks.kernels.cuda import TritonKernel

    return TritonKernel(CPU, features, launches_directly=launches_directly)


def every_dtype_is_exact():
    for dtype in DTYPES:  # More than two blocks, and so two programs.
        assert_measures(kernel_with(PLAIN), dtype, size=36_000 // dtype.itemsize + 1)


def moments_and_histograms_are_exact():
    assert_measures(kernel_with(EVERYTHING), torch.bfloat16, size=9001)
    assert_measures(kernel_with(EVERYTHING), torch.float8_e4m3fn, size=18_001)


def positions_are_found_in_any_memory_order():
    assert_finds_positions(kernel_with(PLAIN), torch.bfloat16)
    assert_finds_positions(kernel_with(PLAIN), torch.float32)


def it_passes_its_own_check():
    kernel = kernel_with(PLAIN)
    kernel.fused_dtypes = [torch.bfloat16]
    self_check.check(kernel)


def a_batch_may_need_several_launches():
    from shardscope_hooks.kernels import cuda

    cuda._PROGRAMS_PER_BATCH, cuda._MAX_PROGRAMS = 5, 2
    kernel, tensors = kernel_with(PLAIN), [torch.randn(n) for n in (30_000, 5, 9000, 9001, 1)]
    out = workspace(kernel, len(tensors))
    kernel.measure_many(tensors, out, 0, True)
    for slot, tensor in zip(out.table, tensors, strict=True):
        assert_slot(slot, tensor)


def tiny_values_need_no_second_pass():
    from shardscope_hooks.kernels import cuda_programs

    careful_pass, verdicts = cuda_programs._careful_pass.fn, []

    def spy(*args):
        verdicts.append(bool(args[6]))
        return careful_pass(*args)

    cuda_programs._careful_pass.rewrite = lambda: spy
    kernel, x = kernel_with(PLAIN), torch.rand(4 * 4096) * 1e-24
    out = workspace(kernel)
    kernel.measure(x, out, 0)
    assert_slot(out.table[0], x, checksum=False)
    assert verdicts == [True, True]


def a_captured_launch_obeys_its_switch():
    kernel, x, switch = kernel_with(PLAIN), torch.randn(100), CPU.zeros()
    out = workspace(kernel)
    kernel.measure_if(switch, x, out, 0, None)
    assert out.table.isnan().all()
    kernel.measure_if(switch.fill_(1), x, out, 0, None)
    assert_slot(out.table[0], x, checksum=False)


def attention_of_any_form_is_exact():
    fused_attention.assert_reduces_any_form(kernel_with(PLAIN), calls=60)


def attention_passes_its_own_check_and_has_extreme_logits():
    self_check.check_attention(kernel_with(PLAIN))
    fused_attention.assert_reduces_extreme_logits(kernel_with(PLAIN))


def a_flex_mask_is_evaluated_in_parts():
    fused._FLEX_MASK_ELEMENTS = 30_000
    fused_attention.assert_reduces_flex_masks(kernel_with(PLAIN))


def attention_multiplies_only_the_tiles_that_it_may_see():
    from triton.runtime.interpreter import InterpreterBuilder

    dot, tiles = InterpreterBuilder.create_dot, []
    InterpreterBuilder.create_dot = lambda *args: tiles.append(1) or dot(*args)

    def tiles_of(call, switches=()):
        tiles.clear()
        kernel_with(PLAIN).reduce_attention(call, switches)
        return len(tiles)

    # There are 8 blocks of queries, each as long as 2 of the 16 tiles of keys.
    documents = torch.arange(1024)[None] // 256
    is_same = documents == documents.T
    call = functools.partial(fused_attention.causal_call, 1024)
    assert tiles_of(call(window=Window())) == 8 * 16
    assert tiles_of(call()) == 2 * sum(range(1, 9))
    assert tiles_of(call(window=Window(64, 0))) == 2 + 7 * 3
    assert tiles_of(call(changes=[edits.Documents(documents, documents)])) == 4 * (2 + 4)
    assert tiles_of(call(changes=[edits.Mask(is_same.tril())], window=Window())) == 4 * (2 + 4)
    off, on = CPU.zeros(), CPU.zeros() + 1
    assert tiles_of(call(), [off, off]) == tiles_of(call(), [off]) == 0
    assert tiles_of(call(), [off, on]) == tiles_of(call(), [on]) == tiles_of(call())


def a_direct_launch_gives_the_driver_what_the_jit_does():
    import idle_driver
    from shardscope_hooks.kernels import cuda_programs

    launches = []
    idle_driver.activate(lambda *args: launches.append(args))
    kernel, x = kernel_with(PLAIN, launches_directly=True), torch.randn(50_000)
    out = workspace(kernel)
    kernel.measure(x, out, 0)
    kernel.measure(x[1:2], out, 0)
    assert len(cuda_programs.measure.device_caches[0][0]) == 1
    cuda_programs.measure = None  # Only the first launch may need it.
    kernel.measure(x, out, 0)
    kernel.prepared(x)(x.data_ptr(), out, 0)
    by_jit, _, direct, shortest = launches
    assert shortest == direct
    profiler_hooks = slice(8, 11)
    for part in (slice(profiler_hooks.start), slice(profiler_hooks.stop, None)):
        assert direct[part] == by_jit[part]
    assert direct[-1][:2] == (x.data_ptr(), 50_000)
    assert out.table[0, c.COUNT].isnan()


@pytest.mark.parametrize(
    ("check", "is_interpreted"),
    [
        (every_dtype_is_exact, True),
        (moments_and_histograms_are_exact, True),
        (positions_are_found_in_any_memory_order, True),
        (it_passes_its_own_check, True),
        (a_batch_may_need_several_launches, True),
        (tiny_values_need_no_second_pass, True),
        (a_captured_launch_obeys_its_switch, True),
        (attention_of_any_form_is_exact, True),
        (attention_passes_its_own_check_and_has_extreme_logits, True),
        (a_flex_mask_is_evaluated_in_parts, True),
        (attention_multiplies_only_the_tiles_that_it_may_see, True),
        (a_direct_launch_gives_the_driver_what_the_jit_does, False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_in_a_process_of_its_own(check, is_interpreted):
    """Triton chooses its interpreter once, on import."""
    environment = {
        **os.environ,
        "TRITON_INTERPRET": str(int(is_interpreted)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    code = f"import test_triton; test_triton.{check.__name__}()"
    subprocess.run([sys.executable, "-W", "ignore", "-c", code], check=True, env=environment)


@pytest.mark.parametrize("dtype", ["fp32", "bf16", "fp16"])
def test_the_machine_code_is_lean_enough_for_memory_bandwidth(dtype):
    import machine_code

    code = machine_code.inspect(dtype)
    assert code.registers <= 48 and not code.spilled_bytes
    assert code.instructions <= 10
    assert code.loads_in_loop == 4


@pytest.mark.parametrize(
    ("dtype", "architecture", "extras"),
    [
        ("bf16", "sm_90", {"checksum": True}),
        ("fp8 e4m3", "sm_80", {}),
        ("bf16", "sm_80", {"checksum": True, "moments": True, "histogram": True}),
    ],
)
def test_other_variants_compile_to_wide_loads(dtype, architecture, extras):
    import machine_code

    code = machine_code.inspect(dtype, architecture, **extras)
    assert code.loads_in_loop and code.spilled_bytes <= 16


@pytest.mark.parametrize(
    ("target", "extras", "most_instructions"),
    [("sm_90", (), 15), ("sm_90", ["documents"], 21), ("sm_90", ["mask"], 23), ("sm_80", (), 18)],
)
def test_attention_runs_on_tensor_cores_and_stores_no_logit(target, extras, most_instructions):
    import machine_code

    code = machine_code.inspect_attention(torch.bfloat16, target, extras=extras)
    assert not (code.stores_in_loops or code.narrow_loads_in_loops or code.spilled_bytes)
    assert code.instructions <= most_instructions
    assert code.shared_bytes < 99 << 10  # The least that a GPU since Ampere has.
