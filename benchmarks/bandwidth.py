"""The kernels' time against one read of the tensor, and their accuracy against float64.

One read is ``x.sum()``, or on a GPU half of a plain copy if that is quicker.
"""

import time

import torch

from shardscope_hooks import columns as c
from shardscope_hooks import devices
from shardscope_hooks.buffers import DeviceBuffer
from shardscope_hooks.kernels.base import Features, Histogram
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.kernels.portable import NativeKernel

CUDA = torch.cuda.is_available()
DEVICE = devices.of(torch.device("cuda:0" if CUDA else "cpu"))
SIZES = (1 << 24, 1 << 26, 1 << 29) if CUDA else (1 << 22, 1 << 24, 1 << 26)
CALLS = 10 if CUDA else 1  # In a row, so that the wait for the device counts for little.


def measuring(kernel, checksum=False, histogram=None):
    """A function from a tensor to its slot."""
    out = DeviceBuffer(kernel, c.SLOT_WIDTH + c.MOMENT_WIDTH)
    slot = out.table[0]

    def measure(x):
        kernel.measure(x, out, 0, checksum, histogram)
        return slot

    return measure


def fused(**features):
    kernels = Kernels(Features(**features), print)
    kernels.prepare([DEVICE.where])
    return kernels.of(DEVICE.where)


def quickest(functions, x, rounds):
    """Each function's best time, with the functions taking turns."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            for _ in range(2):  # The second time finds the cache as the first has left it.
                start = time.perf_counter()
                for _ in range(CALLS):
                    function(x)
                DEVICE.synchronize()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def error(measure, x):
    slot, exact = measure(x).tolist(), x.double()
    norm = float(exact.square().sum().sqrt())
    mean_error = abs(slot[c.SUM] - float(exact.sum())) / (norm * len(x) ** 0.5)
    return max(abs(slot[c.SQUARES] ** 0.5 / norm - 1), mean_error)


def print_line(*cells):
    print("| " + " | ".join(cells) + " |")


def main():
    torch.set_num_threads(1)
    kernel = fused(checksums=True)
    contenders = {
        kernel.name: measuring(kernel),
        "With the checksum": measuring(kernel, checksum=True),
        "With moments": measuring(fused(moments=True)),
        "With a histogram": measuring(fused(histograms=True), histogram=Histogram(0, 1.0)),
        "The torch path": measuring(NativeKernel(DEVICE, Features())),
    }
    print()
    print_line(
        f"Against one read, on {torch.cuda.get_device_name() if CUDA else 'the CPU'}", *contenders
    )
    print("|---" * (1 + len(contenders)) + "|")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for size in SIZES:
            x = torch.randn(size, device=DEVICE.where).to(dtype)
            functions = [torch.sum, torch.empty_like(x).copy_, *contenders.values()]
            summing, copying, *times = quickest(functions, x, 10 if size < 1 << 25 else 3)
            read = min(summing, copying / 2) if CUDA else summing
            print_line(f"{dtype}, {size >> 20}M", *(f"{own / read:.2f}" for own in times))

    print(f"\n| The larger error of norm and mean, on 64M float32 | {kernel.name} |\n|---|---|")
    noise = torch.randn(1 << 26, device=DEVICE.where)
    inputs = {
        "noise": lambda: noise,
        "1 + noise / 100": lambda: 1 + noise / 100,
        "all 0.1": lambda: torch.full_like(noise, 0.1),
        "noise x 1e25": lambda: noise * 1e25,
        "noise x 1e-30": lambda: noise * 1e-30,
    }
    for name, make in inputs.items():
        print_line(name, f"{error(contenders[kernel.name], make()):.1e}")


if __name__ == "__main__":
    main()
