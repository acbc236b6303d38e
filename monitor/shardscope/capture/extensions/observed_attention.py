"""The attention that the user reports with ``monitor.observe(..., attention=True)``."""

from __future__ import annotations

import functools

import torch
from torch import nn

from shardscope.capture.context import Context, Extension
from shardscope.capture.extensions.attention import AttentionLogits, refuse
from shardscope.capture.extensions.derived import DerivedSite, ObservedSites
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks import compiled
from shardscope_hooks.attention.arguments import of_scores

_IN_COMPILED_CODE = (
    "observe(attention=True) is in compiled code, where reading the scores would stop Inductor from"
    " fusing them; use scaled_dot_product_attention there"
)


class ObservedAttention(Extension):
    """Checks each call, even while the attention kinds are off, and passes it on if they are on."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._sites = ObservedSites(context)
        self._observed: dict[tuple[str, bool], DerivedSite] = {}
        self._placements: dict[str, Placement | None] = {}
        self._handle = context.switch.register(self)

    @property
    def _attention(self) -> AttentionLogits | None:
        return self.context.extensions.get(AttentionLogits)

    def observe(
        self,
        owner: str | nn.Module,
        scores: torch.Tensor,
        mask: torch.Tensor | None,
        placement: Placement | None,
    ) -> None:
        _check_arguments(scores, mask, placement)
        if torch.compiler.is_compiling():
            self._trace(owner)
            return
        site = self._site(owner)
        if self._placements.setdefault(site.name, placement) is not placement:
            raise ValueError(
                f"observe({site.name!r}) was given another placement before; use one name for each"
            )
        if self._attention is None or self.context.mode.is_idle():
            return
        sharding = ShardingInfo() if placement is None else ShardingInfo.of(placement, Source.USER)
        self._attention.see_observed(site, functools.partial(of_scores, scores, mask), sharding)

    def run_compiled(self, call: compiled.CompiledCall) -> None:
        assert self._attention is not None
        give_reason = functools.partial(refuse, _IN_COMPILED_CODE)
        if call.name:
            self._attention.see_observed(self._site(call.name), give_reason, ShardingInfo())
        else:
            self._attention.see_attention(give_reason)

    def _trace(self, owner: str | nn.Module) -> None:
        """Leave an operator that gives the row its reason, and does not touch the scores."""
        if self._attention is None:
            return
        # A module's name would give each block a graph of its own. Without a name, the reason
        # goes to the module that is running.
        if isinstance(owner, nn.Module):
            name, is_training = "", owner.training
        else:
            chunk = self.context.frameworks.chunks[-1]
            name, is_training = self._sites.name_of(owner), chunk.is_training(chunk.root)
        if compiled.should_trace(self._handle, is_training):
            placeholder = self._handle.for_tensors([])
            compiled.trace_tensors(self._handle, [(name, placeholder)], is_training)

    def _site(self, owner: str | nn.Module) -> DerivedSite:
        key = self._sites.name_of(owner), isinstance(owner, nn.Module)
        if key not in self._observed:
            self._observed[key] = self._sites.new_site(*key)
        return self._observed[key]


def _check_arguments(scores: object, mask: object, placement: object) -> None:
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
