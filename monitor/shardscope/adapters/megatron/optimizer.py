"""Megatron's optimizers, and the private API by which its distributed one tells its slices."""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Iterable
from typing import Any

import torch

from shardscope.adapters.descriptions import WeightDescription
from shardscope.adapters.groups import ranks_of
from shardscope.adapters.megatron.weight_shards import is_weight_shard, without_padding
from shardscope.adapters.optimizers import (
    MASTER,
    ClippingNorm,
    Group,
    OptimizerAdapter,
    OptimizerListener,
    keys_of_classes,
    may_scale_state,
    per_element,
    true_state,
)
from shardscope.core.grid import RankView
from shardscope.core.placement import Copies, ShardingInfo
from shardscope_hooks.attachments import OutermostWrapper, Removable


class MegatronOptimizer(OptimizerAdapter):
    """Wraps ``step``: the inner optimizers' hooks fire after clipping, and not on an overflow."""

    keeps_masters = True

    def __init__(self, optimizer: Any) -> None:
        self._norm: torch.Tensor | float | None = None
        self._optimizer = optimizer
        self._wrapper: OutermostWrapper | None = None
        self._parts = [part for part in _leaves(optimizer) if not _is_stub(part)]
        self.skips_overflows = any(getattr(part, "grad_scaler", None) for part in self._parts)
        self._part_of: dict[torch.Tensor, Any] = {}
        for part in self._parts:
            self._part_of.update(dict.fromkeys(_trained(part), part))
        self._shared_among = _layer_wise_weights(optimizer)
        """The number of replicas, for each weight that one of them updates for all."""
        self.widens_state = any(may_scale_state(part.optimizer) for part in self._parts)

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    def attach(self, listener: OptimizerListener) -> list[Removable]:
        self._wrapper = OutermostWrapper(self._optimizer, "step", self.around_step(listener))
        return [self._wrapper]

    def stay_attached(self) -> None:
        """Get in front of ``--optimizer-cuda-graph``, which calls ``step`` only to capture it."""
        if self._wrapper is not None:
            self._wrapper.move_outermost()

    def parameters(self) -> Iterable[torch.Tensor]:
        return self._part_of.keys() | self._shared_among.keys()

    def groups(self) -> Iterable[Group]:
        outer: dict[int, torch.Tensor] = {}
        for parameter in self._part_of:  # The model's own come before their master copies.
            outer.setdefault(id(self._inner_parameter(parameter)), parameter)
        for part in self._parts:
            for group in part.optimizer.param_groups:
                inner_ids = map(id, group["params"])
                yield Group(group, [outer[key] for key in inner_ids if key in outer])

    def gradient_start(self, parameter: torch.Tensor) -> int:
        part = self._part_of.get(parameter)
        if part is None or parameter not in getattr(part, "model_param_gbuf_map", ()):
            return 0
        return int(part._get_model_param_range_map(parameter)["param"].start)

    def note_result(self, result: object) -> None:
        """Keep the norm from a step's result: success, gradient norm and count of zeros."""
        self._norm = result[1] if isinstance(result, tuple) and len(result) > 1 else None

    def clipping_limit(self) -> float:
        configs = [getattr(part, "config", None) for part in (self._optimizer, *self._parts)]
        return max(float(getattr(config, "clip_grad", 0) or 0) for config in configs)

    def clipping_norm(self) -> ClippingNorm | None:
        norm, self._norm = self._norm, None
        if norm is None or not self.clipping_limit():
            return None
        # Multi-token prediction may have a norm of its own.
        covered = [
            weight for weight in self.parameters() if not getattr(weight, "grad_norm_group", None)
        ]
        return ClippingNorm(norm, covered)

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        part = self._part_of.get(parameter)
        if part is None:  # Only its owner's gradient may have been reduced.
            return None
        gradient = getattr(parameter, "main_grad", parameter.grad)
        if gradient is None or not _is_distributed(part):
            return self._unpadded(parameter, gradient)
        if parameter not in part.model_param_gbuf_map:
            return None
        # The rest of the buffer looks plausible, but was never reduced.
        valid = part._get_model_param_range_map(parameter)["param"]
        return self._unpadded(parameter, gradient.view(-1)[valid.start : valid.end])

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        master = self.state(parameter, MASTER)  # It is made by the first step.
        if master is not None:
            return master
        return self._unpadded(parameter, self._inner_parameter(parameter))

    def state(self, parameter: torch.Tensor, key: str) -> torch.Tensor | None:
        inner = self._inner_parameter(parameter)
        if inner is None:
            return None
        stored = self._state(parameter).get(key)
        state = true_state(self._part_of[parameter].optimizer, inner, key, stored)
        return self._unpadded(parameter, state)

    def sharding(
        self, parameter: torch.Tensor, kind: str, weight: WeightDescription, view: RankView
    ) -> ShardingInfo:
        # Each optimizer instance splits the tensor among so many consecutive copies. The
        # layer-wise one gives all of it to one of them.
        part, slices = self._part_of.get(parameter), self._shared_among.get(parameter, 1)
        if part is not None and _is_distributed(part):
            slices = len(ranks_of(part.data_parallel_group))
        copies = weight.sharding.copies or view.whole_copy()
        if slices > 1:
            number = copies.number // slices
            copies = Copies(number, copies.total // slices, view.rank, is_spare=number > 0)
        return dataclasses.replace(weight.sharding, copies=copies)

    def loss_scale(self) -> torch.Tensor | None:
        scale: torch.Tensor = self._optimizer.get_loss_scale()
        return scale

    def expected_keys(self) -> set[str] | None:
        return keys_of_classes(part.optimizer for part in self._parts) if self._parts else None

    def existing_keys(self) -> set[str]:
        return {key for parameter in self.parameters() for key in self._state(parameter)}

    def _unpadded(self, parameter: torch.Tensor, piece: torch.Tensor | None) -> torch.Tensor | None:
        """This rank's piece of a weight's gradient, master or state, without a shard's padding."""
        if piece is None or not is_weight_shard(parameter):
            return piece
        return without_padding(parameter, piece, self.gradient_start(parameter))

    def _inner_parameter(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The tensor that the inner optimizer updates, or None if this rank has no slice."""
        part = self._part_of.get(parameter)
        if part is None:
            return None
        if not _is_distributed(part):
            return getattr(parameter, "main_param", parameter)
        if parameter not in part.model_param_gbuf_map:
            return None
        group, position = part.model_param_group_index_map[parameter]
        inner: torch.Tensor = part.optimizer.param_groups[group]["params"][position]
        return inner

    def _state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        """Read a parameter's state directly. Megatron's accessor would add entries to that
        defaultdict, and a checkpoint's moments are loaded only into one that is still empty.
        """
        inner = self._inner_parameter(parameter)
        if inner is None:
            return {}
        return per_element(self._part_of[parameter].optimizer.state.get(inner, {}), inner)


def _leaves(optimizer: Any) -> list[Any]:
    if isinstance(optimizer, torch.optim.Optimizer):  # The layer-wise one wraps only in bf16.
        return [types.SimpleNamespace(optimizer=optimizer)]
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [leaf for inner in optimizer.chained_optimizers for leaf in _leaves(inner)]


def _layer_wise_weights(optimizer: Any) -> dict[torch.Tensor, int]:
    """Count the replicas for each weight that the layer-wise optimizer (Muon) gives to one."""
    counts: dict[torch.Tensor, int] = {}
    for name in ("dp_cp_params_list", "expt_dp_params_list"):
        by_replica = getattr(optimizer, name, None) or []
        for weights in by_replica:
            counts.update(dict.fromkeys(weights, len(by_replica)))
    for inner in getattr(optimizer, "chained_optimizers", ()):
        counts |= _layer_wise_weights(inner)
    return counts


def _is_stub(part: Any) -> bool:
    return getattr(part, "is_stub_optimizer", False) or part.optimizer is None


def _is_distributed(part: Any) -> bool:
    return hasattr(part, "model_param_gbuf_map")


def _trained(part: Any) -> list[torch.Tensor]:
    """The model's own parameters, including those of which this rank has no slice."""
    if _is_distributed(part):
        return [parameter for buffer in part.buffers for parameter in buffer.params]
    groups = list(getattr(part, "float16_groups", ()))
    groups += [group["params"] for group in part.optimizer.param_groups]
    return [parameter for group in groups for parameter in group]
