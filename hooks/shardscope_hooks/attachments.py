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

from shardscope_hooks import private, private_compiler


class Removable(Protocol):
    def remove(self) -> None: ...


class Hook:
    """A module hook of the monitor's. It returns nothing.

    What Dynamo traces has no ``__slots__``, which it cannot follow in torch 2.4.
    """

    def __init_subclass__(cls) -> None:
        if "__call__" in vars(cls):
            private_compiler.never_compile_alone(cls.__call__)

    __call__: Callable[..., None]


class MethodHook(Hook):
    """A hook that calls a method, with the module, its arguments, its keyword arguments and
    its output. Whatever the hook is not given, as a pre-hook has no output, is empty or None.
    """

    def __init__(self, method: Callable[[Any, tuple[Any, ...], dict[str, Any], Any], None]) -> None:
        self._method = method

    def __call__(
        self, module: Any = None, args: Any = None, kwargs: Any = None, output: Any = None, *_: Any
    ) -> None:
        self._method(module, args or (), kwargs or {}, output)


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
        if not any(isinstance(hook, Hook) for hook in self._tables[0].values()):
            for table in self._tables:
                vars(table).pop("__reduce_ex__", None)


def attach_after(
    module: torch.nn.Module,
    hook: Hook,
    *,
    before: Callable[[object], bool] | None = None,
    always_call: bool = False,
) -> Attachment:
    """Add a forward hook, which gets the module, its arguments, its keywords and its output.

    The hook comes last, or just ahead of the first hook that ``before`` picks.
    """
    hooks, *flags = private.forward_hook_tables(module)
    later: list[int] = []
    for key, other in hooks.items():
        if later or (before is not None and before(other)):
            later.append(key)
    handle = module.register_forward_hook(hook, with_kwargs=True, always_call=always_call)
    for key in later:
        hooks[key] = hooks.pop(key)
    return Attachment(handle, hooks, *flags)


def attach_before(module: torch.nn.Module, hook: Hook) -> Attachment:
    """Add a pre-hook ahead of all others, so that it sees a call as its caller made it."""
    handle = module.register_forward_pre_hook(hook, prepend=True, with_kwargs=True)
    return Attachment(handle, *private.forward_pre_hook_tables(module))


def attach_to_forward(module: torch.nn.Module, hook: Hook) -> MethodWrapper:
    """Wrap ``forward`` to act as :func:`attach_before`, for a framework that refuses pre-hooks."""
    return MethodWrapper(module, "forward", _BeforeForward(module, hook))


class _BeforeForward:
    def __init__(self, module: torch.nn.Module, hook: Hook) -> None:
        self._module = weakref.ref(module)
        self.hook = hook

    def __call__(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.hook(self._module(), args, kwargs)
        return forward(*args, **kwargs)


def is_hooked(module: torch.nn.Module) -> bool:
    """Whether a monitor has attached a hook to the module, even one that is taken off now."""
    tables = private.forward_hook_tables(module)[0], private.forward_pre_hook_tables(module)[0]
    return any("__reduce_ex__" in vars(table) for table in tables)


def has_only_ours(module: torch.nn.Module) -> bool:
    """Whether all of a module's forward hooks and pre-hooks are the monitor's."""
    tables = private.forward_hook_tables(module)[0], private.forward_pre_hook_tables(module)[0]
    return all(isinstance(hook, Hook) for table in tables for hook in table.values())


class TakenOff:
    """Takes the monitor's hooks off some modules, but not their children, until it is removed.

    A module with other hooks keeps them all. It would be no quicker, and their order matters.
    """

    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._tables: list[tuple[dict[int, Any], dict[int, Any]]] = []
        for module in filter(has_only_ours, modules):
            for table in (
                *private.forward_hook_tables(module),
                *private.forward_pre_hook_tables(module),
            ):
                if table:
                    self._tables.append((table, dict(table)))
                    table.clear()

    def remove(self) -> None:
        """Put the hooks back, ahead of any that were added since."""
        while self._tables:
            table, hooks = self._tables.pop()
            hooks.update(table)
            table.clear()
            table.update(hooks)


def call_before(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run the monitor's hooks, and no others, for a module whose work is done without a call."""
    for hook in list(private.forward_pre_hook_tables(module)[0].values()):
        if isinstance(hook, Hook):
            hook(module, args, kwargs)
    forward = vars(module).get("forward")
    while isinstance(forward, MethodWrapper):
        if isinstance(forward.around, _BeforeForward):
            forward.around.hook(module, args, kwargs)
        forward = forward.__wrapped__


def call_after(module: torch.nn.Module, output: object) -> None:
    """Run the monitor's forward hooks with the output that a module's call would have returned."""
    for hook in list(private.forward_hook_tables(module)[0].values()):
        if isinstance(hook, Hook):
            hook(module, (), {}, output)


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
        self.around: Callable[..., Any] | None = around
        self._shadowed = vars(owner).get(name)
        vars(owner)[name] = self

    @property
    def owner(self) -> object:
        return self._owner()

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        if self._shadowed is not None:
            return self._shadowed  # type: ignore[no-any-return]
        owner = self._owner()
        return functools.partial(getattr(type(owner), self._name), owner)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.around is None:
            return self.__wrapped__(*args, **kwargs)
        return self.around(self.__wrapped__, *args, **kwargs)

    def remove(self) -> None:
        """Restore the method. If someone has wrapped it since, stay in place and pass calls on."""
        self.around = None
        attributes = getattr(self._owner(), "__dict__", {})
        if attributes.get(self._name) is self:
            restored = self._shadowed
            while isinstance(restored, MethodWrapper) and restored.around is None:
                restored = restored._shadowed  # That one was removed, and had to stay.
            if restored is None:
                del attributes[self._name]
            else:
                attributes[self._name] = restored

    def __reduce__(self) -> tuple[Any, ...]:
        if self._shadowed is not None:
            return functools.partial, (self._shadowed,)
        owner = self._owner()
        return functools.partial, (getattr(type(owner), self._name), owner)


class OutermostWrapper:
    """A :class:`MethodWrapper` that can get back in front of whatever has wrapped it since."""

    def __init__(self, owner: object, name: str, around: Callable[..., Any]) -> None:
        self._owner = weakref.ref(owner)
        self._name = name
        self._around = around
        self._wrapper: MethodWrapper | None = MethodWrapper(owner, name, around)

    def move_outermost(self) -> None:
        owner = self._owner()
        if self._wrapper is None or owner is None or vars(owner).get(self._name) is self._wrapper:
            return
        self._wrapper.remove()
        self._wrapper = MethodWrapper(owner, self._name, self._around)

    def remove(self) -> None:
        if self._wrapper is not None:
            self._wrapper.remove()
            self._wrapper = None
