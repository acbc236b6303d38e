"""Every Python block of the manual runs, as it stands, and does what its page says."""

import math
import os
import pathlib
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import go_unstable
import shardscope
from support import models
from support.manual import PAGES, ROOT, block_with, blocks_of, run_block
from support.ranks import Ranks

STEPS = 3
ELSEWHERE = {
    "watch_pretrain()": "test_megatron_lm.py",
    "integrations.megatron_bridge": "test_megatron_bridge.py",
    "watch_trainer(trainer)": "conformance/test_torchtitan_4.py",
    "integrations.olmo_core": "conformance/test_olmo_core.py",
    "deepspeed.initialize": "conformance/test_deepspeed.py",
    'log_to="wandb"': "loggers/test_loggers.py",
    "WeightSigns": "test_extending.py",
    "WeightDecay": "test_extending.py",
}
"""The blocks that need another environment, by some of their words, and the tests that run them."""
SCRIPTS = {"class Block": 1, "init_process_group": 2}
"""The blocks that are whole programs, with their numbers of ranks."""
CASES = {}
"""The blocks that need more than the small GPT, with their numbers of ranks and their set-ups."""


def runs(words, ranks=1):
    def register(function):
        CASES[words] = ranks, function
        return function

    return register


def stored_steps():
    """The steps of the one run in or below the working folder. Rank 0 has to close it first."""
    [folder] = {path.parent for path in pathlib.Path.cwd().rglob("*.shardscope")}
    return shardscope.load(folder).steps.tolist()


class Training:
    """The ``model`` and ``optimizer`` that most blocks assume, and any monitor that is made."""

    def __init__(self):
        self.model = go_unstable.GPT(go_unstable.Recipe())
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-3)
        self.batches = torch.randint(128, (STEPS, 4, go_unstable.LENGTH))
        self._watch = shardscope.watch

    def watch(self, *args, **options):
        self.monitor = self._watch(*args, **options)
        for layer in self.model.layers:
            layer.moe.monitor = self.monitor
        return self.monitor

    def train_step(self, batch):
        logits, imbalance = self.model(batch)
        self.optimizer.zero_grad()
        (logits.square().mean() + imbalance).backward()
        self.optimizer.step()

    def train(self):
        for batch in self.batches:
            self.train_step(batch)

    def run(self, code, **more):
        names = {"model": self.model, "optimizer": self.optimizer, "shardscope": shardscope}
        names |= {"batches": self.batches, "train_step": self.train_step, "checkpoint_step": 0}
        with mock.patch("shardscope.watch", self.watch):
            exec(code, names | more)


def with_its_own_monitor(code):
    training = Training()
    training.run(code)
    training.train()
    training.monitor.close()
    assert stored_steps()[0] == 1


def with_a_running_monitor(code):
    training = Training()
    with training.watch(training.model, training.optimizer) as monitor:
        training.train()
        monitor.flush()
        training.run(code, monitor=monitor)
        training.train()
    assert len(stored_steps()) >= 2 * STEPS


def with_a_stored_run(code):
    """``runs/gpt`` has heads and experts, and a NaN with its inputs."""
    training = Training()
    kinds = ["activation", "attention_logit", "expert_output"]
    options = {"logdir": "runs/gpt", "kinds": kinds, "keep_inputs": True}
    with training.watch(training.model, training.optimizer, **options):
        training.train()
        training.model.head.forward = lambda x: x * math.nan
        training.train_step(training.batches[0])
    training.run(code)


class RunsInForward(nn.Linear):
    def forward(self, x):
        query = super().forward(x)
        names = {"query": query, "key": x, "scale": 0.5, "router_scores": query[0, 0]}
        visible, loss = torch.ones(4, 4, dtype=torch.bool).tril(), query.sum()
        run_block(self.words, self=self, monitor=self.monitor, visible=visible, loss=loss, **names)
        return loss


