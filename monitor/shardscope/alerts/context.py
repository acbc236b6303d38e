"""The one interface of a rule, and what a rule gets to look at."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np

from shardscope.alerts.history import StoredRun
from shardscope.alerts.weight_rows import WeightRows
from shardscope.core import call_order, kinds, positions, records
from shardscope.core.messages import in_lines, on_ranks
from shardscope.core.positions import Lead, Position
from shardscope.core.report import Alert, RankValues, Report
from shardscope.core.rows import RowKey
from shardscope.core.statistics import STATISTICS
from shardscope.core.steps import AskRank, FetchRankRows, MicrobatchSize, Question, Topic
from shardscope.core.table import Ints, Mask, Table
from shardscope.merge.merger import MergedStep, MergePlan
from shardscope_hooks import fields as f

T = TypeVar("T")

_SETTLING = 32
"""The steps after a fault in which its consequences may still begin."""
_MAX_LAYERS = 4
"""The most layers that one rule names at one step."""


class Rule(Protocol):
    """An alert rule. Optional class attributes say what it needs beyond the statistics.

    ``evidence`` lists what the hooks must take, by the names that ``capture/checks`` provides.
    ``reads_stored_runs = True`` asks for :attr:`AlertContext.stored`.
    ``reads_left_out_rows = True`` asks for what the ranks have of rows that have no value.
    ``runs_on_stored_steps = True`` says that it needs no live run, so ``check`` can run it.
    """

    def check(self, context: AlertContext) -> list[Alert]:
        """Return what has newly gone wrong. Every measured step is checked, in order."""


@runtime_checkable
class RuleWithHistory(Rule, Protocol):
    def remember(self, number: int, parts: Table, plan: MergePlan) -> None:
        """Take in one stored step. A resumed run passes some, in order, before its first check.

        ``parts`` is like a merged step's, but has only the fields that are stored.
        """


@dataclass(frozen=True)
class RunFacts:
    """What ``watch`` knew."""

    logdir: str | None = None
    start_step: int = 0
    hosts: Mapping[int, str] = field(default_factory=dict)
    """The host's name of each global rank."""
    is_live: bool = True
    """False for a stored run, which has no single ranks' rows and no evidence."""
    inputs_prefix: str | None = None
    """What the names of the files of kept inputs begin with, if inputs are kept."""


@dataclass
class Past:
    """What the earlier measured steps of this attempt have shown."""

    previous_number: int | None = None
    was_nonfinite: bool = False
    """Whether the previous measured step had a NaN or an infinity that nothing dealt with."""
    unfolded_at: int | None = None
    """The latest step at which a reported trend was still moving, or a resume was found bad."""
    trending_rows: set[int] = field(default_factory=set)
    """The rows that have moved with the trends that have been reported."""

    def is_unfolding(self, step: int) -> bool:
        """Whether what begins at a step may be a consequence of that."""
        return self.unfolded_at is not None and step <= self.unfolded_at + _SETTLING


