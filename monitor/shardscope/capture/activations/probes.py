"""What is done with the tensors that pass a site, and with their gradients."""

from __future__ import annotations

import torch
from torch import nn

from shardscope.adapters.model import Chunk
from shardscope.capture.activations.sites import RowPair, Site, Sites
from shardscope.capture.context import Context
from shardscope.capture.meter import Measurable
from shardscope.capture.modes.base import Arguments
from shardscope.capture.step.deferred import Number
from shardscope.capture.step.loop import CallState, LoopTracker, UsualPass
from shardscope.capture.step.passes import ForwardPass
from shardscope.capture.step.state import Interval, Miss
from shardscope.core import kinds
from shardscope.core.patterns import ROOT
from shardscope_hooks import private
from shardscope_hooks.attachments import has_only_ours
from shardscope_hooks.buffers import Identity
from shardscope_hooks.clock import Clock
from shardscope_hooks.gradients import GradientHook
from shardscope_hooks.lineage import Role
from shardscope_hooks.outputs import Found, first_input

_SEVERAL_PASSES = "several backward passes reached it, and their sum is never formed"


class Probe:
    """Records the tensors that pass one site, and arranges for their gradients."""

    def __init__(self, sites: Sites, chunk: Chunk, site: Site) -> None:
        self.context = sites.context
        self.sites = sites
        self.chunk = chunk
        self.site = site
        self._rows: dict[tuple[str, int], RowPair] = {}
        """The rows of each tensor, by its suffix and the number of the call's place."""
        self._role: Role | None = None
        self.last_child: Probe | None = None
        """The probe of the module whose output this one returns, if it is an ``nn.Sequential``."""
        self._calls = self.context.loop.calls
        self._usual_rows: RowPair | None = None
        """The two rows of the site's first tensor, once :meth:`try_usual_call` can serve them."""

    def try_usual_call(self, tensor: torch.Tensor) -> bool:
        """Do what :meth:`see` would, for a call that is like the site's last, in a usual pass.

        This is the hot path, where each Python call counts. If it returns False, it did nothing.
        """
        usual, rows = self._calls.usual, self._usual_rows
        if usual is None or rows is None or private.running_backward() != -1:
            return False
        forward, clock = usual.forward, usual.clock
        value_row, gradient_row = rows
        assert value_row is not None and gradient_row is not None
        label = (value_row, forward.origin, clock.forward_start | clock.position + 1)
        # A tensor under a transform, a trace or a capture is not like the last.
        if forward.chunk != self.site.chunk or not usual.try_launch(label, tensor):
            return False
        clock.position += 1
        clock.calls += rows
        usual.interval.sites_in_roots.add(self.site)
        if tensor.requires_grad:
            hook = GradientProbe(self, forward, gradient_row, clock.microbatch, usual)
            hook.attach(tensor, usual.interval.leaf_hooks)
        return True

    def see(self, found: Found, module: nn.Module | None, arguments: Arguments | None) -> None:
        """Handle the tensors of one eager call."""
        context, site = self.context, self.site
        loop = context.loop
        if not found or loop.is_paused or private.is_jit_tracing():
            return
        if private.running_backward() != -1 or loop.recomputed is not None:
            self._see_recomputation(found, arguments)
            return
        if site.name == ROOT and loop.is_redirected:
            return

        # Outside a root, each call is a pass of its own.
        forward = loop.calls.root_pass
        if forward is None:
            state = CallState.now(self.chunk.is_training(module))
            forward = loop.begin_call(site, site.chunk, state)
            if forward is None:
                return
            _note_outputs(loop, forward, found)
        interval = context.steps.interval()
        if not interval.is_recorded:
            return

        sites = self.sites
        if sites.observers and arguments is not None and site.node is not None:
            for observer in sites.observers:
                observer.module_returned(site.node, arguments, found)
        clock = interval.clocks[site.chunk]
        if context.layout.may_have_pp and forward.is_training and not clock.has_seen_input:
            self._see_received(clock, found, arguments)
        call = 0 if sites.places is None else self.call_number(found, clock)
        for suffix, tensor in found:
            has_gradient = tensor.requires_grad
            rows = self._rows.get((suffix, call))
            if rows is None:
                rows = self.rows_of(suffix, tensor, call, arguments, has_gradient)
            identity = (
                None if self.last_child is None else self._childs_label(forward, clock, suffix)
            )
            self.record(interval, forward, rows, tensor, identity)
            if has_gradient:
                self._follow(interval, forward, suffix, tensor, rows, clock.microbatch)
        if forward.is_root and forward.chunk == site.chunk:
            self._allow_usual_calls(interval, forward, clock)

    def _allow_usual_calls(self, interval: Interval, forward: ForwardPass, clock: Clock) -> None:
        """Open the hot path to this site and this pass, if :meth:`see` has no more to do there."""
        context, sites, site = self.context, self.sites, self.site
        if sites.observers or sites.places or sites.lineage or site.kind != kinds.ACTIVATION:
            return
        rows = self.known_rows("")
        is_plain = None not in rows and context.rows.with_histogram.isdisjoint(rows)
        if is_plain and self.last_child is None and site.name != ROOT:
            self._usual_rows = rows
        awaits_input = context.layout.may_have_pp and not clock.has_seen_input
        is_usual = interval.kinds.issuperset(kinds.OUTPUTS) and not awaits_input
        if is_usual and self._calls.usual is None:
            self._calls.usual = UsualPass(
                interval, forward, clock, context.meter.recorder.try_launch
            )

    def _childs_label(self, forward: ForwardPass, clock: Clock, suffix: str) -> Identity:
        """The label of the last child's output, if nothing can have edited that since."""
        assert self.last_child is not None
        nodes = self.site.node, self.last_child.site.node
        module, child = (node.module for node in nodes if node is not None)
        if suffix or private.last_child(module) is not child:
            return None
        for called in (module, child):
            if not (private.returns_what_hooks_see(called) and has_only_ours(called)):
                return None
        return self.last_child.known_rows("").value, forward.origin, clock.latest_forward_time()

    def record(
        self,
        interval: Interval,
        forward: ForwardPass,
        rows: RowPair,
        tensor: Measurable,
        identity: Identity = None,
    ) -> None:
        """Measure one tensor of a forward pass."""
        site = self.site
        clock = interval.clocks[site.chunk]
        clock.calls += rows
        time = clock.forward_time()
        if forward.is_root:
            interval.sites_in_roots.add(site)
        row = rows.value
        if row is not None and site.kind in interval.kinds:
            if self.sites.observers and isinstance(tensor, torch.Tensor):
                for observer in self.sites.observers:
                    observer.tensor_measured(row, tensor)
            label = (row, forward.origin, time)
            self.context.meter.measure(interval, label, tensor, identity=identity)

    def marker(
        self,
        interval: Interval,
        forward: ForwardPass | None,
        rows: RowPair,
        microbatch: int | None,
    ) -> PassMarker | None:
        """Make the hook for a tensor's gradient, if it needs one."""
        site = self.site
        is_outside_root = forward is not None and not forward.is_root
        if not is_outside_root and site.kind == kinds.INPUT:
            forward = None  # The input of one pass may get its gradient from another.
        if rows.gradient is not None and site.gradient_kind in interval.kinds:
            return GradientProbe(self, forward, rows.gradient, microbatch)
        # The root's children are marked too, since its output may hold no tensor that can be found.
        if is_outside_root or (forward is not None and site.is_child_of_root):
            return PassMarker(self.context, forward)
        return None

    # Rows.

    def known_rows(self, suffix: str) -> RowPair:
        return self._rows.get((suffix, 0), RowPair())

    def rows_of(
        self,
        suffix: str,
        tensor: torch.Tensor,
        call: int,
        arguments: Arguments | None,
        has_gradient: bool,
    ) -> RowPair:
        """The rows of a tensor, which are added when it is first seen."""
        rows = self._rows.get((suffix, call))
        if rows is None:
            inputs = [] if arguments is None else first_input(*arguments)
            rows = self._rows[suffix, call] = self.sites.add_rows(
                self.site,
                suffix,
                tensor,
                inputs[0][1] if inputs else None,
                call=call,
                has_gradient=has_gradient,
            )
        return rows

    def find_rows_again(self) -> None:
        """Forget which tensors have rows, since the options that decide that have changed."""
        self._usual_rows = None
        self._rows.clear()

    def drop_unneeded_rows(self) -> None:
        """Stop measuring what was measured only as evidence, once that is in."""
        self._usual_rows = None
        for key, rows in self._rows.items():
            self._rows[key] = self.sites.still_needed(self.site, rows)

    def call_number(self, found: Found, clock: Clock | None) -> int:
        """Tell apart the places in which a module is used. A recomputation has no ``clock``."""
        places, site = self.sites.places, self.site
        if places is None:
            return 0
        if self._role is None:
            self._role = self.sites.describe(site, "", found[0][1]).role
        if clock is not None:
            places.note_forward(clock)
        number = 0
        if self._role is Role.UNKNOWN:
            number = places.number(site, site.name, is_recomputed=clock is None)
        if site.kind == kinds.ACTIVATION:
            places.note_return(site.name)
        return number

    # The less usual cases.

    def _see_received(self, clock: Clock, found: Found, arguments: Arguments | None) -> None:
        """Measure a microbatch's first input, which shows if a NaN came from an earlier stage."""
        if self.site.kind == kinds.INPUT:
            received = found
        else:
            received = [] if arguments is None else first_input(*arguments)
        for _, tensor in received:
            clock.has_seen_input = True
            is_overwritten = received is not found and tensor is found[0][1]
            if not is_overwritten:
                self.context.meter.measure_received(clock.latest_forward_time(), tensor)

    def _see_recomputation(self, found: Found, arguments: Arguments | None) -> None:
        """Hook a checkpoint's recomputed tensors, which get the gradients in the reentrant mode.

        Their values have been measured already.
        """
        interval, loop = self.context.steps.interval(), self.context.loop
        if not interval.is_recorded:
            return
        call = self.call_number(found, None)
        microbatch = None if loop.recomputed is None else loop.recomputed.microbatch
        for suffix, tensor in found:
            forward = loop.recomputed or loop.waiting.take_checkpointed(self.site, suffix)
            rows = self.rows_of(suffix, tensor, call, arguments, tensor.requires_grad)
            if self.sites.on_recomputed is not None and rows.value is not None:
                self.sites.on_recomputed(rows.value, tensor)
            if tensor.requires_grad:
                self._follow(interval, forward, suffix, tensor, rows, microbatch)

    def _follow(
        self,
        interval: Interval,
        forward: ForwardPass | None,
        suffix: str,
        tensor: torch.Tensor,
        rows: RowPair,
        microbatch: int | None,
    ) -> None:
        """Hook the gradient of a tensor that has one, and trace where the tensor comes from."""
        if private.in_functional_transform():
            return
        marker = self.marker(interval, forward, rows, microbatch)
        if marker is not None:
            marker.attach(tensor, interval.leaf_hooks)
        lineage = self.sites.lineage
        if lineage is not None and self._role is not None:
            role = Role.UNKNOWN if suffix else self._role
            lineage.follow(self.site, role, tensor, [row for row in rows if row is not None])


