"""A step that the job did not finish: what each rank says of it, and what they say together."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from shardscope.core import kinds, positions
from shardscope.core.grid import RankGrid
from shardscope.core.messages import in_lines, name_ranks, on_ranks
from shardscope.core.positions import Position
from shardscope.core.report import Alert
from shardscope_hooks import clock

CLOSED: Final = "called close()"
EXITED: Final = "exited"
TERMINATED: Final = "got SIGTERM"
_MAX_ERROR_TEXT = 200


@dataclass(frozen=True)
class FirstNonFinite:
    """The first tensor of one step, on one rank, that held a NaN or an infinity."""

    step: int
    kind: str
    name: str
    held: str
    """What the tensor held, in words: ``NaN``, or ``NaN and +inf``."""
    time: int
    """The tensor's time by :mod:`shardscope_hooks.clock`. Among weights, it only gives an order."""
    has_arrived: bool = False
    """Whether what the pipeline stage received held one already."""
    spoils_weights: bool = False
    """Whether the step was finished, with an update that left weights non-finite."""
    is_gathered: bool = False
    """Whether all ranks finished the step and merged it, so that the rules have seen it."""
    may_be_in_weights: bool = False
    """Whether it may have come through a weight, since the rank could not search those."""
    position: Position | None = None

    @property
    def microbatch(self) -> int | None:
        return clock.microbatch_of(self.time) if self.kind in kinds.FLOWING else None

    @property
    def place(self) -> tuple[int, str, str, int | None]:
        """The part of a finding that is equal on all ranks where the NaN began."""
        return self.step, self.kind, self.name, self.microbatch


@dataclass(frozen=True)
class RankNote:
    """What one rank knew when the job stopped."""

    rank: int
    ending: str
    """How the rank stopped, such as ``got SIGTERM``. Empty if it was still running, or blocked."""
    wall_time: float
    step: int
    """The first step that the rank has not finished."""
    has_begun: bool
    """Whether the rank has run a training pass of that step."""
    is_searched: bool
    """Whether that step was measured, with the rule ``nonfinite`` on."""
    findings: tuple[FirstNonFinite, ...]
    """The first non-finite tensor of that step, and of the latest steps that the rank finished."""
    inputs_file: str | None = None
    """Where the inputs of the verdict's microbatch are to be stored, if inputs are kept."""


@dataclass(frozen=True)
class UnfinishedStep:
    """The one verdict of all ranks that were heard from."""

    step: int
    message: str
    unheard_ranks: tuple[int, ...]
    alert: Alert | None
    """The ``nonfinite`` alert, if a NaN or an infinity first appeared in this step."""


def raised(error: BaseException) -> str:
    """The ending of a rank that an exception has stopped."""
    if isinstance(error, SystemExit):
        return EXITED
    try:
        lines = str(error).strip().splitlines()
    except Exception:
        lines = []
    if not lines:
        return f"raised {type(error).__name__}"
    text = lines[0]
    if len(text) > _MAX_ERROR_TEXT:
        text = text[:_MAX_ERROR_TEXT] + "..."
    return f"raised {type(error).__name__} ({text})"


def is_crash(ending: str) -> bool:
    """Whether an exception other than Ctrl-C has stopped a rank."""
    return ending.startswith("raised ") and ending != raised(KeyboardInterrupt())


def conclude(notes: Sequence[RankNote], grid: RankGrid) -> UnfinishedStep | None:
    """The verdict of the notes. None if no step was under way, or one was left over at close()."""
    stopped = sorted((note for note in notes if note.ending), key=lambda note: note.wall_time)
    if not stopped:
        return None
    heard = {note.rank for note in notes}
    unheard = tuple(sorted(rank for group in grid.grid for rank in group if rank not in heard))
    circumstances = _describe_ending(stopped, unheard)

    findings, spoilt_at = _sort_findings(notes, has_unheard=bool(unheard))
    if findings and not spoilt_at:
        alert = _alert(findings, circumstances, bool(unheard), grid)
        files = [note.inputs_file for note in notes if note.inputs_file is not None]
        if files and alert.ranks and alert.microbatch is not None:
            alert = dataclasses.replace(alert, inputs_file=files[0])
        return UnfinishedStep(alert.step, alert.message, unheard, alert)

    begun = [note for note in notes if note.has_begun]
    if not begun:
        return None
    # Other ranks may be behind, or may have finished that step and gone on to the next.
    stopped_within = [note for note in begun if note.ending]
    step = min(note.step for note in stopped_within or begun)
    if all(note.ending == CLOSED for note in stopped):
        return None
    if spoilt_at:
        seen = f"Weights were already non-finite after the update of step {min(spoilt_at)}"
    elif any(note.is_searched for note in begun):
        seen = "No NaN or infinity was seen in it"
    else:
        seen = "It was not searched for NaNs, as every= or alerts= asks"
    message = in_lines(f"step {step} was not finished", f"{seen}; {circumstances}")
    return UnfinishedStep(step, message, unheard, None)


