"""The first tensor of a step that holds a NaN or an infinity."""

from __future__ import annotations

import numpy as np

from shardscope.alerts.situation import ByKey, Situation
from shardscope.core import kinds
from shardscope.core.messages import count_of, name_ranks
from shardscope.core.report import Alert
from shardscope.core.rows import Key
from shardscope.core.table import FIRST_BAD, FIRST_NEGINF, Floats, Mask
from shardscope_hooks import columns as c
from shardscope_hooks.clock import microbatch_of

_HOPELESS = 48
"""Overflows in a row. A loss scale of 2**32 has been halved to nothing long before."""

_UNSEEN, _CLEAN, _MASK = 0.0, 1.0, 2.0


class NonFinite:
    """-inf in the forward pass is an attention mask until proved otherwise. It is blamed only if
    something worse follows, and its row has never held -inf in a healthy step.
    """

    def __init__(self) -> None:
        self._history = ByKey(np.array(_UNSEEN))
        self._cause: Key | None = None
        self._handled = False
        self._overflows = 0

    @property
    def is_active(self) -> bool:
        """Whether the latest step had something that no loss scaler deals with."""
        return self._cause is not None and not self._handled

    def check(self, situation: Situation) -> list[Alert]:
        merged = situation.merged
        parts, specs = merged.parts, merged.specs
        history = self._history.aligned(situation.catalog)
        bad, negative = parts[:, FIRST_BAD] > -np.inf, parts[:, FIRST_NEGINF] > -np.inf
        for index in np.flatnonzero(negative).tolist():
            bad[index] |= specs[index].kind not in (*kinds.FORWARD, kinds.WEIGHT)
        if not bad.any():
            history[(parts[:, c.COUNT] > 0) & (history == _UNSEEN)] = _CLEAN
            history[negative] = _MASK
            self._cause, self._overflows = None, 0
            return []

        blamed = negative & (history == _CLEAN)
        blamed |= negative & bad & (parts[:, FIRST_BAD] == -np.inf)
        times = _first_times(parts, blamed)
        suspects = np.flatnonzero(bad | blamed).tolist()
        first = min(suspects, key=lambda i: (_part_of_step(specs[i].kind), times[i], i))
        spec = specs[first]
        handled = situation.skips_overflows and spec.kind in kinds.GRADIENTS
        self._overflows = self._overflows + 1 if handled else 0
        handled &= self._overflows < _HOPELESS
        lasting = self._cause is not None and handled == self._handled
        lasting &= self._overflows > 0 or spec.key == self._cause or spec.kind not in kinds.FLOWING
        self._cause, self._handled = spec.key, handled
        if lasting:
            return []
        return [self._alert(situation, first, blamed, len(suspects) - 1)]

    def _alert(self, situation: Situation, index: int, blamed: Mask, others: int) -> Alert:
        spec, name = situation.merged.specs[index], situation.name_of(index)
        answers = situation.inquire([spec.key])[:, :, 0]
        times = _first_times(answers, blamed[index])
        holders, microbatch, where = times < np.inf, None, ""
        if spec.kind in kinds.FLOWING:
            microbatch = microbatch_of(times.min())
            holders[holders] = [microbatch_of(time) == microbatch for time in times[holders]]
            where = f", in microbatch {microbatch}"
        ranks = sorted(situation.ranks[holders].tolist())
        counts = answers[holders].sum(axis=0)
        words = {c.NANS: "NaN", c.POSINFS: "+inf", c.NEGINFS: "-inf"}
        what = " and ".join(word for column, word in words.items() if counts[column])
        message = f"{spec.kind} {name} is the first to hold {what}, on {name_ranks(ranks)}{where}"
        if others:
            message += f"; {count_of(others, 'later tensor')} followed"
        if self._overflows >= _HOPELESS:
            message = f"a lower loss scale has not helped in {self._overflows} steps: {message}"
        elif self._handled:
            message = (
                f"gradient overflow, which the loss scaler handles by skipping the step: {message}"
            )
        return Alert(
            situation.step,
            "nonfinite",
            spec.kind,
            name,
            tuple(ranks),
            message,
            microbatch,
            self._handled,
        )


def _first_times(rows: Floats, with_negative: Mask) -> Floats:
    negative = np.where(with_negative, rows[..., FIRST_NEGINF], -np.inf)
    return -np.maximum(rows[..., FIRST_BAD], negative)


def _part_of_step(kind: str) -> int:
    """Forward and backward passes alternate, so among them the time decides."""
    return kinds.phase(kinds.ACTIVATION if kind in kinds.FLOWING else kind)
