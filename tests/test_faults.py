"""Whatever goes wrong with the monitor, training goes on and the user is told."""

import logging
import math
import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.alerts.builtin.spike import Spike
from shardscope.exchange.network import Network
from shardscope.merge.merger import Merger
from shardscope.runtime import worker
from shardscope.startup import rendezvous
from shardscope_hooks.kernels.cpu import NumbaKernel
from shardscope_hooks.recorder import Recorder
from support.loops import OUTPUT, means, take_step, unit
from support.reference import read_scalars


def try_to_watch(logdir, per_rank, environment=None):
    """Each rank adds its own options. Afterwards, a proper call must still work."""
    model, optimizer = unit()
    options = {"logdir": logdir, **per_rank[dist.get_rank()]}
    if "group" in options:
        options["group"] = shardscope.ProcessGroup(**options["group"])
    with pytest.MonkeyPatch.context() as patch, pytest.raises((ValueError, OSError)) as error:
        if environment and dist.get_rank() == 1:
            patch.setenv(*environment)
        shardscope.watch(model, optimizer, **options)
    with shardscope.watch(model, optimizer, logdir=logdir):
        take_step(model, optimizer)
    return error.type, str(error.value)


@pytest.mark.parametrize(
    ("per_rank", "environment", "error", "words"),
    [
        ([{}, {"every": 2}], None, ValueError, "every=1 on rank 0, but every=2 on rank 1"),
        ([{"kinds": "weight"}, {}], None, ValueError, "ranks disagree: kinds="),
        ([{}, {"every": 0}], None, ValueError, "on rank 1: every=0"),
        ([{"include": "wieght"}] * 2, None, ValueError, "nearest names are 'weight'"),
        ([{"group": {"tp_degree": 2}}, {}], None, ValueError, "tp_degree=2 on rank 0"),
        (
            [{"logdir": "/dev/null/run"}] * 2,
            None,
            OSError,
            "logdir='/dev/null/run' cannot be written",
        ),
        ([{}, {}], ("GLOO_SOCKET_IFNAME", "no-such"), ConnectionError, "set GLOO_SOCKET_IFNAME"),
    ],
)
def test_watch_raises_the_same_error_on_every_rank(
    ranks, tmp_path, per_rank, environment, error, words
):
    first, second = (o.value for o in ranks(2, try_to_watch, tmp_path, per_rank, environment))
    assert first == second and first[0] is error and words in first[1]
    assert means(tmp_path) == {1: 1}


def watch_alone(logdir):
    if dist.get_rank() == 0:
        with pytest.raises(TimeoutError, match="rank 1 did not join"):
            shardscope.watch(nn.Linear(1, 1), logdir=logdir, timeout=0.5)
    dist.barrier()


def test_watch_names_the_ranks_that_never_came(ranks, tmp_path):
    ranks(2, watch_alone, tmp_path)


def hold_different_rows(logdir):
    rank = dist.get_rank()
    model = nn.ModuleDict({"both": nn.Identity(), "late": nn.Identity()})
    if rank == 1:
        model["extra"] = unit()[0]
    with shardscope.watch(model, logdir=logdir, strict=True) as monitor:
        for step in (1, 2, 3):
            for _ in range(rank + 1):  # Ranks need not have as many microbatches.
                model["both"](torch.tensor([3.0 * rank]))
            if rank == 1:
                model["extra"](torch.ones(1)).backward()
            if rank == 1 and step == 2:
                model["late"](torch.tensor([7.0]))
            monitor.step()


def test_rows_that_only_one_rank_has_are_logged(ranks, tmp_path):
    ranks(2, hold_different_rows, tmp_path)
    steps = read_scalars(tmp_path).values()
    assert [step.get("activation.mean/late") for step in steps] == [None, 7, None]
    assert [(step["activation.mean/both"], step["weight.norm/extra.weight"]) for step in steps] == [
        (2, 1)
    ] * 3


