"""A GPT as the speedruns train it: Muon, projections that start at zero, learnt mixing weights,
norms without weights, capped logits, and no clipping.
"""

import torch
import torch.nn.functional as F
from torch import nn

from corpus.recipes.loop import train
from corpus.recording import VOCABULARY

STEPS, WIDTH, HEADS, LAYERS, LENGTH = 1200, 64, 2, 4, 64


def norm(x):
    return F.rms_norm(x, x.shape[-1:])


def zero_projection(inputs):
    layer = nn.Linear(inputs, WIDTH, bias=False)
    nn.init.zeros_(layer.weight)
    return layer


def rotate(x):
    half = x.shape[-1] // 2
    angles = torch.outer(torch.arange(LENGTH), 1e4 ** -torch.linspace(0, 1, half))
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones(()), angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        self.out = zero_projection(WIDTH)

    def forward(self, x):
        parts = (self.q(x), self.k(x), self.v(x))
        q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(norm(rotate(q)), norm(rotate(k)), v, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = zero_projection(4 * WIDTH)

    def forward(self, x):
        return self.down(self.up(x).relu().square())


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.keep = nn.Parameter(torch.ones(1))
        self.skip = nn.Parameter(torch.zeros(1))
        self.attention, self.mlp = Attention(), MLP()

    def forward(self, x, embedded):
        x = self.keep * x + self.skip * embedded
        x = x + self.attention(norm(x))
        return x + self.mlp(norm(x))


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.head.weight, std=1e-3)

    def forward(self, tokens, targets):
        x = embedded = norm(self.embed(tokens))
        for block in self.blocks:
            x = block(x, embedded)
        logits = 15 * torch.tanh(self.head(norm(x)) / 15)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def gpt(run):
    model = GPT()
    inner = list(model.blocks.parameters())
    groups = [
        {"params": [model.embed.weight], "lr": 0.3},
        {"params": [model.head.weight], "lr": 0.008},
        {"params": [weight for weight in inner if weight.dim() == 1], "lr": 0.04},
    ]
    adam = torch.optim.AdamW(groups, betas=(0.8, 0.95), eps=1e-10, weight_decay=0)
    muon = torch.optim.Muon([weight for weight in inner if weight.dim() == 2], 0.02)

    def share_of_rate(step):
        return min((step + 1) / 40, 1, 2 * (1 - step / STEPS))

    def loss_of_batch():
        tokens = run.text("python", 8, LENGTH + 1)
        return model(tokens[:, :-1], tokens[:, 1:])

    schedulers = [torch.optim.lr_scheduler.LambdaLR(each, share_of_rate) for each in (adam, muon)]
    train(run, model, [adam, muon], loss_of_batch, STEPS, schedulers)
