"""The routers that the user tells the monitor of."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardscope.adapters.torch.dtensor_placements import local_part
from shardscope.capture.by_hand import PLACEMENT_TAGS
from shardscope.capture.derived import DerivedSite
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.routing import RoutingProbe
from shardscope.core import kinds
from shardscope.core.placement import Copies, Placement, ShardingInfo, Source
from shardscope.options import Options
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks.routing import count_choices

_BIAS_TAG = -1


class _Settings(NamedTuple):
    """What has to be the same in all calls for one router."""

    experts: int
    placement: Placement | None
    is_module: bool

    @property
    def tag(self) -> int:
        """Compiled code can pass on only one number."""
        number = self.experts * len(PLACEMENT_TAGS) + PLACEMENT_TAGS.index(self.placement)
        return 2 * number + int(self.is_module)

    @classmethod
    def of_tag(cls, tag: int) -> _Settings:
        number, is_module = divmod(tag, 2)
        experts, place = divmod(number, len(PLACEMENT_TAGS))
        return cls(experts, PLACEMENT_TAGS[place], bool(is_module))


class RoutingByHand:
    def __init__(
        self,
        context: ProbeContext,
        options: Options,
        modules: Sequence[DerivedSite],
        whole_copy: Copies,
        found_routers: Collection[str],
    ) -> None:
        """``modules`` has a site for each of the model's, with the last chunk's last."""
        self._context = context
        self._options = options
        self._last = modules[-1]
        self._modules = {site.name: site for site in modules}
        self._names = {id(site.node.module): site.name for site in modules if site.node}
        self._whole_copy = whole_copy
        self._found_routers = found_routers
        self._is_on = not {*kinds.ROUTING}.isdisjoint(options.kinds)
        self._probes: dict[str, tuple[RoutingProbe, _Settings]] = {}
        self._handle = compiled.register(self, context.device)

    def observe(
        self,
        router: str | nn.Module,
        choices: torch.Tensor,
        experts: int,
        bias: torch.Tensor | None,
        placement: Placement | None,
    ) -> None:
        name = self._name_of(router)
        _check_arguments(name, choices, experts, bias)
        if not self._is_on:
            return
        settings = _Settings(int(experts), placement, isinstance(router, nn.Module))
        if not torch.compiler.is_compiling():
            probe = self._probe(name, settings)
            self._see_choices(probe, choices)
            if bias is not None:
                self._see_bias(probe, bias)
            return
        is_training = self._last.chunk.is_training(self._last.chunk.root)
        if compiled.should_trace(is_training):
            compiled.trace_tensors(self._handle, [(name, choices)], is_training, tag=settings.tag)
            if bias is not None:
                found = [(name, bias.detach())]
                compiled.trace_tensors(self._handle, found, is_training, tag=_BIAS_TAG)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        if call.tag == _BIAS_TAG:
            self._see_bias(self._probes[call.name][0], call.tensor)
        else:
            self._see_choices(self._probe(call.name, _Settings.of_tag(call.tag)), call.tensor)

    def _name_of(self, router: object) -> str:
        name = self._names.get(id(router)) if isinstance(router, nn.Module) else router
        if not isinstance(name, str) or not name:
            got = repr(router) if isinstance(router, str) else f"a {type(router).__name__}"
            raise ValueError(
                f"observe() needs a name first, or a module of the watched model, but got {got}"
            )
        if name in self._found_routers:
            raise ValueError(
                f"observe({name!r}) is for a router that is counted already; drop the call"
            )
        return name

    def _probe(self, name: str, settings: _Settings) -> RoutingProbe:
        if name not in self._probes:
            site = dataclasses.replace(self._last, name=name, node=None)
            if settings.is_module:
                site = self._modules[name]
            sharding = ShardingInfo()
            if settings.placement is not None:
                sharding = ShardingInfo.of(settings.placement, Source.USER)
            probe = RoutingProbe(site, settings.experts, sharding, self._whole_copy)
            self._probes[name] = probe, settings
        probe, first_settings = self._probes[name]
        if settings != first_settings:
            raise ValueError(
                f"observe({name!r}) was given another number of experts or another"
                " placement before; use one name for each router"
            )
        return probe

    def _see_choices(self, probe: RoutingProbe, choices: torch.Tensor) -> None:
        if not self._is_wanted(probe):
            return
        with self._context.messages.guard("a hook failed"), private.outside_dispatch_modes():
            local = tensors.plain(local_part(choices))
            # In place of scores. They are all zero, and so no evidence, if all tokens choose alike.
            per_token = local.shape[-1] if local.dim() > 1 else 1
            by_token = local.reshape(-1, per_token).float()
            probe.see_scores(by_token - by_token[:1])
            probe.see_counts(lambda: count_choices(local, probe.experts))

    def _see_bias(self, probe: RoutingProbe, bias: torch.Tensor) -> None:
        if self._is_wanted(probe):
            with self._context.messages.guard("a hook failed"):
                probe.see_bias(probe.site.name, bias)

    def _is_wanted(self, probe: RoutingProbe) -> bool:
        return probe.is_wanted() and probe.site.name not in self._options.exclude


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
