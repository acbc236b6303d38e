"""The mode during the capture of a CUDA graph.

During a capture nothing is computed, and during a replay no hook runs. So the tape puts each
kernel launch into the graph, and records what eager code would have told the open step. That is
played back after each replay, which makes a replayed pass a pass like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch
from torch import nn

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.activations.probes import PassMarker, Probe, RootProbe
from shardscope.capture.activations.sites import RowPair
from shardscope.capture.context import Context
from shardscope.capture.meter import Measurable
from shardscope.capture.modes.base import Action, Arguments, Derive, Mode, NotReplayable, Read
from shardscope.capture.step.deferred import Factor, Number, divisor_on_device
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.samples import GradientSamples
from shardscope.capture.weights.gradients import FoundGradients, WeightGradients
from shardscope.capture.weights.watched import NO_OPTIMIZER
from shardscope_hooks import compiled, private
from shardscope_hooks.attachments import Removable
from shardscope_hooks.buffers import Identity
from shardscope_hooks.compiled import CompiledCall
from shardscope_hooks.gradients import GradientHook
from shardscope_hooks.graph_buffers import Captured, GraphBuffer
from shardscope_hooks.outputs import Found
from shardscope_hooks.tensors import Unmeasurable

_NOT_MEASURED = Captured()
_NO_KERNEL = "it is computed in a CUDA graph, where only the Triton kernel can measure it"
_PARTIAL_SUM = "it is a partial sum, whose terms are not copied out of a CUDA graph"
_MAY_BE_UNSCALED = (
    "the CUDA graph edits it, and may divide grad_scale out of it; call monitor.capture_grads()"
    " before that"
)
_NO_OWNER = (
    "the update is in a CUDA graph, and it belongs to no optimizer that watch() was given; pass a"
    " list of all optimizers"
)


class GraphTape(Mode):
    """The events of one graph's capture."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.buffer: GraphBuffer | None = None
        """Where the graph's launches write. There is none if the kernel cannot be captured."""
        self.actions: list[Action] = []
        self.updates: list[OptimizerAdapter] = []
        """The optimizers that step in the graph, in order."""
        self.actions_until_update: int | None = None
        """How many actions had been recorded when the first of those steps ended."""
        self.has_backward = False
        self.samples: dict[OptimizerAdapter, GradientSamples] = {}
        """The gradients at the start of the capture, or at the end of its latest backward pass."""
        self._latest: tuple[Identity, Captured] = None, _NOT_MEASURED
        """The latest launch, and the identity and the kind of its tensor."""
        self._is_in_backward = False
        self._with_gradients: set[OptimizerAdapter] = set()
        """The optimizers whose gradients have been captured since the latest backward pass."""
        self._are_edited: dict[OptimizerAdapter, bool] = {}
        """Whether the graph edits each optimizer's gradients after its own backward pass."""
        self._histogram_divisor: tuple[list[Factor], Factor] | None = None

    def sample_gradients(self) -> None:
        optimizers = self._context.optimizers
        self.samples = {optimizer: GradientSamples(optimizer) for optimizer in optimizers}

    def collect_replay(self) -> None:
        """Take the measurements of the latest replay, before the next one overwrites them."""
        contents = None if self.buffer is None else self.buffer.to_host()
        if contents is not None:
            self._context.meter.recorder.add_filled(contents)

    def _later(self, action: Callable[..., None], *args: object) -> None:
        self.actions.append(functools.partial(action, *args))

    def _launch(
        self,
        row: int | None,
        tensor: torch.Tensor,
        divisor: Number = 1.0,
        identity: Identity = None,
    ) -> Captured:
        """Put a tensor's measurement into the graph. The result stands for it after a replay."""
        meter = self._context.meter
        if row is None:
            return _NOT_MEASURED
        if self.buffer is None or row in meter.rows.unreadable:
            return Captured(problem=_NO_KERNEL)
        kind = meter.rows.index[row].kind  # Each kind's launches are switched on their own.
        is_repeat = identity is not None and self._latest[0] == (identity, kind)
        if is_repeat and meter.may_share_reading(row, tensor):
            return self._latest[1]._replace(histograms=range(0))
        try:
            captured = self.buffer.measure(kind, meter.measurement((row, 0, 0), tensor, divisor))
        except Exception as error:
            return Captured(problem=meter.reason_for(error))
        self._latest = (identity, kind), captured
        return captured

    # Events of any kind.

    def is_idle(self) -> bool:
        return False  # Any later step may replay the graph.

    def may_measure_live(self, kinds: Collection[str]) -> bool:
        return False

    def may_measure(self, kinds: Collection[str]) -> bool:
        return True

    def emit(self, action: Action) -> None:
        self.actions.append(action)

    def emit_live(self, action: Action, on_replay: Action | None = None) -> None:
        if on_replay is not None:
            self.actions.append(on_replay)

    def emit_tensor(
        self,
        tensor: torch.Tensor,
        find_row: Callable[[torch.Tensor], int],
        record: Callable[[Measurable], None],
    ) -> None:
        self._later(record, self._launch(find_row(tensor), tensor))

    def emit_derived(
        self,
        kinds: Sequence[str],
        derive: Derive,
        record: Callable[[Callable[[], Mapping[int, Measurable]]], None],
    ) -> None:
        try:
            if self.buffer is None:
                raise Unmeasurable(_NO_KERNEL)
            derived = derive(self.buffer.switches(kinds))
            captured = {row: self._launch(row, tensor) for row, tensor in derived.items()}
            self._later(record, lambda: captured)
        except Exception as error:
            self._later(record, functools.partial(_refuse, self._context.meter.reason_for(error)))

    def emit_copy(self, read: Read, record: Callable[[Read], None]) -> None:
        try:
            if self.buffer is None:
                raise Unmeasurable(_NO_KERNEL)
            with private.outside_dispatch_modes(), torch.no_grad():
                kept = self.buffer.keep(read())
            self._later(record, lambda: kept)
        except Unmeasurable as error:
            self._later(record, functools.partial(_refuse, str(error)))

    def emit_operator(
        self,
        call: CompiledCall,
        find_row: Callable[[CompiledCall], int | None],
        record: Callable[[CompiledCall], None],
    ) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        if call.event == compiled.GRADIENT:
            captured = self.launch_for_gradient(find_row(call), call.tensor, call.identity)
        elif private.in_backward():  # A checkpoint's recomputation.
            return
        else:
            captured = self._launch(find_row(call), call.tensor, identity=call.identity)
        self._later(record, call._replace(tensor=captured))

    # Forward passes.

    def root_entered(
        self, root: RootProbe, state: CallState, is_redirected: bool, arguments: Arguments
    ) -> None:
        if not private.in_backward():
            self._later(root.enter, state)

    def root_returned(self, root: RootProbe, found: Found) -> None:
        if not private.in_backward():
            outputs = [tensor for _, tensor in found if tensor.requires_grad]
            relays = [_GradientRelay(self._context, tensor, None) for tensor in outputs]
            self._later(_replay_root_return, self._context, relays)

    def tensors_passed(
        self, probe: Probe, found: Found, module: nn.Module | None, arguments: Arguments | None
    ) -> None:
        state = CallState.now(probe.chunk.is_training(module))
        if not found or state.is_evaluation:
            return
        is_recomputed = private.in_backward()
        call = probe.call_number(found, None)
        tensors = []
        for suffix, tensor in found:
            rows = probe.rows_of(suffix, tensor, call, arguments, tensor.requires_grad)
            value = self._launch(None if is_recomputed else rows.value, tensor)
            relay = None
            if tensor.requires_grad and not private.in_functional_transform():
                relay = _GradientRelay(self._context, tensor, rows.gradient)
            tensors.append(_CapturedTensor(rows, value, relay))
        self._later(_replay_call, probe, state, is_recomputed, tensors)

    # Backward passes.

    def launch_for_gradient(
        self, row: int | None, gradient: torch.Tensor, identity: Identity
    ) -> Captured:
        """Put the measurement of an activation's gradient into the graph."""
        if not self._is_in_backward:
            self._begin_backward()
        if row not in self._context.rows.with_histogram:
            return self._launch(row, gradient, identity=identity)
        if self._histogram_divisor is None:
            self._histogram_divisor = self._context.scaling.expected_divisor()
            self._later(self._note_histogram_divisor, *self._histogram_divisor)
        with private.outside_dispatch_modes():
            return self._launch(row, gradient, divisor_on_device(*self._histogram_divisor))

    def _note_histogram_divisor(self, factors: list[Factor], over: Factor) -> None:
        context = self._context
        if not context.steps.is_idle:
            context.scaling.note_binned(context.steps.interval(), factors, over)

    def _begin_backward(self) -> None:
        self._is_in_backward = self.has_backward = True
        self._with_gradients.clear()
        is_full = private.in_full_backward()
        # A replay overwrites the gradients that are None now, and repeats any clearing in place.
        cleared = []
        if is_full and not self._context.model.hides_gradients:
            for optimizer, samples in self.samples.items():
                if not GradientSamples(optimizer) or samples.have_been_written():
                    cleared.append(optimizer)
        self._later(self._replay_backward_start, is_full, cleared)
        private.after_backward(self._end_backward)

    def _end_backward(self) -> None:
        if self._context.mode is self:  # Otherwise the graph is only a part of that pass.
            self._is_in_backward = False
            self._later(self._replay_backward_end)
            with self._context.messages.guard("a hook failed"):
                self.sample_gradients()

    def _replay_backward_start(self, is_full: bool, cleared: list[OptimizerAdapter]) -> None:
        context = self._context
        if not private.in_backward():  # Otherwise the replay is a part of an eager pass.
            context.ledger.note_cleared(cleared)
            context.loop.begin_backward(is_full)
            context.steps.interval().has_unhooked_backward = True

    def _replay_backward_end(self) -> None:
        if not private.in_backward():
            self._context.loop.end_backward()

    # Updates. A graph with one is followed like a step with a closure. The update begins before
    # the replay, which is when the weights are measured, and ends after it. Only the gradients
    # have to be measured inside the graph.

    def gradients_requested(self, gradients: WeightGradients) -> None:
        self._capture_weight_gradients(self._context.optimizers)

    def update_begins(self, optimizer: OptimizerAdapter) -> None:
        pass

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        self._capture_weight_gradients([optimizer])
        self._later(self._context.steps.gradients_ready, optimizer)

    def update_ends(self, optimizer: OptimizerAdapter) -> None:
        self.updates.append(optimizer)
        self._later(self._replay_update_end, optimizer)
        if self.actions_until_update is None:
            self.actions_until_update = len(self.actions)

    def _replay_update_end(self, optimizer: OptimizerAdapter) -> None:
        self.collect_replay()
        self._context.steps.update_ends(optimizer)

    def _capture_weight_gradients(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        context = self._context
        gradients = context.extension(WeightGradients)
        with context.messages.guard("the gradients in a CUDA graph cannot be measured"):
            owned = context.weights.find_owners()
            scale = context.scaling.loss_factors(optimizers[0])
            for owner in (*optimizers, NO_OPTIMIZER):
                if owner in self._with_gradients:
                    continue
                samples = self.samples.get(owner) if self.has_backward else None
                self._are_edited[owner] = samples is not None and samples.have_been_written()
                found = FoundGradients([], [], {})
                if gradients.is_ever_measured:
                    found = gradients.find(owned[owner], owner)
                for by_row, factors in ((found.scaled, scale), (found.unscaled, [])):
                    divisor = gradients.histogram_divisor(factors)
                    for place, (row, gradient) in enumerate(by_row):
                        by_row[place] = row, self._launch_for_weight(row, gradient, owner, divisor)
                self._with_gradients.add(owner)
                self._later(gradients.take_measured, owner, found)

    def _launch_for_weight(
        self, row: int, gradient: Measurable, owner: OptimizerAdapter, divisor: Number
    ) -> Captured:
        assert isinstance(gradient, torch.Tensor)
        if row in self._context.rows.partial:
            return Captured(problem=_PARTIAL_SUM)
        if owner is NO_OPTIMIZER:
            return Captured(problem=_NO_OWNER)
        if self._context.scaling.may_be_divided_by_hand and self._are_edited[owner]:
            return Captured(problem=_MAY_BE_UNSCALED)
        return self._launch(row, gradient, divisor)


class _GradientRelay(GradientHook):
    """A hook that links a captured forward pass to its captured backward pass.

    Each replay of the forward pass sets ``marker``, and the next replay of the backward pass, which
    may be in another graph, calls that.
    """

    def __init__(self, context: Context, tensor: torch.Tensor, row: int | None) -> None:
        self.needs_values = row is not None
        self._context = context
        self._row = row
        self.marker: PassMarker | None = None
        self._leaf_hooks: list[Removable] = []
        self.attach(tensor, self._leaf_hooks)

    def on_gradient(self, gradient: torch.Tensor, identity: Identity = None) -> None:
        while self._leaf_hooks:  # A leaf may go on to be the input of other graphs.
            self._leaf_hooks.pop().remove()
        tape = self._context.mode
        if isinstance(tape, GraphTape):
            captured = tape.launch_for_gradient(self._row, gradient, identity)
            tape.emit(functools.partial(self._replay, captured))

    def on_error(self, error: Exception) -> None:
        self._context.fault(error)

    def _replay(self, gradient: Captured) -> None:
        if self.marker is not None:
            self.marker.on_gradient(gradient)


@dataclass(slots=True)
class _CapturedTensor:
    rows: RowPair
    value: Captured
    relay: _GradientRelay | None


def _replay_call(
    probe: Probe, state: CallState, is_recomputed: bool, tensors: list[_CapturedTensor]
) -> None:
    """Do after a replay what :meth:`Probe.see` does in eager code."""
    context, site = probe.context, probe.site
    for tensor in tensors:
        if tensor.relay is not None:
            tensor.relay.marker = None
    if context.steps.is_idle:
        return
    forward = None
    if not (is_recomputed or private.in_backward()):
        forward = context.loop.calls.root_pass
        if forward is None:
            forward = context.loop.begin_call(site, site.chunk, state)
            if forward is None:
                return
            forward.has_graph = any(tensor.relay is not None for tensor in tensors)
    interval = context.steps.interval()
    if not interval.is_recorded:
        return
    clock = interval.clocks[site.chunk]
    for tensor in tensors:
        if forward is not None:
            probe.record(interval, forward, tensor.rows, tensor.value)
        if tensor.relay is not None:
            microbatch = None if forward is None else clock.microbatch
            tensor.relay.marker = probe.marker(interval, forward, tensor.rows, microbatch)


def _replay_root_return(context: Context, relays: list[_GradientRelay]) -> None:
    forward = None if private.in_backward() else context.loop.leave_root()
    if forward is not None:
        forward.has_graph = bool(relays)
        for relay in relays:
            relay.marker = PassMarker(context, forward)


def _refuse(reason: str) -> NoReturn:
    raise NotReplayable(reason)
