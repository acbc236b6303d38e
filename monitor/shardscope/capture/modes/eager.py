"""The usual mode, in which every event is applied as it happens."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.meter import Measurable
from shardscope.capture.modes.base import Action, Arguments, Derive, Mode, Read
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.tracker import StepTracker
from shardscope_hooks.compiled import CompiledCall
from shardscope_hooks.outputs import Found

if TYPE_CHECKING:
    from shardscope.capture.activations.probes import Probe, RootProbe
    from shardscope.capture.weights.gradients import WeightGradients


class EagerMode(Mode):
    def __init__(self, steps: StepTracker) -> None:
        self._steps = steps

    def is_idle(self) -> bool:
        return self._steps.is_idle

    def may_measure_live(self, kinds: Collection[str]) -> bool:
        step = self._steps.open_step
        if step is None or step.interval.is_closed:  # The next interval has no settings yet.
            return not self._steps.is_idle
        return not step.interval.kinds.isdisjoint(kinds)

    def emit(self, action: Action) -> None:
        action()

    def emit_live(self, action: Action, on_replay: Action | None = None) -> None:
        action()

    def emit_tensor(
        self,
        tensor: torch.Tensor,
        find_row: Callable[[torch.Tensor], int],
        record: Callable[[Measurable], None],
    ) -> None:
        record(tensor)

    def emit_derived(
        self,
        kinds: Sequence[str],
        derive: Derive,
        record: Callable[[Callable[[], Mapping[int, Measurable]]], None],
    ) -> None:
        record(lambda: derive(()))

    def emit_copy(self, read: Read, record: Callable[[Read], None]) -> None:
        record(read)

    def emit_operator(
        self,
        call: CompiledCall,
        find_row: Callable[[CompiledCall], int | None],
        record: Callable[[CompiledCall], None],
    ) -> None:
        record(call)

    def root_entered(
        self, root: RootProbe, state: CallState, is_redirected: bool, arguments: Arguments
    ) -> None:
        if not root.context.is_off():
            root.enter(state, is_redirected, arguments)

    def root_returned(self, root: RootProbe, found: Found) -> None:
        if not root.context.is_off():
            root.leave(found)

    def tensors_passed(
        self, probe: Probe, found: Found, module: nn.Module | None, arguments: Arguments | None
    ) -> None:
        probe.see(found, module, arguments)

    def gradients_requested(self, gradients: WeightGradients) -> None:
        gradients.take_early()

    def update_begins(self, optimizer: OptimizerAdapter) -> None:
        self._steps.update_begins(optimizer)

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        self._steps.gradients_ready(optimizer)

    def update_ends(self, optimizer: OptimizerAdapter) -> None:
        self._steps.update_ends(optimizer)
