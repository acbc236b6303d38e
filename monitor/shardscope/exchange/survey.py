"""Bring every rank's evidence of the layout to the logging rank, and its verdict back."""

from __future__ import annotations

import functools
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardscope.core.grid import RankGrid, pack_ranks, unpack_ranks
from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence, WeightEvidence
from shardscope.core.stages import ChunkNames
from shardscope.exchange.network import Network
from shardscope.layout.review import Verdict


class Answer(NamedTuple):
    """One rank's part of the verdict."""

    grid: RankGrid
    chunks: list[ChunkNames]
    """Empty if nothing has changed."""
    adds_gradients: bool


def gather_evidence(network: Network, own: RankEvidence) -> dict[int, RankEvidence] | None:
    """All ranks call this together. Replicas have the same weights, which are sent once."""
    weights = json.dumps(own.weights).encode()
    distinct = network.data.gather_distinct(zlib.compress(weights))
    groups = [pack_ranks(group) for group in own.forward_groups]
    chunks = [json.dumps(chunk) for chunk in own.chunks]
    message = [network.view.rank, _digest(weights), chunks, groups, own.own_gradients]
    of_group = network.data.gather_bytes(json.dumps(message).encode())
    if of_group is None or distinct is None:
        return None
    texts = [zlib.decompress(packed).decode() for packed in distinct]
    bundle = b"\n".join([json.dumps(texts).encode(), *of_group])
    bundles = network.model.gather_bytes(zlib.compress(bundle, 1))
    if bundles is None:
        return None

    ranks = {}
    unpack_group = functools.cache(unpack_ranks)  # All members of a group name it.
    parse_chunk = functools.cache(_parse_chunk)  # Tensor-parallel ranks mostly have the same.
    for packed in bundles:
        first, *lines = zlib.decompress(packed).splitlines()
        weights_of = {_digest(text.encode()): _parse_weights(text) for text in json.loads(first)}
        for line in lines:
            rank, digest, chunks, groups, own_gradients = json.loads(line)
            parsed = [parse_chunk(chunk) for chunk in chunks]
            members = [unpack_group(group) for group in groups]
            ranks[rank] = RankEvidence(weights_of[digest], parsed, members, own_gradients)
    return ranks


def share_verdict(network: Network, verdict: Verdict | None) -> Answer:
    """All ranks call this together, and the logging rank has the verdict."""
    text = b""
    if verdict is not None:
        chunks = {stage: chunk.pack() for stage, chunk in verdict.chunks.items()}
        grid = verdict.layout.grid
        stages = [verdict.stages[group[0]] for group in grid.grid]
        content = [grid.pack(), stages, chunks, verdict.layout.adds_gradients]
        text = zlib.compress(json.dumps(content).encode())
    packed, stages, chunks, adds = json.loads(zlib.decompress(network.broadcast_bytes(text)))
    grid = RankGrid.unpack(*packed)
    own_stages = stages[grid.locate(network.view.rank).model_index] if chunks else []
    return Answer(grid, [ChunkNames.unpack(*chunks[str(stage)]) for stage in own_stages], adds)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _parse_weights(text: str) -> Mapping[str, WeightEvidence]:
    return {
        key: WeightEvidence(Fingerprint(*values), gradient and Fingerprint(*gradient))
        for key, (values, gradient) in json.loads(text).items()
    }


def _parse_chunk(text: str) -> ChunkEvidence:
    first_module, inputs, received, sent, used = json.loads(text)

    def parse(items: Any) -> tuple[Fingerprint, ...]:
        return tuple(Fingerprint(*item) for item in items)

    own_inputs = None if inputs is None else parse(inputs)
    return ChunkEvidence(first_module, own_inputs, parse(received), parse(sent), tuple(used))
