"""What the hooks note in the first steps, beside their measurements."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from shardscope.adapters.groups import ModelCollectives
from shardscope.adapters.optimizers import OptimizerAdapter
from shardscope.capture.first_step import FirstStep
from shardscope.capture.rows import OwnRows


class EvidenceNotes:
    def __init__(
        self,
        first_step: FirstStep | None,
        rows: OwnRows,
        collectives: ModelCollectives,
        peers: Collection[int] | None,
    ) -> None:
        """``peers`` are the other tensor-parallel ranks, or None if any rank may be one."""
        self.first_step = first_step
        """Until the first update."""
        self.of_layout: FirstStep | None = None
        """The same from then on, until the ranks have compared theirs."""
        self.marks_collectives = peers is None or bool(peers)
        self._rows = rows
        self._collectives = collectives
        self._peers = peers
        self._latest: tuple[int, int] | None = None
        """The row of the latest tensor of a forward pass, and the collectives until then."""

    def note_tensor(self, row: int) -> None:
        """Mark the row of the tensor before this one, if the model has communicated since."""
        count = 0
        for ranks, own in self._collectives.by_group().items():
            if self._peers is None or any(rank in self._peers for rank in ranks):
                count += own
        if self._latest is not None and self._latest[0] >= 0 and self._latest[1] != count:
            self._rows.mark_collective_after(self._latest[0])
        self._latest = (row, count)

    def note_backward(self) -> None:
        if self.marks_collectives:
            self.note_tensor(-1)
        if self.first_step is not None:
            self.first_step.end_passes()

    def note_backward_end(self) -> None:
        if self.first_step is not None:
            self.first_step.take_own_gradients()

    def note_update(self, optimizers: Sequence[OptimizerAdapter]) -> None:
        self._latest = None
        if self.first_step is not None:
            self.of_layout, self.first_step = self.first_step, None
            self.of_layout.take_weights(optimizers)
