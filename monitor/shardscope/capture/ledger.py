"""Which backward passes the gradients that each optimizer holds have come from.

A loop can clear gradients in many ways, and none has a hook. So a few of each optimizer's
gradients are noted when a backward pass ends, and looked at again when the next one begins.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardscope.adapters.dtensor_placements import local_part
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope_hooks import private, tensors
from shardscope_hooks.buffers import HostCopy

_CANDIDATES = 8
_SAMPLES = 2
"""At each end, the smallest of a few gradients are noted, since that keeps them alive for a while."""


class Survival:
    """Whether some gradients were still there. Those edited in place were if they were not zero,
    which only the device knows.
    """

    def __init__(self, known: bool | None, gradients: Sequence[torch.Tensor] = ()) -> None:
        self.known = known
        """None if it depends on the gradients' values."""
        with private.outside_dispatch_modes():
            self._are_nonzero = [HostCopy(_stored_values(own).any()) for own in gradients]

    def is_ready(self) -> bool:
        return all(copy.is_ready() for copy in self._are_nonzero)

    def value(self) -> bool:
        if self.known is not None:
            return self.known
        return any(copy.item() for copy in self._are_nonzero)


KEPT = Survival(True)
CLEARED = Survival(False)

Contributions = dict[int, list[Survival]]
"""The sources of some backward passes. Each counts if all of its survivals hold."""


class _Sample(NamedTuple):
    position: int
    """Among the optimizer's parameters."""
    gradient: torch.Tensor
    version: int | None


@dataclass
class _Account:
    """One optimizer's, since its last update."""

    optimizer: OptimizerAdapter
    contributions: Contributions = field(default_factory=dict)
    samples: list[_Sample] = field(default_factory=list)

    def take_samples(self) -> list[_Sample]:
        """From both ends of the model, since a loop may freeze one by deleting its gradients."""
        parameters = list(self.optimizer.parameters())
        positions = range(len(parameters))
        samples = {}
        for from_one_end in (positions, reversed(positions)):
            candidates = itertools.islice(_gradients(parameters, from_one_end), _CANDIDATES)
            for position, gradient in sorted(candidates, key=lambda own: own[1].numel())[:_SAMPLES]:
                samples[position] = _Sample(position, gradient, private.version(gradient))
        return list(samples.values())

    def sampled_gradients(self) -> list[torch.Tensor | None]:
        """What is now in the places that the samples were taken from."""
        parameters = list(self.optimizer.parameters())
        return [parameters[sample.position].grad for sample in self.samples]

    def are_samples_gone(self) -> bool:
        pairs = zip(self.sampled_gradients(), self.samples, strict=True)
        return not any(gradient is sample.gradient for gradient, sample in pairs)

    def has_gradients(self) -> bool:
        return any(self.optimizer.gradient(own) is not None for own in self.optimizer.parameters())

    def survival(self) -> Survival:
        """Of the sampled gradients."""
        now = self.sampled_gradients()
        for sample, gradient in zip(self.samples, now, strict=True):
            if gradient is sample.gradient and private.version(gradient) == sample.version:
                return KEPT
        present = [gradient for gradient in now if gradient is not None]
        return CLEARED if len(present) < len(now) else Survival(None, present)

    def survival_without_samples(self) -> Survival:
        present = [sample.gradient for sample in self.take_samples()]
        return Survival(None, present) if present else CLEARED


