"""Make values again from the JSON objects that they were stored or sent as."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")


def from_record(cls: Callable[..., T], record: Mapping[str, Any]) -> T:
    """Lists become tuples. Unknown keys are ignored, so that later releases may add some."""
    fields = _fields_of(cls)
    return cls(**{key: _frozen(value) for key, value in record.items() if key in fields})


@functools.cache
def _fields_of(cls: Callable[..., object]) -> frozenset[str]:
    return frozenset(inspect.signature(cls).parameters)


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
