"""``shardscope compare`` tells rounding in 16 bits from faults, and says so in its exit status."""

import contextlib
import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import shardscope
from shardscope.cli import main

TOKENS, WIDTH, EXPERTS = 2048, 32, 4


class Mixture(nn.Module):
    """``moved`` tokens go to the next expert. Its layers are named as the test asks."""

    def __init__(self, name, moved, eps, tokens):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, eps, elementwise_affine=False)
        self.add_module(name, nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(EXPERTS)))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.name, self.choice = name, torch.arange(tokens) % EXPERTS
        self.choice[: EXPERTS * moved : EXPERTS] = 1

    def forward(self, x):
        x = self.norm(x)
        mixed = torch.zeros_like(x)
        for number, expert in enumerate(getattr(self, self.name)):
            mixed[self.choice == number] = expert(x[self.choice == number])
        return self.head(x + mixed)


def run(
    logdir,
    dtype=torch.bfloat16,
    name="experts",
    moved=0,
    eps=1e-5,
    tokens=TOKENS,
    gain=1.0,
    std=0.012,
):
    torch.manual_seed(0)
    model = Mixture(name, moved, eps, tokens).to(dtype)
    batch = (std * torch.randn(TOKENS, WIDTH))[:tokens].to(dtype)
    with shardscope.watch(model, logdir=logdir, grad_scale=1) as monitor:
        (gain * model(batch).float().square().sum() / WIDTH).backward()
        monitor.step()
    return str(logdir)


def first_difference(capsys, *words):
    status = main(["compare", *words, "--json"])
    first = json.loads(capsys.readouterr().out)["first"]
    assert status == (first is not None)
    return first


@pytest.mark.parametrize("name", ["experts", "ffns"])
@pytest.mark.parametrize("flags", [[], ["--tolerance", "0.01"]])
def test_a_few_rerouted_tokens_are_rounding(tmp_path, capsys, name, flags):
    a, b = run(tmp_path / "a", name=name), run(tmp_path / "b", name=name, moved=3)
    assert first_difference(capsys, a, b, *flags) is None


@pytest.mark.parametrize(("dtype", "moved"), [(torch.bfloat16, 256), (torch.float32, 1)])
def test_more_rerouted_tokens_than_rounding_explains_are_a_difference(
    tmp_path, capsys, dtype, moved
):
    a, b = run(tmp_path / "a", dtype), run(tmp_path / "b", dtype, moved=moved)
    first = first_difference(capsys, a, b)
    assert (first["name"], first["stat"], first["error"]) == ("experts.0", "count", moved / TOKENS)


def test_a_lost_token_is_no_rerouting(tmp_path, capsys):
    first = first_difference(capsys, run(tmp_path / "a"), run(tmp_path / "b", tokens=TOKENS - 1))
    assert (first["name"], first["stat"], float(first["error"])) == ("norm", "count", math.inf)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("moved", [0, 3])
def test_a_norm_that_is_three_percent_off_is_found(tmp_path, capsys, dtype, moved):
    a, b = run(tmp_path / "a", dtype), run(tmp_path / "b", dtype, moved=moved, eps=1e-6)
    first = first_difference(capsys, a, b)
    assert (first["kind"], first["name"], first["stat"]) == ("activation", "norm", "norm")
    assert first["error"] == pytest.approx(0.03, abs=0.003)


def test_a_norm_that_is_off_by_more_than_one_rounding_is_found_if_its_input_agrees(
    tmp_path, capsys
):
    """The epsilon against Megatron's default embeddings."""
    a, b = run(tmp_path / "a", std=0.028), run(tmp_path / "b", std=0.028, eps=1e-6)
    first = first_difference(capsys, a, b)
    assert (first["kind"], first["name"], first["stat"]) == ("activation", "norm", "norm")
    x = 0.028 * torch.randn(TOKENS, WIDTH, dtype=torch.float64)
    right, wrong = (nn.functional.layer_norm(x, [WIDTH], eps=eps).norm() for eps in (1e-5, 1e-6))
    assert first["error"] == pytest.approx(float(1 - right / wrong), abs=0.0003)
    assert first["error"] < 2 * 2**-8


