"""``torch.optim`` optimizers, followed through step hooks: replacing ``step`` upsets schedulers."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from shardscope.adapters import private
from shardscope.adapters.base import is_a
from shardscope.adapters.optimizers import (
    Group,
    OptimizerAdapter,
    OptimizerListener,
    Piece,
    keys_of_classes,
    may_scale_state,
    per_element,
    true_state,
)
from shardscope_hooks.attachments import MethodWrapper, Removable
from shardscope_hooks.tensors import Unmeasurable

_OTHER_SHAPE = (
    "the optimizer keeps it in another shape than the weight's, as when it shards, stacks or"
    " factors its state, and nothing says which elements those are; to log it, pass"
    " monitor.capture_grads() a piece of the gradient in the state's shape, or keep it as a DTensor"
)

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class TorchOptimizer(OptimizerAdapter):
    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._reference = weakref.ref(optimizer)
        self._hooks: _StepHooks | None = None
        self.widens_state = any(map(may_scale_state, self._stateful))

    @property
    def optimizer(self) -> Any:
        return self._reference()

    def attach(self, listener: OptimizerListener) -> list[Removable]:
        self._hooks = _StepHooks(self, listener)
        return [
            self.optimizer.register_step_pre_hook(private.uncompiled(self._hooks.before)),
            self.optimizer.register_step_post_hook(private.uncompiled(self._hooks.after)),
        ]

    def attach_to_zero_grad(self, cleared: Callable[[], None]) -> list[Removable]:
        def zero_grad(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            cleared()
            return method(*args, **kwargs)

        return [MethodWrapper(self.optimizer, "zero_grad", zero_grad)]

    def interrupt(self) -> None:
        if self._hooks is not None:
            self._hooks.interrupt()

    def abandon(self) -> None:
        if self._hooks is not None:
            self._hooks.abandon()

    def parameters(self) -> Iterable[torch.Tensor]:
        for group in self.groups():
            yield from group.parameters

    def groups(self) -> Iterable[Group]:
        for optimizer in _members(self.optimizer) or [self.optimizer]:
            for group in getattr(optimizer, "param_groups", ()):
                yield Group(group, group["params"])

    @property
    def keeps_masters(self) -> bool:  # type: ignore[override]
        """Whether the state has a master copy of each weight, or what rounding has lost."""
        for optimizer in self._stateful:
            sample = next(iter(optimizer.state.values()), None)
            keys = sample if isinstance(sample, dict) else ()
            if getattr(optimizer, "master_weights", False) or any(map(_is_master, keys)):
                return True
        return False

    def master(self, parameter: torch.Tensor) -> torch.Tensor | None:
        return parameter

    def state(self, parameter: torch.Tensor, key: str) -> torch.Tensor | None:
        for optimizer in self._stateful:
            if parameter in optimizer.state:
                stored = per_element(optimizer.state[parameter], parameter).get(key)
                other = optimizer.state[parameter].get(key)
                if stored is None and isinstance(other, torch.Tensor) and other.dim():
                    raise Unmeasurable(_OTHER_SHAPE)
                return true_state(optimizer, parameter, key, stored)
        return None

    def state_piece(self, parameter: torch.Tensor, key: str, piece: Piece) -> torch.Tensor | None:
        for optimizer in self._stateful:
            stored = optimizer.state.get(parameter, {}).get(key)
            if isinstance(stored, torch.Tensor) and stored.shape == piece.shape and key != "step":
                return true_state(optimizer, parameter, key, stored)
            stacks = _stacked_state(optimizer, parameter, key)
            if len(stacks) == 1 and stacks[0].shape == piece.stack_shape:
                return true_state(optimizer, parameter, key, stacks[0][piece.place_in_stack])
            if stacks:
                raise Unmeasurable(_OTHER_SHAPE)
        return None

    def loss_scale(self) -> torch.Tensor | None:
        return getattr(self.optimizer, "grad_scale", None)  # A scaler lends it to a fused step.

    def expected_keys(self) -> set[str] | None:
        return keys_of_classes(self._stateful)

    def existing_keys(self) -> set[str]:
        return {key for parameter in self.parameters() for key in self._state(parameter)}

    @property
    def _stateful(self) -> list[Any]:
        """The optimizers that hold the state. ``ZeroRedundancyOptimizer`` has an inner one."""
        if is_a(self.optimizer, "ZeroRedundancyOptimizer"):
            return [getattr(self.optimizer, "optim", self.optimizer)]
        return _members(self.optimizer) or [self.optimizer]

    def _state(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        for optimizer in self._stateful:
            # The state is a defaultdict, in which looking a parameter up would create an entry.
            if parameter in optimizer.state:
                return per_element(optimizer.state[parameter], parameter)
        return {}


def _stacked_state(optimizer: Any, parameter: torch.Tensor, key: str) -> list[torch.Tensor]:
    """The state in a weight's parameter group that has a dim more than the weights. An optimizer
    that updates a stack of weights at once keeps that under one of them.
    """
    stacks = []
    for group in optimizer.param_groups:
        if any(member is parameter for member in group["params"]):
            for member in group["params"]:
                stored = optimizer.state.get(member, {}).get(key)
                if isinstance(stored, torch.Tensor) and stored.dim() == member.dim() + 1:
                    stacks.append(stored)
    return stacks


def _is_master(key: object) -> bool:
    return any(word in str(key) for word in ("master", "kahan", "compensation"))


def _members(container: Any) -> list[torch.optim.Optimizer]:
    """The optimizers that a container such as torchtitan's steps, or none for a plain optimizer."""
    members = getattr(container, "__dict__", {}).get("optimizers")
    if isinstance(members, dict):
        members = list(members.values())
    if not isinstance(members, (list, tuple)):
        return []
    return [member for member in members if isinstance(member, torch.optim.Optimizer)]


