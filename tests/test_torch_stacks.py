"""DTensor, FSDP, pipelining and torch.compile give the one-process numbers, with no ``group=``."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import shardscope
from support.reference import Reference, assert_matches, read_scalars

STEPS, WIDTH, TOKENS, VOCABULARY = 3, 8, 4, 10
STATE_KINDS = ["activation", "activation_grad", "weight", "weight_grad", "update", "exp_avg"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 12)
        self.act, self.down = nn.GELU(), nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, layers=2, gain=True):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleDict({str(number): Block() for number in range(layers)})
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.gain = nn.Parameter(torch.tensor([1.5])) if gain else None  # Some shards are empty.

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        x = x if self.gain is None else x * self.gain
        for layer in self.layers.values():
            x = layer(x)
        return self.head(x) if self.head else x


def batch(step, index):
    generator = torch.Generator().manual_seed(100 * step + index)
    return torch.randint(VOCABULARY, (2, 2, TOKENS), generator=generator)


def loss_of(logits, targets):
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01, eps=1e-3, foreach=False)


@functools.cache
def reference(microbatches, state=(), loss_factor=1, **shape):
    net = Net(**shape).double()
    expected, optimizer = Reference(net), adam(net.parameters())
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        for index in range(microbatches):
            tokens, targets = batch(step, index)
            (loss_of(net(tokens), targets) * loss_factor / microbatches).backward()
        expected.step(optimizer, state)
    return expected.steps


def train(logdir, model, optimizer=None, *, replica=0, microbatches=1, steps=STEPS, **options):
    optimizer = optimizer or adam(model.parameters())
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True, **options) as monitor:
        for step in range(1, steps + 1):
            optimizer.zero_grad()
            for index in range(microbatches):
                if hasattr(model, "set_requires_gradient_sync"):
                    model.set_requires_gradient_sync(index == microbatches - 1)
                tokens, targets = batch(step, replica * microbatches + index)
                (loss_of(model(tokens), targets) / microbatches).backward()
            optimizer.step()
            with torch.no_grad():  # This leaves FSDP2's root unsharded.
                model.eval()(tokens)
            model.train()
    return monitor.explain()


def split_tensors(net, mesh, local=True, sequence=False):
    stream = Shard(1) if sequence else Replicate()
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=stream),
        "layers.*.up": ColwiseParallel(input_layouts=stream, use_local_output=local),
        "layers.*.down": RowwiseParallel(output_layouts=stream),
        "head": ColwiseParallel(input_layouts=stream, output_layouts=Replicate()),
    }
    if sequence:
        plan["layers.*.norm"] = SequenceParallel(use_local_output=local)
    return parallelize_module(net, mesh, plan)


def shard_fully(net, **settings):
    for layer in net.layers.values():
        fully_shard(layer, **settings)
    return fully_shard(net, **settings)


def tensor_parallel(logdir, **settings):
    return train(logdir, split_tensors(Net(gain=False), init_device_mesh("cpu", (2,)), **settings))


@pytest.mark.parametrize("local", [True, False])
def test_dtensor_tensor_parallelism(ranks, tmp_path, local):
    outcome = ranks(2, tensor_parallel, tmp_path, local=local)[0]
    assert_matches(read_scalars(tmp_path), reference(1, gain=False))
    assert "DTensor placements" in outcome.value and not outcome.warnings


@pytest.mark.parametrize("local", [True, False])
def test_the_norms_partial_gradients_are_added_up(ranks, tmp_path, local):
    outcome = ranks(2, tensor_parallel, tmp_path, local=local, sequence=True)[0]
    assert_matches(read_scalars(tmp_path), reference(1, gain=False))
    assert "tp: partial, and added up" in outcome.value and not outcome.warnings


class Clamping(nn.Module):
    """It edits its child's output in place, which changes nothing until the third step."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.child = nn.Linear(WIDTH, WIDTH)

    def forward(self, step):
        x = torch.linspace(-1, 1, 6 * WIDTH).view(2, 3, WIDTH) * (100 if step >= 3 else 1)
        return self.child(x).clamp_(max=5)


