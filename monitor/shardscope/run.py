"""``load``: a stored run as numpy arrays. It does not import torch."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from shardscope.analysis.members import read_members
from shardscope.analysis.totals import blocks_with_totals
from shardscope.core import statistics
from shardscope.core.grid import RankGrid
from shardscope.core.inputs import Arrays, describe_left_out
from shardscope.core.kinds import ATTENTION, EXPERT_LOAD, SCALAR
from shardscope.core.messages import printable
from shardscope.core.patterns import Globs, list_of_strings, require_match, suggestion
from shardscope.core.report import ALL_TOTALS, UNCLIPPED_TOTAL, Alert, tag_of
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask, Table
from shardscope.postmortem.verdict import UnfinishedStep
from shardscope.storage.attempts import Attempt
from shardscope.storage.files import Folder
from shardscope.storage.inputs import read_inputs
from shardscope.storage.reader import Store
from shardscope_hooks.fields import scalar_fields

TOTAL_TAGS = {f"model/{name}": name for name in ALL_TOTALS}


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """Some statistics of some rows of a stored run."""

    steps: Ints
    rows: tuple[Row, ...]
    """The rows, in order of execution."""
    values: Mapping[str, Floats]
    """Each statistic's values as ``[step, row]``, with NaN also where there is no value."""
    present: Mask
    """``[step, row]``: whether the row had any elements, which tells a gap from a real NaN."""
    alerts: tuple[Alert, ...]
    layout: RankGrid
    unfinished: UnfinishedStep | None = None
    """The step that the job stopped in, if it did."""
    attempt: int = 1
    """This attempt's number. Its steps follow those of the attempts that it resumes."""
    attempts: Mapping[int, Attempt] = field(default_factory=dict)
    """All attempts of the folder, by number."""
    expert_loads: Mapping[str, Floats] = field(default_factory=dict)
    """The tokens of each ``expert_load`` row as ``[step, expert]``, by the row's name, with NaN
    where the row has no value.
    """
    per_head: Mapping[str, Mapping[str, Floats]] = field(default_factory=dict)
    """``[step, head]`` by kind and name: each head's largest logit, or its mean entropy."""
    per_expert: Mapping[str, Mapping[str, Floats]] = field(default_factory=dict)
    """``[step, expert]`` by kind and name: the rms of each expert's output, weight or gradient.
    Experts that have a weight each go under one name, with ``*`` for their number.
    """
    _of_model: Mapping[str, tuple[Ints, Floats]] = field(default_factory=dict)
    """The series of the totals and the loaded scalars, whichever statistics were asked for."""
    _location: str = ""

    def inputs(self, alert: Alert) -> Arrays:
        """The model's tensor arguments in an alert's microbatch, as ``{argument: array}``.

        They are stored with ``watch(keep_inputs=True)``. A warning says why any are missing.
        """
        if not isinstance(alert, Alert):
            raise TypeError(f"inputs() needs one of run.alerts, but got a {type(alert).__name__}")
        kept = read_inputs(Folder(self._location), alert)
        for text in describe_left_out(kept):
            warnings.warn(printable(f"for the alert of step {alert.step}, {text}"), stacklevel=2)
        return kept.arrays

    def series(self, tag: str) -> tuple[Ints, Floats]:
        """The steps and values of one chart, such as ``activation.norm/layers.3``.

        The totals, such as ``model/weight_grad.norm``, are of the whole model, whatever was loaded.
        """
        if tag in self._of_model:
            steps, values = self._of_model[tag]
            return steps.copy(), values.copy()
        head, _, name = tag.partition("/")
        kind, _, stat = head.rpartition(".")
        for index, row in enumerate(self.rows):
            if row[:2] == (kind, name) and stat in self.values:
                present = self.present[:, index]
                return self.steps[present], self.values[stat][present, index]
        if tag.removeprefix("model/") in ALL_TOTALS and head == "model":
            raise KeyError(f"{tag!r} has no value at these steps; {_why_no_total(name)}")
        tensors = [row for row in self.rows if row.kind != SCALAR]
        if stat in STATISTICS and (kind, name) in (row[:2] for row in tensors):
            raise KeyError(f"{tag!r} was not loaded; pass load() stats=[{stat!r}]")
        tags = [*self._of_model, *(tag_of(row, stat) for row in tensors for stat in self.values)]
        raise KeyError(f"{tag!r} was not loaded; {suggestion(tag, tags)}")

    def to_pandas(self) -> Any:
        """A ``DataFrame`` with a line for each step and row, in the order of ``present.ravel()``.

        Its columns are ``step``, ``kind``, ``name`` and each loaded statistic.
        """
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas() needs pandas; run `pip install pandas`") from error
        columns: dict[str, Any] = {"step": np.repeat(self.steps, len(self.rows))}
        columns["kind"] = [row.kind for row in self.rows] * len(self.steps)
        columns["name"] = [row.name for row in self.rows] * len(self.steps)
        for stat, values in self.values.items():
            columns[stat] = values.ravel()
        return pandas.DataFrame(columns)

    def __repr__(self) -> str:
        return f"<Run of {len(self.steps)} steps x {len(self.rows)} rows: {', '.join(self.values)}>"


