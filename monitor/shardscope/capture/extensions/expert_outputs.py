"""The kind ``expert_output``: each expert's rms, before the router's weights and without padding.

An adapter *taps* one or several modules of an expert layer for the parts of a call, such as the
outputs and the counts of tokens. Each part is condensed as it passes, and the last tap sums up.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch

from shardscope.adapters.descriptions import ExpertParts, ExpertTap
from shardscope.adapters.torch.dtensor_placements import is_partial, local_part
from shardscope.capture.activations.hooks import attach_hook
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.extensions.derived import DerivedSite
from shardscope.capture.modes.base import Read
from shardscope.capture.step.deferred import Deferred, StepResult, add_members
from shardscope.capture.step.state import Step
from shardscope.core import kinds
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks import compiled, members, private
from shardscope_hooks import fields as f
from shardscope_hooks.attachments import MethodHook, Removable
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.members import Part
from shardscope_hooks.tensors import Unmeasurable

_KINDS = (kinds.EXPERT_OUTPUT,)
_BYTES_PER_SUMS = 4096
# Ranks that repeat each other's tokens change no rms, so all of them count.
_MERGE_ALL_RANKS = ShardingInfo.of(Placement.SHARDED, Source.STRUCTURE)


class ExpertOutputs(Extension):
    """Hooks the taps, and is the adapters' ``ExpertListener``."""

    kinds = _KINDS
    needs_module_passes = True
    hooks_modules = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parts: dict[Part, list[torch.Tensor]] = {}
        self._problem: str | None = None
        self._handle = context.switch.register(self, _KINDS)
        self.trace_parts = functools.partial(_trace_parts, self._handle)

    def attach(self) -> Iterator[Removable]:
        context = self.context
        if not self.is_needed(context):  # configure() has turned the kind off again.
            return
        context.switch.kinds.update(_KINDS)
        yield from context.frameworks.attach_to_experts(self)
        for node, tap in context.model.expert_taps.items():
            if node.can_be_hooked and context.options.watches(context.name_of(tap.layer)):
                yield attach_hook(context, node, MethodHook(_Tap(self, tap).see_call))

    def pre_seal(self, step: Step) -> None:
        step.deferred.append(Deferred((), _count_tokens))

    def post_step(self, step: Step) -> None:
        self.forget_parts()

    def close(self, closing: Closing) -> None:
        self.forget_parts()

    def wants_parts(self) -> bool:
        context = self.context
        is_recomputed = private.in_backward() or context.loop.recomputed is not None
        is_evaluation = context.loop.is_evaluating or private.is_jit_tracing()
        return context.mode.may_measure(_KINDS) and not (is_recomputed or is_evaluation)

    def see_parts(self, parts: ExpertParts) -> None:
        try:
            with private.outside_dispatch_modes():
                for name, tensor in parts:
                    if is_partial(tensor):
                        raise Unmeasurable(f"its {name} are a partial sum")
                    condensed = members.condensed(Part(name), local_part(tensor))
                    self._parts.setdefault(Part(name), []).append(condensed)
        except Exception as error:
            self._problem = self.context.meter.reason_for(error)

    def forget_parts(self) -> None:
        self._parts, self._problem = {}, None

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        if call.event == compiled.ENTRY:
            self.forget_parts()
        elif self.wants_parts():
            self.see_parts([(call.name, call.tensor)])

    def take_parts(self) -> dict[Part, torch.Tensor]:
        """Take the parts of the call that has ended. Raises ``Unmeasurable``."""
        parts, problem = self._parts, self._problem
        self.forget_parts()
        if problem is not None:
            raise Unmeasurable(problem)
        return {part: torch.cat(pieces) for part, pieces in parts.items()}


def _trace_parts(handle: compiled.Handle, parts: ExpertParts, is_first: bool) -> None:
    if compiled.should_trace(handle, False):
        if is_first:
            compiled.trace_event(handle, compiled.ENTRY, True)
        for name, tensor in parts:
            compiled.trace_tensors(handle, [(name, tensor.detach())], True)


class _Tap:
    """The forward hook of one tapped module."""

    def __init__(self, outputs: ExpertOutputs, tap: ExpertTap) -> None:
        self._outputs = outputs
        self._context = context = outputs.context
        self._tap = tap
        self._site = DerivedSite.of_module(context, tap.layer)
        self._handle = context.switch.register(self, _KINDS, module_name=self._site.name)

    def see_call(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if output is None:
            return
        if torch.compiler.is_compiling():
            if compiled.should_trace(self._handle, False):
                self._outputs.trace_parts(self._tap.pick(args, kwargs, output), self._tap.is_first)
                if self._tap.is_last:
                    compiled.trace_event(self._handle, compiled.EXIT, True)
        elif self._outputs.wants_parts():
            with self._context.messages.guard("a hook failed"):
                if self._tap.is_first:
                    self._outputs.forget_parts()
                self._outputs.see_parts(self._tap.pick(args, kwargs, output))
                if self._tap.is_last:
                    self._sum_up()

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        if self._outputs.wants_parts():
            with self._context.messages.guard("a hook failed"):
                self._sum_up()

    def _sum_up(self) -> None:
        tap, local_experts = self._tap, [range(0)]

        def read() -> torch.Tensor:
            parts = self._outputs.take_parts()
            if Part.OUTPUTS not in parts:
                raise Unmeasurable(tap.why_unseen)
            local_experts[0] = tap.local_experts(members.count_experts(parts))
            return members.sums_by_expert(parts, len(local_experts[0]))

        self._context.mode.emit_copy(read, functools.partial(self._record, local_experts))
        self._outputs.forget_parts()

    def _record(self, local_experts: list[range], read: Read) -> None:
        site, tap = self._site, self._tap
        call = site.recorded_call(_KINDS, str(id(self)))
        if call is None:
            return
        sharding = tap.sharding | _MERGE_ALL_RANKS
        row = site.row(kinds.EXPERT_OUTPUT, site.name, None, sharding, tap.experts)
        try:
            with private.outside_dispatch_modes(), torch.no_grad():
                sums = HostCopy(read())
            work = add_members(row, call.origin, sums, first=local_experts[0].start)
            call.interval.defer(work, _BYTES_PER_SUMS)
        except Exception as error:
            self._context.meter.miss(call.interval, call.label(row), error)


def _count_tokens(result: StepResult) -> None:
    """Give each row elements. Its statistics come only once all ranks' experts are together."""
    for row, experts in result.members.items():
        if result.specs[row].kind == kinds.EXPERT_OUTPUT:
            result.table[f.COUNT][row] = experts[f.COUNT].sum()
