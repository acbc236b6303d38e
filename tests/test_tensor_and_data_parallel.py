"""Hand-written parallelism on real processes gives the one-process numbers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardscope
from shardscope.capture.meter import Meter
from shardscope_hooks.tensors import Unmeasurable
from support import models
from support.models import Net, Split
from support.reference import FORMULAS, Reference, assert_matches, read_scalars

STEPS = 3
ALL_KINDS = ["activation", "activation_grad", "weight", "weight_grad", "input", "input_grad"]
ALL_KINDS += ["update", "exp_avg", "exp_avg_sq"]


def adam(model):
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-3)


def reference(microbatches=1, extras=False, loss_factor=1, **variant):
    net = Net(Split(**variant)).double()
    net.layers.apply(
        lambda m: m.register_forward_hook(_widen) if isinstance(m, models.Table) else 0
    )
    expected, optimizer = Reference(net, inputs=extras), adam(net)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for index in range(microbatches):
            loss = net.loss(net(models.batch(step, index).double()))
            (loss * loss_factor / microbatches).backward()
        expected.step(optimizer, state=("exp_avg", "exp_avg_sq") if extras else ())
    return expected.steps


def _widen(module, args, output):
    return output.double()


def run(logdir, tp, microbatches=1, ddp=True, watch=True, options=None, adds=False, **variant):
    tp_group, dp_group = models.groups(tp)
    net = Net(Split(tp_group, **variant))
    model = DistributedDataParallel(net, process_group=dp_group) if ddp else net
    optimizer, options = adam(net), dict(options or {})
    if not variant.get("recognised", True):
        options["group"] = shardscope.ProcessGroup(tp_degree=tp)

    def reduce_by_hand(step):
        for parameter in [] if ddp else net.parameters():
            dist.all_reduce(parameter.grad, group=dp_group)
            parameter.grad /= 1 if adds else dp_group.size()

    monitor = watch and shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options)
    replica = dp_group.rank()
    models.train(
        model, optimizer, STEPS, replica=replica, microbatches=microbatches, between=reduce_by_hand
    )
    if monitor:
        monitor.close()
    return net.state_dict(), monitor and monitor.explain()


@pytest.mark.parametrize(
    ("size", "tp", "settings"),
    [
        (1, 1, {}),
        (2, 2, {}),
        (3, 3, {"microbatches": 2}),
        (4, 4, {}),
        (3, 1, {}),
        (2, 1, {"ddp": False, "microbatches": 3}),
        (4, 2, {"microbatches": 2}),
        (4, 2, {"ddp": False}),
        (2, 2, {"twin_shards": True}),
        (4, 4, {"twin_shards": True}),
        (2, 2, {"twin_shards": True, "checkpointing": "reentrant"}),
        (3, 3, {"recognised": False}),
        (4, 2, {"recognised": False}),
        (3, 3, {"sequence_parallel": True}),
        (4, 2, {"sequence_parallel": True, "recognised": False}),
        (4, 2, {"checkpointing": "reentrant", "microbatches": 2, "ddp": False}),
        (2, 2, {"checkpointing": "plain"}),
    ],
    ids=str,
)
def test_every_row_equals_the_one_process_value(ranks, tmp_path, size, tp, settings):
    outcomes = ranks(size, run, tmp_path, tp, **settings)
    microbatches = settings.get("microbatches", 1) * size // tp
    expected = reference(microbatches, twin_shards=settings.get("twin_shards", False))
    assert_matches(read_scalars(tmp_path), expected)
    warnings = [text for outcome in outcomes for text in outcome.warnings]
    are_copies = ["identical_ranks" in text for text in warnings]
    assert are_copies == ([True] if settings.get("twin_shards") else [])


@pytest.mark.parametrize(
    "settings", [{}, {"sequence_parallel": True}, {"recognised": False}], ids=str
)
def test_every_kind_and_statistic_equals_the_one_process_value(ranks, tmp_path, settings):
    options = {"kinds": ALL_KINDS, "stats": list(FORMULAS)}
    ranks(4, run, tmp_path, 2, options=options, **settings)
    assert_matches(
        read_scalars(tmp_path), reference(2, extras=True), stats=FORMULAS, tolerance=1e-3
    )


def test_gradients_alone_still_get_their_tensors_placement(ranks, tmp_path):
    kinds = ["activation_grad", "weight_grad"]
    ranks(2, run, tmp_path, 2, options={"kinds": kinds}, recognised=False)
    assert_matches(read_scalars(tmp_path), reference(), without=lambda kind, _: kind not in kinds)


@pytest.mark.parametrize(("tp", "options"), [(1, {"grad_reduction": "sum"}), (1, {}), (2, {})])
def test_added_gradients_are_not_divided_by_the_replicas(ranks, tmp_path, tp, options):
    ranks(2 * tp, run, tmp_path, tp, ddp=False, options=options, adds=True)
    assert_matches(read_scalars(tmp_path), reference(2, loss_factor=2))


def test_trained_weights_are_bitwise_the_same_without_the_monitor(ranks, tmp_path):
    watched = ranks(4, run, tmp_path, 2, options={"kinds": ALL_KINDS, "histograms": "*"})
    for one, other in zip(watched, ranks(4, run, tmp_path, 2, watch=False), strict=True):
        torch.testing.assert_close(one.value[0], other.value[0], rtol=0, atol=0)


def test_each_replica_can_be_a_run_of_its_own(ranks, tmp_path):
    ranks(4, run, tmp_path, 2, options={"per_replica": True})
    assert_matches(read_scalars(tmp_path), reference(2))
    whole, *replicas = (
        read_scalars(tmp_path / name)[1] for name in (".", "replica_0", "replica_1")
    )
    norms = [float(Net(Split()).embed(models.batch(1, index)).detach().norm()) for index in (0, 1)]
    assert [replica["activation.norm/embed"] for replica in replicas] == pytest.approx(norms)
    tag = "activation_grad.norm/layers.0.up"
    assert sum(replica[tag] ** 2 for replica in replicas) == pytest.approx(whole[tag] ** 2)
    assert replicas[1]["model/weight.norm"] == whole["model/weight.norm"]


def test_the_start_up_line_and_explain_say_how_rows_were_merged(ranks, tmp_path):
    first, second, *_ = ranks(4, run, tmp_path, 2, recognised=False)
    [(_, line)] = first.log
    assert "4 ranks as tp=2 x dp=2; 63 rows; " in line
    assert "grad_reduction='mean'" in line and line.endswith(f"tensorboard --logdir {tmp_path}")
    assert not second.log and "rank 0" in second.value[1]
    blocks = {block.splitlines()[0]: block for block in first.value[1].split("\n\n")}
    weight = reference(2)[STEPS]["weight", "layers.0.up.weight"].view(models.HIDDEN, -1)
    norms = [f"{float(shard.norm()):.6g}"[:5] for shard in weight.tensor_split(2)]
    sharded = blocks["weight layers.0.up.weight"]
    assert "tp: sharded, from comparison" in sharded and "ranks 0-3" in sharded
    assert all(norm in sharded.splitlines()[-1] for norm in norms)
    assert "tp: replicated" in blocks["activation layers.0"]


class Holder(nn.Module):
    """Returns its own weight, times one."""

    def __init__(self, values):
        super().__init__()
        self.weight = nn.Parameter(torch.tensor(values, dtype=torch.float32))

    def forward(self):
        return self.weight * 1


def hold(logdir, values_by_step, degrees, **options):
    """Each rank's weight takes the given values, step by step."""
    model, reports = Holder(values_by_step[0][dist.get_rank()]), []
    group = shardscope.ProcessGroup(**degrees)
    with shardscope.watch(
        model, logdir=logdir, group=group, on_report=reports.append, **options
    ) as monitor:
        for values in values_by_step:
            model.weight.data = torch.tensor(values[dist.get_rank()], dtype=torch.float32)
            model.zero_grad()
            model().sum().backward()
            monitor.step()
    return [report.scalars() for report in reports], monitor.explain()


