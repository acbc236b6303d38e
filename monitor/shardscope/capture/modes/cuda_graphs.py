"""Give each CUDA graph that is captured a tape, and play that back after each replay."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from torch import nn

from shardscope import patches
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.modes.graph_tape import GraphTape
from shardscope.core import kinds
from shardscope_hooks import devices, private
from shardscope_hooks.attachments import Removable, TakenOff
from shardscope_hooks.graph_buffers import GraphBuffer, GraphMemory
from shardscope_hooks.kernels.base import Kernel

_KINDS_IN_GRAPHS = (*kinds.FLOWING, kinds.WEIGHT_GRAD, kinds.EXPERT_LOAD, *kinds.ATTENTION)
_FAULT = "a CUDA graph could not be followed"

_written_by: weakref.WeakKeyDictionary[object, list[GraphBuffer]] = weakref.WeakKeyDictionary()
"""A graph keeps its launches when the monitor is gone, so it has to keep their memory too."""


class CudaGraphs(Extension):
    """Follows the graphs of torch, and so those of Inductor, Megatron and TransformerEngine."""

    @classmethod
    def is_needed(cls, context: Context) -> bool:
        return patches.may_capture_graphs(context.frameworks.parameters())

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._outside_capture = context.mode
        """The mode that a capture has interrupted."""
        self._hooks_held = contextlib.ExitStack()
        self._memory: dict[Kernel, GraphMemory] = {}
        self._tapes: weakref.WeakKeyDictionary[object, GraphTape] = weakref.WeakKeyDictionary()

    def attach(self) -> Iterator[Removable]:
        yield from patches.graph_methods(self._capture_begin, self._capture_end, self._replay)
        yield from patches.graph_builders(self._make_graphed_callables, self._build)

    def pre_close(self, closing: Closing) -> None:
        """Switch off the graphs' launches, which then return at once."""
        if closing.is_collected:  # Only the training thread may call a device.
            return
        for tape in list(self._tapes.values()):
            if tape.buffer is not None:
                with contextlib.suppress(Exception):  # The device may be what has failed.
                    tape.buffer.switch_on(())
        self._tapes.clear()

    # Building, which runs modules on made-up inputs to warm them up and to capture them.

    def _build(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self.context.loop.paused(), self.context.switch.held_on():
            return build(*args, **kwargs)

    def _make_graphed_callables(self, build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # torch refuses a module that has hooks. Put back, they see the graph's inputs and outputs.
        given = args[0] if args else kwargs.get("callables")
        callables = given if isinstance(given, (tuple, list)) else [given]
        self.context.switch.put_back()
        hooks = TakenOff(module for module in callables if isinstance(module, nn.Module))
        try:
            return self._build(build, *args, **kwargs)
        finally:
            hooks.remove()

    # Capturing.

    def _capture_begin(
        self, begin: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not isinstance(self.context.mode, GraphTape):
            self._outside_capture = self.context.mode
            self._hooks_held.enter_context(self.context.switch.held_on())
        self.context.switch.has_captured_graph = True
        tape = self.context.mode = GraphTape(self.context)
        with self.context.messages.guard(_FAULT):
            self._tapes.pop(graph, None)
            tape.sample_gradients()
            tape.buffer = self._new_buffer(pool=args[0] if args else kwargs.get("pool"))
        try:
            return begin(graph, *args, **kwargs)
        except BaseException:
            self._keep_tape(graph)
            raise

    def _capture_end(self, end: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            self._keep_tape(graph)

    def _new_buffer(self, pool: Hashable) -> GraphBuffer | None:
        """Allocate for a capture that is about to begin, if the device's kernel can be captured."""
        meter = self.context.meter
        accelerator = devices.current_accelerator()
        if accelerator is not None:  # The process may not have used it yet at ``watch``.
            meter.kernels.prepare([accelerator])
        for kernel in meter.kernels.chosen.values():
            if kernel.is_capturable and kernel.device.is_current():
                if kernel not in self._memory:
                    self._memory[kernel] = GraphMemory(kernel, meter.fields, _KINDS_IN_GRAPHS)
                return self._memory[kernel].begin_capture(pool)
        return None

    def _keep_tape(self, graph: object) -> None:
        tape = self.context.mode
        if not isinstance(tape, GraphTape):
            return
        self.context.mode = self._outside_capture
        self._hooks_held.close()
        with self.context.messages.guard(_FAULT):
            tape.samples = {}
            if tape.buffer is not None:
                tape.buffer.end_capture()
                _written_by.setdefault(graph, []).append(tape.buffer)
            if tape.actions:
                self._tapes[graph] = tape

    # Replaying.

    def _replay(self, replay: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> None:
        context, tape = self.context, self._tapes.get(graph)
        if tape is None:
            replay(graph, *args, **kwargs)
            return
        is_followed = not (context.loop.is_paused or context.loop.is_evaluating)
        loss_scales = None
        with context.messages.guard(_FAULT):
            if is_followed:
                self._before_replay(tape)
            if tape.buffer is not None:
                tape.buffer.switch_on(self._kinds_for(tape) if is_followed else ())
            if tape.updates and not context.steps.is_idle:
                loss_scales = context.scaling.copy_loss_scales()  # The graph may change them.
        replay(graph, *args, **kwargs)
        if is_followed:
            with context.scaling.using(loss_scales):
                self._play_back(tape)

    def _before_replay(self, tape: GraphTape) -> None:
        context = self.context
        if tape.has_backward and not private.in_backward():
            context.ledger.look_before_replay()
        if len(set(tape.updates)) < len(tape.updates):
            context.messages.warn_for_run(
                "one CUDA graph holds several steps, which are counted but not logged; capture one"
                " step in each graph"
            )
            tape.actions = [functools.partial(self._count_step, step) for step in tape.updates]
            tape.updates = []
            tape.buffer = None
        for optimizer in tape.updates:
            context.steps.update_begins(optimizer)

    def _count_step(self, optimizer: OptimizerAdapter) -> None:
        steps = self.context.steps
        steps.drop_measurements()
        steps.update_begins(optimizer)
        steps.gradients_ready(optimizer)
        steps.update_ends(optimizer)

    def _kinds_for(self, tape: GraphTape) -> Collection[str]:
        steps = self.context.steps
        if tape.actions_until_update not in (None, len(tape.actions)):
            return _KINDS_IN_GRAPHS  # The rest may be the next step's, which has no settings yet.
        return () if steps.is_idle else steps.interval().kinds

    def _play_back(self, tape: GraphTape) -> None:
        messages = self.context.messages
        for action in tape.actions:
            try:
                action()
            except Exception as error:
                messages.fault(_FAULT, error)
        with messages.guard(_FAULT):
            tape.collect_replay()
        if tape.updates:
            messages.raise_fault()
