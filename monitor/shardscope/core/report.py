"""What the logging rank knows about one step."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardscope.core import kinds, statistics
from shardscope.core import table as arithmetic
from shardscope.core.grid import Row
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Mask, Table

_TOTALS = (kinds.WEIGHT, kinds.WEIGHT_GRAD)


@dataclass(frozen=True)
class Alert:
    """Something that went wrong: at which step, in which tensor, and on which ranks."""

    step: int
    rule: str
    kind: str
    name: str
    ranks: tuple[int, ...]
    message: str
    microbatch: int | None = None
    """Counted from 0 within the step, where the rule can tell."""
    handled: bool = False
    """True for a gradient overflow that the loss scaler deals with."""

    def as_dict(self) -> dict[str, Any]:
        """The object that ``alerts.jsonl`` holds."""
        numbers = {"step": int(self.step), "ranks": sorted(map(int, self.ranks))}
        return {**dataclasses.asdict(self), **numbers}

    def __str__(self) -> str:
        return f"step {self.step}, {self.rule}: {self.message}"


class Tags:
    """The scalar tags of a list of rows. It is shared by the steps that have those rows."""

    def __init__(self, rows: tuple[Row, ...], stats: Sequence[str]) -> None:
        self.rows = rows
        of_kind = np.array([row.kind for row in rows], dtype=object)
        self._totals = [(kind, of_kind == kind) for kind in _TOTALS]
        every = np.arange(len(rows), dtype=np.int32)
        self._picks = [
            (name, every[of_kind == s.kind] if s.kind else every)
            for name, s in STATISTICS.items()
            if s.kind or name in stats
        ]
        self.row_of = np.concatenate(
            [*(p for _, p in self._picks), np.full(len(_TOTALS), -1, np.int32)]
        )
        """For each tag, the index of its row; -1 for the model's totals."""

    def names(self, wanted: Mask) -> list[str]:
        """The tags where ``wanted``. They are not kept, since they would outweigh the table."""
        stats = [name for name, picks in self._picks for _ in picks]
        return [
            f"model/{_TOTALS[tag - len(stats)]}.norm"
            if index < 0
            else f"{self.rows[index].kind}.{stats[tag]}/{self.rows[index].name}"
            for tag, index in zip(
                np.flatnonzero(wanted).tolist(), self.row_of[wanted].tolist(), strict=True
            )
        ]

    def values(self, rows: Floats) -> tuple[Floats, Mask]:
        """Each tag's value, and whether it has one."""
        values, present = [], []
        for name, picks in self._picks:
            if len(picks):
                value, exists = STATISTICS[name](rows.T)
                values.append(value[picks])
                present.append(exists[picks])
        for _, members in self._totals:
            parts = rows[members] if members.any() else arithmetic.blank(1, rows.shape[1])
            total = arithmetic.merge(parts[:, None, : arithmetic.WIDTH])
            value, exists = STATISTICS["norm"](total.T)
            values.append(value)
            present.append(exists & (total[:, arithmetic.MISSED] == 0))
        return np.concatenate(values), np.concatenate(present)


@dataclass(frozen=True, eq=False)
class Report:
    """The merged statistics of one step. It is immutable, so it can be kept or passed on."""

    step: int
    alerts: tuple[Alert, ...]
    """The cause comes first."""
    _tags: Tags = field(repr=False)
    _table: Table = field(repr=False)

    def scalars(self) -> dict[str, float]:
        """Every row's statistics by tag, such as ``activation.norm/layers.3``, for any logger."""
        values, present = self._tags.values(self._table.rows)
        scalars = dict(zip(self._tags.names(present), values[present].tolist(), strict=True))
        return {**scalars, **range_scalars(self._tags.rows, self._table)}


def range_scalars(rows: Sequence[Row], table: Table) -> Mapping[str, float]:
    """The underflow and overflow fractions of the rows that have a histogram."""
    return {
        f"{rows[index].kind}.{stat}/{rows[index].name}": value
        for bins, index in zip(table.bins, table.binned, strict=True)
        for stat, value in statistics.range_fractions(bins, table.rows[index]).items()
    }
