"""Train a small GPT with experts until it really goes unstable, and let shardscope say where.

    python examples/go_unstable.py attention

attention   a high learning rate and no QK norm: the attention logits grow without bound
experts     no load balancing and no warm-up: the routers come to use only a few experts
healthy     a lower rate, with QK norm, a balancing loss and a warm-up

No fault is planted. With --safeguarded, a recipe gets its QK norm or its balancing loss back.
"""

import argparse
import dataclasses
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import shardscope
from shardscope.cli import main as shardscope_command

WIDTH, HEADS, LAYERS, EXPERTS = 64, 4, 2, 8
VOCABULARY, LENGTH, BATCH = 128, 64, 16


@dataclasses.dataclass(frozen=True)
class Recipe:
    has_qk_norm: bool = True
    balancing: float = 0.1
    rate: float = 0.03
    warm_up: int = 100

    def safeguarded(self) -> "Recipe":
        return Recipe(rate=self.rate, warm_up=self.warm_up)


RECIPES = {
    "attention": Recipe(has_qk_norm=False, rate=0.1),
    "experts": Recipe(balancing=0.0, warm_up=1),
    "healthy": Recipe(),
}


class Attention(nn.Module):
    def __init__(self, has_qk_norm: bool) -> None:
        super().__init__()
        self.has_qk_norm = has_qk_norm
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.proj = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.has_qk_norm:
            query, key = (F.rms_norm(heads, heads.shape[-1:]) for heads in (query, key))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.proj(mixed.transpose(1, 2).flatten(2))


class MixtureOfExperts(nn.Module):
    """Each token goes to one expert, as in the Switch Transformer."""

    monitor: shardscope.Monitor

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(EXPERTS)
        )

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the output and the balancing loss."""
        scores = self.router(x).softmax(dim=-1)
        weights, choices = scores.max(dim=-1)
        self.monitor.observe(self.router, choices, experts=EXPERTS)  # All that a router needs.

        output = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            is_chosen = choices == number
            output[is_chosen] = expert(x[is_chosen])
        shares = F.one_hot(choices, EXPERTS).float().mean(dim=(0, 1))
        return weights[..., None] * output, EXPERTS * shares @ scores.mean(dim=(0, 1))


class Layer(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.attention = Attention(recipe.has_qk_norm)
        self.moe = MixtureOfExperts()

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = x + self.attention(self.norm1(x))
        routed, imbalance = self.moe(self.norm2(x))
        return x + routed, imbalance


class GPT(nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.layers = nn.ModuleList(Layer(recipe) for _ in range(LAYERS))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x, imbalances = self.tokens(tokens) + self.positions(torch.arange(LENGTH)), []
        for layer in self.layers:
            x, imbalance = layer(x)
            imbalances.append(imbalance)
        return self.head(self.norm(x)), torch.stack(imbalances).mean()


def train(recipe: Recipe, logdir: str, steps: int, seed: int = 0) -> None:
    """Train on Python's language reference, which comes with Python."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))
    torch.manual_seed(seed)
    model = GPT(recipe)
    optimizer = torch.optim.AdamW(model.parameters(), recipe.rate, (0.9, 0.95), weight_decay=0)
    warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, 1 / recipe.warm_up, 1, recipe.warm_up)
    kinds = ["activation", "weight", "weight_grad"]
    kinds += ["attention_logit", "attention_entropy", "expert_load"]

    with shardscope.watch(model, optimizer, logdir=logdir, kinds=kinds) as monitor:
        for layer in model.layers:
            layer.moe.monitor = monitor
        for _ in range(steps):
            starts = torch.randint(len(text) - LENGTH - 1, (BATCH, 1))
            tokens = text[starts + torch.arange(LENGTH + 1)]
            logits, imbalance = model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
            monitor.scalar("loss", loss)
            optimizer.zero_grad()
            (loss + recipe.balancing * imbalance).backward()
            optimizer.step()
            warm_up.step()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("recipe", choices=RECIPES)
    parser.add_argument("--safeguarded", action="store_true")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logdir", default="runs")
    arguments = parser.parse_args()
    recipe, logdir = RECIPES[arguments.recipe], f"{arguments.logdir}/{arguments.recipe}"
    if arguments.safeguarded:
        recipe, logdir = recipe.safeguarded(), f"{logdir}-safeguarded"
    train(recipe, logdir, arguments.steps, arguments.seed)
    print("\n$ shardscope report", logdir)
    shardscope_command(["report", logdir])


if __name__ == "__main__":
    main()
