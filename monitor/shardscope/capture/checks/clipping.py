"""Tell the alert rules by which norm the gradients were clipped, and to which limit."""

from __future__ import annotations

import numpy as np
import torch

from shardscope.capture.context import RuleEvidence
from shardscope.capture.step.deferred import (
    Deferred,
    StepResult,
    add_flags,
    read_number,
    set_field,
    weight_rows,
)
from shardscope.capture.step.state import Step, Update
from shardscope.capture.weights.clipping import GradientClipping
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope_hooks import fields as f


class ClippingLimits(RuleEvidence):
    """Records the ``max_norm`` that torch or an optimizer has held each gradient to."""

    name = "clipping_limits"

    def pre_seal(self, step: Step) -> None:
        context, limits = self.context, []
        for optimizer in step.updated:
            limits.append((optimizer.clipping_limit(), context.weights.owners(step)[optimizer]))
        if GradientClipping in context.extensions:
            limits += context.extension(GradientClipping).limits
        for limit, numbers in limits:
            if limit > 0:
                rows = context.weights.existing_rows(kinds.WEIGHT_GRAD, numbers)
                stored = float(np.float32(min(limit, 1e38)))  # It takes less space that way.
                step.deferred.append(set_field(f.CLIPPING_LIMIT, rows, stored))


class ClippingNorms(RuleEvidence):
    """Records the total norm by which torch or an optimizer has clipped each gradient."""

    name = "clipping_norms"

    def post_gradients(self, step: Step, update: Update) -> None:
        if update.is_repeated or GradientClipping not in self.context.extensions:
            return
        optimizer, weights = update.optimizer, self.context.weights
        clippings = self.context.extension(GradientClipping).of_update[optimizer]

        # Only a gradient's first clipping is by the norm of what the passes have produced.
        clipped: set[int] = set()
        for _, _, norm, scale, rows in clippings:
            if norm is not None and clipped.isdisjoint(rows):
                update.deferred.append(set_field(f.CLIPPING_NORM, list(rows), norm, scale))
            clipped.update(rows)
        if not clippings or clippings[0].norm is None:
            return
        first_norm, scale = clippings[0].norm, clippings[0].norm_scale

        # Flag the optimizer's weights that the norm has left out.
        left_out = []
        numbers = weights.owners(step)[optimizer]
        for number, row, parameter in weights.with_rows(kinds.WEIGHT_GRAD, numbers):
            gradient = None if row in clipped else optimizer.gradient(parameter)
            if gradient is not None and gradient.layout is torch.strided:
                left_out.append(number)
        gradient_rows = weights.existing_rows(kinds.WEIGHT_GRAD, left_out)
        update.deferred.append(set_field(f.CLIPPING_NORM, gradient_rows, first_norm, scale))
        flagged = weights.existing_rows(kinds.WEIGHT, left_out)
        update.deferred.append(add_flags(Flags.LEFT_OUT_OF_NORM, flagged))

    def post_optim_step(self, step: Step, update: Update) -> None:
        """Record the norm of an optimizer that clips by itself, as Megatron's does."""
        clipping = update.optimizer.clipping_norm()
        norm = None if clipping is None else read_number(clipping.value)
        if clipping is None or norm is None:
            return
        weights, covered = self.context.weights, set(map(id, clipping.parameters))
        parameters = weights.parameters(weights.owners(step)[update.optimizer])
        members = [number for number, parameter in parameters if id(parameter) in covered]
        rows = weights.existing_rows(kinds.WEIGHT_GRAD, members)
        update.deferred.append(set_field(f.CLIPPING_NORM, rows, norm))

    def pre_seal(self, step: Step) -> None:
        step.deferred.append(Deferred((), _flag_different_norms))


def _flag_different_norms(result: StepResult) -> None:
    norms = result.table[f.CLIPPING_NORM]
    if (norms[norms > 0] != norms.max(initial=0)).any():
        add_flags(Flags.CLIPPED_IN_GROUPS, weight_rows(result)).finish(result)
