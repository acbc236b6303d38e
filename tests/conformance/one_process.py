"""What the conformance tests share: their data, tiny models, and the run in one process.

A test trains a model on several ranks, and the same model unsharded on a single rank. It first
compares their final weights, so that a fault of the stack is not taken for one of the monitor.
"""

import dataclasses
import os
import zlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from support.conformance import long_text
from support.frameworks import follow_attention, follow_routers
from support.reference import Reference

STEPS, VOCABULARY, SGD_RATE = 3, 32, 0.05
TOKENS = torch.randint(VOCABULARY, (STEPS, 4, 2, 6), generator=torch.Generator().manual_seed(0))
"""Indexed by step, microbatch, sequence and position."""


def microbatches(accumulation=1, replica=0, replicas=1):
    """One replica's tokens, by step and microbatch. The replicas take microbatches in turn."""
    return TOKENS[:, replica : accumulation * replicas : replicas]


def for_long(train_watched, *args):
    """Call a function that trains, with real text for several hundred steps in place of three."""
    global TOKENS
    TOKENS = long_text(*TOKENS.shape[1:]) % VOCABULARY
    train_watched(*args)


def set_launcher_variables():
    """Set what ``torchrun`` would. The process group exists already, so no port is opened."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")


def fill_by_name(named_parameters):
    """Give each weight values that depend on its name alone, whichever rank holds it."""
    for name, parameter in named_parameters:
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        nn.init.normal_(parameter, std=0.3, generator=generator)


class Block(nn.Module):
    def __init__(self, width=7, hidden=13):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, hidden)
        self.act = nn.GELU()
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class TinyModel(nn.Module):
    """By default, most of its weights have sizes that do not divide among 2, 3 or 4 ranks."""

    def __init__(self, width=7, hidden=13):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, width)
        self.layers = nn.Sequential(Block(width, hidden), Block(width, hidden))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.layers(self.embed(tokens)))


def cross_entropy(logits, tokens):
    """The loss of predicting each next token."""
    return nn.functional.cross_entropy(logits[:, :-1].float().transpose(1, 2), tokens[:, 1:])


def loss_from_logits(model, tokens):
    return cross_entropy(model(tokens), tokens)


def loss_from_labels(model, tokens):
    """For a Hugging Face model, which computes its own loss."""
    return model(input_ids=tokens, labels=tokens).loss


def hugging_face_model(model_type, **options):
    """A causal language model of two layers. ``options`` go to its configuration."""
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 16,
        "intermediate_size": 24,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 4,
        "initializer_range": 0.2,
        "use_cache": False,
    }
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **settings | options)
    return AutoModelForCausalLM.from_config(config).train()


def trainable(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=SGD_RATE, foreach=False)


def adam(parameters):
    """With so large an ``eps``, the final weights show a gradient that has the wrong scale."""
    return torch.optim.Adam(parameters, lr=0.02, eps=0.01, foreach=False)


def train(model, optimizer, loss_of, batches):
    """The plain loop, for the stacks that do not bring their own."""
    for step in batches:
        optimizer.zero_grad()
        for tokens in step:
            (loss_of(model, tokens) / len(step)).backward()
        optimizer.step()


@dataclasses.dataclass
class Expected:
    steps: dict
    """The reference's tensors, by step."""
    weights: dict
    """The weights after the last step, by name."""
    unclipped: dict = dataclasses.field(default_factory=dict)
    """The gradients' norm before clipping, by step."""


def measure(
    model, optimizer, loss_of, batches, *, state=(), clip=None, log_clipped=False, attention=False
):
    """Train the unsharded model, and keep every tensor.

    ``state`` names the optimizer's state to keep, along with the updates. With ``clip``, the
    gradients are kept as they are before clipping, unless ``log_clipped`` is set.
    """
    reference, unclipped = follow_routers(Reference(model)), {}
    if attention:
        follow_attention(reference)
    for number, step in enumerate(batches, start=1):
        optimizer.zero_grad()
        for tokens in step:
            (loss_of(model, tokens) / len(step)).backward()
        if not log_clipped:
            reference.weights()
        if clip is not None:
            unclipped[number] = float(nn.utils.clip_grad_norm_(model.parameters(), clip))
            assert unclipped[number] > 2 * clip, "clipping has to make a clear difference"
        if log_clipped:
            reference.weights()
        update(reference, optimizer, dict(model.named_parameters()), state)
        reference.end_step()
    return Expected(reference.steps, whole_weights(model), unclipped)


def update(reference, optimizer, weights, state):
    """Step the optimizer. If ``state`` names any, keep that state and the ``weights``' updates."""
    before = {
        name: weight.detach().to(torch.float64, copy=True) for name, weight in weights.items()
    }
    optimizer.step()
    for name, weight in weights.items():
        if state and weight.requires_grad:
            reference.add("update", name, weight.double() - before[name])
            for key in state:
                reference.add(key, name, optimizer.state[weight][key])


def whole_weights(model):
    """A copy of each weight, by name. DTensors are gathered, so all ranks have to call this."""
    weights = {}
    for name, parameter in model.named_parameters():
        if isinstance(parameter, DTensor):
            parameter = parameter.full_tensor()
        weights[name] = parameter.detach().clone()
    return weights


def split_dim(shard, whole):
    """The dimension along which ``shard`` is part of ``whole``, or ``None`` if it is all of it."""
    for dim in range(whole.dim()):
        if shard.shape[dim] != whole.shape[dim]:
            return dim
    return None


def gather_shards(weights, whole, group):
    """Join the ``weights`` that are split over ``group``, as their shapes in ``whole`` show."""
    joined = dict(weights)
    for name, weight in weights.items():
        dim = split_dim(weight, whole[name])
        if dim is not None:
            shards = [torch.empty_like(weight) for _ in range(group.size())]
            dist.all_gather(shards, weight, group=group)
            joined[name] = torch.cat(shards, dim)
    return joined


def assert_same_weights(outcomes, expected, tolerance=1e-5):
    """Each rank returned some whole weights. All equal the reference's, and none is missing."""
    names = set()
    for outcome in outcomes:
        names.update(outcome.value)
        wanted = {name: expected.weights[name] for name in outcome.value}
        torch.testing.assert_close(outcome.value, wanted, rtol=tolerance, atol=tolerance)
    assert names == expected.weights.keys()
