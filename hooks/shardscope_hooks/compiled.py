"""Hooks inside ``torch.compile``: an opaque operator that calls back when the graph runs.

The operator finds its target through a tensor, which is an input of the graph and not a constant.
So identical blocks share one graph. At steps that need no hook, they run a second graph, which has
no operator. The monitor's *switch* says which.

For a model on a GPU that tensor is on the GPU too, and is known by its address. Inductor can then
capture the operator into its CUDA graphs, which a tensor on the host would split or rule out.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import logging
import threading
import weakref
from collections.abc import Collection
from typing import Any, Final, NamedTuple, Protocol

import torch

from shardscope_hooks import devices, private, private_compiler
from shardscope_hooks.buffers import Identity
from shardscope_hooks.graph_buffers import Captured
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
    """What an operator passes on. Only ``tensor``, ``ticket`` and ``identity`` ever change."""

    tensor: torch.Tensor | Captured
    """The tensor, or a DTensor's local part, or a stand-in when a CUDA graph is replayed."""
    ticket: int
    """A number that a value shares with its gradient, and with no other that is under way. It is -1
    for a gradient inside a checkpoint, whose recomputation cannot recover it.
    """
    event: int
    name: str
    tag: int
    """A number of the target's own choosing."""
    mesh_sizes: list[int]
    mesh_placements: list[int]
    requires_grad: bool
    is_grad_enabled: bool
    is_training: bool
    identity: Identity
    """The same object for consecutive calls that Inductor has given one value."""


class Target(Protocol):
    def run_compiled(self, call: CompiledCall) -> None: ...


class Switch(Protocol):
    """Decides for one monitor whether compiled code runs its operators."""

    def is_on(self) -> bool:
        """Dynamo's guard asks this at each call of a compiled function. It must not raise."""

    def note_traced(self, serves: Collection[str], is_root: bool) -> None:
        """A hook is being traced, whose operators would serve these kinds."""

    def note_in_region(self, name: str) -> None:
        """A call is being traced where no operator can be left. ``name`` is "" if it has none."""

    def note_rounding(self) -> None:
        """Operators are being left where they may change what is fused."""


class Handle(NamedTuple):
    """The tensors by which compiled code reaches a target."""

    on_host: torch.Tensor
    """A tensor that holds the target's number."""
    on_device: torch.Tensor | None
    switch: str
    serves: tuple[str, ...]
    module_pattern: str
    """The target's module without layer numbers, as in ``layers.*.mlp``, or "" if it has none.
    Identical layers share one graph, so traced code must read nothing that tells them apart."""

    def for_tensors(self, found: Found) -> torch.Tensor:
        if self.on_device is None:
            return self.on_host
        for _, tensor in found:
            if tensor.device != self.on_device.device:
                return self.on_host
        return self.on_device


# An operator is process-wide and takes no Python objects, so this much has to be global. Numbers
# are never reused: a graph can outlive the monitor that it was traced with.
_by_number: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()
_by_address: weakref.WeakValueDictionary[int, Target] = weakref.WeakValueDictionary()
_switches: weakref.WeakValueDictionary[str, Switch] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_redrawn_tickets: set[int] = set()
"""The addresses of the tickets on a device that a checkpoint's replay has drawn."""


def register_switch(switch: Switch) -> str:
    """Give a switch its name. Dynamo would take a number that changes for a variable."""
    name = f"shardscope monitor {next(_numbers)} is measuring"
    _switches[name] = switch
    return name


def register(
    target: Target, where: torch.device, switch: str, serves: tuple[str, ...], module_pattern: str
) -> Handle:
    """Make the handle by which compiled code on the model's device reaches a target."""
    number = next(_numbers)
    _by_number[number] = target
    device, on_device = devices.of(where), None
    with torch.inference_mode(False), private.outside_dispatch_modes():
        if device.pinned is not None:
            on_device = device.zeros(1)
            private_compiler.mark_static(on_device)
            _by_address[on_device.data_ptr()] = target
        on_host = torch.tensor([number], device="cpu")
    return Handle(on_host, on_device, switch, serves, module_pattern)


