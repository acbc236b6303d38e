"""The module hooks: what runs each time a watched module is called."""

from __future__ import annotations

import enum
import sys
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from shardscope_hooks import compiled, private
from shardscope_hooks.attachments import Hook
from shardscope_hooks.clock import Clock
from shardscope_hooks.gradients import Gradients
from shardscope_hooks.lineage import Lineage
from shardscope_hooks.outputs import Found, first_input, output_tensors
from shardscope_hooks.recorder import Recorder

RowPair = tuple[int | None, int | None]
"""The rows of a tensor and of its gradient. None where that kind is not wanted."""


class Role(enum.Enum):
    """What a tensor is to the search for sharded ones."""

    COLUMN_OUTPUT = enum.auto()
    ROW_INPUT = enum.auto()
    WHOLE = enum.auto()
    UNKNOWN = enum.auto()


class Site(Protocol):
    """A place where tensors pass: a module's input, its output, or a name that the user chose."""

    def rows(self, suffix: str, call: int, tensor: torch.Tensor, position: int) -> RowPair:
        """The rows for a tensor that is seen here for the first time."""

    def role(self, tensor: torch.Tensor) -> Role:
        """The role of the first tensor that passes here."""


@dataclass(eq=False)
class Context:
    """What the probes of one model chunk share."""

    root: torch.nn.Module
    clock: Clock
    recorder: Recorder
    gradients: Gradients
    lineage: Lineage | None
    """None without tensor parallelism."""
    on_call: Callable[[], None]
    """Called for each training pass through the root, on unmeasured steps too."""
    paused: bool = field(default=False, init=False)


