"""The user's model, as the modules and weights of the unwrapped one-process model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from shardscope import private
from shardscope_hooks.attachments import Hook

ROOT = "(root)"


class Naming(Protocol):
    def unwrap(self, module: nn.Module) -> nn.Module | None:
        """What the module wraps, if it is a wrapper that the one-process model would not have."""

    def key(self, owner: Node, key: str, member: object) -> str | None:
        """The one-process model's name for a child or parameter, if it is another."""


@dataclass(eq=False, slots=True)
class Node:
    """A module, under its first name."""

    module: nn.Module
    name: str
    parent: Node | None
    chunk: Chunk

    def ancestors(self) -> Iterator[Node]:
        """From the parent outwards."""
        if self.parent is not None:
            yield self.parent
            yield from self.parent.ancestors()

    def path_to(self, key: str) -> str:
        return key if self.parent is None else f"{self.name}.{key}"

    @property
    def is_callable(self) -> bool:
        """False for a ``ModuleList`` and the like."""
        own = "forward" in vars(self.module)
        return own or type(self.module).forward is not nn.Module.forward


@dataclass(eq=False, slots=True)
class Weight:
    """A parameter, under its first name. It is looked up afresh, since it may get replaced."""

    owner: Node
    attribute: str
    name: str

    @property
    def parameter(self) -> torch.Tensor | None:
        return private.own_parameters(self.owner.module).get(self.attribute)


@dataclass(eq=False)
class Chunk:
    """One of this rank's pipeline stages, or the whole model."""

    index: int
    stage: int = 0
    nodes: list[Node] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    wrappers: list[nn.Module] = field(default_factory=list)

    @property
    def root(self) -> nn.Module:
        return self.nodes[0].module


def read_model(model: object, naming: Naming) -> list[Chunk]:
    given = list(model) if isinstance(model, (list, tuple)) else [model]
    # A stage of torch.distributed.pipelining stands for its module.
    modules = [m if isinstance(m, nn.Module) else getattr(m, "submod", None) for m in given]
    if not modules or None in modules:
        got = ", ".join(type(item).__name__ for item in given) or "an empty list"
        raise ValueError(f"model must be a torch.nn.Module or a list of them, but got {got}")
    chunks = [Chunk(index) for index in range(len(modules))]
    seen: set[int] = set()
    for chunk, module in zip(chunks, modules, strict=True):
        assert module is not None
        _walk(module, ROOT, None, chunk, naming, seen)
        if not chunk.nodes:
            raise ValueError(
                f"the chunks do not form a pipeline: model[{chunk.index}] is part of an earlier"
                " chunk already; list each of this rank's stages once"
            )
    return chunks


def _walk(
    module: nn.Module, name: str, parent: Node | None, chunk: Chunk, naming: Naming, seen: set[int]
) -> None:
    while (inner := naming.unwrap(module)) is not None:
        chunk.wrappers.append(module)
        module = inner
    if id(module) in seen:
        return
    seen.add(id(module))
    if any(isinstance(hook, Hook) for hook in private.forward_hooks(module)):
        raise ValueError(f"the module {name} is already watched; close() its monitor first")
    node = Node(module, name, parent, chunk)
    chunk.nodes.append(node)
    for key, parameter in private.own_parameters(module).items():
        if parameter is not None and id(parameter) not in seen:
            seen.add(id(parameter))
            path = node.path_to(naming.key(node, key, parameter) or key)
            chunk.weights.append(Weight(node, key, path))
    for key, child in private.children(module).items():
        if child is not None:
            path = node.path_to(naming.key(node, key, child) or key)
            _walk(child, path, node, chunk, naming, seen)
