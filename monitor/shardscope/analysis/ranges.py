"""The extremes of many steps, from summaries where there are any, and else from the tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage import summaries
from shardscope.storage.index import Entries, join_entries
from shardscope.storage.reader import Store, Stretch
from shardscope.storage.summaries import SPANS, Extremes, PackedSummary

_LOCAL_BUDGET, _REMOTE_BUDGET = 256 << 20, 32 << 20
"""Bytes of tables that are quick enough to read for one picture."""
_MOST_TABLES = 10_000
_FEWEST_RANGES = (8, 100, 100, 100)
"""The fewest summaries that a picture may have, by level. A coarser one is not worth the time that
it saves.
"""

Source = Callable[[Ints], tuple[Floats, Mask]]
"""A function from positions of steps to their ``[step, line]`` values, and which exist."""
_Select = Callable[[memoryview], Extremes]
"""A function that takes the wanted lines from a summary's body."""


class Range(NamedTuple):
    start: int
    """The position of its first step."""
    extremes: Extremes


def level_for(store: Store, first: int, stop: int) -> int | None:
    """The level of summaries to use for the steps at these positions, or None to read tables."""
    size = 0
    for stretch in store.stretches:
        within = slice(max(first - stretch.start, 0), max(stop - stretch.start, 0))
        size += int(stretch.tables["length"][within].sum(dtype=np.int64))
    budget = _REMOTE_BUDGET if store.folder.is_remote else _LOCAL_BUDGET
    is_quick = size <= budget and stop - first <= _MOST_TABLES
    enough = zip(SPANS, _FEWEST_RANGES, strict=True)
    levels = sum(stop - first >= span * fewest for span, fewest in enough)
    return None if is_quick or not levels else levels - 1


def read_ranges(
    store: Store,
    window: range,
    lines: Sequence[Sequence[int]],
    stat: str,
    level: int,
    source: Source,
) -> Iterator[Range]:
    """Yield the ranges that cover the steps at the positions in ``window``, in order.

    A line has the positions of its rows: one, or all of a layer's. ``source`` reads the same lines
    from tables.
    """
    is_layer = np.array([len(members) > 1 for members in lines])

    def selector(stretch: Stretch) -> _Select:
        ids = np.array([_lowest_id(stretch, members) for members in lines], np.int64)
        return lambda body: PackedSummary(body).select(ids, is_layer)

    return _read(store, window, stat, level, source, selector)


def read_gradient_norms(store: Store, window: range, level: int, source: Source) -> Iterator[Range]:
    """Yield such ranges for the total gradient norm, which is a single line."""

    def select(body: memoryview) -> Extremes:
        return PackedSummary(body).select(np.array([0]), np.array([False]))

    return _read(store, window, summaries.GRADIENT_NORM, level, source, lambda _: select)


def _read(
    store: Store,
    window: range,
    stat: str,
    level: int,
    source: Source,
    selector: Callable[[Stretch], _Select],
) -> Iterator[Range]:
    for stretch in store.stretches:
        done = max(window.start, stretch.start)
        stop = min(window.stop, stretch.start + len(stretch.tables))
        if done >= stop:
            continue
        chosen, starts, stops = _cover(store, stretch, done, stop, stat, level)
        found = store.catalog.fetch(chosen, selector(stretch))
        for start, end, extremes in zip(starts, stops, found, strict=True):
            if extremes is not None:
                yield from _from_tables(store, done, start, source)
                yield Range(start, extremes)
                done = end
        yield from _from_tables(store, done, stop, source)


def _lowest_id(stretch: Stretch, members: Sequence[int]) -> int:
    return min((int(row_id) for row_id in stretch.ids[list(members)] if row_id >= 0), default=-1)


def _cover(
    store: Store, stretch: Stretch, first: int, stop: int, stat: str, top_level: int
) -> tuple[Entries, list[int], list[int]]:
    """The longest summaries that lie within these positions, with the positions of each."""
    known = store.catalog.summaries_of(stretch.attempt.key)
    first_step, last_step = store.steps[first], store.steps[stop - 1]
    is_inside = (known["first_step"] >= first_step) & (known["step"] <= last_step)
    code = summaries.STATS.index(stat) if stat in summaries.STATS else len(summaries.STATS)
    known = known[is_inside & (known["stat"] == code)]
    is_covered = np.zeros(len(store.steps), bool)
    chosen = []
    for level in range(top_level, -1, -1):
        of_level = known[known["level"] == level]
        starts = np.searchsorted(store.steps, of_level["first_step"]).tolist()
        stops = np.searchsorted(store.steps, of_level["step"], side="right").tolist()
        for place, (start, end) in enumerate(zip(starts, stops, strict=True)):
            if start < end and not is_covered[start:end].any():
                is_covered[start:end] = True
                chosen.append((start, end, of_level[place : place + 1]))
    chosen.sort(key=lambda item: item[0])
    return (
        join_entries(entry for _, _, entry in chosen),
        [start for start, _, _ in chosen],
        [end for _, end, _ in chosen],
    )


def _from_tables(store: Store, first: int, stop: int, source: Source) -> Iterator[Range]:
    for start in range(first, stop, SPANS[0]):
        positions = np.arange(start, min(start + SPANS[0], stop))
        yield Range(start, Extremes.of(*source(positions), store.steps[positions]))
