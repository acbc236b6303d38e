"""Tensors whose memory holds something other than their values: packed bits, or padding."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, all_weights, is_a
from shardscope.adapters.descriptions import (
    ModelDescription,
    ModuleCall,
    TensorDescription,
    ValueReader,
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
        readers = {weight: _reader_of(weight.parameter) for weight in self._weights}
        return ModelDescription(values={weight: own for weight, own in readers.items() if own})

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        for ancestor in call.node.ancestors():
            if _pads_its_tokens(ancestor.module):
                return TensorDescription.of(ShardingInfo.unreadable(_PADDED_EXPERTS))
        return TensorDescription()

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        if _is_packed(weight) and _reader_of(weight.parameter) is None:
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
    tensors = {*private.own_parameters(module), *dict(module.named_buffers(recurse=False))}
    return any(scale.format(weight.attribute) in tensors for scale in _SCALES)


def _reader_of(parameter: Any) -> ValueReader | None:
    if is_a(parameter, "Params4bit", package="bitsandbytes"):
        state = parameter.quant_state
        bytes_stored = parameter.numel() * parameter.element_size()
        is_whole = state is None or bytes_stored == (math.prod(state.shape) + 1) // 2
        return _unpack_4_bits if is_whole else None
    return None


def _unpack_4_bits(parameter: Any) -> torch.Tensor:
    if parameter.quant_state is None:  # It is quantised when it is moved to its device.
        return parameter.data  # type: ignore[no-any-return]
    dequantize = sys.modules["bitsandbytes.functional"].dequantize_4bit
    return dequantize(parameter.data, parameter.quant_state)  # type: ignore[no-any-return]


def _pads_its_tokens(module: Any) -> bool:
    """transformers' experts do where every rank is given all tokens."""
    if not vars(module).get("_is_expert_parallel"):
        return False
    distributed = getattr(getattr(module, "config", None), "distributed_config", None)
    return getattr(distributed, "ep_implementation", "all_reduce") == "all_reduce"
