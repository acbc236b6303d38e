"""The routers that the user tells the monitor of."""

from __future__ import annotations

import numbers
from collections.abc import Collection

import torch

from shardscope.adapters.dtensor_placements import local_part
from shardscope.adapters.model import Chunk
from shardscope.capture.derived import DerivedSite
from shardscope.capture.probe_context import ProbeContext
from shardscope.capture.routing import RoutingProbe
from shardscope.core import kinds
from shardscope.core.placement import Copies, Placement, ShardingInfo, Source
from shardscope.options import Options
from shardscope_hooks import compiled, private, tensors
from shardscope_hooks.routing import count_choices

# Compiled code passes on one number, which has to hold the placement and the number of experts.
_PLACEMENTS = (None, *Placement)
_IS_BIAS = -1


class RoutingByHand:
    def __init__(
        self,
        context: ProbeContext,
        options: Options,
        chunk: Chunk,
        stage: int,
        whole_copy: Copies,
        found_routers: Collection[str],
    ) -> None:
        self._context = context
        self._options = options
        self._chunk = chunk
        self._stage = stage
        self._whole_copy = whole_copy
        self._found_routers = found_routers
        self._is_on = not {*kinds.ROUTING}.isdisjoint(options.kinds)
        self._probes: dict[str, RoutingProbe] = {}
        self._handle = compiled.register(self, context.device)

    def observe(
        self,
        name: str,
        choices: torch.Tensor,
        experts: int,
        bias: torch.Tensor | None,
        placement: Placement | None,
    ) -> None:
        _check_arguments(name, choices, experts, bias)
        if name in self._found_routers:
            raise ValueError(
                f"observe_routing({name!r}) names a router that is counted already; drop the call"
            )
        if not self._is_on:
            return
        if not torch.compiler.is_compiling():
            probe = self._probe(name, int(experts), placement)
            self._see_choices(probe, choices)
            if bias is not None:
                self._see_bias(probe, bias)
            return
        is_training = self._chunk.is_training(self._chunk.root)
        if compiled.should_trace(is_training):
            tag = experts * len(_PLACEMENTS) + _PLACEMENTS.index(placement)
            compiled.trace_tensors(self._handle, [(name, choices)], is_training, tag=tag)
            if bias is not None:
                found = [(name, bias.detach())]
                compiled.trace_tensors(self._handle, found, is_training, tag=_IS_BIAS)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert isinstance(call.tensor, torch.Tensor)
        if call.tag == _IS_BIAS:
            self._see_bias(self._probes[call.name], call.tensor)
        else:
            experts, place = divmod(call.tag, len(_PLACEMENTS))
            self._see_choices(self._probe(call.name, experts, _PLACEMENTS[place]), call.tensor)

    def _probe(self, name: str, experts: int, placement: Placement | None) -> RoutingProbe:
        sharding = ShardingInfo() if placement is None else ShardingInfo.of(placement, Source.USER)
        if name not in self._probes:
            site = DerivedSite(self._context, name, self._chunk, self._stage)
            self._probes[name] = RoutingProbe(site, experts, sharding, self._whole_copy)
        probe = self._probes[name]
        if (probe.experts, probe.sharding) != (experts, sharding):
            raise ValueError(
                f"observe_routing({name!r}) was given another number of experts or another"
                " placement before; use one name for each router"
            )
        return probe

    def _see_choices(self, probe: RoutingProbe, choices: torch.Tensor) -> None:
        if not self._is_wanted(probe):
            return
        with self._context.messages.guard("a hook failed"), private.outside_dispatch_modes():
            local = tensors.plain(local_part(choices))
            # In place of scores. They are all zero, and so no evidence, if all tokens choose alike.
            by_token = local.reshape(-1, local.shape[-1] if local.dim() > 1 else 1).float()
            probe.see_scores(by_token - by_token[:1])
            probe.see_counts(lambda: count_choices(local, probe.experts))

    def _see_bias(self, probe: RoutingProbe, bias: torch.Tensor) -> None:
        if self._is_wanted(probe):
            with self._context.messages.guard("a hook failed"):
                probe.see_bias(probe.site.name, bias)

    def _is_wanted(self, probe: RoutingProbe) -> bool:
        return probe.is_wanted() and probe.site.name not in self._options.exclude


def _check_arguments(name: object, choices: object, experts: object, bias: object) -> None:
    if not isinstance(name, str) or not name:
        raise ValueError(
            f"observe_routing() needs a name first, such as 'layers.0.router', but got {name!r}"
        )
    if isinstance(experts, bool) or not isinstance(experts, numbers.Integral) or int(experts) < 1:
        raise ValueError(
            f"observe_routing({name!r}) needs the number of experts, but got {experts!r}"
        )
    if not isinstance(choices, torch.Tensor) or choices.is_floating_point() or choices.is_complex():
        got = choices.dtype if isinstance(choices, torch.Tensor) else type(choices).__name__
        raise ValueError(
            f"observe_routing({name!r}) needs the chosen experts as a tensor of integers, such as"
            f" scores.topk(k).indices, but got {got}"
        )
    if choices.dtype is torch.bool and list(choices.shape[-1:]) != [int(experts)]:
        raise ValueError(
            f"observe_routing({name!r}) got a boolean map of shape {tuple(choices.shape)}; its"
            f" last dim has to be the {experts} experts"
        )
    if bias is not None and not (isinstance(bias, torch.Tensor) and bias.is_floating_point()):
        raise ValueError(f"observe_routing({name!r}) needs its bias as a floating-point tensor")
