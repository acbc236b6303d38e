"""The kinds ``expert_load`` and ``router_bias``, for a router of the user's own."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardscope
from shardscope.cli import main
from support.graphs import captured, side_stream
from support.reference import FORMULAS, read_scalars

STATS = list(FORMULAS)


class Router(nn.Module):
    """It is told which experts to choose."""

    def __init__(self, experts=3, **options):
        super().__init__()
        self.experts, self.options = experts, options
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, choices):
        self.monitor.observe("router", choices, experts=self.experts, **self.options)
        return self.weight * choices


def route(logdir, steps, router=None, run=None, **options):
    """``steps`` has each step's microbatches. Returns the monitor."""
    router = router or Router()
    run = router if run is None else run
    optimizer = torch.optim.SGD(router.parameters(), lr=0.0)
    with shardscope.watch(router, optimizer, logdir=logdir, strict=True, **options) as monitor:
        router.monitor = monitor
        for microbatches in steps:
            optimizer.zero_grad()
            for choices in microbatches:
                run(torch.as_tensor(choices)).sum().backward()
            optimizer.step()
    return monitor


def loads(logdir, **options):
    return shardscope.load(logdir, **options).expert_loads["router"].tolist()


def route_own(logdir, by_rank, options=None, **of_router):
    steps = [[by_rank[dist.get_rank()]]] * 2
    route(logdir, steps, Router(**of_router), **{"kinds": "expert_load"} | (options or {}))


def test_replicas_are_added_up_before_any_statistic_is_taken(ranks, tmp_path):
    options = {"stats": STATS, "per_replica": True}
    ranks(2, route_own, tmp_path, [[0] * 4, [1] * 4], options)
    assert loads(tmp_path) == [[4, 4, 0]] * 2
    assert loads(tmp_path / "replica_1") == [[0, 4, 0]] * 2
    logged = read_scalars(tmp_path)[2]
    assert (logged["expert_load.max/router"], logged["expert_load.min/router"]) == (4, 0)
    for stat, formula in FORMULAS.items():
        expected = float(formula(torch.tensor([4.0, 4.0, 0.0])))
        assert logged[f"expert_load.{stat}/router"] == pytest.approx(expected, rel=1e-6)
    assert logged["expert_load.zero_fraction/router"] == pytest.approx(1 / 3)


def route_under_tp(logdir, by_rank, **of_router):
    route_own(logdir, by_rank, {"group": shardscope.ProcessGroup(tp_degree=2)}, **of_router)


@pytest.mark.parametrize(
    ("by_rank", "placement", "expected"),
    [
        ([[0, 1, 1], [0, 1, 1]], None, [1, 2, 0]),
        ([[0, 1, 1], [1, 0, 1]], None, [2, 4, 0]),  # Equal counts, of different tokens.
        ([[2, 2, 2], [2, 2, 2]], None, []),
        ([[2, 2, 2], [2, 2, 2]], "sharded", [0, 0, 6]),
        ([[2, 2, 2], [2, 2, 2]], "replicated", [0, 0, 3]),
    ],
)
def test_tensor_parallel_ranks_count_once_if_they_route_the_same_tokens(
    ranks, tmp_path, by_rank, placement, expected
):
    warnings = ranks(2, route_under_tp, tmp_path, by_rank, placement=placement)[0].warnings
    assert loads(tmp_path) == [expected] * 2
    assert any("left out expert_load router" in text for text in warnings) == (not expected)


def route_on_some_ranks(logdir):
    """Each stage has a router of its own size, and one replica never calls it."""
    model, group = nn.Linear(1, 1), shardscope.ProcessGroup(pp_degree=2)
    stage, replica = divmod(dist.get_rank(), 2)
    options = {"logdir": logdir, "group": group, "kinds": "expert_load"}
    with shardscope.watch(nn.ModuleDict({f"stage{stage}": model}), **options) as monitor:
        for step in range(2):
            if replica and stage <= step:
                monitor.observe(f"router{stage}", torch.tensor([1]), experts=2 + 600 * stage)
            monitor.step()


def test_routers_that_only_some_ranks_or_steps_have(ranks, tmp_path):
    ranks(4, route_on_some_ranks, tmp_path)
    stored = shardscope.load(tmp_path).expert_loads
    assert stored["router0"].tolist() == [[0, 1]] * 2
    np.testing.assert_equal(stored["router1"], [[math.nan] * 602, [0, 1] + [0] * 600])


