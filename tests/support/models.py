"""A hand-written tensor-parallel model. With no group, it is its own unsharded reference."""

import dataclasses

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH, HIDDEN, TOKENS = 6, 13, 12  # No number of ranks divides the hidden size.


def share(tensor, dim, group):
    return tensor if group is None else tensor.tensor_split(group.size(), dim)[group.rank()]


def _summed(tensor, group):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor, group=group)
    return tensor


def _gathered(tensor, group):
    parts = [torch.empty_like(tensor) for _ in range(group.size())]
    dist.all_gather(parts, tensor.contiguous(), group=group)
    return torch.cat(parts)


class _Across(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return forward(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.backward(gradient), None, None


@dataclasses.dataclass
class Split:
    """How the model is split, and which variant of it is built."""

    group: object = None
    sequence_parallel: bool = False
    recognised: bool = True
    twin_shards: bool = False
    checkpointing: str | None = None

    def enter(self, x):
        group = self.group
        if group is None:
            return x
        if self.sequence_parallel:
            return _Across.apply(x, lambda x: _gathered(x, group), self._reduce_scatter)
        return _Across.apply(x, torch.clone, lambda gradient: _summed(gradient, group))

    def leave(self, x):
        group = self.group
        if group is None:
            return x
        if self.sequence_parallel:
            return _Across.apply(x, self._reduce_scatter, lambda g: _gathered(g, group))
        return _Across.apply(x, lambda x: _summed(x, group), torch.clone)

    def _reduce_scatter(self, x):
        return share(_summed(x, self.group), 0, self.group).clone()

    def draw(self, *shape, dim):
        """This rank's part of a random tensor. Twin shards are alike on up to four ranks."""
        if self.twin_shards:
            shape = [2 if size == HIDDEN else size for size in shape]
            whole = torch.cat([torch.randn(shape)] * 12, dim)
        else:
            whole = torch.randn(shape)
        return nn.Parameter(share(0.3 * whole, dim, self.group).clone())


class Widen(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.split = split
        self.weight, self.bias = split.draw(HIDDEN, WIDTH, dim=0), split.draw(HIDDEN, dim=0)

    def forward(self, x):
        return F.linear(self.split.enter(x), self.weight, self.bias)


class Narrow(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.split = split
        self.weight, self.bias = split.draw(WIDTH, HIDDEN, dim=1), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return self.split.leave(F.linear(x, self.weight)) + self.bias


class ColumnParallelLinear(Widen):
    pass


class RowParallelLinear(Narrow):
    pass


class Table(nn.Module):
    """Runs between the parallel layers without depending on them, like a rotary table."""

    def forward(self):
        return torch.linspace(0.5, 1.5, TOKENS)[:, None]


class Block(nn.Module):
    def __init__(self, split):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = (ColumnParallelLinear if split.recognised else Widen)(split)
        self.table = Table()
        self.act = nn.Tanh()
        self.down = (RowParallelLinear if split.recognised else Narrow)(split)
        if split.recognised:
            self.up.tp_group = self.down.tp_group = split.group

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x)) * self.table()))


class Net(nn.Module):
    def __init__(self, split, layers=2):
        super().__init__()
        torch.manual_seed(0)
        self.split = split
        self.embed = nn.Linear(3, WIDTH)
        self.layers = nn.ModuleList(Block(split) for _ in range(layers))
        self.head = nn.Linear(WIDTH, 2)

    def forward(self, x):
        x = self.embed(share(x, 0, self.split.group) if self.split.sequence_parallel else x)
        for layer in self.layers:
            if mode := self.split.checkpointing:
                x = checkpoint(layer, x, use_reentrant=mode == "reentrant")
            else:
                x = layer(x)
        return self.head(x)

    def loss(self, output):
        return output.square().sum() / TOKENS

    def finish_gradients(self):
        """Under sequence parallelism, each rank has seen only its own tokens."""
        if self.split.sequence_parallel and self.split.group is not None:
            for name, parameter in self.named_parameters():
                if ".up." not in name and not name.endswith("down.weight"):
                    dist.all_reduce(parameter.grad, group=self.split.group)


def batch(step, index=0):
    return torch.randn(TOKENS, 3, generator=torch.Generator().manual_seed(1000 * step + index))


def groups(tp):
    """This rank's tensor- and data-parallel groups, where the former varies fastest."""
    grid = torch.arange(dist.get_world_size()).view(-1, tp)
    return [dist.new_subgroups_by_enumeration(g.tolist())[0] for g in (grid, grid.T)]


def train(model, optimizer, steps, *, replica=0, microbatches=1, between=None):
    net = getattr(model, "module", model)
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        for index in range(replica * microbatches, (replica + 1) * microbatches):
            (net.loss(model(batch(step, index))) / microbatches).backward()
        net.finish_gradients()
        if between is not None:
            between(step)
        optimizer.step()
