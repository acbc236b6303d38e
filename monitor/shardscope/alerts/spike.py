"""A row whose size jumps far outside its own recent history."""

from __future__ import annotations

import math
import operator

import numpy as np

from shardscope.alerts.situation import ByKey, Situation
from shardscope.core import kinds
from shardscope.core import table as arithmetic
from shardscope.core.messages import count_of, name_ranks
from shardscope.core.report import Alert
from shardscope.core.rows import Key
from shardscope.core.table import Floats
from shardscope_hooks import columns as c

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
        self._sizes = ByKey(np.full(window, np.nan, np.float16))
        self._cursors = ByKey(np.zeros((), np.int64))
        self._spiking: list[Key] = []

    def check(self, situation: Situation) -> list[Alert]:
        merged = situation.merged
        history = self._sizes.aligned(situation.catalog)
        seen = self._cursors.aligned(situation.catalog)
        sizes = _log_sizes(merged.parts)
        usable = np.isfinite(sizes) & (merged.row_of >= 0) & ~arithmetic.is_nonfinite(merged.parts)
        usable &= merged.parts[:, arithmetic.MISSED] == 0
        # An attention mask may be a large negative number, in only some batches.
        lowest = merged.parts[:, c.NEGMIN]
        usable &= ~((lowest >= _MASK) & (lowest > 100 * abs(merged.parts[:, c.MAX])))
        spikes = []
        # A spike lies beyond at least one of any two earlier steps, which rules out most rows.
        window, rows = history.shape[1], np.arange(len(sizes))
        recent = np.stack([history[rows, (seen - back) % window] for back in (1, 2)])
        suspects = usable & (seen >= self._warmup) & (abs(sizes - recent) > _MARGIN).any(axis=0)
        for index in np.flatnonzero(suspects).tolist():
            past = history[index, : seen[index]]
            kind = merged.specs[index].kind
            if (
                usual := self._left_behind(sizes[index], past, kind, len(past) == window)
            ) is not None:
                spikes.append((index, usual))
        # A lone spike stays out of the history, where it would hide the next. One that lasts is
        # the new normal.
        before, self._spiking = self._spiking, [merged.specs[index].key for index, _ in spikes]
        remembered = sizes.copy()
        for index, usual in spikes if not before else ():
            remembered[index] = usual
        history[usable, seen[usable] % window] = remembered[usable]
        seen[usable] += 1

        if not spikes or situation.was_nonfinite:
            return []
        # The previous step's spike explains this one, unless this begins earlier in the pass.
        first = spikes[0][0]
        if before and (
            merged.specs[first].kind == kinds.WEIGHT or first >= situation.catalog.index[before[0]]
        ):
            return []
        # It explains nothing that an earlier rule has explained, but it may precede an overflow.
        phase = kinds.phase(merged.specs[spikes[0][0]].kind)
        if any(not alert.handled or kinds.phase(alert.kind) <= phase for alert in situation.alerts):
            return []
        return [self._alert(situation, *spikes[0], len(spikes) - 1)]

    def _left_behind(self, size: float, past: Floats, kind: str, full: bool) -> float | None:
        """The usual size, if this one is a spike. Gradients may fall by any amount."""
        ordered = np.sort(past.astype(np.float64))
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

    def _alert(self, situation: Situation, index: int, usual: float, others: int) -> Alert:
        spec, name = situation.merged.specs[index], situation.name_of(index)
        size = float(_log_sizes(situation.merged.parts[index]))
        own = _log_sizes(situation.inquire([spec.key])[:, :, 0])
        moved = (own - usual) * np.sign(size - usual) > self._threshold / 2
        ranks = sorted(situation.ranks[moved if moved.any() else ~np.isnan(own)].tolist())
        message = (
            f"{spec.kind} {name} is the first to jump: its rms is {math.exp(size):.3g}, or"
            f" {math.exp(size - usual):.3g} times the usual {math.exp(usual):.2g}, on"
            f" {name_ranks(ranks)}"
        )
        if others:
            message += f"; {count_of(others, 'later tensor')} jumped too"
        return Alert(situation.step, "spike", spec.kind, name, tuple(ranks), message)


def _log_sizes(rows: Floats) -> Floats:
    with np.errstate(all="ignore"):
        return np.asarray(np.log(rows[..., c.SQUARES] / rows[..., c.COUNT]) / 2)