def clamp_in_place(logdir):
    net, mesh = Clamping(), init_device_mesh("cpu", (2,))
    parallelize_module(net, mesh, {"child": ColwiseParallel(use_local_output=False)})
    optimizer = torch.optim.SGD(net.parameters(), 0.0)
    with shardscope.watch(net, optimizer, logdir=logdir, strict=True) as monitor:
        for step in (1, 2, 3, 4):
            optimizer.zero_grad()
            net(step).full_tensor().square().sum().backward()
            optimizer.step()
            monitor.flush()


def test_a_dtensor_that_its_parent_clamps_in_place(ranks, tmp_path):
    ranks(2, clamp_in_place, tmp_path)
    net = Clamping()
    expected, optimizer = Reference(net), torch.optim.SGD(net.parameters(), 0.0)
    for step in (1, 2, 3, 4):
        optimizer.zero_grad()
        net(step).square().sum().backward()
        expected.step(optimizer)
    logged = read_scalars(tmp_path)
    assert_matches(logged, expected.steps)
    assert logged[3]["activation.max/(root)"] == 5 < logged[3]["activation.max/child"]


def saving_reduce_scatters(logdir, watched):
    """As torchtitan does by default."""
    net = split_tensors(Net(gain=False), init_device_mesh("cpu", (2,)), sequence=True)
    saved = [torch.ops._c10d_functional.reduce_scatter_tensor.default, torch.ops.aten.addmm.default]
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)
    for key, layer in net.layers.items():
        net.layers[key] = checkpoint_wrapper(layer, context_fn=contexts)
    optimizer = adam(net.parameters())
    if watched:
        shardscope.watch(net, optimizer, logdir=logdir, strict=True)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        tokens, targets = batch(step, 0)
        loss_of(net(tokens), targets).backward()
        optimizer.step()
    return [parameter.detach().to_local() for parameter in net.parameters()]


def test_selective_checkpointing_that_saves_a_collective_trains_bitwise_the_same(ranks, tmp_path):
    watched, bare = (ranks(2, saving_reduce_scatters, tmp_path, on) for on in (True, False))
    for one, other in zip(watched, bare, strict=True):
        torch.testing.assert_close(one.value, other.value, rtol=0, atol=0)
    assert_matches(read_scalars(tmp_path), reference(1, gain=False))


def with_loss_parallel(logdir):
    net = parallelize_module(
        Net(), init_device_mesh("cpu", (2,)), {"head": ColwiseParallel(use_local_output=False)}
    )
    with loss_parallel():
        train(logdir, net)


def test_loss_parallel(ranks, tmp_path):
    ranks(2, with_loss_parallel, tmp_path)
    assert_matches(read_scalars(tmp_path), reference(1))


def fsdp2(
    logdir, shape, names, microbatches=1, summed=False, steps=STEPS, options=None, **settings
):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    net = Net(gain="tp" not in names)
    if "tp" in names:
        split_tensors(net, mesh["tp"], sequence=True)
    shard_fully(net, mesh=mesh[tuple(name for name in names if name != "tp")], **settings)
    for module in [*net.layers.values(), net] if summed else ():
        module.set_gradient_divide_factor(1.0)
        module.set_force_sum_reduction_for_comms(True)
    replica = dist.get_rank() // (2 if "tp" in names else 1)
    return train(
        logdir, net, replica=replica, microbatches=microbatches, steps=steps, **options or {}
    )


@pytest.mark.parametrize(
    ("shape", "names", "microbatches"),
    [
        ((3,), ("dp",), 2),
        ((2, 2), ("dp_replicate", "dp_shard"), 1),
        ((2, 2), ("x", "y"), 1),
        ((2, 2), ("dp", "tp"), 2),
    ],
    ids=str,
)
def test_fsdp2(ranks, tmp_path, shape, names, microbatches):
    size, options = shape[0] * (2 if len(shape) > 1 else 1), {"kinds": STATE_KINDS}
    outcomes = ranks(size, fsdp2, tmp_path, shape, names, microbatches, options=options)
    replicas = size // (2 if "tp" in names else 1)
    expected = reference(replicas * microbatches, ("exp_avg",), gain="tp" not in names)
    assert_matches(read_scalars(tmp_path), expected)
    assert not any(outcome.warnings for outcome in outcomes)


