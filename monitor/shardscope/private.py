"""Every private or unstable torch API that the monitor needs, outside the framework adapters."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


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
