"""A few of an optimizer's gradients, kept to see what the loop does with them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy

_CANDIDATES = 8
_SAMPLES = 2
"""At each end, the smallest of a few gradients are sampled, since that keeps them alive."""


class Survival:
    """Whether some gradients were still there at some moment."""

    def __init__(self, are_nonzero: Sequence[HostCopy] = (), *, is_certain: bool = False) -> None:
        self._are_nonzero = are_nonzero
        self._is_certain = is_certain

    @classmethod
    def unless_zero(cls, gradients: Iterable[torch.Tensor]) -> Survival:
        """An edit in place may be a clipping or a clearing, and only the device knows which."""
        with private.outside_dispatch_modes():
            return cls([HostCopy(_stored_values(gradient).any()) for gradient in gradients])

    def is_ready(self) -> bool:
        return all(copy.is_ready() for copy in self._are_nonzero)

    def value(self) -> bool:
        return self._is_certain or any(copy.item() for copy in self._are_nonzero)


KEPT = Survival(is_certain=True)
CLEARED = Survival()


class _Sample(NamedTuple):
    gradient: torch.Tensor
    version: int | None

    def is_still(self, gradient: torch.Tensor | None) -> bool:
        return gradient is self.gradient and private.version(gradient) == self.version


class GradientSamples:
    """They come from both ends of the model, since a loop may freeze one by deleting its
    gradients. It is false if the optimizer had no gradients.
    """

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer
        self._samples: dict[int, _Sample] = {}
        """By position among the optimizer's parameters."""
        parameters = list(optimizer.parameters())
        positions = range(len(parameters))
        for from_one_end in (positions, reversed(positions)):
            candidates = itertools.islice(_gradients(parameters, from_one_end), _CANDIDATES)
            for position, gradient in sorted(candidates, key=lambda own: own[1].numel())[:_SAMPLES]:
                self._samples[position] = _Sample(gradient, private.version(gradient))

    def __bool__(self) -> bool:
        return bool(self._samples)

    def survival(self) -> Survival:
        """Whether they have survived until now."""
        now = self._current()
        if any(sample.is_still(now.get(position)) for position, sample in self._samples.items()):
            return KEPT
        if len(now) < len(self._samples):
            return CLEARED
        return Survival.unless_zero(now.values())

    def survival_by_value(self) -> Survival:
        return Survival.unless_zero(sample.gradient for sample in self._samples.values())

    def are_gone(self) -> bool:
        """Whether all have been deleted or replaced."""
        now = self._current()
        return not any(now.get(place) is own.gradient for place, own in self._samples.items())

    def have_been_written(self) -> bool:
        """Whether the optimizer now has a gradient that is new or edited."""
        for position, now in GradientSamples(self._optimizer)._samples.items():
            if position not in self._samples or not self._samples[position].is_still(now.gradient):
                return True
        return False

    def _current(self) -> dict[int, torch.Tensor]:
        """The gradients that are now where the samples were taken."""
        parameters = list(self._optimizer.parameters())
        positions = [position for position in self._samples if position < len(parameters)]
        return dict(_gradients(parameters, positions))


def _gradients(
    parameters: Sequence[torch.Tensor], positions: Iterable[int]
) -> Iterator[tuple[int, torch.Tensor]]:
    for position in positions:
        gradient = parameters[position].grad
        if gradient is not None:
            yield position, gradient


def _stored_values(gradient: torch.Tensor) -> torch.Tensor:
    values, _ = tensors.stored_values(tensors.plain(local_part(gradient)))
    return values.detach()
