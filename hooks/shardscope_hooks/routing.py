"""Count the tokens that a router has sent to each expert, without waiting for the device."""

from __future__ import annotations

import torch

from shardscope_hooks.tensors import Unmeasurable


def count_choices(choices: torch.Tensor, experts: int) -> torch.Tensor:
    """Count each expert's tokens, from experts' numbers in any shape, or from a boolean map whose
    last dim is the experts.

    A number that is no expert's, such as -1 for padding, is not counted.
    """
    if choices.is_floating_point():
        raise Unmeasurable("the router has returned scores where its choices were expected")
    if choices.dtype is torch.bool:
        return choices.reshape(-1, experts).sum(dim=0)
    # torch.bincount would wait for the device, to learn the largest number.
    places = choices.reshape(-1).long().clamp(-1, experts) + 1
    counts = places.new_zeros(experts + 2)
    return counts.scatter_add_(0, places, torch.ones_like(places))[1:-1]
