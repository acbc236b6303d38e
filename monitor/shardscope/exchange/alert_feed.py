"""Give every rank's training thread the same alerts at the same step.

The logging rank ends each step's exchange with a message to all ranks, which has that step's alerts
if there are any. A rank hands them out two measured steps later. By then the exchange is normally
over, so the training thread seldom has to wait to be sure that it has what the others have.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence

from shardscope.core.messages import Messages
from shardscope.core.report import Alert
from shardscope.core.steps import PendingStep
from shardscope.runtime.worker import Worker

_LAG = 2
_MAX_HELD = 10_000
"""The most alerts that are kept for a program that never asks for them."""


class AlertFeed:
    """The alerts that have reached this rank, until ``Monitor.new_alerts`` takes them.

    Steps are told apart by ``due_steps``: how many of this rank's steps were to be measured so far.
    """

    def __init__(self, gatherer: Worker[PendingStep], patience: float, messages: Messages) -> None:
        self._gatherer = gatherer
        self._patience = patience
        self._messages = messages
        self._held: collections.deque[tuple[int, Alert]] = collections.deque(maxlen=_MAX_HELD)
        self._stuck_at: int | None = None
        """The step that the exchange did not get past in time."""

    def add(self, due_steps: int, alerts: Sequence[Alert]) -> None:
        """Keep the alerts that came with a step's exchange, on the gatherer's thread."""
        self._held.extend((due_steps, alert) for alert in alerts)

    def take(self, due_steps: int) -> list[Alert]:
        """Take the alerts up to two measured steps before the given one, waiting if need be."""
        last = due_steps - _LAG
        if self._stuck_at is None or self._wait_for(self._stuck_at, 0.0):
            self._stuck_at = None if self._wait_for(last, self._patience) else last
        if self._stuck_at is not None:
            self._messages.warn(
                f"new_alerts() has waited {self._patience:g} s for a rank that is at another step,"
                " or for a slow rule. It does not wait again until the monitor has caught up, and"
                " meanwhile ranks may get an alert at different steps"
            )
        return self._take_while(lambda arrival: arrival <= last)

    def take_all(self) -> list[Alert]:
        return self._take_while(lambda arrival: True)

    def _wait_for(self, due_steps: int, timeout: float) -> bool:
        return self._gatherer.wait_for(lambda step: step.due_steps <= due_steps, timeout)

    def _take_while(self, is_due: Callable[[int], bool]) -> list[Alert]:
        alerts = []
        while self._held and is_due(self._held[0][0]):
            alerts.append(self._held.popleft()[1])
        return alerts
