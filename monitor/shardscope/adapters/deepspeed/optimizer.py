"""DeepSpeed's optimizers: ZeRO's, those for mixed precision, and a plain one in an engine."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from shardscope.adapters.deepspeed import zero
from shardscope.adapters.deepspeed.zero import Piece
from shardscope.adapters.descriptions import WeightDescription
from shardscope.adapters.optimizers import (
    ClippingNorm,
    Group,
    OptimizerAdapter,
    OptimizerListener,
    keys_of_classes,
    per_element,
)
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.placement import ShardingInfo
from shardscope_hooks.attachments import MethodWrapper, Removable

_GROUPS_OF_WEIGHTS = ("bit16_groups", "bf16_groups", "fp16_groups")
"""Each class keeps the model's own parameters under one of these names, whatever their dtype."""


class DeepSpeedOptimizer(OptimizerAdapter):
    """Wraps the step: the inner optimizer's hooks fire after clipping, and not on an overflow."""

    def __init__(self, optimizer: Any, engine: Any) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._engine = None if engine is None else weakref.ref(engine)
        self.skips_overflows = any(weight.dtype is torch.float16 for weight in self.parameters())
        self.keeps_masters = self._inner is not optimizer
        self._unsplit_pieces = dict(_pieces_without_zero(optimizer))

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    def attach(self, listener: OptimizerListener) -> list[Removable]:
        step = self.around_step(listener)
        if self._engine is None:
            return [MethodWrapper(self.optimizer, "step", step)]
        return [MethodWrapper(self._engine(), "_take_model_step", step)]  # It may clip first.

    def parameters(self) -> Iterable[torch.Tensor]:
        return [parameter for group in self.groups() for parameter in group.parameters]

    def groups(self) -> Iterable[Group]:
        settings = getattr(self._inner, "param_groups", [])
        for name in _GROUPS_OF_WEIGHTS:
            if hasattr(self.optimizer, name):
                weights = getattr(self.optimizer, name)
                # ZeRO-3 cuts each group into several.
                numbers = getattr(self.optimizer, "sub_group_to_group_id", range(len(weights)))
                return [
                    Group(settings[numbers[place]] if settings else {}, parameters)
                    for place, parameters in enumerate(weights)
                ]
        return [Group(group, group["params"]) for group in settings]

    def gradient_start(self, parameter: torch.Tensor) -> int:
        return 0 if zero.group_of(parameter) is None else zero.local_start(parameter)

    def clipping_limit(self) -> float:
        engine = None if self._engine is None else self._engine()
        if engine is not None:
            return float(engine.gradient_clipping())
        return float(getattr(self.optimizer, "clip_grad", 0))

    def clipping_norm(self) -> ClippingNorm | None:
        norm = zero.clipping_norm(self.optimizer)
        return None if norm is None else ClippingNorm(norm, self.parameters())

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        if zero.group_of(parameter) is None:
            return parameter.grad
        if zero.problem_with(self.optimizer, parameter, is_gradient=True):
            return parameter  # Its row is never read, and says why.
        return zero.local_gradient(self.optimizer, parameter)

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        piece = self._piece(parameter)
        return None if piece is None else piece.of(piece.whole)

    def state(self, parameter: torch.Tensor, key: str) -> torch.Tensor | None:
        piece = self._piece(parameter)
        if piece is None:
            return None
        state = self._state(piece.whole).get(key)
        return None if state is None else piece.of(state)

    def sharding(
        self, parameter: torch.Tensor, kind: str, weight: WeightDescription, view: RankView
    ) -> ShardingInfo:
        if zero.group_of(parameter) is None:
            return weight.sharding
        problem = zero.problem_with(self.optimizer, parameter, kind == kinds.WEIGHT_GRAD)
        if problem is not None:
            return ShardingInfo.unreadable(problem)
        others = dataclasses.replace(weight.sharding, copies=None)
        return zero.sharding_of_pieces(parameter, view) | others

    def loss_scale(self) -> float | None:
        optimizer = self.optimizer
        if getattr(optimizer, "custom_loss_scaler", False):
            return float(optimizer.external_loss_scale)
        if hasattr(optimizer, "loss_scaler"):
            return float(optimizer.loss_scaler.cur_scale)
        if not self.skips_overflows:
            return None
        from deepspeed import DeepSpeedEngine

        # An engine that scales losses itself does so only for optimizers that offer it a method.
        engine_scales = hasattr(DeepSpeedEngine, "scale")
        if engine_scales and not hasattr(optimizer, "scale_if_loss"):
            return 1.0
        return float(getattr(getattr(optimizer, "loss_scale_config", optimizer), "cur_scale", 1.0))

    def expected_keys(self) -> set[str] | None:
        return keys_of_classes([self._inner])

    def existing_keys(self) -> set[str]:
        return {key for whole in list(self._inner.state) for key in self._state(whole)}

    @property
    def _inner(self) -> Any:
        return getattr(self.optimizer, "optimizer", self.optimizer)

    def _piece(self, parameter: torch.Tensor) -> Piece | None:
        if zero.group_of(parameter) is not None:
            return zero.local_piece(self.optimizer, parameter)
        return self._unsplit_pieces.get(id(parameter)) or Piece(parameter, 0, parameter.numel())

    def _state(self, whole: torch.Tensor) -> dict[str, torch.Tensor]:
        return per_element(self._inner.state.get(whole, {}), whole)


def _pieces_without_zero(optimizer: Any) -> Iterator[tuple[int, Piece]]:
    """The master weights of mixed precision, by the id of each parameter."""
    for number, group in enumerate(getattr(optimizer, "fp16_groups", ())):
        start = 0
        for position, parameter in enumerate(group):
            size = parameter.numel()
            if hasattr(optimizer, "fp32_groups_flat"):
                yield id(parameter), Piece(optimizer.fp32_groups_flat[number], start, size)
            elif hasattr(optimizer, "fp32_groups"):
                yield id(parameter), Piece(optimizer.fp32_groups[number][position], 0, size)
            start += size
