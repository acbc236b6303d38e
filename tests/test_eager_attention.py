"""The many ``eager_attention_forward`` functions of transformers, in whichever version is there."""

import ast
import copy
import functools
import math
import pathlib
import re
import sys
import types

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from transformers.models.llama.modeling_llama import repeat_kv

import shardscope
from support.attention import ATTENTION, STATS, add_attention, causal, products
from support.reference import Reference, assert_matches, read_statistics

IS_VERSION_4 = transformers.__version__.startswith("4.")
IS_TOKEN = torch.arange(6) >= torch.tensor([[0], [2]])
IS_HIDDEN = ~IS_TOKEN[:, None, None] | torch.ones(6, 6, dtype=torch.bool).triu(1)
"""Causal, with left padding: two queries see no key."""
MASK = IS_HIDDEN * torch.finfo(torch.float32).min
FUNCTION = re.compile(r"^def \w*eager_attention_forward\(.*?(?=^[^\s)]|\Z)", re.M | re.S)


def variants():
    """One function for each distinct source, by the first model that has it."""
    found = {}
    for path in sorted(pathlib.Path(transformers.__file__).parent.glob("models/*/modeling_*.py")):
        for source in FUNCTION.findall(path.read_text()):
            [definition] = ast.parse(source).body
            name, definition.name = definition.name, "function"
            found.setdefault(ast.unparse(definition), f"{path.parent.name}.{name}")
    names = {"torch": torch, "nn": nn, "F": F, "repeat_kv": repeat_kv}
    names["maybe_autocast"] = torch.autocast
    for source, name in found.items():
        exec(f"from __future__ import annotations\n{source}", names)
        yield name, names["function"]


@pytest.fixture
def layer_with(monkeypatch):
    """Makes a layer whose file has the given function, like that of a checkpoint's own code."""

    def make(function):
        file = types.ModuleType("transformers_modules.layer")
        file.eager_attention_forward = function
        monkeypatch.setitem(sys.modules, file.__name__, file)

        class Layer(nn.Module):
            __module__ = file.__name__
            num_key_value_groups, head_dim, layer_idx, sinks = 1, 4, 0, None
            scale_attn_weights, scale_attn_by_inverse_layer_idx = True, False
            is_cross_attention, bias = False, torch.ones(1, 1, 6, 6, dtype=torch.bool).tril()
            attn_dropout = nn.Identity()

            def forward(self, queries, keys, mask=MASK, **options):
                options = {"scaling": 0.5, **options}
                return file.eager_attention_forward(self, queries, keys, keys, mask, **options)[0]

        return Layer()

    return make


def assert_layers(logdir, logits_by_name, sinks=None):
    reference = Reference(nn.Module())
    for name, logits in logits_by_name.items():
        add_attention(reference, name, logits, sinks)
    reference.end_step()
    assert_matches(read_statistics(logdir), reference.steps, stats=STATS)


def run_watched(watch, layer, *args, watch_options=None, **options):
    model = nn.ModuleDict({"layer": layer})
    with watch(model, kinds=ATTENTION, stats=STATS, **watch_options or {}) as monitor:
        output = layer(*args, **options)
        monitor.step()
    return output


def test_every_variant_with_left_padding(watch, tmp_path, layer_with, subtests):
    queries, keys, bias = torch.randn(2, 3, 6, 4), torch.randn(2, 3, 6, 4), torch.randn(3, 6, 6)
    functions = dict(variants())
    assert len(functions) > 20
    for name, function in functions.items():
        arguments = function.__code__.co_varnames[: function.__code__.co_argcount]
        if "qkv" in arguments:  # ModernBERT in 4.57 keeps its function in a table, out of reach.
            continue
        layer, options, sinks = layer_with(function), {}, None
        logits = products(queries, keys)
        if "softcap" in arguments:
            options["softcap"], logits = 0.7, 0.7 * torch.tanh(logits / 0.7)
        if "position_bias" in arguments:
            options["position_bias"], logits = bias, logits + bias
        if "sinks" in arguments:
            sinks = torch.randn(3)
            options["sinks"] = sinks.view(3, 1, 1).expand(2, 3, 6, 1)
        elif "sinks" in function.__code__.co_names:
            layer.sinks = sinks = torch.randn(3)
        # Some ignore their mask, or multiply the weights by it after the softmax.
        weights = function(layer, queries, keys, keys, MASK, **{"scaling": 0.5} | options)[1]
        if weights is None or not weights[0, :, 0, 1:].any():
            logits = logits.masked_fill(IS_HIDDEN, -math.inf)

        with subtests.test(name):
            folder = {"logdir": tmp_path / name}
            output = run_watched(watch, layer, queries, keys, watch_options=folder, **options)
            bare = layer(queries, keys, **options)
            torch.testing.assert_close(output, bare, rtol=0, atol=0, equal_nan=True)
            assert_layers(tmp_path / name, {"layer": logits}, sinks)


