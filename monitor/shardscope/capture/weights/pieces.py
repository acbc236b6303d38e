"""``capture_grads(parts)``: the gradients of an optimizer that reduces them itself.

Such an optimizer finds each rank's own gradient in ``.grad``, and only it sees the reduced one, of
which a rank may hold a shard, all or nothing. These *pieces* are measured in place of ``.grad``.
``exchange/pieces.py`` then checks that the ranks' pieces add up to each weight.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from shardscope.adapters import private
from shardscope.adapters.optimizers import OptimizerAdapter, Piece
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.capture.context import Context, Extension
from shardscope.capture.step.deferred import Deferred, StepResult
from shardscope.capture.step.state import Step, Update, WeightBatch
from shardscope.capture.weights.gradients import FoundGradients, WeightGradients
from shardscope.core import kinds
from shardscope_hooks import fields as f
from shardscope_hooks.private import view_base

_PARTIAL = "it is still to be added up over the tensor-parallel ranks, so its pieces say nothing"
Parts = Mapping[torch.Tensor, torch.Tensor | None]


class GradientPieces(Extension):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._batches: dict[OptimizerAdapter, list[WeightBatch]] = {}
        """The pieces that have been measured for each optimizer's coming update."""
        self._of_dtensors: set[int] = set()
        """The rows whose parts say by themselves how they are sharded."""
        self.capture = private.uncompiled(self._capture)

    def _capture(self, parts: Parts) -> None:
        """Measure the pieces now. Raises ``ValueError`` unless they are of the model's weights."""
        if not isinstance(parts, Mapping):
            raise ValueError(
                "capture_grads() needs a dict {weight: this rank's piece of its reduced gradient},"
                f" but got a {type(parts).__name__}"
            )
        if not self.context.mode.is_idle():
            self._check(parts)
            by_id = {id(weight): piece for weight, piece in parts.items() if piece is not None}
            self.context.mode.emit_live(functools.partial(self._measure, by_id))

    def pre_backward(self, step: Step, is_full: bool) -> None:
        if is_full:
            self._batches.clear()

    def post_optim_step(self, step: Step, update: Update) -> None:
        """Count the pieces, and not what ``.grad`` held."""
        if update.optimizer not in self._batches:
            return
        context, weights = self.context, self.context.weights
        unreduced = context.extension(WeightGradients).taken.get(update.optimizer, [])
        origins = {batch.origin for batch in unreduced}
        update.batches[:] = [batch for batch in update.batches if batch.origin not in origins]
        update.batches += self._batches.pop(update.optimizer)

        rows = []
        numbers = weights.owners(step)[update.optimizer]
        for _, row, parameter in weights.with_rows(kinds.WEIGHT_GRAD, numbers):
            rows.append(row)
            if row not in self._of_dtensors:
                context.rows.expect_pieces(row, local_part(parameter).numel())
        waits_for = [part for batch in unreduced for part in batch.waits_for()]
        step.deferred.append(Deferred(waits_for, functools.partial(_finish, rows, unreduced)))

    def post_step(self, step: Step) -> None:
        self._batches.clear()
        self.context.weights.pieces.clear()

    def _check(self, parts: Parts) -> None:
        known = set(map(id, self.context.frameworks.parameters()))
        for weight, piece in parts.items():
            if id(weight) not in known:
                raise ValueError(
                    "capture_grads() needs the watched model's parameters as keys, but got a"
                    f" {type(weight).__name__} that is none of them"
                )
            if not (piece is None or isinstance(piece, torch.Tensor)):
                raise ValueError(
                    f"capture_grads() needs a tensor for each weight, but got a"
                    f" {type(piece).__name__}"
                )

    def _measure(self, pieces: Mapping[int, torch.Tensor]) -> None:
        context, steps = self.context, self.context.steps
        interval, step = steps.interval(), steps.step()
        if not interval.is_recorded:
            return
        gradients = context.extension(WeightGradients)
        with steps.guard(step):
            for owner in context.optimizers:
                found = self._find(context.weights.owners(step)[owner], owner, pieces)
                # A rank may own no piece, if it is clear which optimizer the call is about.
                is_stepping = owner in step.updating
                if any(found) or is_stepping or len(context.optimizers) == 1:
                    scale = context.scaling.weight_factors(owner if is_stepping else None, owner)
                    batches = gradients.measure_found(interval, found, scale)
                    self._batches.setdefault(owner, []).extend(batches)
                    context.weights.pieces.setdefault(owner, {})

    def _find(
        self, numbers: list[int], owner: OptimizerAdapter, pieces: Mapping[int, torch.Tensor]
    ) -> FoundGradients:
        context, weights = self.context, self.context.weights
        found = FoundGradients([], [], {})
        for number, parameter in weights.parameters(numbers):
            piece = pieces.get(id(parameter))
            if piece is None:
                continue
            weights.pieces.setdefault(owner, {})[number] = _form_of(piece)
            if kinds.WEIGHT_GRAD not in context.steps.interval().kinds:
                continue
            row = weights.row(kinds.WEIGHT_GRAD, number, parameter, owner)
            if is_dtensor(piece):
                self._of_dtensors.add(row)
            if row in context.rows.partial:
                found.problems[row] = _PARTIAL
            elif id(parameter) in context.scaling.unscaled:
                found.unscaled.append((row, piece))
            else:
                found.scaled.append((row, piece))
        return found


def _form_of(piece: torch.Tensor) -> Piece:
    stack = None if is_dtensor(piece) or not piece.numel() else view_base(piece)
    if stack is not None and stack.shape[1:] == piece.shape and stack.is_contiguous():
        place, rest = divmod(int(piece.storage_offset() - stack.storage_offset()), piece.numel())
        if piece.is_contiguous() and not rest:
            return Piece(piece.shape, stack.shape, place)
    return Piece(piece.shape, None, 0)


def _finish(rows: Sequence[int], unreduced: Sequence[WeightBatch], result: StepResult) -> None:
    """Keep only the sums of what ``.grad`` held. They show whether the optimizer averages."""
    table, entries = result.table, result.uncounted
    table[f.RECEIVED][rows] = math.nan  # Which elements a piece has is not known.
    table[f.UNCLIPPED][rows] = 0
    table[f.CLIPPING_NORM][rows] = -math.inf
    for batch in unreduced:
        of_batch = entries.at(entries.origins == batch.origin)
        with np.errstate(all="ignore"):
            sums = of_batch.table[f.SUM] / batch.divisor_value()
        for row, total in zip(of_batch.rows.tolist(), sums.tolist(), strict=True):
            result.unreduced_sums[row] = result.unreduced_sums.get(row, 0.0) + total
