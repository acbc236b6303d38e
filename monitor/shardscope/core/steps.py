"""A step as plain values, at each point where one stage hands it to the next."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from shardscope.core import reduction
from shardscope.core.grid import RankView
from shardscope.core.layout import RankEvidence, RunLayout
from shardscope.core.placement import Copies
from shardscope.core.rows import RowIndex, RowSpec, Traits
from shardscope.core.schedule import Schedule
from shardscope.core.stages import ChunkNames
from shardscope.core.table import ExpertCounts, Floats, Ints, RowValues, Table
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
    averaged_replicas: int
    """How many replicas' gradients are averaged. It is 1 if they are added."""
    chunks: Mapping[int, ChunkNames]
    """Where the rank's chunks lie, by the stage each was assumed to be. Empty if none has moved."""


class Feedback(NamedTuple):
    """Everything that the later stages tell the training thread, which reads it between steps.

    The gatherer replaces the whole value, and never edits one, so reading it needs no lock.
    """

    calibration: Calibration = Calibration()
    place: FinalPlace | None = None
    """The rank's place in the layout, once the ranks have compared their first steps."""
    float64_rows: frozenset[int] = frozenset()
    """The rank's rows that torch's native reductions could not measure in full."""


class StepPlan(NamedTuple):
    """The settings of one step. They are fixed before anything of it is measured."""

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
    evidence: RankEvidence | None = None
    """The rank's evidence of the layout, until the ranks have compared theirs."""
    batch: float = 0.0
    """A fingerprint of the inputs of the first pass that counts. It is 0 if there is none."""
    expert_counts: ExpertCounts = field(default_factory=dict)
    float64_rows: frozenset[int] = frozenset()
    """The rows that this step adds to :attr:`Feedback.float64_rows`."""

    def as_step(self, number: int) -> LocalStep:
        """A copy with only the kinds due at step ``number``, so that all ranks give the same."""
        if self.plan.measured.is_uniform:
            return self
        due = self.plan.measured.kinds_at(number)
        is_due = np.array([spec.kind in due for spec in self.rows.specs], bool)
        is_measured = np.array([spec.kind in self.plan.kinds for spec in self.rows.specs], bool)
        values = reduction.only_rows(self.values, is_due)
        values.scalars[f.MISSED][is_due & ~is_measured] = 1
        return replace(self, values=values)


class PendingStep(Protocol):
    """A step that has ended, whose measurements may still be on their way from the device."""

    is_gathered: bool
    """Whether this rank has done its part in gathering the step. The gatherer sets it."""

    def is_ready(self) -> bool: ...

    def result(self) -> LocalStep: ...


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
    expert_counts: Sequence[ExpertCounts] = ()
    """The counts of all replicas and then each one's, as ``[tensor-parallel rank, expert]``. The
    list is empty if the model has no router."""

    @property
    def nbytes(self) -> int:
        return self.shards.nbytes * (1 + len(self.replicas))
