"""Call hooks from a module's ``forward``, and leave its tables of hooks empty.

``nn.TransformerEncoderLayer`` looks at those tables, in itself and in all its parts. With any hook
there it leaves its fused path, which computes other values.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from shardscope_hooks.attachments import Hook, Removable


class _WrappedForward:
    """One module's ``forward``, with all its hooks.

    The module holds a bound method, because ``torch.compile`` would give each block a graph of its
    own for any other callable object.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)
        self._shadowed: Callable[..., Any] | None = vars(module).get("forward")
        self.before: list[Hook] = []
        self.after: list[Hook] = []
        self.after_error: list[Hook] = []
        vars(module).update(
            forward=self.forward,
            __getstate__=self._state_for_copies,
            _replicate_for_data_parallel=self._replica,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> _WrappedForward:
        """A parametrized module copies its attributes, and so gets a wrapper with no hooks."""
        copied = memo[id(self)] = object.__new__(_WrappedForward)
        copied._module = weakref.ref(memo[id(self._module())])
        copied._shadowed = copy.deepcopy(self._shadowed, memo)
        copied.before, copied.after, copied.after_error = [], [], []
        return copied

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        module: Any = self._module()
        for hook in self.before:
            hook(module, args, kwargs)
        forward = self._shadowed or functools.partial(type(module).forward, module)
        try:
            output = forward(*args, **kwargs)
        except Exception:
            for hook in self.after_error:
                hook(module, args, kwargs, None)
            raise
        for hook in self.after:
            hook(module, args, kwargs, output)
        return output

    def remove(self) -> None:
        """Remove all hooks. If someone has wrapped ``forward`` since, calls still pass through."""
        self.before, self.after, self.after_error = [], [], []
        self._restore(getattr(self._module(), "__dict__", {}))

    def _state_for_copies(self) -> dict[str, Any]:
        module: Any = self._module()
        module_class: Any = type(module)
        state = dict(module_class.__getstate__(module))
        self._restore(state)
        return state

    def _replica(self) -> Any:
        """``nn.DataParallel``'s copy for another device, which has to run its own weights."""
        module: Any = self._module()
        replica = type(module)._replicate_for_data_parallel(module)
        self._restore(vars(replica))
        return replica

    def _restore(self, attributes: dict[str, Any]) -> None:
        attributes.pop("__getstate__", None)
        attributes.pop("_replicate_for_data_parallel", None)
        if attributes.get("forward") == self.forward:
            del attributes["forward"]
            if self._shadowed is not None:
                attributes["forward"] = self._shadowed


def _wrapper_of(module: torch.nn.Module) -> _WrappedForward | None:
    wrapper = getattr(vars(module).get("forward"), "__self__", None)
    return wrapper if isinstance(wrapper, _WrappedForward) else None


def is_wrapped(module: torch.nn.Module) -> bool:
    wrapper = _wrapper_of(module)
    return wrapper is not None and bool(wrapper.before or wrapper.after)


def wrap_before(module: torch.nn.Module, hook: Hook) -> Removable:
    """Act as ``attach_before``. Removing any of a module's hooks removes them all."""
    wrapper = _wrapper_of(module) or _WrappedForward(module)
    wrapper.before.insert(0, hook)
    return wrapper


def wrap_after(module: torch.nn.Module, hook: Hook, *, always_call: bool) -> Removable:
    """Act as ``attach_after``."""
    wrapper = _wrapper_of(module) or _WrappedForward(module)
    wrapper.after.append(hook)
    if always_call:
        wrapper.after_error.append(hook)
    return wrapper
