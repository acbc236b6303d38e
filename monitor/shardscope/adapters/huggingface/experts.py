"""The stacked experts of transformers 5, whose unweighted outputs no module returns.

Their ``forward`` looks up an implementation, which gets this rank's own tokens and choices. The
grouped and the batched one pass the outputs to one function that weights them. The eager one loops
over the experts.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardscope import patches
from shardscope.adapters import private
from shardscope.adapters.base import ExpertListener, named_arguments
from shardscope.adapters.descriptions import ExpertParts, ExpertTap, StackedExperts
from shardscope.adapters.experts import experts_of_stack, no_parts
from shardscope.adapters.model import Node, Weight
from shardscope_hooks.attachments import Removable
from shardscope_hooks.members import Part

_ARGUMENTS = ("hidden_states", "top_k_index")
_UNSEEN = (
    "its implementation does not show the experts' unweighted outputs; load the model with"
    " experts_implementation='grouped_mm'"
)


def describe_experts(
    nodes: Sequence[Node], weights: Sequence[Weight]
) -> tuple[dict[Node, ExpertTap], dict[Weight, StackedExperts]]:
    taps, stacks = {}, {}
    for node in nodes:
        stack: Any = private.direct_parameters(node.module).get("down_proj")
        local = getattr(node.module, "num_experts", None)
        if stack is not None and hasattr(node.module, "is_transposed") and isinstance(local, int):
            total = stack.shape[0] if stack.dim() == 3 else local
            local_experts = experts_of_stack(stack, total, local)
            taps[node] = ExpertTap(node, total, no_parts, local_experts, _UNSEEN, is_first=False)
    for weight in weights:
        tap, parameter = taps.get(weight.owner), weight.parameter
        if tap is not None and parameter is not None and parameter.shape[:1] == (tap.experts,):
            stacks[weight] = StackedExperts(tap.experts)
    return taps, stacks


class ExpertFunctions:
    """Wraps the functions that compute the experts, until it is removed."""

    def __init__(self, listener: ExpertListener) -> None:
        self._listener = listener
        trace = listener.trace_parts
        self._wrappers: list[Removable] = patches.transformers_experts(
            look_up=(self._look_up, functools.partial(_look_up_traced, trace)),
            weigh=(self._weigh, functools.partial(_weigh_traced, trace)),
        )

    def remove(self) -> None:
        while self._wrappers:
            self._wrappers.pop().remove()

    def _look_up(self, look_up: Callable[..., Any], interface: Any, name: Any, eager: Any) -> Any:
        implementation = look_up(interface, name, eager)
        if not self._listener.wants_parts():
            return implementation
        return functools.partial(self._run, implementation, implementation is eager)

    def _run(
        self, run: Callable[..., Any], is_eager: bool, module: nn.Module, *args: Any, **kwargs: Any
    ) -> Any:
        self._listener.forget_parts()
        with _LoopTracker(module, self._listener) if is_eager else contextlib.nullcontext():
            output = run(module, *args, **kwargs)
        self._listener.see_parts(_routing_of(module, args, kwargs, with_choices=not is_eager))
        return output

    def _weigh(self, weigh: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._listener.wants_parts():
            self._listener.see_parts([(Part.OUTPUTS.value, outputs)])
        return weigh(outputs, *args, **kwargs)


def _routing_of(
    module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, with_choices: bool
) -> ExpertParts:
    call = named_arguments(_ARGUMENTS, args, kwargs)
    tokens, choices = call.get("hidden_states"), call.get("top_k_index")
    if tokens is None or choices is None:
        return []
    parts = [(Part.CHOICES.value, choices)] if with_choices else []
    # Under expert parallelism, a rank that gets no token runs one of zeros.
    if getattr(module, "_is_expert_parallel", False) and choices.shape == (1, 1):
        parts.append((Part.INPUTS.value, tokens))
    return parts


_Trace = Callable[[ExpertParts, bool], None]


def _look_up_traced(trace: _Trace, look_up: Callable[..., Any], *args: Any) -> Any:
    return functools.partial(_run_traced, trace, look_up(*args))


def _run_traced(
    trace: _Trace, run: Callable[..., Any], module: nn.Module, *args: Any, **kwargs: Any
) -> Any:
    trace([], True)
    output = run(module, *args, **kwargs)
    trace(_routing_of(module, args, kwargs, with_choices=True), False)
    return output


def _weigh_traced(
    trace: _Trace, weigh: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any
) -> Any:
    trace([(Part.OUTPUTS.value, outputs)], False)
    return weigh(outputs, *args, **kwargs)


class _LoopTracker(TorchFunctionMode):
    """Follows the eager loop, each turn of which takes ``down_proj[expert]``, multiplies the
    outputs by a column of weights, and adds them up with ``index_add_``.
    """

    def __init__(self, module: nn.Module, listener: ExpertListener) -> None:
        super().__init__()
        self._stack = module.down_proj
        self._listener = listener
        self._expert: torch.Tensor | int | None = None
        self._outputs: torch.Tensor | None = None
        no_tokens = torch.empty(0, 1, device=self._stack.device)  # type: ignore[arg-type]
        self._no_parts = [(Part.OUTPUTS.value, no_tokens), (Part.CHOICES.value, no_tokens.long())]
        self._has_added = False

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__getitem__" and args[0] is self._stack:
            self._expert = args[1]
        elif name in ("mul", "__mul__") and self._expert is not None:
            is_column = isinstance(args[1], torch.Tensor) and args[1].shape[-1:] == (1,)
            self._outputs = args[0] if is_column else None
        elif name == "index_add_":
            self._has_added = True
            self._see_outputs()
        return function(*args, **(kwargs or {}))

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)  # type: ignore[no-untyped-call]
        if not self._has_added and self._expert is None:  # None of this rank's experts has run.
            self._listener.see_parts(self._no_parts)

    def _see_outputs(self) -> None:
        outputs, expert = self._outputs, self._expert
        self._outputs = self._expert = None
        if outputs is not None and isinstance(expert, (int, torch.Tensor)):
            choices = torch.zeros(outputs.shape[:-1], dtype=torch.long, device=outputs.device)
            parts = [(Part.OUTPUTS.value, outputs), (Part.CHOICES.value, choices + expert)]
            self._listener.see_parts(parts)
