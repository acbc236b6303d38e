"""Merge along the model axes: shards into tensors, and stages into one model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardscope.core import kinds
from shardscope.core import rows as roles
from shardscope.core import table as arithmetic
from shardscope.core.grid import REPLICATED_OVER_CP, Row
from shardscope.core.patterns import module_of
from shardscope.core.placement import Placement, Source
from shardscope.core.rows import Key, RowSpec
from shardscope.core.table import Floats, Ints, Mask, Table
from shardscope.merge.catalog import Catalog
from shardscope.merge.judge import Judge, Verdict
from shardscope.merge.ties import Ties, Weight
from shardscope_hooks import columns as c


@dataclass(frozen=True)
class Merged:
    """One step, at each level of merging."""

    specs: Sequence[RowSpec]
    verdicts: Sequence[Verdict | None]
    shards: Floats
    """``[tensor-parallel rank, spec]``, merged over the data axes."""
    parts: Floats
    """For each spec, merged over tensor-parallel ranks too."""
    ties: dict[Weight, Weight]
    row_of: Ints
    """For each spec, the row that it is part of, or -1."""
    rows: tuple[Row, ...]
    """The same object for as long as nothing about the rows changes."""
    table: Table
    """The one-process model's. A row that is left out is empty and marked as missed."""

    def why_left_out(self, row: int) -> str | None:
        for index in np.flatnonzero(self.row_of == row).tolist():
            if self.parts[index, arithmetic.MISSED]:
                return self.specs[index].reason or "a rank could not measure it"
            verdict = self.verdicts[index]
            if verdict is not None and verdict.placement is Placement.PARTIAL:
                return verdict.reason
        return None


