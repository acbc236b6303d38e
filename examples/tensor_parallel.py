"""A small Megatron-style GPT that needs only torch, watched with one call.

    torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
    torchrun --standalone --nproc-per-node 4 examples/tensor_parallel.py --tp 2

It learns, byte by byte, the text of Python's language reference, which comes with Python. It uses
GPUs if every process can have one. Weights and batches do not depend on the layout.
"""

import argparse
import os
from collections.abc import Iterator
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardscope

WIDTH, HEAD_WIDTH, CONTEXT, BATCH, VOCABULARY = 96, 12, 64, 16, 128


class CopyToShards(torch.autograd.Function):
    """Every rank uses the whole input, so its gradient is the sum of theirs."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class SumOfShards(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        x = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def shard(whole: torch.Tensor, dim: int, group: dist.ProcessGroup) -> nn.Parameter:
    return nn.Parameter(whole.detach().chunk(group.size(), dim)[group.rank()].clone())


class ColumnParallelLinear(nn.Module):
    """Each rank computes some of the output features."""

    def __init__(self, inputs: int, outputs: int, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        whole = nn.Linear(inputs, outputs)
        self.tp_group = tp_group
        self.weight, self.bias = shard(whole.weight, 0, tp_group), shard(whole.bias, 0, tp_group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return F.linear(CopyToShards.apply(x, self.tp_group), self.weight, self.bias)


class RowParallelLinear(nn.Module):
    """Each rank takes some of the input features, and their results are added up."""

    def __init__(self, inputs: int, outputs: int, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        whole = nn.Linear(inputs, outputs)
        self.tp_group = tp_group
        self.weight, self.bias = shard(whole.weight, 1, tp_group), whole.bias

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return SumOfShards.apply(F.linear(x, self.weight), self.tp_group) + self.bias


class Attention(nn.Module):
    def __init__(self, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.qkv = ColumnParallelLinear(WIDTH, 3 * WIDTH, tp_group)
        self.proj = RowParallelLinear(WIDTH, WIDTH, tp_group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, 3 * HEAD_WIDTH)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, dim=-1), is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.fc1 = ColumnParallelLinear(WIDTH, 4 * WIDTH, tp_group)
        self.act = nn.GELU()
        self.fc2 = RowParallelLinear(4 * WIDTH, WIDTH, tp_group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.fc2(self.act(self.fc1(x)))


class Layer(nn.Module):
    def __init__(self, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention(tp_group)
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), MLP(tp_group)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    def __init__(self, layers: int, tp_group: dist.ProcessGroup) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(Layer(tp_group) for _ in range(layers))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        places = torch.arange(CONTEXT, device=tokens.device).expand_as(tokens)
        x = self.tokens(tokens) + self.positions(places)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class Training:
    """One rank's model, optimizer and data."""

    def __init__(self, tp: int | None = None, layers: int = 4) -> None:
        on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self.device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if on_gpu else "cpu")
        if on_gpu:
            torch.cuda.set_device(self.device)
        if not dist.is_initialized():
            dist.init_process_group("nccl" if on_gpu else "gloo")
        grid = torch.arange(dist.get_world_size()).view(-1, tp or dist.get_world_size())
        tp_group, _ = dist.new_subgroups_by_enumeration(grid.tolist())
        self.dp_group, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
        torch.manual_seed(0)
        self.gpt = GPT(layers, tp_group).to(self.device)
        self.model = nn.parallel.DistributedDataParallel(self.gpt, process_group=self.dp_group)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=3e-3, eps=1e-6)
        self.warm_up = torch.optim.lr_scheduler.LinearLR(self.optimizer, 0.1, total_iters=30)

    def steps(self, count: int, monitor: shardscope.Monitor) -> Iterator[tuple[int, float]]:
        """Train, yielding each step's number and this replica's loss."""
        text = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))
        generator = torch.Generator().manual_seed(0)
        for step in range(1, count + 1):
            starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=generator)
            starts = starts.chunk(self.dp_group.size())[self.dp_group.rank()]
            batch = text[starts + torch.arange(CONTEXT + 1)].to(self.device)
            loss = F.cross_entropy(self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
            monitor.scalar("loss", loss)  # Optional: the report and the tab then show the loss.
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.warm_up.step()
            yield step, loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tp", type=int, choices=[1, 2, 4, 8], help="default: all ranks")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--logdir", default="runs/demo")
    arguments = parser.parse_args()
    training = Training(arguments.tp, arguments.layers)

    monitor = shardscope.watch(training.model, training.optimizer, logdir=arguments.logdir)

    for step, loss in training.steps(arguments.steps, monitor):
        if dist.get_rank() == 0 and (step == 1 or step % 20 == 0):
            print(f"step {step:4d}/{arguments.steps}  loss {loss:.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
