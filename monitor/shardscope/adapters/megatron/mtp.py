"""Megatron's multi-token prediction, which uses the embedding and the output layer again."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from shardscope.adapters.descriptions import UseNamer
from shardscope.adapters.model import Chunk, Node
from shardscope_hooks.outputs import first_input


def embeds_again(node: Node) -> bool:
    """Whether the module is part of a later stage's copy of the embedding."""
    root = node.chunk.root
    has_copy = getattr(root, "mtp_process", False) and not getattr(root, "pre_process", True)
    return has_copy and node.name.partition(".")[0] == "embedding"


def head_namers(chunks: Sequence[Chunk]) -> dict[Node, UseNamer]:
    """Find the output layers that also compute the logits of further tokens."""
    namers: dict[Node, UseNamer] = {}
    for chunk in chunks:
        for node in chunk.nodes:
            model: Any = None if node.parent is None else node.parent.module
            config = getattr(model, "config", None)
            is_head = node.name.rpartition(".")[2] == "output_layer"
            if is_head and getattr(config, "mtp_num_layers", None):
                has_teacher = getattr(config, "mtp_kl_loss_weight", 0) > 0
                namers[node] = functools.partial(_name_head, has_teacher)
    return namers


def _name_head(has_teacher: bool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """Name the head that a call is for. All heads' hidden states are equal slices of one tensor,
    with the main head's first.
    """
    for _, hidden in first_input(args, kwargs):
        position = hidden.storage_offset() // max(hidden.numel(), 1)
        if position:
            return f"mtp.{position - 1}"
    # Distillation computes the main head's logits once more, as the others' target.
    return "mtp.teacher" if has_teacher and not torch.is_grad_enabled() else ""
