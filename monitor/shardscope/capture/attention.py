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

import torch
from torch import nn

from shardscope.adapters.descriptions import AttentionModule
from shardscope.capture.derived import DerivedSite, RecordedCall
from shardscope.capture.probe_context import ProbeContext
from shardscope.core import kinds
from shardscope.core.placement import ShardingInfo
from shardscope.options import Options
from shardscope_hooks import private
from shardscope_hooks.attention import origins
from shardscope_hooks.attention.arguments import SPLIT_SEQUENCE
from shardscope_hooks.attention.logits import Attention
from shardscope_hooks.attention.operators import Describe
from shardscope_hooks.attention.reduction import reduce_logits
from shardscope_hooks.tensors import Unmeasurable

_ATTENTION = re.compile(r"(attention|attn)$", re.IGNORECASE)
_BESIDE_ATTENTION = re.compile(r"(pre|post)_?(attention|attn)$", re.IGNORECASE)
_LINEAR_ATTENTION = re.compile(r"(linear|lightning)_?att|delta", re.IGNORECASE)
"""It has no logits. If it has a softmax, that is over features."""
_ROUTER = re.compile(r"(router|gate|gating)$", re.IGNORECASE)

_NOT_SEEN = (
    "no attention call was seen in its module. Only scaled_dot_product_attention and, outside"
    " compiled code, softmax are seen, and not a kernel that is called directly, such as"
    " flash_attn_func or flex_attention"
)
_IN_CUDA_GRAPH = "it is in a CUDA graph, whose replays would compute the logits at every step"
_UNKNOWN_SINKS = "its softmax has sinks, which are applied after the attention call"
_MAY_BE_SHIFTED = (
    "every query's largest logit is 0, as it is when the model subtracts that before the softmax"
)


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
        is_router = bool(_ROUTER.search(class_name) or _ROUTER.search(key))
        self.has_logits = is_attention and not is_linear
        self.has_other_softmax = is_linear or is_router


@dataclass
class _Frame:
    """One call of a module that has not returned yet."""

    module: FollowedModule
    is_grad_enabled: bool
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
            frames.append(_Frame(module, torch.is_grad_enabled()))
        if describe is not None:
            self.see_attention(describe)
            frames[-1].is_described = True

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

    def see_softmax(self, scores: torch.Tensor, describe: Describe) -> None:
        if self._stack.frames and _is_over_keys(scores, self._stack.frames):
            self.see_attention(describe)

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
        if not frames or any(frame.is_described for frame in frames):
            return
        for frame in frames:
            frame.has_attention = True
        module, number = frames[-1].module, frames[-1].calls
        frames[-1].calls += 1
        tape = self.context.steps.tape
        try:
            if tape is None:
                self._record(module, number, describe)
            elif not module.site.is_repeated():
                tape.actions.append(functools.partial(self._record, module, number, _in_cuda_graph))
        except Exception as error:
            self.context.fault(error)

    def _record(self, module: FollowedModule, number: int, describe: Describe) -> None:
        site = module.site
        name = f"{site.name}:{number}" if number else site.name
        call = site.recorded_call(kinds.ATTENTION, name) if self._options.watches(name) else None
        if call is None:
            return
        due = [kind for kind in self._kinds if kind in call.interval.kinds]
        sharding = module.description.sharding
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
            if kind == kinds.ATTENTION_LOGIT and attention.may_be_shifted:
                meter.rows.withhold_if_zero(row, _MAY_BE_SHIFTED)
            meter.difficult_rows.add(row)  # Masked queries are -inf, and have to be counted.
            meter.measure(call.interval, call.label(row), values)


def _is_over_keys(scores: torch.Tensor, frames: list[_Frame]) -> bool:
    """Whether the softmax of these scores is an attention's."""
    if frames[-1].module.has_other_softmax or scores.dim() < 3 or scores.is_nested:
        return False
    is_trained = torch.is_grad_enabled() or private.in_function_forward()
    if frames[-1].is_grad_enabled and not is_trained:
        return False  # It serves a metric of the model's own, or a choice of keys.
    if origins.is_linear_output(scores):
        return False
    if any(frame.module.has_logits for frame in frames):
        return True
    is_square = scores.shape[-2] == scores.shape[-1]
    return is_square and (scores.dim() == 4 or origins.may_be_products(scores))


def _not_seen() -> Attention:
    raise Unmeasurable(_NOT_SEEN)


def _in_cuda_graph() -> Attention:
    raise Unmeasurable(_IN_CUDA_GRAPH)
