"""Every private or unstable API of core torch that the adapters need.

A framework's own private API is used in its adapter alone.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


def direct_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return _as_dict(module._parameters)


def direct_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """The ``weight`` parameter. ``module.weight`` would run a parametrization, which may have state
    and draw random numbers.
    """
    return direct_parameters(module).get("weight")


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    return _as_dict(module._modules)


def _as_dict(members: Any) -> dict[str, Any]:
    """A TorchScript module keeps its members in objects that only resemble dicts."""
    return members if isinstance(members, dict) else dict(members.items())


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_step_hooks(optimizer: object) -> bool:
    """Whether ``Optimizer.__init__`` has run, which wrappers that derive from it leave out."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def hooked_steps(optimizer: torch.optim.Optimizer) -> int:
    """How many of the optimizer's classes have a ``step`` of their own that fires the hooks."""
    steps = [vars(cls).get("step") for cls in type(optimizer).__mro__]
    return sum(getattr(step, "hooked", False) for step in steps)


def scale_of(scaler: Any) -> torch.Tensor | None:
    """A ``GradScaler``'s scale, on its device: ``get_scale()`` would synchronise."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def compresses_gradients(ddp: Any) -> bool:
    """Whether DDP has a communication hook that may do more than round what it averages."""
    hooks = [hook for hook, _ in getattr(ddp, "_comm_hooks", ())]
    names = [getattr(hook, "__name__", "") for hook in hooks]
    return not {"allreduce_hook", "fp16_compress_hook", "bf16_compress_hook"}.issuperset(names)


def replicate_group(module: torch.nn.Module) -> dist.ProcessGroup:
    """The group of a module under ``replicate()``, which builds its DDP only at the first call."""
    from torch.distributed._composable.replicate import replicate

    state = replicate.state(module)  # type: ignore[attr-defined,unused-ignore]
    group: Any
    if state.has_initialized:
        group = state._ddp.process_group
    elif state._init_kwargs.get("device_mesh") is not None:
        group = state._init_kwargs["device_mesh"].get_group(0)
    else:
        group = state._init_kwargs.get("process_group") or dist.group.WORLD
    return group  # type: ignore[no-any-return]


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a compiled ``optimizer.step`` from tracing its hooks."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return,no-untyped-call]


def joined_groups() -> list[dist.ProcessGroup]:
    """The process groups that this rank is in."""
    groups = dist.distributed_c10d._world.pg_map
    return [group for group in groups if isinstance(group, dist.ProcessGroup)]


def collectives_started(group: dist.ProcessGroup) -> int:
    """Read a group's counter on the host, which changes nothing. gloo counts send and recv too."""
    return int(group._get_sequence_number_for_group())  # type: ignore[attr-defined,unused-ignore]


def is_compiled_in_place(module: torch.nn.Module) -> bool:
    """Whether ``module.compile()`` has been called."""
    return getattr(module, "_compiled_call_impl", None) is not None


def corner_of(dtensor: Any) -> tuple[int, ...] | None:
    """The index in a DTensor of its local part's first element, if its placements tell that."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    try:
        mesh, placements = dtensor.device_mesh, dtensor.placements
        shape, corner = compute_local_shape_and_global_offset(dtensor.shape, mesh, placements)
    except Exception:  # torch refuses placements of other libraries in several ways.
        return None
    return tuple(corner) if tuple(shape) == dtensor._local_tensor.shape else None


def root_of(mesh: Any) -> Any:
    """The device mesh that a mesh was sliced from."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    from torch.distributed import device_mesh

    return device_mesh._mesh_resources.get_root_mesh(mesh)  # Older torch.