def load(
    logdir: str | os.PathLike[str],
    *,
    names: str | Iterable[str] | None = None,
    kinds: str | Iterable[str] | None = None,
    stats: str | Iterable[str] = statistics.DEFAULT,
    steps: Iterable[int] | slice | None = None,
    attempt: int | None = None,
) -> Run:
    """Read a run, which may still be going, or may have crashed or been resumed.

    Args:
        logdir: The folder or URL that was given to ``watch``.
        names: Globs on the names of rows; by default all.
        kinds: The kinds of rows; by default all.
        stats: Any statistics, whether or not they were charted. Only ``std`` and ``kurtosis``
            need one of the two to have been among the run's ``stats``.
        steps: Step numbers, such as ``range(100, 200)`` or ``slice(100, None)``; by default all.
        attempt: Each ``watch`` on a folder is an attempt, numbered from 1. By default it is the one
            that wrote last. The steps of those that it resumes come first.

    Raises:
        FileNotFoundError: There is no such folder.
        ValueError: It holds no readable run, or the selection matches nothing.
    """
    patterns, of_kinds = _listed("names", names), _listed("kinds", kinds)
    asked_for = list_of_strings("stats", stats)
    with _garbage_collector_paused():
        store = Store.open(logdir, attempt, verify=steps is None)
        rows = select_rows(store, patterns, of_kinds)
    wanted = None if steps is None else _step_numbers(steps)
    loaded = _read(store, select_steps(store, wanted), rows, select_stats(store, asked_for))
    logs = select_logs(store, patterns, of_kinds, wanted)
    loaded = _with_logs(loaded, store.steps[loaded.positions], logs)
    members = read_members(store, loaded.positions, rows.tolist())
    loads = members.pop(EXPERT_LOAD, {})
    per_head: dict[str, dict[str, Floats]]
    per_head = {kind: members.pop(kind) for kind in ATTENTION if kind in members}
    attempts = store.attempts  # Reading them may find damage.
    _warn_of_what_is_missing(store)
    assert store.layout is not None and store.attempt is not None
    return Run(
        store.steps[loaded.positions],
        (*(store.rows[index] for index in rows.tolist()), *(Row(SCALAR, name) for name in logs)),
        loaded.values,
        loaded.present,
        tuple(alert for alert in store.alerts if wanted is None or alert.step in wanted),
        store.layout,
        store.unfinished,
        store.attempt,
        attempts,
        loads,
        per_head,
        members,
        loaded.of_model,
        store.folder.location,
    )


@contextlib.contextmanager
def _garbage_collector_paused() -> Iterator[None]:
    """Each row is a few objects that stay alive, and collecting would go over them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Loaded(NamedTuple):
    positions: Ints
    """The steps whose tables could be read."""
    values: dict[str, Floats]
    present: Mask
    of_model: dict[str, tuple[Ints, Floats]]


def _read(store: Store, positions: Ints, rows: Ints, stats: Sequence[str]) -> _Loaded:
    scalars = {}
    for place, row in enumerate(rows.tolist()):
        if store.rows[row].kind == SCALAR:
            scalars[tag_of(store.rows[row], "mean")] = place
    count = len(positions)
    values = {name: np.empty((count, len(rows))) for name in stats}
    present = np.empty((count, len(rows)), bool)
    of_model = {tag: (np.empty(count), np.zeros(count, bool)) for tag in (*TOTAL_TAGS, *scalars)}
    is_readable = np.empty(count, bool)

    for part, columns, totals in blocks_with_totals(store, positions, rows):
        is_readable[part] = columns.is_readable
        present[part] = STATISTICS["count"](columns)[1]
        for name in stats:
            value, exists = STATISTICS[name](columns)
            values[name][part] = np.where(exists, value, np.nan)
        charts = {tag: totals[name] for tag, name in TOTAL_TAGS.items()}
        means, exists = STATISTICS["mean"](columns.of_rows(np.array([*scalars.values()], int)))
        charts.update(zip(scalars, zip(means.T, exists.T, strict=True), strict=True))
        for tag, (value, exists) in charts.items():
            of_model[tag][0][part], of_model[tag][1][part] = value, exists

    for tag in TOTAL_TAGS:
        if not of_model[tag][1].any():
            del of_model[tag]
    series = {}
    for tag, (value, exists) in of_model.items():
        series[tag] = store.steps[positions][exists & is_readable], value[exists & is_readable]
    kept = slice(None) if is_readable.all() else is_readable
    return _Loaded(
        positions[kept],
        {name: array[kept] for name, array in values.items()},
        present[kept],
        series,
    )


def _with_logs(loaded: _Loaded, steps: Ints, logs: Mapping[str, tuple[Ints, Floats]]) -> _Loaded:
    """Add a trainer's logs as scalar rows. Their series also have the steps that are not stored."""
    if not logs:
        return loaded
    numbers = np.zeros((len(steps), len(logs)))
    has_value = np.zeros(numbers.shape, bool)
    for column, (log_steps, values) in enumerate(logs.values()):
        _, places, in_log = np.intersect1d(steps, log_steps, return_indices=True)
        numbers[places, column], has_value[places, column] = values[in_log], True
    table = Table.of_single_numbers(scalar_fields(moments=True), numbers, has_value)
    by_stat = {}
    for stat, of_tensors in loaded.values.items():
        value, exists = STATISTICS[stat](table)
        by_stat[stat] = np.hstack([of_tensors, np.where(exists, value, np.nan)])
    present = np.hstack([loaded.present, has_value])
    series = {f"model/{name}": log for name, log in logs.items()}
    return _Loaded(loaded.positions, by_stat, present, loaded.of_model | series)


