"""Find where two runs differ, whatever their layouts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardscope.analysis.routing import Experts, Rerouting, rerouted_share
from shardscope.analysis.tolerances import Limits, Tolerances, find_roles
from shardscope.core import kinds
from shardscope.core.rows import Row
from shardscope.core.statistics import STATISTICS, Columns
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.catalog import Progress
from shardscope.storage.format import RunError
from shardscope.storage.reader import Store
from shardscope_hooks import fields as f

# A tensor that is zero on paper, like the gradient of a key bias, is all rounding noise. So a
# scale counts as at least this share of the median scale of its kind.
_FLOOR = 1e-2

_SETTING = (kinds.SCALAR, kinds.LEARNING_RATE)
"""The learning rate is no result of a run, so only what it does to the weights is compared."""
_STATS = ("rms", "max", "min", "mean", "count")


class Difference(NamedTuple):
    step: int
    kind: str
    name: str
    stat: str
    a: float
    b: float
    error: float
    """The error relative to the tensor's scale, or for an expert the share of rerouted tokens."""
    tolerance: float


class Errors(NamedTuple):
    """Two runs' relative errors and their tolerances. Each array is ``[step, row]``."""

    by_stat: dict[str, Floats]
    limits: Limits
    in_both: Mask
    in_one: Mask
    """The points that only one run has. ``in_both`` has those that both have."""
    is_nan_in_one: Mask
    is_recounted: Mask
    """The points at which the runs have different numbers of elements."""

    def is_different(self) -> Mask:
        beyond = [errors > self.limits.of(stat) for stat, errors in self.by_stat.items()]
        return np.logical_or.reduce(beyond)  # type: ignore[no-any-return]

    def reported(self) -> tuple[Ints, Floats, Floats]:
        """The statistic to report at each point: its place in ``by_stat``, error and tolerance.

        That is the first statistic beyond its tolerance, or else the one that comes closest.
        """
        errors = np.stack(list(self.by_stat.values()))
        limits = np.stack([self.limits.of(stat) for stat in self.by_stat])
        with np.errstate(all="ignore"):
            scores = np.where(errors > limits, np.inf, np.nan_to_num(errors / limits))
        chosen = scores.argmax(axis=0)[None]
        error, limit = np.take_along_axis(errors, chosen, 0), np.take_along_axis(limits, chosen, 0)
        return chosen[0], error[0], limit[0]


@dataclass
class Comparison:
    first_few: list[Difference] = field(default_factory=list)
    """The first differences, in order of step and then of execution."""
    compared: int = 0
    different: int = 0
    steps_different: int = 0
    largest_error: float = 0.0
    unpaired: int = 0
    """Points of common rows and steps that only one run has."""


class _Unmasked:
    """A run's columns without the -inf that both have as many of, which would hide the rest."""

    def __init__(self, columns: Columns, other: Columns) -> None:
        self._columns = columns
        self._other = other

    def __getitem__(self, field: f.Field) -> Floats:
        values: Floats = self._columns[field]
        if field is f.NEGINFS and values.any():
            return np.where((values == self._other[field]) & (values < np.inf), 0, values)
        return values


