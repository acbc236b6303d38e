"""One value for each head and each expert, against plain arithmetic in one process."""

import math
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import shardscope
from shardscope.cli import main
from shardscope.exchange import algorithms, channel
from support.attention import ATTENTION, causal, per_query, products
from support.graphs import captured, side_stream

NAN = math.nan


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, np.array(expected, float), rtol=1e-5)


def rms(x):
    return float(x.detach().double().square().mean().sqrt()) if x.numel() else NAN


# Heads.


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, queries, keys):
        return F.scaled_dot_product_attention(queries * self.scale, keys, keys, is_causal=True)


def heads(seed=0, count=4):
    """Queries and keys. Head 2 has the largest logit."""
    queries, keys = torch.randn(2, 2, count, 6, 8, generator=torch.Generator().manual_seed(seed))
    queries[:, 2] *= 100
    return queries, keys


def by_head(*calls):
    logits = torch.cat([causal(products(*call)) for call in calls])
    values = [per_query(logits[:, head]) for head in range(logits.shape[1])]
    return [[largest.max() for largest, _ in values]], [[entropy.mean() for _, entropy in values]]


def assert_heads(logdir, *calls, step=slice(None)):
    run = shardscope.load(logdir)
    for kind, expected in zip(ATTENTION, by_head(*calls), strict=True):
        np.testing.assert_allclose(run.per_head[kind]["(root)"][step], expected, rtol=1e-4)
    return run


def attend_on_ranks(logdir, tp, splits, limit=algorithms.GATHER_LIMIT):
    algorithms.GATHER_LIMIT = limit
    replica, shard = divmod(dist.get_rank(), tp)
    model, group = Attend(), shardscope.ProcessGroup(tp_degree=tp)
    placements = {"attention_logit:*": "sharded" if splits else "replicated"}
    options = {"kinds": ATTENTION, "placements": placements, "per_replica": limit > 0}
    with shardscope.watch(model, group=group, logdir=logdir, strict=True, **options) as monitor:
        call = heads(replica)
        model(*(x.split(splits, dim=1)[shard] if splits else x for x in call))
        monitor.step()


@pytest.mark.parametrize("splits", [[2, 2], [1, 3], None], ids=str)
def test_heads_have_their_global_numbers_and_the_alert_names_one(ranks, tmp_path, splits):
    ranks(2, attend_on_ranks, tmp_path, 2, splits)
    [alert] = assert_heads(tmp_path, heads()).alerts
    assert alert.rule == "attention_logit" and "in head 2 of 4" in alert.message


@pytest.mark.parametrize("limit", [0, algorithms.GATHER_LIMIT])
def test_replicas_merge_head_by_head(ranks, tmp_path, limit):
    ranks(4, attend_on_ranks, tmp_path, 2, [2, 2], limit)
    assert_heads(tmp_path, heads(0), heads(1))
    if limit:
        assert_heads(tmp_path / "replica_1", heads(1))


def attend_on_dtensors(logdir, dim):
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=["tp"])
    model, group = Attend(), shardscope.ProcessGroup(tp_degree=2)
    with shardscope.watch(model, group=group, logdir=logdir, kinds=ATTENTION) as monitor:
        # The CPU's fused kernel takes no DTensors.
        with sdpa_kernel(SDPBackend.MATH), implicit_replication():
            model(*(distribute_tensor(x, mesh, [Shard(dim)]) for x in heads()))
        monitor.step()


def test_ranks_that_split_the_batch_add_no_heads(ranks, tmp_path):
    for dim in (0, 1):
        ranks(2, attend_on_dtensors, tmp_path / str(dim), dim)
    by_batch, by_heads = shardscope.load(tmp_path / "0"), assert_heads(tmp_path / "1", heads())
    assert_close(by_batch.values["max"], by_heads.values["max"])
    assert not by_batch.per_head


def count_collectives(logdir, kinds):
    calls, wait = [], channel.GlooGroup._wait
    channel.GlooGroup._wait = lambda *args: calls.append(1) or wait(*args)
    model, counts = DistributedDataParallel(Attend()), []
    with shardscope.watch(
        model, logdir=logdir, kinds=kinds, alerts={"attention_logit": False}
    ) as monitor:
        for step in range(4):
            model(*heads(step + dist.get_rank())).sum().backward()
            monitor.step()
            monitor.flush()
            counts.append(len(calls))
    return counts[-1] - counts[-2]


