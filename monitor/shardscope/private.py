"""Every private or unstable torch API that the monitor needs, outside the framework adapters."""

from __future__ import annotations

import datetime
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist


def own_store_connection() -> dist.Store:
    """The default group's store. A shared connection would make training wait for the monitor."""
    store: Any = dist.distributed_c10d._get_default_store()
    try:
        return cast(dist.Store, store.clone())
    except (AttributeError, RuntimeError):  # Older torch, or a store written in Python.
        return cast(dist.Store, store)


def gloo_group(store: dist.Store, index: int, size: int, timeout: datetime.timedelta) -> Any:
    """A group that needs only its members, and that ``destroy_process_group`` leaves alone."""
    return torch._C._distributed_c10d.ProcessGroupGloo(store, index, size, timeout)


def rooted(options_class: str, root: int) -> Any:
    options = getattr(torch._C._distributed_c10d, options_class)()
    options.rootRank = root
    return options


def own_parameters(module: torch.nn.Module) -> dict[str, torch.nn.Parameter | None]:
    return module._parameters


def children(module: torch.nn.Module) -> dict[str, torch.nn.Module | None]:
    return module._modules


def forward_hooks(module: torch.nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_step_hooks(optimizer: object) -> bool:
    """False for wrappers that derive from ``Optimizer`` without being set up as one."""
    return "_optimizer_step_pre_hooks" in getattr(optimizer, "__dict__", ())


def scale_of(scaler: Any) -> torch.Tensor | None:
    """A ``GradScaler``'s scale, on its device: ``get_scale()`` would synchronise."""
    scale: torch.Tensor | None = scaler._scale
    return scale


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep a compiled ``optimizer.step`` from tracing its hooks."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return,no-untyped-call]


def own_weight(module: torch.nn.Module) -> torch.Tensor | None:
    """Not ``module.weight``, which runs a parametrization, with its state and random numbers."""
    return module._parameters.get("weight")