class _Keywords(dict[str, Any]):
    """The keyword arguments of a call. Unlike a plain dict, it can be referred to weakly."""


class _StepHooks:
    """Turns torch's step hooks into the three moments of one update.

    A subclass that calls ``super().step()`` fires the hooks twice, nested, and only the outer pair
    is the update. A ``step`` that raises fires no second hook, so the next call would look nested
    too. Three things show that it is not: the failed call's arguments have been freed, the model
    has run since, or the calls would nest deeper than the optimizer's classes allow.
    """

    def __init__(self, adapter: OptimizerAdapter, listener: OptimizerListener) -> None:
        self._adapter = adapter
        self._listener = listener
        self._depth = 0
        self._outer_keywords: weakref.ref[_Keywords] | None = None
        """The outer call's arguments, which are freed when it ends. None if calls cannot nest."""
        self._has_gradients = False
        self._in_closure = False
        self._has_returned = False
        """Whether an inner ``step`` of this update has returned."""
        self._may_have_failed = False

    def before(
        self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Arguments | None:
        max_depth = private.hooked_steps(optimizer)
        if self._outer_keywords is None or self._outer_keywords() is None:
            self.interrupt()
        if self._depth and not self._may_have_failed:
            self._depth = min(self._depth + 1, max_depth)
            return None

        self._depth = 1
        self._has_gradients = self._has_returned = self._may_have_failed = False
        self._listener.update_begins(self._adapter)
        # With a closure, there are no gradients until it has run.
        if callable(kwargs.get("closure")):
            kwargs = {**kwargs, "closure": self._watching(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (args[0], self._watching(args[1]), *args[2:])
        else:
            self._gradients_ready()
        self._outer_keywords = None
        if max_depth > 1:
            kwargs = _Keywords(kwargs)
            self._outer_keywords = weakref.ref(kwargs)
        return args, kwargs

    def after(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._depth == 1:
            self._end()
        elif self._depth > 1:
            self._depth -= 1
            self._has_returned = True

    def interrupt(self) -> None:
        if not self._depth or self._in_closure:
            return
        if self._has_returned:  # The weights were updated, whatever happened afterwards.
            self._end()
        else:
            self._may_have_failed = True

    def abandon(self) -> None:
        self._depth = 0

    def _watching(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate(*args: Any, **kwargs: Any) -> Any:
            self._in_closure = True
            try:
                loss = closure(*args, **kwargs)
            except BaseException:
                self._may_have_failed = True  # If the step goes on all the same, it still ends.
                raise
            finally:
                self._in_closure = False
            self._gradients_ready()
            return loss

        return evaluate

    def _gradients_ready(self) -> None:
        if self._depth:
            self._has_gradients = True
            self._listener.gradients_ready(self._adapter)

    def _end(self) -> None:
        if not self._has_gradients:  # It never ran its closure.
            self._gradients_ready()
        self._depth = 0
        self._listener.update_ends(self._adapter)
