"""What the open step holds. Everything that is measured belongs to it, until it ends."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.rows import RowRegistry
from shardscope.capture.step.accumulator import Accumulator
from shardscope.capture.step.counter import StepStamp
from shardscope.capture.step.deferred import Deferred, Divisor, Factor, InFlight, in_flight
from shardscope.capture.step.passes import BackwardPass, ForwardPass, equivalent_passes
from shardscope.capture.step.sources import Contributions
from shardscope.core.layout import RankEvidence
from shardscope.core.steps import ReductionSamples, StepPlan
from shardscope.core.table import Floats
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.clock import Clock
from shardscope_hooks.fields import FieldSet

RECEIVED = -1
"""The origin of a pipeline stage's input, which has no row and is only searched for NaNs."""

_COMPACT_AT = 4 << 20
"""Measurements are merged before the step ends once they take so many bytes."""
_BYTES_PER_RECORD = 200  # About what a pass or a small deferred value takes.


class Miss(NamedTuple):
    """A tensor that could not be measured. Its row has no value if all of these origins count."""

    row: int
    origins: tuple[int, ...]


class Term(NamedTuple):
    """This rank's term of a small partial sum."""

    row: int
    values: HostCopy


class WeightBatch(NamedTuple):
    """Tensors of some weights that were measured together, under one origin."""

    origin: int
    divisor: Divisor | None = None
    is_reference: bool = False
    """Whether the tensors are weights before an update, which its size is compared with."""
    terms: Sequence[Term] = ()
    deferred: Sequence[Deferred] = ()

    def divisor_value(self) -> float:
        return 1.0 if self.divisor is None else self.divisor.value()

    def waits_for(self) -> list[InFlight]:
        return in_flight(self.divisor, *(term.values for term in self.terms))


def terms_of(batches: Sequence[WeightBatch]) -> dict[int, Floats]:
    """Read the batches' terms of partial sums: by row, unscaled, and as ``[1, element]``."""
    terms = {}
    with np.errstate(all="ignore"):
        for batch in batches:
            for row, values in batch.terms:
                terms[row] = values.numpy().reshape(1, -1) / batch.divisor_value()
    return terms


class Interval:
    """The passes between one optimizer's update and the next.

    With one optimizer, that is a whole step. With several, an interval that follows an update
    belongs to the same step if another optimizer comes next, and to the next step if the same one
    does. So it is recorded if either step is measured.
    """

    def __init__(
        self,
        first_origin: int,
        plan: StepPlan,
        kinds: frozenset[str],
        fields: FieldSet,
        stages: Sequence[int],
    ) -> None:
        self.first_origin = first_origin
        """Every pass of this interval has a higher origin."""
        self.plan = plan
        """Settings of the step that this interval opens, if it turns out to open one."""
        self.kinds = kinds
        """The kinds that are measured in this interval."""
        self.is_recorded = bool(kinds)
        self.is_closed = False
        """Whether an update has followed the passes."""

        # The passes.
        self.clocks = [Clock(stage) for stage in stages]
        self.forwards: list[ForwardPass] = []
        self.backwards: dict[int, BackwardPass] = {}
        self.backward_count = 0
        self.has_training_pass = False
        """Whether a pass with gradients has begun, recorded or not."""
        self.has_unhooked_backward = False
        """Whether a backward pass has written gradients without calling the weights' hooks."""
        self.sites_in_roots: set[Hashable] = set()
        self.leaf_hooks: list[Removable] = []
        """Hooks on leaf tensors outlive autograd's graph, so they are removed with the step."""

        # What has been measured in them.
        self._fields = fields
        self.accumulator = Accumulator(fields)
        self.misses: set[Miss] = set()
        self.deferred: list[Deferred] = []
        self._deferred_bytes = 0

        # How the activations' gradients are scaled.
        self.multiplier: Factor = 1.0
        """What weight gradients were multiplied by after the backward passes."""
        self.divisor = Divisor()
        """What the activations' gradients are divided by. It is known at the update."""
        self.histogram_divisor: tuple[list[Factor], Factor] | None = None
        """The divisor that their histograms expect, as the arguments of a ``Divisor``."""
        self.binned_with: list[Divisor] = []
        """The divisors that histograms have used, in eager code and in each CUDA graph."""

    @property
    def nbytes(self) -> int:
        measurements = self.accumulator.loose_bytes + self.accumulator.compacted_bytes
        return measurements + _BYTES_PER_RECORD * len(self.forwards) + self._deferred_bytes

    def defer(self, work: Deferred, nbytes: int = _BYTES_PER_RECORD) -> None:
        """Leave work for the gatherer's thread. ``nbytes`` is about what it keeps alive."""
        self.deferred.append(work)
        self._deferred_bytes += nbytes

    def compact(self, passes_with_one_fate: Callable[[], Mapping[int, int]]) -> None:
        """Merge the measurements that can be merged, each time that they have doubled in size."""
        loose = self.accumulator.loose_bytes
        if loose > _COMPACT_AT and 2 * loose > self.nbytes:
            backwards = list(self.backwards.values())
            same_as = equivalent_passes(self.forwards, backwards, passes_with_one_fate())
            self.accumulator.compact(same_as)

    def discard(self) -> None:
        """Free what has been recorded, and record no more."""
        self.kinds = frozenset()
        self.is_recorded = False
        self.accumulator = Accumulator(self._fields)
        self.forwards.clear()
        self.deferred.clear()
        self._deferred_bytes = 0

    def remove_leaf_hooks(self) -> None:
        while self.leaf_hooks:
            self.leaf_hooks.pop().remove()


