"""Options of Megatron's attention and routers, which the tests of its layouts do not set."""

import dataclasses
import functools
import math
import types

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardscope
from support.attention import ATTENTION, STATS, add_attention, causal, products
from support.frameworks import follow_experts
from support.reference import Reference, assert_matches, read_statistics
from test_megatron import build


def build_with(settings, **fields):
    import megatron_gpt

    usual = megatron_gpt._transformer_config
    megatron_gpt._transformer_config = lambda layout: dataclasses.replace(usual(layout), **settings)
    run = build(**fields)
    return run, run.model[0].module.decoder.layers


def within_window(logits, before):
    is_early = torch.ones(logits.shape[-2:], dtype=torch.bool).tril(-before - 1)
    return logits.masked_fill(is_early, -math.inf)


def with_options(logdir, settings, has_fused_softmax):
    run, layers = build_with(settings, gqa=True)
    reference = Reference(nn.Module())
    for number, layer in enumerate(layers):

        def note(core, args, name=f"decoder.layers.{number}.self_attention.core_attention"):
            queries, keys = (tensor.permute(1, 2, 0, 3) for tensor in args[:2])
            logits = causal(products(queries, keys, settings.get("softmax_scale")))
            if "window_size" in settings:
                logits = within_window(logits, settings["window_size"][0])
            with torch.no_grad():
                add_attention(reference, name, logits, core.softmax_offset)

        core = layer.self_attention.core_attention
        core.register_forward_pre_hook(note)
        if has_fused_softmax:  # Its kernel needs a GPU, and calls no softmax of torch's.
            softmax = core.scale_mask_softmax
            softmax.is_kernel_available = lambda *_: True
            softmax.forward_fused_softmax = lambda x, _, softmax=softmax: (
                causal(x * softmax.scale).log_softmax(-1).exp()
            )
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, kinds=ATTENTION, stats=STATS):
        run.train_step()
    reference.end_step()
    return reference.steps


@pytest.mark.parametrize(
    ("settings", "has_fused_softmax"),
    [
        ({"window_size": (5, 0), "softmax_scale": 0.9}, False),
        ({"window_size": (5, 0), "softmax_type": "off-by-one"}, False),
        ({"softmax_type": "learnable"}, False),
        ({"apply_query_key_layer_scaling": True}, False),
        ({"apply_query_key_layer_scaling": True}, True),
    ],
    ids=str,
)
def test_windows_scales_and_sinks(megatron_ranks, tmp_path, settings, has_fused_softmax):
    [outcome] = megatron_ranks(1, with_options, tmp_path, settings, has_fused_softmax)
    assert_matches(read_statistics(tmp_path), outcome.value, stats=STATS)


def with_left_padding(logdir, window_size, has_sinks, mask_func=None):
    """The keys that the softmax gives no weight are hidden: releases differ in those."""
    from megatron.core.fusions.fused_softmax import FusedScaleMaskSoftmax
    from megatron.core.transformer.enums import AttnMaskType
    from megatron.core.transformer.utils import attention_mask_func

    import megatron_gpt  # noqa: F401  It lets Megatron make its masks on a CPU.

    mask_func = mask_func or attention_mask_func
    options = (False, False, AttnMaskType.causal, False, mask_func, True, 2.0, window_size)
    softmax, scores = FusedScaleMaskSoftmax(*options), torch.randn(2, 3, 6, 6)
    is_padding = torch.arange(6) < torch.tensor([0, 2]).view(2, 1, 1, 1)
    mask = is_padding | torch.ones(6, 6, dtype=torch.bool).triu(1)
    sinks = torch.randn(3) if has_sinks else None
    is_hidden, bare = softmax(scores, mask, torch.zeros(3)) == 0, softmax(scores, mask, sinks)
    model = nn.ModuleDict({"core": softmax})
    with shardscope.watch(model, logdir=logdir, kinds=ATTENTION, stats=STATS) as monitor:
        assert torch.equal(softmax(scores, mask, sinks), bare)
        monitor.step()
    return (2 * scores).masked_fill(is_hidden, -math.inf), sinks


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window_size", [None, (2, 0)], ids=str)
def test_left_padding_in_the_unfused_softmax(megatron_ranks, tmp_path, window_size, has_sinks):
    [outcome] = megatron_ranks(1, with_left_padding, tmp_path, window_size, has_sinks)
    assert_logged(tmp_path, *outcome.value)


def test_a_mask_function_that_is_not_megatrons_is_left_out(megatron_ranks, tmp_path):
    megatron_ranks(1, with_left_padding, tmp_path, None, False, torch.mul)
    run = shardscope.load(tmp_path)
    assert not run.present.any() and all("mask_func" in row.reason for row in run.rows)


