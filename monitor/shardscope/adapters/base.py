"""The interface of an adapter, and the events that it passes on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
from torch import nn

from shardscope.adapters.descriptions import (
    ExpertParts,
    ModelDescription,
    ModuleCall,
    RankDescription,
    TensorDescription,
    WeightDescription,
)
from shardscope.adapters.model import Chunk, Node, Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.core.grid import RankView
from shardscope_hooks.attachments import Removable
from shardscope_hooks.attention.logits import Describe


class LoopListener(Protocol):
    """Receives the events of a framework's training loop that no hook would show."""

    def gradients_cleared(self) -> None:
        """All gradients accumulated so far have been thrown away."""

    def gradients_multiplied(self, factor: float | torch.Tensor) -> None:
        """Weight gradients, but not those of activations, have been multiplied by the factor."""

    def iteration_shadowed(self) -> None:
        """The other ranks have run an iteration that this one had no input for."""

    def backward_is_split(self) -> None:
        """A pipeline schedule runs the model, so ``ModelDescription.splits_backward`` is true."""

    def withhold_step(self, message: str) -> None:
        """Log nothing of the open step, whose numbers would be wrong, and warn of that once."""

    def paused(self) -> AbstractContextManager[None]:
        """Ignore the passes in the block, which serve some purpose other than training."""

    def current_pass(self) -> object:
        """Return the call of a root that is under way, or None."""

    def replaying(self, forward_pass: object) -> AbstractContextManager[None]:
        """Mark a block that recomputes part of a pass, for the tensors that get its gradients."""

    def guard(self, what: str) -> AbstractContextManager[None]:
        """Report what the block raises as the monitor's fault, and keep it from training."""


class AttentionListener(Protocol):
    def described(self, describe: Describe) -> AbstractContextManager[None]:
        """Mark a block in which the running module computes the described attention."""

    def see_attention(self, describe: Describe) -> None:
        """The module that is running computes that attention."""

    def may_measure(self) -> bool:
        """Whether an attention call of the module that is running may be measured at this step."""


class ExpertListener(Protocol):
    """Receives the parts of an expert layer's call that no tap can pick."""

    @property
    def trace_parts(self) -> Callable[[ExpertParts, bool], None]:
        """A function for compiled code, of some parts and of whether a call begins with them. It
        does not keep the monitor alive.
        """

    def wants_parts(self) -> bool: ...

    def forget_parts(self) -> None:
        """A call begins."""

    def see_parts(self, parts: ExpertParts) -> None: ...


class Adapter:
    """One framework's knowledge of a model and its optimizer.

    The methods are in the order in which they are first called. Each default says nothing.
    """

    @staticmethod
    def unwrap(module: nn.Module) -> nn.Module | None:
        """Return the module inside a wrapper that the one-process model would not have."""
        return None

    @staticmethod
    def rename(owner: Node, key: str, member: object) -> str | None:
        """Return the one-process model's key for a child or a parameter, if it differs."""
        return None

    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        """``given`` has what the user passed for each chunk: a module or a pipeline stage.

        Raises ``ValueError`` for a model that cannot be watched.
        """

    def adapt_optimizer(self, optimizer: object) -> OptimizerAdapter | None:
        """Adapt an optimizer of this framework's. ``optimizer`` is None if none was given."""
        return None

    def describe_model(self) -> ModelDescription:
        return ModelDescription()

    def describe_ranks(self) -> RankDescription:
        return RankDescription()

    def attach(self, listener: LoopListener, view: RankView) -> list[Removable]:
        """Add whatever hooks the framework needs."""
        return []

    def attach_to_attention(self, listener: AttentionListener) -> list[Removable]:
        """Follow the functions that compute attention, if an attention kind is wanted."""
        return []

    def attach_to_experts(self, listener: ExpertListener) -> list[Removable]:
        """Follow the functions that compute experts, if their outputs are wanted."""
        return []

    def describe_tensor(self, call: ModuleCall, view: RankView) -> TensorDescription:
        return TensorDescription()

    def describe_weight(self, weight: Weight, view: RankView) -> WeightDescription:
        return WeightDescription()


def is_a(thing: object, *names: str, package: str = "") -> bool:
    """Recognise an object by the name of its class or a base class, without importing it."""
    return any(
        cls.__name__ in names and cls.__module__.startswith(package) for cls in type(thing).__mro__
    )


def named_arguments(
    names: Sequence[str], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """A call's arguments by name, given the names of its first ones."""
    return {**dict(zip(names, args, strict=False)), **kwargs}


def all_nodes(chunks: Sequence[Chunk]) -> list[Node]:
    return [node for chunk in chunks for node in chunk.nodes]


def all_weights(chunks: Sequence[Chunk]) -> list[Weight]:
    return [weight for chunk in chunks for weight in chunk.weights]


def all_wrappers(chunks: Sequence[Chunk]) -> list[nn.Module]:
    return [wrapper for chunk in chunks for wrapper in chunk.wrappers]
