"""Run the rules on a stored run, as if one process were taking its steps."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import numpy as np

from shardscope.alerts import rules
from shardscope.alerts.context import RunFacts
from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.layout import RunLayout
from shardscope.core.messages import Messages
from shardscope.core.report import Alert, ReportContents, Tags
from shardscope.core.rows import RowIndex, RowSpec, no_traits, updated_traits
from shardscope.core.steps import RunRows
from shardscope.core.table import RowValues, Table
from shardscope.merge.merger import MergedStep, MergePlan
from shardscope.merge.naming import LoggedRows
from shardscope.storage.catalog import Progress
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

_ONE_RANK = RunLayout(RankGrid(1, 1, 1, 1, ((0,),)))
_FIELDS = f.scalar_fields(moments=False)
_LARGER_THAN_LOSS = 2048


def needs_live_run(rule: str) -> bool:
    return not getattr(rules.BUILT_IN[rule], "runs_on_stored_steps", False)


def replay(store: Store, settings: rules.Settings, progress: Progress | None = None) -> list[Alert]:
    """The alerts of those rules that need no live run. They name no ranks."""
    settings = {rule: values for rule, values in settings.items() if not needs_live_run(rule)}
    messages = Messages(strict=True)
    runner = rules.RuleRunner(settings, RunFacts(is_live=False), messages)
    # A loss scaler is not stored. Whoever trains in float16 has one, unless an alert says not.
    overflows = [alert for alert in store.alerts if alert.rule == "nonfinite"]
    has_scaler = any(alert.handled for alert in overflows)
    has_scaler |= not overflows and any(row.dtype == "float16" for row in store.rows)
    alerts: list[Alert] = []
    if not len(store.steps):
        return alerts
    for position, step in enumerate(stored_steps(store), start=1):
        alerts += runner.check(step, has_scaler, lambda numbers: None).alerts
        messages.raise_fault()
        if progress is not None:
            progress(position / len(store.steps))
    return alerts


def stored_steps(store: Store) -> Iterator[MergedStep]:
    plan = _plan_of(store)
    traits, positions = plan.rows.traits, np.arange(len(store.steps))
    changes = store.settings()
    row_kinds = np.array([row.kind for row in store.rows])
    with_members = np.flatnonzero(np.isin(row_kinds, kinds.DERIVED)).tolist()
    for part, selection in store.blocks(positions, np.arange(len(store.rows))):
        members = store.read_members(positions[part], with_members)
        for place in np.flatnonzero(selection.is_readable).tolist():
            parts = selection.table_at(place, _FIELDS, traits["is_weight_grad"])
            _fill_in_times(parts, plan)
            by_member = {}
            for row, by_step in zip(with_members, members, strict=True):
                is_known = ~np.isnan(by_step[place])
                if is_known.any():  # A router's unknown experts are those of another attempt.
                    is_load = row_kinds[row] == kinds.EXPERT_LOAD
                    by_member[row] = by_step[place][is_known] if is_load else by_step[place]
            values = dataclasses.replace(RowValues.without_vectors(parts), by_member=by_member)
            number = int(store.steps[positions[part][place]])
            earlier = [settings for settings in changes if settings.first_step <= number]
            contents = ReportContents(0.0, _ONE_RANK.grid, plan.tags, values)
            if earlier:
                contents = dataclasses.replace(contents, settings=earlier[-1])
            yield MergedStep(
                number,
                _ONE_RANK,
                plan,
                Table(_FIELDS, parts.values[None]),
                parts,
                contents,
                frozenset(np.unique(row_kinds[parts.has_elements() | parts.is_missed()]).tolist()),
                parts.is_missed(),
            )


def _fill_in_times(parts: Table, plan: MergePlan) -> None:
    """Formats 1 and 2 do not say when a NaN came, so the order of the rows has to."""
    for field in f.NONFINITE_NAMES:
        assert field.first_time_of is not None
        lacks_time = (parts[field.first_time_of] > 0) & (parts[field] == -np.inf)
        parts[field][lacks_time] = -plan.rows.position[lacks_time]


def _plan_of(store: Store) -> MergePlan:
    rows, index = store.rows, RowIndex()
    numbers = np.arange(len(rows))
    # Shapes are not stored. An output with so few elements is taken for one number a microbatch.
    counts = store.read(np.array([0]), numbers)[f.COUNT][0]
    largest = counts[[row.kind == kinds.ACTIVATION for row in rows]].max(initial=0)
    for row, count in zip(rows, counts.tolist(), strict=True):
        is_number = 0 < count * _LARGER_THAN_LOSS <= largest
        index.add(RowSpec(row.kind, row.name, 0, dtype=row.dtype, is_unsplit=is_number))
    traits = updated_traits(no_traits(), index.specs, numbers.tolist())
    none = np.zeros(len(rows), bool)
    return MergePlan(
        RunRows(index, numbers, numbers, {0: 0}, traits),
        resolved=[None] * len(rows),
        tied_to={},
        logged=LoggedRows(Tags(tuple(rows), numbers, ()), numbers),
        classes=np.zeros((1, len(rows)), np.int64),
        is_withheld=none,
        is_weight=traits["is_weight"],
        is_scalar=traits["is_scalar"],
        has_histogram=none,
        is_split_among_replicas=none,
    )
