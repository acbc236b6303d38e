"""Every private torch API that the hooks need, so that a torch upgrade breaks one file."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from operator import getitem
from typing import Any, TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.hooks import RemovableHandle

_TAKE_HOOKS = ("tag_activation_checkpoint", "wrap_activation_checkpoint", "autograd.Function")
"""The higher-order operators in whose subgraphs the monitor's hooks can be compiled."""
_NOTHING = contextlib.nullcontext()
_Hook = TypeVar("_Hook", bound=Callable[..., None])


running_backward: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that is running, or -1."""


def in_backward() -> bool:
    """Whether autograd's engine is running, which makes a forward call a checkpoint's replay."""
    return running_backward() != -1


is_jit_tracing: Callable[[], bool] = torch._C._is_tracing  # type: ignore[attr-defined,unused-ignore]


def in_full_backward() -> bool:
    """Whether the running pass is ``backward()``, not ``autograd.grad`` for chosen inputs."""
    return bool(torch.autograd._is_checkpoint_valid())  # type: ignore[no-untyped-call]


def in_function_forward() -> bool:
    """Whether an autograd ``Function`` is running its forward, as a reentrant checkpoint does.

    That looks like ``no_grad``, but it turns off forward-mode gradients too.
    """
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def nodes_created() -> int:
    """The number that this thread's next autograd node will get."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined,unused-ignore]


def running_node() -> Any:
    """The autograd node whose backward is running, or None."""
    return torch._C._current_autograd_node()  # type: ignore[attr-defined,unused-ignore]


def running_node_number() -> int | None:
    node = running_node()
    return None if node is None else node_number(node)


def node_number(node: Any) -> int:
    """An autograd node's place in the order of their making. A leaf's is the highest of all."""
    return int(node._sequence_nr())


def in_autocast_block() -> bool:
    """Whether any ``autocast`` is open, even a disabled one. Its cache lives until none is."""
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting() > 0


def after_backward(callback: Callable[[], None]) -> None:
    """Run a callback when the running backward pass ends, after DDP and FSDP have finished it."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: engine.queue_callback(callback))


def outside_dispatch_modes() -> AbstractContextManager[Any]:
    """Hide operations from dispatch modes.

    Selective checkpointing would cache them and hand them to the replay in place of the model's.
    """
    if torch._C._len_torch_dispatch_stack():
        return _disable_current_modes()
    return _NOTHING


in_functional_transform: Callable[[], bool] = torch._C._are_functorch_transforms_active
"""Whether ``vmap``, ``torch.func.grad`` or one of their relatives is running."""


def version(tensor: torch.Tensor) -> int | None:
    """How often autograd has seen the tensor changed in place. Inference tensors keep no count."""
    return None if tensor.is_inference() else tensor._version


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor that shares this one's version counter, but does not keep its memory alive."""
    with outside_dispatch_modes():
        counter: Any = tensor.detach()
        if hasattr(counter, "_local_tensor"):  # A DTensor.
            counter._local_tensor = torch.empty(0, device="cpu")
        else:
            counter.data = _no_elements(counter.device, counter.dtype)
    return counter  # type: ignore[no-any-return]


@functools.cache
def _no_elements(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)


def hook_node_of(tensor: torch.Tensor, node: Any, hook: _Hook, may_share: bool) -> _Hook:
    """Hook the gradient of a plain tensor that is no leaf, in a hook table of its own.

    The tensor's table stays with the first node that it had. A CUDA graph's output is the same
    tensor at each replay, with a new node, so a hook in that table would never fire again.

    With ``may_share``, an earlier such hook on the same gradient is returned in this one's place,
    unless the tensor has a hook of the user's, which may edit the gradient between the two.
    """
    tensors_table = tensor._backward_hooks
    if may_share and not tensors_table:
        first: _Hook = node.metadata.setdefault(tensor.output_nr, hook)
        if first is not hook:
            return first
    tensor._backward_hooks = {0: hook}  # type: ignore[assignment,unused-ignore]
    try:
        node._register_hook_dict(tensor)
    finally:
        tensor._backward_hooks = tensors_table
    return hook


def hook_leaf_first(leaf: torch.Tensor, hook: Callable[..., None]) -> RemovableHandle:
    """Hook a leaf's gradient ahead of its other hooks, which may edit gradients."""
    handle: RemovableHandle = leaf.register_hook(hook)  # type: ignore[no-untyped-call]
    hooks: Any = leaf._backward_hooks
    for key in list(hooks)[:-1]:  # Autograd goes by the order of insertion.
        hooks[key] = hooks.pop(key)
    return handle


def has_users_hooks(leaf: torch.Tensor) -> bool:
    """Whether a hook may edit a leaf's gradient. The monitor's own are marked as not to save."""
    tables: Any = (leaf._backward_hooks, leaf._post_accumulate_grad_hooks)
    hooks = [hook for table in tables if table for hook in table.values()]
    return not all(hasattr(hook, "__torch_unserializable__") for hook in hooks)


def view_base(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that this one is a view of."""
    return tensor._base


def likeness_test(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Make a test for this tensor's type, device, dtype, shape, strides and dispatch keys.

    The test keeps no tensor alive, and takes as long as asking a tensor for one of these.
    """
    guard_class: Any = torch._C._dynamo.guards.TensorGuards
    guards = guard_class(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check  # type: ignore[no-any-return]


def is_lazy_zero(tensor: torch.Tensor) -> bool:
    """Whether this is one of autograd's all-zero tensors, which have no memory."""
    return tensor._is_zerotensor()


def finished(tensor: torch.Tensor) -> torch.Tensor:
    """Unwrap the result of a functional collective, which has no data until it is awaited.

    An ordinary wait bumps the result's version, which selective checkpointing takes for a mutation
    of what it has saved. This one leaves no trace, and the model still does its own wait later.
    """
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    with outside_dispatch_modes(), torch._C._AutoDispatchBelowADInplaceOrView():
        result: torch.Tensor = tensor.wait()  # type: ignore[attr-defined]
    return result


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
        if operator not in _TAKE_HOOKS:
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


def forward_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    """A module's table of forward hooks, followed by the tables of their flags."""
    flags = (module._forward_hooks_with_kwargs, module._forward_hooks_always_called)
    return module._forward_hooks, *flags


def last_child(module: torch.nn.Module) -> torch.nn.Module | None:
    return next(reversed(module._modules.values()), None)


def returns_what_hooks_see(module: torch.nn.Module) -> bool:
    """Whether only the module's own hooks can come between its ``forward`` and its caller."""
    cls, plain = type(module), torch.nn.Module
    is_overridden = cls.__call__ is not plain.__call__ or cls._call_impl is not plain._call_impl
    is_wrapped = "forward" in vars(module) or "_call_impl" in vars(module)
    return not (is_overridden or is_wrapped or torch.nn.modules.module._global_forward_hooks)


def forward_pre_hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], ...]:
    return module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs


def raw_cuda_stream(index: int) -> int:
    """The current stream's handle. Making a ``Stream`` object takes ten times as long."""
    return torch._C._cuda_getCurrentRawStream(index)


def current_cuda_device() -> int:
    return torch._C._cuda_getDevice()


def launches_at_once(index: int, stream_id: int) -> bool:
    """Whether this device and stream are current, and no graph is being captured."""
    cuda = torch._C
    is_current = (
        cuda._cuda_getDevice() == index and cuda._cuda_getCurrentRawStream(index) == stream_id
    )
    return is_current and not cuda._cuda_isCurrentStreamCapturing()
