"""Infer the axes that no framework has shown, from the ranks' evidence."""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence, Stages
from shardscope.core.messages import name_ranks
from shardscope.layout import holdings

DataGroups = list[tuple[int, ...]]
"""The data-parallel groups of one pipeline rank, one for each tensor-parallel index."""
_MAX_SHARDS = 256
"""The most shards to look for. Each rank is compared with each, which must not cost ranks²."""


class Undecided(Exception):
    """The evidence fits no layout, or several. The message says what was seen."""


class CandidateLayout(NamedTuple):
    """A layout that is assumed, claimed or inferred."""

    grid: RankGrid
    stages: Stages
    is_ordered: bool = True
    """Whether the stages' order is known. Those told apart by names are in the order of ranks."""


class Pipeline(NamedTuple):
    """The stages that the tensors between the ranks show."""

    stages: Stages
    senders: dict[int, int]
    """The rank whose output each rank past the first stage was given."""


def follow_tensors(ranks: Mapping[int, RankEvidence]) -> Pipeline | None:
    """Order the chunks by whose output is whose input. None if that shows no pipeline."""
    # Ranks that have sent the same share one object, which is then one node of the graph.
    chunks: dict[int, ChunkEvidence] = {}
    makers: dict[Fingerprint, list[int]] = {}
    first_maker: dict[Fingerprint, int] = {}
    for rank in sorted(ranks):
        for chunk in ranks[rank].chunks:
            if id(chunk) not in chunks:
                chunks[id(chunk)] = chunk
                for tensor in chunk.sent:
                    makers.setdefault(tensor, []).append(id(chunk))
                    first_maker.setdefault(tensor, rank)
    # Tensors are nodes too, since thousands of ranks may send and receive the same.
    earlier: dict[int | Fingerprint, Sequence[int | Fingerprint]] = {}
    sender_of: dict[int, int] = {}
    for node, chunk in chunks.items():
        received = [tensor for tensor in chunk.received if tensor in makers]
        earlier[node] = received
        earlier.update((tensor, makers[tensor]) for tensor in received)
        if received:
            sender_of[node] = min(first_maker[tensor] for tensor in received)

    # A chunk's stage is the number of chunks on the longest path that leads to it.
    depth: dict[int | Fingerprint, int] = {}
    try:
        for item in graphlib.TopologicalSorter(earlier).static_order():
            before = max((depth[sender] for sender in earlier[item]), default=-1)
            depth[item] = before if isinstance(item, Fingerprint) else before + 1
    except graphlib.CycleError:
        return None
    stages: Stages = {}
    for rank, evidence in ranks.items():
        stages[rank] = tuple(depth[id(chunk)] for chunk in evidence.chunks)

    # In a pipeline, each stage is on one pipeline rank, and those have equally many ranks.
    holders = collections.Counter(stages.values())
    numbers = sorted(number for held in holders for number in held)
    if len(holders) < 2 or len(set(holders.values())) > 1 or numbers != list(range(len(numbers))):
        return None
    senders = {}
    for rank, evidence in ranks.items():
        node = id(evidence.chunks[stages[rank].index(min(stages[rank]))])
        if node in sender_of:
            senders[rank] = sender_of[node]
    return Pipeline(stages, senders)


class LayoutFinder:
    """Finds the stages, and then splits each one's ranks into data-parallel groups."""

    def __init__(
        self,
        ranks: Mapping[int, RankEvidence],
        pipeline: Pipeline | None,
        assumed: CandidateLayout,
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

    def find(self) -> CandidateLayout:
        stages, is_ordered = self._find_stages()
        by_stages: dict[tuple[int, ...], list[int]] = collections.defaultdict(list)
        for rank in sorted(self._ranks):
            by_stages[stages[rank]].append(rank)
        pipeline_ranks = [by_stages[held] for held in sorted(by_stages)]
        if "pp" in self._known_axes:
            assumed = self._assumed.grid
            pipeline_ranks = [assumed.ranks_at(index) for index in range(assumed.pp)]

        if "tp" in self._known_axes or "dp" in self._known_axes:
            split = [self._split_as_known(ranks) for ranks in pipeline_ranks]
        else:
            tp = max(map(self._tp_degree, pipeline_ranks))
            split = [self._split_by_inputs(ranks, tp) for ranks in pipeline_ranks]
        groups = tuple(group for stage_groups in split for group in stage_groups)
        if len(set(map(len, split))) > 1 or len(set(map(len, groups))) > 1:
            listing = "; ".join(map(name_ranks, pipeline_ranks))
            raise Undecided(f"the stages ({listing}) are not spread over their ranks alike")
        grid = RankGrid(len(split[0]), 1, len(groups[0]), len(split), groups)
        return CandidateLayout(grid, stages, is_ordered)

    def _find_stages(self) -> tuple[Stages, bool]:
        if "pp" in self._known_axes:
            return self._assumed.stages, True
        if self._pipeline is not None:
            return self._pipeline.stages, True
        groups = _group_by_names(self._ranks)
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
        """The number of ranks that hold different weights, or that work on one batch together."""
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
        if any(len(batch_ranks) % tp for batch_ranks in by_batch.values()):
            if len(ranks) % tp or not self._has_parallel_layers:
                raise Undecided(f"{name_ranks(ranks)} do not get their batches in groups of {tp}")
            by_batch = {0: list(ranks)}  # Each may have been given its own part of the sequence.

        groups: list[list[int]] = [[] for _ in range(tp)]
        for _, batch_ranks in sorted(by_batch.items()):
            replicas = len(batch_ranks) // tp  # Several, if replicas were given the same batch.
            for place, rank in enumerate(sorted(batch_ranks, key=class_of.__getitem__)):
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
        """Map each rank to the first that holds the same weights."""
        class_of: dict[int, int] = {}
        firsts: list[int] = []
        known: dict[int, int] = {}  # Ranks that have sent the same share one object.
        for rank in ranks:
            evidence = self._ranks[rank]
            if id(evidence.weights) not in known:
                alike = (n for n in firsts if holdings.have_equal_weights(self._ranks[n], evidence))
                known[id(evidence.weights)] = next(alike, rank)
            class_of[rank] = known[id(evidence.weights)]
            if class_of[rank] == rank:
                firsts.append(rank)
            if len(firsts) > _MAX_SHARDS:
                key = holdings.unequal_weights(self._ranks[firsts[0]], evidence)[0]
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
        """A sort key that orders the replicas of all stages alike."""
        return min(map(self._batch_of, ranks)), min(ranks)


def _group_by_names(ranks: Mapping[int, RankEvidence]) -> list[list[int]]:
    """Group the ranks that seem to hold the same stage, if perhaps with different experts."""
    groups: list[list[int]] = []
    for rank, evidence in sorted(ranks.items()):
        for group in groups:
            if _hold_one_stage(ranks[group[0]], evidence):
                group.append(rank)
                break
        else:
            groups.append([rank])
    return groups


def _hold_one_stage(one: RankEvidence, other: RankEvidence) -> bool:
    if one.weights is other.weights or (
        one.forward_groups and holdings.have_equal_inputs(one, other)
    ):
        return True
    if holdings.train_apart(one, other):  # Each may have built the whole model.
        return False
    if one.weights.keys() == other.weights.keys() or not (one.weights and other.weights):
        return True
    first_modules = {one.chunks[0].first_module, other.chunks[0].first_module}
    begin_alike = None in first_modules or len(first_modules) == 1
    return begin_alike and not one.weights.keys().isdisjoint(other.weights)
