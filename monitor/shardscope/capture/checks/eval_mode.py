"""Notice modules that were trained in train mode, and are now trained in eval mode."""

from __future__ import annotations

from torch import nn

from shardscope.adapters.base import all_nodes
from shardscope.adapters.model import Node
from shardscope.capture.context import Context, RuleEvidence
from shardscope.capture.step.deferred import add_flags
from shardscope.capture.step.state import Step
from shardscope.core import kinds
from shardscope.core.flags import Flags
from shardscope.core.rows import RowKey


class EvalModeCheck(RuleEvidence):
    """Only a part that is still trained counts, and only if all of it has changed its mode.

    Freezing a backbone, or only the batch norms, is done on purpose.
    """

    name = "eval_mode"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        nodes = all_nodes(context.frameworks.chunks)
        self._nodes = [node for node in nodes if _depends_on_mode(node.module)]
        self._have_trained: set[Node] = set()
        self._in_eval: list[Node] | None = None
        """The modules that were in eval mode at all of this step's backward passes, if any."""

    def pre_step(self, step: Step) -> None:
        if not step.interval.backward_count:
            self._in_eval = None

    def pre_backward(self, step: Step, is_full: bool) -> None:
        if not self.context.steps.is_idle:
            suspects = self._nodes if self._in_eval is None else self._in_eval
            self._in_eval = [node for node in suspects if not node.module.training]

    def pre_seal(self, step: Step) -> None:
        if self._in_eval is None:
            return
        if len(self._have_trained) < len(self._nodes):
            self._have_trained.update(set(self._nodes).difference(self._in_eval))
        rows = [self._row_to_flag(node) for node in self._in_eval if node in self._have_trained]
        if rows:
            found = [row for row in rows if row is not None]
            step.deferred.append(add_flags(Flags.LEFT_IN_EVAL, found))

    def _row_to_flag(self, node: Node) -> int | None:
        """The module's row, or else a weight's, if the trained part around it is in eval mode."""
        has_parts = node.parent is None or next(node.module.children(), None) is not None
        for part in ([node] if has_parts else []) + list(node.ancestors()):
            if part.module.training:
                return None
            for key, weight in part.module.named_parameters():
                if weight.requires_grad:
                    return self._first_row(node, part.path_to(key))
        return None

    def _first_row(self, node: Node, weight: str) -> int | None:
        names, index = self.context.names[node.chunk.index], self.context.rows.index
        row = index.find(RowKey(kinds.ACTIVATION, names.global_name(node.name), names.stage))
        if row is None:
            row = index.find(RowKey(kinds.WEIGHT, names.global_name(weight), names.stage))
        return row


def _depends_on_mode(module: nn.Module) -> bool:
    """Whether a module keeps batch statistics, or has a rate of dropout."""
    settings = vars(module)
    if settings.get("track_running_stats"):
        return True
    is_dropout = "drop" in type(module).__name__.lower()
    for name, value in settings.items():
        if isinstance(value, float) and 0 < value < 1 and (is_dropout or "drop" in name):
            return True
    return False
