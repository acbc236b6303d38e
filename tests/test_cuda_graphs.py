"""A run whose work is replayed from CUDA graphs logs what the eager run does."""

import gc
import sys
import types

import pytest
import torch
from torch import nn
from torch.cuda import make_graphed_callables
from torch.utils.checkpoint import checkpoint

import shardscope
from shardscope_hooks.kernels.choice import Kernels
from support.graphs import STEPS, batches, build, captured, eager_steps, loss_of, side_stream
from support.loops import series
from support.reference import DEFAULT_STATS, FORMULAS, assert_matches, read_scalars
from support.simulated_gpu import LateKernel

DEFAULT_KINDS = ["activation", "activation_grad", "weight", "weight_grad"]


def sample(gpu):
    return (torch.full((4, 8), torch.nan, device=gpu.where, requires_grad=True),)


def train(model, optimizer, data):
    for batch in data:
        optimizer.zero_grad()
        for x in batch:
            loss_of(model, x).backward()
        optimizer.step()


def graph_blocks(model, gpu):
    make_graphed_callables((model[1], model[2]), (sample(gpu), sample(gpu)))


def train_as_one_graph(gpu, step, data, optimizer):
    """torch's recipe: warm up with real steps, capture one, and replay it on new data."""
    static = data[0].clone()
    with side_stream():
        for batch in data[:2]:
            optimizer.zero_grad()
            step(static.copy_(batch))
    optimizer.zero_grad()
    graph = captured(lambda: step(static))
    with gpu.in_steps():
        for batch in data[2:]:
            static.copy_(batch)
            graph.replay()
    return graph


@pytest.mark.parametrize("graphed", ["blocks", "root"])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_graphed_callables(gpu, watch, reports, tmp_path, caplog, graphed, steps_before):
    (model, optimizer), data = build(gpu), batches(gpu, 2)
    kinds = [*DEFAULT_KINDS, "input", "input_grad"]
    with watch(model, optimizer, kinds=kinds, stats=list(FORMULAS)):
        train(model, optimizer, data[:steps_before])
        if graphed == "root":
            torch.cuda.make_graphed_callables(model, (data[0, 0] * torch.nan,))
        else:
            graph_blocks(model, gpu)
        with gpu.in_steps():
            for batch in data[steps_before:]:
                optimizer.zero_grad()
                for parameter in model.parameters():  # Or it would be the graph's own tensor.
                    parameter.grad = torch.zeros_like(parameter)
                for x in batch:
                    loss_of(model, x).backward()
                optimizer.step()
    assert_matches(read_scalars(tmp_path), eager_steps(2, inputs=True), stats=FORMULAS, noise=1e-6)
    assert not any(report.alerts for report in reports) and "WARNING" not in caplog.text
    names = [row.name for row in shardscope.load(tmp_path).rows if row.kind == "activation"]
    assert names == ["0", "1.0", "1.1", "1", "2.0", "2.1", "2", "3", "(root)"]


def test_a_gpu_that_is_first_used_between_watch_and_the_capture(
    simulated, watch, tmp_path, monkeypatch
):
    model, optimizer = build()
    with monkeypatch.context() as patch:
        patch.setattr(Kernels, "prepare", lambda *args: None)
        monitor = watch(model, optimizer)
    with monitor:
        graph_blocks(model, simulated)
        train(model, optimizer, batches())
    assert_matches(read_scalars(tmp_path), eager_steps())


def test_torch_still_refuses_the_users_own_hooks(simulated, watch):
    model, optimizer = build()
    with watch(model, optimizer):
        model[1].register_forward_hook(lambda *call: None)
        with pytest.raises(AssertionError, match="must not have hooks"):
            graph_blocks(model, simulated)
        assert len(model[1]._forward_hooks) == 2
    assert not hasattr(make_graphed_callables, "__wrapped__")


def test_transformer_engines_builder_finds_no_hooks(simulated, watch, tmp_path, monkeypatch):
    """It imports only with a GPU. Like torch's, it checks for hooks, warms up and captures."""
    engine = types.ModuleType("transformer_engine.pytorch.graph")
    builder = make_graphed_callables
    engine._make_graphed_callables = lambda callables, args: builder(callables, args)
    monkeypatch.setitem(sys.modules, engine.__name__, engine)
    model, optimizer = build()
    with watch(model, optimizer):
        engine._make_graphed_callables((model[1],), (sample(simulated),))
        train(model, optimizer, batches())
    assert_matches(read_scalars(tmp_path), eager_steps())


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("every", [1, 2])
def test_a_whole_step_in_one_graph(gpu, watch, reports, tmp_path, by_hand, every):
    (model, optimizer), data = build(gpu), batches(gpu, 2)

    def step(batch):
        for x in batch:
            loss_of(model, x).backward()
        monitor.scalar("first", batch[0, 0, 0])
        if by_hand:
            monitor.step()
        optimizer.step()
        for parameter in model.parameters():  # What is left of them says nothing.
            parameter.grad.zero_()

    state = [] if by_hand else ["momentum_buffer"]
    kinds = DEFAULT_KINDS if by_hand else [*DEFAULT_KINDS, "update", *state]
    with watch(model, None if by_hand else optimizer, kinds=kinds, every=every) as monitor:
        train_as_one_graph(gpu, step, data, optimizer)
    due = [number for number in range(1, STEPS + 1) if number == 1 or number % every == 0]
    logged, expected = read_scalars(tmp_path), eager_steps(2, state=state)
    firsts = [scalars.pop("model/first") for scalars in logged.values()]
    assert firsts == [data[number - 1, 0, 0, 0].item() for number in due]
    assert_matches(logged, {number: expected[number] for number in due})


