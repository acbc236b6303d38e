"""The models of Hugging Face's transformers: their attention, routers and experts."""

from __future__ import annotations

from collections.abc import Sequence

from shardscope.adapters.base import (
    Adapter,
    AttentionListener,
    ExpertListener,
    all_nodes,
    all_weights,
)
from shardscope.adapters.descriptions import ModelDescription
from shardscope.adapters.huggingface.attention import AttentionFunctions
from shardscope.adapters.huggingface.experts import ExpertFunctions, describe_experts
from shardscope.adapters.huggingface.routers import describe_router
from shardscope.adapters.model import Chunk
from shardscope_hooks.attachments import Removable


class HuggingFaceAdapter(Adapter):
    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._nodes = [node for node in all_nodes(chunks) if _is_from_transformers(node.module)]
        parents = set(self._nodes)
        self._children = [node for node in all_nodes(chunks) if node.parent in parents]
        self._taps, self._stacks = describe_experts(self._nodes, all_weights(chunks))

    def describe_model(self) -> ModelDescription:
        routers = {}
        for node in self._children:
            router = describe_router(node)
            if router is not None:
                routers[node] = router
        return ModelDescription(
            routers=routers, expert_taps=self._taps, stacked_experts=self._stacks
        )

    def attach_to_attention(self, listener: AttentionListener) -> list[Removable]:
        if not self._nodes:
            return []
        return [AttentionFunctions([node.module for node in self._nodes], listener)]

    def attach_to_experts(self, listener: ExpertListener) -> list[Removable]:
        return [ExpertFunctions(listener)] if self._taps else []


def _is_from_transformers(module: object) -> bool:
    """Code that comes with a checkpoint is in ``transformers_modules``."""
    return any(cls.__module__.startswith("transformers") for cls in type(module).__mro__)
