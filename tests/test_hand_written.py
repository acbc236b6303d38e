"""Habits of hand-written parallel code. Each row is the unsharded model's, or has a reason."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

import shardscope
from shardscope import ProcessGroup
from support.layouts import Part
from support.loops import CLEARINGS, divide_gradients, mlp
from support.models import Split, share
from support.reference import Reference, read_scalars

STEPS = 4


def data(step, tokens=8):
    return torch.randn(tokens, 8, generator=torch.Generator().manual_seed(step))


def train(logdir, model, loss_of, after_backward=lambda: None, rate=0.05, steps=STEPS, **options):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options):
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            loss_of(step).backward()
            after_backward()
            optimizer.step()


def whole_run(model, loss_of=None, rate=0.05, after_backward=lambda: None):
    reference, optimizer = Reference(model), torch.optim.SGD(model.parameters(), rate)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        (loss_of or (lambda x: model(x).square().mean()))(data(step)).backward()
        after_backward()
        reference.step(optimizer)
    return reference.steps


def absent_rows(logdir, expected):
    """Check that no logged norm is wrong, and that each absent row has a reason. Returns those."""
    logged, absent = read_scalars(logdir), set()
    for step, tensors in expected.items():
        for (kind, name), tensor in tensors.items():
            norm = logged[step].get(f"{kind}.norm/{name}")
            if norm is None:
                absent.add((kind, name))
            else:
                assert norm == pytest.approx(float(tensor.norm()), rel=1e-4), (step, kind, name)
    assert absent <= {(row.kind, row.name) for row in shardscope.load(logdir).rows if row.reason}
    return absent


# Shards that are equal.


class ColumnParallelLinear(Part):
    pass


class RowParallelLinear(Part):
    pass


def with_some_equal_shards(seed, group):
    """Returns the model, and the names of the random weights whose shards are equal."""
    draw, split, model, twins = random.Random(seed), Split(group), nn.Sequential(), set()
    torch.manual_seed(seed)

    def matrix(name, dim, is_twin):
        half = torch.randn(8, 8) / 3
        twins.update([name] * is_twin)
        return share(torch.cat([half, half if is_twin else half.roll(1) * 0.9], dim), dim, group)

    for block in range(3):
        is_seeded = block == seed % 2 or (block == 2 and draw.random() < 0.5)
        up = matrix(f"{3 * block}.weight", 0, is_seeded)
        down = matrix(f"{3 * block + 2}.weight", 1, is_seeded and draw.random() < 0.7)
        bias = share(torch.full((16,), draw.choice([0.0, 0.5])), 0, group)
        model.append(
            ColumnParallelLinear(
                lambda m, x: F.linear(split.enter(x), m.weight, m.bias), weight=up, bias=bias
            )
        )
        model.append(nn.Tanh())
        model.append(
            RowParallelLinear(lambda m, x: split.leave(F.linear(x, m.weight)), weight=down)
        )
    return model, twins


def train_equal_shards(logdir, seed):
    model, _ = with_some_equal_shards(seed, dist.group.WORLD)
    train(logdir, model, lambda step: model(data(step)).square().mean())


@pytest.mark.parametrize("seed", range(6))
def test_equal_shards_beside_others_are_shards_and_raise_an_alert(ranks, tmp_path, seed):
    ranks(2, train_equal_shards, tmp_path, seed)
    model, twins = with_some_equal_shards(seed, None)
    absent = absent_rows(tmp_path, whole_run(model))
    assert not [row for row in absent if row[0].startswith("weight")]
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.rule, alert.name) == ("identical_ranks", min(twins))


# Collectives whose backward pass adds up, and weights that go into a sum.


class AllReduceBothWays(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient


def with_collective(how, group):
    whole, split = mlp(), Split(group)
    up = Part(lambda m, x: F.linear(x, m.p), p=share(whole[0].weight, 0, group))
    join = {"torch": differentiable.all_reduce, "own": AllReduceBothWays.apply}.get(
        how, split.leave
    )
    join = join if group else lambda x: x
    tensors = {"p": share(whole[2].weight, 1, group), "q": whole[2].bias / (2 if group else 1)}
    if how == "gather":
        gather = (lambda x: torch.cat(differentiable.all_gather(x), -1)) if group else join
        down = Part(lambda m, x: F.linear(gather(x), m.p), p=whole[2].weight)
    elif how == "bias inside":
        down = Part(lambda m, x: join(F.linear(x, m.p, m.q)), **tensors)
    elif how == "bias in a child":
        down = nn.Sequential(
            Part(lambda m, x: F.linear(x, m.p, m.q), **tensors), Part(lambda _, x: join(x))
        )
    else:
        down = Part(lambda m, x: join(F.linear(x, m.p)), p=tensors["p"])
    return nn.Sequential(up, nn.Tanh(), down, nn.Linear(6, 2))


def train_with_collective(logdir, how):
    model = with_collective(how, dist.group.WORLD)
    parts = 1 if how.startswith("bias") else 2  # Each rank then has a part of the loss.
    train(logdir, model, lambda step: model(data(step)).square().mean() / parts, rate=0.0)


@pytest.mark.parametrize("how", ["torch", "own", "gather", "bias inside", "bias in a child"])
def test_copies_that_are_added_up_are_not_taken_for_replicas(ranks, tmp_path, how):
    ranks(2, train_with_collective, tmp_path, how)
    absent = absent_rows(tmp_path, whole_run(with_collective(how, None), rate=0.0))
    assert absent and not {("activation", "2"), ("weight_grad", "0.p")} & absent


# A replica whose gradient is never reduced.


def with_scale(what, group):
    """A scale of ones on the rank's tokens, which is a replica, or on its features: a shard."""
    whole, split = mlp(), Split(group, what == "tokens")
    first = Part(lambda m, x: share(x, 0, group) * m.p, p=torch.ones(8))
    up = Part(lambda m, x: F.linear(split.enter(x), m.p), p=share(whole[0].weight, 0, group))
    middle = Part(lambda m, x: x * m.p, p=share(torch.ones(12), 0, group))
    down = Part(lambda m, x: split.leave(F.linear(x, m.p)), p=share(whole[2].weight, 1, group))
    return nn.Sequential(*([first, up, down] if what == "tokens" else [up, middle, down]))


