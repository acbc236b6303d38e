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
    """Project a tensor to a float64 scalar on its device. Non-finite elements count as zero."""
    parts = [_project_chunk(values) for values in _finite_chunks(tensor)]
    return parts[0] if len(parts) == 1 else torch.stack(parts).sum()


def project_piece(piece: torch.Tensor, start: int) -> torch.Tensor:
    """What some consecutive elements of a flattened tensor add to its projection.

    It is quicker and coarser than :func:`project`: one pass, summed in float32 or the piece's own
    wider dtype. A non-finite element makes it non-finite.
    """
    flat, offset = _flat(piece), start % _PERIOD
    count, noise = flat.numel(), _noise_twice(flat.device)
    whole_periods = count - count % _PERIOD
    rest = flat[whole_periods:] if whole_periods else flat
    total = rest.double().dot(noise[offset : offset + count - whole_periods])
    dtype = torch.promote_types(flat.dtype, torch.float32)
    # A CPU would widen the whole tensor before it sums it.
    size = _CPU_CHUNK if flat.is_cpu and flat.dtype is not dtype else max(whole_periods, 1)
    for first in range(0, whole_periods, size):
        periods = flat[first : min(first + size, whole_periods)].view(-1, _PERIOD)
        total += periods.sum(0, dtype=dtype).double().dot(noise[offset : offset + _PERIOD])
    return total


def project_sample(tensor: torch.Tensor) -> torch.Tensor:
    """The projection of a few thousand evenly spaced elements, of any real dtype."""
    flat = _flat(tensor)
    stride = (flat.numel() // _PERIOD + 1) | 1  # An even one may hit the same place of each row.
    values = (flat[::stride] if stride > 1 else flat).double()
    return _project_chunk(values.nan_to_num(0.0, 0.0, 0.0) if flat.is_floating_point() else values)


def prepare(device: torch.device) -> None:
    """Allocate now what the other functions would when they first meet this device."""
    _noise_twice(device)


def outline(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's norm, its projection, and 1 if its elements differ or else 0."""
    if not tensor.numel():
        return torch.zeros(3, dtype=torch.float64, device="cpu")
    parts = []
    for values in _finite_chunks(tensor):
        parts.append(torch.stack([values.dot(values), _project_chunk(values), *values.aminmax()]))
    squares, projections, lowest, highest = torch.stack(parts, dim=1)
    return torch.stack([squares.sum().sqrt(), projections.sum(), lowest.min() < highest.max()])


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """Flatten a tensor outside autograd. Each operation that is saved counts at every step."""
    return (tensor.detach() if tensor.requires_grad else tensor).flatten()


def _project_chunk(values: torch.Tensor) -> torch.Tensor:
    if values.numel() > _PERIOD:
        padded = torch.nn.functional.pad(values, (0, -len(values) % _PERIOD))
        values = padded.view(-1, _PERIOD).sum(0)
    return values.dot(_noise(values.device)[: values.numel()])


@functools.cache
def _noise(device: torch.device) -> torch.Tensor:
    """The fixed noise vector. Random numbers would advance the user's generator."""
    return torch.arange(1, _PERIOD + 1, dtype=torch.float64, device=device).square().sin()


@functools.cache
def _noise_twice(device: torch.device) -> torch.Tensor:
    return _noise(device).repeat(2)


def _finite_chunks(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    flat = tensor.detach().reshape(-1)
    size = _CPU_CHUNK if flat.is_cpu else _DEVICE_CHUNK
    for start in range(0, len(flat), size):
        yield flat[start : start + size].double().nan_to_num(0.0, 0.0, 0.0)
