"""What the ranks hold outranks what is claimed of them, and what it cannot decide is left out."""

import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from shardscope import ProcessGroup
from shardscope.cli import main
from shardscope.core.table import Table
from shardscope.merge.comparison import compare_ranks
from shardscope_hooks import fields
from support import layouts, models
from support.models import Net, Split
from support.reference import Reference, assert_matches, read_scalars, read_statistics
from test_tensor_and_data_parallel import STEPS, TP, Holder, adam, hold, reference


def linear(weight):
    layer = nn.Linear(len(weight[0]), len(weight), bias=False)
    layer.weight.data = torch.tensor(weight, dtype=torch.float32)
    return layer


def one_step(logdir, model, loss_of, steps=1, rate=0.0, **options):
    optimizer = torch.optim.SGD(model.parameters(), rate)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options) as monitor:
        for _ in range(steps):
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
    return monitor.explain()


# Placements


class Summing(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = linear([[3.0 + dist.get_rank()]])

    def forward(self, x):
        return Split(dist.group.WORLD).leave(self.child(x))


def reduce_in_the_parent(logdir, **options):
    one_step(logdir, Summing(), lambda model: 2 * model(torch.ones(1)).sum(), **options)


@pytest.mark.parametrize("kinds", [("activation", "activation_grad"), ("activation",)], ids=str)
def test_a_plain_layers_partial_sum_is_left_out_and_its_gradient_counts_once(
    ranks, tmp_path, kinds, capsys
):
    [warning] = ranks(2, reduce_in_the_parent, tmp_path, kinds=kinds)[0].warnings
    logged = read_scalars(tmp_path)[1]
    assert "activation.norm/child" not in logged and logged["activation.norm/(root)"] == 7
    assert logged.get("activation_grad.norm/child") == (2 if len(kinds) == 2 else None)

    [reason] = [row.reason for row in shardscope.load(tmp_path).rows if row.reason]
    main(["report", str(tmp_path)])
    assert "partial sum" in reason and reason in warning
    assert f"activation child: {reason}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("values", "norm"),
    [
        (([3], [3], [4], [4]), 5),
        (([3], [4], [3], [4]), 5),
        (([3, 0], [3, 0], [3, 0], [0, 4]), 5),
        (([3], [3], [3], [4]), 43**0.5),  # A single number may be equal by chance.
        (([3, 4], [4, 3], [3, 4], [4, 3]), 50**0.5),
    ],
    ids=str,
)
def test_each_class_of_ranks_counts_once(ranks, tmp_path, values, norm):
    [scalars], _ = ranks(4, hold, tmp_path, [values], {"tp_degree": 4})[0].value
    assert scalars["weight.norm/weight"] == pytest.approx(norm)
    assert scalars["activation.norm/(root)"] == pytest.approx(norm)


class ColumnParallelLinear(Holder):
    pass


def with_a_layer_that_splits_nothing(logdir, how):
    whole, split = ColumnParallelLinear([3, 4]), ColumnParallelLinear([1 + dist.get_rank(), 7])
    split.group = dist.group.WORLD
    if how == "group of one":
        whole.group = dist.new_subgroups(1)[0]
    elif how == "attribute":
        whole = Holder([3, 4])
        whole.weight.tensor_model_parallel = True
    elif how == "twins":
        whole.group = dist.group.WORLD
    model = nn.ModuleDict({"whole": whole, "split": split})
    one_step(logdir, model, lambda _: whole().square().sum() + split().square().sum())


@pytest.mark.parametrize("how", ["group of one", "name", "attribute", "twins"])
def test_equal_values_do_not_overturn_a_claim_of_shards(ranks, tmp_path, how):
    warnings = ranks(2, with_a_layer_that_splits_nothing, tmp_path, how)[0].warnings
    logged, norm = read_scalars(tmp_path)[1], 5 if how == "group of one" else 50**0.5
    assert logged["weight.norm/whole.weight"] == pytest.approx(norm)
    assert logged["weight_grad.norm/whole.weight"] == pytest.approx(2 * norm)
    if how != "attribute":  # A weight's attribute says nothing of the module's output.
        assert logged["activation_grad.norm/whole"] == pytest.approx(2 * norm)
        assert not warnings


