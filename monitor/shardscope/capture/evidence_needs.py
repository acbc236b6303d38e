"""What has to be measured beyond the user's kinds, so that the ranks can be compared."""

from __future__ import annotations

from collections.abc import Collection

from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.placement import PlacementHint

_EARLY_STEPS = 2


class EvidenceNeeds:
    """They only ever shrink: as the first steps pass, and once the layout is known."""

    def __init__(self, grid: RankGrid, chunks: int, *, of_layout: bool, is_open: bool) -> None:
        """``of_layout`` if the ranks compare their first steps, ``is_open`` if that may change
        the grid.
        """
        self.of_layout = of_layout
        self.is_open = is_open
        self.may_have_tp = grid.tp > 1 or is_open
        self._has_chunks = chunks > 1
        self._may_have_stages = self._has_chunks or grid.pp > 1 or is_open
        self._measured_steps = 0

    @property
    def is_comparing(self) -> bool:
        """Whether this is one of the first measured steps, which settle the placements."""
        return self.may_have_tp and self._measured_steps < _EARLY_STEPS

    def note_measured_step(self) -> None:
        self._measured_steps += 1

    def note_grid(self, grid: RankGrid) -> None:
        self.is_open = False
        self.may_have_tp = grid.tp > 1
        self._may_have_stages = self._has_chunks or grid.pp > 1

    def of_flowing_tensor(self, hint: PlacementHint | None) -> tuple[bool, bool]:
        """Whether its values are needed, and its gradient, if the user wants only the other."""
        is_checked = self.is_comparing and (hint is None or not hint.is_declared)
        return is_checked or (self.may_have_tp and hint is None), is_checked

    def kinds_needed_for(self, wanted: Collection[str]) -> dict[str, set[str]]:
        """For each wanted kind, those that have to be measured at the same steps.

        Placements are inherited from a tensor by its gradient, and from a weight by all that
        belongs to it. Ties between stages are told by a weight and its gradient.
        """
        needed: dict[str, set[str]] = {kind: set() for kind in wanted}
        for kind, others in needed.items():
            parent = kinds.parent(kind)
            if self.may_have_tp and parent is not None:
                others.add(parent)
            if self._may_have_stages and kinds.belongs_to_weight(kind):
                others.update([kinds.WEIGHT, kinds.WEIGHT_GRAD])
            if self.is_comparing:
                others.update(wanted, kinds.FLOWING, [kinds.WEIGHT, kinds.WEIGHT_GRAD])
        return needed
