"""The open step. Everything that is measured belongs to it, until it is sealed or dropped."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.accumulator import Accumulator
from shardscope.capture.annotations import Annotation
from shardscope.capture.counter import StepStamp
from shardscope.capture.divisors import Divisor, Factor
from shardscope.capture.ledger import Contributions
from shardscope.capture.passes import BackwardPass, ForwardPass, equivalent_passes
from shardscope.core.steps import StepPlan
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.clock import Clock
from shardscope_hooks.fields import FieldSet

RECEIVED = -1
"""The origin of what a pipeline stage receives. It is only searched for NaNs, and has no row."""

_COMPACT_AT = 4 << 20
"""Bytes of measurements from which they are merged before the step ends."""
_BYTES_PER_PASS = 200
_BYTES_PER_ROUTING = 2048


class Miss(NamedTuple):
    """A row has no value if all of these origins count."""

    row: int
    origins: tuple[int, ...]


class Term(NamedTuple):
    """This rank's term of a small partial sum."""

    row: int
    values: HostCopy


class WeightBatch(NamedTuple):
    """Tensors of some weights that were measured together."""

    origin: int
    divisor: Divisor | None = None
    is_reference: bool = False
    """Whether they are the weights that updates are compared with."""
    terms: Sequence[Term] = ()
    annotations: Sequence[Annotation] = ()

    def divisor_value(self) -> float:
        return 1.0 if self.divisor is None else self.divisor.value()


class Clipping(NamedTuple):
    """A call that clipped some gradients. Either it has a factor, or they were measured first."""

    rows: Collection[int]
    factor: HostCopy | None = None
    before: Sequence[WeightBatch] = ()
    norm: HostCopy | None = None
    """What the factor follows from, if that should be the norm of these very gradients."""


class Original(NamedTuple):
    """A copy of a weight that is about to be updated."""

    row: int
    number: int
    """Among the watched weights."""
    values: torch.Tensor


class RoutedTokens(NamedTuple):
    """What one call of a router has sent to each expert."""

    row: int
    origin: int
    counts: HostCopy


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
        """All later origins are higher."""
        self.plan = plan
        """Of the step that it is the beginning of, or will be if it comes to that."""
        self.kinds = kinds
        """Those that are measured in it."""
        self.is_recorded = bool(kinds)
        self.is_closed = False
        """Whether an update has followed it."""
        self.clocks = [Clock(stage) for stage in stages]
        self.forwards: list[ForwardPass] = []
        self.backwards: dict[int, BackwardPass] = {}
        self.backward_count = 0
        self.has_training_pass = False
        """Whether one with gradients has begun, recorded or not."""
        self.sites_in_roots: set[Hashable] = set()
        self._fields = fields
        self.accumulator = Accumulator(fields)
        self.misses: set[Miss] = set()
        self.scalars: list[tuple[int, float | HostCopy]] = []
        """The row and the value of each call of ``Monitor.scalar``."""
        self.routed: list[RoutedTokens] = []
        self.router_biases: dict[int, HostCopy] = {}
        """By row."""
        self.leaf_hooks: list[Removable] = []
        self.multiplier: Factor = 1.0
        """What weight gradients were multiplied by after the backward passes."""
        self.divisor = Divisor()
        """Of its activations' gradients, once it is closed."""
        self.histogram_divisor: tuple[list[Factor], Factor] | None = None
        """What that is expected to be: its factors, and what their product is divided by."""
        self.binned_with: list[Divisor] = []
        """The same for the host, and that of each CUDA graph with histograms of gradients."""

    @property
    def nbytes(self) -> int:
        measurements = self.accumulator.loose_bytes + self.accumulator.compacted_bytes
        calls = len(self.forwards) + len(self.scalars)
        return measurements + _BYTES_PER_PASS * calls + _BYTES_PER_ROUTING * len(self.routed)

    def compact(self) -> None:
        """Merge what can be merged, each time that the interval has doubled in size."""
        loose = self.accumulator.loose_bytes
        if loose > _COMPACT_AT and 2 * loose > self.nbytes:
            backwards = list(self.backwards.values())
            self.accumulator.compact(equivalent_passes(self.forwards, backwards))

    def discard(self) -> None:
        """Free what has been recorded, and record no more."""
        self.kinds = frozenset()
        self.is_recorded = False
        self.accumulator = Accumulator(self._fields)
        self.forwards.clear()
        self.scalars.clear()
        self.routed.clear()
        self.router_biases.clear()

    def remove_leaf_hooks(self) -> None:
        while self.leaf_hooks:
            self.leaf_hooks.pop().remove()


@dataclass
class Update:
    """An optimizer's update that has begun. If it raises, nothing of this is kept."""

    weights: list[WeightBatch] = field(default_factory=list)
    """Of all weights, if this may be the step's first update."""
    batches: list[WeightBatch] = field(default_factory=list)
    contributions: list[Contributions] = field(default_factory=list)
    """For each time that its gradients were ready."""
    clippings: list[Clipping] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    originals: list[Original] = field(default_factory=list)


@dataclass
class Step:
    plan: StepPlan
    intervals: list[Interval]
    is_measured: bool
    """As planned, unless its measurements have been dropped since."""
    stamp: StepStamp | None = None
    """Set by its first update."""
    updating: dict[OptimizerAdapter, Update] = field(default_factory=dict)
    updated: set[OptimizerAdapter] = field(default_factory=set)
    batches: list[WeightBatch] = field(default_factory=list)
    contributions: list[Contributions] = field(default_factory=list)
    clippings: list[Clipping] = field(default_factory=list)
    annotations: list[Annotation] = field(default_factory=list)
    captured: dict[OptimizerAdapter, list[WeightBatch]] = field(default_factory=dict)
    """The gradients that ``capture_grads`` took, for the updates still to come."""
    early_weights: tuple[Collection[int], list[WeightBatch]] | None = None
    """The numbers of the weights that something else may update before the step ends, and their
    values from before that."""
    owned: dict[OptimizerAdapter, list[int]] | None = None
    """The numbers of each optimizer's weights, once they have been looked up."""

    @classmethod
    def beginning_with(cls, interval: Interval) -> Step:
        return cls(interval.plan, [interval], bool(interval.plan.kinds) and interval.is_recorded)

    def commit(self, optimizer: OptimizerAdapter) -> None:
        """The optimizer's update has ended."""
        update = self.updating.pop(optimizer)
        if not self.updated:
            self.batches += update.weights
        self.batches += update.batches
        self.contributions += update.contributions
        self.clippings += update.clippings
        self.annotations += update.annotations
        self.captured.pop(optimizer, None)
        self.updated.add(optimizer)
        self.intervals[-1].is_closed = True

    def gradient_batches(self) -> list[WeightBatch]:
        """Those that have been measured for updates that have not ended."""
        batches = [batch for own in list(self.captured.values()) for batch in own]
        return batches + [batch for own in list(self.updating.values()) for batch in own.batches]

    def backwards_of_earlier_passes(self) -> list[BackwardPass]:
        """Those that were the first to reach a forward pass of an earlier step."""
        start = self.intervals[0].first_origin
        backwards = [own for interval in self.intervals for own in interval.backwards.values()]
        return [own for own in backwards if min(own.reached_first, default=start) < start]
