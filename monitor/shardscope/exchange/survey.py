"""Bring every rank's evidence of the layout to the logging rank, and its decision back."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardscope.core import records
from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkEvidence, ChunkNames, RankEvidence, WeightEvidence
from shardscope.core.records import Packed, Shared
from shardscope.exchange.channel import join_messages, split_messages
from shardscope.exchange.network import Network
from shardscope.layout.review import ReviewResult

_Weights = dict[str, WeightEvidence]


class _SentEvidence(NamedTuple):
    """A :class:`RankEvidence` on its way. Its weights travel apart, once for all replicas."""

    rank: int
    weights_digest: str
    chunks: Sequence[Shared[ChunkEvidence]]
    forward_groups: Sequence[Packed[tuple[int, ...]]]


class LayoutUpdate(NamedTuple):
    """What the logging rank tells all ranks, once it has reviewed their evidence."""

    grid: RankGrid
    stages: Sequence[tuple[int, ...]]
    """The stages of each model index."""
    chunks: Mapping[int, ChunkNames]
    """Where each stage lies in the whole model. It is empty if the assumed layout stands."""

    def chunks_at(self, model_index: int) -> list[ChunkNames]:
        return [self.chunks[stage] for stage in self.stages[model_index]] if self.chunks else []


def gather_evidence(network: Network, evidence: RankEvidence) -> dict[int, RankEvidence] | None:
    """Collect every rank's evidence on the logging rank. All ranks call this together."""
    weights = records.encode(dict(evidence.weights), _Weights)
    sent = _SentEvidence(
        network.view.rank,
        _digest(weights),
        evidence.chunks,
        evidence.forward_groups,
    )
    distinct_weights = network.data.gather_distinct(zlib.compress(weights))
    of_group = network.data.gather_bytes(records.encode(sent, _SentEvidence))
    if of_group is None or distinct_weights is None:
        return None
    bundle = join_messages([join_messages(map(zlib.decompress, distinct_weights)), *of_group])
    bundles = network.model.gather_bytes(zlib.compress(bundle, 1))
    return None if bundles is None else _read_bundles(bundles)


def share_result(network: Network, result: ReviewResult | None) -> LayoutUpdate:
    """Broadcast the logging rank's result. All ranks call this together."""
    message = b""
    if result is not None:
        grid = result.layout.grid
        stages = [result.stages[group[0]] for group in grid.grid]
        update = LayoutUpdate(grid, stages, result.chunks)
        message = zlib.compress(records.encode(update, LayoutUpdate))
    return records.decode(zlib.decompress(network.broadcast_bytes(message)), LayoutUpdate)


def _read_bundles(bundles: Sequence[bytes]) -> dict[int, RankEvidence]:
    """Decode each data-parallel group's bundle: its distinct weights, and then its ranks."""
    weights_of: dict[str, _Weights] = {}
    messages = []
    for bundle in bundles:
        distinct_weights, *of_group = split_messages(zlib.decompress(bundle))
        messages += of_group
        for weights in split_messages(distinct_weights):
            digest = _digest(weights)
            if digest not in weights_of:
                weights_of[digest] = records.decode(weights, _Weights)
    return {
        rank: RankEvidence(weights_of[digest], chunks, groups)
        for rank, digest, chunks, groups in records.decode_all(messages, _SentEvidence)
    }


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()