class Layer(nn.Module):
    def __init__(self, expert):
        super().__init__()
        torch.manual_seed(expert)
        self.linear, self.expert = nn.Linear(2, 2), expert

    def forward(self, x):
        self.monitor.observe(self, torch.full((len(x),), self.expert), experts=4)
        return self.linear(x)


def in_a_pipeline_that_has_to_be_found(logdir):
    """Each stage numbers its two layers from 0."""
    stage = dist.get_rank()
    model = nn.ModuleDict({"layers": nn.Sequential(Layer(2 * stage), Layer(2 * stage + 1))})
    with shardscope.watch(model, logdir=logdir, strict=True) as Layer.monitor:
        for _ in range(2):
            x = torch.randn(3, 2)
            if stage:
                dist.recv(x, 0)
            output = model["layers"](x.requires_grad_())
            if not stage:
                dist.send(output.detach(), 1)
            output.sum().backward()
            Layer.monitor.step()


def test_a_router_that_is_given_as_a_module_gets_its_global_name(ranks, tmp_path):
    ranks(2, in_a_pipeline_that_has_to_be_found, tmp_path)
    stored = shardscope.load(tmp_path).expert_loads
    assert list(stored) == [f"layers.{number}" for number in range(4)]
    assert [own[1].tolist() for own in stored.values()] == (3 * np.eye(4)).tolist()


def test_microbatches_maps_and_padding(tmp_path):
    as_map = [[True, False, True], [True, False, False]]
    monitor = route(tmp_path, [[[[0, 2], [0, -1]], as_map, [3], torch.zeros(0, 2).long()]])
    assert loads(tmp_path) == [[4, 0, 2]]
    assert "tokens of each expert, added up over the step: 4, 0, 2" in monitor.explain("router")


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_only_the_passes_of_the_update_count_and_each_once(tmp_path, use_reentrant):
    router = Router()

    def run(choices):
        with torch.no_grad():
            router(choices + 1)
            router.eval()(choices + 1)
        router.train()(choices + 2).sum().backward()
        router.zero_grad()
        one = torch.ones(1, requires_grad=True)
        return checkpoint(lambda x: x * router(choices), one, use_reentrant=use_reentrant)

    route(tmp_path, [[[0, 0]]], router, run)
    assert loads(tmp_path) == [[2, 0, 0]]


def test_only_the_passes_of_the_update_count_if_the_root_is_never_called(watch, tmp_path):
    model = nn.ModuleDict({"policy": Router()})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
    with watch(model, optimizer, kinds="expert_load") as model.policy.monitor:
        with torch.no_grad():
            model.policy(torch.tensor([1]))
        model.policy(torch.tensor([2]))
        model.policy(torch.tensor([0, 0])).sum().backward()
        optimizer.step()
    assert loads(tmp_path) == [[2, 0, 0]]


def test_the_bias_is_logged_as_the_step_used_it_and_is_in_no_total(tmp_path):
    bias = torch.tensor([0.0, 1.0, -4.0])
    router = Router(bias=bias)

    def run(choices):
        output = router(choices)
        bias.add_(1)
        return output

    route(tmp_path, [[[0], [0]]] * 2, router, run)
    logged = read_scalars(tmp_path)
    assert [step["router_bias.mean/router"] for step in logged.values()] == [-1, 1]
    assert logged[2]["model/weight.norm"] == 1


def with_own_biases(logdir):
    route_own(logdir, [[0], [1]], bias=torch.tensor([0.0, 1.0, dist.get_rank() + 2]))


def test_a_bias_that_differs_between_replicas_is_left_out(ranks, tmp_path):
    [warning] = ranks(2, with_own_biases, tmp_path)[0].warnings
    assert "router_bias router: it differs between data-parallel replicas" in warning
    assert loads(tmp_path)[0] == [1, 1, 0]


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [1, 2, 3, 4]),
        ({"every": {"expert_load": 3}}, [1, 3]),
        ({"every": {"*": 2, "weight": 1}}, [1, 2, 4]),
        (
            {"every": dict.fromkeys(["activation", "activation_grad", "weight", "weight_grad"], 4)},
            [1, 4],
        ),
        ({"kinds": ["weight", "expert_load"], "every": {"weight": 4}}, [1, 2, 3, 4]),
        ({"kinds": ["weight"]}, []),
    ],
)
def test_it_is_on_by_default_and_makes_no_further_step_due(tmp_path, options, steps):
    route(tmp_path, [[[0]]] * 4, Router(bias=torch.ones(3)), **options)
    logged = read_scalars(tmp_path)
    for tag in ("expert_load.max/router", "router_bias.max/router"):
        assert [step for step in logged if tag in logged[step]] == steps


