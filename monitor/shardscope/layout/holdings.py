"""Compare what two ranks hold."""

from __future__ import annotations

from collections.abc import Iterator

from shardscope.core.layout import RankEvidence


def unequal_weights(one: RankEvidence, other: RankEvidence) -> list[str]:
    """Among those that both have."""
    return list(_unequal_weights(one, other))


def have_equal_weights(one: RankEvidence, other: RankEvidence) -> bool:
    return next(_unequal_weights(one, other), None) is None


def _unequal_weights(one: RankEvidence, other: RankEvidence) -> Iterator[str]:
    if one.weights is other.weights:  # Ranks that have sent the same get the very same object.
        return
    for key, weight in one.weights.items():
        if key in other.weights and not weight.values.is_near(other.weights[key].values):
            yield key


def have_equal_gradients(one: RankEvidence, other: RankEvidence) -> bool:
    """Whether they have been averaged, as far as they show anything."""
    verdicts = []
    for key, weight in one.weights.items():
        theirs = other.weights[key].gradient if key in other.weights else None
        if weight.gradient is not None and theirs is not None and weight.gradient.is_varied:
            verdicts.append(weight.gradient.is_near(theirs))
    return bool(verdicts) and all(verdicts)


def train_apart(one: RankEvidence, other: RankEvidence) -> bool:
    """Whether both have gradients, but never for the same weight."""
    if one.weights is other.weights:
        return False
    ours, theirs = (
        {key for key, weight in own.weights.items() if weight.gradient is not None}
        for own in (one, other)
    )
    return bool(ours and theirs) and ours.isdisjoint(theirs)


def have_equal_inputs(one: RankEvidence, other: RankEvidence) -> bool | None:
    """None if either's pass could not be seen."""
    inputs = [own.chunks[0].inputs for own in (one, other)]
    return None if None in inputs else inputs[0] == inputs[1]


def communicates_with(evidence: RankEvidence, rank: int) -> bool:
    """During a forward pass."""
    return any(rank in group for group in evidence.forward_groups)


def name_of(key: str) -> str:
    """A weight's name, without its chunk's index."""
    return key.partition("/")[2]
