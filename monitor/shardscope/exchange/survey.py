"""Bring every rank's evidence of the layout to the logging rank, and its verdict back."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from shardscope.core.grid import RankGrid
from shardscope.core.layout import ChunkEvidence, Fingerprint, RankEvidence, WeightEvidence
from shardscope.core.records import from_record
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
    distinct = network.data.share_bytes(zlib.compress(weights))
    message = [network.view.rank, _digest(weights), *own[1:]]
    of_group = network.data.gather_bytes(json.dumps(message).encode())
    if of_group is None:
        return None
    texts = [zlib.decompress(packed).decode() for packed in distinct]
    bundle = json.dumps([texts, [json.loads(text) for text in of_group]])
    bundles = network.model.gather_bytes(zlib.compress(bundle.encode()))
    if bundles is None:
        return None

    ranks = {}
    for packed in bundles:
        texts, messages = json.loads(zlib.decompress(packed))
        weights_of = {_digest(text.encode()): _parse_weights(text) for text in texts}
        for rank, digest, chunks, groups, own_gradients in messages:
            parsed = [_parse_chunk(*chunk) for chunk in chunks]
            groups = list(map(tuple, groups))
            ranks[rank] = RankEvidence(weights_of[digest], parsed, groups, own_gradients)
    return ranks


def share_verdict(network: Network, verdict: Verdict | None) -> Answer:
    """All ranks call this together, and the logging rank has the verdict."""
    text = b""
    if verdict is not None:
        chunks = {stage: vars(chunk) for stage, chunk in verdict.chunks.items()}
        layout = verdict.layout
        content = [dataclasses.asdict(layout.grid), verdict.stages, chunks, layout.adds_gradients]
        text = zlib.compress(json.dumps(content).encode())
    grid, stages, chunks, adds = json.loads(zlib.decompress(network.broadcast_bytes(text)))
    own = [chunks[str(stage)] for stage in stages[str(network.view.rank)]] if chunks else []
    return Answer(from_record(RankGrid, grid), [ChunkNames(**chunk) for chunk in own], adds)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


def _parse_weights(text: str) -> Mapping[str, WeightEvidence]:
    return {
        key: WeightEvidence(Fingerprint(*values), gradient and Fingerprint(*gradient))
        for key, (values, gradient) in json.loads(text).items()
    }


def _parse_chunk(
    first_module: str | None, inputs: Any, received: Any, sent: Any, used: list[str]
) -> ChunkEvidence:
    def parse(items: Any) -> tuple[Fingerprint, ...]:
        return tuple(Fingerprint(*item) for item in items)

    own_inputs = None if inputs is None else parse(inputs)
    return ChunkEvidence(first_module, own_inputs, parse(received), parse(sent), tuple(used))