class RootProbe:
    """Begins and ends the forward passes of one chunk's root."""

    def __init__(self, context: Context, chunk: int) -> None:
        self.context = context
        self.chunk = chunk
        self._has_peers = context.view.grid.size > 1

    def enter(
        self, state: CallState, is_redirected: bool = False, arguments: Arguments | None = None
    ) -> None:
        if not private.in_backward():
            self.context.loop.enter_root(self.chunk, state, is_redirected, arguments)

    def leave(self, found: Found) -> None:
        context, loop = self.context, self.context.loop
        if private.in_backward():  # A checkpoint around the whole root is recomputing it.
            passes = [loop.waiting.take_checkpointed(self.chunk, suffix) for suffix, _ in found]
        else:
            ended = loop.leave_root()
            if ended is None:
                return
            _note_outputs(loop, ended, found)
            passes = [ended] * len(found)
        if self.follows_backward() and not private.in_functional_transform():
            for (_, tensor), forward in zip(found, passes, strict=True):
                if tensor.requires_grad and forward is not None:
                    PassMarker(context, forward).attach(tensor, context.steps.interval().leaf_hooks)

    def follows_backward(self) -> bool:
        # Ranks have to notice a step that one of them leaves out, whether or not it is measured.
        return self._has_peers or not self.context.steps.is_idle