def train_with_scale(logdir, what):
    model, norms = with_scale(what, dist.group.WORLD), []

    def loss_of(step):
        norms.append(float(model[0].p.detach().norm()))
        return model(data(step)).square().sum() / 48

    train(logdir, model, loss_of)
    return norms


def test_a_sequence_parallel_norm_that_drifts_stays_a_replica(ranks, tmp_path):
    norms = ranks(2, train_with_scale, tmp_path, "tokens")[0].value
    run = shardscope.load(tmp_path)
    assert run.series("weight.norm/0.p")[1] == pytest.approx(norms)
    assert [(alert.step, alert.rule, alert.name) for alert in run.alerts] == [
        (2, "replica_drift", "0.p")
    ]


def test_a_constant_scale_of_sharded_features_is_a_shard_from_the_start(ranks, tmp_path):
    ranks(2, train_with_scale, tmp_path, "features")
    assert not absent_rows(tmp_path, whole_run(with_scale("features", None)))
    assert not shardscope.load(tmp_path).alerts


def with_scale_of_heads(heads, is_per_head, group):
    """A scale of ones that all heads share, as a QK norm's is, or one for each head."""
    whole, split, width = mlp(), Split(group, False), 12 // heads
    scale = share(torch.ones(heads, width), 0, group) if is_per_head else torch.ones(width)
    up = Part(lambda m, x: F.linear(split.enter(x), m.p), p=share(whole[0].weight, 0, group))
    norm = Part(lambda m, x: x.unflatten(-1, (-1, width)) * m.p, p=scale)
    weight = share(whole[2].weight, 1, group)
    down = Part(lambda m, x: split.leave(F.linear(x.flatten(-2), m.p)), p=weight)
    return nn.Sequential(up, norm, down)


def train_with_scale_of_heads(logdir, heads, is_per_head):
    model = with_scale_of_heads(heads, is_per_head, dist.group.WORLD)
    train(logdir, model, lambda step: model(data(step)).square().mean(), rate=0.0)