class GradientLedger:
    def __init__(self, optimizers: Sequence[OptimizerAdapter], is_visible: bool) -> None:
        """``is_visible`` says whether ``.grad`` shows the gradients accumulated so far."""
        self._accounts = {optimizer: _Account(optimizer) for optimizer in optimizers}
        self._is_visible = is_visible
        self._is_running = False
        self._before: list[list[_Sample]] | None = None
        """The samples from before a running ``autograd.grad``, or ``backward(inputs=...)``."""
        self._latest: int | None = None
        """The latest backward pass, if one that begins now may be counted as the same."""
        self._only_computed: set[int] = set()
        """The backward passes that returned gradients, and accumulated none."""
        self._clearings: list[Survival] = []
        """For each time since the last update that the loop may have given up an iteration."""
        self.has_seen_gradients = False
        """Whether it could have seen the latest backward pass's gradients being cleared."""

    def begin_backward(self, source: int, *, is_full: bool) -> int:
        """Enter a backward pass. Returns the source of an earlier one if it cannot be told from
        that, and else its own.
        """
        if self._is_visible:
            self._note(self._survivals())
        self._is_running = True
        self._before = None
        if not is_full and self._is_visible:
            self._before = [account.take_samples() for account in self._accounts.values()]
        elif self._latest is not None:
            return self._latest
        self._latest = source
        for account in self._accounts.values():
            account.contributions[source] = []
        return source

    def end_backward(self) -> None:
        self._is_running = False
        if not self._is_visible:
            return
        for account in self._accounts.values():
            # One that has stepped during the pass has no use for samples.
            account.samples = account.take_samples() if account.contributions else []
        after = [account.samples for account in self._accounts.values()]
        self.has_seen_gradients = any(after)
        if self._before is not None and self._latest is not None:
            if _identities(self._before) == _identities(after):
                self._only_computed.add(self._latest)
            self._before = self._latest = None

    def note_cleared(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        """For a framework that says so itself."""
        self._note({own: CLEARED for own in optimizers if self._accounts[own].contributions})

    def contributions(self, optimizer: OptimizerAdapter, *, may_be_empty: bool) -> Contributions:
        """What the optimizer's gradients have come from, now that it is about to use them."""
        account = self._accounts[optimizer]
        contributions = dict(account.contributions)
        if account.samples and not self._is_running and account.are_samples_gone():
            if may_be_empty and not account.has_gradients():
                return {}
            # The loop has put them together itself, from passes that it may have cleared.
            self._clearings.clear()
            return {source: [] for source in contributions}
        accumulated = contributions.keys() - self._only_computed
        return {source: contributions[source] for source in accumulated or contributions}

    def take_clearings(self) -> list[Survival]:
        clearings, self._clearings = self._clearings, []
        return clearings

    def note_update(self, optimizer: OptimizerAdapter) -> None:
        self._accounts[optimizer] = _Account(optimizer)
        self._latest = None

    def forget_before(self, source: int) -> None:
        """A pass belongs to one step, even if another optimizer gets its gradients later."""
        for account in self._accounts.values():
            kept = {own: rest for own, rest in account.contributions.items() if own >= source}
            account.contributions = kept
            if not kept:
                account.samples = []
        self._only_computed = {own for own in self._only_computed if own >= source}

    def _survivals(self) -> dict[OptimizerAdapter, Survival]:
        """What has become of each optimizer's gradients since the last backward pass."""
        waiting = [account for account in self._accounts.values() if account.contributions]
        if self._is_running:  # That pass raised, so no samples were taken.
            return {account.optimizer: account.survival_without_samples() for account in waiting}
        seen = {account.optimizer: account.survival() for account in waiting if account.samples}
        # An optimizer that shows no gradients has fared like the others.
        usual = next(iter(seen.values()), KEPT)
        return {account.optimizer: seen.get(account.optimizer, usual) for account in waiting}

    def _note(self, survivals: dict[OptimizerAdapter, Survival]) -> None:
        changes = {optimizer: own for optimizer, own in survivals.items() if own is not KEPT}
        for optimizer, survival in changes.items():
            contributions = self._accounts[optimizer].contributions
            for source, earlier in contributions.items():
                if CLEARED not in earlier[-1:]:
                    contributions[source] = [*earlier, survival]
        if changes:
            self._latest = None
        if len(changes) == len(self._accounts):
            self._clearings.append(next(iter(changes.values())))


def _gradients(
    parameters: Sequence[torch.Tensor], positions: Iterable[int]
) -> Iterator[tuple[int, torch.Tensor]]:
    for position in positions:
        gradient = parameters[position].grad
        if gradient is not None:
            yield position, gradient


def _identities(samples: list[list[_Sample]]) -> list[tuple[int, int | None]]:
    return [(id(sample.gradient), sample.version) for own in samples for sample in own]


def _stored_values(gradient: torch.Tensor) -> torch.Tensor:
    values, _ = tensors.stored_values(tensors.plain(local_part(gradient)))
    return values.detach()
