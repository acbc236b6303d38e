"""Find what has jumped at a step, for the rule ``spike``.

A *large* jump of one row, or of a total norm, is a spike by itself. A *small* one is only a sign:
healthy runs have many. But the activations, the loss and the gradient norm seldom make one at the
same step, unless the batch or the latest update is bad. So two of those signs are a spike too.
A loss or a result of the model that is steady, and then far off, counts as two.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardscope.alerts.builtin.sizes import (
    FEW_ELEMENTS,
    MASSIVE_MARGIN,
    BatchSizes,
    RecentSizes,
    have_a_size,
    have_massive_values,
    log_sizes,
)
from shardscope.core import kinds
from shardscope.core.patterns import ROOT, module_of
from shardscope.core.rows import RowSpec
from shardscope.core.table import Floats, Ints, Mask, Table, grown
from shardscope.merge.merger import MergePlan
from shardscope_hooks import fields as f

_TWICE = math.log(2)
_DEVIATIONS = 6.0
_DEVIATIONS_OF_GRADIENT = 9.0
"""A single gradient has heavy tails."""
_BACKWARD_MARGIN = math.log(3)
"""How much further an activation's gradient has to jump if the total norm does not show it."""
_MASSIVE_GRADIENTS = math.log(30)
"""When dropout removes a massive value, T5's gradient is a hundred times the usual, and training is
sound. So a model with such values and a noisy gradient norm gets this much more room."""
_NOISY = 0.1
_ROUNDING = math.log(1e-7)
_STEADY_DEVIATIONS = 20.0
"""A total that stands out by less has to jump by up to the square of its factor."""
_TO_REST = math.log(30)
_IN_MOTION = math.log(1.5)
_LEAD = math.log(1.25)
"""How far a gradient has to rise, at a step with a spike, to say where in the batch that lies."""
_SLACK = 0.05
"""A norm that is doubled may have been a little below its median."""


class _Sign(NamedTuple):
    """What a small jump takes."""

    threshold: float
    deviations: float


_OF_ACTIVATION = _Sign(math.log(1.1), 10.0)
_OF_LOSS = _Sign(math.log(1.25), 5.0)
_OF_RESULT = _Sign(math.log(1.5), 15.0)
"""What a loss or the model's output takes to be a spike by itself. If it is too noisy to rise by so
many deviations, it is enough that it doubles."""
_OF_GRADIENT_NORM = _Sign(math.log(1.5), 4.0)


class Thresholds(NamedTuple):
    """The logarithms of the factors that a large jump takes."""

    of_values: float
    of_gradients: float
    of_totals: float


class TotalJump(NamedTuple):
    kind: str
    norm: float
    usual: float
    row: int
    """The row that has added most to the jump."""
    is_large: bool


class Jumps(NamedTuple):
    """What has jumped at one step."""

    sizes: Floats
    """The present size of every row."""
    large: Mapping[int, float]
    """The usual size of each row that has made a large jump."""
    small: Mapping[int, float]
    """The same for small jumps of activations and losses, if anything bears them out."""
    gradient_norm: TotalJump | None
    update_norm: TotalJump | None
    usual_gradient_norm: float
    """NaN while it is not known."""
    is_gradient_intermittent: bool
    """Whether the gradient has ever all but stopped, as it does in RL when no reward stands out."""

    @property
    def total(self) -> TotalJump | None:
        """The first total that has made a large jump."""
        totals = (self.gradient_norm, self.update_norm)
        return next((total for total in totals if total is not None and total.is_large), None)


class _TotalNorm:
    """The total norm of one kind. It is far less noisy than any one row."""

    def __init__(self, kind: str, threshold: float, window: int, warmup: int) -> None:
        self._kind = kind
        self._threshold = threshold
        self._recent = RecentSizes(window, min(2 * warmup, window))
        self._counts: collections.deque[float] = collections.deque(maxlen=window)
        self._previous_squares: Floats = np.zeros(0)
        self._size = np.full(1, np.nan)
        self._calm_size = math.nan
        """The previous step's size, unless that was a jump."""
        self.usual = self.noise = math.nan
        self.is_intermittent = False

    def look(
        self, parts: Table, plan: MergePlan, allowance: float, room: float = 0.0
    ) -> TotalJump | None:
        """Any jump has to exceed the batch's ``allowance``, and a large one some more ``room``."""
        is_of_kind = plan.rows.traits["phase"] == kinds.phase(self._kind)
        numbers = np.flatnonzero(is_of_kind & (plan.logged.row_of >= 0))
        rows = parts.at(numbers)
        squares, count = rows.unclipped_squares(), float(rows[f.COUNT].sum())
        self._size[0] = np.nan
        self.is_intermittent |= count > 0 and not (squares.any() or rows.is_nonfinite().any())
        if rows.is_nonfinite().any() or not 0 < squares.sum() < math.inf:
            return None
        self._size[0] = math.log(squares.sum()) / 2
        self.is_intermittent |= bool(self._calm_size - self._size[0] > _TO_REST)
        self._calm_size = self._size[0]
        previous = self._previous_squares = grown(self._previous_squares, len(parts), 0)
        increases, previous[numbers] = squares - previous[numbers], squares
        has_thawed = count > max(self._counts, default=0)
        self._counts.append(count)

        move = self._recent.moves(np.zeros(1, np.int64), self._size)
        self.usual, self.noise = math.exp(move.usual[0]), float(move.noise[0])
        least, deviations = _OF_GRADIENT_NORM
        if has_thawed or not move.rise[0] > 0:
            return None
        large = np.clip(_STEADY_DEVIATIONS * move.noise, self._threshold, 2 * self._threshold)
        is_large = bool(move.are_jumps(large + allowance + room - _SLACK, _DEVIATIONS)[0])
        if not (is_large or move.are_jumps(least + allowance, deviations)[0]):
            return None
        self._calm_size = math.nan
        largest = int(numbers[increases.argmax()])
        return TotalJump(self._kind, math.exp(self._size[0]), self.usual, largest, is_large)

    def keep(self) -> None:
        self._recent.add(self._size)


