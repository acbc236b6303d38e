"""Measure each attention call, under the name of the module that makes it.

The calls are seen in torch's dispatcher, or described by an adapter. Hooks keep a stack of the
modules that are running, so that each call can be named.
"""

from __future__ import annotations

import contextlib
import functools
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from shardscope.adapters.descriptions import AttentionModule
from shardscope.capture.derived import DerivedSite, RecordedCall
from shardscope.capture.probe_context import ProbeContext
from shardscope.core import kinds
from shardscope.core.placement import ShardingInfo
from shardscope.options import Options
from shardscope_hooks import private
from shardscope_hooks.attention.arguments import SPLIT_SEQUENCE
from shardscope_hooks.attention.logits import Attention, Describe
from shardscope_hooks.attention.reduction import reduce_logits
from shardscope_hooks.attention.unfused import OBSERVE_LINE
from shardscope_hooks.tensors import Unmeasurable

_ATTENTION = re.compile(r"(attention|attn)$", re.IGNORECASE)
_BESIDE_ATTENTION = re.compile(r"(pre|post)_?(attention|attn)$", re.IGNORECASE)
_LINEAR_ATTENTION = re.compile(r"(linear|lightning)_?att|delta", re.IGNORECASE)
"""It has no logits."""

_NOT_SEEN = (
    "no attention call was seen in its module. Use scaled_dot_product_attention, which is seen"
    f" anywhere, or outside compiled code call {OBSERVE_LINE} before the softmax. A kernel that is"
    " called directly, such as flash_attn_func or flex_attention, is not seen"
)
_IN_CUDA_GRAPH = "it is in a CUDA graph, whose replays would compute the logits at every step"
_UNKNOWN_SINKS = "its softmax has sinks, which are applied after the attention call"


def may_attend(module: nn.Module) -> bool:
    """False for torch's own leaves. What an ``nn.Softmax`` does is its parent's business."""
    is_torchs = type(module).__module__.startswith("torch.nn.modules.")
    return not is_torchs or next(module.children(), None) is not None


class FollowedModule:
    """What is known of a module before it runs."""

    def __init__(self, site: DerivedSite, description: AttentionModule) -> None:
        assert site.node is not None
        self.site = site
        self.description = description
        self.is_root = site.node.parent is None
        class_name, key = type(site.node.module).__name__, site.name.rpartition(".")[2]
        # Megatron's layers have a `cross_attention` that does nothing.
        has_parts = next(site.node.module.children(), None) is not None
        names = [class_name, key] if has_parts else [class_name]
        is_attention = any(
            _ATTENTION.search(name) and not _BESIDE_ATTENTION.search(name) for name in names
        )
        is_linear = is_attention and bool(_LINEAR_ATTENTION.search(f"{class_name} {key}"))
        self.has_logits = is_attention and not is_linear


@dataclass
class _Frame:
    """One call of a module that has not returned yet."""

    module: FollowedModule
    calls: int = 0
    """The attention calls that it has made itself."""
    has_attention: bool = False
    """Whether it or a module within it has made any."""
    is_described: bool = False
    """Whether an adapter has described its attention, so that operators are passed over."""


class _Stack(threading.local):
    def __init__(self) -> None:
        self.frames: list[_Frame] = []


