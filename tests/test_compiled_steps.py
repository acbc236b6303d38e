"""An unmeasured step of a compiled model is the unwatched step, and a measured one is exact."""

import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import compiled_layer
import shardscope
from shardscope.core import kinds
from shardscope_hooks import compiled
from support.reference import Reference, assert_matches, read_scalars

WIDTH, STEPS = 16, 7

pytestmark = pytest.mark.usefixtures("fresh_compiler")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.act = nn.RMSNorm(WIDTH), nn.SiLU()
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        heads = normed[:, None]
        normed = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)[:, 0]
        return x + self.down(self.act(self.gate(normed)) * self.up(normed))


class Net(nn.Module):
    breaks_graph = False

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([Block(), Block()])
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, 4)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            if self.breaks_graph:
                torch._dynamo.graph_break()
        return self.head(self.norm(x))


def batch(step, length=8, dtype=torch.float32):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(2, length, WIDTH, generator=generator).to(dtype).requires_grad_()


def still(model):
    """An optimizer that leaves the weights, so that each step can be compared on its own."""
    return torch.optim.SGD(model.parameters(), 0.0)


def train(run, optimizer, steps=STEPS, dtype=torch.float32, after_step=lambda step: None):
    """Each step's gradients."""
    gradients = {}
    for step in range(1, steps + 1):
        optimizer.zero_grad()
        run(batch(step, dtype=dtype)).square().mean().backward()
        weights = optimizer.param_groups[0]["params"]
        gradients[step] = [getattr(w.grad, "_local_tensor", w.grad).clone() for w in weights]
        optimizer.step()
        after_step(step)
    return gradients


def expected_steps(*numbers):
    model = Net()
    reference, optimizer = Reference(model), still(model)
    for step in range(1, max(numbers) + 1):
        optimizer.zero_grad()
        model(batch(step)).square().mean().backward()
        reference.step(optimizer)
    return {number: reference.steps[number] for number in numbers}


class Spy:
    """A backend that notes, for each graph that runs, whether it has an operator of ours."""

    def __init__(self):
        self.graphs, self.runs = [], []
        self.backend = aot_autograd(fw_compiler=self.compile)

    def compile(self, graph, inputs):
        self.graphs.append(graph.code)

        def run(*args):
            self.runs.append("shardscope" in graph.code)
            return graph(*args)

        return make_boxed_func(run)

    def took_operators(self):
        runs, self.runs = set(self.runs), []
        return True in runs


def arranged(how, backend, dtype=torch.float32):
    """The model to watch, and what to call."""
    model = Net().to(dtype)
    if how in ("blocks", "checkpoint inside", "checkpoint outside", "fsdp"):
        for number, block in enumerate(model.blocks):
            block = checkpoint_wrapper(block) if how == "checkpoint inside" else block
            block.compile(backend=backend, fullgraph=True)
            block = checkpoint_wrapper(block) if how == "checkpoint outside" else block
            model.blocks[number] = fully_shard(block) if how == "fsdp" else block
        model = fully_shard(model) if how == "fsdp" else model
        return model, model
    if how == "ddp inside":
        model = nn.parallel.DistributedDataParallel(model)
    if how == "function":
        return model, torch.compile(lambda x: model(x), backend=backend, fullgraph=True)
    model.breaks_graph = how == "graph breaks"
    model = torch.compile(model, backend=backend)
    return model, model


def compare_with_unwatched(logdir, how, **options):
    """The steps whose gradients are the unwatched ones, and how many graphs each run took."""
    counter = CompileCounterWithBackend("inductor")
    model, run = arranged(how, counter, torch.bfloat16)
    optimizer = still(model)
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options):
        watched = train(run, optimizer, dtype=torch.bfloat16)
    torch.compiler.reset()
    bare_counter = CompileCounterWithBackend("inductor")
    model, run = arranged(how, bare_counter, torch.bfloat16)
    bare = train(run, still(model), dtype=torch.bfloat16)
    equal = [step for step in bare if all(map(torch.equal, bare[step], watched[step]))]
    return equal, counter.frame_count, bare_counter.frame_count


