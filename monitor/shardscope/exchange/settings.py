"""Bring all ranks to the same settings, when those of a running job change.

Usually every rank calls ``configure`` at the same step, and there is nothing to do. But a request
from a shell reaches only the logging rank, and a program may configure only one rank. Then the
ranks share that request or the newest settings, and pick a step so far ahead that no training
thread will have begun it before it hears of them. A step that ranks have measured differently all
the same is not logged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from shardscope.core import records
from shardscope.core.messages import Messages
from shardscope.core.settings import Settings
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
        self.change: SettingsChange | None = None
        """The latest change that the ranks have agreed on."""
        self._requested: Settings | None = None
        self._announced: Settings | None = None
        self._previous_step: tuple[int, float] | None = None
        """The count and the time of the previous step that was gathered."""
        self._steps_per_second = 0.0

    def request(self, settings: Settings) -> None:
        """Ask for new settings on all ranks, at the next measured step. Any thread may ask."""
        self._requested = settings

    def has_request(self) -> bool:
        return self._requested is not self._announced

    def review(self, step: LocalStep, pair: Pair, offset: int) -> bool:
        """Agree on new settings if need be, and return whether all ranks measured the step alike.

        ``offset`` turns this rank's count of steps into the run's.
        """
        self._note_pace(step)
        if pair.has_request or pair.has_unequal_settings:
            self._agree(step.plan.settings, pair.has_request, offset)
        if not pair.has_unequal_settings:
            return True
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

    def _agree(self, current: Settings, is_request: bool, offset: int) -> None:
        network = self._network
        if is_request:
            self._announced = self._requested
            message = b"" if self._announced is None else records.encode(self._announced, Settings)
        else:
            known = [current] if self.change is None else [self.change.settings, current]
            message = records.encode(_newest(known), Settings)
        for channel in (network.data, network.model):
            message = channel.merge_bytes(message, _merge)
        newest = records.decode(message, Settings)
        is_repeat = self.change is not None and newest == self.change.settings
        if is_repeat and not is_request:
            return  # This step is from before that change has taken effect.
        first = self.steps_taken + offset + 1
        if network.view.grid.size > 1:
            first += 1 + math.ceil(self._steps_per_second * _LEAD_SECONDS)
        self.change = SettingsChange(newest, int(network.maximum(np.array([first]))[0]), is_request)


def _newest(candidates: Sequence[Settings]) -> Settings:
    return max(candidates, key=lambda settings: settings.revision)


def _merge(messages: list[bytes]) -> bytes:
    return records.encode(_newest(records.decode_all(messages, Settings)), Settings)
