"""What watching costs one compiled Llama layer, in bytes. These are counts, and repeat exactly.

Inductor compiles for the CPU here.
"""

import argparse
import contextlib
import logging
import tempfile
from typing import NamedTuple
from unittest import mock

import torch
from torch._inductor import scheduler

import models
import shardscope
from shardscope_hooks.kernels.cpu import NumbaKernel


class Bytes(NamedTuple):
    fused: int
    """Read and written by Inductor's own kernels, in the forward and the backward pass."""
    monitor: int
    """Of activations and their gradients, read by the monitor's kernel."""
    saved: int
    """Kept for the backward pass, without the weights."""


@contextlib.contextmanager
def counting_fused_bytes(sizes):
    codegen = scheduler.Scheduler.codegen

    def count(self):
        fused = (scheduler.SchedulerNode, scheduler.FusedSchedulerNode)
        nodes = [node for node in self.nodes if isinstance(node, fused)]
        sizes.append(sum(node.get_read_write_buffers_sizes() for node in nodes))
        return codegen(self)

    with (
        mock.patch.object(scheduler.Scheduler, "codegen", count),
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield


@contextlib.contextmanager
def counting_reads(sizes):
    measure = NumbaKernel.measure

    def count(self, tensor, *args):
        sizes.append(tensor.nbytes)
        measure(self, tensor, *args)

    with (
        mock.patch.object(NumbaKernel, "measure", count),
        mock.patch.object(NumbaKernel, "prepared", return_value=None),
    ):
        yield


def one_step(layer, run, x, optimizer):
    """Take a step that has to compile a graph, and count its bytes."""
    fused, reads, saved = [], [], {}
    weights = {weight.untyped_storage().data_ptr() for weight in layer.parameters()}

    def note_saved(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with counting_fused_bytes(fused), counting_reads(reads):
        with torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor):
            output = run(x)
        output.backward(torch.ones_like(output))
    optimizer.step()
    optimizer.zero_grad()
    return Bytes(sum(fused), sum(reads), sum(saved.values()))


def count_bytes(width, tokens):
    """The bytes of an unwatched step, a measured one and an unmeasured one."""
    counts = {}
    for steps in (["Unwatched"], ["A measured step", "An unmeasured step"]):
        torch.compiler.reset()
        layer = models.Layer(width, heads=4, key_heads=4, hidden=11 * width // 4).bfloat16()
        optimizer = torch.optim.SGD(layer.parameters(), 1e-3)
        x = torch.randn(1, tokens, width, dtype=torch.bfloat16, requires_grad=True)
        rotation = models.rotation_for(tokens, width // 4, x)
        compiled = torch.compile(layer, fullgraph=True)
        with contextlib.ExitStack() as stack:
            if len(steps) > 1:
                folder = stack.enter_context(tempfile.TemporaryDirectory())
                stack.enter_context(shardscope.watch(layer, optimizer, logdir=folder, every=10))
            for name in steps:
                counts[name] = one_step(layer, lambda x: compiled(x, rotation), x, optimizer)  # noqa: B023
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=2048)
    arguments = parser.parse_args()
    logging.getLogger("shardscope").setLevel(logging.WARNING)
    counts = count_bytes(arguments.width, arguments.tokens)
    bare = counts["Unwatched"]
    print(f"\n| Width {arguments.width}, {arguments.tokens:,} tokens, bf16", end="")
    print(" | Inductor's kernels | The monitor's reads | Saved for backward |\n|---|---|---|---|")
    for name, step in counts.items():
        print(
            f"| {name} | {step.fused / 1e6:.1f} MB ({step.fused / bare.fused:.2f})"
            f" | {step.monitor / 1e6:.1f} MB"
            f" | {step.saved / 1e6:.1f} MB ({step.saved / bare.saved:.2f}) |"
        )


if __name__ == "__main__":
    main()