class Pair:
    """Two runs, aligned by global name and step."""

    def __init__(self, a: Store, b: Store, tolerance: float | None = None) -> None:
        self.a, self.b = a, b
        in_b = {row[:2]: index for index, row in enumerate(b.rows)}
        in_b.pop(_SETTING, None)
        common = [index for index, row in enumerate(a.rows) if row[:2] in in_b]
        self.rows = [a.rows[index] for index in common]
        self._rows = (
            np.array(common, np.int64),
            np.array([in_b[r[:2]] for r in self.rows], np.int64),
        )
        self.steps, *self._steps = np.intersect1d(a.steps, b.steps, return_indices=True)
        names = f"{a.label} and {b.label}"
        for run in (a, b):
            if not len(run.steps):
                raise RunError(f"{run.label} has not finished a step")
        if not self.rows:
            raise RunError(f"{names} have no row in common; are they runs of the same model?")
        if not len(self.steps):
            spans = " and ".join(run.describe_steps() for run in (a, b))
            raise RunError(f"{names} have no step in common: they cover {spans}")
        self.shared_steps = a.shared_steps(b)
        """The number of leading steps that are the very same records, which both attempts resume.
        """
        if self.shared_steps == len(self.steps):
            raise RunError(
                f"{names} have no step that each took itself: one goes on where the other ends"
            )
        self._experts = Experts(self.rows)
        pairs = [(row, b.rows[in_b[row[:2]]]) for row in self.rows]
        self._roles = find_roles(self.rows, *self.read(np.array([0]), np.arange(len(self.rows))))
        self._tolerances = Tolerances(
            pairs,
            self._experts.is_of_mixture,
            self._roles.is_first_to_differ,
            int(self.steps[0]),
            tolerance,
        )
        self.tolerance = self._tolerances.smallest
        self._kinds = np.array([row.kind for row in self.rows], object)
        self._is_load = self._kinds == kinds.EXPERT_LOAD

    @property
    def has_losses(self) -> bool:
        """Whether damage has taken steps of either run."""
        return self.a.damage.has_losses or self.b.damage.has_losses

    def require_values(self, result: Comparison) -> None:
        if not result.compared:
            raise RunError(f"{self.a.label} and {self.b.label} have no value in common at any step")

    def only_in(self, run: Store) -> tuple[list[Row], list[int]]:
        """The rows and the steps that the other run lacks."""
        common = {_SETTING, *(row[:2] for row in self.rows)}
        steps: list[int] = np.setdiff1d(run.steps, self.steps).tolist()
        return [row for row in run.rows if row[:2] not in common], steps

    def rows_in(self, run: Store) -> Ints:
        """The positions of the pair's rows among one run's."""
        return self._rows[0 if run is self.a else 1]

    def read(self, steps: Ints, rows: Ints) -> tuple[Columns, Columns]:
        """Read both runs' fields at these positions of the pair's steps and rows."""
        a, b = (
            run.read(self._steps[side][steps], self._rows[side][rows])
            for side, run in enumerate((self.a, self.b))
        )
        return a, b

    def errors(self, steps: Ints, rows: Ints) -> Errors:
        """Compare some steps and rows. ``rows`` must hold all or none of each kind, since a kind's
        median is a floor for the scale.
        """
        a, b = self.read(steps, rows)
        has_a, has_b = a[f.COUNT] > 0, b[f.COUNT] > 0
        both = has_a & has_b & ~self._roles.depends_on_split[rows]
        errors = {}
        with np.errstate(all="ignore"):
            rms = np.fmax(*(np.sqrt(run[f.SQUARES] / run[f.COUNT]) for run in (a, b)))
            rms[~both] = 0
            size = self._with_floor(rms, rows)
            reach = np.maximum.reduce([size, a[f.MAX], a[f.NEGMIN], b[f.MAX], b[f.NEGMIN]])
            for stat in _STATS[:-1]:
                one, other = (STATISTICS[stat](_Unmasked(*runs))[0] for runs in ((a, b), (b, a)))
                error = abs(one - other) / (reach if stat in ("max", "min") else size)
                odd = np.nonzero(~np.isfinite(error))
                same = (one[odd] == other[odd]) | (np.isnan(one[odd]) & np.isnan(other[odd]))
                error[odd] = np.where(same, 0, np.inf)
                error[~both | self._is_load[rows]] = 0  # Loads are compared by expert.
                errors[stat] = error
            # A few outliers may carry most of a norm, and noise has no part that cancels.
            elements = np.where(size > rms, 1, np.fmax(a[f.COUNT] * (rms / reach) ** 2, 1))

        rerouting = self._rerouting(steps)
        is_routed = rerouting.is_routed[:, rows]
        recounted = both & (a[f.COUNT] != b[f.COUNT])
        is_moved = recounted | (both & self._is_load[rows])
        errors["count"] = np.where(is_moved, rerouting.of_layer[:, rows], 0)
        is_miscounted = self._is_miscounted(recounted & ~is_routed, both & ~is_routed, rows)
        errors["count"][is_miscounted] = np.inf
        logits = self._rms_of_logits(steps)
        limits = self._tolerances.limits(self.steps[steps], rows, elements, rerouting, logits)
        is_nan_in_one = both & ((a[f.NANS] > 0) != (b[f.NANS] > 0))
        return Errors(errors, limits, both, has_a != has_b, is_nan_in_one, recounted)

    def _read_loads(self, steps: Ints, rows: Ints) -> Iterator[tuple[Floats, Floats]]:
        """Yield both runs' ``[step, expert]`` loads for each row."""
        a, b = (
            run.read_loads(self._steps[side][steps], self._rows[side][rows].tolist())
            for side, run in enumerate((self.a, self.b))
        )
        return zip(a, b, strict=True)

    def _rerouting(self, steps: Ints) -> Rerouting:
        rerouting = self._experts.rerouting(*self.read(steps, self._experts.flowing))
        rows = np.flatnonzero(self._is_load)
        for row, loads in zip(rows, self._read_loads(steps, rows), strict=True):
            rerouting.of_layer[:, row] = rerouted_share(*loads)
        return rerouting

    def _rms_of_logits(self, steps: Ints) -> Floats:
        """The logits' rms at each step, in the run where it is smaller, or 0 if unknown."""
        a, b = (STATISTICS["rms"](run)[0] for run in self.read(steps, self._roles.logits))
        rms: Floats = np.nan_to_num(np.minimum(a, b), posinf=0).max(axis=1, initial=0)
        return rms

    def _with_floor(self, rms: Floats, rows: Ints) -> Floats:
        size = rms.copy()
        for kind in set(self._kinds[rows]) - {*kinds.FORWARD}:
            members = np.flatnonzero(self._kinds[rows] == kind)
            middle = len(members) // 2
            typical = np.partition(rms[:, members], middle, axis=1)[:, middle, None]
            size[:, members] = np.maximum(rms[:, members], _FLOOR * typical)
        return size

    def _is_miscounted(self, recounted: Mask, compared: Mask, rows: Ints) -> Mask:
        """Tell the counts that are wrong from those that only depend on the layout.

        A table that is computed once per microbatch has such a count. Gradients, or most other
        rows, would show a count that is really wrong.
        """
        forward = np.isin(self._kinds[rows], kinds.FORWARD)
        batch_differs = 2 * recounted[:, forward].sum(axis=1) > compared[:, forward].sum(axis=1)
        return recounted & (~forward | batch_differs[:, None])  # type: ignore[no-any-return]

    def compare(
        self,
        *,
        few: int = 5,
        stop_early: bool = False,
        start: int = 0,
        earlier: Comparison | None = None,
        progress: Progress | None = None,
    ) -> Comparison:
        """Compare the steps from position ``start``, or with ``stop_early`` until one differs.

        ``earlier`` is the result for the steps before, and is added to.
        """
        result, rows = earlier or Comparison(), np.arange(len(self.rows))
        size = max((1 << 16) // len(rows), 1)
        for first in range(start, len(self.steps), size):
            steps = np.arange(first, min(first + size, len(self.steps)))
            errors = self.errors(steps, rows)
            differing = errors.is_different()
            result.compared += int(errors.in_both.sum())
            result.unpaired += int(errors.in_one.sum())
            result.different += int(differing.sum())
            result.steps_different += int(differing.any(axis=1).sum())
            largest = max(float(array.max()) for array in errors.by_stat.values())
            result.largest_error = max(result.largest_error, largest)
            if len(result.first_few) < few and differing.any():
                reported = errors.reported()
                for place, row in np.argwhere(differing)[: few - len(result.first_few)]:
                    chosen, error, tolerance = (array.item(place, row) for array in reported)
                    difference = self._difference(steps[place], row, int(chosen), error, tolerance)
                    result.first_few.append(difference)
            if progress is not None:
                progress((steps[-1] + 1) / len(self.steps))
            if stop_early and result.different:
                break
        return result

    def _difference(
        self, position: int, row: int, chosen: int, error: float, tolerance: float
    ) -> Difference:
        """Describe one point by the statistic that ``Errors.reported`` has chosen for it."""
        stat = _STATS[chosen]
        point = np.array([position]), np.array([row])
        a, b = self.read(*point)
        # The norm is the familiar one, but grows with how often a table is computed per step.
        if stat == "rms" and a[f.COUNT] == b[f.COUNT]:
            stat = "norm"
        in_a, in_b = (float(STATISTICS[stat](run)[0][0, 0]) for run in (a, b))
        if self._is_load[row] and in_a == in_b:  # They have equally many experts.
            [(loads_a, loads_b)] = self._read_loads(*point)
            expert = int(abs(loads_a - loads_b).argmax())
            stat, in_a, in_b = f"expert {expert}", loads_a.item(expert), loads_b.item(expert)
        kind, name = self.rows[row][:2]
        return Difference(int(self.steps[position]), kind, name, stat, in_a, in_b, error, tolerance)
