"""Describing ranks, hand-written pipelines and context parallelism, and bad options."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardscope
from shardscope import ProcessGroup
from shardscope.group import coordinates_of
from support import models
from support.reference import Reference, assert_matches, read_scalars
from test_tensor_and_data_parallel import STEPS, adam, reference


@pytest.fixture
def rank_5_of_8():
    dist.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
    yield
    dist.destroy_process_group()


def degrees(group):
    return group.tp_degree, group.cp_degree, group.dp_degree, group.pp_degree


def test_without_torch_distributed_it_is_a_group_of_one():
    assert (ProcessGroup().rank, ProcessGroup().ranks, degrees(ProcessGroup())) == (
        0,
        [0],
        (1, 1, 1, 1),
    )


def test_degrees_are_derived_and_the_first_axis_varies_fastest(rank_5_of_8):
    assert degrees(ProcessGroup()) == (1, 1, 8, 1)
    assert degrees(ProcessGroup(dp_degree=2, pp_degree=2)) == (2, 1, 2, 2)
    assert coordinates_of(ProcessGroup(tp_degree=2)) == {"tp": 1, "cp": 0, "dp": 2, "pp": 0}
    assert coordinates_of(ProcessGroup(tp_degree=2, order="dp-tp")) == {
        "tp": 1,
        "cp": 0,
        "dp": 1,
        "pp": 0,
    }
    ranks = [7, 5, 1]
    assert ProcessGroup(5, ranks).ranks == [1, 5, 7] and ranks == [7, 5, 1]


def test_a_mesh_gives_the_arrangement(rank_5_of_8):
    mesh = init_device_mesh("cpu", (2, 2, 2), mesh_dim_names=("dp_replicate", "dp_shard", "tp"))
    assert degrees(ProcessGroup.from_mesh(mesh)) == (2, 1, 4, 1)
    assert ProcessGroup.from_mesh(mesh["dp_shard", "tp"]).ranks == [4, 5, 6, 7]
    with pytest.raises(ValueError, match="name them tp"):
        ProcessGroup.from_mesh(init_device_mesh("cpu", (8,)))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"tp_degree": 3}, "tp_degree=3 does not divide the 8 ranks; pass one of 1, 2, 4, 8"),
        ({"tp_degree": 2, "dp_degree": 2}, "is 4, which does not fit the 8 ranks"),
        ({"pp_degree": 0}, "pp_degree=0"),
        ({"rank": 0}, "rank=0, but this process is rank 5"),
        ({"ranks": [0, 1]}, "rank 5 is not in"),
        ({"ranks": [5, 5]}, "distinct"),
        ({"ranks": [5, 8]}, "from 0 to 7"),
        ({"tp_degree": 2, "order": "tp-pp"}, "must name each of tp, dp"),
    ],
)
def test_a_group_that_does_not_fit_names_the_numbers(rank_5_of_8, arguments, words):
    with pytest.raises(ValueError, match=words):
        ProcessGroup(**arguments)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"every": 0}, "every=0 must be a whole number, 1 or more"),
        ({"start_step": -1}, "start_step=-1"),
        ({"kinds": "activations"}, "'activations'; choose from activation, "),
        ({"kinds": "momentum_buffer"}, r"per-element state \(exp_avg, exp_avg_sq\)"),
        ({"kinds": []}, "leaves nothing"),
        ({"stats": ["norm", "median"]}, "'median'; choose from max, "),
        ({"include": "layer.0"}, "nearest names are 'layers.0'"),
        (
            {"exclude": ["head", "*.dwon"]},
            r"'\*.dwon' matches nothing; the nearest names are .*down",
        ),
        ({"exclude": "*"}, "leaves nothing"),
        ({"charts": "nothing"}, "charts='nothing' matches nothing"),
        ({"histograms": "haed"}, "nearest names are 'head'"),
        ({"placements": {"head": "split"}}, "'sharded', 'replicated' or 'partial'"),
        ({"placements": {"weight:tail": "sharded"}}, "matches nothing"),
        ({"grad_scale": 0}, "grad_scale=0"),
        ({"grad_reduction": "avg"}, "'mean' or 'sum'"),
        ({"timeout": -1}, "timeout=-1"),
        ({"on_report": 3}, "not callable"),
        ({"alerts": {"spikes": False}}, "choose from replica_drift, nonfinite, resume"),
        ({"alerts": {"spike": {"size": 3}}}, "thresholds: factor, gradient_factor"),
        ({"group": "tp"}, "from_groups"),
        ({"optimizer": "adam"}, "monitor.step()"),
        ({"optimizer": None, "kinds": "update"}, "needs the optimizer"),
        ({"model": []}, "an empty list"),
    ],
    ids=str,
)
def test_a_bad_option_names_the_value_and_the_fix_and_leaves_nothing_behind(
    tmp_path, options, words
):
    net = models.Net(models.Split())
    with pytest.raises(ValueError, match=words):
        shardscope.watch(
            **{"model": net, "optimizer": adam(net), "logdir": tmp_path / "run", **options}
        )
    assert not any(module._forward_hooks for module in net.modules()) and not os.listdir(tmp_path)


def test_a_model_cannot_be_watched_twice_at_once(tmp_path):
    net = models.Net(models.Split())
    with shardscope.watch(net, logdir=tmp_path), pytest.raises(ValueError, match="already watched"):
        shardscope.watch(net.layers, logdir=tmp_path)
    shardscope.watch(net, logdir=tmp_path).close()


def test_include_and_exclude_pick_rows_and_what_the_totals_cover(tmp_path):
    net = models.Net(models.Split())
    optimizer = adam(net)
    with shardscope.watch(
        net, optimizer, logdir=tmp_path, include=["layers.1*", "head"], exclude="*.bias"
    ):
        models.train(net, optimizer, STEPS)
    kept = {
        step: {
            k: x
            for k, x in tensors.items()
            if (k[1].startswith("layers.1") or k[1] == "head") and "bias" not in k[1]
        }
        for step, tensors in reference().items()
    }
    assert_matches(read_scalars(tmp_path), kept)


def described(logdir, how):
    rank = dist.get_rank()
    lines = {
        "order": ([[0, 2], [1, 3]], [[0, 1], [2, 3]]),
        "groups": ([[0, 3], [1, 2]], [[0, 1], [2, 3]]),
    }
    tp, dp = (
        dist.new_subgroups_by_enumeration(line)[0]
        for line in lines.get(how, ([[1, 3], [0], [2]],) * 2)
    )
    if how == "subset" and rank % 2 == 0:
        return dist.barrier()
    group = {
        "order": lambda: ProcessGroup(tp_degree=2, order="dp-tp"),
        "groups": lambda: ProcessGroup.from_groups(tp=tp),
        "subset": lambda: ProcessGroup(ranks=[3, 1], tp_degree=2),
    }[how]()
    net = models.Net(models.Split(tp, recognised=False))
    model = net if how == "subset" else nn.parallel.DistributedDataParallel(net, process_group=dp)
    optimizer = adam(net)
    with shardscope.watch(model, optimizer, logdir=logdir / str(rank), group=group):
        models.train(
            model,
            optimizer,
            STEPS,
            replica={"order": dp.rank(), "groups": int(rank in (1, 2))}.get(how, 0),
        )
    return dist.barrier()


@pytest.mark.parametrize(
    ("how", "logger", "replicas"), [("order", 0, 2), ("groups", 0, 2), ("subset", 1, 1)]
)
def test_any_order_and_any_subset_of_ranks(ranks, tmp_path, how, logger, replicas):
    ranks(4, described, tmp_path, how)
    assert os.listdir(tmp_path) == [str(logger)]
    assert_matches(read_scalars(tmp_path / str(logger)), reference(replicas))


class Stage(nn.Module):
    """All its layers start out alike, so only their gradients tell them from tied ones."""

    def __init__(self, numbers, style, first, last):
        super().__init__()
        torch.manual_seed(0)
        shared = nn.Linear(4, 4, bias=False)
        self.embed = shared if first else None
        made = {
            n: (torch.manual_seed(1), nn.Sequential(nn.Linear(4, 4), nn.Tanh()))[1] for n in numbers
        }
        self.layers = {
            "restarting": lambda: nn.ModuleList(made.values()),
            "global": lambda: nn.ModuleDict({str(n): layer for n, layer in made.items()}),
            "placeholders": lambda: nn.ModuleList(made.get(n) or nn.Identity() for n in range(5)),
        }[style]()
        self.head = nn.Linear(4, 4, bias=False) if last else None
        if last:
            self.head.weight = shared.weight

    def forward(self, x):
        for module in filter(None, [self.embed, *self.layers.children(), self.head]):
            x = module(x)
        return x


def inputs(step):
    return torch.randn(3, 4, generator=torch.Generator().manual_seed(step))


def hand_written_pipeline(logdir, split, style, is_declared):
    rank, peer, last = dist.get_rank(), 1 - dist.get_rank(), len(split) - 1
    chunks = {s: Stage(split[s], style, s == 0, s == last) for s in range(rank, len(split), 2)}
    optimizer = adam(nn.ModuleList(chunks.values()))

    def received():
        dist.recv(tensor := torch.empty(3, 4), peer)
        return tensor

    group = ProcessGroup(pp_degree=2) if is_declared else None
    with shardscope.watch([*chunks.values()], optimizer, logdir=logdir, group=group):
        for step in range(STEPS):
            optimizer.zero_grad()
            passes = {}
            for stage, chunk in chunks.items():
                x = received().requires_grad_() if stage else inputs(step)
                passes[stage] = x, chunk(x)
                if stage < last:
                    dist.send(passes[stage][1].detach(), peer)
            for stage, (x, y) in reversed(passes.items()):
                y.backward(received() if stage < last else 2 * y.detach())
                if stage:
                    dist.send(x.grad, peer)
            dist.all_reduce((chunks[last].head if rank else chunks[0].embed).weight.grad)
            optimizer.step()


@pytest.mark.parametrize("style", ["restarting", "global", "placeholders"])
@pytest.mark.parametrize("split", [[[0, 1, 2], [3, 4]], [[0], [1, 2], [3], [4]]], ids=str)
@pytest.mark.parametrize("is_declared", [True, False])
def test_a_hand_written_pipeline_appears_as_one_model(ranks, tmp_path, split, style, is_declared):
    assert not ranks(2, hand_written_pipeline, tmp_path, split, style, is_declared)[0].warnings
    whole = Stage(range(5), "global", True, True)
    expected, optimizer = Reference(whole), adam(whole)
    for step in range(STEPS):
        optimizer.zero_grad()
        whole(inputs(step)).square().sum().backward()
        expected.step(optimizer)
    assert_matches(read_scalars(tmp_path), expected.steps)
    order = [row.name for row in shardscope.load(tmp_path, kinds="activation").rows]
    assert order == [name for kind, name in expected.steps[1] if kind == "activation"]


def broken_pipelines(logdir):
    rank = dist.get_rank()
    overlapping = Stage([0, 1, 2] if rank == 0 else [2, 3], "global", False, False)
    uneven = [Stage([0], "restarting", False, False) for _ in range(2 * rank + 1)]
    for model in (overlapping, uneven):
        with pytest.raises(ValueError, match="do not form a pipeline"):
            shardscope.watch(model, logdir=logdir, group=ProcessGroup(pp_degree=2))


def test_stages_that_do_not_form_a_pipeline_raise_on_every_rank(ranks, tmp_path):
    ranks(2, broken_pipelines, tmp_path)


class WithTable(nn.Module):
    """Each context-parallel rank computes the whole table, and uses its own part."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.linear = models.Table(), nn.Linear(3, 2)

    def forward(self, x, tokens):
        return self.linear(x[tokens]) * self.table()[tokens]


