"""``log_to=`` on the real clients, checked by reading back what they have stored."""

import math
import os
import signal
import subprocess
import sys
import time

import mlflow
import numpy as np
import psutil
import pytest
import stores
import torch
import torch.distributed as dist
import wandb
from PIL import Image
from torch import nn

import shardscope
from shardscope.sinks import loggers
from support import models
from support.loops import OUTPUT, means, take_step, unit
from support.manual import run_block
from support.models import Net, Split
from support.ranks import Ranks
from support.reference import Reference, assert_matches, read_scalars

READERS = {"wandb": stores.in_wandb, "mlflow": stores.in_mlflow}
each_logger = pytest.mark.parametrize("logger", READERS)


@pytest.fixture(scope="module")
def logger_ranks():
    pool = Ranks("wandb", "mlflow")
    yield pool
    pool.close()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Both loggers are set up by the environment alone, as when the trainer uses neither."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_PROJECT", "team")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "team")
    monkeypatch.setattr(loggers, "_PATIENCE", 240.0)  # For a busy machine.
    return tmp_path


def train_beside_a_trainer(folder, logger):
    """The last rank has the trainer's run, as under Megatron, and only it knows where that is."""
    os.chdir(folder)
    loggers._PATIENCE = 240.0
    has_run = dist.get_rank() == 1
    os.environ["WANDB_RUN_ID"] = "trainer"
    if logger == "wandb":
        mode = "offline" if has_run else "disabled"
        wandb.init(mode=mode, project="team", name="gpt", dir=folder / "store")
    elif has_run:
        mlflow.set_tracking_uri(f"sqlite:///{folder}/store/mlflow.db")
        mlflow.set_experiment("team")
        mlflow.start_run(run_name="gpt")
    net = Net(Split(models.groups(2)[0]))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with shardscope.watch(net, optimizer, logdir=folder / "run", log_to=logger, strict=True):

        def log(step):
            if has_run:
                (wandb.log if logger == "wandb" else mlflow.log_metrics)({"loss": step}, step=step)

        models.train(net, optimizer, 4, between=log)
    wandb.finish() if logger == "wandb" else mlflow.end_run()


@each_logger
def test_exact_steps_stand_beside_a_trainers_run_on_another_rank(logger_ranks, tmp_path, logger):
    (tmp_path / "store").mkdir()
    outcomes = logger_ranks(2, train_beside_a_trainer, tmp_path, logger)
    theirs, ours = sorted(READERS[logger](tmp_path / "store"), key=lambda run: run.name)
    assert (theirs.name, ours.name, ours.place) == ("gpt", "gpt (shardscope)", "team")
    assert theirs.steps == {step: {"loss": step} for step in range(1, 5)} and ours.id != theirs.id

    net = Net(Split())
    expected, optimizer = Reference(net), torch.optim.SGD(net.parameters(), 0.01)
    models.train(net, optimizer, 4, between=lambda _: (expected.weights(), expected.end_step()))
    assert_matches(ours.steps, expected.steps)
    assert ours.has_failed is False and not any(outcome.warnings for outcome in outcomes)


def start_wandb_late(folder):
    os.chdir(folder)
    loggers._PATIENCE = 240.0
    os.environ["WANDB_MODE"] = "offline"
    (folder / "wandb").mkdir()
    (folder / "wandb" / "wandb-resume.json").write_text('{"run_id": "trainer"}')
    model, optimizer = unit()
    with shardscope.watch(model, optimizer, log_to="wandb", strict=True) as monitor:
        take_step(model, optimizer)
        monitor.flush()
        assert wandb.run is None
        run = wandb.init(resume="auto", name="late")
        take_step(model, optimizer)
        wandb.log({"loss": 1})
    assert wandb.run is run and (folder / "wandb" / "wandb-resume.json").exists()
    wandb.finish()


def test_a_trainer_that_starts_wandb_later_gets_its_own_run(logger_ranks, tmp_path):
    logger_ranks(1, start_wandb_late, tmp_path)
    runs = {run.name == "late": run for run in stores.in_wandb(tmp_path)}
    assert runs[True].steps == {0: {"loss": 1}} and list(runs[False].steps) == [1, 2]


def test_a_resumed_job_goes_on_in_one_run_with_its_alerts_and_picture(watch, folder):
    def launch(values, **options):
        model, optimizer = unit()
        with watch(model, optimizer, logdir="run", log_to=list(READERS), **options) as monitor:
            for value in values:
                monitor.scalar("my loss (mean)", 2.0)
                take_step(model, optimizer, value)

    launch([1, 2, 3, 4])
    launch([30, 40, math.nan], start_step=2)
    launch([7])
    for read in READERS.values():
        resumed, fresh = read(folder)
        outputs = {step: float(values[OUTPUT]) for step, values in resumed.steps.items()}
        np.testing.assert_equal(outputs, {1: 1, 2: 2, 3: 30, 4: 40, 5: math.nan})
        assert (resumed.name, resumed.place, list(fresh.steps)) == ("run (shardscope)", "team", [1])
        assert [key for key in resumed.keys if key.startswith("model/my loss")]
        assert any("is the first to hold NaN" in text for text in resumed.alerts)
        assert resumed.steps[5]["alerts/count"] >= 1
        colours = [Image.open(path).getcolors(1 << 20) for path in resumed.pictures]
        assert [(255, 0, 160) in [colour for _, colour in found] for found in colours].count(True)


