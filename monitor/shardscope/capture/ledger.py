"""Which backward passes the gradients that each optimizer holds have come from.

A loop can clear gradients in many ways, and none has a hook. So a few of each optimizer's
gradients are sampled when a backward pass ends, and looked at again when the next one begins.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.samples import CLEARED, KEPT, GradientSamples, Survival


class Contributions(NamedTuple):
    """Some backward passes, and what happened to their gradients afterwards."""

    passes: dict[int, int]
    """For the origin of each, how many of the ``edits`` came before it."""
    edits: Sequence[Survival] = ()

    def is_ready(self) -> bool:
        return all(edit.is_ready() for edit in self.edits)

    def surviving(self) -> list[int]:
        """The origins of the passes that came after the last clearing."""
        clearings = [number for number, edit in enumerate(self.edits) if not edit.value()]
        last = max(clearings, default=-1)
        return [origin for origin, edits_before in self.passes.items() if edits_before > last]

    def cleared(self) -> set[int]:
        return self.passes.keys() - self.surviving()


@dataclass
class _Account:
    """One optimizer's, since its last update."""

    passes: dict[int, int] = field(default_factory=dict)
    edits: list[Survival] = field(default_factory=list)
    samples: GradientSamples | None = None
    """From the end of the latest backward pass."""


class _Query(NamedTuple):
    """An ``autograd.grad`` or a ``backward(inputs=...)``, which may only compute a diagnostic."""

    origin: int
    samples: list[GradientSamples]
    """From before it."""


class GradientLedger:
    def __init__(self, optimizers: Sequence[OptimizerAdapter], is_visible: bool) -> None:
        """``is_visible`` says whether ``.grad`` shows the gradients accumulated so far."""
        self._accounts = {optimizer: _Account() for optimizer in optimizers}
        self._is_visible = is_visible
        self._is_in_backward = False
        self._continuable: int | None = None
        """The latest backward pass, if one that begins now would share its fate."""
        self._query: _Query | None = None
        """The latest backward pass, if it was one, until it is known whether it left gradients."""
        self._fruitless: set[int] = set()
        """The queries that left none."""
        self._clearings: list[Survival] = []
        """For each time since the last update that the loop may have given up an iteration."""
        self.has_seen_gradients = False
        """Whether it could see the latest backward pass's gradients being cleared."""

    def begin_backward(self, origin: int, *, is_full: bool) -> int:
        """Enter a backward pass. Returns the origin of an earlier one if it cannot be told from
        that, and else its own.
        """
        if self._is_visible:
            self._settle_query()
            self._note(self._survivals())
        self._is_in_backward = True
        if self._is_visible and not is_full:
            self._query = _Query(origin, [GradientSamples(own) for own in self._accounts])
            self._continuable = None
        elif self._continuable is None:
            self._continuable = origin
        else:
            return self._continuable
        for account in self._accounts.values():
            account.passes[origin] = len(account.edits)
        return origin

    def look_now(self) -> None:
        """For a backward pass that will be entered only when it has already written gradients."""
        if self._is_visible:
            self._settle_query()
            self._note(self._survivals())
            self.end_backward()

    def end_backward(self) -> None:
        self._is_in_backward = False
        if not self._is_visible:
            return
        for optimizer, account in self._accounts.items():
            # One that has stepped during the pass has no use for samples.
            account.samples = GradientSamples(optimizer) if account.passes else None
        self.has_seen_gradients = any(account.samples for account in self._accounts.values())

    def note_cleared(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        """For a framework that says so itself."""
        self._note({own: CLEARED for own in optimizers if self._accounts[own].passes})

    def contributions(self, optimizer: OptimizerAdapter, *, may_be_empty: bool) -> Contributions:
        """What the optimizer's gradients have come from, now that it is about to use them."""
        self._settle_query()
        account = self._accounts[optimizer]
        if account.samples and not self._is_in_backward and account.samples.are_gone():
            has_gradients = any(optimizer.gradient(p) is not None for p in optimizer.parameters())
            if may_be_empty and not has_gradients:
                return Contributions({})
            # The loop has put them together itself, from passes that it may have cleared.
            self._clearings.clear()
            return Contributions(dict.fromkeys(account.passes, 0))
        passes = {own: n for own, n in account.passes.items() if own not in self._fruitless}
        return Contributions(passes or dict(account.passes), tuple(account.edits))

    def take_clearings(self) -> list[Survival]:
        clearings, self._clearings = self._clearings, []
        return clearings

    def note_update(self, optimizer: OptimizerAdapter) -> None:
        self._accounts[optimizer] = _Account()
        self._continuable = None

    def forget_before(self, origin: int) -> None:
        """A pass belongs to one step, even if another optimizer gets its gradients later."""
        for optimizer, account in self._accounts.items():
            account.passes = {own: n for own, n in account.passes.items() if own >= origin}
            if not account.passes:
                self._accounts[optimizer] = _Account()
            else:  # Only edits after the first remaining pass matter.
                earlier = min(account.passes.values())
                account.passes = {own: n - earlier for own, n in account.passes.items()}
                account.edits = account.edits[earlier:]
        self._fruitless = {own for own in self._fruitless if own >= origin}

    def _settle_query(self) -> None:
        """A query counts if it, or the loop with its result, has written any gradient."""
        query, self._query = self._query, None
        if query is not None and not any(own.have_been_written() for own in query.samples):
            self._fruitless.add(query.origin)

    def _survivals(self) -> dict[OptimizerAdapter, Survival]:
        """What has become of each optimizer's gradients since the last backward pass."""
        waiting = {own: account for own, account in self._accounts.items() if account.passes}
        if self._is_in_backward:  # That pass raised, so no samples were taken.
            return {own: GradientSamples(own).survival_by_value() for own in waiting}
        seen = {
            own: account.samples.survival() for own, account in waiting.items() if account.samples
        }
        # An optimizer that shows no gradients has fared like the others.
        usual = next(iter(seen.values()), KEPT)
        return {own: seen.get(own, usual) for own in waiting}

    def _note(self, survivals: dict[OptimizerAdapter, Survival]) -> None:
        edits = {optimizer: own for optimizer, own in survivals.items() if own is not KEPT}
        for optimizer, survival in edits.items():
            self._accounts[optimizer].edits.append(survival)
            self._continuable = None
        if len(edits) == len(self._accounts):
            self._clearings.append(next(iter(edits.values())))