def between_matmul_and_softmax(edit):
    def function(module, queries, keys, values, mask, **options):
        return edit(queries @ keys.mT, mask).softmax(dim=-1) @ values, None

    return function


def fill_through_an_alias(logits, mask):
    logits.data.masked_fill_(IS_HIDDEN, -1e4)
    return logits


@pytest.mark.parametrize(
    "edit",
    [
        lambda logits, mask: logits.masked_fill(IS_HIDDEN, -1e3),
        lambda logits, mask: logits - IS_HIDDEN * 1e4,
        lambda logits, mask: (logits + mask).tanh(),
        lambda logits, mask: (logits + mask).clamp(min=-1e4),
        lambda logits, mask: (logits + mask) @ torch.eye(6),
        lambda logits, mask: logits - logits.amax(dim=-1, keepdim=True),
        lambda logits, mask: torch.cat([logits, logits], dim=-1)[..., :6],
        lambda logits, mask: logits.mT,
        lambda logits, mask: mask,
        fill_through_an_alias,
    ],
)
def test_a_variant_that_is_not_understood_is_left_out(watch, tmp_path, layer_with, edit):
    run_watched(watch, layer_with(between_matmul_and_softmax(edit)), *torch.randn(2, 2, 3, 6, 4))
    run = shardscope.load(tmp_path)
    assert [row.name for row in run.rows] == ["layer", "layer"] and not run.present.any()
    assert all("observe(self, scores, attention=True" in row.reason for row in run.rows)


def test_sinks_that_the_function_does_not_show_withhold_the_entropy(watch, tmp_path, layer_with):
    layer = layer_with(between_matmul_and_softmax(torch.add))
    layer.sinks = torch.ones(3)
    run_watched(watch, layer, *torch.randn(2, 2, 3, 6, 4))
    assert shardscope.load(tmp_path).present.tolist() == [[True, False]]


def test_a_function_that_calls_the_fused_operator_counts_once(watch, tmp_path, layer_with):
    def fused(module, queries, keys, values, mask, **options):
        return F.scaled_dot_product_attention(queries, keys, values, mask), None

    layer, (queries, keys) = layer_with(fused), torch.randn(2, 2, 3, 6, 4)
    run_watched(watch, layer, queries, keys)
    assert_layers(tmp_path, {"layer": products(queries, keys).masked_fill(IS_HIDDEN, -math.inf)})
    assert len(shardscope.load(tmp_path).rows) == 2
    assert sys.modules[type(layer).__module__].eager_attention_forward is fused


TOKENS = torch.randint(3, 32, (2, 6), generator=torch.Generator().manual_seed(0))


