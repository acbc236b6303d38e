"""Take the evidence of whether the replicas' gradients are averaged or added.

A few weights' gradients are sampled as autograd delivers them, and again when the loop has reduced
them. The ranks compare the sums (``exchange/audit.py``), at each step until that has shown it.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.deferred import Divisor, in_flight
from shardscope.capture.step.samples import NO_GRADIENTS, Snapshot
from shardscope.capture.step.state import Step, Update
from shardscope.capture.weights.scaling import assumes_mean
from shardscope.core import fitting, kinds
from shardscope.core.rows import is_of_expert
from shardscope.core.steps import ReductionSamples
from shardscope.core.table import Floats
from shardscope_hooks import private


class _Reduced(NamedTuple):
    """The gradients at a moment when the loop may have reduced them, and their loss scale."""

    snapshot: Snapshot = NO_GRADIENTS
    scale: Divisor = Divisor()

    def is_ready(self) -> bool:
        return self.snapshot.is_ready() and self.scale.is_ready()

    def values(self) -> Floats:
        return self.snapshot.values() / self.scale.value()


class _PendingSamples:
    """One step's evidence on one rank."""

    def __init__(self, has_ddp: bool) -> None:
        self._has_ddp = has_ddp
        self.delivered: list[tuple[int, Snapshot]] = []
        """One weight's gradient from one backward pass, with the origin of that pass."""
        self.delivered_scale = Divisor()
        self.unclipped: _Reduced | None = None
        self.received = _Reduced()

    def is_ready(self) -> bool:
        parts = in_flight(self.delivered_scale, self.unclipped, self.received)
        parts += [snapshot for _, snapshot in self.delivered]
        return all(part.is_ready() for part in parts)

    def result(self, counted: Collection[int]) -> ReductionSamples:
        delivered, passes = NO_GRADIENTS.values(), set()
        with np.errstate(all="ignore"):
            for origin, snapshot in self.delivered:
                if origin in counted:
                    delivered += snapshot.values() / self.delivered_scale.value()
                    passes.add(origin)
            unclipped, received = (self.unclipped or self.received).values(), self.received.values()
        tolerance = self.received.snapshot.tolerance
        return ReductionSamples(
            delivered, unclipped, received, len(passes), self._has_ddp, tolerance
        )


class ReductionEvidence(Extension):
    @classmethod
    def is_needed(cls, context: Context) -> bool:
        is_open = assumes_mean(context.options, context.model) and context.view.grid.size > 1
        return is_open and context.options.has_any_kind(kinds.GRADIENTS)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sampled: list[int] = []
        """The numbers of the weights that are hooked at this step."""
        self._pending: _PendingSamples | None = None

    def pre_backward(self, step: Step, is_full: bool) -> None:
        """Hook the weights, which this pass has not reached yet."""
        if self._pending is not None and not step.updated:
            self._pending.unclipped = None
        if self._pending is not None or not step.is_measured:
            return
        self._pending = _PendingSamples(has_ddp=bool(self.context.model.data_groups))
        self._sampled = self._choose_weights()
        for place, (_, parameter) in enumerate(self.context.weights.parameters(self._sampled)):
            hook = _DeliveryHook(self.context, self._pending, place)
            step.interval.leaf_hooks.append(private.hook_leaf_first(parameter, hook))

    def pre_clip(self, step: Step) -> None:
        if self._pending is not None and self._pending.unclipped is None and not step.updated:
            self._pending.unclipped = self._sample(None)

    def post_gradients(self, step: Step, update: Update) -> None:
        if self._pending is not None and not step.updated:
            self._pending.received = self._sample(update.optimizer)
            scale = self.context.scaling.loss_factors(update.optimizer)
            self._pending.delivered_scale = Divisor(scale)

    def pre_seal(self, step: Step) -> None:
        step.reduction_evidence = self._pending

    def post_step(self, step: Step) -> None:
        self._pending = None
        feedback = self.context.steps.feedback
        has_no_replicas = self.context.scaling.replicas == 1 and not self.context.layout.is_open
        if feedback.adds_gradients is not None or has_no_replicas:
            self.context.scaling.adds_gradients = bool(feedback.adds_gradients)
            self.context.steps.listeners.remove(self)

    def close(self, closing: Closing) -> None:
        self._pending = None

    def _choose_weights(self) -> list[int]:
        """Choose weights all over the model, the same on each replica.

        Matrices are best, since a norm's gradient may also be added up over tensor-parallel ranks.
        """
        weights, trained, matrices = self.context.weights, [], []
        for number, parameter in weights.parameters():
            is_shared = not is_of_expert(weights.name_of(number))
            if parameter.requires_grad and is_shared:
                trained.append(number)
                if parameter.dim() > 1:
                    matrices.append(number)
        return _spread(matrices or trained, fitting.SAMPLED_GRADIENTS)

    def _sample(self, stepping: OptimizerAdapter | None) -> _Reduced:
        scaling = self.context.scaling
        parameters = [parameter for _, parameter in self.context.weights.parameters(self._sampled)]
        is_unscaled = not scaling.unscaled.isdisjoint(map(id, parameters))
        scale = Divisor([] if is_unscaled else scaling.weight_factors(stepping))
        return _Reduced(Snapshot(list(map(OptimizerAdapter().gradient, parameters))), scale)


def _spread(numbers: Sequence[int], count: int) -> list[int]:
    """At most so many of the numbers, evenly spaced from the first to the last."""
    if len(numbers) <= count:
        return list(numbers)
    return [numbers[place * (len(numbers) - 1) // (count - 1)] for place in range(count)]


class _DeliveryHook:
    """Samples what a backward pass delivers for one weight, before any other hook reduces it."""

    __torch_unserializable__ = True

    def __init__(self, context: Context, pending: _PendingSamples, place: int) -> None:
        self._context = context
        self._pending = pending
        self._place = place

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if not torch.compiler.is_compiling() and gradient is not None:
            with self._context.messages.guard("a hook failed"):
                self._context.mode.emit_live(functools.partial(self._add, gradient))

    def _add(self, gradient: torch.Tensor) -> None:
        origin = self._context.loop.running_backward
        if origin is not None:
            snapshot = Snapshot([*[None] * self._place, gradient])
            self._pending.delivered.append((origin, snapshot))
