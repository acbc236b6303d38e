"""The kernels' time against one ``x.sum()``, and their accuracy against float64."""

import time

import torch

from shardscope_hooks import columns as c
from shardscope_hooks.kernels.choice import Kernels
from shardscope_hooks.kernels.portable import TorchKernel

DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def quickest(functions, rounds=30):
    """Each function's best time, with the functions taking turns."""
    best = [float("inf")] * len(functions)
    for _ in range(rounds):
        for index, function in enumerate(functions):
            for _ in range(2):  # The second call finds the cache as its own first call left it.
                start = time.perf_counter()
                function()
                if DEVICE.type == "cuda":
                    torch.cuda.synchronize()
                best[index] = min(best[index], time.perf_counter() - start)
    return best


def speed(fused, table, dtype, size):
    x = torch.randn(size, device=DEVICE).to(dtype)
    plain, *others = quickest(
        [
            x.sum,
            lambda: fused.measure(x, table, 0, False),
            lambda: fused.measure(x, table, 0, True),
            lambda: TorchKernel().measure(x, table, 0, False),
        ],
        rounds=30 if size < 1 << 25 else 5,
    )
    print(f"{dtype!s:16}{size >> 20:7}M" + "".join(f"{other / plain:16.2f}" for other in others))


def error(kernel, table, x):
    kernel.measure(x, table, 0, False)
    row, exact = table[0].tolist(), x.double()
    norm = float(exact.square().sum().sqrt())
    mean_error = abs(row[c.SUM] - float(exact.sum())) / (norm * len(x) ** 0.5)
    return max(abs(row[c.SQUARES] ** 0.5 / norm - 1), mean_error)


def main():
    torch.set_num_threads(1)
    kernels = Kernels(moments=False, histograms=False, warn=print)
    kernels.prepare([DEVICE])
    fused, table = kernels[DEVICE], torch.zeros(1, c.SLOT_WIDTH, dtype=torch.float64, device=DEVICE)
    print(f"\nTime against x.sum(), on {DEVICE}")
    print(f"{'':24}{fused.name:>16}{'with checksum':>16}{'torch path':>16}")
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for size in (1 << 22, 1 << 24, 1 << 26):
            speed(fused, table, dtype, size)

    print(
        f"\nThe larger error of norm and mean, on 64M float32 elements\n"
        f"{'':24}{fused.name:>16}{'torch path':>16}"
    )
    noise = torch.randn(1 << 26, device=DEVICE)
    inputs = {
        "noise": lambda: noise,
        "1 + noise / 100": lambda: 1 + noise / 100,
        "all 0.1": lambda: torch.full_like(noise, 0.1),
        "noise x 1e25": lambda: noise * 1e25,
        "noise x 1e-30": lambda: noise * 1e-30,
    }
    for name, make in inputs.items():
        x = make()
        print(f"{name:24}" + "".join(f"{error(k, table, x):16.1e}" for k in (fused, TorchKernel())))


if __name__ == "__main__":
    main()
