"""The hooks on a chunk's root, where each of its forward passes begins and ends."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardscope.adapters.torch.adapter import is_redirected
from shardscope.capture import batches
from shardscope.capture.gradient_probes import PassMarker
from shardscope.capture.graph_probes import GradientRelay
from shardscope.capture.loop import Mode
from shardscope.capture.missing_steps import MissingStepWarning
from shardscope.capture.passes import ForwardPass
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.probes import note_outputs
from shardscope.capture.tape import Tape
from shardscope_hooks import compiled, private
from shardscope_hooks.attachments import Hook
from shardscope_hooks.graph_buffers import Captured
from shardscope_hooks.outputs import Found, output_tensors


class Root:
    """What the two hooks of one root do, in eager and in compiled code."""

    def __init__(
        self, context: ProbeContext, chunk: int, warning: MissingStepWarning, has_peers: bool
    ) -> None:
        self.context = context
        self.handle = compiled.register(self, context.device)
        self._chunk = chunk
        self._warning = warning
        self._has_peers = has_peers

    def enter(self, mode: Mode, redirected: bool = False, arguments: object = None) -> None:
        context = self.context
        if private.in_backward() or not context.loop.enter_root(self._chunk, mode, redirected):
            return
        if context.lineage is not None:
            context.lineage.forget_graph()
        if mode.is_training and mode.is_grad_enabled:
            self._warning.on_pass_start()
        forward = context.loop.calls.root_pass
        is_recorded = mode.is_grad_enabled and not context.steps.is_idle
        if forward is not None and is_recorded and context.steps.rule_evidence.needs_batches:
            batches.note_inputs(forward, arguments)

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
                    PassMarker(self.context, own).attach(
                        tensor, self.context.steps.interval().leaf_hooks
                    )

    def capture_leave(self, tape: Tape, found: Found) -> None:
        """In place of :meth:`leave`, while a CUDA graph is captured."""
        if private.in_backward():
            return
        outputs = [tensor for _, tensor in found if tensor.requires_grad]
        relays = [GradientRelay(self.context, tensor, None) for tensor in outputs]
        tape.actions.append(functools.partial(self._replay_leave, relays))

    def _replay_leave(self, relays: list[GradientRelay]) -> None:
        forward = None if private.in_backward() else self._end_pass()
        if forward is not None:
            forward.has_graph = bool(relays)
            for relay in relays:
                relay.marker = PassMarker(self.context, forward)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        tape = self.context.steps.tape
        try:
            if tape is not None:
                if call.event == compiled.GRADIENT:
                    self.context.loop.capture_backward(tape)
                if call.event == compiled.GRADIENT or not private.in_backward():
                    call = call._replace(tensor=Captured())
                    tape.actions.append(functools.partial(self._run_compiled, call))
            elif not self.context.loop.is_paused:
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
        elif call.requires_grad and loop.calls.root_pass is not None:
            loop.waiting.add_compiled(loop.calls.root_pass, (self._chunk, call.name), call.ticket)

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

    def __call__(self, module: Any = None, args: Any = None, kwargs: Any = None, *_: Any) -> None:
        root, context = self._root, self._root.context
        if torch.compiler.is_compiling():
            if compiled.should_trace(module.training):
                compiled.trace_event(root.handle, compiled.ENTRY, module.training)
            return
        try:
            if module is None:
                return
            mode = Mode.now(module.training)
            if context.steps.tape is not None:
                if not private.in_backward():
                    context.steps.tape.actions.append(functools.partial(root.enter, mode))
            elif not context.is_off():
                root.enter(mode, is_redirected(module), (args, kwargs))
        except Exception as error:
            context.fault(error)


class RootExitProbe(Hook):
    """A forward hook, which is also called if the root raises."""

    __slots__ = ("_root",)

    def __init__(self, root: Root) -> None:
        self._root = root

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, output: Any = None, *_: Any
    ) -> None:
        root, context = self._root, self._root.context
        if torch.compiler.is_compiling():
            if compiled.should_trace(module.training):
                compiled.trace_tensors(root.handle, output_tensors(output), module.training)
                compiled.trace_event(root.handle, compiled.EXIT, module.training)
            return
        try:
            if context.steps.tape is not None:
                root.capture_leave(context.steps.tape, output_tensors(output))
            elif not context.is_off():
                root.leave(output_tensors(output))
        except Exception as error:
            context.fault(error)
