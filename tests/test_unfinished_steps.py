"""The step that a job stops in leaves one verdict, whichever ranks are blocked or dead."""

import contextlib
import gc
import itertools
import json
import logging
import math
import os
import re
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope.cli import main
from shardscope.postmortem import last_steps, recorder, sigterm
from shardscope_hooks.buffers import HostCopy
from support.loops import take_step, unit

MICROBATCHES = 3


class Layer(nn.Module):
    """It can spoil its output, or its input's gradient, when it is next called."""

    def __init__(self, seed):
        super().__init__()
        self.weight = nn.Parameter(1 + torch.rand(4, generator=torch.Generator().manual_seed(seed)))
        self.fault = None

    def forward(self, x):
        fault, self.fault = self.fault, None
        if fault == "backward":
            x = x.clone()
            x.register_hook(lambda gradient: gradient * math.nan)
        return x * self.weight * (math.nan if fault == "forward" else 1)


class Stage(nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.layers = nn.ModuleList([Layer(2 * rank), Layer(2 * rank + 1)])

    def forward(self, x):
        return self.layers[1](self.layers[0](x))


def log_to(folder):
    """A rank that a signal ends returns nothing."""
    handler = logging.FileHandler(folder / f"log-{dist.get_rank()}")
    logging.getLogger("shardscope").addHandler(handler)


def wait_for_every_rank():
    """However busy the machine is."""
    recorder._COLLECTOR_WAIT = recorder._SILENCE = recorder._COLLECTING = 60
    sigterm.MAX_DELAY = 120


def wait_for_living_ranks():
    """A dead one is waited for in full, so this only outlasts a stall of a few seconds."""
    recorder._SILENCE, recorder._COLLECTING = 4, 60
    sigterm.MAX_DELAY = 120


def verdicts_logged(folder):
    logs = "".join(log.read_text() for log in folder.glob("log-*"))
    return [record for record in re.split(r"\n(?! )", logs) if "was not finished" in record]


def pipeline(folder, fault, *, step=2, dead=None, is_found=False, checks_last=False, **options):
    """``fault`` is a rank, its layer, a microbatch and a pass. A stage raises at a NaN loss or
    gradient, and the others stay blocked until that one has closed its monitor, as under NCCL.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    log_to(folder)
    if dead is None:
        wait_for_every_rank()
    else:
        wait_for_living_ranks()
    model = Stage(rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    group = None if is_found else shardscope.ProcessGroup(pp_degree=size)
    monitor = shardscope.watch(model, optimizer, logdir=folder / "run", group=group, **options)
    pids = [None] * size
    dist.all_gather_object(pids, os.getpid())
    try:
        with monitor:
            for number in range(1, step + 2):
                losses = []
                for microbatch in range(MICROBATCHES):
                    is_fatal = (number, microbatch) == (step, fault[2])
                    if is_fatal and rank == fault[0]:
                        model.layers[fault[1]].fault = fault[3]
                    x = torch.rand(4)
                    if rank:
                        dist.recv(x, rank - 1)
                    y = model(x.requires_grad_())
                    if rank < size - 1:
                        dist.send(y.detach(), rank + 1)
                        gradient = torch.empty(4)
                        dist.recv(gradient, rank + 1)
                    else:
                        losses.append(y)
                        gradient = torch.ones(4)
                    if rank == size - 1 and not checks_last:
                        stop_at_nan(y, pids, dead)
                    y.backward(gradient)
                    if rank:
                        dist.send(x.grad, rank - 1)
                    elif not checks_last:
                        stop_at_nan(x.grad, pids, dead)
                for loss in losses:
                    stop_at_nan(loss, pids, dead)
                optimizer.step()
                optimizer.zero_grad()
                if number < step:
                    monitor.flush()
                    dist.barrier()
    except ArithmeticError:
        for other, pid in enumerate(pids):  # As a launcher does.
            if other not in (rank, dead):
                os.kill(pid, signal.SIGTERM)
        raise
    except RuntimeError:
        threading.Event().wait()


def stop_at_nan(tensor, pids, dead):
    if tensor.isnan().any():
        if dead is not None:
            os.kill(pids[dead], signal.SIGKILL)
        raise ArithmeticError("it is NaN")


def only_verdict(folder, capsys):
    """Checks that the log, ``load``, ``alerts.jsonl`` and ``report`` give the same one."""
    run = shardscope.load(folder / "run")
    [alert] = run.alerts
    assert run.unfinished.alert == alert
    assert verdicts_logged(folder) == [f"shardscope: {alert}"]
    assert json.loads((folder / "run" / "alerts.jsonl").read_text()) == alert.as_dict()
    assert main(["report", str(folder / "run")]) == 0
    assert f"Alerts: 1\n  {alert}\n" in capsys.readouterr().out
    return run


def place_of(alert):
    return alert.step, alert.kind, alert.name, alert.ranks, alert.microbatch


@pytest.mark.parametrize(
    ("fault", "options", "place"),
    [
        ((0, 0, 1, "forward"), {}, (2, "activation", "layers.0", (0,), 1)),
        ((1, 0, 2, "forward"), {"step": 1}, (1, "activation", "layers.2", (1,), 2)),
        ((2, 1, 0, "forward"), {}, (2, "activation", "layers.5", (2,), 0)),
        ((1, 1, 1, "backward"), {}, (2, "activation_grad", "layers.2", (1,), 1)),
        ((1, 1, 1, "forward"), {"is_found": True}, (2, "activation", "layers.3", (1,), 1)),
        (
            (1, 1, 1, "forward"),
            {"is_found": True, "step": 1},
            (1, "activation", "layers.1", (1,), 1),
        ),
        ((0, 1, 1, "forward"), {"checks_last": True}, (2, "activation", "layers.1", (0,), 1)),
        ((0, 1, 0, "forward"), {"start_step": 40}, (42, "activation", "layers.1", (0,), 0)),
    ],
    ids=str,
)
def test_the_verdict_names_the_stage_where_a_nan_began(
    ranks, tmp_path, capsys, fault, options, place
):
    outcomes = ranks.outcomes(3, pipeline, tmp_path, fault, **options)
    run = only_verdict(tmp_path, capsys)
    assert place_of(run.alerts[0]) == place and run.unfinished.unheard_ranks == ()
    assert "raised ArithmeticError (it is NaN)" in run.alerts[0].message
    assert len(run.steps) == options.get("step", 2) - 1
    assert sorted(outcome.status for outcome in outcomes) == [-15, -15, 0]


@pytest.mark.parametrize("dead", [0, 1])
def test_a_nan_that_only_arrived_from_a_dead_rank_is_not_blamed(ranks, tmp_path, capsys, dead):
    ranks.outcomes(3, pipeline, tmp_path, (dead, 0, 1, "forward"), dead=dead)
    run = only_verdict(tmp_path, capsys)
    assert place_of(run.alerts[0]) == (2, "", "", (), 1) and run.unfinished.unheard_ranks == (dead,)
    assert f"only arrived on rank {dead + 1}" in run.alerts[0].message
    assert f"rank {dead} was not heard from" in run.alerts[0].message


def test_a_nan_of_a_stages_own_is_blamed_though_another_is_dead(ranks, tmp_path, capsys):
    ranks.outcomes(3, pipeline, tmp_path, (2, 0, 1, "forward"), dead=0)
    run = only_verdict(tmp_path, capsys)
    assert place_of(run.alerts[0]) == (2, "activation", "layers.4", (2,), 1)
    assert run.unfinished.unheard_ranks == (0,)


def passed_on_within_a_stage(folder):
    """Rank 2 gets a NaN from the dead rank 0, and its peer gets it from their all-reduce."""
    rank, peers = dist.get_rank(), dist.new_group([2, 3])
    log_to(folder)
    model = Stage(rank)
    group = shardscope.ProcessGroup(tp_degree=2, pp_degree=2)
    with shardscope.watch(model, logdir=folder / "run", group=group):
        x = model.layers[0](torch.full([4], math.nan if rank == 2 else 1.0)).detach()
        if rank >= 2:
            dist.all_reduce(x, group=peers)
        model.layers[1](x)
        with contextlib.suppress(RuntimeError):
            dist.barrier()
            if rank == 0:
                os.kill(os.getpid(), signal.SIGKILL)
            dist.recv(x, 0)  # It fails once that rank is dead.


def test_a_peer_that_such_a_nan_was_passed_on_to_is_not_blamed(ranks, tmp_path, capsys):
    ranks.outcomes(4, passed_on_within_a_stage, tmp_path)
    run = only_verdict(tmp_path, capsys)
    assert run.alerts[0].name == "" and "only arrived on rank 2" in run.alerts[0].message


def on_other_hosts(folder):
    def refuse(*args):
        raise FileNotFoundError("no such folder on this host")

    if dist.get_rank():
        shardscope.storage.files.Folder.append = refuse
    pipeline(folder, (1, 0, 1, "forward"))


def test_ranks_need_not_share_a_file_system(ranks, tmp_path, capsys):
    ranks.outcomes(3, on_other_hosts, tmp_path)
    assert place_of(only_verdict(tmp_path, capsys).alerts[0]) == (
        2,
        "activation",
        "layers.2",
        (1,),
        1,
    )


def all_stop_together(folder, how):
    """The logging rank is healthy, and no later than the others."""
    log_to(folder)
    wait_for_every_rank()
    model = nn.parallel.DistributedDataParallel(Stage(0))
    with shardscope.watch(model, logdir=folder / "run"):
        model.module.layers[1].fault = "forward" if dist.get_rank() in (1, 3) else None
        model(torch.ones(4))
        dist.barrier()
        if how == "SIGTERM":
            os.kill(os.getpid(), signal.SIGTERM)
            (folder / "ran on").touch()
        if how == "exit":
            sys.exit(1)


@pytest.mark.parametrize("how", ["SIGTERM", "exit", "break"])
def test_replicas_that_all_stop_at_once_give_one_verdict(ranks, tmp_path, capsys, how):
    outcomes = ranks.outcomes(4, all_stop_together, tmp_path, how)
    run = only_verdict(tmp_path, capsys)
    assert place_of(run.alerts[0]) == (1, "activation", "layers.1", (1, 3), 0)
    assert run.unfinished.unheard_ranks == () and not (tmp_path / "ran on").exists()
    assert [outcome.status for outcome in outcomes] == [-15 if how == "SIGTERM" else 0] * 4


def finished_by_some(folder, dead, raises):
    log_to(folder)
    model, rank = Stage(0), dist.get_rank()
    group = shardscope.ProcessGroup(dp_degree=2)
    with shardscope.watch(model, logdir=folder / "run", group=group) as monitor:
        dist.barrier()
        if rank == dead:
            os.kill(os.getpid(), signal.SIGKILL)
        model.layers[1].fault = "forward"
        model(torch.ones(4)).sum().backward()
        monitor.step()
        if raises:
            raise ArithmeticError


@pytest.mark.parametrize(("dead", "raises"), [(0, True), (1, True), (1, False)])
def test_a_step_that_a_dead_rank_keeps_from_being_merged(ranks, tmp_path, capsys, dead, raises):
    ranks.outcomes(2, finished_by_some, tmp_path, dead, raises)
    run = only_verdict(tmp_path, capsys)
    assert place_of(run.alerts[0]) == (1, "activation", "layers.1", (1 - dead,), 0)
    assert run.unfinished.unheard_ranks == (dead,)


def terminated_before_the_copies_arrive(logdir):
    """As from a GPU. They never reach the gatherer, and reach a note only if that keeps looking."""
    looks = itertools.count()

    def is_ready(copy):
        is_for_note = threading.current_thread().name == "shardscope: the last step"
        return is_for_note and next(looks) > 20

    HostCopy.is_ready = is_ready
    last_steps._DEVICE_WAIT = 60
    wait_for_every_rank()
    model, optimizer = unit()
    with shardscope.watch(model, optimizer, logdir=logdir):
        take_step(model, optimizer, math.nan)
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_finished_step_that_is_still_on_its_way_to_the_host_is_searched(ranks, tmp_path):
    [outcome] = ranks.outcomes(1, terminated_before_the_copies_arrive, tmp_path)
    assert outcome.status == -15, outcome.error
    assert place_of(*shardscope.load(tmp_path).alerts) == (1, "activation", "(root)", (0,), 0)


WITHOUT_A_LAUNCHER = """
import logging, math, os, sys, torch, torch.distributed as dist, shardscope
folder, rank = sys.argv[1], int(sys.argv[2])
logging.getLogger("shardscope").addHandler(logging.FileHandler(f"{folder}/log-{rank}"))
dist.init_process_group("gloo", init_method=sys.argv[3], rank=rank, world_size=3)
model = torch.nn.Sequential(torch.nn.Identity(), torch.nn.Softmax(0))
group = shardscope.ProcessGroup(dp_degree=3)
shardscope.watch(model, logdir=f"{folder}/run", group=group)
model(torch.full([2], -math.inf if rank else 1.0))
dist.barrier()
print(flush=True)
sys.stdin.read()
raise KeyError("the script's own")
"""


@pytest.mark.parametrize("fate", [None, signal.SIGKILL, signal.SIGSTOP])
def test_the_stores_host_may_be_blocked_dead_or_frozen(tmp_path, free_port, capsys, fate):
    command = [sys.executable, "-c", WITHOUT_A_LAUNCHER, tmp_path]
    address = f"tcp://127.0.0.1:{free_port}"
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    processes = [subprocess.Popen([*command, n, address], text=True, **pipes) for n in "012"]
    host, *others = processes
    try:
        assert all(process.stdout.readline() for process in processes)
        if fate is not None:
            host.send_signal(fate)
            os.waitid(os.P_PID, host.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        for process in others:
            process.stdin.close()
        errors = [process.stderr.read() for process in others]
        assert [process.wait() for process in others] == [1, 1]
        while not verdicts_logged(tmp_path):
            threading.Event().wait(0.05)
    finally:
        for process in processes:
            with process:
                process.kill()
    assert all(text.count("Traceback") == 1 and "the script's own" in text for text in errors)
    run = only_verdict(tmp_path, capsys)
    assert place_of(run.alerts[0]) == (1, "activation", "1", (1, 2), 0)
    assert run.unfinished.unheard_ranks == (() if fate is None else (0,))


def stopped(logdir, steps, fatal, **options):
    """Takes healthy steps, and then raises after ``fatal(model, optimizer)``."""
    model, optimizer = unit()
    with (
        pytest.raises(ArithmeticError),
        shardscope.watch(model, optimizer, logdir=logdir, **options),
    ):
        for _ in range(steps):
            take_step(model, optimizer)
        fatal(model, optimizer)
        raise ArithmeticError("<b>\x1b[31m\nsecond line")
    return shardscope.load(logdir)


def nan_forward(model, optimizer):
    model(torch.tensor([math.nan]))


def test_a_healthy_step_is_recorded_and_is_no_alert(tmp_path, capsys):
    run = stopped(tmp_path, 2, lambda model, _: model(torch.ones(1)))
    assert (run.unfinished.step, run.alerts, run.steps.tolist()) == (3, (), [1, 2])
    assert main(["report", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "Stopped: step 3 was not finished.\n    No NaN" in text and "Alerts: none" in text
    assert "ArithmeticError (<b>\\x1b[31m)" in text


def test_a_job_that_stops_between_steps_or_closes_with_passes_left_over_has_no_record(tmp_path):
    assert stopped(tmp_path / "between", 2, lambda *_: None).unfinished is None
    model, optimizer = unit()
    with shardscope.watch(model, optimizer, logdir=tmp_path / "over"):
        take_step(model, optimizer)
        model(torch.ones(1)).backward()
    assert [len(list(folder.iterdir())) for folder in tmp_path.iterdir()] == [1, 1]


@pytest.mark.parametrize("options", [{"every": 5}, {"alerts": {"nonfinite": False}}])
def test_a_step_that_was_not_searched_is_not_called_healthy(tmp_path, options):
    run = stopped(tmp_path, 2, nan_forward, **options)
    assert (
        not run.alerts
        and "step 3 was not finished.\n    It was not searched" in run.unfinished.message
    )


def test_a_nan_in_a_weight_gradient_alone_is_found(tmp_path):
    def fatal(model, optimizer):
        model(torch.ones(1)).backward()
        model.weight.grad.fill_(math.inf)

    assert place_of(*stopped(tmp_path, 1, fatal).alerts) == (2, "weight_grad", "weight", (0,), None)


def test_weights_that_the_previous_step_spoilt_raise_no_second_alert(tmp_path):
    def fatal(model, optimizer):
        take_step(model, optimizer, math.nan)
        model(torch.ones(1))

    run = stopped(tmp_path, 1, fatal)
    assert [alert.step for alert in run.alerts] == [2]
    assert "step 3 was not finished" in run.unfinished.message
    assert "after the update of step 2" in run.unfinished.message


def test_an_overflow_under_a_loss_scaler_and_a_nan_in_evaluation_are_no_alert(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)

    def fatal(model, optimizer):
        with torch.no_grad():
            model.eval()(torch.tensor([math.nan]))
        scaler.scale(4 * model.train()(torch.ones(1))).backward()
        assert model.weight.grad.isinf().all()

    run = stopped(tmp_path, 0, fatal, grad_scale=scaler)
    assert run.unfinished.step == 1 and not run.alerts


@pytest.mark.parametrize(("healthy", "blamed"), [([1.0, 1.0], "0"), ([1.0, -math.inf], "1")])
def test_minus_infinity_is_blamed_unless_it_is_a_mask(tmp_path, healthy, blamed):
    model = nn.Sequential(nn.Identity(), nn.Softmax(0))
    with shardscope.watch(model, logdir=tmp_path) as monitor:
        model(torch.tensor(healthy))
        monitor.step()
        model(torch.full([2], -math.inf))
    assert [alert.name for alert in shardscope.load(tmp_path).alerts] == [blamed]


@pytest.mark.parametrize(("numbers", "step"), [([7, 8, 11], 11), ([7, 8, 8], 9)])
def test_the_step_has_the_trainers_number(tmp_path, numbers, step):
    assert stopped(tmp_path, 2, nan_forward, get_step=iter(numbers).__next__).alerts[0].step == step


def test_a_resume_replaces_the_record_when_it_replays_that_step(tmp_path):
    stopped(tmp_path, 3, nan_forward)
    again = stopped(tmp_path, 0, nan_forward, start_step=3)
    assert [alert.step for alert in again.alerts] == [4]
    assert shardscope.load(tmp_path, steps=[4]).alerts == again.alerts
    assert not shardscope.load(tmp_path, steps=slice(None, 4)).alerts
    passed = stopped(tmp_path, 1, lambda *_: None, start_step=4)
    assert passed.alerts == again.alerts and passed.unfinished is None
    replayed = stopped(tmp_path, 3, lambda *_: None, start_step=2)
    assert replayed.steps.tolist() == [1, 2, 3, 4, 5] and not replayed.alerts


def test_every_reader_opens_a_run_that_finished_no_step(tmp_path, capsys):
    run = stopped(tmp_path, 0, nan_forward)
    assert run.values["norm"].shape == (0, 0) and run.layout.size == 1
    assert shardscope.load(tmp_path, names="x", kinds="weight", stats="std").alerts == run.alerts
    assert main(["export", str(tmp_path)]) == 0
    assert capsys.readouterr().out.strip() == "step,kind,name,stat,value"
    assert main(["compare", str(tmp_path), str(tmp_path)]) == 2
    assert "has not finished a step" in capsys.readouterr().err


def test_a_monitor_that_goes_with_its_model_leaves_the_record(tmp_path):
    before = set(threading.enumerate())
    model, optimizer = unit()
    shardscope.watch(model, optimizer, logdir=tmp_path)
    nan_forward(model, optimizer)
    threads = set(threading.enumerate()) - before
    del model, optimizer
    gc.collect()
    for thread in threads:
        thread.join()
    assert [alert.step for alert in shardscope.load(tmp_path).alerts] == [1]
