"""A step as plain values, at each point where one stage hands it to the next."""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from shardscope.core import kinds, reduction
from shardscope.core.grid import RankView
from shardscope.core.layout import ChunkNames, RankEvidence, RunLayout
from shardscope.core.members import Members
from shardscope.core.placement import Copies
from shardscope.core.positions import Position
from shardscope.core.rows import RowIndex, RowKey, RowSpec, Traits
from shardscope.core.settings import Request, Schedule, Settings
from shardscope.core.table import Floats, Ints, Mask, RowValues, Table
from shardscope.core.withheld import Withheld
from shardscope_hooks import fields as f


class Progress(NamedTuple):
    """How far a rank's loop had come when a step ended. Each item counts from ``watch``.

    A rank that leaves out an optimizer step falls behind in its own count of steps. The other
    items are the evidence by which the ranks still find the steps that belong together.
    """

    step: int = 0
    """The rank's own number for the step. With ``get_step`` it is shifted so as never to fall."""
    collectives: int = 0
    """The training job's collectives that the rank's data-parallel group has started."""
    abandoned: int = 0
    """Iterations whose gradients were cleared with no optimizer step."""
    shadowed: int = 0
    """Iterations that the rank sat out under DDP's ``join()``."""
    longer: int = 0
    """Steps that had more backward passes than the step before."""
    unseen: int = 0
    """Steps in which the rank could not have noticed an abandoned iteration."""

    def since(self, earlier: Progress) -> Progress:
        return Progress(*(now - then for now, then in zip(self, earlier, strict=True)))

    @property
    def most_steps_missed(self) -> int:
        """How many steps the rank may have fallen behind, in a span that :meth:`since` gave."""
        return max(self.abandoned, 0) + self.shadowed + min(self.longer, 1)


class Calibration(NamedTuple):
    """What the latest step that all ranks took together has shown of a rank's own count."""

    progress: Progress = Progress()
    """The rank's progress at that step."""
    offset: int = 0
    """What has to be added to the rank's count to get the run's step number."""

    def possible_numbers(self, progress: Progress) -> tuple[int, int]:
        """The lowest that the run's number for a step may be, and by how much it may be higher."""
        return progress.step + self.offset, progress.since(self.progress).most_steps_missed


class FinalPlace(NamedTuple):
    """What a rank learns once the ranks have compared their first steps."""

    view: RankView
    chunks: Mapping[int, ChunkNames]
    """Where the rank's chunks lie, by the stage each was assumed to be. Empty if none has moved."""


class SettingsChange(NamedTuple):
    """A change that the ranks have agreed on."""

    first_count: int
    """The step from which it holds, by the run's count of steps and not by ``get_step``."""
    what: Request | Settings
    """A request, or the settings of a rank that is ahead of the others."""


class Feedback(NamedTuple):
    """What the later stages tell the training thread, which reads it between steps.

    The gatherer replaces the whole value, and never edits one, so reading it needs no lock. Two
    things take another way. ``new_alerts()`` may wait, so it reads a feed of its own. And a job of
    one rank has nobody to agree with, so a request for settings goes straight to ``Configuration``.
    """

    calibration: Calibration = Calibration()
    place: FinalPlace | None = None
    """The rank's place in the layout, once the ranks have compared their first steps."""
    adds_gradients: bool | None = None
    """Whether the replicas' gradients are added, once the ranks have seen that or their mean."""
    float64_rows: frozenset[int] = frozenset()
    """The rank's rows that torch's native reductions could not measure in full."""
    settings_changes: tuple[SettingsChange, ...] = ()
    """All so far, in order."""


class StepPlan(NamedTuple):
    """The settings of one step. They are fixed before anything of it is measured."""

    settings: Settings
    logged: Schedule
    """The schedule that ``every=`` asks for. For the first step, every period is 1."""
    measured: Schedule
    """The logged schedule, plus the kinds that are needed as evidence about others."""
    kinds: frozenset[str]
    """The kinds that this rank measures. If the step's number is in doubt, they may be too many."""
    number_at_start: int | None = None
    """What ``get_step`` said as the step opened, if it was asked."""