class _LatestValue(threading.local):
    identity: Identity = None


_latest_value = _LatestValue()


def _call_of(tensor: torch.Tensor, ticket: int, arguments: tuple[Any, ...]) -> CompiledCall:
    *settings, is_repeat = arguments
    if not is_repeat:
        _latest_value.identity = object()
    return CompiledCall._make((tensor, ticket, *settings, _latest_value.identity))


def _run_on_host(
    handle: torch.Tensor, tensor: torch.Tensor, ticket: torch.Tensor, *rest: Any
) -> None:
    call, target = _call_of(tensor, int(ticket), rest), _by_number.get(int(handle))
    if target is not None:
        target.run_compiled(call)


def _run_on_device(
    handle: torch.Tensor, tensor: torch.Tensor, ticket: torch.Tensor, *rest: Any
) -> None:
    number = -1 if ticket.data_ptr() in _redrawn_tickets else ticket.data_ptr()
    call, target = _call_of(tensor, number, rest), _by_address.get(handle.data_ptr())
    if target is None:
        _warn_of_copied_handle()
    else:
        target.run_compiled(call)


@functools.cache
def _warn_of_copied_handle() -> None:
    logging.getLogger("shardscope").warning(
        "shardscope: some tensors of compiled code are not measured, because something copies the"
        " monitor's inputs to it; if that is a saved-tensor hook, let it skip one-element tensors"
    )


def _ticket_on_host(handle: torch.Tensor) -> torch.Tensor:
    return torch.full_like(handle, -1 if private.in_backward() else next(_numbers))


def _ticket_on_device(handle: torch.Tensor) -> torch.Tensor:
    ticket = torch.empty_like(handle)
    if private.in_backward():
        _redrawn_tickets.add(ticket.data_ptr())
    else:
        _redrawn_tickets.discard(ticket.data_ptr())
    return ticket


def define_observer(name: str, run: Any, schema: str, *, may_be_captured: bool = False) -> bool:
    """Define an operator that returns nothing. Returns whether this torch keeps it in a graph."""
    options = _operator_options(may_be_captured)
    observer = torch.library.custom_op(f"shardscope::{name}", run, schema=schema, **options)
    overload = getattr(torch.ops.shardscope, name).default
    marks_repeats = "is_repeat" in schema
    observer.register_fake(
        lambda *_: private_compiler.teach_inductor(overload, marks_repeats=marks_repeats)
    )
    return private_compiler.keep_in_order(observer)


def _operator_options(may_be_captured: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"mutates_args": ()}
    if not may_be_captured and "tags" in inspect.signature(torch.library.custom_op).parameters:
        options["tags"] = (torch.Tag.cudagraph_unsafe,)
    return options


def _define(suffix: str, run: Any, draw_ticket: Any, *, may_be_captured: bool) -> bool:
    """Define the observe and ticket operators. Returns whether this torch keeps them in a graph."""
    # Spelled out, since torch 2.4 cannot infer it from postponed annotations. The handle comes
    # first: Inductor overlooks the tag of an operator with an effect, and goes by that device.
    schema = (
        "(Tensor handle, Tensor tensor, Tensor ticket, int event, str name, int tag,"
        " int[] mesh_sizes, int[] mesh_placements, bool requires_grad, bool is_grad_enabled,"
        " bool is_training, bool is_repeat) -> ()"
    )
    is_kept = define_observer(f"observe{suffix}", run, schema, may_be_captured=may_be_captured)
    # An operator of its own, since a checkpoint cannot recompute one that has an effect.
    schema, options = "(Tensor handle) -> Tensor", _operator_options(may_be_captured)
    ticket = torch.library.custom_op(
        f"shardscope::ticket{suffix}", draw_ticket, schema=schema, **options
    )
    ticket.register_fake(lambda handle: torch.empty_like(handle))
    return is_kept


