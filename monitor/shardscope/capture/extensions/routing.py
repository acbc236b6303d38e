"""Count the tokens that each router sends to each expert, and take its balancing bias.

Counts go to the host whole, since their statistics can be taken only of the whole step's sum. The
router's scores are measured in their place, as evidence of which ranks route the same tokens.
"""

from __future__ import annotations

import functools
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from shardscope.adapters.descriptions import Router
from shardscope.adapters.model import Node
from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.activations.observe import PLACEMENT_TAGS
from shardscope.capture.context import Context, Extension
from shardscope.capture.extensions.derived import DerivedSite, ObservedSites
from shardscope.capture.meter import Measurable
from shardscope.capture.modes.base import Read
from shardscope.capture.step.deferred import Deferred, StepResult
from shardscope.core import kinds, members
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks.attachments import MethodHook, Removable, attach_after
from shardscope_hooks.buffers import HostCopy
from shardscope_hooks.outputs import output_tensors
from shardscope_hooks.routing import count_choices
from shardscope_hooks.tensors import Unmeasurable

_LOAD = (kinds.EXPERT_LOAD,)
_CHOICES, _SCORES = "choices", "scores"
_BIAS_TAG = -1
_BYTES_PER_COUNTS = 2048
_NOT_UNDERSTOOD = (
    "the router's choices cannot be read from what it returns; exclude= it, and pass them to"
    " monitor.observe(name, choices, experts=...)"
)


class Routers(Extension):
    """Hooks the routers that an adapter has found, and takes those that ``observe`` is given."""

    hooks_modules = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = ObservedSites(context)
        self._observed: dict[str, tuple[_RouterProbe, _ObserveSettings]] = {}
        self._handle = context.switch.register(self, kinds.ROUTING)
        self.follow_options()

    def follow_options(self) -> None:
        context = self.context
        self._is_on = context.options.has_any_kind(kinds.ROUTING)
        self._found: dict[Node, Router] = {}
        for node, router in context.model.routers.items() if self._is_on else ():
            if context.options.watches(context.name_of(node)):
                self._found[node] = router
        self._found_names = set(map(context.name_of, self._found))
        # A router of the user's shows itself only later. The default kinds hook outputs anyway.
        is_asked_for = kinds.EXPERT_LOAD in context.options.asked_for_kinds
        self.needs_module_passes = is_asked_for or bool(self._found)
        if self._found:
            context.switch.kinds.update(kinds.ROUTING)

    def attach(self) -> Iterator[Removable]:
        for node, router in self._found.items():
            # First, since a hook for expert parallelism may renumber the experts.
            hook = MethodHook(_FoundRouter(self.context, node, router).see_output)
            yield attach_after(node.module, hook, before=lambda other: True)

    def observe(
        self,
        router: str | nn.Module,
        choices: torch.Tensor,
        experts: int,
        bias: torch.Tensor | None,
        placement: Placement | None,
    ) -> None:
        name = self._sites.name_of(router)
        if name in self._found_names:
            raise ValueError(
                f"observe({name!r}) is for a router that is counted already; drop the call"
            )
        _check_arguments(name, choices, experts, bias)
        if not self._is_on:
            return
        settings = _ObserveSettings(int(experts), placement, isinstance(router, nn.Module))
        if not torch.compiler.is_compiling():
            probe = self._probe(name, settings)
            self._see_choices(probe, choices)
            if bias is not None:
                self._see_bias(probe, bias)
            return
        chunk = self.context.frameworks.chunks[-1]
        is_training = chunk.is_training(chunk.root)
        if compiled.should_trace(self._handle, is_training, name=name):
            compiled.trace_tensors(self._handle, [(name, choices)], is_training, tag=settings.tag)
            if bias is not None:
                found = [(name, bias.detach())]
                compiled.trace_tensors(self._handle, found, is_training, tag=_BIAS_TAG)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        if call.tag == _BIAS_TAG:
            self._see_bias(self._observed[call.name][0], call.tensor)
        else:
            probe = self._probe(call.name, _ObserveSettings.of_tag(call.tag))
            self._see_choices(probe, call.tensor)

    def _probe(self, name: str, settings: _ObserveSettings) -> _RouterProbe:
        if name not in self._observed:
            sharding = ShardingInfo()
            if settings.placement is not None:
                sharding = ShardingInfo.of(settings.placement, Source.USER)
            site = self._sites.new_site(name, settings.is_module)
            self._observed[name] = _RouterProbe(site, settings.experts, sharding), settings
        probe, first_settings = self._observed[name]
        if settings != first_settings:
            raise ValueError(
                f"observe({name!r}) was given another number of experts or another"
                " placement before; use one name for each router"
            )
        return probe

    def _see_choices(self, probe: _RouterProbe, choices: torch.Tensor) -> None:
        if not self._is_wanted(probe):
            return
        with self.context.messages.guard("a hook failed"), private.outside_dispatch_modes():
            local = tensors.plain(local_part(choices))
            # These stand in for scores. They are zero, and so no evidence, if tokens choose alike.
            per_token = local.shape[-1] if local.dim() > 1 else 1
            by_token = local.reshape(-1, per_token).float()
            probe.see_scores(by_token - by_token[:1])
            probe.see_counts(lambda: count_choices(local, probe.experts))

    def _see_bias(self, probe: _RouterProbe, bias: torch.Tensor) -> None:
        if self._is_wanted(probe):
            with self.context.messages.guard("a hook failed"):
                probe.see_bias(probe.site.name, bias)

    def _is_wanted(self, probe: _RouterProbe) -> bool:
        return probe.site.is_wanted() and probe.site.name not in self.context.options.exclude


