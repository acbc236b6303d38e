"""Work out, on the host, which backward passes an optimizer's gradients have come from.

The monitor sees two things change a gradient: a backward pass, and torch's clipping. A snapshot is
taken before and after each. Any difference from one *change* to the next is the loop's own edit:

    The gradient is then              So the loop has
    the same, or a multiple           kept it, and perhaps divided it
    zero or None                      cleared it, but may have set a copy aside
    an earlier value                  rolled it back
    a sum with what was set aside     added that back
    anything else                     reduced or edited it. If it has set something aside, that
                                      may be in it, and only the other replicas' sums can tell
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shardscope.capture.step.samples import KEPT, NO_GRADIENTS, KeptFlag, Snapshot
from shardscope.core import fitting
from shardscope.core.table import Floats, Mask

_LARGEST_AVERAGE = 0.51
"""The largest factor by which averaging over microbatches multiplies a gradient."""


@dataclass(slots=True)
class Change:
    """A backward pass or a clipping, or else only a moment at which the gradients are used."""

    before: Snapshot
    after: Snapshot | None = None
    """The gradients afterwards. None if the change has raised, or its end cannot be seen."""
    origin: int | None = None
    """The origin of a backward pass."""
    has_hooks: bool = False
    """Whether the user's hooks may have edited the gradients within that pass."""
    were_replaced: bool = False
    """Whether the loop has put new tensors in ``.grad`` since the latest backward pass."""
    is_capture: bool = False
    """Whether the gradients are logged as they are now, so that later edits do not matter."""
    were_kept: KeptFlag = KEPT
    """False if the gradients are known to have been thrown away, without their values' help."""

    def is_ready(self) -> bool:
        parts = (self.before, self.after or self.before, self.were_kept)
        return all(part.is_ready() for part in parts)


class _Held(NamedTuple):
    """A gradient's sampled values, and the origins of the passes that are in them."""

    values: Floats
    passes: tuple[int, ...] = ()


class Sources:
    """Follows one optimizer's gradients through their changes."""

    def __init__(self, changes: Sequence[Change]) -> None:
        self._held = _Held(NO_GRADIENTS.values().ravel())
        self._earlier: list[_Held] = []
        self._set_aside: list[_Held] = []
        self._tolerance = max(change.before.tolerance for change in changes)
        self.is_captured = False
        self.is_unclear = False
        """Whether nothing can show which passes are in the gradients."""
        self.is_guessed = False
        """Whether that is a guess, which holds if the replicas' ``last_edit`` fits in their sum."""
        self.last_edit = np.zeros((2, len(self._held.values)))
        """The values before and after the loop's last edit, if one has followed the last pass."""
        self.divisor = 1.0
        """What the loop has divided the gradients by since the last pass. NaN if nothing shows."""
        self.is_divisor_exact = True
        """Whether the loop has done nothing else. Otherwise the divisor is a ratio of norms."""
        self.may_hide_divisor = False
        """Whether the loop could have divided the gradients before any snapshot showed them."""
        with np.errstate(all="ignore"):
            for previous, change in zip([None, *changes], changes, strict=False):
                if previous is not None:
                    self._follow_loop(previous, change, is_final=change is changes[-1])
                self._follow_change(change)

    @property
    def passes(self) -> tuple[int, ...]:
        return self._held.passes

    def _follow_change(self, change: Change) -> None:
        passes = self._held.passes
        if not change.were_kept.value():
            passes = ()
            self._set_aside.clear()
            self._earlier.clear()
        if change.origin is not None:
            self._earlier.append(self._held)
            passes += (change.origin,)
            self.is_unclear |= self.is_guessed
            self.is_captured = self.is_guessed = False
            self.last_edit = np.zeros_like(self.last_edit)
            self.divisor, self.is_divisor_exact = 1.0, True
            is_readable = (change.after or change.before).is_readable
            self.may_hide_divisor = change.has_hooks or not is_readable
        self.is_captured |= change.is_capture
        self._held = _Held((change.after or change.before).values().ravel(), passes)

    def _follow_loop(self, previous: Change, change: Change, is_final: bool) -> None:
        """Explain the difference between the end of one change and the start of the next."""
        held, values = self._held, change.before.values().ravel()
        if not values.any():
            is_deleted = not change.before.has_gradients
            if previous.after is None:  # A pass that has raised may have written anything.
                is_cleared = is_deleted or held.values.any() or previous.origin is not None
            else:
                is_cleared = held.values.any() or (is_deleted and previous.after.has_gradients)
            # Zeros that an optimizer gets keep their passes: a loop may skip a step that way.
            if is_cleared and not is_final:
                self._set_aside.append(held)
                self._held = _Held(values)
            elif is_final and change.before.has_gradients:
                self.divisor = math.nan
            return
        if previous.after is None or np.array_equal(values, held.values, equal_nan=True):
            return

        # Elements that the loop has zeroed, as it does to freeze a weight, show nothing.
        is_telling = (values != 0) & np.isfinite(values)
        if is_telling.any() and not self.is_captured:
            held = self._held = self._before_rollback(values, is_telling) or held
        is_telling &= np.isfinite(held.values)
        if not is_telling.any():
            self.divisor = math.nan
            return
        if not self.is_captured:
            self.is_unclear |= self.is_guessed
            self.is_guessed = False
            held = self._explain(values, is_telling, change.were_replaced)
        self._held = _Held(values, held.passes)
        self.last_edit = np.nan_to_num(np.stack([held.values, values]), posinf=0, neginf=0)
        before, after = held.values[is_telling], values[is_telling]
        self.may_hide_divisor |= not before.any()  # They are assigned, as from autograd.grad.
        self.divisor *= float(np.linalg.norm(before) / np.linalg.norm(after))
        self.is_divisor_exact &= fitting.factor_between(after, before, self._tolerance) is not None

    def _before_rollback(self, values: Floats, is_telling: Mask) -> _Held | None:
        """The earlier gradient that the loop has put back, if one fits clearly best."""
        seen, latest = values[is_telling], self._held.values[is_telling]

        def misfit(earlier: _Held) -> float:
            return fitting.misfit(seen, earlier.values[is_telling])

        closest = min(reversed(self._earlier), key=misfit, default=None)
        if closest is None or misfit(closest) > self._tolerance:
            return None
        # The average of equal microbatches is the first one's gradient too.
        factor = fitting.factor_between(seen, latest, self._tolerance)
        if factor is not None and factor < _LARGEST_AVERAGE:
            return None
        fits_better = misfit(self._held) > 4 * misfit(closest) + fitting.ROUNDING
        return closest if fits_better or np.array_equal(values, closest.values) else None

    def _explain(self, values: Floats, is_telling: Mask, were_replaced: bool) -> _Held:
        """Find the gradient that the loop has turned into these values."""
        held, tolerance, seen = self._held, self._tolerance, values[is_telling]

        def is_multiple(of: _Held) -> bool:
            return fitting.factor_between(seen, of.values[is_telling], tolerance) is not None

        # What is not finite has not been added to a finite gradient.
        aside = [part for part in self._set_aside if np.isfinite(part.values[is_telling]).all()]
        whole = _added_up([*aside, held])
        if fitting.is_near(seen, held.values[is_telling], tolerance):
            return held
        if fitting.is_near(seen, whole.values[is_telling], tolerance):
            return self._added_back(whole, aside)
        is_redone = all(fitting.is_near(part.values, held.values, tolerance) for part in aside)
        if is_multiple(held):
            # In a tiny model, a sum with what was set aside may be a multiple too.
            self.is_unclear |= were_replaced and not is_redone and is_multiple(whole)
            return held
        if aside and is_multiple(whole):
            return self._added_back(whole, aside)
        if is_redone:
            return held

        parts = [*aside, held]
        found = fitting.terms_in(seen, [part.values[is_telling] for part in parts], tolerance)
        if found is not None:
            chosen = [parts[number] for number in found]
            return self._added_back(_added_up(chosen), chosen)
        self.is_guessed = True
        return whole if were_replaced else held

    def _added_back(self, total: _Held, parts: Sequence[_Held]) -> _Held:
        used = set(map(id, parts))
        self._set_aside = [part for part in self._set_aside if id(part) not in used]
        return total


