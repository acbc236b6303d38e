"""All adapters together. Where their descriptions differ, the first in the list is believed."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from shardscope.adapters.base import Adapter, LoopListener, all_weights
from shardscope.adapters.descriptions import (
    ModelDescription,
    ModuleCall,
    RankDescription,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.dtensor import DTensorAdapter
from shardscope.adapters.fsdp import Fsdp1Adapter, Fsdp2Adapter
from shardscope.adapters.layers import LayersAdapter
from shardscope.adapters.megatron import MegatronAdapter
from shardscope.adapters.model import ModelReader, Node, Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.pipelining import PipeliningAdapter
from shardscope.adapters.pytorch import PyTorchAdapter
from shardscope.core.grid import RankView
from shardscope_hooks.attachments import Removable

ADAPTERS: list[type[Adapter]] = [
    MegatronAdapter,
    PipeliningAdapter,
    DTensorAdapter,
    Fsdp2Adapter,
    Fsdp1Adapter,
    PyTorchAdapter,
    LayersAdapter,
]


class Frameworks:
    """What all frameworks together say of one rank's model and optimizers."""

    def __init__(self, model: object, optimizer: object) -> None:
        given = _listed(model)
        self.chunks = ModelReader(_unwrap, _rename).read(given)
        self._adapters = [cls(self.chunks, given) for cls in ADAPTERS]
        self.model = _combined([adapter.describe_model() for adapter in self._adapters])
        names = self.model.weight_names
        for chunk in self.chunks:
            chunk.weights = [own for own in chunk.weights if names.get(own, own.name) is not None]
            for weight in chunk.weights:
                weight.name = names.get(weight) or weight.name

        adapted = [_adapt(own) for own in _listed(optimizer) if own is not None]
        self.optimizers = list({id(own.optimizer): own for own in adapted}.values())

    def describe_ranks(self) -> list[RankDescription]:
        return [adapter.describe_ranks() for adapter in self._adapters]

    def attach(self, listener: LoopListener, view: RankView) -> Iterator[Removable]:
        for adapter in self._adapters:
            yield from adapter.attach(listener, view)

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

    def parameters(self) -> Iterator[torch.Tensor]:
        for weight in all_weights(self.chunks):
            parameter = self.parameter_of(weight)
            if parameter is not None:
                yield parameter


def _listed(given: object) -> list[object]:
    return list(given) if isinstance(given, (list, tuple)) else [given]


def _unwrap(module: nn.Module) -> nn.Module | None:
    for cls in ADAPTERS:
        inner = cls.unwrap(module)
        if inner is not None:
            return inner
    return None


def _rename(owner: Node, key: str, member: object) -> str | None:
    for cls in ADAPTERS:
        renamed = cls.rename(owner, key, member)
        if renamed is not None:
            return renamed
    return None


def _adapt(optimizer: object) -> OptimizerAdapter:
    for cls in ADAPTERS:
        adapter = cls.adapt_optimizer(optimizer)
        if adapter is not None:
            return adapter
    raise ValueError(
        f"optimizer is a {type(optimizer).__name__}, not a torch.optim or Megatron optimizer; leave"
        " it out and call monitor.step() just before updating the weights"
    )


def _combined(descriptions: Sequence[ModelDescription]) -> ModelDescription:
    """Each item from the first description that has something to say about it."""
    items = {}
    for description in reversed(descriptions):
        items.update({name: value for name, value in vars(description).items() if value})
    return ModelDescription(**items)
