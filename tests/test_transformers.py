"""The attention implementations and the routers of transformers' own models."""

import math
import sys

import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from transformers.integrations import flash_attention
from transformers.masking_utils import eager_mask

import shardscope
from support.attention import (
    ATTENTION,
    STATS,
    add_attention,
    assert_same_loads,
    assert_same_members,
    products,
)
from support.frameworks import follow_experts, follow_routers
from support.reference import Reference, assert_matches, read_statistics

TOKENS = torch.randint(3, 32, (2, 10), generator=torch.Generator().manual_seed(0))
IS_TOKEN = torch.arange(10) >= torch.tensor([[0], [3]])
PADDED = {"input_ids": TOKENS, "attention_mask": IS_TOKEN.long()}
PACKED = {"input_ids": TOKENS[:1], "position_ids": torch.tensor([[*range(7), *range(3)]])}
SIZES = {
    "vocab_size": 32,
    "hidden_size": 32,
    "intermediate_size": 8,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.3,
    "use_cache": False,
    "pad_token_id": 0,
}
TWO_OF_FOUR = {"num_local_experts": 4, "num_experts_per_tok": 2}
MODELS = {
    "llama": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "sliding_window": 4, "query_pre_attn_scalar": 5},
    "gpt_oss": {"sliding_window": 4, **TWO_OF_FOUR},
    "mixtral": TWO_OF_FOUR,
    "glm4_moe": {
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 8,
        "n_group": 1,
        "topk_group": 1,
    },
    "llama4_text": {"intermediate_size_mlp": 8, **TWO_OF_FOUR},
}


def build(model_type, implementation="eager"):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SIZES | MODELS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    model.config._attn_implementation = implementation
    return model.train()


def expected_attention(model_type, batch):
    """From an attention function that forms all logits, and then leaves the rest to the model's."""
    model, reference = build(model_type, "whole"), Reference(torch.nn.Module())
    names = {module: name for name, module in model.named_modules()}

    def attend(module, query, key, value, mask, *, scaling, softcap=None, **options):
        logits = products(query, key, scaling)
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        logits = logits.masked_fill(mask != 0, -math.inf)
        add_attention(reference, names[module], logits, options.get("s_aux"))
        eager = sys.modules[type(module).__module__].eager_attention_forward
        return eager(module, query, key, value, mask, scaling=scaling, softcap=softcap, **options)

    transformers.AttentionInterface.register("whole", attend)
    transformers.AttentionMaskInterface.register("whole", eager_mask)
    model(**batch)
    reference.end_step()
    return reference.steps


def forward_watched(watch, model, batch, **options):
    with watch(model, **{"kinds": ATTENTION, "stats": STATS} | options) as monitor, torch.no_grad():
        model(**batch)
        monitor.step()


@pytest.mark.parametrize("batch", [PADDED, PACKED], ids=["padded", "packed"])
@pytest.mark.parametrize(
    ("model_type", "implementation"),
    [
        ("llama", "eager"),
        ("llama", "sdpa"),
        ("gemma2", "eager"),
        ("gemma2", "flex_attention"),
        ("gpt_oss", "eager"),
    ],
)
def test_masks_windows_caps_and_sinks(watch, tmp_path, model_type, implementation, batch):
    with torch.compiler.set_stance("force_eager"):  # FlexAttention's own kernel is slow to build.
        forward_watched(watch, build(model_type, implementation), batch)
    assert_matches(read_statistics(tmp_path), expected_attention(model_type, batch), stats=STATS)


BOUNDARIES = torch.tensor([0, 7, 10], dtype=torch.int32)
WITH_LENGTHS = {
    **PACKED,
    **dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], BOUNDARIES),
    **dict.fromkeys(["max_length_q", "max_length_k"], 7),
}


@pytest.mark.parametrize(
    "batch", [PADDED, PACKED, WITH_LENGTHS], ids=["padded", "packed", "with lengths"]
)
@pytest.mark.parametrize("model_type", ["gemma2", "gpt_oss"])
def test_the_arguments_of_flash_attention(watch, tmp_path, monkeypatch, model_type, batch):
    """Its kernel needs a GPU. In its place, each layer gets what the eager model's has computed."""
    eager, outputs = build(model_type), []
    for layer in eager.model.layers:
        layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: outputs.append(args[0]))
    eager(**batch)

    def kernel(queries, *args, **kwargs):
        return outputs.pop(0).view(queries.shape)

    monkeypatch.setattr(flash_attention, "_flash_attention_forward", kernel)
    monkeypatch.setattr(flash_attention, "get_target_dtype", lambda *_: None)
    forward_watched(watch, build(model_type, "flash_attention_2"), batch)
    assert_matches(read_statistics(tmp_path), expected_attention(model_type, batch), stats=STATS)
    assert flash_attention._flash_attention_forward is kernel


