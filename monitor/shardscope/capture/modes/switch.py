"""Switch the hooks inside the model off at the steps that do not need them.

In eager code, even a hook that returns at once puts its module on torch's slow path. So the hooks
are taken off the modules after an update, unless the next step is expected to need them. Only the
*entrances* keep theirs: the roots, and the outermost modules that the loop calls without a root. A
call of an entrance opens the step, which puts the other hooks back if it is measured after all.

In compiled code, Dynamo's guards do not notice a hook that is put back. So once any hook has been
traced, all stay on. Each compiled function then has two graphs, with and without the monitor's
operators, and a guard asks the switch which of them to run.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterator

import torch

from shardscope import patches
from shardscope.adapters.base import all_nodes
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Node
from shardscope.capture.modes.regions import CallsInRegions, in_any_layer
from shardscope.capture.rows import RowRegistry
from shardscope.capture.step.loop import CallState
from shardscope.capture.step.moments import Moments
from shardscope.capture.step.state import Interval, Step, withhold_kinds
from shardscope.capture.step.tracker import StepTracker
from shardscope.core import kinds
from shardscope.core.messages import OLD_TORCH, Messages
from shardscope_hooks import attachments, compiled, private
from shardscope_hooks.attachments import MethodHook, Removable

_UNFORESEEN = (
    "the step was not expected to be measured, and the loop has called modules in a new way, so"
    " some may have run without their hooks"
)
_ROUNDING = (
    "compiled code may round differently at measured steps, where Inductor cannot fuse a watched"
    " tensor away"
)
_REMEMBERED_INTERVALS = 4


class HookSwitch(Moments):
    """One monitor's ``compiled.Switch``."""

    def __init__(
        self,
        frameworks: Frameworks,
        steps: StepTracker,
        rows: RowRegistry,
        device: torch.device,
        messages: Messages,
    ) -> None:
        self._frameworks = frameworks
        self._steps = steps
        self._rows = rows
        self._device = device
        self._messages = messages
        self.name = compiled.register_switch(self)
        self.kinds = {*kinds.FLOWING, *kinds.ATTENTION}
        """The kinds that need the hooks. An extension may add its own."""
        self._is_on = True
        self._holds = 0
        self._patches: list[Removable] = []
        """The patches of Dynamo, without which no hook may come off."""
        self._first_node = private.nodes_created()
        """The number of the first autograd node since the latest update."""

        # Eager code.
        self._off: list[Removable] = []
        """What has been done to the modules to switch their hooks off."""
        self._parts: set[Node] = set()
        """The modules that the loop has called outside the roots."""
        self._late_interval: Interval | None = None
        """The latest interval that needed the hooks, and found them off."""
        self._usual_lead = 0
        """How many autograd nodes the loop makes between an update and the next entrance."""
        self._has_unusual_lead = False
        """Whether it made others before the late interval. Those may be of a module's call."""

        # Compiled code.
        self.is_traced = False
        self.has_captured_graph = False
        """Either of these means that some code runs the hooks that it was built with, for good."""
        self._is_root_traced = False
        self._in_regions = CallsInRegions(rows, messages)
        self._earlier: collections.deque[tuple[range, bool]]
        self._earlier = collections.deque(maxlen=_REMEMBERED_INTERVALS)
        """The autograd nodes of each of the latest intervals, and whether the hooks were on."""

    def follow_interval(self) -> None:
        """Get ready for the ``every`` that has just been set."""
        self.put_back()
        if self._steps.counter.options.every != 1 and not self._patches:
            self._patches = patches.compiler(self._around_compile, self._around_search_for_hooks)

    def remove(self) -> None:
        self.put_back()
        while self._patches:
            self._patches.pop().remove()

    @contextlib.contextmanager
    def held_on(self) -> Iterator[None]:
        """Keep the hooks on for a block whose work serves later steps too, such as a capture."""
        self.put_back()
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    # The steps.

    def pre_interval(self, step: Step, interval: Interval) -> None:
        self._is_on = self._is_needed_for(interval.kinds)
        lead = private.nodes_created() - self._first_node
        if self._is_on and self._off:
            self._late_interval = interval
            self._has_unusual_lead = lead not in (0, self._usual_lead)
            self.put_back()
        elif self._is_on:
            self._usual_lead = lead

    def pre_seal(self, step: Step) -> None:
        self._in_regions.withhold_rows()
        passes = [forward for interval in step.intervals for forward in interval.forwards]
        nodes = [getattr(forward.site, "node", None) for forward in passes]
        new_parts = {node for node in nodes if node is not None} - self._parts
        self._parts |= new_parts
        may_lack_calls = self._has_unusual_lead or new_parts or not passes
        if self._late_interval in step.intervals and may_lack_calls:
            withhold_kinds(step.interval, self._rows, kinds.OF_TOKENS, _UNFORESEEN)

    def post_update(self, step: Step) -> None:
        if self._steps.open_step is None:
            self._late_interval = None
        if not private.in_backward():
            first_node, self._first_node = self._first_node, private.nodes_created()
            self._earlier.append((range(first_node, self._first_node), self._is_on))
        if self._patches and not (self._holds or self.is_traced):
            if self._is_needed_for(self._steps.expected_kinds()):
                self.put_back()
            elif not self._off:
                self._take_off()

    def _is_needed_for(self, due: frozenset[str]) -> bool:
        # Without a root's own hooks, only these see the passes, which the weights' kinds need too.
        if self._parts or self._is_root_traced:
            return bool(due)
        return not (self._steps.counter.has_stepped and self.kinds.isdisjoint(due))

    # The hooks on the modules.

    def put_back(self) -> None:
        while self._off:
            self._off.pop().remove()

    def _take_off(self) -> None:
        model, inner, entrances = self._frameworks.model, [], []
        for node in all_nodes(self._frameworks.chunks):
            module = node.reference()
            if module is None or node.parent is None:
                continue
            if node not in self._parts or not self._parts.isdisjoint(node.ancestors()):
                inner.append(module)
            elif node in model.without_hooks or node in model.without_pre_hooks:
                return
            else:
                entrances.append(module)
        self._off.append(attachments.TakenOff(inner))
        for module in entrances:
            self._off.append(attachments.attach_before(module, MethodHook(self._enter_part)))

    def _enter_part(self, module: torch.nn.Module | None, *_: object) -> None:
        if not self._steps.is_idle and module is not None and not private.in_backward():
            is_training = any(chunk.is_training(module) for chunk in self._frameworks.chunks)
            if not CallState.now(is_training).is_evaluation:
                self._open_interval()

    def _open_interval(self) -> None:
        try:
            self._steps.interval()
        except Exception as error:
            self._messages.fault("a hook failed", error)

    # Compiled code.

    def register(
        self, target: compiled.Target, serves: Collection[str] = (), *, module_name: str = ""
    ) -> compiled.Handle:
        """Make a target's handle. Once that is traced, the kinds that it ``serves`` need it."""
        pattern = in_any_layer(module_name)
        return compiled.register(target, self._device, self.name, tuple(serves), pattern)

    def note_traced(self, serves: Collection[str], is_root: bool) -> None:
        self.is_traced = True
        self._is_root_traced |= is_root
        self.kinds.update(serves)
        if not compiled.IS_SUPPORTED:
            self._messages.warn_for_run(OLD_TORCH)

    def note_in_region(self, name: str) -> None:
        if name:
            self._in_regions.add(name)

    def note_rounding(self) -> None:
        self._messages.add_to_start_up_line(_ROUNDING)

    def has_hooks_in_graphs(self) -> bool:
        """Whether compiled code or a CUDA graph holds the hooks, which then cannot be replaced."""
        return self.is_traced or self.has_captured_graph

    def is_on(self) -> bool:
        if self._holds:
            return True
        if self._steps.is_closed:
            return False
        # A checkpoint has to recompute with the graph that it ran, even after an update.
        node = private.running_node_number() if private.in_backward() else None
        for nodes, was_on in self._earlier if node is not None else ():
            if node in nodes:
                return was_on
        self._open_interval()
        return self._is_on

    def _around_compile(self, start: patches.Handler, *args: object) -> object:
        """Let Dynamo see the hooks. A graph that is traced without them is run at every step."""
        self.put_back()
        return start(*args)

    def _around_search_for_hooks(
        self, has_hooks: patches.Handler, module: torch.nn.Module, **options: bool
    ) -> bool:
        """Dynamo compiles one of torch's modules by itself if it has hooks. Ours do not count."""
        return bool(has_hooks(module, **options)) and not attachments.has_only_ours(module)
