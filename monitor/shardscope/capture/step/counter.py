"""Number this rank's steps, and decide which of them are measured."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from shardscope.capture.step.samples import KeptFlag
from shardscope.core.messages import Messages
from shardscope.core.steps import Calibration, Progress, StepPlan
from shardscope.options import MAX_STEP, Options


@dataclass(frozen=True)
class StepStamp:
    """Where a step lies in this rank's run, as of its first update."""

    progress: Progress
    unconfirmed: Sequence[KeptFlag]
    """Checks that are still on a device. Each false one is one more abandoned iteration."""
    given_number: int | None
    """What ``get_step`` said, if there is one."""
    communicated: bool
    """Whether the data-parallel group started a collective during the step."""

    def number(self, calibration: Calibration) -> int:
        """The step's number in the run, as far as this rank can tell."""
        if self.given_number is not None:
            return self.given_number
        return self.progress.step + calibration.offset

    def confirmed_progress(self) -> Progress:
        cleared = sum(not flag.value() for flag in self.unconfirmed)
        return self.progress._replace(abandoned=self.progress.abandoned + cleared)


class StepCounter:
    def __init__(
        self,
        options: Options,
        evidence_kinds: Mapping[str, Collection[str]],
        count_collectives: Callable[[], int],
        messages: Messages,
    ) -> None:
        self.options = options
        self.evidence_kinds = evidence_kinds
        """The kinds that have to be measured along with each logged kind."""
        self.has_stepped = False
        self._get_step = options.get_step
        self._count_collectives = count_collectives
        self._messages = messages
        self._progress = Progress(options.start_step)
        """The rank's progress at its latest step."""
        self._unconfirmed: list[KeptFlag] = []
        self._shadowed = 0
        self._backward_passes: int | None = None
        """How many backward passes the latest step had, of those in which any was seen."""
        self._given = options.start_step
        """The latest number from ``get_step``."""
        self._lag = 0
        """How much ``get_step`` last grew between the start of a step and its end."""

    def next_number(self, calibration: Calibration) -> int:
        """The number that the step under way will probably get."""
        if self._get_step is not None:
            return self._given + 1
        return self.next_count(calibration)

    def next_count(self, calibration: Calibration) -> int:
        """That step's number by the ranks' own count, which never falls."""
        return self._progress.step + 1 + calibration.offset

    def unfinished_number(self, calibration: Calibration) -> int:
        """The number of a step that has begun and will not end. The trainer may have jumped."""
        if self._get_step is not None:
            with contextlib.suppress(Exception):
                number = self._ask_trainer()
                if number != self._given:  # Otherwise the trainer counts on later in the step.
                    return number
        return self.next_number(calibration)

    def note_shadowed(self) -> None:
        """Count an iteration that this rank has sat out under DDP's ``join()``."""
        self._shadowed += 1

    def plan(self, calibration: Calibration, *, may_ask: bool = True) -> StepPlan:
        """Fix the settings of the step that is about to begin. In doubt, a kind is measured."""
        options, settings = self.options, self.options.settings
        logged = options.schedule(options.every if self.has_stepped else 1)
        measured = logged.with_evidence(self.evidence_kinds)
        if self._get_step is None:
            at_most = self._progress._replace(
                step=self._progress.step + 1,
                abandoned=self._progress.abandoned + len(self._unconfirmed),
                shadowed=self._shadowed,
            )
            numbers = calibration.possible_numbers(at_most)
            return StepPlan(settings, logged, measured, measured.kinds_at(*numbers))

        # The trainer may have jumped ahead, so it is asked now as well as at the end.
        kinds = measured.kinds_at(self.next_number(calibration))
        at_start = None
        if may_ask and options.every != 1:
            with contextlib.suppress(Exception):  # The trainer need not have an answer yet.
                at_start = self._ask_trainer()
                kinds |= measured.kinds_at(at_start + self._lag)
        return StepPlan(settings, logged, measured, kinds, at_start)

    def advance(
        self, plan: StepPlan, backward_passes: int, clearings: list[KeptFlag], is_unseen: bool
    ) -> StepStamp:
        """Count a step whose first optimizer has stepped.

        Args:
            clearings: One check for each time that gradients may have been cleared unused.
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
        # An unmeasured step may run with no hook that would see its passes.
        self._backward_passes = backward_passes or self._backward_passes
        self.has_stepped = True
        communicated = self._progress.collectives != before.collectives
        return StepStamp(self._progress, tuple(self._unconfirmed), given, communicated)

    def _trainers_number(self) -> int:
        try:
            return self._ask_trainer()
        except Exception as error:
            self._messages.fault("get_step failed, so steps are counted from the last one", error)
            return self._given + 1

    def _ask_trainer(self) -> int:
        assert self._get_step is not None
        number = self._get_step()
        is_whole = hasattr(number, "__index__") and not isinstance(number, bool)
        if not (is_whole and 0 <= operator.index(number) <= MAX_STEP):
            raise ValueError(f"get_step gave {number!r}; it must give a whole number, 0 to 2**53")
        return operator.index(number)


def _confirm(flags: list[KeptFlag]) -> tuple[int, list[KeptFlag]]:
    """Count the checks that are known to be false, and list those that are still on a device."""
    cleared = 0
    unconfirmed = []
    for flag in flags:
        if flag.is_ready():
            cleared += not flag.value()
        else:
            unconfirmed.append(flag)
    return cleared, unconfirmed
