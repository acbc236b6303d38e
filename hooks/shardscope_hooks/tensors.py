"""Turn any tensor into a plain one that holds its values, or say why it cannot be read."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch

from shardscope_hooks import devices, private

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)

IN_UNKNOWN_GRAPH = "it was computed during the capture of a CUDA graph that is not followed"
UNDER_TRANSFORM = "it was computed under vmap or another torch.func transform"

WIDENED_BYTES = 32 << 20
"""Widened copies are measured and freed once they take this much. Up to four such are alive."""


class Unmeasurable(Exception):
    """A tensor has no statistics that can be trusted. The message completes "left out: ..."."""


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """Get a tensor's values as an ordinary tensor. A subclass may keep them anywhere."""
    tensor = private.finished(tensor)
    cls = type(tensor)
    if cls in PLAIN_TYPES:
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        raise Unmeasurable("it is not initialised yet")
    if tensor.is_nested:
        raise Unmeasurable("it is a nested tensor")
    if members := _members(tensor):
        with torch.no_grad():
            return torch.cat([plain(member).reshape(-1) for member in members])
    if cls.__torch_dispatch__ is torch.Tensor.__torch_dispatch__:
        with torch.no_grad():
            return torch.Tensor.as_subclass(tensor, torch.Tensor)
    if cls.dequantize is not torch.Tensor.dequantize:
        with torch.no_grad():
            values = tensor.dequantize()
        if type(values) in PLAIN_TYPES:
            return values
    raise Unmeasurable(f"it is a {cls.__name__}, a tensor subclass with no dequantize()")


def parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Split a subclass, without copying, into parts that :func:`plain` can widen one at a time."""
    cls = type(tensor)
    if cls in PLAIN_TYPES:
        return [tensor]
    if members := _members(tensor):
        return [part for member in members for part in parts(member)]
    # This class has one scale, and slices its bytes. Others may lose track of their scales.
    is_known = cls.__name__ == "Float8Tensor" and cls.__module__.startswith("transformer_engine.")
    if is_known and widened_bytes(tensor) > WIDENED_BYTES:
        with torch.no_grad():
            return slices(tensor, WIDENED_BYTES // tensor.itemsize)
    return [tensor]


def slices(tensor: torch.Tensor, elements: int) -> list[torch.Tensor]:
    """Cut a tensor along its first dim, into parts of at most so many elements if it can."""
    if tensor.numel() <= elements:
        return [tensor]
    step = max(elements * len(tensor) // tensor.numel(), 1)
    return [tensor[start : start + step] for start in range(0, len(tensor), step)]


def widened_bytes(tensor: torch.Tensor) -> int:
    """The size of the copy that :func:`plain` makes of a tensor, or 0 if it makes none."""
    is_quantised = type(tensor).dequantize is not torch.Tensor.dequantize
    return tensor.numel() * tensor.itemsize if is_quantised else 0


def narrow_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Copy a tensor's values. A quantised tensor stays so, if its attributes hold its data.

    Its own ``clone()`` may share the scales, which an update then changes in place.
    """
    if widened_bytes(tensor):
        with contextlib.suppress(Exception):  # It may hold what cannot be copied.
            twin = tensor.detach()
            inner = [value for value in vars(twin).values() if isinstance(value, torch.Tensor)]
            if type(twin) is type(tensor) and twin is not tensor and inner:
                copies = {id(value): narrow_copy(value) for value in inner}
                twin.__dict__ = copy.deepcopy(vars(twin), copies)
                return twin
    return plain(tensor).detach().clone()


def _members(tensor: Any) -> Sequence[torch.Tensor]:
    """The experts' weights in one of TransformerEngine's grouped tensors, or else nothing."""
    members = getattr(tensor, "quantized_tensors", None)
    if not members and hasattr(tensor, "split_into_quantized_tensors"):  # Megatron clears those.
        sizes = ("first_dims", "last_dims", "tensor_offsets")
        is_even = all(getattr(tensor, name, None) is None for name in sizes)
        if is_even or (tensor.tensor_shapes and tensor.offsets):  # Or it would ask the device.
            members = tensor.split_into_quantized_tensors()
    if members and all(isinstance(member, torch.Tensor) for member in members):
        return list(members)
    return ()


def require_floating_point(tensor: torch.Tensor) -> None:
    if not (tensor.is_floating_point() or tensor.is_complex()):
        raise Unmeasurable(f"its dtype is {dtype_name(tensor)}, not a floating-point type")


def require_values(tensor: torch.Tensor) -> None:
    if private.in_functional_transform():
        raise Unmeasurable(UNDER_TRANSFORM)
    if tensor.is_meta:
        raise Unmeasurable("it is on the meta device")


def require_readable_now(tensor: torch.Tensor) -> None:
    require_values(tensor)
    if devices.of(tensor.device).is_capturing():
        raise Unmeasurable(IN_UNKNOWN_GRAPH)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a plain tensor has real elements, and they lie one after the other at its address."""
    if private.in_functional_transform() or tensor.layout is not torch.strided:
        return False
    if tensor.is_nested or tensor.is_mps or tensor.is_neg() or tensor.is_complex():
        return False
    if not tensor.is_contiguous():
        return False
    # A tensor whose memory has been freed keeps its offset, and so has that as its address.
    return tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize and tensor.numel() > 0


def stored_values(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """A strided tensor with the values that a plain tensor stores, and how many zeros it omits.

    The values of a complex tensor are its magnitudes.
    """
    values, omitted_zeros = _strided_values(tensor)
    return values.detach().abs() if values.is_complex() else values, omitted_zeros


def _strided_values(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    require_floating_point(tensor)
    if tensor.is_nested:
        raise Unmeasurable("it is a nested tensor")
    if tensor.layout is not torch.strided:
        if tensor.is_mkldnn:
            return tensor.detach().to_dense(), 0
        sparse = tensor.detach()
        values = (sparse.coalesce() if sparse.is_sparse else sparse).values()
        return values, tensor.numel() - values.numel()
    if tensor.is_neg():
        return tensor.detach().clone(), 0
    if tensor.is_mps:  # No float64 there.
        return tensor.detach().cpu(), 0
    # A tensor without memory has the address 0, or 0 plus its offset.
    offset = tensor.storage_offset()
    if tensor.data_ptr() in (0, offset and offset * tensor.element_size()) and tensor.numel():
        if private.is_lazy_zero(tensor):
            return tensor.detach().clone(), 0
        raise Unmeasurable("its memory has been freed")
    return tensor, 0


def dtype_name(tensor: torch.Tensor) -> str:
    return sys.intern(str(tensor.dtype).removeprefix("torch."))
