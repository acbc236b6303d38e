"""Merge along the model axes: shards into tensors, and stages into one model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.core import call_order, kinds, reduction
from shardscope.core.grid import RankGrid
from shardscope.core.layout import RunLayout
from shardscope.core.members import Members
from shardscope.core.report import ReportContents, Tags
from shardscope.core.rows import RowSpec, changed_places
from shardscope.core.steps import GatheredStep, RunRows
from shardscope.core.table import Ints, Mask, RowValues, Table
from shardscope.core.withheld import Withheld
from shardscope.merge import members as merging
from shardscope.merge.copies import ReplicaCheck, SequenceCheck, TieFinder
from shardscope.merge.decisions import ResolvedPlacement
from shardscope.merge.naming import Findings, LoggedRows, RowNamer
from shardscope.merge.placements import PlacementResolver
from shardscope.merge.surroundings import RunContext
from shardscope_hooks import columns
from shardscope_hooks import fields as f


@dataclass(frozen=True)
class MergePlan:
    """What has been decided about the rows. It stays the same from step to step until they change.

    Its arrays, like those of :class:`MergedStep`, are by the numbers of the run's index.
    """

    rows: RunRows
    resolved: Sequence[ResolvedPlacement | None]
    tied_to: Mapping[int, int]
    logged: LoggedRows
    classes: Ints
    """The first rank that holds the same values, as ``[tensor-parallel rank, row]``."""
    is_withheld: Mask
    """Whether a row's placement, or the layout, keeps it from having a value."""
    is_weight: Mask
    is_scalar: Mask
    has_histogram: Mask
    is_split_among_replicas: Mask

    @property
    def tags(self) -> Tags:
        return self.logged.tags

    def kind_of(self, number: int) -> str:
        return self.rows.index[number].kind

    def name_of(self, number: int) -> str:
        """The name under which a row of the index is logged."""
        row = self.logged.row_of[number]
        return self.logged.rows[row].name if row >= 0 else self.rows.index[number].name


@dataclass(frozen=True)
class MergedStep:
    """One step, at each level of merging."""

    number: int
    layout: RunLayout
    plan: MergePlan
    shards: Table
    """The rows merged over the data axes, as ``[tensor-parallel rank, row]``."""
    parts: Table
    """The rows merged over the tensor-parallel ranks too."""
    contents: ReportContents
    """The logged rows. One that is left out is empty and marked as missed."""
    measured_kinds: frozenset[str]
    """The kinds that are logged at this step."""
    is_left_out: Mask
    """Whether a row has no value at this step, whatever ``shards`` and ``parts`` hold."""

    @property
    def grid(self) -> RankGrid:
        return self.layout.grid

    def without(self, rows: Mask) -> MergedStep:
        """The step in which some rows have no elements, and count as missed."""
        if not rows.any():
            return self
        shards = reduction.without_values(self.shards, rows)
        parts = reduction.without_values(self.parts, rows)
        shards[f.MISSED][:, rows] = parts[f.MISSED][rows] = 1
        return dataclasses.replace(self, shards=shards, parts=parts)

    def why_left_out(self, logged_row: int) -> str | None:
        if not self.contents.values.scalars[f.MISSED][logged_row]:
            return None
        return self.plan.tags.rows[logged_row].reason