def test_a_step_in_torchs_graph_for_any_accelerator(simulated, watch, tmp_path):
    (model, optimizer), data = build(), batches()
    graph, static = torch.accelerator.Graph(), data[:1].clone()
    with watch(model, optimizer):
        train(model, optimizer, data[:2])
        graph.capture_begin()
        train(model, optimizer, static)
        graph.capture_end()
        for batch in data[2:]:
            static.copy_(batch)
            graph.replay()
    assert_matches(read_scalars(tmp_path), eager_steps())


@pytest.mark.parametrize("accumulates", [False, True])
def test_passes_in_one_graph_and_the_update_in_another(gpu, watch, tmp_path, accumulates):
    """Captured with no gradients, a replay overwrites those of the one before, which is dropped."""
    microbatches = 1 + accumulates
    (model, optimizer), data = build(gpu), batches(gpu, microbatches)
    static = data[0, 0].clone()
    with watch(model, optimizer):
        with side_stream():
            train(model, optimizer, data[:1])
        optimizer.zero_grad(set_to_none=not accumulates)
        passes = captured(lambda: loss_of(model, static).backward())
        update = captured(optimizer.step)
        for batch in data[1:]:
            static.fill_(100)
            passes.replay()
            if accumulates:
                optimizer.zero_grad(set_to_none=False)
            for x in batch:
                static.copy_(x)
                passes.replay()
            update.replay()
    assert_matches(read_scalars(tmp_path), eager_steps(microbatches))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_clipping_inside_a_graph(gpu, watch, tmp_path, caplog, reentrant):
    model, optimizer = build(gpu)
    block = model[1].forward
    model[1].forward = lambda x: checkpoint(
        block, x, use_reentrant=reentrant, preserve_rng_state=False
    )

    def step(batch):
        loss_of(model, batch[0]).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        optimizer.step()

    with watch(model, optimizer):
        train_as_one_graph(gpu, step, batches(gpu), optimizer)
    logged = read_scalars(tmp_path)
    unclipped = [scalars.pop("model/weight_grad.unclipped_norm", 0) for scalars in logged.values()]
    assert_matches(logged, eager_steps(clip=0.05))
    assert unclipped[1] > 0.05 and not any(unclipped[2:])
    assert "clipped inside a CUDA graph" in caplog.text


def test_a_loss_scale_that_the_graph_changes(gpu, watch, reports, tmp_path):
    model, optimizer = build(gpu)
    scale = torch.full((), 4.0, device=gpu.where)

    def step(batch):
        (loss_of(model, batch[0]) * scale).backward()
        monitor.capture_grads()
        for parameter in model.parameters():
            parameter.grad /= scale
        optimizer.step()
        scale.mul_(2)

    with watch(model, optimizer, grad_scale=lambda: scale) as monitor:
        train_as_one_graph(gpu, step, batches(gpu), optimizer)
    assert_matches(read_scalars(tmp_path), eager_steps())


def test_histograms_and_observed_tensors(gpu, watch, reports):
    def run(is_graphed):
        model, optimizer = build(gpu)

        def step(batch):
            loss = loss_of(model, batch[0])
            monitor.observe("loss", loss)
            (loss * 2.0**-20).backward()
            optimizer.step()

        reports.clear()
        with watch(model, optimizer, histograms="*", grad_scale=2.0**-4) as monitor:
            if is_graphed:
                train_as_one_graph(gpu, step, batches(gpu), optimizer)
            for batch in () if is_graphed else batches(gpu):
                optimizer.zero_grad()
                step(batch)
        return reports[-1].scalars()

    eager = run(is_graphed=False)
    assert "activation.mean/loss" in eager and eager["activation_grad.underflow_fp16/0"] > 0
    assert run(is_graphed=True) == pytest.approx(eager, rel=1e-4)


