"""Tell whether an optimizer's step belongs to the same turn of the loop as the one before it.

A GAN's generator G may step at every third turn only. The updates ``D D G D`` then look the same
whether G ends the second turn or begins the third. Only the loop's code tells: within one turn, it
calls the optimizers from top to bottom.
"""

from __future__ import annotations

import inspect
from collections.abc import Collection, Sequence
from types import CodeType

from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope_hooks import private

_CallStack = list[tuple[CodeType, int]]
"""The function and the line of each call that is under way, from the outermost."""


class Turns:
    def __init__(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        self._places = {optimizer: place for place, optimizer in enumerate(optimizers)}
        self._occasional: set[OptimizerAdapter] = set()
        self._latest: tuple[OptimizerAdapter, _CallStack] | None = None

    def begins_turn(self, optimizer: OptimizerAdapter, updated: Collection[object]) -> bool:
        """Take in an update that begins now, after those of the ``updated`` optimizers."""
        if len(self._places) == 1 or private.in_backward():
            return optimizer in updated
        stack = _call_stack()
        latest, self._latest = self._latest, (optimizer, stack)
        if optimizer in updated:
            self._occasional.update(other for other in self._places if other not in updated)
            return True
        if latest is None or not updated:
            return False
        # An inner loop may pick optimizers in any order, so one more sign is needed.
        may_be_first = self._places[optimizer] < self._places[latest[0]]
        return (may_be_first or optimizer in self._occasional) and _is_above(stack, latest[1])


def _call_stack() -> _CallStack:
    stack, frame = [], inspect.currentframe()
    while frame is not None:
        stack.append((frame.f_code, frame.f_lineno))
        frame = frame.f_back
    return stack[::-1]


def _is_above(one: _CallStack, other: _CallStack) -> bool:
    """Whether one call comes from an earlier line than another, where their stacks part."""
    for (function, line), (other_function, other_line) in zip(one, other, strict=False):
        if function is not other_function:
            return False
        if line != other_line:
            return line < other_line
    return False
