"""The interface of an optimizer's adapter: when it steps, and where it keeps its tensors."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from shardscope.adapters.descriptions import WeightDescription
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.placement import ShardingInfo
from shardscope_hooks.attachments import Removable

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
_KEY_OF_SETTING = {
    "amsgrad": "max_exp_avg_sq",
    "momentum": "momentum_buffer",
    "centered": "grad_avg",
}


class Group(NamedTuple):
    settings: Mapping[str, Any]
    """Such as ``lr``."""
    parameters: Iterable[torch.Tensor]


class ClippingNorm(NamedTuple):
    value: torch.Tensor | float
    parameters: Iterable[torch.Tensor]
    """Those whose gradients it should cover."""


class OptimizerListener(Protocol):
    """Is told of the three moments of an optimizer's step, or of fewer if the step raises."""

    def update_begins(self, optimizer: OptimizerAdapter) -> None: ...

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        """With a closure, this comes after each of its runs."""

    def update_ends(self, optimizer: OptimizerAdapter) -> None: ...


class OptimizerAdapter:
    """One optimizer. This base class also stands for that of weights which have none."""

    skips_overflows = False
    """Whether it leaves the weights alone when their gradients overflow."""
    widens_state = False
    """Whether reading its state may make a copy in float32."""
    keeps_masters = False
    """Whether it updates float32 copies of 16-bit weights."""

    @property
    def optimizer(self) -> Any:
        """The user's object, if there is one."""
        return None

    def attach(self, listener: OptimizerListener) -> list[Removable]:
        return []

    def stay_attached(self) -> None:
        """Called before each step's passes, by which time a trainer may have replaced a method."""

    def around_step(self, listener: OptimizerListener) -> Callable[..., Any]:
        """What a method that takes the step is wrapped in, where there is no hook."""

        def step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            listener.update_begins(self)
            listener.gradients_ready(self)
            result = method(*args, **kwargs)
            self.note_result(result)
            listener.update_ends(self)
            return result

        return step

    def note_result(self, result: object) -> None:
        """What that method has returned."""

    def attach_to_zero_grad(self, cleared: Callable[[], None]) -> list[Removable]:
        """For a model whose ``.grad`` does not show when its gradients are cleared."""
        return []

    def interrupt(self) -> None:
        """The loop has moved on, although an update of this optimizer has begun and not ended."""

    def abandon(self) -> None:
        """The step of such an update has ended without it."""

    def parameters(self) -> Iterable[torch.Tensor]:
        return ()

    def groups(self) -> Iterable[Group]:
        """Its parameter groups, each with the model's own parameters that it is for."""
        return ()

    def gradient_start(self, parameter: torch.Tensor) -> int:
        """Where what :meth:`gradient` gives begins in the flattened parameter."""
        return 0

    def clipping_norm(self) -> ClippingNorm | None:
        """Just after a step that has clipped by a norm of its own."""
        return None

    def gradient(self, parameter: torch.Tensor) -> torch.Tensor | None:
        if parameter.grad is not None:
            return parameter.grad
        return getattr(parameter, "main_grad", None)

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        """The tensor that the step updates."""
        return None

    def state(self, parameter: torch.Tensor, key: str) -> torch.Tensor | None:
        """The state under this key, if it has one value for each element.

        Like :meth:`master`, it may raise ``Unmeasurable``.
        """
        return None

    def sharding(
        self, parameter: torch.Tensor, kind: str, weight: WeightDescription, view: RankView
    ) -> ShardingInfo:
        """How a weight's gradient, update or state is held."""
        if kind == kinds.WEIGHT_GRAD:
            return weight.sharding | ShardingInfo(withheld_because=weight.gradient_problem)
        return weight.sharding

    def loss_scale(self) -> torch.Tensor | float | None:
        return None

    def expected_keys(self) -> set[str] | None:
        """The per-element state that it will have after a step. None if that cannot be known."""
        return set()

    def existing_keys(self) -> set[str]:
        """The per-element state that it has now."""
        return set()


class ManualUpdate(OptimizerAdapter):
    """Whatever updates the weights after ``Monitor.step()``."""

    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._parameters = parameters

    def parameters(self) -> Iterable[torch.Tensor]:
        return self._parameters()


def per_element(state: Mapping[str, Any], like: torch.Tensor) -> dict[str, torch.Tensor]:
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.shape == like.shape and key != "step"
    }


def keys_of_classes(optimizers: Iterable[Any]) -> set[str] | None:
    """State is created by the first step, so the class has to tell. A subclass may add any."""
    keys: set[str] = set()
    for optimizer in optimizers:
        name = type(optimizer).__name__
        if name not in _STATE_KEYS:
            return None
        keys.update(_STATE_KEYS[name])
        for setting, key in _KEY_OF_SETTING.items():
            if any(group.get(setting) for group in optimizer.param_groups):
                keys.add(key)
    return keys


def check_kinds(wanted: Sequence[str], optimizers: Sequence[OptimizerAdapter]) -> None:
    """Raise ``ValueError`` for a kind that is neither built in nor state of these optimizers."""
    if kinds.UPDATE in wanted and not optimizers:
        raise ValueError("kinds has 'update', which needs the optimizer; pass it to watch()")
    state_kinds = [kind for kind in wanted if kind not in kinds.BUILT_IN]
    if not state_kinds:
        return
    keys: set[str] = set()
    has_unknown_class = False
    for optimizer in optimizers:
        expected = optimizer.expected_keys()
        has_unknown_class |= expected is None
        keys |= optimizer.existing_keys() | (expected or set())

    for kind in state_kinds:
        is_misspelt = difflib.get_close_matches(kind, [*kinds.BUILT_IN, kinds.SCALAR])
        may_come = has_unknown_class and kind.isidentifier() and not is_misspelt
        if kind not in keys and not may_come:
            state = ", ".join(sorted(keys)) or "none"
            if not optimizers:
                state = "none without an optimizer"
            raise ValueError(
                f"kinds has no {kind!r}; choose from {', '.join(kinds.BUILT_IN)}, or the"
                f" optimizer's per-element state ({state})"
            )
