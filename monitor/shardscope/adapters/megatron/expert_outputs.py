"""Where Megatron's experts show their outputs, and which of their weights are stacked.

The experts return their outputs multiplied by the router's weights, which are divided out again.
Under expert tensor parallelism they return partial sums. The all-to-all dispatcher then shows the
whole outputs, on the rank that the tokens came from.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardscope.adapters.base import ExpertListener, all_nodes, all_weights, is_a, named_arguments
from shardscope.adapters.descriptions import ExpertParts, ExpertTap, StackedExperts
from shardscope.adapters.experts import fixed_experts, no_parts
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.attachments import MethodWrapper, Removable
from shardscope_hooks.members import Part
from shardscope_hooks.private import outside_dispatch_modes

_ARGUMENTS = ("permuted_local_hidden_states", "tokens_per_expert", "permuted_probs")
_MERGE_ALL_RANKS = ShardingInfo.of(Placement.SHARDED, Source.MEGATRON)
_PARTIAL = (
    "its experts return partial sums, which only the alltoall dispatcher shows added up, outside"
    " compiled code; use that, or --expert-tensor-parallel-size 1"
)


def expert_taps(chunks: Sequence[Chunk]) -> dict[Node, ExpertTap]:
    taps = {}
    for experts, layer in _expert_layers(chunks):
        assert experts.parent is not None
        count = layer.config.num_moe_experts
        if _is_split(layer):
            local = fixed_experts(range(count))
            taps[experts.parent] = ExpertTap(
                experts, count, no_parts, local, _PARTIAL, is_first=False, sharding=_MERGE_ALL_RANKS
            )
        else:
            pick = functools.partial(_pick, _weights_part(layer))
            local = fixed_experts(_local_experts(layer))
            taps[experts] = ExpertTap(experts, count, pick, local, sharding=_MERGE_ALL_RANKS)
    return taps


def follow_dispatchers(chunks: Sequence[Chunk], listener: ExpertListener) -> list[Removable]:
    handles: list[Removable] = []
    for _, layer in _expert_layers(chunks):
        dispatcher = getattr(layer, "token_dispatcher", None)
        if _is_split(layer) and is_a(dispatcher, "MoEAlltoAllTokenDispatcher"):
            follower = _Dispatch(dispatcher, listener, _weights_part(layer))
            handles.append(MethodWrapper(dispatcher, "dispatch_preprocess", follower.sort))
            handles.append(MethodWrapper(dispatcher, "combine_postprocess", follower.unsort))
    return handles


class _Dispatch:
    """Follows a rank's own tokens, from when they are sorted by expert until they are back."""

    def __init__(self, dispatcher: Any, listener: ExpertListener, weights_part: str) -> None:
        self._dispatcher = weakref.proxy(dispatcher)
        self._listener = listener
        self._weights_part = weights_part
        self._weights: torch.Tensor | None = None

    def sort(self, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._weights = result[1].detach() if self._listener.wants_parts() else None
        return result

    def unsort(self, method: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._weights is not None:
            weights, self._weights = self._weights, None
            with outside_dispatch_modes():
                counts = self._dispatcher.routing_map.sum(dim=0)
                if self._dispatcher.drop_and_pad:
                    counts = torch.full_like(counts, len(outputs) // len(counts))
            parts = [(Part.OUTPUTS.value, outputs), (Part.COUNTS.value, counts)]
            self._listener.forget_parts()
            self._listener.see_parts([*parts, (self._weights_part, weights)])
        return method(outputs, *args, **kwargs)


def stacked_experts(chunks: Sequence[Chunk]) -> dict[Weight, StackedExperts]:
    """The weights of ``GroupedMLP``, and those of ``moe_single_grouped_weight``."""
    layer_of, stacks = dict(_expert_layers(chunks)), {}
    for weight in all_weights(chunks) if layer_of else ():
        owner = weight.owner
        is_single = hasattr(owner.module, "num_gemms") and weight.attribute in ("weight", "bias")
        experts = owner.parent if is_single else owner
        if experts in layer_of and (is_single or is_a(owner.module, "GroupedMLP")):
            layer = layer_of[experts]
            stacks[weight] = StackedExperts(layer.config.num_moe_experts, _local_experts(layer))
    return stacks


def _expert_layers(chunks: Sequence[Chunk]) -> Iterator[tuple[Node, Any]]:
    """Yield the routed experts of each MoE layer, with that layer."""
    for node in all_nodes(chunks):
        layer = None if node.parent is None else node.parent.module
        has_experts = getattr(getattr(layer, "config", None), "num_moe_experts", None)
        is_moe_layer = has_experts and hasattr(layer, "local_expert_indices")
        if is_moe_layer and node.module is getattr(layer, "experts", None):
            yield node, layer


def _pick(weights: str, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> ExpertParts:
    call = named_arguments(_ARGUMENTS, args, kwargs)
    counts, probs = call.get("tokens_per_expert"), call.get("permuted_probs")
    if counts is None or probs is None:
        return []
    return [(Part.OUTPUTS.value, output[0]), (Part.COUNTS.value, counts), (weights, probs)]


def _is_split(layer: Any) -> bool:
    return bool((getattr(layer.config, "expert_tensor_parallel_size", None) or 1) > 1)


def _weights_part(layer: Any) -> str:
    is_on_input = getattr(layer.config, "moe_apply_probs_on_input", False)
    part: str = Part.USED_WEIGHTS.value if is_on_input else Part.WEIGHTS.value
    return part


def _local_experts(layer: Any) -> range:
    return range(layer.local_expert_indices[0], layer.local_expert_indices[-1] + 1)
