"""Gradients that are clipped, scaled or used by something that ``watch`` was not told of."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import shardscope
import test_torch_stacks as stacks
from support.loops import forward, series, unit
from support.reference import read_scalars

TOTAL, UNCLIPPED = "model/weight_grad.norm", "model/weight_grad.unclipped_norm"
BY_NORM = getattr(nn.utils, "clip_grads_with_norm_", None)  # Imported before any monitor exists.
needs_split_clipping = pytest.mark.skipif(BY_NORM is None, reason="this torch has no such function")


def pair():
    """Two weights of 1, whose gradients are 3 and 4 times the input."""
    model = nn.ModuleDict({"a": unit()[0], "b": unit()[0]})

    def loss_of(x=1.0):
        return 3 * forward(model.a, x) + 4 * forward(model.b, x)

    return model, loss_of


def norm_of(model):
    return nn.utils.get_total_norm([parameter.grad for parameter in model.parameters()])


def clip_twice(model):
    clip_grad_norm_(model.parameters(), 2.5)
    clip_grad_value_(model.parameters(), 1)
    clip_grad_norm_(model.parameters(), 1)


def clip_each_layer(model):
    clip_grad_norm_(model.a.weight, 0.3)
    model.b.weight.grad = model.b.weight.grad.clone()
    clip_grad_norm_(model.b.weight, 0.8)
    clip_grad_norm_(model.b.weight, 0.4)


CLIPPINGS = {
    "by norm": (lambda model: clip_grad_norm_(model.parameters(), 1), 1),
    "not at all": (lambda model: clip_grad_norm_(model.parameters(), 9), 5),
    "by the largest": (lambda model: clip_grad_norm_(model.parameters(), 2, math.inf), 2.5),
    "by value": (lambda model: clip_grad_value_(model.parameters(), 1), 2**0.5),
    "one weight": (lambda model: clip_grad_norm_(model.a.weight, 0.3), math.hypot(0.3, 4)),
    "three times": (clip_twice, 1),
    "layer by layer": (clip_each_layer, 0.5),
    "with a norm": pytest.param(
        lambda model: nn.utils.clip_grads_with_norm_(model.parameters(), 1, norm_of(model)),
        1,
        marks=needs_split_clipping,
    ),
    "with a norm, by name": pytest.param(
        lambda model: BY_NORM(model.parameters(), 1, norm_of(model)), 1, marks=needs_split_clipping
    ),
}


@pytest.mark.parametrize(("clip", "clipped"), CLIPPINGS.values(), ids=CLIPPINGS)
def test_the_unclipped_norm_is_logged_beside_the_clipped_gradients(watch, reports, clip, clipped):
    model, loss_of = pair()
    optimizer, before = torch.optim.SGD(model.parameters(), 0.0), dict(vars(nn.utils.clip_grad))
    with watch(model, optimizer):
        for is_clipped in (True, False):
            optimizer.zero_grad()
            loss_of().backward()
            if is_clipped:
                clip(model)
            optimizer.step()
    assert series(reports, TOTAL) == pytest.approx([clipped, 5], rel=1e-5)
    assert series(reports, UNCLIPPED) == [pytest.approx(5), None]
    assert vars(nn.utils.clip_grad) == before


def test_gradients_that_change_after_clipping_have_no_unclipped_norm(watch, reports):
    model, loss_of = pair()
    with watch(model) as monitor:
        loss_of().backward()
        clip_grad_norm_(model.parameters(), 1)
        for parameter in model.parameters():
            parameter.grad.add_(1)
        monitor.step()
    has_factor = hasattr(nn.utils, "clip_grads_with_norm_")  # Or else they were measured before.
    assert series(reports, UNCLIPPED) == [None if has_factor else pytest.approx(5)]


def test_a_spike_that_clipping_hides_is_reported(watch, reports):
    model, loss_of = pair()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer, kinds="weight_grad"):
        for step in range(1, 13):
            optimizer.zero_grad()
            loss_of(1000 if step == 11 else 1 + step / 100).backward()
            clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
    assert series(reports, TOTAL) == pytest.approx([1] * 12)
    assert [(a.step, a.rule) for report in reports for a in report.alerts] == [(11, "spike")]


def test_monitors_that_close_in_any_order_restore_torchs_functions(tmp_path):
    before = dict(vars(nn.utils.clip_grad)), torch.amp.GradScaler.scale
    models = [unit()[0] for _ in range(3)]
    monitors = [shardscope.watch(own, logdir=tmp_path / str(id(own))) for own in models]
    for index in (0, 2, 1):
        monitors[index].close()
    assert (vars(nn.utils.clip_grad), torch.amp.GradScaler.scale) == before


def clip_dtensors(logdir, how):
    net, mesh = stacks.Net(gain=False), init_device_mesh("cpu", (2,))
    if how == "fsdp":
        stacks.shard_fully(net, mesh=mesh)
    else:
        stacks.split_tensors(net, mesh, sequence=True)
    optimizer = stacks.adam(net.parameters())
    with shardscope.watch(net, optimizer, logdir=logdir, strict=True):
        tokens, targets = stacks.batch(1, dist.get_rank() if how == "fsdp" else 0)
        stacks.loss_of(net(tokens), targets).backward()
        clip_grad_norm_(net.parameters(), 0.01, foreach=False)
        optimizer.step()


@pytest.mark.parametrize(("how", "microbatches"), [("fsdp", 2), ("sequence", 1)])
def test_the_unclipped_norm_of_sharded_and_partial_gradients(ranks, tmp_path, how, microbatches):
    assert not ranks(2, clip_dtensors, tmp_path, how)[0].warnings
    tensors = stacks.reference(microbatches, gain=False)[1]
    norm = torch.cat([x for (kind, _), x in tensors.items() if kind == "weight_grad"]).norm()
    logged = read_scalars(tmp_path)[1]
    assert (logged[TOTAL], logged[UNCLIPPED]) == pytest.approx((0.01, float(norm)), rel=1e-4)


@pytest.mark.parametrize("mode", ["plain", "clipped", "fused", "manual"])
def test_a_scaler_that_was_not_passed_is_found(watch, reports, mode):
    (model, loss_of), (other, _) = pair(), unit()
    optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=mode == "fused")
    scaler, others_scaler = (torch.amp.GradScaler("cpu", init_scale=own) for own in (65536, 8))
    with watch(model, None if mode == "manual" else optimizer) as monitor:
        for x in (1.0, 3e38, 2.0):
            optimizer.zero_grad()
            loss = loss_of(x)
            others_scaler.scale(forward(other, 1)).backward()
            scaler.scale(loss).backward()
            if mode == "clipped":
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 1)
            if mode == "manual":
                monitor.step()
            scaler.step(optimizer)
            scaler.update()
    assert series(reports, "activation_grad.max/a") == [3, 3, 3]
    assert series(reports, UNCLIPPED if mode == "clipped" else TOTAL)[::2] == pytest.approx([5, 10])
    assert [[alert.handled for alert in report.alerts] for report in reports] == [[], [True], []]


class EditsGradients(torch.optim.SGD):
    """As the original Muon does, and it also updates its weights without a trace."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad.mul_(0.1)