class LocalRows(NamedTuple):
    """A rank's rows, by its own numbers, as they were when a step ended."""

    version: int
    specs: Sequence[RowSpec]
    copies: Sequence[Copies]


class ReductionSamples(NamedTuple):
    """Some elements of some weights' gradients on one rank, unscaled, as ``[weight, element]``."""

    delivered: Floats
    """The sum of what the backward passes that count have produced."""
    unclipped: Floats
    received: Floats
    """What that had become when it was first clipped, and when the optimizer stepped."""
    passes: int
    has_ddp: bool
    tolerance: float
    """The relative error that the gradients' dtype explains."""


class PassEvidence(NamedTuple):
    """What a rank needs the others for, to be sure that it has counted the right passes."""

    microbatches: int = 0
    was_backpropagated: bool = False
    holds_gradients: bool = False
    """False on a frozen stage, which has only guessed which of its passes count."""
    last_edit: Floats | None = None
    """Samples of the gradients before and after the loop's last edit, such as a reduction."""
    is_guessed: bool = False
    """Whether the passes are right only if the replicas' edits together were a scaling."""


@dataclass(frozen=True)
class LocalStep:
    """What one rank has measured in one step."""

    progress: Progress
    given_number: int | None
    """What ``get_step`` said, if there is one."""
    plan: StepPlan
    communicated: bool
    """Whether the data-parallel group started a collective during the step."""
    skips_overflows: bool
    """Whether a loss scaler is there to skip the update if gradients overflow."""
    wall_time: float
    rows: LocalRows
    values: RowValues
    replicas: int | None = None
    """What the activations' gradients were divided by, if that was read off the rank grid."""
    terms: Mapping[int, Floats] = field(default_factory=dict)
    """This rank's term of each small partial sum, by row, and below that the term unclipped."""
    unreduced_sums: Mapping[int, float] = field(default_factory=dict)
    """The sum of each ``.grad`` that an optimizer has gone on to reduce itself, by row."""
    evidence: RankEvidence | None = None
    """The rank's evidence of the layout, until the ranks have compared theirs."""
    batch: float = 0.0
    """A fingerprint of the inputs of the first pass that counts. It is 0 if there is none."""
    members: Members = field(default_factory=dict)
    float64_rows: frozenset[int] = frozenset()
    """The rows that this step adds to :attr:`Feedback.float64_rows`."""
    due_steps: int = 0
    """How many steps up to this one were to be logged."""
    passes: PassEvidence = field(default_factory=PassEvidence)
    reduction: ReductionSamples | None = None
    """The evidence of how gradients are reduced, until the ranks have decided that."""
    forward_groups: Sequence[tuple[int, ...]] = ()
    """The ranks of each process group that the model itself uses in its forward pass."""

    def rows_of(self, of_kinds: Collection[str]) -> Mask:
        return np.array([spec.kind in of_kinds for spec in self.rows.specs], bool)

    def withhold(self, of_kinds: Collection[str], reason: Withheld) -> None:
        """Leave out the measured rows of some kinds, in this step's own table."""
        table = self.values.scalars
        is_withheld = self.rows_of(of_kinds) & (table.has_elements() | table.is_missed())
        table[f.MISSED][is_withheld] = 1
        table[f.WITHHELD][is_withheld] = np.maximum(table[f.WITHHELD][is_withheld], reason)

    def as_step(self, number: int) -> LocalStep:
        """A copy with only the kinds due at step ``number``, so that all ranks give the same."""
        if self.plan.measured.is_uniform:
            return self
        due = self.plan.measured.kinds_at(number)
        is_due, is_measured = self.rows_of(due), self.rows_of(self.plan.kinds)
        values = reduction.only_rows(self.values, is_due)
        values.scalars[f.MISSED][is_due & ~is_measured] = 1
        # A search for NaNs may have gone through weights that are not due.
        is_weight = self.rows_of([kinds.WEIGHT])
        for found in (*f.NONFINITE_NAMES, f.FLAGS):
            values.scalars[found][is_weight] = self.values.scalars[found][is_weight]
        members = {row: table for row, table in self.members.items() if is_due[row]}
        return replace(self, values=values, members=members)


