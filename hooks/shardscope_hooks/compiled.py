"""Hooks inside ``torch.compile``: an opaque operator that calls back when the graph runs.

The operator finds its target through a tensor, which is an input of the graph and not a constant.
So identical blocks share one graph, and nothing that changes between steps is traced.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any, Final, NamedTuple, Protocol

import torch

from shardscope_hooks import private
from shardscope_hooks.outputs import Found

# An operator takes only plain numbers, so these are no enums. What it is called for:
VALUE: Final = 0
GRADIENT: Final = 1
ENTRY: Final = 2
EXIT: Final = 3
# A DTensor's placement on one dimension of its mesh:
REPLICATE: Final = 0
PARTIAL: Final = 1
SHARD: Final = 2


class CompiledCall(NamedTuple):
    """What an operator passes on. All but the first two is as it was when the graph was traced."""

    tensor: torch.Tensor
    """For a DTensor, its local part."""
    ticket: int
    """The same for a value and its gradient, and new each time that the graph runs. It is -1 for
    a gradient inside a checkpoint, whose replay cannot recover it."""
    event: int
    name: str
    tag: int
    """A number of the target's own choosing."""
    mesh_sizes: list[int]
    mesh_placements: list[int]
    requires_grad: bool
    is_grad_enabled: bool
    is_training: bool


class Target(Protocol):
    def run_compiled(self, call: CompiledCall) -> None: ...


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
    "(Tensor handle, Tensor tensor, Tensor ticket, int event, str name, int tag, int[] mesh_sizes,"
    " int[] mesh_placements, bool requires_grad, bool is_grad_enabled, bool is_training) -> ()"
)


@torch.library.custom_op("shardscope::observe", mutates_args=(), schema=_SCHEMA)
def _observe(handle: torch.Tensor, tensor: torch.Tensor, ticket: torch.Tensor, *rest: Any) -> None:
    target = _targets.get(int(handle))
    if target is not None:
        target.run_compiled(CompiledCall(tensor, int(ticket), *rest))


_observe.register_fake(lambda *args: None)
_SUPPORTED = private.keep_in_order(_observe)
"""Whether this torch can keep the operator in a graph. If not, compiled modules have no rows."""


# An operator of its own, since a checkpoint cannot recompute one that has an effect.
@torch.library.custom_op("shardscope::ticket", mutates_args=(), schema="(Tensor handle) -> Tensor")
def _ticket(handle: torch.Tensor) -> torch.Tensor:
    return torch.full_like(handle, -1 if private.in_backward() else next(_numbers))


_ticket.register_fake(lambda handle: torch.empty_like(handle))


def can_trace() -> bool:
    return _SUPPORTED and not torch.compiler.is_exporting()


def trace_event(handle: torch.Tensor, event: int, is_training: bool) -> None:
    """Leave an operator that only marks a point in the graph being traced."""
    _emit(handle, handle, handle, event, "", 0, is_training)


def trace_tensors(
    handle: torch.Tensor, found: Found, is_training: bool, *, tag: int = 0, owns_base: bool = False
) -> None:
    """Leave operators for these tensors and their gradients in the graph being traced.

    ``owns_base`` says that if they are views, nothing else can reach what they are views of.
    """
    ticket = torch.ops.shardscope.ticket(handle)
    for name, tensor in found:
        _emit(handle, tensor, ticket, VALUE, name, tag, is_training)
        # A hook on a view is lost if an in-place operation follows.
        base = private.view_base(tensor) if owns_base and type(tensor) is torch.Tensor else None
        if base is not None and base.requires_grad and base.numel() == tensor.numel():
            tensor = base
        if tensor.requires_grad:
            _trace_gradient(handle, tensor, ticket, name, tag)


def _trace_gradient(
    handle: torch.Tensor, tensor: torch.Tensor, ticket: torch.Tensor, name: str, tag: int
) -> None:
    def on_gradient(gradient: torch.Tensor) -> None:
        _emit(handle, gradient, ticket, GRADIENT, name, tag, False)

    tensor.register_hook(on_gradient)  # type: ignore[no-untyped-call]


def _emit(
    handle: torch.Tensor,
    tensor: Any,
    ticket: torch.Tensor,
    event: int,
    name: str,
    tag: int,
    is_training: bool,
) -> None:
    modes = (tensor.requires_grad, torch.is_grad_enabled(), is_training)
    tensor = tensor.detach()
    sizes, placements = [], []
    if hasattr(tensor, "placements"):
        for dim, placement in enumerate(tensor.placements):
            sizes.append(tensor.device_mesh.size(dim))
            placements.append(_code_of(placement))
        tensor = tensor.to_local()
    torch.ops.shardscope.observe(
        handle, tensor, ticket, event, name, tag, sizes, placements, *modes
    )


def _code_of(placement: Any) -> int:
    if placement.is_replicate():
        return REPLICATE
    return PARTIAL if placement.is_partial() else SHARD