TP = {"tp_degree": 2}


@pytest.mark.parametrize(
    ("steps", "degrees", "placements", "tag", "expected"),
    [
        ([([3, 4], [3, 4])], TP, None, "weight.norm/weight", [5]),
        ([([3, 4], [3, 4])], {"dp_degree": 2}, None, "weight.norm/weight", [5]),
        ([([3], [4])], TP, None, "weight.norm/weight", [5]),
        ([([3], [4])], {"pp_degree": 2}, None, "model/weight.norm", [5]),
        ([([], [2])], TP, None, "weight.min/weight", [2]),
        ([([], [2])], TP, None, "activation.mean/(root)", [2]),
        # The gradient is all ones on both ranks, and is sharded because its tensor is.
        ([([1, 2], [3, 4])], TP, None, "activation_grad.norm/(root)", [2]),
        # Equal constants settle nothing; equal values that vary settle it for good.
        ([([1, 1], [1, 1]), ([3, 0], [0, 4])], TP, None, "weight.norm/weight", [2**0.5, 5]),
        ([([3, 4], [3, 4]), ([3, 4], [3, 5])], TP, None, "weight.norm/weight", [5, 5]),
        ([([3, 4], [3, 4])], TP, {"*": "sharded"}, "weight.norm/weight", [50**0.5]),
        ([([3, 4], [3, 4])], TP, {"weight:*": "sharded"}, "activation.norm/(root)", [5]),
        ([([3, 4], [3, 4])], TP, {"weight:*": "sharded"}, "weight_grad.norm/weight", [2]),
        ([([1, 2], [3, 4])], TP, {"(root)": "partial"}, "activation.norm/(root)", [None]),
        ([([1, 2], [3, 4])], TP, {"(root)": "partial"}, "activation_grad.norm/(root)", [2**0.5]),
        ([(3, 4)], TP, None, "activation.norm/(root)", [None]),
        ([(3, 4)], TP, None, "model/weight.norm", [None]),
    ],
    ids=str,
)
def test_small_cases(ranks, tmp_path, steps, degrees, placements, tag, expected):
    scalars, _ = ranks(2, hold, tmp_path, steps, degrees, placements=placements)[0].value
    assert [step.get(tag) for step in scalars] == pytest.approx(expected)


