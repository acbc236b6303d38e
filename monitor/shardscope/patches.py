"""Every patch that the monitor makes for the whole process, and the condition for making it.

A patch is the last resort, for code that has no hook and that no object of the user's leads to.
All are made by a call of the user's, never within a step. ``close()`` undoes all but those
of ``watch_pretrain``.

    What                                        Only if
    torch's five clipping helpers               a kind of gradient is among the kinds
    torch's hook after every optimizer's step   watch() is given an optimizer
    Dynamo's start, and its search for hooks    every= is not 1, or is set to that later
    GradScaler.scale                            grad_scale= is not given
    CUDA graphs' methods and builders           the process has an accelerator
    the kernel of scaled_dot_product_attention  an attention kind is asked for
    transformers' attention functions           the same, and the model is one of theirs
    transformers' expert functions              expert_output is asked for, and it has such experts
    Megatron's token dropping                   a router has a capacity limit
    a pipeline stage's start                    bare modules may be run by torch's pipelining
    Trainer.training_step                       ShardscopeCallback is used with transformers
    Accelerate's or DeepSpeed's clipping        the same
    Megatron's train and train_step             watch_pretrain() is called
    Megatron's checkpoint_and_decide_exit       stop_on= is given to that, or to Bridge's callback

These other changes are process-wide too:

    What                                        Where
    the SIGTERM handler, until close()          postmortem/sigterm.py
    two handlers that tidy up after a fork      the same, and sinks/other_jobs.py
    two rules of Inductor's for our operators   shardscope_hooks/private_compiler.py
"""

from __future__ import annotations

import functools
import importlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from shardscope_hooks import devices, private_compiler
from shardscope_hooks.attachments import Removable
from shardscope_hooks.attention import operators

Handler = Callable[..., Any]
"""A bound method that takes a function's place, as ``handler(original, *args, **kwargs)``."""

_HANDLERS = "_shardscope_handlers"


class _Patch:
    """Routes the calls of a Python module's function, or of a class's method, through a handler.

    The handler's object is not kept alive. Code that is being compiled gets the original, unless
    the function is a part of the compiler, or there is a handler for ``when_traced``.
    """

    def __init__(
        self,
        owner: object,
        name: str,
        handler: Handler,
        when_traced: Handler | None = None,
        *,
        is_in_compiler: bool = False,
    ) -> None:
        self._owner = owner
        self._name = name
        original = getattr(owner, name)
        handlers = self._handlers = [weakref.WeakMethod(handler)]

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            is_traced = torch.compiler.is_compiling() and not is_in_compiler
            method = when_traced
            if not is_traced:
                method = handlers[0]() if handlers else None
            if method is None:
                return original(*args, **kwargs)
            return method(original, *args, **kwargs)

        vars(wrapper)[_HANDLERS] = (wrapper, handlers)
        setattr(owner, name, wrapper)

    def remove(self) -> None:
        """Restore the original. A patch that someone has wrapped since stays, and does nothing."""
        self._handlers.clear()
        function = getattr(self._owner, self._name)
        while vars(function).get(_HANDLERS) == (function, []):  # Also patches that had to stay.
            function = function.__wrapped__
            setattr(self._owner, self._name, function)


def _patch_existing(places: Iterable[tuple[object, str, Handler]]) -> list[Removable]:
    """Patch the functions that the installed versions have."""
    return [_Patch(owner, name, handler) for owner, name, handler in places if hasattr(owner, name)]


# torch


def gradient_clipping(take_norm: Handler, scale: Handler, group: Handler) -> list[Removable]:
    """Patch the helpers that torch's clipping functions look up at each call.

    The functions themselves may have been imported by name.
    """
    utils = torch.nn.utils
    return _patch_existing(
        [
            (utils.clip_grad, "_get_total_norm", take_norm),
            (utils, "get_total_norm", take_norm),
            (utils.clip_grad, "_clip_grads_with_norm_", scale),
            (utils, "clip_grads_with_norm_", scale),
            (utils.clip_grad, "_group_tensors_by_device_and_dtype", group),
        ]
    )


def compiler(start: Handler, has_hooks: Handler) -> list[Removable]:
    """Patch the start of each compilation, whose callbacks ``torch.compiler.reset()`` drops, and
    the function with which Dynamo asks whether a module has hooks.
    """
    callbacks = importlib.import_module("torch._dynamo.callback").CompilationCallbackHandler
    utils = importlib.import_module("torch._dynamo.utils")
    return [
        _Patch(callbacks, "run_start_callbacks", start, is_in_compiler=True),
        _Patch(utils, "nnmodule_has_hooks", has_hooks, is_in_compiler=True),
    ]


def grad_scaler_scale(handler: Handler) -> Iterator[Removable]:
    """Patch ``scale`` on ``GradScaler`` and on each subclass that overrides it."""
    classes: list[type] = [torch.amp.GradScaler]
    for cls in classes:
        classes += cls.__subclasses__()
        if "scale" in vars(cls):
            yield _Patch(cls, "scale", handler)


def after_any_optimizer_step(handler: Callable[[Any], None]) -> Removable:
    """Have a bound method told of each ``torch.optim`` step, without keeping its object alive."""
    reference = weakref.WeakMethod(handler)

    def hook(optimizer: Any, args: Any, kwargs: Any) -> None:
        method = None if torch.compiler.is_compiling() else reference()
        if method is not None:
            method(optimizer)

    return register_optimizer_step_post_hook(hook)


