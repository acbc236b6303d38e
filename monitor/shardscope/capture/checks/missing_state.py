"""Notice optimizer state that is empty when an attempt begins, as after a resume that lost it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.context import Context, RuleEvidence
from shardscope.capture.step.deferred import Deferred, add_flags, copies_by_device
from shardscope.capture.step.state import Step, Update
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope_hooks import private, tensors

_MAX_SKIPPED = 48
"""An optimizer that still has no state after so many measured steps is taken to need none."""


@dataclass
class _StateAtStart:
    """What one optimizer held just before its first step."""

    absent: list[int]
    """The weights that had no state."""
    zero_flags: list[Deferred]
    """The flags for the weights whose state was all zeros."""
    tries_left: int = _MAX_SKIPPED


class MissingState(RuleEvidence):
    """Flags the weights that had no state at their optimizer's first step.

    Only the state that an optimizer's steps create shows that it needs any. So the finding goes
    with the first measured step that a loss scaler has not skipped.
    """

    name = "missing_state"

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        may_be_resumed = bool(context.options.start_step or context.options.get_step)
        return may_be_resumed and super().is_needed(context)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._at_start: dict[OptimizerAdapter, _StateAtStart] = {}

    def pre_optim_step(self, step: Step, update: Update) -> None:
        optimizer, weights = update.optimizer, self.context.weights
        if optimizer in self._at_start:
            return
        keys = sorted(optimizer.existing_keys())
        absent, is_zero = [], {}
        numbers = weights.owners(step)[optimizer]
        for number, row, parameter in weights.with_rows(kinds.WEIGHT, numbers):
            state = _first_state(optimizer, parameter, keys)
            if state is None:
                absent.append(number)
            elif state.numel():
                with private.outside_dispatch_modes():
                    is_zero[row] = ~state.any()
        copies = copies_by_device(is_zero)
        flags = [add_flags(Flags.HAD_NO_STATE, rows, where) for rows, where in copies]
        self._at_start[optimizer] = _StateAtStart(absent, flags)

    def post_optim_step(self, step: Step, update: Update) -> None:
        optimizer = update.optimizer
        at_start = self._at_start.get(optimizer)
        if at_start is None or not at_start.tries_left:
            return
        keys = sorted(optimizer.existing_keys())
        if not keys:
            at_start.tries_left -= 1
            return
        created = []
        for _, row, parameter in self.context.weights.with_rows(kinds.WEIGHT, at_start.absent):
            if _first_state(optimizer, parameter, keys) is not None:
                created.append(row)
        update.deferred += [*at_start.zero_flags, add_flags(Flags.HAD_NO_STATE, created)]
        self._at_start[optimizer] = _StateAtStart([], [], tries_left=0)


def _first_state(
    optimizer: OptimizerAdapter, parameter: torch.Tensor, keys: Sequence[str]
) -> torch.Tensor | None:
    """A parameter's state under the first of these keys that can be read."""
    for key in keys:
        try:
            with private.outside_dispatch_modes():
                state = optimizer.state(parameter, key)
                if state is not None:
                    values = tensors.plain(local_part(state)).detach()
                    tensors.require_readable_now(values)
                    return values
        except tensors.Unmeasurable:
            continue
    return None