class PassMarker(GradientHook):
    """A tensor hook that notes that a backward pass has reached a forward pass."""

    needs_values = False

    def __init__(self, context: Context, forward: ForwardPass | None) -> None:
        self._context = context
        self._forward = forward

    def on_gradient(self, gradient: Measurable, identity: Identity = None) -> None:
        self._context.loop.backward_pass(self._forward)

    def on_error(self, error: Exception) -> None:
        self._context.fault(error)


class GradientProbe(PassMarker):
    """A marker that also measures the gradient."""

    needs_values = True
    _origins: tuple[int, ...] = ()
    """The origins of the backward passes that have reached the tensor."""

    def __init__(
        self,
        probe: Probe,
        forward: ForwardPass | None,
        row: int,
        microbatch: int | None,
        usual: UsualPass | None = None,
    ) -> None:
        self._context = probe.context
        self._probe = probe
        self._forward = forward
        self._row = row
        self._microbatch = microbatch
        self._usual = usual

    def on_gradient(self, gradient: Measurable, identity: Identity = None) -> None:
        context, usual = self._context, self._usual
        running = context.loop.running_backward
        if usual is not None and usual.reached_by == running and not self._origins:
            # The hot path: an earlier gradient of the same two passes has done the bookkeeping.
            label = (self._row, usual.reached_by, usual.clock.backward_time(self._microbatch))
            is_plain = identity is None and type(gradient) is torch.Tensor
            if not (is_plain and usual.try_launch(label, gradient)):  # type: ignore[arg-type]
                context.meter.measure(usual.interval, label, gradient, identity=identity)
            self._origins = (usual.reached_by,)
            return

        # A leaf's hook also sees the gradients of later passes, which have hooks of their own.
        is_stale = self._origins and (self.is_on_leaf or context.loop.splits_backward)
        if is_stale or context.steps.is_idle:
            return
        origin = record_gradient(
            self._probe, self._row, gradient, self._forward, self._microbatch, identity
        )
        if origin is None:
            return
        if usual is not None and usual.interval is context.steps.interval():
            usual.reached_by = origin
        for earlier in self._origins:
            context.rows.set_reason(self._row, _SEVERAL_PASSES)
            context.steps.interval().misses.add(Miss(self._row, (earlier, origin)))
        self._origins += (origin,)


