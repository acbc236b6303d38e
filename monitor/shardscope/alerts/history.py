"""The stored steps that a resumed run goes on from, lined up with the rows that it has now."""

from __future__ import annotations

import numpy as np

from shardscope.core.table import Ints, Table
from shardscope.merge.merger import MergedStep
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

_MAX_CANDIDATES = 3
_RECENT_STEPS = 32
_EARLIER_STEPS = 24
_REACH = 1000
"""How many steps back the ``_EARLIER_STEPS`` are spread."""


class StoredRun:
    """One stored attempt, with those that it resumes. It may go on beyond the checkpoint."""

    def __init__(self, store: Store, step: MergedStep) -> None:
        self._store = store
        self._step = step
        self.steps: Ints = store.steps
        self.before = int(np.searchsorted(self.steps, step.number))
        """How many stored steps come before the step at which the run has resumed."""
        stored_at = {row[:2]: position for position, row in enumerate(store.rows)}
        logged = step.plan.logged
        # The last item is for the rows that are not logged, whose ``row_of`` is -1.
        of_logged = np.array([*(stored_at.get(row[:2], -1) for row in logged.rows), -1])
        # A logged row that merges several parts cannot be taken apart again.
        is_whole = np.bincount(logged.row_of + 1)[logged.row_of + 1] == 1
        positions = np.where(is_whole, of_logged[logged.row_of], -1)
        self._numbers = np.flatnonzero(positions >= 0)
        self._positions = positions[self._numbers]

    def dtype_of(self, number: int) -> str:
        """The dtype that a row was stored with, or an empty string if it was not stored."""
        place = np.searchsorted(self._numbers, number)
        if place == len(self._numbers) or self._numbers[place] != number:
            return ""
        return self._store.rows[int(self._positions[place])].dtype

    def worth_remembering(self) -> list[int]:
        """The positions of the first step, of the latest ones, and of some in between."""
        first = int(np.searchsorted(self.steps, self._step.number - _REACH))
        recent = max(self.before - _RECENT_STEPS, 0)
        between = np.linspace(min(first, recent), recent, _EARLIER_STEPS).astype(int).tolist()
        chosen = {0, *between, *range(recent, self.before)}
        return sorted(position for position in chosen if position < self.before)

    def parts_at(self, position: int) -> Table:
        """Read a stored step into the rows of the run's index. Rows that it lacks are blank."""
        now, traits = self._step.parts, self._step.plan.rows.traits
        stored = self._store.read(np.array([position]), self._positions)
        is_gradient = traits["is_weight_grad"]
        parts = Table.blank(now.fields, len(now))
        known = stored.table_at(0, now.fields, is_gradient[self._numbers])
        parts.values[self._numbers] = known.values
        # The rules judge unclipped gradients, which clipped ones are no history of.
        if now[f.UNCLIPPED].any() and not parts[f.UNCLIPPED].any():
            parts.values[is_gradient] = Table.blank(now.fields).values
        return parts


def stored_runs(logdir: str, step: MergedStep) -> list[StoredRun]:
    """Find the runs from whose checkpoints a run that begins with ``step`` may have resumed."""
    store = Store(logdir)
    if not store.folder.exists():
        return []
    store.refresh()
    attempts = store.attempts_with_checkpoint(step.number - 1)[:_MAX_CANDIDATES]
    runs = [StoredRun(store.showing(attempt), step) for attempt in attempts]
    return [run for run in runs if run.before]
