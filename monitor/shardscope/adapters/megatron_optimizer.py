"""Megatron's optimizers, and the private API by which its distributed one tells its slices."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from shardscope.adapters.base import Removable
from shardscope.adapters.megatron import NEEDS_OPTIMIZER
from shardscope.adapters.optimizers import Driver, Listener, expected_keys, per_element
from shardscope.core.placement import Copies, ShardingInfo
from shardscope.group import ranks_of
from shardscope_hooks.attachments import MethodWrapper


class MegatronDriver(Driver):
    """Wraps ``step``: the inner optimizers' hooks fire after clipping, and not on an overflow."""

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        self._parts = [part for part in _leaves(optimizer) if not _is_stub(part)]
        self.skips_overflows = any(getattr(p, "grad_scaler", None) for p in self._parts)
        self._owners: dict[int, tuple[torch.Tensor, Any]] = {
            id(parameter): (parameter, part) for part in self._parts for parameter in _trained(part)
        }

    def attach(self, listener: Listener) -> list[Removable]:
        def step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            listener.begin(self)
            listener.gradients_ready(self)
            result = method(*args, **kwargs)
            listener.end(self)
            return result

        return [MethodWrapper(self.optimizer, "step", step)]

    def parameters(self) -> Iterable[torch.Tensor]:
        return (parameter for parameter, _ in self._owners.values())

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        gradient = getattr(parameter, "main_grad", parameter.grad)
        part = self._owners[id(parameter)][1]
        if gradient is None or not _is_distributed(part):
            return gradient
        if parameter not in part.model_param_gbuf_map:
            return None
        # The rest of the buffer looks plausible, but was never reduced.
        valid = part._get_model_param_range_map(parameter)["param"]
        return gradient.view(-1)[valid.start : valid.end]

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        part = self._owners[id(parameter)][1]
        inner = _inner_parameter(part, parameter)
        if inner is None:
            return None
        # A precision-aware optimizer makes its own master copy, at its first step.
        master = _state_tensor(part.optimizer, inner, _MASTER)
        return inner if master is None else master

    def state(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor]:
        part = self._owners[id(parameter)][1]
        inner = _inner_parameter(part, parameter)
        if inner is None:
            return {}
        keys = per_element(part.optimizer.state.get(inner, {}), inner).keys() - {_MASTER}
        return {key: _state_tensor(part.optimizer, inner, key) for key in keys}

    def spread(self, parameter: torch.Tensor, usual: ShardingInfo) -> ShardingInfo:
        part = self._owners[id(parameter)][1]
        if not _is_distributed(part):
            return usual
        # Each optimizer instance splits the tensor among so many consecutive copies.
        ranks = ranks_of(part.data_parallel_group)
        whole = usual.copies or self.position.whole_copy()
        number = whole.number // len(ranks)
        copies = Copies(number, whole.total // len(ranks), self.position.rank, is_spare=number > 0)
        withheld_because = (
            None if usual.withheld_because == NEEDS_OPTIMIZER else usual.withheld_because
        )
        return dataclasses.replace(
            usual, copies=whole if len(ranks) == 1 else copies, withheld_because=withheld_because
        )

    def loss_scale(self) -> torch.Tensor | None:
        scale: torch.Tensor = self.optimizer.get_loss_scale()
        return scale

    def expected_keys(self) -> set[str] | None:
        keys = [expected_keys(part.optimizer) for part in self._parts]
        return None if None in keys or not keys else {key for own in keys for key in own or ()}


_MASTER = "master_param"


def _inner_parameter(part: Any, parameter: torch.Tensor) -> torch.Tensor | None:
    """What the inner torch optimizer has in place of a parameter. None if this rank has no slice.

    Megatron's own accessor is of no use here: it adds entries to the state as it reads.
    """
    if not _is_distributed(part):
        return getattr(parameter, "main_param", parameter)
    if parameter not in part.model_param_gbuf_map:
        return None
    group, position = part.model_param_group_index_map[parameter]
    inner: torch.Tensor = part.optimizer.param_groups[group]["params"][position]
    return inner


def _state_tensor(optimizer: Any, inner: torch.Tensor, key: str) -> Any:
    # The state is a defaultdict, and Megatron loads moments only into one that is empty.
    value = optimizer.state.get(inner, {}).get(key)
    is_narrow = value is not None and value.dtype is not torch.float32
    if is_narrow and hasattr(optimizer, "get_unscaled_state"):  # TransformerEngine scales these.
        return optimizer.get_unscaled_state(inner, key)
    return value


def _leaves(optimizer: Any) -> list[Any]:
    chained = getattr(optimizer, "chained_optimizers", None)
    return [optimizer] if chained is None else [leaf for o in chained for leaf in _leaves(o)]


def _is_stub(part: Any) -> bool:
    return getattr(part, "is_stub_optimizer", False) or part.optimizer is None


def _is_distributed(part: Any) -> bool:
    return hasattr(part, "model_param_gbuf_map")


def _trained(part: Any) -> list[torch.Tensor]:
    """The model's own parameters, including those of which this rank has no slice."""
    if _is_distributed(part):
        return [parameter for buffer in part.buffers for parameter in buffer.params]
    groups = [group["params"] for group in part.optimizer.param_groups]
    return [p for group in [*getattr(part, "float16_groups", ()), *groups] for p in group]
