"""A Llama and a mixture of experts, with the modules of transformers' and no dependency on it.

Both have fixed shapes and no host sync, so that they can be compiled and captured whole.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn


def rotation_for(tokens, width, like):
    """The cosines and sines of rotary position embeddings."""
    frequencies = (torch.arange(0, width, 2, device=like.device) * -math.log(1e4) / width).exp()
    angles = torch.arange(tokens, device=like.device)[:, None] * frequencies.repeat(2)
    return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


def rotate(x, rotation):
    first, second = x.chunk(2, dim=-1)
    return x * rotation[0] + torch.cat([-second, first], dim=-1) * rotation[1]


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width, heads, key_heads):
        super().__init__()
        self.head_width = width // heads
        self.q_proj, self.o_proj = (nn.Linear(width, width, bias=False) for _ in range(2))
        shared = key_heads * self.head_width
        self.k_proj, self.v_proj = (nn.Linear(width, shared, bias=False) for _ in range(2))

    def forward(self, x, rotation):
        heads = []
        for projection in (self.q_proj, self.k_proj, self.v_proj):
            heads.append(projection(x).unflatten(-1, (-1, self.head_width)).transpose(1, 2))
        queries, keys, values = rotate(heads[0], rotation), rotate(heads[1], rotation), heads[2]
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, enable_gqa=keys.shape[1] < queries.shape[1]
        )
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, width, hidden):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.act_fn = nn.SiLU()
        self.down_proj = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Experts(nn.Module):
    """Each expert picks the same number of tokens, twice its even share."""

    def __init__(self, width, hidden, experts):
        super().__init__()
        self.router = nn.Linear(width, experts, bias=False)
        self.experts = nn.ModuleList(MLP(width, hidden) for _ in range(experts))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        capacity = 2 * len(tokens) // len(self.experts)
        weights, picks = self.router(tokens).softmax(dim=1).T.topk(capacity)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            output = expert(tokens.index_select(0, picks[number])) * weights[number, :, None]
            mixed = mixed.index_add(0, picks[number], output)
        return mixed.view_as(x)


class Layer(nn.Module):
    def __init__(self, width, heads, key_heads, hidden, experts=0):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = RMSNorm(width), RMSNorm(width)
        self.self_attn = Attention(width, heads, key_heads)
        self.mlp = Experts(width, hidden, experts) if experts else MLP(width, hidden)

    def forward(self, x, rotation):
        x = x + self.self_attn(self.input_layernorm(x), rotation)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(nn.Module):
    def __init__(self, vocabulary, layers, width, **layer):
        super().__init__()
        self.embed_tokens = nn.Embedding(vocabulary, width)
        nn.init.normal_(self.embed_tokens.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(width, **layer) for _ in range(layers))
        self.norm = RMSNorm(width)
        self.lm_head = nn.Linear(width, vocabulary, bias=False)
        self.lm_head.weight = self.embed_tokens.weight

    def forward(self, tokens):
        """The loss of predicting each next token."""
        x = self.embed_tokens(tokens)
        rotation = rotation_for(x.shape[1], self.layers[0].self_attn.head_width, x)
        for layer in self.layers:
            x = layer(x, rotation)
        logits = self.lm_head(self.norm(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), tokens.roll(-1, 1).flatten())