def _added_up(parts: Sequence[_Held]) -> _Held:
    passes = tuple(origin for part in parts for origin in part.passes)
    return _Held(np.sum([part.values for part in parts], axis=0), passes)


class Contributions:
    """The changes of one optimizer's gradients, up to a moment at which they are used."""

    def __init__(
        self,
        changes: Sequence[Change],
        diagnostics: Collection[int] = (),
        partial_passes: Collection[int] = (),
    ) -> None:
        """``diagnostics`` are those ``partial_passes`` that have written no gradient."""
        self._changes = changes
        self._diagnostics = diagnostics
        self._partial_passes = partial_passes

    def is_ready(self) -> bool:
        return all(change.is_ready() for change in self._changes)

    @functools.cached_property
    def sources(self) -> Sources:
        """What the snapshots show. Ask only once they are ready."""
        return Sources(self._changes)

    @property
    def has_seen_values(self) -> bool:
        """Whether this rank holds any element of a gradient, and so can see what the loop does."""
        return any((change.after or change.before).has_elements for change in self._changes)

    def kept(self) -> set[int]:
        """The origins of the passes that the gradients have come from."""
        passes = set(self.sources.passes)
        return passes.difference(self._diagnostics) or passes

    def cleared(self) -> set[int]:
        """The origins of the passes whose gradients the loop has thrown away."""
        origins = {change.origin for change in self._changes if change.origin is not None}
        return origins.difference(self.sources.passes, self._diagnostics)

    def passes_in_doubt(self) -> set[int]:
        """The passes that a wrong guess would misjudge: all but the last, which surely counts."""
        origins = [change.origin for change in self._changes if change.origin is not None]
        return set(origins[:-1])

    def is_unclear(self) -> bool:
        """Whether nothing can show that :meth:`kept` is right.

        A loop that assigns what ``autograd.grad`` returns may have added up earlier results too.
        """
        left_out = set(self.sources.passes) - self.kept()
        may_be_added_up = bool(left_out) and self.kept().issubset(self._partial_passes)
        return self.sources.is_unclear or may_be_added_up


def untouched_runs(changes: Sequence[Change]) -> dict[int, int]:
    """Map passes to the first of a run of passes whose gradients the loop has left alone."""
    first_of: dict[int, int] = {}
    first = None
    for change, following in itertools.pairwise(changes):
        if change.after is None or not (change.is_ready() and following.is_ready()):
            break
        is_untouched = following.were_kept.value() and np.array_equal(
            change.after.values(), following.before.values(), equal_nan=True
        )
        if not is_untouched or change.after.has_gradients != following.before.has_gradients:
            first = None
        elif change.origin is not None:
            first = change.origin if first is None else first
            first_of[change.origin] = first
    return first_of