@pytest.mark.parametrize("model_type", ["mixtral", "glm4_moe", "gpt_oss"])
def test_routers_are_found(watch, tmp_path, model_type):
    reference, model = follow_routers(Reference(build(model_type))), build(model_type)
    for copy in (reference.model, model):
        for name, buffer in copy.named_buffers():
            if "bias" in name:
                buffer.copy_(torch.tensor([0, -9, 0.25, 0]))
    reference.model(**PADDED)
    reference.end_step()
    forward_watched(watch, model, PADDED, kinds="expert_load")
    assert_same_loads(tmp_path, reference.steps)
    routing = ("expert_load", "router_bias")
    logged, steps = read_statistics(tmp_path), reference.steps
    assert_matches(logged, steps, stats=STATS, without=lambda kind, _: kind not in routing)
    assert any("router_bias" in tag for tag in logged[1]) == (model_type == "glm4_moe")


@pytest.mark.parametrize(
    ("implementation", "is_compiled"),
    [("eager", False), ("batched_mm", False), ("grouped_mm", False), ("batched_mm", True)],
)
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
@pytest.mark.usefixtures("fresh_compiler")
def test_each_experts_output(watch, tmp_path, model_type, implementation, is_compiled):
    reference, model = follow_experts(Reference(build(model_type))), build(model_type)
    expected_logits = reference.model(**PADDED).logits
    reference.end_step()
    model.set_experts_implementation(implementation)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if is_compiled else model
    with watch(model, kinds="expert_output") as monitor:
        torch.testing.assert_close(run(**PADDED).logits, expected_logits, atol=1e-4, rtol=1e-4)
        monitor.step()
    assert len(reference.steps[1].members) == 2
    assert_same_members(tmp_path, reference.steps)


def test_a_compiled_model_has_one_graph_and_the_same_rows(watch, tmp_path):
    kinds = [*ATTENTION, "expert_load"]
    for name in ("eager", "compiled"):
        model = build("glm4_moe", "sdpa")
        model.set_experts_implementation("batched_mm")
        if name == "compiled":
            model = torch.compile(model, backend="aot_eager", fullgraph=True)
        forward_watched(watch, model, PADDED, kinds=kinds, logdir=tmp_path / name)
    expected = read_statistics(tmp_path / "eager")[1]
    assert {tag.partition(".")[0] for tag in expected} == {*kinds, "router_bias"}
    assert read_statistics(tmp_path / "compiled")[1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(("every", "graphs"), [(1, 1), (3, 2)])
@pytest.mark.usefixtures("fresh_compiler")
def test_a_compiled_llama_is_compiled_once_for_each_graph(watch, every, graphs):
    model, counter = build("llama", "sdpa"), CompileCounterWithBackend("aot_eager")
    run = torch.compile(model, backend=counter, fullgraph=True)
    with watch(model, every=every) as monitor:
        for _ in range(4):
            run(input_ids=TOKENS, labels=TOKENS).loss.backward()
            monitor.step()
    assert counter.frame_count == graphs


def test_a_router_that_returns_only_scores(watch, tmp_path):
    model, scores = build("llama4_text"), []
    router = model.model.layers[0].feed_forward.router
    router.register_forward_hook(lambda _, args, output: scores.append(output[0]))
    forward_watched(watch, model, PADDED, kinds="expert_load")
    loads = shardscope.load(tmp_path).expert_loads["model.layers.0.feed_forward.router"]
    assert loads.tolist() == [(scores[0] > 0).sum(dim=0).tolist()]


def test_a_router_that_is_not_understood_is_absent_with_a_reason(watch, tmp_path, caplog):
    sizes = {"d_model": 8, "encoder_ffn_dim": 8, "encoder_attention_heads": 2, "vocab_size": 32}
    config = transformers.NllbMoeConfig(**sizes, encoder_layers=1, encoder_sparse_step=1)
    encoder = transformers.models.nllb_moe.modeling_nllb_moe.NllbMoeEncoder(config)
    forward_watched(watch, encoder.train(), {"input_ids": TOKENS}, kinds="expert_load")
    assert "left out expert_load layers.0.ffn.router: the router's choices" in caplog.text
    assert not shardscope.load(tmp_path).present.any()
