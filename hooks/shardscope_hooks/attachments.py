"""Attach code to the user's objects so that copying or saving them carries none of it along."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch.utils.hooks import RemovableHandle

from shardscope_hooks import private


class Removable(Protocol):
    def remove(self) -> None: ...


class Hook:
    """A module hook of the monitor's. It returns nothing."""

    __slots__ = ("__weakref__",)

    def __init_subclass__(cls) -> None:
        private.never_compile_alone(cls.__call__)

    def __call__(self, *args: Any) -> None:
        raise NotImplementedError


class Attachment:
    """Keeps a hook out of deep copies and pickles of its module, until it is removed."""

    __slots__ = ("_handle", "_tables")

    def __init__(self, handle: RemovableHandle, *tables: dict[int, Any]) -> None:
        self._handle = handle
        self._tables = tables
        for table in tables:
            # They are OrderedDicts, which can have attributes, and both protocols look for this.
            vars(table)["__reduce_ex__"] = functools.partial(_without_hooks, table, tables[0])

    def remove(self) -> None:
        self._handle.remove()
        for table in self._tables:
            vars(table).pop("__reduce_ex__", None)


def attach_after(
    module: torch.nn.Module, hook: Hook, *, prepend: bool = False, always_call: bool = False
) -> Attachment:
    """The hook is called with the module, its arguments, its keyword arguments and its output."""
    handle = module.register_forward_hook(
        hook, prepend=prepend, with_kwargs=True, always_call=always_call
    )
    return Attachment(handle, *private.forward_hook_tables(module))


def attach_before(module: torch.nn.Module, hook: Hook) -> Attachment:
    """First, and with keyword arguments, to see a call as its caller made it."""
    handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    return Attachment(handle, *private.forward_pre_hook_tables(module))


def _without_hooks(table: dict[int, Any], hooks: dict[int, Any], protocol: int) -> tuple[Any, ...]:
    kept = [item for item in table.items() if not isinstance(hooks.get(item[0]), Hook)]
    return collections.OrderedDict, (), None, None, iter(kept)


def stand_in(methods: Iterable[str]) -> tuple[Any, ...]:
    """A ``__reduce__`` value for a standard-library object whose methods all do nothing."""
    # A tuple's __init__ takes any arguments and returns None.
    return types.SimpleNamespace, (), dict.fromkeys(methods, functools.partial(tuple.__init__, ()))


class MethodWrapper:
    """Routes calls of one object's method through ``around(method, *args, **kwargs)``.

    It is for objects that offer no hook, and does not keep them alive. Copies of the object get
    the class's own method back.
    """

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner = weakref.ref(owner)
        self._name = name
        self._around: Callable[..., Any] | None = around
        self._shadowed = vars(owner).get(name)
        vars(owner)[name] = self

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self._shadowed is not None:
            return self._shadowed  # type: ignore[no-any-return]
        owner = self._owner()
        return types.MethodType(getattr(type(owner), self._name), owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._around is None:
            return self.__wrapped__(*args, **kwargs)
        return self._around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Restore the method. If someone has wrapped it since, stay in place and pass calls on."""
        self._around = None
        attributes = getattr(self._owner(), "__dict__", {})
        if attributes.get(self._name) is self:
            if self._shadowed is None:
                del attributes[self._name]
            else:
                attributes[self._name] = self._shadowed

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is not None:
            return functools.partial, (self._shadowed,)
        owner = self._owner()
        return functools.partial, (getattr(type(owner), self._name), owner)
