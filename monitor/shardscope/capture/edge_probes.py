"""The hooks that show the first step what a chunk is given, and what it returns."""

from __future__ import annotations

from typing import Any

import torch

from shardscope.capture.loop import Mode
from shardscope.capture.probe_context import ProbeContext
from shardscope_hooks import private
from shardscope_hooks.attachments import Hook
from shardscope_hooks.outputs import output_tensors


class ChunkEdgeProbe(Hook):
    """A pre-hook and a forward hook on a chunk's outermost wrapper, which is never compiled."""

    __slots__ = ("_chunk", "_context")

    def __init__(self, context: ProbeContext, chunk: int) -> None:
        self._context = context
        self._chunk = chunk

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, *output: Any
    ) -> None:
        if torch.compiler.is_compiling():
            return
        context = self._context
        try:
            first_step = context.evidence.first_step
            if first_step is None or context.steps.tape is not None or context.is_off():
                return
            if module is None or private.in_backward() or Mode.now(module.training).is_evaluation:
                return
            if output:
                first_step.leave_chunk(self._chunk, output_tensors(output[0]))
            else:
                first_step.enter_chunk(self._chunk, (args, kwargs))
        except Exception as error:
            context.fault(error)
