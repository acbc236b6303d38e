"""Why some rows of one step have no value, where that shows only after the step has ended.

A row's usual reason is a text that the training thread sets. These travel with the step, as the
number in the field ``WITHHELD``.
"""

from __future__ import annotations

import enum


class Withheld(enum.IntEnum):
    UNKNOWN_REDUCTION = 1
    UNKNOWN_SCALE = 2
    UNCLEAR_UNSCALING = 3
    OTHER_MICROBATCHES = 4
    UNCLEAR_PASSES = 5
    PIECES = 6
    UNEQUAL_COPIES = 7

    @property
    def reason(self) -> str:
        return _REASONS[self]


_REASONS = {
    Withheld.UNKNOWN_REDUCTION: (
        "the optimizer's gradients are neither the mean nor the sum of the replicas', so the global"
        " loss is not known; pass grad_reduction='mean' or 'sum'"
    ),
    Withheld.UNKNOWN_SCALE: (
        "the loss seems to be scaled, and the scale is not known; pass it as grad_scale=, or"
        " grad_scale=1 if the loss is not scaled"
    ),
    Withheld.UNCLEAR_UNSCALING: (
        "nothing shows whether the loop has divided grad_scale out of it; call"
        " monitor.capture_grads() while .grad still has the scale, or pass a GradScaler"
    ),
    Withheld.OTHER_MICROBATCHES: (
        "a rank that has no gradients, such as a frozen pipeline stage, ran other microbatches than"
        " the rest trained on; run passes that are not trained on in eval mode and under no_grad"
    ),
    Withheld.UNCLEAR_PASSES: (
        "the loop has cleared or set aside some gradients and edited later ones, so it is not known"
        " which backward passes the update came from; accumulate with backward() alone, or call"
        " monitor.capture_grads() before the edit"
    ),
    Withheld.PIECES: (
        "the replicas' pieces do not add up to its weight's size; give capture_grads() every"
        " element of every trained weight on one rank, without padding, or all of them on each"
    ),
    Withheld.UNEQUAL_COPIES: (
        "several replicas hold all of it, with different values; give capture_grads() the"
        " gradients once they are reduced, at every step"
    ),
}
