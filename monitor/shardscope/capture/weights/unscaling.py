"""A loss scale that the training loop divides out itself, which no hook shows.

The ledger's snapshots show what the loop has divided the weights' gradients by since the last
backward pass. The activations' gradients always keep the scale.
"""

from __future__ import annotations

import math

from shardscope.capture.step.deferred import Divisor, LateFactor, Number
from shardscope.capture.step.sources import Contributions, Sources

_SLACK = 1.05
_SMALLEST_SCALE = 64
_SMALLEST_SCALE_IN_FP16 = 8
"""A smaller divisor for each microbatch is taken for an average, and not for a loss scale."""


class RemainingScale(LateFactor):
    """What is left of ``grad_scale`` in the weights' gradients: all of it, or 1."""

    def __init__(
        self,
        scale: Number,
        so_far: Contributions,
        replicas: int,
        was_divided: bool,
    ) -> None:
        """``was_divided`` is the latest finding, which stands in where the samples show nothing."""
        self._scale = Divisor([scale])
        self._so_far = so_far
        self._replicas = replicas
        self._was_divided = self._is_predicted_divided = was_divided
        if self.is_ready():
            self._is_predicted_divided = bool(self.is_divided())
        self.predicted = 1.0 if self._is_predicted_divided else scale

    def is_ready(self) -> bool:
        return self._scale.is_ready() and self._so_far.is_ready()

    def item(self) -> float:
        is_divided = self.is_divided()
        if is_divided is None:
            return math.nan
        return 1.0 if is_divided else self._scale.value()

    def is_as_predicted(self) -> bool:
        return self.is_divided() == self._is_predicted_divided

    def is_divided(self) -> bool | None:
        """Whether the loop has divided the scale out. None if that cannot be told."""
        sources, scale = self._so_far.sources, self._scale.value()
        divisor = sources.divisor
        may_be_hidden = sources.may_hide_divisor and not sources.is_captured
        if math.isnan(divisor):
            return None if may_be_hidden else self._was_divided
        if scale < 1 and divisor:
            divisor, scale = 1 / divisor, 1 / scale
        if sources.is_divisor_exact:  # An average or a clipping may come on top.
            may_be_divided = divisor * _SLACK >= scale and not math.isclose(divisor, 1)
            may_be_scaled = not may_be_divided
        else:  # A reduction by hand changes a norm too: a mean shrinks it, and a sum makes it grow.
            may_be_scaled = divisor <= 2 * self._replicas * max(len(sources.passes), 1)
            may_be_divided = divisor >= scale / (2 * self._replicas)
        may_be_divided |= may_be_hidden
        return None if may_be_scaled == may_be_divided else may_be_divided


def looks_unscaled(sources: Sources, replicas: int, has_fp16_gradients: bool) -> bool:
    """Whether the loop has divided the gradients as it would to undo a loss scale.

    A loop may also clip by hand, or divide by its count of tokens. Outside fp16, which needs a
    scale, only a power of two or ten is taken for one.
    """
    passes = max(len(sources.passes), 1)
    per_pass = sources.divisor / passes
    if not (sources.is_divisor_exact or has_fp16_gradients):
        return False
    if has_fp16_gradients:
        by_reduction = 1 if sources.is_divisor_exact else replicas
        is_large = per_pass * _SLACK >= _SMALLEST_SCALE_IN_FP16 * by_reduction
        return is_large or sources.may_hide_divisor
    is_large = per_pass * _SLACK >= _SMALLEST_SCALE
    return is_large and (_is_round(sources.divisor) or _is_round(per_pass))


def _is_round(number: float) -> bool:
    if not math.isfinite(number):
        return False
    powers = [base ** round(math.log(number, base)) for base in (2, 10)]
    return any(math.isclose(number, power, rel_tol=1e-3) for power in powers)