class LanguageModel(nn.Module):
    """It returns its loss. ``shards`` round its MLP's sum as so many tensor-parallel ranks do."""

    def __init__(self, shards, offset):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(16, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 128), nn.Linear(128, WIDTH, bias=False)
        self.lm_head = nn.Linear(WIDTH, 256)
        # As if it had been trained, it is sure of each token.
        self.tokens.weight.data = self.tokens.weight.data.sign()
        self.positions.weight.data /= 10
        self.lm_head.weight.data = self.tokens.weight.data / 2
        self.lm_head.bias.data += offset
        self.shards = shards

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1]))
        parts = self.up(x).chunk(self.shards, -1), self.down.weight.chunk(self.shards, -1)
        x = x + sum(map(nn.functional.linear, *parts))
        logits = self.lm_head(x).float().flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens.flatten())


def language_run(logdir, dtype=torch.bfloat16, shards=1, offset=0, microbatches=1, gain=1.0):
    torch.manual_seed(0)
    model, batch = LanguageModel(shards, offset).to(dtype), torch.randint(256, (64, 16))
    with shardscope.watch(model, logdir=logdir, grad_scale=1) as monitor:
        for tokens in batch.chunk(microbatches):
            (gain * model(tokens) / microbatches).backward()
        monitor.step()
    return str(logdir)


def test_large_logits_make_rounding_in_the_gradients_larger(tmp_path, capsys):
    """A trained GPT-2's are near -100, where bfloat16 has steps of 0.5."""
    a = language_run(tmp_path / "a", torch.float32, offset=-130)
    b = language_run(tmp_path / "b", offset=-130, shards=4)
    assert first_difference(capsys, a, b) is None
    doubled = language_run(tmp_path / "doubled", offset=-130, shards=4, gain=2)
    assert first_difference(capsys, a, doubled)["kind"] == "activation_grad"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_loss_and_a_position_table_do_not_make_microbatch_sizes_differ(tmp_path, capsys, dtype):
    a, b = language_run(tmp_path / "a", dtype), language_run(tmp_path / "b", dtype, microbatches=4)
    assert first_difference(capsys, a, b) is None
    not_averaged = language_run(tmp_path / "summed", dtype, microbatches=4, gain=4)
    first = first_difference(capsys, a, not_averaged)
    assert (first["kind"], first["name"]) == ("activation_grad", "lm_head")


def test_gradients_that_are_three_percent_off_are_found(tmp_path, capsys):
    a, b = run(tmp_path / "a", name="ffns"), run(tmp_path / "b", name="ffns", gain=1.03)
    assert first_difference(capsys, a, b)["kind"] == "activation_grad"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_same_model_in_16_and_in_32_bits_is_the_same(tmp_path, capsys, dtype):
    a, b = run(tmp_path / "a", torch.float32, "ffns"), run(tmp_path / "b", dtype, "ffns")
    assert first_difference(capsys, a, b) is None


@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_the_exit_status_survives_a_closed_pipe(tmp_path, unbuffered):
    a, b = run(tmp_path / "a"), run(tmp_path / "b", eps=1e-6)
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed:
        for words, status in [([a, b], 1), ([a, b, "--json"], 1), ([a, a], 0), ([a, "missing"], 2)]:
            result = subprocess.run(
                [sys.executable, "-m", "shardscope", "compare", *words],
                env={**os.environ, "PYTHONUNBUFFERED": unbuffered},
                stdout=closed,
                stderr=closed,
            )
            assert result.returncode == status


# Runs that cannot be called the same.


def steps_of(
    logdir, steps=8, nan_at=None, dies_at=None, inputs=1.0, is_closed=True, dies_after=None
):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    monitor = shardscope.watch(model, optimizer, logdir=logdir)
    with contextlib.suppress(MemoryError), monitor:
        for step in range(1, steps + 1):
            loss = model(torch.randn(4, 8) * (math.nan if step == nan_at else inputs)).sum()
            if step == dies_at:
                raise MemoryError
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == dies_after:
                raise MemoryError
        if not is_closed:  # The copy is what a killed job leaves.
            monitor.flush()
            return shutil.copytree(logdir, f"{logdir}-killed")
    return str(logdir)


