"""Where in its tensor a NaN or a spike lies, under any strides, layout and way of running."""

import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardscope
from shardscope.capture.step import state
from support.graphs import captured, side_stream

SHAPE = (2, 3, 4)
CALM_STEPS = 12


class Emitter(nn.Module):
    """Returns its input, strides and all."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x.view_as(x)


def alerts_of(logdir, steps, **options):
    """Each step is a list of microbatches."""
    model = Emitter()
    with shardscope.watch(
        model, logdir=logdir, kinds="activation", strict=True, **options
    ) as monitor:
        for microbatches in steps:
            for x in microbatches:
                model(x)
            monitor.step()
            monitor.flush()
    return shardscope.load(logdir).alerts


def transposed(x):
    return x.permute(2, 1, 0).contiguous().permute(2, 1, 0)


def with_gaps(x):
    return torch.stack([x, x], dim=-1)[..., 0]


def ones_with(value, *places, shape=SHAPE):
    x = torch.ones(shape)
    for place in places:
        x[place] = value
    return x


def test_the_only_nan_of_a_transposed_output(tmp_path):
    [alert] = alerts_of(tmp_path, [[transposed(ones_with(math.nan, (1, 0, 2)))]])
    assert (alert.step, alert.position, alert.shape) == (1, (1, 0, 2), SHAPE)
    assert "at [1, 0, 2] of shape [2, 3, 4], and the fault is in one element" in alert.message
    [line] = (tmp_path / "alerts.jsonl").read_text().splitlines()
    assert json.loads(line)["position"] == [1, 0, 2]


def test_the_first_of_equals_in_a_spike(tmp_path):
    calm = [[torch.tensor([0.1, -0.1, 0.1])]] * CALM_STEPS
    [alert] = alerts_of(tmp_path, [*calm, [torch.tensor([1.0, -9, 9])]])
    assert (alert.rule, alert.position, alert.shape) == ("spike", (1,), (3,))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("arrange", [torch.clone, transposed, with_gaps])
@pytest.mark.parametrize("value", [math.nan, math.inf, -1e3])
@pytest.mark.parametrize(
    ("places", "position", "words"),
    [
        ([(1, 2, 3)], (1, 2, 3), "one element"),
        ([(1, 2)], (1, 2, 0), "one token, [1, 2, :]"),
        ([(..., 3)], (0, 0, 3), "one channel, [:, :, 3]"),
        ([(1, 0, 0), (0, 2, 3)], (0, 2, 3), "several tokens and channels"),
    ],
)
def test_the_message_says_how_far_it_reaches(
    tmp_path, dtype, arrange, value, places, position, words
):
    steps = [[ones_with(1)]] * CALM_STEPS + [[ones_with(value, *places)]]
    [alert] = alerts_of(tmp_path, [[arrange(x.to(dtype))] for [x] in steps])
    assert (alert.position, alert.shape) == (position, SHAPE)
    assert f"in {words}." in alert.message


def test_a_tensor_that_is_all_nan(tmp_path):
    [alert] = alerts_of(tmp_path, [[ones_with(math.nan, ...)]])
    assert alert.position == (0, 0, 0) and "in all of the tensor" in alert.message


@pytest.mark.parametrize("shape", [(3, 300, 500), (2, 3, 2, 3, 2, 5)], ids=str)
def test_tensors_that_are_read_in_copies(tmp_path, shape):
    place = tuple(size - 2 for size in shape[:-1])
    x = ones_with(math.nan, (*place, 3), tuple(size - 1 for size in shape), shape=shape)
    reverse = list(reversed(range(len(shape))))
    x = with_gaps(x) if len(shape) == 3 else x.permute(reverse).contiguous().permute(reverse)
    [alert] = alerts_of(tmp_path, [[x]])
    assert (alert.position, alert.shape) == ((*place, 3), shape)


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize("value", [math.nan, 1e4])
def test_it_is_of_the_alerts_microbatch(tmp_path, monkeypatch, value, is_compacted):
    if is_compacted:
        monkeypatch.setattr(state, "_COMPACT_AT", 0)
        monkeypatch.setattr("shardscope_hooks.buffers.SLOTS", 2)
    microbatches = [ones_with(1.5, (0, 0, 1), shape=(2, 5 + number, 4)) for number in range(12)]
    bad = [x.clone() for x in microbatches]
    bad[3][1, 6, 2], bad[7][0, 0, 0] = value, value / 2
    [alert] = alerts_of(tmp_path, [microbatches] * CALM_STEPS + [bad])
    assert (alert.microbatch, alert.position, alert.shape) == (3, (1, 6, 2), (2, 8, 4))


def test_a_masks_minus_infinity_is_not_pointed_at(tmp_path):
    mask = ones_with(-math.inf, (0, 0, 1))
    bad = mask.clone()
    bad[1, 1, 1] = math.nan
    [alert] = alerts_of(tmp_path, [[mask], [mask], [bad]])
    assert alert.position is alert.shape is None


def test_a_rollout_does_not_lend_its_position(watch, tmp_path):
    model = nn.Sequential(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer):
        with torch.no_grad():
            model(ones_with(math.nan, (0, 0)))
        model(ones_with(math.nan, (1, 2))).sum().backward()
        optimizer.step()
    alert = shardscope.load(tmp_path).alerts[0]
    assert (alert.microbatch, alert.position) == (0, (1, 2, 0))


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 4))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
@pytest.mark.parametrize("name", ["0", "2"])
def test_a_gradient_has_its_tensors_shape(watch, tmp_path, fresh_compiler, backend, name):
    """A linear layer's output is a view of a matrix, and here it may be edited in place."""
    model = mlp()
    nn.init.ones_(model[0].bias).data.mul_(10)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, include=name, kinds=["activation", "activation_grad"]):
        run = model if backend is None else torch.compile(model, backend=backend, fullgraph=True)
        run(torch.ones(SHAPE)).backward(ones_with(math.nan, (1, 2, 0)))
        optimizer.step()
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.kind, alert.position) == ("activation_grad", (1, 2, 0))
    assert alert.shape == (2, 3, model.get_submodule(name).out_features)


