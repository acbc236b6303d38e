"""What gradients have been multiplied by, compared with those of the step's global loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardscope import private
from shardscope.adapters.base import Removable
from shardscope.adapters.optimizers import Driver
from shardscope.adapters.stack import Stack
from shardscope.capture.tally import Divisor, Factor
from shardscope.core import kinds
from shardscope.options import Options, is_positive
from shardscope_hooks.attachments import MethodWrapper


class Scales:
    def __init__(
        self, options: Options, stack: Stack, drivers: Sequence[Driver], replicas: int
    ) -> None:
        self._stack = stack
        self._drivers = drivers
        self._replicas = replicas
        self._reduction = options.grad_reduction
        given = options.grad_scale
        # Only the scaler itself knows whether unscale_ has been called, so look behind get_scale.
        owner = given if hasattr(given, "unscale_") else getattr(given, "__self__", None)
        is_scaler = hasattr(owner, "unscale_")
        self.scaler: Any = owner if is_scaler and getattr(owner, "is_enabled", bool)() else None
        self._given = 1.0 if is_scaler else given
        self._unscaled: list[Any] = []
        self._expected: tuple[Factor, Divisor] | None = None
        self._of_weights: Factor = 1.0

    def attach(self) -> list[Removable]:
        if self.scaler is None:
            return []

        def unscale(method: Callable[..., Any], optimizer: Any) -> Any:
            result = method(optimizer)
            self._unscaled.append(optimizer)
            return result

        def update(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self._unscaled.clear()
            return method(*args, **kwargs)

        scaler = self.scaler
        return [MethodWrapper(scaler, "unscale_", unscale), MethodWrapper(scaler, "update", update)]

    @property
    def skips_overflows(self) -> bool:
        return self.scaler is not None or any(driver.skips_overflows for driver in self._drivers)

    def loss_scale(self) -> Factor | None:
        """None if nobody has said that there is one."""
        if self.scaler is not None:
            scale = private.scale_of(self.scaler)
            return 1.0 if scale is None else scale  # Until its first use, it has scaled nothing.
        if self._given is None:
            scales = (driver.loss_scale() for driver in self._drivers)
            return next((scale for scale in scales if scale is not None), None)
        given = self._given() if callable(self._given) else self._given
        if isinstance(given, torch.Tensor):
            return given
        if not is_positive(given):
            raise ValueError(f"grad_scale gave {given!r}; it must give a positive number")
        return float(given)

    def unscaled_parameters(self) -> set[int]:
        """The ids of those whose gradients the scaler has already divided."""
        groups = (group for optimizer in self._unscaled for group in optimizer.param_groups)
        return {id(parameter) for group in groups for parameter in group["params"]}

    def of_weights(self, unscaled: bool) -> Divisor:
        """The divisor of the weight gradients that are about to be measured."""
        scale = None if unscaled else self.loss_scale()
        self._of_weights = 1.0 if scale is None else scale
        return Divisor([self._of_weights])

    def of_activations(self) -> tuple[Divisor, Divisor | None]:
        """The divisor of the activation gradients so far, and what histograms took it to be."""
        expected, self._expected = self._expected, None
        return Divisor(self._activation_factors(final=True)), expected and expected[1]

    def for_histogram(self, kind: str) -> Factor:
        """Bins cannot be rescaled afterwards, so they need the divisor before it is certain."""
        if kind == kinds.WEIGHT_GRAD:
            factor = self._of_weights
        else:
            if self._expected is None:
                factors = self._activation_factors(final=False)
                wide = [f.double() if isinstance(f, torch.Tensor) else f for f in factors]
                self._expected = math.prod(wide), Divisor(factors)
            factor = self._expected[0]
        return factor.reshape(()) if isinstance(factor, torch.Tensor) else factor

    def describe_reduction(self) -> str:
        """For the start-up line, where the monitor had to assume something."""
        if self._replicas > 1 and self._reduction is None and self._found_reduction() is None:
            return "replicas' gradients taken to be averaged (grad_reduction='mean')"
        return ""

    def _found_reduction(self) -> float | None:
        return self._stack.first(lambda adapter: adapter.data_factor())

    def _activation_factors(self, final: bool) -> list[Factor]:
        data = None if self._reduction else self._found_reduction()
        if data is None:
            data = 1 if self._reduction == "sum" else self._replicas
        late = [adapter.late_factor(final) for adapter in self._stack.adapters]
        return [float(data), *(f for f in (self.loss_scale(), *late) if f is not None)]