def test_fsdp2_says_that_it_adds_gradients(ranks, tmp_path):
    ranks(2, fsdp2, tmp_path, (2,), ("dp",), summed=True)
    assert_matches(read_scalars(tmp_path), reference(2, loss_factor=2))


def test_fsdp2_with_mixed_precision(ranks, tmp_path):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ranks(2, fsdp2, tmp_path, (2,), ("dp",), steps=1, mp_policy=policy)
    assert_matches(read_scalars(tmp_path), {1: reference(2)[1]}, tolerance=2**-5)


def fsdp1(logdir, use_orig_params):
    model = FullyShardedDataParallel(
        Net(),
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        use_orig_params=use_orig_params,
        device_id=torch.device("cpu"),
    )
    return train(logdir, model, replica=dist.get_rank())


def test_fsdp1(ranks, tmp_path):
    assert not ranks(3, fsdp1, tmp_path, True)[0].warnings
    assert_matches(read_scalars(tmp_path), reference(3))


def test_fsdp1_with_flat_parameters_logs_activations_and_says_why_not_weights(ranks, tmp_path):
    [warning] = ranks(2, fsdp1, tmp_path, False)[0].warnings
    assert "use_orig_params=True" in warning
    assert_matches(read_scalars(tmp_path), reference(2), without=lambda kind, _: "weight" in kind)


def zero(logdir):
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01, eps=1e-3)
    train(logdir, model, optimizer, replica=dist.get_rank(), kinds=STATE_KINDS)


def test_zero_redundancy_optimizer(ranks, tmp_path):
    ranks(2, zero, tmp_path)
    assert_matches(read_scalars(tmp_path), reference(2, ("exp_avg",)))


def on_a_strange_mesh(logdir):
    net, mesh = Net(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("rows", "columns"))
    whole = torch.tensor([[3.0], [4.0]])
    net.twice = nn.Parameter(distribute_tensor(whole, mesh, [Shard(0), Replicate()]))
    net.terms = nn.Parameter(DTensor.from_local(whole, mesh, [Shard(0), Partial()]))
    return train(logdir, net)


def test_a_mesh_may_mix_placements_on_the_tensor_parallel_axis(ranks, tmp_path):
    outcome = ranks(4, on_a_strange_mesh, tmp_path)[0]
    [warning] = outcome.warnings
    assert "weight terms" in warning and "partial sum" in warning
    logged = read_scalars(tmp_path)[1]
    assert "weight.norm/terms" not in logged and logged["weight.norm/twice"] == 5
    assert "tp: sharded, with 2 distinct shards" in outcome.value


def with_a_batch_that_is_a_dtensor(logdir):
    net, mesh = Block(), init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
    whole, x = copy.deepcopy(net), torch.randn(4, WIDTH)
    expected = Reference(whole)
    whole(x).square().mean().backward()
    expected.step(adam(whole.parameters()))

    distribute_module(net, mesh)
    with shardscope.watch(net, logdir=logdir, strict=True) as monitor:
        net(distribute_tensor(x, mesh, [Shard(0)])).square().mean().backward()
        monitor.step()
    return expected.steps


def test_a_batch_that_is_a_dtensor_has_the_global_losss_gradients(ranks, tmp_path):
    outcome = ranks(2, with_a_batch_that_is_a_dtensor, tmp_path)[0]
    assert_matches(
        read_scalars(tmp_path), outcome.value, without=lambda kind, _: kind == "weight_grad"
    )
    assert "partial sum" in outcome.warnings[0]


def stage_module(number, count):
    net = Net(layers=4)
    for key in list(net.layers):
        if int(key) * count // 4 != number:
            del net.layers[key]
    if number > 0:
        net.embed = net.gain = None
    if number < count - 1:
        net.head = None
    return net