IS_SUPPORTED = _define("", _run_on_host, _ticket_on_host, may_be_captured=False)
"""Whether hooks can be compiled. Otherwise compiled modules have no rows."""
# Torch 2.12 traces gradient hooks too, but moves nodes for them and leaves the graph out of order.
IS_SUPPORTED &= torch.__version__ >= "2.13"
_define("_on_device", _run_on_device, _ticket_on_device, may_be_captured=True)


def _is_on_device(handle: torch.Tensor) -> bool:
    return handle.is_floating_point()


def should_trace(
    handle: Handle, is_training: bool, *, is_root: bool = False, name: str = ""
) -> bool:
    """Whether to leave operators in the graph being traced. Every hook that is traced asks this.

    There are none in an evaluation, an export, or the graph for steps that need no hook. Nor
    can there be any in a region such as a branch of ``torch.cond``. The switch then withholds
    the rows of the handle's module, or of ``name`` if that is given, as for ``monitor.observe``.
    """
    is_wanted = is_training or torch.is_grad_enabled()
    if not _ask_switch(handle.switch, handle.serves, is_wanted, is_root):
        return False
    if not private_compiler.can_trace_hooks_here():
        _note_in_region(handle.switch, name or handle.module_pattern)
        return False
    return True


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _note_in_region(switch: str, name: str) -> None:
    _switches[switch].note_in_region(name)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _ask_switch(name: str, serves: tuple[str, ...], is_wanted: bool, is_root: bool) -> bool:
    """Dynamo calls this function, and does not trace it."""
    switch = _switches.get(name)
    if switch is None or (IS_SUPPORTED and torch.compiler.is_exporting()):
        return False
    switch.note_traced(serves, is_root and is_wanted)
    if not (is_wanted and IS_SUPPORTED):
        return False
    if not private_compiler.guard_on(functools.partial(_is_on, name), name):
        return False
    if private_compiler.may_fuse():
        switch.note_rounding()
    return True


def _is_on(name: str) -> bool:
    switch = _switches.get(name)
    return switch is not None and switch.is_on()


def trace_event(handles: Handle, event: int, is_training: bool) -> None:
    """Leave an operator that only marks a point in the graph being traced."""
    handle = handles.for_tensors([])
    _emit(handle, handle, handle, event, "", 0, is_training)


def trace_tensors(
    handles: Handle, found: Found, is_training: bool, *, tag: int = 0, owns_base: bool = False
) -> None:
    """Leave operators for these tensors and their gradients in the graph being traced.

    ``owns_base`` says that if they are views, nothing else can reach what they are views of.
    """
    handle, operators = handles.for_tensors(found), torch.ops.shardscope
    ticket = (
        operators.ticket_on_device(handle) if _is_on_device(handle) else operators.ticket(handle)
    )
    for name, tensor in found:
        _emit(handle, tensor, ticket, VALUE, name, tag, is_training)
        # A hook on a view is lost if an in-place operation follows.
        base = private.view_base(tensor) if owns_base and type(tensor) is torch.Tensor else None
        if base is not None and base.requires_grad and base.numel() == tensor.numel():
            _trace_gradient(handle, base, tensor.shape, ticket, name, tag)
        elif tensor.requires_grad:
            _trace_gradient(handle, tensor, None, ticket, name, tag)


def _trace_gradient(
    handle: torch.Tensor,
    tensor: torch.Tensor,
    shape_of_view: torch.Size | None,
    ticket: torch.Tensor,
    name: str,
    tag: int,
) -> None:
    def on_gradient(gradient: torch.Tensor) -> None:
        if shape_of_view is not None:
            gradient = gradient.reshape(shape_of_view)
        _emit(handle, gradient, ticket, GRADIENT, name, tag, False)

    private_compiler.trace_gradient_hook(tensor, on_gradient)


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
    operators = torch.ops.shardscope
    observe = operators.observe_on_device if _is_on_device(handle) else operators.observe
    observe(handle, tensor, ticket, event, name, tag, sizes, placements, *modes, False)


def _code_of(placement: Any) -> int:
    if placement.is_replicate():
        return REPLICATE
    return PARTIAL if placement.is_partial() else SHARD
