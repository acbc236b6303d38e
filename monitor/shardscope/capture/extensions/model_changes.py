"""Notice modules and weights that are added, replaced or removed after ``watch``.

They are not watched, so their rows are withheld, and with those the model's totals.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

from shardscope.adapters import private
from shardscope.adapters.base import all_nodes
from shardscope.adapters.frameworks import unwrapped
from shardscope.adapters.model import Node
from shardscope.capture.context import Context, Extension
from shardscope.capture.step.state import Step, Update
from shardscope.core import kinds
from shardscope.core.patterns import module_of
from shardscope.core.placement import ShardingInfo
from shardscope.core.rows import RowSpec

_CHANGED = ShardingInfo(
    withheld_because="it was added, replaced or removed after watch(); call watch() once the model"
    " is complete, or close() the monitor and watch again with start_step="
)


class _Members(NamedTuple):
    """What a module holds directly."""

    children: dict[str, weakref.ref[nn.Module]]
    parameters: set[str]

    @classmethod
    def of(cls, module: nn.Module) -> _Members:
        children = {}
        for key, child in private.children(module).items():
            if child is not None:
                children[key] = weakref.ref(child)
        parameters = private.direct_parameters(module)
        return cls(children, {key for key in parameters if parameters[key] is not None})

    def are_still_in(self, module: nn.Module) -> bool:
        for key, child in private.children(module).items():
            known = self.children.get(key)
            if (None if known is None else known()) is not child:
                return False
        for key, parameter in private.direct_parameters(module).items():
            if parameter is not None and key not in self.parameters:
                return False
        return len(self.children) <= len(private.children(module))


class ModelChanges(Extension):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        nodes = all_nodes(context.frameworks.chunks)
        self._members = {node: _Members.of(node.module) for node in nodes}

    def pre_optim_step(self, step: Step, update: Update) -> None:
        for node, members in () if step.updated else self._members.items():
            module = node.reference()
            if module is not None and not members.are_still_in(module):
                self._members[node] = _Members.of(module)
                self._withhold_changes(node, members, self._members[node])

    def _withhold_changes(self, node: Node, before: _Members, now: _Members) -> None:
        module = node.module
        added = [(key, getattr(module, key)) for key in sorted(now.parameters - before.parameters)]
        for key in {**before.children, **now.children}:
            old, new = _child(before, key), _child(now, key)
            if old is None or old is not new:  # A new wrapper around the same module is no change.
                self._withhold_rows_within(self._name_of(node, key))
                added += () if new is None else new.named_parameters(key)
        watched = {id(parameter) for _, parameter in self.context.weights.parameters()}
        for path, parameter in added:
            if id(parameter) not in watched:
                self._add_withheld_rows(node, self._name_of(node, path), parameter)

    def _name_of(self, node: Node, path: str) -> str:
        return self.context.names[node.chunk.index].global_name(node.path_to(path))

    def _withhold_rows_within(self, name: str) -> None:
        rows = self.context.rows
        for row, spec in enumerate(rows.index):
            if module_of(spec.name) == name or spec.name.startswith(f"{name}."):
                rows.update_sharding(row, _CHANGED)

    def _add_withheld_rows(self, node: Node, name: str, parameter: torch.Tensor) -> None:
        context = self.context
        stage = context.names[node.chunk.index].stage
        for kind in _kinds_with_totals(parameter) if context.options.watches(name) else ():
            spec = RowSpec(kind, name, stage, order=len(context.rows.index))
            context.rows.add(spec, torch.empty(0, dtype=parameter.dtype, device="cpu"), _CHANGED)


def _child(members: _Members, key: str) -> nn.Module | None:
    child = members.children[key]() if key in members.children else None
    return None if child is None else unwrapped(child)


def _kinds_with_totals(parameter: torch.Tensor) -> Iterator[str]:
    yield kinds.WEIGHT
    if parameter.requires_grad:
        yield kinds.WEIGHT_GRAD
