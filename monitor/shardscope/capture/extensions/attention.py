"""Measure each attention call, under the name of the module that makes it.

A call is seen in torch's dispatcher, described by an adapter, or given to ``observe``. Hooks keep a
stack of the modules that are running, so that each call can be named.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from shardscope import patches
from shardscope.adapters.base import all_nodes
from shardscope.adapters.descriptions import AttentionModule
from shardscope.adapters.model import Node
from shardscope.capture.activations.hooks import attach_hook, attach_pre_hook, is_torch_leaf
from shardscope.capture.context import Closing, Context, Extension
from shardscope.capture.extensions.derived import DerivedSite, RecordedCall
from shardscope.capture.meter import Measurable
from shardscope.capture.modes.base import Read
from shardscope.capture.step.deferred import Deferred, StepResult, add_members
from shardscope.capture.step.state import Interval, Step
from shardscope.core import kinds
from shardscope.core.placement import ShardingInfo
from shardscope_hooks import compiled, private, private_compiler
from shardscope_hooks import fields as f
from shardscope_hooks.attachments import MethodHook, Removable
from shardscope_hooks.attention.arguments import SPLIT_SEQUENCE
from shardscope_hooks.attention.logits import Attention, Describe
from shardscope_hooks.attention.unfused import OBSERVE_LINE
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.members import sums_by_head
from shardscope_hooks.tensors import Unmeasurable

# A name never gives a module a value, only a reason if it has none.
_ATTENTION = re.compile(r"(attention|attn)$", re.IGNORECASE)
_BESIDE_ATTENTION = re.compile(r"(pre|post)_?(attention|attn)$", re.IGNORECASE)
_LINEAR_ATTENTION = re.compile(r"(linear|lightning)_?att|delta", re.IGNORECASE)

_NOT_SEEN = (
    "no attention call was seen in its module. Use scaled_dot_product_attention, which is seen"
    f" anywhere, or outside compiled code call {OBSERVE_LINE} before the softmax. A kernel that is"
    " called directly, such as flash_attn_func or flex_attention, is not seen"
)
_BYTES_PER_HEADS = 2048
_UNKNOWN_SINKS = "its softmax has sinks, which are applied after the attention call"


@dataclass
class _Frame:
    """One call of a module that has not returned yet."""

    module: _FollowedModule
    calls: int = 0
    """How many attention calls the module has made itself."""
    has_attention: bool = False
    """Whether the module, or one within it, has made any."""
    is_described: bool = False
    """Whether an adapter has described the attention, so that torch's operators are passed over."""


@dataclass
class _Call:
    """One attention call, and what its rows are named and split like."""

    site: DerivedSite
    name: str
    number: int
    """Its place among its module's calls."""
    sharding: ShardingInfo
    recorded: RecordedCall | None = None
    """Where its values go at this step. A replay sets that anew."""


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


