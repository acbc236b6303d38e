"""Say when in a step a tensor was seen, in a way that compares across ranks and stages."""

from __future__ import annotations

from typing import Final

# A time is one integer below 2**53, so that it survives a float64 column. From the top: the
# microbatch, forward or backward, the stage in the order of that pass, and the position in it.
_POSITION_BITS: Final = 24
_STAGE_BITS: Final = 11
_BACKWARD: Final = 1 << (_POSITION_BITS + _STAGE_BITS)
_MICROBATCH_SHIFT: Final = _POSITION_BITS + _STAGE_BITS + 1
_LAST_STAGE: Final = (1 << _STAGE_BITS) - 1


def microbatch_of(time: float) -> int:
    return int(time) >> _MICROBATCH_SHIFT


class Clock:
    """Counts the microbatches of one model chunk, and the tensors within each."""

    def __init__(self, stage: int) -> None:
        self.stage = stage
        self._entered = False
        self.epoch = 0
        """Changes with every microbatch and never repeats, unlike ``microbatch``."""
        self.restart()

    def restart(self) -> None:
        """Begin a step."""
        self.microbatch = -1
        self._backward: int | None = None
        self._backward_position = self._backward_epoch = 0
        self._advance()

    @property
    def has_begun(self) -> bool:
        return self._entered or self.microbatch > 0 or self.position > 0

    def enter_root(self) -> None:
        """The chunk is being called: a new microbatch, unless one has only just begun."""
        if self._entered or self._backward == self.microbatch:
            self._advance()
        self._entered = True

    def forward_time(self) -> int:
        # Some models are never called as a whole. There, a backward pass ends the microbatch.
        if self._backward == self.microbatch:
            self._advance()
        self.position += 1
        return self.microbatch << _MICROBATCH_SHIFT | self.stage << _POSITION_BITS | self.position

    def backward_time(self, microbatch: int | None) -> int:
        """The time of a gradient. Replayed and compiled code cannot name its microbatch."""
        if microbatch is None:
            microbatch = self.microbatch
            if self._backward is not None and self._backward_epoch == self.epoch:
                microbatch = self._backward
        if microbatch != self._backward:
            self._backward, self._backward_position = microbatch, 0
        self._backward_epoch = self.epoch
        self._backward_position += 1
        stage = (_LAST_STAGE - self.stage) << _POSITION_BITS
        return microbatch << _MICROBATCH_SHIFT | _BACKWARD | stage | self._backward_position

    def _advance(self) -> None:
        self.microbatch += 1
        self.epoch += 1
        self.position = 0
        self._entered = False
