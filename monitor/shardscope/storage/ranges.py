"""The extremes of many steps, from summaries where there are any, and else from the tables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from shardscope.core.table import Floats, Ints, Mask
from shardscope.storage import entries, summaries
from shardscope.storage.entries import Entries
from shardscope.storage.extremes import Extremes
from shardscope.storage.reader import Store, Stretch
from shardscope.storage.summaries import SPANS, PackedSummary

_LOCAL_BUDGET, _REMOTE_BUDGET = 256 << 20, 32 << 20
"""Bytes of tables that are quick enough to read for one picture."""
_MOST_TABLES = 10_000
_FEWEST_RANGES = (8, 100, 100, 100)
"""At each level. A coarser picture than that is not worth the time that it saves."""

Source = Callable[[Ints], tuple[Floats, Mask]]
"""For positions of steps, the values as ``[step, line]``, and which exist."""
_Select = Callable[[memoryview], Extremes]
"""Takes the lines from a summary's body."""


class Range(NamedTuple):
    start: int
    """The position of its first step."""
    extremes: Extremes


def level_for(store: Store, first: int, stop: int) -> int | None:
    """The summaries to use for the steps at these positions. None to read their tables."""
    size = 0
    for stretch in store.stretches:
        own = slice(max(first - stretch.start, 0), max(stop - stretch.start, 0))
        size += int(stretch.tables["length"][own].sum(dtype=np.int64))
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
    """In order, for the steps at the positions in ``window``.

    A line has the positions of its rows: one, or all of a layer's. ``source`` reads the same lines.
    """
    is_layer = np.array([len(members) > 1 for members in lines])

    def selector(stretch: Stretch) -> _Select:
        ids = np.array([_lowest_id(stretch, members) for members in lines], np.int64)
        return lambda body: PackedSummary(body).select(ids, is_layer)

    return _read(store, window, stat, level, source, selector)


def read_gradient_norms(store: Store, window: range, level: int, source: Source) -> Iterator[Range]:
    """The same for the one line of the total gradient norm."""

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
    return min((int(own) for own in stretch.ids[list(members)] if own >= 0), default=-1)


def _cover(
    store: Store, stretch: Stretch, first: int, stop: int, stat: str, top_level: int
) -> tuple[Entries, list[int], list[int]]:
    """The longest summaries that lie within these positions, with the positions of each."""
    known = store.catalog.summaries_of(stretch.attempt.key)
    is_inside = (known["first_step"] >= store.steps[first]) & (
        known["step"] <= store.steps[stop - 1]
    )
    code = summaries.STATS.index(stat) if stat in summaries.STATS else len(summaries.STATS)
    known = known[is_inside & (known["stat"] == code)]
    is_covered = np.zeros(len(store.steps), bool)
    chosen = []
    for level in range(top_level, -1, -1):
        own = known[known["level"] == level]
        starts = np.searchsorted(store.steps, own["first_step"]).tolist()
        stops = np.searchsorted(store.steps, own["step"], side="right").tolist()
        for place, (start, end) in enumerate(zip(starts, stops, strict=True)):
            if start < end and not is_covered[start:end].any():
                is_covered[start:end] = True
                chosen.append((start, end, own[place : place + 1]))
    chosen.sort(key=lambda item: item[0])
    return (
        entries.joined(entry for _, _, entry in chosen),
        [start for start, _, _ in chosen],
        [end for _, end, _ in chosen],
    )


def _from_tables(store: Store, first: int, stop: int, source: Source) -> Iterator[Range]:
    for start in range(first, stop, SPANS[0]):
        positions = np.arange(start, min(start + SPANS[0], stop))
        yield Range(start, Extremes.of(*source(positions), store.steps[positions]))
