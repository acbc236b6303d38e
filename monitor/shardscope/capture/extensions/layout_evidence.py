"""Take the evidence from which the ranks find the layout, and stop once they have."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from shardscope.adapters.groups import ModelCollectives
from shardscope.adapters.model import Node
from shardscope.capture.activations.hooks import ModuleHooks, attach_hook, attach_pre_hook
from shardscope.capture.activations.sites import CallObserver
from shardscope.capture.context import Context, Extension
from shardscope.capture.extensions.first_step import FirstStep
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.state import Step, Update
from shardscope_hooks import private
from shardscope_hooks.attachments import MethodHook, Removable, attach_after, attach_before
from shardscope_hooks.outputs import Found

_SeeEdge = Callable[[FirstStep, int, object, object], None]


class LayoutEvidence(Extension, CallObserver):
    """Fingerprints the first step, and takes less evidence as the layout becomes known."""

    sees_unmeasured_steps = True  # All ranks have to fingerprint the same step.
    hooks_modules = True

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return context.layout.needs_evidence or context.layout.may_have_tp

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._hooks = context.extension(ModuleHooks)
        self._hooks.sites.observers.append(self)
        self._first_step: FirstStep | None = None
        """The evidence while it is being taken, which is until the first update."""
        if context.layout.needs_evidence:
            collectives = ModelCollectives(context.model.data_groups)
            self._first_step = FirstStep(context.frameworks, context.view, collectives)
        self._complete: FirstStep | None = None
        """The evidence from then on, until the ranks have compared theirs."""

    def attach(self) -> Iterator[Removable]:
        for chunk in self.context.frameworks.chunks if self._first_step else ():
            enter = functools.partial(self._emit_edge, FirstStep.enter_chunk, chunk.index)
            leave = functools.partial(self._emit_edge, FirstStep.leave_chunk, chunk.index)
            if chunk.outermost is not chunk.root:
                yield attach_before(chunk.outermost, MethodHook(enter))
                yield attach_after(chunk.outermost, MethodHook(leave))
            elif not isinstance(chunk.root, torch.jit.ScriptModule):
                yield attach_pre_hook(self.context, chunk.nodes[0], MethodHook(enter))
                yield attach_hook(self.context, chunk.nodes[0], MethodHook(leave))

    def follow_options(self) -> None:
        self._hooks.sites.add_observer(self)
        self.context.steps.listeners.add(self)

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

    # The step.

    def pre_backward(self, step: Step, is_full: bool) -> None:
        if self._first_step is not None:
            self._first_step.end_passes()

    def post_gradients(self, step: Step, update: Update) -> None:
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
            context.scaling.replicas = place.view.grid.data_size
        context.steps.counter.evidence_kinds = layout.kinds_needed_for(context.options.kinds)
        if not layout.may_have_tp:
            sites.lineage = sites.places = None
        if layout.is_comparing:
            return
        sites.observers = [observer for observer in sites.observers if observer is not self]
        context.meter.recorder.stop_taking_projections()
        self._hooks.drop_unneeded_rows()
        if self._complete is None:
            context.steps.listeners.remove(self)
