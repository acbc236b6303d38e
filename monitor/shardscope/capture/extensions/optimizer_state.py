"""Measure what an optimizer has done: its per-element state, and the update of each weight."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.step.state import Interval, Step, Update, WeightBatch
from shardscope.core import kinds
from shardscope_hooks import private, tensors
from shardscope_hooks.tensors import Unmeasurable


class OptimizerState(Extension):
    """The kinds that are keys of optimizer state, such as ``exp_avg``, after each update."""

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return bool(context.options.state_kinds)

    def post_optim_step(self, step: Step, update: Update) -> None:
        context, optimizer = self.context, update.optimizer
        origin = context.steps.new_origin()
        for kind in context.options.state_kinds:
            if kind in step.interval.kinds:
                states = self._states(step, origin, kind, optimizer)
                are_copies = optimizer.widens_state
                context.meter.measure_all(step.interval, origin, states, are_copies=are_copies)
        update.batches.append(WeightBatch(origin))
        if len(self.context.optimizers) == 1:
            self._warn_of_missing_keys(update.optimizer)

    def _states(
        self, step: Step, origin: int, kind: str, optimizer: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        weights, meter = self.context.weights, self.context.meter
        pieces = weights.pieces.get(optimizer)
        for number, parameter in weights.parameters(weights.owners(step)[optimizer]):
            piece = None
            try:
                if pieces is not None and number in pieces:
                    piece = optimizer.state_piece(parameter, kind, pieces[number])
                state = optimizer.state(parameter, kind) if piece is None else piece
            except Unmeasurable as error:
                if pieces is None or number in pieces:  # Otherwise it is other weights' state.
                    row = weights.row(kind, number, parameter, optimizer)
                    meter.miss(step.interval, (row, origin, 0), error)
                continue
            if state is not None:
                row = weights.row(kind, number, state, optimizer)
                if piece is not None and not is_dtensor(piece):
                    self.context.rows.expect_pieces(row, local_part(parameter).numel())
                yield row, state

    def _warn_of_missing_keys(self, optimizer: OptimizerAdapter) -> None:
        """Check the kinds now, since an unknown optimizer has no keys before its first step."""
        keys = optimizer.existing_keys()
        for kind in self.context.options.state_kinds:
            if keys and kind not in keys and not self.context.weights.has_rows(kind):
                self.context.messages.warn_for_run(
                    f"kinds has {kind!r}, but the optimizer's per-element state is only"
                    f" {', '.join(sorted(keys))}"
                )


class _Original(NamedTuple):
    """A copy of a weight that is about to be updated."""

    row: int
    number: int
    parts: list[torch.Tensor]


class WeightUpdates(Extension):
    """The kind ``update``: each weight after its optimizer's step, minus a copy from before."""

    kinds = (kinds.UPDATE,)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._originals: dict[OptimizerAdapter, list[_Original]] = {}

    def pre_optim_step(self, step: Step, update: Update) -> None:
        originals = self._originals[update.optimizer] = []
        if kinds.UPDATE not in step.interval.kinds:
            return
        context, origin = self.context, self.context.steps.new_origin()
        for number in context.weights.owners(step)[update.optimizer]:
            for row, parts in self._master(step.interval, origin, number, update.optimizer):
                if row not in context.rows.unreadable:
                    with self._missing_on_error(step.interval, row, origin):
                        copies = [tensors.narrow_copy(part) for part in parts]
                        originals.append(_Original(row, number, copies))
        by_row = [(original.row, part) for original in originals for part in original.parts]
        context.meter.measure_all(step.interval, origin, by_row)
        update.batches.append(WeightBatch(origin, is_reference=True))

    def post_optim_step(self, step: Step, update: Update) -> None:
        originals = self._originals.pop(update.optimizer, [])
        origin = self.context.steps.new_origin()
        changes = self._changes(step.interval, origin, originals, update.optimizer)
        self.context.meter.measure_all(step.interval, origin, changes, are_copies=True)
        update.batches.append(WeightBatch(origin))

    def post_step(self, step: Step) -> None:
        self._originals.clear()

    def close(self, closing: Closing) -> None:
        self._originals.clear()

    def _changes(
        self, interval: Interval, origin: int, originals: list[_Original], owner: OptimizerAdapter
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Use up the originals, turning each into the new weight minus itself."""
        while originals:
            _, number, copies = originals.pop()
            for row, parts in self._master(interval, origin, number, owner):
                with self._missing_on_error(interval, row, origin):
                    for before, after in zip(copies, parts, strict=True):
                        for change in _differences(before, after):
                            yield row, change

    def _master(
        self, interval: Interval, origin: int, number: int, owner: OptimizerAdapter
    ) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Yield the row and the parts of the tensor that the optimizer updates, if any."""
        weights, meter = self.context.weights, self.context.meter
        for _, parameter in weights.parameters([number]):
            try:
                master = owner.master(parameter)
                if master is None:
                    return
                row = weights.row(kinds.UPDATE, number, master, owner)
                with private.outside_dispatch_modes():
                    parts = tensors.parts(meter.local(row, master))
                if not tensors.widened_bytes(parts[0]):
                    tensors.require_floating_point(parts[0])
            except Unmeasurable as error:
                row = weights.row(kinds.UPDATE, number, parameter, owner)
                meter.miss(interval, (row, origin, 0), error)
                return
            yield row, parts

    @contextlib.contextmanager
    def _missing_on_error(self, interval: Interval, row: int, origin: int) -> Iterator[None]:
        try:
            with private.outside_dispatch_modes():
                yield
        except Unmeasurable as error:
            self.context.meter.miss(interval, (row, origin, 0), error)


def _differences(before: torch.Tensor, after: torch.Tensor) -> Iterator[torch.Tensor]:
    """Subtract a copy from a weight, in parts of float32. This overwrites the copy."""
    before, after = tensors.plain(before).detach(), tensors.plain(after).detach()
    # An optimizer that offloads makes its master weights on the host.
    after = after.to(before.device, non_blocking=not before.is_cpu)
    if before.element_size() >= 4:
        yield before.neg_().add_(after)
        return
    # The difference of two bf16 values is no bf16 value.
    olds, news = (tensors.slices(tensor, tensors.WIDENED_BYTES // 8) for tensor in (before, after))
    for old, new in zip(olds, news, strict=True):
        yield old.float().neg_().add_(new)
