"""Attention logits and expert loads of an unsharded model, the slow and obvious way."""

import math
import re

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

import shardscope
from support.reference import Reference

ATTENTION = ("attention_logit", "attention_entropy")
STATS = ["max", "min", "mean", "norm", "count"]
_ROUTED_EXPERT = re.compile(r"\.(routed_)?experts\.")


def products(queries, keys, scale=None):
    """All logits, from ``[batch, head, position, width]``."""
    keys = keys.repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    scale = queries.shape[-1] ** -0.5 if scale is None else scale
    return queries.detach().double() @ keys.detach().double().mT * scale


def causal(logits):
    is_later = torch.ones(logits.shape[-2:], dtype=torch.bool).triu(1)
    return logits.masked_fill(is_later, -math.inf)


def per_query(logits, sinks=None):
    """The largest logit and the entropy of each query that sees a key, flattened."""
    logits = logits.detach().double()
    largest = logits.max(dim=-1).values
    if sinks is not None:
        column = sinks.detach().double().view(-1, 1, 1).expand(*logits.shape[:-1], 1)
        logits = torch.cat([logits, column], dim=-1)
    entropies = torch.special.entr(logits.softmax(dim=-1)).sum(dim=-1)
    has_keys = largest != -math.inf
    return largest[has_keys], entropies[has_keys]


def add_attention(reference, name, logits, sinks=None):
    if reference.model.training:
        largest, entropies = per_query(logits, sinks)
        reference.add("attention_logit", name, largest)
        reference.add("attention_entropy", name, entropies)
        for head in range(logits.shape[1] if logits.dim() == 4 else 0):
            sink = None if sinks is None else sinks.flatten()[head]
            for kind, values in zip(ATTENTION, per_query(logits[:, [head]], sink), strict=True):
                reference.add_member(kind, name, head, values)


def one_hot_counts(choices, experts):
    return F.one_hot(choices.long().flatten(), experts).sum(dim=0)


def assert_same_loads(logdir, steps):
    """Each expert's stored count is that of a reference's steps."""
    loads = {}
    for tensors in steps.values():
        for (kind, name), counts in tensors.items():
            if kind == "expert_load":
                loads.setdefault(name, []).append(counts.tolist())
    stored = shardscope.load(logdir).expert_loads
    assert {name: counts.tolist() for name, counts in stored.items()} == loads


def assert_same_members(logdir, steps, without=None, tolerance=1e-4):
    """Each head's and each expert's stored values are those of a reference's steps."""
    run, expected = shardscope.load(logdir), {}
    for place, tensors in enumerate(steps.values()):
        members = dict(tensors.members)
        counts = [len(loads) for (kind, _), loads in tensors.items() if kind == "expert_load"]
        for (kind, name), x in tensors.items():
            if kind in ("weight", "weight_grad") and counts and _ROUTED_EXPERT.search(name):
                _add_experts_of_weight(members, kind, name, x, counts[0])
        for (kind, name), values in members.items():
            if not (without and without(kind, name)):
                shape = (len(steps), len(values))
                expected.setdefault((kind, name), np.full(shape, np.nan))[place] = values
    stored = {**run.per_head, **run.per_expert}
    for (kind, name), values in expected.items():
        noise = tolerance * np.nanmax(abs(values)) / 100
        actual = stored.get(kind, {}).get(name)
        assert actual is not None, f"{kind} {name} has no members"
        np.testing.assert_allclose(actual, values, rtol=tolerance, atol=noise, err_msg=name)


def _add_experts_of_weight(members, kind, name, x, count):
    numbered = re.fullmatch(r"(.*experts\.)(\d+)(\..*)", name)
    if numbered is None:
        members[kind, name] = x.view(count, -1).square().mean(dim=1).sqrt().tolist()
    else:
        family = members.setdefault((kind, f"{numbered[1]}*{numbered[3]}"), [math.nan] * count)
        family[int(numbered[2])] = float(x.square().mean().sqrt())


def report_to(monitor, model):
    """Give the monitor to the modules that call ``observe``."""
    for module in model.modules():
        module.monitor = monitor


class Attention(nn.Module):
    monitor = None

    def __init__(self, dropout, is_fused):
        super().__init__()
        self.query, self.key, self.value, self.proj = (nn.Linear(8, 8) for _ in range(4))
        self.dropout, self.is_fused = dropout, is_fused

    def heads(self, x):
        projections = (self.query, self.key, self.value)
        return [linear(x).unflatten(-1, (-1, 2)).transpose(1, 2) for linear in projections]

    def forward(self, x):
        queries, keys, values = self.heads(x)
        if self.is_fused:
            mixed = F.scaled_dot_product_attention(
                queries, keys, values, dropout_p=self.dropout, is_causal=True
            )
        else:
            logits = queries @ keys.transpose(2, 3) * 2**-0.5
            logits = logits + torch.full_like(logits, -math.inf).triu(1)
            if self.monitor is not None:
                self.monitor.observe(self, logits, attention=True)
            mixed = F.dropout(F.softmax(logits, dim=-1), self.dropout) @ values
        return self.proj(mixed.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, dropout, is_fused):
        super().__init__()
        self.attention = Attention(dropout, is_fused)
        self.mlp = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8))

    def forward(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Decoder(nn.Module):
    """It has the same weights every time. ``run_block`` may wrap each block's call."""

    def __init__(self, dropout=0.0, is_fused=True, run_block=None):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(16, 8)
        self.blocks = nn.ModuleList(Block(dropout, is_fused) for _ in range(2))
        self.run_block = run_block

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x) if self.run_block is None else self.run_block(block, x)
        return x


def expected_of(decoder, train):
    """A reference's steps with only the attention kinds, from ``train(decoder, optimizer)``."""
    reference = Reference(nn.Module())
    for number, block in enumerate(decoder.blocks):

        def note(attention, args, name=f"blocks.{number}.attention"):
            queries, keys, _ = attention.heads(args[0])
            add_attention(reference, name, causal(products(queries, keys)))

        block.attention.register_forward_pre_hook(note)
    optimizer = torch.optim.SGD(decoder.parameters(), lr=0.1)
    optimizer.register_step_post_hook(lambda *_: reference.end_step())
    train(decoder, optimizer)
    return reference.steps