class AttentionProbe:
    """Implements :class:`shardscope_hooks.attention.operators.Listener` and
    :class:`shardscope.adapters.base.AttentionListener`.
    """

    def __init__(self, context: ProbeContext, options: Options, cp: int) -> None:
        self.context = context
        self._options = options
        self._cp = cp
        self._stack = _Stack()
        # The entropy's placement follows from the logits'.
        self._kinds = [kinds.ATTENTION_LOGIT]
        if kinds.ATTENTION_ENTROPY in options.kinds:
            self._kinds.append(kinds.ATTENTION_ENTROPY)

    # The modules' hooks.

    def enter(self, module: FollowedModule, describe: Describe | None = None) -> None:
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

    def leave(self, module: FollowedModule, has_returned: bool) -> None:
        frames = self._stack.frames
        if not any(frame.module is module for frame in frames):
            return
        while frames[-1].module is not module:  # Those have raised.
            frames.pop()
        if has_returned and module.has_logits and not frames[-1].has_attention:
            self.see_attention(_not_seen)
        frames.pop()

    def forget_calls(self) -> None:
        """An interrupt leaves a module without calling its hooks."""
        self._stack.frames.clear()

    # The attention calls.

    def may_measure(self) -> bool:
        frames, steps = self._stack.frames, self.context.steps
        if not frames or steps.is_idle or steps.tape is not None:
            return False
        step = steps.open_step
        if step is None or step.intervals[-1].is_closed:  # The call itself will open an interval.
            return True
        return not step.intervals[-1].kinds.isdisjoint(kinds.ATTENTION)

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
            self._see(module.site, frames[-1], describe, module.description.sharding)

    def see_observed(self, site: DerivedSite, describe: Describe, sharding: ShardingInfo) -> None:
        """Take a call of ``observe``. The site is a module, running or not, or a user's name."""
        running = [frame for frame in self._stack.frames if frame.module.site.node is site.node]
        self._see(site, running[-1] if running else None, describe, sharding)

    def _see(
        self, site: DerivedSite, frame: _Frame | None, describe: Describe, sharding: ShardingInfo
    ) -> None:
        for enclosing in self._stack.frames:
            enclosing.has_attention = True
        number = 0
        if frame is not None:
            number = frame.calls
            frame.calls += 1
        record = functools.partial(self._record, site, number, sharding)
        tape = self.context.steps.tape
        try:
            if tape is None:
                record(describe)
            elif not site.is_repeated():
                tape.actions.append(functools.partial(record, _in_cuda_graph))
        except Exception as error:
            self.context.fault(error)

    def _record(
        self, site: DerivedSite, number: int, sharding: ShardingInfo, describe: Describe
    ) -> None:
        name = f"{site.name}:{number}" if number else site.name
        caller, frames = site, self._stack.frames
        if site.node is None:  # include= does not apply to a user's names.
            is_watched = name not in self._options.exclude
            if frames and self.context.loop.calls.root_pass is None:
                caller = frames[-1].module.site  # The call counts if that module's pass does.
        else:
            is_watched = self._options.watches(name)
        call = caller.recorded_call(kinds.ATTENTION, name) if is_watched else None
        if call is None:
            return
        due = [kind for kind in self._kinds if kind in call.interval.kinds]
        try:
            with private.outside_dispatch_modes():
                attention = describe()
                self._require_all_keys(attention, number)
                self._measure(site, name, call, due, attention, sharding)
        except Exception as error:
            for kind in due:
                row = site.row(kind, name, None, sharding)
                self.context.meter.miss(call.interval, call.label(row), error)

    def _require_all_keys(self, attention: Attention, number: int) -> None:
        """Context-parallel ranks may gather the keys. Any other way, they attend to parts."""
        *_, queries, keys = attention.logits.shape
        if self._cp > 1 and (number or keys != self._cp * queries):
            raise Unmeasurable(SPLIT_SEQUENCE)

    def _measure(
        self,
        site: DerivedSite,
        name: str,
        call: RecordedCall,
        due: list[str],
        attention: Attention,
        sharding: ShardingInfo,
    ) -> None:
        meter = self.context.meter
        with_entropies = kinds.ATTENTION_ENTROPY in due and not attention.has_unknown_sinks
        results = reduce_logits(attention, with_entropies=with_entropies)
        for kind, values in zip(kinds.ATTENTION, results, strict=True):
            if kind not in due:
                continue
            row = site.row(kind, name, attention.logits.source, sharding)
            if values is None:
                meter.miss(call.interval, call.label(row), Unmeasurable(_UNKNOWN_SINKS))
                continue
            meter.difficult_rows.add(row)  # Masked queries are -inf, and have to be counted.
            meter.measure(call.interval, call.label(row), values)


def _not_seen() -> Attention:
    raise Unmeasurable(_NOT_SEEN)


def _in_cuda_graph() -> Attention:
    raise Unmeasurable(_IN_CUDA_GRAPH)
