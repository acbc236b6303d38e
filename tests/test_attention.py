"""The kinds ``attention_logit`` and ``attention_entropy``, in plain PyTorch models."""

import copy
import gc
import math
import re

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
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import shardscope
from support.attention import (
    ATTENTION,
    STATS,
    Decoder,
    causal,
    expected_of,
    per_query,
    products,
    report_to,
)
from support.jobs import HEAD_WIDTH, Job
from support.reference import FORMULAS, assert_matches, read_statistics

LINE = "monitor.observe(self, scores, attention=True, mask=visible)"


class Calls(nn.Module):
    latest = None

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, queries, keys):
        Calls.latest = self
        return self.function(queries * self.weight, keys)


def observed(scores, **options):
    """The line that a user adds, for the ``Calls`` module that was called last."""
    Calls.latest.monitor.observe(Calls.latest, scores, attention=True, **options)
    return scores


class SelfAttention(Calls):
    pass


@pytest.fixture
def logged(watch, reports):
    """The scalars of one step of a module that calls a function of the queries and keys."""

    def run(function, queries, keys, module=Calls, **options):
        model = nn.ModuleDict({"layer": module(function)})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        with watch(model, optimizer, **{"kinds": ATTENTION, "stats": STATS} | options) as monitor:
            report_to(monitor, model)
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
    return observed(causal(queries @ keys.mT)).softmax(dim=-1) @ keys


@pytest.mark.parametrize("function", [fused(is_causal=True), by_softmax])
@pytest.mark.parametrize(("queries", "largest"), [([1, 1], [2, 9]), ([5, 1], [10, 9])])
def test_a_masked_logit_does_not_count(logged, function, queries, largest):
    queries, keys = (torch.tensor(values).float().view(1, 1, 2, 1) for values in (queries, [2, 9]))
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


@pytest.mark.parametrize("is_boolean", [True, False])
@pytest.mark.parametrize(
    ("options", "batch"),
    [
        ({}, (3,)),
        ({"bias": False}, ()),
        ({"kdim": 6, "vdim": 6, "batch_first": True}, (3,)),
        ({"add_bias_kv": True, "add_zero_attn": True}, (3,)),
    ],
    ids=str,
)
def test_multihead_attention_logs_the_same_with_and_without_its_weights(
    watch, reports, options, batch, is_boolean
):
    """Left padding and a causal mask leave some queries without a key."""
    model = nn.ModuleDict({"layer": nn.MultiheadAttention(8, 2, **options)})
    for parameter in model.parameters():
        nn.init.normal_(parameter)
    positions = (*batch, 5) if options.get("batch_first") else (5, *batch)
    x, memory = torch.randn(*positions, 8), torch.randn(*positions, options.get("kdim", 8))
    padding = (torch.arange(5) < 2).expand(*batch, 5)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1)
    if not is_boolean:
        padding = padding * -1e4
        mask = torch.randn(2 * math.prod(batch), 5, 5).masked_fill(mask, -math.inf)
    with watch(model, kinds=ATTENTION, stats=STATS) as monitor:
        for need_weights in (False, True):
            model.layer(x, memory, memory, padding, need_weights, mask)
            monitor.step()
    without_weights, with_weights = (report.scalars() for report in reports)
    queries_with_keys = 5 if "add_bias_kv" in options else 3
    assert with_weights["attention_logit.count/layer"] == 2 * math.prod(batch) * queries_with_keys
    assert with_weights == pytest.approx(without_weights, rel=1e-5, abs=1e-6)


def test_multihead_attention_under_autocast_trains_bitwise_the_same(watch, reports):
    bare, x = nn.Sequential(nn.MultiheadAttention(8, 2, dropout=0.3)), torch.randn(5, 3, 8)
    watched = copy.deepcopy(bare)

    def gradients(model):
        torch.manual_seed(1)
        with torch.autocast("cpu"):
            model[0](x, x, x)[0].sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    with watch(watched, kinds=[*ATTENTION, "input"]) as monitor:
        torch.testing.assert_close(gradients(watched), gradients(bare), rtol=0, atol=0)
        monitor.step()
    assert "attention_logit.max/0" in reports[0].scalars()