def misbehave(logdir, how, culprit):
    """At step n the input is n on every rank, so a mean that is not its step was paired wrongly."""
    model, optimizer = unit()
    monitor = shardscope.watch(
        model, optimizer, logdir=logdir, group=shardscope.ProcessGroup(tp_degree=2)
    )
    for step in range(1, 7):
        if step == 3 and dist.get_rank() == culprit:
            monitor.flush()
            if how == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            monitor.close()
        take_step(model, optimizer, float(step))
    monitor.flush()
    if how != "dies":
        dist.barrier()  # The others' flush did not have to wait for this rank to leave.
    monitor.close()


@pytest.mark.parametrize("culprit", [0, 3])
@pytest.mark.parametrize(
    ("how", "cause"),
    [("closes", "closed its monitor"), ("dies", "died")],
)
def test_the_others_train_on_when_a_rank_falls_out(ranks, tmp_path, how, cause, culprit):
    outcomes = ranks.outcomes(4, misbehave, tmp_path, how, culprit)
    del outcomes[culprit]
    for outcome in outcomes:
        assert (outcome.error, outcome.status) == (None, 0)
        [warning] = outcome.warnings
        assert cause in warning and (how == "dies" or f"rank {culprit}" in warning)
    assert means(tmp_path) == {1: 1, 2: 2}


def with_a_late_peer(logdir):
    """Rank 1 begins only when rank 0 has taken 30 steps, and so has filled its backlog."""
    worker.MIN_BYTES = 0
    model, optimizer = unit()
    is_late = dist.get_rank() == 1
    with shardscope.watch(model, optimizer, logdir=logdir) as monitor:
        if is_late:
            dist.barrier()
        for step in range(1, 31):  # If training waited, this would never end.
            take_step(model, optimizer, step)
            if is_late and step <= 5:
                monitor.flush()
        if not is_late:
            dist.barrier()
            monitor.flush()
        for step in range(31, 34):
            take_step(model, optimizer, step)


def test_steps_that_one_rank_has_no_room_for_are_dropped_on_all_and_counted(ranks, tmp_path):
    warnings = ranks(2, with_a_late_peer, tmp_path)[0].warnings
    logged = means(tmp_path)
    assert all(step == mean for step, mean in logged.items())
    assert {1, 2, 3, 4, 5} <= logged.keys() and not logged.keys() & range(6, 31)
    assert f"dropped {33 - len(logged)} steps in all" in warnings[-1] and len(warnings) == 2


def stall_on_report(logdir):
    """The callback stays stuck until 20 steps are on disk."""
    worker.MIN_BYTES = 0
    model, optimizer = unit()
    released, seen = threading.Event(), []

    def on_report(report):
        released.wait()
        seen.append(report.step)

    with shardscope.watch(model, optimizer, logdir=logdir, on_report=on_report) as monitor:
        for step in range(1, 21):
            take_step(model, optimizer, step)
            while step not in means(logdir):
                time.sleep(0.01)
        released.set()
        monitor.flush()
        take_step(model, optimizer, 21)
    return seen


def test_a_stalled_on_report_loses_only_its_own_reports(ranks, tmp_path):
    first, second = ranks(2, stall_on_report, tmp_path)
    assert means(tmp_path) == {step: step for step in range(1, 22)}
    assert first.value[:5] == [1, 2, 3, 4, 5] and first.value[-1] == 21 and not second.warnings
    missed = 21 - len(first.value)
    assert missed > 10 and f"has missed {missed} steps in all" in first.warnings[-1]


def test_nothing_is_dropped_while_the_backlog_is_small(tmp_path):
    (model, optimizer), released = unit(), threading.Event()
    with shardscope.watch(
        model, optimizer, logdir=tmp_path, on_report=lambda report: released.wait()
    ):
        for _ in range(300):
            take_step(model, optimizer)
        released.set()
    assert len(means(tmp_path)) == 300


def lose_the_disk(logdir, how):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    model, optimizer = unit()
    with shardscope.watch(model, optimizer, logdir=logdir) as monitor:
        for step in range(1, 9):
            if step == 3 and how == "full":  # The next record is torn, and later ones refused.
                [file] = logdir.iterdir()
                resource.setrlimit(resource.RLIMIT_FSIZE, (file.stat().st_size + 20, limits[1]))
            elif step == 4 and how == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
            elif step == 3:
                shutil.move(logdir, f"{logdir}.away")
            elif step == 6 and how == "full":
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            elif step == 6:
                os.rename(f"{logdir}.away", logdir)
            take_step(model, optimizer, float(step))
            monitor.flush()


