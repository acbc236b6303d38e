"""The one interface of a rule, and what a rule gets to look at."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np

from shardscope.alerts.history import StoredRun
from shardscope.alerts.weight_rows import WeightRows
from shardscope.core.messages import name_ranks
from shardscope.core.report import Alert, RankValues, Report
from shardscope.core.statistics import STATISTICS
from shardscope.core.steps import FetchRankRows
from shardscope.core.table import Mask, Table
from shardscope.merge.merger import MergedStep, MergePlan

T = TypeVar("T")

_MAX_LAYERS = 4
"""That one rule names at one step."""


class Rule(Protocol):
    """An alert rule. One that needs more than the statistics lists it in a class attribute,
    ``evidence``, by the names that the extensions in ``capture/extensions`` provide.
    """

    def check(self, context: AlertContext) -> list[Alert]:
        """Called with every measured step, in order. Returns what has newly gone wrong."""


@runtime_checkable
class RuleWithHistory(Rule, Protocol):
    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        """Called before the first check of a resumed run, with some of its stored steps in order.

        ``parts`` is like a merged step's, but has only the fields that are stored.
        """


@dataclass(frozen=True)
class RunFacts:
    """What ``watch`` knew."""

    logdir: str | None = None
    start_step: int = 0
    hosts: Mapping[int, str] = field(default_factory=dict)
    """By global rank."""
    watches_everything: bool = True


@dataclass
class AlertContext:
    step: MergedStep
    run: RunFacts
    weights: WeightRows
    previous_number: int | None
    """Of the previous measured step of this attempt."""
    stored: Sequence[StoredRun]
    """At an attempt's first step, the stored runs that it may resume, the likeliest first."""
    skips_overflows: bool
    """Whether a loss scaler is there to skip the update if gradients overflow."""
    fetch_rank_rows: FetchRankRows
    """It costs collectives on all ranks, so call it only rarely, or when something is wrong."""
    latest_alerts: Mapping[str, int]
    """For each rule that has raised an alert in this attempt, the step of its latest."""
    was_nonfinite: bool
    """Whether the previous measured step had a NaN or an infinity that nothing dealt with."""
    is_nonfinite: bool = False
    """The same for this step, once the rule that looks for them has run."""
    alerts: list[Alert] = field(default_factory=list)
    """What earlier rules have raised at this step."""
    fallback: Alert | None = None
    """It is raised only if no built-in rule finds anything more specific at this step."""
    rows_by_rank: dict[int, Table] = field(default_factory=dict)
    """Rows that rules have fetched, as ``[model index, data index]``. If an alert names one, it is
    stored with the alert."""

    def report(self) -> Report:
        contents = dataclasses.replace(self.step.contents, rank_values=self._rank_values())
        return Report(self.step.number, tuple(self.alerts), contents)

    def follows_alert_of(self, rule: str, steps: int) -> bool:
        """Whether that rule has raised one at most so many steps ago."""
        return rule in self.latest_alerts and self.step.number - self.latest_alerts[rule] <= steps

    def fetch_row(self, number: int) -> Table | None:
        """One row as each rank has it, as ``[model index, data index]``."""
        fetched = self.fetch_rank_rows([number])
        if fetched is None:
            return None
        self.rows_by_rank[number] = fetched.table.at(slice(None), slice(None), 0)
        return self.rows_by_rank[number]

    def ranks_where(self, mask: Mask) -> tuple[int, ...]:
        """The global ranks at these places of a fetched row."""
        return tuple(sorted(np.array(self.step.grid.grid)[mask].tolist()))

    def holders_of(self, number: int, on_tp_ranks: Mask | None = None) -> tuple[int, ...]:
        """The ranks that hold any of a row's tensor, or only some tensor-parallel ones."""
        by_rank = self.fetch_row(number)
        if by_rank is None:
            return ()
        is_holder = by_rank.has_elements()
        if on_tp_ranks is not None:
            is_holder &= np.tile(on_tp_ranks, self.step.grid.pp)[:, None]
        return self.ranks_where(is_holder)

    def _rank_values(self) -> list[RankValues]:
        named = {(own.kind, own.name) for own in self.alerts if own.ranks and not own.handled}
        plan, found = self.step.plan, {}
        for number, by_rank in self.rows_by_rank.items():
            kind, name = plan.rows.index[number].kind, plan.name_of(number)
            if (kind, name) not in named:
                continue
            values, is_holder = STATISTICS[RankValues.stat_of(kind)](by_rank)
            ranks = np.array(self.step.grid.grid)[is_holder]
            if len(ranks) > 1:
                in_order = tuple(values[is_holder][np.argsort(ranks)].tolist())
                found[kind, name] = RankValues(kind, name, self.ranks_where(is_holder), in_order)
        return list(found.values())


def on_ranks(ranks: tuple[int, ...]) -> str:
    """Words for where an alert's cause lies. Rules that lag far behind training cannot tell."""
    return f"on {name_ranks(ranks)}" if ranks else "on ranks that could no longer be asked"


def with_advice(seen: str, cause: str, check: str) -> str:
    """Every built-in alert's message has these three parts."""
    return f"{seen}. Likely cause: {cause}. Check {check}."


def and_others(count: int, noun: str = "weight") -> str:
    """What follows the name of the first of so many."""
    if count < 2:
        return ""
    return f" (and {count - 1:,} more {noun}{'s' if count > 2 else ''})"


def worst_layers(findings: Sequence[T]) -> Iterator[tuple[T, str]]:
    """The first few, each with what follows its name. The last of them counts the others."""
    for place, finding in enumerate(findings[:_MAX_LAYERS], start=1):
        count = len(findings) - place + 1 if place == _MAX_LAYERS else 1
        yield finding, and_others(count, "layer")


def require_patience(patience: int) -> int:
    if isinstance(patience, bool) or not isinstance(patience, (int, np.integer)) or patience < 1:
        raise ValueError("patience must be a whole number, 1 or more")
    return int(patience)
