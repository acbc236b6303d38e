"""Keep track of which backward passes each optimizer's gradients have come from.

A loop can clear gradients in many ways, and none has a hook. So a few of each optimizer's
gradients are sampled when a backward pass ends, and looked at again when the next one begins.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy

# The smallest of a few gradients are sampled, since a sample keeps its gradient alive.
_CANDIDATES = 8
_SAMPLES = 2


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


class _Sample(NamedTuple):
    gradient: torch.Tensor
    version: int | None

    def is_unchanged(self, gradient: torch.Tensor | None) -> bool:
        return gradient is self.gradient and private.version(gradient) == self.version


class GradientSamples:
    """A few of an optimizer's gradients, kept to see what the loop does with them.

    The samples come from both ends of the model, since a loop may freeze one end by deleting its
    gradients. The object is false if the optimizer had no gradients.
    """

    def __init__(self, optimizer: OptimizerAdapter) -> None:
        self._optimizer = optimizer
        self._by_position: dict[int, _Sample] = {}
        parameters = list(optimizer.parameters())
        positions = range(len(parameters))
        for from_one_end in (positions, reversed(positions)):
            candidates = itertools.islice(_gradients(parameters, from_one_end), _CANDIDATES)
            by_size = sorted(candidates, key=lambda candidate: candidate[1].numel())
            for position, gradient in by_size[:_SAMPLES]:
                self._by_position[position] = _Sample(gradient, private.version(gradient))

    def __bool__(self) -> bool:
        return bool(self._by_position)

    def were_kept(self) -> KeptFlag:
        now = self._current()
        for position, sample in self._by_position.items():
            if sample.is_unchanged(now.get(position)):
                return KEPT
        if len(now) < len(self._by_position):
            return CLEARED
        return KeptFlag.unless_zero(now.values())

    def are_nonzero(self) -> KeptFlag:
        return KeptFlag.unless_zero(sample.gradient for sample in self._by_position.values())

    def are_gone(self) -> bool:
        """Whether all sampled gradients have been deleted or replaced."""
        now = self._current()
        samples = self._by_position.items()
        return not any(now.get(position) is sample.gradient for position, sample in samples)

    def have_been_written(self) -> bool:
        """Whether the optimizer now has a gradient that is new or edited."""
        for position, now in GradientSamples(self._optimizer)._by_position.items():
            before = self._by_position.get(position)
            if before is None or not before.is_unchanged(now.gradient):
                return True
        return False

    def _current(self) -> dict[int, torch.Tensor]:
        """The gradients that are now where the samples were taken."""
        parameters = list(self._optimizer.parameters())
        positions = [position for position in self._by_position if position < len(parameters)]
        return dict(_gradients(parameters, positions))


class Contributions(NamedTuple):
    """Some backward passes, and what happened to their gradients afterwards."""

    passes: dict[int, int]
    """The origin of each pass, and how many of the ``edits`` came before it."""
    edits: Sequence[KeptFlag] = ()

    def is_ready(self) -> bool:
        return all(edit.is_ready() for edit in self.edits)

    def kept(self) -> list[int]:
        """The origins of the passes that came after the last clearing."""
        clearings = [number for number, edit in enumerate(self.edits) if not edit.value()]
        last = max(clearings, default=-1)
        return [origin for origin, edits_before in self.passes.items() if edits_before > last]

    def cleared(self) -> set[int]:
        return self.passes.keys() - self.kept()


@dataclass
class _Account:
    """One optimizer's :class:`Contributions` since its last update."""

    passes: dict[int, int] = field(default_factory=dict)
    edits: list[KeptFlag] = field(default_factory=list)
    samples: GradientSamples | None = None
    """The optimizer's gradients at the end of the latest backward pass."""

    def forget_before(self, origin: int) -> _Account:
        remaining = {later: edits for later, edits in self.passes.items() if later >= origin}
        if not remaining:
            return _Account()
        # Only the edits after the first remaining pass matter.
        skipped = min(remaining.values())
        passes = {later: edits - skipped for later, edits in remaining.items()}
        return _Account(passes, self.edits[skipped:], self.samples)


class _PartialPass(NamedTuple):
    """An ``autograd.grad`` or a ``backward(inputs=...)``, which may only compute a diagnostic."""

    origin: int
    samples_before: list[GradientSamples]


