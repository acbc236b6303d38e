"""The interface of an optimizer's adapter: when it steps, and where it keeps its tensors.

The functions below it are what the adapters of several frameworks share.
"""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from shardscope.adapters import private
from shardscope.adapters.descriptions import WeightDescription
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.placement import ShardingInfo
from shardscope_hooks.attachments import Removable
from shardscope_hooks.tensors import Unmeasurable, dtype_name

MASTER = "master_param"
"""The state key under which TransformerEngine's ``FusedAdam`` keeps a weight's master copy."""

_TRAINERS_WRAPPERS = {"DeepSpeedOptimizerWrapper", "LightningOptimizer", "_FabricOptimizer"}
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
    """The parameter group's hyperparameters, such as ``lr``."""
    parameters: Iterable[torch.Tensor]


class ClippingNorm(NamedTuple):
    value: torch.Tensor | float
    parameters: Iterable[torch.Tensor]
    """The parameters whose gradients the norm should cover."""


class Piece(NamedTuple):
    """The form of this rank's piece of a gradient that an optimizer has reduced itself."""

    shape: torch.Size
    stack_shape: torch.Size | None
    """The shape of the stack of several weights' pieces that it is a view of, if it is one."""
    place_in_stack: int


class OptimizerListener(Protocol):
    """Receives the three moments of an optimizer's step, or fewer if the step raises."""

    def update_begins(self, optimizer: OptimizerAdapter) -> None: ...

    def gradients_ready(self, optimizer: OptimizerAdapter) -> None:
        """The gradients are final. With a closure, this comes after each of its runs."""

    def update_ends(self, optimizer: OptimizerAdapter) -> None: ...


class OptimizerAdapter:
    """One optimizer. This base class also stands for that of weights which have none."""

    skips_overflows = False
    """Whether the optimizer leaves the weights alone when their gradients overflow."""
    widens_state = False
    """Whether reading the optimizer's state may make a copy in float32."""
    keeps_masters = False
    """Whether the optimizer updates float32 master copies of 16-bit weights."""

    @property
    def optimizer(self) -> Any:
        """The user's object, if there is one."""
        return None

    def attach(self, listener: OptimizerListener) -> list[Removable]:
        return []

    def stay_attached(self) -> None:
        """Restore the wrappers before each step's passes, in case a trainer has replaced them."""

    def around_step(self, listener: OptimizerListener) -> Callable[..., Any]:
        """Make the wrapper for a step method, for an optimizer that offers no hook."""

        def step(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            listener.update_begins(self)
            listener.gradients_ready(self)
            result = method(*args, **kwargs)
            self.note_result(result)
            listener.update_ends(self)
            return result

        return step

    def note_result(self, result: object) -> None:
        """Receive what the wrapped step method has returned."""

    def attach_to_zero_grad(self, cleared: Callable[[], None]) -> list[Removable]:
        """Report ``zero_grad``, for a model whose ``.grad`` may not show when it is cleared."""
        return []

    def interrupt(self) -> None:
        """The loop has moved on, although an update of this optimizer has begun and not ended."""

    def abandon(self) -> None:
        """The monitor's step has ended without the update that was interrupted."""

    def parameters(self) -> Iterable[torch.Tensor]:
        return ()

    def groups(self) -> Iterable[Group]:
        """The parameter groups, each with the model's own parameters and not master copies."""
        return ()

    def gradient_start(self, parameter: torch.Tensor) -> int:
        """The offset of this rank's piece of the gradient in the flattened parameter."""
        return 0

    def clipping_norm(self) -> ClippingNorm | None:
        """The norm by which the step that has just ended clipped, if it computes its own."""
        return None

    def clipping_limit(self) -> float:
        """The norm that the optimizer's own step clips the gradients to, or 0 if it does not."""
        return 0.0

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

    def state_piece(self, parameter: torch.Tensor, key: str, piece: Piece) -> torch.Tensor | None:
        """The state under this key, if it is laid out like this rank's piece of the gradient. It
        may raise ``Unmeasurable``.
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
        """The keys of the per-element state after a step, or None if they cannot be known."""
        return set()

    def existing_keys(self) -> set[str]:
        """The keys of the per-element state that exists so far."""
        return set()


class ManualUpdate(OptimizerAdapter):
    """Whatever updates the weights after ``Monitor.step()``."""

    def __init__(self, parameters: Callable[[], Iterable[torch.Tensor]]) -> None:
        self._parameters = parameters

    def parameters(self) -> Iterable[torch.Tensor]:
        return self._parameters()


def unwrap_optimizer(optimizer: object) -> object:
    """Take off the wrappers of Accelerate and Lightning, which only pass for optimizers."""
    is_wrapper = any(cls.__name__ in _TRAINERS_WRAPPERS for cls in type(optimizer).__mro__)
    if isinstance(optimizer, torch.optim.Optimizer) and not private.has_step_hooks(optimizer):
        is_wrapper = True
    if not is_wrapper:
        return optimizer
    inner = vars(optimizer).get("optimizer") or vars(optimizer).get("_optimizer")
    return optimizer if inner is None else unwrap_optimizer(inner)


def per_element(state: Mapping[str, Any], like: torch.Tensor) -> dict[str, torch.Tensor]:
    """The entries of a parameter's state that have one value for each element of ``like``."""
    return {
        key: value
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and value.shape == like.shape and key != "step"
    }


def keys_of_classes(optimizers: Iterable[Any]) -> set[str] | None:
    """Predict the state keys from the classes, since only the first step creates the state. The
    result is None for an unknown class, even a subclass, which may add any key.
    """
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


def check_kinds(
    wanted: Sequence[str], state_kinds: Sequence[str], optimizers: Sequence[OptimizerAdapter]
) -> None:
    """Raise ``ValueError`` for a kind that is neither built in nor state of these optimizers."""
    if kinds.UPDATE in wanted and not optimizers:
        raise ValueError("kinds has 'update', which needs the optimizer; pass it to watch()")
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


def may_scale_state(optimizer: Any) -> bool:
    """Whether the optimizer may keep its state in fewer bits, as TransformerEngine's does."""
    return hasattr(optimizer, "get_unscaled_state") or hasattr(optimizer, "_scales")


def true_state(
    optimizer: Any, parameter: torch.Tensor, key: str, stored: torch.Tensor | None
) -> torch.Tensor | None:
    """Decode state that is kept in fewer bits. float8 state is a tensor that dequantises itself.

    Raises:
        Unmeasurable: The state has a scale that cannot be read.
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
    """Rebuild a master weight from its rounded upper 16 bits, the weight, and the remainder."""
    upper = weight.detach().view(torch.int16).to(torch.int32)
    return upper.bitwise_left_shift_(16).add_(remainder).view(torch.float32)
