"""Notice gradients that something other than the given optimizers takes, or changes."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping

import torch

from shardscope_hooks import private
from shardscope_hooks.attachments import Removable

_TAKEN = (
    "it is trained, but its gradient is taken away before the step ends; pass watch() the"
    " optimizer or the engine that takes it, or call monitor.step() before that does"
)
_USED = (
    "it belongs to no optimizer that watch() was given, and something else has changed or cleared"
    " its gradient; pass a list of all optimizers"
)

_State = tuple[int, int | None] | None
"""Changes when a parameter's gradient is replaced or edited."""


class StrayGradients:
    """Weights are known by their numbers among the watched ones."""

    def __init__(self) -> None:
        self._hooks: list[Removable] = []
        self._accumulated: dict[int, torch.Tensor] = {}
        self._first_versions: dict[int, int | None] = {}
        """Of the weights that the first step's backward passes have left a gradient."""
        self._taken: set[int] = set()
        self._after_backward: dict[int, tuple[_State, int | None]] = {}
        """For each weight of no optimizer, the state of its gradient, and its own version."""
        self._owned_sample: tuple[torch.Tensor, _State] | None = None

    def watch_first_step(self, parameters: Iterable[tuple[int, torch.Tensor]]) -> None:
        """A hook on every weight would cost too much at every step."""
        for number, parameter in parameters:
            if parameter.requires_grad and not torch.nn.parameter.is_lazy(parameter):
                hook = functools.partial(self._accumulated.__setitem__, number)
                self._hooks.append(parameter.register_post_accumulate_grad_hook(hook))  # type: ignore[no-untyped-call]

    def remove(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()
        self._accumulated.clear()
        self._first_versions.clear()

    def note(self, unowned: Mapping[int, torch.Tensor], owned: Iterator[torch.Tensor]) -> None:
        """Call it after a backward pass, and after whatever is done to all gradients alike."""
        while self._accumulated:
            number, parameter = self._accumulated.popitem()
            if parameter.grad is None:
                self._taken.add(number)
            else:
                self._first_versions[number] = private.version(parameter)
        self._after_backward = {
            number: (_state(parameter), private.version(parameter))
            for number, parameter in unowned.items()
        }
        sample = next((own for own in owned if own.grad is not None), None) if unowned else None
        self._owned_sample = None if sample is None else (sample, _state(sample))

    @property
    def unowned(self) -> list[int]:
        """Those that were last noted."""
        return list(self._after_backward)

    def end_step(self) -> None:
        self.remove()
        self._after_backward = {}
        self._owned_sample = None

    def problem(self, number: int, parameter: torch.Tensor, has_gradient: bool) -> str | None:
        """Why the gradient that a weight shows now is not the one that it is trained with."""
        if number not in self._after_backward:
            # A loop may also freeze a weight by deleting its gradient, but then it does not change.
            version = private.version(parameter)
            if not has_gradient and self._first_versions.get(number, version) != version:
                self._taken.add(number)
            return _TAKEN if number in self._taken and not has_gradient else None
        if number in self._taken and not has_gradient:
            return _TAKEN
        state, version = self._after_backward[number]
        if state is None or state == _state(parameter):
            return None
        if has_gradient and version == private.version(parameter) and self._owned_sample:
            sample, sample_state = self._owned_sample
            if _state(sample) != sample_state:  # All gradients were averaged, for example.
                return None
        return _USED


def _state(parameter: torch.Tensor) -> _State:
    gradient = parameter.grad
    return None if gradient is None else (id(gradient), private.version(gradient))
