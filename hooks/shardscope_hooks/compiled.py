"""Probes inside ``torch.compile``: an opaque operator that calls back when the graph runs.

The operator finds its probe through a tensor, which is an input of the graph and not a constant.
So identical blocks share one graph, and nothing that changes between steps is traced.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any, NamedTuple, Protocol

import torch

from shardscope_hooks import private
from shardscope_hooks.outputs import Found


class Sighting(NamedTuple):
    """What an operator passes on."""

    tensor: torch.Tensor
    suffix: str
    layout: str
    """For a DTensor, of which ``tensor`` is the local part: see :func:`_layout`."""
    is_gradient: bool
    with_graph: bool
    """At a root: whether the pass builds a graph."""


class Target(Protocol):
    def run_compiled(self, sighting: Sighting) -> None: ...


# An operator is process-wide and takes no Python objects, so this much has to be global. Numbers
# are never reused: a graph can outlive the monitor that it was traced with.
_targets: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(target: Target) -> torch.Tensor:
    """The handle by which compiled code reaches ``target``."""
    number = next(_numbers)
    _targets[number] = target
    with torch.inference_mode(False), private.outside_dispatch_modes():
        return torch.tensor([number], device="cpu")


# Spelled out, since torch 2.4 cannot infer it from postponed annotations.
_SCHEMA = (
    "(Tensor tensor, Tensor handle, str suffix, str layout, bool gradient, bool with_graph) -> ()"
)


@torch.library.custom_op("shardscope::observe", mutates_args=(), schema=_SCHEMA)
def _observe(
    tensor: torch.Tensor,
    handle: torch.Tensor,
    suffix: str,
    layout: str,
    gradient: bool,
    with_graph: bool,
) -> None:
    target = _targets.get(int(handle))
    if target is not None:
        target.run_compiled(Sighting(tensor, suffix, layout, gradient, with_graph))


_observe.register_fake(lambda *args: None)
SUPPORTED = private.keep_in_order(_observe)
"""Whether this torch can keep the operator in a graph. If not, compiled modules have no rows."""


def trace(handle: torch.Tensor, found: Found, *, owns_base: bool) -> None:
    """Leave operators for these tensors and their gradients in the graph being traced.

    ``owns_base`` says that if they are views, nothing else can reach what they are views of.
    """
    if SUPPORTED and not torch.compiler.is_exporting():
        for suffix, tensor in found:
            _trace_one(handle, suffix, tensor, owns_base)


def trace_entry(handle: torch.Tensor, with_graph: bool) -> None:
    """Leave an operator that marks the start of a microbatch."""
    if SUPPORTED and not torch.compiler.is_exporting():
        torch.ops.shardscope.observe(handle, handle, "", "", False, with_graph)


def _trace_one(handle: torch.Tensor, suffix: str, tensor: torch.Tensor, owns_base: bool) -> None:
    def on_gradient(gradient: torch.Tensor) -> None:
        _emit(gradient, handle, suffix, True)

    _emit(tensor, handle, suffix, False)
    # A hook on a view is lost if an in-place operation follows.
    base = private.view_base(tensor) if owns_base and type(tensor) is torch.Tensor else None
    if base is not None and base.requires_grad and base.numel() == tensor.numel():
        tensor = base
    if tensor.requires_grad:
        tensor.register_hook(on_gradient)  # type: ignore[no-untyped-call]


def _emit(tensor: torch.Tensor, handle: torch.Tensor, suffix: str, gradient: bool) -> None:
    tensor, layout = tensor.detach(), ""
    if hasattr(tensor, "placements"):
        tensor, layout = tensor.to_local(), _layout(tensor)  # type: ignore[attr-defined]
    torch.ops.shardscope.observe(tensor, handle, suffix, layout, gradient, False)


def _layout(dtensor: Any) -> str:
    """For each dimension of the mesh, its size and Replicate, Partial or Shard: ``2S,4R``."""
    letters = [
        "R" if p.is_replicate() else "P" if p.is_partial() else "S" for p in dtensor.placements
    ]
    return ",".join(
        f"{dtensor.device_mesh.size(dim)}{letter}" for dim, letter in enumerate(letters)
    )