class AttentionLogits(Extension):
    """The listener of torch's attention operator, and the adapters' ``AttentionListener``."""

    kinds = kinds.ATTENTION
    needs_module_passes = True
    hooks_modules = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._stack = _Stack()

    @property
    def _measured_kinds(self) -> Sequence[str]:
        """The logits are always measured, since the entropy's placement follows from theirs."""
        has_entropy = kinds.ATTENTION_ENTROPY in self.context.options.kinds
        return kinds.ATTENTION if has_entropy else [kinds.ATTENTION_LOGIT]

    def attach(self) -> Iterator[Removable]:
        if not self.is_needed(self.context):  # configure() has turned the kinds off again.
            patches.remove_attention_listener(self, may_be_in_kernel=False)
            return
        patches.add_attention_listener(self)
        yield from self.context.frameworks.attach_to_attention(self)
        for node in all_nodes(self.context.frameworks.chunks):
            if not node.can_be_hooked or is_torch_leaf(node.module):
                continue
            module = _FollowedModule(self, node)
            yield attach_pre_hook(self.context, node, MethodHook(module.enter))
            # A loop may call a root's children itself, and catch what they raise. Numbered blocks
            # go without the flag, with which they would no longer share a compiled graph.
            is_outermost = module.is_root or ("." not in node.name and not node.name.isdigit())
            leave = MethodHook(module.leave)
            yield attach_hook(self.context, node, leave, always_call=is_outermost)

    def pre_seal(self, step: Step) -> None:
        step.deferred.append(Deferred((), _drop_masked_queries))

    def post_step(self, step: Step) -> None:
        self._stack.frames.clear()  # An interrupt leaves a module without calling its hooks.

    def close(self, closing: Closing) -> None:
        patches.remove_attention_listener(self, may_be_in_kernel=closing.is_collected)

    # The modules that are running.

    def enter(self, module: _FollowedModule, describe: Describe | None = None) -> None:
        frames = self._stack.frames
        # A module that raises leaves its frame behind.
        if module.is_root:
            frames.clear()
        while any(frame.module is module for frame in frames):
            frames.pop()
        if not (frames and module.description.is_part_of_parent):
            frames.append(_Frame(module))
        if describe is not None:
            self.see_attention(describe)
            frames[-1].is_described |= not module.description.is_part_of_parent

    def leave(self, module: _FollowedModule, has_returned: bool) -> None:
        frames = self._stack.frames
        if not any(frame.module is module for frame in frames):
            return
        while frames[-1].module is not module:  # Those modules have raised.
            frames.pop()
        if has_returned and module.is_named_like_attention and not frames[-1].has_attention:
            self.see_attention(functools.partial(refuse, _NOT_SEEN))
        frames.pop()

    # The attention calls.

    def wants_operator(self) -> bool:
        self.context.switch.note_traced(kinds.ATTENTION, is_root=False)
        # Whether a call is an evaluation's shows only in the roots, which this graph may not hold.
        is_on = functools.partial(_is_training_and_on, weakref.ref(self))
        return private_compiler.guard_on(is_on, f"{self.context.switch.name} attention")

    def may_measure(self) -> bool:
        return bool(self._stack.frames) and self.context.mode.may_measure_live(kinds.ATTENTION)

    @contextlib.contextmanager
    def described(self, describe: Describe) -> Iterator[None]:
        frames = self._stack.frames
        if not frames or frames[-1].is_described:
            yield
            return
        frame = frames[-1]
        self.see_attention(describe)
        frame.is_described = True
        try:
            yield
        finally:
            frame.is_described = False

    def see_attention(self, describe: Describe) -> None:
        frames = self._stack.frames
        if frames and not any(frame.is_described for frame in frames):
            module = frames[-1].module
            self._emit(module.site, frames[-1], describe, module.description.sharding)

    def see_observed(self, site: DerivedSite, describe: Describe, sharding: ShardingInfo) -> None:
        """Take a call of ``observe``. The site is a module, running or not, or a user's name."""
        running = [frame for frame in self._stack.frames if frame.module.site.node is site.node]
        self._emit(site, running[-1] if running else None, describe, sharding)

    def _emit(
        self, site: DerivedSite, frame: _Frame | None, describe: Describe, sharding: ShardingInfo
    ) -> None:
        for enclosing in self._stack.frames:
            enclosing.has_attention = True
        number = 0
        if frame is not None:
            number = frame.calls
            frame.calls += 1
        name = f"{site.name}:{number}" if number else site.name
        options = self.context.options
        # include= does not apply to a user's names.
        is_watched = name not in options.exclude if site.node is None else options.watches(name)
        if site.is_recomputed() or not is_watched:
            return
        call = _Call(site, name, number, sharding)
        with_heads: dict[int, torch.Tensor] = {}
        derive = functools.partial(self._reduce, call, describe, with_heads)
        try:
            mode = self.context.mode
            mode.emit_derived(self._measured_kinds, derive, functools.partial(self._record, call))
            for row, per_query in with_heads.items():
                record = functools.partial(self._record_heads, call, row)
                mode.emit_copy(functools.partial(sums_by_head, per_query), record)
        except Exception as error:
            self.context.fault(error)

    def _reduce(
        self,
        call: _Call,
        describe: Describe,
        with_heads: dict[int, torch.Tensor],
        switches: Sequence[torch.Tensor],
    ) -> dict[int, torch.Tensor]:
        """Reduce a call's logits to a tensor for each of its rows that can have a value. Those
        whose heads are known also go into ``with_heads``.
        """
        context = self.context
        wanted = self._measured_kinds if switches else self._due_kinds(context.steps.interval())
        with private.outside_dispatch_modes():
            attention = describe()
            self._require_all_keys(attention, call.number)
            with_entropies = kinds.ATTENTION_ENTROPY in wanted and not attention.has_unknown_sinks
            results = context.meter.kernels.reduce_attention(
                attention, switches, with_entropies=with_entropies
            )
        by_row = {}
        for kind, values in zip(kinds.ATTENTION, results, strict=True):
            if kind in wanted:
                row = call.site.find_row(kind, call.name, attention.logits.source, call.sharding)
                context.meter.float64_rows.add(row)  # Masked queries are -inf, and are counted.
                if values is not None:
                    by_row[row] = values
                if values is not None and values.numel() and attention.knows_heads:
                    context.rows.expect_members(row, values.shape[1])
                    with_heads[row] = values
        return by_row

    def _record(self, call: _Call, reduce: Callable[[], Mapping[int, Measurable]]) -> None:
        context, caller, frames = self.context, call.site, self._stack.frames
        if caller.node is None and frames and context.loop.calls.root_pass is None:
            caller = frames[-1].module.site  # The call counts if that module's pass does.
        recorded = call.recorded = caller.recorded_call(kinds.ATTENTION, call.name)
        if recorded is None:
            return
        interval = recorded.interval
        by_row: Mapping[int, Measurable] = {}
        problem: Exception = Unmeasurable(_UNKNOWN_SINKS)
        try:
            by_row = reduce()
        except Exception as error:
            problem = error
        for kind in self._due_kinds(interval):
            row = call.site.row(kind, call.name, None, call.sharding)
            if row in by_row:
                context.meter.measure(interval, recorded.label(row), by_row[row])
            else:
                context.meter.miss(interval, recorded.label(row), problem)
        del problem  # Its traceback holds this frame, and the model's tensors.

    def _record_heads(self, call: _Call, row: int, read: Read) -> None:
        recorded = call.recorded
        if recorded is not None and self.context.rows.index[row].kind in recorded.interval.kinds:
            with contextlib.suppress(Unmeasurable), private.outside_dispatch_modes():
                work = add_members(row, recorded.origin, HostCopy(read()))
                recorded.interval.defer(work, _BYTES_PER_HEADS)

    def _due_kinds(self, interval: Interval) -> list[str]:
        return [kind for kind in self._measured_kinds if kind in interval.kinds]

    def _require_all_keys(self, attention: Attention, number: int) -> None:
        """Context-parallel ranks may gather the keys. Any other way, they attend to parts."""
        *_, queries, keys = attention.logits.shape
        cp = self.context.view.grid.cp
        if cp > 1 and (number or keys != cp * queries):
            raise Unmeasurable(SPLIT_SEQUENCE)