@runs("attention=True")
@runs("experts=8")
@runs("rotated_query")
def in_a_forward_pass(words):
    kind, tag = {
        "attention=True": ("attention_logit", "attention_logit.max/0"),
        "experts=8": ("expert_load", "expert_load.max/0"),
        "rotated_query": ("activation", "activation.max/rotated_query"),
    }[words]
    model = nn.Sequential(RunsInForward(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with shardscope.watch(model, optimizer, logdir="run", kinds=kind) as model[0].monitor:
        model[0].words = words
        model(torch.randn(1, 2, 4, 8)).backward()
        optimizer.step()
    assert shardscope.load("run").series(tag)[0].tolist() == [1]


def train_and_close(words, model, step, steps=STEPS, **names):
    """Run a block that calls ``watch``, and then ``step`` with the block's names."""
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    names = run_block(words, model=model, optimizer=optimizer, **names)
    with names["monitor"]:
        for _ in range(steps):
            optimizer.zero_grad()
            step(names)
            optimizer.step()
    assert dist.get_rank() > 0 or stored_steps()[-1] == steps


@runs("torch.compile(model)")
def compiled(words):
    def step(names):
        names["model"](torch.randn(4, 8)).square().mean().backward()

    train_and_close(words, nn.Sequential(nn.Linear(8, 8), nn.GELU()), step, steps=10, torch=torch)


@runs("group=group", ranks=2)
def tensor_parallel(words):
    net = models.Net(models.Split(models.groups(2)[0]))
    train_and_close(words, net, lambda _: net.loss(net(models.batch(1, 0))).backward())


@runs("Schedule1F1B", ranks=2)
def pipelined(words):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    rank, x = dist.get_rank(), torch.randn(8, 8)
    model = nn.Sequential()
    model.add_module(f"stage{rank}", nn.Linear(8, 8))

    def step(names):
        if rank == 0:
            names["schedule"].step(x)
        else:
            names["schedule"].step(target=x)

    stage = PipelineStage(model, rank, 2, torch.device("cpu"))
    train_and_close(
        words, model, step, Schedule1F1B=Schedule1F1B, stage=stage, loss_fn=nn.MSELoss()
    )


@runs("reduce_scatter_tensor", ranks=2)
def reducing(words):
    model = nn.Linear(1, 4, bias=False)
    with shardscope.watch(model, logdir="run") as monitor:
        model(torch.tensor([1.0 + 2 * dist.get_rank()])).sum().backward()
        run_block(words, dist=dist, monitor=monitor, weight=model.weight, piece=torch.empty(2, 1))
        monitor.step()
    if dist.get_rank() == 0:
        assert shardscope.load("run").series("weight_grad.norm/weight")[1].tolist() == [4]


@runs("from_groups", ranks=4)
def describing_layouts(words):
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "tp"))
    run_block(words, mesh=mesh, tp_group=mesh.get_group("tp"), pp_group=mesh.get_group("pp"))


@runs("integrations.huggingface")
def with_hugging_face(words):
    import transformers

    config = transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(16, (32, 8))]
    arguments = transformers.TrainingArguments("out", max_steps=STEPS, use_cpu=True, report_to=[])
    run_block(words, model=transformers.GPT2LMHeadModel(config), arguments=arguments, data=data)
    assert shardscope.load("out/runs").series("model/loss")[0].tolist() == [1, 2, 3]


@runs("integrations.lightning")
def with_lightning(words):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(8, 1)

        def training_step(self, batch):
            return self.linear(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    run_block(words, model=Regression(), data=torch.utils.data.DataLoader(torch.randn(80, 8), 8))
    assert stored_steps() == list(range(1, 11))


def in_folder(folder, function, argument):
    os.chdir(folder)
    function(argument)


@pytest.fixture(scope="module")
def pool():
    ranks = Ranks("go_unstable")
    yield ranks
    ranks.close()


def ordinary_blocks():
    special = [*ELSEWHERE, *SCRIPTS, *CASES, "runs/first"]
    for page in PAGES:
        for number, code in enumerate(blocks_of(page), start=1):
            if not any(words in code for words in special):
                yield pytest.param(code, id=f"{page.stem}-{number}")


@pytest.mark.parametrize("code", list(ordinary_blocks()))
def test_a_block_runs_on_a_small_gpt(pool, tmp_path, code):
    if "shardscope.watch(" in code:
        set_up = with_its_own_monitor
    else:
        set_up = with_a_running_monitor if "monitor." in code else with_a_stored_run
    [outcome] = pool(1, in_folder, tmp_path, set_up, code)
    assert len(outcome.warnings) == (set_up is with_a_stored_run), outcome.warnings


@pytest.mark.parametrize("words", CASES)
def test_a_block_runs_in_its_own_setting(pool, tmp_path, words):
    size, set_up = CASES[words]
    outcomes = pool(size, in_folder, tmp_path, set_up, words)
    assert not any(outcome.warnings for outcome in outcomes)


@pytest.mark.parametrize("words", SCRIPTS)
def test_a_script_prints_what_its_page_shows(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(block_with(words))
    command = [sys.executable]
    if SCRIPTS[words] > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command += [f"--nproc-per-node={SCRIPTS[words]}"]
    result = subprocess.run([*command, "train.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    [line] = [line for line in result.stderr.splitlines() if line.startswith("shardscope: ")]
    assert line in (ROOT / "docs/getting-started.md").read_text()
    assert len(stored_steps()) == 200
    if words == "class Block":
        assert len(run_block('load("runs/first")')["norms"]) == 200


@pytest.mark.parametrize("words", ELSEWHERE)
def test_a_block_for_another_environment_has_its_test(words):
    assert block_with(words)
    test = (ROOT / "tests" / ELSEWHERE[words]).read_text()
    assert "support.manual" in test and words in test
