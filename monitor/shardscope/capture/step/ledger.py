"""Keep track of what happens to each optimizer's gradients between its updates.

A loop can clear, keep and edit gradients in many ways, and none has a hook. So the ledger takes
snapshots of a few gradients around each backward pass of a measured step, and ``sources`` reads
from their values which passes an update has come from.

The ranks also have to notice an abandoned iteration at steps that are not measured. That needs no
values, but only the gradients' identities and versions.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.step import samples
from shardscope.capture.step.samples import (
    CLEARED,
    KEPT,
    NO_GRADIENTS,
    GradientOf,
    GradientSamples,
    KeptFlag,
    Snapshot,
)
from shardscope.capture.step.sources import Change, Contributions, untouched_runs
from shardscope_hooks.private import has_users_hooks


class _Account:
    """The changes of one optimizer's gradients since its last update."""

    def __init__(self, optimizer: OptimizerAdapter, gradient_of: GradientOf) -> None:
        self._optimizer = optimizer
        self._gradient_of = gradient_of
        self.sampled: list[torch.Tensor] = []
        """The parameters whose gradients are in the snapshots."""
        self.changes: list[Change] = []
        self.latest: GradientSamples | None = None
        """The optimizer's gradients at the end of the latest backward pass."""

    def snapshot(self) -> Snapshot:
        gradients = list(map(self._gradient_of, self.sampled))
        if all(gradient is None for gradient in gradients):
            # The same parameters are followed for as long as any of them has a gradient.
            chosen = samples.choose_parameters(self._optimizer, self._gradient_of)
            self.sampled = chosen or self.sampled
            gradients = list(map(self._gradient_of, chosen))
        return Snapshot(gradients)

    def change_now(self, is_measured: bool) -> Change:
        """Describe a change that begins now. Before the first one, the values do not matter."""
        before = self.snapshot() if is_measured and self.changes else NO_GRADIENTS
        were_replaced = self.latest is not None and self.latest.are_gone()
        return Change(before, were_replaced=were_replaced)

    def were_kept_unread(self) -> KeptFlag:
        """Judge gradients that have no element to sample, such as sparse ones or empty shards."""
        after = self.changes[-1].after if self.changes else None
        if self.latest is None or after is None or after.has_elements:
            return KEPT
        return self.latest.were_kept()


class _PartialPass(NamedTuple):
    """An ``autograd.grad`` or a ``backward(inputs=...)``, which may only compute a diagnostic."""

    origin: int
    samples_before: list[GradientSamples]


