"""Two ways to merge tables along the data axes and bring them to the logging rank."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from shardscope.core import table as arithmetic
from shardscope.core.table import Floats, Ints, Table
from shardscope.exchange.network import Network
from shardscope_hooks import columns as c

GATHER_LIMIT = 4 << 20
"""Bytes into one rank up to which to gather. It lies between the two measured crossovers: a gather
takes more of the receiver's processor from about 1 MB, but finishes sooner until about 25 MB."""


class Lines(NamedTuple):
    """For each line of the grid, a table that is merged over the data axes."""

    rows: Floats
    bins: Floats


class Arrival(NamedTuple):
    """What the logging rank gets."""

    lines: Lines
    replicas: list[Lines]
    """The same for each data-parallel replica alone, if asked for."""


Algorithm = Callable[[Network, Table, int], Arrival | None]
"""All ranks call it together, with the number of replicas to keep apart, or 0."""


def choose(network: Network, table: Table, replicas: int) -> Algorithm:
    """The same on all ranks, since their tables are of one size."""
    size = network.data.size
    small = (size - 1) * (table.rows.nbytes + table.bins.nbytes) <= GATHER_LIMIT
    return by_gather if replicas or small else by_all_reduce


def by_gather(network: Network, table: Table, replicas: int) -> Arrival | None:
    """Each data group's leader receives every table of its group, and merges them."""
    stack = network.data.gather(_pack(table.rows, table.bins))
    if stack is None:
        return None
    rows, bins = _unpack(stack, table)
    groups = [(rows, bins)]
    if replicas:
        groups += zip(np.split(rows, replicas), np.split(bins, replicas), strict=True)
    merged = [_pack(*_merge_copies(*group, table.binned)) for group in groups]
    return _to_logging_rank(network, np.stack(merged), table)


def by_all_reduce(network: Network, table: Table, replicas: int) -> Arrival | None:
    """MAX, then SUM. No rank receives more as replicas are added."""
    assert not replicas
    extremes = network.data.maximum(arithmetic.extremes_of(table.rows))
    summands = _counted(table.rows, table.bins, table.binned, extremes)
    sums, bins = _unpack(network.data.total(_pack(*summands)), table)
    if not network.leads_line:
        return None
    merged = _pack(arithmetic.with_extremes(sums, extremes), bins)
    return _to_logging_rank(network, merged[None], table)


def _merge_copies(rows: Floats, bins: Floats, binned: Ints) -> tuple[Floats, Floats]:
    extremes = arithmetic.extremes_of(rows).max(axis=0)
    rows, bins = _counted(rows, bins, binned, extremes)
    with np.errstate(over="ignore", invalid="ignore"):
        return arithmetic.with_extremes(rows.sum(axis=0), extremes), bins.sum(axis=0)


def _counted(rows: Floats, bins: Floats, binned: Ints, extremes: Floats) -> tuple[Floats, Floats]:
    """What these tables add to the sums: nothing, for a copy that another rank's outranks."""
    preference = rows[..., arithmetic.PREFERENCE]
    best = extremes[..., arithmetic.PREFERENCE - arithmetic.EXTREMES.start]
    spare = (preference < best) | np.isneginf(preference)
    summands = arithmetic.summands(rows, extremes)
    arithmetic.discount(summands, spare)
    return summands, np.where(spare[..., binned, None], 0.0, bins)


def _to_logging_rank(network: Network, tables: Floats, like: Table) -> Arrival | None:
    stack = network.model.gather(tables)
    if stack is None:
        return None
    lines = [Lines(*_unpack(stack[:, index], like)) for index in range(len(tables))]
    return Arrival(lines[0], lines[1:])


def _pack(rows: Floats, bins: Floats) -> Floats:
    return np.concatenate([rows.ravel(), bins.ravel()]) if len(bins) else rows.ravel()


def _unpack(flat: Floats, like: Table) -> tuple[Floats, Floats]:
    outer, cut = flat.shape[:-1], like.rows.size
    return (
        flat[..., :cut].reshape(*outer, *like.rows.shape),
        flat[..., cut:].reshape(*outer, len(like.bins), c.HISTOGRAM_WIDTH),
    )
