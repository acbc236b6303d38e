"""``torch.compile`` on a GPU, with and without Inductor's CUDA graphs."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import compile_fx, config, scheduler, utils

from shardscope_hooks import compiled
from support.graphs import batches, build, captured, eager_steps, loss_of
from support.reference import assert_matches, read_scalars


@pytest.fixture(autouse=True)
def _fresh_compiler():
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        config.patch(fx_graph_cache=False),
    ):
        yield
    torch.compiler.reset()


def train(model, optimizer, data):
    for batch in data:
        torch.compiler.cudagraph_mark_step_begin()
        optimizer.zero_grad()
        loss_of(model, batch[0]).backward()
        optimizer.step()


def measured_steps(every):
    return {step: rows for step, rows in eager_steps().items() if step == 1 or step % every == 0}


def graphed(module, example_inputs):
    """As Inductor does: warm up, capture, replay; and start again for other static inputs."""
    graphs = {}

    def is_fixed(value):  # An effect's token, or one of the monitor's handles and tickets.
        return value is None or value.dtype is torch.float64

    def run(*inputs):
        addresses = [own.data_ptr() for own in inputs if own is not None]
        key = tuple(own for own in addresses if own in compiled._by_address)
        if key not in graphs:
            graphs[key] = None
            return module(*inputs)
        if graphs[key] is None:
            fixed, outputs = [x if is_fixed(x) else x.clone() for x in inputs], []
            graphs[key] = captured(lambda: outputs.extend(module(*fixed))), fixed, outputs
        graph, fixed, outputs = graphs[key]
        for target, source in zip(fixed, inputs, strict=True):
            if not is_fixed(source):
                target.data.copy_(source)
        graph.replay()
        return [x if is_fixed(x) else x.clone() for x in outputs]

    return make_boxed_func(run)


@pytest.mark.parametrize("unit", ["model", "blocks"])
def test_graphs_around_compiled_code(simulated, watch, tmp_path, unit):
    model, optimizer = build()
    backend = aot_autograd(fw_compiler=graphed, bw_compiler=graphed)
    with watch(model, optimizer):
        run = torch.compile(model, backend=backend, fullgraph=True) if unit == "model" else model
        for block in model[1:3] if unit == "blocks" else ():
            block.compile(backend=backend, fullgraph=True)
        allocations = len(simulated.memory)
        train(run, optimizer, batches()[:1])
        assert len(simulated.memory) == allocations  # It would be in the graphs' pool.
        train(run, optimizer, batches()[1:2])
        with simulated.in_steps():
            train(run, optimizer, batches()[2:])
    assert_matches(read_scalars(tmp_path), eager_steps())


@pytest.mark.parametrize("unit", ["model", "blocks"])
def test_measured_and_unmeasured_steps_each_replay_their_own_graphs(
    simulated, watch, tmp_path, unit
):
    model, optimizer = build()
    backend = aot_autograd(fw_compiler=graphed, bw_compiler=graphed)
    with watch(model, optimizer, every=2):
        run = torch.compile(model, backend=backend, fullgraph=True) if unit == "model" else model
        for number in (1, 2) if unit == "blocks" else ():
            model[number].forward = torch.compile(model[number].forward, backend=backend)
        train(run, optimizer, batches()[:4])
        simulated.synchronize()
        launches = simulated.launches
        train(run, optimizer, batches()[4:5])
        simulated.synchronize()
        assert simulated.launches == launches
        train(run, optimizer, batches()[5:])
    assert_matches(read_scalars(tmp_path), measured_steps(2))


def test_inductor_finds_nothing_that_would_rule_out_its_graphs(simulated, watch, tmp_path):
    checked = []

    def compile_and_check(module, inputs, **options):
        assert utils.get_first_incompatible_cudagraph_node(module) is None
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        for node in module.graph.nodes:
            if "shardscope" in str(node.target):
                assert "on_device" in str(node.target)
                checked.append(placeholders.index(node.args[0]) in options["static_input_idxs"])
        return compile_fx.compile_fx_inner(module, inputs, **options)

    def backend(module, inputs):
        return compile_fx.compile_fx(module, inputs, inner_compile=compile_and_check)

    model, optimizer = build()
    with watch(model, optimizer):
        train(torch.compile(model, backend=backend, fullgraph=True), optimizer, batches())
    assert checked and all(checked)
    assert_matches(read_scalars(tmp_path), eager_steps())


@torch.library.custom_op("tests::split", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def split(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


split.register_fake(torch.empty_like)
split.register_autograd(lambda context, gradient: split(gradient))


def test_inductor_keeps_the_order_of_a_pass_where_it_splits_its_graphs(
    simulated, watch, tmp_path, monkeypatch
):
    should_partition, verdicts = scheduler.Scheduler.should_partition, set()

    def as_on_a_gpu(self, node):
        with monkeypatch.context() as patch:
            patch.setattr(scheduler.BaseSchedulerNode, "is_gpu", lambda node: True)
            reason = should_partition(self, node)
        verdicts.add(bool(reason))
        return reason

    monkeypatch.setattr(scheduler.Scheduler, "should_partition", as_on_a_gpu)
    model, optimizer = build()
    model[2].register_forward_pre_hook(lambda module, args: split(*args))
    with watch(model, optimizer), config.patch({"triton.cudagraphs": True}):
        train(torch.compile(model, fullgraph=True), optimizer, batches())
    assert verdicts == {False, True}
    assert_matches(read_scalars(tmp_path), eager_steps())


def test_inductor_keeps_the_operators_of_the_host_out_of_its_graphs():
    graph, operators = torch.fx.Graph(), torch.ops.shardscope
    for operator in (operators.observe.default, operators.ticket.default):
        assert utils.is_cudagraph_unsafe_fx_node(graph.call_function(operator))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@pytest.mark.parametrize("gpu", ["cuda"], indirect=True)
@pytest.mark.parametrize("every", [1, 2])
def test_inductor_on_a_real_gpu(gpu, watch, tmp_path, mode, every):
    torch._dynamo.utils.counters.clear()
    model, optimizer = build(gpu)
    with watch(model, optimizer, every=every):
        train(torch.compile(model, mode=mode, fullgraph=True), optimizer, batches(gpu))
    assert_matches(read_scalars(tmp_path), measured_steps(every))
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
