"""``load``: a stored run as numpy arrays. It does not import torch."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from shardscope.core import statistics
from shardscope.core.grid import RankGrid
from shardscope.core.kinds import EXPERT_LOAD, SCALAR
from shardscope.core.patterns import Globs, require_match, suggestion
from shardscope.core.report import ALL_TOTALS, Alert, tag_of
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS
from shardscope.core.table import Floats, Ints, Mask
from shardscope.postmortem.verdict import UnfinishedStep
from shardscope.storage.attempts import Attempt
from shardscope.storage.reader import Store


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

    def series(self, tag: str) -> tuple[Ints, Floats]:
        """The steps and values of one chart, such as ``activation.norm/layers.3``."""
        head, _, name = tag.partition("/")
        kind, _, stat = head.rpartition(".")
        if head == "model" and name in ALL_TOTALS:
            raise KeyError(
                f"{tag!r} is not a row; it is the root of its rows' summed squared norms"
            )
        if head == "model":
            kind, stat = SCALAR, "mean"
        for index, row in enumerate(self.rows):
            if row[:2] == (kind, name) and stat in self.values:
                present = self.present[:, index]
                return self.steps[present], self.values[stat][present, index]
        tags = [tag_of(row, stat) for row in self.rows for stat in self.values]
        raise KeyError(f"{tag!r} was not loaded; {suggestion(tag, tags)}")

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
    store = Store.open(logdir, attempt, verify=steps is None)
    rows = select_rows(store, _listed(names), _listed(kinds))
    wanted = None if steps is None else _step_numbers(steps)
    positions = select_steps(store, wanted)
    chosen = select_stats(store, _listed(stats))
    shape = (len(positions), len(rows))
    values = {name: np.empty(shape) for name in chosen}
    present = np.empty(shape, bool)
    is_readable = np.empty(len(positions), bool)
    for part, columns in store.blocks(positions, rows):
        is_readable[part] = columns.is_readable
        present[part] = STATISTICS["count"](columns)[1]
        for name in chosen:
            value, exists = STATISTICS[name](columns)
            values[name][part] = np.where(exists, value, np.nan)
    loaded = store.steps[positions]
    if not is_readable.all():
        loaded, present = loaded[is_readable], present[is_readable]
        values = {name: array[is_readable] for name, array in values.items()}
    routers = {store.rows[row].name: row for row in rows if store.rows[row].kind == EXPERT_LOAD}
    loads = store.read_loads(positions[is_readable], list(routers.values()))
    alerts = tuple(alert for alert in store.alerts if wanted is None or alert.step in wanted)
    assert store.layout is not None and store.attempt is not None
    described = tuple(store.rows[index] for index in rows)
    attempts = store.attempts
    if store.damage:
        warnings.warn(f"{store.folder.label} is damaged: {store.damage.describe()}", stacklevel=2)
    if store.hidden_steps_warning:
        warnings.warn(store.hidden_steps_warning, stacklevel=2)
    return Run(
        loaded,
        described,
        values,
        present,
        alerts,
        store.layout,
        store.unfinished,
        store.attempt,
        attempts,
        dict(zip(routers, loads, strict=True)),
    )


def select_rows(store: Store, names: Sequence[str], kinds: Sequence[str]) -> Ints:
    """The positions of the matching rows. An empty list of either selects all."""
    if not len(store.steps):
        return np.zeros(0, np.int64)
    known = list(dict.fromkeys(row.kind for row in store.rows))
    for kind in kinds:
        if kind not in known:
            raise ValueError(f"the run has no kind {kind!r}; it has {', '.join(known)}")
    candidates = {i: row.name for i, row in enumerate(store.rows) if row.kind in (kinds or known)}
    for pattern in names:
        require_match("names", pattern, dict.fromkeys(candidates.values()))
    globs = Globs(names or ["*"])
    return np.array([index for index, name in candidates.items() if name in globs], np.int64)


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


def _listed(value: str | Iterable[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
