"""Bring all ranks to the same settings, when those of a running job change.

Usually every rank calls ``configure`` at the same step, and there is nothing to do. But a request
from a shell reaches only the logging rank, and a program may configure only one rank. Then the
ranks share that request or the newest settings, and pick a step so far ahead that no training
thread will have begun it before it hears of them. A step that ranks have measured differently all
the same is not logged.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np

from shardscope.core import records
from shardscope.core.messages import Messages
from shardscope.core.settings import Request, Settings
from shardscope.core.steps import LocalStep, SettingsChange
from shardscope.exchange.network import Network
from shardscope.exchange.pairing import Pair

_LEAD_SECONDS = 0.25
"""How long the decision may take to reach every rank's training thread."""


class SettingsAgreement:
    """One rank's part in that. All ranks call :meth:`review` together."""

    def __init__(self, network: Network, messages: Messages) -> None:
        self._network = network
        self._messages = messages
        self.steps_taken = 0
        """The rank's own count of its steps, which its training thread keeps up to date."""
        self.changes: tuple[SettingsChange, ...] = ()
        """The changes that the ranks have agreed on."""
        self._requests: collections.deque[Request] = collections.deque()
        self._newest: Settings | None = None
        """The newest settings of any rank, as of the last time that ranks differed."""
        self._previous_step: tuple[int, float] | None = None
        """The count and the time of the previous step that was gathered."""
        self._steps_per_second = 0.0

    def request(self, request: Request) -> None:
        """Pass a request to all ranks, at the next measured step. Any thread may ask."""
        self._requests.append(request)

    def has_request(self) -> bool:
        return bool(self._requests)

    def review(self, step: LocalStep, pair: Pair, offset: int) -> bool:
        """Agree on new settings if need be, and return whether all ranks measured the step alike.

        ``offset`` turns this rank's count of steps into the run's.
        """
        self._note_pace(step)
        if pair.has_request:
            self._schedule(self._share_requests(), offset)
        if not pair.has_unequal_settings:
            return True
        newest = self._share_newest(step.plan.settings)
        if newest != self._newest:  # Otherwise this step is from before that has taken effect.
            self._newest = newest
            self._schedule([newest], offset)

        due = sorted(step.plan.logged.kinds_at(pair.number))
        fingerprint = step.plan.settings.fingerprint_with(due)
        highest, negated_lowest = self._network.maximum(np.array([fingerprint, -fingerprint]))
        if highest == -negated_lowest:
            return True
        self._messages.warn_for_run(
            f"step {pair.number} is not logged, and the next few may not be: the ranks have changed"
            " their settings at different steps. To lose none, call configure() on all ranks at the"
            " same step",
            key="unequal settings",
        )
        return False

    def _note_pace(self, step: LocalStep) -> None:
        if self._previous_step is not None:
            count, wall_time = self._previous_step
            seconds = max(step.wall_time - wall_time, 1e-4)
            self._steps_per_second = (step.progress.step - count) / seconds
        self._previous_step = step.progress.step, step.wall_time

    def _share_requests(self) -> list[Request]:
        local = [self._requests.popleft() for _ in range(len(self._requests))]
        message = records.encode(local, list[Request]) if local else b""
        return records.decode(self._merged(message, _join_requests), list[Request])

    def _share_newest(self, current: Settings) -> Settings:
        message = self._merged(records.encode(current, Settings), _pick_newest)
        return records.decode(message, Settings)

    def _merged(self, message: bytes, merge: Callable[[list[bytes]], bytes]) -> bytes:
        of_group = self._network.data.merge_bytes(message, merge)
        return self._network.model.merge_bytes(of_group, merge)

    def _schedule(self, changes: Sequence[Request | Settings], offset: int) -> None:
        first = self.steps_taken + offset + 2 + math.ceil(self._steps_per_second * _LEAD_SECONDS)
        first = int(self._network.maximum(np.array([first]))[0])
        self.changes += tuple(SettingsChange(first, change) for change in changes)


def _join_requests(messages: list[bytes]) -> bytes:
    lists = [records.decode(message, list[Request]) for message in messages]
    return records.encode([request for requests in lists for request in requests], list[Request])


def _pick_newest(messages: list[bytes]) -> bytes:
    candidates = records.decode_all(messages, Settings)
    return records.encode(max(candidates, key=lambda settings: settings.revision), Settings)