class Merger:
    """The merger turns each gathered step into a merged one, and keeps its plan between steps."""

    def __init__(self, stats: Sequence[str]) -> None:
        self._logged_kinds = frozenset([kinds.SCALAR])
        """The kinds that have ever been logged. Their rows keep their places in the stored run."""
        self._namer = RowNamer(stats)
        self._watches_everything = True
        """Whether everything has been watched at all steps. Earlier steps' clues still count."""
        self._placements = PlacementResolver()
        self._replicas = ReplicaCheck()
        self._ties = TieFinder()
        self._sequences = SequenceCheck()
        self._reasons: dict[int, str] = {}
        """The latest reason, for each row that has ever been left out."""
        self._reasons_version = 0
        self._classes: Ints = np.zeros((1, 0), np.int64)
        self._withheld: dict[int, str] = {}
        self._resolved: Sequence[ResolvedPlacement | None] = ()
        """The placements that ``_classes`` and ``_withheld`` were built from."""
        self._placements_version = -1
        self._plan: MergePlan | None = None
        self._plan_versions: tuple[int, ...] = ()

    def merge(self, step: GatheredStep) -> MergedStep:
        grid, index = step.layout.grid, step.rows.index
        settings = step.settings
        self._logged_kinds = self._logged_kinds.union(settings.kinds, settings.implied_kinds)
        self._watches_everything &= settings.watches_everything
        context = RunContext(
            self._watches_everything, step.layout.starts_equal, step.layout.is_found
        )
        self._placements.review(step.rows, step.shards.scalars, context)
        if self._placements.version != self._placements_version:
            self._take_placements(step)
        # Without shards or parts of a sequence, nothing is merged, and a copy would only be kept.
        parts = step.shards.at(0) if grid.tp * grid.cp == 1 else self._merge_shards(step.shards)
        if step.rows.traits["stage"].any():
            call_order.join_stages(parts.scalars, step.rows.traits["stage"])
        self._ties.review(step.rows, parts.scalars)

        reasons = self._replicas.review(step.rows, step.shards.scalars)
        reasons |= self._sequences.review(step, parts.scalars) | self._ties.doubts | self._withheld
        for number in np.flatnonzero(parts.scalars.is_missed()).tolist():
            # A doubt about the layout comes first, since other doubts follow from it.
            if step.layout.doubt is None or number not in reasons:
                reasons[number] = _why_missed(index[number], parts.scalars[f.WITHHELD][number])
        members, *members_by_replica = step.members or [{}] * (1 + len(step.replicas))
        reasons = merging.doubts(members, index, reasons) | reasons
        if grid.cp > 1:
            self._count_once_over_cp(parts, grid)
        if not reasons.items() <= self._reasons.items():
            self._reasons |= reasons
            self._reasons_version += 1
        plan = self._current_plan(step.rows)

        is_unknown = np.zeros(len(index), bool)
        is_unknown[list(reasons)] = True
        is_left_out = is_unknown | parts.scalars.is_missed()
        values = self._logged_values(step, parts, members, plan, is_unknown)
        replicas = []
        # Each replica alone is merged by the same plan: its values decide nothing.
        for shards, members in zip(step.replicas, members_by_replica, strict=True):
            replica = self._merge_shards(shards)
            self._count_once_over_cp(replica, grid)
            is_unknown = plan.is_withheld | plan.is_split_among_replicas
            replicas.append(self._logged_values(step, replica, members, plan, is_unknown))
        contents = ReportContents(
            step.wall_time, grid, plan.tags, values, replicas, (), step.due_steps, settings
        )
        tables = (step.shards.scalars, parts.scalars)
        return MergedStep(
            step.number, step.layout, plan, *tables, contents, step.kinds, is_left_out
        )

    def _logged_values(
        self,
        step: GatheredStep,
        parts: RowValues,
        members: Members,
        plan: MergePlan,
        is_unknown: Mask,
    ) -> RowValues:
        """Merge the kinds that are due. Others may have been measured too, as evidence."""
        if not step.kinds >= self._logged_kinds:
            is_due = np.array([spec.kind in step.kinds for spec in plan.rows.index], bool)
            parts, is_unknown = reduction.only_rows(parts, is_due), is_unknown & is_due
        if step.settings.revision and not step.settings.watches_everything:
            is_kept = ~_is_no_longer_watched(step, parts.scalars, is_unknown)
            parts, is_unknown = reduction.only_rows(parts, is_kept), is_unknown & is_kept
        return _merge_stages(parts, members, plan, is_unknown)

    def _take_placements(self, step: GatheredStep) -> None:
        self._placements_version = self._placements.version
        changed = changed_places(self._resolved, self._placements.resolved)
        self._resolved = self._placements.resolved
        doubt, all_distinct = step.layout.doubt, tuple(range(step.layout.grid.tp))
        classes = np.zeros((len(all_distinct), len(self._resolved)), np.int64)
        classes[:, : self._classes.shape[1]] = self._classes
        for number in changed:
            resolved = self._resolved[number]
            # A row with no decision counts on every rank.
            classes[:, number] = all_distinct if resolved is None else resolved.classes
            self._withheld.pop(number, None)
            if doubt is not None and doubt.covers(step.rows.index[number]):
                self._withheld[number] = doubt.reason
            elif resolved is not None and resolved.reason:
                self._withheld[number] = resolved.reason
        self._classes = classes

    def _merge_shards(self, shards: RowValues) -> RowValues:
        """Merge the shards. The first rank of each class counts, unless another is non-finite."""
        table, classes = shards.scalars, self._classes
        ranks = np.arange(len(table))
        is_spare = classes != ranks[:, None]
        # A copy with elements beats one without, and a non-finite copy beats a finite one.
        merit = table.has_elements() * (1 + table.is_nonfinite())
        for rank, number in np.argwhere(is_spare & (merit > merit.min(axis=0))).tolist():
            members = ranks[classes[:, number] == classes[rank, number]]
            is_spare[members, number] = members != members[merit[members, number].argmax()]
        table = reduction.without_values(table, is_spare)
        return reduction.reduce_axis(RowValues(table, shards.vectors, shards.vector_rows), is_spare)

    def _count_once_over_cp(self, parts: RowValues, grid: RankGrid) -> None:
        is_whole = np.zeros(len(parts.scalars), bool)
        is_whole[list(self._sequences.whole_on_each)] = True
        reduction.count_once(parts.scalars, is_whole, grid.cp)
        reduction.count_once(parts.vectors, is_whole[parts.vector_rows], grid.cp)

    def _current_plan(self, rows: RunRows) -> MergePlan:
        versions = (
            self._placements.version,
            self._ties.version,
            self._reasons_version,
            len(self._sequences.whole_on_each),
            len(self._logged_kinds),
        )
        if self._plan is not None and versions == self._plan_versions:
            return self._plan
        resolved, tied_to = self._placements.resolved, self._ties.original_of
        findings = Findings(
            resolved,
            dict(self._reasons),
            frozenset(self._ties.unused | tied_to.keys()),
            frozenset(self._sequences.whole_on_each),
            self._logged_kinds,
        )
        logged = self._namer.name(rows, findings)
        is_withheld = np.zeros(len(rows.index), bool)
        is_withheld[list(self._withheld)] = True
        self._plan_versions = versions
        self._plan = MergePlan(
            rows,
            resolved,
            tied_to,
            logged,
            classes=self._classes,
            is_withheld=is_withheld,
            is_weight=rows.traits["is_weight"].copy(),
            is_scalar=rows.traits["is_scalar"].copy(),
            has_histogram=rows.traits["has_histogram"].copy(),
            is_split_among_replicas=rows.traits["is_split_among_replicas"].copy(),
        )
        return self._plan


