"""What the kinds of attention and experts add to a step that is watched already.

The method is that of ``overhead.py``. The first line of each table is the baseline again, and so
shows the noise.
"""

import argparse
import importlib.util
import statistics

import torch

from overhead import DEFAULT_KINDS, SHAPES, gpt, ours, reduce_noise, take_turns

ATTENTION = ["attention_logit", "attention_entropy"]
SEQUENCE, INTERVAL = 1024, 10


def with_attention(kinds, every):
    return ours(kinds=[*DEFAULT_KINDS, *kinds], every=dict.fromkeys(kinds, every))


def compare(title, contenders, model, tokens, rounds):
    """Prints a table, and returns each contender's median as a share of the baseline's step."""
    baseline = ours(kinds=DEFAULT_KINDS)
    contenders = {"nothing": baseline, **contenders}
    base, added = take_turns(baseline, contenders, model, tokens, rounds)
    print(f"\n{title}: a watched step takes {1e3 * base:.0f} ms")
    print(f"{'':36}{'added':>8}{'quartiles':>20}")
    medians = {}
    for name, times in added.items():
        low, medians[name], high = (time / base for time in statistics.quantiles(times))
        print(f"{name:36}{medians[name]:+8.1%}{f'{low:+.1%} to {high:+.1%}':>20}")
    return medians


def attention(rounds):
    width, layers, _, _, vocabulary = SHAPES["small"]
    tokens = torch.randint(vocabulary, (1, SEQUENCE))
    contenders = {
        "attention_logit, measured": with_attention(ATTENTION[:1], 1),
        "both, measured": with_attention(ATTENTION, 1),
        "both, not due": with_attention(ATTENTION, 10**9),
    }
    title = f"A GPT of width {width}, {layers} layers and sequences of {SEQUENCE}"
    medians = compare(title, contenders, gpt(width, layers, vocabulary), tokens, rounds)
    total = medians["both, measured"] + (INTERVAL - 1) * medians["both, not due"]
    print(f"{f'both, every {INTERVAL}th step':36}{total / INTERVAL:+8.1%}")


class Mixtral(torch.nn.Module):
    def __init__(self, width, layers, vocabulary):
        import transformers

        super().__init__()
        config = transformers.MixtralConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=2 * width,
            num_hidden_layers=layers,
            num_attention_heads=4,
            num_key_value_heads=4,
            use_cache=False,
        )
        self.model = transformers.MixtralForCausalLM(config)

    def forward(self, tokens):
        return self.model(tokens).logits


def experts(rounds):
    width, layers, batch, sequence, vocabulary = SHAPES["small"]
    tokens = torch.randint(vocabulary, (batch, sequence))
    kinds = ("expert_load", "expert_output")
    contenders = {kind: ours(kinds=[*DEFAULT_KINDS, kind]) for kind in kinds}
    title = f"A Mixtral of width {width}, {layers} layers and 8 experts"
    compare(title, contenders, Mixtral(width, layers, vocabulary), tokens, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    rounds = parser.parse_args().rounds
    reduce_noise()
    attention(rounds)
    if importlib.util.find_spec("transformers"):
        experts(rounds)


if __name__ == "__main__":
    main()