class Awkward(nn.Module):
    """One activation serves both regions, and the row layer works through a plain Linear."""

    class RowParallelLinear(nn.Module):
        def __init__(self, split):
            super().__init__()
            self.split, self.linear = split, nn.Linear(1, 1, bias=False)
            self.linear.weight = split.draw(models.WIDTH, models.HIDDEN, dim=1)

        def forward(self, x):
            output = self.linear(x)
            if self.split.group is not None:
                dist.all_reduce(output.detach(), group=self.split.group)  # Unseen by autograd.
            return output

    def __init__(self, split):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.act = nn.Linear(3, models.WIDTH), nn.Tanh()
        self.up, self.down = models.ColumnParallelLinear(split), self.RowParallelLinear(split)
        self.up.tp_group = split.group

    def forward(self, x):
        return self.act(self.down(self.act(self.up(self.act(self.embed(x))))))


def run_awkward(logdir):
    net = Awkward(Split(dist.group.WORLD))
    optimizer = adam(net)
    with shardscope.watch(net, optimizer, logdir=logdir, strict=True) as monitor:
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            net(models.batch(step)).square().sum().backward()
            optimizer.step()
            monitor.flush()
    return monitor.explain("activation:down.linear")


def test_a_module_in_both_regions_is_exact_and_a_partial_sum_is_left_out(ranks, tmp_path):
    outcome = ranks(2, run_awkward, tmp_path)[0]
    net = Awkward(Split()).double()
    expected, optimizer = Reference(net), adam(net)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        net(models.batch(step).double()).square().sum().backward()
        expected.step(optimizer)
    partial = ("activation", "down.linear")
    assert_matches(read_scalars(tmp_path), expected.steps, without=lambda *row: row == partial)
    [warning] = outcome.warnings
    assert "activation down.linear" in warning and "left out: it is a partial sum" in outcome.value


def run_without_reducing_norms(logdir):
    net = Net(Split(dist.group.WORLD, sequence_parallel=True))
    net.finish_gradients = lambda: None
    optimizer = adam(net)
    with shardscope.watch(net, optimizer, logdir=logdir):
        models.train(net, optimizer, 1)


