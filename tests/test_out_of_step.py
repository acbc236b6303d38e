"""Ranks that redo, skip or sit out an iteration. No step mixes two, and logging goes on.

At iteration n the input is n on every rank, so a mean that is not its step was paired wrongly.
"""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardscope
from support.loops import forward, means, take_step, unit

ITERATIONS = range(1, 13)


def right(steps):
    return {step: step for step in steps}


def replicas(style):
    """A model, its optimizer, and a context in which a pass communicates nothing."""
    model, optimizer = unit()
    if style == "ddp":
        model = DistributedDataParallel(model)
        return model, optimizer, model.no_sync
    if style == "replicate":
        replicate(model, device_mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    if style == "replicate, already called":
        forward(replicate(model), 100).backward()
        model.zero_grad()
    if style == "replicate, with no mesh":
        replicate(model)
    if style == "fsdp2":
        fully_shard(model)
    if style == "fsdp1":
        model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))
    if style == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("a", "b")))
    return model, torch.optim.SGD(model.parameters(), 0.0), contextlib.nullcontext


def train(logdir, style, odd, how, degrees=None, **options):
    """``odd`` gives the iterations at which each rank misbehaves."""
    model, optimizer, no_sync = replicas(style)
    if degrees:
        options["group"] = shardscope.ProcessGroup(**degrees)
    if options.pop("numbered", False):
        options["get_step"] = lambda: iteration
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options):
        for iteration in ITERATIONS:
            is_odd = iteration in odd.get(dist.get_rank(), ())
            if is_odd and how.startswith("redoes"):
                with no_sync():
                    forward(model, 100 if how == "redoes another" else iteration).backward()
                optimizer.zero_grad()
            forward(model, iteration).backward()
            if style == "by hand":
                dist.all_reduce(model.weight.grad)
            if not (is_odd and how.startswith("skips")):
                optimizer.step()
            if not (is_odd and how == "skips and accumulates"):
                optimizer.zero_grad(set_to_none=how != "skips and zeroes")


@pytest.mark.parametrize("every", [1, 4])
@pytest.mark.parametrize("odd", [{1: [4]}, {0: [1, 2], 1: [8]}], ids=str)
@pytest.mark.parametrize("style", ["ddp", "by hand", "silent"])
def test_one_rank_redoes_a_microbatch(ranks, tmp_path, style, odd, every):
    outcomes = ranks(2, train, tmp_path, style, odd, "redoes another", every=every)
    assert means(tmp_path) == right({1, *ITERATIONS[every - 1 :: every]})
    assert not any(outcome.warnings for outcome in outcomes)


def local_sgd(logdir, odd_step):
    """Replicas have their own data, and average their weights at every fourth step."""
    model, optimizer = unit()
    own_data = 0.25 if dist.get_rank() else -0.25
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
        for step in range(1, 21):
            if (step, dist.get_rank()) == (odd_step, 1):
                forward(model, 100).backward()
            take_step(model, optimizer, step + own_data)
            if step % 4 == 0:
                dist.all_reduce(model.weight.data, dist.ReduceOp.MAX)


def test_under_local_sgd_a_dropped_batch_is_no_skipped_step(ranks, tmp_path):
    ranks(2, local_sgd, tmp_path / "later", 2)
    assert means(tmp_path / "later") == right(range(1, 21))
    # At the first step it is not known yet that their gradients always differ.
    ranks(2, local_sgd, tmp_path / "first", 1)
    logged = means(tmp_path / "first")
    assert logged == right(logged) and logged.keys() >= set(range(10, 21))


@pytest.mark.parametrize("how", ["skips", "skips and zeroes"])
@pytest.mark.parametrize(
    ("size", "style", "degrees"),
    [
        (3, "ddp", None),
        (2, "by hand", None),
        (2, "silent", None),
        (4, "hsdp", None),
        (2, "fsdp1", None),
        (4, "silent", {"tp_degree": 2}),
        (2, "silent", {"pp_degree": 2}),
    ],
    ids=str,
)
def test_one_rank_skips_optimizer_steps(ranks, tmp_path, size, style, degrees, how):
    outcomes = ranks(size, train, tmp_path, style, {1: [3, 4], 0: [9]}, how, degrees)
    assert means(tmp_path) == right({*ITERATIONS} - {3, 4, 9})
    [warning] = [text for outcome in outcomes for text in outcome.warnings]
    assert "rank 1 left out an optimizer step" in warning


@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("style", ["ddp", "silent"])
def test_ranks_measure_the_same_steps_after_one_has_skipped(ranks, tmp_path, style, numbered):
    ranks(2, train, tmp_path, style, {1: [2, 6]}, "skips", every=4, numbered=numbered)
    assert means(tmp_path) == right([1, 4, 8, 12])


def test_a_skip_at_the_very_first_step(ranks, tmp_path):
    ranks(2, train, tmp_path, "ddp", {1: [1]}, "skips")
    assert means(tmp_path) == right(ITERATIONS[1:])


