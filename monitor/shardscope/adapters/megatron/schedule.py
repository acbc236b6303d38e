"""Megatron's ``overlap_moe_expert_parallel_comm``, which runs a model without calling it.

Each microbatch gets a plan: a list of nodes, each a part of a layer, whose forward passes take
turns with another microbatch's backward passes. The root, the decoder, the layers and their MoE
modules are never called. So the monitor's own hooks are called for them here, with the tensors
that they would have taken and returned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from shardscope.adapters.base import LoopListener, is_a
from shardscope.adapters.descriptions import ModuleCall, TensorDescription
from shardscope.adapters.model import Chunk, Node
from shardscope.core.placement import ShardingInfo
from shardscope_hooks.attachments import MethodWrapper, Removable, call_after, call_before

_NODES_OF_A_LAYER = (
    "attn",  # The next one's name in older releases.
    "pre_dispatch_computation",
    "moe_dispatch",
    "mlp",
    "moe_combine",
    "mtp_post_process",
)
_NEVER_FORMED = "overlap_moe_expert_parallel_comm never shows it as a tensor of its own"


@dataclass
class _Microbatch:
    root_arguments: tuple[tuple[Any, ...], dict[str, Any]]
    forward_pass: object = None
    """The listener's object for this microbatch's call of the root."""


@dataclass
class _PlanNode:
    """The modules whose calls would begin or end with one node of a plan."""

    begins: list[nn.Module] = field(default_factory=list)
    ends: list[nn.Module] = field(default_factory=list)
    """The modules that end, from the innermost outwards."""
    has_run: bool = False


class OverlapSchedule:
    """Calls the monitor's hooks for one chunk's modules while Megatron runs its plans."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._running: _PlanNode | None = None
        self._still_to_end: list[nn.Module] = []
        """The running node's modules whose ends have not been reported yet."""
        self._is_in_root = False
        self._lacks_shared_experts: set[Node] = set()

    def attach(self, listener: LoopListener) -> Iterator[Removable]:
        root = self._chunk.root
        yield MethodWrapper(root, "build_schedule_plan", partial(self._build, listener))
        norm = _final_norm(root.decoder)
        if norm is not None:
            yield MethodWrapper(norm, "forward", self._around_final_norm)
        for node in self._chunk.nodes:
            module = node.module
            if is_a(module, "MoELayer"):
                yield MethodWrapper(module, "shared_experts_compute", partial(self._begin, node))
                yield MethodWrapper(module, "postprocess", partial(self._end_moe, node))
            elif _inner_layer(module) is not None:
                yield MethodWrapper(module, "_postprocess", partial(self._end, node))

    def describe_tensor(self, call: ModuleCall) -> TensorDescription:
        withheld = ShardingInfo(withheld_because=_NEVER_FORMED)
        module, parent = call.node.module, call.node.parent
        if not call.is_input:
            # Adding the shared experts' output would not change the gradient.
            lacks_a_term = call.node in self._lacks_shared_experts
            return TensorDescription(sharding=withheld) if lacks_a_term else TensorDescription()
        is_inner_layer = parent is not None and module is _inner_layer(parent.module)
        if is_inner_layer or _inner_layer(module) is not None:
            return TensorDescription.of(withheld)
        if is_a(module, "MultiTokenPredictionBlock"):  # Two nodes backpropagate into its input.
            return TensorDescription(gradient_sharding=withheld)
        return TensorDescription()

    def _build(
        self, listener: LoopListener, build: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        plan = build(*args, **kwargs)
        with listener.guard("Megatron's schedule plan could not be read, so layers are missing"):
            microbatch = _Microbatch((args, kwargs))
            for megatron_node, calls in _read_plan(plan, self._chunk.root).items():
                run = partial(self._run, listener, microbatch, calls)
                megatron_node.forward_func = partial(run, megatron_node.forward_func)
        return plan

    def _run(
        self,
        listener: LoopListener,
        microbatch: _Microbatch,
        node: _PlanNode,
        forward: Callable[..., Any],
        *inputs: Any,
    ) -> Any:
        root = self._chunk.root
        if node.has_run:  # Full recomputation, which runs outside autograd's backward pass.
            with listener.replaying(microbatch.forward_pass):
                ends = [module for module in node.ends if module is not root]
                return self._call(_PlanNode(node.begins, ends), forward, inputs)

        node.has_run = True
        if microbatch.forward_pass is None:
            if self._is_in_root:  # The previous microbatch has raised.
                call_after(root, None)
            call_before(root, *microbatch.root_arguments)
            self._is_in_root = True
            microbatch.root_arguments = (), {}
            microbatch.forward_pass = listener.current_pass() or object()
        output = self._call(node, forward, inputs)
        self._is_in_root &= root not in node.ends
        return output

    def _call(self, node: _PlanNode, forward: Callable[..., Any], inputs: Sequence[Any]) -> Any:
        for module in node.begins:
            call_before(module, tuple(inputs), {})
        self._running, self._still_to_end = node, list(node.ends)
        try:
            output = forward(*inputs)
        finally:
            self._running = None
        for module in self._still_to_end:
            call_after(module, output)
        return output

    # Evaluation calls these methods too, from modules whose hooks then run as usual.

    def _around_final_norm(self, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """End the last layer before the final norm, which the layer's last node runs too."""
        decoder: Any = self._chunk.root.decoder
        if self._running is not None and len(decoder.layers) and self._still_to_end:
            call_after(self._still_to_end.pop(0), args)
        output = forward(*args, **kwargs)
        if self._running is not None and not len(decoder.layers):
            call_after(decoder, output)
        return output

    def _begin(self, node: Node, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._running is not None:
            call_before(node.module, args, kwargs)
        return method(*args, **kwargs)

    def _end(self, node: Node, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        output = method(*args, **kwargs)
        if self._running is not None:
            call_after(node.module, output)
        return output

    def _end_moe(self, node: Node, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """End a MoE layer. From 0.21 on, the shared experts may be added only with the residual."""
        moe, given = node.module, [*args, *kwargs.values()]
        adds_shared = moe.use_shared_expert and not moe.shared_expert_overlap
        if self._running is not None and adds_shared and given[-1] is None:
            self._lacks_shared_experts.add(node)
        return self._end(node, method, *args, **kwargs)


def _read_plan(plan: Any, root: Any) -> dict[Any, _PlanNode]:
    """Map Megatron's nodes, in order, to the calls that begin and end with each."""
    nodes = {plan.pre_process: _PlanNode()}
    for index in range(plan.num_layers()):
        layer_plan = plan.get_layer(index)
        layer, inner = layer_plan.layer, _inner_layer(layer_plan.layer)
        block = root.decoder if inner is None else root.mtp
        parts = [getattr(layer_plan, name, None) for name in _NODES_OF_A_LAYER]
        # Where a layer has nothing to do, it has a placeholder with no function.
        layer_nodes = {part: _PlanNode() for part in parts if hasattr(part, "forward_func")}
        nodes |= layer_nodes

        in_order = list(layer_nodes.values())
        if layer is block.layers[0]:
            in_order[0].begins.append(block)
        in_order[0].begins.append(layer)
        if inner is None:
            in_order[-1].ends.append(layer)
        else:  # The last node holds more than the rest of this layer, so _postprocess ends that.
            in_order[0].begins.append(inner)
            in_order[-2].ends.append(inner)
        if layer is block.layers[-1]:
            in_order[-1].ends.append(block)
    if plan.post_process is not None:
        nodes[plan.post_process] = _PlanNode()
    list(nodes.values())[-1].ends.append(root)
    return nodes


def _inner_layer(module: nn.Module) -> nn.Module | None:
    """The transformer layer in a layer of multi-token prediction."""
    if not is_a(module, "MultiTokenPredictionLayer"):
        return None
    return getattr(module, "mtp_model_layer", None) or getattr(module, "transformer_layer", None)


def _final_norm(decoder: Any) -> nn.Module | None:
    return getattr(decoder, "final_layernorm", None) or getattr(decoder, "final_norm", None)
