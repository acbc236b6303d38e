"""Time added to a training step, against a bare step and other monitors.

This is the CPU's processor time in all threads, writing included. ``on_gpu.py`` is for a GPU.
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

FIRST_STEPS = 128
SHAPES = {  # Width, layers, batch, sequence and vocabulary.
    "small": (256, 4, 8, 128, 1024),
    "wide": (1024, 2, 8, 128, 1024),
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
    with SummaryWriter(folder) as writer:
        yield peers.hook_everything(model, peers.log_each(writer)), writer.flush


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


def timed_step(contender, model, tokens, stack, warm_up):
    """A function that trains the contender's own copy of the model for a step, and times that."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    before = after = nothing

    def step():
        start = time.process_time()
        F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        before()
        optimizer.step()
        optimizer.zero_grad()
        after()
        return time.process_time() - start

    step()  # The optimizer makes its state.
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    before, after = stack.enter_context(contender(model, optimizer, folder))
    for _ in range(warm_up):
        step()
    return step


def take_turns(baseline, contenders, model, tokens, rounds, warm_up=3):
    """The baseline's median time for a step, and the times that each contender has added."""
    added, bares = {name: [] for name in contenders}, []
    with contextlib.ExitStack() as stack:
        bare_step = timed_step(baseline, model, tokens, stack, warm_up)
        steps = {}
        for name, contender in contenders.items():
            steps[name] = timed_step(contender, model, tokens, stack, warm_up)
        bares.append(bare_step())
        for _ in range(rounds):
            for name, step in steps.items():
                seconds = step()
                bares.append(bare_step())
                added[name].append(seconds - statistics.mean(bares[-2:]))
    return statistics.median(bares), added


def model_and_tokens(shape):
    width, layers, batch, sequence, vocabulary = SHAPES[shape]
    return gpt(width, layers, vocabulary), torch.randint(vocabulary, (batch, sequence))


def run(shape, contenders, rounds):
    base, added = take_turns(bare, contenders, *model_and_tokens(shape), rounds)
    usual = statistics.median(added["textbook hooks"])
    print(f"\nThe {shape} model: a bare step takes {1e3 * base:.0f} ms")
    print(f"{'':32}{'added':>8}{'quartiles':>20}{'of textbook':>13}")
    for name, times in added.items():
        low, median, high = (time / base for time in statistics.quantiles(times))
        print(
            f"{name:32}{median:+8.1%}{f'{low:+.1%} to {high:+.1%}':>20}"
            f"{median * base / usual:13.2f}"
        )


def run_first_steps(shape):
    """What a user who tries the monitor would time: the mean from the very first step on."""
    contenders = {name: CONTENDERS[name] for name in ("textbook hooks", "shardscope")}
    base, added = take_turns(bare, contenders, *model_and_tokens(shape), FIRST_STEPS, warm_up=0)
    usual, mean = map(statistics.mean, added.values())
    print(
        f"The first {FIRST_STEPS} steps: {mean / base:+.1%}, against textbook hooks'"
        f" {usual / base:+.1%}, which is {mean / usual:.2f} of it"
    )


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
    parser.add_argument("shapes", nargs="*", default=["small", "wide"])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--no-extras", action="store_true")
    arguments = parser.parse_args()
    reduce_noise()
    installed = {
        name: own for name, (module, own) in peers.PEERS.items() if importlib.util.find_spec(module)
    }
    for index, shape in enumerate(arguments.shapes):
        extras = {} if index or arguments.no_extras else EXTRAS
        run(shape, CONTENDERS | installed | extras, arguments.rounds)
        if not index:
            run_first_steps(shape)


if __name__ == "__main__":
    main()
