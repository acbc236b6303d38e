"""Tell the alert rules how each weight is trained: by which optimizer, and with what settings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.context import RuleEvidence
from shardscope.capture.step.deferred import Deferred, add_flags, read_number, set_field
from shardscope.capture.step.state import Step, Update
from shardscope.capture.weights.gradients import owners_in
from shardscope.capture.weights.watched import NO_OPTIMIZER
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope_hooks import fields as f


class WeightSettings(RuleEvidence):
    name = "weight_settings"

    def post_gradients(self, step: Step, update: Update) -> None:
        if update.is_repeated:
            return
        for owner in owners_in(step, update):
            numbers = self.context.weights.owners(step)[owner]
            update.deferred += self._flags(owner, numbers)
            update.deferred += self._settings(owner, numbers)

    def _flags(self, owner: OptimizerAdapter, numbers: Sequence[int]) -> list[Deferred]:
        of_owner = Flags(0) if owner is NO_OPTIMIZER else Flags.IN_OPTIMIZER
        if owner.keeps_masters:
            of_owner |= Flags.HAS_MASTER
        rows, trainable = [], []
        for _, row, parameter in self.context.weights.with_rows(kinds.WEIGHT, numbers):
            rows.append(row)
            if parameter.requires_grad:
                trainable.append(row)
        return [add_flags(of_owner, rows), add_flags(Flags.TRAINABLE, trainable)]

    def _settings(self, owner: OptimizerAdapter, numbers: Sequence[int]) -> Iterator[Deferred]:
        weights = self.context.weights
        number_of = {id(parameter): number for number, parameter in weights.parameters(numbers)}
        for settings, parameters in owner.groups():
            members = [number_of[key] for key in map(id, parameters) if key in number_of]
            rate = read_number(settings.get("lr"))
            if rate is not None:
                yield set_field(f.LEARNING_RATE, weights.existing_rows(kinds.WEIGHT, members), rate)
            epsilon = read_number(settings.get("eps")) if "betas" in settings else None
            if epsilon is not None:
                rows = weights.existing_rows(kinds.WEIGHT_GRAD, members)
                yield set_field(f.EPSILON, rows, epsilon)
