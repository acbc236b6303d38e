"""Say when in a step a tensor was seen, in a way that compares across ranks and stages."""

from __future__ import annotations

from typing import Any, Final

# A time is one integer below 2**53, so that it survives a float64 column. From the top: the
# microbatch, forward or backward, the stage in the order of that pass, and the position in it.
_POSITION_BITS: Final = 24
_STAGE_BITS: Final = 11
_BACKWARD: Final = 1 << (_POSITION_BITS + _STAGE_BITS)
_MICROBATCH_SHIFT: Final = _POSITION_BITS + _STAGE_BITS + 1
_LAST_STAGE: Final = (1 << _STAGE_BITS) - 1


def microbatch_of(time: float) -> int:
    return int(time) >> _MICROBATCH_SHIFT


def start_of(microbatch: int) -> int:
    """The earliest time of a microbatch. Adding it to a time moves that by so many microbatches."""
    return microbatch << _MICROBATCH_SHIFT


def start_of_pass(time: Any) -> Any:
    """The earliest time of the same microbatch's forward or backward pass, through all stages."""
    return time - time % _BACKWARD


def forward_stage_of(time: int) -> int:
    return time % _BACKWARD >> _POSITION_BITS


def position_of(time: int) -> int:
    """A tensor's position within its stage's pass, counted from 1."""
    return time % (1 << _POSITION_BITS)


def delay_of(stages: int) -> int:
    """How much later a forward pass is, and how much earlier a backward pass, so many stages on."""
    return stages << _POSITION_BITS


class Clock:
    """Counts the microbatches of one model chunk from one optimizer step to the next, and the
    tensors within each.
    """

    def __init__(self, stage: int) -> None:
        self.stage = stage
        self.microbatch = 0
        self.calls: list[int | None] = []
        """The rows of this microbatch's forward pass, in the order in which they were called."""
        self._earlier_calls: dict[tuple[int | None, ...], None] = {}
        self.forward_start = stage << _POSITION_BITS
        self._backward_start = 0
        self.position = 0
        """How many tensors of this microbatch's forward pass have been seen."""
        self.has_seen_input = False
        """Whether what the stage has received for this microbatch has been looked at."""
        self._has_entered_root = False
        self._in_backward: int | None = None
        """The microbatch of the latest gradient."""
        self._backward_position = 0
        self._has_advanced_since_backward = False

    def enter_root(self) -> None:
        """The chunk is being called: a new microbatch, unless one has only just begun."""
        if self._has_entered_root or self._in_backward == self.microbatch:
            self._advance()
        self._has_entered_root = True

    def enter_module(self) -> None:
        """A module is called outside any root. There, a backward pass ends the microbatch."""
        if self._in_backward == self.microbatch:
            self._advance()

    def forward_time(self) -> int:
        self.position += 1
        return self.forward_start | self.position

    def latest_forward_time(self) -> int:
        return self.forward_start | self.position

    def backward_time(self, microbatch: int | None) -> int:
        """The time of a gradient. Replayed and compiled code cannot name its microbatch, so it
        continues the backward pass under way, or else begins that of the latest microbatch.
        """
        if microbatch is None:
            microbatch = self.microbatch
            if self._in_backward is not None and not self._has_advanced_since_backward:
                microbatch = self._in_backward
        if microbatch != self._in_backward:
            self._in_backward = microbatch
            self._backward_position = 0
            stage = (_LAST_STAGE - self.stage) << _POSITION_BITS
            self._backward_start = start_of(microbatch) | _BACKWARD | stage
        self._has_advanced_since_backward = False
        self._backward_position += 1
        return self._backward_start | self._backward_position

    def call_sequences(self) -> list[tuple[int | None, ...]]:
        """The distinct values that :attr:`calls` has had for a whole microbatch."""
        return list({**self._earlier_calls, tuple(self.calls): None})

    def _advance(self) -> None:
        self._earlier_calls[tuple(self.calls)] = None
        self.calls.clear()
        self.microbatch += 1
        self.forward_start += start_of(1)
        self.position = 0
        self.has_seen_input = False
        self._has_entered_root = False
        self._has_advanced_since_backward = True
