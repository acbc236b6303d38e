"""The one description of which rank is where."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from shardscope.core.messages import count_of
from shardscope.core.placement import Copies
from shardscope.core.records import Packed


@dataclass(frozen=True)
class RankGrid:
    """Ranks on a grid. Its model axes are pp and tp, and its data axes are dp and cp."""

    tp: int
    cp: int
    dp: int
    pp: int
    grid: Packed[tuple[tuple[int, ...], ...]]
    """Global ranks, as ``grid[model index][data index]``.

    The model index is ``pp_index * tp + tp_index``, and the data index is ``dp_index * cp +
    cp_index``. So each item is a data-parallel group.
    """

    @property
    def model_size(self) -> int:
        return self.tp * self.pp

    @property
    def data_size(self) -> int:
        return self.dp * self.cp

    @property
    def size(self) -> int:
        return self.model_size * self.data_size

    @property
    def logging_rank(self) -> int:
        return min(map(min, self.grid))

    def first_stage_of(self, rank: int) -> int:
        """The rank at which the pipeline of the given one begins."""
        view = self.locate(rank)
        return self.grid[view.model_index % self.tp][view.data_index]

    def locate(self, rank: int) -> RankView:
        for model_index, data_ranks in enumerate(self.grid):
            if rank in data_ranks:
                return RankView(self, rank, model_index, data_ranks.index(rank))
        raise ValueError(f"rank {rank} is not among the {self}")

    def locate_all(self, ranks: Iterable[int]) -> list[RankView]:
        """Locate many ranks in one pass over the grid."""
        wanted = set(ranks)
        views = []
        for model_index, data_ranks in enumerate(self.grid):
            for data_index, rank in enumerate(data_ranks):
                if rank in wanted:
                    views.append(RankView(self, rank, model_index, data_index))
        return views

    def ranks_at(self, pipeline_rank: int) -> list[int]:
        groups = self.grid[pipeline_rank * self.tp : (pipeline_rank + 1) * self.tp]
        return sorted(rank for group in groups for rank in group)

    def __str__(self) -> str:
        degrees = describe_degrees(tp=self.tp, cp=self.cp, dp=self.dp, pp=self.pp)
        ranks = count_of(self.size, "rank")
        return f"{ranks} as {degrees}" if degrees else ranks


@dataclass(frozen=True)
class RankView:
    """The grid as one rank sees it."""

    grid: RankGrid
    rank: int
    model_index: int
    data_index: int

    @property
    def pipeline_rank(self) -> int:
        return self.model_index // self.grid.tp

    @property
    def data_ranks(self) -> tuple[int, ...]:
        """This rank's data-parallel group, along dp and cp together."""
        return self.grid.grid[self.model_index]

    @property
    def tp_ranks(self) -> tuple[int, ...]:
        first = self.model_index - self.model_index % self.grid.tp
        groups = self.grid.grid[first : first + self.grid.tp]
        return tuple(group[self.data_index] for group in groups)

    def whole_copy(self) -> Copies:
        """This rank's copy of a piece that every rank of its data-parallel group holds."""
        return Copies(self.data_index, self.grid.data_size, min(self.data_ranks), is_whole=True)

    def copies_of_shard(self, sharded_over: Iterable[int]) -> Copies | None:
        """This rank's copy of a tensor that is split among the given ranks, and likewise in the
        rest of the data-parallel group. None if those ranks do not tile the group regularly.
        """
        holders = set(sharded_over)
        if len(holders) == 1:
            return self.whole_copy()
        indices = [index for index, rank in enumerate(self.data_ranks) if rank in holders]
        if len(indices) != len(holders):
            return None
        # The group is cut into blocks, in each of which ``stride`` copies are interleaved.
        stride = indices[1] - indices[0]
        block_size = stride * len(indices)
        block, offset = divmod(indices[0], block_size)
        is_even = indices == list(range(indices[0], indices[-1] + 1, stride))
        if not is_even or offset >= stride or self.grid.data_size % block_size:
            return None
        first_holder = self.data_ranks[self.data_index - indices[0]]
        return Copies(block * stride + offset, self.grid.data_size // len(indices), first_holder)


def describe_degrees(**degrees: int) -> str:
    return " x ".join(f"{axis}={degree}" for axis, degree in degrees.items() if degree > 1)