def pipeline(logdir, schedule_name, numbers, given, fsdp=False, shard=shard_fully):
    mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
    own, count = numbers[mesh["pp"].get_local_rank()], sum(map(len, numbers))
    parts = [stage_module(number, count) for number in own]
    for part in parts if fsdp else ():
        shard(part, mesh=mesh["dp"])
    stages = [
        pipelining.PipelineStage(
            part, number, count, torch.device("cpu"), group=mesh["pp"].get_group()
        )
        for part, number in zip(parts, own, strict=True)
    ]
    schedule = getattr(pipelining, schedule_name)(stages if count > 2 else stages[0], 4, loss_of)
    optimizers = [adam(part.parameters()) for part in parts]
    model = {
        "schedule": schedule,
        "stages": stages,
        "modules": parts,
        "container": nn.ModuleList(parts),
        "reversed modules": parts[::-1],
    }[given]
    before = dict(vars(pipelining.stage._PipelineStageBase))
    with shardscope.watch(model, optimizers, logdir=logdir, strict=True):
        for step in range(1, STEPS + 1):
            first = 4 * mesh["dp"].get_local_rank()
            tokens, targets = torch.cat([batch(step, first + index) for index in range(4)], dim=1)
            schedule.step(*([tokens] if 0 in own else []), target=targets)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert vars(pipelining.stage._PipelineStageBase) == before
    assert not any("scale_grads" in vars(stage) for stage in stages)


PLAIN, INTERLEAVED, V_SHAPED = [[0], [1]], [[0, 2], [1, 3]], [[0, 3], [1, 2]]


@pytest.mark.parametrize(
    ("size", "schedule", "numbers", "given"),
    [
        (2, "ScheduleGPipe", PLAIN, "modules"),
        (2, "Schedule1F1B", PLAIN, "modules"),
        (2, "Schedule1F1B", PLAIN, "schedule"),
        (4, "Schedule1F1B", PLAIN, "modules"),
        (2, "ScheduleInterleaved1F1B", INTERLEAVED, "modules"),
        (2, "ScheduleInterleaved1F1B", INTERLEAVED, "stages"),
        (2, "ScheduleInterleavedZeroBubble", INTERLEAVED, "modules"),
        (2, "ScheduleZBVZeroBubble", V_SHAPED, "modules"),
        (2, "ScheduleZBVZeroBubble", V_SHAPED, "schedule"),
        (4, "ScheduleInterleaved1F1B", INTERLEAVED, "modules"),
    ],
    ids=str,
)
def test_pipelining(ranks, tmp_path, size, schedule, numbers, given):
    outcomes = ranks(size, pipeline, tmp_path, schedule, numbers, given, fsdp=size > 2)
    assert_matches(read_scalars(tmp_path), reference(2 * size, layers=4))
    assert not any(outcome.warnings for outcome in outcomes)


def test_a_v_schedule_over_fsdp(ranks, tmp_path):
    # Each stage is one FSDP unit: with nested units, torch gives the last layer no gradient.
    arguments = "ScheduleZBVZeroBubble", V_SHAPED, "schedule"
    outcomes = ranks(4, pipeline, tmp_path, *arguments, fsdp=True, shard=fully_shard)
    assert_matches(read_scalars(tmp_path), reference(8, layers=4))
    assert not any(outcome.warnings for outcome in outcomes)


@pytest.mark.parametrize(
    ("size", "schedule", "numbers", "given"),
    [
        (4, "ScheduleZBVZeroBubble", V_SHAPED, "modules"),
        (2, "Schedule1F1B", PLAIN, "container"),
        (4, "ScheduleInterleaved1F1B", INTERLEAVED, "reversed modules"),
    ],
    ids=str,
)
def test_modules_that_cannot_be_placed_in_their_pipeline_get_no_numbers_and_one_message(
    ranks, tmp_path, size, schedule, numbers, given
):
    outcomes = ranks(size, pipeline, tmp_path, schedule, numbers, given, fsdp=size > 2)
    assert not read_scalars(tmp_path)
    for outcome in outcomes:
        [warning] = outcome.warnings
        assert "pass watch() the schedule or its PipelineStages" in warning


def compiled(logdir, backend, by_block=False, checkpointing=False, parallel=False, **options):
    counter, net = CompileCounterWithBackend(backend), Net(gain=False)
    if parallel:
        plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
        mesh = init_device_mesh("cpu", (2,))
        for layer in net.layers.values():
            parallelize_module(layer, mesh, plan)
    for key, layer in net.layers.items():
        layer = checkpoint_wrapper(layer) if checkpointing else layer
        net.layers[key] = (
            torch.compile(layer, backend=counter, fullgraph=True) if by_block else layer
        )
    model = net if by_block else torch.compile(net, backend=counter, fullgraph=True)
    train(logdir, model, **options)
    return counter.frame_count


