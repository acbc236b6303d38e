"""Project what autograd delivers for each weight, and what its optimizer then gets.

A projection is linear. So that of the final gradient is the sum of those of all backward passes on
all replicas, whatever the layout, and the rule ``gradient_mismatch`` only has to compare the two.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence

import torch

from shardscope.adapters.descriptions import GradientRoute
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.capture.annotations import Annotation, FieldValues, Flagged
from shardscope.capture.divisors import Divisor, Factor, GradientScaling
from shardscope.capture.ledger import Contributions
from shardscope.capture.watched_weights import WatchedWeights
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.weight_flags import WeightFlags
from shardscope_hooks import fields as f
from shardscope_hooks import private, projection, tensors
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import HostCopy

_EARLY_STEPS = 128


def is_due(measured_steps: int) -> bool:
    """After so many measured steps. A wrong loop shows at once, so later checks are rarer."""
    period = 8 if measured_steps < _EARLY_STEPS else 64
    return measured_steps < 4 or measured_steps % period < 2


class _Tally:
    """The hook for one weight, during one step. It keeps neither the weight nor a gradient."""

    __torch_unserializable__ = True

    def __init__(
        self, parameter: torch.Tensor, route: GradientRoute, tp: int, messages: Messages
    ) -> None:
        self._parameter = weakref.ref(parameter)
        self._shape = local_part(route.leaf).shape
        self._part = route.part
        self._tp = tp
        self._messages = messages
        self.kept_from = route.kept_from
        self.total: torch.Tensor | None = None
        self.had_gradient: torch.Tensor | None = None
        """Whether the weight had one that was not zero, before the first was delivered."""
        self.is_known = True

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if torch.compiler.is_compiling() or gradient is None or not self.is_known:
            return
        self.is_known = False  # Until it has been added.
        try:
            with private.outside_dispatch_modes():
                self._add(gradient)
            self.is_known = True
        except tensors.Unmeasurable:
            pass
        except Exception as error:
            self._messages.fault("a gradient could not be checked", error)

    def _add(self, gradient: torch.Tensor) -> None:
        parameter = self._parameter()
        if parameter is None or not private.in_full_backward():
            raise tensors.Unmeasurable("the loop decides what becomes of it")
        if getattr(parameter, "grad_added_to_main_grad", False):
            raise tensors.Unmeasurable("a fused kernel has accumulated it, and this is a stand-in")
        if is_dtensor(gradient) and not self._is_like_weight(gradient):
            raise tensors.Unmeasurable("it is split over other ranks than the weight's shard is")
        values = _dense(gradient)
        if self._part is not None:
            values = values[self._part]
        own = projection.project_piece(values, 0)
        if self.total is not None:
            self.total = self.total + own
            return
        self.total = own
        held = OptimizerAdapter().gradient(parameter) if self._part is None else None
        if held is not None:
            self.had_gradient = _dense(held).any()

    def _is_like_weight(self, gradient: torch.Tensor) -> bool:
        """Whether a DTensor is laid out as the weight is, over the tensor-parallel ranks alone.

        A sharded embedding's gradient is whole on every rank, for instance.
        """
        is_on_tp_mesh = gradient.device_mesh.size() == self._tp  # type: ignore[attr-defined]
        return is_on_tp_mesh and local_part(gradient).shape == self._shape


class GradientBalance:
    def __init__(
        self, weights: WatchedWeights, scaling: GradientScaling, tp: int, messages: Messages
    ) -> None:
        self._weights = weights
        self._scaling = scaling
        self._tp = tp
        self._messages = messages
        self._tallies: dict[int, _Tally] = {}
        """By the weights' numbers. It is empty at a step that is not checked."""

    def begin(self) -> Iterator[Removable]:
        """Hook the weights for one step."""
        for number, parameter in self._weights.parameters():
            route = self._weights.route(number) if parameter.requires_grad else None
            if route is None or torch.nn.parameter.is_lazy(route.leaf):
                continue
            if route.leaf.requires_grad:
                tally = self._tallies[number] = _Tally(parameter, route, self._tp, self._messages)
                yield private.hook_leaf_first(route.leaf, tally)

    def give_up(self) -> None:
        """Some of this step's gradients do not pass the hooks."""
        for tally in self._tallies.values():
            tally.is_known = False

    def end(self) -> None:
        self._tallies = {}

    def received(
        self, numbers: Iterable[int], owner: OptimizerAdapter, scale: list[Factor]
    ) -> list[Annotation]:
        """Of the gradients as they are now, which have just been measured."""
        scaled: dict[int, torch.Tensor] = {}
        unscaled: dict[int, torch.Tensor] = {}
        unknown = []
        for number, row, parameter in self._weights.with_rows(kinds.WEIGHT_GRAD, numbers):
            gradient, tally = owner.gradient(parameter), self._tallies.get(number)
            if gradient is None or tally is None:
                continue
            start = tally.kept_from + owner.gradient_start(parameter)
            by_row = unscaled if self._scaling.is_unscaled(parameter) else scaled
            try:
                with private.outside_dispatch_modes():
                    by_row[row] = projection.project_piece(_dense(gradient), start)
            except tensors.Unmeasurable:
                unknown.append(row)
        annotations: list[Annotation] = [FieldValues(f.RECEIVED, unknown, math.nan)]
        for by_row, factors in ((scaled, scale), (unscaled, [])):
            for rows, values in copied_together(by_row):
                annotations.append(FieldValues(f.RECEIVED, rows, values, Divisor(factors)))
        return annotations

    def produced(
        self, numbers: Sequence[int], divisor: Divisor, passes: Contributions
    ) -> list[Annotation]:
        """For the weights of an optimizer that is about to step."""
        if not self.is_checking:
            rows = self._weights.existing_rows(kinds.WEIGHT, numbers)
            return [FieldValues(f.PRODUCED, rows, math.nan)]
        totals, had_gradients, unknown = {}, {}, []
        for number, row, _ in self._weights.with_rows(kinds.WEIGHT, numbers):
            tally = self._tallies.get(number)
            if tally is None or not tally.is_known:
                unknown.append(row)
            elif tally.total is not None:
                totals[row] = tally.total
                if tally.had_gradient is not None:
                    had_gradients[row] = tally.had_gradient
        annotations: list[Annotation] = [FieldValues(f.PRODUCED, unknown, math.nan)]
        for rows, values in copied_together(totals):
            annotations.append(FieldValues(f.PRODUCED, rows, values, divisor, passes))
        for rows, values in copied_together(had_gradients):
            annotations.append(Flagged(WeightFlags.NOT_CLEARED, rows, values))
        return annotations

    @property
    def is_checking(self) -> bool:
        return bool(self._tallies)


def copied_together(by_row: Mapping[int, torch.Tensor]) -> Iterator[tuple[list[int], HostCopy]]:
    """Start copying 0-dim tensors to the host, with one copy for each device."""
    by_device: dict[torch.device, list[int]] = {}
    for row, value in by_row.items():
        by_device.setdefault(value.device, []).append(row)
    for rows in by_device.values():
        with private.outside_dispatch_modes():
            values = HostCopy(torch.stack([by_row[row] for row in rows]))
        yield rows, values


def _dense(gradient: torch.Tensor) -> torch.Tensor:
    values = tensors.plain(local_part(gradient)).detach()
    tensors.require_readable_now(values)
    if values.layout is not torch.strided or values.is_mps or values.element_size() < 2:
        raise tensors.Unmeasurable("it cannot be summed as it is")
    return tensors.stored_values(values)[0]
