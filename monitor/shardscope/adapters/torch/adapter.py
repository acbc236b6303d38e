"""Plain PyTorch: DDP, ``torch.compile``, activation checkpointing and ``torch.optim``."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from shardscope.adapters import private
from shardscope.adapters.base import Adapter, LoopListener, all_nodes, all_wrappers, is_a
from shardscope.adapters.descriptions import AttentionModule, ModelDescription, RankDescription
from shardscope.adapters.groups import ranks_of
from shardscope.adapters.model import Chunk, Node
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.adapters.torch.optimizer import TorchOptimizer
from shardscope.core.grid import RankView
from shardscope.core.layout import UnsupportedLayout
from shardscope_hooks.attachments import MethodWrapper, Removable
from shardscope_hooks.attention.arguments import read_multihead_attention

_INNER = {
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}
_SHADOW_BACKWARD = "_match_all_reduce_for_bwd_pass"
"""What DDP calls under ``join()``, for each backward pass that only the other ranks run."""


class PyTorchAdapter(Adapter):
    @staticmethod
    def unwrap(module: nn.Module) -> nn.Module | None:
        for name, attribute in _INNER.items():
            if is_a(module, name):
                inner = getattr(module, attribute, None)
                return inner if isinstance(inner, nn.Module) else None
        return None

    def __init__(self, chunks: Sequence[Chunk], given: Sequence[object]) -> None:
        self._chunks = chunks
        if any(isinstance(node.module, nn.DataParallel) for node in all_nodes(chunks)):
            raise UnsupportedLayout(
                "nn.DataParallel runs copies of the model on several threads, which is not"
                " supported; use DistributedDataParallel"
            )

    def adapt_optimizer(self, optimizer: object) -> OptimizerAdapter | None:
        if isinstance(optimizer, torch.optim.Optimizer) and private.has_step_hooks(optimizer):
            return TorchOptimizer(optimizer)
        return None

    def describe_model(self) -> ModelDescription:
        never_called, attention = set(), {}
        for node in all_nodes(self._chunks):
            parent = None if node.parent is None else node.parent.module
            if isinstance(parent, nn.MultiheadAttention) and node.module is parent.out_proj:
                never_called.add(node)
            if isinstance(node.module, nn.MultiheadAttention):
                attention[node] = AttentionModule(read_multihead_attention)
        groups = [ddp.process_group for ddp in self._ddp_wrappers()]
        for chunk in self._chunks:
            if is_a(chunk.root, "DDP", package="torch.distributed._composable.replicate"):
                groups.append(private.replicate_group(chunk.root))
        compresses = any(map(private.compresses_gradients, self._ddp_wrappers()))
        return ModelDescription(
            never_called=never_called,
            without_hooks=set(filter(_may_take_fused_path, all_nodes(self._chunks))),
            attention=attention,
            data_groups=groups,
            alters_gradients=compresses,
        )

    def describe_ranks(self) -> RankDescription:
        wrappers = self._ddp_wrappers()
        if not wrappers:
            return RankDescription()
        return RankDescription({"dp": ranks_of(wrappers[0].process_group)})

    def attach(self, listener: LoopListener, view: RankView) -> list[Removable]:
        def shadow_backward(method: Callable[[], None]) -> None:
            listener.iteration_shadowed()
            method()

        return [
            MethodWrapper(ddp, _SHADOW_BACKWARD, shadow_backward)
            for ddp in self._ddp_wrappers()[:1]
        ]

    def _ddp_wrappers(self) -> list[Any]:
        wrappers = all_wrappers(self._chunks)
        ddp_class = nn.parallel.DistributedDataParallel
        return [wrapper for wrapper in wrappers if isinstance(wrapper, ddp_class)]


def _may_take_fused_path(node: Node) -> bool:
    """Whether a module is part of an encoder layer, whose fused path any hook inside turns off."""
    around = (node, *node.ancestors())
    is_inside = any(isinstance(outer.module, nn.TransformerEncoderLayer) for outer in around)
    return is_inside and not private.forward_hooks(node.module)


def has_compiled_part(chunk: Chunk) -> bool:
    """Whether one of the chunk's modules has been given to ``torch.compile``."""
    if any(is_a(wrapper, "OptimizedModule") for wrapper in chunk.wrappers):
        return True
    return any(private.is_compiled_in_place(node.module) for node in chunk.nodes)


def is_redirected(module: nn.Module) -> bool:
    """Whether the module's current call runs a method other than ``forward``. Lightning runs
    ``training_step`` that way, so that it passes through DDP's or DeepSpeed's wrapper.
    """
    forward: Any = vars(module).get("forward")
    if getattr(forward, "__name__", "") != "wrapped_forward":
        return False
    return "lightning" in forward.__module__