def test_heads_take_no_collective_of_their_own(ranks, tmp_path):
    without, with_heads = (
        ranks(2, count_collectives, tmp_path / str(len(kinds)), kinds)[0].value
        for kinds in (["activation"], ["activation", *ATTENTION])
    )
    assert 0 < with_heads == without


def test_heads_in_compiled_code(watch, tmp_path, fresh_compiler):
    model = Attend()
    with watch(model, kinds=ATTENTION) as monitor:
        compiled = torch.compile(model, fullgraph=True)
        for seed in (0, 1):
            compiled(*heads(seed)).sum().backward()
        monitor.step()
    assert_heads(tmp_path, heads(0), heads(1))


def test_heads_in_a_cuda_graph(gpu, watch, tmp_path):
    model = Attend().to(gpu.where)
    call, optimizer = [x.to(gpu.where) for x in heads()], torch.optim.SGD(model.parameters(), 0.0)
    batches = [[x.to(gpu.where) for x in heads(seed)] for seed in (1, 2)]
    with watch(model, optimizer, kinds=ATTENTION):
        with side_stream():
            model(*call).sum().backward()
            optimizer.step()
        graph = captured(lambda: model(*call).sum().backward())
        with gpu.in_steps():
            optimizer.zero_grad(set_to_none=False)
            for batch in batches:
                torch._foreach_copy_(call, batch)
                graph.replay()
            optimizer.step()
    assert_heads(tmp_path, heads(1), heads(2), step=[1])


def test_a_masked_head_has_no_value_and_a_batch_dim_is_no_head(watch, tmp_path):
    scores, is_seen = torch.randn(2, 3, 4, 4), torch.tensor([True, True, False]).view(3, 1, 1)
    with watch(Attend(), kinds=ATTENTION) as monitor:
        monitor.observe("heads", scores, attention=True, mask=is_seen)
        monitor.observe("flat", scores.flatten(0, 1), attention=True)
        monitor.step()
    by_name = shardscope.load(tmp_path).per_head["attention_logit"]
    assert list(by_name) == ["heads"]
    assert_close(by_name["heads"], [[scores[:, 0].max(), scores[:, 1].max(), NAN]])


# Experts' outputs.


class Grouped(nn.Module):
    """Returns the outputs that it is given, times the router's weights, as Megatron does."""

    def forward(self, outputs, tokens_per_expert, permuted_probs):
        return outputs * permuted_probs[:, None], None


class GroupedLayer(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.config = types.SimpleNamespace(num_moe_experts=experts)
        self.local_expert_indices, self.experts = list(range(experts)), Grouped()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs, counts, probs):
        return self.experts(outputs * self.scale, counts, probs)[0]


@pytest.mark.parametrize("backend", [None, "inductor"])
@pytest.mark.parametrize(
    ("counts", "probs"), [([1, 1], [0.25, 0]), ([1, 0], [0.25, NAN])], ids=["counted", "at the end"]
)
def test_padding_is_no_token(watch, tmp_path, fresh_compiler, counts, probs, backend):
    model = GroupedLayer(2)
    with watch(model, kinds="expert_output") as monitor:
        run = torch.compile(model, fullgraph=True) if backend else model
        run(torch.tensor([[3.0, 4], [7, 7]]), torch.tensor(counts), torch.tensor(probs))
        monitor.step()
    run = shardscope.load(tmp_path, stats=["max", "count"])
    assert_close(run.per_expert["expert_output"]["experts"], [[12.5**0.5, NAN]])
    assert run.series("expert_output.count/experts")[1].tolist() == [1]


def test_experts_in_a_cuda_graph(gpu, watch, tmp_path):
    model, outputs = GroupedLayer(3).to(gpu.where), torch.randn(6, 4).to(gpu.where)
    counts, probs = torch.tensor([2, 2, 2], device=gpu.where), torch.rand(6).to(gpu.where)
    optimizer, splits = torch.optim.SGD(model.parameters(), 0.0), [[1, 0, 5], [4, 0, 1]]
    on_device = torch.tensor(splits, device=gpu.where)
    with watch(model, optimizer, kinds="expert_output"):
        with side_stream():
            model(outputs, counts, probs).sum().backward()
            optimizer.step()
        graph = captured(lambda: model(outputs, counts, probs).sum().backward())
        with gpu.in_steps():
            optimizer.zero_grad(set_to_none=False)
            for split in on_device:
                counts.copy_(split)
                graph.replay()
            optimizer.step()
    expected = [rms(outputs[[0, 0, 1, 2, 3]]), NAN, rms(outputs[[1, 2, 3, 4, 5, 4]])]
    assert_close(shardscope.load(tmp_path).per_expert["expert_output"]["experts"][1], expected)