def test_multihead_attention_whose_weights_a_hook_computes_is_left_out(watch, tmp_path, caplog):
    model, x = nn.Sequential(nn.MultiheadAttention(8, 2)), torch.randn(5, 3, 8)
    prune.random_unstructured(model[0], "in_proj_weight", 0.5)
    with watch(model, kinds=ATTENTION) as monitor:
        model[0](x, x, x)
        monitor.step()
    assert not shardscope.load(tmp_path).present.any() and "need_weights=False" in caplog.text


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


def test_a_segmentation_head_with_as_many_classes_as_columns_gets_no_row(logged, tmp_path):
    def per_pixel(image, filters):
        return (200 * F.conv2d(image, filters)).permute(0, 2, 3, 1).softmax(dim=-1)

    logged(per_pixel, torch.randn(2, 3, 8, 8), torch.randn(8, 3, 1, 1))
    run = shardscope.load(tmp_path)
    assert not any(row.kind in ATTENTION for row in run.rows) and not run.alerts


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
        return observed(logits.to(dtype).masked_fill(is_hidden, fill), mask=~is_hidden).softmax(-1)

    logits = torch.tensor([[[[1.0, 2.0], [-24576.0, -32768.0]]]])
    scalars = logged(filled, logits, torch.tensor([[True], [False]]))
    assert scalars["attention_logit.count/layer"] == 1
    assert scalars["attention_logit.max/layer"] == -24576


IS_VISIBLE = torch.ones(6, 6, dtype=torch.bool).tril() & (torch.arange(6) >= 2)
"""Causal, with two tokens of left padding."""


def left_padded(fill, is_added, has_line=True):
    def attend(queries, keys):
        scores = queries @ keys.mT / 8**0.5
        mask = ~IS_VISIBLE * fill if is_added else IS_VISIBLE
        if has_line:
            observed(scores, mask=mask)
        scores = scores + mask if is_added else scores.masked_fill(~mask, fill)
        return scores.softmax(dim=-1) @ keys

    return attend


@pytest.mark.parametrize(
    ("fill", "is_added"),
    [(-1e9, False), (-1e4, True), (-3e4, False), (-65504, True), (-1e3, False)],
)
def test_left_padding_under_any_fill(logged, fill, is_added):
    queries, keys = torch.randn(2, 2, 1, 6, 8)
    scalars = logged(left_padded(float(fill), is_added), queries, keys, SelfAttention)
    assert_logged(scalars, products(queries, keys).masked_fill(~IS_VISIBLE, -math.inf))


@pytest.mark.parametrize(
    ("shape", "mask_shape"),
    [((4, 5), (5,)), ((3, 4, 5), (3, 1, 5)), ((2, 3, 2, 4, 5), (3, 1, 4, 5))],
)
def test_scores_of_any_dims_with_a_bias_that_broadcasts(logged, shape, mask_shape):
    scores, bias = torch.randn(shape), torch.randn(mask_shape)
    scalars = logged(lambda scores, bias: observed(scores, mask=bias), scores, bias)
    assert_logged(scalars, scores + bias)


def test_each_line_in_a_module_has_a_row_and_those_with_one_name_merge(logged):
    def twice(first, second):
        for scores in (first, second):
            Calls.latest.monitor.observe("named", observed(scores), attention=True)
        return first

    scores = torch.randn(2, 3, 4, 5)
    scalars = logged(twice, *scores, include="layer*")
    assert_logged(scalars, scores[0])
    assert_logged(scalars, scores[1], "layer:1")
    assert_logged(scalars, scores, "named")


class Untouchable(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ in ("is_floating_point", "dim"), function
        return super().__torch_function__(function, types, args, kwargs)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kinds": ATTENTION, "every": 9},
        {"kinds": ["weight", "attention_logit"], "every": {"attention_logit": 9}},
    ],
    ids=["off", "unmeasured", "not due"],
)
def test_the_line_leaves_the_scores_alone_unless_they_are_measured(watch, caplog, options):
    model = nn.Sequential(nn.Linear(2, 2))
    with watch(model, **options) as monitor:
        for scores in (torch.ones(2, 2), torch.ones(2, 2).as_subclass(Untouchable)):
            model(torch.ones(2))
            monitor.observe(model[0], scores, attention=True)
            monitor.step()
    assert "left out" not in caplog.text