class GradientLedger:
    def __init__(self, optimizers: Sequence[OptimizerAdapter], is_visible: bool) -> None:
        """``is_visible`` says whether ``.grad`` shows the gradients accumulated so far."""
        self._is_visible = is_visible
        self._gradient_of = OptimizerAdapter().gradient if is_visible else samples.main_gradient
        self._accounts = {optimizer: self._new_account(optimizer) for optimizer in optimizers}
        self._running: int | None = None
        """The origin of the backward pass that has begun and not ended."""
        self._before_replay: dict[OptimizerAdapter, Change] = {}
        self._partial_pass: _PartialPass | None = None
        """The latest backward pass, if it was partial, until it is known if it wrote gradients."""
        self._partial_passes: set[int] = set()
        self._diagnostic_passes: set[int] = set()
        """The partial passes that wrote no gradient."""
        self._clearings: list[KeptFlag] = []
        """One check for each time since the last update that an iteration may have been dropped."""
        self.can_see_clearing = False
        """Whether a clearing of the latest backward pass's gradients would have shown."""
        self.is_measured = False
        """Whether the gradients' values are looked at. The step's tracker sets this."""

    # Changes.

    def begin_backward(self, origin: int, *, is_full: bool) -> None:
        self._look_at_identities()
        self._running = origin
        if self._is_visible and not is_full:
            self._partial_pass = _PartialPass(origin, list(map(GradientSamples, self._accounts)))
            self._partial_passes.add(origin)
        for optimizer, account in self._accounts.items():
            change = self._before_replay.pop(optimizer, None)
            change = change or account.change_now(self.is_measured)
            change.origin = origin
            if self.is_measured and account.latest:
                change.were_kept = account.were_kept_unread()
            account.changes.append(change)

    def look_before_replay(self) -> None:
        """Look at the gradients ahead of a pass that is entered only after it has written them."""
        self._look_at_identities()
        self._running = None
        for optimizer, account in self._accounts.items():
            self._before_replay[optimizer] = account.change_now(self.is_measured)
        self._sample_identities()

    def end_backward(self) -> None:
        origin, self._running = self._running, None
        self._sample_identities()
        has_written_any = any(account.latest for account in self._accounts.values())
        for account in self._accounts.values():
            # An optimizer that has stepped during the pass has no such change.
            if account.changes and account.changes[-1].origin == origin:
                change = account.changes[-1]
                change.after = account.snapshot() if self.is_measured else NO_GRADIENTS
                change.has_hooks = self.is_measured and any(map(has_users_hooks, account.sampled))
                if has_written_any and not account.latest:
                    # The pass has trained only other optimizers' weights.
                    account.changes.append(Change(change.after, change.after, were_kept=CLEARED))

    def begin_clipping(self, gradients: Collection[int]) -> list[OptimizerAdapter]:
        """Note a clipping of the gradients with these ids. Returns those whose samples it edits."""
        affected = []
        for optimizer, account in self._accounts.items():
            if account.changes and any(id(weight.grad) in gradients for weight in account.sampled):
                account.changes.append(account.change_now(self.is_measured))
                affected.append(optimizer)
        return affected

    def end_clipping(self, affected: Sequence[OptimizerAdapter]) -> None:
        for optimizer in affected:
            account = self._accounts[optimizer]
            account.changes[-1].after = account.snapshot()

    def note_captured(self) -> None:
        """The user has had the gradients logged as they are now."""
        for account in self._accounts.values():
            if account.changes and self._running is None:
                change = account.change_now(self.is_measured)
                change.after, change.is_capture = change.before, True
                account.changes.append(change)

    def note_cleared(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        """Note a clearing that a framework reports itself."""
        self.can_see_clearing |= not self._is_visible  # It would report the next one too.
        accounts = [self._accounts[optimizer] for optimizer in optimizers]
        with_passes = [account for account in accounts if account.changes]
        for account in with_passes:
            account.changes.append(Change(NO_GRADIENTS, NO_GRADIENTS, were_kept=CLEARED))
        if len(with_passes) == len(self._accounts):
            self._clearings.append(CLEARED)

    def note_zero_grad(self, optimizer: OptimizerAdapter) -> None:
        """Note a ``zero_grad``, which shows no other way on a rank that holds no gradient."""
        if not self._accounts[optimizer].latest:
            self.note_cleared([optimizer])

    def note_update(self, optimizer: OptimizerAdapter) -> None:
        self._accounts[optimizer] = self._new_account(optimizer)
        self._before_replay.pop(optimizer, None)

    def forget_before(self, origin: int) -> None:
        """Forget ended steps' passes, even if another optimizer gets their gradients later."""
        for optimizer, account in self._accounts.items():
            origins = [-1 if change.origin is None else change.origin for change in account.changes]
            remaining = [place for place, later in enumerate(origins) if later >= origin]
            if remaining:
                del account.changes[: remaining[0]]
            elif origins:
                self._accounts[optimizer] = self._new_account(optimizer)
        self._partial_passes = {later for later in self._partial_passes if later >= origin}
        self._diagnostic_passes &= self._partial_passes

    # What the changes show.

    def so_far(self, optimizer: OptimizerAdapter) -> Contributions:
        """The changes of an optimizer's gradients, if those were used now."""
        account = self._accounts[optimizer]
        is_telling = self.is_measured and self._running is None
        changes = [*account.changes, account.change_now(is_telling)]
        return Contributions(changes, {*self._diagnostic_passes}, {*self._partial_passes})

    def at_update(self, optimizer: OptimizerAdapter, *, may_be_empty: bool) -> Contributions:
        """The changes of an optimizer's gradients, now that it is about to use them."""
        self._settle_partial_pass()
        account = self._accounts[optimizer]
        if account.latest and self._running is None and account.latest.are_gone():
            gradients = map(optimizer.gradient, optimizer.parameters())
            if may_be_empty and all(gradient is None for gradient in gradients):
                return Contributions([Change(NO_GRADIENTS)])
            self._clearings.clear()  # The loop may have put them together from cleared passes.
        return self.so_far(optimizer)

    def passes_with_one_fate(self) -> dict[int, int]:
        """Map some passes to an earlier one that will count if and only if they do."""
        runs = [untouched_runs(account.changes) for account in self._accounts.values()]
        first_like: dict[tuple[int, ...], int] = {}
        same_as = {}
        for origin in runs[0]:
            if origin not in self._partial_passes and all(origin in run for run in runs):
                key = tuple(run[origin] for run in runs)
                same_as[origin] = first_like.setdefault(key, origin)
        return same_as

    def take_clearings(self) -> list[KeptFlag]:
        clearings, self._clearings = self._clearings, []
        return clearings

    def _new_account(self, optimizer: OptimizerAdapter) -> _Account:
        return _Account(optimizer, self._gradient_of)

    # Identities and versions.

    def _sample_identities(self) -> None:
        if self._is_visible:
            for optimizer, account in self._accounts.items():
                account.latest = GradientSamples(optimizer) if account.changes else None
            self.can_see_clearing = any(account.latest for account in self._accounts.values())

    def _look_at_identities(self) -> None:
        """Count an abandoned iteration if all optimizers' gradients may have been cleared."""
        if not self._is_visible:
            return
        self._settle_partial_pass()
        flags = []
        for optimizer, account in self._accounts.items():
            if not account.changes:
                return
            if self._running is not None:  # That pass has raised, so no samples were taken.
                flags.append(GradientSamples(optimizer).are_nonzero())
            elif account.latest:
                flags.append(account.latest.were_kept())
        if flags and KEPT not in flags:
            self._clearings.append(flags[0])

    def _settle_partial_pass(self) -> None:
        """A partial pass counts if it, or the loop with its result, has written any gradient."""
        latest, self._partial_pass = self._partial_pass, None
        if latest is None:
            return
        if not any(before.have_been_written() for before in latest.samples_before):
            self._diagnostic_passes.add(latest.origin)
