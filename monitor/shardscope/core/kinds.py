"""The kinds of tensor that have rows. Any kind not named here is a key of optimizer state."""

from typing import Final

INPUT: Final = "input"
INPUT_GRAD: Final = "input_grad"
ACTIVATION: Final = "activation"
ACTIVATION_GRAD: Final = "activation_grad"
WEIGHT: Final = "weight"
WEIGHT_GRAD: Final = "weight_grad"
UPDATE: Final = "update"
ATTENTION_LOGIT: Final = "attention_logit"
ATTENTION_ENTROPY: Final = "attention_entropy"
EXPERT_LOAD: Final = "expert_load"
EXPERT_OUTPUT: Final = "expert_output"
ROUTER_BIAS: Final = "router_bias"
SCALAR: Final = "scalar"
"""The kind of the values given to ``Monitor.scalar``. ``kinds=`` need not list it."""
LOSS: Final = "loss"
LEARNING_RATE: Final = "learning_rate"
"""The names of the two scalars that ``shardscope report`` shows."""

ATTENTION: Final = (ATTENTION_LOGIT, ATTENTION_ENTROPY)
ROUTING: Final = (EXPERT_LOAD, ROUTER_BIAS)
DERIVED: Final = (*ATTENTION, *ROUTING, EXPERT_OUTPUT)
"""The kinds that are taken in the forward pass, and that no module takes or returns."""

DEFAULT: Final = (ACTIVATION, ACTIVATION_GRAD, WEIGHT, WEIGHT_GRAD)
BUILT_IN: Final = (*DEFAULT, INPUT, INPUT_GRAD, UPDATE, *DERIVED)

FORWARD: Final = (INPUT, ACTIVATION)
BACKWARD: Final = (INPUT_GRAD, ACTIVATION_GRAD)
FLOWING: Final = (*FORWARD, *BACKWARD)
"""The kinds that belong to a call of a module."""
OF_TOKENS: Final = (*FLOWING, *ATTENTION, EXPERT_LOAD, EXPERT_OUTPUT)
"""The kinds of which each replica has its own part."""
INPUTS: Final = (INPUT, INPUT_GRAD)
OUTPUTS: Final = (ACTIVATION, ACTIVATION_GRAD)
GRADIENTS: Final = (*BACKWARD, WEIGHT_GRAD)

GRADIENT_OF: Final = {INPUT: INPUT_GRAD, ACTIVATION: ACTIVATION_GRAD}
_OF_PASSES: Final = (*FLOWING, *DERIVED)
_PARENTS: Final = {
    INPUT_GRAD: INPUT,
    ACTIVATION_GRAD: ACTIVATION,
    ATTENTION_ENTROPY: ATTENTION_LOGIT,
}


def belongs_to_weight(kind: str) -> bool:
    """Whether a kind is a weight, or its gradient, update or optimizer state."""
    return kind not in _OF_PASSES and kind != SCALAR


def parent(kind: str) -> str | None:
    """The kind whose placement the given kind inherits."""
    if kind in _PARENTS:
        return _PARENTS[kind]
    return WEIGHT if belongs_to_weight(kind) and kind != WEIGHT else None


def phase(kind: str) -> int:
    """A kind's place in a step: weights, forward, backward, weight gradients, state, update."""
    if kind in _OF_PASSES:
        return 2 if kind in BACKWARD else 1
    return {WEIGHT: 0, WEIGHT_GRAD: 3, UPDATE: 5, SCALAR: 6}.get(kind, 4)