@pytest.mark.parametrize("order", ["other first", "other first, and clears", "other last"])
def test_a_weight_of_an_optimizer_that_was_not_passed_is_exact_or_left_out(
    watch, reports, order, caplog
):
    model, loss_of = pair()
    given, other = torch.optim.SGD(model.a.parameters(), 0.0), EditsGradients(model.b.parameters())
    with watch(model, given):
        for _ in range(2):
            model.zero_grad()
            loss_of().backward()
            for optimizer in (given, other) if order == "other last" else (other, given):
                optimizer.step()
                if "clears" in order:
                    optimizer.zero_grad()
    is_exact = order == "other last"
    assert series(reports, "weight.max/b.weight") == pytest.approx([1, 0.6])
    assert series(reports, "weight_grad.max/a.weight") == [3, 3]
    assert series(reports, "weight_grad.max/b.weight") == [4 if is_exact else None] * 2
    assert series(reports, TOTAL) == [5 if is_exact else None] * 2
    assert caplog.text.count("pass a list of all optimizers") == (not is_exact)


def test_a_gradient_that_is_taken_away_costs_the_total_but_an_unused_weight_does_not(
    watch, reports, caplog
):
    model, loss_of = pair()
    model["unused"] = unit()[0]
    with watch(model) as monitor:
        loss_of().backward()
        monitor.step()
    assert series(reports, TOTAL) == [5]

    model.b.weight.register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    with watch(model, start_step=1) as monitor:
        for _ in range(2):
            model.zero_grad()
            loss_of().backward()
            monitor.step()
    assert series(reports, TOTAL) == [5, None, None]
    assert caplog.text.count("taken away") == 1 and "taken away" in monitor.explain("b.weight")


@pytest.mark.parametrize("is_updated", [False, True])
def test_a_deleted_gradient_costs_the_total_only_if_it_was_used(watch, reports, is_updated):
    model, loss_of = pair()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with watch(model, optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            loss_of().backward()
            if is_updated:
                model.b.weight.detach().sub_(model.b.weight.grad)
            model.b.weight.grad = None
            optimizer.step()
    assert series(reports, TOTAL) == [None if is_updated else 3] * 2
