"""Which measured steps are stored, and go to a logger."""

from __future__ import annotations

import collections

from shardscope.core.report import Report, contents_of

_AROUND_ALERT = 4
"""Measured steps that are kept on each side of an alert."""
_HELD_BYTES = 128 << 20


class Thinning:
    """Chooses the measured steps to store, by ``store_every=`` and around alerts."""

    def __init__(self, store_every: int) -> None:
        self._store_every = store_every
        self._skipped: collections.deque[Report] = collections.deque(maxlen=_AROUND_ALERT)
        """The latest reports since the last one that was stored."""
        self._to_keep = 1
        """The number of coming steps that are stored whatever their numbers."""

    def select(self, report: Report) -> list[Report]:
        """The reports to store, now that this one has come."""
        if report.alerts:
            return [*self.keep_surroundings(), report]
        if self._to_keep or report.step % self._store_every == 0:
            self._to_keep = max(self._to_keep - 1, 0)
            self._skipped.clear()
            return [report]
        self._skipped.append(report)
        most = max(_HELD_BYTES // max(contents_of(report).nbytes, 1), 1)
        while len(self._skipped) > most:
            self._skipped.popleft()
        return []

    def keep_surroundings(self) -> list[Report]:
        """Return the skipped steps before an incident, and keep the next few steps too."""
        before = list(self._skipped)
        self._skipped.clear()
        self._to_keep = _AROUND_ALERT
        return before