def with_shards_that_are_called_replicas(logdir):
    model = Holder([1 + dist.get_rank(), 7])
    model.weight.tensor_model_parallel = False
    one_step(logdir, model, lambda _: model().square().sum(), group=ProcessGroup(**TP))


def test_a_weight_that_is_wrongly_called_replicated_is_left_out(ranks, tmp_path):
    [warning] = ranks(2, with_shards_that_are_called_replicas, tmp_path)[0].warnings
    assert "weight weight" in warning and "placements=" in warning
    assert not [tag for tag in read_scalars(tmp_path)[1] if "weight" in tag]
    assert shardscope.load(tmp_path).alerts == ()


ACTIVATIONS = {
    "normal": torch.randn,
    "relu": lambda *shape: torch.randn(*shape).relu(),
    "tanh": lambda *shape: (3 * torch.randn(*shape)).tanh(),
    "heavy tails": lambda *shape: torch.randn(*shape) * torch.randn(*shape).exp(),
}


class Branches(nn.ModuleList):
    def forward(self, inputs):
        for branch, x in zip(self, inputs, strict=True):
            branch(x)


def with_noisy_replicas(logdir, dtype):
    """A third of rank 1's values are off in the last place, as kernels that do not repeat are."""
    inputs = torch.cat([draw(100, 4096) for draw in ACTIVATIONS.values()]).to(dtype)
    if dist.get_rank():
        third = inputs[:, ::3]
        third.copy_(third.nextafter(torch.randn_like(third).sign() * math.inf))
    model = Branches(nn.Identity() for _ in inputs)
    with shardscope.watch(model, logdir=logdir, group=ProcessGroup(**TP)) as monitor:
        model(inputs)
        monitor.step()
    return inputs.double().norm(dim=1).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_replicas_may_differ_by_rounding(ranks, tmp_path, dtype):
    norms = ranks(2, with_noisy_replicas, tmp_path, dtype)[0].value
    logged = read_scalars(tmp_path)[1]
    assert [logged[f"activation.norm/{n}"] for n in range(len(norms))] == pytest.approx(norms)


