"""Measure what belongs to weights: their values, gradients, optimizer state and updates."""

from __future__ import annotations

import array
from collections.abc import Iterable, Iterator, Sequence

import torch

from shardscope.adapters.base import Position
from shardscope.adapters.optimizers import Driver
from shardscope.adapters.stack import Stack
from shardscope.capture.model import Chunk
from shardscope.capture.rowbook import RowBook
from shardscope.capture.scales import Scales
from shardscope.capture.tally import Tally
from shardscope.core import kinds
from shardscope.core import rows as roles
from shardscope.core.rows import RowSpec
from shardscope.options import Options
from shardscope_hooks import private, tensors
from shardscope_hooks.recorder import Recorder

Held = tuple[int, torch.Tensor]
"""A weight's number, and the parameter that the optimizer knows it as."""


class Parameters:
    def __init__(
        self,
        chunks: Sequence[Chunk],
        options: Options,
        stack: Stack,
        position: Position,
        book: RowBook,
        recorder: Recorder,
        scales: Scales,
    ) -> None:
        self._stack = stack
        self._book = book
        self._recorder = recorder
        self._scales = scales
        every = [weight for chunk in chunks for weight in chunk.weights]
        self._weights = [weight for weight in every if options.watches(weight.name)]
        self._rows: dict[str, array.array[int]] = {}
        self._before: dict[Driver, list[tuple[int, Held, torch.Tensor]]] = {}
        self.state_kinds = [kind for kind in options.kinds if kind not in kinds.BUILT_IN]
        self._kinds = set(options.kinds)
        self._checksum = "replica_drift" in options.alerts and position.size > 1
        if any(kind not in kinds.FLOWING for kind in options.kinds):
            # Placements are inherited from the weight, and ties are told by both.
            if position.tp > 1 or position.stages > 1:
                self._kinds.add(kinds.WEIGHT)
            if position.stages > 1:
                self._kinds.add(kinds.WEIGHT_GRAD)

    def held(self) -> list[Held]:
        found = enumerate(map(self._stack.parameter, self._weights))
        return [(number, parameter) for number, parameter in found if parameter is not None]

    def weights(self) -> list[Tally]:
        if kinds.WEIGHT not in self._kinds:
            return []
        items = ((self._row(kinds.WEIGHT, held, held[1], None), held[1]) for held in self.held())
        return [self._measure(items, checksum=self._checksum)]

    def gradients(self, owned: Sequence[Held], driver: Driver) -> list[Tally]:
        if kinds.WEIGHT_GRAD not in self._kinds:
            return []
        unscaled = self._scales.unscaled_parameters()
        groups: dict[bool, list[tuple[int, torch.Tensor]]] = {}
        for held in owned:
            if (gradient := driver.gradient(held[1])) is not None:
                row = self._row(kinds.WEIGHT_GRAD, held, gradient, driver)
                groups.setdefault(id(held[1]) in unscaled, []).append((row, gradient))
        tallies = []
        for is_unscaled, items in groups.items():
            divisor = self._scales.of_weights(is_unscaled)
            tallies.append(self._measure(items))
            tallies[-1].divisor = divisor
        return tallies

    def before_update(self, owned: Sequence[Held], driver: Driver) -> list[Tally]:
        """Copy the weights that are about to be updated."""
        if kinds.UPDATE not in self._kinds:
            return []
        copies = self._before[driver] = []
        for held in owned:
            if (master := driver.master(held[1])) is not None:
                row = self._row(kinds.UPDATE, held, master, driver)
                if (values := self._plain(row, master)) is not None:
                    copies.append((row, held, values.clone()))
        return [self._measure(((row, copy) for row, _, copy in copies), reference=True)]

    def after_update(self, owned: Sequence[Held], driver: Driver) -> list[Tally]:
        tallies = [self._measure(self._state(owned, driver))] if self.state_kinds else []
        copies = self._before.pop(driver, [])
        while copies:  # A few at a time, so that only a few are ever widened to float32.
            tallies.append(self._measure(self._differences(copies, driver)))
        return tallies

    def forget(self) -> None:
        self._before.clear()

    def _differences(
        self, copies: list[tuple[int, Held, torch.Tensor]], driver: Driver
    ) -> Iterator[tuple[int, torch.Tensor]]:
        widened = 0
        while copies and widened < 1 << 24:
            row, (_, parameter), before = copies.pop()
            master = driver.master(parameter)
            if master is not None and (after := self._plain(row, master)) is not None:
                if before.element_size() < 4:  # The difference of two bf16 values is no bf16 value.
                    before, widened = before.float(), widened + before.numel()
                yield row, before.neg_().add_(after)

    def _state(self, owned: Sequence[Held], driver: Driver) -> Iterator[tuple[int, torch.Tensor]]:
        for held in owned:
            state = driver.state(held[1])
            for kind in self.state_kinds:
                if kind in state:
                    yield self._row(kind, held, state[kind], driver), state[kind]

    def _plain(self, row: int, tensor: torch.Tensor) -> torch.Tensor | None:
        try:
            with private.outside_dispatch_modes():
                return tensors.plain(self._book.local(row, tensor)).detach()
        except tensors.Unmeasurable as reason:
            self._book.miss(row, str(reason))
            return None

    def _measure(
        self,
        items: Iterable[tuple[int, torch.Tensor]],
        *,
        checksum: bool = False,
        reference: bool = False,
    ) -> Tally:
        tally = Tally(self._recorder.same_tensor, reference=reference)
        self._recorder.record_all(items, tally.add, checksum=checksum)
        return tally

    def _row(self, kind: str, held: Held, tensor: torch.Tensor, driver: Driver | None) -> int:
        number, parameter = held
        if kind not in self._rows:
            self._rows[kind] = array.array("q", [-1] * len(self._weights))
        rows = self._rows[kind]
        if rows[number] < 0:
            weight = self._weights[number]
            spread = self._stack.spread(lambda adapter: adapter.weight_spread(weight, kind))
            if driver is not None:
                spread = driver.spread(parameter, spread)
            tied = self._stack.first(lambda adapter: adapter.is_tied_copy(weight))
            spec = RowSpec(kind, weight.name, weight.owner.chunk.stage, 0, number)
            rows[number] = self._book.add(
                spec._replace(treatment=roles.Treatment.TIED if tied else roles.Treatment.PLAIN),
                tensor,
                spread,
            )
        return rows[number]
