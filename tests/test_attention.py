"""The kinds ``attention_logit`` and ``attention_entropy``, in plain PyTorch models."""

import copy
import gc
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_before_watch
from torch.utils.checkpoint import checkpoint

import shardscope
from support.attention import ATTENTION, STATS, Decoder, causal, expected_of, per_query, products
from support.jobs import HEAD_WIDTH, Job
from support.reference import FORMULAS, assert_matches, read_statistics


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, queries, keys):
        return self.function(queries * self.weight, keys)


class SelfAttention(Calls):
    pass


@pytest.fixture
def logged(watch, reports):
    """The scalars of one step of a module that calls a function of the queries and keys."""

    def run(function, queries, keys, module=Calls, **options):
        model = nn.ModuleDict({"layer": module(function)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        with watch(model, optimizer, **{"kinds": ATTENTION, "stats": STATS} | options):
            model["layer"](queries, keys).sum().backward()
            optimizer.step()
        return reports[-1].scalars()

    return run


def assert_logged(scalars, logits, name="layer"):
    for kind, values in zip(ATTENTION, per_query(logits), strict=True):
        for stat in STATS:
            expected = pytest.approx(float(FORMULAS[stat](values)), rel=1e-5, abs=1e-6)
            assert scalars[f"{kind}.{stat}/{name}"] == expected, (kind, stat)


def fused(**options):
    return lambda queries, keys: imported_before_watch(queries, keys, keys, **options)


def by_softmax(queries, keys):
    return causal(queries @ keys.mT).softmax(dim=-1) @ keys


@pytest.mark.parametrize("function", [fused(is_causal=True), by_softmax])
@pytest.mark.parametrize(("queries", "largest"), [([1, 1], [2, 9]), ([5, 1], [10, 9])])
def test_a_masked_logit_does_not_count(logged, function, queries, largest):
    queries, keys = (torch.tensor(own).float().view(1, 1, 2, 1) for own in (queries, [2, 9]))
    scalars = logged(function, queries, keys)
    assert scalars["attention_logit.max/layer"] == max(largest)
    assert scalars["attention_logit.min/layer"] == min(largest)
    assert scalars["attention_entropy.min/layer"] == 0
    second = math.log(1 + math.exp(-7)) + 7 / (1 + math.exp(7))
    assert scalars["attention_entropy.max/layer"] == pytest.approx(second, rel=1e-4)


def test_scale_grouped_queries_dropout_and_a_mask_that_hides_whole_queries(logged):
    queries, keys = torch.randn(2, 4, 6, 8), torch.randn(2, 2, 6, 8)
    is_token = torch.arange(6) >= torch.tensor([[0], [2]])
    is_shown = is_token[:, None, None, :] & torch.ones(6, 6, dtype=torch.bool).tril()
    function = fused(attn_mask=is_shown, scale=0.9, enable_gqa=True, dropout_p=0.5)
    scalars = logged(function, queries, keys, histograms="*", stats=[*STATS, "std"])
    logits = products(queries, keys, 0.9).masked_fill(~is_shown, -math.inf)
    assert_logged(scalars, logits)
    assert scalars["attention_logit.count/layer"] == 4 * (6 + 4)
    spread = per_query(logits)[1].std(correction=0)
    assert scalars["attention_entropy.std/layer"] == pytest.approx(float(spread), rel=1e-5)
    assert scalars["attention_logit.overflow_fp16/layer"] == 0


def test_a_bias_object_that_torch_recognises_by_the_functions_identity(logged):
    queries, keys = torch.randn(1, 2, 3, 4), torch.randn(1, 2, 5, 4)
    scalars = logged(fused(attn_mask=causal_lower_right(3, 5)), queries, keys)
    is_later = torch.ones(3, 5, dtype=torch.bool).triu(3)
    assert_logged(scalars, products(queries, keys).masked_fill(is_later, -math.inf))


def test_autocast_rounds_the_queries_and_keys_first(logged):
    queries, keys = torch.randn(2, 1, 2, 5, 4)
    with torch.autocast("cpu"):
        scalars = logged(fused(), queries, keys)
    assert_logged(scalars, products(queries.bfloat16(), keys.bfloat16()))


def test_each_call_of_a_module_has_a_row_and_the_unfused_backend_counts_once(logged):
    queries, keys = torch.randn(2, 1, 2, 5, 4)
    with sdpa_kernel(SDPBackend.MATH):
        scalars = logged(lambda q, k: fused()(q, k) + fused()(k, q), queries, keys, SelfAttention)
    assert_logged(scalars, products(queries, keys))
    assert_logged(scalars, products(keys, queries), "layer:1")
    assert "attention_logit.max/layer:2" not in scalars


@pytest.mark.parametrize("need_weights", [False, True])
def test_torchs_own_multihead_attention(watch, reports, need_weights):
    model = nn.ModuleDict({"layer": nn.MultiheadAttention(8, 2, batch_first=True)})
    layer, x = model["layer"], torch.randn(3, 5, 8)
    is_padding = torch.arange(5) >= torch.tensor([[5], [3], [1]])
    with watch(model, kinds=ATTENTION, stats=STATS) as monitor:
        layer(x, x, x, key_padding_mask=is_padding, need_weights=need_weights)
        monitor.step()
    projected = F.linear(x, layer.in_proj_weight, layer.in_proj_bias)
    queries, keys, _ = projected.view(3, 5, 3, 2, 4).permute(2, 0, 3, 1, 4)
    logits = products(queries, keys).masked_fill(is_padding[:, None, None], -math.inf)
    assert_logged(reports[0].scalars(), logits)


def test_a_softmax_that_the_model_takes_for_a_metric_of_its_own_gets_no_row(logged):
    def with_metric(queries, keys):
        with torch.no_grad():
            (2 * queries @ keys.mT).softmax(dim=-1)
        return fused()(queries, keys)

    queries, keys = torch.randn(2, 1, 2, 5, 4)
    assert_logged(logged(with_metric, queries, keys, SelfAttention), products(queries, keys))


class LinearAttention(Calls):
    pass


class PostAttention(Calls):
    pass


@pytest.mark.parametrize(
    ("module", "function"),
    [
        (Calls, lambda x, y: (x @ y[:, :3].mT).softmax(dim=-1)),
        (Calls, lambda x, y: (F.linear(x, y[0]) + 1).softmax(dim=-1)),  # Square by chance.
        (LinearAttention, lambda x, y: x.softmax(dim=-1) @ (y.mT @ y)),
        (PostAttention, lambda x, y: x.softmax(dim=-1)),
    ],
)
def test_a_softmax_that_is_no_attention_gets_no_row(logged, tmp_path, caplog, module, function):
    logged(function, *torch.randn(2, 3, 5, 4), module)
    assert not any(row.kind in ATTENTION for row in shardscope.load(tmp_path).rows)
    assert "the first step has no row of attention_logit" in caplog.text


def test_a_gates_softmax_within_an_attention_module_gets_no_row(logged):
    def gated(queries, keys):
        scores, _ = F.linear(queries, torch.ones(8, 4)).chunk(2, dim=-1)
        return (scores / 2).softmax(dim=-1) * fused()(queries, keys)

    queries, keys = torch.randn(2, 1, 2, 5, 4)
    assert_logged(logged(gated, queries, keys, SelfAttention), products(queries, keys))


@pytest.mark.parametrize("is_recomputed", [False, True])
def test_a_single_head_in_a_module_of_any_name(logged, is_recomputed):
    def recomputed(queries, keys):
        return checkpoint(by_softmax, queries, keys, use_reentrant=True)

    queries, keys = torch.randn(2, 3, 5, 4)
    scalars = logged(recomputed if is_recomputed else by_softmax, queries, keys)
    assert_logged(scalars, causal(products(queries[:, None], keys[:, None], 1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fill", [-1e4, -5e4, -1e6, -1e9])
def test_a_query_whose_logits_are_all_filled_has_no_value(logged, dtype, fill):
    def filled(logits, is_hidden):
        return logits.to(dtype).masked_fill(is_hidden, fill).softmax(dim=-1)

    logits = torch.tensor([[[[1.0, 2.0], [-24576.0, -32768.0]]]])
    scalars = logged(filled, logits, torch.tensor([[True], [False]]))
    assert scalars["attention_logit.count/layer"] == 1
    assert scalars["attention_logit.max/layer"] == -24576


def shifted(queries, keys):
    logits = queries @ keys.mT
    return (logits - logits.amax(dim=-1, keepdim=True)).softmax(dim=-1)


def jagged(queries, keys):
    nested = torch.nested.as_nested_tensor(list(queries.transpose(1, 2)), layout=torch.jagged)
    return fused()(*[nested.transpose(1, 2)] * 2).values()


def test_logits_whose_largest_the_model_has_subtracted_are_left_out(logged, tmp_path):
    queries, keys = torch.randn(2, 1, 2, 5, 4)
    scalars = logged(shifted, queries, keys, SelfAttention)
    assert "attention_logit.max/layer" not in scalars
    assert "subtracts that" in shardscope.load(tmp_path).rows[0].reason
    entropies = per_query(products(queries, keys, 1))[1]
    assert scalars["attention_entropy.mean/layer"] == pytest.approx(
        float(entropies.mean()), rel=1e-5
    )


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("function", [torch.mul, jagged])
def test_attention_that_is_not_seen_is_absent_with_a_reason(logged, tmp_path, caplog, function):
    scalars = logged(function, *torch.randn(2, 2, 2, 5, 8), SelfAttention)
    assert not any("attention" in tag for tag in scalars)
    [row] = shardscope.load(tmp_path, kinds="attention_logit").rows
    assert row.name == "layer" and row.reason and row.reason in caplog.text


TOKENS = torch.randint(16, (3, 4, 2, 6), generator=torch.Generator().manual_seed(0))
"""By step, microbatch, sequence and position."""


def train(model, optimizer, batches=TOKENS, forward=None):
    forward = model if forward is None else forward
    for step in batches:
        optimizer.zero_grad()
        for tokens in step:
            (forward(tokens).square().mean() / len(step)).backward()
        optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def expected_steps(model):
    return expected_of(model, train)


@pytest.mark.parametrize("kinds", [ATTENTION, ["attention_entropy"]])
def test_only_the_passes_of_the_update_count_at_the_steps_that_are_due(watch, tmp_path, kinds):
    model = Decoder()
    steps, optimizer = expected_steps(Decoder()), sgd(model)
    with watch(model, optimizer, kinds=[*kinds, "weight"], every={kinds[0]: 3, kinds[-1]: 3}):
        for step in TOKENS:
            with torch.no_grad():
                model(step[0] // 2)
                model.eval()(step[0] // 3)
            model.train()(step[0] // 4).sum().backward()
            train(model, optimizer, [step])
    logged = read_statistics(tmp_path)
    assert not any("attention_" in tag for tag in logged.pop(2))
    for step in logged.values():
        for tag in [tag for tag in step if "weight." in tag]:
            del step[tag]
    assert_matches(logged, {1: steps[1], 3: steps[3]}, without=lambda kind, _: kind not in kinds)


@pytest.mark.parametrize("skipped", [False, True], ids=["whole", "without the embedding"])
def test_only_the_passes_of_the_update_count_if_the_root_is_never_called(watch, tmp_path, skipped):
    model = nn.ModuleDict(Decoder().named_children())
    optimizer = sgd(model)

    def forward(tokens, skips_embedding=False):
        x = torch.randn(2, 6, 8) if skips_embedding else model.embed(tokens)
        return nn.Sequential(*model.blocks)(x)

    with watch(model, optimizer, kinds=ATTENTION, stats=STATS):
        for step in TOKENS:
            with torch.no_grad():
                forward(step[0] // 2, skipped)
            forward(step[0] // 4, skipped).sum().backward()
            forward(step[0] // 3, skipped)
            train(model, optimizer, [step], forward)
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace")
def test_tracing_the_model_counts_nothing(watch, tmp_path):
    model = Decoder()
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, stats=STATS):
        torch.jit.trace(model, TOKENS[0, 0] // 2, check_trace=False)
        train(model, optimizer)
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)


def checkpointed(use_reentrant):
    def run(block, x):
        return checkpoint(block, x, use_reentrant=use_reentrant)

    return run


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recomputed_attention_counts_once(watch, tmp_path, use_reentrant, is_fused):
    model = Decoder(is_fused=is_fused, run_block=checkpointed(use_reentrant))
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, stats=STATS):
        train(model, optimizer)
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)


@pytest.mark.parametrize("is_fused", [True, False])
def test_training_with_dropout_and_recomputation_is_bitwise_the_same(watch, is_fused):
    bare, watched = (Decoder(0.3, is_fused, checkpointed(False)) for _ in range(2))
    torch.manual_seed(1)
    train(bare, sgd(bare))
    state, optimizer = torch.get_rng_state(), sgd(watched)
    torch.manual_seed(1)
    with watch(watched, optimizer, kinds=ATTENTION):
        train(watched, optimizer)
    torch.testing.assert_close(watched.state_dict(), bare.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def is_intercepted():
    operator = torch.ops.aten.scaled_dot_product_attention.default
    return operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.AutogradCPU)


def test_monitors_and_copies_do_not_see_each_other_and_the_last_to_close_cleans_up(tmp_path):
    gc.collect()
    models = {name: Decoder() for name in ("one", "other")}
    optimizers = {name: sgd(model) for name, model in models.items()}
    monitors = [
        shardscope.watch(model, optimizers[name], logdir=tmp_path / name, kinds=ATTENTION)
        for name, model in models.items()
    ]
    average = copy.deepcopy(models["one"])
    for name, monitor in zip(models, monitors, strict=True):
        assert is_intercepted()
        average(TOKENS[0, 0])
        train(models[name], optimizers[name])
        monitor.close()
        assert_matches(read_statistics(tmp_path / name), expected_steps(Decoder()))
    assert not is_intercepted()
    assert "shardscope" not in torch.compiler.config.cache_key_tag


def test_a_pass_that_raises_leaves_later_names_right(watch, tmp_path):
    model = Decoder()
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, exclude="blocks.0.*"):
        with pytest.raises(RuntimeError):
            model.blocks[1].attention(torch.randn(2, 6, 3))
        train(model, optimizer)
    steps = expected_steps(Decoder())
    assert_matches(read_statistics(tmp_path), steps, without=lambda _, name: ".0." in name)


def test_a_model_that_raises_is_not_taken_to_be_running_still(watch, tmp_path):
    model = nn.ModuleDict({"policy": Decoder()})
    with watch(model, kinds=ATTENTION) as monitor:
        model.policy.run_block = lambda block, x: block(x[..., :3])
        with pytest.raises(RuntimeError):
            model.policy(TOKENS[0, 0])
        torch.randn(2, 6, 16).softmax(dim=-1)
        monitor.step()
    assert not any(row.kind in ATTENTION for row in shardscope.load(tmp_path).rows)


def split_over_ranks(logdir, tp, is_fused, plan):
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    model = Decoder(is_fused=is_fused)
    styles = {"proj": RowwiseParallel()}
    for name in ("query", "key", "value"):
        styles[name] = ColwiseParallel(use_local_output=plan != "as DTensors")
    for block in model.blocks:
        if plan == "only the MLP":
            parallelize_module(block.mlp, mesh["tp"], {"0": ColwiseParallel(), "2": styles["proj"]})
        else:
            parallelize_module(block.attention, mesh["tp"], styles)
    if mesh["dp"].size() > 1:
        torch.distributed.fsdp.fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    with shardscope.watch(model, optimizer, logdir=logdir, kinds=ATTENTION, stats=STATS):
        train(model, optimizer, TOKENS[:, mesh["dp"].get_local_rank() :: mesh["dp"].size()])


@pytest.mark.parametrize(
    ("size", "is_fused", "plan"),
    [(4, True, "local heads"), (2, False, "as DTensors"), (2, True, "only the MLP")],
)
def test_heads_that_are_split_or_replicated(ranks, tmp_path, size, is_fused, plan):
    outcomes = ranks(size, split_over_ranks, tmp_path, 2, is_fused, plan)
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)
    assert not outcomes[0].warnings


def with_hand_written_shards(logdir):
    """Nothing declares the layout, so it is found from the first step."""
    job = type("Short", (Job,), {"stack": "tp", "options": {"kinds": ATTENTION, "stats": STATS}})()
    heads = []
    job.gpt.layers[1].qkv.register_forward_hook(lambda _, args, output: heads.append(output))
    job.train(logdir, until=1)
    queries, keys, _ = heads[0].unflatten(-1, (-1, 3, HEAD_WIDTH)).permute(3, 0, 2, 1, 4)
    return causal(products(queries, keys))


def test_hand_written_tensor_and_data_parallelism(ranks, tmp_path):
    outcomes = ranks(4, with_hand_written_shards, tmp_path)
    logits = torch.cat([outcome.value for outcome in outcomes])
    assert_logged(read_statistics(tmp_path)[1], logits, "layers.1")


def split_sequences(logdir, as_dtensors):
    parts = torch.randn(2, 1, 2, 6, 4)
    if as_dtensors:
        mesh = init_device_mesh("cpu", (2,))
        parts = [distribute_tensor(part, mesh, [Shard(2)]) for part in parts]
    model = SelfAttention(None)
    model.forward = lambda queries, keys: (queries @ keys.mT).softmax(dim=-1)
    group = shardscope.ProcessGroup(cp_degree=2)
    with shardscope.watch(model, logdir=logdir, group=group, kinds=ATTENTION) as monitor:
        model(*parts)
        monitor.step()


@pytest.mark.parametrize("as_dtensors", [False, True])
def test_attention_to_a_part_of_the_keys_is_left_out(ranks, tmp_path, as_dtensors):
    [warning] = ranks(2, split_sequences, tmp_path, as_dtensors)[0].warnings
    assert "its sequence is split" in warning
    assert not shardscope.load(tmp_path).present.any()