@pytest.mark.parametrize("kinds", [ATTENTION, "weight"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": ""}, "needs a name first"),
        ({"name": 3}, "but got a int"),
        ({"name": nn.ReLU()}, "a ReLU that is no part of it"),
        ({"tensor": torch.ones(3)}, "but got a 1-dim tensor"),
        ({"tensor": torch.ones(2, 3).long()}, "of torch.int64"),
        ({"mask": torch.ones(2, 3).long()}, "needs mask= as a boolean tensor"),
        ({"mask": torch.ones(3, 2)}, "does not broadcast to the scores' (2, 3)"),
        ({"mask": torch.ones(1, 2, 3)}, "does not broadcast"),
        ({"mask": torch.ones(3, device="meta")}, "got a mask on meta"),
        ({"mask": torch.ones(3), "attention": False}, "pass attention=True too"),
        ({"attention": "yes"}, "attention=True or False"),
        ({"experts": 4}, "only for a router"),
        ({"bias": torch.ones(3)}, "pass an additive bias as mask="),
        ({"placement": "partial"}, "once they are summed"),
        ({"placement": "sharded"}, "another placement before"),
    ],
)
def test_bad_arguments_of_the_line_are_refused(watch, kinds, arguments, message):
    usual = {"name": "scores", "tensor": torch.ones(2, 3), "attention": True}
    with watch(nn.Linear(2, 2), kinds=kinds) as monitor:
        monitor.observe(**usual)
        with pytest.raises(ValueError, match=re.escape(message)):
            monitor.observe(**usual | arguments)


def shifted(queries, keys):
    logits = observed(queries @ keys.mT)
    return (logits - logits.amax(dim=-1, keepdim=True)).softmax(dim=-1)


def jagged(queries, keys):
    nested = torch.nested.as_nested_tensor(list(queries.transpose(1, 2)), layout=torch.jagged)
    return fused()(*[nested.transpose(1, 2)] * 2).values()


def test_logits_whose_largest_the_model_subtracts_after_the_line(logged):
    queries, keys = torch.randn(2, 1, 2, 5, 4)
    assert_logged(logged(shifted, queries, keys, SelfAttention), products(queries, keys, 1))


def test_a_softmax_without_the_line_is_absent_with_a_reason_that_names_it(logged, tmp_path, caplog):
    function = left_padded(-1e4, is_added=True, has_line=False)
    scalars = logged(function, *torch.randn(2, 2, 1, 6, 8), SelfAttention)
    assert not any("attention" in tag for tag in scalars)
    [row] = shardscope.load(tmp_path, kinds="attention_logit").rows
    assert row.name == "layer" and LINE in row.reason and LINE in caplog.text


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


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("kinds", [ATTENTION, ["attention_entropy"]])
def test_only_the_passes_of_the_update_count_at_the_steps_that_are_due(
    watch, tmp_path, kinds, is_fused
):
    model = Decoder(is_fused=is_fused)
    steps, optimizer = expected_steps(Decoder()), sgd(model)
    with watch(
        model, optimizer, kinds=[*kinds, "weight"], every={kinds[0]: 3, kinds[-1]: 3}
    ) as monitor:
        report_to(monitor, model)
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
@pytest.mark.parametrize("is_fused", [True, False])
def test_only_the_passes_of_the_update_count_if_the_root_is_never_called(
    watch, tmp_path, skipped, is_fused
):
    model = nn.ModuleDict(Decoder(is_fused=is_fused).named_children())
    optimizer = sgd(model)

    def forward(tokens, skips_embedding=False):
        x = torch.randn(2, 6, 8) if skips_embedding else model.embed(tokens)
        return nn.Sequential(*model.blocks)(x)

    with watch(model, optimizer, kinds=ATTENTION, stats=STATS) as monitor:
        report_to(monitor, model)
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


@pytest.mark.parametrize("calls_root", [True, False])
def test_a_name_follows_rollouts_dropped_batches_and_recomputation(watch, reports, calls_root):
    def attend(queries, keys):
        monitor.observe("named", queries @ keys.mT, attention=True)
        return queries * keys

    model = nn.Sequential(
        SelfAttention(lambda *parts: checkpoint(attend, *parts, use_reentrant=False))
    )
    model.forward = lambda *parts: model[0](*parts)
    forward, optimizer = model if calls_root else model[0], sgd(model)
    rollout, dropped, trained = torch.randn(3, 2, 1, 2, 5, 4)
    with watch(model, optimizer, kinds=ATTENTION, stats=STATS) as monitor:
        with torch.no_grad():
            forward(*rollout)
        forward(*dropped).sum().backward()
        optimizer.zero_grad()
        forward(*trained).sum().backward()
        optimizer.step()
    assert_logged(reports[0].scalars(), products(*trained, 1), "named")