class PendingStep(Protocol):
    """A step that has ended, whose measurements may still be on their way from the device."""

    is_gathered: bool
    """Whether this rank has done its part in gathering the step. The gatherer sets it."""
    due_steps: int
    """As in :class:`LocalStep`."""

    def is_ready(self) -> bool: ...

    def result(self) -> LocalStep: ...

    def position_in(self, row: int, microbatch: int | None, is_nonfinite: bool) -> Position | None:
        """Find the first non-finite element of one of the rank's rows, or the largest."""

    def sizes_of(self, row: int) -> list[MicrobatchSize]: ...

    def inputs_of(self, microbatch: int | None, row: int | None, is_nonfinite: bool) -> bytes:
        """The file of a microbatch's kept inputs. None stands for the step's only microbatch."""


@dataclass(frozen=True)
class RunRows:
    """The rows of all ranks. It is never changed: a new one has an index of a higher version."""

    index: RowIndex
    order: Ints
    """The rows' numbers, in order of execution."""
    position: Ints
    """Each row's place in ``order``."""
    pipeline_rank: Mapping[int, int]
    """The pipeline rank of each stage that has rows."""
    traits: Traits


class RankRows(NamedTuple):
    """Some rows as each rank has them, as ``[model index, data index, row]``."""

    table: Table
    pieces: Ints
    """Which piece of the tensor each holds: see :class:`~shardscope.core.placement.Copies`."""
    batches: Floats
    """Each rank's :attr:`LocalStep.batch`, as ``[model index, data index]``."""


FetchRankRows = Callable[[Sequence[int]], RankRows | None]
"""A function that gets some rows from every rank, or None if the ranks have moved on."""


class Topic(str, enum.Enum):
    POSITION = "position"
    INPUTS = "inputs"
    SIZES = "sizes"


class Question(NamedTuple):
    """What a rule asks of one rank."""

    topic: Topic
    rank: int
    microbatch: int | None = None
    row: RowKey | None = None
    is_nonfinite: bool = False
    """Whether it is about the pass in which the row was not finite, which may have been dropped."""


class MicrobatchSize(NamedTuple):
    """The size of a row in one microbatch of one rank."""

    microbatch: int
    rms: float
    elements: float


AskRank = Callable[[Question], bytes | None]
"""A function that gets a rank's answer. That is empty if it has none, and None if it has moved on.
"""


@dataclass(frozen=True)
class GatheredStep:
    """One step of all ranks, merged over the data axes, on the logging rank."""

    number: int
    kinds: frozenset[str]
    """The kinds that are logged at this step."""
    wall_time: float
    skips_overflows: bool
    layout: RunLayout
    rows: RunRows
    shards: RowValues
    """The values of all replicas together, as ``[tensor-parallel rank, row]``."""
    replicas: Sequence[RowValues]
    """The shards of each data-parallel replica alone, if ``per_replica=`` asks for them."""
    members: Sequence[Members] = ()
    """The members of all replicas together and then each one's, as ``[tensor-parallel rank,
    member]``."""
    adds_gradients: bool | None = None
    """As in :class:`Feedback`."""
    due_steps: int = 0
    """As in the logging rank's :class:`LocalStep`."""
    settings: Settings = field(default_factory=Settings)

    @property
    def nbytes(self) -> int:
        return self.shards.nbytes * (1 + len(self.replicas))
