"""The places where tensors pass, and the rows that those tensors get."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from shardscope.adapters.descriptions import ModuleCall, TensorDescription
from shardscope.adapters.model import Node
from shardscope.capture.activations.call_places import CallPlaces
from shardscope.capture.context import Context
from shardscope.core import kinds
from shardscope.core.placement import Placement, PlacementHint, ShardingInfo, Source
from shardscope.core.rows import RowSpec, Treatment
from shardscope_hooks.lineage import Lineage
from shardscope_hooks.outputs import Found


class RowPair(NamedTuple):
    """The rows of a tensor and of its gradient. A kind that is not measured has None."""

    value: int | None = None
    gradient: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Site:
    """A module's input or output, or a name that the user observes."""

    kind: str
    name: str
    chunk: int
    stage: int
    node: Node | None = None
    """The module. An observed name has none."""
    is_watched: bool = True
    """Whether the site gets rows, and is not hooked only for what it shows about others."""
    placement: Placement | None = None
    """The placement that ``observe`` was given."""
    gradient_kind: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "gradient_kind", kinds.GRADIENT_OF[self.kind])

    @property
    def is_child_of_root(self) -> bool:
        return self.node is not None and self.node.parent is self.node.chunk.nodes[0]


class CallObserver:
    """An extension that looks at every eager call. That is costly, so it leaves once it is done."""

    def module_returned(self, node: Node, arguments: object, outputs: Found) -> None:
        """A watched module has returned these tensors."""

    def tensor_measured(self, row: int, tensor: torch.Tensor) -> None:
        """A tensor of a forward pass is about to be measured into this row."""


class Sites:
    """Gives the tensors of all sites their rows, and holds what all probes share."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.observers: list[CallObserver] = []
        self.on_recomputed: Callable[[int, torch.Tensor], None] | None = None
        """Gets each recomputed tensor with its row, at the steps at which those are checked."""
        # These two tell shards from replicas, and so exist while there may be tensor parallelism.
        self.lineage: Lineage | None = None
        self.places: CallPlaces | None = None
        if context.layout.may_have_tp:
            is_shard = ShardingInfo.of(Placement.SHARDED, Source.STRUCTURE)
            self.lineage = Lineage(
                functools.partial(context.rows.update_sharding, sharding=is_shard)
            )
            self.places = CallPlaces()

    def add_observer(self, observer: CallObserver) -> None:
        if observer not in self.observers:
            self.observers.append(observer)

    def describe(
        self,
        site: Site,
        suffix: str = "",
        tensor: torch.Tensor | None = None,
        first_input: torch.Tensor | None = None,
    ) -> TensorDescription:
        """Ask the adapters about a site's tensor, or about the site alone before any has passed."""
        if site.node is None:
            if site.placement is None:
                return TensorDescription()
            return TensorDescription.of(ShardingInfo.of(site.placement, Source.USER))
        view = self.context.view
        call = ModuleCall(site.node, site.kind == kinds.INPUT, suffix, tensor, first_input)
        description = self.context.frameworks.describe_tensor(call, view)
        if view.grid.cp > 1 and tensor is not None and tensor.dim() == 0:
            reason = "it is a single number for a part of each sequence"
            description |= TensorDescription.of(ShardingInfo(withheld_because=reason))
        return description

    def add_rows(
        self,
        site: Site,
        suffix: str,
        tensor: torch.Tensor,
        first_input: torch.Tensor | None,
        *,
        call: int,
        has_gradient: bool,
    ) -> RowPair:
        """Add the rows for a tensor that is seen at a site for the first time."""
        name, rows = site.name + suffix, self.context.rows
        if not self._is_wanted(site, name):
            return RowPair()

        description = self.describe(site, suffix, tensor, first_input)
        treatment = Treatment.PLAIN
        if site.node is None or description.is_further_call:
            treatment = Treatment.ADDITIVE
        elif isinstance(site.node.module, nn.Identity):
            treatment = Treatment.PLACEHOLDER
        width = 0 if tensor.is_nested or not tensor.dim() else int(tensor.shape[-1])
        spec = RowSpec(site.kind, name, site.stage, call, treatment=treatment, width=width)
        hint = rows.hint(site.kind, name, description.sharding)
        needs_value, needs_gradient = self._needs(site, hint)

        value_row = gradient_row = None
        if needs_gradient:
            gradient_spec = spec._replace(kind=site.gradient_kind)
            gradient_row = rows.add(gradient_spec, tensor, description.gradient_sharding)
        if needs_value:
            has_cp = self.context.view.grid.cp > 1
            if has_cp and treatment is Treatment.PLAIN and not has_gradient:
                spec = spec._replace(treatment=Treatment.CONSTANT)
            value_row = rows.add(spec, tensor, description.sharding)
        return RowPair(value_row, gradient_row)

    def still_needed(self, site: Site, rows: RowPair) -> RowPair:
        """Drop the row of a pair that was measured only as evidence about the other."""
        if rows.value is None:
            return rows
        needs_value, needs_gradient = self._needs(site, self.context.rows.index[rows.value].hint)
        if not needs_value:
            rows = rows._replace(value=None)
        return rows if needs_gradient else rows._replace(gradient=None)

    def _needs(self, site: Site, hint: PlacementHint | None) -> tuple[bool, bool]:
        """Whether a tensor is measured, and its gradient. Each is evidence about the other."""
        logs_value = site.kind in self.context.options.kinds
        logs_gradient = site.gradient_kind in self.context.options.kinds
        needs_value, needs_gradient = self.context.layout.needs_of_activation(hint)
        return (
            logs_value or (logs_gradient and needs_value),
            logs_gradient or (logs_value and needs_gradient),
        )

    def _is_wanted(self, site: Site, name: str) -> bool:
        if site.node is None:  # include= does not apply to observed names.
            return name not in self.context.options.exclude
        return site.is_watched and self.context.options.watches(name)
