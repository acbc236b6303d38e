"""Find an optimizer whose gradients hold a backward pass that was meant for another.

A pass is *meant for* the optimizers that step on it before the next pass. In a GAN:

    G's loss    G steps    D's loss    D steps
    G and D                D

The first pass has also written D's gradients. Unless those are cleared, D steps on both.

Two healthy loops look similar. An optimizer that accumulates over several passes has none of its
own. And a trunk that two heads share gets both heads' passes, but its optimizer's own pass then
reaches a weight that the other has not.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from shardscope.capture.checks.occasional import OccasionalCheck
from shardscope.capture.context import Context
from shardscope.capture.step.deferred import Deferred, StepResult, add_flags
from shardscope.capture.step.loop import LoopTracker
from shardscope.capture.step.sources import Contributions
from shardscope.capture.step.state import Step, Update
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope_hooks import private

_Written = dict[int, set[int]]
"""The weights whose gradients each backward pass has written, by its origin."""


class _Use(NamedTuple):
    """One optimizer's update."""

    passes_before: int
    """How many of the step's backward passes have come before it."""
    rows: dict[int, int]
    """The row of each of its weights, by number."""
    contributions: Contributions


class LeakCheck(OccasionalCheck):
    name = "leaked_gradients"
    flagged_kind = kinds.WEIGHT

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return super().is_needed(context) and len(context.optimizers) > 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._written: _Written = {}
        self._uses: list[_Use] = []

    def pre_step(self, step: Step) -> None:
        super().pre_step(step)
        self._written, self._uses = {}, []
        self.is_checking &= not (step.interval.backward_count or private.in_backward())
        if self.is_checking:
            for number, _, route in self.context.weights.trainable_routes():
                hook = _WriteHook(number, self._written, self.context.loop)
                step.interval.leaf_hooks.append(private.hook_leaf_first(route.leaf, hook))

    def post_gradients(self, step: Step, update: Update) -> None:
        if self.is_checking and not update.is_repeated:
            weights = self.context.weights
            owned = weights.with_rows(kinds.WEIGHT, weights.owners(step)[update.optimizer])
            rows = {number: row for number, row, _ in owned}
            self._uses.append(_Use(len(self._written), rows, update.contributions[-1]))

    def pre_seal(self, step: Step) -> None:
        if len(self._written) > 1:
            flag = functools.partial(_flag_leaks, self._written, self._uses)
            step.deferred.append(Deferred([use.contributions for use in self._uses], flag))


class _WriteHook:
    __torch_unserializable__ = True

    def __init__(self, number: int, written: _Written, loop: LoopTracker) -> None:
        self._number = number
        self._written = written
        self._loop = loop

    def __call__(self, gradient: torch.Tensor | None) -> None:
        if torch.compiler.is_compiling() or gradient is None:
            return
        origin = self._loop.running_backward
        if origin is not None and private.in_full_backward():
            self._written.setdefault(origin, set()).add(self._number)


def _flag_leaks(written: _Written, uses: Sequence[_Use], result: StepResult) -> None:
    meant_for: dict[int, list[_Use]] = {}
    for place, (origin, weights) in enumerate(written.items()):
        later = [use for use in uses if use.passes_before > place and weights & use.rows.keys()]
        meant_for[origin] = [use for use in later if use.passes_before == later[0].passes_before]

    for use in uses:
        if use.contributions.is_unclear() or use.contributions.sources.is_guessed:
            continue
        intended: set[int] = set()
        foreign: set[int] = set()
        for origin in use.contributions.kept() & written.keys():
            owners = meant_for[origin]
            if len(owners) == 1 and owners[0] is use:
                intended |= written[origin] & use.rows.keys()
            elif owners and not any(owner is use for owner in owners):
                foreign |= written[origin]
        if intended and intended <= foreign:
            add_flags(Flags.LEAKED_INTO, [use.rows[number] for number in intended]).finish(result)
