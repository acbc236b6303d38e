"""This rank's watched weights, each known by its number: their rows and their optimizers."""

from __future__ import annotations

import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters import private
from shardscope.adapters.descriptions import GradientRoute, ValueReader, WeightDescription
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Weight
from shardscope.adapters.optimizers import OptimizerAdapter, Piece
from shardscope.adapters.torch.dtensor_placements import is_dtensor, local_part
from shardscope.capture.rows import RowRegistry
from shardscope.capture.step.state import Step
from shardscope.core import kinds
from shardscope.core.grid import RankView
from shardscope.core.layout import ChunkNames
from shardscope.core.rows import RowSpec, Treatment
from shardscope.options import Options
from shardscope_hooks.pieces import Stack
from shardscope_hooks.private import outside_dispatch_modes

NO_OPTIMIZER = OptimizerAdapter()
"""The owner of the weights that are in none of the optimizers given to ``watch``."""

Owners = dict[OptimizerAdapter, list[int]]
"""The numbers of each owner's weights."""


class _Named(NamedTuple):
    weight: Weight
    name: str
    stage: int


class WatchedWeights:
    def __init__(
        self,
        options: Options,
        frameworks: Frameworks,
        optimizers: Sequence[OptimizerAdapter],
        names: Sequence[ChunkNames],
        view: RankView,
        rows: RowRegistry,
    ) -> None:
        self._frameworks = frameworks
        self._optimizers = optimizers
        self._view = view
        self._registry = rows
        self._weights: list[_Named] = []
        """All weights, watched or not, so that their numbers survive a change of the options."""
        for chunk, chunk_names in zip(frameworks.chunks, names, strict=True):
            for weight in chunk.weights:
                name = chunk_names.global_name(weight.name)
                self._weights.append(_Named(weight, name, chunk_names.stage))
        self._watched: list[int] = []
        self.readers: dict[int, ValueReader] = {}
        """How to read each watched weight whose parameter does not hold its values."""
        self.pieces: dict[OptimizerAdapter, dict[int, Piece]] = {}
        """This rank's pieces in the open step, of each optimizer that reduces gradients itself."""
        self._rows: dict[str, array.array[int]] = {}
        """Each weight's row of each kind, or -1."""
        self._owners: Owners = {}
        self._owners_as_of = -1
        """The first origin of the step for which ``_owners`` was looked up."""
        self._unowned: list[int] | None = None
        self.select(options)

    def select(self, options: Options) -> None:
        """Watch the weights that ``include=`` and ``exclude=`` pick, from the next step on."""
        readers = self._frameworks.model.values
        self._watched, self.readers, self._unowned = [], {}, None
        for number, (weight, name, _) in enumerate(self._weights):
            if options.watches(name):
                self._watched.append(number)
                if weight in readers:
                    self.readers[number] = readers[weight]

    def parameters(
        self, numbers: Iterable[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Yield the number and the parameter of these weights, or by default of all.

        A lazy layer's weights have no elements until its first call, and are passed over.
        """
        for number in self._watched if numbers is None else numbers:
            parameter = self._frameworks.parameter_of(self._weights[number].weight)
            if parameter is not None and type(parameter) is not torch.nn.UninitializedParameter:
                yield number, parameter

    def name_of(self, number: int) -> str:
        return self._weights[number].name

    def describe(self, number: int) -> WeightDescription:
        return self._frameworks.describe_weight(self._weights[number].weight, self._view)

    def route(self, number: int) -> GradientRoute | None:
        """Where autograd delivers a weight's gradient, if that can be told."""
        weight = self._weights[number].weight
        find_route = self._frameworks.model.gradient_routes.get(weight)
        if find_route is not None:
            return find_route()
        return None if weight.parameter is None else GradientRoute(weight.parameter)

    def trainable_routes(self) -> Iterator[tuple[int, torch.Tensor, GradientRoute]]:
        """Yield the weights whose gradients arrive at a leaf that can be hooked."""
        for number, parameter in self.parameters():
            route = self.route(number) if parameter.requires_grad else None
            if route is not None and route.leaf.requires_grad:
                yield number, parameter, route

    # Owners.

    def owners(self, step: Step) -> Owners:
        """The weights' owners, looked up once a step, since a loop may add a parameter group."""
        if self._owners_as_of != step.intervals[0].first_origin:
            self._owners = self.find_owners()
            self._owners_as_of = step.intervals[0].first_origin
            self._unowned = self._trainable(self._owners[NO_OPTIMIZER])
        return self._owners

    def find_owners(self) -> Owners:
        """Look the owners up now. A weight that is in several optimizers is the first one's."""
        owner_of = optimizer_by_parameter(self._optimizers)
        owners: Owners = {owner: [] for owner in (*self._optimizers, NO_OPTIMIZER)}
        for number, parameter in self.parameters():
            owners[owner_of.get(id(parameter), NO_OPTIMIZER)].append(number)
        return owners

    def unowned(self) -> list[int]:
        """The trainable weights of no optimizer, as of the latest update."""
        if self._unowned is None:
            self._unowned = self._trainable(self.find_owners()[NO_OPTIMIZER])
        return self._unowned

    def _trainable(self, numbers: Iterable[int]) -> list[int]:
        return [number for number, parameter in self.parameters(numbers) if parameter.requires_grad]

    # Rows.

    def row(
        self, kind: str, number: int, tensor: torch.Tensor, owner: OptimizerAdapter | None
    ) -> int:
        """A weight's row of one kind, which is added when its tensor is first seen."""
        if kind not in self._rows:
            self._rows[kind] = array.array("q", [-1] * len(self._weights))
        rows = self._rows[kind]
        if rows[number] < 0:
            weight, name, stage = self._weights[number]
            description = self.describe(number)
            sharding = description.sharding
            parameter = self._frameworks.parameter_of(weight)
            if owner is not None and parameter is not None:
                sharding = owner.sharding(parameter, kind, description, self._view)
            treatment = Treatment.TIED if description.is_tied_copy else Treatment.PLAIN
            spec = RowSpec(kind, name, stage, order=number, treatment=treatment)
            rows[number] = self._registry.add(spec, tensor, sharding)
            if parameter is not None:
                self._note_place(rows[number], weight, parameter, tensor, owner)
        return rows[number]

    def _note_place(
        self,
        row: int,
        weight: Weight,
        parameter: torch.Tensor,
        tensor: torch.Tensor,
        owner: OptimizerAdapter | None,
    ) -> None:
        """Note which part of its weight a new row's tensor is, and which experts that holds."""
        registry, local = self._registry, local_part(parameter)
        corner: tuple[int, ...] | None = (0,)
        if is_dtensor(parameter):
            with outside_dispatch_modes():
                corner = private.corner_of(parameter)
            if corner is not None and local.shape != parameter.shape:
                registry.shards.corners[row] = corner, local.shape
        is_slice = local_part(tensor).shape != local.shape
        if is_slice:
            registry.shards.split_dims.pop(row, None)

        stacked = self._frameworks.model.stacked_experts.get(weight)
        if stacked is None or registry.index[row].kind not in (kinds.WEIGHT, kinds.WEIGHT_GRAD):
            return
        registry.expect_members(row, stacked.experts)
        experts = stacked.local
        if experts is None and corner is not None and parameter.shape[:1] == (stacked.experts,):
            experts = range(corner[0], corner[0] + len(local))
        if experts and local.numel():
            skipped = owner.gradient_start(parameter) if is_slice and owner is not None else 0
            registry.stacks[row] = Stack(experts.start, local.numel() // len(experts), skipped)

    def has_rows(self, kind: str) -> bool:
        return kind in self._rows

    def existing_rows(self, kind: str, numbers: Iterable[int]) -> list[int]:
        rows = self._rows.get(kind)
        return [] if rows is None else [rows[number] for number in numbers if rows[number] >= 0]

    def with_rows(
        self, kind: str, numbers: Iterable[int]
    ) -> Iterator[tuple[int, int, torch.Tensor]]:
        """Yield the number, row and parameter of each of these weights that has a row of a kind."""
        rows = self._rows.get(kind)
        if rows is not None:
            for number, parameter in self.parameters(numbers):
                if rows[number] >= 0:
                    yield number, rows[number], parameter


def optimizer_by_parameter(optimizers: Sequence[OptimizerAdapter]) -> dict[int, OptimizerAdapter]:
    """Map the id of each parameter to the first optimizer that has it."""
    owner_of: dict[int, OptimizerAdapter] = {}
    for optimizer in reversed(optimizers):
        owner_of.update(dict.fromkeys(map(id, optimizer.parameters()), optimizer))
    return owner_of
