"""Give a reference the expert loads and the attention of the frameworks' own models.

Loads are read from what the experts receive, and logits are computed whole, from queries and keys.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from support.attention import ATTENTION, add_attention, causal, one_hot_counts, products

ALL_KINDS = ("activation", "activation_grad", "weight", "weight_grad", "expert_load", *ATTENTION)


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


def follow_attention(reference):
    """Only for a rank's own process: it replaces ``scaled_dot_product_attention`` for good."""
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
    return reference