@dataclass
class AlertContext:
    """One step as the rules see it, with what the earlier rules have found in it."""

    step: MergedStep
    """The step, in which rows that are left out or excluded from this rule count as missed."""
    run: RunFacts
    weights: WeightRows
    past: Past
    stored: Sequence[StoredRun]
    """The stored runs that an attempt's first step may resume, the likeliest first."""
    skips_overflows: bool
    """Whether a loss scaler is there to skip the update if gradients overflow."""
    fetch_rank_rows: FetchRankRows
    """A fetch costs collectives on all ranks, so do it only rarely, or when something is wrong."""
    ask_rank: AskRank = lambda question: None
    """So does a question."""
    is_nonfinite: bool = field(default=False, init=False)
    """Whether the rule ``nonfinite`` has found something at this step that nothing deals with."""
    alerts: list[Alert] = field(default_factory=list, init=False)
    """What earlier rules have raised at this step."""
    rows_by_rank: dict[int, Table] = field(default_factory=dict, init=False)
    """Fetched rows, as ``[model index, data index]``. One that an alert names is stored with it."""
    leads: dict[tuple[str, str], Lead] = field(default_factory=dict, init=False)
    """Where in the batch an alert points, by its kind and name, if its own tensor does not say."""
    located: dict[tuple[str, str], RowKey] = field(default_factory=dict, init=False)
    """The rows in which a position was looked for, by kind and name."""
    input_files: dict[str, bytes] = field(default_factory=dict, init=False)

    def report(self) -> Report:
        contents = dataclasses.replace(
            self.step.contents, rank_values=self._rank_values(), input_files=self.input_files
        )
        return Report(self.step.number, tuple(self.alerts), contents)

    def alert(self, rule: str, number: int, ranks: tuple[int, ...], message: str) -> Alert:
        """An alert of this step that blames one row."""
        plan = self.step.plan
        kind, name = plan.kind_of(number), plan.name_of(number)
        return Alert(self.step.number, rule, kind, name, ranks, message)

    def on_ranks(self, ranks: tuple[int, ...]) -> str:
        """Words for where an alert's cause lies, to follow a clause."""
        return f", {on_ranks(ranks)}" if self.run.is_live else ""

    def earliest_first(self, numbers: Ints, in_first_call: Mask | bool = True) -> Ints:
        """Sort rows in this step's order of calls. See :func:`call_order.earliest_first`."""
        rows = self.step.plan.rows
        traits, is_first = rows.traits[numbers], np.broadcast_to(in_first_call, len(numbers))
        order = call_order.earliest_first(
            self.step.parts.at(numbers),
            traits["phase"],
            traits["runs_backward"],
            rows.position[numbers],
            is_first,
        )
        return numbers[order]

    def first_weight(self, chosen: Mask) -> tuple[int, str]:
        """The row of the first of some weights, and its name with a count of the others."""
        number = int(self.weights.values[self.weights.first_of(chosen, self.step)])
        return number, self.step.plan.name_of(number) + and_others(int(chosen.sum()))

    def fetch_row(self, number: int) -> Table | None:
        """One row as each rank has it, as ``[model index, data index]``."""
        fetched = self.fetch_rank_rows([number])
        if fetched is None:
            return None
        self.rows_by_rank[number] = fetched.table.at(slice(None), slice(None), 0)
        return self.rows_by_rank[number]

    def locate(
        self, number: int, ranks: tuple[int, ...], microbatch: int | None, *, is_nonfinite: bool
    ) -> tuple[Position | None, str]:
        """Find a row's first non-finite element, or its largest, on the first of some ranks.
        Also return a sentence on it, or an empty one.
        """
        spec = self.step.plan.rows.index[number]
        if not ranks or spec.kind in (*kinds.DERIVED, kinds.SCALAR) or spec.carried_size:
            return None, ""
        self.located[self.step.plan.kind_of(number), self.step.plan.name_of(number)] = spec.key
        question = Question(Topic.POSITION, ranks[0], microbatch, spec.key, is_nonfinite)
        answer = self.ask_rank(question)
        if not answer:
            return None, ""
        position, owner = self._in_layout(number, ranks[0], records.decode(answer, Position))
        if not position.shape:
            return position, ""
        has_tokens = spec.kind in kinds.FLOWING
        return position, positions.describe(
            position, is_nonfinite=is_nonfinite, has_tokens=has_tokens, owner=owner
        )

    def microbatch_sizes(self, number: int, rank: int) -> list[MicrobatchSize]:
        """Fetch a row's size in each microbatch of one rank. It is empty if that is not known."""
        key = self.step.plan.rows.index[number].key
        answer = self.ask_rank(Question(Topic.SIZES, rank, row=key))
        return records.decode(answer, list[MicrobatchSize]) if answer else []

    def _in_layout(self, number: int, rank: int, position: Position) -> tuple[Position, str]:
        """Add a position's index in the joined shards, and name the rank's part of the tensor."""
        plan, grid = self.step.plan, self.step.grid
        view, shards = grid.locate(rank), len(set(plan.classes[:, number].tolist()))
        is_shard = shards > 1 and not plan.is_withheld[number]
        if is_shard and shards == grid.tp and number in self.rows_by_rank:
            first = view.pipeline_rank * grid.tp
            counts = self.rows_by_rank[number][f.COUNT][first : first + grid.tp, view.data_index]
            is_whole_on_replicas = not plan.is_split_among_replicas[number]
            if counts.min() == counts.max() and is_whole_on_replicas:
                position = position.as_shard(view.model_index % grid.tp)
        if is_shard or plan.is_split_among_replicas[number]:
            return position, f"rank {rank}'s shard"
        return position, f"rank {rank}'s tensor" if grid.size > 1 else ""

    def ranks_where(self, mask: Mask) -> tuple[int, ...]:
        """The global ranks at these places of a fetched row."""
        return tuple(sorted(np.array(self.step.grid.grid)[mask].tolist()))

    def all_ranks(self) -> tuple[int, ...]:
        return tuple(sorted(rank for group in self.step.grid.grid for rank in group))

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
        named = {
            (alert.kind, alert.name) for alert in self.alerts if alert.ranks and not alert.handled
        }
        plan, found = self.step.plan, {}
        for number, by_rank in self.rows_by_rank.items():
            kind, name = plan.kind_of(number), plan.name_of(number)
            if (kind, name) not in named:
                continue
            values, is_holder = STATISTICS[RankValues.stat_of(kind)](by_rank)
            ranks = np.array(self.step.grid.grid)[is_holder]
            if len(ranks) > 1:
                in_order = tuple(values[is_holder][np.argsort(ranks)].tolist())
                found[kind, name] = RankValues(kind, name, self.ranks_where(is_holder), in_order)
        return list(found.values())


def with_advice(headline: str, cause: str, check: str, details: Sequence[str] = ()) -> str:
    """Make the message of an alert that needs action. See :func:`in_lines` for the headline."""
    return in_lines(headline, *details, f"Likely cause: {cause}", f"Check {check}")


def and_others(count: int, noun: str = "weight") -> str:
    """The words that follow the name of the first of ``count`` things, to count the others."""
    if count < 2:
        return ""
    return f" (and {count - 1:,} more {noun}{'s' if count > 2 else ''})"


def worst_layers(findings: Sequence[T]) -> Iterator[tuple[T, str]]:
    """Yield the first few findings, each with words for its name. The last counts the rest."""
    for place, finding in enumerate(findings[:_MAX_LAYERS], start=1):
        count = len(findings) - place + 1 if place == _MAX_LAYERS else 1
        yield finding, and_others(count, "layer")


def require_patience(patience: int) -> int:
    if isinstance(patience, bool) or not isinstance(patience, (int, np.integer)) or patience < 1:
        raise ValueError("patience must be a whole number, 1 or more")
    return int(patience)