class Listed(nn.Module):
    """Token ``i`` goes to expert ``i % 4``."""

    def __init__(self, numbers=range(4), seed=0):
        super().__init__()
        self.scale, self.experts = nn.Parameter(torch.ones(4)), nn.ModuleDict()
        for number in numbers:
            torch.manual_seed(seed + number)
            self.experts[str(number)] = nn.Linear(4, 4)

    def forward(self, x):
        return torch.cat([expert(x[int(key) :: 4]) for key, expert in self.experts.items()])


def tokens(seed=0):
    return torch.randn(32, 4, generator=torch.Generator().manual_seed(seed))


def test_rows_of_zeros_are_the_padding_of_a_listed_expert(watch, tmp_path):
    model, x = Listed(), tokens()
    x[3::4] = x[17::4] = 0
    with watch(model, kinds="expert_output") as monitor:
        outputs = model(x).chunk(4)
        monitor.step()
    expected = [rms(outputs[0]), rms(outputs[1][:4]), rms(outputs[2]), NAN]
    assert_close(shardscope.load(tmp_path).per_expert["expert_output"]["experts"], [expected])


def listed_on_ranks(logdir, case):
    rank = dist.get_rank()
    numbers = {"spread": [2 * rank, 2 * rank + 1], "local names": [0, 1]}.get(case, range(4))
    model = Listed(numbers, seed=9 * rank if case in ("local names", "terms") else 0)
    group = shardscope.ProcessGroup(tp_degree=2 if case in ("terms", "replicated") else 1)
    with shardscope.watch(model, group=group, logdir=logdir, kinds="expert_output") as monitor:
        model(tokens(rank if case == "local names" else 0))
        monitor.step()


@pytest.mark.parametrize("case", ["spread", "replicated", "local names", "terms"])
def test_a_list_of_experts_on_ranks_is_exact_or_left_out(ranks, tmp_path, case):
    ranks(2, listed_on_ranks, tmp_path, case)
    run = shardscope.load(tmp_path)
    values = run.per_expert["expert_output"]["experts"]
    if case in ("spread", "replicated"):
        assert_close(values, [[rms(part) for part in Listed()(tokens()).chunk(4)]])
    else:
        assert np.isnan(values).all() and run.rows[0].reason


def alerts_with_factors(logdir, factors, **options):
    """Each step multiplies expert 1's weights by a factor."""
    model, kinds = Listed(), ["expert_output"]
    with shardscope.watch(model, logdir=logdir, kinds=kinds, strict=True, **options) as monitor:
        for step, factor in enumerate(factors):
            for parameter in model.experts["1"].parameters():
                parameter.data *= factor
            model(tokens(step))
            monitor.step()
            monitor.flush()
    return shardscope.load(logdir).alerts


@pytest.mark.parametrize(
    ("factor", "words"), [(50, "has run away"), (0.02, "has faded"), (0, "has faded")]
)
def test_the_rule_names_an_expert_once(tmp_path, capsys, factor, words):
    [alert] = alerts_with_factors(tmp_path, [1] * 4 + [factor] + [1] * 10)
    assert (alert.step, alert.rule, alert.name) == (7, "expert_output", "experts")
    assert f"expert 1 of 4 {words}" in alert.message and "since step 5" in alert.message
    main(["check", str(tmp_path)])
    assert alert.message in capsys.readouterr().out


@pytest.mark.parametrize("factors", [[1, 4, 1, 1, 1, 1], [1, 1, 50, 0.02, 1, 1]], ids=str)
def test_the_rule_passes_over_a_moderate_expert_and_a_single_step(tmp_path, factors):
    assert alerts_with_factors(tmp_path, factors) == ()