@pytest.mark.parametrize("heads", [2, 4])
@pytest.mark.parametrize("is_per_head", [False, True])
def test_a_scale_that_all_heads_share_is_a_replica(ranks, tmp_path, heads, is_per_head):
    ranks(2, train_with_scale_of_heads, tmp_path, heads, is_per_head)
    expected = whole_run(with_scale_of_heads(heads, is_per_head, None), rate=0.0)
    assert absent_rows(tmp_path, expected) == (set() if is_per_head else {("weight_grad", "1.p")})


# Context parallelism.


class Sequences(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group, self.body = group, mlp()
        self.table = Part(lambda _, n: torch.arange(n * 8.0).view(n, 8).cos())
        self.pool = Part(lambda _, x: x.mean(0))

    def forward(self, x):
        hidden = self.body(x * share(self.table(8), 0, self.group))
        whole = torch.cat(differentiable.all_gather(hidden, self.group)) if self.group else hidden
        return hidden + self.pool(whole)


def train_on_sequences(logdir, uses_ddp, degrees):
    model = net = Sequences(dist.group.WORLD)
    if uses_ddp:
        model = nn.parallel.DistributedDataParallel(net)

    def average():
        for parameter in () if uses_ddp else net.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 2

    def loss_of(step):
        return model(share(data(step), 0, net.group)).square().mean()

    train(logdir, model, loss_of, average, group=degrees and ProcessGroup(**degrees))


@pytest.mark.parametrize("uses_ddp", [False, True])
@pytest.mark.parametrize("degrees", [None, {"cp_degree": 2}], ids=str)
def test_what_is_whole_on_each_part_of_a_sequence_never_counts_twice(
    ranks, tmp_path, uses_ddp, degrees
):
    warnings = ranks(2, train_on_sequences, tmp_path, uses_ddp, degrees)[0].warnings
    absent = absent_rows(tmp_path, whole_run(Sequences(None)))
    assert {name for _, name in absent} == ({"pool"} if degrees else {"pool", "table"})
    assert degrees or "cp_degree" in warnings[0]


# The reduction of replicas' gradients.


def train_reduced(logdir, how, **options):
    model = mlp()
    if how == "summed in hooks":
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))

    def reduce():
        if how == "norm logged first":
            nn.utils.clip_grad_norm_(model.parameters(), float("inf"))
        for parameter in model.parameters() if how != "summed in hooks" else ():
            dist.all_reduce(parameter.grad)
        if how == "clipped":
            nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        elif how == "clamped":
            nn.utils.clip_grad_value_(model.parameters(), 0.001)
        elif how == "clipped by hand":
            divide_gradients(model, 7.3)
        elif how == "clipped to about a half":
            divide_gradients(model, 2.004)

    def loss_of(step):
        return model(share(data(step), 0, dist.group.WORLD)).square().sum() / 48

    train(logdir, model, loss_of, reduce, rate=0.0, **options)


@pytest.mark.parametrize(
    ("how", "options", "is_known"),
    [
        ("clipped", {}, True),
        ("clamped", {}, True),
        ("summed in hooks", {}, True),
        ("norm logged first", {}, True),
        ("clipped by hand", {}, False),
        ("clipped to about a half", {}, False),
        ("clipped by hand", {"grad_reduction": "sum"}, True),
    ],
    ids=str,
)
def test_summed_gradients_are_never_taken_for_averaged(ranks, tmp_path, how, options, is_known):
    warnings = ranks(2, train_reduced, tmp_path, how, **options)[0].warnings
    expected = {
        step: {key: tensor for key, tensor in tensors.items() if key[0] != "weight_grad"}
        for step, tensors in whole_run(mlp(), rate=0.0).items()
    }
    absent = absent_rows(tmp_path, expected)
    assert {kind for kind, _ in absent} == (set() if is_known else {"activation_grad"})
    assert is_known or "grad_reduction=" in warnings[0]


def train_averaged_in_bf16(logdir, seed):
    generator = torch.Generator().manual_seed(2 * seed + dist.get_rank())
    model = nn.Linear(1, 1, bias=False).bfloat16()

    def average():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad /= 2

    def loss_of(step):
        return model(torch.rand(1, 1, generator=generator).bfloat16()).sum()

    nn.init.ones_(model.weight)
    train(logdir, model, loss_of, average, rate=0.0, steps=1)


