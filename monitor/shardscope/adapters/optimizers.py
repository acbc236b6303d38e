"""Optimizers: when they step, and where they keep gradients, master weights and state."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

import torch

from shardscope import private
from shardscope.adapters.base import Position, Removable, is_a
from shardscope.core.placement import ShardingInfo

_ADAM = ("exp_avg", "exp_avg_sq")
_STATE_KEYS = {
    "Adadelta": ("square_avg", "acc_delta"),
    "Adagrad": ("sum",),
    "Adamax": ("exp_avg", "exp_inf"),
    "ASGD": ("ax",),
    "LBFGS": (),
    "Rprop": ("prev", "step_size"),
    **dict.fromkeys(["Adam", "AdamW", "FusedAdam", "NAdam", "RAdam", "SparseAdam"], _ADAM),
    "RMSprop": ("square_avg",),
    "SGD": (),
}
_OPTIONAL_KEYS = {
    "amsgrad": "max_exp_avg_sq",
    "momentum": "momentum_buffer",
    "centered": "grad_avg",
}


class Listener(Protocol):
    """Is told, in this order, of the three moments of an optimizer's step."""

    def begin(self, driver: Driver) -> None: ...

    def gradients_ready(self, driver: Driver) -> None: ...

    def end(self, driver: Driver) -> None: ...


class Driver:
    """One optimizer. This base class is the absence of one."""

    skips_overflows = False
    position: Position

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    def drives(self, optimizer: Any) -> bool:
        return self.optimizer in (optimizer, getattr(optimizer, "optimizer", None))

    def attach(self, listener: Listener) -> list[Removable]:
        return []

    def parameters(self) -> Iterable[torch.Tensor]:
        return ()

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        gradient = parameter.grad
        return getattr(parameter, "main_grad", None) if gradient is None else gradient

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The tensor that the step updates."""
        return None

    def state(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor]:
        """The state that has one value for each element."""
        return {}

    def spread(self, parameter: torch.Tensor, usual: ShardingInfo) -> ShardingInfo:
        """How the three above are spread, given how they would be without this optimizer."""
        return usual

    def loss_scale(self) -> torch.Tensor | None:
        return None

    def expected_keys(self) -> set[str] | None:
        """The per-element state that it will have after a step. None if that cannot be known."""
        return set()

    def existing_keys(self) -> set[str]:
        return {key for parameter in self.parameters() for key in self.state(parameter)}


class TorchDriver(Driver):
    """Uses step hooks: replacing ``step`` upsets learning-rate schedulers."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__(optimizer)
        # This one keeps each parameter's state on one rank only, in an inner optimizer.
        sharded = is_a(optimizer, "ZeroRedundancyOptimizer")
        self._stateful: Any = getattr(optimizer, "optim", optimizer) if sharded else optimizer
        self._stepping = self._has_gradients = False

    def attach(self, listener: Listener) -> list[Removable]:
        def gradients_ready() -> None:
            if self._stepping and not self._has_gradients:
                self._has_gradients = True
                listener.gradients_ready(self)

        def watching(closure: Callable[[], Any]) -> Callable[[], Any]:
            def evaluate() -> Any:
                try:
                    loss = closure()
                except BaseException:
                    self._stepping = False
                    raise
                gradients_ready()
                return loss

            return evaluate

        def before(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if self._stepping:  # A subclass is calling super().step(), which has hooks too.
                return None
            listener.begin(self)
            self._stepping, self._has_gradients = True, False
            # With a closure, there are no gradients until it has run.
            if callable(kwargs.get("closure")):
                return args, {**kwargs, "closure": watching(kwargs["closure"])}
            if len(args) > 1 and callable(args[1]):
                return (args[0], watching(args[1]), *args[2:]), kwargs
            gradients_ready()
            return None

        def after(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if self._stepping:
                gradients_ready()
                self._stepping = False
                listener.end(self)

        return [
            self.optimizer.register_step_pre_hook(private.uncompiled(before)),
            self.optimizer.register_step_post_hook(private.uncompiled(after)),
        ]

    def parameters(self) -> Iterable[torch.Tensor]:
        return (parameter for group in self.optimizer.param_groups for parameter in group["params"])

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return parameter

    def state(self, parameter: torch.Tensor) -> Mapping[str, torch.Tensor]:
        return per_element(self._stateful.state.get(parameter, {}), parameter)

    def loss_scale(self) -> torch.Tensor | None:
        return getattr(self.optimizer, "grad_scale", None)  # A scaler lends it to a fused step.

    def expected_keys(self) -> set[str] | None:
        return expected_keys(self._stateful)


def per_element(state: Mapping[str, Any], like: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.shape == like.shape and key != "step"
    }


def expected_keys(optimizer: Any) -> set[str] | None:
    """State is created by the first step, so the class has to tell. A subclass may add any."""
    keys = _STATE_KEYS.get(type(optimizer).__name__)
    if keys is None:
        return None
    groups = optimizer.param_groups
    return {
        *keys,
        *(key for flag, key in _OPTIONAL_KEYS.items() if any(g.get(flag) for g in groups)),
    }
