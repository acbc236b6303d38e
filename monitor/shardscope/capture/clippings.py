"""Remember how gradients were clipped, until an optimizer gets them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import torch

from shardscope.capture.step import Clipping, WeightBatch
from shardscope_hooks import private
from shardscope_hooks.buffers import HostCopy


@dataclass
class _Call:
    weights: set[int]
    """The numbers of those that no optimizer has got yet."""
    factor: HostCopy | None
    before: Sequence[WeightBatch]
    norm: HostCopy | None
    sample: torch.Tensor
    """One of the gradients."""
    version: int | None

    @property
    def is_edited(self) -> bool:
        return private.version(self.sample) != self.version


class PendingClippings:
    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def add(
        self,
        weights: Iterable[int],
        gradients: Sequence[torch.Tensor],
        factor: HostCopy | None = None,
        before: Sequence[WeightBatch] = (),
        norm: HostCopy | None = None,
    ) -> None:
        """Call it before a clipping that has no factor, and after one that has."""
        sample = gradients[-1]
        version = private.version(sample)
        self._calls.append(_Call(set(weights), factor, before, norm, sample, version))

    def clear(self) -> None:
        self._calls.clear()

    def take(
        self, weights: Sequence[int], rows_of: Callable[[Iterable[int]], list[int]]
    ) -> list[Clipping]:
        """How these weights' gradients were clipped, in order, if the unclipped ones follow."""
        taken, is_undoable = [], True
        for call in self._calls:
            own = call.weights.intersection(weights)
            call.weights -= own
            if own and (call.factor is not None or call.is_edited):  # Or else they were only read.
                taken.append(Clipping(rows_of(own), call.factor, call.before, call.norm))
                # After the last call they may have been changed again, for example by averaging.
                is_undoable = call.factor is None or not call.is_edited
        self._calls = [call for call in self._calls if call.weights]
        return taken if is_undoable else []
