"""Measurements on their way from the kernels' slots to one rank's table of a step."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from shardscope.core import table as arithmetic
from shardscope.core.table import Floats, Ints, Table
from shardscope_hooks import columns as c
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
        self._rows: Floats | None = None
        self.bins: dict[int, Floats] = {}
        self.nbytes = 0

    def add(self, sheet: Sheet) -> None:
        if len(self._sheets) >= _UNFOLDED_SHEETS:
            self._fold([old for old in self._sheets if old.ready()])
        self._sheets.append(sheet)
        waiting = sum(sheet.nbytes for sheet in self._sheets)
        self.nbytes = waiting + (0 if self._rows is None else self._rows.nbytes)

    def ready(self) -> bool:
        divisors = [self.divisor, self.binned_with or self.divisor]
        return all(sheet.ready() for sheet in self._sheets) and all(d.ready() for d in divisors)

    def result(self) -> tuple[Ints, Floats | None]:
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
        if rows is None or np.isneginf(rows[:, arithmetic.FIRST_BAD]).all():
            return None
        first = rows[:, arithmetic.FIRST_BAD].argmax()
        return int(numbers[first]), -rows[first, arithmetic.FIRST_BAD]

    def _fold(self, sheets: list[Sheet]) -> None:
        for sheet in sheets:
            slots = sheet.values.numpy()
            self._compare_twins(sheet, slots)
            numbers = np.array(sheet.rows)
            rows = arithmetic.from_slots(slots[sheet.slots], np.array(sheet.times, np.float64))
            if self._rows is not None:
                numbers, rows = np.append(self._numbers, numbers), np.vstack([self._rows, rows])
            self._numbers, groups = np.unique(numbers, return_inverse=True)
            self._rows = arithmetic.merge_groups(rows, groups, len(self._numbers))
            for row, bins in sheet.histograms.items():
                self.bins[row] = self.bins.get(row, 0) + bins.numpy()
        done = set(map(id, sheets))
        self._sheets = [sheet for sheet in self._sheets if id(sheet) not in done]

    def _compare_twins(self, sheet: Sheet, slots: Floats) -> None:
        for pair, first, second in sheet.twins:
            if not np.array_equal(slots[first], slots[second]):
                self._same_tensor[pair] = False
            elif arithmetic.is_varied(slots[first]):
                self._same_tensor.setdefault(pair, True)


@dataclass
class StepRecord:
    """Implements :class:`shardscope.exchange.backlog.Step`."""

    number: int
    tallies: list[Tally]
    missed: list[int]
    gradient_rows: Sequence[int]
    """It may have grown since, but only by later rows."""
    width: int
    skips: int
    skips_overflows: bool
    """Whether a loss scaler is there to skip the update if gradients overflow."""
    wall_time: float = field(default_factory=time.time)
    nbytes: int = field(init=False)

    def __post_init__(self) -> None:
        self.nbytes = 1024 + sum(tally.nbytes for tally in self.tallies)

    def ready(self) -> bool:
        return all(tally.ready() for tally in self.tallies)

    def table(self, count: int) -> Table:
        is_gradient = np.zeros(count, bool)
        gradient_rows = np.array(self.gradient_rows[:], np.int64)
        is_gradient[gradient_rows[gradient_rows < count]] = True
        table = arithmetic.blank(count, self.width)
        bins: dict[int, Floats] = {}
        while self.tallies:
            tally = self.tallies.pop()
            numbers, rows = tally.result()
            if rows is None:
                continue
            if tally.reference:
                table[numbers, arithmetic.REFERENCE] += rows[:, c.SQUARES]
                continue
            divisor = tally.divisor.value()
            if not 0 < divisor < math.inf:
                rows[is_gradient[numbers], arithmetic.MISSED] = 1
            elif divisor != 1:
                arithmetic.divide(rows, is_gradient[numbers], divisor)
            if table[numbers, c.COUNT].any() or table[numbers, arithmetic.REFERENCE].any():
                rows = arithmetic.merge(np.stack([table[numbers], rows]))
            table[numbers] = rows
            rightly_binned = math.isclose((tally.binned_with or tally.divisor).value(), divisor)
            for row, counts in tally.bins.items():
                if rightly_binned or not is_gradient[row]:
                    bins[row] = bins.get(row, 0) + counts
        table[self.missed, arithmetic.MISSED] = 1
        stacked = np.array(list(bins.values())).reshape(len(bins), c.HISTOGRAM_WIDTH)
        return Table(table, stacked, np.array(list(bins), np.int64))