def with_capacity(logdir, is_padded):
    settings = {
        "moe_expert_capacity_factor": 0.5,
        "moe_pad_expert_input_to_capacity": is_padded,
        "moe_token_dispatcher_type": "alltoall" if is_padded else "allgather",
    }
    run, layers = build_with(settings, moe=True, idle_expert=True, ep=2)
    counts = torch.zeros(4)

    def count(router, args):
        choices = router.gating(args[0]).topk(2).indices
        counts.add_(torch.bincount(choices.flatten(), minlength=4))

    layers[0].mlp.router.register_forward_pre_hook(count)
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, strict=True):
        run.train_step()
    return counts


@pytest.mark.parametrize("is_padded", [False, True])
def test_tokens_are_counted_before_they_are_dropped_or_padded(megatron_ranks, tmp_path, is_padded):
    expected = sum(
        outcome.value for outcome in megatron_ranks(2, with_capacity, tmp_path, is_padded)
    )
    loads = shardscope.load(tmp_path).expert_loads["decoder.layers.0.mlp.router"]
    assert loads.tolist() == [expected.tolist()] and expected[2] == 0


def with_padded_outputs(logdir, expert_tp):
    """Returns the outputs of this rank's experts, and the rows that the experts were given."""
    settings = {"moe_expert_capacity_factor": 2.0, "moe_pad_expert_input_to_capacity": True}
    fields = {"moe": True, "idle_expert": True, "dispatcher": "alltoall", "expert_tp": expert_tp}
    run, layers = build_with(settings, microbatches=4 // dist.get_world_size(), **fields)
    rows = []
    layers[0].mlp.experts.register_forward_pre_hook(lambda _, args: rows.append(args[1].tolist()))
    if logdir is None:
        reference = follow_experts(Reference(run.model[0].module))
        run.forward_backward()
        reference.end_step()
        return reference.steps[1].members, rows
    with shardscope.watch(run.model, run.optimizer, logdir=logdir, kinds="expert_output"):
        run.train_step()


@pytest.mark.parametrize("expert_tp", [1, 2])
def test_the_padding_of_an_experts_capacity_is_not_in_its_output(
    megatron_ranks, tmp_path, expert_tp
):
    expected, rows = megatron_ranks(1, with_padded_outputs, None, 1)[0].value
    megatron_ranks(2, with_padded_outputs, tmp_path, expert_tp)
    stored = shardscope.load(tmp_path).per_expert["expert_output"]
    assert len(stored) == len(expected) > 0 and rows[0][2] > 0
    for (_, name), values in expected.items():
        assert math.isnan(values[2])
        assert stored[name][0].tolist() == pytest.approx(values, rel=1e-4, nan_ok=True)


def with_grouped_mlp(logdir):
    """Megatron's own stacked experts, with a loop in place of their CUDA kernel.

    Without a ``logdir``, it returns the tensors of this rank's experts, from a plain optimizer.
    """
    from megatron.core.transformer.moe import grouped_gemm_util

    import megatron_gpt

    def multiply(tokens, weights, counts, trans_b):
        parts = zip(tokens.split(counts.tolist()), weights, strict=True)
        return torch.cat([part @ weight for part, weight in parts])

    def initial_shard(gpt, name, shape, std):
        seed = len(name) + (dist.get_rank() % 2 if ".experts." in name else 0)
        return std * torch.randn(shape, generator=torch.Generator().manual_seed(seed))

    grouped_gemm_util.grouped_gemm = grouped_gemm_util.ops = types.SimpleNamespace(gmm=multiply)
    spec = functools.partial(megatron_gpt.get_gpt_layer_local_spec, moe_grouped_gemm=True)
    megatron_gpt.get_gpt_layer_local_spec, megatron_gpt.initial_shard = spec, initial_shard
    fields = {"moe": True, "bf16": True, "ep": 2, "microbatches": 1}
    run = build(distributed_optimizer=logdir is not None, **fields)
    if logdir is not None:
        kinds = ["weight", "weight_grad", "expert_output"]
        with shardscope.watch(run.model, run.optimizer, logdir=logdir, kinds=kinds, strict=True):
            run.train_step()
        return None
    experts, calls = run.model[0].module.module.decoder.layers[0].mlp.experts, []
    handle = experts.register_forward_pre_hook(lambda _, args: calls.append(args))
    run.forward_backward()
    handle.remove()
    [(tokens, counts, probs)] = calls
    outputs = experts(tokens, counts, torch.ones_like(probs))[0].detach().split(counts.tolist())
    return outputs, experts.weight1.detach().view(2, -1), experts.weight1.main_grad.view(2, -1)


def test_stacked_experts_under_the_distributed_optimizer(megatron_ranks, tmp_path):
    by_rank = [outcome.value for outcome in megatron_ranks(4, with_grouped_mlp, None)]
    megatron_ranks(4, with_grouped_mlp, tmp_path)
    stored, layer = shardscope.load(tmp_path).per_expert, "decoder.layers.0.mlp.experts"
    for expert in range(4):
        rank, local = divmod(expert, 2)
        outputs, weights, gradients = by_rank[rank]
        outputs = torch.cat([outputs[local], by_rank[rank + 2][0][local]])
        for kind, name, tensor, tolerance in [
            ("expert_output", layer, outputs, 2**-8),
            ("weight", f"{layer}.weight1", weights[local], 1e-5),
            ("weight_grad", f"{layer}.weight1", gradients[local], 1e-5),
        ]:
            expected = float(tensor.double().square().mean().sqrt())
            assert stored[kind][name][0, expert] == pytest.approx(expected, rel=tolerance)


class TEDotProductAttention(nn.Module):
    """The attributes of Megatron's wrapper, since TransformerEngine itself needs a GPU."""

    def __init__(self, window_size=(-1, 0), softmax_offset=None, cap=None, cp=1):
        super().__init__()
        self.config = types.SimpleNamespace(context_parallel_size=cp, attn_logit_softcapping=cap)
        self.unfused_attention = types.SimpleNamespace(softmax_scale=0.3)
        self.qkv_format, self.attn_mask_type = "sbhd", "causal"
        self.window_size, self.softmax_offset = window_size, softmax_offset

    def forward(self, query, key, value, attention_mask, **options):
        return (query @ query.mT).softmax(dim=-1)  # No part of what it computes may be logged.


def call_transformer_engine(watch, core, queries, keys, mask, mask_type, **options):
    model = nn.ModuleDict({"core": core})
    with watch(model, kinds=ATTENTION, stats=STATS) as monitor:
        core(
            queries,
            keys,
            keys,
            mask,
            attn_mask_type=types.SimpleNamespace(name=mask_type),
            **options,
        )
        monitor.step()


def assert_logged(logdir, logits, sinks=None):
    reference = Reference(nn.Module())
    add_attention(reference, "core", logits, sinks)
    reference.end_step()
    assert_matches(read_statistics(logdir), reference.steps, stats=STATS)


@pytest.mark.parametrize("mask_type", ["causal", "padding_causal", "no_mask", "arbitrary"])
def test_the_arguments_of_transformer_engine(watch, tmp_path, mask_type):
    queries, keys = torch.randn(7, 2, 4, 8), torch.randn(7, 2, 2, 8)
    bias, sinks = torch.randn(1, 4, 7, 7), torch.randn(4)
    is_padding = (torch.arange(7) >= torch.tensor([[7], [4]]))[:, None, None]
    core = TEDotProductAttention((2, 0) if mask_type == "causal" else (-1, 0), sinks, cap=1.5)
    call_transformer_engine(watch, core, queries, keys, is_padding, mask_type, attention_bias=bias)

    logits = products(queries.permute(1, 2, 0, 3), keys.permute(1, 2, 0, 3), 0.3)
    logits = 1.5 * torch.tanh(logits / 1.5) + bias
    expected = {
        "causal": within_window(causal(logits), 2),
        "padding_causal": causal(logits).masked_fill(is_padding | is_padding.mT, -math.inf),
        "no_mask": logits,
        "arbitrary": logits.masked_fill(is_padding, -math.inf),
    }
    assert_logged(tmp_path, expected[mask_type], sinks)


def test_packed_sequences_under_transformer_engine(watch, tmp_path):
    queries, keys = torch.randn(2, 8, 2, 4)
    lengths, starts = torch.tensor([0, 3, 7]), torch.tensor([0, 4, 8])
    packing = types.SimpleNamespace(qkv_format="thd", cu_seqlens_q=lengths, cu_seqlens_kv=lengths)
    packing.cu_seqlens_q_padded = packing.cu_seqlens_kv_padded = starts
    core = TEDotProductAttention()
    call_transformer_engine(watch, core, queries, keys, None, "causal", packed_seq_params=packing)

    documents = torch.block_diag(torch.ones(3, 3), torch.zeros(1, 1), torch.ones(4, 4))
    logits = causal(products(queries.transpose(0, 1)[None], keys.transpose(0, 1)[None], 0.3))
    assert_logged(tmp_path, logits.masked_fill(documents == 0, -math.inf))


def test_transformer_engines_context_parallelism_is_left_out(watch, tmp_path):
    queries, keys = torch.randn(2, 4, 1, 2, 4)
    call_transformer_engine(watch, TEDotProductAttention(cp=2), queries, keys, None, "causal")
    run = shardscope.load(tmp_path)
    assert not run.present.any() and all("context-parallel" in row.reason for row in run.rows)
