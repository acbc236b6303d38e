"""Find where two runs differ, whatever their layouts."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS, Columns
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.reader import Progress, RunError, Store
from shardscope_hooks import fields as f

TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 2**-7, "bfloat16": 2**-4}
"""Relative to a tensor's scale. Layouts sum in different orders, so they round differently."""
_FLOAT8 = 2**-2

# A tensor that is zero on paper, like the gradient of a key bias, is all rounding noise. So a
# scale counts as at least this share of the median scale of its kind.
_FLOOR = 1e-2

_GROWTH = 10
_STATS = ("rms", "max", "min", "mean", "count")


class Difference(NamedTuple):
    step: int
    kind: str
    name: str
    stat: str
    a: float
    b: float
    error: float
    """Relative to the tensor's scale."""


@dataclass
class Comparison:
    first_few: list[Difference] = field(default_factory=list)
    """In order of step, then of execution."""
    compared: int = 0
    different: int = 0
    steps_different: int = 0
    largest_error: float = 0.0
    unpaired: int = 0
    """Points of common rows and steps that only one run has."""


class _Unmasked:
    """A run's columns without the -inf that both have as many of, which would hide the rest."""

    def __init__(self, own: Columns, other: Columns) -> None:
        self._own = own
        self._other = other

    def __getitem__(self, field: f.Field) -> Floats:
        values: Floats = self._own[field]
        if field is f.NEGINFS and values.any():
            return np.where(values == self._other[field], 0, values)
        return values


