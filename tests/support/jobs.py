"""A small GPT that learns real text, in a loop whose every part a subclass can replace."""

import functools
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import shardscope
from tensor_parallel import ColumnParallelLinear, RowParallelLinear

WIDTH, HEAD_WIDTH, VOCABULARY, LONGEST = 32, 8, 128, 64


@functools.cache
def text():
    """Python's language reference, which comes with Python."""
    return torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))


def draw_text(seed, rows, length):
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text()) - length - 1, (rows, 1), generator=generator)
    return text()[starts + torch.arange(length + 1)]


def _linear(cls, inputs, outputs, tp):
    return nn.Linear(inputs, outputs) if tp is None else cls(inputs, outputs, tp)


class Layer(nn.Module):
    def __init__(self, tp, dropout):
        super().__init__()
        self.norm1 = nn.LayerNorm(WIDTH)
        self.qkv = _linear(ColumnParallelLinear, WIDTH, 3 * WIDTH, tp)
        self.proj = _linear(RowParallelLinear, WIDTH, WIDTH, tp)
        self.norm2 = nn.LayerNorm(WIDTH)
        self.up = _linear(ColumnParallelLinear, WIDTH, 4 * WIDTH, tp)
        self.act = nn.GELU()
        self.down = _linear(RowParallelLinear, 4 * WIDTH, WIDTH, tp)
        self.dropout = dropout

    def forward(self, x):
        heads = self.qkv(self.norm1(x)).unflatten(-1, (-1, 3 * HEAD_WIDTH)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(*heads.chunk(3, dim=-1), is_causal=True)
        x = x + F.dropout(self.proj(mixed.transpose(1, 2).flatten(2)), self.dropout)
        return x + self.down(self.act(self.up(self.norm2(x))))


class GPT(nn.Module):
    def __init__(self, tp=None, dropout=0.0):
        super().__init__()
        self.positions = nn.Embedding(LONGEST, WIDTH)
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(Layer(tp, dropout) for _ in range(2))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.positions(torch.arange(tokens.shape[1])) + self.tokens(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


class Adapter(nn.Module):
    """LoRA, whose second matrix starts at zero."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.a = nn.Linear(base.in_features, 4, bias=False)
        self.b = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


def add_adapters(gpt):
    gpt.requires_grad_(False)
    for layer in gpt.layers:
        layer.qkv, layer.up = Adapter(layer.qkv), Adapter(layer.up)


class Job:
    """A healthy one. ``stack`` is ``ddp``, ``fsdp``, ``fsdp1``, ``alone``, or ``tp`` for pairs of
    tensor-parallel ranks under DDP.
    """

    stack = "ddp"
    size = 2
    steps = 30
    microbatches = 1
    rows, length = 8, 16
    rate = 3e-3
    dropout = 0.0
    max_norm = None
    options = {}

    def __init__(self):
        self.rank, self.step = dist.get_rank(), 0
        self.tp, self.dp = None, dist.group.WORLD
        if self.stack == "tp":
            grid = torch.arange(dist.get_world_size()).view(-1, 2)
            self.tp, _ = dist.new_subgroups_by_enumeration(grid.tolist())
            self.dp, _ = dist.new_subgroups_by_enumeration(grid.T.tolist())
        torch.manual_seed(0)
        self.gpt = self.build()
        self.prepare()
        self.model = self.wrap()
        self.optimizer = self.make_optimizer()
        torch.manual_seed(1 + self.dp.rank())

    @classmethod
    def main(cls, logdir):
        """What each rank runs. Returns its losses."""
        return cls().train(logdir, cls.steps)

    def train(self, logdir, until):
        options = {"start_step": self.step, "strict": True, **self.options}
        with shardscope.watch(self.model, self.optimizer, logdir=logdir, **options) as self.monitor:
            losses = []
            while self.step < until:
                self.step += 1
                self.before_step()
                losses.append(self.take_step())
            return losses

    def build(self):
        return GPT(self.tp, self.dropout)

    def prepare(self):
        """Before the model is wrapped."""

    def wrap(self):
        if self.stack == "fsdp":
            from torch.distributed.fsdp import fully_shard

            for layer in self.gpt.layers:
                fully_shard(layer)
            return fully_shard(self.gpt)
        if self.stack == "fsdp1":
            from torch.distributed.fsdp import FullyShardedDataParallel

            cpu = torch.device("cpu")
            return FullyShardedDataParallel(self.gpt, use_orig_params=True, device_id=cpu)
        if self.dp.size() == 1:
            return self.gpt
        return nn.parallel.DistributedDataParallel(
            self.gpt, process_group=self.dp, find_unused_parameters=True
        )

    def trained(self):
        return [weight for weight in self.model.parameters() if weight.requires_grad]

    def make_optimizer(self):
        return torch.optim.AdamW(self.trained(), self.rate)

    def before_step(self):
        pass

    def set_rate(self, rate):
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def replica(self):
        return self.dp.rank()

    def batch(self, microbatch):
        return draw_text(
            1000 * self.step + 10 * self.replica() + microbatch, self.rows, self.length
        )

    def loss(self, batch):
        logits = self.model(batch[:, :-1]).float()
        return F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())

    def take_step(self):
        self.zero_grad()
        for microbatch in range(self.microbatches):
            loss = self.loss(self.batch(microbatch))
            self.monitor.scalar("loss", loss)
            self.backward(loss / self.microbatches)
        self.finish_gradients()
        self.update()
        return loss.item()

    def zero_grad(self):
        self.optimizer.zero_grad()

    def backward(self, loss):
        loss.backward()

    def finish_gradients(self):
        if self.max_norm is not None:
            nn.utils.clip_grad_norm_(self.trained(), self.max_norm)

    def update(self):
        self.optimizer.step()

    def scale_output(self, name, get_factor):
        """Multiply a module's output by a factor that may depend on the step and the rank."""
        module = self.gpt.get_submodule(name)
        forward = module.forward
        module.forward = lambda *args: forward(*args) * get_factor()


class Resumed(Job):
    """It trains up to ``stopped_at``, and a new job goes on from the checkpoint of ``saved_at``."""

    saved_at = stopped_at = 20

    @classmethod
    def main(cls, logdir):
        first = cls.first_job()
        train_step, checkpoint = first.take_step, {}

        def save_after_step():
            loss = train_step()
            if first.step == cls.saved_at:
                checkpoint.update(first.checkpoint())
            return loss

        first.take_step = save_after_step
        losses = first.train(logdir, cls.stopped_at)[: cls.saved_at]
        second = cls()
        second.step = cls.saved_at
        second.load(checkpoint)
        return losses + second.train(logdir, cls.steps)

    @classmethod
    def first_job(cls):
        return cls()

    def checkpoint(self):
        weights = {name: own.detach().clone() for name, own in self.gpt.named_parameters()}
        state = {
            name: {key: value.clone() for key, value in self.optimizer.state[own].items()}
            for name, own in self.gpt.named_parameters()
        }
        return {"weights": weights, "state": state}

    def load(self, checkpoint):
        self.load_weights(checkpoint["weights"])
        self.load_state(checkpoint["state"])

    def load_weights(self, weights):
        with torch.no_grad():
            for name, values in weights.items():
                self.gpt.get_parameter(name).copy_(values)

    def load_state(self, state):
        for name, own in state.items():
            self.optimizer.state[self.gpt.get_parameter(name)] = own


class MegatronJob:
    """The same for Megatron-Core, whose ranks have to come from the pool ``megatron_ranks``."""

    stack = "megatron"
    size = 2
    steps = 16
    layout = {}

    def __init__(self):
        import megatron_gpt  # Only ever in the ranks: it patches torch.

        self.module, self.rank = megatron_gpt, dist.get_rank()
        self.run = megatron_gpt.build(megatron_gpt.Layout(**self.layout))
        self.chunk = self.run.model[0]
        self.prepare()

    @classmethod
    def main(cls, logdir):
        return cls().train(logdir, cls.steps)

    def train(self, logdir, until):
        run = self.run
        with shardscope.watch(
            run.model, run.optimizer, logdir=logdir, start_step=run.step, strict=True
        ):
            losses = []
            while run.step < until:
                self.before_step()
                losses.append(run.train_step())
            return losses

    def prepare(self):
        pass

    def before_step(self):
        pass

    def weight(self, ending):
        """The last of this rank's whose name ends so."""
        return [own for name, own in self.chunk.named_parameters() if name.endswith(ending)][-1]
