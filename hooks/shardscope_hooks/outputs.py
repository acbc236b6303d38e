"""Find the tensors in whatever a module takes or returns."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

_MAX_DEPTH = 8  # Also ends the walk of a container that holds itself.

Found = list[tuple[str, torch.Tensor]]


def output_tensors(output: object) -> Found:
    """Each tensor worth a row, with the suffix of that row's name.

    The first floating-point tensor has none; the others have their path, such as ``:1.0`` or
    ``:logits``. A complex tensor comes first only if there is no real one.
    """
    if type(output) is torch.Tensor and output.is_floating_point():
        return [("", output)]
    found: Found = []
    _collect(output, "", 0, found)
    reals = [index for index, (_, tensor) in enumerate(found) if tensor.is_floating_point()]
    first = reals[0] if reals else 0
    return [
        ("" if index == first else ":" + path[1:], tensor)
        for index, (path, tensor) in enumerate(found)
    ]


def first_input(args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Found:
    """The first real floating-point argument, positional or keyword, or else a complex one."""
    found: Found = []
    _collect((*args, *kwargs.values()), "", 0, found)
    reals = [item for item in found if item[1].is_floating_point()]
    return [("", tensor) for _, tensor in (reals or found)[:1]]


def all_tensors(value: object, depth: int = 0) -> Iterator[torch.Tensor]:
    """Yield the tensors of any dtype in a nested value, such as a batch's tokens."""
    if isinstance(value, torch.Tensor):
        yield value
    elif depth < _MAX_DEPTH:
        for _, item in _items(value):
            yield from all_tensors(item, depth + 1)


def named_tensors(value: object, path: str = "", depth: int = 0) -> Found:
    """The tensors of any dtype in a nested value, each with its path, such as ``batch.labels``."""
    if isinstance(value, torch.Tensor):
        return [(path[1:], value)]
    found: Found = []
    if value is not None and depth < _MAX_DEPTH:
        for key, item in _items(value):
            found += named_tensors(item, f"{path}.{key}", depth + 1)
    return found


def _collect(value: object, path: str, depth: int, found: Found) -> None:
    if isinstance(value, torch.Tensor):
        wanted = value.is_floating_point() or value.is_complex()
        if wanted and not isinstance(value, torch.nn.Parameter):
            found.append((path, value))
    elif value is not None and depth < _MAX_DEPTH:
        for key, item in _items(value):
            _collect(item, f"{path}.{key}", depth + 1, found)


def _items(value: Any) -> Iterable[tuple[object, object]]:
    if isinstance(value, (tuple, list)):
        fields = getattr(value, "_fields", None)
        return zip(fields, value, strict=False) if fields else enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value)]
        return [(name, getattr(value, name, None)) for name in names]
    return ()