def context_parallel(logdir):
    model = nn.parallel.DistributedDataParallel(WithTable())
    optimizer, (replica, part) = adam(model), divmod(dist.get_rank(), 2)
    with shardscope.watch(model, optimizer, logdir=logdir, group=ProcessGroup(cp_degree=2)):
        model(models.batch(1, replica), slice(part, None, 2)).square().mean().backward()
        optimizer.step()


def test_what_is_whole_on_every_context_parallel_rank_counts_once(ranks, tmp_path):
    ranks(4, context_parallel, tmp_path)
    model = WithTable()
    expected = Reference(model)
    for replica in range(2):
        (model(models.batch(1, replica), slice(None)).square().mean() / 2).backward()
    expected.step(adam(model))
    assert_matches(read_scalars(tmp_path), expected.steps)


def zero_biases(logdir):
    """Both stages' biases start at zero, and get the same first gradient, as in a residual net."""
    model, reports = nn.ModuleDict({str(dist.get_rank()): nn.Linear(1, 2)}), []
    [layer] = model.values()
    nn.init.zeros_(layer.bias)
    optimizer, group = adam(model), ProcessGroup(pp_degree=2)
    with shardscope.watch(model, optimizer, logdir=logdir, group=group, on_report=reports.append):
        for step in range(2):
            optimizer.zero_grad()
            layer(torch.randn(1)).backward(torch.tensor([1.0, -2.0 - step * dist.get_rank()]))
            optimizer.step()
    return [report.scalars().get("weight_grad.min/1.bias") for report in reports]


def test_constant_weights_with_equal_gradients_are_not_taken_for_tied(ranks, tmp_path):
    assert ranks(2, zero_biases, tmp_path)[0].value == [-2, -3]
