"""Plant a bug in the tensor-parallel GPT, and let shardscope find it.

    torchrun --standalone --nproc-per-node 2 examples/find_the_bug.py nan

bias    every rank adds a row-parallel layer's bias, so it is added twice
drift   one bit of a layer norm flips on rank 1
nan     an activation on rank 1 becomes NaN
spike   a layer's hidden activations are 300 times too large, for one step
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardscope
from shardscope.cli import main as shardscope_command
from tensor_parallel import SumOfShards, Training


def train(logdir: str, bug: str | None, layers: int, steps: int) -> None:
    training = Training(layers=layers)
    layer, when = training.gpt.layers[layers // 2], 2 * steps // 3
    on_rank_1, now = dist.get_rank() == 1, 1

    def activation(x: torch.Tensor) -> torch.Tensor:
        factor = {"nan": torch.nan if on_rank_1 else 1.0, "spike": 300.0}.get(bug, 1.0)
        return F.gelu(x) * (factor if now == when else 1.0)

    def bias_before_sum(x: torch.Tensor) -> torch.Tensor:
        row = layer.mlp.fc2
        return SumOfShards.apply(F.linear(x, row.weight, row.bias), row.tp_group)

    layer.mlp.act.forward = activation
    if bug == "bias":
        layer.mlp.fc2.forward = bias_before_sum

    with shardscope.watch(training.model, training.optimizer, logdir=logdir) as monitor:
        for step, _ in training.steps(steps, monitor):
            now = step + 1
            if bug == "drift" and now == when and on_rank_1:
                layer.norm2.weight.data.view(torch.int32)[5] ^= 1


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("bug", choices=["bias", "drift", "nan", "spike"])
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=45)
    parser.add_argument("--logdir", default="runs")
    arguments = parser.parse_args()
    faulty, healthy = f"{arguments.logdir}/{arguments.bug}", f"{arguments.logdir}/healthy"

    train(faulty, arguments.bug, arguments.layers, arguments.steps)
    command = ["report", faulty]
    if arguments.bug == "bias":  # Nothing looks wrong within the run, so it takes a second one.
        train(healthy, None, arguments.layers, arguments.steps)
        command = ["compare", healthy, faulty]
    if dist.get_rank() == 0:
        print("\n$ shardscope", *command)
        shardscope_command(command)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