@pytest.mark.parametrize(
    ("size", "how"),
    [
        (1, "whole"),
        (1, "function"),
        (1, "graph breaks"),
        (1, "checkpoint inside"),
        (1, "checkpoint outside"),
        (2, "ddp inside"),
        (2, "fsdp"),
    ],
)
def test_an_unmeasured_step_in_bf16_is_bitwise_the_unwatched_one(ranks, tmp_path, size, how):
    for outcome in ranks(size, compare_with_unwatched, tmp_path, how, every=3):
        equal, graphs, bare_graphs = outcome.value
        assert {2, 4, 5, 7} <= set(equal)
        assert graphs == 2 * bare_graphs
        assert not outcome.warnings
    run = shardscope.load(tmp_path)
    assert run.steps.tolist() == [1, 3, 6] and run.present.all()


@pytest.mark.parametrize("how", ["whole", "blocks", "function", "checkpoint outside"])
def test_only_measured_steps_run_operators_and_their_numbers_are_exact(watch, tmp_path, how):
    spy, with_operators = Spy(), {}
    model, run = arranged(how, spy.backend)
    optimizer = still(model)
    with watch(model, optimizer, every=3):
        train(run, optimizer, after_step=lambda n: with_operators.update({n: spy.took_operators()}))
    assert [step for step, took in with_operators.items() if took] == [1, 3, 6]
    assert_matches(read_scalars(tmp_path), expected_steps(1, 3, 6))


@pytest.mark.parametrize(
    ("every", "graphs", "measured"),
    [
        (1, 1, [1, 2, 3, 4, 5, 6, 7]),
        ({"activation": 2, "attention_logit": 3, "*": 6}, 2, [1, 2, 3, 4, 6]),
        ({"weight": 1, "weight_grad": 1, "*": 4}, 2, [1, 4]),
    ],
)
def test_there_are_two_graphs_whatever_the_intervals(watch, every, graphs, measured):
    inner, with_operators = Spy(), {}
    spy = CompileCounterWithBackend(inner.backend)
    model, run = arranged("whole", spy)
    optimizer = still(model)
    with watch(model, optimizer, every=every, kinds=[*kinds.DEFAULT, "attention_logit"]):
        note = with_operators.update
        train(run, optimizer, after_step=lambda step: note({step: inner.took_operators()}))
    assert spy.frame_count == graphs
    assert [step for step, took in with_operators.items() if took] == measured


class Losses:
    pass


class Stateful(Net):
    """Writes to objects before and after its layers run, as models with auxiliary losses do."""

    def __init__(self):
        super().__init__()
        self.losses = Losses()
        self.is_running = False

    def forward(self, x):
        self.is_running = True
        self.losses.auxiliary = 0.0
        self.losses.layers = 0
        for block in self.blocks:
            x = block(x)
            self.losses.auxiliary = self.losses.auxiliary + x.square().mean()
            self.losses.layers += 1
        self.is_running = False
        return self.head(self.norm(x))


@pytest.mark.parametrize("every", [1, 3])
def test_a_compiled_model_keeps_what_it_writes_to_attributes(watch, every):
    def with_auxiliary_loss(model, run):
        return lambda x: run(x) + model.losses.auxiliary

    model = Stateful()
    optimizer = still(model)
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    with watch(model, optimizer, every=every):
        watched = train(with_auxiliary_loss(model, run), optimizer)
    assert (model.is_running, model.losses.layers) == (False, 2)

    eager = Stateful()
    torch.testing.assert_close(watched, train(with_auxiliary_loss(eager, eager), still(eager)))


def test_each_of_the_two_graphs_has_the_whole_recompile_limit(watch, reports):
    counter, model = CompileCounterWithBackend("eager"), Net()
    run = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    optimizer = still(model)
    with watch(model, optimizer, every=2), torch._dynamo.config.patch(recompile_limit=3):
        for step in range(1, 5):
            for length in (4, 5, 6):
                run(batch(step, length)).sum().backward()
            optimizer.step()
        assert counter.frame_count == 6
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            run(batch(5, 7))


@pytest.mark.parametrize("how", ["whole", "function"])
def test_a_model_that_is_first_compiled_at_an_unmeasured_step(watch, tmp_path, how):
    model = Net()
    optimizer, calls = still(model), [model]

    def compile_after_step_1(step):
        if step == 1:
            torch.compiler.reset()
            given = model if how == "whole" else lambda x: model(x)
            calls.append(torch.compile(given, backend="aot_eager", fullgraph=True))

    with watch(model, optimizer, every=3):
        train(lambda x: calls[-1](x), optimizer, after_step=compile_after_step_1)
    assert_matches(read_scalars(tmp_path), expected_steps(1, 3, 6))


