"""Which pipeline stages each rank holds."""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence
from shardscope.layout.holdings import have_equal_inputs, train_apart

Stages = dict[int, tuple[int, ...]]
"""For each rank, the stage of each of its chunks."""


class Pipeline(NamedTuple):
    stages: Stages
    senders: dict[int, int]
    """For each rank past the first stage, one whose output it was given."""


def follow_tensors(ranks: Mapping[int, RankEvidence]) -> Pipeline | None:
    """A stage's input is the output of the one before. None if that shows no pipeline."""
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

    depth: dict[int | Fingerprint, int] = {}
    try:
        for item in graphlib.TopologicalSorter(earlier).static_order():
            before = max((depth[sender] for sender in earlier[item]), default=-1)
            depth[item] = before if isinstance(item, Fingerprint) else before + 1
    except graphlib.CycleError:
        return None
    stages = {rank: tuple(depth[id(chunk)] for chunk in own.chunks) for rank, own in ranks.items()}
    holders = collections.Counter(stages.values())
    numbers = sorted(number for own in holders for number in own)
    if len(holders) < 2 or len(set(holders.values())) > 1 or numbers != list(range(len(numbers))):
        return None
    senders = {}
    for rank, evidence in ranks.items():
        node = id(evidence.chunks[stages[rank].index(min(stages[rank]))])
        if node in sender_of:
            senders[rank] = sender_of[node]
    return Pipeline(stages, senders)


def group_by_names(ranks: Mapping[int, RankEvidence]) -> list[list[int]]:
    """The ranks that seem to hold the same stage, if perhaps with different experts."""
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
    if one.weights is other.weights or (one.forward_groups and have_equal_inputs(one, other)):
        return True
    if train_apart(one, other):  # Each may have built the whole model.
        return False
    if one.weights.keys() == other.weights.keys() or not (one.weights and other.weights):
        return True
    first_modules = {own.chunks[0].first_module for own in (one, other)}
    begin_alike = None in first_modules or len(first_modules) == 1
    return begin_alike and not one.weights.keys().isdisjoint(other.weights)