def test_a_weight_that_was_loaded_with_a_nan(watch, tmp_path):
    model = mlp()
    model[2].weight.data[3, 5] = math.nan
    with watch(model) as monitor:
        model(torch.ones(SHAPE))
        monitor.step()
    alert = shardscope.load(tmp_path).alerts[0]
    assert (alert.name, alert.position, alert.shape) == ("2.weight", (3, 5), (4, 8))


def test_the_step_that_the_job_dies_in(watch, tmp_path):
    model = mlp()
    with pytest.raises(ArithmeticError), watch(model, torch.optim.SGD(model.parameters(), 0.1)):
        model(torch.ones(SHAPE)).sum().backward()
        model(ones_with(math.nan, (1, 2, 3)))
        raise ArithmeticError
    run = shardscope.load(tmp_path)
    [alert] = run.alerts
    assert (alert.microbatch, alert.position, alert.shape) == (1, (1, 2, 0), (2, 3, 8))
    assert "one token, [1, 2, :]" in run.unfinished.message


def test_each_replay_of_a_cuda_graph_has_its_own(gpu, watch, tmp_path):
    model = mlp().to(gpu.where)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.0), torch.ones(SHAPE, device=gpu.where)
    with watch(model, optimizer) as monitor:
        with side_stream():
            model(x).sum().backward()
            optimizer.step()
        graph = captured(lambda: model(x).sum().backward())
        with gpu.in_steps():
            optimizer.zero_grad(set_to_none=False)
            graph.replay()
            x[1, 1] = math.nan
            graph.replay()
            optimizer.step()
        monitor.flush()
    alert = shardscope.load(tmp_path).alerts[0]
    assert (alert.step, alert.microbatch, alert.position) == (2, 1, (1, 1, 0))


def with_bad_column(logdir, width, layout):
    """Feature 5 of the first layer overflows for one token, or for FSDP its weight has a NaN."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, 4))
    model[0].weight.data[5, 2] = math.nan if layout == "fsdp" else 1e30
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=[layout])
    if layout == "fsdp":
        fully_shard(model, mesh=mesh)
    else:
        plan = {"0": ColwiseParallel(use_local_output=False), "1": RowwiseParallel()}
        parallelize_module(model, mesh, plan)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
        model(ones_with(1e30, (1, 2, 2))).sum().backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("layout", "width", "expected"),
    [
        ("tp", 8, ((1, 2, 1), (2, 3, 4), (1, 2, 5))),
        ("tp", 7, ((1, 2, 1), (2, 3, 3), None)),
        ("fsdp", 7, ((1, 2), (3, 4), (5, 2))),
    ],
)
def test_a_shard_is_named_with_the_global_index(ranks, tmp_path, layout, width, expected):
    ranks(2, with_bad_column, tmp_path, width, layout)
    alert = shardscope.load(tmp_path).alerts[0]
    assert (alert.ranks, alert.position, alert.shape, alert.global_position) == ((1,), *expected)
    assert "of rank 1's shard" in alert.message


def with_spikes_on_two_replicas(logdir):
    rank, model = dist.get_rank(), DistributedDataParallel(mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True) as monitor:
        for step in range(CALM_STEPS + 1):
            optimizer.zero_grad()
            for microbatch in range(3):
                is_bad = step == CALM_STEPS and 0 < rank == microbatch
                model(ones_with(1e3 * rank if is_bad else 1, (1, rank))).sum().backward()
            optimizer.step()
            monitor.flush()


def test_the_microbatch_and_the_position_are_both_of_the_first_rank(ranks, tmp_path):
    ranks(3, with_spikes_on_two_replicas, tmp_path)
    alert = shardscope.load(tmp_path).alerts[0]
    channel = np.argmax(mlp()[0](torch.full((4,), 1e3)).abs().detach().numpy())
    assert (alert.ranks, alert.microbatch, alert.position) == ((1, 2), 1, (1, 1, channel))


def test_a_spike_in_a_microbatch_that_has_nearly_all_elements(watch, reports):
    model = nn.Identity()
    with watch(model, kinds="activation") as monitor:
        for step in range(20):
            long = torch.ones(2, 60, 4)
            long[1, 3, 2] = 1e4 if step == 19 else 1
            model(torch.ones(2, 4, 4))
            model(long)
            monitor.step()
            monitor.flush()
    [alert] = reports[-1].alerts
    assert (alert.microbatch, alert.position, alert.shape) == (1, (1, 3, 2), (2, 60, 4))
