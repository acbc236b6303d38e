"""Work out the axes that no framework has shown."""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardscope.core.grid import RankGrid
from shardscope.core.layout import RankEvidence
from shardscope.core.messages import name_ranks
from shardscope.layout import holdings
from shardscope.layout.pipeline import Pipeline, Stages, group_by_names

DataGroups = list[tuple[int, ...]]
"""Those of one pipeline rank, one for each tensor-parallel index."""
_MAX_SHARDS = 256
"""Each rank is compared with one that holds each shard, which must not take ranks² comparisons."""


class Undecided(Exception):
    """The evidence fits no layout, or several. The message says what was seen."""


class Found(NamedTuple):
    grid: RankGrid
    stages: Stages
    is_ordered: bool = True
    """If not, the stages were told apart by their names, and are merely in the order of ranks."""


class LayoutFinder:
    def __init__(
        self,
        ranks: Mapping[int, RankEvidence],
        pipeline: Pipeline | None,
        assumed: Found,
        known_axes: Collection[str],
        has_parallel_layers: bool,
    ) -> None:
        """``assumed`` is right about the ``known_axes``."""
        self._ranks = ranks
        self._assumed = assumed
        self._known_axes = known_axes
        self._has_parallel_layers = has_parallel_layers
        self._pipeline = pipeline
        self._batches: dict[int, int] = {}
        self._first_with_inputs = {
            ranks[rank].chunks[0].inputs: rank for rank in sorted(ranks, reverse=True)
        }

    def find(self) -> Found:
        stages, is_ordered = self._find_stages()
        by_stages: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        for rank in sorted(self._ranks):
            by_stages[stages[rank]].append(rank)
        pipeline_ranks = [by_stages[own] for own in sorted(by_stages)]
        if "pp" in self._known_axes:
            assumed = self._assumed.grid
            pipeline_ranks = [assumed.ranks_at(index) for index in range(assumed.pp)]

        if "tp" in self._known_axes or "dp" in self._known_axes:
            split = [self._split_as_known(ranks) for ranks in pipeline_ranks]
        else:
            tp = max(map(self._tp_degree, pipeline_ranks))
            split = [self._split_by_inputs(ranks, tp) for ranks in pipeline_ranks]
        groups = tuple(group for own in split for group in own)
        if len({len(own) for own in split}) > 1 or len(set(map(len, groups))) > 1:
            listing = "; ".join(map(name_ranks, pipeline_ranks))
            raise Undecided(f"the stages ({listing}) are not spread over their ranks alike")
        grid = RankGrid(len(split[0]), 1, len(groups[0]), len(split), groups)
        return Found(grid, stages, is_ordered)

    def _find_stages(self) -> tuple[Stages, bool]:
        if "pp" in self._known_axes:
            return self._assumed.stages, True
        if self._pipeline is not None:
            return self._pipeline.stages, True
        groups = group_by_names(self._ranks)
        stages = {}
        for index, ranks in enumerate(groups):
            for rank in ranks:
                chunks = range(len(self._ranks[rank].chunks))
                stages[rank] = tuple(chunk * len(groups) + index for chunk in chunks)
        return stages, len(groups) == 1

    def _split_as_known(self, ranks: Sequence[int]) -> DataGroups:
        views = self._assumed.grid.locate_all(ranks)
        if "dp" not in self._known_axes:
            peers = sorted({view.tp_ranks for view in views}, key=self._batch_order)
            groups = list(zip(*peers, strict=True))
        else:
            model_indices = sorted({view.model_index for view in views})
            groups = [self._assumed.grid.grid[index] for index in model_indices]
            if "tp" not in self._known_axes:
                groups.sort()
                for group in groups[1:]:
                    self._require_peer(groups[0][0], group)
        if sorted(rank for group in groups for rank in group) != list(ranks):
            raise Undecided(f"the model's own groups reach beyond the stage on {name_ranks(ranks)}")
        return groups

    def _tp_degree(self, ranks: Sequence[int]) -> int:
        """As many as hold different weights, or as work on one batch together."""
        degree = len(set(self._classes(ranks).values()))
        first = self._ranks[ranks[0]]
        if first.chunks[0].inputs is None:
            return degree
        batch = self._batch_of(ranks[0])
        with_batch = {rank for rank in ranks if self._batch_of(rank) == batch}
        sizes = [len(group) for group in first.forward_groups if with_batch.issuperset(group)]
        if degree > 1 and not sizes:
            sizes = [len(with_batch)]
        return max([degree, *sizes])

    def _split_by_inputs(self, ranks: Sequence[int], tp: int) -> DataGroups:
        if tp == 1:
            return [tuple(sorted(ranks, key=lambda rank: self._batch_order([rank])))]
        class_of = self._classes(ranks)
        for first in set(class_of.values()) - {ranks[0]}:
            self._require_peer(ranks[0], [rank for rank in ranks if class_of[rank] == first])
        by_batch: dict[int, list[int]] = collections.defaultdict(list)
        for rank in ranks:
            by_batch[self._batch_of(rank)].append(rank)
        if any(len(own) % tp for own in by_batch.values()):
            if len(ranks) % tp or not self._has_parallel_layers:
                raise Undecided(f"{name_ranks(ranks)} do not get their batches in groups of {tp}")
            by_batch = {0: list(ranks)}  # Each may have been given its own part of the sequence.

        groups: list[list[int]] = [[] for _ in range(tp)]
        for _, own in sorted(by_batch.items()):
            replicas = len(own) // tp  # Several, if replicas were given the same batch.
            for place, rank in enumerate(sorted(own, key=class_of.__getitem__)):
                groups[place // replicas].append(rank)
        return list(map(tuple, groups))

    def _require_peer(self, rank: int, candidates: Sequence[int]) -> None:
        """Raise unless one of the candidates holds another part of the same model as the rank."""
        if any(self._are_peers(rank, other) for other in candidates):
            return
        pair = name_ranks([rank, candidates[0]])
        unequal = holdings.unequal_weights(self._ranks[rank], self._ranks[candidates[0]])
        if not unequal:
            raise Undecided(f"{pair} hold the same weights, but are not in one data-parallel group")
        raise Undecided(
            f"{pair} hold different values of {holdings.name_of(unequal[0])}, but do not seem to"
            " work on one batch together"
        )

    def _are_peers(self, rank: int, other: int) -> bool:
        ours, theirs = self._ranks[rank], self._ranks[other]
        is_seen = ours.chunks[0].inputs is not None
        has_one_batch = is_seen and self._batch_of(rank) == self._batch_of(other)
        if holdings.communicates_with(ours, other):
            return has_one_batch or self._has_parallel_layers
        unequal = holdings.unequal_weights(ours, theirs)
        if not unequal or holdings.have_equal_gradients(ours, theirs):
            return False  # They may be replicas that were seeded differently.
        # Models that were seeded differently have no weight in common, but a lone layer has none
        # to show.
        is_lone_layer = len({key.rpartition(".")[0] for key in unequal}) == 1
        shares_a_weight = any(
            weight.values.is_varied and key in theirs.weights and key not in unequal
            for key, weight in ours.weights.items()
        )
        return self._has_parallel_layers or (has_one_batch and (is_lone_layer or shares_a_weight))

    def _classes(self, ranks: Sequence[int]) -> dict[int, int]:
        """For each rank, the first that holds the same weights."""
        class_of: dict[int, int] = {}
        firsts: list[int] = []
        known: dict[int, int] = {}  # Ranks that have sent the same share one object.
        for rank in ranks:
            own = self._ranks[rank]
            if id(own.weights) not in known:
                alike = (n for n in firsts if holdings.have_equal_weights(self._ranks[n], own))
                known[id(own.weights)] = next(alike, rank)
            class_of[rank] = known[id(own.weights)]
            if class_of[rank] == rank:
                firsts.append(rank)
            if len(firsts) > _MAX_SHARDS:
                key = holdings.unequal_weights(self._ranks[firsts[0]], own)[0]
                raise Undecided(
                    f"{name_ranks(firsts)} all hold different weights, such as"
                    f" {holdings.name_of(key)}, which is more than tensor parallelism explains"
                )
        return class_of

    def _batch_of(self, rank: int) -> int:
        """The first rank that was given the batch that this one works on."""
        if rank not in self._batches:
            if self._pipeline is not None and rank in self._pipeline.senders:
                self._batches[rank] = self._batch_of(self._pipeline.senders[rank])
            else:
                self._batches[rank] = self._first_with_inputs[self._ranks[rank].chunks[0].inputs]
        return self._batches[rank]

    def _batch_order(self, ranks: Sequence[int]) -> tuple[int, int]:
        """Sorts the replicas of all stages alike."""
        return min(map(self._batch_of, ranks)), min(ranks)
