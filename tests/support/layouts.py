"""Random models, split by hand over random layouts. No name or attribute gives anything away.

With no groups, the same code is the unsharded model.
"""

import dataclasses
import random
import string
import zlib

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from support.loops import CLEARINGS, divide_gradients
from support.models import Split, share
from support.reference import Reference

WIDTH, TOKENS, VOCABULARY, STEPS = 6, 12, 11, 3
BLOCKS = ["inside", "in_parent", "by_module", "gathered", "shared_heads", "whole"]
SHAPES = [(2, 1, 1), (3, 1, 1), (4, 1, 1), (1, 2, 1), (1, 3, 1), (1, 1, 3), (2, 2, 1), (2, 1, 2)]
SHAPES += [(1, 2, 2), (3, 2, 1), (2, 3, 1), (2, 2, 2), (4, 1, 2)]
"""The degrees of tp, pp and dp."""


@dataclasses.dataclass
class Plan:
    """Everything about one case. It follows from its seed."""

    seed: int

    def __post_init__(self):
        draw = random.Random(self.seed)
        self.tp, self.pp, self.dp = draw.choice(SHAPES)
        self.size = self.tp * self.pp * self.dp
        order = draw.sample(range(self.size), self.size)
        self.grid = torch.tensor(order).view(self.pp, self.dp, self.tp).sort(dim=2).values
        self.sequence_parallel = self.tp > 1 and draw.random() < 0.3
        blocks = BLOCKS[:3] + BLOCKS[5:] if self.sequence_parallel else BLOCKS
        self.blocks = [draw.choices(blocks, k=draw.randint(1, 2)) for _ in range(self.pp)]
        self.blocks[0][0] = draw.choice(BLOCKS[:3])  # Or else nothing might be split.
        self.hidden = draw.choice([12, 24, 13, WIDTH * self.tp])
        self.restarts_numbers = draw.random() < 0.5
        self.uses_ddp = self.dp > 1 and draw.random() < 0.5
        self.microbatches = draw.randint(1, 2)
        self.zero_biases = draw.random() < 0.5
        self.sums_the_output = draw.random() < 0.3
        self.frozen_block = draw.choice([None, None, 0, 1])
        self.calls_forward = not self.uses_ddp and draw.random() < 0.2
        self.rolls_out = draw.random() < 0.3
        self.drops_with = draw.choice([None, *sorted(CLEARINGS)]) if draw.random() < 0.5 else None
        self.adds_gradients = not self.uses_ddp and draw.random() < 0.4
        self.loss_scale = draw.choice([None, None, 256.0])

    def name(self, role):
        return "".join(random.Random(f"{self.seed}{role}").choices(string.ascii_lowercase, k=5))

    def tokens(self, step, index):
        generator = torch.Generator().manual_seed(100 * step + index)
        return torch.randint(VOCABULARY, (TOKENS,), generator=generator)

    def loss(self, output):
        return (output if self.sums_the_output else output.square()).sum() / TOKENS


class _Summed(torch.autograd.Function):
    """Passes a weight on, and sums its gradient over the ranks that share it."""

    @staticmethod
    def forward(ctx, weight, group):
        ctx.group = group
        return weight.clone()

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.all_reduce(gradient, group=ctx.group)
        return gradient, None


class _Gathered(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        parts = [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x.contiguous(), group=group)
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx, gradient):
        return share(gradient, -1, ctx.group), None


class Part(nn.Module):
    """Calls a function with itself and its input."""

    def __init__(self, function, **tensors):
        super().__init__()
        self.function = function
        for name, tensor in tensors.items():
            setattr(self, name, nn.Parameter(tensor.clone()))

    def forward(self, x):
        return self.function(self, x)


