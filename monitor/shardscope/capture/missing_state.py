"""Notice optimizer state that is empty when an attempt begins, as after a resume that lost it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.annotations import Annotation, Flagged
from shardscope.capture.gradient_balance import copied_together
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.core import kinds
from shardscope.core.weight_flags import WeightFlags
from shardscope_hooks import private, tensors

_MAX_SKIPPED = 48
"""Measured steps after which an optimizer that still has no state is taken to need none."""


class MissingState:
    """For one optimizer. Only the state that its steps create shows that it needs any."""

    def __init__(
        self, weights: WatchedWeights, optimizer: OptimizerAdapter, numbers: Sequence[int]
    ) -> None:
        """Make it just before the optimizer's first step."""
        self._weights = weights
        self._optimizer = optimizer
        self._absent: list[int] = []
        self._tries_left = _MAX_SKIPPED
        keys = sorted(optimizer.existing_keys())
        is_zero = {}
        for number, row, parameter in weights.with_rows(kinds.WEIGHT, numbers):
            state = self._state(parameter, keys)
            if state is None:
                self._absent.append(number)
            elif state.numel():
                with private.outside_dispatch_modes():
                    is_zero[row] = ~state.any()
        self._zeros: list[Annotation] = [
            Flagged(WeightFlags.HAD_NO_STATE, rows, values)
            for rows, values in copied_together(is_zero)
        ]

    def after_update(self) -> list[Annotation]:
        """The finding, at the first measured step that a loss scaler has not skipped."""
        if not self._tries_left:
            return []
        keys = sorted(self._optimizer.existing_keys())
        if not keys:
            self._tries_left -= 1
            return []
        self._tries_left = 0
        rows = []
        for _, row, parameter in self._weights.with_rows(kinds.WEIGHT, self._absent):
            if self._state(parameter, keys) is not None:
                rows.append(row)
        zeros, self._zeros, self._absent = self._zeros, [], []
        return [*zeros, Flagged(WeightFlags.HAD_NO_STATE, rows)]

    def _state(self, parameter: torch.Tensor, keys: Collection[str]) -> torch.Tensor | None:
        for key in keys:
            try:
                with private.outside_dispatch_modes():
                    state = self._optimizer.state(parameter, key)
                    if state is not None:
                        values = tensors.plain(local_part(state)).detach()
                        tensors.require_readable_now(values)
                        return values
            except tensors.Unmeasurable:
                continue
        return None
