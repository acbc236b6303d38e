"""What a rank knows of the layout so far, and what it has to measure to settle the rest."""

from __future__ import annotations

from collections.abc import Collection

from shardscope.core import kinds
from shardscope.core.grid import RankGrid
from shardscope.core.placement import PlacementHint

_COMPARED_STEPS = 2


class LayoutState:
    """The doubts about the layout. They only shrink: as the first steps pass, and once the ranks
    have compared those.
    """

    def __init__(
        self, grid: RankGrid, chunks: int, *, is_given: bool, needs_evidence: bool, is_open: bool
    ) -> None:
        self.is_given = is_given
        """Whether the user has described the layout."""
        self.needs_evidence = needs_evidence
        """Whether the ranks compare their first steps."""
        self.is_open = is_open
        """Whether that comparison may yet change the grid."""
        self.may_have_tp = grid.tp > 1 or is_open
        self.may_have_pp = grid.pp > 1 or is_open
        self._has_chunks = chunks > 1
        self._has_peers = grid.size > 1
        self._measured_steps = 0

    @property
    def is_comparing(self) -> bool:
        """Whether this is one of the first measured steps, which settle the placements."""
        return self.may_have_tp and self._measured_steps < _COMPARED_STEPS

    def note_measured_step(self) -> None:
        self._measured_steps += 1

    def compare_again(self) -> None:
        self._measured_steps = 0

    def note_grid(self, grid: RankGrid) -> None:
        self.is_open = False
        self.may_have_tp = grid.tp > 1
        self.may_have_pp = grid.pp > 1

    def needs_of_activation(self, hint: PlacementHint | None) -> tuple[bool, bool]:
        """Whether a tensor's values are needed, and its gradient, if only the other is logged."""
        is_checked = self.is_comparing and (hint is None or not hint.is_declared)
        return is_checked or (self.may_have_tp and hint is None), is_checked

    def kinds_needed_for(self, logged: Collection[str]) -> dict[str, set[str]]:
        """Map each logged kind to the kinds that have to be measured at the same steps.

        Placements are inherited from a tensor by its gradient, and from a weight by all that
        belongs to it. Ties between stages are told by a weight and its gradient. Only the weights
        show whether ranks mean the same expert by one number.
        """
        needed: dict[str, set[str]] = {kind: set() for kind in logged}
        for kind, others in needed.items():
            parent = kinds.parent(kind)
            if self.may_have_tp and parent is not None:
                others.add(parent)
            if (self.may_have_pp or self._has_chunks) and kinds.belongs_to_weight(kind):
                others.update([kinds.WEIGHT, kinds.WEIGHT_GRAD])
            if self._has_peers and kind == kinds.EXPERT_OUTPUT:
                others.add(kinds.WEIGHT)
            if self.is_comparing:
                others.update(logged, kinds.FLOWING, [kinds.WEIGHT, kinds.WEIGHT_GRAD])
        return needed
