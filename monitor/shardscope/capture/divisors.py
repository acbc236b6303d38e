"""What gradients have to be divided by to be those of the step's global loss."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardscope.adapters import private
from shardscope.adapters.descriptions import ModelDescription
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.options import Options, is_positive
from shardscope_hooks.attachments import MethodWrapper, Removable
from shardscope_hooks.buffers import HostCopy

Factor = float | torch.Tensor
LossScales = dict[OptimizerAdapter | None, Factor | None]


class Divisor:
    """A product of factors over another, any of which may be on a device."""

    def __init__(self, factors: Sequence[Factor] = (), over: Factor = 1.0) -> None:
        self._factors = [_on_host(factor) for factor in factors]
        self._over = _on_host(over)

    def is_ready(self) -> bool:
        return all(isinstance(own, float) or own.is_ready() for own in (*self._factors, self._over))

    def value(self) -> float:
        over = _value_of(self._over)
        return math.prod(map(_value_of, self._factors)) / over if over else math.inf


def _on_host(factor: Factor) -> float | HostCopy:
    return HostCopy(factor) if isinstance(factor, torch.Tensor) else float(factor)


def _value_of(factor: float | HostCopy) -> float:
    return factor if isinstance(factor, float) else factor.item()


def on_device(factors: Sequence[Factor], over: Factor = 1.0) -> Factor:
    """The same quotient for a kernel. It is a tensor only if one of its terms is."""
    terms = [
        term.double().reshape(()) if isinstance(term, torch.Tensor) else term
        for term in (*factors, over)
    ]
    return math.prod(terms[:-1]) / terms[-1]


class GradientScaling:
    """Knows the loss scale, and how the replicas' gradients are reduced."""

    def __init__(
        self,
        options: Options,
        model: ModelDescription,
        optimizers: Sequence[OptimizerAdapter],
        replicas: int,
    ) -> None:
        self._model = model
        self._optimizers = optimizers
        self.replicas = replicas
        """As far as the rank grid is known."""
        self._reduction = options.grad_reduction
        self._has_global_loss = False
        self.scaler: Any = None
        self._given = options.grad_scale
        # Only a scaler itself knows whether unscale_ has been called, so look behind get_scale.
        owner = getattr(self._given, "__self__", self._given)
        if hasattr(owner, "unscale_"):
            self._given = 1.0
            if not hasattr(owner, "is_enabled") or owner.is_enabled():
                self.scaler = owner
        self._fixed: LossScales | None = None
        self._unscaled: set[int] = set()
        """The ids of the parameters whose gradients the scaler has already divided."""

    @property
    def skips_overflows(self) -> bool:
        return self.scaler is not None or any(own.skips_overflows for own in self._optimizers)

    @property
    def assumes_mean(self) -> bool:
        """Whether nobody has said how the replicas' gradients are reduced."""
        return self._reduction is None and self._model.gradient_divisor is None

    @property
    def divides_by_replicas(self) -> bool:
        return (self.assumes_mean and not self._has_global_loss) or self._reduction == "mean"

    def note_global_batch(self) -> None:
        """DTensor itself differentiates the loss of all replicas, unless DDP averages theirs."""
        self._has_global_loss = not self._model.data_groups

    def attach(self) -> list[Removable]:
        unscaled = self._unscaled  # Not self: a scaler may outlive the model.

        def unscale(method: Callable[..., Any], optimizer: Any) -> Any:
            result = method(optimizer)
            for group in optimizer.param_groups:
                unscaled.update(map(id, group["params"]))
            return result

        def update(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            unscaled.clear()
            return method(*args, **kwargs)

        if self.scaler is None:
            return []
        return [
            MethodWrapper(self.scaler, "unscale_", unscale),
            MethodWrapper(self.scaler, "update", update),
        ]

    def is_unscaled(self, parameter: torch.Tensor) -> bool:
        return id(parameter) in self._unscaled

    def loss_scale(self, optimizer: OptimizerAdapter | None = None) -> Factor | None:
        """None if nobody has said that there is one. Pass the optimizer, if one is stepping."""
        if self._fixed is not None:
            return self._fixed[optimizer]
        if self.scaler is not None:
            scale = private.scale_of(self.scaler)
            return 1.0 if scale is None else scale  # Until its first use, it has scaled nothing.
        if self._given is None:
            for own in self._optimizers if optimizer is None else [optimizer]:
                own_scale = own.loss_scale()
                if own_scale is not None:
                    return own_scale
            return None
        given = self._given() if callable(self._given) else self._given
        if isinstance(given, torch.Tensor):
            return given
        if not is_positive(given):
            raise ValueError(f"grad_scale gave {given!r}; it must give a positive number")
        return float(given)

    def copy_loss_scales(self) -> LossScales:
        copies: LossScales = {}
        for optimizer in (None, *self._optimizers):
            scale = self.loss_scale(optimizer)
            copies[optimizer] = scale.clone() if isinstance(scale, torch.Tensor) else scale
        return collections.defaultdict(lambda: copies[None], copies)

    @contextlib.contextmanager
    def using(self, copies: LossScales | None) -> Iterator[None]:
        """Within this, these are the loss scales, whatever has become of the real ones."""
        self._fixed = copies
        try:
            yield
        finally:
            self._fixed = None

    def weight_factors(self, optimizer: OptimizerAdapter | None = None) -> list[Factor]:
        scale = self.loss_scale(optimizer)
        return [] if scale is None else [scale]

    def activation_factors(self, optimizer: OptimizerAdapter | None = None) -> list[Factor]:
        """A replica's activations have the gradients of its own loss, not of the replicas' mean."""
        over_replicas: float = 1
        if self.divides_by_replicas:
            over_replicas = self.replicas
        elif self._reduction is None and self._model.gradient_divisor is not None:
            over_replicas = self._model.gradient_divisor(self.replicas)
        return [over_replicas, *self.weight_factors(optimizer)]