@pytest.mark.parametrize("charts", [None, "*"])
def test_a_large_model_stays_within_the_budget_of_keys(watch, folder, caplog, charts):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(150)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    options = {"charts": charts, "store_every": 2, "alerts": False}
    with watch(model, optimizer, logdir="run", log_to="wandb", **options) as monitor:
        for step in range(1, 5):
            if step == 4:
                monitor.scalar("late", 3.0)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    [run], charted = stores.in_wandb(folder), read_scalars(folder / "run")
    assert list(run.steps) == list(charted) == [1, 2, 4] and 900 <= len(run.keys) <= 1000
    assert {"model/late", "model/weight_grad.norm"} <= run.keys <= charted[4].keys()
    assert ("log_to sends at most" in caplog.text) == (charts is not None)
    assert charts or "activation.norm/149" in run.keys


def test_a_closer_look_reaches_the_logger_within_the_budget(watch, folder):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(150)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, logdir="run", log_to="wandb", alerts=False) as monitor:
        for change in ({}, {"kinds": ["activation", "weight", "update"]}, {"include": "149*"}):
            monitor.configure(**change)
            model(torch.ones(2)).sum().backward()
            optimizer.step()
    [run] = stores.in_wandb(folder)
    assert all(len(values) <= 1000 for values in run.steps.values())
    assert "update.norm/0.weight" in run.steps[2]
    assert run.steps[3].keys() == read_scalars(folder / "run")[3].keys()


def relay_process():
    while True:
        for child in psutil.Process().children():
            if "shardscope.loggers" in child.cmdline():
                return child
        time.sleep(0.01)


def test_a_logger_that_stalls_delays_nothing_and_catches_up(watch, reports, folder):
    model, optimizer = unit()
    with watch(model, optimizer, logdir="run", log_to="wandb"):
        take_step(model, optimizer, 1)
        relay = relay_process()
        relay.suspend()
        try:
            for step in range(2, 301):
                take_step(model, optimizer, 1)
                while len(reports) < step:
                    time.sleep(0.001)
            assert len(means(folder / "run")) == 300
        finally:
            relay.resume()
    assert list(stores.in_wandb(folder)[0].steps) == list(range(1, 301))


@pytest.mark.parametrize("fault", ["bad store", "killed"])
def test_a_logger_that_fails_costs_one_warning(watch, folder, monkeypatch, caplog, fault):
    if fault == "bad store":
        monkeypatch.setenv("MLFLOW_TRACKING_URI", "nonsense://me:s3cr3t@store")
    model, optimizer = unit()
    with watch(model, optimizer, logdir="run", log_to="mlflow") as monitor:
        take_step(model, optimizer, 1)
        if fault == "killed":
            relay_process().send_signal(signal.SIGKILL)
        for step in range(2, 6):
            monitor.flush()
            take_step(model, optimizer, step)
    assert means(folder / "run") == {step: step for step in range(1, 6)}
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "log_to='mlflow' has failed" in warning and ("nonsense" in warning or fault == "killed")
    assert "s3cr3t" not in warning


SCRIPT = """
import os, signal, sys, time, torch, shardscope
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
monitor = shardscope.watch(model, optimizer, logdir="run", log_to="wandb")
for _ in range(3):
    model(torch.ones(1)).sum().backward()
    optimizer.step()
if sys.argv[1] == "killed":
    monitor.flush()
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.parametrize("ending", ["exits", "killed"])
def test_the_last_steps_arrive_without_close(folder, ending):
    """The sender shares the job's stderr, so this also waits for it."""
    subprocess.run([sys.executable, "-c", SCRIPT, ending], capture_output=True)
    [run] = stores.in_wandb(folder)
    assert list(run.steps) == [1, 2, 3] and run.has_failed == (ending == "killed")


def test_the_manuals_line_sends_the_charts_to_wandb(folder):
    model, optimizer = unit()
    with run_block('log_to="wandb"', model=model, optimizer=optimizer)["monitor"]:
        take_step(model, optimizer, 3)
    [run] = stores.in_wandb(folder)
    assert run.steps[1][OUTPUT] == 3
    assert list(folder.glob("wandb/offline-run-*-shardscope-*"))  # As the manual says.