class Probe(Hook):
    """Records the tensors that pass one site, and arranges for their gradients."""

    __slots__ = ("_epoch", "_first_place", "_role", "_rows", "_shared", "context", "handle", "site")

    def __init__(self, context: Context, site: Site) -> None:
        self.context = context
        self.site = site
        self.handle = compiled.register(self)
        self._rows: dict[tuple[str, int], RowPair] = {}
        self._role: Role | None = None
        self._first_place: tuple[str, int, bool] | None = None
        self._epoch = 0
        self._shared = False

    def see(self, found: Found, *, owns_base: bool = False) -> None:
        """Handle one call's tensors. Under ``torch.compile``, leave operators that will."""
        if torch.compiler.is_compiling():
            compiled.trace(self.handle, found, owns_base=owns_base)
            return
        context = self.context
        if context.paused or torch.jit.is_tracing():  # type: ignore[attr-defined,no-untyped-call]
            return
        # A checkpoint's replay has been measured already, but in the reentrant mode it is the
        # replayed tensors that get the gradients.
        replay = private.in_backward()
        try:
            call = 0
            if found and context.lineage is not None:
                self._role = self._role or self.site.role(found[0][1])
                call = self._call_number(context.lineage, replay)
            for suffix, tensor in found:
                row, gradient_row = self._see(suffix, tensor, replay, call)
                if not tensor.requires_grad or private.in_functional_transform():
                    continue
                if gradient_row is not None:
                    microbatch = None if replay else context.clock.microbatch
                    context.gradients.watch(gradient_row, tensor, context.clock, microbatch)
                if context.lineage is not None:
                    self._follow(context.lineage, suffix, tensor, row, gradient_row)
        except Exception as error:
            context.recorder.rows.fault(error)

    def run_compiled(self, sighting: compiled.Sighting) -> None:
        """The body of the operators that :meth:`see` left in a compiled graph."""
        context, (tensor, suffix, layout, is_gradient, _) = self.context, sighting
        if not context.recorder.active or context.paused:
            return
        try:
            if is_gradient:
                _, row = self._rows_for(suffix, 0, tensor)
                if row is not None:
                    context.recorder.record(row, tensor, context.clock.backward_time(None))
            else:
                row, _ = self._see(suffix, tensor, private.in_backward(), 0)
            if layout and row is not None:
                context.recorder.rows.declare_compiled(row, layout)
        except Exception as error:
            context.recorder.rows.fault(error)

    def _wanted(self, module: torch.nn.Module) -> bool:
        # Compiled code must not depend on whether the step is measured, or it would recompile.
        if not (torch.compiler.is_compiling() or self.context.recorder.active):
            return False
        # A frozen part in eval mode counts, and so does a part trained inside a frozen whole.
        return self.context.root.training or (module.training and torch.is_grad_enabled())

    def _see(self, suffix: str, tensor: torch.Tensor, replay: bool, call: int) -> RowPair:
        time = 0 if replay else self.context.clock.forward_time()
        rows = self._rows_for(suffix, call, tensor)
        if rows[0] is not None and not replay:
            self.context.recorder.record(rows[0], tensor, time)
        return rows

    def _call_number(self, lineage: Lineage, replay: bool) -> int:
        """A module that is used in several places may be sharded in only some of them. So each
        place gets rows of its own, under a number that all ranks and all replays arrive at.
        """
        if self._role is not Role.UNKNOWN:
            lineage.after_column = self._role is Role.COLUMN_OUTPUT
            return 0
        frame = sys._getframe(3)
        while frame.f_back and frame.f_globals.get("__name__") == "torch.nn.modules.module":
            frame = frame.f_back
        place = (frame.f_code.co_name, frame.f_lineno, lineage.after_column)
        self._first_place = self._first_place or place
        if not replay:
            self._shared |= self._epoch == self.context.clock.epoch
            self._epoch = self.context.clock.epoch
        elsewhere = self._shared and place != self._first_place
        return zlib.crc32(repr(place).encode()) if elsewhere else 0

    def _rows_for(self, suffix: str, call: int, tensor: torch.Tensor) -> RowPair:
        rows = self._rows.get((suffix, call))
        if rows is None:
            position = self.context.clock.position
            rows = self._rows[suffix, call] = self.site.rows(suffix, call, tensor, position)
        return rows

    def _follow(
        self, lineage: Lineage, suffix: str, tensor: torch.Tensor, *rows: int | None
    ) -> None:
        role = Role.UNKNOWN if suffix else self._role
        if role is Role.COLUMN_OUTPUT:
            lineage.column_output(self, tensor)
        elif role is Role.WHOLE:
            lineage.boundary(tensor)
        elif lineage.open and role is Role.ROW_INPUT:
            lineage.row_input(tensor)
        elif lineage.open:
            for row in rows:
                if row is not None:
                    lineage.candidate(row, tensor)


class OutputProbe(Probe):
    """A forward hook."""

    __slots__ = ()

    def __call__(self, *call: Any) -> None:
        if self._wanted(call[0]):
            self.see(output_tensors(call[2]), owns_base=type(call[0]) is torch.nn.Linear)


class InputProbe(Probe):
    """A forward pre-hook that is given keyword arguments."""

    __slots__ = ()

    def __call__(self, *call: Any) -> None:
        if self._wanted(call[0]):
            self.see(first_input(call[1], call[2]))


class RootProbe(Hook):
    """A forward pre-hook on a chunk, where each microbatch begins."""

    __slots__ = ("context", "handle")

    def __init__(self, context: Context) -> None:
        self.context = context
        self.handle = compiled.register(self)

    def __call__(self, *call: Any) -> None:
        if not self.context.root.training:
            return
        if torch.compiler.is_compiling():
            compiled.trace_entry(self.handle, torch.is_grad_enabled())
        else:
            self._enter(torch.is_grad_enabled())

    def run_compiled(self, sighting: compiled.Sighting) -> None:
        self._enter(with_graph=sighting.with_graph)

    def _enter(self, with_graph: bool) -> None:
        context = self.context
        if context.paused or private.in_backward():
            return
        try:
            context.clock.enter_root()
            if context.lineage is not None:
                context.lineage.forget_graph()
                context.lineage.after_column = False
            if with_graph:
                context.on_call()
        except Exception as error:
            context.recorder.rows.fault(error)
