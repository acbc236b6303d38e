"""Work out what a step's gradients were before they were clipped, on the gatherer's thread."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from shardscope.capture.accumulator import Entries
from shardscope.capture.step import Clipping, WeightBatch
from shardscope.core.table import Floats, Table
from shardscope_hooks import fields as f


def terms_of(batches: Sequence[WeightBatch]) -> dict[int, Floats]:
    """By row, each unscaled and as ``[1, element]``."""
    with np.errstate(all="ignore"):
        return {
            term.row: term.values.numpy().reshape(1, -1) / batch.divisor_value()
            for batch in batches
            for term in batch.terms
        }


def undo_clipping(
    clippings: Sequence[Clipping], entries: Entries, table: Table, terms: dict[int, Floats]
) -> None:
    """Fill in the table's unclipped squares, and put each term's unclipped self below it."""
    if not clippings:
        return
    squares, unclipped_terms = table[f.SQUARES].copy(), dict(terms)
    was_clipped = np.zeros(len(table), bool)
    with np.errstate(all="ignore"):
        for clipping in reversed(clippings):
            rows = list(clipping.rows)
            was_clipped[rows] = True
            if clipping.factor is None:
                squares[rows] = _squares_by_row(clipping.before, entries, len(table))[rows]
                earlier = terms_of(clipping.before)
            else:
                factor = np.float64(clipping.factor.item())
                squares[rows] /= factor**2
                earlier = {row: term / factor for row, term in unclipped_terms.items()}
            unclipped_terms.update({row: earlier[row] for row in rows if row in earlier})
    table[f.UNCLIPPED] = np.where(was_clipped & table.has_elements(), squares, 0)
    for row, term in terms.items():
        terms[row] = np.concatenate([term, unclipped_terms[row]])


def _squares_by_row(batches: Sequence[WeightBatch], entries: Entries, count: int) -> Floats:
    squares = np.zeros(count)
    for batch in batches:
        own = entries.origins == batch.origin
        scaled = np.bincount(entries.rows[own], entries.table[f.SQUARES][own], count)
        squares += scaled / np.float64(batch.divisor_value()) ** 2
    return squares
