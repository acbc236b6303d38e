"""What gradients have to be divided by to be those of the step's global loss."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from shardscope.adapters.descriptions import ModelDescription
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.private import scale_of
from shardscope.capture.step.deferred import Divisor, Factor, Number, divisor_on_device
from shardscope.capture.step.ledger import GradientLedger
from shardscope.capture.step.moments import Moments
from shardscope.capture.step.state import Interval, Step, Update
from shardscope.capture.weights.unscaling import RemainingScale
from shardscope.options import Options, is_positive
from shardscope_hooks import private

LossScales = dict[OptimizerAdapter | None, Number | None]


def assumes_mean(options: Options, model: ModelDescription) -> bool:
    """Whether neither the user nor a framework has said how replicas' gradients are reduced."""
    return options.grad_reduction is None and model.gradient_divisor is None


class GradientScaling(Moments):
    """Knows the loss scale, and how the replicas' gradients are reduced."""

    def __init__(
        self,
        options: Options,
        model: ModelDescription,
        optimizers: Sequence[OptimizerAdapter],
        ledger: GradientLedger,
        replicas: int,
    ) -> None:
        self._ledger = ledger
        self._remaining: RemainingScale | None = None
        """The latest of these, for a scale that the loop may divide out itself."""
        self._was_divided = False
        self.has_unknown_optimizer = any(other.expected_keys() is None for other in optimizers)
        self._model = model
        self._optimizers = optimizers
        self._reduction = options.grad_reduction
        self._assumes_mean = assumes_mean(options, model)
        self._has_global_loss = False
        self._latest_multiplier: Factor | None = None
        self._fixed: LossScales | None = None
        self._given_at_backward: Number | None = None
        """The value of ``grad_scale`` then. A loop may raise it before its optimizer steps."""
        self.replicas = replicas
        """How many replicas there are, as far as the layout is known."""
        self.adds_gradients = False
        """Whether the replicas' gradients have been found to be added, and not averaged."""
        self.scaler: Any = None
        """The ``GradScaler`` of the model's loss, once there is known to be one."""
        self.scaler_in_backward: Any = None
        """The ``GradScaler`` whose scaled loss is being backpropagated, until one is adopted."""
        self.unscaled: set[int] = set()
        """The ids of the parameters whose gradients the scaler has already divided."""

        # Only a scaler itself knows whether unscale_ has been called, so look behind get_scale.
        self._given = options.grad_scale
        owner = getattr(self._given, "__self__", self._given)
        if hasattr(owner, "unscale_"):
            self._given = 1.0
            if not hasattr(owner, "is_enabled") or owner.is_enabled():
                self.scaler = owner

    def pre_backward(self, step: Step, is_full: bool) -> None:
        # A scaler is the model's if the backward pass of a loss that it scaled reaches the model.
        if self.scaler is None:
            self.scaler = self.scaler_in_backward
        self._given_at_backward = None
        if self.may_be_divided_by_hand and step.is_measured and self._fixed is None:
            with private.outside_dispatch_modes():
                self._given_at_backward = _copy_of(self._given_scale())

    def post_step(self, step: Step) -> None:
        self._given_at_backward = None

    def post_gradients(self, step: Step, update: Update) -> None:
        """Fix the divisor of the activations' gradients, before the loss scale changes."""
        interval = step.interval
        step.has_loss_scale |= self.loss_scale(update.optimizer) is not None
        if interval.backwards and not interval.is_closed:
            interval.divisor = self.activation_divisor(interval, update.optimizer)

    def note_global_batch(self) -> None:
        """DTensor itself differentiates the loss of all replicas, unless DDP averages theirs."""
        self._has_global_loss = not self._model.data_groups

    def note_multiplier(self, interval: Interval, factor: Factor) -> None:
        """Weight gradients, but not those of activations, have been multiplied by a factor."""
        self._latest_multiplier = interval.multiplier = factor

    @property
    def skips_overflows(self) -> bool:
        """Whether an update is skipped if its gradients overflow."""
        by_optimizer = any(optimizer.skips_overflows for optimizer in self._optimizers)
        return by_optimizer or self.scaler is not None

    @property
    def divides_by_replicas(self) -> bool:
        return (self._assumes_mean and not self._has_global_loss) or self._reduction == "mean"

    @property
    def averaged_replicas(self) -> int:
        return 1 if self.adds_gradients else self.replicas

    # The loss scale.

    @property
    def may_be_divided_by_hand(self) -> bool:
        """Whether ``grad_scale`` is a number or a function, which says nothing of unscaling."""
        is_one = isinstance(self._given, (int, float)) and self._given == 1
        return not (self._given is None or is_one or self._model.hides_gradients)

    def loss_scale(self, optimizer: OptimizerAdapter | None = None) -> Number | None:
        """The loss scale, if there is known to be one. Pass the optimizer, if one is stepping."""
        if self._fixed is not None:
            return self._fixed[optimizer]
        if self.scaler is not None:
            scale = scale_of(self.scaler)
            return 1.0 if scale is None else scale  # Until its first use, it has scaled nothing.
        if self._given is not None:
            return self._given_scale()
        for candidate in self._optimizers if optimizer is None else [optimizer]:
            optimizers_scale = candidate.loss_scale()
            if optimizers_scale is not None:
                return optimizers_scale
        return None

    def _given_scale(self) -> Number:
        if self._given_at_backward is not None:
            return self._given_at_backward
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
            copies[optimizer] = None if scale is None else _copy_of(scale)
        return collections.defaultdict(lambda: copies[None], copies)

    @contextlib.contextmanager
    def using(self, copies: LossScales | None) -> Iterator[None]:
        """Take these copies for the loss scales, whatever has become of the real ones."""
        self._fixed = copies
        try:
            yield
        finally:
            self._fixed = None

    # Divisors.

    def loss_factors(self, optimizer: OptimizerAdapter | None = None) -> list[Factor]:
        """What the gradients of a backward pass are multiplied by."""
        scale = self.loss_scale(optimizer)
        return [] if scale is None else [scale]

    def weight_factors(
        self, optimizer: OptimizerAdapter | None = None, owner: OptimizerAdapter | None = None
    ) -> list[Factor]:
        """What weight gradients are still multiplied by, unless the scaler has unscaled them.

        Pass the ``optimizer`` that is stepping, if any, and the weights' ``owner``, if it is known.
        """
        scale = self.loss_scale(optimizer)
        if scale is None or not self.may_be_divided_by_hand:
            return [] if scale is None else [scale]
        if self._remaining is not None and self._remaining.is_ready():
            self._was_divided = bool(self._remaining.is_divided())
        sampled = owner if owner in self._optimizers else optimizer
        so_far = self._ledger.so_far(sampled or self._optimizers[0])
        self._remaining = RemainingScale(scale, so_far, self.replicas, self._was_divided)
        return [self._remaining]

    def activation_divisor(self, interval: Interval, optimizer: OptimizerAdapter) -> Divisor:
        """What the gradients of an interval's backward passes have to be divided by."""
        return Divisor(self._activation_factors(optimizer), over=interval.multiplier)

    def _activation_factors(self, optimizer: OptimizerAdapter | None = None) -> list[Factor]:
        # A replica's activations have the gradients of its own loss, not of the replicas' mean.
        over_replicas: float = 1
        if self.divides_by_replicas:
            over_replicas = self.averaged_replicas
        elif self._reduction is None and self._model.gradient_divisor is not None:
            over_replicas = self._model.gradient_divisor(self.replicas)
        return [over_replicas, *self.loss_factors(optimizer)]

    # Histograms. Bins cannot be rescaled afterwards, so they need the divisor before it is certain.

    def expected_divisor(self) -> tuple[list[Factor], Factor]:
        """Predict the arguments of the activations' ``Divisor``."""
        multiplier = self._latest_multiplier
        if multiplier is None and self._model.expected_multiplier is not None:
            multiplier = self._model.expected_multiplier()
        return self._activation_factors(), 1.0 if multiplier is None else multiplier

    def histogram_divisor(self, interval: Interval) -> Number:
        """The divisor for a kernel that bins an activation's gradient now."""
        if interval.histogram_divisor is None:
            interval.histogram_divisor = self.expected_divisor()
            self.note_binned(interval, *interval.histogram_divisor)
        with private.outside_dispatch_modes():
            return divisor_on_device(*interval.histogram_divisor)

    def note_binned(self, interval: Interval, factors: list[Factor], over: Factor) -> None:
        """Keep a prediction that bins have used, so that they are dropped if it proves wrong."""
        with private.outside_dispatch_modes():
            interval.binned_with.append(Divisor(factors, over))


def _copy_of(number: Number) -> Number:
    return number.clone() if isinstance(number, torch.Tensor) else number
