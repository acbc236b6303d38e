"""Every kernel gives what float64 numpy gives."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from shardscope_hooks import columns as c
from shardscope_hooks.kernels import choice, portable
from shardscope_hooks.kernels.cpu import NumbaKernel
from shardscope_hooks.kernels.portable import TorchKernel

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float64,
]
CPU = torch.device("cpu")


def samples(dtype, size=40_001):
    """Ordinary, unaligned, tiny, extreme and non-finite values, and every bit pattern if it can."""
    noise = torch.randn(size, generator=torch.Generator().manual_seed(0))
    holes = noise.clone()
    holes[::3], holes[7], holes[size // 2], holes[-1] = 0, math.nan, math.inf, -math.inf
    values = [noise, -noise.abs() - 1, noise[:1], noise * 1e25, noise * 1e-30, holes, noise * 0]
    tensors = [value.to(dtype) for value in [*values, noise * math.nan]]
    tensors.append(tensors[0][1:])
    if dtype.itemsize <= 2:
        patterns = torch.arange(256**dtype.itemsize)
        tensors.append(patterns.to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(dtype))
    return tensors


def checksum_of(tensor):
    words = (
        tensor.cpu().view(torch.uint8).numpy().view(f"u{min(tensor.itemsize, 4)}").astype(np.uint32)
    )
    factors = c.FIRST_FACTOR + np.arange(len(words), dtype=np.uint32) * c.FACTOR_STEP
    mixed = (words ^ words >> c.MIX_SHIFT) * factors
    return (mixed ^ mixed >> c.MIX_SHIFT).sum(dtype=np.uint32)


def assert_slot(slot, tensor, checksum=True):
    x, slot = tensor.cpu().double().numpy(), slot.cpu().numpy()
    finite = x[np.isfinite(x)]
    exact = {
        c.COUNT: len(x),
        c.NANS: np.isnan(x).sum(),
        c.POSINFS: np.isposinf(x).sum(),
        c.NEGINFS: np.isneginf(x).sum(),
        c.ZEROS: (x == 0).sum(),
        c.CHECKSUM: checksum_of(tensor) if checksum else 0,
        c.MAX: finite.max(initial=-np.inf),
        c.NEGMIN: -finite.min(initial=np.inf),
    }
    assert {column: slot[column] for column in exact} == exact
    squares = np.square(finite).sum()
    assert slot[c.SQUARES] == pytest.approx(squares, rel=1e-6, abs=0)
    assert abs(slot[c.SUM] - finite.sum()) <= 1e-6 * math.sqrt(squares * len(x))


def assert_measures(kernel, dtype, device=CPU):
    tensors = [tensor.to(device) for tensor in samples(dtype)]
    table = torch.full(
        (len(tensors) + 1, c.SLOT_WIDTH), math.nan, dtype=torch.float64, device=device
    )
    kernel.measure_many(tensors, table, 1, True)
    for slot, tensor in zip(table[1:], tensors, strict=True):
        assert_slot(slot, tensor)
        kernel.measure(tensor, table, 0, False)
        assert_slot(table[0], tensor, checksum=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", [TorchKernel, NumbaKernel])
def test_cpu_kernels(kernel, dtype):
    assert_measures(kernel(), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_torch_path_of_other_devices(dtype):
    for tensor in samples(dtype):
        assert_slot(portable.branchless(tensor), tensor, checksum=False)


def test_the_torch_path_never_reads_a_value_from_the_device():
    """On the meta device, any attempt to do so raises."""
    x, table = torch.empty(9, device="meta"), torch.empty(1, 15, dtype=torch.float64, device="meta")
    kernel, bins = TorchKernel(), table.new_empty(c.HISTOGRAM_WIDTH)
    kernel.measure(x, table, 0, True)
    kernel.add_moments(x, table, 0)
    kernel.add_histogram(x, bins, table[0, 0])
    with pytest.raises(RuntimeError):
        table.sum().item()


@pytest.mark.parametrize("kernel", [TorchKernel, NumbaKernel])
def test_a_large_tensor_is_summed_accurately_on_several_threads(kernel, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x, table, kernel = (
        torch.full([2**25], 0.1),
        torch.zeros(1, c.SLOT_WIDTH, dtype=torch.float64),
        kernel(),
    )
    kernel.measure(x, table, 0, True)
    kernel.close()
    assert table[0, c.SQUARES].sqrt().item() == pytest.approx(579.26188, rel=1e-6)
    assert (table[0, c.COUNT], table[0, c.CHECKSUM]) == (2**25, checksum_of(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_any_flipped_bit_changes_the_checksum(dtype):
    x, table = torch.randn(3).to(dtype), torch.zeros(1, c.SLOT_WIDTH, dtype=torch.float64)
    checksums = set()
    for bit in range(-1, 8 * x.nbytes):
        flipped = x.clone()
        flipped.view(torch.uint8)[bit // 8] ^= (1 << bit % 8) * (bit >= 0)
        NumbaKernel().measure(flipped, table, 0, True)
        checksums.add(table[0, c.CHECKSUM].item())
    assert len(checksums) == 8 * x.nbytes + 1


def test_a_kernel_that_disagrees_steps_aside_with_a_warning(monkeypatch):
    class Wrong(TorchKernel):
        def measure(self, tensor, table, slot, checksum):
            super().measure(tensor, table, slot, checksum)
            table[slot, c.SQUARES] *= 1.001

    warnings = []
    monkeypatch.setattr(choice, "_fused_kernel", lambda device: Wrong())
    kernels = choice.Kernels(moments=False, histograms=False, warn=warnings.append)
    kernels.prepare([CPU])
    assert type(kernels[CPU]) is TorchKernel and "disagrees" in warnings[0]


def interpret():
    from shardscope_hooks.kernels import cuda, cuda_programs

    for dtype in DTYPES:
        assert_measures(cuda.TritonKernel(), dtype)
    choice.check(cuda.TritonKernel(), CPU, moments=False, histograms=False)
    # More blocks than a program adds up in one run, and more tensors than one launch takes.
    cuda._ELEMENTS_PER_PROGRAM, cuda._SCRATCH_PROGRAMS = 20 * cuda_programs.BLOCK.value, 2
    kernel = cuda.TritonKernel()
    scratch = (
        torch.empty(c.SLOT_WIDTH, 8192, dtype=torch.float64),
        torch.zeros(8192, dtype=torch.int32),
    )
    kernel._scratch_for = lambda table: scratch
    assert_measures(kernel, torch.float32)


def compile_for(architecture):
    import triton
    from triton.backends.compiler import GPUTarget

    from shardscope_hooks.kernels import cuda_programs as programs

    # Triton reads annotations to type the arguments of a launch.
    target = GPUTarget("cuda", architecture, 32)
    one, table = programs.measure_one, torch.empty(1, dtype=torch.float64)
    backend = triton.compiler.make_backend(target)
    bind = triton.runtime.jit.create_function_from_signature(one.signature, one.params, backend)
    bound = bind(16, 1, table, 0, table, table.int(), ENCODING=0, ALIGNED=True, CHECKSUM=False)[1]
    assert [kind for kind, _ in bound[:6]] == ["i64", "i64", "*fp64", "i64", "*fp64", "*i32"]

    types = {"plan": "*i64", "table": "*fp64", "partials": "*fp64", "tickets": "*i32"}
    variants = [(programs.measure_one, encoding, False) for encoding in range(5)]
    for program, encoding, checksum in [*variants, (programs.measure_batch, 1, True)]:
        constants = {"ENCODING": encoding, "ALIGNED": True, "CHECKSUM": checksum}
        signature = {
            n: "constexpr" if n in constants else types.get(n, "i64") for n in program.arg_names
        }
        source = triton.compiler.ASTSource(program, signature, constants)
        kernel = triton.compile(source, target)
        assert (
            kernel.asm["cubin"] and "ld.global.v4" in kernel.asm["ptx"]
        )  # Its loads are vectorised.


@pytest.mark.parametrize("call", ["interpret()", "compile_for(80)", "compile_for(90)"])
def test_the_triton_kernel_without_a_gpu(call):
    """In a process of its own, since Triton chooses its interpreter once, on import."""
    pytest.importorskip("triton")
    environment = {**os.environ, "TRITON_INTERPRET": str(int(call == "interpret()"))}
    command = [sys.executable, "-W", "ignore", "-c", f"from test_kernels import *; {call}"]
    subprocess.run(command, check=True, env=environment, cwd=os.path.dirname(__file__))
