"""Give a reference the expert loads and the attention of the frameworks' own models.

Loads are read from what the experts receive, and logits are computed whole, from queries and keys.
"""

import functools
import math

import torch
import torch.nn.functional as F
from torch import nn

from support.attention import ATTENTION, add_attention, causal, one_hot_counts, products

ALL_KINDS = ("activation", "activation_grad", "weight", "weight_grad", "expert_load", *ATTENTION)
ALL_KINDS += ("expert_output",)


def follow_routers(reference):
    for name, layer in reference.model.named_modules():
        for key in ("router", "gate"):
            router = getattr(layer, key, None)
            has_experts = hasattr(layer, "experts") or hasattr(layer, "routed_experts")
            if isinstance(router, nn.Module) and has_experts:
                _follow_router(reference, name, layer, key)
    return reference


def _follow_router(reference, layer_name, layer, key):
    name, router = f"{layer_name}.{key}".lstrip("."), getattr(layer, key)

    def on_call(module, count):
        module.register_forward_pre_hook(lambda _, args: reference.count(name, count(*args)))

    package = type(layer).__module__.partition(".")[0]
    if package == "megatron":
        on_call(layer.experts, lambda tokens, counts, *_: counts)
    elif package == "torchtitan":
        on_call(layer.routed_experts, lambda x, _, choices, counts: counts)
    elif package == "deepspeed":
        experts = router.wg.out_features
        on_call(
            router,
            lambda x, *_: one_hot_counts(
                F.linear(x, router.wg.weight).topk(router.k).indices, experts
            ),
        )
    elif isinstance(layer.experts, nn.ModuleList):
        for number, expert in enumerate(layer.experts):
            own = F.one_hot(torch.tensor(number), len(layer.experts))
            on_call(expert, lambda tokens, own=own: len(tokens) * own)
    else:
        on_call(
            layer.experts, lambda x, choices, *_: one_hot_counts(choices, layer.experts.num_experts)
        )

    def note_biases(*_):
        for owner_name, owner in ((name, router), (layer_name, layer)):
            for buffer_name, buffer in owner.named_buffers(recurse=False):
                if "bias" in buffer_name:
                    reference.add_once("router_bias", f"{owner_name}.{buffer_name}", buffer)

    router.register_forward_pre_hook(note_biases)


def follow_experts(reference):
    """Run each expert on its own tokens, apart from the model's call and without any weights."""
    for name, module in reference.model.named_modules():
        package, key = type(module).__module__.partition(".")[0], name.rpartition(".")[2]
        if key == "experts" and isinstance(module, nn.ModuleList):
            for number, expert in enumerate(module):
                note = functools.partial(_note_output, reference, name, number, len(module))
                expert.register_forward_hook(note)
        elif key == "experts" and package in _EXPERTS_APART and _EXPERTS_APART[package][0](module):
            note = functools.partial(_run_apart, reference, name, _EXPERTS_APART[package][1])
            module.register_forward_pre_hook(note)
        elif key == "routed_experts":
            last = getattr(module, "inner_experts", None) or module.w2
            are_ends = last is not getattr(module, "inner_experts", None)
            last.register_forward_hook(functools.partial(_split_output, reference, name, are_ends))
    return reference


def _note_output(reference, name, number, count, module, args, output):
    for other in range(count):
        reference.add_member(
            "expert_output", name, other, output if other == number else output[:0]
        )


def _split_output(reference, name, are_ends, module, args, output):
    ends = args[1] if are_ends else args[1].cumsum(0)
    for number, part in enumerate(output.tensor_split(ends.tolist())[:-1]):
        reference.add_member("expert_output", name, number, part)


def _run_apart(reference, name, run, module, args):
    was_training, reference.model.training = reference.model.training, False  # Nothing is noted.
    with torch.no_grad():
        outputs = run(module, *args)
    reference.model.training = was_training
    for number, output in enumerate(outputs):
        reference.add_member("expert_output", name, number, output)


def _megatrons_experts(module, tokens, counts, probs):
    outputs = []
    parts = zip(tokens.split(counts.tolist()), probs.split(counts.tolist()), strict=True)
    for expert, (own_tokens, own_probs) in zip(module.local_experts, parts, strict=True):
        output, bias = expert(own_tokens[own_probs != 0])
        outputs.append(output if bias is None else output + bias)
    return outputs


def _transformers_experts(module, tokens, choices, weights):
    outputs = []
    for expert in range(module.num_experts):
        chosen = tokens[(choices == expert).any(dim=-1)]
        ones = torch.ones(len(chosen), 1)
        outputs.append(type(module).forward.__wrapped__(module, chosen, ones.long() * expert, ones))
    return outputs


_EXPERTS_APART = {
    "megatron": (lambda module: hasattr(module, "local_experts"), _megatrons_experts),
    "transformers": (lambda module: hasattr(module, "is_transposed"), _transformers_experts),
}


def follow_attention(reference):
    """Follow attention and experts. It replaces ``scaled_dot_product_attention`` for good."""
    running, fused = [], F.scaled_dot_product_attention

    def attend(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
        logits = products(query, key, options.get("scale"))
        if attn_mask is not None:
            logits = logits.masked_fill(~attn_mask, -math.inf)
        add_attention(reference, running[-1], causal(logits) if is_causal else logits)
        return fused(query, key, value, attn_mask, dropout_p, is_causal, **options)

    def note_megatrons(core, args):
        queries, keys = (own.permute(1, 2, 0, 3) for own in args[:2])
        add_attention(reference, running[-1], causal(products(queries, keys, core.softmax_scale)))

    def leave(*_):
        running.pop()

    F.scaled_dot_product_attention = attend
    for name, module in reference.model.named_modules():
        module.register_forward_pre_hook(lambda *_, name=name: running.append(name))
        module.register_forward_hook(leave)
        if type(module).__name__ == "DotProductAttention":
            module.register_forward_pre_hook(note_megatrons)
    return follow_experts(reference)
