"""Attention logits and expert loads inside ``torch.compile`` and CUDA graphs."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend

import shardscope
from support.attention import ATTENTION, STATS, Decoder, report_to
from support.frameworks import ALL_KINDS
from support.graphs import captured, side_stream
from support.reference import assert_matches, read_statistics
from test_attention import TOKENS, checkpointed, expected_steps, sgd, train
from test_expert_load import Layer, Router, loads, route

pytestmark = pytest.mark.usefixtures("fresh_compiler")


def compile_parts(model, unit, backend):
    if unit == "model":
        return torch.compile(model, backend=backend, fullgraph=True)
    for block in model.blocks:
        if unit == "blocks":
            block.compile(backend=backend, fullgraph=True)
        else:
            block.attention.forward = torch.compile(block.attention.forward, backend=backend)
    return model


@pytest.mark.parametrize(
    ("unit", "backend", "run_block"),
    [
        ("model", "eager", None),
        ("model", "aot_eager", checkpointed(False)),
        ("model", "inductor", None),
        ("blocks", "aot_eager", checkpointed(False)),
        ("blocks", "aot_eager", checkpointed(True)),
        ("attention", "aot_eager", None),
    ],
)
def test_each_layer_has_its_own_row_from_one_further_graph(
    watch, tmp_path, unit, backend, run_block
):
    model, counter = Decoder(run_block=run_block), CompileCounterWithBackend(backend)
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, stats=STATS, every=3):
        train(model, optimizer, forward=compile_parts(model, unit, counter))
    steps = expected_steps(Decoder())
    assert_matches(read_statistics(tmp_path), {1: steps[1], 3: steps[3]}, stats=STATS)

    torch.compiler.reset()
    bare, bare_counter = Decoder(run_block=run_block), CompileCounterWithBackend("eager")
    train(bare, sgd(bare), forward=compile_parts(bare, unit, bare_counter))
    assert counter.frame_count == 2 * bare_counter.frame_count


@pytest.mark.parametrize(("backend", "is_fused"), [("inductor", True), ("aot_eager", False)])
def test_training_with_dropout_and_recomputation_is_bitwise_the_same(
    watch, caplog, backend, is_fused
):
    """The bare model comes second, and must not be given the watched one's graph from a cache."""
    watched, bare = (Decoder(0.3, is_fused, checkpointed(False)) for _ in range(2))
    optimizer = sgd(watched)
    torch.manual_seed(1)
    with watch(watched, optimizer, kinds=ATTENTION) as monitor:
        report_to(monitor, watched)
        train(watched, optimizer, forward=compile_parts(watched, "model", backend))
    torch.manual_seed(1)
    train(bare, sgd(bare), forward=compile_parts(bare, "model", backend))
    torch.testing.assert_close(watched.state_dict(), bare.state_dict(), rtol=0, atol=0)
    assert ("is in compiled code" in caplog.text) == (not is_fused)


@pytest.mark.parametrize(("unit", "backend"), [("blocks", "aot_eager"), ("attention", "eager")])
def test_the_line_in_compiled_code_gives_a_reason_and_breaks_no_graph(
    watch, tmp_path, unit, backend
):
    model, counter = Decoder(is_fused=False), CompileCounterWithBackend(backend)
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, every=3) as monitor:
        report_to(monitor, model)
        train(model, optimizer, forward=compile_parts(model, unit, counter))
    run = shardscope.load(tmp_path, kinds="attention_logit")
    assert [row.name for row in run.rows] == ["blocks.0.attention", "blocks.1.attention"]
    assert not run.present.any() and all("is in compiled code" in row.reason for row in run.rows)
    assert counter.frame_count == 2


@pytest.mark.parametrize("kinds", [ATTENTION, ["weight"]])
def test_the_line_with_a_name_and_a_mask_in_compiled_code(watch, caplog, kinds):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3))

    def forward(x):
        scores = model(x)
        monitor.observe("named", scores, "sharded", attention=True, mask=x[0] > 0)
        return scores.softmax(dim=-1)

    with watch(model, kinds=kinds) as monitor:
        compiled = torch.compile(forward, backend="aot_eager", fullgraph=True, dynamic=True)
        compiled(torch.randn(4, 3)).sum().backward()
        monitor.step()
    assert ("named: observe(attention=True) is in compiled" in caplog.text) == (kinds == ATTENTION)


