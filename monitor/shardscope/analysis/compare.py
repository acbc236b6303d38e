"""Find where two runs differ, whatever their layouts."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardscope.analysis.routing import Experts, Rerouting, rerouted_share
from shardscope.analysis.tolerances import Limits, Tolerances, find_roles
from shardscope.core import call_order, kinds
from shardscope.core.patterns import Globs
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
# Behind a projection that starts at zero, most gradients are zero. So a gradient's norm also counts
# as at least this share of the largest.
_FLOOR_OF_NORM = 1e-4

_SETTING = (kinds.SCALAR, kinds.LEARNING_RATE)
"""The learning rate is no result of a run, so only what it does to the weights is compared."""
_STATS = ("rms", "max", "min", "mean", "count")


class Filters(NamedTuple):
    """The rows and the steps to compare. An empty choice takes all."""

    kinds: Collection[str] = ()
    names: Globs | None = None
    excluded: Globs | None = None
    steps: slice = slice(0, None)

    def takes_row(self, row: Row) -> bool:
        if self.kinds and row.kind not in self.kinds:
            return False
        is_excluded = self.excluded is not None and row.name in self.excluded
        return not is_excluded and (self.names is None or row.name in self.names)

    def takes_steps(self, steps: Ints) -> Mask:
        stop = np.inf if self.steps.stop is None else self.steps.stop
        return np.asarray((steps >= self.steps.start) & (steps < stop))

    def takes_step(self, step: int) -> bool:
        return bool(self.takes_steps(np.array(step)))


_NO_FILTERS = Filters()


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
    is_broken: Mask
    """The points at which both runs hold a NaN or +inf, so that nothing can be compared."""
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
    first_broken: tuple[int, Row] | None = None
    """The first step and row at which both runs hold a NaN or +inf, other than an overflow."""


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

    def __init__(
        self, a: Store, b: Store, tolerance: float | None = None, filters: Filters = _NO_FILTERS
    ) -> None:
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
        self._is_gradient = np.isin(self._kinds, kinds.GRADIENTS)
        self.filters = filters
        self.is_chosen = np.array([filters.takes_row(row) for row in self.rows], bool)
        """Which of the rows are compared. The others still set the scales and the tolerances."""
        positions = np.arange(self.shared_steps, len(self.steps))
        self.positions = positions[filters.takes_steps(self.steps[positions])]
        """The positions of the steps that are compared."""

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
        rows = [row for row in run.rows if row[:2] not in common and self.filters.takes_row(row)]
        steps = np.setdiff1d(run.steps, self.steps)
        return rows, steps[self.filters.takes_steps(steps)].tolist()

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
            size = self._with_floor(rms, np.maximum(a[f.COUNT], 1), rows)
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
        is_broken = both & (a[f.NANS] + a[f.POSINFS] > 0) & (b[f.NANS] + b[f.POSINFS] > 0)
        return Errors(errors, limits, both, has_a != has_b, is_nan_in_one, is_broken, recounted)

    def _read_members(self, steps: Ints, rows: Ints) -> Iterator[tuple[Floats, Floats]]:
        """Yield both runs' ``[step, expert]`` loads for each row."""
        a, b = (
            run.read_members(self._steps[side][steps], self._rows[side][rows].tolist())
            for side, run in enumerate((self.a, self.b))
        )
        return zip(a, b, strict=True)

    def _rerouting(self, steps: Ints) -> Rerouting:
        rerouting = self._experts.rerouting(*self.read(steps, self._experts.flowing))
        rows = np.flatnonzero(self._is_load)
        for row, loads in zip(rows, self._read_members(steps, rows), strict=True):
            rerouting.of_layer[:, row] = rerouted_share(*loads)
        return rerouting

    def _rms_of_logits(self, steps: Ints) -> Floats:
        """The logits' rms at each step, in the run where it is smaller, or 0 if unknown."""
        a, b = (STATISTICS["rms"](run)[0] for run in self.read(steps, self._roles.logits))
        rms: Floats = np.nan_to_num(np.minimum(a, b), posinf=0).max(axis=1, initial=0)
        return rms

    def _with_floor(self, rms: Floats, counts: Floats, rows: Ints) -> Floats:
        size = rms.copy()
        for kind in set(self._kinds[rows]) - {*kinds.FORWARD}:
            members = np.flatnonzero(self._kinds[rows] == kind)
            middle = len(members) // 2
            typical = np.partition(rms[:, members], middle, axis=1)[:, middle, None]
            size[:, members] = np.maximum(rms[:, members], _FLOOR * typical)
            if kind == kinds.WEIGHT_GRAD:
                roots = np.sqrt(counts[:, members])
                largest = np.nan_to_num(rms[:, members] * roots, posinf=0).max(
                    axis=1, keepdims=True
                )
                size[:, members] = np.maximum(size[:, members], _FLOOR_OF_NORM * largest / roots)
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
        positions, chosen = self.positions[self.positions >= start], self.is_chosen
        size = max((1 << 16) // len(rows), 1)
        for first in range(0, len(positions), size):
            steps = positions[first : first + size]
            errors = self.errors(steps, rows)
            differing = errors.is_different() & chosen
            result.compared += int((errors.in_both & chosen).sum())
            result.unpaired += int((errors.in_one & chosen).sum())
            result.different += int(differing.sum())
            result.steps_different += int(differing.any(axis=1).sum())
            for array in errors.by_stat.values():
                result.largest_error = float(array[:, chosen].max(initial=result.largest_error))
            result.first_broken = result.first_broken or self._first_broken(steps, errors)
            for place in np.flatnonzero(differing.any(axis=1)).tolist():
                if len(result.first_few) >= few:
                    break
                found = self._differences(steps[place], errors, place, differing[place])
                result.first_few += itertools.islice(found, few - len(result.first_few))
            if progress is not None:
                progress((first + len(steps)) / len(positions))
            if stop_early and result.different:
                break
        return result

    def _first_broken(self, steps: Ints, errors: Errors) -> tuple[int, Row] | None:
        """A gradient's overflow does no harm if a loss scaler handles it, or the runs recover."""
        is_broken = errors.is_broken & self.is_chosen
        is_handled = any(alert.handled and alert.rule == "nonfinite" for alert in self.a.alerts)
        may_be_overflow = is_handled | (steps < self.positions[-1])
        is_broken &= ~(self._is_gradient & may_be_overflow[:, None])
        if not is_broken.any():
            return None
        place, row = np.argwhere(is_broken)[0]
        return int(self.steps[steps[place]]), self.rows[row]

    def _differences(
        self, position: int, errors: Errors, place: int, differs: Mask
    ) -> Iterator[Difference]:
        """Yield one step's differences in its order of calls. It is at ``place`` in ``errors``."""
        rows = np.flatnonzero(differs)
        a, b = self.read(np.array([position]), rows)
        # A module that is called in several places differs at its first call if that part does.
        first_a, first_b = (np.sqrt(call_order.first_call_squares(run)[0]) for run in (a, b))
        limits = errors.limits.of_sums[place, rows]
        in_first_call = abs(first_a - first_b) > limits * np.maximum(first_a, first_b)
        in_first_call &= (a[f.LAST_CALL][0] > 0) & (b[f.LAST_CALL][0] > 0)
        phases = np.array([kinds.phase(kind) for kind in self._kinds[rows]])
        calls = a if a[f.FIRST_CALL].any() else b
        order = call_order.earliest_first(
            calls, phases, self._is_gradient[rows], rows, in_first_call
        )
        reported = errors.reported()
        for row in rows[order].tolist():
            stat, error, tolerance = (array.item(place, row) for array in reported)
            yield self._difference(position, row, int(stat), error, tolerance)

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
            [(loads_a, loads_b)] = self._read_members(*point)
            expert = int(abs(loads_a - loads_b).argmax())
            stat, in_a, in_b = f"expert {expert}", loads_a.item(expert), loads_b.item(expert)
        kind, name = self.rows[row][:2]
        return Difference(int(self.steps[position]), kind, name, stat, in_a, in_b, error, tolerance)