def checkpointed(use_reentrant):
    def run(block, x):
        return checkpoint(block, x, use_reentrant=use_reentrant)

    return run


@pytest.mark.parametrize("is_fused", [True, False])
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recomputed_attention_counts_once(watch, tmp_path, use_reentrant, is_fused):
    model = Decoder(is_fused=is_fused, run_block=checkpointed(use_reentrant))
    optimizer = sgd(model)
    with watch(model, optimizer, kinds=ATTENTION, stats=STATS) as monitor:
        report_to(monitor, model)
        train(model, optimizer)
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)


@pytest.mark.parametrize("is_fused", [True, False])
def test_training_with_dropout_and_recomputation_is_bitwise_the_same(watch, is_fused):
    bare, watched = (Decoder(0.3, is_fused, checkpointed(False)) for _ in range(2))
    torch.manual_seed(1)
    train(bare, sgd(bare))
    state, optimizer = torch.get_rng_state(), sgd(watched)
    torch.manual_seed(1)
    with watch(watched, optimizer, kinds=ATTENTION) as monitor:
        report_to(monitor, watched)
        train(watched, optimizer)
    torch.testing.assert_close(watched.state_dict(), bare.state_dict(), rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


def is_intercepted(operator=torch.ops.aten.scaled_dot_product_attention.default):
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
        assert is_intercepted() and not is_intercepted(torch.ops.aten.softmax.int)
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
        fused()(*torch.randn(2, 2, 6, 16))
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
    with shardscope.watch(model, optimizer, logdir=logdir, kinds=ATTENTION, stats=STATS) as monitor:
        report_to(monitor, model)
        train(model, optimizer, TOKENS[:, mesh["dp"].get_local_rank() :: mesh["dp"].size()])


@pytest.mark.parametrize(
    ("size", "is_fused", "plan"),
    [
        (4, True, "local heads"),
        (2, False, "local heads"),
        (2, False, "as DTensors"),
        (2, True, "only the MLP"),
        (2, False, "only the MLP"),
    ],
)
def test_heads_that_are_split_or_replicated(ranks, tmp_path, size, is_fused, plan):
    outcomes = ranks(size, split_over_ranks, tmp_path, 2, is_fused, plan)
    assert_matches(read_statistics(tmp_path), expected_steps(Decoder()), stats=STATS)
    assert not outcomes[0].warnings


def with_equal_heads(logdir):
    """Equal values do not show that the ranks hold different heads."""
    model, group = nn.Sequential(nn.Identity()), shardscope.ProcessGroup(tp_degree=2)
    with shardscope.watch(
        model, logdir=logdir, group=group, kinds=ATTENTION, stats=STATS
    ) as monitor:
        for placement in ("sharded", "replicated"):
            monitor.observe(placement, torch.eye(3), placement, attention=True)
        mesh = init_device_mesh("cpu", (2,))
        heads = distribute_tensor(torch.eye(3).repeat(2, 1, 1), mesh, [Shard(0)])
        monitor.observe("dtensor", heads, "sharded", attention=True, mask=torch.eye(3) == 0)
        monitor.step()


def test_the_placement_of_the_line(ranks, tmp_path):
    ranks(2, with_equal_heads, tmp_path)
    scalars = read_statistics(tmp_path)[1]
    assert_logged(scalars, torch.eye(3).expand(2, 3, 3), "sharded")
    assert_logged(scalars, torch.eye(3), "replicated")
    assert_logged(scalars, (1 - torch.eye(3)).log().expand(2, 3, 3), "dtensor")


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
    model.forward = lambda queries, keys: monitor.observe(model, queries @ keys.mT, attention=True)
    group = shardscope.ProcessGroup(cp_degree=2)
    with shardscope.watch(model, logdir=logdir, group=group, kinds=ATTENTION) as monitor:
        model(*parts)
        monitor.step()


@pytest.mark.parametrize("as_dtensors", [False, True])
def test_attention_to_a_part_of_the_keys_is_left_out(ranks, tmp_path, as_dtensors):
    [warning] = ranks(2, split_sequences, tmp_path, as_dtensors)[0].warnings
    assert "its sequence is split" in warning
    assert not shardscope.load(tmp_path).present.any()
