"""The one interface of a rule, and what a rule gets to look at."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from shardscope.core.messages import name_ranks
from shardscope.core.report import Alert, Report
from shardscope.core.steps import FetchRankRows
from shardscope.core.table import Mask, Table
from shardscope.merge.merger import MergedStep


class Rule(Protocol):
    def check(self, context: AlertContext) -> list[Alert]:
        """Called with every measured step, in order. Returns what has newly gone wrong."""


@dataclass
class AlertContext:
    step: MergedStep
    skips_overflows: bool
    """Whether a loss scaler is there to skip the update if gradients overflow."""
    fetch_rank_rows: FetchRankRows
    """It costs collectives on all ranks, so call it only when something is wrong."""
    was_nonfinite: bool
    """Whether the previous measured step had a NaN or an infinity that nothing dealt with."""
    is_nonfinite: bool = False
    """The same for this step, once the rule that looks for them has run."""
    alerts: list[Alert] = field(default_factory=list)
    """What earlier rules have raised at this step."""

    def report(self) -> Report:
        return Report(self.step.number, tuple(self.alerts), self.step.contents)

    def fetch_row(self, number: int) -> Table | None:
        """One row as each rank has it, as ``[model index, data index]``."""
        fetched = self.fetch_rank_rows([number])
        return None if fetched is None else fetched.table.at(slice(None), slice(None), 0)

    def ranks_where(self, mask: Mask) -> tuple[int, ...]:
        """The global ranks at these places of a fetched row."""
        return tuple(sorted(np.array(self.step.grid.grid)[mask].tolist()))


def on_ranks(ranks: tuple[int, ...]) -> str:
    """Words for where an alert's cause lies. Rules that lag far behind training cannot tell."""
    return f"on {name_ranks(ranks)}" if ranks else "on ranks that could no longer be asked"
