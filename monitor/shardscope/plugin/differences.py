"""The picture of a comparison: each cell has the error that ``shardscope compare`` would print."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.analysis.compare import Pair
from shardscope.core import kinds
from shardscope.core.table import Floats, Ints
from shardscope.plugin import pictures
from shardscope.plugin.lines import Line
from shardscope.plugin.pictures import Choice, Picture


def of_pair(pair: Pair, lines: Sequence[Line], window: range, columns: int) -> Picture:
    """Draw a comparison. A cell shows its step and row that is furthest beyond tolerance."""
    rows = np.array([part.rows[0] for part in pictures.parts_of(lines)])
    edges = pictures.even_edges(window, columns)
    positions = np.arange(window.start, window.stop)
    cells = []
    for block, block_columns in pictures.in_blocks(positions, edges, len(pair.rows)):
        errors = _errors(pair, block, rows)
        for column in block_columns:
            worst = column.start + errors[0, column].argmax(axis=0)
            cells.append(errors[:, worst, np.arange(len(rows))])
    scores, values, tolerances, steps = np.stack(cells, axis=1)
    choice = Choice(lines, scores)
    return Picture(
        edges,
        choice.take(values),
        choice.take(steps).astype(np.int64),
        choice.within_line,
        tolerances=choice.take(tolerances),
    )


def _errors(pair: Pair, positions: Ints, rows: Ints) -> Floats:
    """Scores, errors, tolerances and steps, each as ``[step, row]``.

    The error is NaN where only one run holds a NaN, and the step is -1 where nothing is compared.
    """
    kind = pair.rows[rows[0]].kind
    read = np.unique(rows) if kind in kinds.FORWARD else _rows_of(pair, [kind])
    errors = pair.errors(positions, read)
    if kind in kinds.FORWARD and errors.is_recounted.any():  # The others tell what that means.
        read = _rows_of(pair, kinds.FORWARD)
        errors = pair.errors(positions, read)

    _, values, tolerances = errors.reported()
    scores = np.log(np.clip(values / tolerances, np.finfo(float).tiny, np.finfo(float).max))
    scores = np.where(errors.is_nan_in_one, pictures.NAN_SCORE, scores)
    scores = np.where(errors.in_both, scores, -np.inf)
    values = np.where(errors.is_nan_in_one, np.nan, values)
    steps = np.where(errors.in_both, pair.steps[positions, None], -1)
    return np.stack([scores, values, tolerances, steps])[:, :, np.searchsorted(read, rows)]


def _rows_of(pair: Pair, wanted: Sequence[str]) -> Ints:
    return np.flatnonzero([row.kind in wanted for row in pair.rows])