@pytest.mark.parametrize(
    ("size", "settings"),
    [
        (1, {"backend": "aot_eager"}),
        (1, {"backend": "aot_eager", "by_block": True}),
        (1, {"backend": "aot_eager", "by_block": True, "checkpointing": True}),
        (2, {"backend": "aot_eager", "by_block": True, "parallel": True}),
        (1, {"backend": "aot_eager", "checkpointing": True}),
        (1, {"backend": "inductor", "checkpointing": True}),
    ],
    ids=str,
)
def test_compiled_models_give_eager_values_from_graphs_that_blocks_share(
    ranks, tmp_path, size, settings
):
    outcome = ranks(size, compiled, tmp_path, every=3, **settings)[0]
    expected = reference(1, gain=False)
    assert_matches(read_scalars(tmp_path), {step: expected[step] for step in (1, 3)})
    assert outcome.value == 3  # For measured steps, other steps and evaluation, whatever the block.
    assert not outcome.warnings


def compiled_and_run_first(logdir):
    model = torch.compile(Net(), backend="aot_eager", fullgraph=True)
    model(batch(0, 0)[0]).sum().backward()
    train(logdir, model)


def test_a_model_that_was_compiled_before_watch_is_never_silently_empty(ranks, tmp_path):
    warnings = ranks(1, compiled_and_run_first, tmp_path)[0].warnings
    watched = "activation.norm/layers.0" in read_scalars(tmp_path)[1]
    assert watched or any("compiled and run before watch()" in warning for warning in warnings)


def observe_when_compiled(logdir):
    class Observing(nn.Sequential):
        def forward(self, x):
            doubled = 2 * super().forward(x)
            self.monitor.observe("doubled", doubled, "replicated")
            return 5 * doubled

    model = Observing(nn.Linear(1, 2), nn.ReLU(inplace=True))
    model[0].weight.data, model[0].bias.data = torch.tensor([[-1.0], [2.0]]), torch.zeros(2)
    optimizer = adam(model.parameters())
    with shardscope.watch(model, optimizer, logdir=logdir, strict=True) as model.monitor:
        run = torch.compile(model, backend="aot_eager", fullgraph=True)
        run(torch.ones(1, 1, 1)).sum().backward()
        torch.compile(optimizer.step, backend="eager")()


def test_observe_in_place_operations_and_the_optimizer_work_when_compiled(ranks, tmp_path):
    ranks(1, observe_when_compiled, tmp_path)
    logged = read_scalars(tmp_path)[1]
    assert (logged["activation.max/doubled"], logged["activation_grad.mean/doubled"]) == (4, 5)
    assert (logged["activation_grad.min/0"], logged["activation_grad.max/0"]) == (0, 10)


def stages_that_pass_nothing_on(logdir):
    stage = stage_module(dist.get_rank(), 2)
    with shardscope.watch(stage, logdir=logdir) as monitor:
        stage(torch.randn(2, WIDTH) if dist.get_rank() else batch(1, 0)[0]).sum().backward()
        monitor.step()


def test_stages_in_an_unknown_order_lose_only_the_rows_that_depend_on_it(ranks, tmp_path):
    [warning] = ranks(2, stages_that_pass_nothing_on, tmp_path)[0].warnings
    assert "group=shardscope.ProcessGroup(pp_degree=2)" in warning
    logged = read_scalars(tmp_path)[1]
    assert "activation.norm/(root)" not in logged and "activation.norm/layers.3" in logged
    weights = torch.cat([own.detach().flatten() for own in Net(layers=4).parameters()])
    assert logged["model/weight.norm"] == pytest.approx(float(weights.norm()))


def clip_when_compiled(logdir):
    model = Net()
    optimizer = adam(model.parameters())

    def clip():
        return nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    with shardscope.watch(model, optimizer, logdir=logdir, strict=True):
        model(batch(1, 0)[0]).sum().backward()
        torch.compile(clip, backend="eager", fullgraph=True)()
        optimizer.step()


def test_clipping_still_compiles(ranks, tmp_path):
    assert not ranks(1, clip_when_compiled, tmp_path)[0].warnings
    assert read_scalars(tmp_path)[1]["model/weight_grad.norm"] == pytest.approx(0.01)
