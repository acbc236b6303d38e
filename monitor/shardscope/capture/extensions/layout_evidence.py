"""Take the evidence from which the ranks find the layout, and stop once they have."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardscope.adapters.groups import ModelCollectives
from shardscope.adapters.model import Node
from shardscope.capture.activations.hooks import ModuleHooks
from shardscope.capture.context import Context, Extension
from shardscope.capture.extensions.first_step import FirstStep
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.state import Step, Update
from shardscope_hooks import private
from shardscope_hooks.attachments import MethodHook, Removable, attach_after, attach_before
from shardscope_hooks.outputs import Found

_SeeEdge = Callable[[FirstStep, int, object, object], None]


class LayoutEvidence(Extension):
    """Fingerprints the first step, and marks the tensors after which the model communicates."""

    sees_unmeasured_steps = True  # All ranks have to fingerprint the same step.

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return context.layout.needs_evidence or context.layout.may_have_tp

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks = context.extension(ModuleHooks)
        self._hooks.sites.observers.append(self)
        self._collectives = ModelCollectives(context.model.data_groups)
        self._first_step: FirstStep | None = None
        """The evidence while it is being taken, which is until the first update."""
        if context.layout.needs_evidence:
            self._first_step = FirstStep(context.frameworks, context.view, self._collectives)
        self._complete: FirstStep | None = None
        """The evidence from then on, until the ranks have compared theirs."""
        self._tp_peers = set(context.view.tp_ranks) - {context.view.rank}
        self._marks_collectives = context.layout.may_have_tp
        self._latest: tuple[int | None, int] | None = None
        """The row of the latest tensor of a forward pass, and the collectives until then."""

    def attach(self) -> Iterator[Removable]:
        for chunk in self.context.frameworks.chunks if self._first_step else ():
            if not isinstance(chunk.outermost, torch.jit.ScriptModule):
                enter = functools.partial(self._emit_edge, FirstStep.enter_chunk, chunk.index)
                leave = functools.partial(self._emit_edge, FirstStep.leave_chunk, chunk.index)
                yield attach_before(chunk.outermost, MethodHook(enter))
                yield attach_after(chunk.outermost, MethodHook(leave))

    # What the hooks show.

    def _emit_edge(
        self, see: _SeeEdge, chunk: int, module: Any, args: Any, kwargs: Any, output: Any
    ) -> None:
        """Show the first step what a chunk's outermost wrapper is given, or what it returns."""
        if torch.compiler.is_compiling():
            return
        context, first_step = self.context, self._first_step
        if first_step is None or module is None or context.is_off() or private.in_backward():
            return
        with context.messages.guard("a hook failed"):
            if not CallState.now(module.training).is_evaluation:
                context.mode.emit_live(lambda: see(first_step, chunk, (args, kwargs), output))

    def module_returned(self, node: Node, arguments: object, outputs: Found) -> None:
        if self._first_step is not None:
            self._first_step.see_call(node, arguments, outputs)

    def tensor_measured(self, row: int | None) -> None:
        """Mark the row of the tensor before this one, if the model has communicated since."""
        if not self._marks_collectives:
            return
        count = 0
        for ranks, started in self._collectives.by_group().items():
            # With no peers in the assumed grid, any rank may turn out to be one.
            if not self._tp_peers or not self._tp_peers.isdisjoint(ranks):
                count += started
        if self._latest is not None:
            latest_row, latest_count = self._latest
            if latest_row is not None and latest_count != count:
                self.context.rows.mark_collective_after(latest_row)
        self._latest = (row, count)

    # The step.

    def pre_backward(self, step: Step, starts_anew: bool) -> None:
        self.tensor_measured(None)
        if self._first_step is not None:
            self._first_step.end_passes()

    def post_backward(self, step: Step) -> None:
        if self._first_step is not None and step.is_measured:
            self._first_step.take_local_gradients()

    def post_gradients(self, step: Step, update: Update) -> None:
        self._latest = None
        if self._first_step is not None:
            self._complete, self._first_step = self._first_step, None
            self._complete.take_weights(self.context.optimizers)

    def pre_seal(self, step: Step) -> None:
        step.layout_evidence = self._complete

    def post_step(self, step: Step) -> None:
        """Take less evidence as the first steps pass, and once the ranks have found the layout."""
        context, layout, sites = self.context, self.context.layout, self._hooks.sites
        if step.is_measured:
            layout.note_measured_step()
        place = context.steps.feedback.place
        if place is not None:
            self._complete = None
            layout.note_grid(place.view.grid)
            context.scaling.replicas = place.averaged_replicas
        context.steps.counter.evidence_kinds = layout.kinds_needed_for(context.options.kinds)
        if not layout.may_have_tp:
            sites.lineage = sites.places = None
        if layout.is_comparing:
            return
        self._marks_collectives = False
        sites.observers = [observer for observer in sites.observers if observer is not self]
        context.meter.recorder.stop_taking_projections()
        self._hooks.drop_unneeded_rows()
        if self._complete is None:
            context.steps.listeners.remove(self)
