"""Megatron's routers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardscope import patches
from shardscope.adapters.base import all_nodes, is_a
from shardscope.adapters.descriptions import Router, find_bias
from shardscope.adapters.model import Chunk, Node
from shardscope.core.placement import Placement, ShardingInfo, Source
from shardscope_hooks.attachments import Removable
from shardscope_hooks.routing import count_choices
from shardscope_hooks.tensors import Unmeasurable


class MegatronRouters:
    """Describes a model's routers, and counts their choices from before any token is dropped.

    Experts with a capacity drop tokens, or are padded to it, by each rank's own share. So the map
    that such a router returns depends on the layout.
    """

    def __init__(self, chunks: Sequence[Chunk]) -> None:
        self._before_dropping: torch.Tensor | None = None
        self._drops_tokens = False
        self.described: dict[Node, Router] = {}
        for node in all_nodes(chunks):
            if is_a(node.module, "Router", package="megatron"):
                self.described[node] = self._describe(node)

    def attach(self) -> list[Removable]:
        if not self._drops_tokens:
            return []
        return [patches.megatron_token_dropping(self._note_map)]

    def _describe(self, node: Node) -> Router:
        config: Any = node.module.config
        has_capacity = config.moe_expert_capacity_factor is not None
        self._drops_tokens |= has_capacity
        placement = Placement.SHARDED if config.sequence_parallel else Placement.REPLICATED
        return Router(
            config.num_moe_experts,
            _routing_map,
            self._count_before_dropping if has_capacity else count_choices,
            find_bias(node),
            ShardingInfo.of(placement, Source.MEGATRON),
        )

    def _note_map(
        self, drop: Callable[..., Any], probs: Any, routing_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        self._before_dropping = routing_map
        return drop(probs, routing_map, *args, **kwargs)

    def _count_before_dropping(self, returned: torch.Tensor, experts: int) -> torch.Tensor:
        routing_map, self._before_dropping = self._before_dropping, None
        if routing_map is None:
            raise Unmeasurable("the router drops tokens, and its choices before that were not seen")
        return count_choices(routing_map, experts)


def _routing_map(output: Any) -> torch.Tensor | None:
    """Pick a router's map of tokens to experts. Some dispatchers get the experts' numbers."""
    routing_map: torch.Tensor = output[1]
    return routing_map
