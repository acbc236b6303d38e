"""Attach code to the user's objects so that copying or saving them carries none of it along."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

from shardscope_hooks import private


class Hook:
    """A module hook that is inert in a deep copy and needs no shardscope once pickled."""

    __slots__ = ("__weakref__",)

    def __init_subclass__(cls) -> None:
        private.never_compile_alone(cls.__call__)

    def __call__(self, *args: Any) -> None:
        """Do nothing. Subclasses do the work, and return nothing too."""

    def __deepcopy__(self, memo: dict[int, object]) -> Hook:
        return Hook()

    def __reduce__(self) -> tuple[Any, ...]:
        # A tuple's __init__ takes any arguments and returns None.
        return getattr, ((), "__init__")


def stand_in(methods: Iterable[str]) -> tuple[Any, ...]:
    """A ``__reduce__`` value for a standard-library object whose methods all do nothing."""
    return types.SimpleNamespace, (), dict.fromkeys(methods, Hook())


class MethodWrapper:
    """Routes calls of one object's method through ``around(method, *args, **kwargs)``.

    For objects that offer no hook. Copies of the object get the class's own method back.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner = owner
        self._name = name
        self._around: Callable[..., Any] | None = around
        self._shadowed = vars(owner).get(name)
        self.__wrapped__ = getattr(owner, name)
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Restore the method. If someone has wrapped it since, stay in place and pass calls on."""
        self._around = None
        attributes = vars(self._owner)
        if attributes.get(self._name) is self:
            if self._shadowed is None:
                del attributes[self._name]
            else:
                attributes[self._name] = self._shadowed

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is not None:
            return functools.partial, (self._shadowed,)
        return functools.partial, (getattr(type(self._owner), self._name), self._owner)
