"""Time added to a training step, against a bare step and other monitors.

On a CPU this is processor time in all threads, writing included. On a GPU it is wall time.
Contenders take turns step by step, and each step is compared with the bare ones on both sides.
"""

import argparse
import contextlib
import copy
import ctypes
import importlib.util
import logging
import platform
import statistics
import tempfile
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import peers
import shardscope
from shardscope.capture.checks.gradient_check import GradientCheck
from shardscope_hooks.kernels import choice

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
DTYPE = torch.bfloat16 if CUDA else torch.float32
SHAPES = {  # Width, layers, batch, sequence and vocabulary.
    "small": (256, 4, 8, 128, 1024),
    "wide": (1024, 2, 8, 128, 1024),
    "1b": (2048, 18, 4, 2048, 32000),
}


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, 192)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, -1), is_causal=True)
        x = x + self.proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


def gpt(width, layers, vocabulary):
    blocks = nn.Sequential(*(Layer(width) for _ in range(layers)))
    head = nn.Linear(width, vocabulary, bias=False)
    return nn.Sequential(nn.Embedding(vocabulary, width), blocks, nn.LayerNorm(width), head)


# A contender is a context manager. It yields what to call before and after each optimizer step.
def nothing():
    pass


@contextlib.contextmanager
def bare(model, optimizer, folder):
    yield nothing, nothing


def ours(fused=True, always_checks=False, **options):
    @contextlib.contextmanager
    def contender(model, optimizer, folder):
        usual = choice.fused_kernels
        choice.fused_kernels = usual if fused else lambda device, features: []
        with shardscope.watch(model, optimizer, logdir=folder, strict=True, **options) as monitor:
            choice.fused_kernels = usual

            def check_next_step():
                monitor._context.extension(GradientCheck).checkable_steps = 0

            yield check_next_step if always_checks else nothing, monitor.flush

    return contender


@contextlib.contextmanager
def textbook(model, optimizer, folder):
    """Four torch calls, ``.item()`` and ``add_scalar``, on the same tensors."""
    writer = SummaryWriter(folder)

    def log(kind, name, tensor):
        tensor = tensor.detach()
        for stat in ("max", "min", "mean", "norm"):
            writer.add_scalar(f"{kind}.{stat}/{name}", getattr(tensor, stat)().item())

    with writer:
        yield peers.hook_everything(model, log), writer.flush


CONTENDERS = {
    "textbook hooks": textbook,
    "shardscope": ours(),
    "shardscope, checking gradients": ours(always_checks=True),
    "shardscope, alerts=False": ours(alerts=False),
    "shardscope, unmeasured step": ours(every=10**9),
    "shardscope, torch path": ours(fused=False),
}
DEFAULT_KINDS = ["activation", "activation_grad", "weight", "weight_grad"]
EXTRAS = {
    "with input, input_grad": ours(kinds=[*DEFAULT_KINDS, "input", "input_grad"]),
    "with exp_avg, exp_avg_sq": ours(kinds=[*DEFAULT_KINDS, "exp_avg", "exp_avg_sq"]),
    "with update": ours(kinds=[*DEFAULT_KINDS, "update"]),
    "with rms, absmax, counts": ours(
        stats=["rms", "absmax", "zero_fraction", "nan_count", "count"]
    ),
    "with std, kurtosis": ours(stats=["max", "min", "mean", "norm", "std", "kurtosis"]),
    "with histograms of all rows": ours(histograms="*"),
}


def timed_step(contender, model, tokens, stack):
    """A function that trains the contender's own copy of the model for a step, and times that."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    before, after = stack.enter_context(contender(model, optimizer, folder))
    clock = time.perf_counter if CUDA else time.process_time

    def step():
        start = clock()
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        before()
        optimizer.step()
        optimizer.zero_grad()
        after()
        if CUDA:
            torch.cuda.synchronize()
        return clock() - start

    for _ in range(3):
        step()
    return step


def bandwidth_floor(model, tokens):
    """Seconds to read every distinct tensor once, at the speed of one large ``sum``."""
    sizes = [2 * parameter.nbytes for parameter in model.parameters()]
    with contextlib.ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            if not isinstance(module, nn.Sequential):
                hook = module.register_forward_hook(lambda m, a, out: sizes.append(2 * out.nbytes))
                stack.enter_context(hook)
        model(tokens)
    probe, times = torch.ones(1 << 28, device=DEVICE), []
    for _ in range(5):
        start = time.perf_counter()
        probe.sum().item()
        times.append(time.perf_counter() - start)
    return sum(sizes) * min(times) / probe.nbytes


def take_turns(baseline, contenders, model, tokens, rounds):
    """The baseline's median time for a step, and the times that each contender has added."""
    added, bares = {name: [] for name in contenders}, []
    with contextlib.ExitStack() as stack:
        bare_step = timed_step(baseline, model, tokens, stack)
        steps = {name: timed_step(own, model, tokens, stack) for name, own in contenders.items()}
        bares.append(bare_step())
        for _ in range(rounds):
            for name, step in steps.items():
                own = step()
                bares.append(bare_step())
                added[name].append(own - statistics.mean(bares[-2:]))
    return statistics.median(bares), added


def run(shape, contenders, rounds):
    width, layers, batch, sequence, vocabulary = SHAPES[shape]
    model = gpt(width, layers, vocabulary).to(DEVICE, DTYPE)
    tokens = torch.randint(vocabulary, (batch, sequence), device=DEVICE)
    base, added = take_turns(bare, contenders, model, tokens, rounds)
    usual = statistics.median(added["textbook hooks"])
    print(f"\nWidth {width}, {layers} layers, on {DEVICE}: a bare step takes {1e3 * base:.0f} ms")
    print(f"{'':32}{'added':>8}{'quartiles':>20}{'of textbook':>13}")
    for name, times in added.items():
        low, median, high = (time / base for time in statistics.quantiles(times))
        print(
            f"{name:32}{median:+8.1%}{f'{low:+.1%} to {high:+.1%}':>20}"
            f"{median * base / usual:13.2f}"
        )
    if CUDA:
        ratio = statistics.median(added["shardscope"]) / bandwidth_floor(model, tokens)
        print(f"shardscope adds {ratio:.2f} x (bytes read / memory bandwidth)")


def keep_freed_memory():
    """glibc returns large blocks to the system, and faulting them in again swamps the signal."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def reduce_noise():
    torch.set_num_threads(1)
    logging.getLogger("shardscope").setLevel(logging.WARNING)
    keep_freed_memory()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["1b"] if CUDA else ["small", "wide"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--no-extras", action="store_true")
    arguments = parser.parse_args()
    reduce_noise()
    installed = {
        name: own for name, (module, own) in peers.PEERS.items() if importlib.util.find_spec(module)
    }
    for index, shape in enumerate(arguments.shapes):
        extras = {} if index or arguments.no_extras or CUDA else EXTRAS
        run(shape, CONTENDERS | installed | extras, arguments.rounds)


if __name__ == "__main__":
    main()