@pytest.mark.parametrize("how", ["full", "vanished"])
def test_logging_resumes_in_a_new_file_when_the_disk_comes_back(ranks, tmp_path, how):
    [warning] = ranks(1, lose_the_disk, tmp_path / "run", how)[0].warnings
    assert "cannot write" in warning and len(list((tmp_path / "run").iterdir())) == 2
    assert means(tmp_path / "run") == {step: step for step in range(1, 9)}
    assert shardscope.load(tmp_path / "run").steps.tolist() == list(range(1, 9))


def fail(*args, **kwargs):
    raise ZeroDivisionError("planted")


def raise_inside(logdir, where, strict):
    model, optimizer = unit()
    on_report = fail if where == "on_report" else None
    with shardscope.watch(
        model, optimizer, logdir=logdir, on_report=on_report, strict=strict
    ) as monitor:
        for step in range(1, 5):
            with pytest.MonkeyPatch.context() as patch:
                if step in (2, 3) and where == "kernel" and (strict or dist.get_rank() == 1):
                    patch.setattr(NumbaKernel, "measure", fail)
                    patch.setattr(Recorder, "try_launch", fail)
                if step in (2, 3) and where == "merge":
                    patch.setattr(Merger, "merge", fail)
                if step in (2, 3) and where == "rule":
                    patch.setattr(Spike, "check", fail)
                take_step(model, optimizer, float(step))
                monitor.flush()


@pytest.mark.parametrize(
    ("where", "logged"), [("on_report", 4), ("rule", 4), ("kernel", 2), ("merge", 2)]
)
def test_an_exception_is_logged_once_with_its_traceback(ranks, tmp_path, where, logged):
    outcomes = ranks(2, raise_inside, tmp_path, where, False)
    assert sum("ZeroDivisionError: planted" in text for o in outcomes for text in o.warnings) == 1
    values = [step.get(OUTPUT) for step in read_scalars(tmp_path).values()]
    assert [value for value in values if value] == ([1, 2, 3, 4] if logged == 4 else [1, 4])


@pytest.mark.parametrize("where", ["on_report", "rule", "kernel", "merge"])
def test_strict_raises_it(ranks, tmp_path, where):
    [outcome] = ranks.outcomes(1, raise_inside, tmp_path, where, True)
    assert outcome.error.endswith("ZeroDivisionError: planted\n")


SCRIPT = """
import contextlib, os, signal, sys, time, torch, torch.distributed as dist, shardscope
ending, logdir, rank = sys.argv[1], sys.argv[2], int(sys.argv[3])
dist.init_process_group("gloo", init_method=sys.argv[4], rank=rank, world_size=2)
model = torch.nn.Identity()
monitor = shardscope.watch(model, logdir=logdir)
def is_written():
    with contextlib.suppress(ValueError):
        return len(shardscope.load(logdir).steps) == 3
for step in range(1, 4):
    model(torch.tensor([float(step)]))
    monitor.step()
if ending == "destroys":
    dist.destroy_process_group()
    sys.exit(7)
if ending == "is killed":
    while not is_written():  # With no flush: each step is written as soon as all ranks have it.
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
if ending in ("raises", "exits") and rank == 0:
    monitor.step()  # The other rank never finishes this one.
    raise KeyError("the script's own") if ending == "raises" else SystemExit(3)
if ending in ("raises", "exits"):
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("ending", "status"),
    [("ends", 0), ("destroys", 7), ("raises", 1), ("exits", 3), ("is killed", -9)],
)
def test_however_a_script_ends_its_steps_are_on_disk_and_its_status_is_its_own(
    tmp_path, free_port, ending, status
):
    command = [sys.executable, "-c", textwrap.dedent(SCRIPT), ending, tmp_path]
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen([*command, rank, f"tcp://127.0.0.1:{free_port}"], **pipes) for rank in "01"
    ]
    try:
        errors = [process.communicate()[1] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [
        status,
        0 if ending in ("raises", "exits") else status,
    ]
    assert means(tmp_path) == {1: 1, 2: 2, 3: 3}
    assert errors[0].count("Traceback") == (ending == "raises") and "Traceback" not in errors[1]
    if ending in ("ends", "destroys"):  # No thread of ours is waiting in the store when that goes.
        assert not any("recvValue failed" in text for text in errors)


RESTARTED = """
import os, sys, time, torch, torch.distributed as dist, shardscope
from torch.distributed import distributed_c10d
logdir, first = sys.argv[1], os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
dist.init_process_group("gloo")
if first and dist.get_rank() == int(sys.argv[2]):
    store = distributed_c10d._get_default_store()
    store.wait(["entering"])
    os._exit(1)