class _ObserveSettings(NamedTuple):
    """What has to be the same in all calls of ``observe`` for one router."""

    experts: int
    placement: Placement | None
    is_module: bool

    @property
    def tag(self) -> int:
        """The settings as one number, which is all that compiled code can pass on."""
        number = self.experts * len(PLACEMENT_TAGS) + PLACEMENT_TAGS.index(self.placement)
        return 2 * number + int(self.is_module)

    @classmethod
    def of_tag(cls, tag: int) -> _ObserveSettings:
        number, is_module = divmod(tag, 2)
        experts, place = divmod(number, len(PLACEMENT_TAGS))
        return cls(experts, PLACEMENT_TAGS[place], bool(is_module))


def _check_arguments(name: str, choices: object, experts: object, bias: object) -> None:
    if isinstance(experts, bool) or not isinstance(experts, numbers.Integral) or int(experts) < 1:
        raise ValueError(f"observe({name!r}) needs the number of experts, but got {experts!r}")
    if not isinstance(choices, torch.Tensor) or choices.is_floating_point() or choices.is_complex():
        got = choices.dtype if isinstance(choices, torch.Tensor) else type(choices).__name__
        raise ValueError(
            f"observe({name!r}) needs the chosen experts as a tensor of integers, such as"
            f" scores.topk(k).indices, but got {got}"
        )
    if choices.dtype is torch.bool and list(choices.shape[-1:]) != [int(experts)]:
        raise ValueError(
            f"observe({name!r}) got a boolean map of shape {tuple(choices.shape)}; its"
            f" last dim has to be the {experts} experts"
        )
    if bias is not None and not (isinstance(bias, torch.Tensor) and bias.is_floating_point()):
        raise ValueError(f"observe({name!r}) needs its bias as a floating-point tensor")


