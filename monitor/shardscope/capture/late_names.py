"""Limit the names that ``scalar`` and ``observe`` may add once the first step is over."""

from __future__ import annotations

import torch

from shardscope.capture.step.tracker import StepTracker
from shardscope.core.messages import Messages

MAX_LATE_NAMES = 1000


class LateNames:
    """A name stays a row for good, so a new one at every step would make each step cost more."""

    def __init__(self, steps: StepTracker, messages: Messages) -> None:
        self._steps = steps
        self._messages = messages
        self._known: set[str] = set()
        self._late = 0

    def admit(self, name: str) -> bool:
        """Take in a name, and return whether it may be logged."""
        if torch.compiler.is_compiling() or name in self._known or self._steps.is_idle:
            return True
        if self._late == MAX_LATE_NAMES:
            self._messages.warn(
                f"{name!r} and further new names are not logged: scalar() and observe() have added"
                f" {MAX_LATE_NAMES:,} since the first step, which is the limit. Use the same name"
                " at every step, with no step number in it",
                key="too many names",
            )
            return False
        self._known.add(name)
        self._late += self._steps.counter.has_stepped
        return True
