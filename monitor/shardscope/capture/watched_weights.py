"""This rank's watched weights, each known by its number: their rows, and whose they are."""

from __future__ import annotations

import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from shardscope.adapters.descriptions import GradientRoute, ValueReader, WeightDescription
from shardscope.adapters.frameworks import Frameworks
from shardscope.adapters.model import Weight
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.rows import OwnRows
from shardscope.core.grid import RankView
from shardscope.core.rows import RowSpec, Treatment
from shardscope.core.stages import ChunkNames
from shardscope.options import Options


class _Watched(NamedTuple):
    weight: Weight
    name: str
    stage: int


class WatchedWeights:
    def __init__(
        self,
        options: Options,
        frameworks: Frameworks,
        names: Sequence[ChunkNames],
        view: RankView,
        rows: OwnRows,
    ) -> None:
        self._frameworks = frameworks
        self._view = view
        self._own_rows = rows
        self._watched: list[_Watched] = []
        for chunk, own in zip(frameworks.chunks, names, strict=True):
            for weight in chunk.weights:
                name = own.global_name(weight.name)
                if options.watches(name):
                    self._watched.append(_Watched(weight, name, own.stage))
        readers = frameworks.model.values
        self.readers: dict[int, ValueReader] = {
            number: readers[own.weight]
            for number, own in enumerate(self._watched)
            if own.weight in readers
        }
        """For the weights whose parameters do not hold their values."""
        self._rows: dict[str, array.array[int]] = {}
        """For each kind, each weight's row, or -1."""

    def parameters(
        self, numbers: Iterable[int] | None = None
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """With their numbers. By default all."""
        for number in range(len(self._watched)) if numbers is None else numbers:
            parameter = self._frameworks.parameter_of(self._watched[number].weight)
            if parameter is not None:
                yield number, parameter

    def with_rows(
        self, kind: str, numbers: Iterable[int]
    ) -> Iterator[tuple[int, int, torch.Tensor]]:
        """The number, the row and the parameter of each of these that has a row of that kind."""
        rows = self._rows.get(kind)
        if rows is not None:
            for number, parameter in self.parameters(numbers):
                if rows[number] >= 0:
                    yield number, rows[number], parameter

    def route(self, number: int) -> GradientRoute | None:
        weight = self._watched[number].weight
        find_route = self._frameworks.model.gradient_routes.get(weight)
        if find_route is not None:
            return find_route()
        return None if weight.parameter is None else GradientRoute(weight.parameter)

    def find_owners(
        self, optimizers: Sequence[OptimizerAdapter], nobody: OptimizerAdapter
    ) -> dict[OptimizerAdapter, list[int]]:
        """The numbers of each optimizer's weights. One that is in several is the first's."""
        owner_of: dict[int, OptimizerAdapter] = {}
        for optimizer in reversed(optimizers):
            owner_of.update(dict.fromkeys(map(id, optimizer.parameters()), optimizer))
        owned: dict[OptimizerAdapter, list[int]] = {own: [] for own in (*optimizers, nobody)}
        for number, parameter in self.parameters():
            owned[owner_of.get(id(parameter), nobody)].append(number)
        return owned

    def describe(self, number: int) -> WeightDescription:
        return self._frameworks.describe_weight(self._watched[number].weight, self._view)

    def row(
        self, kind: str, number: int, tensor: torch.Tensor, owner: OptimizerAdapter | None
    ) -> int:
        """It is added when its tensor is first seen."""
        if kind not in self._rows:
            self._rows[kind] = array.array("q", [-1] * len(self._watched))
        rows = self._rows[kind]
        if rows[number] < 0:
            weight, name, stage = self._watched[number]
            description = self.describe(number)
            sharding = description.sharding
            parameter = self._frameworks.parameter_of(weight)
            if owner is not None and parameter is not None:
                sharding = owner.sharding(parameter, kind, description, self._view)
            treatment = Treatment.TIED if description.is_tied_copy else Treatment.PLAIN
            spec = RowSpec(kind, name, stage, order=number, treatment=treatment)
            rows[number] = self._own_rows.add(spec, tensor, sharding)
        return rows[number]

    def existing_rows(self, kind: str, numbers: Iterable[int]) -> list[int]:
        rows = self._rows.get(kind)
        return [] if rows is None else [rows[number] for number in numbers if rows[number] >= 0]