def test_a_trainers_count_that_jumps_is_followed_in_compiled_code(watch, tmp_path):
    model, run = arranged("function", "aot_eager")
    optimizer, numbers = still(model), [1, 2, 3, 20, 21, 22, 23, 24]
    with watch(model, optimizer, every=10, get_step=lambda: numbers[0]):
        train(run, optimizer, after_step=lambda step: numbers.pop(0))
    expected = expected_steps(1, 4)
    assert_matches(read_scalars(tmp_path), {1: expected[1], 20: expected[4]})


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_recomputes_with_its_own_graph_after_another_optimizers_update(
    watch, is_reentrant
):
    """As in a GAN, whose generator's backward pass comes after the discriminator's update."""
    model = Net()
    block = torch.compile(model.blocks[0], backend="aot_eager", fullgraph=True)
    optimizers = [still(model.head), still(model.blocks[0])]
    expected = copy.deepcopy(model.blocks[0])
    with watch(model, optimizers, every=3, alerts=False):
        for step in range(1, STEPS + 1):
            model.zero_grad()
            made = checkpoint(block, batch(step), use_reentrant=is_reentrant)
            model.head(made.detach()).sum().backward()
            optimizers[0].step()
            made.square().sum().backward()
            optimizers[1].step()
    expected(batch(STEPS)).square().sum().backward()
    torch.testing.assert_close(model.blocks[0].up.weight.grad, expected.up.weight.grad)


def test_two_monitors_each_switch_their_own_model(watch, tmp_path):
    models = [Net(), Net()]
    runs = [torch.compile(model, backend="aot_eager", fullgraph=True) for model in models]
    optimizers = list(map(still, models))
    with (
        watch(models[0], optimizers[0], every=2, logdir=tmp_path / "2"),
        watch(models[1], optimizers[1], every=3, logdir=tmp_path / "3"),
    ):
        for step in range(1, STEPS + 1):
            for run, optimizer in zip(runs, optimizers, strict=True):
                optimizer.zero_grad()
                run(batch(step)).square().mean().backward()
                optimizer.step()
    assert_matches(read_scalars(tmp_path / "2"), expected_steps(1, 2, 4, 6))
    assert_matches(read_scalars(tmp_path / "3"), expected_steps(1, 3, 6))


def test_the_graphs_are_told_apart_when_dynamo_skips_its_other_guards(watch, tmp_path):
    model, run = arranged("whole", "aot_eager")
    optimizer = still(model)

    def skip_guards_once_warm(step):
        torch.compiler.set_stance(skip_guard_eval_unsafe=2 <= step < STEPS)

    with watch(model, optimizer, every=3):
        train(run, optimizer, after_step=skip_guards_once_warm)
    assert_matches(read_scalars(tmp_path), expected_steps(1, 3, 6))


@pytest.mark.parametrize(
    ("backend", "options", "is_said"),
    [("inductor", {}, True), ("aot_eager", {}, False), ("inductor", {"kinds": "weight"}, False)],
)
def test_the_start_up_line_says_where_rounding_can_change(watch, caplog, backend, options, is_said):
    caplog.set_level(logging.INFO, "shardscope")
    model, run = arranged("whole", backend, torch.bfloat16)
    optimizer = still(model)
    with watch(model, optimizer, **options):
        train(run, optimizer, steps=1, dtype=torch.bfloat16)
    [line] = [message for message in caplog.messages if "To view" in message]
    assert ("may round differently at measured steps" in line) == is_said


def test_a_torch_that_cannot_keep_the_operators_is_named_as_the_cause(watch, caplog, monkeypatch):
    monkeypatch.setattr(compiled, "IS_SUPPORTED", False)
    model, run = arranged("whole", "aot_eager")
    optimizer = still(model)
    with watch(model, optimizer):
        train(run, optimizer, steps=2)
    [warning] = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert "register_effect" in warning and "Upgrade to torch 2.13" in warning


def test_a_measured_step_saves_no_more_and_an_unmeasured_one_moves_no_more():
    counts = compiled_layer.count_bytes(width=64, tokens=256)
    bare, measured, unmeasured = counts.values()
    assert unmeasured == bare
    tickets_and_handles = 2 * 8 * 12
    assert measured.saved <= bare.saved + tickets_and_handles
    assert measured.monitor > 0
