"""The order in which a step comes to its rows.

Weights come first, then the forward pass, the backward pass, and what the optimizer does. Within
the forward pass, a row has the *place* of its module's call, and the backward pass mirrors that.

A model need not call the same modules in every pass, or in the same order. So each rank keeps one
order of all that it has called, mends it whenever a pass contradicts it, and sends every row's
place with every step.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.core.rows import Traits
from shardscope.core.statistics import Columns
from shardscope.core.table import Floats, Ints, Mask, Table, grown
from shardscope_hooks import fields as f

Calls = tuple[int | None, ...]
"""The rows of one forward pass, in the order of their calls. None is a kind that is off."""


class CallOrder:
    """One rank's order of all the rows that its forward passes have called."""

    def __init__(self) -> None:
        self._places: Floats = np.zeros(0)
        """Each row's place, from 1, or 0 if it has never been called."""
        self._is_shared: Mask = np.zeros(0, bool)
        """Whether a row has ever been called twice in one pass. Its first call then varies."""
        self._last_calls: Floats = np.zeros(0)
        self._passes: Sequence[Calls] = ()

    def write_places(self, table: Table, passes: Sequence[Calls]) -> None:
        """Take in a step's forward passes, and write the places into its table."""
        if passes != self._passes or len(table) != len(self._places):
            self._passes = passes
            self._places = grown(self._places, len(table), 0)
            self._is_shared = grown(self._is_shared, len(table), False)
            sequences = [_as_rows(calls) for calls in passes]
            for rows in sequences:
                self._fit(rows)
            self._last_calls = np.zeros(len(table))
            for rows in sequences:
                self._note_repeats(rows)
        table[f.FIRST_CALL], table[f.LAST_CALL] = self._places, self._last_calls

    def _fit(self, rows: Ints) -> None:
        """Make the order agree with one pass, and move nothing that the pass has not called."""
        places, is_first = self._places, _are_first_calls(rows)
        self._is_shared[rows[~is_first]] = True
        rows = rows[is_first]
        is_new = places[rows] == 0
        is_anchor = ~is_new & ~self._is_shared[rows]
        places[rows[is_anchor]] = np.sort(places[rows[is_anchor]])
        if not is_new.any():
            return

        # A new row goes just before the next old one that the pass has called.
        anchors = np.where(is_anchor, places[rows], places.max() + 1)
        following = np.minimum.accumulate(anchors[::-1])[::-1]
        fractions = np.linspace(-0.9, -0.1, len(rows))
        places[rows[is_new]] = (following + fractions)[is_new]
        called = np.flatnonzero(places)
        places[called[np.argsort(places[called])]] = np.arange(1, len(called) + 1)

    def _note_repeats(self, rows: Ints) -> None:
        """A further call comes after all that the pass has called until then."""
        is_repeat = ~_are_first_calls(rows)
        reached = np.maximum.accumulate(self._places[rows])
        np.maximum.at(self._last_calls, rows[is_repeat], reached[is_repeat])


def _as_rows(calls: Calls) -> Ints:
    rows = np.array(calls, np.float64)  # None becomes NaN.
    return rows[~np.isnan(rows)].astype(np.int64)


def _are_first_calls(rows: Ints) -> Mask:
    is_first = np.zeros(len(rows), bool)
    is_first[np.unique(rows, return_index=True)[1]] = True
    return is_first


def listing_order(traits: Traits, places: Floats) -> Ints:
    """The numbers of all rows, in the order in which they are listed: by their first calls."""
    direction = np.where(traits["runs_backward"], -1, 1)
    within_stage = np.where(places > 0, places, traits["order"])
    return np.lexsort([direction * within_stage, direction * traits["stage"], traits["phase"]])


def join_stages(parts: Table, stages: Ints) -> None:
    """Count the places on through the pipeline stages, each of which has counted from 1."""
    lengths = np.zeros(stages.max(initial=0) + 1)
    np.maximum.at(lengths, stages, parts[f.FIRST_CALL])
    starts = (np.cumsum(lengths) - lengths)[stages]
    for field in (f.FIRST_CALL, f.LAST_CALL):
        parts[field] = np.where(parts[field] > 0, parts[field] + starts, 0)


def earliest_first(
    step: Columns, phases: Ints, runs_backward: Mask, listed: Ints, in_first_call: Mask
) -> Ints:
    """Sort some rows of one step by when something showed in each. Returns their indices.

    A module that is called in several places counts at its last call, unless it showed
    ``in_first_call``. ``listed`` has the rows' positions in the run's list, which settles ties.
    """
    first, last = step[f.FIRST_CALL].ravel(), step[f.LAST_CALL].ravel()
    # The backward pass begins with the last call.
    is_at_last = (last > 0) & (in_first_call == runs_backward)
    places = np.where(is_at_last, last + 0.5, np.maximum(first, 0))
    return np.lexsort([listed, np.where(runs_backward, -places, places), phases])


def first_call_squares(step: Columns) -> Floats:
    """The sum of squares of each row's first call in each pass."""
    squares: Floats = np.maximum(step[f.SQUARES] - step[f.REPEAT_SQUARES], 0)
    return squares
