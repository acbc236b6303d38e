"""All adapters together: the first that knows an answer gives it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import nn

from shardscope.adapters.base import Adapter, Position
from shardscope.adapters.dtensor import DTensorAdapter
from shardscope.adapters.fsdp import Fsdp1Adapter, Fsdp2Adapter
from shardscope.adapters.layers import LayersAdapter
from shardscope.adapters.megatron import MegatronAdapter
from shardscope.adapters.pipelining import PipeliningAdapter
from shardscope.adapters.wrappers import WrappersAdapter
from shardscope.capture.model import Chunk, Node, Weight, read_model
from shardscope.core.messages import name_ranks
from shardscope.core.placement import ShardingInfo
from shardscope.group import Axes, ProcessGroup, from_axes, world

T = TypeVar("T")


class Stack:
    """The frameworks that one model is built from."""

    def __init__(self, model: object) -> None:
        fsdp2 = Fsdp2Adapter()
        self.adapters: list[Adapter] = [
            MegatronAdapter(),
            PipeliningAdapter(model),
            DTensorAdapter(fsdp2),
            fsdp2,
            Fsdp1Adapter(),
            WrappersAdapter(),
            LayersAdapter(),
        ]
        self.chunks: list[Chunk] = read_model(model, self)
        for adapter in self.adapters:
            adapter.inspect(self.chunks)
        self._substituting = [
            a for a in self.adapters if type(a).parameter is not Adapter.parameter
        ]

    def first(self, ask: Callable[[Adapter], T | None]) -> T | None:
        for adapter in self.adapters:
            if (answer := ask(adapter)) is not None:
                return answer
        return None

    def spread(self, ask: Callable[[Adapter], ShardingInfo | None]) -> ShardingInfo:
        spread = ShardingInfo()
        for adapter in self.adapters:
            spread |= ask(adapter) or ShardingInfo()
        return spread

    def unwrap(self, module: nn.Module) -> nn.Module | None:
        return self.first(lambda adapter: adapter.unwrap(module))

    def key(self, owner: Node, key: str, member: object) -> str | None:
        return self.first(lambda adapter: adapter.key(owner, key, member))

    def parameter(self, weight: Weight) -> torch.Tensor | None:
        for adapter in self._substituting:
            if (parameter := adapter.parameter(weight)) is not None:
                return parameter
        return weight.parameter

    def arrangement(self, given: ProcessGroup | None) -> ProcessGroup:
        """The user's group if the model bears it out, or else the one that the model shows."""
        if given is None:
            return self._discover()
        for adapter in self.adapters:
            adapter.check_given(given)
        return given

    def settle(self, position: Position) -> None:
        for adapter in self.adapters:
            adapter.position = position

    def _discover(self) -> ProcessGroup:
        size = world()[1]
        axes: Axes = {}
        for adapter in self.adapters if size > 1 else ():
            axes = adapter.axes() | axes
        if "cp" in axes and len({*axes["cp"]} & {*axes.get("dp", ())}) > 1:
            del axes["dp"]  # Gradients are reduced over both; what cp leaves is derived.
        if "dp" in axes and math.prod(map(len, axes.values())) < size:
            found = "; ".join(f"{axis} over {name_ranks(ranks)}" for axis, ranks in axes.items())
            raise ValueError(
                f"the model's groups ({found}) do not account for all {size} ranks; describe them"
                " with group=shardscope.ProcessGroup(tp_degree=..., pp_degree=...), or"
                " ProcessGroup(ranks=...) to watch only some"
            )
        for adapter in self.adapters if size > 1 else ():
            adapter.check_found(axes)
        return from_axes(axes)
