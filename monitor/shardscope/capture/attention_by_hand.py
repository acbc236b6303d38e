"""The attention that the user reports with ``monitor.observe(..., attention=True)``."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import nn

from shardscope.capture.attention import AttentionProbe
from shardscope.capture.derived import DerivedSite
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks import compiled
from shardscope_hooks.attention.arguments import of_scores
from shardscope_hooks.attention.logits import Attention
from shardscope_hooks.tensors import Unmeasurable

_IN_COMPILED_CODE = (
    "observe(attention=True) is in compiled code, where reading the scores would stop Inductor from"
    " fusing them at every step; use scaled_dot_product_attention there"
)


class AttentionByHand:
    def __init__(self, probe: AttentionProbe | None, modules: Sequence[DerivedSite]) -> None:
        """``probe`` is None if the attention kinds are off. The last chunk's modules come last."""
        self._probe = probe
        self._modules = modules
        self._last = modules[-1]
        self._placements: dict[str, Placement | None] = {}
        self._handle = None if probe is None else compiled.register(self, probe.context.device)

    def observe(
        self,
        owner: str | nn.Module,
        scores: torch.Tensor,
        mask: torch.Tensor | None,
        placement: Placement | None,
    ) -> None:
        _check_arguments(owner, scores, mask, placement)
        if torch.compiler.is_compiling():
            self._trace(owner)
            return
        site = self._site(owner)
        if self._placements.setdefault(site.name, placement) is not placement:
            raise ValueError(
                f"observe({site.name!r}) was given another placement before; use one name for each"
            )
        if self._probe is None:
            return
        steps = self._probe.context.steps
        if steps.is_idle and steps.tape is None:
            return
        sharding = ShardingInfo() if placement is None else ShardingInfo.of(placement, Source.USER)
        self._probe.see_observed(site, functools.partial(of_scores, scores, mask), sharding)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert self._probe is not None
        if call.name:
            self._probe.see_observed(self._site(call.name), _in_compiled_code, ShardingInfo())
        else:
            self._probe.see_attention(_in_compiled_code)

    def _trace(self, owner: str | nn.Module) -> None:
        """Leave an operator that gives the row its reason, and does not touch the scores."""
        if self._handle is None:
            return
        # A module's name would give each block a graph of its own. Without a name, the reason
        # goes to the module that is running.
        name = owner if isinstance(owner, str) else ""
        is_training = self._last.is_training() if isinstance(owner, str) else owner.training
        if compiled.should_trace(is_training):
            placeholder = self._handle.for_tensors([])
            compiled.trace_tensors(self._handle, [(name, placeholder)], is_training)

    @functools.cached_property
    def _sites_by_module(self) -> dict[int, DerivedSite]:
        return {id(site.node.module): site for site in self._modules if site.node}

    def _site(self, owner: str | nn.Module) -> DerivedSite:
        if isinstance(owner, str):
            return dataclasses.replace(self._last, name=owner, node=None)
        if id(owner) not in self._sites_by_module:
            raise _no_name_error(f"a {type(owner).__name__} that is no part of it")
        return self._sites_by_module[id(owner)]


def _in_compiled_code() -> Attention:
    raise Unmeasurable(_IN_COMPILED_CODE)


def _no_name_error(got: str) -> ValueError:
    return ValueError(
        f"observe() needs a name first, or a module of the watched model, but got {got}"
    )


def _check_arguments(owner: object, scores: object, mask: object, placement: object) -> None:
    if not isinstance(owner, (str, nn.Module)) or owner == "":
        raise _no_name_error(repr(owner) if isinstance(owner, str) else _described(owner))
    if not (isinstance(scores, torch.Tensor) and scores.is_floating_point() and scores.dim() >= 2):
        raise ValueError(
            "observe(attention=True) needs the scores as a floating-point tensor"
            f" [..., query, key], but got {_described(scores)}"
        )
    if placement is Placement.PARTIAL:
        raise ValueError(
            "observe(attention=True) cannot take placement='partial'; pass the scores once they"
            " are summed over the ranks"
        )
    if mask is None or scores.is_nested:
        return
    if not (
        isinstance(mask, torch.Tensor) and (mask.dtype is torch.bool or mask.is_floating_point())
    ):
        raise ValueError(
            "observe(attention=True) needs mask= as a boolean tensor, True where a key is seen, or"
            f" as a floating-point one that is added, but got {_described(mask)}"
        )
    sizes = zip(reversed(mask.shape), reversed(scores.shape), strict=False)
    if mask.dim() > scores.dim() or any(size != full and size != 1 for size, full in sizes):
        raise ValueError(
            f"observe(attention=True) got a mask of shape {tuple(mask.shape)}, which does not"
            f" broadcast to the scores' {tuple(scores.shape)}"
        )
    if mask.device != scores.device:
        raise ValueError(
            f"observe(attention=True) got a mask on {mask.device}; move it to the scores'"
            f" {scores.device}"
        )


def _described(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a {value.dim()}-dim tensor of {value.dtype}"
    return f"a {type(value).__name__}"
