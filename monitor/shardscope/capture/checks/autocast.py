"""Find weights that a forward pass has used in a copy which autocast made before their update.

autocast keeps each weight's cast until its outermost block ends. The autograd graph shows a cast
that has outlived an update: its node is older than that.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.checks.occasional import OccasionalCheck
from shardscope.capture.context import Context
from shardscope.capture.step.deferred import add_flags
from shardscope.capture.step.state import Step, Update
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope_hooks import private


class StaleCastCheck(OccasionalCheck):
    name = "stale_casts"
    flagged_kind = kinds.WEIGHT
    sees_unmeasured_steps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._updated_at: dict[OptimizerAdapter, int] = {}
        """Autograd's count of nodes at each optimizer's latest update within an autocast."""
        self._stale: set[int] = set()
        """The numbers of the weights that this step has used in a stale copy."""

    def post_optim_step(self, step: Step, update: Update) -> None:
        self._updated_at.pop(update.optimizer, None)
        if private.in_autocast_block():
            self._updated_at[update.optimizer] = private.nodes_created()

    def pre_backward(self, step: Step, is_full: bool) -> None:
        is_first = step.interval.backward_count == 1
        if not (self.is_checking and self._updated_at and is_first):
            return
        cast_at = dict(_casts_of_leaves(private.running_node()))
        weights = self.context.weights
        for optimizer, updated_at in self._updated_at.items():
            for number, parameter in weights.parameters(weights.owners(step)[optimizer]):
                if cast_at.get(id(parameter), updated_at) < updated_at:
                    self._stale.add(number)

    def pre_seal(self, step: Step) -> None:
        stale, self._stale = self._stale, set()
        if stale:
            rows = self.context.weights.existing_rows(kinds.WEIGHT, stale)
            step.deferred.append(add_flags(Flags.STALE_CAST, rows))


def _casts_of_leaves(output: Any) -> Iterator[tuple[int, int]]:
    """Yield the id of each leaf that the graph casts, and the number of that cast's node."""
    waiting, seen = [output], {None}
    while waiting:
        node = waiting.pop()
        if node in seen:
            continue
        seen.add(node)
        inputs = [source for source, _ in node.next_functions]
        if node.name().startswith("ToCopyBackward") and hasattr(inputs[0], "variable"):
            yield id(inputs[0].variable), private.node_number(node)
        waiting += inputs