def withhold_kinds(
    interval: Interval, rows: RowRegistry, kinds: Collection[str], reason: str, *origins: int
) -> None:
    """Leave all rows of some kinds without a value, if all of these origins count."""
    for row, spec in enumerate(rows.index):
        if spec.kind in kinds:
            rows.set_reason(row, reason)
            interval.misses.add(Miss(row, origins))


@dataclass
class Update:
    """One call of an optimizer's ``step``. If the call raises, nothing that it holds is kept."""

    optimizer: OptimizerAdapter
    weights: list[WeightBatch] = field(default_factory=list)
    """The values of all weights. They are kept only if this update is the step's first to end."""
    batches: list[WeightBatch] = field(default_factory=list)
    contributions: list[Contributions] = field(default_factory=list)
    """The passes that the gradients came from, for each time that they were ready."""
    deferred: list[Deferred] = field(default_factory=list)

    @property
    def is_repeated(self) -> bool:
        """Whether the optimizer has run its closure more than once, as LBFGS does."""
        return len(self.contributions) > 1


class PendingEvidence(InFlight, Protocol):
    def result(self) -> RankEvidence: ...


class PendingSamples(InFlight, Protocol):
    def result(self, counted: Collection[int]) -> ReductionSamples: ...


@dataclass
class Step:
    plan: StepPlan
    intervals: list[Interval]
    is_measured: bool
    """Whether the step was planned to be measured, and has not been dropped since."""
    stamp: StepStamp | None = None
    """The step's number, which its first update sets."""
    updating: dict[OptimizerAdapter, Update] = field(default_factory=dict)
    updated: set[OptimizerAdapter] = field(default_factory=set)
    batches: list[WeightBatch] = field(default_factory=list)
    contributions: list[Contributions] = field(default_factory=list)
    deferred: list[Deferred] = field(default_factory=list)
    """Work that runs after that of the intervals and the batches, in order."""
    early_gradients: dict[OptimizerAdapter, list[WeightBatch]] = field(default_factory=dict)
    """Gradients that were measured ahead of their optimizer's update, as by ``capture_grads``."""
    searched_weights: list[int] = field(default_factory=list)
    """The origins of weights that were measured only to find where a NaN has come from."""
    has_loss_scale: bool = False
    """Whether a loss scale was known when an optimizer got its gradients."""
    forward_groups: Sequence[tuple[int, ...]] = ()
    """The ranks of each process group that the model itself uses in its forward pass."""
    reduction_evidence: PendingSamples | None = None
    """What shows how the replicas' gradients are reduced, until the ranks have decided that."""
    layout_evidence: PendingEvidence | None = None
    """The rank's first step, which goes with each step until the ranks have compared theirs."""

    @classmethod
    def beginning_with(cls, interval: Interval) -> Step:
        return cls(interval.plan, [interval], bool(interval.plan.kinds) and interval.is_recorded)

    @property
    def interval(self) -> Interval:
        """The latest interval."""
        return self.intervals[-1]

    def commit(self, optimizer: OptimizerAdapter) -> None:
        """Keep what an update has measured, now that it has ended."""
        update = self.updating.pop(optimizer)
        if not self.updated:
            self.batches += update.weights
        self.batches += update.batches
        self.contributions += update.contributions
        self.deferred += update.deferred
        self.early_gradients.pop(optimizer, None)
        self.updated.add(optimizer)
        self.interval.is_closed = True

    def uncommitted_batches(self) -> list[WeightBatch]:
        """The batches of updates that have not ended. Another thread may ask."""
        batches: list[WeightBatch] = []
        for early in list(self.early_gradients.values()):
            batches += early
        for update in list(self.updating.values()):
            batches += update.batches
        return batches
