"""Number this rank's steps, and decide which of them are measured."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from shardscope.capture.samples import Survival
from shardscope.core.messages import Messages
from shardscope.core.steps import Calibration, Progress, StepPlan
from shardscope.options import Options


@dataclass(frozen=True)
class StepStamp:
    """Which step it turned out to be."""

    progress: Progress
    unconfirmed: Sequence[Survival]
    """Each of these that turns out false is one more abandoned iteration."""
    given_number: int | None
    communicated: bool
    is_due: bool
    """Whether it is one to log, as far as this rank can tell."""

    def confirmed_progress(self) -> Progress:
        cleared = sum(not survival.value() for survival in self.unconfirmed)
        return self.progress._replace(abandoned=self.progress.abandoned + cleared)


class StepCounter:
    def __init__(
        self,
        options: Options,
        evidence_kinds: Mapping[str, Collection[str]],
        count_collectives: Callable[[], int],
        get_calibration: Callable[[], Calibration],
        messages: Messages,
    ) -> None:
        self.every = options.every
        self.evidence_kinds = evidence_kinds
        """For each kind, those that have to be measured with it."""
        self._schedule = options.schedule
        self._get_step = options.get_step
        self._count_collectives = count_collectives
        self._get_calibration = get_calibration
        self._messages = messages
        self.has_stepped = False
        self._progress = Progress(options.start_step)
        """As of the latest step."""
        self._unconfirmed: list[Survival] = []
        self._shadowed = 0
        self._backward_passes: int | None = None
        """How many the latest step had."""
        self._given = options.start_step
        """The latest number from ``get_step``."""
        self._lag = 0
        """How much ``get_step`` last grew between the start of a step and its end."""

    @property
    def next_number(self) -> int:
        """The number that the step under way will probably get."""
        if self._get_step is not None:
            return self._given + 1
        return self._progress.step + 1 + self._get_calibration().offset

    def unfinished_number(self) -> int:
        """The number of a step that has begun and will not end. The trainer may have jumped."""
        if self._get_step is not None:
            with contextlib.suppress(Exception):
                number = self._ask_trainer()
                if number != self._given:  # Otherwise it counts on only later in the step.
                    return number
        return self.next_number

    def number_of(self, stamp: StepStamp) -> int:
        if stamp.given_number is not None:
            return stamp.given_number
        return stamp.progress.step + self._get_calibration().offset

    def note_shadowed(self) -> None:
        self._shadowed += 1

    def plan(self) -> StepPlan:
        """For the step that is about to begin. In doubt, a kind is measured."""
        logged = self._schedule(self.every if self.has_stepped else 1)
        measured = logged.with_evidence(self.evidence_kinds)
        if self._get_step is None:
            at_most = self._progress._replace(
                step=self._progress.step + 1,
                abandoned=self._progress.abandoned + len(self._unconfirmed),
                shadowed=self._shadowed,
            )
            numbers = self._get_calibration().possible_numbers(at_most)
            return StepPlan(logged, measured, measured.kinds_at(*numbers))

        # The trainer may have jumped ahead, so it is asked now as well as at the end.
        kinds = measured.kinds_at(self.next_number)
        at_start = None
        if self.every != 1:
            with contextlib.suppress(Exception):  # It need not have an answer yet.
                at_start = self._ask_trainer()
                kinds |= measured.kinds_at(at_start + self._lag)
        return StepPlan(logged, measured, kinds, at_start)

    def advance(
        self, plan: StepPlan, backward_passes: int, clearings: list[Survival], is_unseen: bool
    ) -> StepStamp:
        """Count a step whose first optimizer has stepped.

        Args:
            clearings: For each time that gradients may have been cleared unused, whether they
                survived.
            is_unseen: Whether such a time could have gone unnoticed.
        """
        before = self._progress
        given = None
        increase = 1
        if self._get_step is not None:
            given = self._trainers_number()
            increase = max(given - self._given, 1)
            self._given = given
            if plan.number_at_start is not None:
                self._lag = given - plan.number_at_start

        cleared, self._unconfirmed = _confirm([*self._unconfirmed, *clearings])
        is_longer = self._backward_passes is not None and backward_passes > self._backward_passes
        self._progress = Progress(
            step=before.step + increase,
            collectives=self._count_collectives(),
            abandoned=before.abandoned + cleared,
            shadowed=self._shadowed,
            longer=before.longer + is_longer,
            unseen=before.unseen + is_unseen,
        )
        self._backward_passes = backward_passes
        self.has_stepped = True

        number = self._progress.step + self._get_calibration().offset if given is None else given
        communicated = self._progress.collectives != before.collectives
        is_due = plan.logged.is_due(number)
        return StepStamp(self._progress, tuple(self._unconfirmed), given, communicated, is_due)

    def _trainers_number(self) -> int:
        try:
            return self._ask_trainer()
        except Exception as error:
            self._messages.fault("get_step failed, so steps are counted from the last one", error)
            return self._given + 1

    def _ask_trainer(self) -> int:
        assert self._get_step is not None
        number = self._get_step()
        if isinstance(number, bool) or not hasattr(number, "__index__") or number < 0:
            raise ValueError(f"get_step gave {number!r}; it must give a whole number, 0 or more")
        return operator.index(number)


def _confirm(survivals: list[Survival]) -> tuple[int, list[Survival]]:
    """How many are known to be false, and those whose answer is still on a device."""
    cleared = 0
    unconfirmed = []
    for survival in survivals:
        if survival.is_ready():
            cleared += not survival.value()
        else:
            unconfirmed.append(survival)
    return cleared, unconfirmed