class GradientLedger:
    def __init__(self, optimizers: Sequence[OptimizerAdapter], is_visible: bool) -> None:
        """``is_visible`` says whether ``.grad`` shows the gradients accumulated so far."""
        self._accounts = {optimizer: _Account() for optimizer in optimizers}
        self._is_visible = is_visible
        self._is_in_backward = False
        self._continuable: int | None = None
        """The latest backward pass, if a pass that begins now would share its fate."""
        self._partial_pass: _PartialPass | None = None
        """The latest backward pass, if it was partial, until it is known if it wrote gradients."""
        self._diagnostic_passes: set[int] = set()
        """The partial passes that wrote no gradient."""
        self._clearings: list[KeptFlag] = []
        """One check for each time since the last update that an iteration may have been dropped."""
        self.has_seen_gradients = False
        """Whether a clearing of the latest backward pass's gradients would have shown."""

    def begin_backward(self, origin: int, *, is_full: bool) -> int:
        """Enter a backward pass, and return the origin that its measurements get.

        That is an earlier pass's, if nothing will be able to tell the two apart.
        """
        self._look_at_gradients()
        self._is_in_backward = True
        if self._is_visible and not is_full:
            self._partial_pass = _PartialPass(origin, list(map(GradientSamples, self._accounts)))
            self._continuable = None
        elif self._continuable is None:
            self._continuable = origin
        else:
            return self._continuable
        for account in self._accounts.values():
            account.passes[origin] = len(account.edits)
        return origin

    def look_before_replay(self) -> None:
        """Look at the gradients ahead of a pass that is entered only after it has written them."""
        if self._is_visible:
            self._look_at_gradients()
            self.end_backward()

    def end_backward(self) -> None:
        self._is_in_backward = False
        if not self._is_visible:
            return
        for optimizer, account in self._accounts.items():
            # An optimizer that has stepped during the pass has no use for samples.
            account.samples = GradientSamples(optimizer) if account.passes else None
        self.has_seen_gradients = any(account.samples for account in self._accounts.values())

    def note_cleared(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        """Note a clearing that a framework reports itself."""
        with_passes = [optimizer for optimizer in optimizers if self._accounts[optimizer].passes]
        self._note_edits(dict.fromkeys(with_passes, CLEARED))

    def contributions(self, optimizer: OptimizerAdapter, *, may_be_empty: bool) -> Contributions:
        """The passes that the optimizer's gradients came from, now that it is about to use them."""
        self._settle_partial_pass()
        account = self._accounts[optimizer]
        if account.samples and not self._is_in_backward and account.samples.are_gone():
            gradients = map(optimizer.gradient, optimizer.parameters())
            if may_be_empty and all(gradient is None for gradient in gradients):
                return Contributions({})
            # The loop has put the gradients together itself, from passes that it may have cleared.
            self._clearings.clear()
            return Contributions(dict.fromkeys(account.passes, 0))
        passes = dict(account.passes)
        for origin in self._diagnostic_passes:
            passes.pop(origin, None)
        return Contributions(passes or dict(account.passes), tuple(account.edits))

    def take_clearings(self) -> list[KeptFlag]:
        clearings, self._clearings = self._clearings, []
        return clearings

    def note_update(self, optimizer: OptimizerAdapter) -> None:
        self._accounts[optimizer] = _Account()
        self._continuable = None

    def forget_before(self, origin: int) -> None:
        """Forget ended steps' passes, even if another optimizer gets their gradients later."""
        for optimizer, account in self._accounts.items():
            self._accounts[optimizer] = account.forget_before(origin)
        self._diagnostic_passes = {later for later in self._diagnostic_passes if later >= origin}

    def _look_at_gradients(self) -> None:
        if self._is_visible:
            self._settle_partial_pass()
            self._note_edits(self._kept_since_last_pass())

    def _settle_partial_pass(self) -> None:
        """A partial pass counts if it, or the loop with its result, has written any gradient."""
        latest, self._partial_pass = self._partial_pass, None
        if latest is None:
            return
        if not any(samples.have_been_written() for samples in latest.samples_before):
            self._diagnostic_passes.add(latest.origin)

    def _kept_since_last_pass(self) -> dict[OptimizerAdapter, KeptFlag]:
        waiting = [optimizer for optimizer, account in self._accounts.items() if account.passes]
        if self._is_in_backward:  # That pass raised, so no samples were taken.
            return {optimizer: GradientSamples(optimizer).are_nonzero() for optimizer in waiting}
        seen = {}
        for optimizer in waiting:
            samples = self._accounts[optimizer].samples
            if samples:
                seen[optimizer] = samples.were_kept()
        # An optimizer that shows no gradients has fared like the others.
        usual = next(iter(seen.values()), KEPT)
        return {optimizer: seen.get(optimizer, usual) for optimizer in waiting}

    def _note_edits(self, flags: dict[OptimizerAdapter, KeptFlag]) -> None:
        edits = {optimizer: flag for optimizer, flag in flags.items() if flag is not KEPT}
        for optimizer, flag in edits.items():
            self._accounts[optimizer].edits.append(flag)
            self._continuable = None
        if len(edits) == len(self._accounts):
            self._clearings.append(next(iter(edits.values())))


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
