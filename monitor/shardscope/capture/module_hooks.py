"""The hooks on modules. Each serves eager code, compiled code, and the capture of a CUDA graph.

Nothing that they are called with makes them raise. A fused operation may call the hooks of the
modules that it replaces, with None for inputs and outputs, or with no arguments.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import nn

from shardscope.adapters.descriptions import CallFilter, UseNamer
from shardscope.adapters.model import Chunk
from shardscope.capture.graph_probes import capture_call, capture_compiled
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.probes import Arguments, Probe
from shardscope.capture.sites import Site
from shardscope.core import kinds
from shardscope_hooks import compiled
from shardscope_hooks.attachments import Hook
from shardscope_hooks.outputs import Found, first_input, output_tensors


class ModuleHook(Hook):
    __slots__ = (
        "_context",
        "_handle",
        "_has_one_use",
        "_is_whole",
        "_name_use",
        "_probe",
        "_site",
        "probes",
    )

    def __init__(
        self,
        context: ProbeContext,
        chunk: Chunk,
        site: Site,
        name_use: UseNamer | None,
        is_whole: CallFilter | None,
    ) -> None:
        self._context = context
        self._site = site
        self._name_use = name_use
        self._is_whole = is_whole
        self._has_one_use = name_use is None and is_whole is None
        self._handle = compiled.register(self, context.device)
        self._probe = Probe(context, chunk, site)
        self.probes = {"": self._probe}
        """By use. A module may have further ones, with rows of their own."""

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        tape = self._context.steps.tape
        try:
            if tape is None:
                self._probe.run_compiled(call)
            else:
                capture_compiled(self._probe, tape, call)
        except Exception as error:
            self._context.fault(error)

    def _see(self, found: Found, module: nn.Module, arguments: Arguments, output: object) -> None:
        probe = self._probe if self._has_one_use else self._probe_for(module, arguments, output)
        if probe is None:
            return
        of_output = None if output is None else arguments
        tape = self._context.steps.tape
        if tape is None:
            probe.see(found, module, of_output)
        else:
            capture_call(probe, tape, found, module, of_output)

    def _probe_for(self, module: nn.Module, arguments: Arguments, output: object) -> Probe | None:
        is_input = self._site.kind == kinds.INPUT
        if self._is_whole is not None and not self._is_whole(module, is_input, output):
            return None
        use = "" if self._name_use is None else self._name_use(*arguments)
        if use not in self.probes:
            assert self._site.node is not None
            site = dataclasses.replace(self._site, name=f"{self._site.name}:{use}")
            self.probes[use] = Probe(self._context, self._site.node.chunk, site)
        return self.probes[use]

    def _trace(self, found: Found, module: nn.Module | None) -> None:
        """Under ``torch.compile``, leave operators that will call :meth:`run_compiled`.

        Nothing here may depend on whether the step is measured, or the model would recompile.
        """
        if found and self._site.is_watched:
            is_training = self._probe.is_training(module)
            if compiled.should_trace(is_training):
                owns_base = type(module) is nn.Linear and self._site.kind == kinds.ACTIVATION
                compiled.trace_tensors(self._handle, found, is_training, owns_base=owns_base)


class OutputHook(ModuleHook):
    """A forward hook."""

    __slots__ = ()

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, output: Any = None, *_: Any
    ) -> None:
        if torch.compiler.is_compiling():
            self._trace(output_tensors(output), module)
            return
        steps = self._context.steps
        if output is None or (steps.is_idle and steps.tape is None):
            return
        try:
            arguments = (args or (), kwargs or {})
            is_usual = self._has_one_use and steps.tape is None and type(output) is torch.Tensor
            if is_usual and output.is_floating_point():
                self._probe.see([("", output)], module, arguments)
            else:
                self._see(output_tensors(output), module, arguments, output)
        except Exception as error:
            self._context.fault(error)


class InputHook(ModuleHook):
    """A forward pre-hook."""

    __slots__ = ()

    def __call__(self, module: Any = None, args: Any = None, kwargs: Any = None, *_: Any) -> None:
        if torch.compiler.is_compiling():
            self._trace(first_input(args or (), kwargs or {}), module)
            return
        steps = self._context.steps
        if steps.is_idle and steps.tape is None:
            return
        try:
            arguments = (args or (), kwargs or {})
            self._see(first_input(*arguments), module, arguments, None)
        except Exception as error:
            self._context.fault(error)