class Merger:
    def __init__(self, catalog: Catalog, shown_kinds: Sequence[str]) -> None:
        self._catalog = catalog
        self._shown_kinds = shown_kinds
        self._judge = Judge(catalog)
        self._ties = Ties(catalog)
        self._over_cp: dict[Key, bool] = {}
        self._judged: object = None
        self._planned: tuple[object, ...] = ()
        self._rows: tuple[Row, ...] = ()
        self._shared: dict[tuple[int, ...], tuple[int, ...]] = {}

    def merge(self, rows: Floats, bins: Floats, *, one_replica: bool = False) -> Merged:
        """Merge the tables of the grid's lines. One replica's tables decide nothing."""
        shards = self._catalog.align(rows, bins)
        if not one_replica:
            self._judge.review(shards.rows)
            self._index_verdicts()
        parts = self._merge_shards(shards)
        self._count_once_over_cp(parts, decide=not one_replica)
        if not one_replica:
            self._ties.review(parts.rows)
            self._plan_rows()
        unknown = self._partial | (parts.rows[:, arithmetic.MISSED] > 0)
        if one_replica:
            unknown |= self._split_among_replicas
        return Merged(
            self._catalog.specs,
            self._judge.verdicts,
            shards.rows,
            parts.rows,
            self._ties.original,
            self._row_of,
            self._rows,
            self._merge_parts(parts, unknown),
        )

    def _index_verdicts(self) -> None:
        if self._judge.verdicts is not self._judged:
            self._judged = self._judge.verdicts
            placements = [verdict and verdict.placement for verdict in self._judge.verdicts]
            self._replicated = np.array([p is Placement.REPLICATED for p in placements], bool)
            self._partial = np.array([p is Placement.PARTIAL for p in placements], bool)

    def _merge_shards(self, shards: Table) -> Table:
        if len(shards.rows) == 1:
            return Table(shards.rows[0], shards.bins[0], shards.binned)
        # Of replicas, one that has gone non-finite is the one to show.
        merit = (shards.rows[..., c.COUNT] > 0) * (1 + arithmetic.is_nonfinite(shards.rows))
        ranks = np.arange(len(shards.rows))[:, None]
        spare = self._replicated & (ranks != merit.argmax(axis=0))
        rows = shards.rows.copy()
        arithmetic.discount(rows, spare)
        rows[spare, c.MAX : c.NEGMIN + 1] = -np.inf
        bins = np.where(spare[:, shards.binned, None], 0, shards.bins).sum(axis=0)
        return Table(arithmetic.merge(rows), bins, shards.binned)

    def _count_once_over_cp(self, parts: Table, decide: bool) -> None:
        """A table or a mask, unlike anything computed from tokens, may be whole on each rank."""
        cp, specs = self._catalog.layout.cp, self._catalog.specs
        if cp == 1:
            return
        if decide:
            rows = parts.rows
            telling = arithmetic.is_varied(rows) & ~arithmetic.is_nonfinite(rows)
            for index in np.flatnonzero(telling).tolist():
                spec = specs[index]
                if spec.role == roles.CONSTANT and spec.key not in self._over_cp:
                    is_repeated = bool(rows[index, arithmetic.IMBALANCE] == 0)
                    self._over_cp = {**self._over_cp, spec.key: is_repeated}
        repeated = np.zeros(len(specs), bool)
        repeated[[self._catalog.index[key] for key, yes in self._over_cp.items() if yes]] = True
        arithmetic.count_once(parts.rows, repeated, cp)
        parts.bins[repeated[parts.binned]] /= cp

    def _merge_parts(self, parts: Table, unknown: Mask) -> Table:
        shown, count = self._row_of >= 0, len(self._rows)
        rows = parts.rows.view()
        if count < len(rows) or unknown.any():
            rows = arithmetic.merge_groups(rows[shown], self._row_of[shown], count)
            rows[self._row_of[shown & unknown]] = arithmetic.all_missed(1, rows.shape[1]).rows
        owners = self._row_of[parts.binned]
        binned, which = np.unique(owners[owners >= 0], return_inverse=True)
        bins = np.zeros((len(binned), c.HISTOGRAM_WIDTH))
        np.add.at(bins, which, parts.bins[owners >= 0])
        # A histogram that could not be scaled on some rank lacks that rank's elements.
        finite = rows[binned, c.COUNT] - rows[binned, arithmetic.NONFINITE].sum(axis=1)
        complete = (rows[binned, c.COUNT] > 0) & (bins[:, : c.BIN_COUNT].sum(axis=1) == finite)
        rows.setflags(write=False)
        return Table(rows, bins[complete], binned[complete])

    def _plan_rows(self) -> None:
        """Work out which specs make up which of the one-process model's rows."""
        specs, verdicts, ties = self._catalog.specs, self._judge.verdicts, self._ties.original
        basis = (specs, verdicts, ties, self._over_cp)  # Each is replaced when it changes.
        if list(map(id, basis)) == list(map(id, self._planned)):
            return
        self._planned = basis
        members: dict[tuple[str, str], list[int]] = {}
        for index, name in enumerate(_public_names(specs, ties)):
            if name is not None and specs[index].kind in self._shown_kinds:
                members.setdefault((specs[index].kind, name), []).append(index)
        self._row_of = np.full(len(specs), -1)
        for number, indices in enumerate(members.values()):
            self._row_of[indices] = number
        rows = tuple(self._describe(*identity, indices) for identity, indices in members.items())
        if rows != self._rows:
            self._rows = rows
        self._split_among_replicas = np.array(
            [s.kind not in kinds.FLOWING and s.data_placement != "replicated" for s in specs], bool
        )

    def _describe(self, kind: str, name: str, indices: list[int]) -> Row:
        specs = [self._catalog.specs[index] for index in indices]
        verdicts = [v for index in indices if (v := self._judge.verdicts[index]) is not None]
        placements = dict.fromkeys(
            "assumed sharded" if verdict.assumed else verdict.placement.value
            for verdict in verdicts
        )
        stages = tuple(sorted({self._catalog.pipeline_rank[spec.stage] for spec in specs}))
        return Row(
            kind,
            name,
            specs[0].dtype,
            self._shared.setdefault(stages, stages),
            " in some calls, ".join(placements) + (" in others" if len(placements) > 1 else ""),
            Source(max(verdict.source for verdict in verdicts)).label if verdicts else "",
            REPLICATED_OVER_CP if self._over_cp.get(specs[0].key) else specs[0].data_placement,
        )


def _public_names(specs: Sequence[RowSpec], ties: dict[Weight, Weight]) -> list[str | None]:
    """Each spec's name in the one-process model, or None if another stage speaks for it."""
    last: dict[tuple[bool, str], tuple[bool, int]] = {}
    for spec in specs:
        if (spec.name, spec.stage) not in ties or spec.kind in kinds.FLOWING:
            standing = (spec.role != roles.PLACEHOLDER, spec.stage)
            owner = (spec.kind in kinds.FLOWING, module_of(spec.name))
            if spec.role != roles.ADDITIVE and spec.kind not in (kinds.INPUT, kinds.INPUT_GRAD):
                last[owner] = max(last.get(owner, standing), standing)

    def public(spec: RowSpec) -> str | None:
        flowing = spec.kind in kinds.FLOWING
        if spec.role == roles.ADDITIVE or spec.kind in (kinds.INPUT, kinds.INPUT_GRAD):
            return spec.name  # Only the first stage that has a module watches its input.
        if not flowing and (spec.name, spec.stage) in ties:
            return None
        if last[flowing, module_of(spec.name)][1] == spec.stage:
            return spec.name
        return None if flowing else f"{spec.name}@stage{spec.stage}"

    return [public(spec) for spec in specs]