def test_load_selects_steps_and_follows_a_resumed_run(tmp_path):
    route(tmp_path, [[[0]], [[1]], [[1]]])
    route(tmp_path, [[[2] * 70000]], start_step=2)
    assert loads(tmp_path) == [[1, 0, 0], [0, 1, 0], [0, 0, 70000]]
    assert loads(tmp_path, steps=[3], attempt=1) == [[0, 1, 0]]
    assert not shardscope.load(tmp_path, kinds="weight").expert_loads


@pytest.mark.parametrize(
    ("other", "experts", "expected"),
    [
        ([1] + [0] * 40000, 3, None),
        ([1, 1] + [0] * 39999, 3, None),  # One token, which rounding may have moved.
        ([2] + [1] * 40000, 3, ["expert 0", 40000, 0]),  # All statistics are equal.
        ([1] + [0] * 40000, 4, ["count", 3, 4]),
    ],
)
def test_compare_goes_expert_by_expert(tmp_path, capsys, other, experts, expected):
    route(tmp_path / "a", [[[0] * 40000 + [1]]], kinds="expert_load")
    route(tmp_path / "b", [[other]], Router(experts), kinds="expert_load")
    status = main(["compare", "--json", str(tmp_path / "a"), str(tmp_path / "b")])
    first = json.loads(capsys.readouterr().out)["first"]
    assert status == (expected is not None)
    assert (first and [first["stat"], first["a"], first["b"]]) == expected


def test_a_copy_of_the_model_counts_nothing(tmp_path):
    router = Router()
    route(
        tmp_path, [[[0]]], router, lambda choices: copy.deepcopy(router)(choices) + router(choices)
    )
    assert loads(tmp_path) == [[1, 0, 0]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.ones(2).long(), "router", 3), "needs a name first"),
        ((nn.ReLU(), torch.ones(2).long(), 3), "a module of the watched model"),
        ((nn.ReLU(), torch.ones(2).long(), None), "pass experts= too"),
        (("router", torch.ones(2), 3), "tensor of integers"),
        (("router", [0, 1], 3), "but got list"),
        (("router", torch.ones(2).long(), 0), "the number of experts"),
        (("router", torch.ones(2, 4).bool(), 3), "last dim has to be the 3 experts"),
        (("router", torch.ones(2).long(), 4), "another number of experts"),
    ],
)
def test_bad_arguments_are_refused(watch, arguments, message):
    with watch(Router()) as monitor:
        monitor.observe("router", torch.ones(2).long(), experts=3)
        with pytest.raises(ValueError, match=message):
            monitor.observe(*arguments[:2], experts=arguments[2])


def test_experts_whose_router_is_not_found_get_advice(watch, caplog):
    model = nn.ModuleDict({"experts": nn.Linear(1, 1)})
    with watch(model, kinds=["weight", "expert_load"]) as monitor:
        monitor.step()
    assert "experts=..." in caplog.text
    assert "experts=..." in monitor.explain("expert_load:*")


def test_each_replay_of_a_cuda_graph_counts_without_waiting(gpu, watch, tmp_path):
    bias = torch.zeros(20, device=gpu.where)
    router = Router(20, bias=bias).to(gpu.where)
    choices = torch.zeros(4, dtype=torch.long, device=gpu.where)
    optimizer = torch.optim.SGD(router.parameters(), lr=0.0)
    with watch(router, optimizer) as router.monitor:
        with side_stream():
            router(choices).sum().backward()
            optimizer.step()
        graph = captured(lambda: router(choices).sum().backward())
        with gpu.in_steps():
            for expert in (7, 19):
                optimizer.zero_grad(set_to_none=False)
                bias.fill_(expert)
                for own in (expert, 3):
                    choices.fill_(own)
                    graph.replay()
                optimizer.step()
    run = shardscope.load(tmp_path)
    used = [np.flatnonzero(step).tolist() for step in run.expert_loads["router"]]
    assert used == [[0], [3, 7], [3, 19]]
    assert run.series("expert_load.max/router")[1].tolist() == [4, 4, 4]
    assert run.series("router_bias.max/router")[1].tolist() == [0, 7, 19]
