"""A fingerprint of a tensor that depends on the order of its elements, but forgives rounding.

It is the tensor's dot product with a fixed vector of noise. Statistics cannot tell two tensors
apart that hold the same values in another order, and a checksum changes with the last bit.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

_PERIOD = 4093  # A prime, so that it matches no tensor's rows.
_CPU_CHUNK = 64 * _PERIOD
_DEVICE_CHUNK = 1024 * _PERIOD


def project(tensor: torch.Tensor) -> torch.Tensor:
    """A 0-dim float64 tensor on the same device. Non-finite elements count as zero."""
    parts = [_project_chunk(values) for values in _finite_chunks(tensor)]
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum()


def prepare(device: torch.device) -> None:
    """Allocate now what the other functions would when they first meet this device."""
    _noise(device)


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's norm, its projection, and 1 if its elements differ or else 0."""
    if not tensor.numel():
        return torch.zeros(3, dtype=torch.float64, device="cpu")
    parts = []
    for values in _finite_chunks(tensor):
        parts.append(torch.stack([values.dot(values), _project_chunk(values), *values.aminmax()]))
    squares, projections, lowest, highest = torch.stack(parts, dim=1)
    return torch.stack([squares.sum().sqrt(), projections.sum(), lowest.min() < highest.max()])


def _project_chunk(values: torch.Tensor) -> torch.Tensor:
    if len(values) > _PERIOD:
        padded = torch.nn.functional.pad(values, (0, -len(values) % _PERIOD))
        values = padded.view(-1, _PERIOD).sum(0)
    return values.dot(_noise(values.device)[: len(values)])


@functools.cache
def _noise(device: torch.device) -> torch.Tensor:
    """It takes no random numbers, which would advance the user's generator."""
    return torch.arange(1, _PERIOD + 1, dtype=torch.float64, device=device).square().sin()


def _finite_chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = tensor.detach().reshape(-1)
    size = _CPU_CHUNK if flat.is_cpu else _DEVICE_CHUNK
    for start in range(0, len(flat), size):
        yield flat[start : start + size].double().nan_to_num(0.0, 0.0, 0.0)
