"""Find weights that several pipeline stages hold a copy of, such as a tied embedding."""

from __future__ import annotations

from shardscope.core import kinds
from shardscope.core import rows as roles
from shardscope.core import table as arithmetic
from shardscope.core.rows import RowSpec
from shardscope.core.table import Floats
from shardscope.merge.catalog import Catalog
from shardscope.merge.judge import close
from shardscope_hooks import columns as c

Weight = tuple[str, int]
"""Name and stage."""


class Ties:
    """Equal values are not enough, since stages are often built from the same seed. Copies of one
    weight also get equal gradients. Without gradients, it takes equal values and the same name.
    """

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._specs: list[RowSpec] = []
        self._decided: set[Weight] = set()
        self._pending = False
        self.original: dict[Weight, Weight] = {}
        """For each copy, the first of its kind. A new dict whenever anything changes."""

    def review(self, rows: Floats) -> None:
        """Weigh one step's rows, merged over all axes but the pipeline."""
        specs = self._catalog.specs
        if len(self._catalog.pipeline_rank) < 2 or (specs is self._specs and not self._pending):
            return
        self._specs, self._pending = specs, False
        original = dict(self.original)
        first_named: dict[str, Weight] = {}
        lookalikes: dict[tuple[float, ...], list[int]] = {}
        for index, spec in enumerate(specs):
            if spec.kind != kinds.WEIGHT:
                break
            weight = (spec.name, spec.stage)
            first = first_named.setdefault(spec.name, weight)
            earlier = lookalikes.setdefault(tuple(rows[index, [c.COUNT, c.MAX, c.NEGMIN]]), [])
            if spec.role == roles.TIED and first != weight:
                original[weight] = first
            elif weight not in self._decided and rows[index, c.COUNT]:
                self._decide(index, earlier, rows, original)
            if weight not in original:
                earlier.append(index)
        if original != self.original:
            self.original = original

    def _decide(
        self, index: int, earlier: list[int], rows: Floats, original: dict[Weight, Weight]
    ) -> None:
        spec, certain = self._specs[index], True
        weight = (spec.name, spec.stage)
        original.pop(weight, None)
        for number in earlier:
            other = self._specs[number]
            if other.stage == spec.stage or not close(rows[index], rows[number], 1e-6):
                continue
            tied = self._gradients_agree(spec, other, rows)
            if tied and not arithmetic.is_varied(rows[index]):
                tied = None  # Biases of residual branches that start at zero are alike at first.
            if tied is None:  # For example, after an overflow.
                tied, certain = spec.name == other.name, False
            if tied:
                original[weight] = (other.name, other.stage)
                break
        if certain:
            self._decided.add(weight)
        self._pending |= not certain

    def _gradients_agree(self, one: RowSpec, other: RowSpec, rows: Floats) -> bool | None:
        keys = [(kinds.WEIGHT_GRAD, spec.name, spec.stage, 0) for spec in (one, other)]
        places = [place for key in keys if (place := self._catalog.index.get(key)) is not None]
        if len(places) < 2:
            return None
        pair = rows[places]
        if arithmetic.is_nonfinite(pair).any() or not pair[:, c.SQUARES].all():
            return None
        if not close(pair[0], pair[1], 1e-6):
            return False
        return True if arithmetic.is_varied(pair).all() else None
