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


def attach_to_replays(chunks: Sequence[Chunk]) -> Iterator[Removable]:
    """With ``--cuda-graph-impl transformer_engine``, a method takes the place of a layer's call."""
    for node in all_nodes(chunks):
        module = node.module
        implementation = getattr(getattr(module, "config", None), "cuda_graph_impl", None)
        if implementation == "transformer_engine" and hasattr(type(module), _REPLAY):
            yield MethodWrapper(module, _REPLAY, functools.partial(_replay, node))


def _replay(node: Node, replay: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    call_before(node.module, args, kwargs)
    output = replay(*args, **kwargs)
    call_after(node.module, output)
    return output


def partial_calls(chunks: Sequence[Chunk]) -> dict[Node, CallFilter]:
    """A MoE layer of which only parts are graphed is called once for each part."""
    nodes = [node for node in all_nodes(chunks) if hasattr(node.module, "fwd_execution_map")]
    return dict.fromkeys(nodes, _has_the_whole_layers_tensor)


def _has_the_whole_layers_tensor(moe: Any, is_input: bool, output: object) -> bool:
    if is_input:
        # After TransformerEngine's graph, the layer is called again with what that has computed.
        store = getattr(moe, "cudagraph_tensor_store", None)
        return "route" in moe.fwd_execution_map and (store is None or store.is_empty())
    ends_early = isinstance(output, list)  # Where TransformerEngine's graph does.
    return "postprocess" in moe.fwd_execution_map and not ends_early