def test_an_alert_names_the_layer_and_the_microbatch_inside_a_graph(gpu, watch, reports):
    (model, optimizer), data = build(gpu), batches(gpu, 3)
    data[3, 1, 0, 0] = torch.nan

    def step(batch):
        for x in batch:
            loss_of(model, x).backward()
        optimizer.step()

    with watch(model, optimizer, exclude=["0", "0.*"]):
        train_as_one_graph(gpu, step, data, optimizer)
    alert = next(alert for report in reports for alert in report.alerts)
    assert (alert.step, alert.kind, alert.name, alert.microbatch) == (4, "activation", "1.0", 1)


def test_an_evaluation_that_replays_a_training_graph_is_left_out(gpu, watch, tmp_path):
    model, optimizer = build(gpu)
    with watch(model, optimizer):
        graph_blocks(model, gpu)
        for batch in batches(gpu):
            model.training = False  # The blocks stay as they were graphed, as Megatron's do.
            with torch.no_grad():
                model(batch[0] * torch.nan)
            model.training = True
            train(model, optimizer, [batch])
    assert_matches(read_scalars(tmp_path), eager_steps())
    assert shardscope.load(tmp_path).alerts == ()


def test_a_graph_reads_only_what_is_due_and_outlives_the_monitor(simulated, watch):
    model, optimizer = build()

    def launches_of_a_replay():
        simulated.synchronize()
        before = simulated.launches
        graph.replay()
        simulated.synchronize()
        return simulated.launches - before

    def step(batch):
        loss_of(model, batch[0]).backward()
        optimizer.step()

    with watch(model, optimizer, every={"activation": 7, "*": 9}) as monitor:
        graph = train_as_one_graph(simulated, step, batches(), optimizer)
        assert launches_of_a_replay() == 9
        monitor.flush()
        # Three gradients are those of a container and of its last child.
        assert [launches_of_a_replay() for _ in (8, 9)] == [0, (9 - 3) + 8 + 8]
    del monitor
    gc.collect()
    assert launches_of_a_replay() == 0


def test_without_a_kernel_for_graphs_rows_are_absent_with_a_reason(
    simulated, watch, tmp_path, monkeypatch
):
    monkeypatch.setattr(LateKernel, "is_capturable", False)
    model, optimizer = build()
    with watch(model, optimizer) as monitor:
        graph_blocks(model, simulated)
        train(model, optimizer, batches())

    def is_in_graph(kind, name):
        return kind.startswith("activation") and "." in name

    assert_matches(read_scalars(tmp_path), eager_steps(), without=is_in_graph, stats=DEFAULT_STATS)
    assert "only the Triton kernel" in monitor.explain("1.0")


def test_several_steps_in_one_graph_are_counted_and_logging_goes_on(gpu, watch, reports, caplog):
    (model, optimizer), data = build(gpu), batches(gpu)
    with watch(model, optimizer):
        with side_stream():
            train(model, optimizer, data[:1])
        graph = captured(lambda: train(model, optimizer, data[1:3]))
        graph.replay()
        graph.replay()
        train(model, optimizer, data[:1])
    assert [report.step for report in reports] == [1, 6]
    assert None not in series(reports, "activation.mean/0")
    assert "several steps" in caplog.text


def test_a_capture_that_the_monitor_is_not_told_of_is_left_alone(simulated, watch, reports):
    (model, optimizer), data = build(), batches()
    graph = torch.cuda.CUDAGraph()
    begin, end = graph.capture_begin, graph.capture_end  # As from C++.
    with watch(model, optimizer, strict=False):
        train(model, optimizer, data[:1])
        begin()
        model(data[0, 0])
        end()
        train(model, optimizer, data[:1])
    assert series(reports, "activation.mean/0")[1] is not None


@pytest.mark.parametrize("stub", [None, lambda: None, type("Idle", (), {})])
def test_a_stub_in_place_of_the_graph_class_is_left_alone(watch, tmp_path, monkeypatch, stub):
    monkeypatch.setattr(torch.cuda, "CUDAGraph", stub)
    model, optimizer = build()
    with watch(model, optimizer):
        train(model, optimizer, batches())
    assert_matches(read_scalars(tmp_path), eager_steps())


@pytest.mark.parametrize(
    "call", [(), (None,), (None, None), ((),), ((), None), ((), {}), ((), {}, None), (1, 2, 3, 4)]
)
def test_no_hook_raises_whatever_it_is_called_with(watch, tmp_path, call):
    """TransformerEngine's op fuser calls those of the modules that it replaces."""
    model, optimizer = build()
    kinds = [*DEFAULT_KINDS, "input", "input_grad"]
    with watch(model, optimizer, kinds=kinds, strict=1 not in call):
        for module in model.modules():
            for hook in [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]:
                assert hook(module, *call) is None and hook() is None
        train(model, optimizer, batches())
    assert_matches(read_scalars(tmp_path), eager_steps(inputs=True))
