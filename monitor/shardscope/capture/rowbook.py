"""This rank's rows: what each one is, and which have changed since the others were told."""

from __future__ import annotations

import array
import sys
from collections.abc import Callable

import torch

from shardscope.adapters.base import Position
from shardscope.adapters.stack import Stack
from shardscope.core import kinds
from shardscope.core.messages import Messages
from shardscope.core.placement import (
    Copies,
    Placement,
    PlacementHint,
    ShardingInfo,
    Source,
    strongest,
)
from shardscope.core.rows import RowIndex, RowSpec
from shardscope.core.steps import LocalRows
from shardscope.options import Options
from shardscope_hooks.tensors import Unmeasurable, dtype_name

_OWN_TOKENS = Copies()


class RowBook:
    """Implements :class:`shardscope_hooks.recorder.Rows`."""

    def __init__(
        self, options: Options, stack: Stack, position: Position, messages: Messages
    ) -> None:
        self._options = options
        self._stack = stack
        self._position = position
        self._messages = messages
        self._whole = position.whole_copy()
        self._names: list[str] = []
        self._specs: list[RowSpec] = []
        self._copies: list[Copies] = []
        self._subclass_spreads: dict[int, ShardingInfo] = {}
        self._barred: set[int] = set()
        self._missed: set[int] = set()
        self._index = RowIndex()
        self.binned: set[int] = set()
        self.gradient_rows = array.array("q")
        self.has_fp16_gradients = False
        self.gradient_divisor: Callable[[str], float | torch.Tensor] = lambda kind: 1.0

    def claim(self, kind: str, name: str, spread: ShardingInfo) -> PlacementHint | None:
        """The best claim on a row, given what the adapters say of its tensor."""
        parent = kinds.parent(kind)
        claims = ((parent and self._options.claim(parent, name)) or None, spread.hint)
        inherited = (claim and claim.inherited_by(kind) for claim in claims)
        return self._options.claim(kind, name) or strongest(*inherited)

    def add(self, spec: RowSpec, tensor: torch.Tensor, spread: ShardingInfo) -> int:
        row = len(self._specs)
        copies = spread.copies or (_OWN_TOKENS if spec.kind in kinds.FLOWING else self._whole)
        shown = spec.kind in self._options.kinds
        spec = spec._replace(
            dtype=dtype_name(tensor),
            is_unsplit=spread.is_unsplit or tensor.dim() == 0,
            has_histogram=shown and self._options.has_histogram(spec.kind, spec.name),
            hint=self.claim(spec.kind, spec.name, spread),
        )
        self._names.append(sys.intern(spec.name))
        self._specs.append(spec)
        self._copies.append(copies)
        self._announce(row, spec, copies)
        if spec.has_histogram:
            self.binned.add(row)
        if spec.kind in kinds.GRADIENTS:
            self.gradient_rows.append(row)
            self.has_fp16_gradients |= tensor.dtype is torch.float16
        if spread.withheld_because:
            self._bar(row, spread.withheld_because)
        return row

    def describe(self, row: int) -> str:
        return f"{self._specs[row].kind} {self._names[row]}"

    def between_parallel_layers(self, row: int) -> None:
        self.revise(row, ShardingInfo(PlacementHint(Placement.SHARDED, Source.STRUCTURE)))

    def revise(self, row: int, spread: ShardingInfo) -> None:
        spec = self._specs[row]
        claim, copies = strongest(spec.hint, spread.hint), spread.copies or self._copies[row]
        if (claim, copies) != (spec.hint, self._copies[row]):
            self._announce(row, spec._replace(hint=claim), copies)
        if spread.withheld_because:
            self._bar(row, spread.withheld_because)

    def local(self, row: int, tensor: torch.Tensor) -> torch.Tensor:
        found = self._stack.first(lambda adapter: adapter.local(tensor, self._specs[row].kind))
        if found is None:
            return tensor
        self.declare(row, found[1])
        if found[1].withheld_because:
            raise Unmeasurable(found[1].withheld_because)
        return found[0]

    def declare(self, row: int, spread: ShardingInfo) -> None:
        """Take in what a tensor says about itself, each time that it is measured."""
        if row not in self._subclass_spreads:
            self._subclass_spreads[row] = spread
            self.revise(row, spread)
        elif self._subclass_spreads[row] != spread:
            self._bar(row, "its placement changes from call to call")

    def declare_compiled(self, row: int, layout: str) -> None:
        kind = self._specs[row].kind
        spread = self._stack.first(lambda adapter: adapter.compiled_spread(layout, kind))
        self.declare(row, spread or ShardingInfo())

    def histogram_divisor(self, row: int) -> float | torch.Tensor:
        kind = self._specs[row].kind
        return self.gradient_divisor(kind) if kind in kinds.GRADIENTS else 1.0

    def miss(self, row: int, reason: str) -> None:
        self._missed.add(row)
        if self._specs[row].reason != reason:
            self._announce(row, self._specs[row]._replace(reason=reason), self._copies[row])

    def miss_all(self, reason: str) -> None:
        for row in range(len(self._specs)):
            self.miss(row, reason)

    def fault(self, error: Exception) -> None:
        self._messages.fault("a hook failed", error)

    def take_missed(self) -> list[int]:
        missed, self._missed = self._missed, set()
        return list(missed | self._barred)

    def _bar(self, row: int, reason: str) -> None:
        self._barred.add(row)
        self.miss(row, reason)

    def snapshot(self) -> LocalRows:
        return LocalRows(self._index.version, tuple(self._index), tuple(self._copies))

    def _announce(self, row: int, spec: RowSpec, copies: Copies) -> None:
        self._index.add(spec._replace(data_placement=copies.placement))
        self._specs[row], self._copies[row] = self._index[row], copies
