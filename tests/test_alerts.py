"""Planted NaNs, flipped bits and spikes are named exactly. ``tests/diagnosis`` has long runs."""

import json
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import find_the_bug
import shardscope
from shardscope.cli import main
from support import models
from support.loops import take_step, unit
from test_megatron import build
from test_tensor_and_data_parallel import adam


def alerts_in(logdir):
    path = logdir / "alerts.jsonl"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def summary(logdir):
    return [
        (a["step"], a["rule"], a["kind"], a["name"], a["ranks"], a["microbatch"])
        for a in alerts_in(logdir)
    ]


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, forward, backward):
        ctx.backward = backward
        return x * forward

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.backward, None, None


def plant(module, call, forward=1.0, backward=1.0):
    """Scale the module's output, or the gradient of its input, in one of its calls."""
    original, calls = module.forward, []

    def faulty(*args, **kwargs):
        calls.append(None)
        if len(calls) != call:
            return original(*args, **kwargs)
        output = original(Scaled.apply(args[0], 1.0, backward), *args[1:], **kwargs)
        return output * forward

    module.forward = faulty


def train(logdir, steps, fault=None, flip=None):
    """On tp=2 with two microbatches. ``flip`` is a rank, a step and a weight."""
    tp, dp = models.groups(2)
    net = models.Net(models.Split(tp))
    model, optimizer = nn.parallel.DistributedDataParallel(net, process_group=dp), adam(net)
    if fault and dist.get_rank() == fault["rank"]:
        plant(net.layers[1].act, **fault["plant"])

    def before_step(*args):
        nonlocal step
        step += 1
        if flip and (dist.get_rank(), step) == flip[:2]:
            net.get_parameter(flip[2]).data.view(torch.int32).view(-1)[1] ^= 1

    step = 0
    optimizer.register_step_pre_hook(before_step)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
        models.train(model, optimizer, steps, replica=dp.rank(), microbatches=2)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (
            {"rank": 3, "plant": {"call": 4, "forward": math.nan}},
            (2, "nonfinite", "activation", "layers.1.act", [3], 1),
        ),
        (
            {"rank": 2, "plant": {"call": 3, "forward": math.inf}},
            (2, "nonfinite", "activation", "layers.1.act", [2], 0),
        ),
        (
            {"rank": 1, "plant": {"call": 5, "backward": math.nan}},
            (3, "nonfinite", "activation_grad", "layers.1.up", [1], 0),
        ),
    ],
)
def test_the_first_nonfinite_tensor_is_named_once(ranks, tmp_path, fault, expected):
    [warning] = ranks(4, train, tmp_path, 5, fault)[0].warnings
    assert summary(tmp_path) == [expected]
    assert alerts_in(tmp_path)[0]["message"] in warning
    assert [alert.as_dict() for alert in shardscope.load(tmp_path).alerts] == alerts_in(tmp_path)


def in_a_later_stage(logdir):
    run = build(pp=2, vpp=2, tp=2)
    if dist.get_rank() == 3:
        plant(run.model[0].module.decoder.layers[0].pre_mlp_layernorm, call=4, forward=math.nan)
    with shardscope.watch(run.model, run.optimizer, logdir=logdir):
        for _ in range(3):
            run.train_step()


def test_a_nan_on_a_later_stage_of_megatron(megatron_ranks, tmp_path):
    megatron_ranks(4, in_a_later_stage, tmp_path)
    assert summary(tmp_path) == [
        (2, "nonfinite", "activation", "decoder.layers.1.pre_mlp_layernorm", [3], 1)
    ]


@pytest.mark.parametrize(
    ("size", "flip", "odd"),
    [
        (2, (1, 3, "layers.0.norm.weight"), [0, 1]),
        (4, (2, 3, "layers.0.norm.weight"), [2]),
        (4, (0, 2, "head.bias"), [0]),
        (4, (3, 3, "layers.1.up.weight"), [1, 3]),
        (6, (3, 1, "layers.1.up.weight"), [3]),
    ],
    ids=str,
)
def test_one_flipped_bit_is_found_at_once(ranks, tmp_path, size, flip, odd):
    ranks(size, train, tmp_path, 4, flip=flip)
    assert summary(tmp_path)[0] == (flip[1], "replica_drift", "weight", flip[2], odd, None)
    assert [alert["name"] for alert in alerts_in(tmp_path)].count(flip[2]) == 1


def flip_in_megatron(logdir, rank, name, **fields):
    run = build(**fields)
    with shardscope.watch(run.model, run.optimizer, logdir=logdir):
        run.train_step()
        if dist.get_rank() == rank:
            run.model[0].module.get_parameter(name).data.view(torch.int32)[0, 0] ^= 1
        run.train_step()


def test_drift_between_megatrons_tied_stages(megatron_ranks, tmp_path):
    megatron_ranks(4, flip_in_megatron, tmp_path, 3, "output_layer.weight", pp=2, tp=2)
    assert summary(tmp_path) == [
        (2, "replica_drift", "weight", "embedding.word_embeddings.weight", [1, 3], None)
    ]