class _FoundRouter:
    """Reads what a router returns, as an adapter has described it."""

    def __init__(self, context: Context, node: Node, router: Router) -> None:
        self._context = context
        self._router = router
        site = DerivedSite.of_module(context, node)
        self._probe = _RouterProbe(site, router.experts, router.sharding)
        self._bias_name = ""
        if router.bias is not None:
            owner, attribute = router.bias
            self._bias_name = context.names[node.chunk.index].global_name(owner.path_to(attribute))
        self._handle = context.switch.register(self, kinds.ROUTING, module_name=site.name)

    def see_output(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        if output is None:
            return
        if torch.compiler.is_compiling():
            self._trace(module, output)
        elif self._probe.site.is_wanted():
            with self._context.messages.guard("a hook failed"):
                scores = self._scores_in(output)
                if scores is not None:
                    self._probe.see_scores(scores)
                self._see_choices(None if scores is None else self._router.pick(output))

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        if not self._probe.site.is_wanted():
            return
        assert isinstance(call.tensor, torch.Tensor)
        with self._context.messages.guard("a hook failed"):
            if call.name == _SCORES:
                self._probe.see_scores(call.tensor)
                if call.mesh_sizes:
                    sharding = self._context.meter.dtensors.describe_compiled(call)
                    self._context.rows.check_sharding(self._probe.load_row(call.tensor), sharding)
            else:
                self._see_choices(call.tensor if call.name == _CHOICES else None)

    def _trace(self, module: Any, output: object) -> None:
        """Pass the choices out of the graph, so that they are counted only at measured steps."""
        is_training = self._probe.site.chunk.is_training(module)
        if not compiled.should_trace(self._handle, is_training):
            return
        scores, choices = self._scores_in(output), self._router.pick(output)
        if scores is None or choices is None:
            compiled.trace_event(self._handle, compiled.EXIT, is_training)
        else:
            found = [(_SCORES, scores.detach()), (_CHOICES, choices.detach())]
            compiled.trace_tensors(self._handle, found, is_training)

    def _scores_in(self, output: object) -> torch.Tensor | None:
        """Find the scores, by preference for all experts: the chosen ones' may all be 1."""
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
        if self._router.bias is not None:
            owner, attribute = self._router.bias
            self._probe.see_bias(self._bias_name, getattr(owner.module, attribute))


class _RouterProbe:
    """Records the calls of one router."""

    def __init__(self, site: DerivedSite, experts: int, sharding: ShardingInfo) -> None:
        self.site = site
        self.experts = experts
        self._sharding = sharding
        self._context = site.context
        self._bias_taken_in = -1
        """The first origin of the latest interval that has the bias."""

    def see_scores(self, scores: torch.Tensor) -> None:
        """Measure the scores. Call this before :meth:`see_counts`: the row takes their dtype."""
        self._context.mode.emit_tensor(scores, self.load_row, self._record_scores)

    def see_counts(self, count: Read) -> None:
        self._context.mode.emit_copy(count, self._record_counts)

    def see_bias(self, name: str, bias: torch.Tensor) -> None:
        def read() -> torch.Tensor:
            return self._context.meter.plain(self._bias_row(name, bias), bias)

        # A mode may keep the second function, which therefore holds none of the user's tensors.
        like = torch.empty(1, dtype=bias.dtype, device="cpu")
        self._context.mode.emit_copy(read, functools.partial(self._record_bias, name, like))

    def load_row(self, like: torch.Tensor | None = None) -> int:
        return self.site.row(kinds.EXPERT_LOAD, self.site.name, like, self._sharding, self.experts)

    def _bias_row(self, name: str, like: torch.Tensor) -> int:
        whole_copy = self._context.view.whole_copy()
        sharding = ShardingInfo.of(Placement.REPLICATED, Source.STRUCTURE, whole_copy)
        return self.site.row(kinds.ROUTER_BIAS, name, like, sharding)

    def _record_scores(self, scores: Measurable) -> None:
        call = self.site.recorded_call(_LOAD, _SCORES)
        if call is not None:
            row = self.load_row(scores if isinstance(scores, torch.Tensor) else None)
            self._context.meter.measure(call.interval, call.label(row), scores)

    def _record_counts(self, count: Read) -> None:
        call = self.site.recorded_call(_LOAD, _CHOICES)
        if call is None:
            return
        row = self.load_row()
        try:
            counts = _start_copy(count)
            finish = functools.partial(_add_counts, row, call.origin, counts)
            call.interval.defer(Deferred([counts], finish), _BYTES_PER_COUNTS)
        except Exception as error:
            self._context.meter.miss(call.interval, call.label(row), error)

    def _record_bias(self, name: str, like: torch.Tensor, read: Read) -> None:
        """Take the bias as a step's first pass uses it: a framework updates it before the step."""
        call = self.site.recorded_call((kinds.ROUTER_BIAS,), name)
        if call is None or call.interval.first_origin == self._bias_taken_in:
            return
        row = self._bias_row(name, like)
        try:
            bias = _start_copy(read)
            call.interval.defer(Deferred([bias], functools.partial(_put_bias, row, bias)))
            self._bias_taken_in = call.interval.first_origin
        except Exception as error:
            self._context.meter.miss(call.interval, call.label(row), error)


def _start_copy(read: Read) -> HostCopy:
    with private.outside_dispatch_modes(), torch.no_grad():
        if private.in_functional_transform():
            raise Unmeasurable(tensors.UNDER_TRANSFORM)
        return HostCopy(read())


def _add_counts(row: int, origin: int, counts: HostCopy, result: StepResult) -> None:
    if origin in result.passes.counted:
        tokens = counts.numpy()
        members.add(result.members, row, members.table_of(np.ones(len(tokens)), tokens))


def _put_bias(row: int, bias: HostCopy, result: StepResult) -> None:
    if not result.table.at(row).has_elements():  # Or else an earlier interval has given it.
        result.table.put_values(row, bias.numpy().ravel())
