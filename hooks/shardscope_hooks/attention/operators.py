"""See every call of ``scaled_dot_product_attention``, however it was imported.

A kernel in torch's dispatcher tells the listeners, and then runs what torch would have. No Python
name is replaced, and no dispatch mode is active, so other operators and the compiler's guards are
as they were. The kernel comes after autocast, and so sees the tensors that are really multiplied.

``torch.compile`` runs that kernel while it traces. It then leaves an operator in the graph, which
tells the listeners each time that the graph runs.
"""

from __future__ import annotations

import functools
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch

from shardscope_hooks import compiled, devices, private_compiler
from shardscope_hooks.attention import arguments, fused
from shardscope_hooks.attention.logits import Attention, Describe
from shardscope_hooks.tensors import Unmeasurable

CACHE_TAG = "+shardscope-attention"
"""This tag keeps graphs with and without the operator apart in the compiler's caches on disk."""
_SCHEMA = (
    "(Tensor place, Tensor queries, Tensor keys, Tensor? mask, bool is_causal, float? scale,"
    " str problem) -> ()"
)


class Listener(Protocol):
    """A receiver of attention calls. It must not raise."""

    def see_attention(self, describe: Describe) -> None: ...

    def wants_operator(self) -> bool:
        """Whether to leave the operator in the graph being traced, which this guards."""


class _Thread(threading.local):
    is_in_kernel = False
    """A tensor subclass may call the operator again, on its inner tensors."""


_thread = _Thread()
listeners: weakref.WeakSet[Listener] = weakref.WeakSet()


def kernel(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tell the listeners of a call, and run it. ``shardscope.patches`` installs this."""
    if _thread.is_in_kernel or not listeners:
        return original(*args, **kwargs)
    _thread.is_in_kernel = True
    try:
        try:
            _notify_listeners(*args, **kwargs)
        except Exception as error:
            _warn_of_failure(type(error).__name__)
        return original(*args, **kwargs)
    finally:
        _thread.is_in_kernel = False


private_compiler.never_compile_alone(kernel)


@functools.cache
def _warn_of_failure(error: str) -> None:
    logging.getLogger("shardscope").warning(
        "shardscope: an attention call could not be followed (%s); training goes on", error
    )


def _notify_listeners(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    mask: torch.Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    **_: Any,
) -> None:
    if private_compiler.is_being_traced(queries):
        _trace_attention(queries, keys, mask, is_causal, scale)
        return

    def describe() -> Attention:
        local = arguments.local_call(queries, keys, mask)
        return arguments.of_fused_attention(*local, is_causal, scale)

    for listener in list(listeners):
        listener.see_attention(describe)


def _trace_attention(
    queries: torch.Tensor,
    keys: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
) -> None:
    """Leave the operator in the graph, if that is the one for measured steps."""
    if not (_IS_KEPT_IN_GRAPHS and private_compiler.is_in_torch_compile()):
        return
    if not private_compiler.is_recording_operators():
        answers = [listener.wants_operator() for listener in list(listeners)]
        private_compiler.tag_compiler_caches(CACHE_TAG, any(answers))
        return
    if not private_compiler.has_compiler_tag(CACHE_TAG):
        return
    # As its first argument, this keeps an operator out of Inductor's CUDA graphs.
    on_host = torch.zeros((), device="cpu")
    problem = ""
    try:
        queries, keys, mask = arguments.local_call(queries, keys, mask)
    except Unmeasurable as error:
        problem = str(error)
    if not all(map(private_compiler.is_plain_in_trace, (queries, keys, mask))):
        problem = problem or "it is in compiled code, and its tensors are of a subclass"
    if problem:
        queries, keys, mask = on_host, on_host, None
    mask = None if mask is None else mask.detach()
    queries, keys = queries.detach(), keys.detach()
    call = (queries, keys, mask, is_causal, scale, problem)
    device = devices.KNOWN.get(queries.device)
    if device is not None and device.pinned is not None and fused.can_multiply(queries, keys):
        torch.ops.shardscope.attention_on_device(queries, *call)
    else:
        torch.ops.shardscope.attention(on_host, *call)


def _run_in_graph(
    place: torch.Tensor,
    queries: torch.Tensor,
    keys: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    problem: str,
) -> None:
    def describe() -> Attention:
        if problem:
            raise Unmeasurable(problem)
        return arguments.of_fused_attention(queries, keys, mask, is_causal, scale)

    for listener in list(listeners):
        listener.see_attention(describe)


_IS_KEPT_IN_GRAPHS = compiled.define_observer("attention", _run_in_graph, _SCHEMA)
compiled.define_observer("attention_on_device", _run_in_graph, _SCHEMA, may_be_captured=True)
