"""Find the driver for each optimizer that the user has passed."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from typing import Any

import torch

from shardscope import private
from shardscope.adapters.base import is_a
from shardscope.adapters.megatron_optimizer import MegatronDriver
from shardscope.adapters.optimizers import Driver, TorchDriver
from shardscope.core import kinds


def drivers_for(optimizer: Any) -> list[Driver]:
    given = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
    drivers = [driver for item in given if item is not None for driver in _drivers(item)]
    return list({id(driver.optimizer): driver for driver in drivers}.values())


def check_kinds(wanted: Sequence[str], drivers: Sequence[Driver]) -> None:
    """Raise ``ValueError`` for a kind that is neither built in nor state of these optimizers."""
    expected = [driver.expected_keys() for driver in drivers]
    keys = {key for own in expected for key in own or ()}
    keys.update(key for driver in drivers for key in driver.existing_keys())
    for kind in wanted:
        if kind == kinds.UPDATE and not drivers:
            raise ValueError("kinds has 'update', which needs the optimizer; pass it to watch()")
        if kind in kinds.BUILT_IN or kind in keys:
            continue
        if (
            None in expected
            and kind.isidentifier()
            and not difflib.get_close_matches(kind, kinds.BUILT_IN)
        ):
            continue  # An unknown optimizer's first step will tell.
        state = ", ".join(sorted(keys)) or ("none" if drivers else "none without an optimizer")
        raise ValueError(
            f"kinds has no {kind!r}; choose from {', '.join(kinds.BUILT_IN)}, or the optimizer's"
            f" per-element state ({state})"
        )


def _drivers(optimizer: Any) -> list[Driver]:
    if is_a(optimizer, "MegatronOptimizer"):
        return [MegatronDriver(optimizer)]
    if isinstance(optimizer, torch.optim.Optimizer):
        # Accelerate's and Lightning's wrappers pass for optimizers.
        inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
        if isinstance(inner, torch.optim.Optimizer) and not private.has_step_hooks(optimizer):
            return _drivers(inner)
        if private.has_step_hooks(optimizer):
            return [TorchDriver(optimizer)]
    raise ValueError(
        f"optimizer is a {type(optimizer).__name__}, not a torch.optim or Megatron optimizer; leave"
        " it out and call monitor.step() just before updating the weights"
    )
