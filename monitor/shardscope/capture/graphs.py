"""Gives each CUDA graph that is captured a tape, and plays that back after each replay."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.divisors import GradientScaling
from shardscope.capture.graph_updates import UpdateRouter
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.samples import GradientSamples
from shardscope.capture.tape import Tape
from shardscope.core import kinds
from shardscope_hooks import devices
from shardscope_hooks.fields import FieldSet
from shardscope_hooks.graph_buffers import GraphBuffer, GraphMemory
from shardscope_hooks.kernels.base import Kernel
from shardscope_hooks.kernels.choice import Kernels

_KINDS = (*kinds.FLOWING, kinds.WEIGHT_GRAD, kinds.EXPERT_LOAD)
_FAULT = "a CUDA graph could not be followed"

_written_by: weakref.WeakKeyDictionary[object, list[GraphBuffer]] = weakref.WeakKeyDictionary()
"""A graph keeps its launches when the monitor is gone, so it has to keep their memory too."""


class GraphFollower:
    """Implements :class:`shardscope.adapters.cuda_graphs.GraphListener`."""

    def __init__(
        self,
        context: ProbeContext,
        updates: UpdateRouter,
        optimizers: Sequence[OptimizerAdapter],
        scaling: GradientScaling,
        kernels: Kernels,
        fields: FieldSet,
    ) -> None:
        self._steps = context.steps
        self._loop = context.loop
        self._meter = context.meter
        self._messages = context.messages
        self._updates = updates
        self._optimizers = optimizers
        self._scaling = scaling
        self._kernels = kernels
        self._fields = fields
        self._memory: dict[Kernel, GraphMemory] = {}
        self._tapes: weakref.WeakKeyDictionary[object, Tape] = weakref.WeakKeyDictionary()

    def building(self) -> AbstractContextManager[None]:
        return self._loop.paused()

    def capture_begins(self, graph: object, pool: Hashable) -> None:
        tape = self._steps.tape = Tape(None, {})
        with self._messages.guard(_FAULT):
            self._tapes.pop(graph, None)
            tape.samples = {own: GradientSamples(own) for own in self._optimizers}
            accelerator = devices.current_accelerator()
            if accelerator is not None:  # The process may not have used it yet at ``watch``.
                self._kernels.prepare([accelerator])
            for kernel in self._kernels.chosen.values():
                if kernel.is_capturable and kernel.device.is_current():
                    if kernel not in self._memory:
                        self._memory[kernel] = GraphMemory(kernel, self._fields, _KINDS)
                    tape.buffer = self._memory[kernel].begin_capture(pool)

    def capture_ends(self, graph: object) -> None:
        tape, self._steps.tape = self._steps.tape, None
        if tape is None:
            return
        with self._messages.guard(_FAULT):
            tape.samples = {}
            if tape.buffer is not None:
                tape.buffer.end_capture()
                _written_by.setdefault(graph, []).append(tape.buffer)
            if tape.actions:
                self._tapes[graph] = tape

    def replay(self, graph: object, launch: Callable[[], None]) -> None:
        tape = self._tapes.get(graph)
        if tape is None:
            launch()
            return
        is_followed = not (self._loop.is_paused or self._loop.is_evaluating)
        loss_scales = None
        with self._messages.guard(_FAULT):
            if is_followed:
                self._loop.before_replay(tape)
                self._updates.before_replay(tape)
            if tape.buffer is not None:
                tape.buffer.switch_on(self._kinds_for(tape) if is_followed else ())
            if tape.updates and not self._steps.is_idle:
                loss_scales = self._scaling.copy_loss_scales()  # The graph may change them.
        launch()
        if is_followed:
            with self._scaling.using(loss_scales):
                self._play_back(tape)

    def switch_off(self) -> None:
        """As the monitor closes. The graphs' launches will then return at once."""
        for tape in list(self._tapes.values()):
            if tape.buffer is not None:
                with contextlib.suppress(Exception):  # The device may be what has failed.
                    tape.buffer.switch_on(())
        self._tapes.clear()

    def _kinds_for(self, tape: Tape) -> Sequence[str] | frozenset[str]:
        if tape.actions_until_update not in (None, len(tape.actions)):
            return _KINDS  # The rest may belong to the next step, which has no settings yet.
        return () if self._steps.is_idle else self._steps.interval().kinds

    def _play_back(self, tape: Tape) -> None:
        for action in tape.actions:
            try:
                action()
            except Exception as error:
                self._messages.fault(_FAULT, error)
        with self._messages.guard(_FAULT):
            self._meter.collect_replay(tape)
        if tape.updates:
            self._messages.raise_fault()