@pytest.mark.parametrize(
    ("of_a", "of_b", "words"),
    [
        ({}, {"dies_at": 5}, "B died: step 5 was not finished"),
        ({}, {"dies_after": 4}, "B died after step 4, of an exception"),
        ({"dies_at": 5}, {"dies_at": 5}, "A died"),
        ({"nan_at": 5}, {"nan_at": 5}, "both runs hold a NaN or an infinity at step 5"),
        ({"steps": 4}, {"nan_at": 5}, "B holds a NaN at its last step, 8"),
        ({}, {"steps": 4, "is_closed": False}, "B was killed after step 4"),
    ],
    ids=str,
)
def test_a_broken_run_is_never_the_same(tmp_path, capsys, of_a, of_b, words):
    runs = steps_of(tmp_path / "a", **of_a), steps_of(tmp_path / "b", **of_b)
    assert main(["compare", *runs]) == 2
    text = capsys.readouterr().out
    assert "UNKNOWN: " in text and words in text and "SAME" not in text
    assert main(["compare", *runs, "--json"]) == 2
    assert words in " ".join(json.loads(capsys.readouterr().out)["doubts"])
    assert main(["compare", *runs, "--steps", ":4"]) == 0


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (1, "activation", "0")),
        (["--exclude", "0"], (1, "activation", "1")),
        (["--name", "2*", "--kind", "weight_grad"], (1, "weight_grad", "2.weight")),
        (["--steps", "3:", "--kind", "activation"], (3, "activation", "0")),
        (["--steps", "1", "--kind", "weight"], None),
    ],
    ids=str,
)
def test_filters_choose_what_is_compared(tmp_path, capsys, flags, expected):
    runs = steps_of(tmp_path / "a"), steps_of(tmp_path / "b", inputs=2.0)
    first = first_difference(capsys, *runs, *flags)
    assert (first and (first["step"], first["kind"], first["name"])) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--kind", "weights"], "neither run has the kind 'weights'"),
        (["--exclude", "3.weight"], "matches nothing"),
        (["--exclude", "*"], "leave no row"),
        (["--steps", "20:"], "has no step of both runs"),
    ],
    ids=str,
)
def test_a_filter_that_leaves_nothing_is_refused(tmp_path, capsys, flags, words):
    logdir = steps_of(tmp_path)
    assert main(["compare", logdir, logdir, *flags]) == 2
    assert words in capsys.readouterr().err


def behind_a_zero_start(logdir, normalise, gain=1.0):
    """The gradient of ``keep`` is zero on paper, and most others are zero in fact."""
    torch.manual_seed(0)
    layers = nn.Sequential(*(nn.Linear(32, 32, bias=False) for _ in range(7)))
    model = nn.ModuleDict({"layers": layers, "head": nn.Linear(32, 64, bias=False)})
    model.keep = nn.Parameter(torch.tensor([1.1]))
    nn.init.zeros_(layers[-1].weight)
    nn.init.normal_(model.head.weight, std=1e-3)
    layers[-1].weight.register_hook(lambda gradient: gain * gradient)
    x = torch.randn(256, 32)
    with shardscope.watch(model, logdir=logdir, grad_scale=1) as monitor:
        hidden = model.keep * x + layers(x)
        logits = model.head(normalise(hidden, hidden.square().mean(-1, keepdim=True)))
        nn.functional.cross_entropy(logits, torch.arange(256) % 64).backward()
        monitor.step()
    return str(logdir)


def test_rounding_noise_is_no_difference_where_most_gradients_are_zero(tmp_path, capsys):
    a = behind_a_zero_start(tmp_path / "a", lambda x, squares: x * squares.rsqrt())
    b = behind_a_zero_start(tmp_path / "b", lambda x, squares: x / squares.sqrt())
    c = behind_a_zero_start(tmp_path / "c", lambda x, squares: x / squares.sqrt(), gain=1.01)
    assert first_difference(capsys, a, b) is None
    assert first_difference(capsys, a, c)["name"] == "layers.6.weight"
