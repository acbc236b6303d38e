"""Values for the alert rules that no kernel measures, on their way into a step's table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from shardscope.capture.divisors import Divisor
from shardscope.capture.ledger import Contributions
from shardscope.core.table import Floats, Table
from shardscope.core.weight_flags import WeightFlags
from shardscope_hooks import fields as f
from shardscope_hooks.buffers import HostCopy


class Annotation(Protocol):
    def is_ready(self) -> bool: ...

    def write(self, table: Table) -> None:
        """Called on the gatherer's thread, once it is ready."""


@dataclass(frozen=True)
class FieldValues:
    field: f.Field
    rows: Sequence[int]
    values: HostCopy | float
    """One for each row, or one for all."""
    divisor: Divisor | None = None
    unless_cleared: Contributions | None = None
    """If one of these backward passes has been cleared, the values are not known."""

    def is_ready(self) -> bool:
        parts = (self.values, self.divisor, self.unless_cleared)
        return all(own is None or isinstance(own, float) or own.is_ready() for own in parts)

    def write(self, table: Table) -> None:
        values = _on_host(self.values)
        with np.errstate(all="ignore"):
            if self.divisor is not None:
                values = values / self.divisor.value()
        passes = self.unless_cleared
        if passes is not None and passes.cleared():
            values = np.full_like(values, np.nan)
        if self.field.reduction is f.Reduction.MAX:  # gloo's MAX mishandles NaN.
            values = np.where(np.isfinite(values), values, -np.inf)
        table[self.field][list(self.rows)] = values


@dataclass(frozen=True)
class Flagged:
    flags: WeightFlags
    rows: Sequence[int]
    where: HostCopy | float = 1.0
    """Only the rows for which this is not zero."""

    def is_ready(self) -> bool:
        return isinstance(self.where, float) or self.where.is_ready()

    def write(self, table: Table) -> None:
        rows = list(self.rows)
        added = np.where(_on_host(self.where) != 0, self.flags.value, 0)
        table[f.FLAGS][rows] = np.maximum(table[f.FLAGS][rows], 0).astype(np.int64) | added


def _on_host(values: HostCopy | float) -> Floats:
    return np.array(values) if isinstance(values, float) else values.numpy()