@pytest.mark.parametrize("rates", [(3, 3, 3, 1), (1, 1.5, 2, 4)], ids=["lagging", "spread"])
def test_the_rule_passes_over_experts_that_grow_at_different_rates(watch, tmp_path, rates):
    model = Listed()
    with watch(model, kinds="expert_output") as monitor:
        for step in range(10):
            model(tokens(step))
            monitor.step()
            for expert, rate in zip(model.experts.values(), rates, strict=True):
                expert.weight.data *= rate if step < 5 else 1
    run = shardscope.load(tmp_path)
    last = run.per_expert["expert_output"]["experts"][-1]
    assert abs(np.log10(last / np.median(last))).max() > 1.2 and run.alerts == ()


def test_the_rule_names_an_expert_that_is_silent_from_the_start(tmp_path):
    [alert] = alerts_with_factors(tmp_path, [0.01, 1, 1, 1])
    assert "has faded" in alert.message and "from the first measured step on" in alert.message


def test_the_rule_passes_over_an_expert_with_next_to_no_tokens(watch, tmp_path):
    model = Listed()
    model.experts["1"].weight.data *= 100
    with watch(model, kinds="expert_output") as monitor:
        for step in range(5):
            model(tokens(step))
            monitor.observe("router", torch.tensor([0, 2, 3] * 50 + [1]), experts=4)
            monitor.step()
    assert shardscope.load(tmp_path).alerts == ()


# Experts' weights.


class Stacked(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router = nn.Linear(4, 5)
        self.w, self.b = nn.Parameter(torch.randn(5, 4, 6)), nn.Parameter(torch.randn(5, 6))

    def forward(self, x):
        outputs = torch.einsum("ti,eio->teo", x, self.w) + self.b
        return (self.router(x).softmax(-1)[..., None] * outputs).square().mean()


def assert_stacks(logdir, seeds):
    model, by_kind = Stacked(), shardscope.load(logdir).per_expert
    model(torch.cat([tokens(seed) for seed in seeds])).backward()
    for name in ("w", "b"):
        weight = model.get_parameter(name)
        assert_close(by_kind["weight"][name][-1], [rms(part) for part in weight])
        assert_close(by_kind["weight_grad"][name][-1], [rms(part) for part in weight.grad])
    assert set(by_kind["weight"]) == {"w", "b"}


def train_stacked(logdir, shard_dim):
    model = Stacked()
    if shard_dim is None:
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        fully_shard(model, mesh=mesh, shard_placement_fn=lambda p: Shard(shard_dim * (p.dim() > 1)))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, grad_scale=8):
        (8 * model(tokens(dist.get_rank()))).backward()
        optimizer.step()


@pytest.mark.parametrize(("size", "shard_dim"), [(2, None), (2, 0), (4, 0), (2, 1)])
def test_stacked_weights_and_their_gradients(ranks, tmp_path, size, shard_dim):
    ranks(size, train_stacked, tmp_path, shard_dim)
    assert_stacks(tmp_path, range(size))


def test_stacked_gradients_in_a_cuda_graph(gpu, watch, tmp_path):
    model, x = Stacked().to(gpu.where), tokens().to(gpu.where)
    optimizer, later = torch.optim.SGD(model.parameters(), 0.0), tokens(1).to(gpu.where)

    def step():
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()

    with watch(model, optimizer):
        with side_stream():
            step()
        graph = captured(step)
        with gpu.in_steps():
            x.copy_(later)
            graph.replay()
    assert_stacks(tmp_path, [1])


def test_a_nan_in_one_expert_of_a_stack_leaves_the_others_their_values(watch, tmp_path):
    model = Stacked()
    model.w.data[3, 1, 2] = NAN
    with watch(model, kinds="weight") as monitor:
        monitor.step()
    run = shardscope.load(tmp_path)
    assert_close(run.per_expert["weight"]["w"], [[rms(part) for part in model.w]])
    assert run.alerts[0].position == (3, 1, 2)


def test_experts_with_a_weight_each(watch, tmp_path):
    model = Listed()
    with watch(model) as monitor:
        sum(model.experts[key](tokens()).sum() for key in "02").backward()
        monitor.step()
    by_kind, weights = (
        shardscope.load(tmp_path).per_expert,
        [e.weight for e in model.experts.values()],
    )
    assert_close(by_kind["weight"]["experts.*.weight"], [[rms(weight) for weight in weights]])
    expected = [rms(weights[0].grad), NAN, rms(weights[2].grad), NAN]
    assert_close(by_kind["weight_grad"]["experts.*.weight"], [expected])
