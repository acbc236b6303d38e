"""The places where tensors pass, and the rows that those tensors get."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import nn

from shardscope.adapters.descriptions import ModuleCall, TensorDescription
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Node
from shardscope.capture.evidence_needs import EvidenceNeeds
from shardscope.capture.rows import OwnRows
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.placement import Placement, PlacementHint, ShardingInfo, Source
from shardscope.core.rows import RowSpec, Treatment
from shardscope.options import Options


class RowPair(NamedTuple):
    """The rows of a tensor and of its gradient. None where that kind is not measured."""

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
    """None for an observed name."""
    is_watched: bool = True
    """If not, it is hooked only for what it shows about the tensors that are."""
    placement: Placement | None = None
    """What ``observe`` was told."""
    gradient_kind: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "gradient_kind", kinds.GRADIENT_OF[self.kind])

    @property
    def is_child_of_root(self) -> bool:
        return self.node is not None and self.node.parent is self.node.chunk.nodes[0]


class SiteRows:
    def __init__(
        self,
        options: Options,
        frameworks: Frameworks,
        view: RankView,
        rows: OwnRows,
        evidence_needs: EvidenceNeeds,
    ) -> None:
        self._evidence_needs = evidence_needs
        self._options = options
        self._frameworks = frameworks
        self._view = view
        self._rows = rows

    def describe(
        self,
        site: Site,
        suffix: str = "",
        tensor: torch.Tensor | None = None,
        first_input: torch.Tensor | None = None,
    ) -> TensorDescription:
        if site.node is None and site.placement is None:
            return TensorDescription()
        if site.node is None:
            assert site.placement is not None
            return TensorDescription.of(ShardingInfo.of(site.placement, Source.USER))
        call = ModuleCall(site.node, site.kind == kinds.INPUT, suffix, tensor, first_input)
        description = self._frameworks.describe_tensor(call, self._view)
        if self._view.grid.cp > 1 and tensor is not None and tensor.dim() == 0:
            reason = "it is a single number for a part of each sequence"
            description |= TensorDescription.of(ShardingInfo(withheld_because=reason))
        return description

    def add(
        self,
        site: Site,
        suffix: str,
        tensor: torch.Tensor,
        first_input: torch.Tensor | None,
        *,
        call: int,
        order: int,
        has_gradient: bool,
    ) -> RowPair:
        """The rows for a tensor that is seen at a site for the first time."""
        name = site.name + suffix
        if not self._is_wanted(site, name):
            return RowPair()
        description = self.describe(site, suffix, tensor, first_input)
        treatment = Treatment.PLAIN
        if site.node is None or description.is_further_call:
            treatment = Treatment.ADDITIVE
        elif isinstance(site.node.module, nn.Identity):
            treatment = Treatment.PLACEHOLDER
        width = 0 if tensor.is_nested or not tensor.dim() else int(tensor.shape[-1])
        spec = RowSpec(site.kind, name, site.stage, call, order, treatment=treatment, width=width)

        hint = self._rows.hint(site.kind, name, description.sharding)
        needs_value, needs_gradient = self._needs(site, hint)
        value_row = gradient_row = None
        if needs_gradient:
            gradient_spec = spec._replace(kind=site.gradient_kind)
            gradient_row = self._rows.add(gradient_spec, tensor, description.gradient_sharding)
        if needs_value:
            if self._view.grid.cp > 1 and treatment is Treatment.PLAIN and not has_gradient:
                spec = spec._replace(treatment=Treatment.CONSTANT)
            value_row = self._rows.add(spec, tensor, description.sharding)
        return RowPair(value_row, gradient_row)

    def still_needed(self, site: Site, rows: RowPair) -> RowPair:
        if rows.value is None:
            return rows
        needs_value, needs_gradient = self._needs(site, self._rows.index[rows.value].hint)
        if not needs_value:
            rows = rows._replace(value=None)
        return rows if needs_gradient else rows._replace(gradient=None)

    def _needs(self, site: Site, hint: PlacementHint | None) -> tuple[bool, bool]:
        """Whether a tensor is measured, and its gradient. Each is evidence about the other."""
        wants_value = site.kind in self._options.kinds
        wants_gradient = site.gradient_kind in self._options.kinds
        needs_value, needs_gradient = self._evidence_needs.of_flowing_tensor(hint)
        return (
            wants_value or (wants_gradient and needs_value),
            wants_gradient or (wants_value and needs_gradient),
        )

    def _is_wanted(self, site: Site, name: str) -> bool:
        if site.node is None:  # include= does not apply to observed names.
            return name not in self._options.exclude
        return site.is_watched and self._options.watches(name)