def test_drift_between_megatrons_copies_of_an_expert(megatron_ranks, tmp_path):
    name = "decoder.layers.0.mlp.experts.local_experts.{}.linear_fc1.weight"
    megatron_ranks(4, flip_in_megatron, tmp_path, 3, name.format(0), moe=True, ep=2)
    assert summary(tmp_path) == [(2, "replica_drift", "weight", name.format(2), [1, 3], None)]


def test_a_one_step_spike_names_its_earliest_row(ranks, tmp_path):
    ranks(4, train, tmp_path, 20, {"rank": 2, "plant": {"call": 29, "forward": 200.0}})
    assert summary(tmp_path) == [(15, "spike", "activation", "layers.1.act", [2], 0)]


def test_a_bias_added_on_every_rank_is_found_by_comparing(ranks, tmp_path, capsys):
    ranks(1, find_the_bug.train, str(tmp_path / "one"), None, 2, 2)
    ranks(2, find_the_bug.train, str(tmp_path / "two"), None, 2, 2)
    ranks(2, find_the_bug.train, str(tmp_path / "bias"), "bias", 2, 2)
    assert main(["compare", str(tmp_path / "one"), str(tmp_path / "two")]) == 0
    capsys.readouterr()
    assert main(["compare", str(tmp_path / "one"), str(tmp_path / "bias"), "--json"]) == 1
    first = json.loads(capsys.readouterr().out)["first"]
    assert (first["step"], first["kind"], first["name"]) == (1, "activation", "layers.1.mlp.fc2")


def masked_steps(logdir, inputs):
    model = nn.Sequential(nn.Identity(), nn.Softmax(0))
    with shardscope.watch(model, logdir=logdir) as monitor:
        for x in inputs:
            model(torch.tensor(x))
            monitor.step()
    return [(step, name) for step, _, _, name, *_ in summary(logdir)]


def test_a_mask_is_no_alarm_and_takes_no_blame(tmp_path):
    masked, all_masked = [1.0, -math.inf], [-math.inf] * 2
    assert masked_steps(tmp_path / "a", [[1.0, 2.0], masked, masked, all_masked]) == [(4, "1")]
    assert masked_steps(tmp_path / "b", [[1.0, 2.0], all_masked]) == [(2, "0")]


def test_rules_can_be_tuned_switched_off_and_added(tmp_path):
    def too_large(report):
        return "above 2" if report.scalars()["activation.max/(root)"] > 2 else None

    def rules(name, alerts):
        (model, optimizer), reports = unit(), []
        with shardscope.watch(
            model, optimizer, logdir=tmp_path / name, alerts=alerts, on_report=reports.append
        ):
            for x in [1.0] * 10 + [5.0, 5.0, 1.0, math.nan]:
                take_step(model, optimizer, x)
        found = [(alert.step, alert.rule) for report in reports for alert in report.alerts]
        assert found == [(step, rule) for step, rule, *_ in summary(tmp_path / name)]
        return found

    assert rules("default", True) == [(14, "nonfinite")]
    assert rules("off", False) == []
    changed = {"nonfinite": False, "spike": {"factor": 3}, "large": too_large}
    assert rules("changed", changed) == [(11, "spike"), (11, "large")]


def test_a_script_that_stops_at_a_nan_is_still_told_where_it_began(tmp_path, caplog):
    model = nn.Sequential(nn.Identity(), nn.Softmax(0), nn.Identity())
    with pytest.raises(ArithmeticError), shardscope.watch(model, logdir=tmp_path):
        if model(torch.full([2], -math.inf)).isnan().any():
            raise ArithmeticError
    assert "step 1, nonfinite: activation 1 is the first to hold NaN, on rank 0" in caplog.text
    assert "step 1 was not finished: rank 0 raised ArithmeticError" in caplog.text


def test_an_overflow_that_no_loss_scale_cures_becomes_an_alarm(tmp_path):
    (model, optimizer), scaler = unit(), torch.amp.GradScaler("cpu")
    with shardscope.watch(model, optimizer, logdir=tmp_path, grad_scale=scaler):
        for _ in range(60):
            optimizer.zero_grad()
            scaler.scale(Scaled.apply(model(torch.ones(1)), 1.0, math.nan)).backward()
            scaler.step(optimizer)
            scaler.update()
    assert [(a["step"], a["handled"]) for a in alerts_in(tmp_path)] == [(1, True), (48, False)]


def test_each_spike_is_reported_but_a_new_level_once_and_a_finite_mask_never(tmp_path):
    inputs = {12: [100.0] * 2, 15: [100.0] * 2, 18: [100.0] * 2, 21: [1.0, -1e4]}
    steps = [inputs.get(step, [1.0 if step < 24 else 500.0] * 2) for step in range(1, 30)]
    assert masked_steps(tmp_path, steps) == [(12, "0"), (15, "0"), (18, "0"), (24, "0")]
