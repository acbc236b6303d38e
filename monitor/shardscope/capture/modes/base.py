"""The events that hooks emit, which every execution mode has to handle."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.meter import Measurable
from shardscope.capture.step.loop import CallState
from shardscope_hooks.compiled import CompiledCall
from shardscope_hooks.outputs import Found
from shardscope_hooks.tensors import Unmeasurable

if TYPE_CHECKING:  # These refer to the context, which holds a mode.
    from shardscope.capture.activations.probes import Probe, RootProbe
    from shardscope.capture.weights.gradients import WeightGradients

Action = Callable[[], None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Read = Callable[[], torch.Tensor]
"""A function that gives a small plain tensor, or raises ``Unmeasurable``."""


Derive = Callable[[Sequence[torch.Tensor]], Mapping[int, torch.Tensor]]
"""A function that computes a tensor for each of some rows, or raises ``Unmeasurable``. Any switches
that it is given are for its launches, which have to return at once while those are zero."""


class NotReplayable(Unmeasurable):
    """A value could be had in eager code, but not from a replay."""


class Mode(abc.ABC):
    """Applies each event at once, or records it to be applied at each replay."""

    @abc.abstractmethod
    def is_idle(self) -> bool:
        """Whether events about tensors would be ignored, so that a hook need not emit them."""

    @abc.abstractmethod
    def may_measure_live(self, kinds: Collection[str]) -> bool:
        """Whether :meth:`emit_live` may now measure one of these kinds. Asking opens no step."""

    def may_measure(self, kinds: Collection[str]) -> bool:
        """Whether one of these kinds may be measured, now or at a replay."""
        return self.may_measure_live(kinds)

    # Events of any kind, for extensions.

    @abc.abstractmethod
    def emit(self, action: Action) -> None:
        """Run an action that reads none of the model's tensors, such as noting a ``zero_grad``."""

    @abc.abstractmethod
    def emit_live(self, action: Action, on_replay: Action | None = None) -> None:
        """Run an action only *live*, as it happens, since a replay cannot repeat it. Replays run
        ``on_replay`` in its place, to give a reason.
        """

    @abc.abstractmethod
    def emit_tensor(
        self,
        tensor: torch.Tensor,
        find_row: Callable[[torch.Tensor], int],
        record: Callable[[Measurable], None],
    ) -> None:
        """Have ``record`` pass a tensor, such as a router's scores, to the meter. ``find_row``
        serves a mode that measures before it records.
        """

    @abc.abstractmethod
    def emit_derived(
        self,
        kinds: Sequence[str],
        derive: Derive,
        record: Callable[[Callable[[], Mapping[int, Measurable]]], None],
    ) -> None:
        """Have ``record`` pass tensors to the meter that are costly to compute, as attention's
        logits are. It calls its argument for them only if one of their ``kinds`` is due.
        """

    @abc.abstractmethod
    def emit_copy(self, read: Read, record: Callable[[Read], None]) -> None:
        """Have ``record`` copy a small tensor whole, such as the loss or the experts' counts. The
        read that it is given may raise :class:`NotReplayable`.
        """

    @abc.abstractmethod
    def emit_operator(
        self,
        call: CompiledCall,
        find_row: Callable[[CompiledCall], int | None],
        record: Callable[[CompiledCall], None],
    ) -> None:
        """Have ``record`` handle the value or the gradient that compiled code has passed on."""

    # The events of passes.

    @abc.abstractmethod
    def root_entered(
        self, root: RootProbe, state: CallState, is_redirected: bool, arguments: Arguments
    ) -> None:
        """A chunk's root is being called."""

    @abc.abstractmethod
    def root_returned(self, root: RootProbe, found: Found) -> None:
        """The root has returned these tensors, or has raised."""

    @abc.abstractmethod
    def tensors_passed(
        self, probe: Probe, found: Found, module: nn.Module | None, arguments: Arguments | None
    ) -> None:
        """Tensors have passed a site. Only a module's outputs come with its ``arguments``."""

    # The events of updates.

    @abc.abstractmethod
    def gradients_requested(self, gradients: WeightGradients) -> None:
        """The user wants the weight gradients taken now."""

    @abc.abstractmethod
    def update_begins(self, optimizer: OptimizerAdapter) -> None: ...

    @abc.abstractmethod
    def gradients_ready(self, optimizer: OptimizerAdapter) -> None: ...

    @abc.abstractmethod
    def update_ends(self, optimizer: OptimizerAdapter) -> None: ...
