"""The hooks on a chunk's root, where each of its forward passes begins and ends."""

from __future__ import annotations

from typing import Any

import torch

from shardscope.adapters.pytorch import is_redirected
from shardscope.capture.gradient_probes import PassMarker
from shardscope.capture.loop import Mode
from shardscope.capture.missing_steps import MissingStepWarning
from shardscope.capture.passes import ForwardPass
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.probes import note_outputs
from shardscope_hooks import compiled, private
from shardscope_hooks.attachments import Hook
from shardscope_hooks.outputs import Found, output_tensors


class Root:
    """What the two hooks of one root do, in eager and in compiled code."""

    def __init__(
        self, context: ProbeContext, chunk: int, warning: MissingStepWarning, has_peers: bool
    ) -> None:
        self.context = context
        self.handle = compiled.register(self)
        self._chunk = chunk
        self._warning = warning
        self._has_peers = has_peers

    def enter(self, mode: Mode, redirected: bool = False) -> None:
        context = self.context
        if private.in_backward() or not context.loop.enter_root(self._chunk, mode, redirected):
            return
        if context.lineage is not None:
            context.lineage.forget_graph()
        if mode.is_training and mode.is_grad_enabled:
            self._warning.on_pass_start()

    def leave(self, found: Found) -> None:
        loop = self.context.loop
        if private.in_backward():  # The replay of a checkpoint around the whole root.
            passes = [loop.waiting.take_checkpointed(self._chunk, suffix) for suffix, _ in found]
        else:
            forward = self._end_pass()
            if forward is None:
                return
            note_outputs(loop, forward, found)
            passes = [forward] * len(found)
        if self._follows_backward() and not private.in_functional_transform():
            for (_, tensor), own in zip(found, passes, strict=True):
                if tensor.requires_grad and own is not None:
                    PassMarker(self.context, own).place(tensor, self.context.steps.interval())

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        try:
            if not self.context.loop.is_paused:
                self._run_compiled(call)
        except Exception as error:
            self.context.fault(error)

    def _run_compiled(self, call: compiled.CompiledCall) -> None:
        loop = self.context.loop
        if call.event == compiled.GRADIENT:
            if self._follows_backward():
                loop.backward_pass(
                    loop.waiting.take_compiled((self._chunk, call.name), call.ticket)
                )
        elif private.in_backward():
            pass  # A checkpoint's replay.
        elif call.event == compiled.ENTRY:
            self.enter(Mode(call.is_training, call.is_grad_enabled))
        elif call.event == compiled.EXIT:
            forward = self._end_pass()
            if forward is not None:
                forward.has_graph = call.is_grad_enabled
        elif call.requires_grad and loop.root_pass is not None:
            loop.waiting.add_compiled(loop.root_pass, (self._chunk, call.name), call.ticket)

    def _end_pass(self) -> ForwardPass | None:
        forward = self.context.loop.leave_root()
        if forward is not None:
            self._warning.on_pass_end()
        return forward

    def _follows_backward(self) -> bool:
        """Ranks have to notice a step that one leaves out, whether or not it is measured."""
        return self._has_peers or not self.context.steps.is_idle


class RootEntryProbe(Hook):
    """A forward pre-hook."""

    __slots__ = ("_root",)

    def __init__(self, root: Root) -> None:
        self._root = root

    def __call__(self, *call: Any) -> None:
        root, is_training = self._root, call[0].training
        if torch.compiler.is_compiling():
            if _is_traced(is_training):
                compiled.trace_event(root.handle, compiled.ENTRY, is_training)
        elif not root.context.is_off():
            try:
                root.enter(Mode.now(is_training), is_redirected(call[0]))
            except Exception as error:
                root.context.fault(error)


class RootExitProbe(Hook):
    """A forward hook, which is also called if the root raises."""

    __slots__ = ("_root",)

    def __init__(self, root: Root) -> None:
        self._root = root

    def __call__(self, *call: Any) -> None:
        root, is_training = self._root, call[0].training
        if torch.compiler.is_compiling():
            if _is_traced(is_training):
                compiled.trace_tensors(root.handle, output_tensors(call[-1]), is_training)
                compiled.trace_event(root.handle, compiled.EXIT, is_training)
        elif not root.context.is_off():
            try:
                root.leave(output_tensors(call[-1]))
            except Exception as error:
                root.context.fault(error)


def _is_traced(is_training: bool) -> bool:
    return compiled.can_trace() and (is_training or torch.is_grad_enabled())
