"""Train a small GPT on real text with a few junk documents in it, and follow the alerts to them.

    python examples/junk_documents.py

The text is Python's language reference, which comes with Python. The junk is what a crawl picks up:
a file of zeros, text that was decoded wrongly, and a progress bar. Nothing tells the monitor where
it is. With keep_inputs=True, each alert leads to a sample and a token.
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import nn

import shardscope
from shardscope.cli import main as shardscope_command

WIDTH, LAYERS, VOCABULARY = 64, 2, 256
LENGTH, BATCH, MICROBATCHES = 64, 4, 2
TEXT = "".join(topics.values()).encode("ascii", "replace")
JUNK = {
    (150, 1, 2): bytes(100),
    (200, 0, 3): "Ã¢â€".encode() * 20,
    (250, 1, 0): "░▒▓█".encode() * 20,
}
"""The junk documents, by step, microbatch and sample."""


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.02)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        x = self.tokens(input_ids) + self.positions(torch.arange(LENGTH))
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


def draw_microbatch(step: int, microbatch: int) -> torch.Tensor:
    starts = torch.randint(len(TEXT) - LENGTH - 1, (BATCH,)).tolist()
    documents = [
        JUNK.get((step, microbatch, sample), TEXT[start:])[: LENGTH + 1]
        for sample, start in enumerate(starts)
    ]
    return torch.tensor([list(document) for document in documents])


def train(logdir: str, steps: int = 280, seed: int = 0) -> None:
    torch.manual_seed(seed)
    model = GPT()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95))
    with shardscope.watch(model, optimizer, logdir=logdir, keep_inputs=True) as monitor:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            for microbatch in range(MICROBATCHES):
                tokens = draw_microbatch(step, microbatch)
                logits = model(tokens[:, :-1])
                loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
                monitor.scalar("loss", loss)
                (loss / MICROBATCHES).backward()
            optimizer.step()


def show_documents(logdir: str) -> None:
    """Print each alert's kept inputs as text, as a tokenizer's ``decode`` would."""
    run = shardscope.load(logdir)
    for alert in run.alerts:
        print(f"\nThe microbatch of the alert at step {alert.step}:")
        for sample, ids in enumerate(run.inputs(alert)["input_ids"].tolist()):
            print(f"  {sample}: {bytes(ids).decode(errors='replace')!r}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--logdir", default="runs/junk")
    arguments = parser.parse_args()
    train(arguments.logdir, seed=arguments.seed)
    print("\n$ shardscope report", arguments.logdir)
    shardscope_command(["report", arguments.logdir])
    show_documents(arguments.logdir)


if __name__ == "__main__":
    main()
