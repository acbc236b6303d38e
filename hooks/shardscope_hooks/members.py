"""Sum up a call's values by head or by expert, without waiting for the device."""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping

import torch

from shardscope_hooks import tensors
from shardscope_hooks.tensors import Unmeasurable


def sums_by_head(per_query: torch.Tensor) -> torch.Tensor:
    """Each head's count, sum and maximum of ``[batch, head, query]``. -inf stands for no value."""
    has_value = per_query != -math.inf
    values = torch.where(has_value, per_query, 0.0).double()
    counts = has_value.sum(dim=(0, 2), dtype=torch.float64)
    return torch.stack([counts, values.sum(dim=(0, 2)), per_query.amax(dim=(0, 2)).double()])


class Part(str, enum.Enum):
    """A tensor that shows something of an expert layer's call. A *token* is one line of its
    outputs. Without any of ``COUNTS``, ``ENDS`` and ``CHOICES``, all tokens are one expert's.
    """

    OUTPUTS = "outputs"
    COUNTS = "counts"
    """Each local expert's number of tokens, which are in that order. Any further are padding."""
    ENDS = "ends"
    """The running sum of such counts."""
    CHOICES = "choices"
    """Each token's local expert. A number beyond the last marks padding."""
    WEIGHTS = "weights"
    """The router's weights, by which the outputs have been multiplied. 0 marks padding."""
    USED_WEIGHTS = "used weights"
    """The router's weights, by which the inputs have been multiplied. 0 marks padding."""
    INPUTS = "inputs"
    """The experts' inputs, in which a token that is all zeros is padding."""


def condensed(part: Part, tensor: torch.Tensor) -> torch.Tensor:
    """What is needed of a part, as a small new tensor. The model may overwrite its own."""
    tensor = tensors.plain(tensor).detach()
    tensors.require_values(tensor)
    if part is Part.OUTPUTS:  # Each token's mean square. No kernel widens to float64 as it reads.
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        norms: torch.Tensor = torch.linalg.vector_norm(tensor, dim=-1, dtype=dtype)
        return norms.double().square().flatten() / tensor.shape[-1]
    if part is Part.INPUTS:
        return tensor.any(dim=-1).flatten()
    return tensor.flatten().clone()


def sums_by_expert(parts: Mapping[Part, torch.Tensor], experts: int) -> torch.Tensor:
    """Each local expert's number of tokens, and the sum of their mean squares."""
    squares = parts[Part.OUTPUTS]
    choices = _choices(parts, squares)
    for part in (Part.CHOICES, Part.WEIGHTS, Part.USED_WEIGHTS, Part.INPUTS):
        if part in parts and len(parts[part]) != len(squares):
            raise Unmeasurable(f"its {part.value} are not those of its outputs")
        if part in parts and part is not Part.CHOICES:
            choices = choices.masked_fill(parts[part] == 0, experts)
    if Part.WEIGHTS in parts:
        squares = squares / parts[Part.WEIGHTS].double().square()
    # Padding goes to one more expert, which is dropped.
    places = choices.masked_fill((choices < 0) | (choices > experts), experts).expand(2, -1)
    values = torch.stack([torch.ones_like(squares), squares])
    return squares.new_zeros(2, experts + 1).scatter_add_(1, places, values)[:, :experts]


def count_experts(parts: Mapping[Part, torch.Tensor]) -> int | None:
    """The number of local experts, if the parts show it."""
    sizes = [len(parts[part]) for part in (Part.COUNTS, Part.ENDS) if part in parts]
    return sizes[0] if sizes else None


def _choices(parts: Mapping[Part, torch.Tensor], squares: torch.Tensor) -> torch.Tensor:
    if Part.CHOICES in parts:
        return parts[Part.CHOICES].long()
    tokens = torch.arange(len(squares), device=squares.device)
    if count_experts(parts) is None:
        return torch.zeros_like(tokens)
    ends = parts[Part.ENDS].long() if Part.ENDS in parts else parts[Part.COUNTS].long().cumsum(0)
    if ends.device != squares.device:  # The counts are on the host, as Megatron's are.
        capacity = int(ends[0])
        if capacity and ends.tolist() == list(range(capacity, capacity * len(ends) + 1, capacity)):
            return tokens // capacity
        tensors.require_readable_now(squares)  # A CUDA graph could not capture the copy.
        ends = ends.to(squares.device, non_blocking=True)
    return torch.searchsorted(ends, tokens, right=True)