def _is_training_and_on(reference: weakref.ref[AttentionLogits]) -> bool:
    extension = reference()
    if extension is None:
        return False
    chunks = extension.context.frameworks.chunks
    is_training = torch.is_grad_enabled() or any(chunk.is_training(None) for chunk in chunks)
    return is_training and extension.context.switch.is_on()


def refuse(reason: str) -> Attention:
    """Stand in for the description of an attention that cannot be read."""
    raise Unmeasurable(reason)


def _drop_masked_queries(result: StepResult) -> None:
    """Drop the queries that see no key. They were measured as -inf, so as not to wait for a GPU."""
    table = result.table
    for row in np.flatnonzero(table[f.NEGINFS]).tolist():
        if result.specs[row].kind in kinds.ATTENTION:
            table[f.COUNT][row] -= table[f.NEGINFS][row]
            table[f.NEGINFS][row] = 0
            table[f.FIRST_NEGINF][row] = -np.inf


class _FollowedModule:
    """A module in which attention may run, and what its two hooks do."""

    def __init__(self, attention: AttentionLogits, node: Node) -> None:
        self._attention = attention
        self._context = context = attention.context
        self.site = DerivedSite.of_module(context, node)
        self.description = context.model.attention.get(node, AttentionModule())
        self.is_root = node.parent is None
        self.is_named_like_attention = _is_named_like_attention(node.module, self.site.name)
        self._handle = context.switch.register(self, module_name=self.site.name)

    def enter(self, module: nn.Module, args: Any, kwargs: Any, _: None) -> None:
        if torch.compiler.is_compiling():
            self._trace(compiled.ENTRY, module)
        elif self._is_followed():
            with self._context.messages.guard("a hook failed"):
                read = self.description.read
                self._attention.enter(self, None if read is None else read(module, args, kwargs))

    def leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.compiler.is_compiling():
            self._trace(compiled.EXIT, module)
        elif self._is_followed():
            self._attention.leave(self, has_returned=output is not None)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        if private.in_backward():
            return
        # Inductor may capture this event, and run the attention between two graphs. So the stack
        # is kept both now and at each replay.
        self._run_event(call.event, has_returned=True)
        at_replays = functools.partial(self._run_event, call.event, has_returned=False)
        self._context.mode.emit_live(lambda: None, on_replay=at_replays)

    def _run_event(self, event: int, has_returned: bool) -> None:
        if not self._is_followed():
            return
        if event == compiled.ENTRY:
            self._attention.enter(self)
        else:
            self._attention.leave(self, has_returned)

    def _trace(self, event: int, module: nn.Module) -> None:
        is_training = self.site.chunk.is_training(module)
        if compiled.should_trace(self._handle, is_training):
            compiled.trace_event(self._handle, event, is_training)

    def _is_followed(self) -> bool:
        if self._context.mode.is_idle():
            return False
        return not (private.in_backward() or private.is_jit_tracing())


def _is_named_like_attention(module: nn.Module, name: str) -> bool:
    """Whether a user would expect logits of a module. Linear attention has none."""
    class_name, key = type(module).__name__, name.rpartition(".")[2]
    if _LINEAR_ATTENTION.search(f"{class_name} {key}"):
        return False
    # Megatron's layers have a `cross_attention` that does nothing.
    has_children = next(module.children(), None) is not None
    names = [class_name, key] if has_children else [class_name]
    return any(_ATTENTION.search(name) and not _BESIDE_ATTENTION.search(name) for name in names)
