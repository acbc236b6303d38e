"""Sample a few of an optimizer's gradients, to see what the training loop does with them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.core import fitting
from shardscope.core.table import Floats
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy

# The smallest of a few gradients at each end of the model are sampled. Those at one end may be
# deleted to freeze it, and small ones are cheap to keep alive.
_CANDIDATES = 8
_FROM_EACH_END = fitting.SAMPLED_GRADIENTS // 2

GradientOf = Callable[[torch.Tensor], torch.Tensor | None]


class Snapshot:
    """A few elements of some gradients at one moment. They may still be on their way to the host.

    Gradients that are None or cannot be read count as zeros.
    """

    def __init__(self, gradients: Sequence[torch.Tensor | None] = ()) -> None:
        self.has_gradients = any(gradient is not None for gradient in gradients)
        self.tolerance = fitting.TOLERANCE
        self._lengths = [0] * len(gradients)
        self._copy: HostCopy | None = None
        pieces: list[torch.Tensor] = []
        with private.outside_dispatch_modes():
            for place, gradient in enumerate(gradients):
                piece = None if gradient is None else _some_elements(gradient)
                if piece is None or (pieces and piece.device != pieces[0].device):
                    continue
                pieces.append(piece)
                self._lengths[place] = piece.numel()
                if piece.element_size() < 4:
                    self.tolerance = fitting.TOLERANCE_IN_16_BITS
            if pieces:
                with contextlib.suppress(tensors.Unmeasurable):  # A CUDA graph is being captured.
                    self._copy = HostCopy(torch.cat(pieces))
        self.is_readable = bool(pieces) or not self.has_gradients
        """False if there are gradients and none can be sampled, as when all are sparse."""

    @property
    def has_elements(self) -> bool:
        return any(self._lengths)

    def is_ready(self) -> bool:
        return self._copy is None or self._copy.is_ready()

    def values(self) -> Floats:
        """The elements as ``[gradient, element]``, padded to the same shape in every snapshot."""
        values = np.zeros((fitting.SAMPLED_GRADIENTS, fitting.SAMPLE_LENGTH))
        if self._copy is not None:
            elements, start = self._copy.numpy(), 0
            for place, length in enumerate(self._lengths):
                values[place, :length] = elements[start : start + length]
                start += length
        return values


NO_GRADIENTS = Snapshot()


def _some_elements(gradient: torch.Tensor) -> torch.Tensor | None:
    """Evenly spaced elements of this rank's part of a gradient."""
    if type(gradient) is not torch.Tensor:
        try:
            gradient = tensors.plain(local_part(gradient))
        except tensors.Unmeasurable:
            return None
    if gradient.layout is not torch.strided or gradient.element_size() < 2 or gradient.is_meta:
        return None
    flat = (gradient.detach() if gradient.requires_grad else gradient).flatten()
    if flat.is_complex():
        flat = flat.real
    stride = -(-flat.numel() // fitting.SAMPLE_LENGTH)
    # An odd stride does not hit the same place of each row.
    return flat if stride <= 1 else flat[:: stride | 1]


class KeptFlag:
    """Whether gradients were kept, and not cleared. The answer may still be on a device."""

    def __init__(self, are_nonzero: Sequence[HostCopy] = (), *, is_certain: bool = False) -> None:
        self._are_nonzero = are_nonzero
        self._is_certain = is_certain

    @classmethod
    def unless_zero(cls, gradients: Iterable[torch.Tensor]) -> KeptFlag:
        """Ask the device, which alone knows if an edit in place was a clipping or a clearing."""
        with private.outside_dispatch_modes():
            return cls([HostCopy(_stored_values(gradient).any()) for gradient in gradients])

    def is_ready(self) -> bool:
        return all(copy.is_ready() for copy in self._are_nonzero)

    def value(self) -> bool:
        return self._is_certain or any(copy.item() for copy in self._are_nonzero)


KEPT = KeptFlag(is_certain=True)
CLEARED = KeptFlag()


class GradientSamples:
    """Some of an optimizer's gradients, by identity and version, which takes no tensor work.

    The object is false if the optimizer had no gradients.
    """

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer
        self._samples = [
            (parameter, parameter.grad, private.version(parameter.grad))
            for parameter in choose_parameters(optimizer, plain_gradient)
            if parameter.grad is not None
        ]

    def __bool__(self) -> bool:
        return bool(self._samples)

    def were_kept(self) -> KeptFlag:
        if any(map(self._is_unchanged, range(len(self._samples)))):
            return KEPT
        gradients = [parameter.grad for parameter, _, _ in self._samples]
        present = [gradient for gradient in gradients if gradient is not None]
        return KeptFlag.unless_zero(present) if len(present) == len(gradients) else CLEARED

    def are_nonzero(self) -> KeptFlag:
        return KeptFlag.unless_zero(gradient for _, gradient, _ in self._samples)

    def are_gone(self) -> bool:
        """Whether all sampled gradients have been deleted or replaced."""
        return not any(parameter.grad is gradient for parameter, gradient, _ in self._samples)

    def have_been_written(self) -> bool:
        """Whether the optimizer now has a gradient that is new or edited."""
        unchanged = set()
        for place, (parameter, _, _) in enumerate(self._samples):
            if self._is_unchanged(place):
                unchanged.add(id(parameter))
        chosen_now = choose_parameters(self._optimizer, plain_gradient)
        return not unchanged.issuperset(map(id, chosen_now))

    def _is_unchanged(self, place: int) -> bool:
        parameter, gradient, version = self._samples[place]
        return parameter.grad is gradient and private.version(gradient) == version


def choose_parameters(optimizer: OptimizerAdapter, gradient_of: GradientOf) -> list[torch.Tensor]:
    """Choose the parameters whose gradients are sampled, among those that have one now.

    This rank's shard of a gradient may be empty, and is then chosen only if all others are too.
    """
    parameters = list(optimizer.parameters())

    def has_gradient(parameter: torch.Tensor) -> bool:
        return gradient_of(parameter) is not None

    def has_elements(parameter: torch.Tensor) -> bool:
        return has_gradient(parameter) and local_part(gradient_of(parameter)).numel() > 0

    return _from_both_ends(parameters, has_elements) or _from_both_ends(parameters, has_gradient)


def _from_both_ends(
    parameters: Sequence[torch.Tensor], is_candidate: Callable[[torch.Tensor], bool]
) -> list[torch.Tensor]:
    chosen: dict[int, torch.Tensor] = {}
    for from_one_end in (parameters, reversed(parameters)):
        candidates = itertools.islice(filter(is_candidate, from_one_end), _CANDIDATES)
        for parameter in sorted(candidates, key=torch.Tensor.numel)[:_FROM_EACH_END]:
            chosen[id(parameter)] = parameter
    return list(chosen.values())


def plain_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    return parameter.grad


def main_gradient(parameter: torch.Tensor) -> torch.Tensor | None:
    """The buffer in which Megatron, and loops like it, accumulate a parameter's gradient."""
    return getattr(parameter, "main_grad", None)


def _stored_values(gradient: torch.Tensor) -> torch.Tensor:
    values, _ = tensors.stored_values(tensors.plain(local_part(gradient)))
    return values.detach()
