"""Find the weights that get no gradient, or only zeros, for the rule ``not_learning``."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from shardscope.alerts.context import AlertContext
from shardscope.alerts.weight_rows import rows_or_blank
from shardscope.core import kinds
from shardscope.core.flags import Flags, has_flag
from shardscope.core.table import Ints, Mask, grown
from shardscope_hooks import fields as f

PAUSE = 5
"""A gradient may pause for so many times ``patience``, as when no sample has an advantage in RL."""
_LONGER = 3
"""A pause has to be so many times as long as the longest after which the gradient has come back."""
_FADING = 0.9
"""That pause counts for less with each step that has a gradient."""
_ESTABLISHED = 5
"""The measured steps with a gradient after which zeros are a change, whoever has written them."""
_STATE = np.dtype(
    [
        ("steps", np.int32),
        ("longest_pause", np.float32),
        ("last_gradient_step", np.int64),
        ("gradients_seen", np.int32),
        ("is_frozen", bool),
    ]
)


class Lack(NamedTuple):
    """The weights that lack a gradient at one step."""

    is_unused: Mask
    """The weights that the backward pass has never used."""
    is_cut_off: Mask
    """The others: they have had a gradient, or zeros are all that reaches them."""
    steps: Ints
    """For how long, in steps that count against ``patience``."""
    has_recovered: Mask
    """The weights whose gradient has come back at this step."""


class MissingGradients:
    def __init__(self) -> None:
        self._state: npt.NDArray[Any] = np.zeros(0, _STATE)

    def last_gradient_step(self, place: int) -> int | None:
        state = self._state[place]
        return int(state["last_gradient_step"]) if state["gradients_seen"] else None

    def add(self, context: AlertContext, steps: int) -> Lack:
        """Take in a measured step, which stands for so many ``steps``."""
        rows, step = context.weights, context.step
        state = self._state = grown(self._state, len(rows), 0)
        weights, gradients = rows.values_at(step), rows.gradients_at(step)
        has_gradient = (gradients[f.SQUARES] > 0) | gradients.is_missed()
        has_recovered = has_gradient & (state["steps"] > 0)
        state["gradients_seen"] += has_gradient
        state["last_gradient_step"][has_gradient] = step.number
        pauses = np.maximum(_FADING * state["longest_pause"], state["steps"])
        state["longest_pause"][has_gradient] = pauses[has_gradient]
        # A loop may freeze a weight by deleting its gradient, or by zeroing it from the start.
        is_wiped = gradients.has_elements() & (state["gradients_seen"] >= _ESTABLISHED)
        is_wiped &= has_gradient.any()  # Otherwise gradient_mismatch says that all are cleared.
        is_frozen = (abs(weights[f.PRODUCED]) > 0) & ~is_wiped
        state["is_frozen"] |= is_frozen & ~has_gradient
        state["is_frozen"] &= ~has_gradient
        state["steps"][has_gradient | is_frozen] = 0

        is_suspect = rows.are_known(step) & ~(has_gradient | state["is_frozen"])
        if context.run.is_live:
            is_suspect &= has_flag(weights, Flags.TRAINABLE) & has_flag(weights, Flags.IN_OPTIMIZER)
            is_suspect &= weights[f.LEARNING_RATE] != 0  # A zero start stays zero meanwhile.
        else:
            is_suspect &= gradients.has_elements()
        is_unused = is_cut_off = is_suspect
        if is_suspect.any():
            is_unused, is_cut_off = self._sort_suspects(context, is_suspect)
            if not has_gradient.any():  # The loss has no gradient, whichever modules have run.
                is_cut_off |= is_suspect & gradients.has_elements() & ~is_unused
        state["steps"] += steps * (is_unused | is_cut_off)
        is_cut_off = is_cut_off & (state["steps"] > _LONGER * state["longest_pause"])
        lengths = state["steps"] // np.where(is_cut_off, PAUSE, 1)
        return Lack(is_unused, is_cut_off, lengths, has_recovered)

    def _sort_suspects(self, context: AlertContext, is_suspect: Mask) -> tuple[Mask, Mask]:
        """A weight is to blame only if its module runs, so that an idle head or expert is not."""
        rows, step = context.weights, context.step
        is_suspect = is_suspect & rows_or_blank(step.parts, rows.outputs).has_elements()
        is_new = self._state["gradients_seen"] == 0
        if kinds.ACTIVATION_GRAD not in step.measured_kinds:
            has_zeros = rows.gradients_at(step).has_elements()
            is_expert = step.plan.rows.traits["is_of_expert"][rows.values]
            return is_suspect & is_new & ~has_zeros, is_suspect & has_zeros & ~is_expert

        of_output = rows_or_blank(step.parts, rows.output_gradients)
        is_suspect &= ~of_output.is_missed()
        # An idle expert may be run on all tokens, and then masked out.
        is_expert = step.plan.rows.traits["is_of_expert"][rows.values]
        is_reached = of_output[f.SQUARES] > 0
        is_unused = is_suspect & is_new & (~of_output.has_elements() | (is_reached & ~is_expert))
        is_wiped = rows.gradients_at(step).has_elements() & ~is_new
        return is_unused, is_suspect & ~(is_unused | is_expert) & (is_wiped | ~is_reached)
