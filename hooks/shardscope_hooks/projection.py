"""A fingerprint of a tensor that depends on the order of its elements, but forgives rounding.

It is the tensor's dot product with a fixed vector of noise. Statistics cannot tell two tensors
apart that hold the same values in another order, and a checksum changes with the last bit.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

_PERIOD = 4093  # A prime, so that it matches no tensor's rows.
_CPU_CHUNK = 64 * _PERIOD
_DEVICE_CHUNK = 1024 * _PERIOD


def project(tensor: torch.Tensor) -> torch.Tensor:
    """A 0-dim float64 tensor on the same device. Non-finite elements count as zero."""
    flat = tensor.detach().reshape(-1)
    places = torch.arange(1, min(len(flat), _PERIOD) + 1, dtype=torch.float64, device=flat.device)
    noise = places.square().sin()  # No random numbers: they would advance the user's generator.
    total = noise.new_zeros(())
    for values in _finite_chunks(flat):
        padded = torch.nn.functional.pad(values, (0, -len(values) % len(noise)))
        total = total + padded.view(-1, len(noise)).sum(0).dot(noise)
    return total


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's norm, its projection, and 1 if its elements differ or else 0."""
    flat = tensor.detach().reshape(-1)
    squares, is_varied = flat.new_zeros((2,), dtype=torch.float64)
    for values in _finite_chunks(flat):
        squares = squares + values.dot(values)
        is_varied = is_varied.maximum((values != flat[0].double()).any())
    return torch.stack([squares.sqrt(), project(flat), is_varied])


def _finite_chunks(flat: torch.Tensor) -> Iterator[torch.Tensor]:
    size = _CPU_CHUNK if flat.is_cpu else _DEVICE_CHUNK
    for start in range(0, len(flat), size):
        yield flat[start : start + size].double().nan_to_num(0.0, 0.0, 0.0)
