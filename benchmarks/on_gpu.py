"""What watching adds to a training step on a GPU, as one table. ``--tiny`` rehearses it anywhere.

Each contender trains its own copy of a model, in blocks of ten steps that take turns with a bare
copy's. A step is timed until the device has finished it, while the monitor's threads work on.
The floor is the time to read every watched tensor once, at the speed of one large ``sum``.
"""

import argparse
import contextlib
import gc
import logging
import statistics
import tempfile
import time
from typing import NamedTuple

import torch
from torch.utils.tensorboard import SummaryWriter

import models
import peers
import shardscope

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BLOCK = 10
ATTENTION = ["attention_logit", "attention_entropy"]


class Size(NamedTuple):
    tokens: int
    vocabulary: int
    layers: int
    width: int
    heads: int
    key_heads: int
    hidden: int
    experts: int = 0


MODELS = {
    "Llama 1B": Size(4096, 128_256, 16, 2048, 32, 8, 8192),
    "MoE 0.4B": Size(8192, 32_000, 6, 1024, 16, 4, 2816, experts=8),
}
LONG_LAYER = {"A layer of Llama 8B": Size(8192, 128, 1, 4096, 32, 8, 14_336)}


def tiny(size):
    return Size(16, 32, min(size.layers, 2), 16, 2, 1, 16, min(size.experts, 2))


def wait():
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


@contextlib.contextmanager
def side_stream():
    """Where torch wants the work of a graph to be warmed up."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def is_no_alert(record):
    """These models learn one batch by heart in pure bf16, so the alert rules rightly object."""
    return not record.getMessage().startswith("shardscope: step ")


class Trainer:
    """One copy of a model, which runs eagerly, compiled layer by layer, or in one CUDA graph."""

    def __init__(self, size, mode):
        self._memory_before = torch.cuda.memory_allocated() if DEVICE.type == "cuda" else 0
        torch.manual_seed(0)
        tokens, *settings = size
        with DEVICE:
            self.model = models.Llama(**dict(zip(Size._fields[1:], settings, strict=True)))
            self.tokens = torch.randint(size.vocabulary, (1, tokens))
        self.model.bfloat16()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        for layer in self.model.layers if mode == "compiled" else ():
            layer.compile(fullgraph=True)
        self.mode, self._graph = mode, None
        self.before_update = self.after_block = lambda: None
        self.peak_bytes = None

    def step(self):
        start = time.perf_counter()
        if self._graph is None:
            self.optimizer.zero_grad()
            self.model(self.tokens).backward()
        else:
            self._graph.replay()
        self.before_update()
        self.optimizer.step()
        wait()
        return time.perf_counter() - start

    def warm_up(self):
        """Take the first block of steps, and note the memory that this copy needs at most."""
        with side_stream() if self.mode == "graphed" else contextlib.nullcontext():
            self.step()
            self.step()
        if DEVICE.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        if self.mode == "graphed":
            self.optimizer.zero_grad()
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self.model(self.tokens).backward()
        for _ in range(BLOCK - 2):
            self.step()
        if DEVICE.type == "cuda":
            self.peak_bytes = torch.cuda.max_memory_allocated() - self._memory_before

    def block(self):
        seconds = [self.step() for _ in range(BLOCK)]
        self.after_block()
        return seconds


def take_turns(bare, other, rounds):
    """The share of a bare step that each step of ``other`` adds, as ``[round][step in block]``."""
    added, before = [], statistics.median(bare.block())
    for _ in range(rounds):
        seconds = other.block()
        after = statistics.median(bare.block())
        added.append([2 * step / (before + after) - 1 for step in seconds])
        before = after
    return added


def mean_of_blocks(added):
    return statistics.median(map(statistics.mean, added))


# A contender attaches itself to a trainer, and yields the lines of the table that it measures.


def ours(trainer, folder, measure, **options):
    model, optimizer = trainer.model, trainer.optimizer
    with shardscope.watch(
        model, optimizer, logdir=folder, every=BLOCK, strict=True, **options
    ) as monitor:
        trainer.after_block = monitor.flush
        trainer.warm_up()
        tenth = measure()  # The last step of each block is the measured one.
        monitor.every = 1
        yield "every step", mean_of_blocks(measure()), 1
        yield "every tenth step", mean_of_blocks(tenth), 1 / BLOCK
        yield "an unmeasured step", statistics.median(x for block in tenth for x in block[:-1]), 0


def attention_kinds(trainer, folder, measure):
    for name, added, _ in ours(trainer, folder, measure, kinds=ATTENTION):
        yield f"both attention kinds, {name}", added, 0


def textbook_hooks(trainer, folder, measure):
    with SummaryWriter(folder) as writer:
        trainer.before_update = peers.hook_everything(trainer.model, peers.log_each(writer))
        trainer.warm_up()
        yield "textbook hooks", mean_of_blocks(measure()), 1


def torch_reductions(trainer, folder, measure):
    """The same four reductions, whose results stay on the device until the step's end."""
    tags, values = [], []

    def log(kind, name, tensor):
        for stat in peers.STATS:
            tags.append(f"{kind}.{stat}/{name}")
            values.append(getattr(tensor.detach(), stat)())

    def write():
        log_weights()
        for tag, value in zip(tags, torch.stack(values).tolist(), strict=True):
            writer.add_scalar(tag, value)
        tags.clear()
        values.clear()

    log_weights, trainer.before_update = peers.hook_everything(trainer.model, log), write
    with SummaryWriter(folder) as writer:
        trainer.warm_up()
        yield "torch's reductions, one sync a step", mean_of_blocks(measure()), 1