@pytest.mark.parametrize("draw", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_shards_that_are_drawn_alike_seldom_pass_for_replicas_even_without_a_fingerprint(draw):
    shards = Table.blank(fields.scalar_fields(moments=False), 200)
    for row, values in enumerate(draw(len(shards), 4096).bfloat16().double().numpy()):
        shards.put_values(row, values)
    pairs = shards.at(np.stack(np.triu_indices(len(shards), 1)))
    evidence = compare_ranks(pairs, ["bfloat16"] * pairs.values.shape[1])
    assert np.mean([pair.is_equal for pair in evidence]) < 0.003


def with_unreduced_gradients(logdir, degrees):
    model = Holder([3, 4])
    factors = torch.tensor([1.0, 2.0 + dist.get_rank()])
    one_step(logdir, model, lambda _: model().dot(factors), group=ProcessGroup(**degrees))


@pytest.mark.parametrize("degrees", [TP, {"dp_degree": 2}], ids=str)
def test_a_replicas_unreduced_gradient_is_left_out_with_the_total(ranks, tmp_path, degrees):
    [warning] = ranks(2, with_unreduced_gradients, tmp_path, degrees)[0].warnings
    logged = read_scalars(tmp_path)[1]
    assert logged["weight.norm/weight"] == 5 and "model/weight_grad.norm" in warning
    assert "weight_grad.norm/weight" not in logged and "model/weight_grad.norm" not in logged


def twin_model(split, twin_rows):
    """Its column layers' shards start equal. With ``twin_rows``, so do those after them."""
    net = Net(split)
    twins = Net(Split(split.group, recognised=False, twin_shards=True))
    for block, twin in zip(net.layers, twins.layers, strict=True):
        block.up, block.down = twin.up, twin.down
        if not twin_rows:
            whole = torch.randn(models.WIDTH, 24, generator=torch.Generator().manual_seed(0))
            block.down.weight = nn.Parameter(models.share(0.2 * whole, 1, split.group).clone())
    return net


def with_twin_shards(logdir, twin_rows):
    net = twin_model(Split(dist.group.WORLD, recognised=False), twin_rows)
    optimizer = adam(net)
    with shardscope.watch(net, optimizer, logdir=logdir, strict=True):
        models.train(net, optimizer, STEPS)


@pytest.mark.parametrize("twin_rows", [False, True])
def test_shards_that_start_equal_are_left_out_until_they_differ(ranks, tmp_path, twin_rows):
    outcome = ranks(2, with_twin_shards, tmp_path, twin_rows)[0]
    net = twin_model(Split(recognised=False), twin_rows)
    expected, optimizer = Reference(net), adam(net)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        net.loss(net(models.batch(step))).backward()
        expected.step(optimizer)

    logged = read_scalars(tmp_path)
    for step, tensors in expected.steps.items():
        absent = {key for key in tensors if "{}.norm/{}".format(*key) not in logged.get(step, {})}
        this_step = {step: logged.get(step, {})}
        assert_matches(
            this_step, {step: tensors}, without=lambda *key, absent=absent: key in absent
        )
        assert (("weight", "layers.0.up.weight") in absent) == (twin_rows or step == 1)
        assert twin_rows or step == 1 or not absent
    [alert] = shardscope.load(tmp_path).alerts
    assert "started equal" in outcome.warnings[0]
    assert (alert.step, alert.rule, alert.ranks) == (1, "identical_ranks", (0, 1))
    assert alert.name == ("" if twin_rows else "layers.0.up.weight")


def with_a_declared_partial_gradient(logdir, size):
    model = Holder([1] * size)
    factors = torch.arange(size) * (1.0 if dist.get_rank() else -3.0)
    options = {"placements": {"weight_grad:weight": "partial"}, "histograms": "weight_grad:*"}
    one_step(
        logdir,
        model,
        lambda _: 8 * model().dot(factors),
        group=ProcessGroup(**TP),
        grad_scale=8,
        stats=["min", "norm", "std"],
        kinds=["weight", "weight_grad"],
        **options,
    )


def test_only_small_partial_gradients_are_added_up(ranks, tmp_path):
    assert not ranks(2, with_a_declared_partial_gradient, tmp_path / "small", 3)[0].warnings
    logged, whole = read_scalars(tmp_path / "small")[1], torch.tensor([0.0, -2.0, -4.0])
    assert (
        logged["weight_grad.min/weight"] == -4 and logged["weight_grad.overflow_fp16/weight"] == 0
    )
    assert logged["model/weight_grad.norm"] == pytest.approx(float(whole.norm()))
    assert logged["weight_grad.std/weight"] == pytest.approx(float(whole.std(correction=0)))

    [warning] = ranks(2, with_a_declared_partial_gradient, tmp_path / "large", 70_000)[0].warnings
    assert "partial sum" in warning and "model/weight_grad.norm" in warning


def watching_only_the_norms(logdir):
    net = Net(Split(dist.group.WORLD, recognised=False))
    optimizer = adam(net)
    with shardscope.watch(net, optimizer, logdir=logdir, include="*.norm*", strict=True):
        models.train(net, optimizer, STEPS)


def test_replicas_are_known_without_the_shards_between_them(ranks, tmp_path):
    assert not ranks(2, watching_only_the_norms, tmp_path)[0].warnings
    expected = {
        step: {key: x for key, x in tensors.items() if ".norm" in key[1]}
        for step, tensors in reference().items()
    }
    assert_matches(read_scalars(tmp_path), expected)


# Layouts


def hold_without_a_group(logdir):
    model = Holder([3 + dist.get_rank() // 2])
    one_step(logdir, model, lambda _: model().sum())


def test_ranks_with_one_batch_are_one_tensor_parallel_group(ranks, tmp_path):
    assert not ranks(4, hold_without_a_group, tmp_path)[0].warnings
    logged = read_scalars(tmp_path)[1]
    assert logged["weight.norm/weight"] == logged["activation.norm/(root)"] == 5


def with_other_seeds(logdir, same_batch, **options):
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 2))
    x = models.batch(1, 0 if same_batch else dist.get_rank())
    return one_step(logdir, model, lambda _: model(x).square().sum(), steps=2, **options)


def with_other_seeds_as_replicas(logdir, same_batch):
    return with_other_seeds(logdir, same_batch, group=ProcessGroup(dp_degree=2))


@pytest.mark.parametrize("same_batch", [False, True])
@pytest.mark.parametrize("run", [with_other_seeds, with_other_seeds_as_replicas])
def test_ranks_with_unrelated_weights_get_no_number_and_one_message(
    ranks, tmp_path, run, same_batch
):
    first, second = ranks(2, run, tmp_path, same_batch)
    [warning] = first.warnings
    assert read_statistics(tmp_path) == {} and not second.warnings
    assert "different values of 0.weight" in warning and "0.weight" in first.value
    assert "group=shardscope.ProcessGroup(tp_degree=2)" in warning
    stored = shardscope.load(tmp_path)
    assert stored.alerts == ()
    assert all(row.reason in warning for row in stored.rows if row.kind != "scalar")


def with_a_wrong_group(logdir, shape, order, claim, **options):
    plan = layouts.Plan(0)
    plan.tp, plan.pp, plan.dp = shape
    plan.grid = torch.tensor(order).view(plan.pp, plan.dp, plan.tp)
    plan.blocks, plan.frozen_block = [["inside"]] * plan.pp, None
    plan.restarts_numbers, plan.uses_ddp, plan.sequence_parallel = True, False, False
    rank = layouts.Rank(plan)
    group = claim and ProcessGroup(**claim)
    with shardscope.watch(rank.model, rank.optimizer, logdir=logdir, group=group, **options):
        rank.train()


@pytest.mark.parametrize(
    ("shape", "order", "claim", "advice"),
    [
        ((2, 1, 1), [0, 1], {"dp_degree": 2}, "ProcessGroup(tp_degree=2)"),
        ((2, 1, 1), [0, 1], {"pp_degree": 2}, "ProcessGroup(tp_degree=2)"),
        ((1, 1, 2), [0, 1], {"tp_degree": 2}, "ProcessGroup(dp_degree=2)"),
        ((1, 1, 2), [0, 1], {"pp_degree": 2}, "ProcessGroup(dp_degree=2)"),
        ((1, 2, 1), [0, 1], {"tp_degree": 2}, "ProcessGroup(pp_degree=2)"),
        ((1, 2, 1), [1, 0], {"pp_degree": 2}, "pp_group has ranks [1, 0]"),
        ((2, 1, 2), [0, 1, 2, 3], {"tp_degree": 4}, "ProcessGroup(tp_degree=2, dp_degree=2)"),
        ((2, 1, 2), [0, 2, 1, 3], {"tp_degree": 2}, 'dp_degree=2, order="dp-tp")'),
        ((1, 2, 2), [0, 2, 1, 3], {"pp_degree": 2}, 'pp_degree=2, order="pp-dp")'),
    ],
    ids=str,
)
def test_a_wrong_group_gets_no_number_and_the_right_one_is_named(
    ranks, tmp_path, shape, order, claim, advice
):
    [warning] = ranks(len(order), with_a_wrong_group, tmp_path, shape, order, claim)[0].warnings
    assert advice in warning and read_statistics(tmp_path) == {}


def test_layers_cannot_be_picked_by_number_before_the_stages_are_known(ranks, tmp_path):
    exclude = f"{layouts.Plan(0).name('blocks')}.0.*"
    outcomes = ranks(2, with_a_wrong_group, tmp_path, (1, 2, 1), [0, 1], None, exclude=exclude)
    [warning] = outcomes[0].warnings
    assert "pass group=shardscope.ProcessGroup(pp_degree=2)" in warning
    assert read_statistics(tmp_path) == {}


class Replicated(nn.Module):
    """Data parallelism by hand."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


def with_nothing_declared(logdir, compiles=False, **options):
    tp_group, dp_group = models.groups(2)
    net = Net(Split(tp_group, recognised=False))
    model, optimizer = Replicated(net), adam(net)
    if compiles:
        model = torch.compile(model, backend="eager")

    def average(step):
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad, group=dp_group)
            parameter.grad /= 2

    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options) as monitor:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            net.loss(model(models.batch(step, dp_group.rank()))).backward()
            average(step)
            optimizer.step()
            monitor.flush()


def test_a_found_layout_serves_every_option(ranks, tmp_path):
    kinds = ["activation", "activation_grad", "weight", "weight_grad", "input", "input_grad"]
    kinds += ["update", "exp_avg", "exp_avg_sq"]
    options = {"kinds": kinds, "per_replica": True, "exclude": "module.head.bias"}
    assert not ranks(4, with_nothing_declared, tmp_path, **options)[0].warnings
    expected = reference(2, extras=True)
    for tensors in expected.values():
        for key in [key for key in tensors if key[1] == "head.bias"]:
            del tensors[key]
    assert_matches(read_scalars(tmp_path), expected, tolerance=1e-3)
    norms = [float(Net(Split()).embed(models.batch(1, n)).detach().norm()) for n in (0, 1)]
    logged = [read_scalars(tmp_path / f"replica_{n}")[1]["activation.norm/embed"] for n in (0, 1)]
    assert logged == pytest.approx(norms)


def test_gradients_that_were_binned_before_the_layout_was_known_have_no_histogram(ranks, tmp_path):
    [warning] = ranks(4, with_nothing_declared, tmp_path, histograms="head")[0].warnings
    logged, tag = read_scalars(tmp_path), "activation_grad.overflow_fp16/head"
    assert [tag in logged[step] for step in (1, 3)] == [False, True] and "no histogram" in warning


def test_the_layout_of_a_compiled_model_is_found(ranks, tmp_path):
    assert not ranks(4, with_nothing_declared, tmp_path, compiles=True)[0].warnings
    assert_matches(read_scalars(tmp_path), reference(2))


def with_a_nan_in_the_first_stage(logdir):
    plan = layouts.Plan(0)
    plan.tp, plan.pp, plan.dp, plan.grid = 1, 2, 1, torch.tensor([1, 0]).view(2, 1, 1)
    plan.blocks, plan.uses_ddp, plan.sequence_parallel = [["inside"]] * 2, False, False
    plan.microbatches = 1
    rank, calls = layouts.Rank(plan), []

    def spoil(module, args, output):
        calls.append(None)
        return output * math.nan if len(calls) == 2 else None

    if rank.stage == 0:
        list(rank.net.modules())[-1].register_forward_hook(spoil)
    with shardscope.watch(rank.model, rank.optimizer, logdir=logdir, strict=True):
        rank.train()
    return f"{plan.name('blocks')}.0.{plan.name('down')}"


def test_an_alert_follows_the_order_of_stages_that_was_found(ranks, tmp_path):
    name = ranks(2, with_a_nan_in_the_first_stage, tmp_path)[0].value
    [alert] = shardscope.load(tmp_path).alerts
    assert (alert.step, alert.name, alert.ranks) == (2, name, (1,))


def with_experts_by_hand(logdir, has_global_names):
    """Each of two replicas has one expert, which here takes that replica's own tokens."""
    rank = dist.get_rank()
    experts = nn.ModuleDict({str(rank if has_global_names else 0): linear([[3.0 + rank, 0.0]])})
    net = nn.Sequential(linear([[1.0, 2.0], [3.0, 4.0]]), *experts.values())
    model = nn.ModuleDict({"shared": net[0], "experts": experts})
    net[0].weight.register_post_accumulate_grad_hook(lambda weight: dist.all_reduce(weight.grad))
    one_step(logdir, model, lambda _: net(torch.tensor([1.0, rank])).sum())


def test_experts_by_hand_need_their_global_names(ranks, tmp_path):
    assert not ranks(2, with_experts_by_hand, tmp_path / "global", True)[0].warnings
    logged = read_scalars(tmp_path / "global")[1]
    assert logged["model/weight.norm"] == pytest.approx(55**0.5)
    assert logged["weight_grad.max/experts.1.weight"] == 7

    [warning] = ranks(2, with_experts_by_hand, tmp_path / "local", False)[0].warnings
    assert "global names" in warning and read_statistics(tmp_path / "local") == {}


# Habits of hand-written code


def assert_exact_but_for(logdir, net, loss_of, absent, steps=2):
    """``net`` is the unsharded model, which is trained as ``one_step`` does."""
    expected, optimizer = Reference(net), torch.optim.SGD(net.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_of(net).backward()
        expected.step(optimizer)
    assert_matches(read_scalars(logdir), expected.steps, without=lambda *row: row in absent)
    assert shardscope.load(logdir).alerts == ()


class BuiltWhole(nn.Module):
    """Every stage builds the whole model, and runs its own part."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head = nn.Linear(3, 4), nn.Linear(4, 2)
        self.layers = nn.ModuleList([nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Tanh()])

    def forward(self, x, stage=None):
        halves = [self.embed, *self.layers[:2]], [*self.layers[2:], self.head]
        for number, half in enumerate(halves):
            if stage in (number, None):
                x = nn.Sequential(*half)(x)
            if (number, stage) == (0, None):
                x = x.bfloat16().float()
        return x


def with_stages_built_whole(logdir, degrees):
    def loss_of(model):
        """It sends in bf16. The first stage's loss is one that has the gradient that it got."""
        wire = torch.empty(models.TOKENS, 4, dtype=torch.bfloat16)
        if dist.get_rank():
            dist.recv(wire, 0)
            x = wire.float().requires_grad_()
            x.register_hook(lambda gradient: dist.send(gradient.bfloat16(), 0))
            return model(x, 1).square().mean()
        output = model(models.batch(1), 0)
        dist.send(output.detach().bfloat16(), 1)
        dist.recv(wire, 1)
        return (output * wire.float()).sum()

    one_step(logdir, BuiltWhole(), loss_of, 2, 0.1, group=degrees and ProcessGroup(**degrees))


def test_stages_may_build_the_whole_model_and_send_in_bf16(ranks, tmp_path):
    assert not ranks(2, with_stages_built_whole, tmp_path, None)[0].warnings
    assert_exact_but_for(
        tmp_path, BuiltWhole(), lambda net: net(models.batch(1)).square().mean(), ()
    )


def test_a_group_cannot_number_stages_that_build_the_whole_model(ranks, tmp_path):
    [warning] = ranks(2, with_stages_built_whole, tmp_path, {"pp_degree": 2})[0].warnings
    assert "leave group out" in warning and read_statistics(tmp_path) == {}


class Adapted(nn.Module):
    """A masked embedding, and a row-parallel LoRA whose second matrix starts at zero."""

    def __init__(self, group):
        super().__init__()
        torch.manual_seed(0)
        self.split, self.first = Split(group), 4 * group.rank() if group else 0
        self.embed = layouts.Part(self._look_up)
        self.embed.table = nn.Embedding.from_pretrained(models.share(torch.randn(8, 6), 0, group))
        self.up = linear(models.share(torch.randn(8, 6), 0, group).tolist())
        self.a = linear(models.share(torch.randn(2, 8), 1, group).tolist())
        self.b = linear(torch.zeros(6, 2).tolist())
        self.embed.requires_grad_()

    def _look_up(self, embed, tokens):
        local = tokens - self.first
        is_local = (local >= 0) & (local < embed.table.num_embeddings)
        return self.split.leave(embed.table(local * is_local) * is_local[:, None])

    def forward(self, tokens):
        x = self.embed(tokens)
        return x + self.split.leave(self.b(self.a(self.up(self.split.enter(x)))))


def adapted_loss(net):
    return net(torch.tensor([1, 5, 7, 2, 6])).square().mean()


def with_adapted(logdir):
    one_step(logdir, Adapted(dist.group.WORLD), adapted_loss, kinds="activation")


def test_partial_sums_whose_gradients_cannot_tell_are_left_out(ranks, tmp_path):
    ranks(2, with_adapted, tmp_path)
    net = Adapted(None)
    expected = Reference(net)
    adapted_loss(net)
    expected.end_step()
    absent = ("embed.table", "a")
    assert_matches(read_scalars(tmp_path), expected.steps, without=lambda _, name: name in absent)


def with_one_seed(logdir, sequence_parallel, degrees, **options):
    net = Net(Split(dist.group.WORLD, sequence_parallel, recognised=False, twin_shards=True))
    optimizer, group = adam(net), degrees and ProcessGroup(**degrees)
    with shardscope.watch(net, optimizer, logdir=logdir, group=group, **options):
        models.train(net, optimizer, 2)


@pytest.mark.parametrize("degrees", [None, TP], ids=str)
@pytest.mark.parametrize(
    ("sequence_parallel", "options"),
    [(True, {}), (False, {"exclude": "head"}), (False, {"kinds": ["weight", "weight_grad"]})],
    ids=str,
)
def test_shards_that_stay_equal_are_never_taken_for_replicas(
    ranks, tmp_path, sequence_parallel, options, degrees
):
    outcome = ranks(2, with_one_seed, tmp_path, sequence_parallel, degrees, **options)[0]
    tags = {tag for scalars in read_statistics(tmp_path).values() for tag in scalars}
    assert not [tag for tag in tags if ".up" in tag or tag.startswith("model/")]
    assert "share a seed" in outcome.warnings[0]


def with_local_experts(logdir):
    """Rank 0's expert gets the first three tokens, and rank 1's the other nine."""
    rank = dist.get_rank()
    model = nn.ModuleDict({"embed": linear([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]])})
    model["experts"] = nn.ModuleList([linear([[1.0 + rank, 2.0]])])
    split = Split(dist.group.WORLD)

    def forward(x):
        tokens = split.enter(model.embed(x)).tensor_split([3])[rank]
        return split.leave(model.experts[0](tokens).square().sum())

    model.forward = forward
    one_step(logdir, model, lambda _: model(models.batch(1)))


def test_experts_with_local_names_are_not_merged_as_shards(ranks, tmp_path):
    [warning] = ranks(2, with_local_experts, tmp_path)[0].warnings
    logged = read_scalars(tmp_path)[1]
    assert "global names" in warning and not [tag for tag in logged if "experts" in tag]
    assert logged["weight.norm/embed.weight"] == pytest.approx(91**0.5)


def with_gradients_that_share_their_extremes(logdir):
    model, factors = Holder([1, 2, 3]), torch.tensor([0.0, 1.0 + dist.get_rank(), 9.0])
    one_step(logdir, model, lambda _: model().dot(factors))


def test_an_unreduced_gradient_is_told_by_more_than_its_extremes(ranks, tmp_path):
    [warning] = ranks(2, with_gradients_that_share_their_extremes, tmp_path)[0].warnings
    assert "reduce gradients" in warning
    assert "weight_grad.norm/weight" not in read_scalars(tmp_path)[1]
