"""The kernels that are made of torch operations or compiled by numba."""

import math

import pytest
import torch

from memory_traffic import traffic_of
from shardscope_hooks import columns as c
from shardscope_hooks import devices
from shardscope_hooks.kernels import choice, cpu
from shardscope_hooks.kernels.base import Histogram
from shardscope_hooks.kernels.cpu import NumbaKernel
from shardscope_hooks.kernels.portable import NativeKernel, TorchKernel
from support.kernels import (
    CPU,
    DTYPES,
    EVERYTHING,
    PLAIN,
    assert_finds_positions,
    assert_measures,
    assert_slot,
    checksum_of,
    permuted_samples,
    samples,
    slot_of,
    workspace,
)
from support.loops import series, unit

META = devices.Device(torch.device("meta"))


def slot_on_device(kernel, tensor):
    slot = kernel(CPU, PLAIN)._slot_on_device(tensor)
    return torch.cat([slot, slot.new_full((2,), c.NOT_READ)])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", [TorchKernel, NumbaKernel])
def test_cpu_kernels(kernel, dtype):
    assert_measures(kernel(CPU, EVERYTHING), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_the_torch_path_of_other_devices(dtype):
    for tensor in samples(dtype):
        assert_slot(slot_on_device(TorchKernel, tensor), tensor, checksum=False)
    for tensor in permuted_samples(dtype):
        assert_slot(slot_on_device(TorchKernel, tensor), tensor, checksum=False)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kernel", [TorchKernel, NumbaKernel])
def test_positions_are_found_in_any_memory_order(kernel, dtype):
    assert_finds_positions(kernel(CPU, PLAIN), dtype)


def test_positions_are_found_on_several_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(cpu, "_ELEMENTS_PER_THREAD", 5000)
    assert_finds_positions(NumbaKernel(CPU, PLAIN), torch.bfloat16)


@pytest.mark.parametrize("kernel", [TorchKernel, NativeKernel])
def test_the_torch_path_never_reads_a_value_from_the_device(kernel):
    """On the meta device, any attempt to do so raises."""
    kernel = kernel(META, EVERYTHING)
    out = workspace(kernel)
    kernel.measure(torch.empty(1 << 20, device="meta"), out, 0, True, Histogram(0, out.table[0, 0]))
    with pytest.raises(RuntimeError):
        out.table.sum().item()


def large(dtype):
    noise = torch.randn(256 * 4096 + 17, generator=torch.Generator().manual_seed(0))
    noise[::5] = 0
    return noise.to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("spikes", [[], [8e23], [math.nan, math.inf, -math.inf, -1e30]], ids=str)
def test_native_reductions_are_exact_with_a_few_odd_values(dtype, spikes):
    x = large(dtype)
    x[9 : 9 + 50_000 * len(spikes) : 50_000] = torch.tensor(spikes).to(dtype)
    assert_slot(slot_on_device(NativeKernel, x), x, checksum=False)
    x[-3] = math.inf if not spikes else 0  # It is in none of the whole rows.
    for tensor in (x, x[:-17].view(-1, 64).T):
        assert_slot(slot_on_device(NativeKernel, tensor), tensor, checksum=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_native_reductions_read_a_large_tensor_at_most_six_times(dtype):
    assert 4 <= traffic_of(NativeKernel, dtype).reads <= 6 < traffic_of(TorchKernel, dtype).reads


class NativeOnCpu(NativeKernel):
    def measure(self, tensor, out, slot, checksum=False, histogram=None):
        out.table[slot, : c.INDEX + 1] = self._slot_on_device(tensor.detach())


@pytest.mark.parametrize("factor", [1e25, 1e-30, math.nan])
def test_what_native_reductions_cannot_know_is_absent_once_and_then_exact(
    watch, reports, monkeypatch, caplog, factor
):
    monkeypatch.setattr(choice, "fused_kernels", lambda *given: [NativeOnCpu(*given)])
    x = large(torch.float32) * factor
    with watch(unit()[0], stats=["norm", "nan_count"]) as monitor:
        for _ in range(2):
            monitor.observe("x", x)
            monitor.step()
            monitor.flush()
    norms, counts = (series(reports, f"activation.{stat}/x") for stat in ("norm", "nan_count"))
    assert counts == [None, x.isnan().sum()]
    assert norms[1] == pytest.approx(float(x.double().norm()), rel=1e-6, abs=0, nan_ok=True)
    assert repr(norms[0]) == ("nan" if math.isnan(factor) else "None")
    assert "slower path that knows both" in caplog.text


@pytest.mark.parametrize("kernel", [TorchKernel, NumbaKernel])
def test_a_large_tensor_is_summed_accurately_on_several_threads(kernel, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    x, kernel = torch.full([2**25], 0.1), kernel(CPU, PLAIN)
    slot = slot_of(kernel, x, checksum=True)
    kernel.close()
    assert slot[c.SQUARES].sqrt().item() == pytest.approx(579.26188, rel=1e-6)
    assert (slot[c.COUNT], slot[c.CHECKSUM]) == (2**25, checksum_of(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_any_flipped_bit_changes_the_checksum(dtype):
    x, checksums = torch.randn(3).to(dtype), set()
    for bit in range(-1, 8 * x.nbytes):
        flipped = x.clone()
        flipped.view(torch.uint8)[bit // 8] ^= (1 << bit % 8) * (bit >= 0)
        checksums.add(slot_of(NumbaKernel(CPU, PLAIN), flipped, checksum=True)[c.CHECKSUM].item())
    assert len(checksums) == 8 * x.nbytes + 1


@pytest.mark.parametrize("fault", ["squares", "checksum", "moments", "histogram", "batch", "fp8"])
def test_a_kernel_with_any_wrong_variant_gives_way_to_the_next(monkeypatch, fault):
    class Wrong(NumbaKernel):
        def measure(self, tensor, out, slot, checksum=False, histogram=None):
            super().measure(tensor, out, slot, checksum, histogram)
            if fault == "squares" or (fault == "fp8" and tensor.itemsize == 1):
                out.table[slot, c.SQUARES] *= 1.001
            elif fault == "moments":
                out.table[slot, -1] *= 1.001
            elif fault == "checksum" and checksum:
                out.table[slot, c.CHECKSUM] += 1
            elif fault == "histogram" and histogram:
                out.bins[histogram.number, 3] += 1

        def measure_many(self, tensors, out, slot, checksum):
            if fault != "batch" or checksum:  # The variant of the weights' gradients.
                super().measure_many(tensors, out, slot, checksum)

    def chosen(*classes):
        monkeypatch.setattr(choice, "fused_kernels", lambda *given: [k(*given) for k in classes])
        warnings = []
        kernels = choice.Kernels(EVERYTHING, warnings.append)
        kernels.prepare([CPU.where])
        return type(kernels.of(CPU.where)), len(warnings)

    assert chosen(Wrong, NumbaKernel) == (NumbaKernel, 0)
    assert chosen(Wrong) == (TorchKernel, 1)