def bytes_to_read(trainer):
    """The bytes of every module's output, every weight, and their gradients."""
    sizes = [weight.nbytes for weight in trainer.model.parameters()]
    with contextlib.ExitStack() as hooks, torch.no_grad():
        for module in trainer.model.modules():
            hook = module.register_forward_hook(lambda m, args, output: sizes.append(output.nbytes))
            hooks.enter_context(hook)
        trainer.model(trainer.tokens)
    return 2 * sum(sizes)


def seconds_per_byte(elements):
    probe, seconds = torch.ones(elements, device=DEVICE), []
    for _ in range(10):
        wait()
        start = time.perf_counter()
        probe.sum().item()
        seconds.append(time.perf_counter() - start)
    return min(seconds) / probe.nbytes


def print_line(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def compare(title, size, mode, contenders, floor, rounds):
    bare = Trainer(size, mode)
    bare.warm_up()
    seconds = statistics.median(bare.block())
    memory = "" if bare.peak_bytes is None else f"{bare.peak_bytes / 1e9:.2f} GB"
    print_line(
        f"{title}, {size.tokens:,} tokens", mode, "nothing", f"{1e3 * seconds:.1f} ms", "", memory
    )
    for contender in contenders:
        other = Trainer(size, mode)
        with tempfile.TemporaryDirectory() as folder:
            lines = list(
                contender(other, folder, lambda other=other: take_turns(bare, other, rounds))
            )
        if other.peak_bytes is not None:
            memory = f"{(other.peak_bytes - bare.peak_bytes) / 1e6:+,.0f} MB"
        for name, added, share_read in lines:
            floors = f"{added * seconds / (share_read * floor):.2f}" if share_read else ""
            print_line("", "", name, f"{added:+.1%}", floors, memory)
        del other
        gc.collect()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="take models that compute nothing")
    parser.add_argument("--rounds", type=int, default=3)
    usual_modes = (
        ["eager", "compiled", "graphed"] if DEVICE.type == "cuda" else ["eager", "compiled"]
    )
    parser.add_argument("--modes", nargs="+", default=usual_modes)
    options = parser.parse_args(arguments)
    if DEVICE.type != "cuda" and not options.tiny:
        parser.error("torch sees no GPU; pass --tiny to rehearse on the CPU")

    speed = seconds_per_byte(1 << (20 if options.tiny else 29))
    card = torch.cuda.get_device_name() if DEVICE.type == "cuda" else "the CPU"
    print_line(f"On {card}", "Mode", "Watched by", "A step", "Against the floor", "Peak memory")
    print("|---" * 6 + "|")
    # Dynamo would otherwise give a watched copy the graph of the bare one.
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
        for title, size in MODELS.items():
            size = tiny(size) if options.tiny else size
            floor = speed * bytes_to_read(Trainer(size, "eager"))
            for mode in options.modes:
                # Hooks that wait for the device cannot be compiled whole, or captured.
                others = [textbook_hooks, torch_reductions] if mode == "eager" else []
                compare(title, size, mode, [ours, *others], floor, options.rounds)
                torch.compiler.reset()
        for title, size in LONG_LAYER.items():
            size = tiny(size) if options.tiny else size
            compare(title, size, "eager", [attention_kinds], 0, options.rounds)


if __name__ == "__main__":
    logging.getLogger("shardscope").setLevel(logging.WARNING)
    logging.getLogger("shardscope").addFilter(is_no_alert)
    main()