def record_gradient(
    probe: Probe,
    row: int,
    gradient: Measurable,
    forward: ForwardPass | None,
    microbatch: int | None,
    identity: Identity,
) -> int | None:
    """Measure a gradient if its kind is due, and then return the origin of its backward pass."""
    context, site = probe.context, probe.site
    interval, backward = context.loop.backward_pass(forward)
    if site.gradient_kind not in interval.kinds:
        return None
    if probe.sites.places is not None:
        probe.sites.places.note_gradient()
    time = interval.clocks[site.chunk].backward_time(microbatch)
    divisor: Number = 1.0
    if row in context.rows.with_histogram and isinstance(gradient, torch.Tensor):
        divisor = context.scaling.histogram_divisor(interval)
    context.meter.measure(interval, (row, backward.origin, time), gradient, divisor, identity)
    return backward.origin


def _note_outputs(loop: LoopTracker, forward: ForwardPass, found: Found) -> None:
    """Settle whether a backward pass can reach an eager pass that has these outputs."""
    forward.has_graph = any(tensor.requires_grad for _, tensor in found)
    if not forward.has_graph and private.in_function_forward():
        forward.has_graph = True  # A reentrant checkpoint builds the graph when it recomputes.
        for suffix, _ in found:
            loop.waiting.add_checkpointed(forward, suffix)
