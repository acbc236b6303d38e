"""The private APIs of Dynamo, AOTAutograd and Inductor that compiled hooks need."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import getitem
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake

from shardscope_hooks.private import in_functional_transform

_OPERATORS_THAT_ALLOW_HOOKS = (
    "tag_activation_checkpoint",
    "wrap_activation_checkpoint",
    "autograd.Function",
)
"""The higher-order operators in whose subgraphs the monitor's hooks can be compiled."""


def keep_in_order(custom_op: Any) -> bool:
    """Stop the compiler from dropping or moving an operator that returns nothing, if torch can."""
    if not hasattr(custom_op, "register_effect"):
        return False
    from torch._library.effects import EffectType

    custom_op.register_effect(EffectType.ORDERED)
    return True


def teach_inductor(operator: Any, *, marks_repeats: bool) -> None:
    """Tell Inductor how to treat an operator that only reads. Call it whenever that is traced.

    torch 2.13 notes the order of :func:`keep_in_order` under names which its scheduler never looks
    up. It would move the operators to save memory, or to have fewer CUDA graphs, and so end a pass
    before its layers.

    With ``marks_repeats``, the last argument becomes True if the second is the very value that the
    operator has just been given.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is None or operator in lowering.lowerings:
        return
    _hide_from_partitioner(operator)
    as_it_is = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*args: Any) -> Any:
        graph = lowering.V.graph
        known = len(graph.operations)
        if marks_repeats:
            args = (*args[:-1], _repeats_previous_call(graph.current_node))
        result = as_it_is(*args)
        with contextlib.suppress(AttributeError):  # Another torch must still compile the model.
            for earlier in graph.effectful_ops.values():
                for operation in graph.operations[known:]:
                    waits_for = graph.additional_buffer_deps[operation.get_operation_name()]
                    waits_for.add(earlier.get_name())
        return result

    lowering.lowerings[operator] = lower


def _repeats_previous_call(node: Any) -> bool:
    """Whether ``with_effects(token, operator, handle, tensor, ...)`` follows one on that tensor.

    Inductor makes operations work in place, so nothing of the model's may come between the two.
    """
    earlier = node.prev
    while earlier.target is getitem or "shardscope.ticket" in str(earlier.target):
        earlier = earlier.prev
    if not (earlier.target is node.target is torch.ops.higher_order.with_effects):
        return False
    return earlier.args[1] is node.args[1] and earlier.args[3] is node.args[3]


def _hide_from_partitioner(operator: Any) -> None:
    """Have the choice of what to save for the backward pass treat an operator as fusible.

    The partitioner recomputes nothing across an operator that it cannot fuse. It would save more.
    """
    from torch._functorch.partitioners import OpTypes

    is_fusible = OpTypes.is_fusible

    def is_fusible_or_ours(types: Any, node: Any) -> bool:
        has_effect = node.target is torch.ops.higher_order.with_effects
        return (has_effect and node.args[1] is operator) or is_fusible(types, node)

    OpTypes.is_fusible = is_fusible_or_ours  # type: ignore[method-assign,assignment,unused-ignore]


def mark_static(tensor: torch.Tensor) -> None:
    """Have Inductor's CUDA graphs use an input where it is, and not a copy of it."""
    torch._dynamo.mark_static_address(tensor, guard=False)


def never_compile_alone(function: Any) -> None:
    """Let ``torch.compile`` inline the function, but run it eagerly when it is called from outside.

    The hooks of a compiled module itself would otherwise become graphs of their own.
    """
    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def guard_on(question: Callable[[], bool], name: str) -> bool:
    """Have the graph that is being traced run only while ``question`` gives today's answer.

    Returns that answer. The graphs for each answer get Dynamo's whole recompile limit.
    """
    tracing = torch._guards.TracingContext.try_get()
    if tracing is None:  # No guard can tell the steps apart.
        return True
    answers = vars(tracing).setdefault("shardscope_answers", {})
    if name in answers:
        return bool(answers[name])
    answer = answers[name] = question()

    def other_answer() -> object:
        """Dynamo does not count the graphs of which this gives an object that the frame lacks."""
        return None if question() == answer else question

    def add_guard(builder: Any, guard: Any) -> None:
        builder.add_python_lambda_leaf_guard_to_root(
            [f"question() == {answer}"], [f"{name} == {answer}"], {"question": question}
        )
        builder.id_matched_objs[name] = other_answer

    tracing.guards_context.dynamo_guards.add(
        torch._dynamo.source.GlobalStateSource().make_guard(add_guard)
    )
    return answer