def test_a_gradient_that_was_never_reduced_is_left_out_with_its_total(ranks, tmp_path):
    [warning] = ranks(2, run_without_reducing_norms, tmp_path)[0].warnings
    logged = read_scalars(tmp_path)[1]
    assert "weight_grad.norm/layers.0.down.bias" not in logged
    assert "model/weight_grad.norm" not in logged and "model/weight_grad.norm" in warning
    assert "weight_grad.norm/layers.0.up.weight" in logged


def reduce_in_the_parent(logdir):
    net = Net(Split(dist.group.WORLD), layers=1)
    block = net.layers[0]
    block.down.forward = lambda x: nn.functional.linear(x, block.down.weight)
    block.forward = lambda x: net.split.leave(block.down(block.act(block.up(x))))
    optimizer = adam(net)
    with shardscope.watch(net, optimizer, logdir=logdir):
        models.train(net, optimizer, 1)


def test_a_row_parallel_output_that_is_not_reduced_yet_is_left_out(ranks, tmp_path):
    [warning] = ranks(2, reduce_in_the_parent, tmp_path)[0].warnings
    logged = read_scalars(tmp_path)[1]
    assert "activation layers.0.down" in warning and "activation.norm/layers.0.down" not in logged
    assert logged["activation_grad.norm/layers.0.down"] == logged["activation_grad.norm/layers.0"]


class Deep(nn.Module):
    """One activation serves both regions of all blocks, of which some are dropped or replayed."""

    def __init__(self, split):
        super().__init__()
        torch.manual_seed(0)
        self.split, self.embed, self.act = split, nn.Linear(3, models.WIDTH), nn.Tanh()
        self.ups = nn.ModuleList(models.Widen(split) for _ in range(10))
        self.downs = nn.ModuleList(models.Narrow(split) for _ in range(10))

    def block(self, x, number):
        hidden = self.act(self.ups[number](x))
        return self.act(self.downs[number](hidden)) / 2

    def forward(self, step):
        x = self.embed(models.batch(step))
        for number in range(step % 2, 10):
            if number == 4 and self.split.group is not None:
                x = x + checkpoint(self.block, x, number, use_reentrant=True)
            else:
                x = x + self.block(x, number)
        return x


def run_deep(logdir):
    net = Deep(Split(dist.group.WORLD))
    optimizer, group = adam(net), shardscope.ProcessGroup(tp_degree=2)
    with shardscope.watch(net, optimizer, logdir=logdir, group=group, strict=True):
        for step in range(1, STEPS + 1):
            optimizer.zero_grad()
            net(step).square().sum().backward()
            optimizer.step()


def test_a_shared_module_is_judged_by_where_it_is_called_from(ranks, tmp_path):
    ranks(2, run_deep, tmp_path)
    net = Deep(Split())
    expected, optimizer = Reference(net), adam(net)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        net(step).square().sum().backward()
        expected.step(optimizer)
    assert_matches(read_scalars(tmp_path), expected.steps)


def lose_activations(logdir):
    """The norm's output is a replica whose gradient is still to be summed over the ranks."""
    measure = Meter.measure

    def measure_only_gradients(meter, interval, label, *args, **kwargs):
        if meter.rows.index[label[0]].kind == "activation":
            meter.miss(interval, label, Unmeasurable("it refuses to be read"))
        else:
            measure(meter, interval, label, *args, **kwargs)

    Meter.measure = measure_only_gradients
    model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2))
    torch.manual_seed(dist.get_rank())
    model[1].reset_parameters()
    group = shardscope.ProcessGroup(tp_degree=2)
    with shardscope.watch(model, logdir=logdir, group=group, kinds="activation_grad") as monitor:
        model(torch.arange(8.0).view(2, 4) ** 2).square().sum().backward()
        monitor.step()


def test_a_gradient_is_not_taken_for_a_shard_when_its_tensor_cannot_be_read(ranks, tmp_path):
    ranks(2, lose_activations, tmp_path)
    run = shardscope.load(tmp_path, names="0")
    assert not run.present.any() and "has no values that would show" in run.rows[0].reason