class Pair:
    """Two runs, aligned by global name and step."""

    def __init__(self, a: Store, b: Store, tolerance: float | None = None) -> None:
        self.a, self.b = a, b
        in_b = {row[:2]: index for index, row in enumerate(b.rows)}
        common = [index for index, row in enumerate(a.rows) if row[:2] in in_b]
        self.rows = [a.rows[index] for index in common]
        self._rows = (
            np.array(common, np.int64),
            np.array([in_b[r[:2]] for r in self.rows], np.int64),
        )
        self.steps, *self._steps = np.intersect1d(a.steps, b.steps, return_indices=True)
        names = f"{a.folder.label} and {b.folder.label}"
        for run in (a, b):
            if not len(run.steps):
                raise RunError(f"{run.folder.label} has not finished a step")
        if not self.rows:
            raise RunError(f"{names} have no row in common; are they runs of the same model?")
        if not len(self.steps):
            spans = " and ".join(run.describe_steps() for run in (a, b))
            raise RunError(f"{names} have no step in common: they cover {spans}")
        self._given = tolerance
        own = [
            max(TOLERANCES.get(row.dtype, _FLOAT8) for row in (ours, b.rows[in_b[ours[:2]]]))
            for ours in self.rows
        ]
        self._own = np.array(own)
        # Errors of the coarsest working type reach every tensor, including float32 gradients.
        self.tolerance = min(max(own), TOLERANCES["bfloat16"]) if tolerance is None else tolerance
        self._kinds = np.array([row.kind for row in self.rows], object)

    def only_in(self, run: Store) -> tuple[list[Row], list[int]]:
        """The rows and the steps that the other run lacks."""
        common = {row[:2] for row in self.rows}
        steps: list[int] = np.setdiff1d(run.steps, self.steps).tolist()
        return [row for row in run.rows if row[:2] not in common], steps

    def read(self, steps: Ints, rows: Ints) -> tuple[Columns, Columns]:
        """By position in ``steps`` and ``rows``."""
        a, b = (
            run.read(self._steps[side][steps], self._rows[side][rows])
            for side, run in enumerate((self.a, self.b))
        )
        return a, b

    def tolerances(self, steps: Ints, rows: Ints) -> Floats:
        """As ``[step, row]``, by position."""
        shape = (len(steps), len(rows))
        if self._given is not None:
            return np.full(shape, self._given)
        # Rounding differences feed back through the weights, so they grow for a while.
        growth = np.minimum(self.steps[steps] - self.steps[0] + 1, _GROWTH)[:, None]
        grown = np.minimum(
            self.tolerance * growth, max(self.tolerance, _GROWTH * TOLERANCES["float32"])
        )
        untrained = (self.steps[steps] == 1)[:, None] & (self._kinds[rows] == kinds.WEIGHT)
        return np.where(untrained, self._own[rows], np.maximum(grown, self._own[rows]))

    def errors(self, steps: Ints, rows: Ints) -> tuple[dict[str, Floats], Mask, Mask]:
        """Each statistic's relative error, and where both runs, or only one, have the row.

        ``rows`` must hold all or none of each kind, whose median sets a floor under the scale.
        """
        a, b = self.read(steps, rows)
        has_a, has_b = a[f.COUNT] > 0, b[f.COUNT] > 0
        both, errors = has_a & has_b, {}
        with np.errstate(all="ignore"):
            size = np.fmax(*(np.sqrt(run[f.SQUARES] / run[f.COUNT]) for run in (a, b)))
            size[~both] = 0
            for kind in set(self._kinds[rows]) - {*kinds.FORWARD}:
                members = np.flatnonzero(self._kinds[rows] == kind)
                sizes = size[:, members]
                typical = np.partition(sizes, len(members) // 2, axis=1)[:, len(members) // 2, None]
                size[:, members] = np.maximum(sizes, _FLOOR * typical)
            reach = np.maximum.reduce([size, a[f.MAX], a[f.NEGMIN], b[f.MAX], b[f.NEGMIN]])
            # A table that is computed once per microbatch has a count that depends on the layout.
            # Its gradient, or most other rows, would show a count that is really wrong.
            recounted = both & (a[f.COUNT] != b[f.COUNT])
            forward = np.isin(self._kinds[rows], kinds.FORWARD)
            batch_differs = 2 * recounted[:, forward].sum(axis=1) > both[:, forward].sum(axis=1)
            errors["count"] = np.where(recounted & (~forward | batch_differs[:, None]), np.inf, 0)
            for stat in _STATS[:-1]:
                one, other = (STATISTICS[stat](_Unmasked(*runs))[0] for runs in ((a, b), (b, a)))
                error = abs(one - other) / (reach if stat in ("max", "min") else size)
                odd = np.nonzero(~np.isfinite(error))
                same = (one[odd] == other[odd]) | (np.isnan(one[odd]) & np.isnan(other[odd]))
                error[odd] = np.where(same, 0, np.inf)
                error[~both] = 0
                errors[stat] = error
        return errors, both, has_a != has_b

    def compare(
        self,
        *,
        few: int = 5,
        stop_early: bool = False,
        start: int = 0,
        progress: Progress | None = None,
    ) -> Comparison:
        """From position ``start`` on. With ``stop_early``, only until something differs."""
        result, rows = Comparison(), np.arange(len(self.rows))
        size = max((1 << 16) // len(rows), 1)
        for first in range(start, len(self.steps), size):
            steps = np.arange(first, min(first + size, len(self.steps)))
            errors, both, lone = self.errors(steps, rows)
            worst = np.maximum.reduce(list(errors.values()))
            tolerances = self.tolerances(steps, rows)
            differing = worst > tolerances
            result.compared += int(both.sum())
            result.unpaired += int(lone.sum())
            result.different += int(differing.sum())
            result.steps_different += int(differing.any(axis=1).sum())
            result.largest_error = max(result.largest_error, float(worst.max()))
            if len(result.first_few) < few:
                for step, row in np.argwhere(differing)[: few - len(result.first_few)]:
                    stat = next(s for s in _STATS if errors[s][step, row] > tolerances[step, row])
                    error = float(errors[stat][step, row])
                    result.first_few.append(self._difference(steps[step], row, stat, error))
            if progress is not None:
                progress((steps[-1] + 1) / len(self.steps))
            if stop_early and result.different:
                break
        return result

    def _difference(self, step: int, row: int, stat: str, error: float) -> Difference:
        a, b = self.read(np.array([step]), np.array([row]))
        # The norm is the familiar one, but grows with how often a table is computed per step.
        if stat == "rms" and a[f.COUNT] == b[f.COUNT]:
            stat = "norm"
        values = (float(STATISTICS[stat](run)[0][0, 0]) for run in (a, b))
        return Difference(int(self.steps[step]), *self.rows[row][:2], stat, *values, error)  # type: ignore[call-arg]
