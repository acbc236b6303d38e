"""The list of rows that the ranks of one data group have agreed on."""

from __future__ import annotations

import zlib
from collections.abc import Sequence

import numpy as np

from shardscope.core import kinds
from shardscope.core import rows as specs_
from shardscope.core import table as arithmetic
from shardscope.core.placement import Copies
from shardscope.core.rows import Positions, RowSpec
from shardscope.core.table import Floats, Table
from shardscope.exchange.network import Network
from shardscope_hooks import columns as c

Change = tuple[int, RowSpec, Copies]
"""A new or changed row of this rank, by its local number."""


class Roster:
    """Ranks hold different rows: idle experts, late rows. The agreed list only ever grows."""

    def __init__(self, network: Network, cp: int) -> None:
        self._network = network
        self._cp = cp
        self.position = Positions()
        self._binned: list[int] = []
        self._places = np.zeros(0, np.int32)
        self.copies = np.zeros((0, len(Copies._fields)), np.int32)
        """By agreed position."""
        self._checked = np.zeros(0, np.int8)
        self.sizes = (0, 0)
        """The rows and histograms of the longest list of any group; tables are padded to it."""
        self.digest = 0
        """Equal on all ranks for as long as they have taken part in the same agreements."""

    def agree(self, changes: Sequence[Change]) -> list[list[RowSpec]] | None:
        """All ranks call this together. The logging rank gets each group's new specs."""
        network = self._network
        shared = network.data.share_bytes(specs_.encode(spec for _, spec, _ in changes))
        news = [spec for message in shared for spec in specs_.decode(message)]
        for spec in news:
            if self.position.add(spec.key) and spec.binned:
                self._binned.append(self.position[spec.key])
        sizes = network.model.maximum(np.array([len(self.position), len(self._binned)]))
        self.sizes = (int(sizes[0]), int(sizes[1]))
        self.digest = zlib.crc32(sizes.tobytes(), self.digest)
        self._note_own(changes)
        lines = network.model.gather_bytes(specs_.encode(news)) if network.leads_line else None
        return None if lines is None else [specs_.decode(line) for line in lines]

    def arrange(self, local: Table) -> Table:
        """This rank's table in the agreed order, marked so that copies are counted once."""
        rows = arithmetic.blank(self.sizes[0], local.rows.shape[1])
        rows[self._places[: len(local.rows)]] = local.rows
        binned = np.zeros(self.sizes[1], np.int64)
        binned[: len(self._binned)] = self._binned
        bins = np.zeros((self.sizes[1], c.HISTOGRAM_WIDTH))
        bins[np.searchsorted(self._binned, self._places[local.binned])] = local.bins

        number, total, _, spare, whole = self.copies.T
        held = rows[:, c.COUNT] > 0
        # Of whole copies, one that has gone non-finite is the one to show.
        urgent = arithmetic.is_nonfinite(rows) & (whole == 1)
        rows[:, arithmetic.PREFERENCE] = np.where(
            held & (spare == 0), urgent * total - number, -np.inf
        )
        rows[:, c.CHECKSUM] %= c.CHECKSUM_MODULUS
        rows[:, arithmetic.IMBALANCE] = np.where(held, self._imbalance(rows), 0)
        return Table(rows, bins, binned)

    def _imbalance(self, rows: Floats) -> Floats:
        """The first copy weighs as much as all the others, with the opposite sign."""
        number, total = self.copies[:, 0], self.copies[:, 1]
        over_cp = self._checked == _OVER_CP
        number = np.where(over_cp, self._network.data.index % self._cp, number)
        total = np.where(over_cp, self._cp, total)
        # Extremes are exact whatever the kernel, so they can stand in for a checksum.
        bits = np.ascontiguousarray(rows[:, c.MAX : c.NEGMIN + 1] + 0.0).view(np.uint32)
        mixed = (bits * np.array([1, 3, 5, 7], np.uint32)).sum(axis=1, dtype=np.uint32)
        mixed = np.where(over_cp, mixed ^ rows[:, c.SUM].copy().view(np.uint32)[1::2], mixed)
        mark = np.where(self._checked == _BY_CHECKSUM, rows[:, c.CHECKSUM], mixed)
        return np.asarray(mark * np.where(number == 0, 1 - total, 1) * (self._checked != _NOT))

    def _note_own(self, changes: Sequence[Change]) -> None:
        size = self.sizes[0]
        local_size = max([len(self._places), *(row + 1 for row, _, _ in changes)])
        self._places = np.pad(self._places, (0, local_size - len(self._places)))
        self.copies = np.pad(self.copies, ((0, size - len(self.copies)), (0, 0)))
        self._checked = np.pad(self._checked, (0, size - len(self._checked)))
        for row, spec, copies in changes:
            place = self._places[row] = self.position[spec.key]
            self.copies[place] = copies
            self._checked[place] = _CHECKS.get(spec.kind, _NOT)
            if spec.role == specs_.CONSTANT:
                self._checked[place] = _OVER_CP


_NOT, _BY_CHECKSUM, _BY_EXTREMES, _OVER_CP = range(4)
_CHECKS = {kinds.WEIGHT: _BY_CHECKSUM, kinds.WEIGHT_GRAD: _BY_EXTREMES}
