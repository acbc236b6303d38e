"""Decide each row's tensor-parallel placement, by comparison where nobody has a claim."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from shardscope.core import kinds
from shardscope.core import table as arithmetic
from shardscope.core.placement import Placement, PlacementHint, Source
from shardscope.core.rows import Key, RowSpec
from shardscope.core.table import Floats, Mask
from shardscope.merge.catalog import Catalog
from shardscope_hooks import columns as c

_EQUAL = 1e-6  # Replicas may have been summed by different kernels.
# Replicas may have been computed by kernels that do not repeat, and differ in the last place.
_ALIKE = {"float64": 1e-5, "float32": 1e-5, "float16": 2**-10}
_ALIKE_OTHERWISE = 2**-7


class Verdict(NamedTuple):
    placement: Placement
    source: Source
    settled: bool = True
    reason: str = "it is a partial sum, whose max, min and norm say nothing about the whole sum's"
    """Why it is left out, if it is partial."""

    @property
    def assumed(self) -> bool:
        return self.source is Source.COMPARISON and self.placement is Placement.SHARDED


_UNEQUAL_WHOLES = Verdict(
    Placement.PARTIAL,
    Source.COMPARISON,
    reason="it differs between tensor-parallel ranks but cannot be a shard, like a partial sum",
)
_UNEQUAL_REPLICAS = Verdict(
    Placement.PARTIAL,
    Source.COMPARISON,
    settled=False,
    reason="it should be replicated but differs between tensor-parallel ranks, like a partial sum",
)


class Judge:
    """Keeps a decision once there is evidence, so that drifting replicas stay replicas."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._specs: list[RowSpec] = []
        self._compared: dict[Key, Verdict] = {}
        self._open: list[int] = []
        self.verdicts: list[Verdict | None] = []
        """For each row of the catalog. A new list whenever anything changes."""

    def review(self, rows: Floats) -> None:
        """Weigh one step's rows, given as ``[tensor-parallel rank, row]``."""
        specs = self._catalog.specs
        if specs is not self._specs:
            before = {spec.key: v for spec, v in zip(self._specs, self.verdicts, strict=True)}
            claims = {spec.key: spec.claim for spec in self._specs}
            self._specs = specs
            self.verdicts = [before.get(spec.key) for spec in specs]
            unchanged = all(claims.get(spec.key, spec.claim) == spec.claim for spec in specs)
            self._open = [
                index
                for index, verdict in enumerate(self.verdicts)
                if len(rows) > 1 and not (unchanged and verdict and verdict.settled)
            ]
        if not self._open:
            return
        evidence = _Evidence(rows[:, self._open], [specs[index].dtype for index in self._open])
        verdicts = list(self.verdicts)
        for place, index in enumerate(self._open):  # A tensor comes before what derives from it.
            if evidence.seen[place] or verdicts[index] is None:
                verdicts[index] = self._decide(specs[index], verdicts, evidence, place)
        self._open = [i for i in self._open if not ((v := verdicts[i]) and v.settled)]
        if verdicts != self.verdicts:
            self.verdicts = verdicts

    def _decide(
        self, spec: RowSpec, verdicts: list[Verdict | None], evidence: _Evidence, place: int
    ) -> Verdict | None:
        claim = spec.claim
        parent = self._catalog.index.get(spec.parent_key) if spec.parent_key else None
        if claim is None and parent is not None:
            inherited = verdicts[parent]
            if inherited and (inherited.settled or self._specs[parent].claim):
                claim = PlacementHint(inherited.placement, inherited.source).inherited_by(spec.kind)
        if claim is None:
            return self._compare(spec, evidence, place, may_settle=parent is None)
        doubtful = spec.kind in (*kinds.FLOWING, kinds.WEIGHT_GRAD) and claim.source > Source.USER
        if claim.placement is Placement.REPLICATED and doubtful:
            # A replicated tensor's gradient is partial if its all-reduce comes later, or never.
            if evidence.finite[place] and not evidence.alike[place]:
                return _UNEQUAL_REPLICAS
            return Verdict(*claim, settled=bool(evidence.finite[place] and evidence.varied[place]))
        return Verdict(*claim)

    def _compare(
        self, spec: RowSpec, evidence: _Evidence, place: int, may_settle: bool
    ) -> Verdict | None:
        if spec.key in self._compared:
            return self._compared[spec.key]
        if not evidence.seen[place]:
            return None
        settled = bool(may_settle and evidence.everywhere[place])
        if evidence.equal[place]:
            settled &= bool(evidence.varied[place])
            verdict = Verdict(Placement.REPLICATED, Source.COMPARISON, settled)
        else:
            settled &= bool(evidence.finite[place])
            verdict = Verdict(Placement.SHARDED, Source.COMPARISON, settled)
            if spec.unsplit and evidence.everywhere[place]:
                verdict = _UNEQUAL_WHOLES._replace(settled=settled)
        if settled:
            self._compared[spec.key] = verdict
        return verdict


class _Evidence:
    """What comparing some rows across the tensor-parallel ranks shows."""

    def __init__(self, rows: Floats, dtypes: list[str]) -> None:
        held = rows[..., c.COUNT] > 0
        whole = ~rows[..., arithmetic.MISSED].any(axis=0)
        self.seen = np.asarray(held.any(axis=0) & whole)
        self.everywhere = np.asarray(held.all(axis=0))
        self.finite = ~np.asarray(arithmetic.is_nonfinite(rows).any(axis=0))
        self.varied = np.asarray(arithmetic.is_varied(rows).any(axis=0))
        first = rows[held.argmax(axis=0), np.arange(rows.shape[1])]
        exact = [c.COUNT, c.NANS, c.POSINFS, c.NEGINFS, c.MAX, c.NEGMIN]
        same = (rows[..., exact] == first[..., exact]).all(axis=-1)
        self.equal = (same & close(rows, first, _EQUAL)).all(axis=0)
        tolerances = np.array([_ALIKE.get(dtype, _ALIKE_OTHERWISE) for dtype in dtypes])
        self.alike = np.asarray((~held | close(rows, first, tolerances)).all(axis=0))


def close(one: Floats, other: Floats, tolerance: float | Floats) -> Mask:
    """Whether rows have the same count, and statistics that agree relative to their scale."""
    with np.errstate(all="ignore"):
        size = np.maximum(other[..., c.MAX], other[..., c.NEGMIN])
        squares = other[..., c.SQUARES]
        scales: dict[int, Floats | float] = {
            c.COUNT: 0.0,
            c.SUM: np.sqrt(squares * other[..., c.COUNT]),
            c.SQUARES: 2 * squares,
            c.MAX: size,
            c.NEGMIN: size,
        }
        agree = [
            (one[..., column] == other[..., column])
            | (abs(one[..., column] - other[..., column]) <= tolerance * scale)
            for column, scale in scales.items()
        ]
    return np.asarray(np.all(agree, axis=0))
