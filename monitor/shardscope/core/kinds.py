"""The kinds of tensor that have rows. Any kind not named here is a key of optimizer state."""

from typing import Final

INPUT: Final = "input"
INPUT_GRAD: Final = "input_grad"
ACTIVATION: Final = "activation"
ACTIVATION_GRAD: Final = "activation_grad"
WEIGHT: Final = "weight"
WEIGHT_GRAD: Final = "weight_grad"
UPDATE: Final = "update"
SCALAR: Final = "scalar"
"""What ``Monitor.scalar`` is given. It needs no asking for."""
LOSS: Final = "loss"
LEARNING_RATE: Final = "learning_rate"
"""The names of the two scalars that ``shardscope report`` shows."""

DEFAULT: Final = (ACTIVATION, ACTIVATION_GRAD, WEIGHT, WEIGHT_GRAD)
BUILT_IN: Final = (*DEFAULT, INPUT, INPUT_GRAD, UPDATE)

FORWARD: Final = (INPUT, ACTIVATION)
BACKWARD: Final = (INPUT_GRAD, ACTIVATION_GRAD)
FLOWING: Final = (*FORWARD, *BACKWARD)
"""The kinds that belong to a call of a module."""
INPUTS: Final = (INPUT, INPUT_GRAD)
OUTPUTS: Final = (ACTIVATION, ACTIVATION_GRAD)
GRADIENTS: Final = (*BACKWARD, WEIGHT_GRAD)

GRADIENT_OF: Final = {INPUT: INPUT_GRAD, ACTIVATION: ACTIVATION_GRAD}


def belongs_to_weight(kind: str) -> bool:
    """Whether this is a weight, or its gradient, update or optimizer state."""
    return kind not in FLOWING and kind != SCALAR


def parent(kind: str) -> str | None:
    """The kind whose placement this one inherits."""
    if kind in (*FORWARD, WEIGHT, SCALAR):
        return None
    return {INPUT_GRAD: INPUT, ACTIVATION_GRAD: ACTIVATION}.get(kind, WEIGHT)


def phase(kind: str) -> int:
    """When in a step this kind comes: weights, forward, backward, their gradients, the update."""
    if kind in FLOWING:
        return 1 if kind in FORWARD else 2
    return {WEIGHT: 0, WEIGHT_GRAD: 3, UPDATE: 5, SCALAR: 6}.get(kind, 4)