def may_capture_graphs(parameters: Iterable[torch.Tensor]) -> bool:
    """Whether the process has an accelerator. The model may be moved to it after ``watch``."""
    if devices.current_accelerator() is not None or torch.cuda.device_count():
        return True
    return any(not (parameter.is_cpu or parameter.is_meta) for parameter in parameters)


def graph_methods(begin: Handler, end: Handler, replay: Handler) -> Iterator[Removable]:
    """Patch the capture and the replay of torch's graphs, which all others are built on."""
    handlers = {"capture_begin": begin, "capture_end": end, "replay": replay}
    accelerator = getattr(torch, "accelerator", None)  # Older versions have neither name.
    for cls in {torch.cuda.CUDAGraph, getattr(accelerator, "Graph", None)}:
        # Code that runs a CUDA program on another device may have put a stub in the class's place.
        if all(hasattr(cls, name) for name in handlers):
            for name, handler in handlers.items():
                yield _Patch(cls, name, handler)


def graph_builders(make_graphed_callables: Handler, build: Handler) -> list[Removable]:
    """Patch the functions that warm modules up and capture them."""
    places: list[tuple[object, str, Handler]] = []
    # torch's builder looks nothing up before it refuses a module with hooks. So it has to be
    # replaced wherever it has been imported by name.
    for module in list(sys.modules.values()):
        function = getattr(module, "__dict__", {}).get("make_graphed_callables")
        if getattr(function, "__module__", None) == "torch.cuda.graphs":
            places.append((module, "make_graphed_callables", make_graphed_callables))
    engine = sys.modules.get("transformer_engine.pytorch.graph")
    places.append((engine, "_make_graphed_callables", make_graphed_callables))
    megatron = sys.modules.get("megatron.core.transformer.cuda_graphs")
    places.append((getattr(megatron, "_CudaGraphRunner", None), "create_fwd_graph", build))
    return _patch_existing(places)


_undo_attention: list[Callable[[], None]] = []


def add_attention_listener(listener: operators.Listener) -> None:
    """Put a kernel before ``scaled_dot_product_attention``'s, which all listeners share."""
    operators.listeners.add(listener)
    if not _undo_attention:
        operator = torch.ops.aten.scaled_dot_product_attention.default
        _undo_attention.append(private_compiler.intercept(operator, operators.kernel))
        _undo_attention.append(
            lambda: private_compiler.tag_compiler_caches(operators.CACHE_TAG, False)
        )


def remove_attention_listener(listener: operators.Listener, *, may_be_in_kernel: bool) -> None:
    """Remove the kernel with its last listener. If the garbage collector does that from within the
    kernel, the kernel has to stay, and passes calls on.
    """
    operators.listeners.discard(listener)
    while _undo_attention and not (operators.listeners or may_be_in_kernel):
        _undo_attention.pop()()


def pipeline_stages(start_step: Handler, run_microbatch: Handler) -> list[Removable]:
    """Patch the class of all pipeline stages, since a bare module has no reference to its own."""
    stage = importlib.import_module("torch.distributed.pipelining.stage")._PipelineStageBase
    return [
        _Patch(stage, "clear_runtime_states", start_step),
        _Patch(stage, "forward_one_chunk", run_microbatch),
    ]


# Other frameworks, each of which the user's model or call has shown to be loaded.


def transformers_attention(places: Iterable[tuple[str, str, Handler]]) -> list[Removable]:
    """Patch attention functions in the Python modules where the models look them up."""
    return _patch_existing((sys.modules.get(file), name, handler) for file, name, handler in places)


def transformers_experts(
    *, look_up: tuple[Handler, Handler], weigh: tuple[Handler, Handler]
) -> list[Removable]:
    """Patch the choice of the experts' implementation, and the function that weights their outputs.
    Each has a handler for eager code and one for compiled code.
    """
    moe = sys.modules.get("transformers.integrations.moe")
    places = [
        (getattr(moe, "ExpertsInterface", None), "get_interface", look_up),
        (moe, "_weighted_sum", weigh),
    ]
    return [_Patch(owner, name, *both) for owner, name, both in places if hasattr(owner, name)]


def trainer_training_step(handler: Handler) -> Removable:
    return _Patch(importlib.import_module("transformers").Trainer, "training_step", handler)


def accelerate_clipping(handler: Handler) -> Removable:
    return _Patch(importlib.import_module("accelerate").Accelerator, "clip_grad_norm_", handler)


def deepspeed_clipping(handler: Handler) -> Removable:
    engine = importlib.import_module("deepspeed").DeepSpeedEngine
    return _Patch(engine, "clip_fp32_gradients", handler)


def megatron_token_dropping(handler: Handler) -> Removable:
    router = importlib.import_module("megatron.core.transformer.moe.router")
    return _Patch(router, "apply_router_token_dropping", handler)


def megatron_training_loop(training: object, train: Handler, step: Handler) -> list[Removable]:
    """Patch the two functions in ``megatron.training.training``, where ``pretrain`` finds them."""
    return [_Patch(training, "train", train), _Patch(training, "train_step", step)]


def megatron_exit_decision(loop: object, handler: Handler) -> Removable:
    """Patch the function that ends each iteration, in Megatron-LM's or Megatron-Bridge's loop."""
    return _Patch(loop, "checkpoint_and_decide_exit", handler)
