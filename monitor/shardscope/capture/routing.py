"""Count the tokens that each router sends to each expert, and take its balancing bias.

Counts go to the host whole, since their statistics can be taken only of the whole step's sum. The
router's scores are measured in their place, as evidence of which ranks route the same tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardscope.adapters.descriptions import Router
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.derived import DerivedSite
from shardscope.capture.step import RoutedTokens
from shardscope.capture.tape import NO_KERNEL
from shardscope.core import kinds
from shardscope.core.placement import Copies, Placement, ShardingInfo, Source
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks.attachments import Hook
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.graph_buffers import Captured
from shardscope_hooks.outputs import output_tensors
from shardscope_hooks.tensors import Unmeasurable

_LOAD = (kinds.EXPERT_LOAD,)
_CHOICES, _SCORES = "choices", "scores"
_NOT_UNDERSTOOD = (
    "the router's choices cannot be read from what it returns; exclude= it, and pass them to"
    " monitor.observe(name, choices, experts=...)"
)

Read = Callable[[], torch.Tensor]
"""It gives a plain tensor, or raises ``Unmeasurable``."""


class RoutingProbe:
    """Records the calls of one router, in eager code or during the capture of a CUDA graph."""

    def __init__(
        self, site: DerivedSite, experts: int, sharding: ShardingInfo, whole_copy: Copies
    ) -> None:
        self.site = site
        self.experts = experts
        self.sharding = sharding
        self._context = site.context
        self._bias_sharding = ShardingInfo.of(Placement.REPLICATED, Source.STRUCTURE, whole_copy)

    def is_wanted(self) -> bool:
        """Whether a call may have to be recorded. It is asked before any tensor is touched."""
        steps = self._context.steps
        return (steps.tape is not None or not steps.is_idle) and not self.site.is_repeated()

    def see_scores(self, scores: torch.Tensor) -> None:
        """Call it first, since the row takes their dtype."""
        tape = self._context.steps.tape
        if tape is None:
            self._measure_scores(scores, scores)
        else:
            captured = self._context.meter.capture(tape, self.load_row(scores), scores)
            tape.actions.append(functools.partial(self._measure_scores, captured, None))

    def see_counts(self, count: Read) -> None:
        self._now_or_at_replays(self._add_counts, count)

    def see_bias(self, name: str, bias: torch.Tensor) -> None:
        def read() -> torch.Tensor:
            row = self._bias_row(name, bias)
            return self._context.meter.plain(row, bias)

        # With a tensor that only has the dtype, so that the tape keeps none of the user's.
        like = torch.empty(1, dtype=bias.dtype, device="cpu")
        self._now_or_at_replays(functools.partial(self._add_bias, name, like), read)

    def load_row(self, like: torch.Tensor | None = None) -> int:
        return self.site.row(kinds.EXPERT_LOAD, self.site.name, like, self.sharding, self.experts)

    def _bias_row(self, name: str, like: torch.Tensor) -> int:
        return self.site.row(kinds.ROUTER_BIAS, name, like, self._bias_sharding)

    def _measure_scores(self, scores: torch.Tensor | Captured, like: torch.Tensor | None) -> None:
        call = self.site.recorded_call(_LOAD, _SCORES)
        if call is not None:
            self._context.meter.measure(call.interval, call.label(self.load_row(like)), scores)

    def _add_counts(self, count: Read) -> None:
        call = self.site.recorded_call(_LOAD, _CHOICES)
        if call is None:
            return
        row = self.load_row()
        try:
            call.interval.routed.append(RoutedTokens(row, call.origin, _on_host(count)))
        except Exception as error:
            self._context.meter.miss(call.interval, call.label(row), error)

    def _add_bias(self, name: str, like: torch.Tensor, read: Read) -> None:
        """The first that a training pass uses, since a framework updates it before the step."""
        call = self.site.recorded_call((kinds.ROUTER_BIAS,), name)
        if call is None:
            return
        row = self._bias_row(name, like)
        try:
            if row not in call.interval.router_biases:
                call.interval.router_biases[row] = _on_host(read)
        except Exception as error:
            self._context.meter.miss(call.interval, call.label(row), error)

    def _now_or_at_replays(self, add: Callable[[Read], None], read: Read) -> None:
        tape = self._context.steps.tape
        if tape is None:
            add(read)
            return
        try:
            if tape.buffer is None:
                raise Unmeasurable(NO_KERNEL)
            with private.outside_dispatch_modes(), torch.no_grad():
                kept = _Kept(tape.buffer.keep(read()))
        except Unmeasurable as error:
            kept = _Kept(None, str(error))
        tape.actions.append(functools.partial(add, kept.read))


class _Kept(NamedTuple):
    """Where each replay of a CUDA graph leaves a small tensor, or why none does."""

    place: torch.Tensor | None
    problem: str = ""

    def read(self) -> torch.Tensor:
        if self.place is None:
            raise Unmeasurable(self.problem)
        return self.place


def _on_host(read: Read) -> HostCopy:
    with private.outside_dispatch_modes(), torch.no_grad():
        if private.in_functional_transform():
            raise Unmeasurable(tensors.UNDER_TRANSFORM)
        return HostCopy(read())


class RouterHook(Hook):
    """A forward hook on a router that an adapter has described."""

    __slots__ = ("_bias_name", "_context", "_handle", "_probe", "_router")

    def __init__(self, probe: RoutingProbe, router: Router, bias_name: str | None) -> None:
        self._probe = probe
        self._router = router
        self._bias_name = bias_name
        self._context = probe.site.context
        self._handle = compiled.register(self, self._context.device)

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, output: Any = None, *_: Any
    ) -> None:
        if output is None:
            return
        if torch.compiler.is_compiling():
            self._trace(module, output)
        elif self._probe.is_wanted():
            with self._context.messages.guard("a hook failed"):
                scores = self._scores_in(output)
                if scores is not None:
                    self._probe.see_scores(scores)
                self._see_choices(None if scores is None else self._router.pick(output))

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        if not self._probe.is_wanted():
            return
        assert isinstance(call.tensor, torch.Tensor)
        meter = self._context.meter
        with self._context.messages.guard("a hook failed"):
            if call.name == _SCORES:
                self._probe.see_scores(call.tensor)
                if call.mesh_sizes:
                    sharding = meter.dtensors.describe_compiled(call)
                    meter.rows.confirm(self._probe.load_row(call.tensor), sharding)
            else:
                self._see_choices(call.tensor if call.name == _CHOICES else None)

    def _trace(self, module: Any, output: object) -> None:
        """They are counted outside the graph, and only at the steps that are measured."""
        is_training = self._probe.site.chunk.is_training(module)
        if not compiled.should_trace(is_training):
            return
        scores, choices = self._scores_in(output), self._router.pick(output)
        if scores is None or choices is None:
            compiled.trace_event(self._handle, compiled.EXIT, is_training)
        else:
            found = [(_SCORES, scores.detach()), (_CHOICES, choices.detach())]
            compiled.trace_tensors(self._handle, found, is_training)

    def _scores_in(self, output: object) -> torch.Tensor | None:
        """Those for all experts if there are any, since the chosen ones' may all be 1."""
        candidates = [tensor for _, tensor in output_tensors(output) if tensor.dim()]
        for tensor in candidates:
            if tensor.shape[-1] == self._router.experts:
                return tensor
        return candidates[0] if candidates else None

    def _see_choices(self, choices: torch.Tensor | None) -> None:
        def count() -> torch.Tensor:
            if choices is None:
                raise Unmeasurable(_NOT_UNDERSTOOD)
            return self._router.count(tensors.plain(local_part(choices)), self._router.experts)

        self._probe.see_counts(count)
        if self._router.bias is not None and self._bias_name is not None:
            owner, attribute = self._router.bias
            self._probe.see_bias(self._bias_name, getattr(owner.module, attribute))
