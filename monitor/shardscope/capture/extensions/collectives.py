"""Follow the model's own collectives through its first steps. They show how tensors are held.

A collective has no hook, but each process group counts those that it has started. The counts are
read at each watched tensor, so a collective is known by the two tensors that it lies between.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch.autograd.graph import Node as GraphNode

from shardscope.adapters.groups import ModelCollectives
from shardscope.adapters.model import Node
from shardscope.capture.activations.hooks import ModuleHooks
from shardscope.capture.activations.sites import CallObserver
from shardscope.capture.context import Context, Extension
from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Step, Update
from shardscope.core import kinds
from shardscope.core.rows import Clue
from shardscope_hooks import lineage, private
from shardscope_hooks.outputs import Found


class _Mark(NamedTuple):
    """A tensor's row, and two counts as they were when it passed."""

    row: int | None
    collectives: int
    nodes_created: int


class TensorParallelCollectives(Extension, CallObserver):
    """Gives rows their :class:`~shardscope.core.rows.Clue`, while placements are compared."""

    sees_unmeasured_steps = True

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return context.layout.may_have_tp

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = context.extension(ModuleHooks).sites
        self._sites.observers.append(self)
        self._collectives = ModelCollectives(context.model.data_groups)
        self._tp_peers = set(context.view.tp_ranks) - {context.view.rank}
        self._latest: _Mark | None = None
        """The latest tensor of the forward pass that is under way."""
        self._since_collective: list[int] = []
        """The rows of the tensors since the latest collective."""
        self._summed_weights: set[int] = set()
        """The ids of the parameters that go straight into a collective."""

    def follow_options(self) -> None:
        if self.context.layout.is_comparing:
            self._sites.add_observer(self)
            self.context.steps.listeners.add(self)

    def tensor_measured(self, row: int, tensor: torch.Tensor) -> None:
        earlier = self._note_collective()
        if earlier is not None:
            self._since_collective = []
            self._read_graph(tensor, earlier.nodes_created)
        self._since_collective.append(row)
        self._latest = _Mark(row, self._count(), private.nodes_created())

    def pre_forward(self, step: Step, forward: ForwardPass, arguments: object) -> None:
        self._since_collective = []
        if self._latest is None:  # The first module may hold a collective too.
            self._latest = _Mark(None, self._count(), private.nodes_created())

    def pre_backward(self, step: Step, is_full: bool) -> None:
        self._note_collective()
        self._latest, self._since_collective = None, []

    def post_gradients(self, step: Step, update: Update) -> None:
        self._latest = None
        weights = self.context.weights
        numbers = weights.owners(step)[update.optimizer] if self._summed_weights else ()
        for _, row, parameter in weights.with_rows(kinds.WEIGHT, numbers):
            if id(parameter) in self._summed_weights:
                self.context.rows.add_clue(row, Clue.GOES_INTO_COLLECTIVE)

    def post_step(self, step: Step) -> None:
        if not self.context.layout.is_comparing:
            self._sites.observers.remove(self)
            self.context.steps.listeners.remove(self)

    def _count(self) -> int:
        count = 0
        for ranks, started in self._collectives.by_group().items():
            # With no peers in the assumed grid, any rank may turn out to be one.
            if not self._tp_peers or not self._tp_peers.isdisjoint(ranks):
                count += started
        return count

    def _note_collective(self) -> _Mark | None:
        """Mark and return the latest tensor, if the model has communicated since."""
        latest = self._latest
        if latest is None or latest.collectives == self._count():
            return None
        if latest.row is not None:
            self.context.rows.add_clue(latest.row, Clue.PRECEDES_COLLECTIVE)
        return latest

    def _read_graph(self, tensor: torch.Tensor, first_node: int) -> None:
        """Look at the autograd node of the collective that this tensor has come out of."""
        node = lineage.latest_function(tensor, first_node)
        if node is None:
            return
        self._summed_weights.update(map(id, lineage.leaves_behind(node, first_node)))
        if lineage.is_collective(node):
            self._mark_if_it_communicates(node, self._since_collective)

    def _mark_if_it_communicates(self, node: GraphNode, rows: list[int]) -> None:
        """A collective whose backward pass is one too adds up the gradients of its results."""
        counts = []

        def before(*_: object) -> None:
            counts.append(self._count())

        def after(*_: object) -> None:
            if counts and counts.pop() != self._count():
                for row in rows:
                    self.context.rows.add_clue(row, Clue.HAS_GRADIENT_SUMMED)

        node.register_prehook(before)
        node.register_hook(after)


class ForwardGroups(Extension, CallObserver):
    """Finds the process groups that the first step's forward passes use.

    Ranks that look like replicas may be context-parallel if they share such a group. A framework
    that splits the weights or the experts among its replicas explains its own groups.
    """

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        is_explained = context.layout.is_given or context.model.routers or context.view.grid.cp > 1
        return context.view.grid.size > 1 and not (is_explained or context.model.hides_gradients)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = context.extension(ModuleHooks).sites
        self._sites.observers.append(self)
        # DDP communicates only outside the model's forward pass, but FSDP within it.
        is_sharded = context.model.gradient_divisor is not None
        self._collectives = ModelCollectives(context.model.data_groups if is_sharded else ())
        self._at_start: dict[tuple[int, ...], int] | None = None
        self._groups: set[tuple[int, ...]] = set()
        self._is_over = False

    def module_returned(self, node: Node, arguments: object, outputs: Found) -> None:
        self._count()

    def pre_forward(self, step: Step, forward: ForwardPass, arguments: object) -> None:
        self._at_start = None
        self._count()

    def post_forward(self, step: Step) -> None:
        self._count()
        self._at_start = None

    def pre_backward(self, step: Step, is_full: bool) -> None:
        self._stop()

    def pre_seal(self, step: Step) -> None:
        self._stop()
        step.forward_groups = sorted(self._groups)

    def _count(self) -> None:
        if self._is_over:
            return
        counts = self._collectives.by_group()
        self._at_start = self._at_start or counts
        self._groups.update(ranks for ranks in counts if counts[ranks] != self._at_start.get(ranks))

    def _stop(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._sites.observers.remove(self)
