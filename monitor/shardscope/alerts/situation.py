"""What a built-in rule gets to look at."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from shardscope.core.report import Alert
from shardscope.core.rows import Key, RowSpec
from shardscope.core.table import Floats, Ints
from shardscope.merge.catalog import Catalog
from shardscope.merge.merger import Merged


@dataclass
class Situation:
    step: int
    skips_overflows: bool
    merged: Merged
    catalog: Catalog
    inquire: Callable[[Sequence[Key]], Floats]
    """Fetches rows from every rank, which is done only when something is wrong."""
    alerts: list[Alert] = field(default_factory=list)
    """What earlier rules have raised at this step."""
    was_nonfinite: bool = False
    """Whether the previous measured step had a NaN or an infinity that nothing dealt with."""

    @functools.cached_property
    def ranks(self) -> Ints:
        """Global ranks, in the shape of an inquiry's answer."""
        return np.array(self.catalog.layout.grid)

    def name_of(self, index: int) -> str:
        """The name under which a spec is logged."""
        row = self.merged.row_of[index]
        return self.merged.rows[row].name if row >= 0 else self.merged.specs[index].name


class ByKey:
    """Per-row state that follows its rows when the catalog grows and is reordered."""

    def __init__(self, blank: npt.NDArray[Any]) -> None:
        self._blank = blank
        self._specs: Sequence[RowSpec] = ()
        self._values = np.zeros((0, *blank.shape), blank.dtype)

    def aligned(self, catalog: Catalog) -> npt.NDArray[Any]:
        """The state, to be changed in place, in the order of the catalog."""
        if catalog.specs is not self._specs:
            values = np.repeat(self._blank[None], len(catalog.specs), axis=0)
            values[[catalog.index[spec.key] for spec in self._specs]] = self._values
            self._specs, self._values = catalog.specs, values
        return self._values
