"""Which pipeline stages each rank holds."""

from __future__ import annotations

import collections
import graphlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardscope.core.layout import Fingerprint, RankEvidence
from shardscope.layout.holdings import have_equal_inputs, train_apart

Stages = dict[int, tuple[int, ...]]
"""For each rank, the stage of each of its chunks."""
_Node = tuple[int, int]
"""A rank, and the index of one of its chunks."""


class Pipeline(NamedTuple):
    stages: Stages
    senders: dict[int, int]
    """For each rank past the first stage, one whose output it was given."""


def follow_tensors(ranks: Mapping[int, RankEvidence]) -> Pipeline | None:
    """A stage's input is the output of the one before. None if that shows no pipeline."""
    makers: dict[Fingerprint, list[_Node]] = collections.defaultdict(list)
    for rank, evidence in ranks.items():
        for index, chunk in enumerate(evidence.chunks):
            for tensor in chunk.sent:
                makers[tensor].append((rank, index))
    # Tensors are nodes of the graph too, since thousands of ranks may send and receive the same.
    earlier: dict[_Node | Fingerprint, Sequence[_Node | Fingerprint]] = {}
    for rank, evidence in ranks.items():
        for index, chunk in enumerate(evidence.chunks):
            received = [tensor for tensor in chunk.received if tensor in makers]
            earlier[rank, index] = received
            earlier.update((tensor, makers[tensor]) for tensor in received)

    depth: dict[_Node | Fingerprint, int] = {}
    try:
        for node in graphlib.TopologicalSorter(earlier).static_order():
            before = max((depth[sender] for sender in earlier[node]), default=-1)
            depth[node] = before if isinstance(node, Fingerprint) else before + 1
    except graphlib.CycleError:
        return None
    stages = {
        rank: tuple(depth[rank, index] for index in range(len(evidence.chunks)))
        for rank, evidence in ranks.items()
    }
    holders = collections.Counter(stages.values())
    numbers = sorted(number for own in holders for number in own)
    if len(holders) < 2 or len(set(holders.values())) > 1 or numbers != list(range(len(numbers))):
        return None
    first_maker = {tensor: min(nodes)[0] for tensor, nodes in makers.items()}
    senders = {}
    for rank, evidence in ranks.items():
        chunk = evidence.chunks[stages[rank].index(min(stages[rank]))]
        own = [first_maker[tensor] for tensor in chunk.received if tensor in first_maker]
        if own:
            senders[rank] = min(own)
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
