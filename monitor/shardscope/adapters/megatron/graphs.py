"""Megatron's CUDA graphs, under which layers are not called in the usual way."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from shardscope.adapters.base import all_nodes
from shardscope.adapters.descriptions import CallFilter
from shardscope.adapters.model import Chunk, Node
from shardscope_hooks.attachments import MethodWrapper, Removable, call_after, call_before

_REPLAY = "_te_cuda_graph_replay"


def without_pre_hooks(chunks: Sequence[Chunk]) -> set[Node]:
    """Find the modules that may have no pre-hook: ``--cuda-graph-impl local`` asserts that a layer
    has none, and fused operations warn.
    """
    below_roots = [node for node in all_nodes(chunks) if node.parent is not None]
    return {node for node in below_roots if not _has_replay(node)}


def attach_to_replays(chunks: Sequence[Chunk]) -> Iterator[Removable]:
    for node in filter(_has_replay, all_nodes(chunks)):
        yield MethodWrapper(node.module, _REPLAY, functools.partial(_replay, node))


def _has_replay(node: Node) -> bool:
    """Whether a replay method replaces the layer's call, as under TransformerEngine's graphs."""
    implementation = getattr(getattr(node.module, "config", None), "cuda_graph_impl", None)
    return implementation == "transformer_engine" and hasattr(type(node.module), _REPLAY)


def _replay(node: Node, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call_before(node.module, args, kwargs)
    output = replay(*args, **kwargs)
    call_after(node.module, output)
    return output


def partial_calls(chunks: Sequence[Chunk]) -> dict[Node, CallFilter]:
    """Find the MoE layers that are graphed in parts, and so called once for each part."""
    nodes = [node for node in all_nodes(chunks) if hasattr(node.module, "fwd_execution_map")]
    return dict.fromkeys(nodes, _has_the_whole_layers_tensor)


def _has_the_whole_layers_tensor(moe: Any, is_input: bool, output: object) -> bool:
    if is_input:
        # After TransformerEngine's graph, the layer is called again with what that has computed.
        store = getattr(moe, "cudagraph_tensor_store", None)
        return "route" in moe.fwd_execution_map and (store is None or store.is_empty())
    ends_early = isinstance(output, list)  # Where TransformerEngine's graph does.
    return "postprocess" in moe.fwd_execution_map and not ends_early
