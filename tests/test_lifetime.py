"""A monitor lives as long as its model or its handle, and no longer."""

import gc
import threading
import weakref

import pytest
import torch
from torch import nn

import shardscope
from support.loops import forward, means, take_step, unit


def threads_since(before):
    return [thread for thread in threading.enumerate() if thread not in before]


@pytest.mark.parametrize("variant", ["plain", "scaler", "half a step", "get_step"])
def test_a_monitor_that_was_dropped_goes_with_its_model(tmp_path, variant):
    before, scaler = threading.enumerate(), torch.amp.GradScaler("cpu", init_scale=1.0)

    def one_run_of_a_sweep():
        model, optimizer = unit()
        optimizers = [optimizer, unit()[1]] if variant == "half a step" else optimizer
        options = {"grad_scale": scaler} if variant == "scaler" else {}
        if variant == "get_step":
            options["get_step"] = lambda: model.step
        shardscope.watch(model, optimizers, logdir=tmp_path, **options)
        for model.step in (1, 2, 3):
            gc.collect()  # While the model lives, so does its monitor.
            take_step(model, optimizer, model.step)
        return weakref.ref(model.weight)

    weight = one_run_of_a_sweep()
    threads = threads_since(before)
    gc.collect()
    for thread in threads:
        thread.join()
    assert weight() is None and threads and not threads_since(before)
    assert means(tmp_path) == {1: 1, 2: 2, 3: 3}
    assert not {"step", "unscale_", "update"} & vars(scaler).keys()


def test_the_weights_are_freed_without_waiting_for_the_garbage_collector(tmp_path):
    take_step(*unit())  # What torch loads at its first step keeps that step's frames.
    model, optimizer = unit()
    monitor = shardscope.watch(model, optimizer, logdir=tmp_path, kinds=["weight", "update"])
    take_step(model, optimizer)
    weight = weakref.ref(model.weight)
    gc.disable()
    try:
        del model, optimizer
        assert weight() is None
    finally:
        gc.enable()
        monitor.close()


def test_a_container_that_was_made_only_for_watch_need_not_be_kept(watch, reports):
    part, optimizer = unit()
    with watch(nn.ModuleDict({"part": part}), optimizer):
        gc.collect()
        take_step(part, optimizer, 2)
        with torch.no_grad():
            forward(part.eval(), 100)
        optimizer.step()
    assert [report.scalars().get("activation.mean/part") for report in reports] == [2, None]
    assert reports[1].scalars()["weight.mean/part.weight"] == 1


def test_on_report_may_use_and_close_its_own_monitor(tmp_path):
    model, optimizer = unit()
    explained, closed = [], threading.Event()

    def on_report(report):
        monitor.flush()
        explained.append(monitor.explain("weight"))
        monitor.close()
        closed.set()

    monitor = shardscope.watch(model, optimizer, logdir=tmp_path, on_report=on_report)
    take_step(model, optimizer)
    closed.wait()
    take_step(model, optimizer)
    assert "Step 1" in explained[0] and means(tmp_path) == {1: 1}
