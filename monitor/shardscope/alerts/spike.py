"""A row whose size jumps far outside its own recent history."""

from __future__ import annotations

import math
import operator

import numpy as np

from shardscope.alerts.context import AlertContext, on_ranks
from shardscope.core import kinds
from shardscope.core.messages import count_of
from shardscope.core.report import Alert
from shardscope.core.table import Floats, Mask, Table, grown
from shardscope.merge.merger import MergedStep
from shardscope_hooks import fields as f

_DEVIATIONS = 6.0
_MARGIN = math.log(2)
_MASK = 9e3


class Spike:
    """Size is the root mean square, which does not depend on the batch, on a logarithmic scale.

    A spike is ``factor`` times the median of the last ``window`` measured steps, six robust
    standard deviations from it, and twice as far out as all of them but one. So a row that is
    always noisy, or that grows steadily through warm-up, raises nothing.

    Gradients, and what an optimizer derives from them, swing more than tenfold in healthy runs,
    most of all at the start. They need ``gradient_factor``, and twice that until the window fills.
    """

    def __init__(
        self,
        factor: float = 10.0,
        gradient_factor: float | None = None,
        window: int = 32,
        warmup: int = 8,
    ) -> None:
        gradient_factor = 3 * factor if gradient_factor is None else gradient_factor
        if not (
            factor > 1
            and gradient_factor > 1
            and 3 <= operator.index(warmup) <= operator.index(window)
        ):
            raise ValueError("factors must be above 1, and warmup between 3 and window")
        self._threshold = math.log(factor)
        self._gradient_threshold = math.log(gradient_factor)
        self._warmup = warmup
        self._history = np.zeros((0, window), np.float16)
        """For each row, a ring of its recent sizes."""
        self._steps_seen = np.zeros(0, np.int64)
        self._previous_first: int | None = None
        """The first row that spiked at the previous step."""

    def check(self, context: AlertContext) -> list[Alert]:
        step, rows = context.step, context.step.plan.rows
        self._history = grown(self._history, len(step.parts), np.nan)
        self._steps_seen = grown(self._steps_seen, len(step.parts), 0)
        sizes = _log_sizes(step.parts)
        is_usable = np.isfinite(sizes) & _is_judged(step)
        spikes = self._find_spikes(step, sizes, is_usable)
        first = min(spikes, key=rows.position.__getitem__, default=None)
        previous, self._previous_first = self._previous_first, first

        # A lone spike stays out of the history, where it would hide the next. One that lasts is
        # the new normal.
        remembered = sizes.copy()
        if previous is None:
            remembered[list(spikes)] = list(spikes.values())
        places = self._steps_seen[is_usable] % self._history.shape[1]
        self._history[is_usable, places] = remembered[is_usable]
        self._steps_seen[is_usable] += 1

        if first is None or context.was_nonfinite:
            return []
        # The previous step's spike explains this one, unless this begins earlier in the pass.
        kind = rows.index[first].kind
        if previous is not None:
            is_later = rows.position[first] >= rows.position[previous]
            if is_later or kind == kinds.WEIGHT:
                return []
        # So does what an earlier rule has found, but a spike may precede an overflow.
        for alert in context.alerts:
            if not alert.handled or kinds.phase(alert.kind) <= kinds.phase(kind):
                return []
        return [self._alert(context, first, spikes[first], len(spikes) - 1)]

    def _find_spikes(self, step: MergedStep, sizes: Floats, is_usable: Mask) -> dict[int, float]:
        """The usual size of each row that has jumped."""
        history, seen = self._history, self._steps_seen
        window = history.shape[1]
        # A spike lies beyond at least one of any two earlier steps, which rules out most rows.
        recent = np.stack(
            [history[np.arange(len(seen)), (seen - back) % window] for back in (1, 2)]
        )
        has_moved = (abs(sizes - recent) > _MARGIN).any(axis=0)
        spikes = {}
        for number in np.flatnonzero(is_usable & has_moved & (seen >= self._warmup)).tolist():
            past = history[number, : seen[number]].astype(np.float64)
            kind = step.plan.rows.index[number].kind
            usual = self._usual_size(sizes[number], past, kind, len(past) == window)
            if usual is not None:
                spikes[number] = usual
        return spikes

    def _usual_size(self, size: float, past: Floats, kind: str, full: bool) -> float | None:
        """The usual size, if this one is a spike. Gradients may fall by any amount."""
        ordered = np.sort(past)
        usual = float(ordered[len(ordered) // 2])
        jump = abs(size - usual)
        threshold = self._threshold
        if kind not in (*kinds.FORWARD, kinds.WEIGHT):
            threshold = self._gradient_threshold + (0 if full else _MARGIN)
            threshold *= 2 if "sq" in kind else 1  # Such as exp_avg_sq, a square of gradients.
            jump = size - usual
        if jump < threshold:
            return None
        deviation = 1.48 * np.median(abs(ordered - usual))
        outside = size > ordered[-2] + _MARGIN or size < ordered[1] - _MARGIN
        return usual if outside and jump > _DEVIATIONS * deviation else None

    def _alert(self, context: AlertContext, number: int, usual: float, others: int) -> Alert:
        step = context.step
        kind, name = step.plan.rows.index[number].kind, step.plan.name_of(number)
        size = float(_log_sizes(step.parts.at(number)))
        ranks: tuple[int, ...] = ()
        by_rank = context.fetch_row(number)
        if by_rank is not None:
            own = _log_sizes(by_rank)
            has_moved = (own - usual) * np.sign(size - usual) > self._threshold / 2
            ranks = context.ranks_where(has_moved if has_moved.any() else ~np.isnan(own))
        message = (
            f"{kind} {name} is the first to jump: its rms is {math.exp(size):.3g}, or"
            f" {math.exp(size - usual):.3g} times the usual {math.exp(usual):.2g},"
            f" {on_ranks(ranks)}"
        )
        if others:
            message += f"; {count_of(others, 'later tensor')} jumped too"
        return Alert(step.number, "spike", kind, name, ranks, message)


def _is_judged(step: MergedStep) -> Mask:
    """The logged tensors whose size means something at this step."""
    parts = step.parts
    is_tensor = (step.plan.logged.row_of >= 0) & ~step.plan.is_scalar
    # An attention mask may be a large negative number, in only some batches.
    depth = parts[f.NEGMIN]
    has_mask = (depth >= _MASK) & (depth > 100 * abs(parts[f.MAX]))
    return is_tensor & ~(parts.is_nonfinite() | parts.is_missed() | has_mask)


def _log_sizes(table: Table) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.log(table.unclipped_squares() / table[f.COUNT]) / 2)
