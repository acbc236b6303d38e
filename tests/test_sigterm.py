"""SIGTERM does to a job what it would without the monitor."""

import asyncio
import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import shardscope
from support.loops import take_step, unit


def watched_in_a_bad_step(logdir):
    model, optimizer = unit()
    monitor = shardscope.watch(model, optimizer, logdir=logdir)
    take_step(model, optimizer)
    model(torch.tensor([math.nan]))
    return monitor, model, optimizer


def blocked_in_a_collective(logdir, with_asyncio):
    if dist.get_rank() == 1:
        pid = torch.zeros(1, dtype=torch.int64)
        dist.recv(pid, 0)
        threading.Event().wait(0.2)
        os.kill(int(pid), signal.SIGTERM)
        with pytest.raises(RuntimeError):
            dist.recv(pid, 0)
        return
    model, optimizer = unit()
    shardscope.watch(model, optimizer, logdir=logdir, group=shardscope.ProcessGroup(ranks=[0]))
    if with_asyncio:  # It takes Python's wake-up descriptor.
        loop = asyncio.new_event_loop()
        loop.add_signal_handler(signal.SIGUSR1, print)
    take_step(model, optimizer)
    model(torch.tensor([math.nan]))
    dist.send(torch.tensor([os.getpid()]), 1)
    dist.recv(torch.zeros(1), 1)


@pytest.mark.parametrize("with_asyncio", [False, True])
def test_a_rank_that_is_blocked_in_a_collective_dies(ranks, tmp_path, with_asyncio):
    outcomes = ranks.outcomes(2, blocked_in_a_collective, tmp_path, with_asyncio, limit=60)
    assert [outcome.status for outcome in outcomes] == [-15, 0] and not outcomes[1].error
    if not with_asyncio:
        [alert] = shardscope.load(tmp_path).alerts
        assert alert.step == 2 and "rank 0 got SIGTERM" in alert.message


def with_own_handler(logdir, when):
    """It calls the handler that it has replaced, as Lightning does, and lets the step end."""
    calls, previous = [], signal.SIG_DFL

    def handler(*arguments):
        calls.append(arguments[0])
        if callable(previous):
            previous(*arguments)

    if when == "before":
        previous = signal.signal(signal.SIGTERM, handler)
    monitor, model, optimizer = watched_in_a_bad_step(logdir)
    if when == "after":
        previous = signal.signal(signal.SIGTERM, handler)
    os.kill(os.getpid(), signal.SIGTERM)
    threading.Event().wait(0.2)
    take_step(model, optimizer)
    monitor.close()
    assert previous is signal.SIG_DFL and signal.getsignal(signal.SIGTERM) is handler
    assert calls == [signal.SIGTERM] and signal.set_wakeup_fd(-1) == -1


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_job_with_its_own_handler_goes_on(ranks, tmp_path, when):
    ranks(1, with_own_handler, tmp_path, when)
    run = shardscope.load(tmp_path)
    assert run.steps.tolist() == [1, 2] and run.unfinished is None


def with_a_handler_that_exits(logdir):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
    kept = watched_in_a_bad_step(logdir)
    with kept[0]:
        os.kill(os.getpid(), signal.SIGTERM)


def test_a_handler_that_exits_still_leaves_the_record(ranks, tmp_path):
    [outcome] = ranks.outcomes(1, with_a_handler_that_exits, tmp_path)
    assert "SystemExit: 42" in outcome.error and shardscope.load(tmp_path).alerts[0].step == 2


def terminating_children(logdir):
    kept = watched_in_a_bad_step(logdir)
    for _ in range(20):
        child = multiprocessing.get_context("fork").Process(target=threading.Event().wait)
        child.start()
        child.terminate()
        child.join()
        assert child.exitcode == -15
    kept[0].flush()
    assert shardscope.load(logdir).unfinished is None


def test_a_forked_child_dies_alone(ranks, tmp_path):
    ranks(1, terminating_children, tmp_path)


def with_a_stalled_disk(logdir):
    kept = watched_in_a_bad_step(logdir)
    kept[0].flush()
    shardscope.storage.files.Folder.append = lambda *args: threading.Event().wait()
    os.kill(os.getpid(), signal.SIGTERM)


def after_closing(logdir, on_thread):
    monitor = watched_in_a_bad_step(logdir)[0]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    closing = threading.Thread(target=monitor.close)
    if on_thread:
        closing.start()
        closing.join()
    monitor.close()
    assert not [thread for thread in threading.enumerate() if "shardscope" in thread.name]
    os.kill(os.getpid(), signal.SIGTERM)


def after_a_handler_for_a_while(logdir):
    model, optimizer = unit()
    shardscope.watch(model, optimizer, logdir=logdir)
    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    os.kill(os.getpid(), signal.SIGTERM)
    signal.signal(signal.SIGTERM, previous)
    for _ in range(50):
        take_step(model, optimizer)
    model(torch.tensor([math.nan]))

    def interrupt(*_):
        raise RuntimeError("a DataLoader's worker has died")

    signal.signal(signal.SIGALRM, interrupt)
    append = shardscope.storage.files.Folder.append

    def interrupted_append(folder, name, data):
        if "unfinished" in name:
            os.kill(os.getpid(), signal.SIGALRM)
            threading.Event().wait(0.2)
        append(folder, name, data)

    shardscope.storage.files.Folder.append = interrupted_append
    try:
        os.kill(os.getpid(), signal.SIGTERM)
    finally:
        (logdir / "ran on").touch()


def test_it_is_recorded_again_once_the_job_has_restored_the_default(ranks, tmp_path):
    [outcome] = ranks.outcomes(1, after_a_handler_for_a_while, tmp_path, limit=60)
    assert outcome.status == -15 and not (tmp_path / "ran on").exists()
    assert [alert.step for alert in shardscope.load(tmp_path).alerts] == [51]


def with_faulthandler(logdir):
    with watched_in_a_bad_step(logdir)[0], (logdir / "stack").open("w") as file:
        faulthandler.register(signal.SIGTERM, os.dup(file.fileno()), chain=True)
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_handler_written_in_c_outlives_the_monitor(ranks, tmp_path):
    [outcome] = ranks.outcomes(1, with_faulthandler, tmp_path, limit=60)
    assert outcome.status == -15 and "with_faulthandler" in (tmp_path / "stack").read_text()


@pytest.mark.parametrize(
    "job", [(with_a_stalled_disk,), (after_closing, False), (after_closing, True)]
)
def test_the_default_action_always_comes(ranks, tmp_path, job):
    [outcome] = ranks.outcomes(1, job[0], tmp_path, *job[1:], limit=60)
    assert outcome.status == -15, outcome.error