class JumpFinder:
    """The recent sizes of all rows and totals. :meth:`look` at each step, and then :meth:`keep`."""

    def __init__(self, thresholds: Thresholds, window: int, warmup: int) -> None:
        self._thresholds = thresholds
        self._recent = RecentSizes(window, warmup)
        self._batches = BatchSizes(window)
        self._gradient_norm = _TotalNorm(kinds.WEIGHT_GRAD, thresholds.of_totals, window, warmup)
        self._update_norm = _TotalNorm(kinds.UPDATE, thresholds.of_totals, window, warmup)
        self._was_massive = np.zeros(0, bool)
        """Whether each row has had massive values at a step that was kept."""
        self._is_massive = np.zeros(0, bool)
        self._was_zero = self._is_zero = np.zeros(0, bool)
        self._is_signed = np.zeros(0, bool)
        """Whether a loss has ever been zero or less. Its size then means nothing, as in RL."""

    def look(self, parts: Table, plan: MergePlan) -> Jumps:
        self._was_massive = grown(self._was_massive, len(parts), False)
        self._is_massive = have_massive_values(parts, plan)
        self._was_zero, self._is_zero = self._is_zero, parts[f.ZEROS] == parts[f.COUNT].clip(1)
        sizes, traits = self._sizes(parts, plan), plan.rows.traits
        allowance, room = self._batches.add(parts, plan), 0.0
        if (self._was_massive & traits["is_forward"]).any():
            room = _MASSIVE_GRADIENTS if self._gradient_norm.noise > _NOISY else MASSIVE_MARGIN
        gradient_norm = self._gradient_norm.look(parts, plan, allowance, room)
        update_norm = self._update_norm.look(parts, plan, allowance)

        numbers = self._recent.may_have_jumped(sizes, min(self._thresholds.of_values / 2, _TWICE))
        numbers = numbers[~plan.is_scalar[numbers]]
        margins = _BACKWARD_MARGIN * traits["is_flowing"][numbers] * (gradient_norm is None)
        large = self._large_jumps(parts, plan, numbers, sizes, allowance, room + margins)
        small = self._small_jumps(parts, plan, sizes, allowance)

        is_loss = traits["is_loss"][list(small)]
        signs = int(is_loss.any()) + int(not is_loss.all()) + (gradient_norm is not None)
        signs += self._is_result_far_off(plan, list(small), sizes)
        if signs < 2 and not large:
            small = {}
        total = self._gradient_norm
        return Jumps(
            sizes, large, small, gradient_norm, update_norm, total.usual, total.is_intermittent
        )

    def keep(self, jumps: Jumps) -> None:
        """Make the step that has just been looked at one of the recent ones."""
        self._recent.add(jumps.sizes)
        self._gradient_norm.keep()
        self._update_norm.keep()
        if not jumps.large:
            self._was_massive |= self._is_massive

    def most_risen(self, candidates: Mask, sizes: Floats) -> tuple[int, float] | None:
        """Of some rows, the one that is furthest above its usual size, and that usual size."""
        numbers = self._recent.may_have_jumped(np.where(candidates, sizes, np.nan), _LEAD / 2)
        if not len(numbers):
            return None
        moves = self._recent.moves(numbers, sizes)
        place = int(np.nan_to_num(moves.rise, nan=0.0).argmax())
        has_risen = moves.rise[place] > _LEAD
        return (int(numbers[place]), float(moves.usual[place])) if has_risen else None

    def was_in_motion(self, number: int) -> bool:
        """Whether a row had been changing quickly before this step, or had been all zeros."""
        has_moved = np.ptp(self._recent.latest(4, np.array([number]))) > _IN_MOTION
        return bool(has_moved or (number < len(self._was_zero) and self._was_zero[number]))

    def _sizes(self, parts: Table, plan: MergePlan) -> Floats:
        """Each row's size, or NaN if it is not judged. Of the scalars, only a loss is followed."""
        sizes = np.where(have_a_size(parts, plan), log_sizes(parts), np.nan)
        is_loss = plan.rows.traits["is_loss"] & parts.has_elements() & ~parts.is_nonfinite()
        self._is_signed = grown(self._is_signed, len(parts), False)
        self._is_signed |= is_loss & (parts[f.SUM] <= 0)
        scalars = np.flatnonzero(is_loss & plan.is_scalar)
        sizes[scalars] = log_means(parts.at(scalars))
        return np.where(np.isfinite(sizes) & ~self._is_signed, sizes, np.nan)

    def _is_result_far_off(self, plan: MergePlan, jumped: list[int], sizes: Floats) -> bool:
        """Whether a loss or the model's output is far above both its usual and its previous size.

        A learning rate's warm-up may take it as far from the usual size, but over several steps.
        """
        is_loss = plan.rows.traits["is_loss"]
        results = np.array([n for n in jumped if is_loss[n] or _is_result(plan.rows.index[n])])
        if not len(results):
            return False
        moves = self._recent.moves(results, sizes)
        is_sudden = sizes[results] - self._recent.previous(results) > _OF_RESULT.threshold
        least = np.clip(_OF_RESULT.deviations * moves.noise, _OF_RESULT.threshold, _TWICE)
        return bool((is_sudden & (moves.rise > least)).any())

    def _large_jumps(
        self,
        parts: Table,
        plan: MergePlan,
        numbers: Ints,
        sizes: Floats,
        allowance: float,
        room_of_gradients: Floats,
    ) -> dict[int, float]:
        if not len(numbers):
            return {}
        traits, moves = plan.rows.traits[numbers], self._recent.moves(numbers, sizes)
        is_value = traits["is_forward"] | traits["is_weight"]
        # Gradients, and what an optimizer derives from them, swing most at the start.
        of_gradient = self._thresholds.of_gradients + allowance + room_of_gradients
        of_gradient += _TWICE * ~self._recent.are_full(numbers)
        of_value = self._thresholds.of_values + allowance * traits["is_loss"]
        thresholds = np.where(is_value, of_value, of_gradient)
        # Massive values that have come or gone explain a moderate jump.
        is_explained = self._was_massive[numbers] & (self._is_massive[numbers] | (moves.rise < 0))
        thresholds += MASSIVE_MARGIN * is_explained
        is_jump = moves.are_jumps(thresholds, _DEVIATIONS)
        is_jump &= is_value | moves.are_jumps(thresholds, _DEVIATIONS_OF_GRADIENT)
        if (is_jump & ~is_value).any():
            is_jump &= is_value | ~(moves.usual < _rounding_noise(parts, plan, sizes)[numbers])

        # A fall that has begun before is a tensor on its way through zero, or behind such a gate.
        was_usual = abs(self._recent.previous(numbers) - moves.usual) < _TWICE
        can_fall = is_value & was_usual & ~traits["is_loss"]
        can_fall &= parts[f.COUNT][numbers] >= FEW_ELEMENTS
        found = {}
        for place in np.flatnonzero(is_jump & ((moves.rise > 0) | can_fall)).tolist():
            spec, rise = plan.rows.index[numbers[place]], moves.rise[place]
            if "sq" in spec.kind and rise < 2 * thresholds[place]:  # Such as exp_avg_sq.
                continue
            if not (_is_result(spec) and rise < thresholds[place] + allowance):
                found[int(numbers[place])] = float(moves.usual[place])
        return found

    def _small_jumps(
        self, parts: Table, plan: MergePlan, sizes: Floats, allowance: float
    ) -> dict[int, float]:
        traits = plan.rows.traits
        is_steady: Mask = traits["is_forward"] & ~(traits["is_of_expert"] | self._was_massive)
        is_steady &= parts[f.COUNT] >= FEW_ELEMENTS
        telling = np.where(is_steady | traits["is_loss"], sizes, np.nan)
        numbers = self._recent.may_have_jumped(telling, _OF_ACTIVATION.threshold / 2)
        if not len(numbers):
            return {}
        moves = self._recent.moves(numbers, sizes)
        is_loss_jump = moves.are_jumps(_OF_LOSS.threshold + allowance, _OF_LOSS.deviations)
        is_jump = np.where(
            traits["is_loss"][numbers],
            is_loss_jump & (moves.rise > 0),
            moves.are_jumps(_OF_ACTIVATION.threshold + allowance, _OF_ACTIVATION.deviations),
        )
        return dict(zip(numbers[is_jump].tolist(), moves.usual[is_jump].tolist(), strict=True))


def _is_result(spec: RowSpec) -> bool:
    """A model's result may be each token's loss, as in Megatron, or its log-probability."""
    return spec.kind == kinds.ACTIVATION and module_of(spec.name) == ROOT


def _rounding_noise(parts: Table, plan: MergePlan, sizes: Floats) -> Floats:
    """The size below which a gradient is zero on paper, and so no baseline for a jump."""
    traits = plan.rows.traits
    largest = np.full(traits["phase"].max() + 1, -np.inf)
    is_telling = traits["runs_backward"] & (parts[f.COUNT] >= FEW_ELEMENTS)
    np.fmax.at(largest, traits["phase"][is_telling], sizes[is_telling])
    return np.asarray(largest[traits["phase"]] + _ROUNDING)


def log_means(scalars: Table) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.log(scalars[f.SUM] / scalars[f.COUNT]))
