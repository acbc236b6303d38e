"""How all the ranks of a run are arranged, and what a row of its reports stands for."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from shardscope.core import kinds
from shardscope.core.messages import count_of, name_ranks


@dataclass(frozen=True)
class RankGrid:
    """Ranks on a grid. Its model axes are pp and tp, and its data axes are dp and cp."""

    tp: int
    cp: int
    dp: int
    pp: int
    grid: tuple[tuple[int, ...], ...]
    """Global ranks, as ``grid[pp_index * tp + tp_index][dp_index * cp + cp_index]``."""

    def ranks_at(self, pipeline_rank: int) -> list[int]:
        lines = self.grid[pipeline_rank * self.tp : (pipeline_rank + 1) * self.tp]
        return sorted(rank for line in lines for rank in line)

    def __str__(self) -> str:
        degrees = describe_degrees(tp=self.tp, cp=self.cp, dp=self.dp, pp=self.pp)
        ranks = count_of(self.tp * self.cp * self.dp * self.pp, "rank")
        return f"{ranks} as {degrees}" if degrees else ranks


def describe_degrees(**degrees: int) -> str:
    return " x ".join(f"{axis}={degree}" for axis, degree in degrees.items() if degree > 1)


class Row(NamedTuple):
    """One tensor of the one-process model, and how its statistics were put together."""

    kind: str
    name: str
    dtype: str = ""
    pipeline_ranks: tuple[int, ...] = (0,)
    placement: str = ""
    """On the tensor-parallel axis; empty if there is no such axis or no evidence yet."""
    source: str = ""
    data_placement: str = ""
    """On the data axes."""


def describe_merge(row: Row, layout: RankGrid) -> list[str]:
    """Lines that give the row's placement on each axis, and the ranks merged."""
    lines = []
    if layout.tp > 1:
        known = f"{row.placement}, from {row.source}" if row.placement else "not known yet"
        lines.append(f"tp: {known}")
    for axis, degree in (("cp", layout.cp), ("dp", layout.dp)):
        if degree > 1:
            lines.append(f"{axis}: {_data_placement(row, axis)}")
    if layout.pp > 1:
        lines.append("pp: on pipeline " + name_ranks(row.pipeline_ranks))
    ranks = [rank for index in row.pipeline_ranks for rank in layout.ranks_at(index)]
    return [*lines, f"merged over: {name_ranks(ranks)}"]


def _data_placement(row: Row, axis: str) -> str:
    if row.data_placement == REPLICATED_OVER_CP:
        return "replicated, from comparison across ranks" if axis == "cp" else "sharded"
    if row.kind in kinds.FLOWING:
        return f"{row.data_placement} (each rank has its own tokens)"
    return row.data_placement


REPLICATED_OVER_CP = "replicated over cp"
SHARDED_AND_REPLICATED = "sharded, and each shard replicated"
