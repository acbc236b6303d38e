"""The model's total norms in a stored run, as they were charted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from shardscope.core import kinds
from shardscope.core.report import TOTALS, UNCLIPPED_TOTAL
from shardscope.core.statistics import total_norm
from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage.reader import Store
from shardscope.storage.tables import Selection

Totals = dict[str, tuple[Floats, Mask]]
"""Each total's values and the steps that have one, by a name such as ``weight_grad.norm``."""


def blocks_with_totals(
    store: Store, steps: Ints, rows: Ints
) -> Iterator[tuple[slice, Selection, Totals]]:
    """Like :meth:`Store.blocks`, with the totals over all weights, whichever rows are selected."""
    members = {name: store.rows_of(kind) for name, kind in TOTALS.items()}
    others = np.setdiff1d(np.concatenate(list(members.values())), rows)
    needed = np.concatenate([rows, others])
    place_of = np.zeros(len(store.rows), np.int64)
    place_of[needed] = np.arange(len(needed))

    for part, columns in store.blocks(steps, needed):
        totals = {}
        for name, of_kind in members.items():
            totals[name] = total_norm(columns.of_rows(place_of[of_kind]))
        unclipped = columns.unclipped_norms
        has_gradients = totals[f"{kinds.WEIGHT_GRAD}.norm"][1]
        totals[UNCLIPPED_TOTAL] = unclipped, has_gradients & ~np.isnan(unclipped)
        yield part, columns.of_rows(slice(len(rows))), totals
