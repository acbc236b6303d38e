"""All adapters together. Where their descriptions differ, the first in the list is believed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters import private
from shardscope.adapters.base import (
    Adapter,
    AttentionListener,
    ExpertListener,
    LoopListener,
    all_weights,
)
from shardscope.adapters.deepspeed.adapter import DeepSpeedAdapter
from shardscope.adapters.descriptions import (
    ModelDescription,
    ModuleCall,
    RankDescription,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.experts import ExpertsAdapter
from shardscope.adapters.groups import world
from shardscope.adapters.huggingface.adapter import HuggingFaceAdapter
from shardscope.adapters.layers import LayersAdapter
from shardscope.adapters.megatron.adapter import MegatronAdapter
from shardscope.adapters.model import ModelReader, Node, Weight
from shardscope.adapters.optimizers import OptimizerAdapter, unwrap_optimizer
from shardscope.adapters.packed import PackedStorageAdapter
from shardscope.adapters.torch.adapter import PyTorchAdapter
from shardscope.adapters.torch.dtensor import DTensorAdapter
from shardscope.adapters.torch.fsdp import Fsdp1Adapter, Fsdp2Adapter
from shardscope.adapters.torch.pipelining import PipeliningAdapter, stages_of_schedule
from shardscope.adapters.torchtitan import TorchTitanAdapter
from shardscope.core.grid import RankView
from shardscope_hooks.attachments import Removable

ADAPTERS: list[type[Adapter]] = [
    MegatronAdapter,
    DeepSpeedAdapter,
    TorchTitanAdapter,
    HuggingFaceAdapter,
    PipeliningAdapter,
    DTensorAdapter,
    Fsdp2Adapter,
    Fsdp1Adapter,
    PyTorchAdapter,
    PackedStorageAdapter,
    LayersAdapter,
    ExpertsAdapter,
]


class Frameworks:
    """What all frameworks together say of one rank's model and optimizers."""

    def __init__(self, model: object, optimizer: object) -> None:
        given = stages_of_schedule(model) or _listed(model)
        self.chunks = ModelReader(_unwrap, _rename).read(given)
        self._adapters = [cls(self.chunks, given) for cls in ADAPTERS]
        self.model = _combined([adapter.describe_model() for adapter in self._adapters])
        names = self.model.weight_names
        for chunk in self.chunks:
            absent = {weight for weight in chunk.weights if names.get(weight, "") is None}
            chunk.weights = [weight for weight in chunk.weights if weight not in absent]
            for weight in chunk.weights:
                weight.name = names.get(weight) or weight.name

        # An optimizer may be listed twice, or both with and without a trainer's wrapper.
        adapters = filter(None, map(self._adapt, _listed(optimizer)))
        self.optimizers = list({id(adapter.optimizer): adapter for adapter in adapters}.values())

    def describe_ranks(self) -> list[RankDescription]:
        return [adapter.describe_ranks() for adapter in self._adapters]

    def attach(self, listener: LoopListener, view: RankView) -> Iterator[Removable]:
        for adapter in self._adapters:
            yield from adapter.attach(listener, view)

    def attach_to_attention(self, listener: AttentionListener) -> Iterator[Removable]:
        for adapter in self._adapters:
            yield from adapter.attach_to_attention(listener)

    def attach_to_experts(self, listener: ExpertListener) -> Iterator[Removable]:
        for adapter in self._adapters:
            yield from adapter.attach_to_experts(listener)

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        descriptions = [adapter.describe_tensor(call, view) for adapter in self._adapters]
        return functools.reduce(operator.or_, descriptions)

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        descriptions = [adapter.describe_weight(weight, view) for adapter in self._adapters]
        return functools.reduce(operator.or_, descriptions)

    def parameter_of(self, weight: Weight) -> torch.Tensor | None:
        """The parameter that an optimizer knows the weight as."""
        get_parameter = self.model.parameters.get(weight)
        return weight.parameter if get_parameter is None else get_parameter()

    def wrapper_prefixes(self) -> list[str]:
        """What names would begin with if the root's wrappers were part of the model."""
        prefixes = []
        for chunk in self.chunks:
            root_keys = private.children(chunk.root)
            for wrapper in chunk.wrappers[: chunk.root_wrappers]:
                prefixes += [f"{key}." for key in private.children(wrapper) if key not in root_keys]
        return prefixes

    def parameters(self) -> Iterator[torch.Tensor]:
        for weight in all_weights(self.chunks):
            parameter = self.parameter_of(weight)
            if parameter is not None:
                yield parameter

    def _adapt(self, optimizer: object) -> OptimizerAdapter | None:
        for adapter in self._adapters:
            adapted = adapter.adapt_optimizer(unwrap_optimizer(optimizer))
            if adapted is not None:
                return adapted
        if optimizer is None:
            return None
        raise ValueError(
            f"optimizer is a {type(optimizer).__name__}, not a torch.optim, Megatron or DeepSpeed"
            " optimizer; leave it out and call monitor.step() just before updating the weights"
        )


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


def unwrapped(module: nn.Module) -> nn.Module:
    """A submodule without the wrappers that the one-process model would not have."""
    inner = _unwrap(module, is_root=False)
    return module if inner is None else unwrapped(inner)


def _unwrap(module: nn.Module, is_root: bool) -> nn.Module | None:
    for cls in ADAPTERS:
        inner = cls.unwrap(module)
        if inner is not None:
            return inner
    return _inside_unknown_wrapper(module) if is_root and world()[1] > 1 else None


def _inside_unknown_wrapper(wrapper: nn.Module) -> nn.Module | None:
    """Unwrap hand-written data parallelism, which holds only the model and calls it ``module``."""
    children = private.children(wrapper)
    is_container = isinstance(wrapper, (nn.DataParallel, nn.ModuleDict, nn.Sequential))
    if list(children) != ["module"] or private.direct_parameters(wrapper) or is_container:
        return None
    return children["module"]


def _rename(owner: Node, key: str, member: object) -> str | None:
    for cls in ADAPTERS:
        renamed = cls.rename(owner, key, member)
        if renamed is not None:
            return renamed
    return None


def _combined(descriptions: Sequence[ModelDescription]) -> ModelDescription:
    """Take each field, or each key of a mapping, from the first description that sets it."""
    items: dict[str, Any] = {}
    for description in reversed(descriptions):
        for name, value in vars(description).items():
            if isinstance(value, Mapping):
                items[name] = {**items.get(name, {}), **value}
            elif value:
                items[name] = value
    return ModelDescription(**items)
