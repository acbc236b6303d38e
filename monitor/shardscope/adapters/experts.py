"""Experts that any model may have: a list of modules, or weights that stack them along dim 0."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, all_nodes, all_weights
from shardscope.adapters.descriptions import (
    ExpertParts,
    ExpertTap,
    ModelDescription,
    StackedExperts,
)
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.adapters.torch.dtensor_placements import is_dtensor
from shardscope_hooks.members import Part
from shardscope_hooks.outputs import all_tensors, output_tensors
from shardscope_hooks.tensors import Unmeasurable

_EXPERT_KEY = re.compile(r"(?:expert_)?([0-9]+)")
_ROUTER_KEYS = ("router", "gate")
_LEVELS_BELOW_LAYER = 2
_MAY_BE_WEIGHTED = (
    "its experts are called with several tensors, so their outputs may have the router's weights"
)


class ExpertsAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._nodes = all_nodes(chunks)
        self._weights = all_weights(chunks)

    def describe_model(self) -> ModelDescription:
        return ModelDescription(expert_taps=self._taps(), stacked_experts=self._stacks())

    def _taps(self) -> Mapping[Node, ExpertTap]:
        by_layer: dict[Node, dict[Node, int]] = {}
        for node in self._nodes:
            layer, match = node.parent, _EXPERT_KEY.fullmatch(_key_of(node))
            if layer is not None and match is not None and _key_of(layer) == "experts":
                by_layer.setdefault(layer, {})[node] = int(match[1])
        taps = {}
        for layer, numbers in by_layer.items():
            count = max(numbers.values()) + 1
            for node, number in numbers.items():
                local = fixed_experts(range(number, number + 1))
                taps[node] = ExpertTap(layer, count, _pick_output, local, _MAY_BE_WEIGHTED)
        return taps

    def _stacks(self) -> Mapping[Weight, StackedExperts]:
        """Find the weights that have one slice for each output of a router beside them."""
        stacks, owners = {}, set()
        for dims in (3, 2):  # A matrix is a stack of biases only beside a stack of matrices.
            for weight in self._weights:
                parameter, owner = weight.parameter, weight.owner
                if parameter is None or torch.nn.parameter.is_lazy(parameter):
                    continue
                if min(parameter.dim(), 3) != dims or (dims == 2 and owner not in owners):
                    continue
                is_torchs = type(owner.module).__module__.startswith("torch.nn.modules.conv")
                if not is_torchs and parameter.shape[0] == _routed_experts(owner):
                    stacks[weight] = StackedExperts(parameter.shape[0])
                    owners.add(owner)
        return stacks


def fixed_experts(local: range) -> Callable[[int | None], range]:
    """A tap's ``local_experts``, for a module whose experts are known before it is called."""
    return lambda count: local


def experts_of_stack(
    weight: Any, total: int, local: int | None = None
) -> Callable[[int | None], range]:
    """A tap's ``local_experts``, from the mesh over which one of the experts' weights is split."""
    ranks, coordinate = 1, 0
    # FSDP puts its own dims before that of expert parallelism, and gathers along them for a call.
    if is_dtensor(weight) and weight.placements[-1].is_shard(0):
        ranks, coordinate = weight.device_mesh.size(-1), weight.device_mesh.get_coordinate()[-1]
    return functools.partial(_local_experts, total, ranks, coordinate, local)


def _local_experts(
    total: int, ranks: int, coordinate: int, known_count: int | None, count: int | None
) -> range:
    count = count or known_count or total
    if count == total:
        return range(total)
    if count * ranks != total:
        raise Unmeasurable(f"nothing says which {count} of its {total} experts this rank has")
    return range(coordinate * count, (coordinate + 1) * count)


def no_parts(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> ExpertParts:
    """A tap's ``pick``, for a module that only ends a call whose parts an adapter has passed on."""
    return []


def _pick_output(args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> ExpertParts:
    given = [tensor for tensor in all_tensors((args, kwargs)) if tensor.is_floating_point()]
    outputs = output_tensors(output)
    if not outputs or len(given) != 1:
        return []
    parts = [(Part.OUTPUTS.value, outputs[0][1])]
    if given[0].shape[:-1] == outputs[0][1].shape[:-1]:
        parts.append((Part.INPUTS.value, given[0]))
    return parts


def _key_of(node: Node) -> str:
    return node.name.rpartition(".")[2]


def _routed_experts(owner: Node) -> int | None:
    """The number of outputs of the nearest router around a module, if there is one."""
    for layer in (owner, *owner.ancestors())[: _LEVELS_BELOW_LAYER + 1]:
        for key in _ROUTER_KEYS:
            router = private.children(layer.module).get(key)
            if router is not None:
                return _outputs_of(router)
    return None


def _outputs_of(router: nn.Module) -> int | None:
    for module in router.modules():
        for name in ("num_experts", "n_routed_experts", "out_features"):
            if isinstance(vars(module).get(name), int):
                return int(vars(module)[name])
    return None
