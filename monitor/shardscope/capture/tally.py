"""Measurements on their way from the kernels' slots to one rank's table of a step."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from shardscope.core import kinds, reduction
from shardscope.core.steps import LocalRows, LocalStep, Progress
from shardscope.core.table import Floats, Ints, RowValues, Table
from shardscope_hooks import columns as c
from shardscope_hooks import fields as f
from shardscope_hooks.table import HostCopy, Sheet

Factor = float | torch.Tensor

_UNFOLDED_SHEETS = 8


class Divisor:
    """A product of numbers, of which some may be on a device."""

    def __init__(self, factors: Sequence[Factor] = ()) -> None:
        self._copies = [HostCopy(f) for f in factors if isinstance(f, torch.Tensor)]
        self._known = math.prod(f for f in factors if not isinstance(f, torch.Tensor))

    def ready(self) -> bool:
        return all(copy.ready() for copy in self._copies)

    def value(self) -> float:
        return self._known * math.prod(copy.numpy().item() for copy in self._copies)


class Tally:
    """Sheets whose gradients share a divisor.

    The background thread folds them into rows. Only a step with very many tensors folds some
    early, on the training thread, so that memory does not grow with the number of microbatches.
    """

    def __init__(
        self, same_tensor: dict[tuple[int, int], bool], *, reference: bool = False
    ) -> None:
        self.divisor = Divisor()
        self.binned_with: Divisor | None = None
        """What gradients were divided by for their histograms, if not ``divisor``."""
        self.reference = reference
        """Whether these are the weights that updates are compared with."""
        self._same_tensor = same_tensor
        self._sheets: list[Sheet] = []
        self._numbers: Ints = np.zeros(0, np.int64)
        self._rows: Table | None = None
        self.bins: dict[int, Floats] = {}
        self.nbytes = 0

    def add(self, sheet: Sheet) -> None:
        if len(self._sheets) >= _UNFOLDED_SHEETS:
            self._fold([old for old in self._sheets if old.ready()])
        self._sheets.append(sheet)
        waiting = sum(sheet.nbytes for sheet in self._sheets)
        self.nbytes = waiting + (0 if self._rows is None else self._rows.values.nbytes)

    def ready(self) -> bool:
        divisors = [self.divisor, self.binned_with or self.divisor]
        return all(sheet.ready() for sheet in self._sheets) and all(d.ready() for d in divisors)

    def result(self) -> tuple[Ints, Table | None]:
        """The local numbers of the rows that it has, and those rows."""
        self._fold(self._sheets)
        return self._numbers, self._rows

    def first_nonfinite(self, patience: float) -> tuple[int, float] | None:
        """The row and time of the earliest NaN or +inf, if they arrive in so many seconds."""
        deadline = time.monotonic() + patience
        while not self.ready():
            if time.monotonic() > deadline:
                return None
            time.sleep(0.01)
        numbers, rows = self.result()
        if rows is None:
            return None
        bad = np.maximum(rows[f.FIRST_NAN], rows[f.FIRST_POSINF])
        return None if np.isneginf(bad).all() else (int(numbers[bad.argmax()]), -bad.max())

    def _fold(self, sheets: list[Sheet]) -> None:
        for sheet in sheets:
            slots = sheet.values.numpy()
            self._compare_twins(sheet, slots)
            numbers = np.array(sheet.rows)
            fields = f.scalar_fields(moments=slots.shape[1] > c.SLOT_WIDTH)
            rows = Table.from_slots(fields, slots[sheet.slots], np.array(sheet.times, np.float64))
            if self._rows is not None:
                numbers = np.append(self._numbers, numbers)
                rows = Table(fields, np.vstack([self._rows.values, rows.values]))
            self._numbers, groups = np.unique(numbers, return_inverse=True)
            self._rows = reduction.merge_groups(rows, groups, len(self._numbers))
            for row, bins in sheet.histograms.items():
                self.bins[row] = self.bins.get(row, 0) + bins.numpy()
        done = set(map(id, sheets))
        self._sheets = [sheet for sheet in self._sheets if id(sheet) not in done]

    def _compare_twins(self, sheet: Sheet, slots: Floats) -> None:
        for pair, first, second in sheet.twins:
            if not np.array_equal(slots[first], slots[second]):
                self._same_tensor[pair] = False
            elif slots[first, c.MAX] > -slots[first, c.NEGMIN]:
                self._same_tensor.setdefault(pair, True)


@dataclass
class StepRecord:
    """Implements :class:`shardscope.core.steps.PendingStep`."""

    number: int
    tallies: list[Tally]
    missed: list[int]
    rows: LocalRows
    fields: f.FieldSet
    progress: Progress
    every: int
    skips_overflows: bool
    """Whether a loss scaler is there to skip the update if gradients overflow."""
    wall_time: float = field(default_factory=time.time)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = 1024 + sum(tally.nbytes for tally in self.tallies)

    def is_ready(self) -> bool:
        return all(tally.ready() for tally in self.tallies)

    def result(self) -> LocalStep:
        is_gradient = np.array([spec.kind in kinds.GRADIENTS for spec in self.rows.specs], bool)
        table = Table.blank(self.fields, len(is_gradient))
        bins: dict[int, Floats] = {}
        for tally in self.tallies:
            numbers, rows = tally.result()
            if rows is None:
                continue
            if tally.reference:
                table[f.REFERENCE][numbers] += rows[f.SQUARES]
                continue
            divisor = tally.divisor.value()
            if 0 < divisor < math.inf:
                reduction.divide_tensors(rows, np.where(is_gradient[numbers], divisor, 1.0))
            else:
                rows[f.MISSED][is_gradient[numbers]] = 1
            both = Table(self.fields, np.stack([table.values[numbers], rows.values]))
            table.values[numbers] = reduction.merge(both).values
            rightly_binned = math.isclose((tally.binned_with or tally.divisor).value(), divisor)
            for row, counts in tally.bins.items():
                if rightly_binned or not is_gradient[row]:
                    bins[row] = bins.get(row, 0) + counts
        table[f.MISSED][self.missed] = 1
        stacked = np.array(list(bins.values())).reshape(len(bins), c.HISTOGRAM_WIDTH)
        values = RowValues(table, Table(f.vector_fields(), stacked), np.array(list(bins), np.int64))
        timing = (self.progress, None, self.every, False, False)
        return LocalStep(*timing, self.skips_overflows, self.wall_time, self.rows, values)
