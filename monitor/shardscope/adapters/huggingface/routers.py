"""The routers of transformers' models. Most return their choices, and some only their logits."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import nn

from shardscope.adapters.base import is_a
from shardscope.adapters.descriptions import Router, find_bias
from shardscope.adapters.model import Node
from shardscope_hooks.routing import count_choices

_ROUTER = re.compile(r"(Router|MoE\w*Gate|TopKGating)$")
_EXPERT_COUNTS = ("n_routed_experts", "num_experts", "out_features")
_CHOICE_COUNTS = ("top_k", "topk", "num_experts_per_tok")
_TOP_K_OF_LOGITS = (
    "Llama4Router",
    "JetMoeTopKGating",
    "GraniteMoeTopKGating",
    "GraniteMoeHybridTopKGating",
    "GraniteMoeSharedTopKGating",
)
"""Routers that take the largest of the logits which they return last."""
_TOP_K_IN_LAYER = (
    "DbrxFFN",
    "FlexOlmoSparseMoeBlock",
    "HunYuanMoEV1Moe",
    "JambaSparseMoeBlock",
    "MiniMaxSparseMoeBlock",
    "MixtralSparseMoeBlock",
    "OlmoeSparseMoeBlock",
    "Qwen2MoeSparseMoeBlock",
    "Qwen3MoeSparseMoeBlock",
    "Qwen3NextSparseMoeBlock",
)
"""Layers that take the top k themselves, in the releases whose routers return only logits."""


def describe_router(node: Node) -> Router | None:
    """Describe a child of one of transformers' modules, or return None if it is no router."""
    assert node.parent is not None
    module, layer = node.module, node.parent.module
    is_gate = isinstance(module, nn.Linear) and node.name.rpartition(".")[2] in ("gate", "router")
    has_router_class = any(_ROUTER.search(cls.__name__) for cls in type(module).__mro__)
    has_experts = hasattr(layer, "experts") or is_a(module, *_TOP_K_OF_LOGITS)
    if not (has_experts and (is_gate or has_router_class)):
        return None
    experts = _number_of_experts(module, layer)
    if experts is None:
        return None

    top_k = _first_number((module, layer, getattr(module, "config", None)), _CHOICE_COUNTS)
    if is_a(module, "SwitchTransformersTop1Router"):  # It returns its choices after dropping some.
        return Router(experts, _last_tensor, functools.partial(_count_largest, 1))
    if top_k is not None and is_a(module, *_TOP_K_OF_LOGITS):
        return Router(experts, _last_tensor, functools.partial(_count_largest, top_k))
    if top_k is not None and is_a(layer, *_TOP_K_IN_LAYER):
        pick = functools.partial(_choices_or_logits, top_k)
        return Router(experts, pick, functools.partial(_count_largest, top_k))
    return Router(experts, functools.partial(_choices, top_k), bias=find_bias(node))


def _number_of_experts(module: nn.Module, layer: nn.Module) -> int | None:
    linears = [child for child in module.children() if isinstance(child, nn.Linear)]
    owners = (module, layer, getattr(layer, "experts", None), *linears)
    return _first_number(owners, _EXPERT_COUNTS)


def _first_number(owners: tuple[object, ...], names: tuple[str, ...]) -> int | None:
    for owner in owners:
        for name in names:
            value = getattr(owner, name, None)
            if isinstance(value, int):
                return value
    return None


def _choices(top_k: int | None, output: Any) -> torch.Tensor | None:
    """Pick the output's one integer tensor, if its last dim is a token's choices and no mask."""
    found = []
    for item in output if isinstance(output, (tuple, list)) else ():
        if isinstance(item, torch.Tensor) and not item.is_floating_point():
            found.append(item)
    is_understood = len(found) == 1 and found[0].dim() > 1 and found[0].shape[-1] == top_k
    return found[0] if is_understood else None


def _choices_or_logits(top_k: int, output: Any) -> torch.Tensor | None:
    return output if isinstance(output, torch.Tensor) else _choices(top_k, output)


def _last_tensor(output: Any) -> torch.Tensor | None:
    last: torch.Tensor = output[-1]
    return last


def _count_largest(top_k: int, choices_or_logits: torch.Tensor, experts: int) -> torch.Tensor:
    choices = choices_or_logits
    if choices.is_floating_point():
        choices = choices.topk(top_k, dim=-1).indices
    return count_choices(choices, experts)
