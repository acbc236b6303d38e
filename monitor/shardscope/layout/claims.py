"""Look for evidence against a layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from shardscope.core.layout import RankEvidence
from shardscope.core.messages import name_ranks
from shardscope.layout import holdings
from shardscope.layout.finder import Found
from shardscope.layout.pipeline import Pipeline


def contradiction(
    claimed: Found,
    ranks: Mapping[int, RankEvidence],
    pipeline: Pipeline | None,
    *,
    trusts_replicas: bool,
) -> str | None:
    """The first thing that speaks against it. A framework's replicas may hold different experts."""
    findings = [*_against_stages(claimed, pipeline), *_against_model_axes(claimed, ranks, pipeline)]
    if not trusts_replicas:
        findings += _against_replicas(claimed, ranks)
    return findings[0] if findings else None


def _against_stages(claimed: Found, pipeline: Pipeline | None) -> Iterator[str]:
    if pipeline is not None and pipeline.stages != claimed.stages:
        rank, sender = next(iter(pipeline.senders.items()))
        yield f"rank {rank} takes the output of rank {sender}, as a later pipeline stage does"


def _against_replicas(claimed: Found, ranks: Mapping[int, RankEvidence]) -> Iterator[str]:
    for first, *others in claimed.grid.grid:
        ours = ranks[first]
        for other in others:
            theirs = ranks[other]
            taken = f"{name_ranks([first, other])} are taken for data-parallel replicas"
            unequal = holdings.unequal_weights(ours, theirs)
            if unequal:
                yield f"{taken}, but hold different values of {holdings.name_of(unequal[0])}"
                return
            if ours.weights and theirs.weights and ours.weights.keys().isdisjoint(theirs.weights):
                yield f"{taken}, but have no weight in common"
                return
            if holdings.train_apart(ours, theirs):
                yield f"{taken}, but train no weight in common"
                return


def _against_model_axes(
    claimed: Found, ranks: Mapping[int, RankEvidence], pipeline: Pipeline | None
) -> Iterator[str]:
    grid = claimed.grid
    first, *others = (group[0] for group in grid.grid)
    ours = ranks[first]
    for model_index, other in enumerate(others, start=1):
        theirs, pair = ranks[other], name_ranks([first, other])
        if ours.weights.keys() != theirs.weights.keys():
            continue
        has_one_batch = holdings.have_equal_inputs(ours, theirs)
        is_equal = holdings.have_equal_weights(ours, theirs)
        if holdings.communicates_with(ours, other):
            is_stage = model_index >= grid.tp and pipeline is None
            if is_stage and has_one_batch and ours.chunks[0].inputs and not is_equal:
                yield f"{pair} are taken for pipeline stages, but split the same layers"
                return
        elif is_equal and has_one_batch is False and holdings.have_equal_gradients(ours, theirs):
            yield f"{pair} hold the same weights and train on different batches, as replicas do"
            return