def _graph_being_traced() -> Any:
    """Dynamo's ``OutputGraph``, or None if Dynamo is not tracing."""
    try:
        return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output
    except AttributeError:
        return None


def may_fuse() -> bool:
    """Whether the graph that is being traced goes to a backend that may fuse its operations."""
    backend = getattr(_graph_being_traced(), "compiler_fn", None)
    return getattr(backend, "__name__", "") not in ("eager", "aot_eager")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def can_trace_hooks_here() -> bool:
    """Whether gradient hooks and operators with effects compile where Dynamo is now tracing.

    They fail under a ``torch.func`` transform, and in most subgraphs, such as ``torch.cond``'s.
    """
    tracer = getattr(_graph_being_traced(), "current_tracer", None)
    while tracer is not None and tracer.parent is not None:
        operator = getattr(tracer.source_target, "__name__", tracer.source_target)
        if operator not in _OPERATORS_THAT_ALLOW_HOOKS:
            return False
        tracer = tracer.parent
    return not in_functional_transform()


def trace_gradient_hook(tensor: torch.Tensor, hook: Callable[[torch.Tensor], None]) -> None:
    """Register a hook in the graph being traced. The hook must change no Python object.

    After tracing a hook, Dynamo replaces its table of side effects with an earlier copy. But
    objects that the model has already used go on writing to the first table, so its later
    assignments to their attributes would be lost. This puts the first table back.
    """
    _remember_side_effects()
    tensor.register_hook(hook)  # type: ignore[no-untyped-call]
    _restore_side_effects()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _remember_side_effects() -> None:
    graph = _graph_being_traced()
    if graph is not None:
        graph.shardscope_side_effects = graph.side_effects


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _restore_side_effects() -> None:
    graph = _graph_being_traced()
    if graph is not None:
        graph.side_effects = vars(graph).pop("shardscope_side_effects")


def is_compiled(function: object) -> bool:
    """Whether ``torch.compile`` has made this function, or one that it wraps."""
    return hasattr(function, "_torchdynamo_orig_callable")


def intercept(operator: Any, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Have ``kernel(original, *args, **kwargs)`` run for an operator that is made of others.

    Returns a function that undoes this.
    """
    original = functools.partial(operator._op_dk, torch._C.DispatchKey.CompositeImplicitAutograd)
    library = torch.library.Library("aten", "IMPL")  # type: ignore[no-untyped-call,unused-ignore]
    for key in ("AutogradCPU", "AutogradCUDA"):
        library.impl(operator, functools.partial(kernel, original), key)  # type: ignore[no-untyped-call,unused-ignore]
    operator._dispatch_cache.clear()  # The compiler remembers which kernel it has found.

    def undo() -> None:
        library._destroy()  # type: ignore[no-untyped-call,unused-ignore]
        operator._dispatch_cache.clear()

    return undo


def tag_compiler_caches(tag: str, is_tagged: bool) -> None:
    """Add a text to the key of every graph that is cached from now on, or take it out."""
    config = _compiler_config()
    if hasattr(config, "cache_key_tag"):
        config.cache_key_tag = config.cache_key_tag.replace(tag, "") + (tag if is_tagged else "")


def has_compiler_tag(tag: str) -> bool:
    return tag in getattr(_compiler_config(), "cache_key_tag", "")


def is_in_torch_compile() -> bool:
    """Whether ``torch.compile``, and no export, is at work."""
    return torch._guards.CompileContext.try_get() is not None and not torch.compiler.is_exporting()


def is_recording_operators() -> bool:
    """Whether AOTAutograd is tracing. Before that, Dynamo runs each operator for its shape."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL) is not None


def _compiler_config() -> Any:
    return getattr(torch.compiler, "config", None)


def is_being_traced(tensor: torch.Tensor) -> bool:
    """Whether the tensor is a fake one, as in the compiler's passes."""
    return type(tensor) is not torch.Tensor and is_fake(tensor)


def is_plain_in_trace(tensor: torch.Tensor | None) -> bool:
    """Whether a traced argument is None or stands for an ordinary tensor, and not a subclass."""
    return tensor is None or type(tensor).__name__ in ("FunctionalTensor", "FakeTensor")


def indexing_under_vmap() -> AbstractContextManager[Any]:
    """Let the block index a tensor by a number that ``vmap`` has batched."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()