def update_before(step: int) -> str:
    """Words for what has set the weights that a step begins with."""
    return f"the update of step {step - 1}" if step > 1 else "the start"


def order_in_run(finding: FirstNonFinite) -> tuple[int, ...]:
    """A sort key for the order in which one process would have come to the findings."""
    if finding.kind not in kinds.FLOWING:
        return finding.step, kinds.phase(finding.kind), finding.time
    # Until the layout has been found, all ranks take themselves for the first stage. Then a NaN
    # that has arrived shows a later one.
    is_first_stage = finding.kind in kinds.FORWARD and clock.forward_stage_of(finding.time) == 0
    is_misplaced = finding.has_arrived and is_first_stage
    start_of_pass = clock.start_of_pass(finding.time)
    return finding.step, kinds.phase(kinds.ACTIVATION), start_of_pass, is_misplaced, finding.time


def _sort_findings(
    notes: Sequence[RankNote], *, has_unheard: bool
) -> tuple[list[tuple[int, FirstNonFinite]], list[int]]:
    """The findings that no rule will see, with their ranks, and the steps that spoilt weights."""
    # The steps that all ranks have finished are left to the rules, unless a rank cannot send them.
    is_cut_off = has_unheard or any(note.ending == TERMINATED for note in notes)
    first_lost = 0 if is_cut_off else min(note.step for note in notes)
    lost, spoilt_at = [], []
    for note in notes:
        for finding in note.findings:
            if not finding.is_gathered and finding.step >= first_lost:
                lost.append((note.rank, finding))
            elif finding.spoils_weights:
                spoilt_at.append(finding.step)
    return lost, spoilt_at


def _alert(
    findings: Sequence[tuple[int, FirstNonFinite]],
    circumstances: str,
    has_unheard: bool,
    grid: RankGrid,
) -> Alert:
    first = min((finding for _, finding in findings), key=order_in_run)
    by_rank = {}
    for rank, finding in findings:
        if (finding.place, finding.has_arrived) == (first.place, first.has_arrived):
            by_rank[rank] = finding
    ranks = tuple(sorted(by_rank))
    when = "" if first.microbatch is None else f", in microbatch {first.microbatch}"
    stopped = f"The job stopped, and step {first.step} was not finished: {circumstances}"
    if first.has_arrived and has_unheard:
        headline = f"where the {first.held} began is not known: it only arrived {on_ranks(ranks)}"
        message = in_lines(headline + when, stopped)
        return Alert(first.step, "nonfinite", "", "", (), message, first.microbatch)

    headline = f"{first.kind} {first.name} is the first to hold {first.held}, {on_ranks(ranks)}"
    details = [f"{stopped}, and it may have begun there" if has_unheard else stopped]
    if first.has_arrived:
        details.append("It arrived from something that is not watched")
    elif first.kind == kinds.WEIGHT:
        details.append(f"The weight has it from {update_before(first.step)}")
    elif first.may_be_in_weights and not first.microbatch:
        details.append(f"It began there, unless a weight has it from {update_before(first.step)}")
    position = by_rank[ranks[0]].position
    if position is not None and position.shape:
        owner = f"rank {ranks[0]}'s {'tensor' if position.in_whole is None else 'shard'}"
        where = positions.describe(
            position,
            is_nonfinite=True,
            has_tokens=first.kind in kinds.FLOWING,
            owner=owner if grid.size > 1 else "",
        )
        details.append(where)
    message = in_lines(headline + when, *details)
    alert = Alert(first.step, "nonfinite", first.kind, first.name, ranks, message, first.microbatch)
    return alert.at(position)


def _describe_ending(stopped: Sequence[RankNote], unheard: Sequence[int]) -> str:
    """Say how the first ranks stopped. Later endings are usually consequences of that."""
    ending = next((note.ending for note in stopped if note.ending != CLOSED), CLOSED)
    text = f"{name_ranks({note.rank for note in stopped if note.ending == ending})} {ending}"
    if unheard:
        text += f"; {name_ranks(unheard)} {'was' if len(unheard) == 1 else 'were'} not heard from"
    return text
