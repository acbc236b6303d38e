"""Tensors whose memory holds something other than their values: packed bits, or padding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, all_weights, is_a
from shardscope.adapters.descriptions import (
    ModelDescription,
    ModuleCall,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.model import Chunk, Weight
from shardscope.core.grid import RankView
from shardscope.core.placement import ShardingInfo

_PACKED = "it is quantised, and cannot be unpacked here"
_PADDED_EXPERTS = (
    "its experts pad it with a row for each token that another rank's experts take; with"
    ' ep_implementation="all_to_all" they do not'
)
_SCALES = ("{}_scale", "{}_scale_inv", "{}_scales")


class PackedStorageAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._weights = all_weights(chunks)

    def describe_model(self) -> ModelDescription:
        unpackable = [weight for weight in self._weights if _can_unpack(weight.parameter)]
        return ModelDescription(values=dict.fromkeys(unpackable, _unpack_4_bits))

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        for ancestor in call.node.ancestors():
            if _pads_its_tokens(ancestor.module):
                return TensorDescription.of(ShardingInfo.unreadable(_PADDED_EXPERTS))
        return TensorDescription()

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        if _is_packed(weight) and not _can_unpack(weight.parameter):
            return WeightDescription(ShardingInfo.unreadable(_PACKED))
        return WeightDescription()


def _is_packed(weight: Weight) -> bool:
    module, parameter = weight.owner.module, weight.parameter
    if getattr(parameter, "quant_state", None) is not None:
        return True
    if weight.attribute == "weight" and vars(module).get("quant_state") is not None:
        return True  # FSDP has replaced bitsandbytes' parameter by a slice of it.
    if type(parameter) is not torch.nn.Parameter or parameter.element_size() > 1:
        return False
    tensors = {*private.direct_parameters(module), *dict(module.named_buffers(recurse=False))}
    return any(scale.format(weight.attribute) in tensors for scale in _SCALES)


def _can_unpack(parameter: Any) -> bool:
    """Whether the parameter is a whole 4-bit weight of bitsandbytes', and not a slice of one."""
    if not is_a(parameter, "Params4bit", package="bitsandbytes"):
        return False
    state = parameter.quant_state
    bytes_stored = parameter.numel() * parameter.element_size()
    return state is None or bool(bytes_stored == (math.prod(state.shape) + 1) // 2)


def _unpack_4_bits(parameter: Any) -> torch.Tensor:
    if parameter.quant_state is None:  # It is quantised when it is moved to its device.
        return parameter.data  # type: ignore[no-any-return]
    from bitsandbytes.functional import dequantize_4bit

    return dequantize_4bit(parameter.data, parameter.quant_state)  # type: ignore[no-any-return]


def _pads_its_tokens(module: Any) -> bool:
    """Whether these are transformers' experts in the mode that gives every rank all tokens."""
    if not vars(module).get("_is_expert_parallel"):
        return False
    distributed = getattr(getattr(module, "config", None), "distributed_config", None)
    return getattr(distributed, "ep_implementation", "all_reduce") == "all_reduce"
