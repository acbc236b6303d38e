"""The hooks that tell the attention probe which module is running."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from shardscope.capture.attention import AttentionProbe, FollowedModule
from shardscope_hooks import compiled, private
from shardscope_hooks.attachments import Hook


class ModuleEdges:
    """What the two hooks of one module do, in eager and in compiled code."""

    def __init__(self, probe: AttentionProbe, module: FollowedModule) -> None:
        self._probe = probe
        self._module = module
        self._context = probe.context
        self._handle = compiled.register(self, probe.context.device)

    def enter(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if torch.compiler.is_compiling():
            self._trace(compiled.ENTRY, module)
        elif self._is_followed():
            with self._context.messages.guard("a hook failed"):
                read = self._module.description.read
                self._probe.enter(
                    self._module, None if read is None else read(module, args, kwargs)
                )

    def leave(self, module: nn.Module, has_returned: bool) -> None:
        if torch.compiler.is_compiling():
            self._trace(compiled.EXIT, module)
        elif self._is_followed():
            self._probe.leave(self._module, has_returned)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        tape = self._context.steps.tape
        if tape is not None and not private.in_backward():
            # Inductor may capture this event, and run the attention between two graphs.
            tape.actions.append(functools.partial(self._run_event, call.event, is_replay=True))
        self._run_event(call.event, is_replay=False)

    def _run_event(self, event: int, is_replay: bool) -> None:
        if not self._is_followed():
            return
        if event == compiled.ENTRY:
            self._probe.enter(self._module)
        else:
            self._probe.leave(self._module, has_returned=not is_replay)

    def _trace(self, event: int, module: nn.Module) -> None:
        is_training = self._module.site.chunk.is_training(module)
        if compiled.should_trace(is_training):
            compiled.trace_event(self._handle, event, is_training)

    def _is_followed(self) -> bool:
        steps = self._context.steps
        if steps.is_idle and steps.tape is None:
            return False
        return not (private.in_backward() or private.is_jit_tracing())


class EntryHook(Hook):
    """A forward pre-hook."""

    __slots__ = ("_edges",)

    def __init__(self, edges: ModuleEdges) -> None:
        self._edges = edges

    def __call__(self, module: Any = None, args: Any = None, kwargs: Any = None, *_: Any) -> None:
        self._edges.enter(module, args or (), kwargs or {})


class ExitHook(Hook):
    """A forward hook. An outermost module's is also called if that raises."""

    __slots__ = ("_edges",)

    def __init__(self, edges: ModuleEdges) -> None:
        self._edges = edges

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, output: Any = None, *_: Any
    ) -> None:
        self._edges.leave(module, has_returned=output is not None)
