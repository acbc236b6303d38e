"""The user's model, as the modules and weights of the unwrapped one-process model.

All references to the user's objects are weak, so that a model can be freed while it is watched.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import torch
from torch import nn

from shardscope.adapters import private
from shardscope.core.patterns import ROOT
from shardscope_hooks.attachments import is_hooked
from shardscope_hooks.hookless import is_wrapped

_FREED = nn.Module()
"""The placeholder for a module that has been freed, such as a container made for ``watch``."""


@dataclass(eq=False)  # No slots: Dynamo may need a weak reference to it.
class Node:
    """A module, under its first name."""

    reference: weakref.ref[nn.Module]
    name: str
    parent: Node | None
    chunk: Chunk

    @property
    def module(self) -> nn.Module:
        module = self.reference()
        return _FREED if module is None else module

    @property
    def is_callable(self) -> bool:
        """Whether the module has a ``forward``, which containers such as ``ModuleList`` lack."""
        if "forward" in vars(self.module) or isinstance(self.module, torch.jit.ScriptModule):
            return hasattr(self.module, "forward")
        return type(self.module).forward is not nn.Module.forward

    @property
    def can_be_hooked(self) -> bool:
        return self.is_callable and not isinstance(self.module, torch.jit.ScriptModule)

    def ancestors(self) -> Iterator[Node]:
        """Yield the enclosing modules, from the parent outwards."""
        if self.parent is not None:
            yield self.parent
            yield from self.parent.ancestors()

    def path_to(self, key: str) -> str:
        return key if self.parent is None else f"{self.name}.{key}"


@dataclass(eq=False, slots=True)
class Weight:
    """A parameter, under its first name. The tensor is looked up afresh, as it may be replaced."""

    owner: Node
    attribute: str
    name: str

    @property
    def parameter(self) -> torch.Tensor | None:
        return private.direct_parameters(self.owner.module).get(self.attribute)


@dataclass(eq=False)
class Chunk:
    """One of this rank's pipeline stages, or the whole model."""

    index: int
    nodes: list[Node] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    wrapper_references: list[weakref.ref[nn.Module]] = field(default_factory=list)
    root_wrappers: int = 0
    """How many of the wrappers are around the root."""

    @property
    def root(self) -> nn.Module:
        return self.nodes[0].module

    def is_training(self, module: nn.Module | None) -> bool:
        """Whether a call of the module counts as training. A frozen part in eval mode does, and so
        does a part that is trained inside a frozen whole.
        """
        root = self.nodes[0].reference()
        if root is not None and root.training:
            return True
        return module is not None and module.training and (root is None or torch.is_grad_enabled())

    @property
    def outermost(self) -> nn.Module:
        """The root, or the wrapper that the user has passed in its place."""
        wrapper = self.wrapper_references[0]() if self.root_wrappers else None
        return self.root if wrapper is None else wrapper

    @property
    def wrappers(self) -> list[nn.Module]:
        """The modules that the one-process model would not have, from the outermost inwards."""
        wrappers = [reference() for reference in self.wrapper_references]
        return [wrapper for wrapper in wrappers if wrapper is not None]


class ModelReader:
    """Walks the user's modules, and lists each module and parameter once."""

    def __init__(
        self,
        unwrap: Callable[[nn.Module, bool], nn.Module | None],
        rename: Callable[[Node, str, object], str | None],
    ) -> None:
        """The functions are those of ``Adapter``. ``unwrap`` is also told if it has a root."""
        self._unwrap = unwrap
        self._rename = rename
        self._seen: set[int] = set()

    def read(self, given: list[object]) -> list[Chunk]:
        chunks = []
        for index, item in enumerate(given):
            # A stage of torch.distributed.pipelining stands for its module.
            module = item if isinstance(item, nn.Module) else getattr(item, "submod", None)
            if not isinstance(module, nn.Module):
                break
            chunks.append(Chunk(index))
            self._walk(module, ROOT, None, chunks[-1])
            if not chunks[-1].nodes:
                raise ValueError(
                    f"the chunks do not form a pipeline: model[{index}] is part of an earlier"
                    " chunk already; list each of this rank's stages once"
                )
        if not chunks or len(chunks) < len(given):
            got = ", ".join(type(item).__name__ for item in given) or "an empty list"
            raise ValueError(f"model must be a torch.nn.Module or a list of them, but got {got}")
        return chunks

    def _walk(self, module: nn.Module, name: str, parent: Node | None, chunk: Chunk) -> None:
        while (inner := self._unwrap(module, parent is None)) is not None:
            chunk.wrapper_references.append(weakref.ref(module))
            chunk.root_wrappers += parent is None
            module = inner
        if id(module) in self._seen:
            return
        self._seen.add(id(module))
        if is_wrapped(module) or is_hooked(module):
            raise ValueError(f"the module {name} is already watched; close() its monitor first")
        node = Node(weakref.ref(module), name, parent, chunk)
        chunk.nodes.append(node)
        for key, parameter in private.direct_parameters(module).items():
            if parameter is not None and id(parameter) not in self._seen:
                self._seen.add(id(parameter))
                chunk.weights.append(Weight(node, key, self._path(node, key, parameter)))
        for key, child in private.children(module).items():
            if child is not None:
                self._walk(child, self._path(node, key, child), node, chunk)

    def _path(self, owner: Node, key: str, member: object) -> str:
        return owner.path_to(self._rename(owner, key, member) or key)