def _warn_of_what_is_missing(store: Store) -> None:
    texts = [f"{store.folder.label}: {notice}" for notice in store.notices]
    if store.damage:
        texts.append(f"{store.folder.label} is damaged: {store.damage.describe()}")
    if store.hidden_steps_warning:
        texts.append(store.hidden_steps_warning)
    for text in texts:
        warnings.warn(printable(text), stacklevel=3)


def _why_no_total(name: str) -> str:
    if name == UNCLIPPED_TOTAL:
        return "it needs gradients that are logged after torch clips; see 'model/weight_grad.norm'"
    return "it needs that kind of every weight, and `shardscope report` says which are left out"


def select_rows(store: Store, names: Sequence[str], kinds: Sequence[str]) -> Ints:
    """The positions of the matching rows. An empty list of either selects all.

    A total's tag is a name too, which selects no row.
    """
    patterns = [pattern for pattern in names if pattern not in TOTAL_TAGS]
    if not len(store.steps) or (names and not patterns):
        return np.zeros(0, np.int64)
    known = list(dict.fromkeys(row.kind for row in store.rows))
    logged = store.trainer_logs() if not kinds or SCALAR in kinds else {}
    if logged and SCALAR not in known:
        known.append(SCALAR)
    for kind in kinds:
        if kind not in known:
            raise ValueError(f"the run has no kind {kind!r}; it has {', '.join(known)}")
    candidates = {i: row.name for i, row in enumerate(store.rows) if row.kind in (kinds or known)}
    distinct = dict.fromkeys([*candidates.values(), *logged])
    globs = Globs(patterns or ["*"])
    for pattern in patterns:
        if pattern not in distinct:
            require_match("names", pattern, distinct)
    return np.array([index for index, name in candidates.items() if name in globs], np.int64)


def select_logs(
    store: Store, names: Sequence[str], kinds: Sequence[str], steps: Collection[int] | None
) -> dict[str, tuple[Ints, Floats]]:
    """The matching series among those that a trainer has logged. They count as scalars."""
    if kinds and SCALAR not in kinds:
        return {}
    globs, logs = Globs(names or ["*"]), {}
    for name, (numbers, values) in store.trainer_logs().items():
        if name in globs:
            is_wanted = [steps is None or number in steps for number in numbers.tolist()]
            logs[name] = numbers[is_wanted], values[is_wanted]
    return logs


def select_steps(store: Store, steps: Iterable[int] | slice | None) -> Ints:
    if steps is None:
        return np.arange(len(store.steps))
    wanted = _step_numbers(steps)
    positions = np.flatnonzero([step in wanted for step in store.steps.tolist()])
    has_unfinished = store.unfinished is not None and store.unfinished.step in wanted
    if not (len(positions) or has_unfinished):
        raise ValueError(f"the run has none of those steps; it has {store.describe_steps()}")
    return positions


def _step_numbers(steps: Iterable[int] | slice) -> Collection[int]:
    if isinstance(steps, slice):
        if min(steps.start or 0, steps.stop or 0) < 0:
            raise ValueError(f"steps={steps} must give step numbers, not places from the end")
        stop = sys.maxsize if steps.stop is None else steps.stop
        return range(steps.start or 0, stop, steps.step or 1)
    if isinstance(steps, range):
        return steps
    return set(steps) if isinstance(steps, Iterable) else {steps}


def select_stats(store: Store, stats: Sequence[str]) -> Sequence[str]:
    statistics.require_known("stats", stats)
    for name in stats:
        if STATISTICS[name].moments and len(store.steps) and not store.has_moments:
            raise ValueError(
                f"the run has no {name}; it is measured only if watch() has it in stats"
            )
    return stats


def _listed(option: str, value: str | Iterable[str] | None) -> list[str]:
    return [] if value is None else list_of_strings(option, value)