def test_no_operator_is_left_in_an_export_or_after_close(watch):
    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return make_boxed_func(graph)

    model, backend = Decoder(), aot_autograd(fw_compiler=keep)
    with watch(model, kinds=ATTENTION):
        exported = torch.export.export(model, (TOKENS[0, 0],)).run_decompositions()
        torch.compile(model, backend=backend)(TOKENS[0, 0])
    torch.compile(model, backend=backend)(TOKENS[0, 0])
    codes = [exported.graph_module.code, *graphs]
    assert ["shardscope" in code for code in codes] == [False, True, False]


def test_a_router_of_ones_own_in_compiled_code(tmp_path):
    router = Router(bias=torch.tensor([1.0, 2.0, 6.0]), placement="sharded")
    compiled = torch.compile(router, backend="aot_eager", fullgraph=True)
    route(tmp_path, [[[0, 2], [2, 2]], [[1, 1]]], router, compiled)
    assert loads(tmp_path) == [[1, 0, 3], [0, 2, 0]]
    assert read_statistics(tmp_path)[2]["router_bias.mean/router"] == 3


def test_a_router_that_is_given_as_a_module_in_compiled_code(watch, tmp_path):
    model = torch.nn.Sequential(Layer(1), Layer(3))
    with watch(model) as monitor:
        for layer in model:
            layer.monitor = monitor
        torch.compile(model, backend="aot_eager", fullgraph=True)(torch.ones(5, 2)).sum().backward()
        monitor.step()
    stored = shardscope.load(tmp_path).expert_loads
    assert (stored["0"].tolist(), stored["1"].tolist()) == ([[0, 5, 0, 0]], [[0, 0, 0, 5]])


def test_attention_in_a_cuda_graph_is_measured_only_when_it_is_due(gpu, watch, tmp_path):
    model, tokens = Decoder().to(gpu.where), TOKENS[0, 0].to(gpu.where)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    every = {"attention_logit": 3, "attention_entropy": 4, "*": 1}
    with watch(model, optimizer, kinds=ALL_KINDS, every=every):
        with side_stream():
            model(tokens).sum().backward()
            optimizer.step()
        optimizer.zero_grad()
        graph = captured(lambda: model(tokens).sum().backward())
        with gpu.in_steps():
            for _ in (2, 3, 4, 5):
                graph.replay()
                optimizer.step()
    logged = read_statistics(tmp_path)
    for step, kind in {2: None, 3: "attention_logit", 4: "attention_entropy", 5: None}.items():
        eager = {tag: value for tag, value in logged[1].items() if tag.partition(".")[0] == kind}
        replayed = {
            tag: value for tag, value in logged[step].items() if tag.startswith("attention")
        }
        assert replayed == pytest.approx(eager, rel=1e-5) and bool(eager) == bool(kind)
    assert getattr(gpu, "attention_launches", 6) == 6  # Two layers at steps 1, 3 and 4.


def test_ready_made_scores_in_a_cuda_graph_are_left_out_and_eager_steps_keep_theirs(
    gpu, watch, tmp_path
):
    model, tokens = Decoder(is_fused=False).to(gpu.where), TOKENS[0, 0].to(gpu.where)
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ALL_KINDS) as monitor:
        report_to(monitor, model)
        with side_stream():
            train(model, optimizer, [[tokens]])
        with side_stream(), gpu.in_steps():
            train(model, optimizer, [[tokens]])
        optimizer.zero_grad()
        graph = captured(lambda: model(tokens).sum().backward())
        graph.replay()
        optimizer.step()
    run = shardscope.load(tmp_path, kinds=ATTENTION)
    assert run.present.tolist() == [[True] * 4, [True] * 4, [False] * 4]
    assert all("CUDA graph" in row.reason for row in run.rows)


def test_inductors_graphs_may_hold_the_attention_operator(simulated, watch, tmp_path):
    model, graphs = Decoder(), []

    def keep(graph, inputs):
        graphs.append(graph)
        return make_boxed_func(graph)

    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, stats=STATS):
        run = torch.compile(model, backend=aot_autograd(fw_compiler=keep), fullgraph=True)
        train(model, optimizer, forward=run)
    assert "attention_on_device" in graphs[0].code and "shardscope.attention." not in graphs[0].code
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)