if first:
    sleep = time.sleep  # It is first called once watch has told the store of this rank.
    time.sleep = lambda s: (distributed_c10d._get_default_store().set("entering", ""), sleep(s))
model = torch.nn.Identity()
with shardscope.watch(model, logdir=logdir, timeout=100) as monitor:
    model(torch.ones(1))
    monitor.step()
"""


@pytest.mark.parametrize("dying", [0, 1])
def test_a_restart_trains_after_a_rank_died_while_another_was_in_watch(tmp_path, dying):
    script = tmp_path / "train.py"
    script.write_text(RESTARTED)
    launch = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--max-restarts=1"]
    launch += ["--local-addr=127.0.0.1", "--nproc-per-node=2"]
    # Without this, torch's own group trips over the keys of the first attempt.
    environment = {**os.environ, "TORCH_GLOO_LAZY_INIT": "1"}
    subprocess.run([*launch, script, tmp_path / "run", str(dying)], env=environment, check=True)
    assert means(tmp_path / "run") == {1: 1}


def stall_a_rule(logdir):
    """A rule of the user's is stuck at step 1 until the ranks have exchanged all steps."""
    model, optimizer = unit()
    released = threading.Event()
    alerts = {"stuck": lambda report: None if released.wait() else "never"}
    with shardscope.watch(model, optimizer, logdir=logdir, alerts=alerts) as monitor:
        monitor._threads.gatherer._rule_wait = 0
        for step in range(1, 6):
            take_step(model, optimizer, math.nan if step == 3 else step)
        monitor._threads.gatherer.worker.flush(60)
        released.set()


def test_a_stalled_rule_holds_up_no_rank_and_costs_only_the_ranks_of_alerts(ranks, tmp_path):
    assert not ranks(2, stall_a_rule, tmp_path)[1].warnings
    run = shardscope.load(tmp_path)
    [alert] = run.alerts
    assert run.steps.tolist() == [1, 2, 3, 4, 5] and (alert.step, alert.ranks) == (3, ())
    assert "could no longer be asked" in alert.message


def watch_late(logdir, late_rank):
    rendezvous._PATIENCE = 0.2
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: (logdir / "heard").touch()
    logging.getLogger("shardscope").addHandler(handler)
    while dist.get_rank() == late_rank and not (logdir / "heard").exists():
        time.sleep(0.05)
    shardscope.watch(nn.Identity(), logdir=logdir).close()


@pytest.mark.parametrize("late_rank", [0, 1])
def test_a_rank_says_whom_it_waits_for_and_waits_on(ranks, tmp_path, late_rank):
    outcomes = ranks(2, watch_late, tmp_path, late_rank)
    warning = outcomes[1 - late_rank].warnings[0]
    assert f"for rank {late_rank} to call watch()" in warning and "every rank" in warning


def die_while_regrouping(logdir, victim):
    """The ranks hold shards, which they find out at the first step."""
    model, optimizer = unit()
    model.weight.data += dist.get_rank()
    monitor = shardscope.watch(model, optimizer, logdir=logdir)
    if dist.get_rank() == victim:
        Network.connect = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    take_step(model, optimizer)
    monitor.close()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_death_while_the_ranks_regroup_holds_up_nobody(ranks, tmp_path, victim):
    survivor = ranks.outcomes(2, die_while_regrouping, tmp_path, victim)[1 - victim]
    assert (survivor.error, survivor.status) == (None, 0)
    assert "probably died" in survivor.warnings[0]
