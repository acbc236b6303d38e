"""The private APIs of autograd, modules and CUDA that the hooks need.

A torch upgrade should break only this file and :mod:`shardscope_hooks.private_compiler`.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

_NOTHING = contextlib.nullcontext()
_Hook = TypeVar("_Hook", bound=Callable[..., None])


running_backward: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that is running, or -1."""


def in_backward() -> bool:
    """Whether autograd's engine is running, which makes a forward call a checkpoint's replay."""
    return running_backward() != -1


is_jit_tracing: Callable[[], bool] = torch._C._is_tracing  # type: ignore[attr-defined,unused-ignore]


def in_full_backward() -> bool:
    """Whether the running pass is ``backward()``, not ``autograd.grad`` for chosen inputs."""
    return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]


def in_function_forward() -> bool:
    """Whether an autograd ``Function`` is running its forward, as a reentrant checkpoint does.

    That looks like ``no_grad``, but it turns off forward-mode gradients too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def nodes_created() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined,unused-ignore]


def running_node() -> Any:
    """The autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()  # type: ignore[attr-defined,unused-ignore]


def running_node_number() -> int | None:
    node = running_node()
    return None if node is None else node_number(node)


def node_number(node: Any) -> int:
    """An autograd node's place in the order of their making. A leaf's is the highest of all."""
    return int(node._sequence_nr())


def in_autocast_block() -> bool:
    """Whether any ``autocast`` is open, even a disabled one. Its cache lives until none is."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def after_backward(callback: Callable[[], None]) -> None:
    """Run a callback when the running backward pass ends, after DDP and FSDP have finished it."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operations from dispatch modes.

    Selective checkpointing would cache them and hand them to the replay in place of the model's.
    """
    if torch._C._len_torch_dispatch_stack():
        return _disable_current_modes()
    return _NOTHING


in_functional_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether ``vmap``, ``torch.func.grad`` or one of their relatives is running."""


def version(tensor: torch.Tensor) -> int | None:
    """How often autograd has seen the tensor changed in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares this one's version counter, but does not keep its memory alive."""
    with outside_dispatch_modes():
        counter: Any = tensor.detach()
        if hasattr(counter, "_local_tensor"):  # A DTensor.
            counter._local_tensor = torch.empty(0, device="cpu")
        else:
            counter.data = _no_elements(counter.device, counter.dtype)
    return counter  # type: ignore[no-any-return]


@functools.cache
def _no_elements(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def hook_node_of(tensor: torch.Tensor, node: Any, hook: _Hook, may_share: bool) -> _Hook:
    """Hook the gradient of a plain tensor that is no leaf, in a hook table of its own.

    The tensor's table stays with the first node that it had. A CUDA graph's output is the same
    tensor at each replay, with a new node, so a hook in that table would never fire again.

    With ``may_share``, an earlier such hook on the same gradient is returned in this one's place,
    unless the tensor has a hook of the user's, which may edit the gradient between the two.
    """
    tensors_table = tensor._backward_hooks
    if may_share and not tensors_table:
        first: _Hook = node.metadata.setdefault(tensor.output_nr, hook)
        if first is not hook:
            return first
    tensor._backward_hooks = {0: hook}  # type: ignore[assignment,unused-ignore]
    try:
        node._register_hook_dict(tensor)
    finally:
        tensor._backward_hooks = tensors_table
    return hook


def hook_leaf_first(leaf: torch.Tensor, hook: Callable[..., None]) -> RemovableHandle:
    """Hook a leaf's gradient ahead of its other hooks, which may edit gradients."""
    handle: RemovableHandle = leaf.register_hook(hook)  # type: ignore[no-untyped-call]
    hooks: Any = leaf._backward_hooks
    for key in list(hooks)[:-1]:  # Autograd goes by the order of insertion.
        hooks[key] = hooks.pop(key)
    return handle


def has_users_hooks(leaf: torch.Tensor) -> bool:
    """Whether a hook may edit a leaf's gradient. The monitor's own are marked as not to save."""
    tables: Any = (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)
    hooks = [hook for table in tables if table for hook in table.values()]
    return not all(hasattr(hook, "__torch_unserializable__") for hook in hooks)


def local(tensor: Any) -> Any:
    """A DTensor's local part, without autograd or a collective. Anything else stays as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def likeness_test(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Make a test for this tensor's type, device, dtype, shape, strides and dispatch keys.

    The test keeps no tensor alive, and takes as long as asking a tensor for one of these.
    """
    guard_class: Any = torch._C._dynamo.guards.TensorGuards
    guards = guard_class(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    """Whether this is one of autograd's all-zero tensors, which have no memory."""
    return tensor._is_zerotensor()


def finished(tensor: torch.Tensor) -> torch.Tensor:
    """Unwrap the result of a functional collective, which has no data until it is awaited.

    An ordinary wait bumps the result's version, which selective checkpointing takes for a mutation
    of what it has saved. This one leaves no trace, and the model still does its own wait later.
    """
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    with outside_dispatch_modes(), torch._C._AutoDispatchBelowADInplaceOrView():
        result: torch.Tensor = tensor.wait()  # type: ignore[attr-defined]
    return result


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """A module's table of forward hooks, followed by the tables of their flags."""
    flags = (module._forward_hooks_with_kwargs, module._forward_hooks_always_called)
    return module._forward_hooks, *flags


def last_child(module: torch.nn.Module) -> torch.nn.Module | None:
    return next(reversed(module._modules.values()), None)


def returns_what_hooks_see(module: torch.nn.Module) -> bool:
    """Whether only the module's own hooks can come between its ``forward`` and its caller."""
    cls, plain = type(module), torch.nn.Module
    is_overridden = cls.__call__ is not plain.__call__ or cls._call_impl is not plain._call_impl
    is_wrapped = "forward" in vars(module) or "_call_impl" in vars(module)
    return not (is_overridden or is_wrapped or torch.nn.modules.module._global_forward_hooks)


def forward_pre_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs


def raw_cuda_stream(index: int) -> int:
    """The current stream's handle. Making a ``Stream`` object takes ten times as long."""
    return torch._C._cuda_getCurrentRawStream(index)


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def launches_at_once(index: int, stream_id: int) -> bool:
    """Whether this device and stream are current, and no graph is being captured."""
    cuda = torch._C
    is_current = (
        cuda._cuda_getDevice() == index and cuda._cuda_getCurrentRawStream(index) == stream_id
    )
    return is_current and not cuda._cuda_isCurrentStreamCapturing()
