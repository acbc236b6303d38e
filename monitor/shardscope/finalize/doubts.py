"""Withhold the rows of a step that the gradients' snapshots leave in doubt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from shardscope.capture.step.deferred import StepPasses
from shardscope.capture.step.passes import count_microbatches
from shardscope.capture.step.sources import Contributions
from shardscope.capture.weights.unscaling import looks_unscaled
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.steps import LocalStep, PassEvidence
from shardscope.core.withheld import Withheld


def pass_evidence(passes: StepPasses, updates: Sequence[Contributions]) -> PassEvidence:
    """What the other ranks need to confirm the passes that this one has counted."""
    edits = [update.sources.last_edit for update in updates]
    guesses = [update for update in updates if update.sources.is_guessed]
    return PassEvidence(
        microbatches=count_microbatches(passes.forwards, passes.counted),
        was_backpropagated=bool(passes.backwards),
        holds_gradients=any(update.has_seen_values for update in updates),
        last_edit=np.sum(edits, axis=0) if edits else None,
        is_guessed=any(_decides_alone(update, updates, passes) for update in guesses),
    )


def withhold_unclear_passes(
    step: LocalStep, passes: StepPasses, updates: Sequence[Contributions]
) -> None:
    for update in updates:
        if update.is_unclear() and _decides_alone(update, updates, passes):
            step.withhold(kinds.OF_TOKENS, Withheld.UNCLEAR_PASSES)
            return


def _decides_alone(
    update: Contributions, updates: Sequence[Contributions], passes: StepPasses
) -> bool:
    """Whether a doubt about one update matters. Another may have surely used the same passes."""
    in_doubt = update.passes_in_doubt()
    for other in updates:
        if not (other.sources.is_guessed or other.is_unclear()):
            in_doubt -= other.kept()
    return any(backward.origin in in_doubt for backward in passes.backwards)


class UnknownScale(NamedTuple):
    """What a step with no known loss scale needs, to tell whether its loss was scaled after all."""

    replicas: int
    has_fp16_gradients: bool
    has_unknown_optimizer: bool
    """Whether an optimizer is of a class that may divide a scale out as it steps."""

    def review(self, step: LocalStep, updates: Sequence[Contributions], messages: Messages) -> None:
        for update in updates:
            if looks_unscaled(update.sources, self.replicas, self.has_fp16_gradients):
                # The weights' gradients are unscaled by now, unless they were taken earlier.
                scaled = kinds.GRADIENTS if update.sources.is_captured else kinds.BACKWARD
                step.withhold(scaled, Withheld.UNKNOWN_SCALE)
                return
        if self.has_fp16_gradients and self.has_unknown_optimizer:
            step.withhold(kinds.GRADIENTS, Withheld.UNKNOWN_SCALE)
        elif self.has_fp16_gradients:
            messages.warn_for_run(
                "gradients are fp16 and have no loss scale that is divided out, so they are logged"
                " as the optimizer gets them; pass grad_scale=scaler, or grad_scale=1 if the loss"
                " is not scaled"
            )