class Builder:
    """Makes one rank's part of the model."""

    def __init__(self, plan, tp_group=None, head_group=None):
        self.plan, self.group, self.head_group = plan, tp_group, head_group
        self.split = Split(tp_group, plan.sequence_parallel)

    def draw(self, key, *shape, dim=None):
        generator = torch.Generator().manual_seed(zlib.crc32(repr(key).encode()))
        whole = 0.4 * torch.randn(shape, generator=generator)
        if len(shape) == 1 and self.plan.zero_biases:
            whole.zero_()
        return whole if dim is None else share(whole, dim, self.group)

    def shared(self, weight):
        """Under sequence parallelism, each rank has seen only its own tokens."""
        if self.plan.sequence_parallel and self.group is not None:
            return _Summed.apply(weight, self.group)
        return weight

    def whole(self, key, inputs=WIDTH, outputs=WIDTH):
        tensors = {"p": self.draw(key, outputs, inputs), "q": self.draw((key, "q"), outputs)}
        return Part(lambda m, x: F.linear(x, self.shared(m.p), self.shared(m.q)), **tensors)

    def norm(self):
        return Part(lambda m, x: F.rms_norm(x, [WIDTH]) * self.shared(m.p), p=torch.ones(WIDTH))

    def column(self, key, width, before=lambda x: x, after=lambda x: x):
        tensors = {"p": self.draw(key, width, WIDTH, dim=0), "q": self.draw(key, width, dim=0)}
        return Part(lambda m, x: after(F.linear(before(x), m.p, m.q)), **tensors)

    def row(self, key, width, after=lambda x: x):
        return Part(lambda m, x: after(F.linear(x, m.p)), p=self.draw(key, WIDTH, width, dim=1))

    def block(self, kind, number):
        """Returns it, and the kinds and names of its rows that are partial sums."""
        split, hidden, name = self.split, self.plan.hidden, self.plan.name
        up, down, partial = (number, "up"), (number, "down"), []
        parts = {"norm": self.norm()}
        before = after = lambda x: x
        if kind == "inside":
            parts["up"] = self.column(up, hidden, before=split.enter)
            parts |= {"act": nn.Tanh(), "down": self.row(down, hidden, after=split.leave)}
        elif kind == "in_parent":
            before, after = split.enter, split.leave
            parts |= {"up": self.column(up, hidden), "act": nn.Tanh()}
            parts["down"] = self.row(down, hidden)
            partial = [("activation", "down")]
        elif kind == "by_module":
            parts |= {"enter": Part(lambda _, x: split.enter(x) * 1), "up": self.column(up, hidden)}
            parts |= {"act": nn.Tanh(), "down": self.row(down, hidden)}
            parts |= {"half": Part(lambda _, x: x / 2), "leave": Part(lambda _, x: split.leave(x))}
            partial = [("activation_grad", "enter"), ("activation", "down"), ("activation", "half")]
        elif kind == "gathered":
            parts["up"] = self.column(up, 12, before=split.enter, after=self._gather)
            parts |= {"act": nn.Tanh(), "down": self.whole(down, inputs=12)}
        elif kind == "shared_heads":
            parts["up"], partial = self._shared_heads(up)
            parts["down"] = self.row(down, 24, after=split.leave)
        else:
            parts |= {"up": self.whole(up), "act": nn.Tanh()}

        def forward(block, x):
            first, *others = block.children()
            y = before(first(x))
            for part in others:
                y = part(y)
            return x + after(y)

        block = Part(forward)
        for role, part in parts.items():
            block.add_module(name(role), part)
        block.requires_grad_(number != self.plan.frozen_block)
        return block, [(kind, ".".join(map(name, roles.split(".")))) for kind, roles in partial]

    def _gather(self, x):
        return x if self.group is None else _Gathered.apply(x, self.group)

    def _shared_heads(self, key):
        """Queries, each multiplied by one of two keys. Four ranks hold each key twice."""
        ranks, rank = (self.group.size(), self.group.rank()) if self.group else (1, 0)
        if self.plan.tp == 3:
            return self.column(key, 24, before=self.split.enter), []
        keys = self.draw((key, "keys"), 2, WIDTH)
        keys = keys if ranks == 1 else keys[2 * rank // ranks][None]

        def project(part, x):
            return F.linear(x, _Summed.apply(part.p, self.head_group) if ranks == 4 else part.p)

        def forward(part, x):
            queries, keys = (child(self.split.enter(x)) for child in part.children())
            return queries * keys.repeat_interleave(queries.shape[-1] // keys.shape[-1], -1)

        heads = Part(forward)
        heads.add_module(self.plan.name("queries"), self.column(key, 24))
        heads.add_module(self.plan.name("keys"), Part(project, p=keys))
        return heads, [("activation_grad", "up.keys")] if self.plan.tp == 4 else []

    def stage(self, stages):
        """The model's part for these stages, and the kinds and names of its partial sums."""
        plan, partial = self.plan, set()
        first_number = sum(map(len, plan.blocks[: stages[0]]))
        kinds = [kind for stage in stages for kind in plan.blocks[stage]]
        blocks = {}
        for number, kind in enumerate(kinds, start=first_number):
            blocks[str(number)], rows = self.block(kind, number)
            partial.update((kind, f"{plan.name('blocks')}.{number}.{own}") for kind, own in rows)

        def forward(model, x):
            for child in model.children():
                for part in [child] if isinstance(child, Part) else child.children():
                    x = part(x)
            return x

        def embed(part, tokens):
            own = share(tokens, 0, self.group) if plan.sequence_parallel else tokens
            return F.embedding(own, self.shared(part.p))

        model = Part(forward)
        if stages[0] == 0:
            model.add_module(plan.name("in"), Part(embed, p=self.draw("in", VOCABULARY, WIDTH)))
        listed = nn.ModuleList(blocks.values()) if plan.restarts_numbers else nn.ModuleDict(blocks)
        model.add_module(plan.name("blocks"), listed)
        if stages[-1] == plan.pp - 1:
            model.add_module(plan.name("out"), self.whole("out", outputs=3))
        return model, partial if plan.tp > 1 else set()


def _own_group(lines):
    return dist.new_subgroups_by_enumeration([sorted(line) for line in lines.tolist()])[0]


class Rank:
    """One rank's part of the model, and its training loop."""

    def __init__(self, plan):
        self.plan, grid = plan, plan.grid
        [[self.stage, self.replica, shard]] = (grid == dist.get_rank()).nonzero().tolist()
        self.line = grid[:, self.replica, shard].tolist()
        tp_group = _own_group(grid.reshape(-1, plan.tp))
        self.dp_group = _own_group(grid.transpose(1, 2).reshape(-1, plan.dp))
        head_group = _own_group(grid.reshape(-1, 2)) if plan.tp == 4 else None
        self.net, _ = Builder(plan, tp_group if plan.tp > 1 else None, head_group).stage(
            [self.stage]
        )
        self.model = self.net
        self.trained = [own for own in self.net.parameters() if own.requires_grad]
        if plan.uses_ddp and all(self._trains(stage) for stage in range(plan.pp)):
            self.model = nn.parallel.DistributedDataParallel(self.net, process_group=self.dp_group)
        self.optimizer = optimizer_of(self.net)

    def _trains(self, stage):
        first_number = sum(map(len, self.plan.blocks[:stage]))
        is_frozen = len(self.plan.blocks[stage]) == 1 and first_number == self.plan.frozen_block
        return stage in (0, self.plan.pp - 1) or not is_frozen

    def train(self):
        plan = self.plan
        for step in range(1, STEPS + 1):
            self.optimizer.zero_grad()
            if plan.rolls_out and step > 1:
                with torch.no_grad():
                    self._microbatch(plan.tokens(step, 50 + self.replica))
            if plan.drops_with and step == 2:
                self._microbatch(plan.tokens(step, 70 + self.replica))
                CLEARINGS[plan.drops_with](self.net)
            for index in range(plan.microbatches):
                self._microbatch(plan.tokens(step, self.replica * plan.microbatches + index))
            for parameter in self.trained if self.model is self.net else ():
                dist.all_reduce(parameter.grad, group=self.dp_group)
                parameter.grad /= 1 if plan.adds_gradients else plan.dp
            if plan.loss_scale:
                divide_gradients(self.net, plan.loss_scale)
            self.optimizer.step()

    def _microbatch(self, x):
        plan, is_last = self.plan, self.stage == self.plan.pp - 1
        if self.stage:
            x = self._receive(self.stage - 1).requires_grad_()
        y = self.model.forward(x) if plan.calls_forward else self.model(x)
        if not is_last:
            dist.send(y.detach(), self.line[self.stage + 1])
        if not torch.is_grad_enabled():
            return
        if is_last:
            share = plan.microbatches * (plan.dp if plan.adds_gradients else 1)
            (plan.loss(y) * (plan.loss_scale or 1) / share).backward()
        else:
            y.backward(self._receive(self.stage + 1))
        if self.stage:
            dist.send(x.grad, self.line[self.stage - 1])

    def _receive(self, stage):
        tokens = TOKENS // self.plan.tp if self.plan.sequence_parallel else TOKENS
        tensor = torch.empty(tokens, WIDTH)
        dist.recv(tensor, self.line[stage])
        return tensor


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.02)


def train_whole(plan):
    """The reference's steps, and the rows that are partial sums when the model is split."""
    model, partial = Builder(plan).stage(range(plan.pp))
    reference, optimizer = Reference(model), optimizer_of(model)
    count = plan.dp * plan.microbatches
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for index in range(count):
            tokens = plan.tokens(step, index)
            output = model.forward(tokens) if plan.calls_forward else model(tokens)
            (plan.loss(output) / count).backward()
        reference.step(optimizer)
    return reference.steps, partial