def test_a_step_that_also_has_a_skipped_steps_gradients_is_left_out(ranks, tmp_path):
    ranks(2, train, tmp_path, "ddp", {1: [3]}, "skips and accumulates")
    assert means(tmp_path) == right({*ITERATIONS} - {3, 4})


@pytest.mark.parametrize("style", ["ddp", "silent", "fsdp1"])
def test_an_iteration_that_all_ranks_skip_is_no_step(ranks, tmp_path, style):
    outcomes = ranks(2, train, tmp_path, style, {0: [3], 1: [3]}, "skips", every=2)
    assert means(tmp_path) == {1: 1, 2: 2, 4: 5, 6: 7, 8: 9, 10: 11}
    assert not any(outcome.warnings for outcome in outcomes)


def join(logdir, short_rank, every):
    """Two epochs, in each of which one rank runs out of input two iterations early."""
    model = nn.Sequential(nn.Identity(), nn.Linear(1, 1))
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.01)
    with shardscope.watch(ddp, optimizer, logdir=logdir, every=every, strict=True):
        for epoch in ([1, 2, 3, 4, 5], [6, 7, 8, 9, 10]):
            with ddp.join():
                for x in epoch[:3] if dist.get_rank() == short_rank else epoch:
                    take_step(ddp, optimizer, x)
        for x in (11, 12):
            take_step(ddp, optimizer, x)


@pytest.mark.parametrize(
    ("every", "steps"), [(1, [1, 2, 3, 6, 7, 8, 11, 12]), (2, [1, 2, 6, 8, 12])]
)
@pytest.mark.parametrize("short_rank", [0, 1])
def test_ddps_join_with_uneven_inputs(ranks, tmp_path, short_rank, every, steps):
    ranks(2, join, tmp_path, short_rank, every)
    assert means(tmp_path, "activation.mean/0") == right(steps)
    assert not shardscope.load(tmp_path).alerts


def send_metrics_to_rank_0(logdir, first):
    """gloo counts a send or a receive like a collective, so the ranks' counters part."""
    model, optimizer, _ = replicas("ddp")
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
        for iteration in range(1, 31):
            for sender in (1, 2) if iteration >= first else ():
                if dist.get_rank() == sender:
                    dist.send(torch.ones(1), 0)
                elif dist.get_rank() == 0:
                    dist.recv(torch.ones(1), sender)
            take_step(model, optimizer, iteration)


@pytest.mark.parametrize("first", [1, 5])
def test_counters_that_differ_for_another_reason_pair_nothing_wrongly(ranks, tmp_path, first):
    ranks(3, send_metrics_to_rank_0, tmp_path, first)
    assert means(tmp_path) == right(range(1, 31))


def save_in_the_background(logdir, style):
    """A dry run, and a checkpoint's collectives, which one rank starts later than the other."""
    model, optimizer, _ = replicas(style)
    group = dist.new_group()
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
        forward(model, 100).backward()
        optimizer.zero_grad()
        for iteration in ITERATIONS:
            if dist.get_rank() == 0:
                saving = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            take_step(model, optimizer, iteration)
            if dist.get_rank() == 1:
                saving = dist.all_reduce(torch.ones(1), group=group, async_op=True)
            saving.wait()


@pytest.mark.parametrize(
    "style", ["ddp", "fsdp2", "replicate", "replicate, already called", "replicate, with no mesh"]
)
def test_collectives_of_an_asynchronous_checkpoint_cost_no_step(ranks, tmp_path, style):
    ranks(2, save_in_the_background, tmp_path, style)
    assert means(tmp_path) == right(ITERATIONS)


def two_stages(logdir, quirk):
    """The last stage has a habit that the first has not."""
    is_last = dist.get_rank() == 1
    model = nn.ModuleDict({"head" if is_last else "body": unit()[0]})
    [layer] = model.values()

    def run(x):
        if is_last and quirk == "clamp":
            with torch.no_grad():
                layer.weight.clamp_(max=2)
        return x * 1 if is_last and quirk == "chunks" else layer(x)

    model.forward = run
    optimizer, group = (
        torch.optim.SGD(model.parameters(), 0.0),
        shardscope.ProcessGroup(pp_degree=2),
    )
    with shardscope.watch(model, optimizer, logdir=logdir, group=group, stats=["mean", "count"]):
        for step in range(1, 5):
            optimizer.zero_grad()
            for _ in range(2):
                x = torch.full((3, 1), float(step), requires_grad=True)
                output = model(x)
                if is_last and quirk == "chunks":
                    detached = output.detach().requires_grad_()
                    for chunk in detached.split(1):
                        layer(chunk).sum().backward()
                    output.backward(detached.grad)
                else:
                    output.sum().backward()
            optimizer.step()


@pytest.mark.parametrize("quirk", ["clamp", "chunks"])
def test_what_only_the_last_stage_does_is_no_skipped_step(ranks, tmp_path, quirk):
    outcomes = ranks(2, two_stages, tmp_path, quirk)
    assert means(tmp_path, "activation.mean/head") == right([1, 2, 3, 4])
    assert set(means(tmp_path, "activation_grad.count/head").values()) == {6}
    assert not any(outcome.warnings for outcome in outcomes)