@pytest.mark.parametrize("seed", range(6))
def test_the_rounding_of_a_mean_is_not_taken_for_a_sum(ranks, tmp_path, seed):
    ranks(2, train_averaged_in_bf16, tmp_path, seed)
    assert shardscope.load(tmp_path).series("activation_grad.max/(root)")[1].tolist() == [0.5]


# Ranks that cannot see which passes count.


def train_frozen_stage(logdir, extra):
    rank, whole = dist.get_rank(), mlp()
    model = nn.ModuleDict({["first", "last"][rank]: whole[2 * rank]}).requires_grad_(rank == 1)
    [layer] = model.values()

    def run(x):
        if rank == 0:
            return dist.send(layer(x), 1)
        dist.recv(hidden := torch.empty(8, 12), 0)
        return layer(hidden)

    def loss_of(step):
        with torch.set_grad_enabled(extra == "dropped batch"):
            if step % 2 == 0:
                run(10 * data(99))
        output = run(data(step))
        return torch.zeros((), requires_grad=True) if rank == 0 else output.square().mean()

    train(logdir, model, loss_of, rate=0.0, group=ProcessGroup(pp_degree=2))


@pytest.mark.parametrize("extra", ["rollout", "dropped batch"])
def test_a_frozen_stage_counts_only_what_the_others_train_on(ranks, tmp_path, extra):
    warnings = ranks(2, train_frozen_stage, tmp_path, extra)[0].warnings
    steps, norms = shardscope.load(tmp_path).series("activation.norm/first")
    assert steps.tolist() == ([1, 2, 3, 4] if extra == "rollout" else [1, 3])
    assert norms == pytest.approx([mlp()[0](data(int(step))).norm().item() for step in steps])
    assert bool(warnings) == (extra == "dropped batch")


def train_fsdp1(logdir, strategy, clearing, is_between):
    options = {"use_orig_params": True, "device_id": torch.device("cpu")}
    options["sharding_strategy"] = ShardingStrategy[strategy]
    net = copy.deepcopy(mlp())
    net[0] = FullyShardedDataParallel(net[0], **options)
    model = FullyShardedDataParallel(net, **options)

    def loss_of(step):
        x = share(data(step), 0, dist.group.WORLD)
        if step == 3:
            model(100 * x).sum().backward()
            if not is_between:
                CLEARINGS[clearing](model)
        if step == 2:  # Two microbatches, of which both count.
            (model(x[:2]).square().mean() / 2).backward()
            return model(x[2:]).square().mean() / 2
        loss = model(x).square().mean()
        if step == 3 and is_between:
            CLEARINGS[clearing](model)
        return loss

    train(logdir, model, loss_of)


@pytest.mark.parametrize(
    ("strategy", "clearing", "is_between"),
    [
        ("FULL_SHARD", "to none", False),
        ("FULL_SHARD", "through data", True),
        ("SHARD_GRAD_OP", "to zero", False),  # After a forward pass, nothing would be cleared.
        ("NO_SHARD", "to none", False),
        ("NO_SHARD", "through data", True),
    ],
)
def test_fsdp1_shows_a_dropped_batch(ranks, tmp_path, strategy, clearing, is_between):
    ranks(2, train_fsdp1, tmp_path, strategy, clearing, is_between)
    assert not absent_rows(tmp_path, whole_run(mlp()))


def train_with_frozen_ties(logdir):
    """Both stages hold the frozen table, the last one as its head."""
    rank, whole = dist.get_rank(), mlp()
    model = nn.ModuleDict({["embed", "head"][rank]: whole[0].requires_grad_(False)})
    model[f"own{rank}"] = nn.Linear(8, 1 + rank)

    def loss_of(step):
        return sum(layer(data(step)).square().mean() for layer in model.values())

    train(logdir, model, loss_of, group=ProcessGroup(pp_degree=2))


def test_a_frozen_weight_that_may_be_tied_does_not_count_twice(ranks, tmp_path):
    [warning] = ranks(2, train_with_frozen_ties, tmp_path)[0].warnings
    logged = read_scalars(tmp_path)[STEPS]
    assert "weight.norm/embed.weight" in logged and "model/weight_grad.norm" in logged
    assert "model/weight.norm" not in logged and "head.weight" in warning
