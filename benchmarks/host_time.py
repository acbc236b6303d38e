"""The host's time for a microbatch of a 32-layer Llama that is too small to compute anything.

That is all that the hooks cost where a GPU is waiting for its launches. It runs on the CPU.
Contenders take turns, and each step is compared with the bare ones on both sides.
"""

import argparse
import contextlib
import copy
import logging
import statistics
import tempfile
import time
from unittest import mock

import torch
import transformers

import idle_driver
import shardscope
from shardscope_hooks.kernels import choice
from shardscope_hooks.kernels.cuda import TritonKernel

MICROBATCHES = 4
TOKENS = torch.arange(4)[None]


def llama():
    config = transformers.LlamaConfig(
        vocab_size=16,
        hidden_size=8,
        intermediate_size=16,
        num_hidden_layers=32,
        num_attention_heads=2,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


# A contender is a context manager. It yields what to call after each step.
@contextlib.contextmanager
def bare(model, optimizer):
    yield lambda: None


@contextlib.contextmanager
def idle_hooks(model, optimizer):
    def hook(module, args, kwargs, output):
        if torch.is_tensor(output) and output.requires_grad:
            output.register_hook(lambda gradient: None)

    for module in model.modules():
        module.register_forward_hook(hook, with_kwargs=True)
    yield lambda: None


def ours(launches_directly=None, **options):
    def triton_kernels(*given):
        return [TritonKernel(*given, launches_directly=launches_directly)]

    @contextlib.contextmanager
    def contender(model, optimizer):
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            with contextlib.ExitStack() as patches:
                if launches_directly is not None:  # Nothing is computed, so nothing is checked.
                    patches.enter_context(mock.patch.object(choice, "check"))
                    patches.enter_context(
                        mock.patch.object(choice, "fused_kernels", triton_kernels)
                    )
                monitor = shardscope.watch(model, optimizer, logdir=folder, strict=True, **options)
            yield stack.enter_context(monitor).flush

    return contender


CONTENDERS = {
    "Hooks that do nothing": idle_hooks,
    "The CPU kernel": ours(),
    "Triton's launches, on a driver that does nothing": ours(launches_directly=True),
    "The same through Triton's JIT, which is the stand-by": ours(launches_directly=False),
    "An unmeasured step": ours(every=10**9),
}


def timed_step(contender, model, stack):
    """A function that takes a step, and gives the seconds of its microbatches and of all of it."""
    model = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), 1e-5)
    after = stack.enter_context(contender(model, optimizer))

    def step():
        start = time.thread_time()
        for _ in range(MICROBATCHES):
            model(TOKENS, labels=TOKENS).loss.backward()
        passes = time.thread_time() - start
        optimizer.step()
        optimizer.zero_grad()
        whole = time.thread_time() - start
        after()
        return passes, whole

    for _ in range(3):
        step()
    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    logging.getLogger("shardscope").setLevel(logging.ERROR)
    idle_driver.activate()
    model, ratios = llama(), {name: [] for name in CONTENDERS}
    with contextlib.ExitStack() as stack:
        bare_step = timed_step(bare, model, stack)
        steps = {name: timed_step(own, model, stack) for name, own in CONTENDERS.items()}
        before = bare_step()
        for _ in range(rounds):
            for name, step in steps.items():
                own, after = step(), bare_step()
                ratios[name].append(
                    [2 * own[part] / (before[part] + after[part]) for part in (0, 1)]
                )
                before = after
    print(
        f"\n| Host time against bare ({1e3 * before[0] / MICROBATCHES:.0f} ms a microbatch)", end=""
    )
    print(f" | A microbatch | Quartiles | A step of {MICROBATCHES} |\n|---|---|---|---|")
    for name, own in ratios.items():
        low, median, high = statistics.quantiles(passes for passes, _ in own)
        whole = statistics.median(whole for _, whole in own)
        print(f"| {name} | {median:.2f} | {low:.2f} to {high:.2f} | {whole:.2f} |")


if __name__ == "__main__":
    main()