def _is_no_longer_watched(step: GatheredStep, table: Table, is_unknown: Mask) -> Mask:
    """The rows that have a reason to be left out, and that new settings do not ask for anyway."""
    is_gone = (is_unknown | table.is_missed()) & ~table.has_elements()
    for number in np.flatnonzero(is_gone).tolist():
        is_gone[number] = not step.settings.watches(step.rows.index[number].name)
    return is_gone


def _why_missed(spec: RowSpec, withheld: float) -> str:
    if withheld > 0:
        return Withheld(int(withheld)).reason
    return spec.reason or "a rank could not measure it"


def _merge_stages(
    parts: RowValues, members: Members, plan: MergePlan, is_unknown: Mask
) -> RowValues:
    """Merge the stages and calls of each logged row. One unknown part leaves out the whole."""
    row_of = plan.logged.row_of
    is_logged = row_of >= 0
    table = reduction.merge_groups(
        parts.scalars.at(is_logged), row_of[is_logged], len(plan.tags.rows)
    )
    left_out = row_of[is_logged & (is_unknown | parts.scalars.is_missed())]
    table.values[left_out] = Table.blank(table.fields).values
    table[f.MISSED][left_out] = 1
    for row in np.unique(row_of[plan.is_scalar]).tolist():
        _replace_by_mean(table.at(row))
    by_member = merging.merge_members(members, plan.rows.index, plan.classes, row_of, table)
    table.values.setflags(write=False)

    owners = row_of[parts.vector_rows]
    vector_rows, groups = np.unique(owners[owners >= 0], return_inverse=True)
    vectors = reduction.merge_groups(parts.vectors.at(owners >= 0), groups, len(vector_rows))
    # A histogram that could not be unscaled on some rank lacks that rank's elements.
    scalars = table.at(vector_rows)
    binned = vectors[f.HISTOGRAM][:, : columns.BIN_COUNT].sum(axis=1)
    is_complete = scalars.has_elements() & (binned == scalars[f.COUNT] - scalars.nonfinite_count())
    return RowValues(table, vectors.at(is_complete), vector_rows[is_complete], by_member)


def _replace_by_mean(row: Table) -> None:
    """Make a scalar's row that of one number, whatever the calls and ranks that gave it."""
    if not row.has_elements():
        if row[f.LEARNING_RATE] == -np.inf:
            return
        row[f.COUNT], row[f.SUM] = 1, row[f.LEARNING_RATE]  # The optimizer's, as no call gave one.
    mean = row[f.SUM] / row[f.COUNT]
    for counter in (f.COUNT, f.NANS, f.POSINFS, f.NEGINFS):
        row[counter] = row[counter] > 0
    row[f.SUM] = row[f.MAX] = mean
    row[f.NEGMIN] = -mean
    row[f.SQUARES] = mean * mean
    row[f.ZEROS] = mean == 0
    if row.fields.has_moments:
        row[f.PIVOT] = mean
        for field in f.POWER_SUMS:
            row[field] = 0
