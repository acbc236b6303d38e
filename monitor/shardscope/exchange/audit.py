"""Check what one rank cannot know alone: which passes count, and how gradients are reduced.

Both follow from a sum over the replicas. A reduction is linear, so the gradients that the
optimizers get add up to a multiple of those that the backward passes produced. The ranks take such
a sum only at a step whose header has asked for it.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import math

import numpy as np

from shardscope.core import fitting, kinds, reduction
from shardscope.core.steps import LocalStep, ReductionSamples
from shardscope.core.table import Floats, RowValues
from shardscope.core.withheld import Withheld
from shardscope.exchange.network import Network
from shardscope.exchange.pairing import Pair

_ABOVE_A_MEAN = 1.05
"""A factor that rounding cannot give a mean, so that only a sum explains a larger one."""
_SAMPLES_SHAPE = (fitting.SAMPLED_GRADIENTS, fitting.SAMPLE_LENGTH)


class _Reduction(enum.IntEnum):
    """What a step shows of the reduction. Of the data-parallel groups' findings, the last wins."""

    NOT_SHOWN = 0
    UNKNOWN = 1
    MEAN = 2
    SUM = 3


class Audit:
    """One rank's part in these checks. All ranks call :meth:`review` together."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self.adds_gradients: bool | None = None
        """Whether the replicas' gradients are added. None until a step has shown it."""
        self._latest = _Reduction.NOT_SHOWN

    def review(self, step: LocalStep, pair: Pair, pieces_are_sums: bool) -> LocalStep:
        """``pieces_are_sums`` says that an optimizer has added up the gradients by itself."""
        grid = self._network.view.grid
        if pair.has_guessed_passes and not self._confirms_passes(step) and step.passes.is_guessed:
            step.withhold(kinds.OF_TOKENS, Withheld.UNCLEAR_PASSES)

        counts_others = pair.trained_microbatches not in (0, step.passes.microbatches)
        is_trained = grid.pp > 1 or step.passes.was_backpropagated
        if counts_others and is_trained and not step.passes.holds_gradients:
            step.withhold(kinds.OF_TOKENS, Withheld.OTHER_MICROBATCHES)

        if pair.has_reduction_samples and self.adds_gradients is None and grid.data_size > 1:
            with np.errstate(all="ignore"):  # The gradients may have overflowed.
                before, found = self._latest, self._find_reduction(step.reduction, pieces_are_sums)
            self._latest = found
            if found is _Reduction.MEAN and before is _Reduction.UNKNOWN:
                found = before  # A sum that is clipped by hand may look like a mean for one step.
            if found >= _Reduction.MEAN:
                self.adds_gradients = found is _Reduction.SUM
            elif found is _Reduction.UNKNOWN and step.replicas is not None:
                step.withhold(kinds.BACKWARD, Withheld.UNKNOWN_REDUCTION)
        return _rescaled(step, 1 if self.adds_gradients else grid.data_size)

    def _confirms_passes(self, step: LocalStep) -> bool:
        """Whether the loop's last edit has only scaled the sum of what the replicas counted."""
        local = step.passes.last_edit
        if local is None:
            local = np.zeros((2, math.prod(_SAMPLES_SHAPE)))
        before, after = self._network.data.total(local)
        is_telling = after != 0
        tolerance = fitting.TOLERANCE_IN_16_BITS  # The reduction may be in 16 bits.
        return fitting.factor_between(after[is_telling], before[is_telling], tolerance) is not None

    def _find_reduction(
        self, samples: ReductionSamples | None, pieces_are_sums: bool
    ) -> _Reduction:
        data, local = self._network.data, np.zeros((3, *_SAMPLES_SHAPE))
        if samples is not None:
            local = np.stack([samples.delivered, samples.unclipped, samples.received])
        delivered, unclipped, received = data.total(local)
        # Gradients that the replicas clip while they still differ are reduced only afterwards.
        if fitting.is_near(unclipped, data.size * local[1], fitting.TOLERANCE_IN_16_BITS):
            received = unclipped

        # Each sampled weight has a vote.
        votes: collections.Counter[_Reduction] = collections.Counter()
        for produced, got in zip(delivered, received, strict=True):
            is_telling = np.isfinite(produced + got).all() and produced.any() and got.any()
            if samples is not None and is_telling:
                votes[_reduction_of(produced, got, data.size, samples)] += 1
        found = max(votes, default=_Reduction.NOT_SHOWN)
        if votes[_Reduction.MEAN] >= max(votes[_Reduction.SUM], 1):
            found = _Reduction.MEAN
        if pieces_are_sums:
            found = _Reduction.SUM
        return _Reduction(int(self._network.maximum(np.array([int(found)]))[0]))


def _reduction_of(
    produced: Floats, received: Floats, replicas: int, samples: ReductionSamples
) -> _Reduction:
    """Tell the reduction from one weight's samples, each added up over the replicas.

    If every replica gets the mean, their sum is what was produced. The loop may also average over
    its microbatches. Any other edit, such as clipping by hand, only makes gradients smaller.
    """
    factor = fitting.factor_between(received, produced, fitting.TOLERANCE_IN_16_BITS)
    # Gradients in 32 bits may have been reduced in 16, which leaves a misfit.
    rounding = max(samples.tolerance, 2 * fitting.misfit(received, produced))

    def is_about(number: float) -> bool:
        return factor is not None and math.isclose(factor, number, rel_tol=rounding)

    if is_about(replicas):
        return _Reduction.SUM
    passes = max(samples.passes, 1)
    if samples.has_ddp or is_about(1) or is_about(1 / passes):
        return _Reduction.MEAN
    if factor is not None and (_ABOVE_A_MEAN < factor < replicas or is_about(replicas / passes)):
        return _Reduction.SUM
    return _Reduction.UNKNOWN


def _rescaled(step: LocalStep, replicas: int) -> LocalStep:
    """Divide the activations' gradients by the real number of replicas, not the assumed one.

    The statistics can be rescaled, but a histogram's bins cannot.
    """
    if step.replicas is None or step.replicas == replicas:
        return step
    values, is_backward = step.values, step.rows_of(kinds.BACKWARD)
    reduction.divide_tensors(values.scalars, np.where(is_backward, replicas / step.replicas, 1.0))
    is_kept = ~is_backward[values.vector_rows]
    values = RowValues(values.scalars, values.vectors.at(is_kept), values.vector_rows[is_kept])
    return dataclasses.replace(step, values=values)
