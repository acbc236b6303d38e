"""Faults of the loop that leave the loss falling, each beside healthy loops that resemble it."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import shardscope
from shardscope.capture.step import state
from support.stored import checked


def found(logdir):
    return [(alert.rule, alert.name) for alert in shardscope.load(logdir).alerts]


def mlp(*middle):
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), *middle, nn.Linear(32, 4))


def loss_of(model):
    x = torch.randn(64, 16)
    return (model(x).float() - x[:, :4]).square().mean()


def train(watch, model, steps, loss_at=None, after=lambda step: None, **options):
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    with watch(model, optimizer, **options):
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            (loss_of(model) if loss_at is None else loss_at(step)).backward()
            optimizer.step()
            after(step)


# Gradients that are all zero.


@pytest.mark.parametrize("kinds", [None, ["weight", "weight_grad"]], ids=str)
@pytest.mark.parametrize(
    ("has_signal", "expected"),
    [
        (lambda step: step <= 20, [70]),
        (lambda step: False, [50]),
        (lambda step: step % 30 == 1, []),
    ],
    ids=["collapse", "from the start", "pauses"],
)
def test_a_loss_without_a_gradient(watch, tmp_path, has_signal, expected, kinds):
    model, options = mlp(), {"kinds": kinds} if kinds else {}
    train(watch, model, 100, lambda step: loss_of(model) * has_signal(step), **options)
    for alerts in (shardscope.load(tmp_path).alerts, checked(tmp_path)):
        assert [(a.step, a.rule, a.name) for a in alerts] == [
            (step, "not_learning", "0.weight") for step in expected
        ]
        assert all("all zeros" in alert.message for alert in alerts)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.trunk = mlp(), mlp(), mlp()
        self.gates = [1.0, 1.0]

    def forward(self, x):
        output = self.trunk(x)
        for gate, branch in zip(self.gates, (self.first, self.second), strict=True):
            if gate is not None:
                output = output + gate * branch(x)
        return output


def test_each_branch_that_is_shut_off_is_named(watch, tmp_path):
    model, gates = Branches(), {10: [0.0, 1.0], 65: [0.0, 0.0]}
    train(
        watch, model, 120, after=lambda step: vars(model).update(gates=gates.get(step, model.gates))
    )
    assert found(tmp_path) == [
        ("not_learning", "first.0.weight"),
        ("not_learning", "second.0.weight"),
    ]


def test_a_branch_that_is_frozen_or_not_called_is_not(watch, tmp_path):
    model = Branches()

    def switch(step):
        if step == 10:
            model.first.requires_grad_(False)
            model.gates[1] = None

    train(watch, model, 80, after=switch)
    assert found(tmp_path) == []


# Recomputation.


class Noise(nn.Module):
    """Draws from a generator of its own, which no checkpoint restores."""

    def __init__(self, size):
        super().__init__()
        self.size, self.generator = size, torch.Generator().manual_seed(0)

    def forward(self, x):
        return x * (1 + self.size * torch.randn(x.shape, generator=self.generator)).to(x.dtype)


def checkpointed(*middle, **settings):
    block = nn.Sequential(nn.Linear(32, 32), *middle, nn.Linear(32, 32), nn.Tanh())
    model = mlp(block)
    block.forward = lambda x, run=block.forward: checkpoint(run, x, **settings)
    return model


@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("make", "preserves", "is_fault"),
    [
        (lambda: nn.Dropout(0.1), True, False),
        (lambda: nn.BatchNorm1d(32), True, False),
        (lambda: Noise(1e-3), True, False),
        (lambda: nn.Dropout(0.1), False, True),
        (lambda: Noise(0.5), True, True),
    ],
    ids=["dropout", "batch norm", "kernel noise", "new masks", "own generator"],
)
def test_a_recomputation(watch, tmp_path, make, preserves, is_fault, dtype, is_reentrant):
    model = checkpointed(make(), use_reentrant=is_reentrant, preserve_rng_state=preserves)
    model.forward = torch.autocast("cpu", dtype, enabled=dtype is not None)(model.forward)
    train(watch, model, 40)
    assert found(tmp_path) == [("recompute_differs", "2.1")] * is_fault


@pytest.mark.parametrize("preserves", [True, False])
def test_a_recomputation_among_very_many_microbatches(watch, tmp_path, monkeypatch, preserves):
    monkeypatch.setattr(state, "_COMPACT_AT", 10_000)
    model = checkpointed(nn.Dropout(0.5), use_reentrant=False, preserve_rng_state=preserves)

    def accumulate(step):
        for _ in range(20):
            loss_of(model).backward()
        return loss_of(model)

    train(watch, model, 4, accumulate)
    assert found(tmp_path) == [("recompute_differs", "2.1")] * (not preserves)


def test_a_module_that_a_backward_pass_calls_for_its_own_ends_is_no_recomputation(watch, tmp_path):
    model = mlp()

    def solve_adjoint(gradient):
        model[0](torch.randn(64, 16))

    def loss_at(step):
        loss = loss_of(model)
        loss.register_hook(solve_adjoint)
        return loss

    train(watch, model, 6, loss_at)
    assert found(tmp_path) == []


# autocast.


@pytest.mark.parametrize(
    ("outer", "clears", "is_fault"),
    [
        ({}, False, True),
        ({"enabled": False}, False, True),
        ({"cache_enabled": False}, False, False),
        ({}, True, False),
        (None, False, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("every", [1, 5])
def test_an_autocast_around_the_loop(watch, tmp_path, outer, clears, is_fault, every):
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    around = contextlib.nullcontext() if outer is None else torch.autocast("cpu", **outer)
    with watch(model, optimizer, every=every), around:
        for _ in range(20):
            optimizer.zero_grad()
            with torch.autocast("cpu"):
                loss_of(model).backward()
                optimizer.step()
            if clears:
                torch.clear_autocast_cache()
    assert found(tmp_path) == [("stale_autocast", "0.weight")] * is_fault


# Eval mode.


class FunctionalDropout(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_dropout = 0.1

    def forward(self, x):
        return F.dropout(x, self.attention_dropout, self.training)


def freeze(part):
    part.eval().requires_grad_(False)


@pytest.mark.parametrize(
    ("make", "switch", "is_fault"),
    [
        (lambda: nn.Dropout(0.1), lambda model: model.eval(), True),
        (lambda: nn.BatchNorm1d(32), lambda model: model.eval(), True),
        (FunctionalDropout, lambda model: model.eval(), True),
        (lambda: nn.Dropout(0.1), lambda model: model[2].eval(), True),
        (lambda: nn.Dropout(0.1), lambda model: model.eval().train(), False),
        (lambda: nn.Dropout(0.0), lambda model: model.eval(), False),
        (lambda: nn.LayerNorm(32), lambda model: model.eval(), False),
        (lambda: nn.BatchNorm1d(32), lambda model: model[2][1].eval(), False),
        (lambda: nn.BatchNorm1d(32), lambda model: freeze(model[2]), False),
    ],
)
def test_a_switch_to_eval_mode(watch, tmp_path, make, switch, is_fault):
    model = mlp(nn.Sequential(nn.Linear(32, 32, bias=False), make()))
    train(
        watch, model, 30, after=lambda step: step == 20 and switch(model), alerts={"spike": False}
    )
    assert found(tmp_path) == [("left_in_eval", "2.1")] * is_fault


def test_a_model_that_is_always_trained_in_eval_mode_is_meant_to_be(watch, tmp_path):
    train(watch, mlp(nn.Dropout(0.1)).eval(), 10)
    assert found(tmp_path) == []


# Several optimizers.


def gan(parts, optimizers, clears):
    fake = parts["a"](torch.randn(64, 16))
    F.softplus(-parts["b"](fake.repeat(1, 4))).mean().backward()
    optimizers[0].step()
    optimizers[0].zero_grad()
    if clears:
        optimizers[1].zero_grad(set_to_none=clears == "to None")
    F.softplus(parts["b"](fake.detach().repeat(1, 4))).mean().backward()
    optimizers[1].step()
    optimizers[1].zero_grad()


def gan_that_does_not_detach(parts, optimizers):
    for sign, optimizer in ((1, optimizers[1]), (-1, optimizers[0])):
        fake = parts["a"](torch.randn(64, 16))
        F.softplus(sign * parts["b"](fake.repeat(1, 4))).mean().backward()
        optimizer.step()
        optimizers[1].zero_grad()
    optimizers[0].zero_grad()


def one_loss(parts, optimizers):
    for _ in range(2):
        (loss_of(parts["a"]) + loss_of(parts["b"])).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def actor_and_critic(parts, optimizers, shares_trunk=False):
    actor = nn.Sequential(parts["b"][0], *parts["a"][1:]) if shares_trunk else parts["a"]
    for model, optimizer in zip((actor, parts["b"]), optimizers, strict=True):
        loss_of(model).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("take_step", "blamed"),
    [
        (lambda *args: gan(*args, clears=False), "b.0.weight"),
        (gan_that_does_not_detach, "a.0.weight"),
        (lambda *args: gan(*args, clears="to None"), None),
        (lambda *args: gan(*args, clears="to zero"), None),
        (one_loss, None),
        (actor_and_critic, None),
        (lambda *args: actor_and_critic(*args, shares_trunk=True), None),
    ],
)
def test_two_optimizers(watch, tmp_path, take_step, blamed):
    parts = nn.ModuleDict({"a": mlp(), "b": mlp()})
    optimizers = [torch.optim.Adam(part.parameters()) for part in parts.values()]
    with watch(parts, optimizers):
        for _ in range(40):
            take_step(parts, optimizers)
    assert found(tmp_path) == ([("leaked_gradient", blamed)] if blamed else [])


# Copies that have drifted before the run.


def resume_with_drift(logdir, drift):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), *mlp())
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
    parallelize_module(model, mesh, {"2": ColwiseParallel(), "4": RowwiseParallel()})
    model[1].weight.data += (dist.get_rank() == 2) * drift * torch.randn(16)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, foreach=False)
    with shardscope.watch(model, optimizer, logdir=logdir, placements={"weight:1.*": "replicated"}):
        for _ in range(4):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()


@pytest.mark.parametrize("drift", [0, 0.02, 1.0])
def test_a_declared_replica_that_differs_from_the_start(ranks, tmp_path, drift):
    ranks(4, resume_with_drift, tmp_path, drift)
    alerts = [(a.step, a.rule, a.name, a.ranks) for a in shardscope.load(tmp_path).alerts]
    assert alerts == [(1, "replica_drift", "1.weight", (2,))] * bool(drift)


def test_a_part_that_is_frozen_by_no_grad_may_be_in_eval_mode(watch, tmp_path):
    model = nn.Sequential(mlp(nn.Dropout(0.1)), nn.LazyLinear(4))
    model(torch.randn(1, 16))

    def freeze(step):
        if step == 20:
            model[0].eval().forward = torch.no_grad()(model[0].forward)

    train(watch, model, 30, after=freeze, alerts={"spike": False})
    assert found(tmp_path) == []
