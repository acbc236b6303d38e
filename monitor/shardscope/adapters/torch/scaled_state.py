"""Optimizer state that is kept in fewer bits, as TransformerEngine's ``FusedAdam`` can keep it."""

from __future__ import annotations

from typing import Any

import torch

from shardscope_hooks.tensors import Unmeasurable, dtype_name

MASTER = "master_param"
"""The key under which such an optimizer keeps its own master copy of a weight."""


def may_scale_state(optimizer: Any) -> bool:
    return hasattr(optimizer, "get_unscaled_state") or hasattr(optimizer, "_scales")


def true_state(
    optimizer: Any, parameter: torch.Tensor, key: str, stored: torch.Tensor | None
) -> torch.Tensor | None:
    """The values that some state stands for. float8 state is a tensor that dequantises itself.

    Raises:
        Unmeasurable: It has a scale that cannot be read.
    """
    if stored is None or not may_scale_state(optimizer):
        return stored
    if stored.dtype is torch.int16 and key == MASTER and parameter.dtype is torch.bfloat16:
        return _with_remainder(parameter, stored)
    if stored.element_size() >= 4:
        return stored
    if type(stored) is torch.Tensor and hasattr(optimizer, "get_unscaled_state"):
        unscaled: torch.Tensor = optimizer.get_unscaled_state(parameter, key)
        return unscaled
    if stored.dtype is torch.bfloat16:  # It has the range of float32, so it needs no scale.
        return stored
    dtype = dtype_name(stored)
    raise Unmeasurable(f"the optimizer keeps it in {dtype}, with a scale that cannot be read")


def _with_remainder(weight: torch.Tensor, remainder: torch.Tensor) -> torch.Tensor:
    """The weight is the master's upper 16 bits, rounded, and the remainder makes up the rest."""
    upper = weight.detach().view(torch.int16).to(torch.int32)
    return upper.bitwise_left_shift_(16).add_(remainder).view(torch.float32)