def tiny(model_type, **settings):
    sizes = {"vocab_size": 32, "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}
    config = transformers.AutoConfig.for_model(model_type, use_cache=False, **sizes | settings)
    return transformers.AutoModel.from_config(config, attn_implementation="eager").train()


def outputs_of(modules):
    outputs = []
    for module in modules:
        module.register_forward_hook(lambda _, args, output: outputs.append(output))
    return outputs


@pytest.mark.parametrize("is_padded", [True, False])
def test_gpt2_scales_each_layer(watch, tmp_path, is_padded):
    model = tiny("gpt2", scale_attn_by_inverse_layer_idx=True, initializer_range=0.5)
    projected = outputs_of(block.attn.c_attn for block in model.h)
    with watch(model, kinds=ATTENTION, stats=STATS) as monitor:
        model(TOKENS, attention_mask=IS_TOKEN.long() if is_padded else None)
        monitor.step()
    expected = {}
    for number, output in enumerate(projected):
        queries, keys, _ = output.view(2, 6, 3, 2, 4).permute(2, 0, 3, 1, 4)
        logits = causal(products(queries, keys) / (number + 1))
        expected[f"h.{number}.attn"] = logits.masked_fill(IS_HIDDEN & is_padded, -math.inf)
    assert_layers(tmp_path, expected)


@pytest.mark.skipif(IS_VERSION_4, reason="T5 has no such function")
def test_t5_has_a_position_bias_and_no_scale(watch, tmp_path):
    decoder = tiny("t5", d_kv=4, d_ff=8, num_decoder_layers=1).decoder
    attention = decoder.block[0].layer[0].SelfAttention
    projected = outputs_of([attention.q, attention.k])
    with watch(decoder, kinds=ATTENTION, stats=STATS) as monitor:
        decoder(TOKENS, attention_mask=IS_TOKEN.long())
        monitor.step()
    queries, keys = (output.view(2, 6, 2, 4).transpose(1, 2) for output in projected)
    logits = products(queries, keys, 1) + attention.compute_bias(6, 6)
    name = "block.0.layer.0.SelfAttention"
    assert_layers(tmp_path, {name: logits.masked_fill(IS_HIDDEN, -math.inf)})


def test_a_model_without_such_a_function_is_left_out_with_a_reason(watch, tmp_path):
    model = tiny("bloom")
    with watch(model, kinds=ATTENTION) as monitor:
        model(TOKENS, attention_mask=IS_TOKEN.long())
        monitor.step()
    run = shardscope.load(tmp_path, kinds="attention_logit")
    assert [row.name for row in run.rows] == ["h.0.self_attention", "h.1.self_attention"]
    assert not run.present.any() and all("attention=True" in row.reason for row in run.rows)


def save_attention(context, operator, *_, **__):
    names = ("bmm", "_softmax", "view", "mul", "amax")
    is_saved = operator.overloadpacket.__name__ in names
    return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE


@pytest.mark.parametrize("how", ["autocast", "selective checkpoint", "compiled"])
def test_training_is_bitwise_the_same(watch, tmp_path, how):
    bare = tiny("llama", intermediate_size=8, num_key_value_heads=1, attention_dropout=0.3)
    watched = copy.deepcopy(bare)

    def train(model, end_step):
        forward = model
        if how == "selective checkpoint":
            contexts = functools.partial(create_selective_checkpoint_contexts, save_attention)
            for layer in model.layers:
                layer.forward = functools.partial(
                    checkpoint, layer.forward, use_reentrant=False, context_fn=contexts
                )
        elif how == "compiled":
            forward = torch.compile(model, backend="eager", fullgraph=True)
        torch.manual_seed(1)
        for _ in range(3):
            with torch.autocast("cpu", enabled=how == "autocast"):
                output = forward(TOKENS, attention_mask=IS_TOKEN.long()).last_hidden_state
            output.sum().backward()
            end_step()
        torch.compiler.reset()
        return [parameter.grad for parameter in model.parameters()]

    with watch(
        watched, kinds=["weight", "attention_logit"], every={"attention_logit": 3}
    ) as monitor:
        gradients = train(watched, monitor.step)
    torch.testing.assert_close(gradients, train(bare, lambda: None), rtol=0, atol=0)
    run = shardscope.load(tmp_path, kinds="attention_logit", stats=STATS)
    if how == "compiled":
        assert not run.present.any() and all("compiled code" in row.reason for row in run.rows)
    else:
        steps, counts = run.series("attention_logit.count/layers.1.self_attn")
        assert (list(steps), list(counts)) == ([1, 3], [2 * (6 + 4)] * 2)
