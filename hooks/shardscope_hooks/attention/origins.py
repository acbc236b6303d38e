"""What has made a softmax's input, as far as its autograd graph shows."""

from __future__ import annotations

from collections.abc import Iterator

import torch

_FURTHEST = 12
"""Operators to go back. Scales, caps, masks and biases take fewer."""
_PROJECTIONS = {"Addmm", "Mm"}
_BATCHED_PRODUCTS = {"Baddbmm", "Bmm"}
_VIEWS = {"View", "UnsafeView", "ReshapeAlias", "Slice", "Split", "SplitWithSizes"}
"""Without transposes, after which a softmax is over the tokens, as in attention pooling."""
_VIEWS_AND_FACTORS = {*_VIEWS, "ToCopy", "Mul", "Div"}


def is_linear_output(scores: torch.Tensor) -> bool:
    """Whether they are a linear layer's, as a gate's are. False if they have no graph."""
    for operator in _operators_before(scores):
        if operator not in _VIEWS_AND_FACTORS:
            return operator in _PROJECTIONS
    return False


def may_be_products(scores: torch.Tensor) -> bool:
    """Whether their last matrix product is like that of queries and keys. True with no graph."""
    for operator in _operators_before(scores):
        if operator in _PROJECTIONS or operator in _BATCHED_PRODUCTS:
            return operator in _BATCHED_PRODUCTS
    return not scores.requires_grad


def _operators_before(tensor: torch.Tensor) -> Iterator[str]:
    """The latest first, along each one's first input that has a gradient."""
    node = tensor.grad_fn
    for _ in range(_FURTHEST):
        if node is None:
            return
        yield node.name().partition("Backward")[0]
        node = next((earlier for earlier, _ in node.next_functions if earlier is not None), None)
